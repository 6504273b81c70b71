"""Quantised operators. A product decodes its weights in registers, and a convolution's become floats once."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from dnnjit._errors import GraphError, NotSupportedError
from dnnjit.frontends.onnx.algebra.arrays import (
    along,
    axis_in,
    joined,
    matmul,
    part,
    reduced,
    repeated,
    reshaped,
    total,
    transposed,
    unsqueezed,
)
from dnnjit.frontends.onnx.algebra.sizes import is_same
from dnnjit.frontends.onnx.algebra.types import FLOAT, INT8, INT32, UINT8, Type, from_code, is_float, limits
from dnnjit.frontends.onnx.algebra.values import (
    Value,
    cast,
    clamped,
    equal,
    known,
    made,
    pointwise,
    saturated,
    unknown,
    where,
    widened,
)
from dnnjit.frontends.onnx.operators.table import MICROSOFT, inputs, rule
from dnnjit.frontends.onnx.operators.windows import AUTO_PADS, GEOMETRY, convolution


def _parameter(given: Value, x: Value, axis: int = 1, block_size: int = 0) -> Value:
    """A scale or a zero point, placed to broadcast to x. None is compiled in, so that layers share their kernels."""
    given = unknown(given)
    if is_same(given.count, 1) and not block_size:
        return reshaped(given, [])
    axis = axis_in(axis, x.rank)
    return part(repeated(given, axis, block_size), axis, 0, x.dims[axis]) if block_size else along(given, axis, x.rank)


def _real(x: Value, scale: Value, zero: Value | None, *place: int) -> Value:
    scale = widened(_parameter(scale, x, *place))
    x = cast(x, scale.dtype)
    return (x - cast(_parameter(zero, x, *place), x.dtype) if zero else x) * scale


def _quantised(x: Value, scale: Value, zero: Value | None, *place: int, dtype: Type = UINT8) -> Value:
    scale, dtype = _parameter(scale, x, *place), zero.dtype if zero else dtype
    steps = pointwise("round", widened(cast(x, scale.dtype) / scale))
    steps = steps + cast(_parameter(zero, x, *place), steps.dtype) if zero else steps
    return saturated(clamped(steps, *limits(dtype)), dtype)


@rule("DequantizeLinear", MICROSOFT + "DequantizeLinear")
def _dequantize(
    x: Value, scale: Value, zero: Value | None = None, *, axis: int = 1, block_size: int = 0, output_dtype: int = 0
) -> Value:
    return cast(_real(x, scale, zero, axis, block_size), from_code(output_dtype) if output_dtype else scale.dtype)


@rule("QuantizeLinear", MICROSOFT + "QuantizeLinear", takes=("saturate",))
def _quantize(
    x: Value,
    scale: Value,
    zero: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 2,
    precision: int = 0,
    **_: Any,
) -> Value:
    scale = cast(scale, from_code(precision)) if precision else scale
    return _quantised(x, scale, zero, axis, block_size, dtype=from_code(output_dtype or 2))


@rule("DynamicQuantizeLinear")
def _dynamic_quantize(x: Value) -> list[Value]:
    lowest, highest = (
        pointwise(mode.lower(), reshaped(reduced(reduced(x, [-1][: x.rank], mode), range(x.rank), mode), []), 0)
        for mode in ("MIN", "MAX")
    )
    scale = where(equal(highest, lowest), 1, (highest - lowest) / 255)
    zero = saturated(-lowest / scale, UINT8)
    return [_quantised(x, scale, zero), scale, zero]


def _signed(x: Value, zero: Value | None) -> tuple[Value, Value | None]:
    """As int8, with a zero point that makes up for it."""
    zero = (
        unknown(cast(zero, INT32))
        if zero and not (zero.op != "input" and zero.array is not None and not zero.array.any())
        else None
    )
    if x.dtype == INT8:
        return x, zero
    if x.dtype != UINT8:
        raise GraphError(f"it takes int8 and uint8, not {x.dtype}")
    return saturated(cast(x, INT32) - 128, INT8), zero - 128 if zero else known(-128, INT32)


@rule("MatMulInteger")
def _integer_product(a: Value, b: Value, a_zero: Value | None = None, b_zero: Value | None = None) -> Value:
    """The product is of plain int8, and the zero points' terms are added after it."""
    (a, a_zero), (b, b_zero) = _signed(a, a_zero), _signed(b, b_zero)
    y = matmul(a, b)
    if a_zero:
        a_zero = unsqueezed(a_zero, -1) if a_zero.rank == 1 and a.rank > 1 else a_zero
        columns = reduced(cast(b, INT32), [max(b.rank - 2, 0)], "ADD")
        y = y - a_zero * (columns - b_zero * a.dims[-1] if b_zero else columns)
    y = y - reduced(cast(a, INT32), [-1], "ADD") * b_zero if b_zero else y
    return reshaped(y, matmul(a, b).dims)


@rule(MICROSOFT + "MatMulIntegerToFloat")
def _scaled_product(a: Value, b: Value, a_scale: Value, b_scale: Value, *given: Value | None) -> Value:
    a_zero, b_zero, bias = inputs(given, 3)
    y = cast(_integer_product(a, b, a_zero, b_zero), FLOAT) * (widened(unknown(a_scale)) * widened(unknown(b_scale)))
    return cast(total([y, bias and widened(bias)]), a_scale.dtype)


