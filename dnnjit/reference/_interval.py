"""Values that carry the range in which a correct implementation's results lie."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

Array: TypeAlias = Any  # a NumPy array or scalar: float64, or int64 for the integer and boolean types


def is_integer(x: Array) -> bool:
    return bool(x.dtype.kind == "i")


def extremes(x: Array) -> tuple[Array, Array]:
    """The lowest and highest numbers that x could hold."""
    return (np.iinfo(np.int64).min, np.iinfo(np.int64).max) if is_integer(x) else (-np.inf, np.inf)


def distance(a: Array, b: Array) -> Array:
    """|a - b| as float64. It is 0 for equal infinities and for two NaNs, and loses no low bits of an int64."""
    if is_integer(a) and is_integer(b):
        return (np.maximum(a, b) - np.minimum(a, b)).astype(np.uint64).astype(np.float64)
    return np.where((a == b) | (np.isnan(a) & np.isnan(b)), 0.0, np.abs(a - b))


@dataclass(frozen=True)
class Interval:
    """Element by element, lo <= value <= hi.

    A certain NaN is NaN in all three. The range from -inf to inf means unknown, and includes NaN. The ends are kept
    apart, not as one radius, so that a ReLU's result stays non-negative however uncertain its input.
    """

    value: Array
    lo: Array
    hi: Array

    @staticmethod
    def exactly(value: Array) -> Interval:
        return Interval(value, value, value)

    @staticmethod
    def between(value: Array, lo: Array, hi: Array) -> Interval:
        """From ends that were computed separately, and so may disagree about NaN."""
        nan = np.isnan(value)
        return Interval(value, lo, hi).forget((np.isnan(lo) != nan) | (np.isnan(hi) != nan))

    @property
    def is_exact(self) -> bool:
        return self.lo is self.hi

    @property
    def in_doubt(self) -> Array:
        return self.lo < self.hi

    @property
    def unknown(self) -> Array:
        return (self.lo == -np.inf) & (self.hi == np.inf)

    @property
    def magnitude(self) -> Array:
        return np.maximum(np.abs(self.lo, dtype=np.float64), np.abs(self.hi, dtype=np.float64))

    @property
    def radius(self) -> Array:
        if self.is_exact:
            return np.zeros(np.shape(self.value))
        farthest = np.maximum(distance(self.lo, self.value), distance(self.hi, self.value))
        return np.where(np.isnan(farthest), np.inf, farthest)

    def straddles(self, point: Array) -> Array:
        return self.in_doubt & (self.lo <= point) & (point <= self.hi)

    def map(self, function: Callable[[Array], Array]) -> Interval:
        """Apply a function that moves elements or never decreases."""
        if self.is_exact:
            return Interval.exactly(function(self.value))
        return Interval(function(self.value), function(self.lo), function(self.hi))

    def forget(self, where: Array) -> Interval:
        """Make some elements unknown."""
        if not np.any(where):
            return self
        lowest, highest = extremes(self.value)
        return Interval(self.value, np.where(where, lowest, self.lo), np.where(where, highest, self.hi))

    def widen(self, slack: Callable[[Array], Array]) -> Interval:
        """Move each finite end outwards by slack(end)."""
        below = np.where(np.isfinite(self.lo), slack(self.lo), 0.0)
        above = below if self.is_exact else np.where(np.isfinite(self.hi), slack(self.hi), 0.0)
        return Interval.between(self.value, self.lo - below, self.hi + above)
