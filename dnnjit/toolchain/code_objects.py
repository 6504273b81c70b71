"""Reading compiled GPU kernels: AMD's code objects through comgr, and the attributes of NVIDIA's cubins."""

from __future__ import annotations

import ctypes
import functools
import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from dnnjit._errors import NotSupportedError
from dnnjit.toolchain import libraries
from dnnjit.toolchain.disassembly import Counts, Instruction, count, find_hot_code, is_matrix

_AMDGPU, _CUDA = 224, 190  # ELF's machine numbers


@dataclass(frozen=True)
class Parameter:
    offset: int
    size: int
    is_pointer: bool | None  # A cubin does not say.


@dataclass(frozen=True)
class CodeObject:
    name: str
    vector_registers: int  # a lane's, with the accumulator registers
    scratch_bytes: int  # a lane's private memory
    lds_bytes: int
    parameters: tuple[Parameter, ...]
    max_threads: int
    # The rest is known for AMD alone.
    architecture: str | None = None
    accumulator_registers: int | None = None
    scalar_registers: int | None = None
    spills: int | None = None  # vector and scalar registers
    waves_per_simd: int | None = None  # with blocks of `max_threads`
    disassembly: str = ""
    whole: Counts | None = None
    hot: Counts | None = None  # the main loop; in an unrolled kernel, from the first matrix instruction to the last
    hot_is_loop: bool = False


def read(binary: bytes, name: str) -> CodeObject:
    """Describes the kernel of this name, in what hiprtc or NVRTC gave."""
    machine = int.from_bytes(binary[18:20], "little") if binary.startswith(b"\x7fELF") else None
    if machine not in (_AMDGPU, _CUDA):
        raise NotSupportedError(f"the binary of {name} is neither an AMD code object nor a cubin")
    return _read_amd(binary, name) if machine == _AMDGPU else _read_cubin(binary, name)


@functools.cache
def _comgr() -> Any:
    library = libraries.comgr_library()
    if library is None:
        raise NotSupportedError(
            "reading code objects needs ROCm's comgr: set ROCM_PATH or run `dnnjit toolchain install`"
        )
    libraries.bind_hip_python("amd_comgr", library)
    from rocm.comgr import comgr

    return comgr


