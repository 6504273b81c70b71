"""Rules for flex_attention and its gradient. Their statistics are logarithms to the base 2."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

from dnnjit._dtypes import DataType
from dnnjit._promotion import compute_type
from dnnjit.frontends.torch.attention.scalars import Scalars
from dnnjit.frontends.torch.translation import RULES, Rule, Translation
from dnnjit.graph.tensor import Tensor
from dnnjit.operations.attention.arguments import attributes

_FORWARD, _BACKWARD = torch.ops.higher_order.flex_attention, torch.ops.higher_order.flex_attention_backward


def drop_block_tables(module: GraphModule) -> None:
    """Like torch's own operator, the rules follow the mask's function alone, so no table need be made or saved."""
    nodes = [node for node in module.graph.nodes if node.target in (_FORWARD, _BACKWARD)]
    for node in nodes:
        *tables, function = node.args[at := 4 if node.target is _FORWARD else 9]
        is_table = [isinstance(x, Node) and isinstance(x.meta.get("val"), torch.Tensor) for x in tables]
        node.update_arg(at, (*(None if drop else x for x, drop in zip(tables, is_table)), function))
    if nodes:
        module.graph.eliminate_dead_code()
        module.recompile()


class _Flex:
    """The inputs that both passes have."""

    def __init__(self, t: Translation, tensors: Sequence[Tensor], score_mod: Any, block_mask: Any, *rest: Any) -> None:
        (q, k, v), (scale, _, self.buffers, mask_buffers) = tensors, rest
        t.compute = compute_type(q.get_data_type())
        self.settings = {"compute_data_type": t.compute}, attributes()
        batch = q.get_dim()[0]
        k, v = (x if x.get_dim()[0] == batch else _repeated(t, x, batch) for x in (k, v))
        inputs = {"q": q, "k": k, "v": v, "scale": scale}
        self.raw = t.graph._attend("sdpa_scores", inputs, {"scores": True}, *self.settings)["scores"]
        self.scalars = Scalars(t, self.raw)
        mask = t.cmp_neq(self.scalars.call(block_mask[-1], [], mask_buffers), 0).set_data_type(DataType.BOOLEAN)
        self.inputs = inputs | {"mask": mask, "raw_score": self.raw}
        score = self.scalars.call(score_mod, [self.raw], self.buffers)
        self.inputs["score"] = t.identity(score).set_data_type(t.compute)


def _repeated(t: Translation, x: Tensor, batch: int) -> Tensor:
    return t.broadcast(x, [batch, *x.get_dim()[1:]]).set_data_type(x.get_data_type())


def _forward(t: Translation, q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> list[Tensor]:
    flex = _Flex(t, (q, k, v), *rest)
    made = t.graph._attend("sdpa", flex.inputs, {"o": True, "stats": True, "max": True}, *flex.settings)
    return [made["o"], *(t.div(made[name], math.log(2)) for name in ("stats", "max"))]


def _backward(t: Translation, *arguments: Any) -> list[Any]:
    q, k, v, o, stats, do, dstats, score_mod, joint, *rest = arguments
    flex, rows = _Flex(t, (q, k, v), score_mod, *rest), [*o.get_dim()[:3], 1]
    inputs = flex.inputs | {"o": o, "do": do or t.broadcast(0, o.get_dim()).set_data_type(o.get_data_type())}
    inputs["stats"] = t.mul(t.reshaped(stats, rows), math.log(2))
    inputs["dstats"] = dstats and t.div(t.reshaped(dstats, rows), math.log(2))
    gradients: list[Any] = []

    def through_score_mod(_: Any, dscore: Tensor) -> Tensor:
        gradients.extend(flex.scalars.call(joint, [flex.raw], [dscore, *flex.buffers]))
        return t.broadcast(gradients[0] or 0, dscore.get_dim())

    made = t.graph._differentiate(inputs, {}, through_score_mod, *flex.settings)
    dk, dv = (made[name] for name in ("dk", "dv"))
    dk, dv = (dx if dx.get_dim() == x.get_dim() else t.reduced(dx, [0], "ADD") for dx, x in ((dk, k), (dv, v)))
    # A table's gradient has been summed already, and a single number's has not.
    dbuffers = [
        dx and (t.identity(dx) if traced.dims else flex.scalars.summed(dx, x := t.identity(0.0), x))
        for dx, traced in zip(gradients[5:], t.result[3])
    ]
    return [made["dq"], dk, dv, dbuffers]


RULES[_FORWARD], RULES[_BACKWARD] = Rule(_forward, True, False), Rule(_backward, True, False)
