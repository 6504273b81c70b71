"""Sums whose order is the implementation's choice."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from dnnjit._dtypes import DataType
from dnnjit.reference._interval import Array, Interval
from dnnjit.reference._rounding import largest, unit

# Adds up one array, such as the lower ends, picked from every term.
Fold = Callable[[Callable[[Interval], Array]], Array]


def summation_error(
    total: Array, absolute: Array, count: int, compute: DataType, *, roundings: int = 0, biased: Array = False
) -> Array:
    """Bound the error of adding `count` terms, given their sum and the sum of their magnitudes.

    Each addition errs by at most one rounding of a partial sum, and no partial sum exceeds that of the terms of one
    sign. The errors are taken as independent, so they grow as sqrt(count); 3 times that is over 8 standard deviations
    even for sorted terms. Where they are `biased` they pile up, as the partial sums climb to the total.
    Each term may have been through a number of `roundings` of its own.
    """
    size = np.abs(total)
    peak = 0.5 * absolute + 0.5 * size
    error = unit(compute) * min(count - 1, 3 * math.sqrt(count)) * peak
    if np.any(biased):
        error = np.minimum(error + unit(compute) * count / 2 * size * biased, unit(compute) * (count - 1) * peak)
    error = error + unit(compute) * roundings * absolute
    return np.where(peak + error > largest(compute), np.inf, error) if count > 1 else error


def accumulate(
    fold: Fold, count: int, compute: DataType, *, exact: bool, roundings: int = 0, biased: Array = False
) -> Interval:
    """The range of sums of up to `count` terms each. `exact` says that every term is."""
    value = fold(lambda term: term.value)
    lo, hi = (value, value) if exact else (fold(lambda term: term.lo), fold(lambda term: term.hi))
    if not compute.is_float:
        y = Interval(value, lo, hi)
        return y if exact else y.forget(y.in_doubt & (fold(lambda term: term.magnitude) >= 2.0**63))

    def error(total: Array, absolute: Array) -> Array:
        bound = summation_error(total, absolute, count, compute, roundings=roundings, biased=biased)
        return np.where(np.isfinite(absolute), bound, 0.0)

    below = error(lo, fold(lambda term: np.abs(term.lo)))
    above = below if exact else error(hi, fold(lambda term: np.abs(term.hi)))
    return Interval.between(value, lo - below, hi + above).forget(np.isinf(below + above))


def all_alike(x: Array, axes: tuple[int, ...] | None = None) -> Array:
    """Equal terms round the same way over and over, which biases their sum."""
    return np.min(x, axes, keepdims=axes is not None) == np.max(x, axes, keepdims=axes is not None)


def count_over(x: Interval, axes: Sequence[int]) -> int:
    return math.prod(x.value.shape[axis] for axis in axes)


def total(x: Interval, axes: tuple[int, ...], compute: DataType, *, roundings: int = 0) -> Interval:
    is_whole = x.is_exact and compute.is_float and not roundings and np.all(x.value == np.rint(x.value))
    if is_whole and np.all(np.sum(np.abs(x.value), axes) < 2**24):  # then no order of adding rounds
        return Interval.exactly(np.sum(x.value, axes, keepdims=True))
    return accumulate(
        lambda pick: np.sum(pick(x), axes, keepdims=True),
        count_over(x, axes),
        compute,
        exact=x.is_exact,
        roundings=roundings,
        biased=all_alike(x.value, axes),
    )


def reduced_axes(shape: Sequence[int], dims: Sequence[int]) -> tuple[int, ...]:
    """The axes along which `dims` would have to be broadcast to give `shape`."""
    padded = [*[1] * len(shape), *dims][len(dims) :]
    return tuple(axis for axis, size in enumerate(shape) if size != 1 and padded[axis] == 1)


def sum_to(x: Interval, dims: Sequence[int], compute: DataType) -> Interval:
    return total(x, reduced_axes(x.value.shape, dims), compute)
