"""Random numbers come from the generator that eager code uses. A draw that reads no tensor divides no graph."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node

aten = torch.ops.aten
# These take only a layout from their first argument.
_LIKE = (aten.rand_like.default, aten.randn_like.default, aten.randint_like.default, aten.randint_like.low_dtype)
_FILLS = (aten.bernoulli.p, aten.uniform.default, aten.normal_functional.default, aten.exponential.default)


def _on_a_blank(operator: Any, x: Any, *arguments: Any, **keywords: Any) -> Any:
    if getattr(x, "is_dnnjit_blank", False):
        return NotImplemented
    blank = torch.empty_strided(x.shape, torch.empty_like(x).stride(), dtype=x.dtype, device=x.device)
    blank.is_dnnjit_blank = True
    return operator(blank, *arguments, **keywords)


DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {x: functools.partial(_on_a_blank, x) for x in (*_LIKE, *_FILLS)}


def is_draw(node: Node) -> bool:
    tensors = (x for x in node.all_input_nodes if isinstance(x.meta.get("val"), torch.Tensor))
    is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
    return is_random and all(x.target is aten.empty_strided.default for x in tensors)
