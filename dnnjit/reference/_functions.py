"""The pointwise functions: each one's definition, its shape, and the error that it is allowed."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from dnnjit._dtypes import DataType
from dnnjit.reference._interval import Array, Interval, is_integer
from dnnjit.reference._rounding import round_to

ROUNDED = 0.5
LIBRARY = 4.0
COMPOSITE = 6.0  # a library function and a few operations around it


@dataclass(frozen=True)
class Parameters:
    """A node's attributes, as its compute type holds them."""

    lower_clip: Array
    upper_clip: Array
    slope: Array
    alpha: Array
    beta: Array


@dataclass(frozen=True)
class Function:
    """Each callable takes the Parameters and then the operands: arrays for `exact`, Intervals for the others."""

    exact: Callable[..., Array]
    ulps: float = 0.0
    # Absolute error, in roundings of 1, for where the usual formula cancels.
    cancels: Callable[..., Array] | None = None
    # For each operand, where the result may have an extreme that the ends of the operand's range do not show.
    turns: Callable[..., Sequence[Sequence[Array]]] | None = None
    # A magnitude up to which the result may be anything: infinite across a pole, 0 where all is smooth.
    jumps: Callable[..., Array] | None = None


def _plain(function: Callable[..., Array]) -> Callable[..., Array]:
    return lambda p, *operands: function(*operands)


def _at(*points: float) -> Callable[..., Sequence[Sequence[Array]]]:
    return lambda p, *operands: [points] * len(operands)


def _where_equal(p: Parameters, a: Interval, b: Interval) -> Sequence[Sequence[Array]]:
    return [b.lo], [a.lo]


def _next_period(x: Interval, phase: float) -> Array:
    """The first phase + k * pi that is not below x."""
    return phase + np.pi * np.ceil((x.lo - phase) / np.pi)


def _crests(phase: float) -> Callable[..., Sequence[Sequence[Array]]]:
    return lambda p, x: [[_next_period(x, phase), _next_period(x, phase) + np.pi]]


def _pole(where: Array) -> Array:
    return np.where(where, np.inf, 0.0)


def _each(function: Callable[[float], float], x: Array) -> Array:
    """NumPy has no erf, and the C library's is accurate to the last place."""
    return np.fromiter(map(function, np.ravel(x).data), np.float64, np.size(x)).reshape(np.shape(x))


def _divide(a: Array, b: Array) -> Array:
    # NumPy's integer division and remainder already give 0 for a zero divisor.
    return (a - np.fmod(a, b)) // b if is_integer(a) else a / b


def _mod_jumps(p: Parameters, a: Interval, b: Interval) -> Array:
    first, *others = (np.trunc(x / y) for x in (a.lo, a.hi) for y in (b.lo, b.hi))
    wraps = (a.in_doubt | b.in_doubt) & np.any([other != first for other in others], axis=0)
    return np.where(b.straddles(0), np.inf, np.where(wraps, b.magnitude, 0.0))


def _pow_jumps(p: Parameters, a: Interval, b: Interval) -> Array:
    # A negative base has a power only for a whole exponent.
    return _pole((a.straddles(0) & (b.lo < 0)) | ((a.lo < 0) & b.straddles(np.floor(b.hi))))


def _on_bits(function: Callable[..., Array]) -> Function:
    """Floats are converted to int64 first. Nothing is known of the bits of a number that is in doubt."""

    def in_doubt(x: Interval) -> Array:
        return x.unknown | (round_to(x.lo, DataType.INT64) != round_to(x.hi, DataType.INT64))

    return Function(
        lambda p, *operands: function(*(round_to(x, DataType.INT64) for x in operands)),
        jumps=lambda p, a, b: _pole(in_doubt(a) | in_doubt(b)),
    )


def _relu(p: Parameters, x: Array) -> Array:
    below = p.lower_clip + p.slope * (x - p.lower_clip) if p.slope else p.lower_clip
    return np.where(x <= p.lower_clip, below, np.minimum(x, p.upper_clip))


def _relu_cancels(p: Parameters, x: Interval) -> Array:
    if not p.slope:
        return 0.0
    return np.where(x.lo <= p.lower_clip, 3 * np.abs(p.slope * (x.lo - p.lower_clip)) + np.abs(p.lower_clip), 0.0)


def _sigmoid(x: Array) -> Array:
    small = np.exp(-np.abs(x))
    return np.where(x < 0, small, 1.0) / (1 + small)


def _sigmoid_slope(x: Array) -> Array:
    return _sigmoid(x) * _sigmoid(-x)


def _normal_cdf(x: Array) -> Array:
    return 0.5 * _each(math.erfc, -x * math.sqrt(0.5))


def _gelu_slope(x: Array) -> Array:
    return _normal_cdf(x) + x * np.exp(-0.5 * x * x) / math.sqrt(2 * math.pi)


