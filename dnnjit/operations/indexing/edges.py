"""Padding with the input's own elements: its mirror image, its edge, or its other end."""

from __future__ import annotations

import enum
import functools
import operator
from collections.abc import Iterator
from typing import Any, Unpack

from dnnjit.ir import combiners, scalar
from dnnjit.ir.anchors import Reduce
from dnnjit.ir.index import ONE, ZERO, Index, Var, below
from dnnjit.ir.scalar import Expr
from dnnjit.ir.value import Value
from dnnjit.operations.arguments import Named, PerAxis, both_sides, choice
from dnnjit.operations.entry import Backward, Entries, Operation, Options, T, always
from dnnjit.operations.indexing.lowering import with_item
from dnnjit.operations.json_form import JsonForm, spellings, written
from dnnjit.operations.lowering import Lowering
from dnnjit.operations.shapes import Dims, Shapes

_SIDES = ("pre_padding", "post_padding")
_WRITTEN_OUT = 8  # the copies of an edge whose gradients are added without a reduction


class EdgeMode(Named):
    REFLECT = enum.auto()
    REPLICATE = enum.auto()
    CIRCULAR = enum.auto()


def _shape(sign: int, node: Shapes) -> list[Dims]:
    """`sign` is -1 for the gradient, which takes the padding away."""
    x, mode, dims = node.inputs[0], node.attrs["mode"], []
    for size, *widths in zip(x, *(node.per_axis(key, len(x), 0) for key in _SIDES)):
        dims.append(size + sign * sum(widths) if any(widths) else size)
        least = {"REFLECT": max(widths) + 1, "CIRCULAR": max(*widths, 1), "REPLICATE": 1}[mode]
        if (own := min(size, dims[-1])) < least:
            node.fail(
                f"{mode.lower()} padding by {widths} needs an axis of {least} or more, not {own}, in {node.show(0)}"
            )
    return [tuple(dims)]


def _padded_axes(node: Lowering) -> Iterator[tuple[int, int, int]]:
    widths = enumerate(zip(*(node.attrs[key] for key in _SIDES)))
    return ((axis, before, after) for axis, (before, after) in widths if before or after)


def _sources(mode: str, at: Index, size: Index) -> tuple[Index, Index]:
    """Of a place before the input, and of one after it."""
    if mode == "REFLECT":
        return -at, 2 * (size - 1) - at
    return (ZERO, size - 1) if mode == "REPLICATE" else (at + size, at - size)


def _lower(node: Lowering) -> None:
    (x,), (y,) = node.inputs, node.outputs
    coords, innermost = list(y.coords), None
    for axis, before, after in _padded_axes(node):
        at, size = y.coords[axis] - before, x.dims[axis]
        coords[axis], (low, high) = at, _sources(node.attrs["mode"], at, size)
        if axis == y.order[-1]:
            innermost = axis, ([-1 - at] if before else None, low), ([at - size] if after else None, high)
        else:  # one load, which a convolution can take in. Along the innermost axis it would break up wide accesses
            period = size + max(before, after)
            is_before, is_after = 1 - (at + period) // period, (at - size + period) // period
            coords[axis] = at + is_before * (low - at) * (before > 0) + is_after * (high - at) * (after > 0)
    element = node.read(x, coords, x.dtype)
    if innermost:
        axis, *sides = innermost
        element = scalar.where([coords[axis], below(coords[axis], x.dims[axis])], element, scalar.zero(x.dtype))
        for conditions, source in sides:
            if conditions:
                element = scalar.where(conditions, node.read(x, with_item(coords, axis, source), x.dtype), element)
    node.define(y, lambda _: element)


def _folded(node: Lowering, dy: Value, axis: int, size: Index, before: int, after: int) -> Value:
    dx, mode = Value.temporary(node.compute, with_item(dy.dims, axis, size), dy.order), node.attrs["mode"]
    at, nothing = dx.coords[axis], scalar.zero(node.compute)

    def loss(place: Index) -> Expr:
        return node.read(dy, with_item(dx.coords, axis, place + before))

    def summed(start: Index, count: int) -> Expr:
        if count <= _WRITTEN_OUT:
            return functools.reduce(operator.add, (loss(start + copy) for copy in range(count)))
        copy, coords = Var("copy", count), with_item(dx.coords, axis, ZERO)
        others = dx.axes[:axis] + dx.axes[axis + 1 :]
        anchor = Reduce(others, (copy,), combiners.sums(node.compute), (loss(start + copy.index),))
        (sums,) = node.anchor(Value.temporary(node.compute, with_item(dx.dims, axis, ONE), dx.order), anchor, coords)
        return node.read(sums, coords)

    total, low, high = loss(at), *_sources(mode, at, size)
    copies = (high, low) if mode == "CIRCULAR" else (low, high)
    for start, width, place in zip((Index.of(-before), size), (before, after), copies):
        if width and mode == "REPLICATE":
            total += scalar.where([at - place, place - at], summed(start, width), nothing)
        elif width:
            total += scalar.where([place - start, below(place - start, width)], loss(place), nothing)
    node.define(dx, lambda _: total)
    return dx


def _lower_backward(node: Lowering) -> None:
    (dy,), (dx,) = node.inputs, node.outputs
    for axis, before, after in _padded_axes(node):
        dy = _folded(node, dy, axis, dx.dims[axis], before, after)
    node.copy(dx, dy)


def _gradient(node: Backward) -> list[Any]:
    return [node.g.pad_edges_backward(node.loss, **node.attrs)]


_JSON = JsonForm(
    "",
    lambda node, _: {"mode": node.attrs["mode"].lower(), **written(node, _SIDES)},
    lambda node: {
        "mode": node.fields.choice("mode", spellings(EdgeMode.__members__)),
        **{key: node.fields.integers(key) for key in _SIDES},
    },
)


class Edges(Entries[T]):
    @Operation("x -> y", functools.partial(_shape, 1), _lower, _gradient, _JSON, is_view=True, only_picks=always)
    def pad_edges(
        self,
        input: T,
        padding: PerAxis | None = None,
        mode: str = "reflect",
        *,
        pre_padding: PerAxis | None = None,
        post_padding: PerAxis | None = None,
        **options: Unpack[Options],
    ) -> T:
        """As `pad`, with the input's own elements: by "reflect", "replicate" or "circular", as in torch."""
        sides = both_sides(padding, pre_padding, post_padding)
        return self._add("pad_edges", [input], options, mode=choice(EdgeMode, mode).name, **sides)

    @Operation("dy -> dx", functools.partial(_shape, -1), _lower_backward, json=_JSON)
    def pad_edges_backward(
        self,
        loss: T,
        padding: PerAxis | None = None,
        mode: str = "reflect",
        *,
        pre_padding: PerAxis | None = None,
        post_padding: PerAxis | None = None,
        **options: Unpack[Options],
    ) -> T:
        sides = both_sides(padding, pre_padding, post_padding)
        return self._add("pad_edges_backward", [loss], options, mode=choice(EdgeMode, mode).name, **sides)
