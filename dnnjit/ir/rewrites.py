"""Rewrites of a kernel that every back end uses. Whether one pays is for a back end's schedule to decide."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from dnnjit._spec import Role
from dnnjit.ir import scalar
from dnnjit.ir.anchors import Attend, Axes, Contract, Kernel, Map, Reduce, Rows, Store, extent, with_results
from dnnjit.ir.binding import Binding, bind_stores, flat, points
from dnnjit.ir.index import Var, guard
from dnnjit.ir.scalar import Expr
from dnnjit.ir.value import Value, packed_strides


class Partials(Value):
    """The results of a split. With run-time sizes they can outgrow the 32-bit offsets of the graph's tensors."""


def _stored(expr: Expr, axes: Axes, kind: type[Value] = Value) -> tuple[Store, Expr]:
    """A store to a new temporary that is laid out in the order of `axes`, and the load that reads it back."""
    dims = tuple(axis.extent for axis in axes)
    value, offset = kind(expr.dtype, dims, packed_strides(dims, range(len(dims)))), flat(axes)
    return Store(value, offset, expr), scalar.load(value, offset)


def pack(operand: Expr, axes: Axes) -> tuple[Kernel, Expr]:
    """A kernel that copies an operand in the order of `axes`, and the load that takes the operand's place."""
    store, load = _stored(operand, axes)
    return Kernel(Map(axes), (store,)), load


def split_reduction(kernel: Kernel, axes: Axes, split: Var) -> tuple[tuple[Store, ...], Kernel]:
    """Stores of a partial result for each `split`, and the finish kernel that merges those and runs the epilogue.

    It serves reductions, a product's K and a product's statistics. `axes` are the anchor's, in the order to store them.
    """
    anchor = kernel.anchor
    assert isinstance(anchor, Reduce | Contract | Attend)
    pairs = [_stored(result, (split, *axes), Partials) for result in anchor.results]
    if isinstance(anchor, Attend) and anchor.is_softmax:  # a row has one greatest score and one total
        for at, result in list(enumerate(anchor.results))[1:]:
            store, load = _stored(result, (split, *(axis for axis in axes if axis != anchor.col)), Partials)
            pairs[at] = replace(store, guard=guard([-anchor.col.index])), load
    stores, loads = zip(*pairs)
    return stores, Kernel(Reduce(axes, (split,), anchor.combiner, loads), kernel.stores)


def as_reduction(product: Contract, operands: Sequence[Expr], stores: tuple[Store, ...]) -> Kernel:
    """A product that is too thin for tiles, as a plain sum. `operands` are its own, or packed copies of them."""
    a, *others = (scalar.cast(operand, product.accumulator) for operand in operands)
    return Kernel(Reduce(product.axes, product.over, product.combiner, tuple(a * b for b in others)), stores)


def attention_as_reduction(anchor: Attend) -> Reduce:
    """Attention whose weights read no product, one pair of a row and a key at a time."""
    assert not anchor.depths
    one, mask = scalar.const(1, anchor.accumulator), anchor.mask
    rest: tuple[Expr, ...] = ()
    if anchor.is_softmax:
        mask &= scalar.apply("ne", anchor.score, -math.inf)
        rest = (scalar.select(mask, anchor.score, anchor.accumulator.least), scalar.select(mask, one, 0))
    weights = scalar.rewrite(anchor.weights, lambda expr: one if expr is anchor.exponential else expr)
    terms = (
        scalar.select(mask & scalar.apply("ne", weight, 0), weight * scalar.cast(value, anchor.accumulator), 0)
        for weight, value in zip(weights, anchor.values)
    )
    return Reduce(anchor.axes, anchor.over, anchor.combiner, (*terms, *rest))


def unroll_reduction(kernel: Kernel) -> Kernel:
    """A reduction over a few points, written out as a map."""
    anchor = kernel.anchor
    assert isinstance(anchor, Reduce) and not kernel.input_stores
    states = [tuple(scalar.substitute(anchor.operands, point)) for point in points(anchor.over)]
    results = dict(zip(anchor.results, anchor.combiner.merge_all(states)))
    return Kernel(Map(anchor.axes), tuple(with_results(kernel.stores, results)))


def ahead_of_rows(finish: Kernel, kernel: Kernel) -> Kernel | None:
    """A row kernel that first does the work of a split's finish kernel, if it reads those results in step."""
    anchor, finish = kernel.anchor, unroll_reduction(finish)
    assert isinstance(anchor, Rows)
    axes = sorted(finish.anchor.axes, key=lambda axis: -finish.stores[0].offset.mean_stride(axis))
    if extent(axes) != anchor.row.extent * anchor.column.extent or any(store.guard for store in finish.stores):
        return None
    if any(value.role is Role.INPUT and value in kernel.reads for value in finish.reads):
        return None  # which an output of the row kernel may replace
    position = anchor.row.index * anchor.column.extent + anchor.column.index
    stores = bind_stores(finish.stores, [Binding(tuple(axes), position, True)])
    at_hand = {(store.value, store.offset): store.expr for store in stores}

    def forwarded(expr: Expr) -> Expr:
        found = at_hand.get((expr.value, expr.offset)) if isinstance(expr, scalar.Load) and not expr.guard else None
        return found or expr

    merged = kernel.rewritten(forwarded)
    merged = replace(merged, input_stores=(*stores, *merged.input_stores))
    is_linear = all(index.stride(anchor.column) is not None for index in scalar.indices(merged.exprs))
    offsets = [*(load.offset for load in scalar.loads(merged.exprs)), *(store.offset for store in stores)]
    is_contiguous = all(offset.stride(anchor.column) in (0, 1) for offset in offsets)
    return merged if is_linear and is_contiguous and set(merged.reads).isdisjoint(finish.writes) else None
