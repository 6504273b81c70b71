"""Block scales as NVIDIA's libraries lay them out: in tiles of 128 rows by 4 blocks, which are themselves shuffled."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from dnnjit._errors import GraphError
from dnnjit.graph.graph import Graph
from dnnjit.graph.tensor import Tensor


def rearranged(g: Graph, x: Tensor, split: Sequence[int], order: Sequence[int], dims: Sequence[int]) -> Tensor:
    """x in row-major order with the axes `split`, then those in `order`, and then joined into `dims`."""
    dtype = x.get_data_type()
    parts = Graph.reshape(g, x).set_dim(split).set_data_type(dtype)
    return Graph.reshape(g, g.transpose(parts, order).set_data_type(dtype)).set_dim(dims).set_data_type(dtype)


def untiled(g: Any, scales: Tensor, batch: int, rows: int, blocks: int) -> Tensor:
    """[batch, rows, blocks]. Within a tile, (r, c) lies at 16 * (r % 32) + 4 * (r // 32) + c."""
    down, across = -(-rows // 128), -(-blocks // 4)
    padded = [batch, down * 128, across * 4]
    if math.prod(scales.get_dim()) != math.prod(padded):
        raise GraphError(
            f"{scales} {scales.get_dim()} holds tiles of 128 x 4 scales, so it must have those of {padded}"
        )
    whole = rearranged(g, scales, [batch, down, across, 32, 4, 4], [0, 1, 4, 3, 2, 5], padded)
    kept: Tensor = g.slice(whole, [slice(None), slice(rows), slice(blocks)])
    return kept.set_data_type(scales.get_data_type())
