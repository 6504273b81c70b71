"""Arithmetic, activations, conversions and random numbers."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

from dnnjit._errors import NotSupportedError
from dnnjit.frontends.onnx.algebra.arrays import reshaped, total
from dnnjit.frontends.onnx.algebra.types import BOOL, DOUBLE, FLOAT, INT64, from_code, held_as, is_float, limits
from dnnjit.frontends.onnx.algebra.values import (
    Dims,
    Value,
    cast,
    clamped,
    equal,
    full,
    pointwise,
    positions,
    where,
    widened,
)
from dnnjit.frontends.onnx.operators.table import REQUESTS, by_definition, constants, rule


def _direct(op: str) -> Callable[..., Value]:
    return lambda *operands: pointwise(op, *operands)


for _name in "Abs Add Ceil Cos Div Erf Exp Expm1 Floor Log Log1p Mul Neg Reciprocal Round Sin Sqrt Sub Tan".split():  # noqa: SIM905
    rule(_name)(_direct(_name.lower()))
for _name, _op in {
    "Sigmoid": "sigmoid",
    "Softplus": "softplus",
    "Tanh": "tanh",
    "Relu": "relu",
    "HardSwish": "hardswish",
    "Equal": "cmp_eq",
    "Greater": "cmp_gt",
    "GreaterOrEqual": "cmp_ge",
    "Less": "cmp_lt",
    "LessOrEqual": "cmp_le",
    "And": "logical_and",
    "Or": "logical_or",
    "Xor": "cmp_neq",
    "Not": "logical_not",
    "Where": "where",
    "BitwiseAnd": "bitwise_and",
    "BitwiseOr": "bitwise_or",
    "BitwiseXor": "bitwise_xor",
}.items():
    rule(_name)(_direct(_op))

_abs, _exp, _expm1, _log1p, _sqrt, _atan2 = map(_direct, ("abs", "exp", "expm1", "log1p", "sqrt", "atan2"))


def _signed_like(x: Value, magnitude: Value) -> Value:
    return where(x < 0, -magnitude, magnitude)


def _asinh(x: Value) -> Value:
    size = _abs(x)  # the root is written so that it neither overflows nor cancels
    return _signed_like(x, _log1p(size + size / (_sqrt(1 + 1 / (x * x)) + 1 / size)))


def _double_angle(half: Value) -> Value:
    """sinh 2y from expm1 y."""
    return (half + 1 + 1 / (half + 1)) * 0.5 * where(half > 1, half + 1 - 1 / (half + 1), half + half / (half + 1))


_FORMULAS: dict[str, Callable[[Value], Value]] = {
    "Acos": lambda x: _atan2(_sqrt((1 - x) * (1 + x)), x),
    "Asin": lambda x: _atan2(x, _sqrt((1 - x) * (1 + x))),
    "Atan": lambda x: _atan2(x, 1),
    "Acosh": lambda x: _log1p(x - 1 + _sqrt(x - 1) * _sqrt(x + 1)),
    "Asinh": _asinh,
    "Atanh": lambda x: (_log1p(x) - _log1p(-x)) * 0.5,
    "Cosh": lambda x: (half := _exp(_abs(x) * 0.5)) * 0.5 * half + 0.5 / (half * half),
    "Sinh": lambda x: _signed_like(x, _double_angle(_expm1(_abs(x) * 0.5))),
    "Mish": lambda x: x * pointwise("tanh", pointwise("softplus", x)),
    "Softsign": lambda x: x / (_abs(x) + 1),
    "Sign": lambda x: where(x > 0, 1, where(x < 0, -1 if limits(x.dtype)[0] else 0, x)),
    "IsNaN": lambda x: pointwise("cmp_neq", x, x),
    "BitwiseNot": lambda x: pointwise("bitwise_xor", x, sum(limits(x.dtype))),
}
for _name, _formula in _FORMULAS.items():
    rule(_name, widens=_name != "IsNaN")(_formula)

by_definition("GeGLU", "SwiGLU", "BlackmanWindow", "HammingWindow", "HannWindow")

rule("Sum")(lambda *terms: total(terms))
rule("Mean", widens=True)(lambda *terms: total(terms) / len(terms))
rule("Max")(lambda *operands: functools.reduce(_direct("max"), operands))
rule("Min")(lambda *operands: functools.reduce(_direct("min"), operands))

rule("LeakyRelu")(lambda x, *, alpha=0.01: pointwise("relu", x, negative_slope=alpha))
rule("PRelu")(lambda x, slope: where(x < 0, x * slope, x))
rule("ThresholdedRelu")(lambda x, *, alpha=1.0: where(x > alpha, x, 0))
rule("Elu")(lambda x, *, alpha=1.0: pointwise("elu", x, elu_alpha=alpha))
rule("Celu", widens=True)(lambda x, *, alpha=1.0: pointwise("elu", x / alpha) * alpha)
rule("Swish")(lambda x, *, alpha=1.0: pointwise("swish", x, swish_beta=alpha))
rule("HardSigmoid", widens=True)(lambda x, *, alpha=0.2, beta=0.5: clamped(x * alpha + beta, 0, 1))


@rule("Selu", widens=True)
def _selu(x: Value, *, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323) -> Value:
    return pointwise("elu", x, elu_alpha=alpha) * gamma


@rule("Gelu", approximate=("none", "tanh"))
def _gelu(x: Value, *, approximate: str = "none") -> Value:
    return pointwise("gelu" if approximate == "none" else "gelu_approx_tanh", x)


@rule("Shrink")
def _shrink(x: Value, *, bias: float = 0.0, lambd: float = 0.5) -> Value:
    wide = widened(x) if is_float(x.dtype) else cast(x, DOUBLE)
    return cast(where(wide < -lambd, wide + bias, where(wide > lambd, wide - bias, 0)), x.dtype)


@rule("Clip")
def _clip(x: Value, lowest: Any = None, highest: Any = None, *, min: Any = None, max: Any = None) -> Value:
    return clamped(x, reshaped(lowest, []) if lowest else min, reshaped(highest, []) if highest else max)


@rule("IsInf")
def _is_infinite(x: Value, *, detect_negative: int = 1, detect_positive: int = 1) -> Value:
    below, above = (
        equal(x, end) if is_wanted else full(x.dims, False, BOOL)
        for end, is_wanted in ((-math.inf, detect_negative), (math.inf, detect_positive))
    )
    return below | above


@rule("Pow")
def _power(x: Value, exponent: Value) -> Value:
    if exponent.number in (2, 3) and exponent.rank <= x.rank and exponent.is_known:
        return x * x if exponent.number == 2 else x * x * x
    wide = widened(x) if is_float(x.dtype) else cast(x, DOUBLE)
    power = pointwise("pow", wide, cast(exponent, wide.dtype))
    is_whole = not (is_float(x.dtype) or is_float(exponent.dtype))
    return cast(where(exponent < 0, power, pointwise("round", power)) if is_whole else power, x.dtype)


@rule("Mod")
def _modulo(a: Value, b: Value, *, fmod: int = 0) -> Value:
    rest = pointwise("mod", a, b)
    return rest if fmod else where(((rest < 0) & (b > 0)) | ((rest > 0) & (b < 0)), rest + b, rest)


@rule("BitShift", direction=("LEFT", "RIGHT"))
def _shift(x: Value, amount: Value, *, direction: str) -> Value:
    wide, amount = cast(x, INT64), cast(amount, INT64)
    is_whole = (amount < 0) | (amount > 63)
    if direction == "RIGHT":
        return cast(pointwise("right_shift", wide, where(is_whole, 63, amount)), x.dtype)
    return cast(where(is_whole, 0, pointwise("left_shift", wide, clamped(amount, 0, 63))), x.dtype)


@rule("Cast")
def _cast(x: Value, *, to: int, saturate: int = 1, round_mode: str = "up") -> Value:
    return cast(x, from_code(to))


@rule("CastLike")
def _cast_like(x: Value, like: Value, *, saturate: int = 1, round_mode: str = "up") -> Value:
    return cast(x, like.dtype)


@rule("Dropout")
def _dropout(x: Value, rate: Any = None, is_training: Any = None, *, seed: int = 0, ratio: float = 0) -> list[Value]:
    if is_training and constants(is_training)[0] and (not rate or constants(rate)[0]):
        raise NotSupportedError("dnnjit lacks Dropout in training mode")
    return [x, full(x.dims, True, BOOL)]


_DRAWN = (1, 10, 16)  # float, float16 and bfloat16: a draw has too few bits for a double


def _uniform(dims: Dims) -> Value:
    """Within (0, 1), from SplitMix64 of the run's seed and each element's place."""

    def mixed(bits: Value, shift: int, factor: int) -> Value:
        upper = pointwise("bitwise_and", pointwise("right_shift", bits, shift), 2 ** (64 - shift) - 1)
        return pointwise("bitwise_xor", bits, upper) * (factor - 2**64)

    start = mixed(REQUESTS.get().seed(), 30, 0xBF58476D1CE4E5B9)
    bits = reshaped(positions(math.prod(dims)), dims) * (0x9E3779B97F4A7C15 - 2**64) + start
    bits = mixed(mixed(bits, 30, 0xBF58476D1CE4E5B9), 27, 0x94D049BB133111EB)
    count = 2 ** (held_as(FLOAT).precision - 1)
    return pointwise(
        "div", cast(pointwise("bitwise_and", pointwise("right_shift", bits, 40), count - 1), FLOAT) + 0.5, count
    )


@rule("RandomUniform", dtype=_DRAWN)
def _random_uniform(*, shape: Dims, dtype: int = 1, low: float = 0.0, high: float = 1.0) -> Value:
    return cast(_uniform(shape) * (high - low) + low, from_code(dtype))


@rule("RandomNormal", dtype=_DRAWN)
def _random_normal(*, shape: Dims, dtype: int = 1, mean: float = 0.0, scale: float = 1.0) -> Value:
    radius = _sqrt(pointwise("log", _uniform(shape)) * -2)
    return cast(radius * pointwise("cos", _uniform(shape) * math.tau) * scale + mean, from_code(dtype))


@rule("RandomUniformLike", dtype=_DRAWN)
def _uniform_like(x: Value, *, dtype: int = 0, low: float = 0.0, high: float = 1.0) -> Value:
    return cast(_random_uniform(shape=x.dims, low=low, high=high), from_code(dtype) if dtype else x.dtype)


@rule("RandomNormalLike", dtype=_DRAWN)
def _normal_like(x: Value, *, dtype: int = 0, mean: float = 0.0, scale: float = 1.0) -> Value:
    return cast(_random_normal(shape=x.dims, mean=mean, scale=scale), from_code(dtype) if dtype else x.dtype)
