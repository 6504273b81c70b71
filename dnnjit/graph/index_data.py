"""Test data for the inputs that indices come from. Tensors are named by position."""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike

from dnnjit._dtypes import DataType
from dnnjit._spec import GraphSpec, NodeSpec, Role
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
    for node in spec.nodes:
        if node.op == "moe_grouped_matmul":
            found |= _routes(spec, node, rng)
    return found


def _routes(spec: GraphSpec, node: NodeSpec, rng: np.random.Generator) -> dict[int, ArrayLike]:
    """Groups of any size, and for each row a token to read or a place of its own to write."""
    token, _, starts, *_, y = (spec.tensors[at or 0].dims for at in node.inputs + node.outputs)
    firsts = np.sort([0, *rng.integers(0, y[1] + 1, starts[0] - 1)])
    places: tuple[ArrayLike, ...] = divmod(rng.permutation(y[1]), max(node.attrs["top_k"], 1))
    made = (firsts, rng.integers(0, token[1], y[1])) if node.attrs["mode"] == "GATHER" else (firsts, *places)
    used = zip(node.inputs[2:], made[: 1 if node.attrs["mode"] == "NONE" else None])
    return {
        at: np.reshape(x, spec.tensors[at].dims)
        for at, x in used
        if at is not None and spec.tensors[at].role is Role.INPUT
    }
