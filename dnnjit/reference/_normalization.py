"""Batch, layer, instance and RMS normalisation, which differ only in their axes and their statistics."""

from __future__ import annotations

import functools
import math

import numpy as np

from dnnjit.reference._call import Call, defines
from dnnjit.reference._interval import Array, Interval
from dnnjit.reference._pointwise import apply
from dnnjit.reference._reduction import average
from dnnjit.reference._rounding import allow_ulps, largest, smallest, unit
from dnnjit.reference._summation import count_over, sum_to, summation_error

Results = tuple[Interval | None, ...]


def _number(value: float) -> Interval:
    return Interval.exactly(np.float64(value))


def _times(call: Call, *factors: Interval) -> Interval:
    """A product in any order, so a rounding or an overflow that this order escapes is allowed all the same."""
    y = allow_ulps(functools.reduce(lambda a, b: apply(call, "MUL", a, b), factors), len(factors) / 2, call.compute)
    if len(factors) < 3:
        return y
    sizes = (x.magnitude for x in factors)
    peak = math.prod(np.where(np.isfinite(size), np.maximum(size, 1), 1) for size in sizes)
    return y.forget(peak > largest(call.compute))


def _has_infinity(x: Interval, axes: tuple[int, ...]) -> Array:
    return np.any(np.isinf(x.magnitude), axes, keepdims=True)


def _is_ramp(x: Array, axes: tuple[int, ...]) -> Array:
    """Along a ramp a running mean takes nearly the same step each time, so its roundings do not cancel."""
    kept = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    rows = np.moveaxis(x, sorted(axes), range(-len(axes), 0)).reshape(math.prod(kept), -1)
    return (np.any(rows[:, 1:] > rows[:, :-1], 1) != np.any(rows[:, 1:] < rows[:, :-1], 1)).reshape(kept)


def _moments(call: Call, x: Interval) -> tuple[Interval, Interval]:
    """The mean and the biased variance, with the error of Welford's method."""
    axes = tuple(call.attrs["axes"])
    count, u = count_over(x, axes), unit(call.compute)

    def mean_of(terms: Array) -> Array:
        return np.mean(terms, axes, keepdims=True)

    mean = mean_of(x.value)
    deviation = x.value - mean
    variance = mean_of(deviation * deviation)
    mean_moves = variance_moves = 0.0
    if not x.is_exact:
        radius = x.radius
        mean_moves, variance_moves = mean_of(radius), mean_of(radius * (2 * np.abs(deviation) + radius))
    size, spread = mean_of(x.magnitude), variance + variance_moves
    drift = summation_error(size, size, count, call.compute, roundings=4, biased=_is_ramp(x.value, axes))
    drift = drift + smallest(call.compute) * count * (size > 0)
    # Deviations are taken from a running mean, whose error reaches the variance in proportion to their size.
    error = summation_error(count * spread, count * spread, count, call.compute, roundings=6) / count
    error = error + np.sqrt(spread) * (drift / 2 + 2 * u * size) + drift * drift
    error = error + smallest(call.compute) * (size > 0)
    unknown = np.any(x.in_doubt & np.isinf(x.magnitude), axes, keepdims=True)
    widened = Interval.exactly(variance).widen(lambda end: variance_moves + error)
    return (
        # After an infinite term, the running mean stays infinite or turns to NaN, depending on the order.
        Interval.exactly(mean).widen(lambda end: mean_moves + drift).forget(unknown | np.isinf(mean)),
        widened.map(lambda end: np.maximum(end, 0)).forget(unknown),
    )


def _inverse_deviation(call: Call, variance: Interval, epsilon: Interval) -> Interval:
    return apply(call, "RSQRT", apply(call, "ADD", variance, epsilon))


def _centred(call: Call, x: Interval, mean: Interval | None) -> Interval:
    return x if mean is None else apply(call, "SUB", x, mean)


@defines("batchnorm_inference")
def batchnorm_inference(
    call: Call, x: Interval, mean: Interval | None, inv_variance: Interval, scale: Interval, bias: Interval | None
) -> Interval:
    y = _times(call, inv_variance, scale, _centred(call, x, mean))
    return y if bias is None else apply(call, "ADD", y, bias)


