"""Recognising the norms, GELU and forms of softmax that exporters write out, so that they get torch's kernels."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

from dnnjit.frontends.onnx.algebra.arrays import log_softmax, normalized, safe_softmax
from dnnjit.frontends.onnx.algebra.sizes import is_same
from dnnjit.frontends.onnx.algebra.types import held_as, is_float
from dnnjit.frontends.onnx.algebra.values import Value, pointwise

Found = dict[str, Value]

# A pattern is a name, which stands for one value throughout, a number, or an operation and its operands.
_ERF = [("erf", ("div", "x", math.sqrt(2))), ("erf", ("mul", "x", math.sqrt(0.5)))]
_CUBE = ("mul", ("mul", "x", "x"), "x")
_TANH = [("tanh", ("mul", ("add", "x", ("mul", _CUBE, 0.044715)), math.sqrt(2 / math.pi)))]
_GELUS: list[tuple[str, Any]] = [
    (op, form)
    for op, curves in (("gelu", _ERF), ("gelu_approx_tanh", _TANH))
    for gate in (("add", curve, 1) for curve in curves)
    for form in (("mul", ("mul", "x", gate), 0.5), ("mul", ("mul", "x", 0.5), gate), ("mul", "x", ("mul", gate, 0.5)))
]
_DEVIATION = ("sqrt", ("add", "variance", "epsilon"))
_SCALINGS = [("div", "x", _DEVIATION), ("mul", "x", ("div", 1, _DEVIATION)), ("mul", "x", ("reciprocal", _DEVIATION))]


def _matches(pattern: Any, value: Value, found: Found) -> Iterator[Found]:
    if isinstance(pattern, str):
        if found.get(pattern, value).key == value.key:
            yield found | {pattern: value}
    elif not isinstance(pattern, tuple):
        tolerance = 2.0 ** (1 - held_as(value.dtype).precision)
        if value.number is not None and math.isclose(value.number, pattern, rel_tol=tolerance):
            yield found
    elif value.op == pattern[0]:
        for operands in (value.operands, value.operands[::-1])[: 1 + (value.op in ("add", "mul"))]:
            ways = [found]
            for inner, operand in zip(pattern[1:], operands):
                ways = [more for way in ways for more in _matches(inner, operand, way)]
            yield from ways


def _axes(merged: Value, mode: str, of: Any, found: Found) -> list[int] | None:
    """Those that it reduces, if it is such a reduction."""
    if merged.attrs.get("mode") != mode or not any(_matches(("reduction", of), merged, found)):
        return None
    return [axis for axis, (a, b) in enumerate(zip(merged.dims, merged.operands[0].dims)) if not is_same(a, b)]


def _norm(found: Found) -> Value | None:
    x, epsilon = found["x"], found["epsilon"].number
    if epsilon is None or not (axes := _axes(found["variance"], "AVG", ("mul", "x", "x"), found)):
        return None
    is_centred = x.op == "sub" and _axes(x.operands[1], "AVG", "x", {"x": x.operands[0]}) == axes
    return normalized(x.operands[0] if is_centred else x, axes, epsilon, is_centred)


def _is_all_masked(condition: Value, weights: Value) -> bool:
    """Whether it marks the rows that have no key: torch looks for their NaN, and ONNX's Attention at their bias."""
    tests = _matches(("cmp_eq", ("reduction", "bias"), -math.inf), condition, {})
    return any(_matches(("cmp_neq", "p", "p"), condition, {"p": weights})) or any(
        _axes(condition.operands[0], "MAX", "bias", found) == [found["bias"].rank - 1]
        and any(_matches(("softmax", ("add", "scores", "bias")), weights, found))
        for found in tests
    )


def _alternatives(value: Value) -> Iterator[Value | None]:
    for op, pattern in _GELUS:
        yield from (pointwise(op, found["x"]) for found in _matches(pattern, value, {}))
    for pattern in _SCALINGS:
        yield from map(_norm, _matches(pattern, value, {}))
    for found in _matches(("sub", shifted := ("sub", "x", "peak"), ("log", "sum")), value, {}):
        axes = _axes(found["peak"], "MAX", "x", found)
        if axes and len(axes) == 1 and axes == _axes(found["sum"], "ADD", ("exp", shifted), found):
            yield log_softmax(found["x"], axes[0])
    for found in _matches(("where", "is_masked", 0, "p"), value, {}):
        if (weights := found["p"]).op == "softmax" and weights.attrs["axis"] == weights.rank - 1:
            yield safe_softmax(weights.operands[0]) if _is_all_masked(found["is_masked"], weights) else None


def recognised(value: Value) -> Value:
    """The same value, in fewer steps if it is the last of a known formula."""
    if value.op not in ("mul", "div", "sub", "where") or not is_float(value.dtype):
        return value
    return next((x for x in _alternatives(value) if x and repr(x.dims) == repr(value.dims)), value)
