"""Test data for the inputs that indices come from. Tensors are named by position."""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike

from dnnjit._dtypes import DataType
from dnnjit._spec import GraphSpec, Role
from dnnjit.operations import OPERATIONS
from dnnjit.operations.indexing.selections import indexed_axes


def drawn(spec: GraphSpec, rng: np.random.Generator) -> dict[int, ArrayLike]:
    """Integers that fit every axis that they index. Those that go through arithmetic first are only likely to."""
    ranges: dict[int, tuple[int, int]] = {}
    distinct: dict[int, int | None] = {}  # each with the axis along which it may not repeat, or None for all

    def narrow(at: int, least: int, limit: int) -> None:
        known = ranges.get(at, (least, limit))
        ranges[at] = max(least, known[0]), min(limit, known[1])

    for node in reversed(spec.nodes):
        for at, size in indexed_axes(spec, node):
            narrow(at, -size * node.attrs["from_end"] * (not node.attrs.get("is_unique")), size)
            if node.attrs.get("is_unique"):
                distinct[at] = node.attrs["axis"] if node.op.startswith("scatter") else None
        operation = OPERATIONS[node.op]
        for least, limit in [ranges[at] for at in node.outputs if at in ranges]:
            for source in node.inputs[: 1 if operation.keeps_type else None]:
                if source is not None:
                    narrow(source, least if operation.is_view or operation.keeps_type else 0, limit)

    found: dict[int, ArrayLike] = {}
    for at, (least, limit) in ranges.items():
        tensor = spec.tensors[at]
        if tensor.role not in (Role.INPUT, Role.BY_VALUE) or tensor.dtype.is_float or tensor.dtype is DataType.BOOLEAN:
            continue
        least, limit = max(least, int(tensor.dtype.least)), min(limit, int(tensor.dtype.greatest) + 1)
        found[at] = rng.integers(least, limit, tensor.dims)
        if at in distinct:
            ranks = rng.random(tensor.dims).argsort(distinct[at]).reshape(tensor.dims)
            found[at] = rng.permutation(limit)[ranks % limit]
    return found
