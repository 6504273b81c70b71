"""Rules for the operators that reorder a tensor, see it through windows, or replace a part of it."""

from __future__ import annotations

import itertools
import math
import operator
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from dnnjit._dtypes import DataType, to_data_type
from dnnjit.frontends.shared import layers, positions
from dnnjit.frontends.shared.composer import Ints, keeping
from dnnjit.frontends.torch.indexing.selections import is_updated, is_whole, put_slice
from dnnjit.frontends.torch.naming import bounds
from dnnjit.frontends.torch.sizes import Varying
from dnnjit.frontends.torch.translation import Translation, refuse, rule
from dnnjit.graph.tensor import Tensor
from dnnjit.ir import layouts


@rule("copy", integers=True, promotes=False, any_size=True)
def _copy(t: Translation, _: Tensor, source: Tensor, *__: Any) -> Tensor:
    return t.laid_out(t.identity(t.cast(t.operand(source), to_data_type(t.result.dtype))), t.result.dims, source)


rule("fill.Tensor", integers=True, promotes=False, any_size=True)(_copy)


@rule("flip", integers=True)
def _flip(t: Translation, x: Tensor, axes: Ints) -> Tensor:
    dims = x.get_dim()
    flipped = {axis % len(dims) for axis in axes}
    return t.laid_out(t.slice(x, [slice(None, None, -1 if at in flipped else 1) for at in range(len(dims))]), dims, x)


@rule("roll", integers=True)
def _roll(t: Translation, x: Tensor, shifts: Ints, axes: Ints) -> Tensor:
    x = x if axes else t.reshaped(x, [math.prod(x.get_dim())])
    dims = t.dims(x)
    for axis, shift in zip(axes or [0], shifts):
        if cut := Varying.derived(operator.mod, 0 - shift, dims[axis]):
            parts = [t.sliced(x, axis, cut, None), t.sliced(x, axis, 0, cut)]
            x = t.laid_out(t.concatenate(parts, axis), dims, x)
            x = t.declare(x, dims) if axes else x
    return t.reshaped(x, t.result.dims)


@rule("slice_scatter", integers=True, any_size=True)
def _slice_scatter(t: Translation, x: Tensor, part: Tensor, axis: int, start: Any, stop: Any, step: int) -> Tensor:
    dims = t.dims(x)
    axis, replaced = axis % len(dims), range(dims[axis])[start:stop:step]
    first, end = bounds(dims[axis], start, stop) if step == 1 else (replaced[0], replaced[-1] + 1)
    if is_updated(t.node.args[0]):
        return part if is_whole(t.node.args[1], t.node) else put_slice(t, x, part, axis, first, step)
    t.holds_at_any_size &= all(map(t.sizes.is_constant, [t.node, *t.node.all_input_nodes]))
    if end - first > len(replaced):
        spread = t.upsample(part, [step if at == axis else 1 for at in range(len(dims))])
        between, g = t.sliced(x, axis, first, end), t.counting()
        is_between = g.mod(g.gen_index(0, axis).set_dim(keeping(between.get_dim(), [axis])), step)
        part = t.where(is_between.set_data_type(DataType.BOOLEAN), between, t.sliced(spread, axis, 0, end - first))
    before, after = ([t.sliced(x, axis, a, b)] if a < b else [] for a, b in ((0, first), (end, dims[axis])))
    return t.laid_out(t.concatenate([*before, part, *after], axis), dims, x)


@rule("select_scatter", integers=True, any_size=True)
def _select_scatter(t: Translation, x: Tensor, part: Tensor, axis: int, index: int) -> Any:
    dims = x.get_dim()
    dims[axis] = 1
    return _slice_scatter(t, x, t.reshaped(part, dims), axis, index, index + 1 or None, 1)


def _moved_last(t: Translation, x: Tensor, *axes: int) -> Any:
    return t.transpose(x, [*(axis for axis in range(len(x.get_dim())) if axis not in axes), *axes])


@rule("diagonal", integers=True)
def _diagonal(t: Translation, x: Tensor, offset: int, first: int, second: int) -> Tensor:
    *batch, length = t.result.dims
    x = _moved_last(t, x, first % (len(batch) + 2), second % (len(batch) + 2))
    rows, columns = x.get_dim()[-2:]
    start, step = max(offset, -offset * columns), columns + 1
    return t.sliced(t.reshaped(x, [*batch, rows * columns]), -1, start, start + (length - 1) * step + 1, step)


