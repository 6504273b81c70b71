"""hipDNN lets a normalisation's parameters and statistics leave out axes of size 1. dnnjit wants the data's rank."""

from __future__ import annotations

import math
from collections.abc import Sequence

from dnnjit._errors import NotSupportedError
from dnnjit.graph.tensor import Node, Tensor
from dnnjit.operations import OPERATIONS
from dnnjit.operations.shapes import Dims, aligned

ROW_NORMS = ("layernorm", "rmsnorm", "layernorm_backward", "rmsnorm_backward")


def _is_fitted(node: Node) -> bool:
    return node.op in ROW_NORMS or node.op.startswith("batchnorm")


def _starts_at_the_left(node: Node, dims: Dims, x: Dims) -> bool:
    """A batchnorm's [1, C, 1, ...] of any rank, or a row's statistic that stops short."""
    if node.op in ROW_NORMS:
        return dims == x[: len(dims)]
    return len(x) > 1 and dims == (1, x[1], *[1] * (len(dims) - 2))


def _fit(node: Node, port: str, tensor: Tensor, x: Dims, shared: set[Tensor | None]) -> None:
    dims, strides, rank = tensor._declared.dims or (), tensor._declared.strides, len(x)
    if math.prod(dims) == 1 or len(dims) == rank:
        return
    if node.op in ROW_NORMS and port.endswith(("scale", "bias")):
        tensor.set_dim(aligned(dims, rank)).set_stride(aligned(strides, rank) if strides else ())
    elif _starts_at_the_left(node, dims, x):
        if tensor in shared:  # which would align it from the right
            raise NotSupportedError(
                f"node {node.name!r}: {tensor} {list(dims)} serves another kind of operation too, "
                f"so it must have the rank of the data, {list(x)}"
            )
        ones = (1,) * rank
        tensor.set_dim((dims + ones)[:rank]).set_stride((strides + ones)[:rank] if strides else ())


def fit_parameters(nodes: Sequence[Node], normalized_dim_counts: Sequence[int]) -> None:
    """Give them the missing axes, which moves no element. Each node has a count, or 0."""
    shared = {tensor for node in nodes if not _is_fitted(node) for tensor in node.inputs + node.outputs}
    for node, count in zip(nodes, normalized_dim_counts, strict=True):
        if not _is_fitted(node):
            continue
        named = zip(OPERATIONS[node.op].inputs + OPERATIONS[node.op].outputs, node.inputs + node.outputs)
        ports = {port.name: tensor for port, tensor in named if tensor}
        x = tuple(ports["x"].get_dim())
        for port, tensor in ports.items():
            if port not in ("x", "y", "dx", "dy"):
                _fit(node, port, tensor, x, shared)
        if count > 0 and aligned(scale := tuple(ports["scale"].get_dim()), len(x)) != aligned(x[-count:], len(x)):
            raise NotSupportedError(
                f"node {node.name!r}: the scale {list(scale)} must span "
                f"exactly the last {count} dimensions of {list(x)}"
            )
