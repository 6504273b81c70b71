"""Reductions, running sums, and the places of extremes."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from dnnjit.frontends.onnx.algebra.arrays import (
    along,
    axes_in,
    axis_in,
    flipped,
    padded,
    reduced,
    reshaped,
    running_sums,
    with_size,
)
from dnnjit.frontends.onnx.algebra.types import DOUBLE, INT64, is_float
from dnnjit.frontends.onnx.algebra.values import Value, cast, equal, made, pointwise, positions, where, widened
from dnnjit.frontends.onnx.files.model import Node
from dnnjit.frontends.onnx.operators.table import by_definition, numbers, rule

Reducer = Callable[[Value, Sequence[int]], Value]

by_definition("MeanVarianceNormalization", "LogCumSumExp", "NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss")


def _in_floats(reducer: Reducer) -> Reducer:
    return lambda x, axes: cast(reducer(widened(x) if is_float(x.dtype) else cast(x, DOUBLE), axes), x.dtype)


def _log_sum_exp(x: Value, axes: Sequence[int]) -> Value:
    peak = reduced(x, axes, "MAX")
    peak = where(pointwise("abs", peak) < math.inf, peak, 0)
    return pointwise("log", reduced(pointwise("exp", x - peak), axes, "ADD")) + peak


_REDUCERS: dict[str, Reducer] = {
    "Sum": lambda x, axes: reduced(x, axes, "ADD"),
    "Mean": lambda x, axes: reduced(x, axes, "AVG"),
    "Prod": lambda x, axes: reduced(x, axes, "MUL"),
    "Max": lambda x, axes: reduced(x, axes, "MAX"),
    "Min": lambda x, axes: reduced(x, axes, "MIN"),
    "L1": lambda x, axes: reduced(pointwise("abs", x), axes, "ADD"),
    "SumSquare": lambda x, axes: cast(reduced(widened(x) * widened(x), axes, "ADD"), x.dtype),
    "L2": _in_floats(lambda x, axes: pointwise("sqrt", reduced(x * x, axes, "ADD"))),
    "LogSum": _in_floats(lambda x, axes: pointwise("log", reduced(x, axes, "ADD"))),
    "LogSumExp": _in_floats(_log_sum_exp),
}


def _without(y: Value, axes: Sequence[int], keepdims: int) -> Value:
    return y if keepdims else reshaped(y, [dim for axis, dim in enumerate(y.dims) if axis not in axes])


@rule(*(f"Reduce{name}" for name in _REDUCERS))
def _reduce(
    x: Value, given: Any = None, *, node: Node, axes: Any = (), keepdims: int = 1, noop_with_empty_axes: int = 0
) -> Value:
    axes = axes_in(numbers(given or axes), x.rank) or range(0 if noop_with_empty_axes else x.rank)
    return _without(_REDUCERS[node.op.removeprefix("Reduce")](x, axes), axes, keepdims)


def _extreme(op: str, x: Value, axis: int) -> Value:
    return made(op, [x], with_size(x.dims, axis, 1), INT64, axis=axis)


@rule("ArgMax", "ArgMin")
def _place(x: Value, *, node: Node, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Value:
    op, axis = node.op.lower(), axis_in(axis, x.rank)
    at = x.dims[axis] - 1 - _extreme(op, flipped(x, axis), axis) if select_last_index else _extreme(op, x, axis)
    return _without(at, [axis], keepdims)


def rowwise(x: Value, axis: int | None, node: Node, function: Callable[[Value, int], Value]) -> Value:
    """Before opset 13, a row is all the axes from this one on."""
    axis = axis_in((-1 if node.opset >= 13 else 1) if axis is None else axis, x.rank)
    if node.opset >= 13:
        return function(x, axis)
    return reshaped(function(reshaped(x, [*x.dims[:axis], math.prod(x.dims[axis:])]), axis), x.dims)


@rule("Hardmax")
def _hardmax(x: Value, *, node: Node, axis: int | None = None) -> Value:
    def marked(rows: Value, axis: int) -> Value:
        return cast(equal(along(positions(rows.dims[axis]), axis, rows.rank), _extreme("argmax", rows, axis)), x.dtype)

    return rowwise(x, axis, node, marked)


def _shifted(x: Value, axis: int, distance: int, filling: int) -> Value:
    return padded(x, {axis: (distance, -distance)}, filling)


@rule("CumSum")
def _running_sums(x: Value, given: Value, *, exclusive: int = 0, reverse: int = 0) -> Value:
    axis = axis_in(numbers(given)[0], x.rank)
    return running_sums(_shifted(x, axis, -1 if reverse else 1, 0) if exclusive else x, axis, bool(reverse))


@rule("CumProd", widens=True)
def _running_products(x: Value, given: Value, *, exclusive: int = 0, reverse: int = 0) -> Value:
    axis, direction, distance = axis_in(numbers(given)[0], x.rank), -1 if reverse else 1, 1
    x = _shifted(x, axis, direction, 1) if exclusive else x
    while distance < x.dims[axis]:
        x, distance = x * _shifted(x, axis, direction * distance, 1), 2 * distance
    return x
