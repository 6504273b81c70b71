"""A thread's loads from one tensor at every point of some static axes, as few wide accesses into arrays."""

from __future__ import annotations

import collections
import math
from collections.abc import Sequence
from dataclasses import dataclass

from dnnjit.backends.gpu import access
from dnnjit.backends.gpu.access import Chunk
from dnnjit.ir import scalar
from dnnjit.ir.anchors import Axes
from dnnjit.ir.binding import flat, points
from dnnjit.ir.index import Guard, Index, guard, total
from dnnjit.ir.scalar import Expr, Load
from dnnjit.ir.value import Value


@dataclass(frozen=True)
class Place:
    """Of an element: among the chunks that have this width, the one at `slot`, and in that the element at `at`."""

    width: int
    slot: Index
    at: Index


class Gather:
    """Loops run over `looped`, and each turn loads `chunks`, which cover every point of `inner`."""

    def __init__(self, loads: Sequence[Load], axes: Axes) -> None:
        self.loads, self.value, self.inner = loads, loads[0].value, access.spanned(loads, axes)
        self.looped = access.without(access.moving(scalar.indices(loads), axes), self.inner)
        self.chunks = sorted(access.chunks_over(loads, self.inner), key=lambda chunk: chunk.offset.const)
        self.by_width: dict[int, list[Chunk]] = collections.defaultdict(list)
        self._places: dict[Expr, tuple[int, int]] = {}  # the width, and the place among all elements of such chunks
        for chunk in self.chunks:
            alike = self.by_width[chunk.width]
            self._places |= {load: (chunk.width, len(alike) * chunk.width + at) for at, load in chunk.members}
            alike.append(chunk)

    def _fit(self, numbers: Sequence[int | None]) -> Index | None:
        """The linear index that has these values at the points of `inner`, where they are given."""
        first, strides = numbers[0] or 0, flat(self.inner).terms
        index = total([axis.index * ((numbers[strides[axis,]] or 0) - first) for axis in self.inner], first)
        found = (index.substitute(point).const for point in points(self.inner))
        return index if all(number in (None, each) for number, each in zip(numbers, found)) else None

    def locate(self, load: Load) -> tuple[Sequence[Place | None], Index | None, Guard]:
        """Where a load's element is: one place, or else a table of places and an index into it.

        The element is zero where the conditions fail, and at a place that is None.
        """
        elements = [x if isinstance(x, Load) else None for (x,) in access.unroll([load], self.inner)]
        fixed = tuple(c for c in load.guard if c.vars <= set(self.inner) and math.isfinite(c.hi - c.lo))
        holds = (all(c.substitute(point).const >= 0 for c in fixed) for point in points(self.inner))
        distinct = sorted(dict.fromkeys(filter(None, elements)), key=lambda each: each.offset.const)
        if all(bool(element) == is_wanted for element, is_wanted in zip(elements, holds)):
            width, *others = {self._places[element][0] for element in distinct} or (1, 1)
            if not others and (index := self._fit([self._places[x][1] if x else None for x in elements])):
                return [Place(width, index // width, index % width)], None, fixed
            if index := self._fit([distinct.index(x) if x else None for x in elements]):
                return list(map(self._place, distinct)), index, fixed
        return [self._place(x) if x else None for x in elements], flat(self.inner), ()

    def _place(self, element: Load) -> Place:
        width, at = self._places[element]
        return Place(width, Index.of(at // width), Index.of(at % width))


def gathers(loads: Sequence[Load], axes: Axes) -> list[Gather]:
    by_value: dict[Value, list[Load]] = collections.defaultdict(list)
    for load in loads:
        by_value[load.value].append(load)
    return [Gather(group, axes) for group in by_value.values()]


def settled(exprs: Sequence[Expr], axes: Axes) -> list[Expr]:
    """Take an axis out of each mask that is the same all along it, which a compiler cannot tell."""

    def settle(expr: Expr) -> Expr:
        if not isinstance(expr, scalar.Where):
            return expr
        conditions = list(expr.guard)
        for at, condition in enumerate(conditions):
            for axis in access.moving([condition], axes):
                each = [guard([conditions[at].substitute(point)]) for point in points((axis,))]
                if len(set(each)) == 1:
                    conditions[at] = conditions[at].substitute({axis: Index.of(0)})
        return scalar.where(conditions, *expr.args)

    return scalar.rewrite(exprs, settle)
