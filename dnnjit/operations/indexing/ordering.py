"""Operations that follow the order of an axis, or give it one: running sums, extremes' places and sorting."""

from __future__ import annotations

import math
from functools import partial
from typing import Any, Unpack

from dnnjit._dtypes import DataType
from dnnjit.ir import combiners, scalar
from dnnjit.ir.anchors import Map, Part, Scan, Sort
from dnnjit.ir.index import Index, Var
from dnnjit.ir.scalar import Expr, select
from dnnjit.ir.value import Value
from dnnjit.operations.arguments import integers
from dnnjit.operations.entry import Backward, Entries, Operation, Options, T
from dnnjit.operations.indexing import lowering
from dnnjit.operations.indexing.lowering import with_item
from dnnjit.operations.json_form import attributes
from dnnjit.operations.lowering import Lowering
from dnnjit.operations.shapes import Dims, Shapes

INT32, INT64 = DataType.INT32, DataType.INT64
_LONGEST = 2**30  # so that a position, and twice one, fit in 32 bits


def _axis(node: Shapes) -> int:
    x = node.inputs[0]
    axis = node.axis(len(x))
    if x[axis] >= _LONGEST:
        node.fail(f"axis {axis} of {node.show(0)} must be shorter than 2^30")
    if len(x) <= 3:  # no axis holds channels or heads
        node.sizes.free(*x[1:2])
    return axis


def _same_shape(node: Shapes) -> list[Dims]:
    _axis(node)
    return [node.inputs[0]] * 2


def _lower_cumsum(node: Lowering) -> None:
    (x,), (y,), axis = node.inputs, node.outputs, node.attrs["axis"]
    at = with_item(y.coords, axis, y.dims[axis] - 1 - y.coords[axis]) if node.attrs["reverse"] else y.coords
    anchor = Scan(y.axes, y.axes[axis], y.dims[axis], (node.read(x, at), scalar.zero(node.compute)), node.compute)
    node.copy(y, *node.stage(y.dims, y.order, [Part(anchor, at)]))


def _cumsum_gradient(node: Backward) -> list[Any]:
    return [node.g.cumsum(node.loss, node.attrs["axis"], reverse=not node.attrs["reverse"])]


def _compared(node: Lowering) -> Expr:
    """The input's element, in a type that loses nothing of it."""
    (x,) = node.inputs
    return node.read(x, x.coords, x.dtype if x.dtype.bits >= 32 else DataType.FLOAT if x.dtype.is_float else INT32)


def _reversed(x: Expr) -> Expr:
    return -x if x.dtype.is_float else ~x


def _lower_extreme(node: Lowering) -> None:
    (x,), (y,), axis, element = node.inputs, node.outputs, node.attrs["axis"], _compared(node)
    state = element if node.op == "argmax" else _reversed(element), scalar.IndexValue(INT32, (), x.coords[axis])
    _, place = node.reduce(x, [axis], combiners.first_greatest(element.dtype), state)
    node.define(y, lambda at: node.read(place, at, INT32))


def _topk_shape(node: Shapes) -> list[Dims]:
    x, axis, k = node.inputs[0], _axis(node), node.attrs["k"]
    if not 1 <= k <= x[axis]:
        node.fail(f"k must be from 1 to the size of axis {axis} of {node.show(0)}, not {k}")
    node.sizes.fix(count := node.sizes.new(k))
    return [with_item(x, axis, count)] * 2


def _key(x: Expr) -> Expr:
    """An integer in the same order, with NaN above all and both zeros equal."""
    if not x.dtype.is_float:
        return x
    whole = INT32 if x.dtype.bits == 32 else INT64
    magnitude = scalar.bit_cast(scalar.apply("abs", x), whole)
    return select(scalar.is_nan(x), math.inf, select(x < 0, -magnitude, magnitude))


