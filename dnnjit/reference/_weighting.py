"""Sums of values under weights that are rounded on their way into a matrix product, as attention's are."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from dnnjit._dtypes import DataType
from dnnjit.reference._call import Call
from dnnjit.reference._contraction import Bilinear, contract, finite
from dnnjit.reference._interval import Array, Interval

_HALF_ULP = {DataType.HALF: 2.0**-11, DataType.BFLOAT16: 2.0**-8}
_LEAST_NORMAL = {DataType.HALF: 2.0**-14, DataType.BFLOAT16: 2.0**-126}
_SPREADS = 4  # a rounding's deviation is at most 0.58 of its bound, so this is 7 or more of them


def scattered(product: Bilinear, errors: Array, values: Array, spreads: float = _SPREADS) -> Array:
    """How far terms can move a sum when each errs on its own. An error has the sign of the number that it is in.

    They add in quadrature. But equal numbers round alike, so all may also grow or shrink together.
    """
    likely = spreads * np.sqrt(product(np.square(errors), np.square(values))) + np.abs(product(errors, values))
    return np.minimum(likely, product(np.abs(errors), np.abs(values)))


def half_ulps(types: Sequence[DataType]) -> float:
    """The relative error of a rounding to each in turn, counting only the narrow."""
    return sum(_HALF_ULP.get(dtype, 0.0) for dtype in types)


def rounding_errors(weights: Interval, types: Sequence[DataType], unnormalized: Array = 1.0) -> Array:
    """Of weights that are rounded to each type while they are at least `unnormalized` times as large.

    Some matrix instructions take a subnormal number as zero.
    """
    least = max((_LEAST_NORMAL.get(dtype, 0.0) for dtype in types), default=0.0)
    size, smallest = weights.magnitude, np.maximum(np.abs(weights.value) - weights.radius, 0)
    return np.where(smallest * unnormalized < least, size, half_ulps(types) * size)


def weighted_sum(call: Call, weights: Interval, errors: Array, values: Interval, is_live: Array = True) -> Interval:
    """weights @ values. Pairs that are not live have a weight of 0, and add nothing whatever their value holds.

    A live weight may become 0, and then be multiplied or skipped. So where it meets a value that is not finite, the
    result is left open.
    """
    is_wild = ~(np.isfinite(values.lo) & np.isfinite(values.hi))
    tame = values.map(lambda end: np.where(is_wild, 0.0, end))
    y = contract(call, np.matmul, weights.value.shape[-1], weights, tame)
    if np.any(errors):
        slack = scattered(np.matmul, np.copysign(finite(errors), weights.value), tame.value)
        y = y.widen(lambda end: slack)
    if is_wild.any():
        value = np.where((weights.value != 0) @ (1.0 * ~np.isfinite(values.value)) > 0, np.nan, y.value)
        y = Interval(value, y.lo, y.hi).forget(np.broadcast_to(is_live, weights.value.shape) @ (1.0 * is_wild) > 0)
    return y.forget(np.isinf(y.value))
