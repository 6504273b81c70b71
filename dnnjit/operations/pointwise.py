"""The pointwise modes. One line gives a mode its formula, gradient, method and member of `pointwise_mode`."""

from __future__ import annotations

import enum
import math
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, Unpack

from dnnjit._dtypes import DataType
from dnnjit._errors import GraphError
from dnnjit.ir import scalar
from dnnjit.ir.scalar import Expr, apply, select
from dnnjit.operations.arguments import Named, choice
from dnnjit.operations.entry import Entries, Options, T
from dnnjit.operations.formulas import (
    FORMULAS,
    POINTWISE,
    add_pointwise,
    backward,
    binary,
    comparison,
    mode,
    numbered,
    unary,
)
from dnnjit.operations.gradients.curvatures import GELU_CUBIC, SQRT_2_OVER_PI


def _truth(x: Expr) -> Expr:
    return scalar.cast(x, DataType.BOOLEAN)


def _primitive(name: str) -> Callable[[Expr], Expr]:
    return lambda x: apply(name, x)


def _magnitude(x: Expr) -> Expr:
    return apply("abs", x) if x.dtype.is_float else select(x < 0, -x, x)


def _rounding(name: str) -> Callable[[Expr], Expr]:
    return lambda x: apply(name, x) if x.dtype.is_float else x


def _dividing(name: str) -> Callable[[Expr, Expr], Expr]:
    def compute(a: Expr, b: Expr) -> Expr:
        if a.dtype.is_float:
            return apply(name, a, b)
        # The processor traps on a zero divisor, and on the least integer over -1.
        by_zero, by_minus_one = apply("eq", b, 0), apply("eq", b, -1)
        result = apply(name, a, select(by_zero | by_minus_one, 1, b))
        return select(by_zero, 0, select(by_minus_one, -result, result))

    return compute


def _on_bits(name: str) -> Callable[[Expr, Expr], Expr]:
    def compute(a: Expr, b: Expr) -> Expr:
        whole = DataType.INT64 if a.dtype.is_float else a.dtype
        return scalar.cast(apply(name, scalar.cast(a, whole), scalar.cast(b, whole)), a.dtype)

    return compute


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
    return _sigmoid(x * (2 * SQRT_2_OVER_PI + x * x * (2 * SQRT_2_OVER_PI * GELU_CUBIC)))  # (1 + tanh u) / 2


def _gelu_tanh_backward(dy: Expr, x: Expr) -> Expr:
    gate = _gelu_tanh_gate(x)
    bend = gate * (1 - gate) * x  # first, because it is 0 wherever a power of x would overflow
    return dy * (gate + bend * (2 * SQRT_2_OVER_PI) + bend * x * (x * (6 * SQRT_2_OVER_PI * GELU_CUBIC)))


def _softplus(x: Expr, beta: float = 1) -> Expr:
    z = x * beta
    return select(z < 0, 0, x) + apply("log1p", apply("exp", -apply("abs", z))) / beta


def _swish_backward(dy: Expr, x: Expr, beta: float = 1) -> Expr:
    gate = _sigmoid(x * beta)
    return dy * (gate + gate * (1 - gate) * x * beta)


def _hardsigmoid(x: Expr) -> Expr:
    return _relu(x + 3, upper_clip=6) * (1 / 6)


def _gelu_backward(dy: Expr, x: Expr) -> Expr:
    return dy * (_normal_cdf(x) + x * apply("exp", x * x * -0.5) * (SQRT_2_OVER_PI / 2))


def _hardsigmoid_backward(dy: Expr, x: Expr) -> Expr:
    return dy * select((x > -3) & (x < 3), scalar.const(1 / 6, x.dtype), 0)


def _hardswish_backward(dy: Expr, x: Expr) -> Expr:
    return dy * select(x <= -3, 0, select(x >= 3, 1, x * (1 / 3) + 0.5))


def _power(a: Expr, b: Expr) -> Expr:
    return a * a if b is scalar.const(2, b.dtype) else apply("pow", a, b)


def sign(g: Any, x: Any) -> Any:
    return g.sub(g.cmp_gt(x, 0), g.cmp_lt(x, 0))


def _erf_gradient(g: Any, dy: Any, x: Any) -> Any:
    return g.mul(dy, g.mul(g.exp(g.neg(g.mul(x, x))), 2 / math.sqrt(math.pi)))


def _angle_gradients(g: Any, dy: Any, a: Any, b: Any) -> tuple[Any, Any]:
    share = g.div(dy, g.add_square(g.mul(a, a), b))
    return g.mul(share, b), g.neg(g.mul(share, a))


