"""Rules for ATen's common pointwise operators and views."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from dnnjit._dtypes import DataType, to_data_type
from dnnjit.frontends.shared import layers
from dnnjit.frontends.shared.composer import Ints
from dnnjit.frontends.torch.naming import TO_THE_END, bounds
from dnnjit.frontends.torch.sizes import Varying
from dnnjit.frontends.torch.translation import Translation, refuse, rule
from dnnjit.graph.tensor import Tensor

_VECTOR_LOOP_BYTES = 64


def pointwise(names: str, formula: Callable[..., Any], integers: bool = False) -> None:
    """`formula` takes the translation and then the operator's arguments."""

    @rule(*names.split(), integers=integers, any_size=True)
    def translate(t: Translation, *arguments: Any) -> Tensor:
        return t.laid_out(formula(t, *map(t.operand, arguments)), t.result.dims, *arguments)


def same(names: str, method: str, integers: bool = False) -> None:
    pointwise(names, lambda g, *arguments: g.apply(method, *arguments), integers)


def _elu(g: Any, x: Any, alpha: float, scale: float, input_scale: float) -> Any:
    if input_scale != 1:
        return g.scaled(g.binary_select(x, g.mul(g.expm1(g.mul(x, input_scale)), alpha), g.cmp_gt(x, 0)), scale)
    return g.scaled(g.elu(x, alpha), scale)


def _leaky_relu(g: Any, x: Any, slope: float) -> Any:
    return g.leaky_relu(x, slope) if slope else g.binary_select(x, g.mul(x, 0), g.cmp_gt(x, 0))  # 0 times -inf is NaN


def _is_linear(g: Any, x: Any, beta: float, threshold: float) -> Any:
    return g.cmp_gt(g.scaled(x, beta), threshold)


for _name in ("cos", "erf", "exp", "log", "log1p", "reciprocal", "rsqrt", "sin", "sqrt"):
    same(_name, _name)
for _name in ("tan", "sigmoid", "tanh", "hardsigmoid", "hardswish"):
    same(_name, _name)
for _name in ("abs", "ceil", "floor", "neg", "relu", "logical_and", "logical_or", "logical_not"):
    same(_name, _name, integers=True)
for _name, _method in {"eq": "eq", "ne": "neq", "gt": "gt", "ge": "ge", "lt": "lt", "le": "le"}.items():
    same(f"{_name}.Tensor {_name}.Scalar", f"cmp_{_method}", integers=True)
same("mul.Tensor mul.Scalar", "mul", integers=True)
same("div.Tensor div.Scalar true_divide.Tensor", "div")
same("maximum", "max", integers=True)
same("minimum", "min", integers=True)
same("silu", "swish")
same("silu_backward", "swish_backward")
pointwise("leaky_relu", _leaky_relu)
pointwise("add.Tensor add.Scalar", lambda g, a, b, alpha: g.add(a, g.scaled(b, alpha)), integers=True)
pointwise("sub.Tensor sub.Scalar", lambda g, a, b, alpha: g.sub(a, g.scaled(b, alpha)), integers=True)
pointwise("rsub.Tensor rsub.Scalar", lambda g, a, b, alpha: g.sub(b, g.scaled(a, alpha)), integers=True)
pointwise("addcmul", lambda g, c, a, b, factor: g.add(c, g.mul(g.scaled(a, factor), b)), integers=True)
pointwise("addcdiv", lambda g, c, a, b, factor: g.add(c, g.div(g.scaled(a, factor), b)))
pointwise("where.self", lambda g, mask, a, b: g.binary_select(a, b, mask), integers=True)
pointwise(
    "masked_fill.Scalar masked_fill.Tensor", lambda g, x, mask, value: g.binary_select(value, x, mask), integers=True
)
pointwise("clamp clamp.Tensor hardtanh", Translation.clamped, integers=True)
pointwise("clamp_min clamp_min.Tensor", lambda g, x, least: g.max(x, least), integers=True)
pointwise("clamp_max clamp_max.Tensor", lambda g, x, most: g.min(x, most), integers=True)
pointwise("elu", _elu)
pointwise("gelu", lambda g, x, form: (g.gelu if form == "none" else g.gelu_approx_tanh)(x))
pointwise(
    "gelu_backward", lambda g, dy, x, form: (g.gelu_backward if form == "none" else g.gelu_approx_tanh_backward)(dy, x)
)
pointwise("softplus", lambda g, x, beta, top: g.binary_select(x, g.softplus(x, beta), _is_linear(g, x, beta, top)))
pointwise(
    "softplus_backward",
    lambda g, dy, x, beta, top: g.binary_select(dy, g.softplus_backward(dy, x, beta), _is_linear(g, x, beta, top)),
)
# A flat part stops even an infinite gradient, and NaN fails every comparison: so these choose just as eager code does.
pointwise("threshold_backward", lambda g, dy, x, threshold: g.binary_select(0, dy, g.cmp_le(x, threshold)))
pointwise("leaky_relu_backward", lambda g, dy, x, slope, _: g.binary_select(dy, g.mul(dy, slope), g.cmp_gt(x, 0)))
pointwise("hardsigmoid_backward", lambda g, dy, x: g.binary_select(g.mul(dy, 1 / 6), 0, g.cmp_lt(g.abs(x), 3)))
# These two are given the forward result, where dnnjit's own take the forward input.
pointwise("sigmoid_backward", lambda g, dy, y: g.mul(dy, g.mul(y, g.sub(1, y))))
pointwise("tanh_backward", lambda g, dy, y: g.mul(dy, g.sub(1, g.mul(y, y))))


