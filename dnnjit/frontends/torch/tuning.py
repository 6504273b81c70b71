"""Choosing among a graph's plans on the model's own tensors."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch

from dnnjit._spec import Role
from dnnjit.graph.graph import Graph
from dnnjit.graph.tensor import Tensor
from dnnjit.runtime.executor import Executor


def tune(
    graph: Graph,
    tensors: Mapping[Tensor, Any],
    constants: Mapping[Tensor, Any],
    numbers: Mapping[Tensor, Any],
    passed: Callable[[Any], Any],
) -> None:
    """The float64 reference is too slow for a whole model, so each plan must agree with the one used untuned."""
    from dnnjit.graph.tuning import select_fastest

    # Some outputs are the model's own buffers, which must be updated only once.
    outputs = {
        tensor: torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device)
        for tensor, x in tensors.items()
        if graph._resolved()[tensor].role is Role.OUTPUT
    }
    pack = {tensor: passed(x) for tensor, x in {**tensors, **outputs}.items()} | dict(numbers)
    fixed = {tensor: passed(x) for tensor, x in constants.items()}

    def results(run: Executor) -> list[Any]:
        for y in outputs.values():
            y.fill_(torch.nan if y.is_floating_point() else 1)
        run(pack)
        return [y.to(torch.float64, copy=True) for y in outputs.values()]

    expected = results(graph.bind(fixed))

    def problem_of(run: Executor) -> str:
        for (tensor, y), actual, usual in zip(outputs.items(), results(run), expected):
            slack = torch.finfo(y.dtype).eps ** 0.5 if y.is_floating_point() else 0
            size = usual.nan_to_num(0, 0, 0).square().mean().sqrt().item()
            if not torch.allclose(actual, usual, slack, slack * size, equal_nan=True):
                return f"{tensor} differs from the usual plan's"
        return ""

    select_fastest(graph, problem_of, pack, fixed or None)
