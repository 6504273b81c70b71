"""The instruction that multiplies a product's operands, and the form in which it takes them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from dnnjit._dtypes import DataType
from dnnjit.backends.gpu import instructions
from dnnjit.backends.gpu.instructions import Instruction, instruction_for
from dnnjit.backends.gpu.targets import GpuTarget
from dnnjit.ir import scalar
from dnnjit.ir.anchors import Contract, Kernel, with_results
from dnnjit.ir.nibbles import nibbles
from dnnjit.ir.quantised import Parts, is_op, is_quantised
from dnnjit.ir.scalar import FLOAT, Expr, Op

_MX_BLOCK = 32
_FNUZ = DataType.FP8_E4M3_FNUZ


class Scales(NamedTuple):
    """Factors of the two operands that change every `block` along K, and so are applied to sums that long."""

    exprs: tuple[Expr | None, ...]
    block: int
    are_in_hardware: bool = False  # they are E8M0 powers, which the instruction takes


class Multiplied(NamedTuple):
    anchor: Contract
    instruction: Instruction
    scales: Scales | None = None


def multiplied(anchor: Contract, target: GpuTarget, avoid: frozenset[str], m_operand: int) -> Iterator[Multiplied]:
    """The ways that lose nothing, with the fastest instruction first, and last the type that was given.

    Quantised numbers are often exact in a narrower type than that.
    """
    if anchor.accumulator is FLOAT and any(map(is_quantised, anchor.operands)):
        for found in _narrower(anchor, target, avoid, m_operand):
            is_usable = (
                not (scales := found.scales) or scales.are_in_hardware or scales.block >= found.instruction.depth
            )
            if is_usable and found.instruction.kind != "fma" and found.instruction.notes.isdisjoint(avoid):
                yield found
    instruction = instruction_for(target, anchor.operands[0].dtype, anchor.accumulator, avoid)
    if instruction.kind == "fma" and anchor.accumulator is FLOAT:
        anchor = unrounded(anchor)
    operands = tuple(scalar.cast(x, instruction.operand) for x in anchor.operands)
    yield Multiplied(replace(anchor, operands=operands), instruction)


def unrounded(anchor: Contract) -> Contract:
    """For multiplying in float32."""
    if anchor.accumulator is not FLOAT or not any(map(is_quantised, anchor.operands)):
        return anchor
    return replace(anchor, operands=tuple(Parts.of(x).whole if is_quantised(x) else x for x in anchor.operands))


def _narrower(anchor: Contract, target: GpuTarget, avoid: frozenset[str], m_operand: int) -> Iterator[Multiplied]:
    parts = [Parts.of(x) for x in anchor.operands]
    is_scaled, block = any(x.scale for x in parts), min(x.block(anchor.over[-1]) for x in parts)
    if is_scaled and (len(anchor.over) > 1 or len(parts) > 2):
        return
    scales = Scales(tuple(x.scale for x in parts), block) if is_scaled else None

    def made(operands: Sequence[Expr | None], instruction: Instruction, scales: Scales | None) -> list[Multiplied]:
        return [Multiplied(replace(anchor, operands=tuple(filter(None, operands))), instruction, scales)] * all(
            operands
        )

    codes = [next(filter(None, map(x.held_as, target.fp8)), None) for x in parts]
    types = [x.dtype for x in codes[:2] if x][:: -1 if m_operand else 1]
    powers = [x.scale and _exponent(x.scale) for x in parts]
    in_hardware = Scales(tuple(powers), block, True) if scales else None
    if target.has_scaled_products and block >= _MX_BLOCK and list(map(bool, powers)) == [bool(x.scale) for x in parts]:
        if len(types) == 2:
            yield from made(codes, instructions.scaled_mfma(target, *types), in_hardware)
        yield from _fp4_pairs(anchor, parts, in_hardware, target)
    elif target.has_scaled_products and len(types) == 2:  # with powers of 1, for its rate
        yield from made(codes, instructions.scaled_mfma(target, *types), scales)
    if len(types) == 2:
        yield from made(codes, instructions.fp8(target, *types), scales)
    given = anchor.operands[0].dtype
    halves = [
        instruction_for(target, x, FLOAT, avoid) for x in (DataType.HALF, DataType.BFLOAT16) if given in (x, FLOAT)
    ]
    for instruction in halves:
        yield from made([x.scaled_as(instruction.operand) for x in parts], instruction, None)
    for instruction in halves if scales else ():
        yield from made([x.held_as(instruction.operand) for x in parts], instruction, scales)


def in_own_fp8(kernel: Kernel, target: GpuTarget) -> Kernel:
    """Checkpoints hold OCP's E4M3. Its bits are those of FNUZ numbers half as large, but for minus zero and NaN."""
    anchor = kernel.anchor
    assert isinstance(anchor, Contract)
    if (
        _FNUZ not in target.fp8
        or not all(map(is_quantised, anchor.operands))
        or anchor.accumulator is not FLOAT
        or len(anchor.operands) > 2
    ):
        return kernel
    parts, least = [Parts.of(x) for x in anchor.operands], instructions.fp8(target, _FNUZ, _FNUZ).depth
    others = [x._replace(guard=()).held_as(DataType.FP8_E4M3) for x in parts]
    are_fp8 = all(other or any(map(x.held_as, target.fp8)) for x, other in zip(parts, others))
    if not (are_fp8 and any(others)) or min(x.block(anchor.over[-1]) for x in parts) < least:
        return kernel
    halved = [other and scalar.cast(Op(_FNUZ, (other,), "as_fnuz"), FLOAT) for other in others]
    operands = tuple(
        scalar.cast(x._replace(code=code or x.code).whole, y.dtype)
        for x, code, y in zip(parts, halved, anchor.operands)
    )
    stores = with_results(kernel.stores, {anchor.results[0]: anchor.results[0] * 2 ** sum(map(bool, others))})
    return replace(kernel, anchor=replace(anchor, operands=operands), stores=tuple(stores))


def _exponent(scale: Expr) -> Expr | None:
    is_power = is_op(scale, "convert") and scale.args[0].dtype is DataType.FP8_E8M0
    return scale.args[0] if is_power else None


def _fp4_pairs(
    anchor: Contract, parts: Sequence[Parts], scales: Scales | None, target: GpuTarget
) -> Iterator[Multiplied]:
    """The product along bytes, which the instruction takes as they are."""
    *others, depth = anchor.over
    a, b, *twins = (None if x.zero or x.offset or x.guard else nibbles(x.code, depth) for x in parts)
    if not (a and b) or others or twins or a.is_high_first != b.is_high_first:
        return
    if {(x.dtype, x.per_word) for x in (a, b)} == {(DataType.FP4_E2M1, 2)}:
        operands = a.word, scalar.substitute([b.word], {b.words: a.words.index})[0]
        if scales:
            exprs = (x and scalar.substitute([x], {depth: a.words.index * 2})[0] for x in scales.exprs)
            scales = scales._replace(exprs=tuple(exprs), block=scales.block // 2)
        instruction = instructions.scaled_mfma(target, a.dtype, b.dtype)
        yield Multiplied(replace(anchor, over=(a.words,), operands=operands), instruction, scales)