@rule("diagonal_scatter", integers=True)
def _diagonal_scatter(t: Translation, x: Tensor, part: Tensor, offset: int, first: int, second: int) -> Any:
    dims, g = x.get_dim(), t.counting()
    first, second = first % len(dims), second % len(dims)
    rows, columns = (g.gen_index(0, axis).set_dim(keeping(dims, [axis])) for axis in (first, second))
    along = first if offset >= 0 else second  # the axis on which the diagonal starts at 0
    others = [axis for axis in range(len(dims)) if axis not in (first, second)]
    *batch, length = part.get_dim()
    part = t.pad(part, pre_padding=0, post_padding=[*[0] * len(batch), dims[along] - length])
    order = [*others, along, first + second - along]
    part = _unsorted(t, t.reshaped(part, [*batch, dims[along], 1]), order)
    return t.where(g.cmp_eq(g.sub(columns, rows), t.operand(offset)).set_data_type(DataType.BOOLEAN), part, x)


def _windows(t: Translation, x: Tensor, axis: int, count: int, step: int, size: int) -> Tensor:
    """Two axes for one, where [p, r] is x[step * p + r]."""
    dims = x.get_dim()
    if size <= step and count * step <= dims[axis]:  # they do not overlap, so their indices need no remainder
        x = t.reshaped(t.sliced(x, axis, 0, count * step), [*dims[:axis], count, step, *dims[axis + 1 :]])
    else:
        x = positions.windows(t, x, axis, count, step)
    return t.sliced(x, axis + 1, 0, size)


@rule("unfold", integers=True)
def _unfold(t: Translation, x: Tensor, axis: int, size: int, step: int) -> Tensor:
    axis %= len(x.get_dim())
    return t.reshaped(_moved_last(t, _windows(t, x, axis, t.result.dims[axis], step, size), axis + 1), t.result.dims)


class _Memory:
    """A tensor's elements as they lie in eager code's memory, and a strided view of them."""

    def __init__(self, t: Translation, x: Tensor, dims: Ints, strides: Ints, offset: int | None) -> None:
        source = t.node.args[0]
        shaped, self.count, self.start = t.sizes[source], math.prod(x.get_dim()), offset or 0
        is_shared = getattr(source.target, "is_view", True) or source.target is torch.ops.aten._unsafe_view.default
        if offset is not None and (is_shared or not statically_known_true(source.meta["val"].storage_offset() == 0)):
            refuse("its offset counts from the start of memory that its input may share")
        self.axes = sorted((axis for axis, size in enumerate(dims) if size > 1), key=lambda axis: -strides[axis])
        # How far each of those axes reaches, together with those inside it.
        self.spans = [*itertools.accumulate(((dims[a] - 1) * strides[a] for a in self.axes[::-1]), initial=1)][::-1]
        if not layouts.is_packed(shaped.dims, shaped.strides) or self.start + self.spans[0] > self.count:
            refuse("it may reach memory that is not its input's")
        self.order = layouts.order_of(shaped.dims, shaped.strides) or [0]
        self.elements = t.reshaped(t.transpose(x, self.order), [self.count])


def _unsorted(t: Translation, x: Tensor, order: Ints) -> Any:
    return t.transpose(x, [order.index(axis) for axis in sorted(order)])


@rule("as_strided", integers=True)
def _as_strided(t: Translation, x: Tensor, dims: Ints, strides: Ints, offset: int | None) -> Tensor:
    memory = _Memory(t, x, dims, strides, offset)
    x = t.sliced(memory.elements, 0, memory.start, None if memory.axes else memory.start + 1)
    for at, axis in enumerate(memory.axes):
        x = _windows(t, x, at, dims[axis], strides[axis], memory.spans[at + 1])
    return t.reshaped(_unsorted(t, x, [*memory.axes, len(dims)]), dims)


@rule("as_strided_scatter", integers=True)
def _as_strided_scatter(t: Translation, x: Tensor, part: Tensor, dims: Ints, strides: Ints, offset: int | None) -> Any:
    memory = _Memory(t, x, dims, strides, offset)
    sizes = [dims[axis] for axis in memory.axes]
    if any(strides[axis] < span for axis, span in zip(memory.axes, memory.spans[1:])):
        refuse("its elements may overlap")

    def spread(y: Tensor) -> Tensor:
        for at, axis in reversed(list(enumerate(memory.axes))):
            y = layers.padded(t, y, {at + 1: (0, strides[axis] - y.get_dim()[-1])}, 0)
            y = t.reshaped(y, [*sizes[:at], sizes[at] * strides[axis]])
        return layers.padded(t, y, {0: (memory.start, memory.count - memory.start - y.get_dim()[0])}, 0)

    others = [axis for axis in range(len(part.get_dim())) if axis not in memory.axes]
    elements = spread(t.reshaped(t.transpose(part, [*memory.axes, *others]), [*sizes, 1]))
    if math.prod(dims) < memory.count:
        elements = t.where(spread(t.broadcast(1, [*sizes, 1])), elements, memory.elements)
    return _unsorted(t, t.reshaped(elements, [x.get_dim()[axis] for axis in memory.order]), memory.order)
