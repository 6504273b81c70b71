"""The operators that nn.MultiheadAttention and nn.TransformerEncoderLayer call in inference, written out."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from torch.nn import functional


def _attend(inputs: Sequence[Any], heads: int, parameters: Sequence[Any], mask: Any, mask_type: Any) -> Any:
    """Gives the result and the weights. As in eager code, a mask hides wherever it is not 0."""
    weight, bias, *output = parameters
    if inputs[0] is inputs[1] is inputs[2]:
        projected = functional.linear(inputs[0], weight, bias).chunk(3, -1)
    else:
        projected = map(functional.linear, inputs, weight.chunk(3), bias.chunk(3))
    q, k, v = (x.unflatten(-1, (heads, -1)).transpose(1, 2) for x in projected)
    scores = q @ k.mT * (1 / math.sqrt(q.shape[3]))
    if mask is not None:
        scores = scores.masked_fill((mask[:, None, None] if mask_type == 1 else mask) != 0, -math.inf)
    weights = scores.softmax(-1)
    return functional.linear((weights @ v).transpose(1, 2).flatten(2), *output), weights


def multi_head_attention(*arguments: Any) -> Any:
    query, key, value, _, heads, *parameters, mask, needs_weights, averages, mask_type = arguments
    result, weights = _attend((query, key, value), heads, parameters, mask, mask_type)
    return result, (weights.mean(1) if averages else weights) if needs_weights else query.new_empty(0)


def encoder_layer(x: Any, width: int, heads: int, *rest: Any) -> Any:
    (uses_gelu, norm_first, epsilon), norms, linears = rest[4:7], rest[7:11], rest[11:15]

    def feed_forward(x: Any) -> Any:
        hidden = (functional.gelu if uses_gelu else functional.relu)(functional.linear(x, *linears[:2]))
        return functional.linear(hidden, *linears[2:])

    def attend(x: Any) -> Any:
        return _attend((x, x, x), heads, rest[:4], *rest[15:])[0]

    for block, affine in zip((attend, feed_forward), (norms[:2], norms[2:])):
        if norm_first:
            x = x + block(functional.layer_norm(x, [width], *affine, epsilon))
        else:
            x = functional.layer_norm(x + block(x), [width], *affine, epsilon)
    return x
