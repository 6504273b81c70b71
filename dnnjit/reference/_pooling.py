"""Max and average pooling, and their gradients."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from dnnjit.reference._call import Call, defines
from dnnjit.reference._interval import Array, Interval, extremes, is_integer
from dnnjit.reference._pointwise import apply
from dnnjit.reference._summation import accumulate, all_alike
from dnnjit.reference._windows import Tap, taps


def _pool(
    x: Array, window: Sequence[Tap], dims: Sequence[int], combine: np.ufunc, start: Array, masks: Sequence[Array] = ()
) -> Array:
    """`masks` give each tap the windows in which it counts, if not all."""
    result = np.full(dims, start, x.dtype)
    for tap, mask in zip(window, masks or [True] * len(window)):
        combine(result[tap.target], x[tap.source], out=result[tap.target], where=mask)
    return result


def _maximum(x: Array, window: Sequence[Tap], dims: Sequence[int]) -> Array:
    return _pool(x, window, dims, np.maximum, extremes(x)[0])


def _divisor(call: Call, window: Sequence[Tap], x_dims: Sequence[int], y_dims: Sequence[int]) -> Interval:
    if call.attrs["mode"] == "AVGPOOL_INCLUDE_PADDING":
        return Interval.exactly(np.float64(math.prod(call.attrs["window"])))
    return Interval.exactly(_pool(np.ones((1, 1, *x_dims[2:])), window, (1, 1, *y_dims[2:]), np.add, 0))


def _with_zeros(call: Call, x: Interval) -> tuple[Call, Interval, tuple[slice, ...]]:
    """Where padding competes for the maximum, it becomes part of x. Also gives where the real elements then lie."""
    if not call.attrs.get("pads_with_zeros"):
        return call, x, ()
    widths = [(0, 0), (0, 0), *zip(call.attrs["pre_padding"], call.attrs["post_padding"])]
    real = tuple(slice(pre, pre + size) for (pre, _), size in zip(widths, x.value.shape))
    unpadded = replace(call, attrs={**call.attrs, "pre_padding": [0] * (len(widths) - 2)})
    return unpadded, x.map(lambda end: np.pad(end, widths)), real


@defines("resample")
def resample(call: Call, x: Interval) -> Interval | tuple[Interval, Interval]:
    call, padded, real = _with_zeros(call, x)
    if not call.attrs.get("generate_index"):
        return _pooled(call, padded)
    places = np.full(padded.value.shape, -1)
    places[real] = _places(x.value.shape)
    return _pooled(call, padded), _index(call, padded, places)


def _places(dims: Sequence[int]) -> Array:
    return np.broadcast_to(np.arange(math.prod(dims[2:])).reshape(dims[2:]), dims)


def _index(call: Call, x: Interval, places: Array) -> Interval:
    """The place of each window's first maximum, between the least and the greatest of those that may hold it."""
    window, ranks = taps(x.value.shape, call.dims, call.attrs["window"], call.attrs), _ranks(x)
    among = functools.partial(_pool, places, window, call.dims)
    value = among(np.maximum, -1, _contenders(ranks.value, ranks.value, window, call.dims))
    if x.is_exact:
        return Interval.exactly(value)
    may_win = _contenders(ranks.lo, ranks.hi, window, call.dims)
    return Interval(value, among(np.minimum, places.size, may_win), among(np.maximum, -1, may_win))


def _pooled(call: Call, x: Interval) -> Interval:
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


def _last_nans(lo: Array, hi: Array, window: Sequence[Tap], dims: Sequence[int]) -> list[Array]:
    """As _contenders, but a tie between NaNs goes to the last."""
    first, last = _contenders(lo, hi, window, dims), _contenders(lo, hi, window[::-1], dims)[::-1]
    has_nan = _maximum(lo, window, dims) == np.inf
    return [np.where(has_nan[tap.target], late, early) for tap, early, late in zip(window, first, last)]


def _all_or_nothing(dy: Interval, contested: Array) -> Interval:
    """What each contender for a window's maximum may get."""
    if not np.any(contested):
        return dy
    return Interval(
        dy.value, np.where(contested, np.minimum(dy.lo, 0), dy.lo), np.where(contested, np.maximum(dy.hi, 0), dy.hi)
    ).forget(contested & np.isnan(dy.value))


def _won(shared: Interval, target: tuple[slice, ...], wins: Array, may_win: Array) -> Interval:
    value = np.where(wins, shared.value[target], 0)
    if shared.is_exact:
        return Interval.exactly(value)
    return Interval(value, *(np.where(may_win, end[target], 0) for end in (shared.lo, shared.hi)))


def _max_pool_terms(call: Call, dy: Interval, x: Interval, window: Sequence[Tap]) -> Callable[[int], Interval]:
    dims, ranks = dy.value.shape, _ranks(x)
    contenders = _last_nans if call.attrs.get("last_nan_wins") else _contenders
    wins = contenders(ranks.value, ranks.value, window, dims)
    may_win = wins if x.is_exact else contenders(ranks.lo, ranks.hi, window, dims)
    rivals = np.zeros(dims, np.int64)
    for tap, mask in zip(window, may_win):
        rivals[tap.target] += mask
    shared = _all_or_nothing(dy, rivals > 1)
    return lambda at: _won(shared, window[at].target, wins[at], may_win[at])


@defines("resample_backward")
def resample_backward(call: Call, dy: Interval, x: Interval | None) -> Interval:
    if call.attrs["mode"] != "MAXPOOL":
        return resample_bwd(call, dy, None)
    assert x is not None
    call, x, real = _with_zeros(call, x)
    call = replace(call, output_dims=(x.value.shape,))
    window = taps(call.dims, dy.value.shape, call.attrs["window"], call.attrs)
    dx = _gathered(call, dy, window, _max_pool_terms(call, dy, x, window), dy.is_exact and x.is_exact)
    return dx.map(lambda end: end[real])


@defines("resample_bwd")
def resample_bwd(call: Call, dy: Interval, index: Interval | None) -> Interval:
    window = taps(call.dims, dy.value.shape, call.attrs["window"], call.attrs)
    if index is None:
        share = apply(call, "DIV", dy, _divisor(call, window, call.dims, dy.value.shape))
        return _gathered(call, dy, window, lambda at: share.map(lambda end: end[window[at].target]), False)
    shared = _all_or_nothing(dy, index.in_doubt)

    def term(at: int) -> Interval:
        place, target = _places(call.dims)[window[at].source], window[at].target
        may_win = (index.lo[target] <= place) & (place <= index.hi[target])
        return _won(shared, target, index.value[target] == place, may_win)

    return _gathered(call, dy, window, term, dy.is_exact and index.is_exact)


def _gathered(
    call: Call, dy: Interval, window: Sequence[Tap], term: Callable[[int], Interval], exact: bool
) -> Interval:
    """The sum, at each pixel, of what each tap gives it."""

    def fold(pick: Callable[[Interval], Array]) -> Array:
        dx = np.zeros(call.dims, pick(dy.map(lambda end: end[:0])).dtype)
        for index, tap in enumerate(window):
            dx[tap.source] += pick(term(index))
        return dx

    overlap = math.prod(-(-size // stride) for size, stride in zip(call.attrs["window"], call.attrs["stride"]))
    return accumulate(fold, overlap, call.compute, exact=exact, biased=all_alike(dy.value))
