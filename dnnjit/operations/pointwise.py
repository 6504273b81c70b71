"""Pointwise operations. A new one is a row of FORMULAS and a member of pointwise_mode."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from dnnjit._dtypes import DataType
from dnnjit.ir import combiners, scalar
from dnnjit.ir.index import Index
from dnnjit.ir.scalar import Expr, apply, select
from dnnjit.ir.value import Value
from dnnjit.operations.base import Dims, Links, Lowering, Operation, Shapes, broadcast, never

_SQRT_2_OVER_PI = math.sqrt(2 / math.pi)
_GELU_CUBIC = 0.044715


@dataclass(frozen=True)
class Formula:
    arity: int
    compute: Callable[..., Expr]  # of the inputs, with the node's parameters as keywords
    parameters: tuple[str, ...] = ()
    on_integers: bool = False


def _truth(x: Expr) -> Expr:
    return scalar.cast(x, DataType.BOOLEAN)


def _primitive(name: str) -> Formula:
    return Formula(1, lambda x: apply(name, x))


def _rounding(name: str) -> Formula:
    return Formula(1, lambda x: apply(name, x) if x.dtype.is_float else x, on_integers=True)


def _exact(arity: int, compute: Callable[..., Expr]) -> Formula:
    return Formula(arity, compute, on_integers=True)


def _dividing(name: str) -> Formula:
    def compute(a: Expr, b: Expr) -> Expr:
        if a.dtype.is_float:
            return apply(name, a, b)
        # The processor traps on a zero divisor, and on the least integer over -1.
        by_zero, by_minus_one = apply("eq", b, 0), apply("eq", b, -1)
        result = apply(name, a, select(by_zero | by_minus_one, 1, b))
        return select(by_zero, 0, select(by_minus_one, -result, result))

    return _exact(2, compute)


def _sigmoid(x: Expr) -> Expr:
    return 1 / (1 + apply("exp", -x))


def _relu(x: Expr, lower_clip: float = 0, upper_clip: float | None = None, slope: float = 0) -> Expr:
    y = x if upper_clip is None else select(x >= upper_clip, upper_clip, x)
    return select(x <= lower_clip, (x - lower_clip) * slope + lower_clip if slope else lower_clip, y)


def _relu_backward(dy: Expr, x: Expr, lower_clip: float = 0, upper_clip: float | None = None, slope: float = 0) -> Expr:
    one = scalar.const(1, x.dtype)
    return dy * select(x <= lower_clip, slope, one if upper_clip is None else select(x > upper_clip, 0, one))


def _normal_cdf(x: Expr) -> Expr:
    return 0.5 * (1 + apply("erf", x * math.sqrt(0.5)))


def _gelu_tanh_gate(x: Expr) -> Expr:
    return _sigmoid(x * (2 * _SQRT_2_OVER_PI + x * x * (2 * _SQRT_2_OVER_PI * _GELU_CUBIC)))  # (1 + tanh u) / 2


def _gelu_tanh_backward(dy: Expr, x: Expr) -> Expr:
    gate = _gelu_tanh_gate(x)
    bend = gate * (1 - gate) * x  # first, because it is 0 wherever a power of x would overflow
    return dy * (gate + bend * (2 * _SQRT_2_OVER_PI) + bend * x * (x * (6 * _SQRT_2_OVER_PI * _GELU_CUBIC)))


def _softplus(x: Expr, beta: float = 1) -> Expr:
    z = x * beta
    return select(z < 0, 0, x) + apply("log1p", apply("exp", -apply("abs", z))) / beta


def _swish_backward(dy: Expr, x: Expr, beta: float = 1) -> Expr:
    gate = _sigmoid(x * beta)
    return dy * (gate + gate * (1 - gate) * x * beta)


def _hardsigmoid(x: Expr) -> Expr:
    return _relu(x + 3, upper_clip=6) * (1 / 6)


_CLIPS = ("lower_clip", "upper_clip", "slope")

FORMULAS: dict[str, Formula] = {
    **{name.upper(): _primitive(name) for name in ("cos", "erf", "exp", "log", "rsqrt", "sin", "sqrt", "tan")},
    "ABS": _exact(1, lambda x: apply("abs", x) if x.dtype.is_float else select(x < 0, -x, x)),
    "CEIL": _rounding("ceil"),
    "FLOOR": _rounding("floor"),
    "IDENTITY": _exact(1, lambda x: x),
    "GEN_INDEX": Formula(1, lambda x, axis: x, ("axis",), on_integers=True),
    "NEG": _exact(1, lambda x: -x),
    "RECIPROCAL": Formula(1, lambda x: 1 / x),
    "ADD": _exact(2, lambda a, b: a + b),
    "ADD_SQUARE": _exact(2, lambda a, b: a + b * b),
    "SUB": _exact(2, lambda a, b: a - b),
    "MUL": _exact(2, lambda a, b: a * b),
    "DIV": _dividing("div"),
    "MOD": _dividing("mod"),
    "POW": Formula(2, lambda a, b: a * a if b is scalar.const(2, b.dtype) else apply("pow", a, b)),
    "MAX": _exact(2, scalar.maximum),
    "MIN": _exact(2, scalar.minimum),
    "CMP_EQ": _exact(2, lambda a, b: apply("eq", a, b)),
    "CMP_NEQ": _exact(2, lambda a, b: apply("ne", a, b)),
    "CMP_GT": _exact(2, lambda a, b: a > b),
    "CMP_GE": _exact(2, lambda a, b: a >= b),
    "CMP_LT": _exact(2, lambda a, b: a < b),
    "CMP_LE": _exact(2, lambda a, b: a <= b),
    "LOGICAL_AND": _exact(2, lambda a, b: _truth(a) & _truth(b)),
    "LOGICAL_OR": _exact(2, lambda a, b: _truth(a) | _truth(b)),
    "LOGICAL_NOT": _exact(1, lambda x: apply("eq", x, 0)),
    "BINARY_SELECT": _exact(3, lambda a, b, mask: select(_truth(mask), a, b)),
    "RELU_FWD": Formula(1, _relu, _CLIPS, on_integers=True),
    "RELU_BWD": Formula(2, _relu_backward, _CLIPS, on_integers=True),
    "ELU_FWD": Formula(1, lambda x, alpha=1: select(x > 0, x, apply("expm1", x) * alpha), ("alpha",)),
    "ELU_BWD": Formula(2, lambda dy, x, alpha=1: dy * select(x > 0, 1, apply("exp", x) * alpha), ("alpha",)),
    "GELU_FWD": Formula(1, lambda x: x * _normal_cdf(x)),
    "GELU_BWD": Formula(
        2, lambda dy, x: dy * (_normal_cdf(x) + x * apply("exp", x * x * -0.5) * (_SQRT_2_OVER_PI / 2))
    ),
    "GELU_APPROX_TANH_FWD": Formula(1, lambda x: x * _gelu_tanh_gate(x)),
    "GELU_APPROX_TANH_BWD": Formula(2, _gelu_tanh_backward),
    "HARDSIGMOID_FWD": Formula(1, _hardsigmoid),
    "HARDSIGMOID_BWD": Formula(2, lambda dy, x: dy * select((x > -3) & (x < 3), scalar.const(1 / 6, x.dtype), 0)),
    "HARDSWISH_FWD": Formula(1, lambda x: x * _hardsigmoid(x)),
    "HARDSWISH_BWD": Formula(2, lambda dy, x: dy * select(x <= -3, 0, select(x >= 3, 1, x * (1 / 3) + 0.5))),
    "SIGMOID_FWD": Formula(1, _sigmoid),
    "SIGMOID_BWD": Formula(2, lambda dy, x: dy * _sigmoid(x) * (1 - _sigmoid(x))),
    "SOFTPLUS_FWD": Formula(1, _softplus, ("beta",)),
    "SOFTPLUS_BWD": Formula(2, lambda dy, x, beta=1: dy * _sigmoid(x * beta), ("beta",)),
    "SWISH_FWD": Formula(1, lambda x, beta=1: x * _sigmoid(x * beta), ("beta",)),
    "SWISH_BWD": Formula(2, _swish_backward, ("beta",)),
    "TANH_FWD": _primitive("tanh"),
    "TANH_BWD": Formula(2, lambda dy, x: dy * (1 - apply("tanh", x) * apply("tanh", x))),
}


def _shape(node: Shapes) -> list[Dims]:
    if node.attrs.pop("is_parameter", False):
        node.require_parameter(1, of=0)
    if (dims := broadcast(*node.inputs)) is None:
        node.fail(" and ".join(map(node.show, range(len(node.inputs)))) + " do not broadcast")
    if node.given and len(node.given) >= len(dims) and all(d in (1, g) for d, g in zip(dims[::-1], node.given[::-1])):
        dims = node.given
    if node.attrs["mode"] == "GEN_INDEX":
        node.axis(len(dims))
    if node.attrs.get("lower_clip", 0) > node.attrs.get("upper_clip", math.inf):
        node.fail(f"lower_clip {node.attrs.get('lower_clip', 0)} is above upper_clip {node.attrs['upper_clip']}")
    if node.attrs["mode"] == "SOFTPLUS_FWD" and node.attrs.get("beta") == 0:
        node.fail("softplus_beta divides the result, so it cannot be 0")
    return [dims]


def _lower(node: Lowering) -> None:
    parameters = dict(node.attrs)
    formula = FORMULAS[parameters.pop("mode")]
    if "axis" in parameters:
        node.define(node.outputs[0], lambda at: scalar.index_value(at[parameters["axis"]], node.compute))
    else:
        node.define(node.outputs[0], lambda at: formula.compute(*(node.read(x, at) for x in node.inputs), **parameters))


def _is_exact_on_integers(attrs: Mapping[str, Any]) -> bool:
    return FORMULAS[attrs["mode"]].on_integers and all(float(attrs.get(key, 0)).is_integer() for key in _CLIPS)


def _prelu_shape(node: Shapes) -> list[Dims]:
    x, weight = node.inputs[-2:]
    if len(x) > 5:
        node.fail(f"{node.show(-2)} must have 1 to 5 dimensions")
    if weight not in ((1,), x[1:2]):
        node.fail(f"{node.show(-1)} must be [1], or hold one weight for each channel of {node.show(-2)}")
    node.require_same(0, -2)
    return [x, weight]


def _slope(node: Lowering, weight: Value, at: tuple[Index, ...]) -> Expr:
    return node.read(weight, at[1:2])


def _lower_prelu(node: Lowering) -> None:
    x, weight = node.inputs
    node.define(
        node.outputs[0],
        lambda at: select(node.read(x, at) > 0, node.read(x, at), node.read(x, at) * _slope(node, weight, at)),
    )


def _lower_prelu_backward(node: Lowering) -> None:
    (dy, x, weight), (dx, dweight) = node.inputs, node.outputs
    node.define(dx, lambda at: node.read(dy, at) * select(node.read(x, at) > 0, 1, _slope(node, weight, at)))
    term = select(node.read(x, x.coords) > 0, 0, node.read(dy, x.coords) * node.read(x, x.coords))
    axes = [axis for axis in range(len(x.dims)) if axis != 1 or weight.dims[0] == 1]
    (sums,) = node.reduce(x, axes, combiners.sums(node.compute), [term])
    node.define(dweight, lambda at: node.read(sums, [at[0]] * len(x.dims)))


def _link_prelu(links: Links) -> None:
    links.broadcast([*links.inputs[:-1], links.outputs[0]])
    for tensor in (links.inputs[-1], *links.outputs[1:]):
        links.fix(tensor)
    links.fix(links.inputs[0], [1])


OPERATIONS = {
    "pointwise": Operation(_shape, _lower, layout_from=None, is_exact_on_integers=_is_exact_on_integers),
    "prelu": Operation(_prelu_shape, _lower_prelu, _link_prelu, is_exact_on_integers=never),
    "prelu_backward": Operation(_prelu_shape, _lower_prelu_backward, _link_prelu, 1, never),
}
