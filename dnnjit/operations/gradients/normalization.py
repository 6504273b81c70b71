"""The gradients of normalisations, and of their backward operations."""

from __future__ import annotations

import math
from typing import Any

from dnnjit._errors import NotSupportedError
from dnnjit.operations.entry import Backward


def forward_gradient(op: str, node: Backward) -> list[Any]:
    g, (x, scale, bias, *rest), statistics, dy = node.g, node.inputs, node.outputs[1:3], node.losses[0]
    if any(node.losses[3:]):
        raise NotSupportedError(f"{node.label}: its running statistics have no gradient")
    if not all(statistics):  # the inference phase saved none
        _, *statistics = getattr(g, op)("TRAINING", x, scale, bias, *rest)
    dx, dscale, dbias = getattr(g, f"{op}_backward")(dy, x, scale, *statistics) if dy else (None, None, None)
    for term in _through_statistics(node, statistics):
        dx = g.add(dx, term) if dx else term
    return [dx, dscale, dbias if dbias and bias and bias.get_dim() == scale.get_dim() else dy]


def _through_statistics(node: Backward, statistics: Any) -> list[Any]:
    """Terms of x's gradient. A second derivative has them, since a backward operation reads the statistics."""
    if not any(losses := node.losses[1 : 1 + len(statistics)]):
        return []
    g, x, (*mean, inverse), (*of_mean, of_inverse) = node.g, node.inputs[0], statistics, losses
    share = node.passed(math.prod(inverse.get_dim()) / math.prod(x.get_dim()))
    terms = [g.mul(loss, share) for loss in of_mean if loss]
    if of_inverse:
        factor = g.mul(g.mul(of_inverse, g.neg(share)), g.mul(inverse, g.mul(inverse, inverse)))
        terms.append(g.mul(g.sub(x, *mean) if mean else x, factor))
    return terms


def inference_gradient(node: Backward) -> list[Any]:
    g, dy, (x, mean, spread, scale, _, *epsilon) = node.g, node.loss, node.inputs
    inverse = g.rsqrt(g.add(spread, *epsilon)) if epsilon else spread
    dx, centred = g.mul(dy, g.mul(inverse, scale)), g.mul(dy, g.sub(x, mean))
    by_spread = g.mul(scale, g.mul(g.pow(inverse, 3), -0.5)) if epsilon else scale
    return [dx, g.neg(dx), g.mul(centred, by_spread), g.mul(centred, inverse), dy]


def backward_gradient(node: Backward) -> list[Any]:
    """The operation is written out, on copies of its inputs, and that is differentiated."""
    g, dims = node.g, node.inputs[1].get_dim()
    copies = [given and g.identity(given) for given in node.inputs[:5]]
    dy, x, scale, *statistics = copies
    is_centred = len(statistics) == 2

    def averaged(terms: Any) -> Any:
        kept = [1 if axis in node.attrs["axes"] else size for axis, size in enumerate(dims)]
        return g.reduction(terms, "AVG").set_dim(kept)

    centred = g.sub(x, statistics[0] or averaged(x)) if is_centred else x
    inverse = statistics[-1] or g.rsqrt(g.add(averaged(g.mul(centred, centred)), node.inputs[5]))
    normal, scaled = g.mul(centred, inverse), g.mul(dy, scale)
    rest = g.sub(scaled, g.mul(normal, averaged(g.mul(scaled, normal))))
    results = g.mul(inverse, g.sub(rest, averaged(scaled)) if is_centred else rest), g.mul(dy, normal), g.identity(dy)
    losses = {y: g.identity(loss).set_dim(dims) for y, loss in zip(results, node.losses) if loss}
    return list(g._gradients(losses, list(filter(None, copies))))
