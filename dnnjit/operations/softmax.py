"""Softmax and its logarithm along one axis, and their gradients."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Unpack

from dnnjit.ir import combiners, scalar
from dnnjit.ir.index import Index
from dnnjit.ir.scalar import Expr
from dnnjit.ir.value import Value
from dnnjit.operations.arguments import integers
from dnnjit.operations.entry import Backward, Entries, Operation, Options, T, never
from dnnjit.operations.json_form import attributes
from dnnjit.operations.lowering import Lowering
from dnnjit.operations.shapes import Dims, Shapes


def _shape(node: Shapes) -> list[Dims]:
    node.require_same(0, -1)
    dims = node.inputs[-1]
    if node.axis(len(dims)) == len(dims) - 1 and len(dims) <= 3:  # no axis holds channels or heads
        node.sizes.free(*dims[1:2])
    return [dims]


def _sum(node: Lowering, like: Value, term: Expr) -> Value:
    return node.reduce(like, [node.attrs["axis"]], combiners.sums(node.compute), [term])[0]


def _weight(node: Lowering, x: Value, peak: Value, at: Sequence[Index]) -> Expr:
    return scalar.apply("fast_exp", node.read(x, at) - node.read(peak, at))


def _peak_and_sum(node: Lowering, x: Value) -> tuple[Value, Value]:
    (peak,) = node.reduce(x, [node.attrs["axis"]], combiners.greatest(node.compute), [node.read(x, x.coords)])
    return peak, _sum(node, x, _weight(node, x, peak, x.coords))


def _lower(node: Lowering) -> None:
    (x,), (y,) = node.inputs, node.outputs
    peak, total = _peak_and_sum(node, x)
    inverse = node.temporary(total, lambda at: 1 / node.read(total, at))
    node.define(y, lambda at: _weight(node, x, peak, at) * node.read(inverse, at))


def _lower_log(node: Lowering) -> None:
    (x,), (y,) = node.inputs, node.outputs
    peak, total = _peak_and_sum(node, x)
    logarithm = node.temporary(total, lambda at: scalar.apply("log", node.read(total, at)))
    node.define(y, lambda at: node.read(x, at) - node.read(peak, at) - node.read(logarithm, at))


def _lower_backward(node: Lowering) -> None:
    (dy, y), (dx,) = node.inputs, node.outputs
    total = _sum(node, y, node.read(dy, y.coords) * node.read(y, y.coords))
    node.define(dx, lambda at: (node.read(dy, at) - node.read(total, at)) * node.read(y, at))


def _lower_log_backward(node: Lowering) -> None:
    (dy, y), (dx,) = node.inputs, node.outputs
    total = _sum(node, y, node.read(dy, y.coords))
    node.define(dx, lambda at: node.read(dy, at) - scalar.apply("exp", node.read(y, at)) * node.read(total, at))


def _gradient(backward: str) -> Callable[[Backward], list[Any]]:
    return lambda node: [getattr(node.g, backward)(node.loss, node.outputs[0], node.attrs["axis"])]


def _summed(node: Backward, terms: Any) -> Any:
    kept = [1 if axis == node.attrs["axis"] else size for axis, size in enumerate(terms.get_dim())]
    return node.g.reduction(terms, "ADD").set_dim(kept)


def _backward_gradient(node: Backward) -> list[Any]:
    g, (dy, y), loss = node.g, node.inputs, node.loss
    centred, along = g.sub(dy, _summed(node, g.mul(dy, y))), _summed(node, g.mul(loss, y))
    return [g.mul(g.sub(loss, along), y), g.sub(g.mul(loss, centred), g.mul(dy, along))]


def _log_backward_gradient(node: Backward) -> list[Any]:
    g, (dy, y) = node.g, node.inputs
    weighted = g.mul(node.loss, g.exp(y))
    return [g.sub(node.loss, _summed(node, weighted)), g.neg(g.mul(weighted, _summed(node, dy)))]


def _axis(given: int) -> int:
    return integers([given], "axis")[0]


_forward = partial(Operation, "x -> y", _shape, json=attributes(axis=int), is_exact_on_integers=never)
_backward = partial(
    Operation, "dy y -> dx", _shape, json=attributes(axis=int), is_exact_on_integers=never, layout_from=1
)


class Softmax(Entries[T]):
    @_forward(_lower, _gradient("softmax_backward"))
    def softmax(self, input: T, axis: int = -1, **options: Unpack[Options]) -> T:
        return self._add("softmax", [input], options, axis=_axis(axis))

    @_forward(_lower_log, _gradient("log_softmax_backward"))
    def log_softmax(self, input: T, axis: int = -1, **options: Unpack[Options]) -> T:
        return self._add("log_softmax", [input], options, axis=_axis(axis))

    @_backward(_lower_backward, _backward_gradient)
    def softmax_backward(self, loss: T, output: T, axis: int = -1, **options: Unpack[Options]) -> T:
        """The input's gradient, from the forward *result*."""
        return self._add("softmax_backward", [loss, output], options, axis=_axis(axis))

    @_backward(_lower_log_backward, _log_backward_gradient)
    def log_softmax_backward(self, loss: T, output: T, axis: int = -1, **options: Unpack[Options]) -> T:
        """The input's gradient, from the forward *result*."""
        return self._add("log_softmax_backward", [loss, output], options, axis=_axis(axis))
