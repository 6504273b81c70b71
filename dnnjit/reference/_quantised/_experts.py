"""The grouped product, one group at a time."""

from __future__ import annotations

import numpy as np

from dnnjit.reference._call import Call, defines
from dnnjit.reference._contraction import contract
from dnnjit.reference._interval import Array, Interval


@defines("moe_grouped_matmul")
def grouped(call: Call, token: Interval, weight: Interval, *indices: Interval | None) -> Interval:
    starts, index, ks = (np.zeros(0, int) if each is None else each.value.ravel() for each in indices)
    mode, rows = call.attrs["mode"], np.arange(call.dims[1])
    sources = index if mode == "GATHER" else rows
    targets = index * call.attrs["top_k"] + ks if mode == "SCATTER" else rows

    def product(a: Array, b: Array) -> Array:
        y = np.zeros(call.dims, np.result_type(a, b))
        for group, (start, end) in enumerate(zip(starts, [*starts[1:], len(rows)])):
            y[0, targets[start:end]] = a[0, sources[start:end]] @ b[group % len(b)]
        return y

    repeated = np.bincount(targets[starts[0] :], minlength=len(rows))[None, :, None] > 1
    in_doubt = any(np.any(each.in_doubt) for each in indices if each)
    return contract(call, product, token.value.shape[-1], token, weight).forget(repeated | in_doubt)
