"""Decompositions that torch lacks, and those of its own that hold only in some cases."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch.fx.experimental.symbolic_shapes import statically_known_true

aten = torch.ops.aten
# The operator on one tensor, where it has another name than the one on a list.
_SINGLE = {"norm": "linalg_vector_norm", "maximum": "clamp_min", "minimum": "clamp_max", "zero": "zeros_like"}


def _for_each(name: str, *arguments: Any, **keywords: Any) -> list[Any]:
    """What is not a list is the same for every member."""
    count = next(len(x) for x in arguments if isinstance(x, Sequence))
    calls = list(zip(*(x if isinstance(x, Sequence) else [x] * count for x in arguments)))
    operator = getattr(aten, _SINGLE.get(name, name))
    if name.startswith("addc"):
        return [operator(*call[:3], **dict(zip(["value"], call[3:]))) for call in calls]
    return [operator(*call, **keywords) for call in calls]


def _foreach_operators() -> dict[Any, Callable[..., Any]]:
    table: dict[Any, Callable[..., Any]] = {}
    for name in (x.removeprefix("_foreach_") for x in dir(torch) if x.startswith("_foreach_")):
        packet = getattr(aten, f"_foreach_{name.removesuffix('_')}")
        for overload in packet.overloads():
            if not (name.startswith("addc") and overload == "Tensor"):  # whose tensor is a list of factors
                table[getattr(packet, overload)] = functools.partial(_for_each, name.removesuffix("_"))
    return table


def _weight_norm_backward(dw: Any, v: Any, g: Any, norms: Any, axis: int) -> tuple[Any, Any]:
    others = [at for at in range(v.dim()) if at != axis % v.dim()]
    dw, direction = dw.to(norms.dtype), v / norms
    dg = (dw * direction).sum(others, keepdim=True) if others else dw * direction
    return (g / norms * (dw - direction * dg)).to(v.dtype), dg.to(g.dtype)


def _weight_norm(v: Any, g: Any, axis: int = 0) -> tuple[Any, Any]:
    others = [at for at in range(v.dim()) if at != axis % v.dim()]
    squares = v.to(torch.promote_types(v.dtype, torch.float32)).square()
    norms = (squares.sum(others, keepdim=True) if others else squares).sqrt()
    return (v * (g / norms)).to(v.dtype), norms


def _spaced(operator: Any, *arguments: Any, **keywords: Any) -> Any:
    """Integers would show each difference in rounding."""
    is_float = (keywords.get("dtype") or torch.float32).is_floating_point
    return decomposition_table[operator](*arguments, **keywords) if is_float else NotImplemented


_SPACED = [x for x in decomposition_table if getattr(x, "overloadpacket", None) in (aten.linspace, aten.logspace)]


def _masked_scatter(x: Any, mask: Any, source: Any) -> Any:
    x, mask = torch.broadcast_tensors(x, mask)
    places = (mask.reshape(-1).cumsum(0).view(mask.shape) - 1).clamp_min(0)
    return torch.where(mask, source.reshape(-1)[places], x)


def _distances(a: Any, b: Any, p: float, _: Any = None) -> Any:
    """The differences are summed where they are made, and never stored."""
    return torch.linalg.vector_norm(a.unsqueeze(-2) - b.unsqueeze(-3), p, -1)


def _pairwise_distances(x: Any, p: float = 2) -> Any:
    first, second = torch.triu_indices(len(x), len(x), 1, device=x.device)
    return torch.linalg.vector_norm(x[first] - x[second], p, -1)


COMPOUNDS = _foreach_operators() | {
    aten.masked_scatter.default: _masked_scatter,
    aten._cdist_forward.default: _distances,
    aten._pdist_forward.default: _pairwise_distances,
    **{operator: functools.partial(_spaced, operator) for operator in _SPACED},
    aten._weight_norm_interface.default: _weight_norm,
    aten._weight_norm_interface_backward.default: _weight_norm_backward,
}


def _cat(parts: Sequence[Any], axis: int = 0) -> Any:
    """A key-value cache starts as a tensor with no elements, which still counts towards the result's type."""
    full = [x for x in parts if not statically_known_true(x.numel() == 0)]
    dtype = functools.reduce(torch.promote_types, (x.dtype for x in parts))
    return torch.cat([x.to(dtype) for x in full], axis) if 0 < len(full) < len(parts) else NotImplemented


def _slice_backward(dy: Any, dims: Sequence[Any], axis: int, start: Any, stop: Any, step: Any) -> Any:
    if statically_known_true(dy.numel() == 0):
        return torch.zeros(dims, dtype=dy.dtype, device=dy.device)
    return NotImplemented if step == 1 else dy.new_zeros(dims).slice_scatter(dy, axis, start, stop, step)


def _windows(size: Any, count: Any, device: Any) -> tuple[Any, Any]:
    """Where each of adaptive pooling's windows along an axis starts, and its length."""
    window = torch.arange(count, device=device)
    start = window * size // count
    return start, ((window + 1) * size + count - 1) // count - start


def _window_sums(x: Any, axis: int, count: Any) -> Any:
    size = x.shape[axis]
    (start, length), taps = _windows(size, count, x.device), torch.arange((size - 1) // count + 2, device=x.device)
    terms = x.movedim(axis, -1)[..., (start[:, None] + taps).clamp_max(size - 1)]
    return torch.where(taps < length[:, None], terms, 0).sum(-1).movedim(-1, axis)


def _adaptive_pooling(x: Any, pooled: Sequence[Any], dy: Any = None) -> Any:
    """With dy, x's gradient. The windows that hold a position are those of pooling from the result's size to x's."""
    axes = list(enumerate(pooled, -len(pooled)))
    if not any(statically_known_true(x.shape[axis] % count != 0) for axis, count in axes):
        return NotImplemented
    y = (x if dy is None else dy).to(torch.promote_types(x.dtype, torch.float32))
    for axis, count in axes:
        lengths = _windows(x.shape[axis], count, x.device)[1].view(-1, *[1] * (-1 - axis))
        y = _window_sums(y, axis, count) / lengths if dy is None else _window_sums(y / lengths, axis, x.shape[axis])
    return y.to(x.dtype)


# Of operators whose rules take the usual cases. Each gives NotImplemented for those.
SPECIAL_CASES: dict[Any, Callable[..., Any]] = {
    aten.cat.default: _cat,
    aten.slice_backward.default: _slice_backward,
    aten.slice_scatter.default: lambda x, part, *_: x if statically_known_true(part.numel() == 0) else NotImplemented,
    aten._adaptive_avg_pool2d.default: _adaptive_pooling,
    aten._adaptive_avg_pool3d.default: _adaptive_pooling,
    aten._adaptive_avg_pool2d_backward.default: lambda dy, x: _adaptive_pooling(x, dy.shape[-2:], dy),
    aten._adaptive_avg_pool3d_backward.default: lambda dy, x: _adaptive_pooling(x, dy.shape[-3:], dy),
}
