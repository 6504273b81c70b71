"""Adding the operations that compute a graph's gradients, by each operation's own rule."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from dnnjit._errors import NotSupportedError
from dnnjit.graph.inference import operands_of
from dnnjit.graph.tensor import Tensor
from dnnjit.operations import OPERATIONS
from dnnjit.operations.entry import Backward
from dnnjit.operations.shapes import aligned


def backpropagate(
    g: Any, losses: Mapping[Tensor, Tensor], wanted: Sequence[Tensor], passed: Callable[[float], Any] = float
) -> list[Tensor]:
    """From the gradients of some results, those of the `wanted` tensors. `passed` is as in `Backward`."""
    nodes, varying, found = list(zip(g._nodes, g._inference.through(len(g._nodes)))), set(wanted), dict(losses)
    for node, _ in nodes:
        if not varying.isdisjoint(node.inputs):
            varying.update(y for y in node.outputs if y and y.get_data_type().is_float)
    for node, settled in reversed(nodes):
        given = [found.get(y) if y else None for y in node.outputs]
        if not any(given) or varying.isdisjoint(node.inputs):
            continue
        if (rule := OPERATIONS[node.op].gradient) is None:
            raise NotSupportedError(f"node {node.name!r}: {node.op} has no gradient")
        if given[0] and OPERATIONS[node.op].is_matrix_product:
            given[0] = _as_operand(g, given[0], operands_of(node))
        backward = Backward(g, f"node {node.name!r}", node.inputs, node.outputs, given, settled.attrs, passed)
        for x, gradient in zip(node.inputs, rule(backward)):
            if x and gradient and x in varying:
                gradient = _fitted(g, gradient, tuple(x.get_dim()))
                found[x] = g.add(found[x], gradient) if x in found else gradient
    return [g.identity(found.get(x, 0.0)).set_dim(x.get_dim()) for x in wanted]


def _as_operand(g: Any, loss: Tensor, operands: Sequence[Tensor]) -> Tensor:
    """The gradients of a product of 16-bit floats are such products too, as matrix instructions need."""
    dtype, *others = {x.get_data_type() for x in operands}
    if others or not dtype.is_half or loss.get_data_type() is dtype:
        return loss
    rounded: Tensor = g.identity(loss).set_data_type(dtype)
    return rounded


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
