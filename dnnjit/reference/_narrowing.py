"""Bounds for deep graphs, where the worst case of every node at once allows any result.

Beside the ranges run a few rehearsals of the graph, in which each node errs by all that it is allowed to, up or down
at random. Their errors cancel in a sum as a real implementation's do, and each range is cut to a multiple of their
spread. So these bounds are statistical, as those of long sums are.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike

from dnnjit._dtypes import DataType
from dnnjit._spec import GraphSpec, NodeSpec
from dnnjit.reference._compare import Estimate
from dnnjit.reference._evaluate import walk
from dnnjit.reference._interval import Array, Interval, distance

_REHEARSALS = 8
_SPREADS = 8  # a real error is under half a rehearsal's, so this is 16 or more of its standard deviations
_STEP_MODES = ("CMP_", "LOGICAL_", "BITWISE_", "LEFT_", "RIGHT_", "FLOOR", "CEIL", "ROUND", "MOD", "BINARY_SELECT")


def _has_steps(node: NodeSpec) -> bool:
    """Whether a small change of an input can make a result jump, which a few rehearsals would seldom see."""
    if node.op == "pointwise":
        return bool(node.attrs["mode"].startswith(_STEP_MODES) or node.attrs["mode"].endswith("_BWD"))
    return node.op in ("resample_backward", "prelu_backward") or not node.compute.is_float


def _spread(value: Array, rehearsed: Sequence[Array]) -> Array:
    return np.sqrt(sum(np.square(distance(x, value)) for x in rehearsed) / len(rehearsed))


def _rehearse(rng: np.random.Generator, node: NodeSpec, dtype: DataType, ranges: list[Interval]) -> list[Interval]:
    """A result's narrowed range and its value in each rehearsal, from the range that each rehearsal's inputs give."""
    whole, *own = ranges
    if whole.is_exact:
        return [whole] * len(ranges)
    # The first two err all one way, as a biased implementation would.
    upwards: list[Array] = [True, False, *(rng.random(np.shape(whole.value), np.float32) < 0.5 for _ in own[2:])]
    rehearsed: list[Array] = [np.where(up, x.hi, x.lo) for up, x in zip(upwards, own)]
    if dtype.is_float:  # a rounding that happens to agree in every rehearsal may still go the other way
        ulp = np.where(whole.in_doubt & np.isfinite(whole.value), 2.0**-dtype.precision * np.abs(whole.value), 0.0)
        rehearsed = [x + np.where(up, ulp, -ulp) for up, x in zip(upwards, rehearsed)]
    spread = _spread(whole.value, rehearsed)
    if _has_steps(node) or not dtype.is_float or dtype.is_tiny:
        jumps = whole.radius > 4 * _SPREADS * spread
        rehearsed = [np.where(jumps, np.where(up, whole.hi, whole.lo), x) for up, x in zip(upwards, rehearsed)]
        return [whole, *map(Interval.exactly, rehearsed)]
    known = np.isfinite(spread) & np.isfinite(whole.value)
    # One element's spread is a rough guess.
    typical = np.sqrt(np.mean(np.square(spread[known]))) if known.any() else 0.0
    reach = _SPREADS * np.maximum(spread, typical)
    lo = np.where(known, np.fmax(whole.lo, whole.value - reach), whole.lo)
    hi = np.where(known, np.fmin(whole.hi, whole.value + reach), whole.hi)
    return [Interval(whole.value, lo, hi), *map(Interval.exactly, rehearsed)]


def evaluate_narrowly(spec: GraphSpec, inputs: Mapping[int, ArrayLike]) -> dict[int, Estimate]:
    """As `evaluate`, at several times its cost, with bounds that grow as real errors do."""
    return walk(spec, inputs, 1 + _REHEARSALS, functools.partial(_rehearse, np.random.default_rng(0)))
