"""Rules that read or write at indices. Only torch's `index`, `take` and their kin count a negative one from the end."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch.fx import Node

from dnnjit._dtypes import DataType
from dnnjit.frontends.shared.composer import Ints
from dnnjit.frontends.torch.translation import Translation, refuse, rule
from dnnjit.graph.tensor import Tensor

_indexing = partial(rule, integers=True, promotes=False, any_size=True)


def _flat(t: Translation, x: Tensor) -> Tensor:
    return t.reshaped(x, [math.prod(x.get_dim())])


def _fitted(t: Translation, y: Tensor, *like: Tensor) -> Tensor:
    """A graph has no tensor without axes, so a 0-d index leaves an axis of 1."""
    return t.reshaped(t.laid_out(y.set_data_type(t.result.dtype), y.get_dim(), *like), t.result.dims)


@_indexing("embedding")
def _embedding(t: Translation, table: Tensor, ids: Tensor, *_: Any) -> Tensor:
    return _fitted(t, t.take(table, ids, 0, from_end=False))


@_indexing("embedding_dense_backward")
def _embedding_backward(t: Translation, dy: Tensor, ids: Tensor, _: int, padding: int, by_frequency: bool) -> Any:
    dims = ids.get_dim()
    dy = t.reshaped(dy, [*dims, t.result.dims[1]])
    if type(padding) is not int or padding >= 0:
        is_padding = (
            t.counting().cmp_eq(t.reshaped(ids, [*dims, 1]), t.operand(padding)).set_data_type(DataType.BOOLEAN)
        )
        dy = t.where(is_padding, 0, dy)
    if by_frequency:
        counts = t.put_add(t.broadcast(0, [t.sizes.with_formulas(t.node)[0], 1]), ids, 1, from_end=False)
        dy = t.div(dy, t.take(counts, ids, from_end=False))
    return t.put_add(t.broadcast(0, t.result.dims), ids, dy, from_end=False)


@_indexing("index_select")
def _index_select(t: Translation, x: Tensor, axis: int, index: Tensor) -> Tensor:
    return _fitted(t, t.take(x, index, axis, from_end=False), x)


@_indexing("gather")
def _gather(t: Translation, x: Tensor, axis: int, index: Tensor, *_: Any) -> Tensor:
    return _fitted(t, t.gather(x, index, axis, from_end=False), x)


@_indexing("take")
def _take(t: Translation, x: Tensor, index: Tensor) -> Tensor:
    return _fitted(t, t.take(_flat(t, x), index))


@_indexing("put")
def _put(t: Translation, x: Tensor, index: Tensor, source: Tensor, adds: bool) -> Tensor:
    y = (t.put_add if adds else t.put)(_flat(t, x), _flat(t, index), _flat(t, source))
    return t.reshaped(y, t.result.dims)


class _Subscripts:
    """NumPy's advanced indices. Where they are not side by side, their axes move to the front."""

    def __init__(self, t: Translation, x: Tensor, indices: Sequence[Tensor | None]) -> None:
        self._t, self._dims, self.tensors = t, x.get_dim(), [index for index in indices if index]
        if any(map(_is_mask, self.tensors)):
            refuse("it is indexed by a mask")
        axes = [axis for axis, index in enumerate(indices) if index]
        are_together = axes[-1] - axes[0] < len(axes)
        self.axis = axes[0] if are_together else 0
        self._order = [] if are_together else [*axes, *(axis for axis in range(len(self._dims)) if axis not in axes)]
        self.x = t.transpose(x, self._order) if self._order else x

    def restored(self, y: Any) -> Any:
        order = [self._order.index(axis) for axis in range(len(self._order))]
        return self._t.transpose(y, order) if order else y


def _is_mask(index: Tensor) -> bool:
    return index.get_data_type() in (DataType.BOOLEAN, DataType.UINT8)