@rule(MICROSOFT + "DynamicQuantizeMatMul")
def _dynamic_product(
    x: Value, b: Value, b_scale: Value, b_zero: Value | None = None, bias: Value | None = None
) -> Value:
    a, a_scale, a_zero = _dynamic_quantize(x)
    return _scaled_product(a, b, a_scale, b_scale, a_zero, b_zero, bias)


@rule("QLinearMatMul")
def _quantised_product(
    a: Value, a_scale: Value, a_zero: Value, b: Value, b_scale: Value, b_zero: Value, *result: Value
) -> Value:
    a_scale = unsqueezed(a_scale, -1) if a_scale.rank == 1 else a_scale
    return _quantised(_scaled_product(a, b, widened(a_scale), b_scale, a_zero, b_zero), widened(result[0]), result[1])


@rule("ConvInteger", takes=(*GEOMETRY, "group"), auto_pad=AUTO_PADS)
def _integer_convolution(
    x: Value, w: Value, x_zero: Value | None = None, w_zero: Value | None = None, **attrs: Any
) -> Value:
    x, w = (
        cast(each, INT32) - cast(_parameter(zero, each, 0), INT32) if zero else cast(each, INT32)
        for each, zero in ((x, x_zero), (w, w_zero))
    )
    return convolution(x, w, **attrs)


@rule("QLinearConv", takes=(*GEOMETRY, "group"), auto_pad=AUTO_PADS)
def _quantised_convolution(x: Value, x_scale: Value, x_zero: Value, w: Value, *given: Any, **attrs: Any) -> Value:
    w_scale, w_zero, y_scale, y_zero, bias = inputs(given, 5)
    y = convolution(_real(x, x_scale, x_zero), _real(w, w_scale, w_zero, 0), **attrs)
    if bias:
        y = y + along(cast(bias, y.dtype) * unknown(x_scale) * unknown(w_scale), 1, y.rank)
    return _quantised(y, y_scale, y_zero)


def _between_quantised(function: Callable[..., Value], count: int) -> Callable[..., Value]:
    """Each of so many operands comes with its scale and zero point, and the result's follow."""

    def translate(*given: Any) -> Value:
        given = (*given, None)
        operands = [_real(*given[at : at + 3]) for at in range(0, 3 * count, 3)]
        return _quantised(function(*operands), given[3 * count], given[3 * count + 1], dtype=given[0].dtype)

    return translate


rule(MICROSOFT + "QLinearAdd")(_between_quantised(Value.__add__, 2))
rule(MICROSOFT + "QLinearMul")(_between_quantised(Value.__mul__, 2))
rule(MICROSOFT + "QLinearSigmoid")(_between_quantised(lambda x: pointwise("sigmoid", x), 1))
rule(MICROSOFT + "QLinearGlobalAveragePool", channels_last=(0,))(
    lambda *given, channels_last=0: _between_quantised(lambda x: reduced(x, range(2, x.rank), "AVG"), 1)(*given)
)


@rule(MICROSOFT + "QGemm")
def _quantised_gemm(
    a: Value,
    a_scale: Value,
    a_zero: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value,
    *given: Any,
    alpha: float = 1,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    bias, y_scale, y_zero = inputs(given, 3)
    a, b = (transposed(x, [1, 0]) if is_turned else x for x, is_turned in ((a, transA), (b, transB)))
    y = cast(total([_integer_product(a, b, a_zero, b_zero), bias]), FLOAT) * (
        unknown(a_scale) * unknown(b_scale) * alpha
    )
    return _quantised(y, y_scale, y_zero) if y_scale else y


def _unpacked(packed: Value, bits: int) -> Value:
    """Each byte of the last axis as several numbers, the low bits first."""
    words = unsqueezed(cast(packed, INT32), -1)
    parts = [pointwise("bitwise_and", pointwise("right_shift", words, at), 2**bits - 1) for at in range(0, 8, bits)]
    fields = joined(parts, words.rank - 1)
    return reshaped(fields, [*packed.dims[:-1], packed.dims[-1] * (8 // bits)])


@rule(MICROSOFT + "MatMulNBits", bits=(2, 4, 8))
def _narrow_product(
    x: Value,
    packed: Value,
    scales: Value,
    zeros: Any = None,
    groups: Any = None,
    bias: Any = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
) -> Value:
    blocks = -(-K // block_size)
    if groups:
        raise NotSupportedError("dnnjit lacks its input g_idx")
    if zeros and not is_float(zeros.dtype):
        zeros = part(_unpacked(reshaped(zeros, [N, -1]), bits), 1, 0, blocks)
    scales = reshaped(widened(scales), [N, blocks, 1])
    steps = cast(_unpacked(reshaped(packed, [N, blocks, -1]), bits), scales.dtype)
    steps = steps - (reshaped(cast(zeros, scales.dtype), scales.dims) if zeros else 2 ** (bits - 1))
    scaled = made("block_scale_dequantize", [steps, scales], steps.dims, scales.dtype, block_size=(1,))
    weights = part(reshaped(cast(scaled, x.dtype), [N, -1]), 1, 0, K)
    return total([matmul(x, transposed(weights, [1, 0])), bias])