@defines("batchnorm_inference_variance_ext")
def batchnorm_inference_variance_ext(
    call: Call, x: Interval, mean: Interval, variance: Interval, scale: Interval, bias: Interval, epsilon: Interval
) -> Interval:
    return batchnorm_inference(call, x, mean, _inverse_deviation(call, variance, epsilon), scale, bias)


@defines("batchnorm")
def batchnorm(
    call: Call,
    x: Interval,
    scale: Interval,
    bias: Interval | None,
    running_mean: Interval | None,
    running_variance: Interval | None,
    epsilon: Interval,
    momentum: Interval | None,
) -> Results:
    mean, variance = _moments(call, x)
    inv_variance = _inverse_deviation(call, variance, epsilon)
    y = batchnorm_inference(call, x, mean, inv_variance, scale, bias)
    if running_mean is None or running_variance is None or momentum is None:
        return y, mean, inv_variance, None, None
    count = count_over(x, call.attrs["axes"])
    unbiased = _times(call, variance, _number(count / (count - 1)))
    kept = apply(call, "SUB", _number(1), momentum)
    following = (
        apply(call, "ADD", _times(call, kept, previous), _times(call, momentum, batch))
        for previous, batch in ((running_mean, mean), (running_variance, unbiased))
    )
    return y, mean, inv_variance, *following


@defines("layernorm", "adalayernorm", "instancenorm")
def layernorm(call: Call, x: Interval, scale: Interval, bias: Interval | None, epsilon: Interval) -> Results:
    return batchnorm(call, x, scale, bias, None, None, epsilon, None)[:3]


@defines("rmsnorm")
def rmsnorm(call: Call, x: Interval, scale: Interval, bias: Interval | None, epsilon: Interval) -> Results:
    inv_variance = _inverse_deviation(call, average(call, apply(call, "SQUARE", x), tuple(call.attrs["axes"])), epsilon)
    return batchnorm_inference(call, x, None, inv_variance, scale, bias), inv_variance


@defines("layernorm_backward", "adalayernorm_backward", "instancenorm_backward")
def layernorm_backward(
    call: Call, dy: Interval, x: Interval, scale: Interval, mean: Interval | None, inv_variance: Interval
) -> Results:
    """With g = dy * scale, dx = inv_variance * (g - mean(g) - normalised * mean(g * normalised)).

    Without a mean this is RMS normalisation's gradient, which has no mean(g).
    """
    axes = tuple(call.attrs["axes"])
    normalised = _times(call, _centred(call, x, mean), inv_variance)
    g, weighted = _times(call, dy, scale), _times(call, dy, normalised)
    residual = apply(call, "SUB", g, _times(call, normalised, average(call, _times(call, weighted, scale), axes)))
    dx = _times(call, _centred(call, residual, None if mean is None else average(call, g, axes)), inv_variance)
    # The terms may be grouped in other ways, which decides whether infinities meet and give NaN.
    dx = dx.forget(_has_infinity(g, axes))
    sums = (
        None if dims is None else sum_to(terms, dims, call.compute)
        for terms, dims in zip((weighted, dy), call.output_dims[1:])
    )
    return dx, *sums


@defines("rmsnorm_backward")
def rmsnorm_backward(call: Call, dy: Interval, x: Interval, scale: Interval, inv_variance: Interval) -> Results:
    return layernorm_backward(call, dy, x, scale, None, inv_variance)


@defines("batchnorm_backward")
def batchnorm_backward(
    call: Call,
    dy: Interval,
    x: Interval,
    scale: Interval,
    mean: Interval | None,
    inv_variance: Interval | None,
    epsilon: Interval | None = None,
) -> Results:
    if mean is not None and inv_variance is not None:
        return layernorm_backward(call, dy, x, scale, mean, inv_variance)
    mean, variance = _moments(call, x)
    inv_variance = _inverse_deviation(call, variance, epsilon or _number(1e-5))
    dx, dscale, dbias = layernorm_backward(call, dy, x, scale, mean, inv_variance)
    # In a single pass, dy has a running mean too.
    return dx, dscale and dscale.forget(_has_infinity(dy, tuple(call.attrs["axes"]))), dbias
