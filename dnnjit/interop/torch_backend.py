"""The backend behind `torch.compile(model, backend="dnnjit")`."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import default_partition
from torch.fx import GraphModule

from dnnjit._errors import GraphError
from dnnjit.interop import torch_rewrites
from dnnjit.interop.torch_program import Program
from dnnjit.interop.torch_region import FallbackWarning, Options

__all__ = ["FallbackWarning", "backend"]


def _checked(options: Mapping[str, Any], mode: str | None) -> Options:
    known = [field.name for field in dataclasses.fields(Options)]
    if unknown := options.keys() - known:
        raise GraphError(f"the dnnjit backend has no option {min(unknown)!r}; it has {', '.join(known)}")
    if mode is not None:
        raise GraphError(f"the dnnjit backend has no modes: leave out mode={mode!r}")
    return Options(**options)


def backend(
    module: GraphModule, inputs: Sequence[Any], options: Mapping[str, Any] | None = None, mode: str | None = None
) -> Callable[..., Any]:
    """Compile a graph from TorchDynamo, for inference or for training."""
    settings = _checked(options or {}, mode)
    visible = None

    def partition(joint: GraphModule, joint_inputs: Any, *, num_fwd_outputs: int, **keywords: Any) -> Any:
        nonlocal visible
        visible = num_fwd_outputs
        torch_rewrites.save_less(joint)
        return default_partition(joint, joint_inputs, num_fwd_outputs=num_fwd_outputs, **keywords)

    def inference(graph: GraphModule, _: Any) -> Program:
        weights = torch._guards.TracingContext.get().fw_metadata.static_input_indices
        return Program(graph, settings, "inference", weights if settings.prepare_weights else ())

    torch_rewrites.keep_layers_whole(module)
    compiler = aot_autograd(
        fw_compiler=lambda graph, _: Program(graph, settings, "forward", visible=visible),
        bw_compiler=lambda graph, _: Program(graph, settings, "backward"),
        inference_compiler=inference,
        partition_fn=partition,
        decompositions=torch_rewrites.decompositions(),
        keep_inference_input_mutations=True,
    )
    # dnnjit never overwrites a saved tensor, so retain_graph can stay allowed.
    with torch._functorch.config.patch(donated_buffer=False):
        compiled: Callable[..., Any] = compiler(module, inputs)
    return compiled
