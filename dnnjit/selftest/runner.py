"""Running checks in processes of their own, so that a crash or a hang fails one check and no more."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from dnnjit._errors import DeviceError, Error
from dnnjit.selftest.checks import cases
from dnnjit.selftest.privacy import anonymous

TIME_LIMIT = 300.0  # seconds, for each process
_KEPT_LINES = 12
_UNWANTED = ("DNNJIT_BUNDLE", "DNNJIT_CACHE_LIMIT_MB", "DNNJIT_LOG_GRAPH_DIR", "DNNJIT_LOG_LEVEL", "DNNJIT_NO_COMPILE")


@dataclass(frozen=True)
class Outcome:
    """Of one case."""

    name: str
    passed: bool
    seconds: float
    detail: str  # what ran, or what went wrong


@dataclass(frozen=True)
class Result:
    """Of one check."""

    name: str
    passed: bool
    seconds: float
    cases: list[Outcome]


class Session:
    """Checks of one device, which share a temporary cache. This process never opens the device.

    Raises Error if the device or its compiler is missing, and DeviceError if opening it crashes or hangs.
    """

    def __init__(self, device: str | None, *, time_limit: float = TIME_LIMIT, every_variant: bool = False) -> None:
        self._time_limit, self._every_variant = time_limit, every_variant
        self._folder = tempfile.TemporaryDirectory(prefix="dnnjit-selftest-", ignore_cleanup_errors=True)
        try:
            self.machine = self._describe(device)
        except BaseException:
            self._folder.cleanup()
            raise
        self.not_applicable: list[str] = self.machine.pop("not_applicable")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._folder.cleanup()

    def _describe(self, device: str | None) -> dict[str, Any]:
        answers, ending = self._child("describe", [device], max(self._time_limit, 60))
        if not answers:
            raise DeviceError(f"the device could not be opened: {ending}")
        machine = answers[0]
        if "refusal" in machine:
            raise Error(anonymous(machine["refusal"]))
        for part in ("versions", "settings"):
            machine[part] = {name: anonymous(text) for name, text in machine[part].items()}
        return machine

    def _child(self, job: str, arguments: list[object], limit: float) -> tuple[list[dict[str, Any]], str]:
        """Its answers, and how it ended, or "" if that was normally."""
        folder = self._folder.name
        environment = {name: text for name, text in os.environ.items() if name not in _UNWANTED} | {
            "AMD_COMGR_CACHE": "0",  # ROCm's own cache, in the user's home
            "DNNJIT_CACHE_DIR": os.path.join(folder, "cache"),
            "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
            "TMPDIR": folder,
        }
        answers, output = Path(folder, "answers"), Path(folder, "output")
        answers.write_bytes(b"")
        python = [sys.executable, "-P", "-X", "faulthandler", "-m", "dnnjit.selftest.child"]
        with output.open("wb") as log:
            process = subprocess.Popen(
                [*python, answers, job, json.dumps(arguments)],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=environment,
                process_group=0,
            )
        try:
            status = process.wait(limit)
            cause = f"the process died: {signal.strsignal(-status)}" if status < 0 else f"exit status {status}"
        except subprocess.TimeoutExpired:
            status, cause = 1, f"stopped at the time limit of {limit:g} s"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # with any compiler that it started
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(5)  # a process that is stuck in a GPU's driver cannot be killed
        finished = [json.loads(line) for line in answers.read_text().split("\n")[:-1]]
        # A crash's stack lists the most recent call first, and a Python error's lists it last.
        lines = [line for line in output.read_text(errors="replace").splitlines() if line.strip()]
        lines[_KEPT_LINES:-_KEPT_LINES] = ["..."] * (len(lines) > 2 * _KEPT_LINES)
        return finished, anonymous("\n".join([cause, *lines])) if status else ""

    def run(self, check: str) -> Result:
        listed, start = cases(self._every_variant)[check], time.perf_counter()
        starts = [at for at, case in enumerate(listed) if case.starts_process or not at]
        outcomes: list[Outcome] = []
        for first, stop in zip(starts, [*starts[1:], len(listed)]):
            places = list(range(first, stop))
            arguments = [self.machine["device"], check, self._every_variant, places]
            answers, ending = self._child("check", arguments, self._time_limit)
            outcomes += [
                Outcome(x["name"], x["passed"], round(x["seconds"], 2), anonymous(x["detail"])) for x in answers
            ]
            for position, at in enumerate(places[len(answers) :]):
                detail = "not reached" if position else ending or "the process ended without an answer"
                outcomes.append(Outcome(listed[at].name, False, 0, detail))
            if ending and len(answers) == len(places):
                outcomes.append(Outcome("leaving the process", False, 0, ending))
        return Result(check, all(each.passed for each in outcomes), round(time.perf_counter() - start, 2), outcomes)
