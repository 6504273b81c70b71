"""An operator with no rule is traced through its decomposition, if that leads only to operators that have rules.

Otherwise it stays whole, since torch's own kernel is faster than torch's kernels for its parts.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import torch
from torch._decomp import decomposition_table
from torch._ops import OpOverload
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from dnnjit.frontends.torch.aten.compounds import COMPOUNDS, SPECIAL_CASES
from dnnjit.frontends.torch.attention.operators import hint
from dnnjit.frontends.torch.translation import RULES, check_types, refuse

Table: TypeAlias = dict[Any, Callable[..., Any]]

# How the names begin of those whose decompositions are slower than what dnnjit or torch does, or give other results.
_KEPT_WHOLE = ("upsample_", "_upsample_", "_scaled_dot_product_", "max_pool", "cumprod", "resize", "lift", "sym_")
_MAX_DEPTH = 12  # a primitive and its ATen operator may each be written in the other


def _tensors(tree: Any) -> list[Any]:
    return [x for x in tree_leaves(tree) if isinstance(x, torch.Tensor)]


class _Trial(TorchDispatchMode):  # type: ignore[misc]
    """Follows a decomposition on fake tensors, and raises at the first operator that dnnjit would not take."""

    def __init__(self, table: Table, depth: int = 0) -> None:
        super().__init__()
        self._table, self._depth = table, depth

    def __torch_dispatch__(self, operator: Any, _: Any, arguments: Any = (), keywords: Any = None) -> Any:
        keywords = keywords or {}
        if operator in RULES:
            result = operator(*arguments, **keywords)
            operands = _tensors((arguments, keywords))
            check_types(operator, *([x.dtype for x in some] for some in (_tensors(result), operands)))
            return result
        if operator.namespace == "prim" or operator.__name__.startswith(("sym_", "is_", "lift_fresh.")):
            return operator(*arguments, **keywords)
        if self._depth == _MAX_DEPTH:
            refuse("it decomposes into itself")
        with _Trial(self._table, self._depth + 1):
            result = self._table.get(operator, operator.decompose)(*arguments, **keywords)
        return refuse("it has no decomposition") if result is NotImplemented else result


def _order(x: Any) -> list[int]:
    return sorted(range(x.dim()), key=lambda axis: -hint(x.stride(axis)))


def _layout(x: Any) -> list[int]:
    return [hint(x.storage_offset()), *(hint(step) for size, step in zip(x.shape, x.stride()) if hint(size) > 1)]


def _decomposed(table: Table, operator: Any, function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    try:
        with disable_proxy_modes_tracing():
            eager = operator(*arguments, **keywords)
            with _Trial(table):
                parts = function(*tree_map(lambda x: x, arguments), **keywords)  # some write to a list that they get
        found, wanted = ([(x.dtype, *map(hint, x.shape)) for x in _tensors(some)] for some in (parts, eager))
    except Exception:  # a refusal, or arguments that the decomposition cannot take: the operator itself may
        return NotImplemented
    if parts is NotImplemented or found != wanted or not any(hint(x.numel()) for x in _tensors(eager)):
        return NotImplemented
    if operator.namespace == "prims":
        return function(*arguments, **keywords)
    used = {StorageWeakRef(x.untyped_storage()) for x in _tensors((arguments, keywords))}
    likes = iter(_tensors(eager))

    def as_in_eager_code(x: Any) -> Any:
        """Each result has eager's layout, and memory of its own."""
        if not isinstance(x, torch.Tensor):
            return x
        order = _order(like := next(likes))
        if _layout(x) != _layout(like) or StorageWeakRef(x.untyped_storage()) in used:
            x = x.permute(order).clone(memory_format=torch.contiguous_format)
            x = x.permute([order.index(axis) for axis in range(len(order))])
        used.add(StorageWeakRef(x.untyped_storage()))
        return x

    return tree_map(as_in_eager_code, function(*arguments, **keywords))


@functools.cache
def _is_candidate(operator: Any) -> bool:
    if not isinstance(operator, OpOverload) or operator._schema.is_mutable:
        return False
    has_kernel = operator.has_kernel_for_dispatch_key
    if has_kernel(torch.DispatchKey.CompositeImplicitAutograd) and not has_kernel(torch.DispatchKey.CPU):
        return False  # tracing expands it as eager code does
    return operator.namespace == "prims" or not (operator.is_view or operator.__name__.startswith(_KEPT_WHOLE))


def candidates() -> Table:
    """For each operator without a rule, the decomposition that is tried."""
    primitives = (getattr(packet, "default", None) for packet in vars(torch.ops.prims).values())
    known = {x: x.impl_aten for x in primitives if x and hasattr(x, "impl_aten")} | decomposition_table | COMPOUNDS
    return {
        operator: function for operator, function in known.items() if operator not in RULES and _is_candidate(operator)
    }


def decompositions(unconditional: Mapping[Any, Callable[..., Any]]) -> Table:
    """The table for one trace."""
    tried = candidates() | SPECIAL_CASES
    table = tried | dict(unconditional)
    return {x: functools.partial(_decomposed, table, x, function) for x, function in tried.items()} | dict(
        unconditional
    )