def _either(t: Translation, x: Tensor, edge: float, below: Any, above: Any, *, is_open: bool = False) -> Any:
    """`below` where x is under the edge, or on it unless `is_open`, and else `above`.

    Eager's kernels for these gradients disagree about NaN. It counts as above on GPUs and in the CPU's scalar loop, and
    as below in the vector loop, which takes all but the last few elements of a tensor that is large enough.
    """
    if t.is_gpu or math.prod(t.result.dims) * t.result.dtype.itemsize < _VECTOR_LOOP_BYTES:
        return t.binary_select(below, above, (t.cmp_lt if is_open else t.cmp_le)(x, edge))
    return t.binary_select(above, below, (t.cmp_ge if is_open else t.cmp_gt)(x, edge))


def _hardswish_backward(t: Translation, dy: Tensor, x: Tensor) -> Any:
    ramp = t.binary_select(0, t.mul(dy, t.add(t.mul(x, 1 / 3), 0.5)), t.cmp_le(x, -3))
    return _either(t, x, 3, ramp, dy, is_open=True)


pointwise("hardtanh_backward", lambda g, dy, x, a, b: _either(g, x, a, 0, g.binary_select(0, dy, g.cmp_ge(x, b))))
pointwise("hardswish_backward", _hardswish_backward)


@rule("elu_backward")
def _elu_backward(t: Translation, dy: Tensor, alpha: float, scale: float, input_scale: float, *rest: Any) -> Tensor:
    is_result, x = rest
    slope = t.add(x, alpha * scale) if is_result else t.scaled(t.exp(t.scaled(x, input_scale)), alpha * scale)
    slope = t.scaled(slope, input_scale)
    return t.laid_out(t.mul(dy, _either(t, x, 0, slope, scale)), t.result.dims, dy, x)


@rule(
    "clone", "_to_copy", "prims::convert_element_type", "lift_fresh_copy", integers=True, promotes=False, any_size=True
)
def _copy(t: Translation, x: Tensor, *_: Any) -> Tensor:
    x = x if t.compute.is_float or not x.get_data_type().is_float else t.cast(x, DataType.INT64)
    if (dtype := to_data_type(t.result.dtype)).is_tiny:
        x = t.overflowing(x, dtype)
    return t.laid_out(t.cmp_neq(x, 0) if t.result.dtype is torch.bool else t.identity(x), t.result.dims, x)


def _constant(names: str, value: Callable[..., Any]) -> None:
    @rule(*names.split(), integers=True, promotes=False, any_size=True)
    def translate(t: Translation, *arguments: Any) -> Tensor:
        return t.broadcast(value(*arguments), t.result.dims)


_constant("empty.memory_format empty_like empty_strided empty_permuted new_empty new_empty_strided", lambda *_: 0)
_constant("zeros zeros_like new_zeros", lambda *_: 0)
_constant("ones ones_like new_ones", lambda *_: 1)
_constant("scalar_tensor", lambda value, *_: value)
_constant("full full_like fill.Scalar", lambda _, value, *__: value)
_constant("new_full", lambda _, __, value, *___: value)


def _range(t: Translation, start: Any, step: Any) -> Any:
    g = t.counting()
    if not all(isinstance(x, int) for x in (start, step)):
        g.compute = t.compute if t.is_gpu else DataType.DOUBLE
    steps, first = g.scaled(g.gen_index(0, 0).set_dim(t.result.dims), t.operand(step)), t.operand(start)
    return steps if first == 0 else g.add(steps, first)