def _quotient_gradients(g: Any, dy: Any, a: Any, b: Any) -> tuple[Any, Any]:
    return g.div(dy, b), g.neg(g.mul(g.div(dy, b), g.div(a, b)))


def _remainder_gradients(g: Any, dy: Any, a: Any, b: Any) -> tuple[Any, Any]:
    return dy, g.mul(dy, g.div(g.sub(g.mod(a, b), a), b))


def _power_gradients(g: Any, dy: Any, a: Any, b: Any) -> tuple[Any, Any]:
    """A power of 0, and 0 to a power, are constant."""
    if (power := b._declared.value) in (2, 3):  # the commonest, which need no call of pow
        return g.mul(dy, g.mul(a if power == 2 else g.mul(a, a), power)), None
    by_base, by_exponent = g.mul(b, g.pow(a, g.sub(b, 1))), g.mul(g.pow(a, b), g.log(a))
    return g.binary_select(g.mul(dy, by_base), 0, b), g.binary_select(g.mul(dy, by_exponent), 0, a)


def _greater_gradients(g: Any, dy: Any, a: Any, b: Any) -> tuple[Any, Any]:
    """A tie gives each a half."""
    first = g.mul(dy, g.mul(g.add(g.cmp_gt(a, b), g.cmp_ge(a, b)), 0.5))
    return first, g.sub(dy, first)


_exact = partial(mode, on_integers=True)
_stepwise = partial(_exact, gradient=lambda *_: ())  # its gradient is zero wherever it has one