def _read_amd(binary: bytes, name: str) -> CodeObject:
    comgr = _comgr()
    try:
        metadata = comgr.parse_code_obj_metadata(binary, len(binary))
    except RuntimeError as error:
        raise NotSupportedError(f"comgr could not read the code object of {name}: {error}") from error
    kernel = next((kernel for kernel in metadata["amdhsa.kernels"] if kernel[".name"] == name), None)
    if kernel is None:
        raise NotSupportedError(f"the code object has no kernel named {name}")

    def number(key: str) -> int:
        return int(kernel.get(key, 0))

    isa = metadata["amdhsa.target"]
    architecture = isa.partition("--")[2].partition(":")[0]
    code = _disassemble(binary, name, isa)
    wave, threads = number(".wavefront_size"), number(".max_flat_workgroup_size")
    registers, lds = number(".vgpr_count"), number(".group_segment_fixed_size")
    has_matrix = any(is_matrix(instruction.text) for instruction in code)
    hot = find_hot_code(code, wave, is_matrix_kernel=has_matrix)
    return CodeObject(
        name=name,
        vector_registers=registers,
        scratch_bytes=number(".private_segment_fixed_size"),
        lds_bytes=lds,
        parameters=tuple(
            Parameter(int(argument[".offset"]), int(argument[".size"]), argument[".value_kind"] == "global_buffer")
            for argument in kernel.get(".args", ())
            if not argument[".value_kind"].startswith("hidden")
        ),
        max_threads=threads,
        architecture=architecture,
        accumulator_registers=number(".agpr_count"),
        scalar_registers=number(".sgpr_count"),
        spills=number(".vgpr_spill_count") + number(".sgpr_spill_count"),
        waves_per_simd=waves_per_simd(architecture, registers, lds, -(-threads // wave)),
        disassembly="".join(f"{address:6x}  {text}\n" for address, text in code),
        whole=count(code, wave, is_matrix_kernel=has_matrix),
        hot=count(code[hot[0]], wave, is_matrix_kernel=has_matrix) if hot else None,
        hot_is_loop=bool(hot and hot[1]),
    )


def _disassemble(binary: bytes, name: str, isa: str) -> list[Instruction]:
    comgr = _comgr()
    symbol = comgr.parse_code_symbols(binary, len(binary))[name]
    program = binary[symbol["code_object_offset"] :][: symbol["size"]]
    code: list[Instruction] = []
    last_read = 0

    # comgr prints no addresses, which branches need, but it asks for each instruction's bytes just before printing it.
    @ctypes.CFUNCTYPE(ctypes.c_uint64, ctypes.c_uint64, ctypes.c_void_p, ctypes.c_uint64, ctypes.c_void_p)  # type: ignore[untyped-decorator]
    def fetch(address: int, destination: int, size: int, _: int) -> int:
        nonlocal last_read
        last_read, data = address, program[address : address + size]
        ctypes.memmove(destination, data, len(data))
        return len(data)

    @ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_void_p)  # type: ignore[untyped-decorator]
    def append(text: bytes, _: int) -> None:
        code.append(Instruction(last_read, text.decode().strip()))

    comgr.disassemble_program(isa, program, read_memory_cb=fetch, append_instruction_cb=append)
    return code


# A SIMD's registers a lane, the step that they are given out in, its most waves, and four SIMDs' LDS in KiB.
_RESOURCES = {
    "gfx90[02689c]": (256, 4, 10, 64),
    "gfx90a|gfx942": (512, 8, 8, 64),
    "gfx950": (512, 8, 8, 160),
    "gfx101.": (1024, 8, 20, 128),
    "gfx103.|gfx110[23]|gfx115[023]": (1024, 16, 16, 128),
    "gfx110[01]|gfx1151|gfx120.": (1536, 24, 16, 128),
}


def waves_per_simd(architecture: str, registers: int, lds_bytes: int, waves_per_block: int) -> int | None:
    """How many waves of whole blocks fit each SIMD, given the registers and LDS that they take."""
    for pattern, (register_file, step, most, lds_kib) in _RESOURCES.items():
        if re.fullmatch(pattern, architecture):
            waves = min(most, register_file // max(step, -(-registers // step) * step))
            blocks = min(4 * waves // waves_per_block, lds_kib * 1024 // max(lds_bytes, 1))
            return max(1, blocks * waves_per_block // 4)
    return None


_MAX_THREADS, _FRAME_SIZE, _PARAMETER, _REGISTERS = 0x05, 0x11, 0x17, 0x2F  # attributes in a cubin's .nv.info


def _read_cubin(binary: bytes, name: str) -> CodeObject:
    start, (size, number, names_at) = struct.unpack_from("<Q", binary, 40)[0], struct.unpack_from("<3H", binary, 58)
    headers = [struct.unpack_from("<I20xQQ", binary, start + size * n) for n in range(number)]
    names = binary[headers[names_at][1] :][: headers[names_at][2]]
    sections = {names[at : names.index(0, at)].decode(): (offset, size) for at, offset, size in headers}
    if f".text.{name}" not in sections:
        raise NotSupportedError(f"the cubin has no kernel named {name}")

    def attributes(section: str, wanted: int, layout: str) -> Iterator[tuple[int, ...]]:
        at, size = sections[section]
        end = at + size
        while at < end:
            form, attribute, length = struct.unpack_from("<BBH", binary, at)
            if attribute == wanted:
                yield struct.unpack_from(layout, binary, at + 4)
            at += 4 + (length if form == 4 else 0)

    own = f".nv.info.{name}"
    return CodeObject(
        name=name,
        vector_registers=max(value for _, value in attributes(".nv.info", _REGISTERS, "<II")),
        scratch_bytes=max(value for _, value in attributes(".nv.info", _FRAME_SIZE, "<II")),
        lds_bytes=sections.get(f".nv.shared.{name}", (0, 0))[1],
        parameters=tuple(
            Parameter(offset, flags >> 18, None) for _, offset, flags in sorted(attributes(own, _PARAMETER, "<4xHHI"))
        ),
        max_threads=next((x * y * z for x, y, z in attributes(own, _MAX_THREADS, "<3I")), 1024),
    )
