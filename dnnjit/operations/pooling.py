"""Max and average pooling: reductions over a window."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from dnnjit._dtypes import DataType
from dnnjit._spec import TensorSpec
from dnnjit.ir import combiners, scalar
from dnnjit.ir.anchors import Reduce
from dnnjit.ir.index import ZERO, Index, Var, below
from dnnjit.ir.scalar import Expr
from dnnjit.ir.value import Value
from dnnjit.operations.base import Dims, Links, Lowering, Operation, Shapes
from dnnjit.operations.windows import inside, output_sizes, windows

_NOWHERE = scalar.const(-1, DataType.INT32)  # the index of padding


def _settle_geometry(node: Shapes, at: int) -> None:
    x = node.inputs[at]
    if not 3 <= len(x) <= 5:
        node.fail(f"{node.show(at)} must have 3, 4 or 5 dimensions")
    window = node.per_axis("window", len(x) - 2, 1)
    node.per_axis("stride", len(x) - 2, 1)
    for key in ("pre_padding", "post_padding"):
        if any(pad >= size for pad, size in zip(node.per_axis(key, len(x) - 2, 0), window)):
            node.fail(f"{key} {list(node.attrs[key])} must be smaller than the window {list(window)}")


def _pooled(node: Shapes, x: Dims) -> Dims:
    return (*x[:2], *output_sizes(node, x[2:], node.attrs["window"]))


def _shape(node: Shapes) -> list[Dims]:
    _settle_geometry(node, 0)
    return [_pooled(node, node.inputs[0])] * 2


def _backward_shape(node: Shapes) -> list[Dims]:
    _settle_geometry(node, 1)
    if node.inputs[0] != (y := _pooled(node, node.inputs[1])):
        node.fail(f"pooling {node.show(1)} gives {list(y)}, but the loss is {node.show(0)}")
    return [node.inputs[1]]


def _bwd_shape(node: Shapes) -> list[Dims]:
    _settle_geometry(node, 0)
    dy, spans = node.inputs[0], zip(node.inputs[0][2:], node.attrs["window"], windows(node.attrs))
    dx = node.given or (*dy[:2], *(max(1, (n - 1) * w.stride + taps - w.pre - w.post) for n, taps, w in spans))
    if len(dx) != len(dy) or _pooled(node, dx) != dy:
        node.fail(f"pooling {list(dx)} does not give the loss, {node.show(0)}")
    if node.inputs[1]:
        node.require_same(0, 1)
    return [dx]


def _check_index(node: Shapes, index: TensorSpec, image: TensorSpec) -> None:
    if index.dtype not in (DataType.INT8, DataType.INT32, DataType.INT64):
        node.fail(f"the index must be INT8, INT32 or INT64, not {index.dtype.name}")
    if (pixels := math.prod(image.dims[2:])) > min(np.iinfo(index.dtype.numpy).max + 1, 2**31):
        node.fail(f"an {index.dtype.name} index cannot number the {pixels:,} pixels of {list(image.dims)}")


def _settle(node: Shapes, ports: Sequence[TensorSpec]) -> None:
    if len(ports) == 3:
        _check_index(node, ports[2], ports[0])


def _settle_bwd(node: Shapes, ports: Sequence[TensorSpec]) -> None:
    if len(ports) == 3:
        _check_index(node, ports[1], ports[2])


def _place(coords: Sequence[Index], sizes: Sequence[Index | int]) -> Expr:
    """In row-major order."""
    number = ZERO
    for coord, size in zip(coords, sizes):
        number = number * size + coord
    return scalar.index_value(number, DataType.INT32)


def _pool(node: Lowering, x: Value, y: Value, combiner: combiners.Combiner) -> tuple[Value, ...]:
    """Merge each window's elements, and as far as the combiner has room, their places in the window and the image."""
    sliding = windows(node.attrs)
    taps = tuple(Var(f"t{axis}", size) for axis, size in enumerate(node.attrs["window"]))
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


def _lower(node: Lowering) -> None:
    (x,), y = node.inputs, node.outputs[0]
    if node.attrs.get("generate_index"):
        first = combiners.first_greatest(node.compute)
        maxima, _, places = _pool(node, x, y, combiners.Combiner((*first.identity, _NOWHERE), first.merge))
        node.copy(y, maxima)
        node.define(node.outputs[1], lambda at: node.read(places, at, places.dtype))
    elif _is_max(node.attrs):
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


def _lower_backward(node: Lowering, has_index: bool = False) -> None:
    """Each pixel gathers from the windows that cover it, so nothing is added atomically."""
    dy, (dx,) = node.inputs[0], node.outputs
    turns, pixels, taps, conditions = [], [], [], []
    for axis, (window, size) in enumerate(zip(windows(node.attrs), node.attrs["window"])):
        turn, padded = Var(f"j{axis}", -(-size // window.stride)), dx.coords[2 + axis] + window.pre
        turns.append(turn)
        pixels.append(padded // window.stride - turn.index)
        taps.append(padded % window.stride + turn.index * window.stride)
        conditions += [pixels[-1], below(pixels[-1], dy.dims[2 + axis]), below(taps[-1], size)]
    at = [*dx.coords[:2], *pixels]
    if _is_max(node.attrs):
        winner = node.inputs[1] if has_index else _winning_taps(node)
        own = _place(dx.coords[2:], dx.dims[2:]) if has_index else _place(taps, node.attrs["window"])
        won = scalar.apply("eq", node.read(winner, at, DataType.INT32), own)
        share = scalar.select(won, node.read(dy, at), 0)
    else:
        share = node.read(dy, at) / _divisor(node, dx, pixels)
    term = scalar.where(conditions, share, scalar.zero(node.compute))
    node.copy(dx, *node.anchor(dx, Reduce(dx.axes, tuple(turns), combiners.sums(node.compute), (term,)), dx.coords))


def _is_max(attrs: Mapping[str, Any]) -> bool:
    return bool(attrs["mode"] == "MAXPOOL")


def _only_picks(attrs: Mapping[str, Any]) -> bool:
    return _is_max(attrs) and "generate_index" not in attrs  # rounding makes ties, which would move the index


def _link(alike: slice) -> Callable[[Links], None]:
    """`alike` picks the ports that have the same pixels."""

    def link(links: Links) -> None:
        tensors = [*links.inputs, *links.outputs]
        for axis in (0, 1):
            links.same(*((tensor, axis) for tensor in tensors))
        links.broadcast(tensors[alike])

    return link


OPERATIONS = {
    "resample": Operation(
        _shape, _lower, _link(slice(1, 3)), 0, _is_max, only_picks=_only_picks, settle=_settle, index_port=2
    ),
    "resample_backward": Operation(_backward_shape, _lower_backward, _link(slice(1, 3)), 1, _is_max),
    "resample_bwd": Operation(
        _bwd_shape,
        lambda node: _lower_backward(node, True),
        _link(slice(2)),
        0,
        _is_max,
        settle=_settle_bwd,
        index_port=1,
    ),
}
