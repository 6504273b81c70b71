"""Convolution and its two gradients as one matrix product under three index maps."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from dnnjit.ir import scalar
from dnnjit.ir.anchors import Contract, Map, Part
from dnnjit.ir.index import Index, Var, below, guard, total
from dnnjit.ir.scalar import Expr
from dnnjit.ir.value import Value
from dnnjit.operations.lowering import Lowering
from dnnjit.operations.matmul import operand_type
from dnnjit.operations.windowed.windows import Window, inside, spatial_name, windows


class _Problem:
    """The axes of a convolution of `x` with `w` into `y`, whichever of the three is to be computed."""

    def __init__(self, node: Lowering, x: Value, w: Value, y: Value) -> None:
        self._node, self._type = node, operand_type(node)
        self.x, self.w, self.windows = x, w, windows(node.attrs)
        groups = x.dims[1].const // w.dims[1].const
        self.group, self.image = Var("group", groups), Var("image", x.dims[0])
        self.channel, self.filter = Var("in_channel", w.dims[1]), Var("out_channel", w.dims[0].const // groups)
        self.pixels, self.taps = (
            tuple(Var(spatial_name(stem, axis, len(sizes)), size) for axis, size in enumerate(sizes))
            for stem, sizes in (("out", y.dims[2:]), ("tap", w.dims[2:]))
        )

    def x_at(self, pixels: Sequence[Index]) -> tuple[Index, ...]:
        return (self.image.index, self.group.index * self.channel.extent + self.channel.index, *pixels)

    def y_at(self, pixels: Sequence[Index]) -> tuple[Index, ...]:
        return (self.image.index, self.group.index * self.filter.extent + self.filter.index, *pixels)

    def w_at(self, taps: Sequence[Index]) -> tuple[Index, ...]:
        if self._node.attrs["flip"]:
            taps = [dim - 1 - tap for tap, dim in zip(taps, self.w.dims[2:])]
        return (self.y_at(())[1], self.channel.index, *taps)

    def operand(self, value: Value, coords: Sequence[Index], conditions: Sequence[Index] = ()) -> Expr:
        # The mask goes outside, so that padding stays zero whatever is fused in front of it.
        return scalar.where(conditions, self._node.read(value, coords, self._type), scalar.zero(self._type))

    def unfolded_x(self) -> Expr:
        at = [s.source(pixel.index, tap.index) for s, pixel, tap in zip(self.windows, self.pixels, self.taps)]
        return self.operand(self.x, self.x_at(at), inside(self.windows, at, self.x.dims[2:]))


def _coords(axes: Sequence[Var]) -> list[Index]:
    return [axis.index for axis in axes]


def lower_fprop(node: Lowering) -> None:
    (x, w), (y,) = node.inputs, node.outputs
    p = _Problem(node, x, w, y)
    operands = (p.unfolded_x(), p.operand(w, p.w_at(_coords(p.taps))))
    anchor = Contract((p.group,), (p.image, *p.pixels), (p.filter,), (*p.taps, p.channel), operands, node.compute, True)
    node.copy(y, *node.anchor(y, anchor, p.y_at(_coords(p.pixels))))


def lower_wgrad(node: Lowering) -> None:
    (x, dy), (dw,) = node.inputs, node.outputs
    p = _Problem(node, x, dw, dy)
    operands = (p.operand(dy, p.y_at(_coords(p.pixels))), p.unfolded_x())
    anchor = Contract((p.group,), (p.filter,), (*p.taps, p.channel), (p.image, *p.pixels), operands, node.compute)
    node.copy(dw, *node.anchor(dw, anchor, p.w_at(_coords(p.taps))))


class _Phases(NamedTuple):
    """Along one axis, the stride phases that have the same number of taps. They read dy at the same places."""

    step: Var
    phase: Var
    turn: Var
    tap: Index
    pixel: Index  # of dx
    source: Index  # of dy


def _phases(suffix: str, window: Window, size: Index, taps: int) -> Iterator[_Phases]:
    """Taps `period` apart land on pixels of one phase, so no inserted zero is ever multiplied."""
    common = math.gcd(window.stride, window.dilation)
    period, gap = window.stride // common, window.dilation // common
    turns, longer = divmod(taps, period)
    for first, count, length in ((0, longer, turns + 1), (longer, period - longer, turns)):
        if not (count and length):
            continue
        reach = window.pre - (first + count - 1) * window.dilation
        # Rounding down costs an empty row, but leaves at least one step for any run-time size.
        start = reach // window.stride if size.value is None else -(-reach // window.stride)
        steps = (size - 1 + window.pre - first * window.dilation) // window.stride - start + 1
        if steps.hi < 1:
            continue
        step, phase, turn = Var(f"out{suffix}", steps), Var(f"phase{suffix}", count), Var(f"tap{suffix}", length)
        back = length - 1 - turn.index  # so that dy is walked forwards
        pixel = window.source(step.index + start, phase.index + first)
        yield _Phases(step, phase, turn, phase.index + first + back * period, pixel, step.index + start - back * gap)


def _lacks_taps(window: Window, pixel: Index, taps: int) -> Index:
    """Positive where no tap reaches `pixel`, else zero."""
    common = math.gcd(window.stride, window.dilation)
    period, padded = window.stride // common, pixel + window.pre
    first_tap = padded // common * pow(window.dilation // common, -1, period) % period
    return padded % common + (first_tap + max(period - taps, 0)) // period


def lower_dgrad(node: Lowering) -> None:
    (dy, w), (dx,) = node.inputs, node.outputs
    p = _Problem(node, dx, w, dy)
    taps = [dim.const for dim in w.dims[2:]]
    parts = []
    suffixes = [spatial_name("", axis, len(taps)) for axis in range(len(taps))]
    for phases in itertools.product(*map(_phases, suffixes, p.windows, dx.dims[2:], taps)):
        sources, pixels = [ph.source for ph in phases], [ph.pixel for ph in phases]
        anchor = Contract(
            batch=(p.group,),
            rows=(p.image, *(ph.step for ph in phases)),
            cols=(*(ph.phase for ph in phases), p.channel),
            over=(*(ph.turn for ph in phases), p.filter),
            operands=(
                p.operand(dy, p.y_at(sources), [*sources, *map(below, sources, dy.dims[2:])]),
                p.operand(w, p.w_at([ph.tap for ph in phases])),
            ),
            accumulator=node.compute,
            b_is_weights=True,
        )
        parts.append(Part(anchor, p.x_at(pixels), guard([*pixels, *map(below, pixels, dx.dims[2:])])))
    holes = total(map(_lacks_taps, p.windows, dx.coords[2:], taps))
    if holes.hi > 0:
        parts.append(Part(Map(dx.axes, (scalar.zero(node.compute),)), dx.coords, guard([holes - 1])))
    node.copy(dx, *node.stage(dx.dims, dx.order, parts))
