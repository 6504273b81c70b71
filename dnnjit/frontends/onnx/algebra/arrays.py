"""Moving, picking and summing the elements of values."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from dnnjit._errors import GraphError
from dnnjit.frontends.onnx.algebra.sizes import Dim, agreed, hint, is_same, least, most
from dnnjit.frontends.onnx.algebra.types import BOOL, INT8, INT32, INT64, is_float, limits
from dnnjit.frontends.onnx.algebra.values import (
    Dims,
    Operand,
    Value,
    broadcast_dims,
    cast,
    clamped,
    empty,
    expanded,
    follows_image,
    full,
    known,
    made,
    pointwise,
    positions,
    settled,
    where,
    widened,
)


def axis_in(axis: Dim, rank: int) -> int:
    if not -rank <= (at := int(axis)) < rank:
        raise GraphError(f"axis {at} does not exist in {rank} dimensions")
    return at % rank


def axes_in(axes: Iterable[Dim], rank: int) -> list[int]:
    if len(set(found := [axis_in(axis, rank) for axis in axes])) < len(found):
        raise GraphError(f"the axes {found} repeat")
    return found


def with_size(dims: Dims, axis: int, *sizes: Dim) -> list[Dim]:
    return [*dims[:axis], *sizes, *dims[axis + 1 :]]


def reshaped(x: Value, dims: Dims) -> Value:
    """One size may be -1."""
    if len(unknown := [axis for axis, dim in enumerate(dims) if is_same(dim, -1)]) == 1:
        dims = with_size(dims, unknown[0], x.count // most(-math.prod(dims), 1))
    dims = settled(dims)
    agreed(x.count, math.prod(dims), f"the numbers of elements in {x.shown} and {list(map(hint, dims))}")
    x = x.operands[0] if x.op == "reshape" else x
    if len(dims) == x.rank and all(map(is_same, dims, x.dims)):
        return x
    if x.number is not None:
        return full(dims, x.number, x.dtype)
    return made("reshape", [x], dims, x.dtype, lambda a: a)


def along(x: Value, axis: int, rank: int) -> Value:
    """A vector or a number, placed so that it broadcasts along one axis."""
    return reshaped(x, with_size([1] * rank, axis, x.count))


def unsqueezed(x: Value, axis: int) -> Value:
    axis = axis_in(axis, x.rank + 1)
    return reshaped(x, [*x.dims[:axis], 1, *x.dims[axis:]])


def transposed(x: Value, order: Sequence[int]) -> Value:
    if len(order := axes_in(order, x.rank)) != x.rank:
        raise GraphError(f"{order} is not a permutation of the axes of {x.shown}")
    if x.op == "transpose":
        x, order = x.operands[0], [x.attrs["permutation"][axis] for axis in order]
    if order == sorted(order):
        return x
    return made(
        "transpose", [x], [x.dims[axis] for axis in order], x.dtype, lambda a: a.transpose(order), permutation=order
    )


def moved(x: Value, source: int, target: int) -> Value:
    order = list(range(x.rank))
    order.insert(target % x.rank, order.pop(source))
    return transposed(x, order)


def _cropped(x: Value, axis: int, count: Dim, from_end: bool) -> Value:
    if is_same(count, x.dims[axis]):
        return x
    return made("crop", [x], with_size(x.dims, axis, count), x.dtype, is_image=x.is_image, axis=axis, from_end=from_end)


def part(x: Value, axis: int, start: Dim, count: Dim, step: int = 1) -> Value:
    """So many elements along an axis, which must all be there."""
    dims, size = settled(with_size(x.dims, axis := axis % x.rank, count)), x.dims[axis]
    if is_same(count := dims[axis], 0) or x.is_empty:
        return empty(dims, x.dtype)
    if not (0 <= start < size and 0 <= start + (count - 1) * step < size):
        raise GraphError(f"{hint(count)} elements from {hint(start)} on are not all within axis {axis} of {x.shown}")
    if is_same(count, size) and step == 1:
        return x
    if type(start) is int and type(count) is int:
        stop = start + count * step
        slices = (*[slice(None)] * axis, slice(start, None if stop < 0 else stop, step))
        return made("slice", [x], dims, x.dtype, lambda a: a[slices], is_image=x.is_image, slices=slices)
    if step != 1:
        return taken(x, [positions(count) * step + start], axis)
    return _cropped(_cropped(x, axis, start + count, False), axis, count, True)


def flipped(x: Value, axis: int) -> Value:
    return part(x, axis, x.dims[axis] - 1, x.dims[axis], -1)


def element(x: Value, axis: int, at: Dim) -> Value:
    """Without that axis."""
    return reshaped(part(x, axis, at, 1), with_size(x.dims, axis % x.rank))


def split(x: Value, axis: int, sizes: Dims | int) -> list[Value]:
    """Into parts of these sizes, or so many equal ones."""
    sizes = [x.dims[axis] // sizes] * sizes if isinstance(sizes, int) else sizes
    agreed(x.dims[axis], sum(sizes), "the size of the axis and the sum of its parts")
    return [part(x, axis, sum(sizes[:at]), size) for at, size in enumerate(sizes)]


def joined(parts: Sequence[Value], axis: int) -> Value:
    first = parts[0]
    axis, some = axis_in(axis, first.rank), [x for x in parts if not x.is_empty] or list(parts)
    dims = with_size(some[0].dims, axis, sum(x.dims[axis] for x in some))
    for x in some:
        if (x.rank, x.dtype) != (len(dims), first.dtype):
            raise GraphError(f"{first.dtype} {first.shown} cannot be joined to {x.dtype} {x.shown}")
        dims = [
            a if at == axis else agreed(a, b, "the other axes' sizes") for at, (a, b) in enumerate(zip(dims, x.dims))
        ]
    if len(some) == 1:
        return some[0]
    is_image = follows_image(dims, *some)
    return made(
        "concatenate", some, dims, first.dtype, lambda *a: np.concatenate(a, axis), is_image=is_image, axis=axis
    )


def stacked(parts: Sequence[Value], axis: int = 0) -> Value:
    return joined([unsqueezed(x, axis) for x in parts], axis)


def padded(x: Value, widths: Mapping[int, Dims], value: Operand = 0) -> Value:
    """`widths` gives an axis the counts to add before and after. A negative one removes."""
    value = reshaped(value, []) if isinstance(value, Value) else known(value, x.dtype)
    for axis, (before, after) in widths.items():
        start, count = -least(before, 0), x.dims[axis] + before + after
        before, after = most(before, 0), most(after, 0)
        if type(before) is type(after) is int and value.number is not None and not x.is_known and before + after:
            pre, post = (with_size([0] * x.rank, axis, width) for width in (before, after))
            dims, sides = (
                with_size(x.dims, axis, x.dims[axis] + before + after),
                {"pre_padding": pre, "post_padding": post},
            )
            x = made("pad", [x], dims, x.dtype, is_image=x.is_image, value=value.number, **sides)
        else:
            first, last = (expanded(value, with_size(x.dims, axis, width)) for width in (before, after))
            x = joined([first, x, last], axis)
        x = part(x, axis, start, count)
    return x


def repeated(x: Value, axis: int, count: Dim, is_tiled: bool = False) -> Value:
    """Each element so many times, or with `is_tiled` the whole axis."""
    if is_same(count, 1):
        return x
    spread = unsqueezed(x, at := axis if is_tiled else axis + 1)
    return reshaped(expanded(spread, with_size(spread.dims, at, count)), with_size(x.dims, axis, x.dims[axis] * count))


def _indices(indices: Sequence[Value]) -> list[Value]:
    if wrong := [x.dtype for x in indices if is_float(x.dtype) or x.dtype == BOOL]:
        raise GraphError(f"indices must be integers, not {wrong[0]}")
    return [x if x.dtype == INT32 else cast(x, INT64) for x in indices]


def taken(x: Value, indices: Sequence[Value], axis: int = 0) -> Value:
    """NumPy's `x[:, i, j]`, for axis 1."""
    indices = _indices(indices)
    if len(indices) == 1 and indices[0].is_known and indices[0].rank == 0:
        at = indices[0].array.item()
        return element(x, axis, at + x.dims[axis] if at < 0 else at)
    shared = broadcast_dims(*(index.dims for index in indices))
    if not shared:  # a graph has no tensor without axes
        return element(taken(x, [reshaped(index, [1]) for index in indices], axis), axis, 0)
    if x.op == "convert" and not x.reads_data:  # a table of narrow numbers stays narrow
        return made("convert", [y := taken(x.operands[0], indices, axis)], y.dims, x.dtype)

    def fold(a: Any, *places: Any) -> Any:
        return a[(*[slice(None)] * axis, *(place.astype(np.int64) for place in places))]

    dims = [*x.dims[:axis], *shared, *x.dims[axis + len(indices) :]]
    return made("take", [x, *indices], dims, x.dtype, fold, is_image=x.is_image and len(dims) == x.rank, axis=axis)


