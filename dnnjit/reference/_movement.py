"""Operations that only rearrange elements."""

from __future__ import annotations

import numpy as np

from dnnjit.reference._call import Call
from dnnjit.reference._interval import Interval


def reshape(call: Call, x: Interval) -> Interval:
    return x.map(lambda end: end.reshape(call.dims))


def view(call: Call, x: Interval) -> Interval:
    before, after = call.attrs["orders"]  # the axes of each, from the outermost in memory
    stored = [call.dims[axis] for axis in after]
    return x.map(lambda end: end.transpose(before).reshape(stored).transpose(np.argsort(after)))


def transpose(call: Call, x: Interval) -> Interval:
    return x.map(lambda end: end.transpose(call.attrs["permutation"]))


def slice_(call: Call, x: Interval) -> Interval:
    steps = zip(call.attrs["start"], call.attrs["step"], call.dims, strict=True)
    index = np.ix_(*(start + step * np.arange(size) for start, step, size in steps))
    return x.map(lambda end: end[index])


def upsample(call: Call, x: Interval) -> Interval:
    index = np.ix_(*(np.arange(size) // factor for factor, size in zip(call.attrs["factor"], call.dims, strict=True)))
    return x.map(lambda end: end[index])


def concatenate(call: Call, *parts: Interval) -> Interval:
    axis = call.attrs["axis"]
    value = np.concatenate([x.value for x in parts], axis)
    if all(x.is_exact for x in parts):
        return Interval.exactly(value)
    return Interval(value, np.concatenate([x.lo for x in parts], axis), np.concatenate([x.hi for x in parts], axis))
