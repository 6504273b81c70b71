"""Changes to torch's graphs that keep a layer whole, or spare memory, before they are translated."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._decomp import get_decompositions
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import optimization_hint
from torch.nn import functional

aten = torch.ops.aten
_library = torch.library.Library("dnnjit", "DEF")


def _operator(schema: str, run: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    name = _library.define(schema)
    _library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"dnnjit::{name}", fake, lib=_library)
    return getattr(torch.ops.dnnjit, name).default


def _upsampled_like(x: Any, factors: Sequence[int]) -> Any:
    dims = [*x.shape[:2], *(size * factor for size, factor in zip(x.shape[2:], factors))]
    return torch.empty(dims, dtype=x.dtype, device=x.device, memory_format=torch._prims_common.suggest_memory_format(x))


def _upsample_backward(context: Any, dy: Any) -> tuple[Any, None]:
    pool = (functional.avg_pool1d, functional.avg_pool2d, functional.avg_pool3d)[len(context.factors) - 1]
    return pool(dy, context.factors) * math.prod(context.factors), None


def _max_pool_backward(dy: Any, x: Any, window: Sequence[int], stride: Any, padding: Any, ceil_mode: bool) -> Any:
    name, geometry = f"max_pool{len(window)}d_with_indices", (window, stride, padding, [1] * len(window), ceil_mode)
    return getattr(aten, f"{name}_backward")(dy, x, *geometry, getattr(aten, name)(x, *geometry)[1])


_upsample = _operator(
    "upsample(Tensor x, int[] factors) -> Tensor",
    lambda x, factors: functional.interpolate(x, scale_factor=[float(factor) for factor in factors]),
    _upsampled_like,
)
torch.library.register_autograd(
    _upsample,
    _upsample_backward,
    setup_context=lambda ctx, inputs, output: setattr(ctx, "factors", inputs[1]),
    lib=_library,
)
_max_pool_backward_from_input = _operator(
    "max_pool_backward(Tensor dy, Tensor x, int[] window, int[] stride, int[] padding, bool ceil_mode) -> Tensor",
    _max_pool_backward,
    lambda dy, x, *_: torch.empty_like(x),
)


def keep_layers_whole(module: GraphModule) -> None:
    _keep_upsampling(module)
    _keep_global_pooling(module)
    module.recompile()


def _keep_global_pooling(module: GraphModule) -> None:
    """Channels last, torch follows its mean with as_strided, which would cut the graph in two."""
    for rank, pooling in ((2, functional.adaptive_avg_pool2d), (3, functional.adaptive_avg_pool3d)):
        for node in module.graph.find_nodes(op="call_function", target=pooling):
            if len(node.args) == 2 and node.args[1] in (1, (1,) * rank, [1] * rank):
                node.target, node.args = torch.mean, (node.args[0], list(range(-rank, 0)), True)


def _keep_upsampling(module: GraphModule) -> None:
    """AOTAutograd would turn nearest-neighbour upsampling into index arithmetic and a gather."""
    for node in module.graph.find_nodes(op="call_function", target=functional.interpolate):
        given = dict(zip(("input", "size", "scale_factor", "mode"), node.args)) | dict(node.kwargs)
        x, y = given["input"].meta.get("example_value"), node.meta.get("example_value")
        if given.get("mode", "nearest") not in ("nearest", "nearest-exact") or x is None or y is None:
            continue
        scales = given.get("scale_factor") or ()
        if not all(
            isinstance(s, int | float) and s % 1 == 0 for s in (scales if isinstance(scales, Sequence) else [scales])
        ):
            continue
        sizes = list(zip(x.shape[2:], y.shape[2:]))
        factors = [optimization_hint(after) // max(optimization_hint(before), 1) for before, after in sizes]
        # Comparing symbolic sizes makes torch trace again if they stop agreeing.
        if x.dtype is y.dtype and all(after == before * factor for (before, after), factor in zip(sizes, factors)):
            node.target, node.args, node.kwargs = _upsample, (given["input"], factors), {}


def save_less(joint: GraphModule) -> None:
    """Drop from the backward pass the operands that dnnjit does without, so that they need not be saved."""
    for node in list(joint.graph.nodes):
        if node.target is aten.detach.default and not any(user.op == "output" for user in node.users):
            node.replace_all_uses_with(node.args[0])
        elif node.target is aten.native_batch_norm_backward.default:
            for unused in (3, 4) if node.args[7] else (5, 6):
                node.update_arg(unused, None)
        elif node.target is aten.max_pool2d_with_indices_backward.default:
            _find_maxima_again(node, 2)
        elif node.target is aten.max_pool3d_with_indices_backward.default:
            _find_maxima_again(node, 3)
    joint.graph.eliminate_dead_code()
    joint.recompile()


def _find_maxima_again(node: Node, rank: int) -> None:
    dy, x, window, stride, padding, dilation, ceil_mode, _ = node.args
    if all(isinstance(n, int) for n in (*window, *stride, *padding)) and all(step == 1 for step in dilation):
        window = list(window) * (rank // len(window))
        node.target, node.args = _max_pool_backward_from_input, (dy, x, window, stride, padding, ceil_mode)


def _inference_batchnorm(x: Any, weight: Any, bias: Any, mean: Any, variance: Any, _: float, epsilon: float) -> Any:
    """One multiply-add for each element. Its factors depend on weights alone, so they are prepared once."""
    exact = torch.promote_types(x.dtype, torch.float32)
    scale = torch.rsqrt(variance.to(exact) + epsilon)
    scale = scale if weight is None else scale * weight
    shift = -(mean * scale) if bias is None else bias - mean * scale
    channels = [-1, *[1] * (x.dim() - 2)]
    y = x * scale.view(1, *channels) + shift.view(1, *channels)
    return y.to(x.dtype), x.new_zeros(0), x.new_zeros(0)


def decompositions() -> dict[Any, Callable[..., Any]]:
    composed = [aten._softmax, aten._softmax_backward_data, aten._log_softmax, aten._log_softmax_backward_data]
    composed += [aten._prelu_kernel, aten._prelu_kernel_backward, aten.mse_loss, aten.mse_loss_backward]
    composed += [aten.native_dropout_backward, aten.stack]
    return {**get_decompositions(composed), aten._native_batch_norm_legit_no_training.default: _inference_batchnorm}
