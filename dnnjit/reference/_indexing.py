"""Operations whose indices are data. They take their operands as they are, and convert what they need to."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from dnnjit.reference._call import Call, defines
from dnnjit.reference._interval import Array, Interval, is_integer
from dnnjit.reference._rounding import convert, settle
from dnnjit.reference._summation import accumulate


def _selected(call: Call, x: Interval, indices: Sequence[Interval], by_element: bool) -> tuple[Array, Array, Array]:
    """For each element of the selection: its flat place in x, whether it has one, and whether that is in doubt."""
    dims, axis = x.value.shape, call.attrs["axis"]
    wrapped, is_valid, in_doubt = [], np.ones((), bool), np.zeros((), bool)
    for index, size in zip(indices, dims[axis:]):
        own = np.where((index.value < 0) & call.attrs["from_end"], index.value + size, index.value)
        is_valid, in_doubt = is_valid & (own >= 0) & (own < size), in_doubt | index.in_doubt
        wrapped.append(np.clip(own, 0, size - 1))
    serials = np.arange(x.value.size).reshape(dims)
    if by_element:
        corner = tuple(slice(None if at == axis else size) for at, size in enumerate(wrapped[0].shape))
        return np.take_along_axis(serials[corner], wrapped[0], axis), is_valid, in_doubt
    places, after = serials[(slice(None),) * axis + tuple(wrapped)], (..., *[None] * (len(dims) - axis - len(indices)))
    return places, np.broadcast_to(is_valid[after], places.shape), np.broadcast_to(in_doubt[after], places.shape)


def _add_exactly(*terms: Interval) -> bool:
    """Small whole numbers do, in any order."""
    are_whole = all(x.is_exact and np.all(x.value == np.rint(x.value)) for x in terms)
    return are_whole and sum(np.abs(x.value, dtype=np.float64).sum() for x in terms) < 2**24


def _reader(name: str, by_element: bool) -> None:
    @defines(name, converts=False)
    def read(call: Call, x: Interval, *indices: Interval) -> Interval:
        places, is_valid, in_doubt = _selected(call, x, indices, by_element)
        return x.map(lambda end: np.where(is_valid, end.ravel()[places], 0)).forget(in_doubt)


def _writer(name: str, by_element: bool, adds: bool) -> None:
    @defines(name, converts=False)
    def write(call: Call, x: Interval, source: Interval, *indices: Interval) -> Interval:
        places, is_valid, in_doubt = _selected(call, x, indices, by_element)
        used = tuple(map(slice, places.shape)) if by_element and source.value.ndim == places.ndim else ()
        dtype = call.compute if adds else call.output_types[0]
        new = convert(source, dtype).map(lambda end: np.broadcast_to(end[used], places.shape)[is_valid])
        old, places = convert(x, dtype), places[is_valid]

        def changed(before: Array, terms: Array) -> Array:
            after = before.flatten()
            if adds:
                np.add.at(after, places, terms)
            else:
                _, from_last = np.unique(places[::-1], return_index=True)
                after[places[::-1][from_last]] = terms[::-1][from_last]
            return after.reshape(before.shape)

        is_exact, met = old.is_exact and new.is_exact, np.bincount(places, minlength=x.value.size)
        if adds:
            count = 1 if _add_exactly(old, new) else met.max() + 1
            y = settle(accumulate(lambda pick: changed(pick(old), pick(new)), count, dtype, exact=is_exact), dtype)
        elif is_exact:
            y = Interval.exactly(changed(old.value, new.value))
        else:
            y = Interval(changed(old.value, new.value), changed(old.lo, new.lo), changed(old.hi, new.hi))
        y, kept, is_met = convert(y, call.output_types[0]), convert(x, call.output_types[0]), met.reshape(call.dims) > 0
        if not (y.is_exact and kept.is_exact and not adds):
            y = Interval(*(np.where(is_met, getattr(y, end), getattr(kept, end)) for end in ("value", "lo", "hi")))
        return y.forget(np.any(in_doubt) or (call.attrs["is_unique"] and met.reshape(call.dims) > 1))


_reader("gather", by_element=True)
_reader("take", by_element=False)
for _name, _by_element in (("scatter", True), ("put", False)):
    _writer(_name, _by_element, adds=False)
    _writer(f"{_name}_add", _by_element, adds=True)


@defines("cumsum", converts=False)
def cumsum(call: Call, x: Interval) -> Interval:
    axis, terms = call.attrs["axis"], convert(x, call.compute)
    turned = (slice(None),) * axis + (slice(None, None, -1 if call.attrs["reverse"] else 1),)
    sums = accumulate(
        lambda pick: np.cumsum(pick(terms)[turned], axis)[turned],
        1 if _add_exactly(terms) else call.dims[axis],
        call.compute,
        exact=terms.is_exact,
        biased=True,  # any stretch of the terms may be alike
    )
    return settle(sums, call.compute)


def _falling(x: Interval) -> Interval:
    """In the opposite order."""
    turn = np.invert if is_integer(x.value) else np.negative
    return Interval.exactly(turn(x.value)) if x.is_exact else Interval(turn(x.value), turn(x.hi), turn(x.lo))


def _order(x: Interval, axis: int, nan_first: bool) -> Interval:
    """The places of the elements from the least up. One is in doubt if its range meets another's."""
    order = np.lexsort([x.value, np.isnan(x.value) != nan_first], axis=axis)
    if x.is_exact:
        return Interval.exactly(order)
    lo, hi, soft = (np.moveaxis(np.take_along_axis(end, order, axis), axis, 0) for end in (x.lo, x.hi, x.in_doubt))
    before, after = np.fmax.accumulate(hi)[:-1], np.fmin.accumulate(lo[::-1])[::-1][1:]
    may_swap = (before > after) | ((before == after) & (soft[:-1] | soft[1:]))
    in_doubt = np.zeros(soft.shape, bool)
    in_doubt[:-1] |= may_swap
    in_doubt[1:] |= may_swap
    return Interval.exactly(order).forget(np.moveaxis(in_doubt, 0, axis) | np.any(x.unknown, axis, keepdims=True))


def _first(x: Interval, axis: int, count: int) -> Interval:
    return x.map(lambda end: np.take(end, np.arange(count), axis))


@defines("argmin", converts=False)
def argmin(call: Call, x: Interval) -> Interval:
    return _first(_order(x, call.attrs["axis"], nan_first=True), call.attrs["axis"], 1)


@defines("argmax", converts=False)
def argmax(call: Call, x: Interval) -> Interval:
    return argmin(call, _falling(x))


@defines("sort", "topk", converts=False)
def sort(call: Call, x: Interval) -> tuple[Interval, Interval]:
    axis, is_falling = call.attrs["axis"], call.attrs.get("largest", call.attrs.get("descending"))
    values = x.map(lambda end: np.flip(np.sort(end, axis), axis) if is_falling else np.sort(end, axis))
    order = _order(_falling(x) if is_falling else x, axis, nan_first=is_falling)
    values = values.forget(np.any(x.unknown, axis, keepdims=True))
    return _first(values, axis, call.dims[axis]), _first(order, axis, call.dims[axis])