class Pointwise(Entries[T]):
    @POINTWISE
    def pointwise(
        self,
        *inputs: T | float,
        mode: PointwiseMode | str,
        negative_slope: float | None = None,
        lower_clip: float | None = None,
        upper_clip: float | None = None,
        swish_beta: float | None = None,
        elu_alpha: float | None = None,
        softplus_beta: float | None = None,
        axis: int | None = None,
        **options: Unpack[Options],
    ) -> T:
        """The general form. It ignores the parameters of other modes, and a unary mode ignores a second input."""
        arity = FORMULAS[name := choice(PointwiseMode, mode).name].arity
        if len(inputs) != arity and (arity, len(inputs)) != (1, 2):
            raise GraphError(f"the pointwise mode {name} takes {arity} inputs, not {len(inputs)}")
        given = {"negative_slope": negative_slope, "lower_clip": lower_clip, "upper_clip": upper_clip, "axis": axis}
        given |= {"swish_beta": swish_beta, "elu_alpha": elu_alpha, "softplus_beta": softplus_beta}
        return add_pointwise(self, inputs[:arity], {**options, "mode": name}, **given)

    def bias(self, input: T, bias: T | float, **options: Unpack[Options]) -> T:
        return add_pointwise(self, [input, bias], dict(mode="ADD", **options), is_parameter=True)

    def scale(self, input: T, scale: T | float, **options: Unpack[Options]) -> T:
        return add_pointwise(self, [input, scale], dict(mode="MUL", **options), is_parameter=True)

    cos = mode("COS", _primitive("cos"), lambda g, dy, x: g.neg(g.mul(dy, g.sin(x))))(unary)
    erf = mode("ERF", _primitive("erf"), _erf_gradient)(unary)
    exp = mode("EXP", _primitive("exp"), lambda g, dy, x: g.mul(dy, g.exp(x)))(unary)
    erfc = mode("ERFC", _primitive("erfc"), lambda g, dy, x: _erf_gradient(g, g.neg(dy), x))(unary)
    expm1 = mode("EXPM1", _primitive("expm1"), lambda g, dy, x: g.mul(dy, g.exp(x)))(unary)
    log2 = mode("LOG2", _primitive("log2"), lambda g, dy, x: g.div(dy, g.mul(x, math.log(2))))(unary)
    log10 = mode("LOG10", _primitive("log10"), lambda g, dy, x: g.div(dy, g.mul(x, math.log(10))))(unary)
    log = mode("LOG", _primitive("log"), lambda g, dy, x: g.div(dy, x))(unary)
    log1p = mode("LOG1P", _primitive("log1p"), lambda g, dy, x: g.div(dy, g.add(x, 1)))(unary)
    rsqrt = mode("RSQRT", _primitive("rsqrt"), lambda g, dy, x: g.mul(dy, g.div(g.rsqrt(x), g.mul(x, -2))))(unary)
    sin = mode("SIN", _primitive("sin"), lambda g, dy, x: g.mul(dy, g.cos(x)))(unary)
    sqrt = mode("SQRT", _primitive("sqrt"), lambda g, dy, x: g.mul(dy, g.mul(g.rsqrt(x), 0.5)))(unary)
    tan = mode("TAN", _primitive("tan"), lambda g, dy, x: g.mul(dy, g.add_square(1, g.tan(x))))(unary)
    abs = _exact("ABS", _magnitude, lambda g, dy, x: g.mul(dy, sign(g, x)))(unary)
    ceil = _stepwise("CEIL", _rounding("ceil"))(unary)
    floor = _stepwise("FLOOR", _rounding("floor"))(unary)
    round = _stepwise("ROUND", _rounding("rint"))(unary)
    identity = _exact("IDENTITY", lambda x: x, lambda g, dy, x: dy)(unary)

    @_stepwise("GEN_INDEX", lambda x, axis=0: x)
    def gen_index(self, input: T, axis: int, **options: Unpack[Options]) -> T:
        return add_pointwise(self, [input], options, axis=axis)

    neg = _exact("NEG", lambda x: -x, lambda g, dy, x: g.neg(dy))(unary)
    reciprocal = mode("RECIPROCAL", lambda x: 1 / x, lambda g, dy, x: _quotient_gradients(g, dy, 1, x)[1])(unary)
    add = _exact("ADD", lambda a, b: a + b, lambda g, dy, a, b: (dy, dy))(binary)
    add_square = _exact("ADD_SQUARE", lambda a, b: a + b * b, lambda g, dy, a, b: (dy, g.mul(dy, g.mul(b, 2))))(binary)
    sub = _exact("SUB", lambda a, b: a - b, lambda g, dy, a, b: (dy, g.neg(dy)))(binary)
    mul = _exact("MUL", lambda a, b: a * b, lambda g, dy, a, b: (g.mul(dy, b), g.mul(dy, a)))(binary)
    div = _exact("DIV", _dividing("div"), _quotient_gradients)(binary)
    mod = _exact("MOD", _dividing("mod"), _remainder_gradients)(numbered)
    pow = mode("POW", _power, _power_gradients)(numbered)
    atan2 = mode("ATAN2", lambda a, b: apply("atan2", a, b), _angle_gradients)(binary)
    bitwise_and = _stepwise("BITWISE_AND", _on_bits("and"))(binary)
    bitwise_or = _stepwise("BITWISE_OR", _on_bits("or"))(binary)
    bitwise_xor = _stepwise("BITWISE_XOR", _on_bits("xor"))(binary)
    left_shift = _stepwise("LEFT_SHIFT", _on_bits("shift_left"))(binary)
    right_shift = _stepwise("RIGHT_SHIFT", _on_bits("shift_right"))(binary)
    max = _exact("MAX", scalar.maximum, _greater_gradients)(numbered)
    min = _exact("MIN", scalar.minimum, lambda g, dy, a, b: _greater_gradients(g, dy, b, a))(numbered)
    cmp_eq = _stepwise("CMP_EQ", lambda a, b: apply("eq", a, b))(comparison)
    cmp_neq = _stepwise("CMP_NEQ", lambda a, b: apply("ne", a, b))(comparison)
    cmp_gt = _stepwise("CMP_GT", lambda a, b: a > b)(comparison)
    cmp_ge = _stepwise("CMP_GE", lambda a, b: a >= b)(comparison)
    cmp_lt = _stepwise("CMP_LT", lambda a, b: a < b)(comparison)
    cmp_le = _stepwise("CMP_LE", lambda a, b: a <= b)(comparison)
    logical_and = _stepwise("LOGICAL_AND", lambda a, b: _truth(a) & _truth(b))(binary)
    logical_or = _stepwise("LOGICAL_OR", lambda a, b: _truth(a) | _truth(b))(binary)
    logical_not = _stepwise("LOGICAL_NOT", lambda x: apply("eq", x, 0))(unary)

    @_exact(
        "BINARY_SELECT",
        lambda a, b, mask: select(_truth(mask), a, b),
        lambda g, dy, a, b, mask: (g.binary_select(dy, 0, mask), g.binary_select(0, dy, mask)),
    )
    def binary_select(self, input0: T | float, input1: T | float, mask: T | float, **options: Unpack[Options]) -> T:
        return add_pointwise(self, [input0, input1, mask], options)

    def where(self, condition: T | float, a: T | float, b: T | float, **options: Unpack[Options]) -> T:
        """a where the condition holds and b elsewhere: `binary_select`, in the order of NumPy and torch."""
        return self.binary_select(a, b, condition, **options)

    @_exact("RELU_FWD", _relu)
    def relu(
        self,
        input: T | float,
        negative_slope: float | None = None,
        lower_clip: float | None = None,
        upper_clip: float | None = None,
        **options: Unpack[Options],
    ) -> T:
        clips = {"lower_clip": lower_clip, "upper_clip": upper_clip}
        return add_pointwise(self, [input], options, negative_slope=negative_slope, **clips)

    @_exact("RELU_BWD", _relu_backward)
    def relu_backward(
        self,
        loss: T | float,
        input: T | float,
        negative_slope: float | None = None,
        lower_clip: float | None = None,
        upper_clip: float | None = None,
        **options: Unpack[Options],
    ) -> T:
        clips = {"lower_clip": lower_clip, "upper_clip": upper_clip}
        return add_pointwise(self, [loss, input], options, negative_slope=negative_slope, **clips)

    def leaky_relu(self, input: T | float, negative_slope: float = 0.01, **options: Unpack[Options]) -> T:
        return self.relu(input, negative_slope, **options)

    def leaky_relu_backward(
        self, loss: T | float, input: T | float, negative_slope: float = 0.01, **options: Unpack[Options]
    ) -> T:
        return self.relu_backward(loss, input, negative_slope, **options)

    @mode("ELU_FWD", lambda x, alpha=1: select(x > 0, x, apply("expm1", x) * alpha))
    def elu(self, input: T | float, elu_alpha: float | None = None, **options: Unpack[Options]) -> T:
        return add_pointwise(self, [input], options, elu_alpha=elu_alpha)

    @mode("ELU_BWD", lambda dy, x, alpha=1: dy * select(x > 0, 1, apply("exp", x) * alpha))
    def elu_backward(
        self, loss: T | float, input: T | float, elu_alpha: float | None = None, **options: Unpack[Options]
    ) -> T:
        return add_pointwise(self, [loss, input], options, elu_alpha=elu_alpha)

    gelu = mode("GELU_FWD", lambda x: x * _normal_cdf(x))(unary)
    gelu_backward = mode("GELU_BWD", _gelu_backward)(backward)
    gelu_approx_tanh = mode("GELU_APPROX_TANH_FWD", lambda x: x * _gelu_tanh_gate(x))(unary)
    gelu_approx_tanh_backward = mode("GELU_APPROX_TANH_BWD", _gelu_tanh_backward)(backward)
    hardsigmoid = mode("HARDSIGMOID_FWD", _hardsigmoid)(unary)
    hardsigmoid_backward = mode("HARDSIGMOID_BWD", _hardsigmoid_backward)(backward)
    hardswish = mode("HARDSWISH_FWD", lambda x: x * _hardsigmoid(x))(unary)
    hardswish_backward = mode("HARDSWISH_BWD", _hardswish_backward)(backward)
    sigmoid = mode("SIGMOID_FWD", _sigmoid)(unary)
    sigmoid_backward = mode("SIGMOID_BWD", lambda dy, x: dy * _sigmoid(x) * (1 - _sigmoid(x)))(backward)

    @mode("SOFTPLUS_FWD", _softplus)
    def softplus(self, input: T | float, softplus_beta: float | None = None, **options: Unpack[Options]) -> T:
        return add_pointwise(self, [input], options, softplus_beta=softplus_beta)

    @mode("SOFTPLUS_BWD", lambda dy, x, beta=1: dy * _sigmoid(x * beta))
    def softplus_backward(
        self, loss: T | float, input: T | float, softplus_beta: float | None = None, **options: Unpack[Options]
    ) -> T:
        return add_pointwise(self, [loss, input], options, softplus_beta=softplus_beta)

    @mode("SWISH_FWD", lambda x, beta=1: x * _sigmoid(x * beta))
    def swish(self, input: T | float, swish_beta: float | None = None, **options: Unpack[Options]) -> T:
        return add_pointwise(self, [input], options, swish_beta=swish_beta)

    @mode("SWISH_BWD", _swish_backward)
    def swish_backward(
        self, loss: T | float, input: T | float, swish_beta: float | None = None, **options: Unpack[Options]
    ) -> T:
        return add_pointwise(self, [loss, input], options, swish_beta=swish_beta)

    tanh = mode("TANH_FWD", _primitive("tanh"))(unary)
    tanh_backward = mode("TANH_BWD", lambda dy, x: dy * (1 - apply("tanh", x) * apply("tanh", x)))(backward)


if TYPE_CHECKING:

    class _WithAnyMember(enum.EnumType):
        def __getattr__(cls, name: str) -> PointwiseMode: ...

    class PointwiseMode(Named, metaclass=_WithAnyMember): ...

else:
    PointwiseMode = Named("PointwiseMode", sorted(FORMULAS))
