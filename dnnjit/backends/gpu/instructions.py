"""Matrix instructions, as data.

Each is presented as a wave's product of a fragment of M rows with one of N rows, which lanes read from LDS in packets
of 16 bytes. Where its K is shorter than what the lanes have read, the instruction repeats. Which k a lane feeds never
matters, as long as both operands agree. A lane's results span several rows of M, and one or two of N.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable
from dataclasses import dataclass, replace

from dnnjit._dtypes import DataType
from dnnjit.backends.gpu.targets import GpuTarget
from dnnjit.ir.index import ZERO, Index

PACKET = 16  # bytes
_FMA_RATE = 96


@dataclass(frozen=True)
class LaneMap:
    """Who feeds and who receives what. A row of M is named by the group and the element that receive it."""

    elements: int  # rows of M among a lane's results
    columns: int  # rows of N among them, evenly spaced
    packets: int  # along K
    receives: Callable[[Index], tuple[Index, Index]]  # a lane's group, and its first row of N
    feeds_m: Callable[[Index], list[tuple[Index, Index, Index]]]  # the group, element and packet of each read
    feeds_n: Callable[[Index], list[tuple[Index, Index]]]  # the row and packet of each read
    register: Callable[[Index, Index], Index] = lambda element, column: element
    is_duplicated: bool = False  # every lane reads all the packets

    @property
    def reads(self) -> int:
        """The packets with which a lane feeds a matrix instruction's operand."""
        return len(self.feeds_n(ZERO))


def _by_sixteen(lane: Index) -> tuple[Index, Index]:
    return lane // 16, lane % 16


