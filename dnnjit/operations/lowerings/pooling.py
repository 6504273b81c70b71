"""Pooling and its gradients as reductions over a window."""

from __future__ import annotations

import math
from collections.abc import Sequence

from dnnjit._dtypes import DataType
from dnnjit.ir import combiners, scalar
from dnnjit.ir.anchors import Reduce
from dnnjit.ir.index import ZERO, Index, Var, below
from dnnjit.ir.scalar import Expr
from dnnjit.ir.value import Value
from dnnjit.operations.entry import Attrs
from dnnjit.operations.lowering import Lowering
from dnnjit.operations.windowed.windows import inside, spatial_name, windows

_NOWHERE = scalar.const(-1, DataType.INT32)  # the index of padding


def _place(coords: Sequence[Index], sizes: Sequence[Index | int]) -> Expr:
    """In row-major order."""
    number = ZERO
    for coord, size in zip(coords, sizes):
        number = number * size + coord
    return scalar.index_value(number, DataType.INT32)


def _pool(node: Lowering, x: Value, y: Value, combiner: combiners.Combiner) -> tuple[Value, ...]:
    """Merge each window's elements, and as far as the combiner has room, their places in the window and the image."""
    sliding = windows(node.attrs)
    taps = tuple(Var(spatial_name("tap", axis, len(sliding)), size) for axis, size in enumerate(node.attrs["window"]))
    sources = [window.source(pixel, tap.index) for window, pixel, tap in zip(sliding, y.coords[2:], taps)]
    tap = _place([tap.index for tap in taps], node.attrs["window"])
    state = (node.read(x, [*y.coords[:2], *sources]), tap, _place(sources, x.dims[2:]))
    padding = combiner.identity
    if node.attrs.get("pads_with_zeros"):
        padding = (scalar.zero(node.compute), tap, _NOWHERE)[: len(padding)]
    conditions = inside(sliding, sources, x.dims[2:])
    masked = tuple(scalar.where(conditions, part, outside) for part, outside in zip(state, padding))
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


def lower_forward(node: Lowering) -> None:
    (x,), y = node.inputs, node.outputs[0]
    if node.attrs.get("generate_index"):
        first = combiners.first_greatest(node.compute)
        maxima, _, places = _pool(node, x, y, combiners.Combiner((*first.identity, _NOWHERE), first.merge))
        node.copy(y, maxima)
        node.define(node.outputs[1], lambda at: node.read(places, at, places.dtype))
    elif is_max(node.attrs):
        node.copy(y, *_pool(node, x, y, combiners.greatest(node.compute)))
    else:
        (sums,) = _pool(node, x, y, combiners.sums(node.compute))
        node.define(y, lambda at: node.read(sums, at) / _divisor(node, x, at[2:]))


def _winning_taps(node: Lowering) -> Value:
    dy, x = node.inputs
    _, position = _pool(node, x, dy, combiners.first_greatest(node.compute, "last_nan_wins" in node.attrs))
    winner = Value.temporary(
        DataType.UINT8 if math.prod(node.attrs["window"]) < 256 else position.dtype, dy.dims, dy.order
    )
    node.define(winner, lambda here: node.read(position, here, position.dtype))
    return winner


def lower_backward(node: Lowering, has_index: bool = False) -> None:
    """Each pixel gathers from the windows that cover it, so nothing is added atomically."""
    dy, (dx,) = node.inputs[0], node.outputs
    turns, pixels, taps, conditions = [], [], [], []
    for axis, (window, size) in enumerate(zip(windows(node.attrs), node.attrs["window"])):
        turn = Var(spatial_name("window", axis, len(dx.dims) - 2), -(-size // window.stride))
        padded = dx.coords[2 + axis] + window.pre
        turns.append(turn)
        pixels.append(padded // window.stride - turn.index)
        taps.append(padded % window.stride + turn.index * window.stride)
        conditions += [pixels[-1], below(pixels[-1], dy.dims[2 + axis]), below(taps[-1], size)]
    at = [*dx.coords[:2], *pixels]
    if is_max(node.attrs):
        winner = node.inputs[1] if has_index else _winning_taps(node)
        own = _place(dx.coords[2:], dx.dims[2:]) if has_index else _place(taps, node.attrs["window"])
        won = scalar.apply("eq", node.read(winner, at, DataType.INT32), own)
        share = scalar.select(won, node.read(dy, at), 0)
    else:
        share = node.read(dy, at) / _divisor(node, dx, pixels)
    term = scalar.where(conditions, share, scalar.zero(node.compute))
    node.copy(dx, *node.anchor(dx, Reduce(dx.axes, tuple(turns), combiners.sums(node.compute), (term,)), dx.coords))


def is_max(attrs: Attrs) -> bool:
    return bool(attrs["mode"] == "MAXPOOL")
