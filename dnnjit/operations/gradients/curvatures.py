"""Activations' second derivatives, which give their backward modes a gradient. Each takes the graph and x."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

SQRT_2_OVER_PI = math.sqrt(2 / math.pi)
GELU_CUBIC = 0.044715


def _sigmoids(g: Any, z: Any) -> tuple[Any, Any]:
    """The sigmoid's first and second derivatives."""
    gate = g.sigmoid(z)
    slope = g.mul(gate, g.sub(1, gate))
    return slope, g.mul(slope, g.sub(1, g.mul(gate, 2)))


def _swish(g: Any, x: Any, beta: float = 1) -> Any:
    slope, bend = _sigmoids(g, z := g.mul(x, beta))
    return g.mul(g.add(g.mul(slope, 2), g.mul(bend, z)), beta)


def _gelu(g: Any, x: Any) -> Any:
    square = g.mul(x, x)
    return g.mul(g.exp(g.mul(square, -0.5)), g.mul(g.sub(2, square), SQRT_2_OVER_PI / 2))


def _gelu_tanh(g: Any, x: Any) -> Any:
    """It is x sigmoid(u), with u = a x + b x^3."""
    a, b, square = 2 * SQRT_2_OVER_PI, 2 * SQRT_2_OVER_PI * GELU_CUBIC, g.mul(x, x)
    slope, bend = _sigmoids(g, g.mul(x, g.add(g.mul(square, b), a)))
    rate = g.add(g.mul(square, 3 * b), a)
    return g.add(g.mul(slope, g.add(g.mul(square, 12 * b), 2 * a)), g.mul(g.mul(g.mul(bend, x), rate), rate))


def _tanh(g: Any, x: Any) -> Any:
    y = g.tanh(x)
    return g.mul(g.mul(y, 2), g.sub(g.mul(y, y), 1))


CURVATURES: dict[str, Callable[..., Any] | None] = {
    "RELU_BWD": None,
    "HARDSIGMOID_BWD": None,
    "HARDSWISH_BWD": lambda g, x: g.mul(g.cmp_lt(g.abs(x), 3), 1 / 3),
    "ELU_BWD": lambda g, x, alpha=1: g.binary_select(0, g.mul(g.exp(x), alpha), g.cmp_gt(x, 0)),
    "GELU_BWD": _gelu,
    "GELU_APPROX_TANH_BWD": _gelu_tanh,
    "SIGMOID_BWD": lambda g, x: _sigmoids(g, x)[1],
    "SOFTPLUS_BWD": lambda g, x, beta=1: g.mul(_sigmoids(g, g.mul(x, beta))[0], beta),
    "SWISH_BWD": _swish,
    "TANH_BWD": _tanh,
}
