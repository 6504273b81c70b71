"""Products, norms and softmax."""

from __future__ import annotations

import math
from typing import Any

from dnnjit._errors import GraphError
from dnnjit.frontends.onnx.algebra.arrays import (
    along,
    axis_in,
    gathered,
    log_softmax,
    matmul,
    moved,
    normalized,
    padded,
    part,
    reduced,
    reshaped,
    softmax,
    total,
    transposed,
    with_size,
)
from dnnjit.frontends.onnx.algebra.types import DOUBLE, from_code, is_float
from dnnjit.frontends.onnx.algebra.values import Value, cast, equal, expanded, pointwise, positions, where, widened
from dnnjit.frontends.onnx.files.model import Node
from dnnjit.frontends.onnx.operators.reductions import rowwise
from dnnjit.frontends.onnx.operators.table import by_definition, rule

by_definition("GroupedMatMul", "LinearAttention", "CausalConvWithState")

rule("MatMul")(lambda a, b: matmul(a, b))


@rule("Gemm")
def gemm(
    a: Value, b: Value, c: Value | None = None, *, alpha: float = 1, beta: float = 1, transA: int = 0, transB: int = 0
) -> Value:
    y = matmul(moved(a, -1, -2) if transA and a.rank > 1 else a, transposed(b, [1, 0]) if transB else b)
    wide = y.dtype if is_float(y.dtype) or (alpha, beta) == (1, 1) else DOUBLE
    return cast(total([cast(y, wide) * alpha, cast(c, wide) * beta if c and beta else None]), y.dtype)


Labelled = tuple[Value, list[Any]]  # with a letter for each axis, or for those of an ellipsis a number from the end


def _labels(term: str, rank: int) -> list[Any]:
    before, dots, after = term.partition("...")
    if len(labels := [*before, *range(len(before + after) - rank if dots else 0, 0), *after]) != rank:
        raise GraphError(f"the term {term!r} does not suit {rank} dimensions")
    return labels


def _arranged(x: Value, labels: list[Any], wanted: list[Any]) -> Value:
    """Summed over the labels that are not wanted, and with an axis of 1 for each that it lacks."""
    x = reduced(x, [axis for axis, label in enumerate(labels) if label not in wanted], "ADD")
    x = transposed(
        x, sorted(range(x.rank), key=lambda axis: wanted.index(labels[axis]) if labels[axis] in wanted else -1)
    )
    sizes = iter(x.dims[x.rank - len(set(labels) & set(wanted)) :])
    return reshaped(x, [next(sizes) if label in labels else 1 for label in wanted])


def _diagonals(x: Value, labels: list[Any]) -> Labelled:
    for axis in reversed(range(x.rank)):
        if (first := labels.index(labels[axis])) < axis:
            x = gathered(x, expanded(along(positions(x.dims[first]), first, x.rank), with_size(x.dims, axis, 1)), axis)
            x, labels = reshaped(x, with_size(x.dims, axis)), with_size(labels, axis)
    return x, labels


def _contracted(left: Labelled, right: Labelled, needed: list[Any]) -> Labelled:
    (a, ours), (b, theirs) = left, right
    batch, inner = ([x for x in ours if x in theirs and (x in needed) == is_kept] for is_kept in (True, False))
    rows, columns = (
        [x for x in own if x not in other and x in needed] for own, other in ((ours, theirs), (theirs, ours))
    )
    a, b, count = _arranged(a, ours, batch + rows + inner), _arranged(b, theirs, batch + inner + columns), len(batch)
    heights, widths = a.dims[count : count + len(rows)], b.dims[count + len(inner) :]
    depths = [y if x == 1 else x for x, y in zip(a.dims[count + len(rows) :], b.dims[count:])]
    a = reshaped(expanded(a, depths), [*a.dims[:count], math.prod(heights), math.prod(depths)])
    b = reshaped(expanded(b, [*depths, *widths]), [*b.dims[:count], math.prod(depths), math.prod(widths)])
    return reshaped(y := matmul(a, b), [*y.dims[:count], *heights, *widths]), batch + rows + columns