def gathered(x: Value, index: Value, axis: int) -> Value:
    """One element for each index."""
    _require_within(x, index, axis)
    return made("gather", [x, *_indices([index])], index.dims, x.dtype, axis=axis)


def _require_within(x: Value, index: Value, axis: int) -> None:
    if index.rank != x.rank or not all(a <= b for a, b in zip(with_size(index.dims, axis), with_size(x.dims, axis))):
        raise GraphError(f"the indices {index.shown} do not fit the data {x.shown}")


def scattered(x: Value, index: Value, source: Value, axis: int, adds: bool = False) -> Value:
    """x, with `source` where `gathered` would read."""
    _require_within(x, index, axis)
    if index.is_empty:
        return x
    index, source = (expanded(each, broadcast_dims(index.dims, source.dims)) for each in (index, source))
    return made("scatter_add" if adds else "scatter", [x, *_indices([index]), source], x.dims, x.dtype, axis=axis)


def put(x: Value, indices: Sequence[Value], source: Value, adds: bool = False) -> Value:
    """x, with `source` where `taken` would read."""
    if source.is_empty:
        return x
    shared = broadcast_dims(*(index.dims for index in indices))
    source = expanded(source, [*shared, *x.dims[len(indices) :]])
    return made("put_add" if adds else "put", [x, source, *_indices(indices)], x.dims, x.dtype)


