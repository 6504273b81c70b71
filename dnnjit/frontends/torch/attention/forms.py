"""Tracing each form of torch's attention as dnnjit's two operators."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn import functional
from torch.utils._pytree import tree_map_only

from dnnjit.frontends.torch.attention import modules
from dnnjit.frontends.torch.attention.operators import attention, attention_backward, axis_order, hint
from dnnjit.frontends.torch.translation import FLOATS

aten = torch.ops.aten
# What each build's operators call the same arguments.
_ALIASES = {"attn_bias": "attn_mask", "grad_out_": "grad_out"}
# The forward operator, where its results hold the seed, and whether its causal mask ends at the bottom right.
_FUSED = (
    ("_scaled_dot_product_flash_attention_for_cpu", None, False),
    ("_scaled_dot_product_flash_attention", 6, True),
    ("_scaled_dot_product_efficient_attention", 2, False),
    ("_scaled_dot_product_cudnn_attention", 6, False),
)


def _named(operator: Any, arguments: Any, keywords: Any) -> dict[str, Any]:
    parameters = operator._schema.arguments
    given = (
        {x.name: x.default_value for x in parameters} | dict(zip((x.name for x in parameters), arguments)) | keywords
    )
    return {_ALIASES.get(name, name): value for name, value in given.items()}


def _can_take(given: dict[str, Any]) -> bool:
    """torch.func's tensors and subclasses have their own ways with torch's operators, and none with dnnjit's."""
    tensors = [given[name] for name in ("query", "key", "value", "attn_mask") if given.get(name) is not None]
    return (
        all(type(x) in (FakeTensor, FunctionalTensor) and all(map(hint, x.shape)) for x in tensors)
        and tensors[0].dtype in FLOATS
        and tensors[0].device.type in ("cpu", "cuda")
        and 0 <= given["dropout_p"] < 1
        and not given.get("return_debug_mask")
        and forward_ad._current_level < 0
    )


def _untraced(function: Callable[..., Any], arguments: Any, keywords: Any) -> Any:
    """What eager code gives, for its layouts and its checks."""
    with disable_proxy_modes_tracing():
        return function(*arguments, **keywords)


def _laid_out(x: Any, like: Any) -> Any:
    """Later views were traced for eager code's layout."""
    if (order := axis_order(like)) == axis_order(x):
        return x
    return x.permute(order).contiguous().permute([order.index(axis) for axis in range(len(order))])


def _new_seed(given: dict[str, Any]) -> Any:
    """It comes from torch's generator, so `torch.manual_seed` repeats it."""
    return torch.randint(2**63 - 1, (1,), device=given["query"].device) if given["dropout_p"] else None


def _settings(given: dict[str, Any], bottom_right: bool) -> tuple[Any, ...]:
    return given["dropout_p"], given["is_causal"], bottom_right, given["scale"]


def scaled_dot_product_attention(as_on_gpu: bool, *arguments: Any, **keywords: Any) -> Any:
    """Taken before torch chooses a kernel or writes it out, so that every build traces the same graph."""
    operator = aten.scaled_dot_product_attention.default
    original = functools.partial(operator._op_dk, torch.DispatchKey.CompositeImplicitAutograd)
    if not _can_take(given := _named(operator, arguments, keywords)):
        return original(*arguments, **keywords)
    eager = _untraced(original, arguments, keywords)
    # The axis before the length holds heads, unless it is the only one that could be a batch.
    has_heads = eager.dim() > 3 or (eager.dim() == 3 and given["enable_gqa"])
    batch = eager.shape[: -2 - has_heads]

    def in_four_axes(x: Any, may_broadcast: bool = False) -> Any:
        x = x[(None,) * (eager.dim() - x.dim())]
        inner = x.shape[len(batch) :] if has_heads else (1, *x.shape[len(batch) :])
        if not (may_broadcast and all(size == 1 for size in x.shape[: len(batch)])):
            x = x.expand(*batch, *x.shape[len(batch) :])
        return x if x.dim() == 4 else x.reshape(math.prod(x.shape[: len(batch)]), *inner)

    q, k, v = (in_four_axes(given[name]) for name in ("query", "key", "value"))
    q = q.expand(-1, eager.shape[-3], -1, -1) if has_heads else q
    mask = None if given["attn_mask"] is None else in_four_axes(given["attn_mask"], may_broadcast=True)
    o = attention(q, k, v, mask, _new_seed(given), *_settings(given, False))[0].reshape(eager.shape)
    return o if as_on_gpu and eager.dim() == 4 else _laid_out(o, eager)