def _tanh_gelu_argument(x: Array) -> Array:
    """Twice the argument of tanh, because (1 + tanh(z)) / 2 = sigmoid(2z) does not cancel."""
    return math.sqrt(8 / math.pi) * (x + 0.044715 * x * x * x)


def _tanh_gelu_growth(x: Array, factor: Array = 1.0) -> Array:
    """x times the derivative of that argument, and times a factor that vanishes before the cube overflows."""
    return math.sqrt(8 / math.pi) * (factor * x + 3 * 0.044715 * factor * x * x * x)


def _tanh_gelu_slope(x: Array) -> Array:
    z = _tanh_gelu_argument(x)
    return _sigmoid(z) + _tanh_gelu_growth(x, _sigmoid_slope(z))


def _gelu_cancels(p: Parameters, x: Interval) -> Array:
    return 6 * np.minimum(x.magnitude, 10)  # further out, erf and tanh are exactly 1


def _softplus(p: Parameters, x: Array) -> Array:
    return np.where(p.beta * x == np.inf, x, np.logaddexp(0, p.beta * x) / p.beta)


def _hardsigmoid(x: Array) -> Array:
    return np.clip(x + 3, 0, 6) / 6


def _on_ramp(x: Interval) -> Array:
    return (x.hi > -3) & (x.lo < 3)


FUNCTIONS = {
    "IDENTITY": Function(lambda p, x: x),
    "NEG": Function(_plain(np.negative)),
    "ABS": Function(_plain(np.abs), turns=_at(0)),
    "CEIL": Function(lambda p, x: x if is_integer(x) else np.ceil(x)),
    "FLOOR": Function(lambda p, x: x if is_integer(x) else np.floor(x)),
    "ROUND": Function(lambda p, x: x if is_integer(x) else np.rint(x)),
    "BITWISE_AND": _on_bits(np.bitwise_and),
    "BITWISE_OR": _on_bits(np.bitwise_or),
    "BITWISE_XOR": _on_bits(np.bitwise_xor),
    "LEFT_SHIFT": _on_bits(np.left_shift),
    "RIGHT_SHIFT": _on_bits(np.right_shift),
    "MAX": Function(_plain(np.maximum)),
    "MIN": Function(_plain(np.minimum)),
    "ADD": Function(_plain(np.add), ROUNDED),
    "SUB": Function(_plain(np.subtract), ROUNDED),
    "MUL": Function(_plain(np.multiply), ROUNDED),
    "SQUARE": Function(_plain(np.square), ROUNDED, turns=_at(0)),
    "DIV": Function(_plain(_divide), 2.5, jumps=lambda p, a, b: _pole(b.straddles(0))),
    "RECIPROCAL": Function(lambda p, x: 1 / x, 2.5, jumps=lambda p, x: _pole(x.straddles(0))),
    "MOD": Function(_plain(np.fmod), jumps=_mod_jumps),
    "POW": Function(_plain(np.power), LIBRARY, turns=_at(0), jumps=_pow_jumps),
    "SQRT": Function(_plain(np.sqrt), 2.5),
    "RSQRT": Function(lambda p, x: 1 / np.sqrt(x), LIBRARY),
    "EXP": Function(_plain(np.exp), LIBRARY),
    "LOG": Function(_plain(np.log), LIBRARY),
    "LOG1P": Function(_plain(np.log1p), LIBRARY),
    "ERF": Function(lambda p, x: _each(math.erf, x), LIBRARY),
    "EXPM1": Function(_plain(np.expm1), LIBRARY),
    "LOG2": Function(_plain(np.log2), LIBRARY),
    "LOG10": Function(_plain(np.log10), LIBRARY),
    "ERFC": Function(lambda p, x: _each(math.erfc, x), 2 * LIBRARY),
    "ATAN2": Function(
        _plain(np.arctan2), LIBRARY, turns=_at(0), jumps=lambda p, a, b: np.pi * (a.straddles(0) & (b.lo <= 0))
    ),
    "SIN": Function(_plain(np.sin), LIBRARY, turns=_crests(np.pi / 2)),
    "COS": Function(_plain(np.cos), LIBRARY, turns=_crests(0.0)),
    "TAN": Function(_plain(np.tan), 5.0, jumps=lambda p, x: _pole(x.straddles(_next_period(x, np.pi / 2)))),
    "CMP_EQ": Function(_plain(np.equal), turns=_where_equal),
    "CMP_NEQ": Function(_plain(np.not_equal), turns=_where_equal),
    "CMP_GT": Function(_plain(np.greater)),
    "CMP_GE": Function(_plain(np.greater_equal)),
    "CMP_LT": Function(_plain(np.less)),
    "CMP_LE": Function(_plain(np.less_equal)),
    "LOGICAL_AND": Function(lambda p, a, b: (a != 0) & (b != 0), turns=_at(0)),
    "LOGICAL_OR": Function(lambda p, a, b: (a != 0) | (b != 0), turns=_at(0)),
    "LOGICAL_NOT": Function(lambda p, x: x == 0, turns=_at(0)),
    "BINARY_SELECT": Function(lambda p, a, b, mask: np.where(mask != 0, a, b), turns=lambda p, *_: [[], [], [0]]),
    "RELU_FWD": Function(_relu, ROUNDED, _relu_cancels, turns=lambda p, x: [[p.lower_clip]]),
    "PRELU_FWD": Function(lambda p, x, w: np.where(x > 0, x, w * x), ROUNDED, turns=lambda p, *_: [[0], []]),
    "TANH_FWD": Function(_plain(np.tanh), LIBRARY),
    # 1 / (1 + exp(-x)) gives 0 in place of a float32 subnormal.
    "SIGMOID_FWD": Function(_plain(_sigmoid), COMPOSITE, lambda p, x: 2.0**-102),
    "ELU_FWD": Function(
        lambda p, x: np.where(x > 0, x, p.alpha * np.expm1(x)),
        COMPOSITE,
        lambda p, x: 4 * np.abs(p.alpha) * (x.lo < 0),
        _at(0),
    ),
    "GELU_FWD": Function(lambda p, x: x * _normal_cdf(x), LIBRARY, _gelu_cancels, _at(-0.7517915246935645)),
    "GELU_APPROX_TANH_FWD": Function(
        lambda p, x: x * _sigmoid(_tanh_gelu_argument(x)), COMPOSITE, _gelu_cancels, _at(-0.7524614220710163)
    ),
    "SOFTPLUS_FWD": Function(_softplus, COMPOSITE, lambda p, x: 2 / np.abs(p.beta)),
    "SWISH_FWD": Function(
        lambda p, x: x * _sigmoid(p.beta * x),
        COMPOSITE,
        lambda p, x: np.minimum(x.magnitude, 1 / np.abs(p.beta)),
        lambda p, x: [[-1.278464542761074 / p.beta]],
    ),
    "HARDSIGMOID_FWD": Function(_plain(_hardsigmoid), 2.0, lambda p, x: 2.0 * _on_ramp(x)),
    "HARDSWISH_FWD": Function(
        lambda p, x: x * _hardsigmoid(x), 2.5, lambda p, x: 2 * np.minimum(x.magnitude, 3) * _on_ramp(x), _at(-1.5)
    ),
}

