"""The GPU compilers: hiprtc and NVRTC."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import importlib.resources
import itertools
import json
import os
import re
import signal
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from dnnjit import _settings, cache
from dnnjit._errors import CompileError
from dnnjit.backends.gpu.targets import GpuTarget
from dnnjit.cache.entries import digest
from dnnjit.toolchain import libraries

if TYPE_CHECKING:
    from dnnjit.toolchain.workers import Program

_BUILTINS = "rtc_builtins.h"
_APPENDED_OPTIONS = "HIPRTC_COMPILE_OPTIONS_APPEND"
# The built-in header takes most of a small kernel's time. hiprtc 6.0 to 6.2 cannot leave it out, and ROCm 7's
# compiler would then look for a header of its own, but for -nogpuinc.
_OWN_HEADER = ("--hiprtc-no-builtin-header", "-nogpuinc", "-include", _BUILTINS)
# Before LLVM 22, a barrier on RDNA 3 and 4 waits for every load. That covered for a fault in the fences of CU mode,
# which dnnjit does not use.
_OPEN_BARRIERS = ("-Xclang", "-target-feature", "-Xclang", "+back-off-barrier")
_PROBE = 'extern "C" __global__ void probe(unsigned* p) {{ *p = {}; }}'
_BUFFER_LOAD = "__builtin_amdgcn_raw_buffer_load_b32(__builtin_amdgcn_make_buffer_rsrc(p, 0, 4, 0), 0, 0, 0)"


class _Abilities(NamedTuple):
    has_buffer_builtins: bool = True
    takes_own_header: bool = True


@functools.cache
def template_text(name: str) -> str:
    return importlib.resources.files("dnnjit.templates").joinpath(name).read_text()


class HiprtcCompiler:
    def __init__(self, architecture: str) -> None:
        self.architecture = architecture
        self.options: tuple[str, ...] = (
            f"--offload-arch={architecture}",
            "-O3",
            "-std=c++17",
            "-mcode-object-version=5",  # Drivers before ROCm 6.3 refuse version 6, and a bundle may meet one.
            "-fuse-cuid=none",  # Otherwise each compilation names a symbol at random.
            *(_OPEN_BARRIERS if re.fullmatch("gfx11..|gfx120.", architecture) else ()),
            *_OWN_HEADER,
        )
        self._probed: dict[str, _Abilities] = {}  # by identity

    @functools.cached_property
    def library(self) -> Path:
        if library := libraries.rocm_library("hiprtc"):
            return library
        raise CompileError(
            f"compiling for {self.architecture} needs hiprtc, which was not found. Set ROCM_PATH to a ROCm "
            "installation, or on x86-64 Linux run `dnnjit toolchain install`"
        )

    @functools.cached_property
    def _comgr(self) -> Path | None:
        return libraries.comgr_library()

    @functools.cached_property
    def _build(self) -> str:
        # hiprtcVersion() is the same in every release, and the compiler proper is in comgr.
        parts = filter(None, [self.library, self._comgr])
        builtins = hashlib.sha256(template_text(f"hip/{_BUILTINS}").encode()).hexdigest()[:16]
        return " ".join([*map(libraries.fingerprint, parts), builtins])

    @property
    def identity(self) -> str:
        return f"{self._build} {os.environ.get(_APPENDED_OPTIONS, '')}".rstrip()

    def compile(self, source: str) -> bytes:
        return self._compile(source, self._abilities())

    def adapt(self, target: GpuTarget) -> GpuTarget:
        """The target, less what this compiler lacks."""
        try:
            abilities = self._abilities()
        except CompileError:
            return target  # Compiling will say that there is no compiler.
        return target if abilities.has_buffer_builtins else dataclasses.replace(target, has_buffer_builtins=False)

    def _compile(self, source: str, abilities: _Abilities) -> bytes:
        from dnnjit.toolchain.workers import Program

        environment = {_APPENDED_OPTIONS: os.environ.get(_APPENDED_OPTIONS, "")}
        if self._comgr:
            # hiprtc opens comgr by name, and in PyTorch's wheels counts on torch to have loaded it. The worker loads
            # it instead, which serves its versioned name; a bare name is found only through the search path.
            environment["DNNJIT_WORKER_COMGR"] = str(self._comgr)
            if not libraries.version_of(self._comgr):
                folders = [str(self._comgr.parent), os.environ.get("LD_LIBRARY_PATH")]
                environment["LD_LIBRARY_PATH"] = ":".join(filter(None, folders))
        program = Program("hiprtc", self.library, tuple(environment.items()))
        options = self.options if abilities.takes_own_header else self.options[: -len(_OWN_HEADER)]
        return _compile(self.architecture, program, options, source, {_BUILTINS: template_text(f"hip/{_BUILTINS}")})

    def _abilities(self) -> _Abilities:
        """Versions say little: distributions pair any hiprtc with any comgr. What a probe finds is kept on disk."""
        if (identity := self.identity) not in self._probed:
            key, store = f"probe/{digest(repr((identity, self.options)))}", cache.current_store()
            if known := store.get(key):
                self._probed[identity] = _Abilities(*json.loads(known))
            elif not _settings.flag("DNNJIT_NO_COMPILE") and (found := self._probe()):
                self._probed[identity] = found
                store.put(key, json.dumps(found).encode(), f"what hiprtc accepts for {self.architecture}")
        return self._probed.get(identity, _Abilities())  # If nothing compiles, the kernel's own error will say why.

    def _probe(self) -> _Abilities | None:
        for abilities in itertools.starmap(_Abilities, itertools.product((True, False), repeat=2)):
            try:
                self._compile(_PROBE.format(_BUFFER_LOAD if abilities.has_buffer_builtins else 0), abilities)
                return abilities
            except CompileError as error:
                if error.__cause__:  # A crash or a timeout is no answer.
                    break
        return None


class NvrtcCompiler:
    def __init__(self, architecture: str) -> None:
        self.architecture = architecture
        self.options: tuple[str, ...] = (f"--gpu-architecture={architecture}", "--std=c++17")

    @functools.cached_property
    def library(self) -> Path:
        if library := libraries.nvrtc_library():
            return library
        extra = "12" if libraries.cuda_release() == 12 else ""
        raise CompileError(
            f"compiling for {self.architecture} needs NVRTC, which was not found: pip install 'dnnjit[cuda{extra}]'"
        )

    @property
    def identity(self) -> str:
        return libraries.fingerprint(self.library)

    def compile(self, source: str) -> bytes:
        from dnnjit.toolchain.workers import Program

        return _compile(self.architecture, Program("nvrtc", self.library), self.options, source, {})

    def adapt(self, target: GpuTarget) -> GpuTarget:
        return target


def compiler_for(target: GpuTarget) -> HiprtcCompiler | NvrtcCompiler:
    return (HiprtcCompiler if target.vendor == "amd" else NvrtcCompiler)(target.name)


def _compile(
    architecture: str, program: Program, options: tuple[str, ...], source: str, headers: Mapping[str, str]
) -> bytes:
    from dnnjit.toolchain import workers

    try:
        log, binary = workers.run(program, source, headers, options)
    except workers.Crash as crash:
        message = f"{program.name} ({program.library}) died while compiling for {architecture}: {crash.cause}"
        if crash.cause == signal.strsignal(signal.SIGSEGV) and not crash.output.strip():
            message += f". It may be too old to know {architecture}"
        raise CompileError(message, source, options, crash.output) from crash
    if not binary:
        raise CompileError(f"{program.name} could not compile a kernel for {architecture}", source, options, log)
    return binary
