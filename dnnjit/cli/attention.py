"""What the commands must know of attention: its arithmetic, and the axes along which its results are independent."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from dnnjit._spec import GraphSpec, NodeSpec, Role
from dnnjit.operations import OPERATIONS

AXES = ("samples", "heads", "queries")
_OF_KEYS = ("k", "v", "dk", "dv")


def _dims(spec: GraphSpec, node: NodeSpec) -> dict[str, tuple[int, ...]]:
    """By port, inputs first. Empty for one that is absent."""
    ports = OPERATIONS[node.op].by_name(node.inputs, node.outputs)
    return {name: () if at is None else spec.tensors[at].dims for name, at in ports.items()}


def scores(spec: GraphSpec, node: NodeSpec) -> tuple[int, ...]:
    dims = _dims(spec, node)
    return (*dims["q"][:3], node.attrs["max_seq_len_kv"] or dims["k"][2])


def operations(spec: GraphSpec, node: NodeSpec) -> int:
    """Of the pairs in the band: two products forward, and five backward, as flash attention is usually counted."""
    dims, attrs, (batch, heads, queries, keys) = _dims(spec, node), node.attrs, scores(spec, node)
    diagonal = np.arange(queries) + (keys - queries) * attrs["bottom_right"]
    first = 0 if attrs["left"] is None else np.clip(diagonal - attrs["left"] + 1, 0, keys)
    end = np.full(queries, keys) if attrs["right"] is None else np.clip(diagonal + attrs["right"] + 1, 0, keys)
    size, value_size = dims["q"][3], dims["v"][3]
    depth = size + value_size if node.op == "sdpa" else 3 * size + 2 * value_size if dims.get("dq") else 0
    return 2 * batch * heads * int(np.sum(end - first)) * depth


def loss(spec: GraphSpec, node: NodeSpec) -> int | None:
    """The input of a backward node in which a row of zeros takes that query out of every sum, if there is one."""
    ports = OPERATIONS[node.op].by_name(node.inputs)
    at = ports.get("do")
    return at if at is not None and spec.tensors[at].role is Role.INPUT and ports["dstats"] is None else None


def splits(spec: GraphSpec, node: NodeSpec) -> Iterator[tuple[int, list[int | None]]]:
    dims, whole = _dims(spec, node), scores(spec, node)

    def axis_of(name: str, axis: int) -> int | None:
        if name.startswith("seq_len"):
            return 0 if axis == 0 else None
        is_shared = axis == 2 and (name in (*_OF_KEYS, "block_mask") or name.startswith("page_table"))
        is_pool = axis == 0 and dims.get(f"page_table_{name}")
        own = axis + len(dims[name]) - 4
        return None if is_shared or is_pool or own < 0 or dims[name][own] == 1 else own

    shared_heads = math.gcd(*(heads for name in "qkv" if (heads := dims[name][1]) > 1))
    for axis, count in enumerate((whole[0], shared_heads, whole[2])):
        if whole[axis] > 1:
            yield count, [axis_of(name, axis) for name in dims]
