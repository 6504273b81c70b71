"""Codes with a scale for each block, and the same bits as another type."""

from __future__ import annotations

import itertools

import numpy as np

from dnnjit._dtypes import DataType
from dnnjit._spec import GraphSpec, Role
from dnnjit.reference import _movement
from dnnjit.reference._call import OPERATIONS, Call, defines
from dnnjit.reference._interval import Array, Interval
from dnnjit.reference._rounding import convert, round_to, round_up, smallest, unit


def _hull(value: Array, ends: list[Array]) -> Interval:
    return Interval.between(value, np.minimum.reduce(ends), np.fmax.reduce(ends))


def _spread(x: Interval, blocks: tuple[int, ...], dims: tuple[int, ...]) -> Interval:
    """For each element, its block's."""
    counts = [-(-size // block) for size, block in zip(dims, blocks)]
    places = np.ix_(*(np.arange(size) // block for size, block in zip(dims, blocks)))
    return x.map(lambda end: np.broadcast_to(end, counts)[places])


@defines("block_scale_quantize")
def quantize(call: Call, x: Interval) -> tuple[Interval, Interval]:
    (codes, scales), axis, block = call.output_types, call.attrs["axis"], call.attrs["block_size"]

    def scale_for(sizes: Array) -> Array:
        greatest = np.maximum.reduceat(sizes, np.arange(0, sizes.shape[axis], block), axis)
        return round_up(round_to(greatest / codes.greatest, call.compute), scales)

    least = np.where(x.straddles(0), 0.0, np.minimum(np.abs(x.lo), np.abs(x.hi)))
    scale = Interval.between(scale_for(np.abs(x.value)), scale_for(least), scale_for(x.magnitude))
    blocks = tuple(block if at == axis else 1 for at in range(x.value.ndim))
    divisor = _spread(scale, blocks, call.dims).map(lambda end: np.where(end == 0, 1.0, end))
    ends = [a / b for a, b in itertools.product((x.lo, x.hi), (divisor.lo, divisor.hi))]
    return _hull(x.value / divisor.value, ends).forget((divisor.lo > divisor.hi) & x.in_doubt), scale


@defines("block_scale_dequantize")
def dequantize(call: Call, x: Interval, *parameters: Interval | None) -> Interval:
    nothing = Interval.exactly(np.zeros(()))
    scale, zero, offset = (_spread(each or nothing, call.attrs["block_size"], call.dims) for each in parameters)
    roundings = 1 + (parameters[1] is not None)
    if call.attrs["is_shift"]:
        scale, roundings = Interval(*(np.exp2(-end) for end in (scale.value, scale.hi, scale.lo))), roundings + 6
    value = (x.value - zero.value) * scale.value
    ends = [a * b for a, b in itertools.product((x.lo - zero.hi, x.hi - zero.lo), (scale.lo, scale.hi))]
    scaled = _hull(value, ends)
    y = Interval.between(value + offset.value, scaled.lo + offset.lo, scaled.hi + offset.hi)
    # A product may sum 4-bit codes from 0 to 15, and take the zero point out afterwards.
    terms = scaled.magnitude + offset.magnitude + scale.magnitude * (zero.magnitude + 16) * call.is_multiplied
    are_whole = all(each.is_exact and np.all(each.value == np.rint(each.value)) for each in (x, scale, zero, offset))
    if are_whole and np.max(terms) < 2**24 and not call.attrs["is_shift"]:
        return Interval.exactly(y.value)
    slack = np.where(np.isfinite(terms), 2 * roundings * unit(call.compute) * terms + smallest(call.compute), 0.0)
    return y.widen(lambda _: slack * (terms > 0))


def dequantised_operands(spec: GraphSpec) -> set[int]:
    """The virtual tensors by which dequantised numbers reach a product, which need not round them to 16 bits."""
    source: dict[int | None, int | None] = {}
    for node in spec.nodes:
        is_moved = OPERATIONS[node.op].__module__ == _movement.__name__ or node.attrs.get("mode") == "IDENTITY"
        if node.op == "block_scale_dequantize" or (is_moved and node.inputs[0] in source):
            (made,) = node.outputs
            if made is not None and spec.tensors[made].role is Role.VIRTUAL and spec.tensors[made].dtype.bits >= 16:
                source[made] = node.inputs[0]
    found = set()
    for node in spec.nodes:
        for at in node.inputs[:2] if "matmul" in node.op or node.op.startswith("conv_") else ():
            while at is not None and at in source:
                found.add(at)
                at = source[at]
    return found


@defines("reinterpret", converts=False)
def reinterpret(call: Call, x: Interval) -> Interval:
    source, target = DataType(call.attrs["source"]), DataType(call.attrs["target"])
    held = np.ascontiguousarray(x.value).astype(source.numpy).view(np.uint8)
    bits = np.unpackbits(held[..., None], -1, min(source.bits, 8), "little").reshape(*call.dims, -1)
    words = np.packbits(bits, -1, "little").view(target.numpy)[..., 0]
    in_doubt = np.repeat(x.in_doubt | np.isnan(x.value), source.bits, -1).reshape(*call.dims, -1).any(-1)
    return convert(Interval.exactly(words.astype(np.float64)), target).forget(in_doubt)
