"""How a reduction merges partial results.

A state is a tuple of expressions, and one element is a state too. A kernel merges a few elements with each other
before it merges them into its running state, so that counts fold to constants and errors grow slowly.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from dnnjit._dtypes import DataType
from dnnjit.ir.scalar import Expr, apply, const, is_nan, maximum, minimum, select

State: TypeAlias = tuple[Expr, ...]


@dataclass(frozen=True)
class Combiner:
    identity: State
    merge: Callable[[State, State], State]  # associative and commutative

    def merge_all(self, states: Sequence[State]) -> State:
        if len(states) == 1:
            return states[0]
        half = len(states) // 2
        return self.merge(self.merge_all(states[:half]), self.merge_all(states[half:]))


def _add(a: State, b: State) -> State:
    return tuple(x + y for x, y in zip(a, b))


def sums(dtype: DataType, count: int = 1) -> Combiner:
    return Combiner((const(0, dtype),) * count, _add)


def products(dtype: DataType) -> Combiner:
    return Combiner((const(1, dtype),), lambda a, b: (a[0] * b[0],))


def greatest(dtype: DataType) -> Combiner:
    return Combiner((const(-math.inf, dtype),), lambda a, b: (maximum(a[0], b[0]),))


def least(dtype: DataType) -> Combiner:
    return Combiner((const(math.inf, dtype),), lambda a, b: (minimum(a[0], b[0]),))


def first_greatest(dtype: DataType, last_nan_wins: bool = False) -> Combiner:
    """Over (value, position): the earliest maximum, with NaN above every number."""

    def merge(a: State, b: State) -> State:
        above, level = a[0] > b[0], apply("eq", a[0], b[0])
        if dtype.is_float and last_nan_wins:
            above |= is_nan(a[0]) & (~is_nan(b[0]) | (a[1] > b[1]))
        elif dtype.is_float:
            above, level = above | (is_nan(a[0]) & ~is_nan(b[0])), level | (is_nan(a[0]) & is_nan(b[0]))
        keep = above | (level & (a[1] < b[1]))
        return tuple(select(keep, x, y) for x, y in zip(a, b))

    return Combiner((const(-math.inf, dtype), const(math.inf, DataType.INT32)), merge)


def moments(dtype: DataType, series: int = 1) -> Combiner:
    """Over (count, then a mean and a co-moment for each series), by Chan's pairwise update.

    Each co-moment is taken with the first series, whose own is its sum of squared deviations.
    """

    def merge(a: State, b: State) -> State:
        count = a[0] + b[0]
        share = b[0] / select(count < 1, 1, count)
        weighted = (b[1] - a[1]) * (a[0] * share)
        merged = [count]
        for at in range(1, len(a), 2):
            delta = b[at] - a[at]
            merged += [a[at] + delta * share, a[at + 1] + b[at + 1] + weighted * delta]
        return tuple(merged)

    return Combiner((const(0, dtype),) * (1 + 2 * series), merge)


def running_softmax(dtype: DataType) -> Combiner:
    """Over (weighted sum, greatest score, sum of exponentials), both sums being relative to that score."""

    def merge(a: State, b: State) -> State:
        top = maximum(maximum(a[1], b[1]), const(dtype.least, dtype))  # finite, so that no difference is NaN
        first, second = (apply("fast_exp", state[1] - top) for state in (a, b))
        return a[0] * first + b[0] * second, top, a[2] * first + b[2] * second

    return Combiner((const(0, dtype), const(dtype.least, dtype), const(0, dtype)), merge)


def together(first: Combiner, second: Combiner) -> Combiner:
    """Two reductions in one pass, over the first's state followed by the second's."""
    split = len(first.identity)
    return Combiner(
        first.identity + second.identity,
        lambda a, b: first.merge(a[:split], b[:split]) + second.merge(a[split:], b[split:]),
    )


def observation(*series: Expr) -> State:
    """The `moments` state of one element."""
    dtype = series[0].dtype
    return (const(1, dtype), *(field for x in series for field in (x, const(0, dtype))))