class _FusedForm:
    """One of torch's kernels, called by name or reached beneath torch.func or a subclass.

    Its gradient is taken only where its statistics are dnnjit's, since a dropout mask must be the forward pass's.
    """

    def __init__(self, name: str, seed_at: int | None, bottom_right: bool) -> None:
        self.operators = getattr(aten, name).default, getattr(aten, f"{name}_backward").default
        self._seed_at, self._bottom_right = seed_at, bottom_right
        self._taken: set[StorageWeakRef] = set()

    def forward(self, *arguments: Any, **keywords: Any) -> Any:
        given = _named(self.operators[0], arguments, keywords)
        if not _can_take(given) or given["query"].dim() != 4 or (given["dropout_p"] and self._seed_at is None):
            return NotImplemented
        eager = _untraced(self.operators[0], arguments, keywords)
        q, k, v, seed = given["query"], given["key"], given["value"], _new_seed(given)
        o, stats = attention(q, k, v, given.get("attn_mask"), seed, *_settings(given, self._bottom_right))
        if eager[1].dim() == 3:  # the length may be rounded up, or 0 if the statistics are not wanted
            stats = functional.pad(stats.squeeze(3), (0, eager[1].shape[2] - q.shape[2]))
        self._taken.add(StorageWeakRef(stats.untyped_storage()))
        rest = list(
            tree_map_only(torch.Tensor, lambda x: torch.empty_strided(x.shape, x.stride(), dtype=x.dtype), eager[2:])
        )
        if seed is not None and self._seed_at:
            rest[self._seed_at - 2] = seed
        return _laid_out(o, eager[0]), stats, *rest

    def backward(self, *arguments: Any, **keywords: Any) -> Any:
        given = _named(self.operators[1], arguments, keywords)
        if StorageWeakRef((stats := given["logsumexp"]).untyped_storage()) not in self._taken:
            return NotImplemented
        q, k, v, mask = given["query"], given["key"], given["value"], given.get("attn_mask")
        stats = stats if stats.dim() == 4 else stats[:, :, : q.shape[2], None]
        seed = given["philox_seed"] if given["dropout_p"] else None
        has_dbias = mask is not None and "grad_input_mask" in given and given["grad_input_mask"][3]
        inputs = (q, k, v, mask, seed, *_settings(given, self._bottom_right))
        gradients = attention_backward(given["grad_out"], None, given["out"], stats, has_dbias, *inputs)
        eager = _untraced(self.operators[1], arguments, keywords)
        return tuple(None if x is None else _laid_out(x, like) for x, like in zip(gradients, eager))


def _written_out(operator: Any, function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    if arguments[0].is_nested or not arguments[0].numel():
        return NotImplemented
    return function(*_named(operator, arguments, keywords).values())


def decompositions() -> dict[Any, Callable[..., Any]]:
    """For one trace."""
    table: dict[Any, Callable[..., Any]] = {
        operator: functools.partial(_written_out, operator, function)
        for operator, function in (
            (aten._native_multi_head_attention.default, modules.multi_head_attention),
            (aten._transformer_encoder_layer_fwd.default, modules.encoder_layer),
        )
    }
    for form in (_FusedForm(*row) for row in _FUSED):
        table |= dict(zip(form.operators, (form.forward, form.backward)))
    return table
