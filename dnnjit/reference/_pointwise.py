"""Pointwise operations on ranges: a function is tried wherever its result could be least or greatest."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np

from dnnjit._dtypes import DataType
from dnnjit.reference._call import Call, defines
from dnnjit.reference._functions import DERIVATIVES, FUNCTIONS, ROUNDED, Function, Parameters
from dnnjit.reference._interval import Array, Interval, is_integer
from dnnjit.reference._rounding import allow_rounding, allow_ulps, round_to, settle, unit
from dnnjit.reference._summation import sum_to

_DEFAULTS = {"lower_clip": 0, "upper_clip": np.inf, "slope": 0, "alpha": 1, "beta": 1}


def _parameters(call: Call) -> Parameters:
    given = {name: default if call.attrs.get(name) is None else call.attrs[name] for name, default in _DEFAULTS.items()}
    return Parameters(**{name: round_to(np.asarray(number), call.compute) for name, number in given.items()})


def _samples(x: Interval, turns: Sequence[Array]) -> list[Array]:
    if x.is_exact:
        return [x.value]
    points = [x.lo, x.hi]
    for turn in turns:
        if np.any(inside := x.straddles(turn)):
            points.append(np.where(inside, turn, x.lo))
    if np.any(unknown := x.unknown):
        points += [np.where(unknown, number, x.lo) for number in (np.nan, 1.0)]
    return points


def _image(function: Function, p: Parameters, operands: Sequence[Interval]) -> Interval:
    """The range of the exact function."""

    def at(points: Sequence[Array]) -> Array:
        return np.asarray(function.exact(p, *points), operands[0].value.dtype)

    value = lo = hi = at([x.value for x in operands])
    if all(x.is_exact for x in operands):
        return Interval.exactly(value)
    turns = function.turns(p, *operands) if function.turns else [()] * len(operands)
    for points in itertools.product(*map(_samples, operands, turns)):
        y = at(points)
        lo, hi = np.minimum(lo, y), np.fmax(hi, y)  # one keeps NaN and one drops it, so a mixture shows
    if function.jumps is None:
        return Interval.between(value, lo, hi)
    reach = function.jumps(p, *operands)
    limit = round_to(reach, DataType.INT64) if is_integer(value) else reach
    lo, hi = np.where(reach > 0, np.minimum(lo, -limit), lo), np.where(reach > 0, np.maximum(hi, limit), hi)
    return Interval.between(value, lo, hi).forget(reach == np.inf)


def apply(call: Call, mode: str, *operands: Interval) -> Interval:
    """One function of the tables, with the error that it is allowed."""
    function, p = FUNCTIONS.get(mode) or DERIVATIVES[mode], _parameters(call)
    y = _image(function, p, operands)
    if not call.compute.is_float:
        if function.ulps and not y.is_exact:  # arithmetic, which may have wrapped unseen between the ends
            rough = _image(function, p, [x.map(lambda end: end.astype(np.float64)) for x in operands])
            y = y.forget(y.in_doubt & (rough.magnitude >= 2.0**63))
        return settle(y, call.compute)
    if function.ulps == ROUNDED:
        y = allow_rounding(y, call.compute)
    elif function.ulps:
        y = allow_ulps(y, function.ulps, call.compute)
    if function.cancels and np.any(slack := unit(call.compute) * function.cancels(p, *operands)):
        y = y.widen(lambda end: slack)
    return y


@defines("pointwise")
def pointwise(call: Call, *operands: Interval | None) -> Interval:
    mode, inputs = call.attrs["mode"], [x for x in operands if x is not None]
    if mode == "GEN_INDEX":
        index = call.places(call.dims)[call.attrs["axis"]]
        return Interval.exactly(round_to(index, call.compute))
    if mode == "ADD_SQUARE":
        square = settle(apply(call, "SQUARE", inputs[1]), call.compute)
        # A fused multiply-add does not see the square overflow, so a negative term may still outweigh it.
        overflows = (square.hi == np.inf) & np.isfinite(inputs[1].value)
        return apply(call, "ADD", inputs[0], square).forget(overflows & (inputs[0].lo < 0))
    if mode in DERIVATIVES:
        return apply(call, "MUL", inputs[0], apply(call, mode, inputs[1]))
    return apply(call, mode, *inputs)


def _along_channels(weight: Interval, x: Interval) -> Interval:
    return weight.map(lambda w: w.reshape(-1, *[1] * (x.value.ndim - 2)))


@defines("prelu")
def prelu(call: Call, x: Interval, weight: Interval) -> Interval:
    return apply(call, "PRELU_FWD", x, _along_channels(weight, x))


@defines("prelu_backward")
def prelu_backward(call: Call, dy: Interval, x: Interval, weight: Interval) -> tuple[Interval, Interval]:
    weight, zero = _along_channels(weight, x), Interval.exactly(np.zeros((), x.value.dtype))
    dx = apply(call, "MUL", dy, apply(call, "PRELU_BWD", x, weight))
    terms = apply(call, "BINARY_SELECT", zero, apply(call, "MUL", dy, x), apply(call, "CMP_GT", x, zero))
    return dx, sum_to(terms, weight.value.shape, call.compute)
