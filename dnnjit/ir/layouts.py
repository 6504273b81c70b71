"""Reading the order of axes from strides, and making strides from an order."""

from __future__ import annotations

import itertools
from collections.abc import Sequence


def order_of(dims: Sequence[int], strides: Sequence[int]) -> list[int]:
    """The axes from the outermost to the innermost. Where strides leave it open, channels come first."""
    rank = len(dims)
    telling = [axis for axis in range(rank) if dims[axis] > 1 and strides[axis] > 0]
    for order in (list(range(rank)), [0, *range(2, rank), 1]):
        if all(a >= b for a, b in itertools.pairwise(strides[axis] for axis in order if axis in telling)):
            return order
    by_stride = iter(sorted(telling, key=lambda axis: -strides[axis]))
    return [next(by_stride) if axis in telling else axis for axis in range(rank)]


def packed(dims: Sequence[int], order: Sequence[int] | None = None) -> tuple[int, ...]:
    strides, step = [1] * len(dims), 1
    for axis in reversed(range(len(dims)) if order is None else order):
        strides[axis], step = step, step * dims[axis]
    return tuple(strides)


def is_packed(dims: Sequence[int], strides: Sequence[int]) -> bool:
    return all(d == 1 or a == b for d, a, b in zip(dims, strides, packed(dims, order_of(dims, strides))))


def footprint(dims: Sequence[int], strides: Sequence[int]) -> list[tuple[int, int]]:
    """The memory that a tensor covers, as nested runs of (stride, count). Any view of that memory has the same."""
    runs: list[tuple[int, int]] = []
    for stride, dim in sorted((stride, dim) for stride, dim in zip(strides, dims) if dim > 1):
        if runs and stride == runs[-1][0] * runs[-1][1]:
            runs[-1] = runs[-1][0], runs[-1][1] * dim
        else:
            runs.append((stride, dim))
    return runs


def may_overlap(dims: Sequence[int], strides: Sequence[int]) -> bool:
    """False only if each axis steps past everything inside it."""
    span = 1
    for stride, dim in sorted((stride, dim) for stride, dim in zip(strides, dims) if dim > 1):
        if stride < span:
            return True
        span += (dim - 1) * stride
    return False
