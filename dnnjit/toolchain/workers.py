"""A pool of compiler processes.

hiprtc kills its process on some input and compiles one source at a time, so it never runs in the caller's.
A worker is a fresh interpreter: nothing forks a process that holds a GPU, and no script needs a `__main__` guard.
"""

from __future__ import annotations

import atexit
import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from multiprocessing.connection import Pipe
from pathlib import Path
from typing import NamedTuple

from dnnjit._errors import CompileError
from dnnjit._forking import NO_FORK

_TIMEOUT = 600  # seconds


class Program(NamedTuple):
    """What a worker runs. Only workers of an equal program are interchangeable."""

    name: str  # "hiprtc" or "nvrtc"
    library: Path
    environment: tuple[tuple[str, str], ...] = ()


class Crash(Exception):
    """A worker died, or was stopped, before it answered."""

    def __init__(self, cause: str, output: str) -> None:
        self.cause, self.output = cause, output


class _Worker:
    def __init__(self, program: Program) -> None:
        self.connection, theirs = Pipe()
        self.output = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as the worker)
        script = Path(__file__).with_name("rtc_worker.py")
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", script, str(theirs.fileno()), program.name, program.library],
                stdin=subprocess.DEVNULL,
                stdout=self.output,
                stderr=self.output,
                pass_fds=[theirs.fileno()],
                env={**os.environ, **dict(program.environment), "PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
                start_new_session=True,  # Ctrl-C is the caller's to handle.
            )
        _workers.add(self)

    def ask(self, request: bytes) -> tuple[str, bytes]:
        try:
            self.connection.send_bytes(request)
            if not self.connection.poll(_TIMEOUT):
                raise Crash(f"no answer in {_TIMEOUT} s", "")
            return self.connection.recv_bytes().decode(errors="replace"), self.connection.recv_bytes()
        except (EOFError, OSError):
            status = self.process.wait()
            self.output.seek(0)
            output = self.output.read().decode(errors="replace")[-4000:]
            self.stop()
            raise Crash(str(signal.strsignal(-status)) if status < 0 else f"exit status {status}", output) from None
        except BaseException:
            self.stop()  # Its late answer would go to the next request.
            raise

    def stop(self) -> None:
        self.process.kill()
        self.process.wait()
        self.disown()

    def disown(self) -> None:
        _workers.discard(self)
        self.connection.close()
        self.output.close()


# Single operations on these are atomic, so there is no lock for a forked child to find held.
_workers: set[_Worker] = set()
_idle: dict[Program, list[_Worker]] = {}


def run(program: Program, source: str, headers: Mapping[str, str], options: Sequence[str]) -> tuple[str, bytes]:
    """The compiler's log and its binary, which is empty after a failure. Each calling thread gets its own worker."""
    request = json.dumps({"source": source, "headers": headers, "options": options}).encode()
    idle = _idle.setdefault(program, [])
    # An idle worker may have left or been killed, so only a fresh one's death is blamed on the source.
    with contextlib.suppress(IndexError, Crash):
        return _ask(idle.pop(), request, idle)
    try:
        with NO_FORK:  # a child that kept either end of the connection would hide the other end's death
            worker = _Worker(program)
    except OSError as error:
        raise CompileError(f"could not start a process for {program.name}: {error}", source, options) from error
    return _ask(worker, request, idle)


def _ask(worker: _Worker, request: bytes, idle: list[_Worker]) -> tuple[str, bytes]:
    answer = worker.ask(request)
    idle.append(worker)
    return answer


@atexit.register
def _stop_all() -> None:
    _idle.clear()
    for worker in list(_workers):
        worker.stop()


def _disown_all() -> None:
    _idle.clear()
    for worker in list(_workers):
        worker.process.returncode = 0  # It is the parent's child, which this process cannot wait for.
        worker.disown()


os.register_at_fork(after_in_child=_disown_all)
