"""Sums of products: matmul and the convolutions."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from dnnjit._dtypes import DataType
from dnnjit.reference._call import Call, defines
from dnnjit.reference._interval import Array, Interval
from dnnjit.reference._rounding import round_to, smallest
from dnnjit.reference._summation import all_alike, summation_error
from dnnjit.reference._windows import taps

Bilinear = Callable[[Array, Array], Array]


def finite(x: Array) -> Array:
    finite = np.isfinite(x)
    return x if finite.all() else np.where(finite, x, 0.0)


def _propagate(product: Bilinear, a: Interval, b: Interval) -> tuple[Array, Array]:
    """The sum of the terms' magnitudes, and how far the operands' uncertainty can move the result."""
    size_a, size_b = (finite(np.abs(x.value, dtype=np.float64)) for x in (a, b))
    absolute, moved = product(size_a, size_b), 0.0
    if not b.is_exact:
        radius = finite(b.radius)
        moved, size_b = product(size_a, radius), size_b + radius
    if not a.is_exact:
        moved = moved + product(finite(a.radius), size_b)
    return absolute + moved, moved


def _undecided(product: Bilinear, a: Interval, b: Interval) -> Array:
    """Results with a term that is unbounded, or is infinity times something that may be zero."""
    result: Array = False
    for x, other, order in ((a, b, 1), (b, a, -1)):
        if x.is_exact:
            continue
        unbounded = x.in_doubt & (np.isinf(x.lo) | np.isinf(x.hi))
        for pair in ((unbounded, np.ones(other.value.shape, bool)), (x.straddles(0), np.isinf(other.value))):
            if all(mask.any() for mask in pair):
                result = result | (product(*(mask.astype(np.float64) for mask in pair[::order])) > 0)
    return result


def _contract_integers(product: Bilinear, count: int, a: Interval, b: Interval) -> Interval:
    if count * a.magnitude.max() * b.magnitude.max() < 2.0**53:  # then BLAS is exact, and far faster
        value = product(a.value.astype(np.float64), b.value.astype(np.float64)).astype(np.int64)
    else:
        value = product(a.value, b.value)
    if a.is_exact and b.is_exact:
        return Interval.exactly(value)
    absolute, moved = _propagate(product, a, b)
    radius = round_to(moved, DataType.INT64)
    return Interval(value, value - radius, value + radius).forget((moved > 0) & (absolute >= 2.0**53))


def contract(call: Call, product: Bilinear, count: int, a: Interval, b: Interval) -> Interval:
    """The range of a bilinear function whose every result has up to `count` terms."""
    if not call.compute.is_float:
        return _contract_integers(product, count, a, b)
    value = product(a.value, b.value)
    absolute, moved = _propagate(product, a, b)
    # Matrix instructions for narrow operands may truncate their sums, which errs always towards zero.
    truncates = all(dtype.is_narrow_float for dtype in call.input_types)
    biased = truncates or (all_alike(a.value) and all_alike(b.value))
    error = summation_error(np.abs(value) + moved, absolute, count, call.compute, roundings=2, biased=biased)
    slack = moved + error + count * smallest(call.compute) * (absolute > 0)
    return Interval.exactly(value).widen(lambda end: slack).forget(_undecided(product, a, b))


@defines("matmul")
def matmul(call: Call, a: Interval, b: Interval) -> Interval:
    return contract(call, np.matmul, a.value.shape[-1], a, b)


def _grouped(x: Array, groups: int) -> Array:
    """[N, C, ...] as [groups, N, ..., C / groups], in which a tap's elements are the rows of a matrix."""
    split = x.reshape(x.shape[0], groups, -1, *x.shape[2:])
    return np.ascontiguousarray(np.moveaxis(split, (1, 2), (0, -1)))


def _ungrouped(x: Array) -> Array:
    return np.moveaxis(x, (0, -1), (1, 2)).reshape(x.shape[1], -1, *x.shape[2:-1])


def _rows(x: Array) -> Array:
    return x.reshape(x.shape[0], -1, x.shape[-1])


def _flipped(call: Call, w: Array) -> Array:
    return np.flip(w, tuple(range(2, w.ndim))) if call.attrs.get("flip") else w


def _filter(call: Call, data: Array, w: Array, *, backward: bool) -> Array:
    """Carry data through the filter, from x to y or from dy to dx: a matmul for each tap."""
    x_dims, y_dims = (call.dims, data.shape) if backward else (data.shape, call.dims)
    groups = x_dims[1] // w.shape[1]
    w = _flipped(call, w).reshape(groups, -1, *w.shape[1:])
    w = np.ascontiguousarray(np.moveaxis(w, (0, 1, 2), (-3, -2, -1) if backward else (-3, -1, -2)))
    data = _grouped(data, groups)
    result = np.zeros((groups, call.dims[0], *call.dims[2:], w.shape[-1]), data.dtype)
    multiply: Bilinear = np.multiply if w.shape[-2] == 1 else np.matmul  # depthwise is too thin for BLAS
    for position, source, target in taps(x_dims, y_dims, w.shape[:-3], call.attrs):
        read, written = (data[target], result[source]) if backward else (data[source], result[target])
        written += multiply(_rows(read), w[position]).reshape(written.shape)
    return _ungrouped(result)


def _convolve(call: Call, product: Bilinear, count: int, image: Interval, factors: Interval) -> Interval:
    """Padding may be skipped or multiplied, so NaN is allowed where a factor that is not finite may meet it."""
    y = contract(call, product, count, image, factors)
    wild = ~(np.isfinite(factors.lo) & np.isfinite(factors.hi))
    if not wild.any():
        return y
    met = product(np.ones(image.value.shape), np.ones(wild.shape))
    return y.forget((met < count) & ~np.isnan(y.value))


@defines("conv_fprop")
def conv_fprop(call: Call, x: Interval, w: Interval) -> Interval:
    return _convolve(call, lambda a, b: _filter(call, a, b, backward=False), math.prod(w.value.shape[1:]), x, w)


@defines("conv_dgrad")
def conv_dgrad(call: Call, dy: Interval, w: Interval) -> Interval:
    return _convolve(call, lambda a, b: _filter(call, a, b, backward=True), w.value.size // call.dims[1], dy, w)


@defines("conv_wgrad")
def conv_wgrad(call: Call, x: Interval, dy: Interval) -> Interval:
    groups = x.value.shape[1] // call.dims[1]
    window = taps(x.value.shape, dy.value.shape, call.dims[2:], call.attrs)

    def product(image: Array, loss: Array) -> Array:
        image, loss = _grouped(image, groups), _grouped(loss, groups)
        dw: Array = np.zeros(call.dims, image.dtype)
        for position, source, target in window:
            dw[:, :, *position] = (_rows(loss[target]).swapaxes(1, 2) @ _rows(image[source])).reshape(call.dims[:2])
        return _flipped(call, dw)

    return _convolve(call, product, dy.value.size // call.dims[0], x, dy)
