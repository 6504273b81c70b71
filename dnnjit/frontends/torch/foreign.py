"""Operators that stay with torch by design, and so are no fallback: communication, and calls of @jit functions."""

from __future__ import annotations

import torch
from torch.fx import Node


def _is_jit_call(node: Node) -> bool:
    return getattr(node.target, "_schema", None) is not None and node.target._schema.name == "dnnjit::jit"


def is_by_design(node: Node) -> bool:
    is_seed = node.target is torch.ops.aten.randint.default and any(map(_is_jit_call, node.users))
    return is_seed or _is_jit_call(node)
