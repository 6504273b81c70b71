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


@defines("softmax")
def softmax(call: Call, x: Interval) -> Interval:
    weights = apply(call, "EXP", _shifted(call, x))
    return apply(call, "MUL", weights, apply(call, "RECIPROCAL", _sum(call, weights)))


@defines("log_softmax")
def log_softmax(call: Call, x: Interval) -> Interval:
    shifted = _shifted(call, x)
    return apply(call, "SUB", shifted, apply(call, "LOG", _sum(call, apply(call, "EXP", shifted))))


@defines("softmax_backward")
def softmax_backward(call: Call, dy: Interval, y: Interval) -> Interval:
    return apply(call, "MUL", y, apply(call, "SUB", dy, _sum(call, apply(call, "MUL", dy, y))))


@defines("log_softmax_backward")
def log_softmax_backward(call: Call, dy: Interval, y: Interval) -> Interval:
    return apply(call, "SUB", dy, apply(call, "MUL", apply(call, "EXP", y), _sum(call, dy)))
