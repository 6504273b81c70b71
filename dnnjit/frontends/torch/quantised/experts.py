"""Grouped products, and the histogram by which a router counts each expert's tokens."""

from __future__ import annotations

import math
from typing import Any

import torch

from dnnjit._dtypes import DataType
from dnnjit.frontends.shared import layers
from dnnjit.frontends.torch.translation import Translation, refuse, rule
from dnnjit.graph.tensor import Tensor
from dnnjit.operations.experts import grouped_along_depth

_MOST_BINS = 4096  # each bin looks at every element


def _starts(t: Translation, ends: Tensor) -> Tensor:
    """With a further group for the rows after the last end, so that every end is checked."""
    starts = t.graph.pad(ends, pre_padding=[1]).set_data_type(DataType.INT32)
    return t.graph.reshape(starts).set_dim([ends.get_dim()[0] + 1, 1, 1]).set_data_type(DataType.INT32)


def _as_tokens(t: Translation, x: Tensor) -> Tensor:
    dims = [1, *t.dims(x)]
    return t.declare(t.reshaped(x, dims), dims).set_data_type(x.get_data_type())


def _turned(t: Translation, x: Tensor) -> Tensor:
    *batch, row, col = range(len(x.get_dim()))
    turned: Tensor = t.transpose(x, [*batch, col, row]).set_data_type(x.get_data_type())
    return t.declare(turned, [t.dims(x)[axis] for axis in (*batch, col, row)])


def _by_rows(t: Translation, x: Tensor, weights: Tensor, ends: Tensor) -> Any:
    """Rows after the last end are 0."""
    dims, g = [t.dims(x)[0], weights.get_dim()[2]], t.counting()
    y = t.declare(t.reshaped(t.moe_grouped_matmul(_as_tokens(t, x), weights, _starts(t, ends)), dims), dims)
    is_used = g.cmp_lt(g.gen_index(y, 0), t.graph.slice(ends, [slice(-1, None)]).set_data_type(DataType.INT32))
    return t.declare(t.where(is_used.set_data_type(DataType.BOOLEAN), y, 0), dims)


@rule("_grouped_mm", promotes=False, any_size=True)
def _grouped(t: Translation, a: Tensor, b: Tensor, ends: Any, bias: Any = None, *_: Any) -> Any:
    if bias:
        refuse("it has a bias")
    match len(a.get_dim()), len(b.get_dim()):
        case 2, 3:
            return _by_rows(t, a, b, ends)
        case 3, 2:
            return _turned(t, _by_rows(t, _turned(t, b), _turned(t, a), ends))
        case 2, 2:
            t.specialize()
            sums = grouped_along_depth(t.graph, _as_tokens(t, _turned(t, a)), _as_tokens(t, b), _starts(t, ends))
            return t.slice(sums, [slice(-1)])
    return layers.matmul(t, a, b)


@rule("_scaled_grouped_mm", promotes=False, any_size=True)
def _scaled_grouped(t: Translation, a: Tensor, b: Tensor, a_scales: Tensor, b_scales: Tensor, *rest: Any) -> Any:
    ends, bias, divisor, *_ = rest
    if bias or divisor or (len(a.get_dim()), len(b.get_dim())) != (2, 3) or a_scales.get_data_type().is_tiny:
        refuse("it is not by rows, with a scale for each row and column")
    (rows, _), (groups, _, cols) = t.dims(a), b.get_dim()
    a = t.declare(t.block_scale_dequantize(a, t.declare(t.reshaped(a_scales, [rows, 1]), [rows, 1]), [1]), t.dims(a))
    return _by_rows(t, a, t.block_scale_dequantize(b, t.reshaped(b_scales, [groups, 1, cols]), [1]), ends)


def add_rule_for_transformers() -> None:
    """Hugging Face's stand-in for `_grouped_mm`, in the types that torch lacks, exists once a model has imported it."""
    if hasattr(torch.ops.transformers, "grouped_mm_fallback"):
        rule("transformers::grouped_mm_fallback", promotes=False, any_size=True)(_grouped)


@rule("histc", integers=True, promotes=False, any_size=True)
def _histogram(t: Translation, x: Tensor, bins: int, least: float, most: float) -> Any:
    if not least < most or bins > _MOST_BINS:
        refuse(f"its range is the data's own, or it has more than {_MOST_BINS} bins")
    if len(x.get_dim()) > 1:
        t.specialize()
    t.compute = t.compute if t.compute.is_float else DataType.DOUBLE
    x = t.reshaped(x, [1, math.prod(x.get_dim())])
    place = t.min(t.floor(t.div(t.mul(t.sub(x, least), bins), most - least)), bins - 1)
    is_inside = t.logical_and(t.cmp_ge(x, least), t.cmp_le(x, most))
    hits = t.logical_and(t.cmp_eq(place, t.gen_index(0, 0).set_dim([bins, 1])), is_inside)
    return t.reshaped(t.reduced(hits, [1], "ADD"), [bins])
