"""The negative log-likelihood, and cross-entropy whose backward pass needs no stored probabilities."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import GraphModule, Node

from dnnjit._dtypes import DataType
from dnnjit.frontends.shared.composer import keeping
from dnnjit.frontends.torch.rewrites import define_operator
from dnnjit.frontends.torch.translation import Translation, rule
from dnnjit.graph.tensor import Tensor

aten = torch.ops.aten
_NONE, _MEAN = 0, 1  # of torch's reductions. The third sums
_FORWARD = (aten.nll_loss_forward.default, aten.nll_loss2d_forward.default)
_BACKWARD = (aten.nll_loss_backward.default, aten.nll_loss2d_backward.default)
_REPEATED = (aten.view.default, aten._unsafe_view.default, aten._to_copy.default)


class _Targets:
    """The class of each sample, with the rank of the scores."""

    def __init__(self, t: Translation, x: Tensor, target: Tensor, weight: Tensor | None, ignored: int) -> None:
        self._t, dims, g = t, x.get_dim(), t.counting()
        self.axis = min(len(dims) - 1, 1)
        self.dims = [1 if axis == self.axis else size for axis, size in enumerate(dims)]
        target = t.reshaped(target, self.dims)
        self._counts = g.cmp_neq(target, t.operand(ignored)).set_data_type(DataType.BOOLEAN)
        self.classes = g.where(self._counts, target, 0)
        self._weights = t.take(weight, self.classes, from_end=False) if weight else 1

    def weighted(self, terms: Any) -> Any:
        """An ignored sample gives 0, whatever its term."""
        return self._t.where(self._counts, self._t.scaled(terms, self._weights), 0)

    def loss(self, scores: Any, reduction: int) -> list[Any]:
        t, axes = self._t, range(len(self.dims))
        terms = self.weighted(t.neg(t.gather(scores, self.classes, self.axis, from_end=False)))
        total = t.reduced(self.weighted(1), axes, "ADD")
        if reduction == _NONE:
            return [terms, t.broadcast(0, [1]) if self.axis else total]
        loss = t.reduced(terms, axes, "ADD")
        return [t.div(loss, total) if reduction == _MEAN else loss, total]

    def slope(self, dy: Tensor, reduction: int, total: Tensor) -> Any:
        """Of the loss, by each sample's own score."""
        t = self._t
        dy = t.reshaped(dy, self.dims) if reduction == _NONE else t.div(dy, total) if reduction == _MEAN else dy
        return self.weighted(t.neg(dy))

    def spread(self, slope: Any, dims: list[int]) -> Any:
        g = self._t.counting()
        is_own = g.cmp_eq(g.gen_index(0, self.axis).set_dim(keeping(dims, [self.axis])), self.classes)
        return self._t.where(is_own.set_data_type(DataType.BOOLEAN), slope, 0)


@rule("nll_loss_forward", "nll_loss2d_forward", integers=True, any_size=True)
def _nll(t: Translation, x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignored: int) -> list[Any]:
    return _Targets(t, x, target, weight, ignored).loss(x, reduction)


@rule("nll_loss_backward", "nll_loss2d_backward", integers=True, promotes=False, any_size=True)
def _nll_backward(t: Translation, dy: Tensor, x: Tensor, target: Tensor, weight: Tensor | None, *rest: Any) -> Tensor:
    reduction, ignored, total = rest
    targets = _Targets(t, x, target, weight, ignored)
    return t.laid_out(targets.spread(targets.slope(dy, reduction, total), x.get_dim()), t.result.dims, x)


# Cross-entropy is two operators of dnnjit's own. Between them go the logits, and two statistics of each sample.


def _statistics(x: Any) -> tuple[Any, Any]:
    x, axis = x.to(torch.promote_types(x.dtype, torch.float32)), min(x.dim() - 1, 1)
    peak = x.amax(axis, keepdim=True)
    return peak, (x - peak).exp().sum(axis, keepdim=True).log()


def _forward_in_torch(x: Any, *rest: Any) -> tuple[Any, ...]:
    return *_FORWARD[x.dim() > 2](x.log_softmax(min(x.dim() - 1, 1)), *rest), *_statistics(x)


