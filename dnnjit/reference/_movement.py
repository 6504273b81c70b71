"""Operations that only rearrange elements."""

from __future__ import annotations

import numpy as np

from dnnjit.reference._call import Call, defines
from dnnjit.reference._interval import Interval
from dnnjit.reference._rounding import round_to


@defines("reshape")
def reshape(call: Call, x: Interval) -> Interval:
    return x.map(lambda end: end.reshape(call.dims))


@defines("view")
def view(call: Call, x: Interval) -> Interval:
    before, after = call.attrs["orders"]  # the axes of each, from the outermost in memory
    stored = [call.dims[axis] for axis in after]
    return x.map(lambda end: end.transpose(before).reshape(stored).transpose(np.argsort(after)))


@defines("transpose")
def transpose(call: Call, x: Interval) -> Interval:
    return x.map(lambda end: end.transpose(call.attrs["permutation"]))


@defines("slice")
def slice_(call: Call, x: Interval) -> Interval:
    steps = zip(call.attrs["start"], call.attrs["step"], call.dims, strict=True)
    index = np.ix_(*(start + step * np.arange(size) for start, step, size in steps))
    return x.map(lambda end: end[index])


@defines("crop")
def crop(call: Call, x: Interval) -> Interval:
    index = tuple(slice(-size, None) if call.attrs["from_end"] else slice(size) for size in call.dims)
    return x.map(lambda end: end[index])


@defines("upsample")
def upsample(call: Call, x: Interval) -> Interval:
    index = np.ix_(*(np.arange(size) // factor for factor, size in zip(call.attrs["factor"], call.dims, strict=True)))
    return x.map(lambda end: end[index])


@defines("pad")
def pad(call: Call, x: Interval) -> Interval:
    widths = list(zip(call.attrs["pre_padding"], call.attrs["post_padding"], strict=True))
    value = round_to(np.asarray(call.attrs["value"]), call.compute)
    return x.map(lambda end: np.pad(end, widths, constant_values=value))


@defines("concatenate")
def concatenate(call: Call, *parts: Interval) -> Interval:
    axis = call.attrs["axis"]
    value = np.concatenate([x.value for x in parts], axis)
    if all(x.is_exact for x in parts):
        return Interval.exactly(value)
    return Interval(value, np.concatenate([x.lo for x in parts], axis), np.concatenate([x.hi for x in parts], axis))