rule("arange", integers=True, promotes=False, any_size=True)(lambda t, *_: _range(t, 0, 1))
rule("arange.start", integers=True, promotes=False, any_size=True)(lambda t, start, *_: _range(t, start, 1))
rule("arange.start_step", integers=True, promotes=False, any_size=True)(
    lambda t, start, _, step, *__: _range(t, start, step)
)


def _triangle(name: str, comparison: str) -> None:
    @rule(name, integers=True, any_size=True)
    def translate(t: Translation, x: Tensor, diagonal: int) -> Any:
        g = t.counting()
        rows, columns = (g.gen_index(0, axis).set_dim(t.result.dims[-2:]) for axis in (0, 1))
        is_kept = g.apply(comparison, g.sub(columns, rows), t.operand(diagonal)).set_data_type(DataType.BOOLEAN)
        return t.logical_and(is_kept, x) if t.result.dtype is torch.bool else t.where(is_kept, x, 0)


_triangle("tril", "cmp_le")
_triangle("triu", "cmp_ge")


@rule(
    "view",
    "_unsafe_view",
    "unsqueeze",
    "squeeze",
    "squeeze.dim",
    "squeeze.dims",
    "alias",
    "detach",
    integers=True,
    any_size=True,
)
def _reshape(t: Translation, x: Tensor, *_: Any) -> Tensor:
    return t.reshaped(x, t.result.dims)


@rule("expand", integers=True, any_size=True)
def _expand(t: Translation, x: Tensor, *_: Any) -> Tensor:
    return x if x.get_dim() == list(t.result.dims) else t.broadcast(x, t.result.dims)


@rule("permute", integers=True, any_size=True)
def _permute(t: Translation, x: Tensor, axes: Ints) -> Any:
    return t.transpose(x, [axis % len(axes) for axis in axes]) if len(axes) > 1 else x


@rule("t", "transpose.int", integers=True, any_size=True)
def _transpose(t: Translation, x: Tensor, first: int = 0, second: int = -1) -> Any:
    axes = list(range(len(x.get_dim())))
    axes[first], axes[second] = axes[second], axes[first]
    return _permute(t, x, axes)


rule("slice.Tensor", integers=True, any_size=True)(Translation.sliced)
rule("repeat", integers=True, any_size=True)(layers.repeated)


def _after(index: int) -> int:
    return index + 1 or TO_THE_END


@rule("select.int", integers=True, any_size=True)
def _select(t: Translation, x: Tensor, axis: int, index: int) -> Tensor:
    return t.reshaped(t.sliced(x, axis, index, Varying.derived(_after, index)), t.result.dims)


@rule("split.Tensor", "split_with_sizes", integers=True, any_size=True)
def _split(t: Translation, x: Tensor, _: Any, axis: int) -> list[Tensor]:
    ends = itertools.accumulate((dims[axis] for dims in t.sizes.with_formulas(t.node)), initial=0)
    return [t.sliced(x, axis, start, stop) for start, stop in itertools.pairwise(ends)]


@rule("unbind.int", integers=True, any_size=True)
def _unbind(t: Translation, x: Tensor, axis: int) -> list[Tensor]:
    return [t.sliced(x, axis, at, at + 1) for at in range(len(t.result))]


@rule("cat", integers=True, any_size=True)
def _cat(t: Translation, parts: Sequence[Tensor], axis: int) -> Tensor:
    return t.laid_out(t.concatenate(list(parts), axis), t.result.dims, *parts)


@rule("constant_pad_nd", integers=True, any_size=True)
def _pad(t: Translation, x: Tensor, padding: Ints, value: float) -> Tensor:
    axes = reversed(range(len(t.result.dims)))
    if any(isinstance(width, Varying) for width in padding):  # whether it adds or removes may change
        t.specialize()
    return layers.padded(t, x, dict(zip(axes, zip(padding[::2], padding[1::2]))), t.operand(value))


@rule("slice_backward")
def _slice_backward(t: Translation, dy: Tensor, dims: Ints, axis: int, start: int, stop: int, step: int) -> Tensor:
    if step != 1:
        refuse("its step is not 1")
    first, end = bounds(dims[axis], start, stop)
    return layers.padded(t, dy, {axis % len(dims): (first, dims[axis] - end)}, 0)


@rule("select_backward")
def _select_backward(t: Translation, dy: Tensor, dims: Ints, axis: int, index: int) -> Any:
    kept = [1 if at == axis % len(dims) else size for at, size in enumerate(dims)]
    return _slice_backward(
        t, t.declare(t.reshaped(dy, kept), kept), dims, axis, index, Varying.derived(_after, index), 1
    )
