"""The operator that stands for torch's dropout in a traced graph. Its backward pass needs only the seed."""

from __future__ import annotations

from typing import Any

import torch

from dnnjit.frontends.shared.callers import shared_handle, torch_place
from dnnjit.frontends.torch.rewrites import LIBRARY, define_operator
from dnnjit.frontends.torch.translation import Translation, rule
from dnnjit.graph.graph import Graph
from dnnjit.graph.tensor import Tensor


def _run_alone(x: Any, probability: float, seed: Any) -> Any:
    """Where the graph around it falls back to torch. The mask must still be dnnjit's."""
    graph, y = Graph(handle=shared_handle(*torch_place(x.device))), torch.empty_like(x)
    if x.numel():
        given = {graph.tensor_like(array): array.detach() for array in (x, seed)}
        data, number = given
        result = graph.dropout(data, probability, number).set_output(True).set_stride(y.stride() or [1])
        graph.execute(given | {result: y})
    return y


dropout = define_operator(
    "dropout(Tensor x, float probability, Tensor seed) -> Tensor", _run_alone, lambda x, *_: torch.empty_like(x)
)


@rule(dropout.name(), promotes=False, any_size=True)
def _dropout(t: Translation, x: Tensor, probability: float, seed: Tensor) -> Tensor:
    return t.laid_out(t.dropout(x, probability, seed), t.result.dims, x)


def _save(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.probability = inputs[1]
    ctx.save_for_backward(inputs[2])


def _differentiate(ctx: Any, dy: Any) -> tuple[Any, ...]:
    return dropout(dy, ctx.probability, *ctx.saved_tensors), None, None


torch.library.register_autograd(dropout, _differentiate, setup_context=_save, lib=LIBRARY)


def native_dropout(x: Any, probability: float, is_training: bool | None) -> tuple[Any, Any]:
    """The seed comes from torch's generator, so `torch.manual_seed` repeats it."""
    if is_training is False or probability == 0:
        return x.clone(), torch.ones_like(x, dtype=torch.bool)
    if probability == 1:
        return x * 0, torch.zeros_like(x, dtype=torch.bool)
    seed = torch.randint(2**63 - 1, (1,), device=x.device)
    return dropout(x, probability, seed), dropout(torch.ones_like(x), probability, seed) != 0
