"""Formulas for the sizes of a function's results, found by tracing it at other sizes than those at hand.

A function sees its arguments' sizes as plain integers, so nothing else can tell how it uses them.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

_LONGEST_STRIDE = 64
_FAR = 8209  # past the lengths at which models cut their inputs short

Point: TypeAlias = tuple[int, ...]
# Takes the variables. Gives all about the results that must stay the same, and their sizes; or None if it fails.
Measure: TypeAlias = Callable[[Point], tuple[object, Sequence[int]] | None]


class _Line(NamedTuple):
    """(slope x + offset) // divisor * step + rest"""

    variable: int
    slope: int
    offset: int
    divisor: int
    step: int
    rest: int

    def at(self, point: Sequence[Any]) -> Any:
        numerator = self.slope * point[self.variable] + self.offset
        return (numerator if self.divisor == 1 else numerator // self.divisor) * self.step + self.rest


class Formula(NamedTuple):
    """A size that is `base` at the first point. Each line gives it while one variable alone changes."""

    base: int
    lines: tuple[_Line, ...]
    is_product: bool = False

    def at(self, point: Sequence[Any]) -> Any:
        sizes = [line.at(point) for line in self.lines]
        if len(sizes) < 2:
            return sizes[0] if sizes else self.base
        if self.is_product:
            return math.prod(sizes) // self.base ** (len(sizes) - 1)
        return sum(sizes) - self.base * (len(sizes) - 1)


def _line(variable: int, samples: dict[int, int]) -> _Line | None:
    first, last = min(samples), max(samples)
    common = math.gcd(*(size - samples[first] for size in samples.values()))
    for divisor, step in itertools.product(range(1, _LONGEST_STRIDE + 1), (1, common)):
        slope = round(divisor * (samples[last] - samples[first]) / step / (last - first))
        least = [size // step * divisor - slope * x for x, size in samples.items()]
        if max(least) - min(least) < divisor:
            return _Line(variable, slope, max(least), divisor, step, samples[first] % step)
    return None


def _along(measure: Measure, point: Point, variable: int) -> tuple[dict[int, _Line], int] | None:
    """The lines of the sizes that follow one variable, and a value that changes them all. None if it must be fixed."""
    known, here = measure(point), point[variable]
    assert known is not None
    samples = {here: known[1]}

    def agree(values: Sequence[int]) -> bool:
        for value in values:
            if found := measure((*point[:variable], value, *point[variable + 1 :])):
                if found[0] != known[0]:
                    return False
                samples[value] = found[1]
        return True

    def lines() -> dict[int, _Line | None]:
        columns = ({x: sizes[at] for x, sizes in samples.items()} for at in range(len(known[1])))
        return {at: _line(variable, column) for at, column in enumerate(columns) if len(set(column.values())) > 1}

    if (
        not agree([2 * here, here + 1, 3 * here, 2, 3, max(here // 2, 2), (_FAR // here + 16) * here])
        or len(samples) < 3
    ):
        return None
    reached = 1  # A quotient's offset shows only where it steps, so a whole period is tried.
    while (period := max((line.divisor for line in lines().values() if line), default=0)) > reached:
        if not agree(range(here + reached + 1, here + period + 1)):
            return None
        reached = period
    found = {at: line for at, line in lines().items() if line}
    telling = [x for x, sizes in samples.items() if x > here and all(sizes[at] != known[1][at] for at in found)]
    return (found, min(telling)) if telling and len(found) == len(lines()) else None


def extrapolated(measure: Measure, point: Point) -> tuple[list[Formula], set[int]]:
    """A formula for each size, and the variables that must keep their values. `measure` must succeed at `point`."""
    known, everything = measure(point), set(range(len(point)))
    assert known is not None
    free = {variable: found for variable in everything if (found := _along(measure, point, variable))}
    formulas = [
        Formula(size, tuple(lines[at] for lines, _ in free.values() if at in lines)) for at, size in enumerate(known[1])
    ]
    if len(free) > 1:
        other = tuple(free[at][1] if at in free else x for at, x in enumerate(point))
        if (joint := measure(other)) and joint[0] == known[0]:
            formulas = [each._replace(is_product=each.at(other) != size) for each, size in zip(formulas, joint[1])]
        if not joint or joint[0] != known[0] or [each.at(other) for each in formulas] != list(joint[1]):
            return [Formula(size, ()) for size in known[1]], everything
    return formulas, everything - free.keys()
