"""What the element types do to numbers: conversion, wrapping and rounding error."""

from __future__ import annotations

import numpy as np

from dnnjit._dtypes import DataType
from dnnjit.reference._interval import Array, Interval, is_integer


def unit(compute: DataType) -> float:
    """The relative error of one rounding. It is doubled for DOUBLE, where the reference errs just as much."""
    return 2.0**-52 if compute is DataType.DOUBLE else 2.0**-24


def smallest(compute: DataType) -> float:
    return float(np.finfo(compute.numpy).smallest_subnormal)


def largest(compute: DataType) -> float:
    return float(np.finfo(compute.numpy).max)


def _to_bfloat16(x: Array) -> Array:
    # ml_dtypes goes through float32, which rounds twice.
    last_place = np.maximum(np.frexp(x)[1], -125) - 8
    rounded = np.ldexp(np.rint(np.ldexp(x, -last_place)), last_place)
    return rounded.astype(np.float32).astype(np.float64)  # exact, except that it overflows where bfloat16 does


def round_to(x: Array, dtype: DataType) -> Array:
    """Convert numbers as a store to dtype would."""
    if dtype is DataType.BOOLEAN:
        return (x != 0).astype(np.int64)
    if dtype is DataType.BFLOAT16:
        return _to_bfloat16(x.astype(np.float64))
    if dtype.is_float:
        return x.astype(dtype.numpy, copy=False).astype(np.float64, copy=False)
    limits = np.iinfo(dtype.numpy)
    if is_integer(x):
        return np.clip(x, limits.min, limits.max)
    whole = np.rint(np.where(np.isnan(x), 0.0, x))
    too_large = whole >= float(limits.max)  # apart from the cast, because float64 cannot hold the largest int64
    return np.where(too_large, limits.max, np.maximum(np.where(too_large, 0.0, whole), limits.min).astype(np.int64))


def convert(x: Interval, dtype: DataType) -> Interval:
    """Map a range through a conversion, which often leaves only one number."""
    y = x.map(lambda end: round_to(end, dtype))
    if y.is_exact:
        return y
    if dtype is DataType.BOOLEAN:  # the one conversion that is not monotonic
        doubt = x.straddles(0)
        y = Interval(y.value, np.where(doubt, 0, y.value), np.where(doubt, 1, y.value))
    return y if np.any(y.in_doubt) else Interval.exactly(y.value)


def settle(x: Interval, compute: DataType) -> Interval:
    """Bring a result into the type it was computed in: floats round and integers wrap."""
    if compute.is_float:
        return convert(x, compute)
    wrapped = x.map(lambda end: end.astype(compute.numpy).astype(np.int64))
    return convert(wrapped.forget(x.in_doubt & ((wrapped.lo != x.lo) | (wrapped.hi != x.hi))), compute)


def allow_ulps(x: Interval, ulps: float, compute: DataType) -> Interval:
    """Widen by a number of units in the last place. A zero stays zero."""
    if not compute.is_float:
        return x
    relative, floor = 2 * ulps * unit(compute), np.ceil(ulps) * smallest(compute)
    return x.widen(lambda end: relative * np.abs(end) + floor * (end != 0))


def allow_rounding(x: Interval, compute: DataType) -> Interval:
    """Widen a correctly rounded result to hold the unrounded one too, which is what a fused multiply-add sees."""
    if compute is not DataType.FLOAT:
        return allow_ulps(x, 0.5, compute)
    relative, floor = unit(compute), smallest(compute) / 2
    return x.widen(lambda end: np.maximum(relative * np.abs(end), floor) * (end.astype(np.float32) != end))