# The factor by which each activation's backward mode multiplies dy.
DERIVATIVES = {
    "RELU_BWD": Function(
        lambda p, x: np.where(x <= p.lower_clip, p.slope, np.where(x > p.upper_clip, 0, 1)),
        turns=lambda p, x: [[p.upper_clip]],
    ),
    "PRELU_BWD": Function(lambda p, x, w: np.where(x > 0, 1, w)),
    "TANH_BWD": Function(lambda p, x: 4 * _sigmoid_slope(2 * x), LIBRARY, lambda p, x: 10.0, _at(0)),
    "SIGMOID_BWD": Function(_plain(_sigmoid_slope), COMPOSITE, lambda p, x: 4.0, _at(0)),
    "ELU_BWD": Function(
        lambda p, x: np.where(x > 0, 1.0, p.alpha * np.exp(x)),
        COMPOSITE,
        lambda p, x: 2 * np.abs(p.alpha) * (x.lo < 0),
        _at(0),
    ),
    "GELU_BWD": Function(_plain(_gelu_slope), LIBRARY, lambda p, x: 8.0, _at(-math.sqrt(2), math.sqrt(2))),
    "GELU_APPROX_TANH_BWD": Function(
        _plain(_tanh_gelu_slope),
        COMPOSITE,
        lambda p, x: 8 + 2 * _tanh_gelu_growth(np.minimum(x.magnitude, 6)),
        _at(-1.418504008790828, 1.418504008790828),
    ),
    "SOFTPLUS_BWD": Function(lambda p, x: _sigmoid(p.beta * x), COMPOSITE, lambda p, x: 2.0),
    "SWISH_BWD": Function(
        lambda p, x: _sigmoid(p.beta * x) + _sigmoid_slope(p.beta * x) * x * p.beta,
        COMPOSITE,
        lambda p, x: 4 + 4 * np.minimum(np.abs(p.beta) * x.magnitude, 40),
        lambda p, x: [[-2.399357280515468 / p.beta, 2.399357280515468 / p.beta]],
    ),
    "HARDSIGMOID_BWD": Function(lambda p, x: (np.abs(x) < 3) / 6, 1.0, turns=_at(0)),
    "HARDSWISH_BWD": Function(
        lambda p, x: np.where(x <= -3, 0.0, np.where(x >= 3, 1.0, x / 3 + 0.5)),
        1.0,
        lambda p, x: 3.0 * _on_ramp(x),
        _at(math.nextafter(-3, 0), math.nextafter(3, 0)),
    ),
}
