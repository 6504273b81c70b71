"""The GPU compilers: hiprtc and NVRTC."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import importlib.resources
import os
import signal
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from dnnjit._errors import CompileError
from dnnjit.runtime import toolchain
from dnnjit.schedule.targets import GpuTarget

if TYPE_CHECKING:
    from dnnjit.runtime.workers import Program

_BUILTINS = "rtc_builtins.h"
_APPENDED_OPTIONS = "HIPRTC_COMPILE_OPTIONS_APPEND"
_BUFFER_PROBE = """
extern "C" __global__ void probe(unsigned* p) {
  *p = __builtin_amdgcn_raw_buffer_load_b32(__builtin_amdgcn_make_buffer_rsrc(p, 0, 4, 0), 0, 0, 0);
}
"""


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
            "--hiprtc-no-builtin-header",
            "-include",
            _BUILTINS,
        )

    @functools.cached_property
    def library(self) -> Path:
        if library := toolchain.rocm_library("hiprtc"):
            return library
        raise CompileError(
            f"compiling for {self.architecture} needs hiprtc, which was not found. Set ROCM_PATH to a ROCm "
            "installation, or on x86-64 Linux run `dnnjit toolchain install`"
        )

    @functools.cached_property
    def _build(self) -> str:
        # hiprtcVersion() is the same in every release, and the compiler proper is in comgr.
        libraries = filter(None, [self.library, toolchain.rocm_library("amd_comgr")])
        builtins = hashlib.sha256(template_text(f"hip/{_BUILTINS}").encode()).hexdigest()[:16]
        return " ".join([*map(toolchain.fingerprint, libraries), builtins])

    @property
    def identity(self) -> str:
        return f"{self._build} {os.environ.get(_APPENDED_OPTIONS, '')}".rstrip()

    def compile(self, source: str) -> bytes:
        from dnnjit.runtime.workers import Program

        program = Program("hiprtc", self.library, ((_APPENDED_OPTIONS, os.environ.get(_APPENDED_OPTIONS, "")),))
        return _compile(self, program, source, {_BUILTINS: template_text(f"hip/{_BUILTINS}")})

    def adapt(self, target: GpuTarget) -> GpuTarget:
        """The target, less what this compiler lacks."""
        try:
            is_recent = toolchain.version_of(self.library) >= (6, 3)
        except CompileError:
            return target  # Compiling will say that there is no compiler.
        return target if is_recent or self._passes_probe else dataclasses.replace(target, has_buffer_builtins=False)

    @functools.cached_property
    def _passes_probe(self) -> bool:
        try:
            return bool(self.compile(_BUFFER_PROBE))
        except CompileError:
            return False


class NvrtcCompiler:
    def __init__(self, architecture: str) -> None:
        self.architecture = architecture
        self.options: tuple[str, ...] = (f"--gpu-architecture={architecture}", "--std=c++17")

    @functools.cached_property
    def library(self) -> Path:
        if library := toolchain.nvrtc_library():
            return library
        raise CompileError(
            f"compiling for {self.architecture} needs NVRTC, which was not found: pip install 'dnnjit[cuda]'"
        )

    @property
    def identity(self) -> str:
        return toolchain.fingerprint(self.library)

    def compile(self, source: str) -> bytes:
        from dnnjit.runtime.workers import Program

        return _compile(self, Program("nvrtc", self.library), source, {})

    def adapt(self, target: GpuTarget) -> GpuTarget:
        return target


def compiler_for(target: GpuTarget) -> HiprtcCompiler | NvrtcCompiler:
    return (HiprtcCompiler if target.vendor == "amd" else NvrtcCompiler)(target.name)


def _compile(
    compiler: HiprtcCompiler | NvrtcCompiler, program: Program, source: str, headers: Mapping[str, str]
) -> bytes:
    from dnnjit.runtime import workers

    try:
        log, binary = workers.run(program, source, headers, compiler.options)
    except workers.Crash as crash:
        message = f"{program.name} ({program.library}) died while compiling for {compiler.architecture}: {crash.cause}"
        if crash.cause == signal.strsignal(signal.SIGSEGV) and not crash.output.strip():
            message += f". It may be too old to know {compiler.architecture}"
        raise CompileError(message, source, compiler.options, crash.output) from None
    if not binary:
        message = f"{program.name} could not compile a kernel for {compiler.architecture}"
        raise CompileError(message, source, compiler.options, log)
    return binary
