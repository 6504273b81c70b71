"""Reductions over whole axes."""

from __future__ import annotations

import math

import numpy as np

from dnnjit._dtypes import DataType
from dnnjit.reference._call import Call, defines
from dnnjit.reference._interval import Array, Interval
from dnnjit.reference._pointwise import apply
from dnnjit.reference._rounding import allow_ulps, largest, smallest
from dnnjit.reference._summation import count_over, reduced_axes, total


def average(call: Call, x: Interval, axes: tuple[int, ...]) -> Interval:
    sums = total(x, axes, call.compute, roundings=2)  # the terms may be scaled before they are added
    return apply(call, "DIV", sums, Interval.exactly(np.float64(count_over(x, axes))))


def _log_excursion(logs: Array, axes: tuple[int, ...]) -> Array:
    """How high partial sums of these climb: a random walk's reach, capped by the worst order."""
    net, squares, worst = (np.sum(x, axes, keepdims=True) for x in (logs, logs * logs, np.maximum(logs, 0)))
    return np.minimum(np.maximum(net, 0) + 3 * np.sqrt(squares), worst)


def _product(x: Interval, axes: tuple[int, ...], compute: DataType) -> Interval:
    def product(factors: Array) -> Array:
        return np.prod(factors, axes, keepdims=True)

    def anywhere(mask: Array) -> Array:
        return np.any(mask, axes, keepdims=True)

    value, count = product(x.value), count_over(x, axes)
    if not compute.is_float:
        return Interval.exactly(value).forget(anywhere(x.in_doubt))
    size, either_sign = x.magnitude, anywhere(x.straddles(0))
    most, least = product(size), product(np.minimum(np.abs(x.lo), np.abs(x.hi)))
    lo = np.where(either_sign | np.signbit(value), -most, least)
    hi = np.where(either_sign | ~np.signbit(value), most, -least)
    y = allow_ulps(Interval.between(value, lo, hi), count / 2, compute)

    # A partial product may leave the type's range and the whole come back into it.
    logs = np.log(np.where(np.isfinite(size) & (size > 0), size, 1.0))
    climb, fall = _log_excursion(logs, axes), _log_excursion(-logs, axes)
    limit = math.log(largest(compute))
    underflows = fall > limit - 2
    lost = np.where(underflows & ~anywhere(size == 0), count * np.exp(climb + math.log(smallest(compute))), 0.0)
    overflows = least > largest(compute)
    return y.widen(lambda end: lost).forget(np.where(overflows, underflows, climb > limit) & ~anywhere(np.isnan(size)))


@defines("genstats")
def genstats(call: Call, x: Interval) -> tuple[Interval, Interval]:
    axes = reduced_axes(x.value.shape, call.dims)
    return total(x, axes, call.compute), total(
        apply(call, "SQUARE", x) if call.compute.is_float else apply(call, "MUL", x, x), axes, call.compute
    )


@defines("reduction")
def reduction(call: Call, x: Interval) -> Interval:
    mode, axes = call.attrs["mode"], reduced_axes(x.value.shape, call.dims)
    if mode in ("AMAX", "NORM1"):
        x = apply(call, "ABS", x)
    if mode == "MUL_NO_ZEROS":
        x = apply(call, "BINARY_SELECT", x, Interval.exactly(np.ones((), x.value.dtype)), x)
    match mode:
        case "ADD" | "NORM1":
            return total(x, axes, call.compute)
        case "AVG":
            return average(call, x, axes)
        case "NORM2":
            return apply(call, "SQRT", total(apply(call, "SQUARE", x), axes, call.compute))
        case "MUL" | "MUL_NO_ZEROS":
            return _product(x, axes, call.compute)
    extreme = {"MIN": np.minimum, "MAX": np.maximum, "AMAX": np.maximum}[mode]
    y = x.map(lambda end: extreme.reduce(end, axes, keepdims=True))
    return y.forget(np.any(x.unknown, axes, keepdims=True))
