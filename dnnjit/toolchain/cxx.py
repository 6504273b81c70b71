"""The host's C++ compiler, and loading what it makes."""

from __future__ import annotations

import ctypes
import functools
import itertools
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
import threading
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO

from dnnjit._errors import CompileError, DeviceError
from dnnjit._forking import NO_FORK

_USUAL_NAMES = ("g++", "clang++", "c++")
_SEARCH_PATHS = ("CPATH", "CPLUS_INCLUDE_PATH", "LIBRARY_PATH", "COMPILER_PATH", "GCC_EXEC_PREFIX")
_TIMEOUT = 600
_LONGEST_LOG = 2**20
_loads = itertools.count()


def find_compiler() -> tuple[str, ...]:
    """The command: $CXX, which may carry arguments, or else the first of the usual names."""
    if chosen := os.environ.get("CXX", "").strip():
        try:
            name, *arguments = shlex.split(chosen)
        except ValueError as error:
            raise CompileError(f"CXX is {chosen!r}, which is not a command: {error}") from None
        if path := shutil.which(name):
            return (os.path.abspath(path), *arguments)
        raise CompileError(f"CXX names the C++ compiler {name!r}, which was not found")
    if path := next(filter(None, map(shutil.which, _USUAL_NAMES)), None):
        return (os.path.abspath(path),)
    raise CompileError("no C++ compiler was found: install g++ or clang++, name one in CXX, or use a bundle")


def _memory_file(data: bytes = b"") -> BinaryIO:
    file = open(os.memfd_create("dnnjit"), "w+b")  # noqa: SIM115 (the caller closes it)
    file.write(data)
    file.seek(0)
    return file


def _run(command: Sequence[str], source: str, options: Sequence[str]) -> str:
    try:
        # Not pipes, which would stay open for as long as any child that another thread forks meanwhile.
        with _memory_file(source.encode()) as given, _memory_file() as output, _memory_file() as errors:
            with NO_FORK:  # Popen has a pipe of its own while it starts
                process = subprocess.Popen(command, stdin=given, stdout=output, stderr=errors)
            watchdog = threading.Timer(_TIMEOUT, process.kill)  # waiting with a timeout would poll, and end late
            try:
                watchdog.daemon = True
                watchdog.start()
                status = process.wait()
            finally:
                watchdog.cancel()
                process.kill()
                process.wait()
            said, log = (os.pread(file.fileno(), _LONGEST_LOG, 0).decode("latin-1") for file in (output, errors))
    except OSError as error:
        raise CompileError(f"the C++ compiler could not be run: {error}", source, options) from error
    if status:
        ending = f"was killed by signal {-status}" if status < 0 else "failed"
        raise CompileError(f"the C++ compiler {command[0]} {ending}", source, options, log)
    return said


@functools.lru_cache(16)
def _identity(command: tuple[str, ...], size: int, modified: int) -> str:
    # The version sees through a wrapper; the file's size and time tell apart two builds of one version.
    version = _run([*command, "--version"], "", ()).partition("\n")[0]
    return f"{version} ({shlex.join(command)}, {size} bytes, {modified}, {platform.machine()})"


class CxxCompiler:
    """Compiles source text to the bytes of a shared object. Options follow the source, so they may name libraries."""

    def __init__(self, options: Sequence[str]) -> None:
        self.options = ("-shared", "-fPIC", "-pipe", *options)

    @property
    def identity(self) -> str:
        command = find_compiler()
        status = os.stat(command[0])
        paths = "".join(f" {name}={os.environ[name]}" for name in _SEARCH_PATHS if name in os.environ)
        return _identity(command, status.st_size, status.st_mtime_ns) + paths

    def compile(self, source: str) -> bytes:
        command = find_compiler()
        try:
            with NO_FORK:  # tempfile has a lock. Its TemporaryDirectory would be removed by a forked child's exit.
                folder = tempfile.mkdtemp(prefix="dnnjit-")
            try:
                output = Path(folder, "kernel.so")
                _run([*command, "-x", "c++", "-", "-x", "none", *self.options, "-o", str(output)], source, self.options)
                return output.read_bytes()
            finally:
                shutil.rmtree(folder, ignore_errors=True)
        except OSError as error:
            raise CompileError(f"the C++ compiler's output could not be kept: {error}", source, self.options) from error


@functools.cache
def _dlclose() -> ctypes._NamedFuncPointer:
    close = ctypes.CDLL(None).dlclose
    close.argtypes = (ctypes.c_void_p,)
    return close


def load_library(binary: bytes, mode: int = ctypes.RTLD_LOCAL) -> ctypes.CDLL:
    """Load from memory, so that no folder need be writable. The library is unloaded with its last reference."""
    # The loader takes a path that it has seen for the same library, and descriptors' numbers recur. So each load
    # spells the path differently.
    spelling = f"{next(_loads):b}".replace("0", "./").replace("1", ".//")
    try:
        with _memory_file(binary) as file:
            library = ctypes.CDLL(f"/proc/self/fd/{spelling}{file.fileno()}", mode)
    except OSError as error:
        raise DeviceError(f"a compiled library could not be loaded: {error}") from error
    weakref.finalize(library, _dlclose(), library._handle).atexit = False
    return library
