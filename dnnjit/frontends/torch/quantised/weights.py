"""Products of floats and quantised weights."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node

from dnnjit._dtypes import DataType
from dnnjit.frontends.shared import layers
from dnnjit.frontends.shared.scales import rearranged
from dnnjit.frontends.torch import elementwise  # noqa: F401  (one of its rules is refined here)
from dnnjit.frontends.torch.rewrites import define_operator
from dnnjit.frontends.torch.translation import CODES, RULES, Translation, refuse, rule
from dnnjit.graph.tensor import Tensor

aten = torch.ops.aten
_PAIRED_ROWS = {"AVX512": 64, "AVX2": 32}  # of the CPU's blocks, in which row n shares its bytes with n + half of them
_plain_product = RULES[aten.mul.Tensor].translate


def widens_codes(node: Node) -> bool:
    given, made = (getattr(x.meta.get("val"), "dtype", None) for x in ((*node.all_input_nodes, node)[0], node))
    return given in CODES and made is not None and made.is_floating_point and made not in CODES


def _holds_codes(given: object) -> bool:
    """As floats, perhaps less their zero points."""
    if not isinstance(given, Node) or not given.all_input_nodes:
        return False
    is_kept = given.target is aten.sub.Tensor or getattr(given.target, "is_view", False)
    return widens_codes(given) or (is_kept and _holds_codes(given.args[0]))


@rule("mul.Tensor", integers=True, any_size=True)
def _scaled(t: Translation, x: Any, factor: Any) -> Any:
    """Codes times their scales, as torchao writes them out, get what a dequantised operand does."""
    is_scale = isinstance(factor, Tensor) and isinstance(x, Tensor) and factor.get_dim() != x.get_dim()
    if is_scale and x.get_dim() == list(t.result.dims) and t.compute is DataType.FLOAT and _holds_codes(t.node.args[0]):
        return t.laid_out(t.block_scale_dequantize(x, factor, [1]), t.result.dims, x)
    return _plain_product(t, x, factor)


def _linear(t: Translation, x: Tensor, weights: Tensor) -> Any:
    dtype = x.get_data_type()
    return layers.matmul(t, x, t.transpose(weights.set_data_type(dtype), [1, 0]).set_data_type(dtype))


@rule("_weight_int8pack_mm", promotes=False, any_size=True)
def _int8_product(t: Translation, x: Tensor, codes: Tensor, scales: Tensor) -> Any:
    return _linear(t, x, t.block_scale_dequantize(codes, t.reshaped(scales, [codes.get_dim()[0], 1]), [1]))


@rule("_int_mm", integers=True, promotes=False, any_size=True)
def _integer_product(t: Translation, a: Tensor, b: Tensor) -> Any:
    t.compute = DataType.INT32
    return layers.matmul(t, a, b)


def _codes_of_cpu(t: Translation, packed: Tensor) -> Tensor:
    """Whole blocks of rows, then the rest. In either, all the rows' codes for one k lie together."""
    g, nibbles = t.graph, t.graph.reinterpret(packed, DataType.UINT4)
    (rows, depth), paired = nibbles.get_dim(), _PAIRED_ROWS.get(torch.backends.cpu.get_cpu_capability())
    block, parts = paired or 32, []
    for first, end in ((0, rows - rows % block), (rows - rows % block, rows)):
        if count := end - first:
            own = g.slice(nibbles, [slice(first, end)]).set_data_type(DataType.UINT4)
            size = min(count, block)
            order = [0, 3, 2, 1] if paired and size == block else [0, 2, 3, 1]
            parts.append(rearranged(g, own, [count // size, depth, size // 2, 2], order, [count, depth]))
    return g.concatenate(parts, 0).set_data_type(DataType.UINT4)


def _codes_of_gpu(t: Translation, packed: Tensor) -> Tensor:
    """A word holds a lane's share of two matrix instructions: the even codes of four pairs, then the odd ones."""
    eighths, steps, _, words = packed.get_dim()
    nibbles, dims = t.graph.reinterpret(packed, DataType.UINT4), [eighths * 8, steps * words * 32]
    if not torch.version.hip:
        return rearranged(t.graph, nibbles, [eighths, steps, 8, 4, words, 2, 4], [0, 2, 1, 4, 6, 3, 5], dims)
    if eighths % 2:
        refuse("its weights are no multiple of 16 rows")
    return rearranged(t.graph, nibbles, [eighths // 2, steps, 4, 16, words, 2, 2, 2], [0, 3, 1, 4, 6, 2, 7, 5], dims)


def _codes(t: Translation, packed: Tensor) -> Tensor:
    return (_codes_of_cpu if len(packed.get_dim()) == 2 else _codes_of_gpu)(t, packed)


def _dequantised(t: Translation, x: Tensor, codes: Tensor, group: int, scales: Tensor, offsets: Tensor) -> Any:
    return _linear(t, x, t.block_scale_dequantize(codes, scales, [1, group], zero_point=8, offset=offsets))


@rule("_weight_int4pack_mm", "_weight_int4pack_mm_for_cpu", promotes=False, any_size=True)
def _int4_product(t: Translation, x: Tensor, packed: Tensor, group: int, pairs: Tensor) -> Any:
    blocks, rows, _ = pairs.get_dim()
    halves = (t.graph.slice(pairs, [slice(None), slice(None), slice(at, at + 1)]) for at in range(2))
    scales, offsets = (rearranged(t.graph, each, [blocks, rows], [1, 0], [rows, blocks]) for each in halves)
    return _dequantised(t, x, _codes(t, packed), group, scales, offsets)


def _rows_in_torch(packed: Any, rows: int, depth: int) -> Any:
    """torch's own product reads them back, whatever their layout."""
    like = {"dtype": torch.bfloat16, "device": packed.device}
    product = aten._weight_int4pack_mm_for_cpu if packed.dim() == 2 else aten._weight_int4pack_mm
    pairs = torch.tensor([1, 8], **like).repeat(depth // 32, rows, 1)
    codes = product(torch.eye(depth, **like), packed, 32, pairs).T.to(torch.uint8)
    return (codes[:, ::2] | codes[:, 1::2] << 4).contiguous()


def _product_in_torch(x: Any, rows: Any, group: int, scales: Any, offsets: Any) -> Any:
    codes = torch.stack([rows & 15, rows >> 4], -1).view(len(rows), -1, group)
    return (x.float() @ ((codes - 8.0) * scales[..., None] + offsets[..., None]).flatten(1).T).to(x.dtype)


_int4_rows = define_operator(
    "int4_rows(Tensor packed, SymInt rows, SymInt depth) -> Tensor",
    _rows_in_torch,
    lambda packed, rows, depth: packed.new_empty(rows, depth // 2, dtype=torch.uint8),
)
_int4_linear = define_operator(
    "int4_linear(Tensor x, Tensor rows, int group, Tensor scales, Tensor offsets) -> Tensor",
    _product_in_torch,
    lambda x, rows, *_: x.new_empty(x.shape[0], rows.shape[0]),
)
rule("dnnjit::int4_rows", integers=True, promotes=False)(
    lambda t, packed, *_: t.graph.reinterpret(_codes(t, packed), DataType.UINT8)
)
rule("dnnjit::int4_linear", promotes=False, any_size=True)(
    lambda t, x, rows, *rest: _dequantised(t, x, t.graph.reinterpret(rows, DataType.UINT4), *rest)
)


def _with_plain_rows(x: Any, packed: Any, group: int, pairs: Any) -> Any:
    scales, offsets = (pairs[..., at].T.contiguous() for at in range(2))
    return _int4_linear(x, _int4_rows(packed, pairs.shape[1], x.shape[1]), group, scales, offsets)


# Where weights are prepared, torch's layouts are undone once, so that the kernels for plain rows serve.
PREPARING: dict[Any, Callable[..., Any]] = dict.fromkeys(
    (aten._weight_int4pack_mm.default, aten._weight_int4pack_mm_for_cpu.default), _with_plain_rows
)
