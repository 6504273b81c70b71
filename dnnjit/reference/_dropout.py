"""Dropout, with attention's random numbers: a row stands for a query, and the last axis for the keys."""

from __future__ import annotations

import math

import numpy as np

from dnnjit.reference._call import Call, defines
from dnnjit.reference._interval import Interval
from dnnjit.reference._pointwise import apply
from dnnjit.reference._rounding import convert, round_to, settle
from dnnjit.reference._scores import random_words


@defines("dropout", converts=False)
def dropout(call: Call, x: Interval, seed: Interval | None, offset: Interval) -> Interval:
    probability = call.attrs["probability"]
    scale = np.full(call.dims, round_to(np.array(1 / (1 - probability) if probability < 1 else 0.0), call.compute))
    factors = Interval(scale, scale * (probability == 0), scale)
    if seed:
        rows, columns = np.ix_(np.arange(math.prod(call.dims[:-1])), np.arange(call.dims[-1]))
        words = random_words(int(seed.value.item()), int(offset.value.item()), 0, rows, columns).reshape(call.dims)
        factors = Interval.exactly(scale * (words >= min(round(probability * 2**32), 2**32 - 1)))
    return settle(apply(call, "MUL", convert(x, call.compute), factors), call.compute)
