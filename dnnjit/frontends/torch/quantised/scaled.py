"""Products of two quantised operands."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from dnnjit._dtypes import DataType, to_data_type
from dnnjit.frontends.shared import layers
from dnnjit.frontends.shared.scales import untiled
from dnnjit.frontends.torch.translation import Translation, refuse, rule
from dnnjit.graph.tensor import Tensor

_DEEP_BLOCK = 128
_RECIPES = {0: 0, 1: 0, 2: 16, 3: 32}  # torch's ScalingType, and its block along K or 0 for all of it


@rule("view.dtype", integers=True, promotes=False, any_size=True)
def _reinterpreted(t: Translation, x: Tensor, _: Any) -> Any:
    return t.graph.reinterpret(x, t.result.dtype)


def _rows(t: Translation, x: Tensor, at: int) -> Tensor:
    """An operand's codes, with K last."""
    x = t.transpose(x, [1, 0]).set_data_type(x.get_data_type()) if at else x
    is_packed = t.sizes[t.node.args[at]].dtype is torch.float4_e2m1fn_x2
    return t.graph.reinterpret(x, DataType.FP4_E2M1) if is_packed else x


def _in_small_blocks(t: Translation, codes: Tensor, scales: Tensor, block: int, is_tiled: bool) -> Any:
    t.specialize()
    rows, depth = codes.get_dim()
    dims = [rows, -(-depth // block)]
    scales = untiled(t.graph, scales, 1, *dims) if is_tiled else scales
    return t.block_scale_dequantize(codes, t.reshaped(scales, dims), [1, block])


def _dequantised(t: Translation, x: Tensor, scales: Tensor, at: int) -> Any:
    """By the scales' type and shape, as torch tells them apart."""
    codes, dtype = _rows(t, x, at), scales.get_data_type()
    if dtype.is_tiny:
        return _in_small_blocks(t, codes, scales, 32 if dtype is DataType.FP8_E8M0 else 16, not torch.version.hip)
    if math.prod(scales.get_dim()) == 1:
        return t.block_scale_dequantize(codes, t.reshaped(scales, [1]), [1])
    scales = t.transpose(scales, [1, 0]) if at else scales
    blocks = [1 if count in (1, size) else _DEEP_BLOCK for count, size in zip(scales.get_dim(), codes.get_dim())]
    if blocks[0] > 1 and not at:
        t.specialize()
    return t.block_scale_dequantize(codes, scales, blocks)


@rule("_scaled_mm", integers=True, promotes=False, any_size=True)
def _scaled_product(t: Translation, a: Tensor, b: Tensor, a_scales: Tensor, b_scales: Tensor, *rest: Any) -> Any:
    bias, divisor, *_ = rest
    dtype = to_data_type(t.result.dtype)
    if divisor and dtype.is_tiny and t.is_gpu:
        refuse("scale_result divides on the CPU, and a GPU's library may multiply by it")
    y = layers.matmul(t, _dequantised(t, a, a_scales, 0), t.transpose(_dequantised(t, b, b_scales, 1), [1, 0]))
    y = t.add(y, bias) if bias else y
    return t.cast(t.div(y, divisor) if divisor and dtype.is_tiny else y, dtype)


def _by_recipes(t: Translation, x: Tensor, at: int, scales: Sequence[Tensor], *settings: Sequence[int]) -> Any:
    recipes, swizzles = settings
    if not set(recipes) <= _RECIPES.keys() or any(_RECIPES[each] for each in recipes[1:]):
        refuse("its scales are by blocks of 128")
    if block := _RECIPES[recipes[0]]:
        return _in_small_blocks(t, _rows(t, x, at), scales[0], block, any(swizzles[:1]))
    return _dequantised(t, x, scales[0], at)


def _product_by_recipes(t: Translation, a: Tensor, b: Tensor, *rest: Any) -> Any:
    bias, _, axes, _ = rest[6:]
    if list(axes) not in ([], [1, 0]):
        refuse("it sums along other axes")
    y = layers.matmul(t, _by_recipes(t, a, 0, *rest[:3]), t.transpose(_by_recipes(t, b, 1, *rest[3:6]), [1, 0]))
    for factor in (*rest[0][1:], *rest[3][1:]):  # NVFP4's second level
        y = t.mul(y, t.reshaped(factor, [1]))
    return t.cast(t.add(y, bias) if bias else y, to_data_type(t.result.dtype))


if hasattr(torch.ops.aten, "_scaled_mm_v2"):
    rule("_scaled_mm_v2", integers=True, promotes=False, any_size=True)(_product_by_recipes)
