"""Softmax and its logarithm, and their gradients."""

from __future__ import annotations

import numpy as np

from dnnjit.reference._call import Call, defines
from dnnjit.reference._interval import Interval
from dnnjit.reference._pointwise import apply
from dnnjit.reference._rounding import allow_ulps
from dnnjit.reference._summation import total


def _sum(call: Call, terms: Interval) -> Interval:
    return total(terms, (call.attrs["axis"],), call.compute)


def _shifted(call: Call, x: Interval) -> Interval:
    """Any shift gives the same result, so doubt about the maximum adds none. An exponential may rescale its operand."""
    peak = Interval.exactly(np.max(x.value, call.attrs["axis"], keepdims=True))
    return allow_ulps(apply(call, "SUB", x, peak), 1, call.compute)


def _weights(call: Call, shifted: Interval) -> Interval:
    """Those that are subnormal may be zero."""
    y = apply(call, "EXP", shifted)
    return Interval(y.value, np.where((y.lo > 0) & (y.lo < np.finfo(call.compute.numpy).tiny), 0.0, y.lo), y.hi)


@defines("softmax")
def softmax(call: Call, x: Interval) -> Interval:
    weights = _weights(call, _shifted(call, x))
    return apply(call, "MUL", weights, apply(call, "RECIPROCAL", _sum(call, weights)))


@defines("log_softmax")
def log_softmax(call: Call, x: Interval) -> Interval:
    shifted = _shifted(call, x)
    return apply(call, "SUB", shifted, apply(call, "LOG", _sum(call, _weights(call, shifted))))


@defines("softmax_backward")
def softmax_backward(call: Call, dy: Interval, y: Interval) -> Interval:
    return apply(call, "MUL", y, apply(call, "SUB", dy, _sum(call, apply(call, "MUL", dy, y))))


@defines("log_softmax_backward")
def log_softmax_backward(call: Call, dy: Interval, y: Interval) -> Interval:
    return apply(call, "SUB", dy, apply(call, "MUL", apply(call, "EXP", y), _sum(call, dy)))
