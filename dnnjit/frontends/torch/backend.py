"""The backend behind `torch.compile(model, backend="dnnjit")`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import default_partition
from torch.fx import GraphModule

from dnnjit.frontends.torch import rewrites, tracing
from dnnjit.frontends.torch.aten import draws
from dnnjit.frontends.torch.aten.decomposition import decompositions
from dnnjit.frontends.torch.attention import flex, forms
from dnnjit.frontends.torch.compiled import CompiledModule
from dnnjit.frontends.torch.indexing import dropout, losses
from dnnjit.frontends.torch.options import BackendOptions
from dnnjit.frontends.torch.quantised import experts
from dnnjit.frontends.torch.quantised.weights import PREPARING
from dnnjit.frontends.torch.sizes import tie_sizes
from dnnjit.frontends.torch.weights import watching_wrappers

_DROPOUT = {torch.ops.aten.native_dropout.default: dropout.native_dropout}  # where autograd does not see it


def backend(
    module: GraphModule, inputs: Sequence[Any], options: Mapping[str, Any] | None = None, mode: str | None = None
) -> Callable[..., Any]:
    """Compile a graph from TorchDynamo, for inference or for training."""
    settings = BackendOptions.checked(options or {}, mode)
    visible, as_on_gpu = None, (settings.device or "").startswith(("gfx", "sm_"))

    def partition(joint: GraphModule, joint_inputs: Any, *, num_fwd_outputs: int, **keywords: Any) -> Any:
        nonlocal visible
        visible = num_fwd_outputs
        flex.drop_block_tables(joint)
        rewrites.save_less(joint)
        losses.save_logits(joint)
        rewrites.settle_types(joint, as_on_gpu=as_on_gpu)
        return default_partition(joint, joint_inputs, num_fwd_outputs=num_fwd_outputs, **keywords)

    def inference(graph: GraphModule, _: Any) -> CompiledModule:
        flex.drop_block_tables(graph)
        rewrites.settle_types(graph, as_on_gpu=as_on_gpu)
        weights = torch._guards.TracingContext.get().fw_metadata.static_input_indices
        return CompiledModule(graph, settings, "inference", weights if settings.prepare_weights else ())

    experts.add_rule_for_transformers()
    own = rewrites.decompositions() | forms.decompositions() | draws.DECOMPOSITIONS | _DROPOUT
    rewrites.keep_layers_whole(module)
    tie_sizes(module)
    compiler = aot_autograd(
        fw_compiler=lambda graph, _: CompiledModule(graph, settings, "forward", visible=visible),
        bw_compiler=lambda graph, _: CompiledModule(graph, settings, "backward"),
        inference_compiler=inference,
        partition_fn=partition,
        decompositions=decompositions(own | PREPARING if settings.prepare_weights else own),
        keep_inference_input_mutations=True,
    )
    # dnnjit never overwrites a saved tensor, so retain_graph can stay allowed.
    with torch._functorch.config.patch(donated_buffer=False), tracing.tracing(as_on_gpu=as_on_gpu):
        compiled: Callable[..., Any] = compiler(module, inputs)
    return watching_wrappers(compiled, inputs) if settings.prepare_weights else compiled
