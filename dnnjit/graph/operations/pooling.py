"""Max and average pooling: reductions over a window."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

from dnnjit._dtypes import DataType
from dnnjit.graph.operations.base import Dims, Links, Lowering, Operation, Shapes
from dnnjit.graph.operations.windows import inside, output_sizes, windows
from dnnjit.ir import combiners, scalar
from dnnjit.ir.anchors import Reduce
from dnnjit.ir.index import ZERO, Index, Var, below
from dnnjit.ir.scalar import Expr
from dnnjit.ir.value import Value


def _shape(node: Shapes) -> list[Dims]:
    x = node.inputs[-1]
    if not 3 <= len(x) <= 5:
        node.fail(f"{node.show(-1)} must have 3, 4 or 5 dimensions")
    window = node.per_axis("window", len(x) - 2, 1)
    node.per_axis("stride", len(x) - 2, 1)
    for key in ("pre_padding", "post_padding"):
        if any(pad >= size for pad, size in zip(node.per_axis(key, len(x) - 2, 0), window)):
            node.fail(f"{key} {list(node.attrs[key])} must be smaller than the window {list(window)}")
    return [(*x[:2], *output_sizes(node, x[2:], window))]


def _backward_shape(node: Shapes) -> list[Dims]:
    if [node.inputs[0]] != (y := _shape(node)):
        node.fail(f"pooling {node.show(1)} gives {list(y[0])}, but the loss is {node.show(0)}")
    return [node.inputs[1]]


def _tap_number(node: Lowering, taps: Sequence[Index]) -> Expr:
    number = ZERO
    for tap, size in zip(taps, node.attrs["window"]):
        number = number * size + tap
    return scalar.index_value(number, DataType.INT32)


def _pool(node: Lowering, x: Value, y: Value, combiner: combiners.Combiner) -> tuple[Value, ...]:
    """Merge each window's elements, and their positions if the combiner has room for them."""
    sliding = windows(node.attrs)
    taps = tuple(Var(f"t{axis}", size) for axis, size in enumerate(node.attrs["window"]))
    sources = [window.source(pixel, tap.index) for window, pixel, tap in zip(sliding, y.coords[2:], taps)]
    state = (node.read(x, [*y.coords[:2], *sources]), _tap_number(node, [tap.index for tap in taps]))
    conditions = inside(sliding, sources, x.dims[2:])
    masked = tuple(scalar.where(conditions, part, identity) for part, identity in zip(state, combiner.identity))
    return node.anchor(y, Reduce(y.axes, taps, combiner, masked), y.coords)


def _divisor(node: Lowering, x: Value, pixels: Sequence[Index]) -> Expr:
    if node.attrs["mode"] == "AVGPOOL_INCLUDE_PADDING":
        return scalar.const(math.prod(node.attrs["window"]), node.compute)
    count = scalar.const(1, node.compute)
    for window, pixel, taps, size in zip(windows(node.attrs), pixels, node.attrs["window"], x.dims[2:]):
        before, after = -window.source(pixel, ZERO), window.source(pixel, Index.of(taps)) - size
        padded = [
            scalar.where([n], scalar.index_value(n, node.compute), scalar.zero(node.compute)) for n in (before, after)
        ]
        count *= taps - padded[0] - padded[1]
    return count


def _lower(node: Lowering) -> None:
    (x,), (y,) = node.inputs, node.outputs
    if _is_max(node.attrs):
        node.copy(y, *_pool(node, x, y, combiners.greatest(node.compute)))
    else:
        (sums,) = _pool(node, x, y, combiners.sums(node.compute))
        node.define(y, lambda at: node.read(sums, at) / _divisor(node, x, at[2:]))


def _lower_backward(node: Lowering) -> None:
    """Each pixel gathers from the windows that cover it, so nothing is added atomically."""
    (dy, x), (dx,) = node.inputs, node.outputs
    turns, pixels, taps, conditions = [], [], [], []
    for axis, (window, size) in enumerate(zip(windows(node.attrs), node.attrs["window"])):
        turn, padded = Var(f"j{axis}", -(-size // window.stride)), dx.coords[2 + axis] + window.pre
        turns.append(turn)
        pixels.append(padded // window.stride - turn.index)
        taps.append(padded % window.stride + turn.index * window.stride)
        conditions += [pixels[-1], below(pixels[-1], dy.dims[2 + axis]), below(taps[-1], size)]
    at = [*dx.coords[:2], *pixels]
    if _is_max(node.attrs):
        _, position = _pool(node, x, dy, combiners.first_greatest(node.compute))
        winner = Value.temporary(
            DataType.UINT8 if math.prod(node.attrs["window"]) < 256 else position.dtype, dy.dims, dy.order
        )
        node.define(winner, lambda here: node.read(position, here, position.dtype))
        won = scalar.apply("eq", node.read(winner, at, position.dtype), _tap_number(node, taps))
        share = scalar.select(won, node.read(dy, at), 0)
    else:
        share = node.read(dy, at) / _divisor(node, x, pixels)
    term = scalar.where(conditions, share, scalar.zero(node.compute))
    node.copy(dx, *node.anchor(dx, Reduce(dx.axes, tuple(turns), combiners.sums(node.compute), (term,)), dx.coords))


def _is_max(attrs: Mapping[str, Any]) -> bool:
    return bool(attrs["mode"] == "MAXPOOL")


def _link(links: Links) -> None:
    tensors = [*links.inputs, *links.outputs]
    for axis in (0, 1):
        links.same(*((tensor, axis) for tensor in tensors))
    if len(links.inputs) == 2:
        links.broadcast(tensors[1:])


OPERATIONS = {
    "resample": Operation(_shape, _lower, _link, is_exact_on_integers=_is_max, only_picks=_is_max),
    "resample_backward": Operation(_backward_shape, _lower_backward, _link, 1, _is_max),
}
