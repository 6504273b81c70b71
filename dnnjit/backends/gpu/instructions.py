"""Matrix instructions, as data.

Each is presented as a wave's product of two 16-row blocks, which lanes read from LDS in cells of 16 bytes. Where the
hardware's K is shorter than a cell, the instruction repeats. Which k a lane feeds never matters, as long as both
operands agree.

A lane's results span several rows of one operand, called `near` because those results are made neighbours in the
output, and one or two rows of the other, called `far`.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from dnnjit._dtypes import DataType
from dnnjit.backends.gpu.targets import GpuTarget
from dnnjit.ir.index import ZERO, Index

BLOCK = 16  # rows
CELL = 16  # bytes


@dataclass(frozen=True)
class Lanes:
    """Who feeds and who receives what. A near row is named by the group and the element that receive it."""

    elements: int  # near rows among a lane's results
    columns: int  # far rows among them, evenly spaced
    cells: int  # along K
    receives: Callable[[Index], tuple[Index, Index]]  # a lane's group, and its first far row
    near: Callable[[Index], list[tuple[Index, Index, Index]]]  # the group, element and cell of each read
    far: Callable[[Index], list[tuple[Index, Index]]]  # the row and cell of each read
    register: Callable[[Index, Index], Index] = lambda element, column: element


def _by_sixteen(lane: Index) -> tuple[Index, Index]:
    return lane // 16, lane % 16


def _one_cell(lane: Index) -> list[tuple[Index, Index]]:
    return [(lane % 16, lane // 16)]


def _duplicated(cells: int) -> Lanes:
    """RDNA 3: both halves of a wave feed the whole of K."""
    every = [Index.of(cell) for cell in range(cells)]
    return Lanes(
        8,
        1,
        cells,
        _by_sixteen,
        near=lambda lane: [(lane % 2, lane % 16 // 2, cell) for cell in every],
        far=lambda lane: [(lane % 16, cell) for cell in every],
    )


def _plain(wave: int) -> Lanes:
    """Without a matrix instruction, a lane reads every row that its results need."""
    elements = BLOCK * 8 // wave
    return Lanes(
        elements,
        2,
        1,
        receives=lambda lane: (lane // 8, lane % 8),
        near=lambda lane: [(lane // 8, Index.of(element), ZERO) for element in range(elements)],
        far=lambda lane: [(lane % 8, ZERO), (lane % 8 + 8, ZERO)],
        register=lambda element, column: column * elements + element,
    )


_MFMA = Lanes(4, 1, 4, _by_sixteen, lambda lane: [(lane % 16 // 4, lane % 4, lane // 16)], _one_cell)
_WMMA = Lanes(8, 1, 2, _by_sixteen, lambda lane: [(lane % 16 // 8, lane % 8, lane // 16)], _one_cell)
# The reads are the row addresses that lanes give to ldmatrix.
_MMA = Lanes(
    4,
    2,
    2,
    receives=lambda lane: (lane % 4, lane // 4),
    near=lambda lane: [(lane % 8 // 2, lane % 16 // 8 * 2 + lane % 2, lane // 16)],
    far=_one_cell,
    register=lambda element, column: element // 2 * 4 + column * 2 + element % 2,
)


@dataclass(frozen=True)
class Instruction:
    kind: str  # the macro of templates/hip/instructions.j2 that spells it
    name: str
    operand: DataType
    lanes: Lanes
    rate: int  # multiply-adds a clock in a compute unit, roughly
    argument: str = ""  # the C++ type of the builtin's operands
    waves: int = 4  # in a block
    sums: int = 128  # registers that a lane can spare for results
    notes: frozenset[str] = frozenset({"TENSOR_CORE"})


_F32, _F16, _BF16, _I8 = DataType.FLOAT, DataType.HALF, DataType.BFLOAT16, DataType.INT8


def _mfma(name: str, operand: DataType, argument: str, rate: int) -> Instruction:
    return Instruction("mfma", f"mfma_{name}", operand, _MFMA, rate, argument)


def _wmma(name: str, operand: DataType, argument: str, lanes: Lanes, rate: int) -> Instruction:
    return Instruction("wmma", f"wmma_{name}", operand, lanes, rate, argument, waves=8, sums=64)


_MFMA_F32 = _mfma("f32_16x16x4f32", _F32, "float", 128)
_MFMA_F16 = _mfma("f32_16x16x16f16", _F16, "Vec<_Float16, 4>", 512)
_MFMA_BF16 = _mfma("f32_16x16x16bf16_1k", _BF16, "Vec<short, 4>", 512)
_MFMA_I8 = _mfma("i32_16x16x16i8", _I8, "int", 512)
_FLUSHING = frozenset({"TENSOR_CORE", "FLUSHES_SUBNORMALS"})

_BY_FAMILY = {
    "cdna1": (_MFMA_F32, _MFMA_F16, _mfma("f32_16x16x8bf16", _BF16, "Vec<short, 2>", 256), _MFMA_I8),
    "cdna2": (_MFMA_F32, replace(_MFMA_F16, notes=_FLUSHING), replace(_MFMA_BF16, notes=_FLUSHING), _MFMA_I8),
    "cdna3": (
        _MFMA_F32,
        replace(_MFMA_F16, rate=1024),
        replace(_MFMA_BF16, rate=1024),
        _mfma("i32_16x16x32_i8", _I8, "long", 2048),
    ),
    "rdna3": (
        _wmma("f32_16x16x16_f16_w32", _F16, "Vec<_Float16, 16>", _duplicated(2), 512),
        _wmma("f32_16x16x16_bf16_w32", _BF16, "Vec<short, 16>", _duplicated(2), 512),
        _wmma("i32_16x16x16_iu8_w32", _I8, "Vec<int, 4>", _duplicated(1), 512),
    ),
    "rdna4": (
        _wmma("f32_16x16x16_f16_w32_gfx12", _F16, "Vec<_Float16, 8>", _WMMA, 1024),
        _wmma("f32_16x16x16_bf16_w32_gfx12", _BF16, "Vec<short, 8>", _WMMA, 1024),
        _wmma("i32_16x16x16_iu8_w32_gfx12", _I8, "Vec<int, 2>", _WMMA, 2048),
    ),
    "sm_75": (Instruction("mma", "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32", _F16, _MMA, 512),),
    "sm_80": (
        Instruction("mma", "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32", _F16, _MMA, 1024),
        Instruction("mma", "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32", _BF16, _MMA, 1024),
        Instruction("mma", "mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32", _I8, _MMA, 2048),
    ),
}


def instruction_for(target: GpuTarget, operand: DataType, accumulator: DataType, avoid: frozenset[str]) -> Instruction:
    """A matrix instruction if there is one that may be used, else plain multiply-adds in the accumulator's type."""
    if accumulator is (_F32 if operand.is_float else DataType.INT32):
        for instruction in _BY_FAMILY.get(target.family, ()):
            if instruction.operand is operand and instruction.notes.isdisjoint(avoid):
                return instruction
    lanes, waves = _plain(target.wave), 256 // target.wave
    sums = 32 if target.family == "gcn" else 64  # There, each of two waves gets only 128 registers.
    return Instruction("fma", "fma", accumulator, lanes, 96, waves=waves, sums=sums, notes=frozenset())
