"""A process that compiles with hiprtc or NVRTC. It runs as a script and imports nothing of dnnjit, to start quickly.

Its arguments are a socket's descriptor, the compiler's name and its library. A request is JSON: a source, headers
and options. The answer is two messages: the log, and the binary, which is empty after a failure.
"""

import ctypes
import json
import os
import resource
import select
import sys
import threading
from multiprocessing.connection import Connection
from typing import Any

_IDLE_SECONDS = 120  # A compiler holds some hundred megabytes, which a long-running program should get back.


class _Api:
    """hiprtc copies NVRTC's interface, with another prefix."""

    def __init__(self, name: str, library: str) -> None:
        self.name = name
        if name == "hiprtc":
            from rocm.bindings import hiprtc as module
            from rocm.bindings.util import paths

            if comgr := os.environ.get("DNNJIT_WORKER_COMGR"):
                ctypes.CDLL(comgr)
            paths.get_library_path = lambda _: os.fsencode(library)
            self.binary = "Code"
        else:
            ctypes.CDLL(library)  # cuda-bindings prefers a copy that is already loaded.
            from cuda.bindings import nvrtc as module  # type: ignore[no-redef, unused-ignore]

            self.binary = "CUBIN"
        self.module = module

    def call(self, function: str, *arguments: object) -> Any:
        status, *results = getattr(self.module, self.name + function)(*arguments)
        if int(status):
            raise RuntimeError(f"{self.name}{function}: {status.name}")
        return results[0] if results else None

    def read(self, program: object, what: str) -> bytes:
        data = bytearray(self.call(f"Get{what}Size", program))
        if data:
            self.call(f"Get{what}", program, data)
        return bytes(data)

    def compile(self, source: str, headers: dict[str, str], options: list[str]) -> tuple[bytes, bytes]:
        texts, names = [text.encode() for text in headers.values()], [name.encode() for name in headers]
        program = self.call("CreateProgram", source.encode(), b"kernel", len(headers), texts, names)
        try:
            self.call("CompileProgram", program, len(options), [option.encode() for option in options])
            return b"", self.read(program, self.binary)
        except RuntimeError as error:
            return self.read(program, "ProgramLog").rstrip(b"\0") or str(error).encode(), b""
        finally:
            self.call("DestroyProgram", program.createRef() if self.name == "hiprtc" else program)


def _exit_with_parent(descriptor: int) -> None:
    hangup = select.poll()
    hangup.register(descriptor, select.POLLHUP)
    hangup.poll()
    os._exit(0)


def _serve(descriptor: int, name: str, library: str) -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    threading.Thread(target=_exit_with_parent, args=[descriptor], daemon=True).start()
    parent = Connection(descriptor)
    api = _Api(name, library)
    while parent.poll(_IDLE_SECONDS):
        for message in api.compile(**json.loads(parent.recv_bytes())):
            parent.send_bytes(message)
    os._exit(0)


if __name__ == "__main__":
    _serve(int(sys.argv[1]), *sys.argv[2:])