def _origins(node: Lowering, x: Value, axis: int, count: Index) -> Value:
    """Where the first so many come from, as [the other axes..., count]."""
    rows, over, key = x.axes[:axis] + x.axes[axis + 1 :], x.axes[axis : axis + 1], _key(_compared(node))
    key = ~key if node.attrs["largest" if node.op == "topk" else "descending"] else key
    keys = Value.temporary(key.dtype, [each.extent for each in rows + over])
    node.define(keys, lambda at: scalar.substitute([key], dict(zip(rows + over, at)))[0])
    anchor = Sort(rows, Var("place", count), over, (scalar.read(keys, [each.index for each in rows + over]),))
    origins = Value.temporary(INT32, [each.extent for each in anchor.axes])
    part = Part(anchor, tuple(each.index for each in anchor.axes))
    node.add_stage([origins], part, reason="a sort is a kernel of its own", is_closed=True)
    return origins


def _lower_sort(node: Lowering) -> None:
    (x,), y, axis = node.inputs, node.outputs[0], node.attrs["axis"]
    origins, at = _origins(node, x, axis, y.dims[axis]), y.coords
    place = [*at[:axis], *at[axis + 1 :], at[axis]]
    value = lowering.picked(node, x, with_item(at, axis, origins.subscript(place, x.dims[axis]).index), x.dtype)
    # As one anchor, the values and their places take one kernel.
    part = Part(Map(y.axes, (value, scalar.read(origins, place))), at)
    results = [Value.temporary(dtype, y.dims, y.order) for dtype in (x.dtype, INT32)]
    node.add_stage(results, part, reason="it follows a sort")
    for output, result in zip(node.outputs, results):
        node.define(output, partial(scalar.read, result))


def _sort_gradient(node: Backward) -> list[Any]:
    if not (loss := node.losses[0]):
        return []
    zeros = node.g.identity(0.0).set_dim(node.inputs[0].get_dim())
    return [node.g.scatter(zeros, node.outputs[1], loss, node.attrs["axis"], is_unique=True)]


def _number(given: int, what: str = "axis") -> int:
    return integers([given], what)[0]


_extreme = partial(
    Operation,
    "x -> index:int64",
    lambda node: [with_item(node.inputs[0], _axis(node), 1)],
    _lower_extreme,
    lambda node: [],
    attributes(axis=int),
)
_sorting = partial(Operation, "x -> values index:int64", lower=_lower_sort, gradient=_sort_gradient, keeps_type=True)


class Ordering(Entries[T]):
    @Operation("x -> y", _same_shape, _lower_cumsum, _cumsum_gradient, attributes(axis=int, reverse=bool))
    def cumsum(self, input: T, axis: int = -1, *, reverse: bool = False, **options: Unpack[Options]) -> T:
        """Each element plus all before it along the axis, or with `reverse` all after it."""
        return self._add("cumsum", [input], options, axis=_number(axis), reverse=bool(reverse))

    @_extreme()
    def argmax(self, input: T, axis: int = -1, **options: Unpack[Options]) -> T:
        """The place of the first NaN, or else of the first greatest element. The axis keeps a size of 1."""
        return self._add("argmax", [input], options, axis=_number(axis))

    @_extreme()
    def argmin(self, input: T, axis: int = -1, **options: Unpack[Options]) -> T:
        """The place of the first NaN, or else of the first least element. The axis keeps a size of 1."""
        return self._add("argmin", [input], options, axis=_number(axis))

    @_sorting(_topk_shape, json=attributes(k=int, axis=int, largest=bool))
    def topk(self, input: T, k: int, axis: int = -1, largest: bool = True, **options: Unpack[Options]) -> tuple[T, T]:
        """Gives the first k values of `sort`, the largest or the smallest first, and their places."""
        return self._add_node("topk", [input], options, k=_number(k, "k"), axis=_number(axis), largest=bool(largest))

    @_sorting(_same_shape, json=attributes(axis=int, descending=bool))
    def sort(self, input: T, axis: int = -1, descending: bool = False, **options: Unpack[Options]) -> tuple[T, T]:
        """Gives the values in order, and their places. NaN is above every number, and equal values keep their order."""
        return self._add_node("sort", [input], options, axis=_number(axis), descending=bool(descending))
