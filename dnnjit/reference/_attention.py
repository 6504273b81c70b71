"""Attention, forward and backward. The bounds allow for flash kernels, which take the keys a tile at a time."""

from __future__ import annotations

from typing import Any

import numpy as np

from dnnjit._dtypes import DataType
from dnnjit.reference._call import Call, defines
from dnnjit.reference._contraction import contract, finite
from dnnjit.reference._interval import Array, Interval
from dnnjit.reference._pointwise import apply
from dnnjit.reference._rounding import smallest, unit
from dnnjit.reference._scores import COMMON_INPUTS, Scores, only, transposed
from dnnjit.reference._summation import count_over, reduced_axes, sum_to, summation_error
from dnnjit.reference._weighting import rounding_errors, scattered, weighted_sum

# In roundings: of a score and of what is taken from it, which may each be scaled to base 2 first; of the exponential
# itself, under a maximum that may be stale; and of the factors that later bring it to the final maximum.
_ROUNDINGS_OF_EXPONENT, ROUNDINGS_OF_EXPONENTIAL = 3, 32


def _exponents(call: Call, scores: Interval, shift: Array) -> Interval:
    """Scores, with the error of exp(score - shift) counted as theirs."""
    shift = np.abs(finite(shift))
    allowed = _ROUNDINGS_OF_EXPONENT * shift + ROUNDINGS_OF_EXPONENTIAL
    return scores.widen(lambda end: unit(call.compute) * (_ROUNDINGS_OF_EXPONENT * np.abs(end) + allowed))


def _greatest(x: Array) -> Array:
    return np.max(x, -1, keepdims=True)


def _log_sum_exp(x: Array) -> Array:
    peak = finite(_greatest(x))
    return peak + np.log(np.sum(np.exp(x - peak), -1, keepdims=True))


def _shares(own: Array, others: Array) -> Array:
    """Each score's share of its row's softmax, when it is as in `own` and all the rest are as in `others`."""
    peak, is_first = finite(_greatest(others)), np.arange(others.shape[-1]) == np.argmax(others, -1, keepdims=True)
    terms = np.exp(others - peak)
    rest = np.log(np.sum(terms, -1, keepdims=True) - terms) - (own - peak)
    rest = np.where(is_first, _log_sum_exp(np.where(is_first, -np.inf, others)) - own, rest)  # that would cancel
    return np.where(own == -np.inf, 0.0, 1 / (1 + np.exp(rest)))


def _unless_lost(is_lost: Array, value: Array, y: Interval) -> Interval:
    return Interval(np.where(np.isnan(value), np.nan, y.value), y.lo, y.hi).forget(is_lost | np.isnan(value))


def _flushed(call: Call, weights: Interval) -> Interval:
    """An exponential may give zero in place of a subnormal number."""
    least = smallest(call.compute) / unit(call.compute)
    return Interval(weights.value, np.where(np.abs(weights.lo) < least, 0.0, weights.lo), weights.hi)


@defines("sdpa_scores")
def sdpa_scores(call: Call, *inputs: Any) -> Interval:
    return Scores(call, *inputs).raw()


@defines("sdpa")
def sdpa(call: Call, *inputs: Any) -> tuple[Interval, ...]:
    given = Scores(call, *inputs)
    scores, keys = given.masked(), given.dims[3]
    if given.sink:  # one more score in each row, with no value
        sink = only(np.broadcast_to(given.has_query, (*given.dims[:3], 1)), given.sink, -np.inf)
        ends = ((scores.value, sink.value), (scores.lo, sink.lo), (scores.hi, sink.hi))
        scores = Interval(*(np.concatenate(pair, -1) for pair in ends))
    peak = scores.map(_greatest)
    is_lost, undefined = ~(peak.hi < np.inf), np.where(peak.value < np.inf, 0.0, np.nan)
    exponents, is_live = _exponents(call, scores, peak.value), given.is_live

    of_sum = summation_error(1.0, 1.0, keys + 1, call.compute, roundings=4, biased=True)
    stats = exponents.map(_log_sum_exp).widen(lambda end: of_sum + 4 * unit(call.compute) * np.abs(end))
    terms = np.exp(scores.value - finite(peak.value))
    total = np.sum(terms, -1, keepdims=True)
    most = np.minimum(np.exp(stats.hi - peak.lo), (keys + 1) * (1 + of_sum))
    sum_exp = only(peak.hi != -np.inf, Interval(total, np.exp(stats.lo - peak.hi), most))

    lo, hi = exponents.lo, exponents.hi
    shares = Interval(terms / np.maximum(total, 1), _shares(lo, hi), _shares(hi, lo))
    weights = given.dropped(only(is_live, _flushed(call, shares.map(lambda end: end[..., :keys]))))
    errors = rounding_errors(weights, _operand_type(call), np.maximum(sum_exp.lo, 1))
    o = weighted_sum(given.products, weights, errors, given.values, is_live).widen(lambda end: of_sum * np.abs(end))
    results = (given.rescaled(o), stats, peak, sum_exp)
    return (*(_unless_lost(is_lost, undefined, y) for y in results), given.rng_dump())