def _backward_in_torch(dy: Any, x: Any, peak: Any, logarithm: Any, *rest: Any) -> Any:
    scores = (x - peak - logarithm).to(x.dtype)
    dscores = _BACKWARD[x.dim() > 2](dy, scores, *rest)
    return aten._log_softmax_backward_data(dscores, scores, min(x.dim() - 1, 1), x.dtype)


_SETTINGS = "Tensor target, Tensor? weight, int reduction, SymInt ignore_index"
_cross_entropy = define_operator(
    f"cross_entropy(Tensor logits, {_SETTINGS}) -> (Tensor, Tensor, Tensor, Tensor)",
    _forward_in_torch,
    _forward_in_torch,
)
_cross_entropy_backward = define_operator(
    f"cross_entropy_backward(Tensor dy, Tensor logits, Tensor peak, Tensor logarithm, {_SETTINGS}, Tensor total)"
    " -> Tensor",
    _backward_in_torch,
    _backward_in_torch,
)


def _scores(t: Translation, x: Tensor, peak: Tensor, logarithm: Tensor) -> Any:
    return t.sub(t.sub(x, peak), logarithm).set_data_type(x.get_data_type())


@rule(_cross_entropy.name(), integers=True, any_size=True)
def _forward(t: Translation, x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignored: int) -> Any:
    targets = _Targets(t, x, target, weight, ignored)
    peak = t.reduced(x, [targets.axis], "MAX")
    logarithm = t.log(t.reduced(t.exp(t.sub(x, peak)), [targets.axis], "ADD"))
    return [*targets.loss(_scores(t, x, peak, logarithm), reduction), peak, logarithm]


@rule(_cross_entropy_backward.name(), integers=True, promotes=False, any_size=True)
def _backward(t: Translation, dy: Tensor, x: Tensor, peak: Tensor, logarithm: Tensor, *rest: Any) -> Tensor:
    target, weight, reduction, ignored, total = rest
    targets = _Targets(t, x, target, weight, ignored)
    slope = targets.slope(dy, reduction, total).set_data_type(t.result.dtype)
    dx = t.sub(targets.spread(slope, x.get_dim()), t.mul(t.exp(_scores(t, x, peak, logarithm)), slope))
    return t.laid_out(dx, t.result.dims, x)


def save_logits(joint: GraphModule) -> None:
    """Where a log-softmax serves only a likelihood, let the backward pass work its results out again."""
    for scores in joint.graph.find_nodes(op="call_function", target=aten._log_softmax.default):
        match sorted(scores.users, key=lambda user: (user.target not in _FORWARD, user.target not in _BACKWARD)):
            case [loss, slope, last] if loss.target in _FORWARD and slope.target in _BACKWARD:
                rank = scores.meta["val"].dim()
                is_plain = scores.args[1] % rank == min(rank - 1, 1) and not scores.args[2]
                is_chain = last.target is aten._log_softmax_backward_data.default and list(slope.users) == [last]
                if is_plain and is_chain:
                    _join(joint, scores.args[0], loss, slope, last)
    joint.graph.eliminate_dead_code()
    joint.recompile()


def _retarget(node: Node, target: Callable[..., Any], *arguments: Any) -> None:
    node.target, node.args = target, arguments


def _join(joint: GraphModule, logits: Node, loss: Node, slope: Node, last: Node) -> None:
    graph, statistics = joint.graph, []
    _retarget(loss, _cross_entropy, logits, *loss.args[1:])
    loss.meta["val"] = (*loss.meta["val"], *_statistics(logits.meta["val"]))
    for at in (2, 3):
        with graph.inserting_after(loss):
            statistics.append(graph.call_function(operator.getitem, (loss, at)))
        statistics[-1].meta.update(loss.meta, val=loss.meta["val"][at])

    def again(node: Node) -> Node:
        """A wider copy of the logits is not worth saving either."""
        if node.target not in _REPEATED:
            return node
        copy = graph.call_function(node.target, (again(node.args[0]), *node.args[1:]), node.kwargs)
        copy.meta.update(last.meta, val=node.meta["val"])
        return copy

    with graph.inserting_before(last):
        _retarget(last, _cross_entropy_backward, slope.args[0], again(logits), *statistics, *slope.args[2:])
