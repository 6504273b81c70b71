"""ReLU with learned slopes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Unpack

from dnnjit.ir import combiners
from dnnjit.ir.index import Index
from dnnjit.ir.scalar import Expr, select
from dnnjit.ir.value import Value
from dnnjit.operations.entry import Backward, Entries, Operation, Options, T, never
from dnnjit.operations.lowering import Lowering
from dnnjit.operations.shapes import Dims, Shapes


def _shape(node: Shapes) -> list[Dims]:
    x, weight = node.inputs[-2:]
    if len(x) > 5:
        node.fail(f"{node.show(-2)} must have 1 to 5 dimensions")
    if weight not in ((1,), x[1:2]):
        node.fail(f"{node.show(-1)} must be [1], or hold one weight for each channel of {node.show(-2)}")
    node.require_same(0, -2)
    node.sizes.fix(*weight, *x[1:2])
    return [x, weight]


def _slope(node: Lowering, weight: Value, at: tuple[Index, ...]) -> Expr:
    return node.read(weight, at[1:2])


def _lower(node: Lowering) -> None:
    x, weight = node.inputs
    node.define(
        node.outputs[0],
        lambda at: select(node.read(x, at) > 0, node.read(x, at), node.read(x, at) * _slope(node, weight, at)),
    )


def _lower_backward(node: Lowering) -> None:
    (dy, x, weight), (dx, dweight) = node.inputs, node.outputs
    node.define(dx, lambda at: node.read(dy, at) * select(node.read(x, at) > 0, 1, _slope(node, weight, at)))
    term = select(node.read(x, x.coords) > 0, 0, node.read(dy, x.coords) * node.read(x, x.coords))
    axes = [axis for axis in range(len(x.dims)) if axis != 1 or weight.dims[0] == 1]
    (sums,) = node.reduce(x, axes, combiners.sums(node.compute), [term])
    node.define(dweight, lambda at: node.read(sums, [at[0]] * len(x.dims)))


def _gradient(node: Backward) -> Sequence[Any]:
    gradients: Sequence[Any] = node.g.prelu_backward(node.loss, *node.inputs)
    return gradients


class Prelu(Entries[T]):
    @Operation("x weight -> y", _shape, _lower, _gradient, is_exact_on_integers=never)
    def prelu(self, input: T, weight: T, **options: Unpack[Options]) -> T:
        return self._add("prelu", [input, weight], options)

    @Operation("dy x weight -> dx dweight", _shape, _lower_backward, layout_from=1, is_exact_on_integers=never)
    def prelu_backward(self, loss: T, input: T, weight: T, **options: Unpack[Options]) -> tuple[T, T]:
        return self._add_node("prelu_backward", [loss, input, weight], options)
