"""Interpolation, and padding with the input's own elements. Each gradient adds where its operation reads."""

from __future__ import annotations

import math

import numpy as np

from dnnjit.reference._call import Call, defines
from dnnjit.reference._interval import Array, Interval
from dnnjit.reference._rounding import convert, round_to, settle, unit
from dnnjit.reference._summation import accumulate

_NUMPY_MODES = {"REFLECT": "reflect", "REPLICATE": "edge", "CIRCULAR": "wrap"}


def _added(terms: Array, places: Array, size: int, axis: int) -> Array:
    """The sums of the terms along an axis that have each place."""
    terms = np.moveaxis(terms, axis, 0)
    sums = np.zeros((size, *terms.shape[1:]), terms.dtype)
    np.add.at(sums, places, terms)
    return np.moveaxis(sums, 0, axis)


def _copied(x: Interval, places: Array, axis: int) -> Interval:
    return x.map(lambda end: end.take(places, axis))


def _copies_added(call: Call, dy: Interval, places: Array, size: int, axis: int) -> Interval:
    most = np.bincount(places).max()
    sums = accumulate(lambda pick: _added(pick(dy), places, size, axis), most, call.compute, exact=dy.is_exact)
    return settle(sums, call.compute)


def _edge_sources(call: Call, axis: int, size: int) -> Array:
    widths = call.attrs["pre_padding"][axis], call.attrs["post_padding"][axis]
    return np.pad(np.arange(size), widths, _NUMPY_MODES[call.attrs["mode"]])  # type: ignore[call-overload]


@defines("pad_edges", converts=False)
def pad_edges(call: Call, x: Interval) -> Interval:
    for axis, size in enumerate(x.value.shape):
        x = _copied(x, _edge_sources(call, axis, size), axis)
    return x


@defines("pad_edges_backward")
def pad_edges_backward(call: Call, dy: Interval) -> Interval:
    for axis, size in enumerate(call.dims):
        dy = _copies_added(call, dy, _edge_sources(call, axis, size), size, axis)
    return dy


def _nearest(call: Call, before: int, after: int, scale: float) -> Array:
    """It is defined in float32, as torch's is."""
    step = np.float32(1 / scale) if scale else np.float32(before) / np.float32(after)
    centres = np.arange(after, dtype=np.float32) + np.float32(0.5 * (call.attrs["mode"] == "NEAREST_EXACT"))
    return np.minimum(np.floor(centres * step).astype(np.int64), before - 1)


def _weights(call: Call, before: int, after: int, scale: float) -> list[tuple[Array, Array | None]]:
    """Each tap's sources and weights. A further one at each end has none, unless rounding moves the place."""
    is_linear, pixels = call.attrs["mode"] == "LINEAR", np.arange(after)
    if call.attrs["align_corners"]:
        places = pixels * round_to(np.array((before - 1) / max(after - 1, 1)), call.compute)
    else:
        places = (pixels + 0.5) * round_to(np.array(1 / scale if scale else before / after), call.compute) - 0.5
    places = np.clip(round_to(places, call.compute), 0 if is_linear else -1, before)
    first, taps = np.minimum(np.floor(places), before - 1), []
    for tap in range(-1, 3) if is_linear else range(-2, 4):
        x = np.abs(first + tap - places)
        cubic = np.where(x <= 1, 1.25 * x**3 - 2.25 * x**2 + 1, -0.75 * (x - 1) * (x - 2) ** 2)
        is_used = 0 <= tap <= 1 if is_linear else -1 <= tap <= 2
        weights = (1 - x if is_linear else cubic) if is_used else None
        taps.append((np.clip(first + tap, 0, before - 1).astype(np.int64), weights))
    return taps


def _blended(call: Call, x: Interval, axis: int, size: int, scale: float, is_gradient: bool) -> Interval:
    before, after = (size, x.value.shape[axis]) if is_gradient else (x.value.shape[axis], size)
    taps, shape = _weights(call, before, after, scale), (-1, *[1] * (x.value.ndim - 1 - axis))

    def moved(data: Array, sources: Array, weights: Array) -> Array:
        weights = np.reshape(weights, shape)
        return _added(data * weights, sources, size, axis) if is_gradient else data.take(sources, axis) * weights

    used = [(sources, weights) for sources, weights in taps if weights is not None]
    value: Array = sum(moved(x.value, *tap) for tap in used)
    # A place errs by a rounding or two, and no weight changes twice as fast. The rest is for weights and sums.
    terms = len(used) * (math.ceil(after / before) + 1 if is_gradient else 1)
    slack = unit(call.compute) * (4 * before + 32 + 2 * terms)
    error: Array = sum(moved(x.magnitude, sources, slack) for sources, _ in taps)
    error += sum(moved(x.radius, sources, np.abs(weights)) for sources, weights in used)
    return Interval.between(value, value - error, value + error).forget(~np.isfinite(error))


def _resized(call: Call, x: Interval, is_gradient: bool) -> Interval:
    for axis, scale in enumerate(call.attrs["scale"], len(call.dims) - len(call.attrs["scale"])):
        given, size = x.value.shape[axis], call.dims[axis]
        if given == size and scale in (0, 1):
            continue
        if not call.attrs["mode"].startswith("NEAREST"):
            x = settle(_blended(call, convert(x, call.compute), axis, size, scale, is_gradient), call.compute)
        elif is_gradient:
            x = _copies_added(call, x, _nearest(call, size, given, scale), size, axis)
        else:
            x = _copied(x, _nearest(call, given, size, scale), axis)
    return x


@defines("resize", converts=False)
def resize(call: Call, x: Interval) -> Interval:
    return _resized(call, x, is_gradient=False)


@defines("resize_backward")
def resize_backward(call: Call, dy: Interval) -> Interval:
    return _resized(call, dy, is_gradient=True)
