"""Changes to torch's graphs that keep a layer whole, or spare memory, before they are translated."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._decomp import get_decompositions
from torch.fx import GraphModule, Node
from torch.nn import functional

from dnnjit._errors import NotSupportedError
from dnnjit.frontends.torch.sizes import AS_ON_GPU

if torch.__version__.split("+")[0] < torch.torch_version.TorchVersion("2.8.0.dev0"):
    raise NotSupportedError(f"the dnnjit backend needs torch 2.8 or later, and this is torch {torch.__version__}")

aten = torch.ops.aten
# For each normalisation, the position of its weight among its arguments.
_NORMALISATIONS = {
    aten._native_batch_norm_legit_functional.default: 1,
    aten._native_batch_norm_legit.no_stats: 1,
    aten.native_group_norm.default: 1,
    aten.native_layer_norm.default: 2,
}
LIBRARY = torch.library.Library("dnnjit", "DEF")


def define_operator(schema: str, run: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    name = LIBRARY.define(schema)
    LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"dnnjit::{name}", fake, lib=LIBRARY)
    return getattr(torch.ops.dnnjit, name).default


def _max_pool_backward(dy: Any, x: Any, window: Sequence[int], stride: Any, padding: Any, ceil_mode: bool) -> Any:
    name, geometry = f"max_pool{len(window)}d_with_indices", (window, stride, padding, [1] * len(window), ceil_mode)
    return getattr(aten, f"{name}_backward")(dy, x, *geometry, getattr(aten, name)(x, *geometry)[1])


_max_pool_backward_from_input = define_operator(
    "max_pool_backward(Tensor dy, Tensor x, int[] window, int[] stride, int[] padding, bool ceil_mode) -> Tensor",
    _max_pool_backward,
    lambda dy, x, *_: torch.empty_like(x),
)


def keep_layers_whole(module: GraphModule) -> None:
    """Channels last, torch follows global pooling's mean with as_strided, which hides the reduction's layout."""
    for rank in (1, 2, 3):
        pooling = getattr(functional, f"adaptive_avg_pool{rank}d")
        for node in module.graph.find_nodes(op="call_function", target=pooling):
            if len(node.args) == 2 and node.args[1] in (1, (1,) * rank, [1] * rank):
                node.target, node.args = torch.mean, (node.args[0], list(range(-rank, 0)), True)
    module.recompile()


def settle_types(module: GraphModule, *, as_on_gpu: bool) -> None:
    """On the CPU, tracing rounds a normalisation's statistics to the input's 16 bits.

    Eager code keeps them in float32 beside a float32 weight, and a GPU does so always, except in group norm.
    """
    for node in module.graph.nodes:
        if as_on_gpu:
            node.meta[AS_ON_GPU] = True
        if node.target not in _NORMALISATIONS:
            continue
        y, mean, inverse, *rest = node.meta["val"]
        weight = node.args[_NORMALISATIONS[node.target]]
        is_mixed = weight is not None and weight.meta["val"].dtype is torch.float32
        readers = [user for user in node.users if user.args[1] in (1, 2)]
        is_inner = all("backward" in str(user.target) for reader in readers for user in reader.users)
        is_wide = is_mixed or (as_on_gpu and node.target is not aten.native_group_norm.default)
        if mean.dtype.itemsize == 2 and is_inner and is_wide:
            node.meta["val"] = (y, mean.float(), inverse.float(), *rest)
            for reader in readers:
                reader.meta["val"] = node.meta["val"][reader.args[1]]


def save_less(joint: GraphModule) -> None:
    """Drop from the backward pass the operands that dnnjit does without, so that they need not be saved."""
    for node in list(joint.graph.nodes):
        if node.target is aten.detach.default and not any(user.op == "output" for user in node.users):
            node.replace_all_uses_with(node.args[0])
        elif node.target is aten.fill.Scalar and (blank := node.args[0]).target is aten.empty_like.default:
            node.target, node.args, node.kwargs = aten.full_like.default, (blank.args[0], node.args[1]), blank.kwargs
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


def _widening_first(softmax: Callable[..., Any]) -> Callable[..., Any]:
    """GPUs fold a conversion from float16 into softmax. Apart, it gives the graph that the CPU traces."""
    return lambda x, axis, widens: softmax(x.float(), axis, False) if widens else NotImplemented


def _narrowing_last(backward: Callable[..., Any]) -> Callable[..., Any]:
    return lambda dy, y, axis, dtype: NotImplemented if dtype is dy.dtype else backward(dy, y, axis, dy.dtype).to(dtype)


def decompositions() -> dict[Any, Callable[..., Any]]:
    """Those that hold whatever their parts are."""
    composed = [aten.miopen_batch_norm_backward, aten.cudnn_batch_norm_backward]
    composed += [getattr(aten, name) for name in ("_fused_rms_norm", "_fused_rms_norm_backward") if hasattr(aten, name)]
    table: dict[Any, Callable[..., Any]] = get_decompositions(composed)
    for softmax in (aten._softmax.default, aten._log_softmax.default):
        table[softmax] = _widening_first(softmax)
    for backward in (aten._softmax_backward_data.default, aten._log_softmax_backward_data.default):
        table[backward] = _narrowing_last(backward)
    table[aten._native_batch_norm_legit_no_training.default] = _inference_batchnorm
    return table
