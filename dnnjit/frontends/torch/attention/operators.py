"""The two operators that stand for every form of torch's attention in a traced graph, and their rules."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from dnnjit._promotion import compute_type
from dnnjit.frontends.shared.callers import shared_handle, torch_place
from dnnjit.frontends.shared.composer import Composer
from dnnjit.frontends.torch.rewrites import LIBRARY, define_operator
from dnnjit.frontends.torch.translation import rule
from dnnjit.graph.graph import Graph
from dnnjit.graph.tensor import Tensor
from dnnjit.operations.attention.arguments import attributes

_INPUTS = "Tensor q, Tensor k, Tensor v, Tensor? mask, Tensor? seed, float dropout, bool causal, bool bottom_right"
_INPUTS += ", float? scale"


def hint(size: Any) -> int:
    """A size's value in the call being traced, which adds no guard. It is 0 if it depends on a tensor's contents."""
    return (size.node.hint or 0) if isinstance(size, torch.SymInt) else int(size)


def axis_order(x: Any) -> list[int]:
    """Outermost first. The features stay innermost."""
    return [*sorted(range(x.dim() - 1), key=lambda axis: -(hint(x.stride(axis)) or math.inf)), x.dim() - 1]


def _node(g: Composer, q: Tensor, k: Tensor, v: Tensor, mask: Any, seed: Any, *settings: Any) -> tuple[Any, Any, Any]:
    """An attention node's inputs, options and attributes."""
    dropout, causal, bottom_right, scale = settings
    inputs = {"q": q, "k": k, "v": v, "seed": seed, "scale": 1 / math.sqrt(q.get_dim()[3]) if scale is None else scale}
    if mask:
        inputs["bias" if mask.get_data_type().is_float else "mask"] = mask
    attrs = attributes(right=0 if causal else None, bottom_right=bottom_right, dropout=dropout)
    return inputs, {"compute_data_type": compute_type(q.get_data_type())}, attrs


def _add_forward(g: Composer, *arguments: Any) -> list[Tensor]:
    inputs, options, attrs = _node(g, *arguments)
    made = g.graph._attend("sdpa", inputs, {"o": True, "stats": True}, options, attrs)
    return [made["o"], made["stats"]]


def _add_backward(g: Composer, do: Any, dstats: Any, o: Any, stats: Any, has_dbias: bool, *rest: Any) -> list[Tensor]:
    inputs, options, attrs = _node(g, *rest)
    inputs |= {"o": o, "do": do, "stats": stats, "dstats": dstats}
    made = g.graph._differentiate(inputs, {"dbias": has_dbias}, None, options, attrs)
    return [made[name] for name in ("dq", "dk", "dv", "dbias")]


def _forward_results(q: Any, _: Any, v: Any, *__: Any) -> tuple[Any, Any]:
    """The result lies as the queries do."""
    o = torch.empty_permuted((*q.shape[:3], v.shape[3]), axis_order(q), dtype=q.dtype, device=q.device)
    return o, q.new_empty((*q.shape[:3], 1), dtype=torch.promote_types(q.dtype, torch.float32))


def _backward_results(*arguments: Any) -> tuple[Any, ...]:
    has_dbias, q, k, v, mask = arguments[4:9]
    return *map(torch.empty_like, (q, k, v)), mask.new_empty(mask.shape) if has_dbias else None


def _operator(schema: str, add: Callable[..., Sequence[Tensor]], allocate: Callable[..., Sequence[Any]]) -> Any:
    def run_alone(*arguments: Any) -> Any:
        """Where the graph around it falls back to torch. The dropout mask must still be dnnjit's."""
        graph, results = Graph(handle=shared_handle(*torch_place(arguments[0].device))), allocate(*arguments)
        given = [graph.tensor_like(x) if isinstance(x, torch.Tensor) else x for x in arguments]
        pack = {tensor: x.detach() for tensor, x in zip(given, arguments) if isinstance(tensor, Tensor)}
        for tensor, result in zip(add(Composer(graph), *given), results):
            if result is not None:
                pack[tensor.set_output(True).set_data_type(result.dtype).set_stride(result.stride())] = result
        graph.execute(pack)
        return results

    operator = define_operator(schema, run_alone, allocate)
    rule(operator.name(), integers=True, any_size=True)(add)
    return operator


attention = _operator(f"attention({_INPUTS}) -> (Tensor, Tensor)", _add_forward, _forward_results)
attention_backward = _operator(
    f"attention_backward(Tensor loss, Tensor? dstats, Tensor o, Tensor stats, bool has_dbias, {_INPUTS})"
    " -> (Tensor, Tensor, Tensor, Tensor?)",
    _add_backward,
    _backward_results,
)


def _save(ctx: Any, inputs: Sequence[Any], output: Sequence[Any]) -> None:
    ctx.save_for_backward(*output, *inputs[:5])
    ctx.settings = inputs[5:]
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, do: Any, dstats: Any) -> tuple[Any, ...]:
    o, stats, *inputs = ctx.saved_tensors
    do, has_dbias = torch.zeros_like(o) if do is None else do, bool(ctx.needs_input_grad[3])
    return *attention_backward(do, dstats, o, stats, has_dbias, *inputs, *ctx.settings), *[None] * 5


torch.library.register_autograd(attention, _differentiate, setup_context=_save, lib=LIBRARY)
