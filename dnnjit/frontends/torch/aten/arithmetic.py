"""Rules for rounding, division, bits and the less common functions."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch

from dnnjit.frontends.shared import positions
from dnnjit.frontends.torch.elementwise import pointwise, same
from dnnjit.frontends.torch.translation import Translation, refuse
from dnnjit.graph.tensor import Tensor

_HUGE = 2.0**28  # beside its square, 1 is lost even in float64

for _name in ("atan2", "erfc", "expm1", "log2", "log10"):
    same(_name, _name)
same("round", "round", integers=True)
pointwise("trunc", Translation.truncated, integers=True)
pointwise("sign sgn", lambda g, x: g.sub(g.cmp_gt(x, 0), g.cmp_lt(x, 0)), integers=True)
pointwise("isnan", lambda g, x: g.cmp_neq(x, x), integers=True)
pointwise("isinf", lambda g, x: g.cmp_eq(g.abs(x), math.inf) if g.compute.is_float else g.identity(0), integers=True)
pointwise("logical_xor", lambda g, a, b: g.cmp_neq(g.logical_not(a), g.logical_not(b)), integers=True)


def _on_bits(name: str, on_truths: str) -> None:
    """Fusion finds attention's masks among logical operations, so truth values keep to those."""

    def formula(t: Translation, a: Any, b: Any) -> Any:
        return t.apply(on_truths if t.result.dtype is torch.bool else name, a, b)

    pointwise(f"{name}.Tensor {name}.Scalar {name}.Scalar_Tensor", formula, integers=True)


_on_bits("bitwise_and", "logical_and")
_on_bits("bitwise_or", "logical_or")
_on_bits("bitwise_xor", "cmp_neq")
pointwise(
    "bitwise_not",
    lambda g, x: g.logical_not(x) if g.result.dtype is torch.bool else g.bitwise_xor(x, -1),
    integers=True,
)
for _name, _short in (("left_shift", "__lshift__"), ("right_shift", "__rshift__")):
    same(f"{_short}.Tensor {_short}.Scalar", _name, integers=True)
    same(f"bitwise_{_name}.Tensor bitwise_{_name}.Tensor_Scalar bitwise_{_name}.Scalar_Tensor", _name, integers=True)


def _divisor(t: Translation, b: Any) -> Any:
    if not (t.compute.is_float or isinstance(b, Tensor) or b):
        refuse("it divides integers by 0")
    return b


def _quotient(t: Translation, a: Any, b: Any, rounding: str | None = "floor") -> Any:
    if rounding == "floor":
        return positions.floor_quotient(t, a, _divisor(t, b))
    quotient = t.div(a, _divisor(t, b))
    # Eager code rounds a quotient to its type before it truncates.
    return t.truncated(quotient.set_data_type(t.result.dtype)) if rounding and t.compute.is_float else quotient


pointwise("div.Tensor_mode div.Scalar_mode floor_divide floor_divide.Scalar", _quotient, integers=True)
pointwise("fmod.Tensor fmod.Scalar", lambda g, a, b: g.mod(a, _divisor(g, b)), integers=True)
pointwise(
    "remainder.Tensor remainder.Scalar remainder.Scalar_Tensor",
    lambda g, a, b: positions.remainder(g, a, _divisor(g, b)),
    integers=True,
)


def _power(t: Translation, base: Any, exponent: Any) -> Any:
    if t.compute.is_float:
        return t.raised(base, exponent) if isinstance(base, Tensor) else t.pow(base, exponent)
    if not isinstance(base, Tensor) and base == 2:
        return t.left_shift(1, exponent)
    if isinstance(exponent, Tensor) or exponent < 0:
        refuse("it raises integers to powers that are negative or not constant")
    factors = []
    for bit in range(exponent.bit_length()):
        base = t.mul(base, base) if bit else base
        factors += [base] * (exponent >> bit & 1)
    return functools.reduce(t.mul, factors, t.identity(1))


pointwise("pow.Tensor_Scalar pow.Tensor_Tensor pow.Scalar", _power, integers=True)
pointwise("exp2", lambda g, x: g.pow(2, x))


def _other_leg(g: Translation, x: Tensor) -> Any:
    return g.sqrt(g.mul(g.sub(1, x), g.add(1, x)))


def _half_exp(g: Translation, x: Tensor) -> Any:
    """exp(|x|) / 2, which is finite a little further than exp is."""
    root = g.exp(g.mul(g.abs(x), 0.5))
    return g.mul(g.mul(root, 0.5), root)


def _odd(g: Translation, x: Tensor, size: Tensor) -> Any:
    return g.where(g.cmp_lt(x, 0), g.neg(size), size)


def _sinh(g: Translation, x: Tensor) -> Any:
    grown = g.expm1(g.abs(x))
    near = g.mul(g.add(grown, g.div(grown, g.add(grown, 1))), 0.5)
    return _odd(g, x, g.where(g.cmp_lt(grown, _HUGE), near, _half_exp(g, x)))


def _inverse_hyperbolic(g: Translation, x: Tensor, less_one: Tensor) -> Any:
    """log(x + sqrt(x * x ± 1)), given that sum less 1."""
    return g.where(g.cmp_gt(x, _HUGE), g.add(g.log(x), math.log(2)), g.log1p(less_one))


def _asinh(g: Translation, x: Tensor) -> Any:
    size, square = g.abs(x), g.mul(x, x)
    return _odd(g, x, _inverse_hyperbolic(g, size, g.add(size, g.div(square, g.add(g.sqrt(g.add(square, 1)), 1)))))


def _acosh(g: Translation, x: Tensor) -> Any:
    excess = g.sub(x, 1)
    return _inverse_hyperbolic(g, x, g.add(excess, g.mul(g.sqrt(excess), g.sqrt(g.add(x, 1)))))


pointwise("atan", lambda g, x: g.atan2(x, 1))
pointwise("asin", lambda g, x: g.atan2(x, _other_leg(g, x)))
pointwise("acos", lambda g, x: g.atan2(_other_leg(g, x), x))
pointwise("sinh", _sinh)
pointwise("cosh", lambda g, x: g.add(half := _half_exp(g, x), g.div(0.25, half)))
pointwise("asinh", _asinh)
pointwise("acosh", _acosh)
pointwise("atanh", lambda g, x: g.mul(g.sub(g.log1p(x), g.log1p(g.neg(x))), 0.5))