@_indexing("index.Tensor", "_unsafe_index.Tensor")
def _index(t: Translation, x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    found = _Subscripts(t, x, indices)
    return _fitted(t, t.take(found.x, found.tensors, found.axis), x)


def _with_rank(t: Translation, x: Tensor, rank: int) -> Tensor:
    """Without those leading axes of 1 that pass the rank."""
    return t.reshaped(x, x.get_dim()[-rank:])


def _masked_put(t: Translation, x: Tensor, indices: Sequence[Tensor | None], values: Tensor, adds: bool) -> Any:
    """`x[mask] = value` needs no list of places, if the value is the same at all of them."""
    ((axis, mask),) = [(axis, index) for axis, index in enumerate(indices) if index]
    after = len(x.get_dim()) - axis - len(mask.get_dim())
    if math.prod(values.get_dim()[: len(values.get_dim()) - after]) != 1 and len(values.get_dim()) > after:
        refuse("it gives a mask a list of values")
    values = _with_rank(t, values, max(after, 1))
    y = t.where(t.reshaped(mask, mask.get_dim() + [1] * after), t.add(x, values) if adds else values, x)
    return t.laid_out(y, t.result.dims, x)


@_indexing("index_put", "_unsafe_index_put")
def _index_put(t: Translation, x: Tensor, indices: Sequence[Tensor | None], values: Tensor, adds: bool) -> Any:
    if [_is_mask(index) for index in indices if index] == [True]:
        return _masked_put(t, x, indices, values, adds)
    found = _Subscripts(t, x, indices)
    ranks = [len(t.sizes[index].dims) for index in t.node.args[1] if index is not None]
    rank = len(x.get_dim()) - len(ranks) + max(ranks)
    values = _with_rank(t, values, max(rank, 1))
    if not max(ranks) and len(dims := values.get_dim()) > rank - found.axis:  # the axis of 1 that 0-d indices leave
        cut = len(dims) - (rank - found.axis)
        values = t.reshaped(values, [*dims[:cut], 1, *dims[cut:]] if rank else [1])
    y = (t.put_add if adds else t.put)(found.x, found.tensors, values, found.axis)
    return t.laid_out(found.restored(y), t.result.dims, x)


def _slices(t: Translation, x: Tensor, axis: int, index: Tensor, source: Tensor) -> Tensor:
    dims: Ints = x.get_dim()
    return t.reshaped(source, [index.get_dim()[0] if at == axis % len(dims) else size for at, size in enumerate(dims)])


@_indexing("index_add")
def _index_add(t: Translation, x: Tensor, axis: int, index: Tensor, source: Tensor, alpha: Any) -> Tensor:
    terms = t.scaled(_slices(t, x, axis, index, source), t.operand(alpha))
    return t.laid_out(t.put_add(x, index, terms, axis, from_end=False), t.result.dims, x)


@_indexing("index_copy")
def _index_copy(t: Translation, x: Tensor, axis: int, index: Tensor, source: Tensor) -> Tensor:
    return _fitted(t, t.put(x, index, _slices(t, x, axis, index, source), axis, from_end=False), x)


@_indexing("index_fill.int_Scalar", "index_fill.int_Tensor")
def _index_fill(t: Translation, x: Tensor, axis: int, index: Tensor, value: Any) -> Tensor:
    return _fitted(t, t.put(x, index, t.operand(value), axis), x)


@_indexing("scatter.src", "scatter.value")
def _scatter(t: Translation, x: Tensor, axis: int, index: Tensor, source: Any) -> Tensor:
    return _fitted(t, t.scatter(x, index, t.operand(source), axis, from_end=False), x)


@_indexing("scatter_add")
def _scatter_add(t: Translation, x: Tensor, axis: int, index: Tensor, source: Any) -> Tensor:
    return t.laid_out(t.scatter_add(x, index, t.operand(source), axis, from_end=False), t.result.dims, x)


def _scatter_extremes(
    t: Translation, x: Tensor, axis: int, index: Tensor, source: Tensor, is_max: bool, includes_old: bool
) -> Any:
    """The last to land wins, so the source is sorted first. NaN comes last either way."""
    t.specialize()
    used = t.slice(source, [slice(size) for size in index.get_dim()])
    keys = used if is_max else t.neg(used) if t.compute.is_float else t.sub(-1, used)
    order = t.graph.sort(keys, axis)[1]
    places = t.graph.gather(index, order, axis)
    y = t.scatter(x, places, t.gather(used, order, axis), axis, from_end=False)
    return (t.max if is_max else t.min)(x, y) if includes_old else y


@_indexing("scatter_reduce.two", "scatter.reduce", "scatter.value_reduce")
def _scatter_reduce(
    t: Translation, x: Tensor, axis: int, index: Tensor, source: Any, how: str, includes_old: bool = True
) -> Any:
    if how in ("amax", "amin"):
        return _scatter_extremes(t, x, axis, index, source, how == "amax", includes_old)
    if how not in ("sum", "add", "mean") or (how == "mean" and not t.result.dtype.is_floating_point):
        refuse(f"it merges by {how}")

    def summed(old: Tensor, terms: Any) -> Any:
        old = old if includes_old else t.scatter(old, index, 0, axis, from_end=False)
        return t.scatter_add(old, index, terms, axis, from_end=False)

    y = summed(x, t.operand(source))
    return t.div(y, summed(t.broadcast(1, x.get_dim()), 1)) if how == "mean" else y


def is_whole(part: Node, of: Node) -> bool:
    """Whether a slice keeps everything, at any sizes. Some versions of torch trace one for each `:`."""
    return str(part.meta["val"].shape) == str(of.meta["val"].shape)


def is_updated(node: Node) -> bool:
    """Whether it is an input that the graph assigns to, or an alias of one."""
    if node.target in (torch.ops.aten.alias.default, torch.ops.aten.slice.Tensor) and is_whole(node, node.args[0]):
        return is_updated(node.args[0])
    return any(user.target is torch.ops.aten.copy_.default and user.args[0] is node for user in node.users)


def put_slice(t: Translation, x: Tensor, part: Tensor, axis: int, first: int, step: int) -> Tensor:
    """Assignment to a slice as a scatter, which in place touches nothing else."""
    g, count = t.counting(), t.dims(part)[axis]
    if step != 1:  # its start is then counted from this call's sizes
        t.specialize()
    places = g.add(g.scaled(t.declare(g.gen_index(0, 0).set_dim([count]), [count]), step), t.operand(first))
    return _fitted(t, t.put(x, places, part, axis, is_unique=True), x)
