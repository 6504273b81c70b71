"""Constants, shapes, and operators that only move elements."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from dnnjit._errors import GraphError
from dnnjit.frontends.onnx.algebra import arrays
from dnnjit.frontends.onnx.algebra.arrays import (
    axes_in,
    axis_in,
    guarded_take,
    joined,
    padded,
    part,
    repeated,
    reshaped,
    taken,
    transposed,
)
from dnnjit.frontends.onnx.algebra.sizes import Dim, least, most
from dnnjit.frontends.onnx.algebra.types import FLOAT, INT64, from_code, is_float
from dnnjit.frontends.onnx.algebra.values import (
    Value,
    cast,
    equal,
    expanded,
    known,
    pointwise,
    positions,
    where,
    widened,
)
from dnnjit.frontends.onnx.files.model import Node
from dnnjit.frontends.onnx.operators.table import REQUESTS, by_definition, constants, inputs, numbers, rule

by_definition("CenterCropPad", "DepthToSpace", "SpaceToDepth", "Pack", "Unpack")

rule("Identity")(lambda x: x)
rule("Size")(lambda x: known(x.count, INT64))
rule("Shape")(lambda x, *, start=0, end=None: known(list(x.dims[start:end]), INT64))
rule("Concat")(lambda *parts, axis: joined(parts, axis))
rule("Expand")(lambda x, shape: expanded(x, numbers(shape)))
rule("Transpose")(lambda x, *, perm=None: transposed(x, range(x.rank)[::-1] if perm is None else perm))


@rule("Constant")
def _constant(
    *,
    value: Any = None,
    value_float: Any = None,
    value_floats: Any = None,
    value_int: Any = None,
    value_ints: Any = None,
) -> Any:
    given = zip((value_float, value_floats, value_int, value_ints), (FLOAT, FLOAT, INT64, INT64))
    return value or next(known(np.array(x, dtype), dtype) for x, dtype in given if x is not None)


@rule("ConstantOfShape")
def _constant_of_shape(shape: Value, *, value: Value | None = None) -> Value:
    return expanded(reshaped(value, []) if value else known(0, FLOAT), numbers(shape))


@rule("Range")
def _range(start: Value, limit: Value, delta: Value, *, stash_type: int = 1) -> Value:
    first, last, step = (widened(reshaped(REQUESTS.get().read(x), [])) for x in (start, limit, delta))
    if is_float(first.dtype):
        (count,) = numbers(cast(pointwise("ceil", (last - first) / step), INT64))
    else:
        count = -((numbers(first)[0] - numbers(last)[0]) // int(numbers(step)[0]))
    return cast(cast(positions(most(count, 0)), first.dtype) * step + first, start.dtype)


@rule("EyeLike")
def _eye(x: Value, *, dtype: int = 0, k: int = 0) -> Value:
    rows, columns = x.dims
    return cast(equal(positions(rows, 1) + k, positions(columns)), from_code(dtype) if dtype else x.dtype)


@rule("Trilu")
def _triangle(x: Value, k: Value | None = None, *, upper: int = 1) -> Value:
    diagonal, column = positions(x.dims[-2], 1) + (reshaped(k, []) if k else 0), positions(x.dims[-1])
    return where(column >= diagonal if upper else column <= diagonal, x, 0)


@rule("Reshape")
def _reshape(x: Value, shape: Value, *, allowzero: int = 0) -> Value:
    return reshaped(x, [x.dims[at] if not allowzero and dim == 0 else dim for at, dim in enumerate(numbers(shape))])


@rule("Flatten")
def _flatten(x: Value, *, axis: int = 1) -> Value:
    return reshaped(x, [math.prod(x.dims[:axis]), math.prod(x.dims[axis:])])


@rule("Squeeze")
def _squeeze(x: Value, given: Value | None = None, *, axes: Any = ()) -> Value:
    gone = axes_in(numbers(given or axes), x.rank) or [axis for axis, dim in enumerate(x.dims) if dim == 1]
    return reshaped(x, [dim for axis, dim in enumerate(x.dims) if axis not in gone])


@rule("Unsqueeze")
def _unsqueeze(x: Value, given: Value | None = None, *, axes: Any = ()) -> Value:
    dims, new = list(x.dims), numbers(given or axes)
    for axis in sorted(axes_in(new, x.rank + len(new))):
        dims.insert(axis, 1)
    return reshaped(x, dims)


def _clamped_place(at: Dim, size: Dim, lowest: Dim, highest: Dim) -> Dim:
    return least(most(at + size if at < 0 else at, lowest), highest)


@rule("Slice")
def _slice(x: Value, *given: Any, starts: Any = None, ends: Any = None, axes: Any = None) -> Value:
    starts, ends, axes, steps = inputs(given, 4) if given else (starts, ends, axes, None)
    starts, ends = numbers(starts), numbers(ends)
    axes = axes_in(numbers(axes), x.rank) if axes else range(len(starts))
    for axis, start, end, step in zip(axes, starts, ends, constants(steps) if steps else [1] * len(ends), strict=True):
        size, is_backward = x.dims[axis], step < 0
        start = _clamped_place(start, size, 0, size - is_backward)
        end = _clamped_place(end, size, -is_backward, size - is_backward)
        x = part(x, axis, start, most(-((start - end) // step), 0), step)
    return x


@rule("Split")
def _split(x: Value, given: Any = None, *, node: Node, axis: int = 0, num_outputs: int = 0, split: Any = ()) -> Any:
    axis, count = axis_in(axis, x.rank), num_outputs or len(node.outputs)
    if not (sizes := numbers(given or split)):
        each = -(-x.dims[axis] // count)
        sizes = [*[each] * (count - 1), x.dims[axis] - each * (count - 1)]
    return arrays.split(x, axis, sizes)


@rule("Tile")
def _tile(x: Value, repeats: Value) -> Value:
    for axis, count in zip(range(x.rank), numbers(repeats), strict=True):
        x = repeated(x, axis, count, is_tiled=True)
    return x


def _beyond_edges(x: Value, axis: int, before: Dim, after: Dim, mode: str) -> Value:
    size = x.dims[axis]
    at = positions(size + before + after) - before
    if mode == "edge" or size == 1:
        return guarded_take(x, at, axis)
    period = size if mode == "wrap" else 2 * (size - 1)
    at = pointwise("mod", pointwise("mod", at, period) + period, period)
    return taken(x, [at if mode == "wrap" else pointwise("min", at, period - at)], axis)


@rule("Pad", mode=("constant", "reflect", "edge", "wrap"))
def _pad(x: Value, *given: Any, mode: str = "constant", pads: Any = None, value: Any = 0) -> Value:
    pads, filling, axes = inputs(given, 3) if given else (pads, None, None)
    axes, pads = axes_in(numbers(axes), x.rank) if axes else range(x.rank), numbers(pads)
    if len(pads) != 2 * len(axes):
        raise GraphError(f"it has {len(pads)} pads for {len(axes)} axes")
    widths = {axis: sides for axis, *sides in zip(axes, pads, pads[len(axes) :]) if repr(sides) != "[0, 0]"}
    if mode == "constant":
        return padded(x, widths, filling if filling and not filling.is_empty else value)
    for axis, (before, after) in widths.items():
        x = padded(x, {axis: (least(before, 0), least(after, 0))})
        x = _beyond_edges(x, axis, most(before, 0), most(after, 0), mode)
    return x