_MERGES = {"ADD": "add", "MUL": "mul", "MIN": "min", "MAX": "max"}


def reduced(x: Value, axes: Iterable[int], mode: str) -> Value:
    """By "ADD", "MUL", "MIN", "MAX" or "AVG". The axes keep a size of 1."""
    axes = axes_in(axes, x.rank)
    dims = [1 if axis in axes else dim for axis, dim in enumerate(x.dims)]
    if x.is_empty:
        nothing = {"ADD": 0, "MUL": 1, "AVG": math.nan if is_float(x.dtype) else 0}
        return full(dims, (nothing | dict(zip(("MAX", "MIN"), limits(x.dtype))))[mode], x.dtype)
    if all(is_same(x.dims[axis], 1) for axis in axes):
        return x
    if not is_float(x.dtype):
        if mode == "AVG":
            return cast(reduced(cast(x, INT64), axes, "ADD") / math.prod(x.dims[axis] for axis in axes), x.dtype)
        if mode in ("ADD", "MUL") and x.dtype not in (INT32, INT64):
            return cast(reduced(cast(x, INT64), axes, mode), x.dtype)
        if x.is_known:
            for axis in axes:
                x = functools.reduce(functools.partial(pointwise, _MERGES[mode]), split(x, axis, x.dims[axis]))
            return x
    return made("reduction", [x], dims, x.dtype, is_image=x.is_image, mode=mode)


