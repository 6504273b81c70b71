"""Adding the operations that compute a graph's gradients, by each operation's own rule."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from dnnjit._errors import NotSupportedError
from dnnjit.graph.tensor import Tensor
from dnnjit.operations import OPERATIONS
from dnnjit.operations.entry import Backward
from dnnjit.operations.shapes import aligned


def backpropagate(g: Any, losses: Mapping[Tensor, Tensor], wanted: Sequence[Tensor]) -> list[Tensor]:
    """From the gradients of some results, those of the `wanted` tensors."""
    nodes, varying, found = list(zip(g._nodes, g._inference.through(len(g._nodes)))), set(wanted), dict(losses)
    for node, _ in nodes:
        if not varying.isdisjoint(node.inputs):
            varying.update(filter(None, node.outputs))
    for node, settled in reversed(nodes):
        given = [found.get(y) if y else None for y in node.outputs]
        if not any(given) or varying.isdisjoint(node.inputs):
            continue
        if (rule := OPERATIONS[node.op].gradient) is None:
            raise NotSupportedError(f"node {node.name!r}: {node.op} has no gradient")
        backward = Backward(g, f"node {node.name!r}", node.inputs, node.outputs, given, settled.attrs)
        for x, gradient in zip(node.inputs, rule(backward)):
            if x and gradient and x in varying:
                gradient = _fitted(g, gradient, tuple(x.get_dim()))
                found[x] = g.add(found[x], gradient) if x in found else gradient
    return [g.identity(found.get(x, 0.0)).set_dim(x.get_dim()) for x in wanted]


def _fitted(g: Any, gradient: Tensor, dims: tuple[int, ...]) -> Tensor:
    """Summed along the axes on which the input was repeated, and repeated along those on which it was summed."""
    given = tuple(gradient.get_dim())
    rank = max(len(given), len(dims))
    kept = tuple(map(min, aligned(given, rank), aligned(dims, rank)))
    if kept != aligned(given, rank):
        gradient = g.reduction(gradient, "ADD").set_dim(kept[-len(given) :])
    if len(given) > len(dims):
        gradient = g.reshape(gradient).set_dim(kept[-len(dims) :])
    if tuple(gradient.get_dim()) != dims:
        gradient = g.identity(gradient).set_dim(dims)
    return gradient
