"""What stays with torch by design, and so is no fallback: communication, FSDP's storage, random draws and @jit calls.

torch runs these in the order in which they were traced, so every rank makes its collectives in the same order. A kernel
reads only what a wait gives, and never the result of the collective itself.
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.fx import Node

from dnnjit.frontends.torch.aten.draws import is_draw

_NAMESPACES = (
    "_c10d_functional",
    "_c10d_functional_autograd",
    "c10d_functional",
    "c10d",
    "_dtensor",
    "fsdp",
    "symm_mem",
)
_JIT_CALL, _RESIZE = "dnnjit::jit", "inductor::resize_storage_bytes_"

_refilled: weakref.WeakSet[Any] = weakref.WeakSet()  # storages


def _name(node: Node) -> str:
    """An operator that has effects is the second argument of one that orders it."""
    target = node.args[1] if node.target is torch.ops.higher_order.with_effects else node.target
    return str(target._schema.name) if hasattr(target, "_schema") else ""


def is_by_design(node: Node) -> bool:
    if is_draw(node):
        return True
    return (name := _name(node)) in (_JIT_CALL, _RESIZE, "aten::set_") or name.partition("::")[0] in _NAMESPACES


def resized(node: Node) -> list[Node]:
    """The tensor whose memory a node frees or allocates, which its schema does not tell."""
    return node.all_input_nodes[:1] if _name(node) == _RESIZE else []


def _gathered() -> Iterator[Any]:
    """The buffers into which `fully_shard` gathers parameters."""
    registry = sys.modules.get("torch.distributed._composable_state")
    for reference in list(registry._module_state_mapping.values()) if registry else ():
        state = reference()
        groups = getattr(state, "_fsdp_param_groups", None)
        for group in filter(None, [getattr(state, "_fsdp_param_group", None)] if groups is None else groups):
            yield from (buffer for parameter in group.fsdp_params for buffer in parameter.all_gather_outputs)


def are_refilled(weights: Sequence[Any]) -> bool:
    """Whether FSDP writes new values to any of them, which it hides from their version counters."""
    if any(hasattr(x, "_fsdp_flattened") or hasattr(x._base, "_fsdp_flattened") for x in weights):
        return True
    storages = [weight.untyped_storage() for weight in weights]
    if not any(storage in _refilled for storage in storages):
        _refilled.update(buffer.untyped_storage() for buffer in _gathered())
    return any(storage in _refilled for storage in storages)