def running_sums(x: Value, axis: int, reverse: bool = False) -> Value:
    return made("cumsum", [x], x.dims, x.dtype, axis=axis, reverse=reverse)


def ordered(x: Value, axis: int, descending: bool) -> tuple[Value, Value]:
    """The sorted elements, and their places."""
    values, places = (
        made("sort", [x], x.dims, dtype, axis=axis, descending=descending, result=at)
        for at, dtype in enumerate((x.dtype, INT64))
    )
    return values, places


def matmul(a: Value, b: Value) -> Value:
    """As NumPy's, but int8 gives int32."""
    if a.dtype != b.dtype or not (a.rank and b.rank):
        raise GraphError(f"{a.dtype} {a.shown} cannot be multiplied by {b.dtype} {b.shown}")
    if b.rank == 1:
        return element(matmul(a, unsqueezed(b, 1)), -1, 0)
    if a.rank == 1:
        return element(matmul(unsqueezed(a, 0), b), -2, 0)
    depth = agreed(a.dims[-1], b.dims[-2], f"the inner sizes of {a.shown} and {b.shown}")
    dims = [*broadcast_dims(a.dims[:-2], b.dims[:-2]), a.dims[-2], b.dims[-1]]
    dtype = INT32 if a.dtype == INT8 else a.dtype
    return full(dims, 0, dtype) if is_same(depth, 0) else made("matmul", [a, b], dims, dtype)


def softmax(x: Value, axis: int) -> Value:
    return made("softmax", [x], x.dims, x.dtype, axis=axis_in(axis, x.rank))


def log_softmax(x: Value, axis: int) -> Value:
    """The maximum's own term is kept out of the sum, so that a probability near 1 keeps its logarithm's digits."""
    shifted = widened(x) - reduced(widened(x), [axis], "MAX")
    is_peak = pointwise("cmp_eq", shifted, 0)
    ties = reduced(cast(is_peak, shifted.dtype), [axis], "ADD") - 1
    rest = reduced(where(is_peak, 0, pointwise("exp", shifted)), [axis], "ADD")
    return cast(shifted - pointwise("log1p", rest + ties), x.dtype)


def safe_softmax(x: Value) -> Value:
    """Along the last axis, with 0 where all of a row is masked. Attention's kernel knows this form."""
    return where(pointwise("cmp_eq", reduced(x, [-1], "MAX"), -math.inf), 0, softmax(x, -1))


def normalized(x: Value, axes: Sequence[int], epsilon: float, is_centred: bool = True) -> Value:
    """With a mean square of 1 over the axes, and if it is centred a mean of 0."""
    axes = axes_in(axes, x.rank)
    row = [dim if axis in axes else 1 for axis, dim in enumerate(x.dims)]
    if is_centred and axes == list(range(2, x.rank)) and x.rank > 3:
        op, row = "instancenorm", with_size([1] * x.rank, 1, x.dims[1])
    elif all(type(dim) is int for dim in row) and math.prod(row) > 1:
        op = "layernorm" if is_centred else "rmsnorm"
    else:
        x = x - reduced(x, axes, "AVG") if is_centred else x
        return x * pointwise("rsqrt", reduced(x * x, axes, "AVG") + epsilon)
    neutral = [Value("expand", [known(number, x.dtype)], row, x.dtype) for number in (1, 0)]
    return made(op, [x, *neutral[: 1 + is_centred]], x.dims, x.dtype, is_image=x.is_image, epsilon=epsilon, result=0)


def guarded_take(x: Value, index: Value, axis: int) -> Value:
    """An index outside the axis reads its nearest end."""
    return taken(x, [clamped(index, 0, x.dims[axis] - 1)], axis)


def total(terms: Iterable[Value | None]) -> Value:
    """Of those that are there."""
    summed: Value = functools.reduce(operator.add, [x for x in terms if x is not None])
    return summed
