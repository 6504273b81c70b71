"""Operations that only move elements. Each is an index map, which its readers take in."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from dnnjit._errors import NotSupportedError
from dnnjit._spec import TensorSpec
from dnnjit.ir import layouts, scalar
from dnnjit.ir.anchors import Map, Part
from dnnjit.ir.index import ZERO, Index, Var, below, product, total
from dnnjit.ir.scalar import Expr
from dnnjit.ir.value import Value
from dnnjit.operations.base import Dims, Links, Lowering, Operation, Shapes, always

Coords = Sequence[Index]

# A kernel that joins tensors tests each of them at every point.
_JOINED_AT_ONCE = 8


def _view(source_coords: Callable[[Lowering, Coords], Coords]) -> Callable[[Lowering], None]:
    def lower(node: Lowering) -> None:
        (x,), (y,) = node.inputs, node.outputs
        node.define(y, lambda at: node.read(x, source_coords(node, at), x.dtype))

    return lower


def _reshape_shape(node: Shapes) -> list[Dims]:
    if node.given is None:
        node.fail("set the output's dimensions with set_dim")
    if math.prod(node.given) != math.prod(node.inputs[0]):
        node.fail(f"{node.show(0)} cannot become {list(node.given)}: the numbers of elements differ")
    return [node.given]


def _settle_view(node: Shapes, ports: Sequence[TensorSpec]) -> None:
    """Two layouts of the same memory list the same elements when each runs through its axes by falling stride."""
    x, y = ports
    if layouts.may_overlap(x.dims, x.strides) or len({tuple(layouts.footprint(t.dims, t.strides)) for t in ports}) > 1:
        raise NotSupportedError(
            f"{node.label}: a view must cover each element of its input once, but {node.show(0)} has the strides "
            f"{list(x.strides)} and the view {list(y.dims)} has {list(y.strides)}. A logical reshape takes any strides"
        )
    node.attrs["orders"] = tuple(tuple(layouts.order_of(t.dims, t.strides)) for t in ports)


def _blocks(before: Sequence[int], after: Sequence[int], attrs: Mapping[str, Any]) -> list[tuple[list[int], list[int]]]:
    """The shortest runs of axes that hold the same elements before and after a reshape, without those of size 1."""
    orders = attrs.get("orders") or (range(len(before)), range(len(after)))
    left, right = ([axis for axis in order if dims[axis] != 1] for dims, order in zip((before, after), orders))
    blocks = []
    while left:
        ours, theirs = [left.pop(0)], [right.pop(0)]
        while excess := math.prod(before[axis] for axis in ours) - math.prod(after[axis] for axis in theirs):
            if excess < 0:
                ours.append(left.pop(0))
            else:
                theirs.append(right.pop(0))
        blocks.append((ours, theirs))
    return blocks


def _reshaped(node: Lowering, at: Coords) -> Coords:
    (x,), (y,) = node.inputs, node.outputs
    coords = [ZERO] * len(x.dims)
    # A run-time size is always a block of its own, so any stand-in for it finds the same blocks.
    before, after = ([dim.value or 2 for dim in value.dims] for value in (x, y))
    for ours, theirs in _blocks(before, after, node.attrs):
        flat = total(at[axis] * product(y.dims[a] for a in theirs[n + 1 :]) for n, axis in enumerate(theirs))
        for axis in reversed(ours[1:]):
            coords[axis], flat = flat % x.dims[axis], flat // x.dims[axis]
        coords[ours[0]] = flat
    return coords


def _link_reshape(links: Links) -> None:
    (x,), (y,) = links.inputs, links.outputs
    for ours, theirs in _blocks(links.dims(x), links.dims(y), links.attrs):
        if len(ours) == len(theirs) == 1:
            links.same((x, ours[0]), (y, theirs[0]))
        else:
            links.fix(x, ours)
            links.fix(y, theirs)


def _transpose_shape(node: Shapes) -> list[Dims]:
    x, permutation = node.inputs[0], node.attrs["permutation"]
    if sorted(permutation) != list(range(len(x))):
        node.fail(f"{list(permutation)} is not a permutation of the axes of {node.show(0)}")
    return [tuple(x[axis] for axis in permutation)]


def _transposed(node: Lowering, at: Coords) -> Coords:
    return [at[node.attrs["permutation"].index(axis)] for axis in range(len(at))]


def _link_transpose(links: Links) -> None:
    for axis, source in enumerate(links.attrs["permutation"]):
        links.same((links.outputs[0], axis), (links.inputs[0], source))


def _slice_shape(node: Shapes) -> list[Dims]:
    x, slices = node.inputs[0], node.attrs.pop("slices")
    if len(slices) > len(x) or any(step == 0 for _, _, step in slices):
        node.fail(f"{node.show(0)} takes at most {len(x)} slices, and no step of 0")
    ranges = [range(size)[slice(*part)] for size, part in zip(x, [*slices, *[(None,)] * len(x)])]
    if not all(ranges):
        node.fail(f"the slice of {node.show(0)} is empty: {[len(part) for part in ranges]}")
    node.attrs.update(start=tuple(part.start for part in ranges), step=tuple(part.step for part in ranges))
    return [tuple(map(len, ranges))]


def _sliced(node: Lowering, at: Coords) -> Coords:
    return [coord * step + start for coord, start, step in zip(at, node.attrs["start"], node.attrs["step"])]


def _upsample_shape(node: Shapes) -> list[Dims]:
    x = node.inputs[0]
    return [tuple(size * factor for size, factor in zip(x, node.per_axis("factor", len(x), 1)))]


def _upsampled(node: Lowering, at: Coords) -> Coords:
    return [coord // factor for coord, factor in zip(at, node.attrs["factor"])]


def _link_kept_axes(links: Links) -> None:
    (x,), (y,) = links.inputs, links.outputs
    for axis, (before, after) in enumerate(zip(links.dims(x), links.dims(y))):
        if before == after:
            links.same((x, axis), (y, axis))


def _concatenate_shape(node: Shapes) -> list[Dims]:
    first = node.inputs[0]
    axis = node.axis(len(first))
    for at, dims in enumerate(node.inputs):
        if len(dims) != len(first) or dims[:axis] + dims[axis + 1 :] != first[:axis] + first[axis + 1 :]:
            node.fail(f"{node.show(0)} and {node.show(at)} may differ only along axis {axis}")
    return [(*first[:axis], sum(dims[axis] for dims in node.inputs), *first[axis + 1 :])]


def _joined(node: Lowering, inputs: Sequence[Value], at: Coords) -> Expr:
    axis, dtype = node.attrs["axis"], node.outputs[0].dtype
    result, start = scalar.zero(dtype), ZERO
    for x in inputs:
        own = at[axis] - start
        element = node.read(x, [*at[:axis], own, *at[axis + 1 :]], dtype)
        result, start = scalar.where([own, below(own, x.dims[axis])], element, result), start + x.dims[axis]
    return result


def _lower_concatenate(node: Lowering) -> None:
    inputs, (y,), axis = node.inputs, node.outputs, node.attrs["axis"]
    if len(inputs) <= _JOINED_AT_ONCE:
        return node.define(y, lambda at: _joined(node, inputs, at))
    parts, start = [], ZERO
    for first in range(0, len(inputs), _JOINED_AT_ONCE):
        some = inputs[first : first + _JOINED_AT_ONCE]
        along = Var("j", total(x.dims[axis] for x in some))
        axes = (*y.axes[:axis], along, *y.axes[axis + 1 :])
        coords = (*y.coords[:axis], along.index + start, *y.coords[axis + 1 :])
        parts.append(Part(Map(axes, (_joined(node, some, [var.index for var in axes]),)), coords))
        start += along.extent
    (whole,) = node.stage(y.dims, y.order, parts)
    node.define(y, lambda at: scalar.read(whole, at))


def _link_concatenate(links: Links) -> None:
    tensors = [*links.inputs, *links.outputs]
    for axis in range(len(links.dims(tensors[0]))):
        if axis != links.attrs["axis"]:
            links.same(*((tensor, axis) for tensor in tensors))


OPERATIONS = {
    "reshape": Operation(_reshape_shape, _view(_reshaped), _link_reshape, only_picks=always),
    "view": Operation(_reshape_shape, _view(_reshaped), _link_reshape, only_picks=always, settle=_settle_view),
    "transpose": Operation(_transpose_shape, _view(_transposed), _link_transpose, only_picks=always),
    "slice": Operation(_slice_shape, _view(_sliced), _link_kept_axes, only_picks=always),
    "upsample": Operation(_upsample_shape, _view(_upsampled), _link_kept_axes, only_picks=always),
    "concatenate": Operation(_concatenate_shape, _lower_concatenate, _link_concatenate, only_picks=always),
}