@rule("Einsum")
def _einsum(*operands: Value, equation: str) -> Value:
    given, arrow, result = equation.replace(" ", "").partition("->")
    terms = [_diagonals(x, _labels(term, x.rank)) for x, term in zip(operands, given.split(","), strict=True)]
    dots = sorted({label for _, labels in terms for label in labels if isinstance(label, int)})
    result = result if arrow else "..." + "".join(sorted(x for x in given if x.isalpha() and given.count(x) == 1))
    wanted = _labels(result, len(result.replace("...", "")) + len(dots) * ("..." in result))
    made = terms.pop(0)
    while terms:
        made = _contracted(made, terms.pop(0), wanted + [label for _, labels in terms for label in labels])
    return cast(_arranged(*made, wanted), operands[0].dtype)


@rule("Softmax", "LogSoftmax")
def _softmax(x: Value, *, node: Node, axis: int | None = None) -> Value:
    return rowwise(x, axis, node, softmax if node.op == "Softmax" else log_softmax)


@rule("LayerNormalization")
def layer_norm(
    x: Value, scale: Value, bias: Value | None = None, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> list[Value]:
    axes, wide = range(axis_in(axis, x.rank), x.rank), widened(x)
    y = total([normalized(wide, axes, epsilon) * cast(scale, wide.dtype), bias and cast(bias, wide.dtype)])
    mean = reduced(wide, axes, "AVG")
    inverse = pointwise("rsqrt", reduced((centred := wide - mean) * centred, axes, "AVG") + epsilon)
    return [cast(y, x.dtype), *(cast(each, from_code(stash_type)) for each in (mean, inverse))]


@rule("RMSNormalization", "SimplifiedLayerNormalization")
def rms_norm(x: Value, scale: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1) -> Value:
    y = normalized(widened(x), range(axis_in(axis, x.rank), x.rank), epsilon, is_centred=False)
    return cast(y * cast(scale, y.dtype), scale.dtype)


@rule("InstanceNormalization", widens=True)
def _instance_norm(x: Value, scale: Value, bias: Value, *, epsilon: float = 1e-5) -> Value:
    return normalized(x, range(2, x.rank), epsilon) * along(scale, 1, x.rank) + along(bias, 1, x.rank)


@rule("GroupNormalization", widens=True)
def _group_norm(
    x: Value, scale: Value, bias: Value, *, node: Node, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
) -> Value:
    groups = reshaped(x, with_size(x.dims, 1, num_groups, x.dims[1] // num_groups))
    each = [num_groups, -1, *[1] * (x.rank - 2)]  # before opset 21 there is one for each group
    return reshaped(
        normalized(groups, range(2, x.rank + 1), epsilon) * reshaped(scale, each) + reshaped(bias, each), x.dims
    )


@rule("BatchNormalization", widens=True, spatial=(1,))
def _batch_norm(
    x: Value, *given: Value, epsilon: float = 1e-5, momentum: float = 0.9, training_mode: int = 0, spatial: int = 1
) -> list[Value]:
    scale, bias, *running = (along(cast(each, x.dtype), min(1, x.rank - 1), x.rank) for each in given)
    mean, variance = running
    if training_mode:
        mean = reduced(x, axes := [0, *range(2, x.rank)], "AVG")
        variance = reduced((x - mean) * (x - mean), axes, "AVG")
    updated = [reshaped(old * momentum + new * (1 - momentum), [-1]) for old, new in zip(running, (mean, variance))]
    return [(x - mean) * (scale * pointwise("rsqrt", variance + epsilon)) + bias, *updated[: 2 * training_mode]]


@rule("LpNormalization", widens=True, p=(1, 2))
def _unit_length(x: Value, *, axis: int = -1, p: int = 2) -> Value:
    length = reduced(pointwise("abs", x), [axis], "ADD") if p == 1 else pointwise("sqrt", reduced(x * x, [axis], "ADD"))
    return where(equal(length, 0), 0, x / length)


@rule("LRN", widens=True)
def _local_response(x: Value, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0) -> Value:
    before, after = (int(min(width, x.dims[1])) for width in ((size - 1) // 2, size // 2))
    squares = padded(x * x, {1: (before, after)})
    sums = total(part(squares, 1, start, x.dims[1]) for start in range(before + after + 1))
    return x * pointwise("pow", sums * (alpha / size) + bias, -beta)