def _one_packet(lane: Index) -> list[tuple[Index, Index]]:
    return [(lane % 16, lane // 16)]


def _duplicated(packets: int) -> LaneMap:
    """RDNA 3: both halves of a wave feed the whole of K."""
    every = [Index.of(packet) for packet in range(packets)]
    return LaneMap(
        8,
        1,
        packets,
        _by_sixteen,
        feeds_m=lambda lane: [(lane % 2, lane % 16 // 2, packet) for packet in every],
        feeds_n=lambda lane: [(lane % 16, packet) for packet in every],
        is_duplicated=True,
    )


def _plain(wave: int) -> LaneMap:
    """Without a matrix instruction, a lane reads every row that its results need."""
    elements = 16 * 8 // wave
    return LaneMap(
        elements,
        2,
        1,
        receives=lambda lane: (lane // 8, lane % 8),
        feeds_m=lambda lane: [(lane // 8, Index.of(element), ZERO) for element in range(elements)],
        feeds_n=lambda lane: [(lane % 8, ZERO), (lane % 8 + 8, ZERO)],
        register=lambda element, column: column * elements + element,
    )


def _mfma_lanes(size: int) -> LaneMap:
    """Rows of M go to the groups of lanes in turn, four at a time."""
    groups = 64 // size
    return LaneMap(
        size // groups,
        1,
        groups,
        receives=lambda lane: (lane // size, lane % size),
        feeds_m=lambda lane: [(lane // 4 % groups, lane % size // (4 * groups) * 4 + lane % 4, lane // size)],
        feeds_n=lambda lane: [(lane % size, lane // size)],
    )


_WMMA = LaneMap(8, 1, 2, _by_sixteen, lambda lane: [(lane % 16 // 8, lane % 8, lane // 16)], _one_packet)
_LONG_WMMA = LaneMap(
    8,
    1,
    4,
    _by_sixteen,
    feeds_m=lambda lane: [(lane % 16 // 8, lane % 8, lane // 16 * 2 + packet) for packet in range(2)],
    feeds_n=lambda lane: [(lane % 16, lane // 16 * 2 + packet) for packet in range(2)],
)
# The reads are the row addresses that lanes give to ldmatrix. It fills four neighbouring registers, which are
# one instruction's larger operand, or the smaller ones of two.
_MMA = LaneMap(
    4,
    2,
    2,
    receives=lambda lane: (lane % 4, lane // 4),
    feeds_m=lambda lane: [(lane % 8 // 2, lane // 16 * 2 + lane % 2, lane // 8 % 2)],
    feeds_n=_one_packet,
    register=lambda element, column: element // 2 * 4 + column * 2 + element % 2,
)


@dataclass(frozen=True)
class Instruction:
    kind: str  # the macro of templates/hip/instructions.j2 that spells it
    name: str
    operand: DataType
    m: int
    n: int
    k: int
    lanes: LaneMap
    rate: int  # multiply-adds a clock in a compute unit, roughly
    argument: str = ""  # the C++ type of the builtin's operands
    waves: int = 4  # in a block
    sums: int = 128  # registers that a lane can spare for results
    notes: frozenset[str] = frozenset({"TENSOR_CORE"})
    formats: tuple[int, ...] = ()  # of M and N, for one that takes a scale with each

    @property
    def takes_scales(self) -> bool:
        return bool(self.formats)

    @property
    def depth(self) -> int:
        """The elements along K that one read of LDS gives."""
        return self.lanes.packets * PACKET // self.operand.itemsize


_F32, _F16, _BF16, _I8 = DataType.FLOAT, DataType.HALF, DataType.BFLOAT16, DataType.INT8


def _shape(name: str) -> tuple[int, int, int]:
    """M, N and K, which every instruction has in its name."""
    ((m, n, k),) = re.findall(r"(\d+)[xn](\d+)[xk](\d+)", name)
    return int(m), int(n), int(k)


def mfma(name: str, operand: DataType, argument: str, rate: int) -> Instruction:
    return Instruction("mfma", f"mfma_{name}", operand, *_shape(name), _mfma_lanes(_shape(name)[0]), rate, argument)


def _mma(name: str, operand: DataType, rate: int) -> Instruction:
    """Two of them side by side, with the operands swapped, since a lane's neighbouring results lie along their N."""
    m, n, k = _shape(name)
    return Instruction("mma", f"mma.sync.aligned.{name}", operand, 2 * n, m, k, _MMA, rate)


def _wmma(name: str, operand: DataType, argument: str, lanes: LaneMap, rate: int) -> Instruction:
    return Instruction("wmma", f"wmma_{name}", operand, *_shape(name), lanes, rate, argument, waves=8, sums=64)


_MFMA_F32 = mfma("f32_16x16x4f32", _F32, "float", 128)
_MFMA_F16 = mfma("f32_16x16x16f16", _F16, "Vec<_Float16, 4>", 512)
_MFMA_BF16 = mfma("f32_16x16x16bf16_1k", _BF16, "Vec<short, 4>", 512)
_MFMA_I8 = mfma("i32_16x16x16i8", _I8, "int", 512)
_FLUSHING = frozenset({"TENSOR_CORE", "FLUSHES_SUBNORMALS"})

_BY_FAMILY = {
    "cdna1": (_MFMA_F32, _MFMA_F16, mfma("f32_16x16x8bf16", _BF16, "Vec<short, 2>", 256), _MFMA_I8),
    "cdna2": (_MFMA_F32, replace(_MFMA_F16, notes=_FLUSHING), replace(_MFMA_BF16, notes=_FLUSHING), _MFMA_I8),
    "cdna3": (
        _MFMA_F32,
        replace(_MFMA_F16, rate=1024),
        replace(_MFMA_BF16, rate=1024),
        mfma("i32_16x16x32_i8", _I8, "long", 2048),
    ),
    "cdna4": (
        _MFMA_F32,
        mfma("f32_16x16x32_f16", _F16, "Vec<_Float16, 8>", 2048),
        mfma("f32_16x16x32_bf16", _BF16, "Vec<short, 8>", 2048),
        mfma("i32_16x16x64_i8", _I8, "Vec<int, 4>", 4096),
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
    "gfx125": (
        _wmma("f32_16x16x32_f16", _F16, "Vec<_Float16, 16>", _LONG_WMMA, 4096),
        _wmma("f32_16x16x32_bf16", _BF16, "Vec<short, 16>", _LONG_WMMA, 4096),
        _wmma("i32_16x16x64_iu8", _I8, "Vec<int, 8>", _LONG_WMMA, 8192),
    ),
    "sm_75": (_mma("m16n8k8.row.col.f32.f16.f16.f32", _F16, 512),),
    "sm_80": (
        _mma("m16n8k16.row.col.f32.f16.f16.f32", _F16, 1024),
        _mma("m16n8k16.row.col.f32.bf16.bf16.f32", _BF16, 1024),
        _mma("m16n8k32.row.col.s32.s8.s8.s32", _I8, 2048),
    ),
}


def fp8(target: GpuTarget, m: DataType, n: DataType) -> Instruction:
    """Each is laid out as the target's int8 instruction of its size."""
    kinds = [target.fp8.index(dtype) for dtype in (m, n)]
    if target.vendor == "nvidia":
        found = _mma("m16n8k32.row.col.f32.{1}.{0}.f32".format(*(("e4m3", "e5m2")[kind] for kind in kinds)), m, 2048)
        return replace(found, notes=found.notes | {"REDUCED_PRECISION_REDUCTION"})
    pair = "_".join(("fp8", "bf8")[kind] for kind in kinds)
    if target.family == "rdna4":
        return _wmma(f"f32_16x16x16_{pair}_w32_gfx12", m, "Vec<int, 2>", _WMMA, 2048)
    return mfma(f"f32_16x16x32_{pair}", m, "long", 2048)


def scaled_mfma(target: GpuTarget, m: DataType, n: DataType) -> Instruction:
    """gfx950's. 4-bit operands count as their bytes. Of 8-bit ones, a lane feeds a packet from each half of K."""
    name, lanes = "mfma_scale_f32_16x16x128_f8f6f4", _mfma_lanes(16)
    if m.is_packed:
        return Instruction("scaled", name, DataType.UINT8, 16, 16, 64, lanes, 4096, formats=(4, 4))
    halves = replace(
        lanes,
        packets=8,
        feeds_m=lambda lane: [(*lanes.feeds_m(lane)[0][:2], lane // 16 + half) for half in (0, 4)],
        feeds_n=lambda lane: [(lane % 16, lane // 16 + half) for half in (0, 4)],
    )
    return Instruction("scaled", name, m, 16, 16, 128, halves, 4096, formats=(target.fp8.index(m), target.fp8.index(n)))


def rate_of(target: GpuTarget, schedule: str) -> int:
    """The multiply-adds a clock in a compute unit, by the instruction that a launch's schedule names."""
    pairs = list(itertools.product(target.fp8, repeat=2))
    known = [*_BY_FAMILY.get(target.family, ()), *(fp8(target, *pair) for pair in pairs)]
    known += [scaled_mfma(target, *pairs[0])] if target.has_scaled_products else []
    return max((each.rate for each in known if each.name in schedule), default=_FMA_RATE)


def instruction_for(target: GpuTarget, operand: DataType, accumulator: DataType, avoid: frozenset[str]) -> Instruction:
    """A matrix instruction if there is one that may be used, else plain multiply-adds in the accumulator's type."""
    if accumulator is (_F32 if operand.is_float else DataType.INT32):
        for instruction in _BY_FAMILY.get(target.family, ()):
            if instruction.operand is operand and instruction.notes.isdisjoint(avoid):
                return instruction
    lanes, waves = _plain(target.wave), 256 // target.wave
    sums = 32 if target.family == "gcn" else 64  # There, each of two waves gets only 128 registers.
    return Instruction(
        "fma", "fma", accumulator, 16, 16, 1, lanes, _FMA_RATE, waves=waves, sums=sums, notes=frozenset()
    )
