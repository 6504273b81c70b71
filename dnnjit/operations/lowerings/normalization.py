"""Normalisations and their gradients as reductions and the pointwise work around them."""

from __future__ import annotations

from collections.abc import Sequence

from dnnjit.ir import combiners, scalar
from dnnjit.ir.index import Index, product
from dnnjit.ir.scalar import Expr
from dnnjit.ir.value import Value
from dnnjit.operations.lowering import Lowering

Coords = Sequence[Index]


def _count(node: Lowering, x: Value) -> Expr:
    return scalar.index_value(product(x.dims[axis] for axis in node.attrs["axes"]), node.compute)


def _undefined_with(node: Lowering, mean: Value, squares: Value) -> Value:
    """Deviations from an infinite mean are NaN. Merging may leave them infinite, which would give a finite inverse."""
    return node.temporary(squares, lambda at: node.read(squares, at) + node.read(mean, at) * 0)


def _inverse_deviation(node: Lowering, x: Value, squares: Value, epsilon: Value) -> Value:
    return node.temporary(
        squares, lambda at: scalar.apply("rsqrt", node.read(squares, at) / _count(node, x) + node.read(epsilon))
    )


def _normalize(node: Lowering, x: Value, mean: Value | None, inverse: Value, scale: Value, bias: Value | None) -> None:
    def y(at: Coords) -> Expr:
        scaled = _centred(node, x, mean, at) * (node.read(inverse, at) * node.read(scale, at))
        return scaled + node.read(bias, at) if bias else scaled

    node.define(node.outputs[0], y)


def _centred(node: Lowering, x: Value, mean: Value | None, at: Coords) -> Expr:
    return node.read(x, at) - node.read(mean, at) if mean else node.read(x, at)


def _lower_statistics(
    node: Lowering, x: Value, scale: Value, bias: Value | None, epsilon: Value
) -> tuple[Value, Value]:
    state = combiners.observation(node.read(x, x.coords))
    _, mean, squares = node.reduce(x, node.attrs["axes"], combiners.moments(node.compute), state)
    squares = _undefined_with(node, mean, squares)
    inverse = _inverse_deviation(node, x, squares, epsilon)
    node.copy(node.outputs[1], mean)
    node.copy(node.outputs[2], inverse)
    _normalize(node, x, mean, inverse, scale, bias)
    return mean, squares


def lower_forward(node: Lowering) -> None:
    _lower_statistics(node, *node.inputs)


def lower_batchnorm(node: Lowering) -> None:
    x, scale, bias, running_mean, running_variance, epsilon, momentum = node.inputs
    mean, squares = _lower_statistics(node, x, scale, bias, epsilon)

    def blended(previous: Value, batch: Expr, at: Coords) -> Expr:
        return (1 - node.read(momentum)) * node.read(previous, at) + node.read(momentum) * batch

    node.define(node.outputs[3], lambda at: blended(running_mean, node.read(mean, at), at))
    node.define(
        node.outputs[4], lambda at: blended(running_variance, node.read(squares, at) / (_count(node, x) - 1), at)
    )


def lower_inference(node: Lowering) -> None:
    _normalize(node, *node.inputs)


def lower_inference_from_variance(node: Lowering) -> None:
    x, mean, variance, scale, bias, epsilon = node.inputs
    inverse = node.temporary(variance, lambda at: scalar.apply("rsqrt", node.read(variance, at) + node.read(epsilon)))
    _normalize(node, x, mean, inverse, scale, bias)


def lower_rmsnorm(node: Lowering) -> None:
    x, scale, bias, epsilon = node.inputs
    element = node.read(x, x.coords)
    (squares,) = node.reduce(x, node.attrs["axes"], combiners.sums(node.compute), [element * element])
    inverse = _inverse_deviation(node, x, squares, epsilon)
    node.copy(node.outputs[1], inverse)
    _normalize(node, x, None, inverse, scale, bias)


def _lower_gradients(node: Lowering, mean: Value | None, inverse: Value, sums: Sequence[Value] = ()) -> None:
    """`sums` are those of dy and of dy times normalised x, over the axes that share a scale, if they are known."""
    (dy, x, scale), (dx, dscale, dbias) = node.inputs[:3], node.outputs
    rank, axes = len(x.dims), node.attrs["axes"]
    shared = tuple(axis for axis in range(rank) if axis < rank - len(scale.dims) or scale.dims[axis - rank] == 1)

    def normalized(at: Coords) -> Expr:
        return _centred(node, x, mean, at) * node.read(inverse, at)

    def sum_pair(along: Sequence[int], gradient: Expr) -> Sequence[Value]:
        return node.reduce(x, along, combiners.sums(node.compute, 2), [gradient, gradient * normalized(x.coords)])

    sums = sums or sum_pair(shared, node.read(dy, x.coords))
    node.copy(dbias, sums[0])
    node.copy(dscale, sums[1])
    # Where one scale serves a whole statistic it factors out, and the parameters' sums serve dx too.
    factors_out = shared == axes
    if not factors_out:
        sums = sum_pair(axes, node.read(dy, x.coords) * node.read(scale, x.coords))
    shift, tilt = (node.temporary(s, lambda at, s=s: node.read(s, at) / _count(node, x)) for s in sums)  # type: ignore[misc]

    def gradient(at: Coords) -> Expr:
        weight = node.read(scale, at)
        result = node.read(dy, at) * (1 if factors_out else weight) - normalized(at) * node.read(tilt, at)
        return (result - node.read(shift, at) if mean else result) * (
            node.read(inverse, at) * (weight if factors_out else 1)
        )

    node.define(dx, gradient)


def lower_backward(node: Lowering) -> None:
    dy, x, _, mean, inverse = node.inputs[:5]
    if mean is not None:
        return _lower_gradients(node, mean, inverse)
    # One pass gives the statistics and the gradient's sums together.
    gradient = node.read(dy, x.coords)
    state = (*combiners.observation(node.read(x, x.coords), gradient), gradient)
    combiner = combiners.together(combiners.moments(node.compute, 2), combiners.sums(node.compute))
    _, mean, squares, _, products, total = node.reduce(x, node.attrs["axes"], combiner, state)
    squares = _undefined_with(node, mean, squares)
    inverse = _inverse_deviation(node, x, squares, node.inputs[5])
    weighted = node.temporary(mean, lambda at: node.read(products, at) * node.read(inverse, at))
    _lower_gradients(node, mean, inverse, (total, weighted))


def lower_rmsnorm_backward(node: Lowering) -> None:
    _lower_gradients(node, None, node.inputs[3])
