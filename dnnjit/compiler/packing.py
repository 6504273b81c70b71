"""A graph's 4-bit inputs and outputs, as bytes. In between, each element is a value like any other."""

from __future__ import annotations

from dataclasses import replace

from dnnjit._dtypes import DataType
from dnnjit._spec import Role
from dnnjit.ir import bits, scalar
from dnnjit.ir.anchors import Define
from dnnjit.ir.binding import Binding
from dnnjit.ir.index import ONE, Index, below
from dnnjit.ir.value import Value, packed_strides


def as_virtual(value: Value) -> Value:
    return Value.temporary(value.dtype, value.dims, value.order)


def unpacking(node: int, given: Value, made: Value) -> Define:
    stored = replace(given, dtype=DataType.UINT8, dims=(given.span.ceil_div(2),), strides=(ONE,))
    at = given.offset(made.coords)
    return Define(node, made, bits.field(scalar.read(stored, [at // 2]), at % 2, made.dtype))


def packing(node: int, made: Value, wanted: Value) -> Define:
    """`wanted` has no gaps. Bytes keep its axes unless rows share them."""
    order = [axis for axis in wanted.order if wanted.dims[axis] != 1] or [0]
    whole = len(order) - 1 if wanted.dims[order[-1]].multiple_of % 2 == 0 else 0
    outer, run = order[:whole], tuple(made.axes[axis] for axis in order[whole:])
    length = wanted.dims[order[-1]] if whole else wanted.count
    dims = (*(wanted.dims[axis] for axis in outer), length.ceil_div(2))
    stored = Value(
        DataType.UINT8, dims, packed_strides(dims, range(len(dims))), Role.OUTPUT, wanted.alignment, wanted.position
    )

    def element(at: Index) -> scalar.Expr:
        binding, kept = Binding(run, at, True), dict(zip(outer, stored.coords))
        coords = [kept.get(axis) or binding.apply(coord) for axis, coord in enumerate(made.coords)]
        inside = [below(at, length)] * (length.multiple_of % 2)
        return scalar.where(inside, scalar.read(made, coords), scalar.zero(made.dtype))

    return Define(node, stored, bits.joined([element(stored.coords[-1] * 2 + half) for half in range(2)], stored.dtype))
