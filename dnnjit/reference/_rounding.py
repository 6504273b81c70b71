"""What the element types do to numbers: conversion, wrapping and rounding error."""

from __future__ import annotations

from collections.abc import Callable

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


def _nearest(x: Array, dtype: DataType, rounded: Callable[[Array], Array] = np.rint) -> Array:
    """With no upper limit. ml_dtypes goes through float32, which rounds twice."""
    last_place = np.maximum(np.frexp(x)[1] - dtype.precision, int(np.log2(dtype.tiny)))
    return np.ldexp(rounded(np.ldexp(x, -last_place)), last_place)


def _to_tiny_float(x: Array, dtype: DataType) -> Array:
    """They saturate. One has no NaN, and one has neither zero nor a sign."""
    y = np.clip(_nearest(x, dtype), dtype.least, dtype.greatest)
    if dtype is DataType.FP4_E2M1:
        return np.where(np.isnan(x), 0.0, y)
    return np.where(x > 0, y, np.nan) if dtype.least > 0 else np.where(np.isinf(x) & dtype.has_infinity, x, y)


def round_to(x: Array, dtype: DataType) -> Array:
    """Convert numbers as a store to dtype would."""
    if dtype is DataType.BOOLEAN:
        return (x != 0).astype(np.int64)
    if dtype is DataType.BFLOAT16:
        return _nearest(x.astype(np.float64), dtype).astype(np.float32).astype(np.float64)  # which overflows alike
    if dtype.is_float and dtype.is_tiny:
        return _to_tiny_float(x.astype(np.float64), dtype)
    if dtype.is_float:
        return x.astype(dtype.numpy, copy=False).astype(np.float64, copy=False)
    least, greatest = dtype.least, dtype.greatest
    if is_integer(x):
        return np.clip(x, least, greatest)
    whole = np.rint(np.where(np.isnan(x), 0.0, x))
    too_large = whole >= float(greatest)  # apart from the cast, because float64 cannot hold the largest int64
    return np.where(too_large, greatest, np.maximum(np.where(too_large, 0.0, whole), least).astype(np.int64))


def round_up(x: Array, dtype: DataType) -> Array:
    """Of numbers that are not negative, to a float type."""
    return round_to(_nearest(np.where(x < dtype.least, dtype.least, x), dtype, np.ceil), dtype)


def convert(x: Interval, dtype: DataType) -> Interval:
    """Map a range through a conversion, which often leaves only one number."""
    y = x.map(lambda end: round_to(end, dtype))
    if y.is_exact:
        return y
    if dtype is DataType.BOOLEAN:  # the one conversion that is not monotonic
        doubt = x.straddles(0)
        y = Interval(y.value, np.where(doubt, 0, y.value), np.where(doubt, 1, y.value))
    elif dtype.least > 0:
        y = Interval.between(y.value, y.lo, y.hi)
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