def _operand_type(call: Call) -> list[DataType]:
    """The type that weights are rounded to, if the operands have one in common."""
    types = list(set(call.input_types[:3]))
    return types if len(types) == 1 else []


def _share(call: Call, scores: Interval, stats: Interval) -> Interval:
    """exp(min(score - stats, 0)), and 0 in a row that is fully masked."""
    stats = only(stats.hi != -np.inf, stats, np.inf)
    scores = _exponents(call, scores, stats.value)
    ends = ((scores.value, stats.value), (scores.lo, stats.hi), (scores.hi, stats.lo))
    shares = Interval.between(*(np.exp(np.where(score >= shift, 0.0, score - shift)) for score, shift in ends))
    return _flushed(call, shares.forget(stats.unknown | scores.unknown))


def _dots(call: Call, o: Interval, do: Interval, axes: tuple[int, ...]) -> Interval:
    """Errors in o are scattered over its elements, and its bounds are several of their deviations already."""

    def dot(a: Array, b: Array) -> Array:
        return np.sum(a * b, axes, keepdims=True)

    y = contract(call, dot, count_over(o, axes), Interval.exactly(o.value), do)
    if o.is_exact:
        return y
    slack = scattered(dot, np.copysign(finite(o.radius), o.value), finite(do.value), 2)
    return y.widen(lambda end: slack).forget(np.any(np.isinf(o.radius), axes, keepdims=True))


def _bias_gradient(call: Call, dscore: Interval, dims: tuple[int, ...]) -> Interval:
    """A sum over the queries or the keys may be a matrix product with ones."""
    y, axes = sum_to(dscore, dims, call.compute), reduced_axes(dscore.value.shape, dims)
    if not {2, 3} & set(axes):
        return y
    errors = np.copysign(finite(rounding_errors(dscore, _operand_type(call))), dscore.value)
    slack = scattered(lambda a, b: np.sum(a * b, axes, keepdims=True), errors, 1.0)
    return y.widen(lambda end: slack)


@defines("sdpa_backward")
def sdpa_backward(call: Call, *inputs: Any) -> tuple[Interval | None, ...]:
    given, (o, do, stats, dstats, raw_dscore) = Scores(call, *inputs[:COMMON_INPUTS]), inputs[COMMON_INPUTS:]
    scores, (batch, _, _, keys) = given.masked(), given.dims
    is_live = given.is_live

    def masked(x: Interval) -> Interval:
        """A product of minus infinity may count as a mask too."""
        x = Interval(np.where(scores.value == -np.inf, 0.0, x.value), x.lo, x.hi)
        return only(is_live, x.forget(np.isnan(x.lo)))

    shares = masked(_share(call, scores, stats))
    means = _dots(call, o, do, (3,))
    means = apply(call, "SUB", means, dstats) if dstats else means
    dshares = given.rescaled(given.dropped(given.dots(do, given.values)))
    dscore = masked(apply(call, "MUL", shares, apply(call, "SUB", dshares, means)))
    before = only(is_live, raw_dscore) if raw_dscore else dscore

    def summed(weights: Interval, values: Interval, where: Array) -> Interval:
        return weighted_sum(given.products, weights, rounding_errors(weights, _operand_type(call)), values, where)

    def over_queries(weights: Interval, values: Interval, like: Interval) -> Interval:
        """And over the heads that share one of `like`."""
        heads = like.value.shape[1]
        rows = transposed(weights.map(lambda end: end.reshape(batch, heads, -1, keys)))
        values = values.map(lambda end: end.reshape(batch, heads, -1, end.shape[3]))
        return summed(rows, values, is_live.reshape(batch, heads, -1, keys).swapaxes(2, 3))

    def dsink(sink: Interval) -> Interval:
        def shared(x: Interval) -> Interval:
            return only(given.has_query, apply(call, "MUL", _share(call, sink, stats), x))

        lost = _dots(call, only(given.has_query, o), shared(do), (0, 2, 3))
        gained = sum_to(shared(dstats), sink.value.shape, call.compute) if dstats else Interval.exactly(np.zeros(1))
        return apply(call, "SUB", gained, lost)

    dq, dk, dv, dbias, dsink_token, _, _ = call.output_dims
    return (
        given.scaled(summed(before, given.keys, is_live)) if dq else None,
        given.scaled(over_queries(before, given.q, given.k)) if dk else None,
        given.rescaled(over_queries(given.dropped(shares), do, given.v)) if dv else None,
        _bias_gradient(call, dscore, dbias) if dbias else None,
        dsink(given.sink) if dsink_token and given.sink else None,
        given.rng_dump(),
        dscore,
    )
