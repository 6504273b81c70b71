"""Operators that read, write or find elements by indices."""

from __future__ import annotations

import math
from typing import Any

from dnnjit._errors import GraphError
from dnnjit.frontends.onnx.algebra.arrays import (
    along,
    axis_in,
    element,
    gathered,
    ordered,
    part,
    put,
    reduced,
    reshaped,
    scattered,
    split,
    stacked,
    taken,
    unsqueezed,
)
from dnnjit.frontends.onnx.algebra.types import BOOL, INT32, INT64
from dnnjit.frontends.onnx.algebra.values import Value, cast, equal, expanded, full, pointwise, positions, where
from dnnjit.frontends.onnx.operators.table import numbers, rule

rule("Gather")(lambda x, index, *, axis=0: taken(x, [index], axis_in(axis, x.rank)))
rule("GatherElements")(lambda x, index, *, axis=0: gathered(x, index, axis_in(axis, x.rank)))


def _coordinates(index: Value) -> list[Value]:
    return [element(index, -1, at) for at in range(index.dims[-1])]


@rule("GatherND")
def _gather_points(x: Value, index: Value, *, batch_dims: int = 0) -> Value:
    batches = [positions(size, index.rank - 2 - axis) for axis, size in enumerate(x.dims[:batch_dims])]
    if batch_dims + index.dims[-1] > x.rank:
        raise GraphError(f"the indices {index.shown} do not fit the data {x.shown}")
    return taken(x, [*batches, *_coordinates(index)])


@rule("ScatterElements", "Scatter", reduction=("none", "add"))
def _scatter_elements(x: Value, index: Value, source: Value, *, axis: int = 0, reduction: str = "none") -> Value:
    return scattered(x, index, source, axis_in(axis, x.rank), reduction == "add")


@rule("ScatterND", reduction=("none", "add"))
def _scatter_points(x: Value, index: Value, source: Value, *, reduction: str = "none") -> Value:
    if index.rank == 1:
        index, source = unsqueezed(index, 0), unsqueezed(source, 0)
    return put(x, _coordinates(index), source, reduction == "add")


@rule("TensorScatter", mode=("linear", "circular"))
def _append(cache: Value, new: Value, starts: Value | None = None, *, axis: int = -2, mode: str = "linear") -> Value:
    axis = axis_in(axis, cache.rank)
    at = along(positions(new.dims[axis]), axis, new.rank) + (along(starts, 0, new.rank) if starts else 0)
    return scattered(
        cache, expanded(at if mode == "linear" else pointwise("mod", at, cache.dims[axis]), new.dims), new, axis
    )


@rule("OneHot")
def _one_hot(index: Value, depth: Value, values: Value, *, axis: int = -1) -> Value:
    (count,), index = numbers(cast(depth, INT64)), unsqueezed(cast(index, INT64), axis)
    off, on = split(values, 0, 2)
    return where(
        equal(where(index < 0, index + count, index), along(positions(count), axis % index.rank, index.rank)), on, off
    )


@rule("ReverseSequence")
def _reverse_sequence(x: Value, lengths: Value, *, batch_axis: int = 1, time_axis: int = 0) -> Value:
    return reversed_within(x, along(lengths, batch_axis, x.rank), time_axis)


def reversed_within(x: Value, lengths: Value, axis: int) -> Value:
    """The lengths broadcast to x. What lies past them stays."""
    at, lengths = along(positions(x.dims[axis]), axis, x.rank), cast(lengths, INT64)
    return gathered(x, expanded(where(at < lengths, lengths - 1 - at, at), x.dims), axis)


@rule("TopK")
def _top(x: Value, given: Any = None, *, axis: int = -1, largest: int = 1, sorted: int = 1, k: int = 0) -> list[Value]:
    (count,) = numbers(given or [k])
    return [part(each, axis, 0, count) for each in ordered(x, axis_in(axis, x.rank), bool(largest))]


def _places_of(mask: Value) -> Value:
    """Of its true elements, as if it were flat. Their number cuts the plan."""
    flags = cast(reshaped(cast(mask, BOOL), [mask.count]), INT32)
    (count,) = numbers(reduced(flags, [0], "ADD"))
    return part(ordered(flags, 0, descending=True)[1], 0, 0, count)


@rule("NonZero")
def _nonzero(x: Value) -> Value:
    flat = _places_of(x)
    rows = [pointwise("mod", flat / math.prod(x.dims[axis + 1 :]), size) for axis, size in enumerate(x.dims)]
    return stacked(rows) if rows else full([0, flat.count], 0, INT64)


@rule("Compress")
def _compress(x: Value, mask: Value, *, axis: int | None = None) -> Value:
    x, axis = (reshaped(x, [x.count]), 0) if axis is None else (x, axis_in(axis, x.rank))
    return taken(x, [_places_of(mask)], axis)
