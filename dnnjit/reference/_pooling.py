"""Max and average pooling, and their gradients."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from dnnjit.reference._call import Call
from dnnjit.reference._interval import Array, Interval, extremes, is_integer
from dnnjit.reference._pointwise import apply
from dnnjit.reference._summation import accumulate, all_alike
from dnnjit.reference._windows import Tap, taps


def _pool(x: Array, window: Sequence[Tap], dims: Sequence[int], combine: np.ufunc, start: Array) -> Array:
    result = np.full(dims, start, x.dtype)
    for tap in window:
        combine(result[tap.target], x[tap.source], out=result[tap.target])
    return result


def _maximum(x: Array, window: Sequence[Tap], dims: Sequence[int]) -> Array:
    return _pool(x, window, dims, np.maximum, extremes(x)[0])


def _divisor(call: Call, window: Sequence[Tap], x_dims: Sequence[int], y_dims: Sequence[int]) -> Interval:
    if call.attrs["mode"] == "AVGPOOL_INCLUDE_PADDING":
        return Interval.exactly(np.float64(math.prod(call.attrs["window"])))
    return Interval.exactly(_pool(np.ones((1, 1, *x_dims[2:])), window, (1, 1, *y_dims[2:]), np.add, 0))


def resample(call: Call, x: Interval) -> Interval:
    window = taps(x.value.shape, call.dims, call.attrs["window"], call.attrs)
    if call.attrs["mode"] == "MAXPOOL":
        y = x.map(lambda end: _maximum(end, window, call.dims))
        if not call.compute.is_float:  # a window of nothing but padding gives the lowest number
            return y.map(lambda end: np.maximum(end, np.iinfo(call.compute.numpy).min))
        return y if x.is_exact else y.forget(_pool(x.unknown, window, call.dims, np.logical_or, False))
    sums = accumulate(
        lambda pick: _pool(pick(x), window, call.dims, np.add, 0),
        max(len(window), 1),
        call.compute,
        exact=x.is_exact,
        roundings=2,  # the terms may be scaled before they are added
        biased=all_alike(x.value),
    )
    return apply(call, "DIV", sums, _divisor(call, window, x.value.shape, call.dims))


def _ranks(x: Interval) -> Interval:
    """Numbers in the order in which they win, with NaN above infinity."""
    if is_integer(x.value):
        return x
    ranks = x.map(lambda end: np.where(np.isnan(end), np.inf, np.minimum(end, np.finfo(np.float64).max)))
    return ranks.forget(x.unknown)


def _contenders(lo: Array, hi: Array, window: Sequence[Tap], dims: Sequence[int]) -> list[Array]:
    """For each tap, the windows in which it may hold the first maximum."""
    best = _maximum(lo, window, dims)
    reached = np.zeros(dims, bool)  # by an earlier tap for certain, which then wins a tie
    masks = []
    for _, source, target in window:
        masks.append((hi[source] > best[target]) | ((hi[source] == best[target]) & ~reached[target]))
        reached[target] |= lo[source] == best[target]
    return masks


def _max_pool_terms(dy: Interval, x: Interval, window: Sequence[Tap]) -> Callable[[int], Interval]:
    dims, ranks = dy.value.shape, _ranks(x)
    wins = _contenders(ranks.value, ranks.value, window, dims)
    may_win = wins if x.is_exact else _contenders(ranks.lo, ranks.hi, window, dims)
    rivals = np.zeros(dims, np.int64)
    for tap, mask in zip(window, may_win):
        rivals[tap.target] += mask
    shared = dy
    if np.any(contested := rivals > 1):  # each contender gets all of the gradient or none
        shared = Interval(
            dy.value, np.where(contested, np.minimum(dy.lo, 0), dy.lo), np.where(contested, np.maximum(dy.hi, 0), dy.hi)
        ).forget(contested & np.isnan(dy.value))

    def term(index: int) -> Interval:
        target = window[index].target
        value = np.where(wins[index], dy.value[target], 0)
        if shared.is_exact:
            return Interval.exactly(value)
        return Interval(value, *(np.where(may_win[index], end[target], 0) for end in (shared.lo, shared.hi)))

    return term


def resample_backward(call: Call, dy: Interval, x: Interval | None) -> Interval:
    window = taps(call.dims, dy.value.shape, call.attrs["window"], call.attrs)
    if call.attrs["mode"] == "MAXPOOL":
        assert x is not None
        term, exact = _max_pool_terms(dy, x, window), dy.is_exact and x.is_exact
    else:
        share = apply(call, "DIV", dy, _divisor(call, window, call.dims, dy.value.shape))
        term, exact = lambda index: share.map(lambda end: end[window[index].target]), False

    def fold(pick: Callable[[Interval], Array]) -> Array:
        dx = np.zeros(call.dims, pick(dy.map(lambda end: end[:0])).dtype)
        for index, tap in enumerate(window):
            dx[tap.source] += pick(term(index))
        return dx

    overlap = math.prod(-(-size // stride) for size, stride in zip(call.attrs["window"], call.attrs["stride"]))
    return accumulate(fold, overlap, call.compute, exact=exact, biased=all_alike(dy.value))
