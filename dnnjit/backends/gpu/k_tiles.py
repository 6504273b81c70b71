"""How a matrix product walks K, and how each operand is loaded on the way.

A step takes a K tile: a power of two along each axis that is summed over. Every offset is then a term that belongs to
the lane plus a term that belongs to the step, so the main loop holds no division and hardly any vector arithmetic.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from dnnjit.backends.gpu import access
from dnnjit.ir import scalar
from dnnjit.ir.anchors import Axes, extent
from dnnjit.ir.index import ONE, Index, Var, product
from dnnjit.ir.quantised import is_quantised
from dnnjit.ir.scalar import Expr

_MOST_PHASES = 7
_LOAD_COST = 8  # a lane's load takes about as long as multiplying this many elements by the other operand's tile


@dataclass(frozen=True)
class Direction:
    """The way in which an operand's elements lie next to each other in memory."""

    contiguous: Var | None  # an axis of K, or None for along the operand's rows
    width: int  # neighbours that a thread should take that way
    loads: float  # for each element

    @property
    def is_wide(self) -> bool:
        return self.loads <= 0.25


@dataclass(frozen=True)
class KTile:
    """A step fills LDS and multiplies once for each point of `unrolled`, and each such round is a *phase*.

    That axis is a filter's taps along a row, which share their loads.
    """

    sides: tuple[tuple[Var, int], ...]  # in the order in which they make up a tile's K
    order: Axes  # in which steps go through the same axes
    unrolled: Var | None
    directions: tuple[Direction, ...]

    @functools.cached_property
    def depth(self) -> int:
        return math.prod(side for _, side in self.sides)

    @functools.cached_property
    def steps(self) -> Index:
        return product(axis.extent.ceil_div(side) for axis, side in self.sides)

    @functools.cached_property
    def phases(self) -> int:
        return (self.unrolled.extent if self.unrolled else ONE).const

    @property
    def padded(self) -> float:
        """The length of K with what whole tiles waste."""
        return math.prod(_padded(axis, side) for axis, side in self.sides) * self.phases


def _padded(axis: Var, side: int) -> float:
    size = axis.extent
    if size.value is not None or size.multiple_of % side == 0:
        return -(-size.hint // side) * side
    return size.hint + side / 2


def direction(operand: Expr, rows: Axes, over: Axes, shared: Axes = ()) -> Direction:
    """`shared` are small axes of K that a thread would take whole."""
    main = access.largest(scalar.loads([operand]))
    if main is None:
        return Direction(None, 1, 0)
    widths = access.powers_of_two(access.WIDEST // main.dtype.itemsize)
    found = []
    if not shared:
        for axis in over:
            if (pace := access.pace(main, axis)) == 1 or (0 < pace < 1 and is_quantised(operand)):
                counts = [width for width in widths if axis.extent.multiple_of % width == 0]
                if pace < 1:  # codes share a word, and a thread takes those of a packet in LDS
                    counts = [math.gcd(axis.extent.multiple_of, access.WIDEST // operand.dtype.itemsize)]
                found.append(Direction(axis, *access.best_count([main], (axis,), counts)))
    if found and found[0].loads * widths[-1] <= 1:
        return found[0]
    counts = [width for width in widths[:4] if extent(rows).multiple_of % width == 0]
    across = Direction(None, *access.best_count([main], rows, counts, shared))
    # Where no load can be wide, neighbouring lanes should still read neighbouring elements.
    is_dense = bool(rows) and 0 < access.pace(main, rows[-1]) <= 4
    return min([across, *found] if is_dense else [*found, across], key=lambda each: each.loads)


def walks(operands: Sequence[Expr], sides: Sequence[Axes], over: Axes) -> Iterator[tuple[Var | None, list[Direction]]]:
    """The axes worth unrolling, None first, each with the directions of the operands."""
    plain = [direction(operand, rows, over) for operand, rows in zip(operands, sides)]
    yield None, plain
    main = access.largest(scalar.loads(operands[:1]))
    close = tuple(axis for axis in over if axis.extent.hi <= _MOST_PHASES and 0 < access.pace(main, axis) <= 4)
    if close and not plain[0].is_wide and math.prod(axis.extent.const for axis in close[1:]) <= 4:
        rest = tuple(axis for axis in over if axis != close[0])
        others = (direction(operand, rows, rest) for operand, rows in zip(operands[1:], sides[1:]))
        if rest:
            yield close[0], [direction(operands[0], sides[0], rest, close), *others]


def _shares(depth: int, count: int) -> Iterator[tuple[int, ...]]:
    if count == 1:
        yield (depth,)
        return
    for side in access.powers_of_two(depth):
        yield from ((side, *rest) for rest in _shares(depth // side, count - 1))


def best_k_tile(
    operands: Sequence[Expr], over: Axes, unrolled: Var | None, directions: Sequence[Direction], depth: int
) -> KTile:
    """`over` is in memory order."""
    order = tuple(axis for axis in over if axis != unrolled)
    guarded = {var for load in scalar.loads(operands) for condition in load.guard for var in condition.vars}
    widths = {each.contiguous: each.width for each in reversed(directions) if each.contiguous}
    # A thread's neighbours in K should be contiguous, or failing that, valid or invalid together.
    axes = sorted(order, key=lambda axis: (widths.get(axis, 0), axis not in guarded))

    def cost(shares: tuple[int, ...]) -> float:
        total = 1.0
        for axis, side in zip(axes, shares):
            total *= _padded(axis, side) * (1 + 0.02 * math.log2(side) * (axis in guarded))
            if axis in widths and side < axis.extent.hi:  # short runs waste cache lines, and shorter ones wide loads
                total *= (1 + widths[axis] / side) * max(1, widths[axis] / side)
        return total

    return KTile(tuple(zip(axes, min(_shares(depth, len(axes)), key=cost))), order, unrolled, tuple(directions))


def cost_of(k_tile: KTile) -> float:
    return k_tile.padded * (1 + _LOAD_COST * sum(each.loads for each in k_tile.directions))
