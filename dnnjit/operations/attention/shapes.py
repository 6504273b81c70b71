"""The dimensions and types that attention takes and gives."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from dnnjit._dtypes import DataType
from dnnjit.operations.attention.ports import Ports
from dnnjit.operations.entry import OPERATIONS
from dnnjit.operations.shapes import Dims, Shapes

MASK_TILE = 128  # queries and keys for each bit of a block mask
_INTEGERS = ("seq_len_q", "seq_len_kv", "seed", "offset", "page_table_k", "page_table_v")


class _Rule:
    def __init__(self, op: str, node: Shapes) -> None:
        self.node, self.dims, self.at = node, Ports(op, node.inputs), Ports(op, range(len(node.inputs)))

    def show(self, port: str) -> str:
        return f"{port} ({self.node.show(getattr(self.at, port))})"

    def require(self, port: str, *allowed: Dims) -> None:
        """If the port has a tensor, it has one of these shapes."""
        dims = getattr(self.dims, port)
        if dims and not any(self.node.same(dims, each) for each in allowed):
            self.node.fail(f"{self.show(port)} must be {list(allowed[0])}")

    def scores(self) -> Dims:
        """Checks the inputs that all three operations have, and gives the dimensions of the scores."""
        node, dims = self.node, self.dims
        for port in "qkv":
            if len(getattr(dims, port)) != 4:
                node.fail(f"{self.show(port)} must be [batch, heads, length, head size]")
        batch, heads, queries, size = dims.q
        if not node.same(dims.k[3:], (size,)):
            node.fail(f"{self.show('q')} and {self.show('k')} must have the same head size")
        for port in "kv":
            own = getattr(dims, port)
            if heads % own[1]:
                node.fail(f"the {own[1]} heads of {self.show(port)} must divide the {heads} of {self.show('q')}")
            if not getattr(dims, f"page_table_{port}") and not node.same(own[:1], (batch,)):
                node.fail(f"{self.show('q')} and {self.show(port)} must have the same batch")
            node.sizes.fix(heads, own[1], own[3])
        scores = (batch, heads, queries, self._keys())
        node.sizes.free(batch, *scores[2:])
        for port in ("bias", "mask", "dropout_mask"):
            if not node.broadcasts_to(getattr(dims, port), scores):
                node.fail(f"{self.show(port)} must broadcast to the scores, {list(scores)}")
        for port in ("scale", "seed", "offset", "dropout_scale"):
            node.require_scalar(getattr(self.at, port))
        for port in ("seq_len_q", "seq_len_kv"):
            self.require(port, (batch, 1, 1, 1), (batch,))
        self.require("sink_token", (1, heads, 1, 1))
        self.require("raw_score", scores)
        if dims.score and not node.broadcasts_to(dims.score, scores):
            node.fail(f"the score function must give {list(scores)}, not {list(dims.score)}")
        if dims.block_mask:
            node.sizes.fix(*scores[2:], *dims.block_mask[2:])
            tiles = (batch, heads, -(-queries // MASK_TILE), -(-scores[3] // (8 * MASK_TILE)))
            if dims.block_mask[2:] != tiles[2:] or not node.broadcasts_to(dims.block_mask, tiles):
                node.fail(f"{self.show('block_mask')} must be {list(tiles)}")
        return scores

    def _keys(self) -> int:
        node, dims = self.node, self.dims
        paged = [port for port in "kv" if getattr(dims, f"page_table_{port}")]
        if not paged:
            if not node.same(dims.k[2:3], dims.v[2:3]):
                node.fail(f"{self.show('k')} and {self.show('v')} must have the same length")
            node.attrs["max_seq_len_kv"] = None
            keys: int = dims.k[2]
            return keys
        room = {port: getattr(dims, port)[2] for port in "kv"}
        node.sizes.fix(*room.values())
        for port in paged:
            table = getattr(dims, f"page_table_{port}")
            if len(table) != 4 or not node.same((table[0], table[1], table[3]), (dims.q[0], 1, 1)):
                node.fail(f"{self.show(f'page_table_{port}')} must be [{dims.q[0]}, 1, pages, 1]")
            room[port] *= table[2]
            node.sizes.fix(table[2])
        others = [x[-1] for x in (dims.bias, dims.mask, dims.dropout_mask, dims.score, dims.raw_score) if x]
        node.sizes.fix(*others)
        unpaged = [room[port] for port in "kv" if port not in paged]
        held = min(room.values())
        keys = node.attrs["max_seq_len_kv"] or [*unpaged, *(size for size in others if size > 1), held][0]
        if keys > held:
            node.fail(f"it has {keys} keys, but {self.show('k')} and {self.show('v')} have room for {held}")
        node.attrs["max_seq_len_kv"] = int(keys)
        return int(keys)


def scores_shape(node: Shapes) -> list[Dims]:
    return [_Rule("sdpa_scores", node).scores()]


def forward_shape(node: Shapes) -> list[Dims]:
    scores = (rule := _Rule("sdpa", node)).scores()
    return [(*scores[:3], rule.dims.v[3]), *[(*scores[:3], 1)] * 3, scores]


def backward_shape(node: Shapes) -> list[Dims]:
    scores, dims = (rule := _Rule("sdpa_backward", node)).scores(), rule.dims
    if dims.page_table_k or dims.page_table_v:
        node.fail("paged keys and values have no gradient")
    for port in ("o", "do"):
        rule.require(port, (*scores[:3], dims.v[3]))
    for port in ("stats", "dstats"):
        rule.require(port, (*scores[:3], 1))
    rule.require("raw_dscore", scores)
    return [dims.q, dims.k, dims.v, dims.bias or scores, (1, scores[1], 1, 1), scores, scores]


def check_types(op: str, node: Shapes, specs: Sequence[Any]) -> None:
    for at, (port, spec) in enumerate(zip(OPERATIONS[op].inputs, specs)):
        if spec is None:
            continue
        if port.name in _INTEGERS:
            wanted, is_right = "INT32 or INT64", spec.dtype in (DataType.INT32, DataType.INT64)
        elif port.name in ("mask", "block_mask") and port.dtype:
            wanted, is_right = port.dtype.name, spec.dtype is port.dtype
        else:
            wanted, is_right = (
                "a float",
                spec.dtype.is_float or port.name not in ("q", "k", "v", "bias", "o", "do", "stats"),
            )
        if not is_right:
            node.fail(f"{port.name} ({node.names[at]}) must be {wanted}, not {spec.dtype.name}")
