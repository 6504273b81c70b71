"""Compiling GPU source for the host, behind the simulator's definitions of the language."""

from __future__ import annotations

import ctypes
import functools
import hashlib
import re

from dnnjit._errors import CompileError
from dnnjit.backends.gpu.targets import GpuTarget
from dnnjit.cache import binary_for
from dnnjit.toolchain.cxx import CxxCompiler, load_library
from dnnjit.toolchain.rtc import template_text

_COMMON = ("-std=c++17", "-w", "-Wno-psabi", "-fno-exceptions", "-fno-strict-aliasing", "-fvisibility=hidden")
_KERNEL_OPTIONS = (
    *_COMMON,
    "-O0",  # most simulated kernels take longer to compile than to run
    "-fwrapv",
    "-fno-math-errno",
    "-fno-asynchronous-unwind-tables",
    # The runtime defines the sanitizers' hooks and brings the C library, so only libgcc's float16 is linked.
    "-fsanitize=thread,integer-divide-by-zero",
    "--param=tsan-instrument-func-entry-exit=0",
    "-nostdlib",
    "-lgcc",
)
_RUNTIME_OPTIONS = (*_COMMON, "-O2", "-ftree-vectorize", "-Wl,-Bsymbolic,--no-as-needed", "-lm")

_COMMENT = re.compile(r"//.*|/\*(?s:.*?)\*/")
_KERNEL = re.compile(r"\b__global__\s+(?:void\s+|__\w+__\s*\([^{;]*?\)\s*)+(\w+)\s*\(")
_DYNAMIC_LDS = re.compile(r"\bextern __shared__ (\w+) (\w+)\[\]")
_ASM = re.compile(r'\basm\s*(?:volatile\s*)?\(((?:\s*"[^"]*")+)([^;]*)\)\s*;')
_OPERAND = re.compile(r'"([=+]?)\w"\s*\((.*?)\)\s*(?=[,:]\s*["\s:]|:|$)', re.DOTALL)


class SimCompiler:
    def __init__(self, target: GpuTarget) -> None:
        self._is_amd = target.vendor == "amd"
        # Only what the headers can tell apart is here, so that like architectures share binaries.
        facts = [f"-DSIM_GENERATION={target.name[3:-2]}", f"-DSIM_FLUSHES={str(target.name == 'gfx90a').lower()}"]
        facts += [f"-DSIM_{kind}" for kind in ("FNUZ" if target.family == "cdna3" else "OCP",) if target.fp8]
        self._cxx = CxxCompiler([*_KERNEL_OPTIONS, *(facts if self._is_amd else [])])
        self._headers = _joined("interface", "language", "amd" if self._is_amd else "nvidia")
        self._digest = hashlib.sha256(self._headers.encode()).hexdigest()[:16]
        self.options: tuple[str, ...] = self._cxx.options

    @property
    def identity(self) -> str:
        return f"{self._cxx.identity} simulator {self._digest}"

    def compile(self, source: str) -> bytes:
        code = _COMMENT.sub("", source)
        hosted = _DYNAMIC_LDS.sub(r"\1* const \2 = (\1*)sim::lds_base()", source)
        statements = [] if self._is_amd else _ASM.findall(code)
        calls = "".join(f"#define SIM_PTX_{n} {_as_call(*statement)}\n" for n, statement in enumerate(statements))
        entries = "".join(f"SIM_ENTRY({name})\n" for name in _KERNEL.findall(code))
        try:
            return self._cxx.compile(f'{self._headers}{calls}#line 1 "kernel"\n{hosted}\n{entries}')
        except CompileError as error:
            error.source = source
            raise


def _as_call(strings: str, operand_list: str) -> str:
    """C++ for one PTX instruction: a call of the function of its name, with the operands in the text's own order."""
    opcode, _, rest = " ".join("".join(re.findall(r'"([^"]*)"', strings)).replace(r"\n", " ").split()).partition(" ")
    operands = _OPERAND.findall(operand_list.strip())
    arguments: list[str] = []
    results: list[str] = []
    for text in filter(None, re.sub(r"[][{};\s]", "", rest).split(",")):
        modifier = operands[int(text[1:])][0] if re.fullmatch(r"%\d+", text) else ""
        expression = re.sub(r"%(\d+)", lambda found: f"({' '.join(operands[int(found[1])][1].split())})", text)
        # Results come first. A later mention of one, like mma's accumulator, reads it.
        if modifier and not arguments:
            results.append(expression)
        else:
            arguments.append(expression)
    call = f"sim::ptx::{re.sub(r'[.:]+', '_', opcode.rstrip(';'))}({', '.join(arguments)})"
    if not opcode.startswith(("mma", "ldmatrix")):
        return f"{results[0]} = {call}" if results else call
    stores = "".join(f"{result} = sim_results.at[{n}]; " for n, result in enumerate(results))
    return f"({{ auto sim_results = {call}; {stores}}})"


def _joined(*names: str) -> str:
    return "".join(f'#line 1 "sim/{name}.h"\n{template_text(f"sim/{name}.h")}' for name in names)


@functools.cache
def runtime_library() -> ctypes.CDLL:
    """The fibers and checks, compiled once. It is loaded globally so that every kernel's library finds it."""
    source = _joined("interface", "fibers", "memory", "waves", "launch")
    library = load_library(binary_for(CxxCompiler(_RUNTIME_OPTIONS), source), ctypes.RTLD_GLOBAL)
    library.sim_run.restype = ctypes.c_char_p
    return library
