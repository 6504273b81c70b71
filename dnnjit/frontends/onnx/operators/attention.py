"""Attention and rotary embedding: ONNX's own, and ONNX Runtime's."""

from __future__ import annotations

import math
from typing import Any

from dnnjit._errors import NotSupportedError
from dnnjit.frontends.onnx.algebra.arrays import (
    along,
    element,
    joined,
    matmul,
    moved,
    padded,
    part,
    repeated,
    reshaped,
    safe_softmax,
    scattered,
    softmax,
    split,
    stacked,
    taken,
    total,
    unsqueezed,
)
from dnnjit.frontends.onnx.algebra.sizes import Dim, is_same
from dnnjit.frontends.onnx.algebra.types import BOOL, INT64, from_code
from dnnjit.frontends.onnx.algebra.values import (
    Value,
    cast,
    equal,
    expanded,
    known,
    pointwise,
    positions,
    where,
    widened,
)
from dnnjit.frontends.onnx.operators.table import MICROSOFT, inputs, numbers, rule


def _heads(x: Value, count: Dim) -> Value:
    """From [batch, length, features], unless it is [batch, heads, length, head size] already."""
    return x if x.rank == 4 else moved(reshaped(x, [*x.dims[:2], count, x.dims[2] // count]), 2, 1)


def _features(x: Value) -> Value:
    return reshaped(moved(x, 1, 2), [x.dims[0], x.dims[2], x.dims[1] * x.dims[3]])


def _rotated(x: Value, at: Value | None, cosines: Value, sines: Value, is_interleaved: int) -> Value:
    """x has heads. The positions are [batch or 1, length], and without them the tables have those axes."""
    half = cosines.dims[-1]
    cosines, sines = (unsqueezed(taken(table, [at]) if at else table, 1) for table in (cosines, sines))
    axis, pairs = (-1, [half, 2]) if is_interleaved else (-2, [2, half])
    turning, rest = split(x, 3, [2 * half, x.dims[3] - 2 * half])
    a, b = (element(reshaped(turning, [*x.dims[:3], *pairs]), axis, side) for side in (0, 1))
    turned = [a * cosines - b * sines, a * sines + b * cosines]
    return joined([reshaped(stacked(turned, -1), turning.dims), rest] if is_interleaved else [*turned, rest], 3)


@rule("RotaryEmbedding")
def _standard_rotary(
    x: Value,
    cosines: Value,
    sines: Value,
    at: Value | None = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Value:
    heads = _heads(x, num_heads)
    cosines, sines = (part(table, -1, 0, (rotary_embedding_dim or heads.dims[3]) // 2) for table in (cosines, sines))
    y = _rotated(heads, at, cosines, sines, interleaved)
    return y if x.rank == 4 else _features(y)


@rule(MICROSOFT + "RotaryEmbedding", is_packed_batching=(0,), scale=(1,))
def _rotary(
    x: Value,
    at: Value,
    cosines: Value,
    sines: Value,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    **_: Any,
) -> Value:
    heads = _heads(x, num_heads or x.dims[-1] // (2 * cosines.dims[-1]))
    at = at if at.rank == 2 else unsqueezed(positions(heads.dims[2]) + reshaped(at, []), 0)
    y = _rotated(heads, at, cosines, sines, interleaved)
    return y if x.rank == 4 else _features(y)


def _scores(q: Value, k: Value, scale: float) -> Value:
    return matmul(q, moved(k, -1, -2)) * (scale or 1 / math.sqrt(q.dims[-1]))


@rule(
    "Attention",
    takes=("q_num_heads", "kv_num_heads", "is_causal", "left_window_size", "right_window_size"),
    qk_matmul_output_mode=range(4),
)
def _attention(
    given_q: Value,
    k: Value,
    v: Value,
    *given: Any,
    scale: float | None = None,
    softcap: float = 0,
    softmax_precision: int = 0,
    **attrs: Any,
) -> list[Value]:
    mask, past_k, past_v, lengths = inputs(given, 4)
    q, k, v = _heads(given_q, attrs.get("q_num_heads")), *(_heads(x, attrs.get("kv_num_heads")) for x in (k, v))
    k, v = (joined([past, new], 2) if past else new for past, new in ((past_k, k), (past_v, v)))
    (queries, keys), group = (q.dims[2], k.dims[2]), q.dims[1] // k.dims[1]
    scale = 1 / math.sqrt(q.dims[3]) if scale is None else scale
    if widened(q) is q:
        raw = matmul(q, moved(repeated(k, 1, group), -1, -2)) * scale
    else:  # as ONNX defines it, which keeps 16-bit scores in range
        raw = matmul(q * math.sqrt(scale), moved(repeated(k, 1, group), -1, -2) * math.sqrt(scale))
    scores = capped = pointwise("tanh", raw / softcap) * softcap if softcap > 0 else raw
    behind = (
        positions(queries, 1)
        - positions(keys)
        + (along(lengths, 0, 4) - queries if lengths else past_k.dims[2] if past_k else 0)
    )
    conditions = [behind >= 0] if attrs.get("is_causal") else []
    for distance, side in ((behind, "left"), (-behind, "right")):
        conditions += [distance <= reach] if (reach := attrs.get(f"{side}_window_size", -1)) >= 0 else []
    conditions += [positions(keys) < along(lengths, 0, 4)] if lengths else []
    if mask:
        mask = padded(mask, {mask.rank - 1: (0, keys - mask.dims[-1])}, 0 if mask.dtype == BOOL else -math.inf)
        scores = where(mask, scores, -math.inf) if mask.dtype == BOOL else scores + mask
    for condition in conditions:
        scores = where(condition, scores, -math.inf)
    weights = cast(safe_softmax(cast(scores, from_code(softmax_precision) if softmax_precision else q.dtype)), q.dtype)
    y = matmul(weights, repeated(v, 1, group))
    return [
        y if given_q.rank == 4 else _features(y),
        k,
        v,
        (raw, capped, scores, weights)[attrs.get("qk_matmul_output_mode", 0)],
    ]


def _kept_keys(mask: Value, batch: Dim, keys: Dim) -> Value:
    if mask.rank in (2, 3):
        return reshaped(mask > 0, [mask.dims[0], 1, mask.dims[1] if mask.rank == 3 else 1, mask.dims[-1]])
    if mask.rank != 1 or (mask.count != batch and mask.count != 2 * batch):
        raise NotSupportedError(f"dnnjit lacks a mask of the shape {mask.shown}")
    end, *start = (along(each, 0, 4) for each in split(cast(mask, INT64), 0, 1 if mask.count == batch else 2))
    return (positions(keys) < end) & (positions(keys) >= start[0]) if start else positions(keys) < end


def _attended(q: Value, k: Value, v: Value, mask: Any, bias: Any, attrs: dict[str, Any]) -> Value:
    scores, queries, keys = total([_scores(q, k, attrs.get("scale", 0)), bias]), q.dims[2], k.dims[2]
    if mask:
        scores = scores + where(
            _kept_keys(mask, q.dims[0], keys), 0, known(attrs.get("mask_filter_value", -10000), q.dtype)
        )
    if attrs.get("unidirectional"):
        scores = where(positions(keys) <= positions(queries, 1) + (keys - queries), scores, -math.inf)
    return _features(matmul(softmax(scores, -1), v))


def _refuse(names: str, given: Any) -> None:
    for name, x in zip(names.split(), given):
        if x:
            raise NotSupportedError(f"dnnjit lacks its input {name}")


_ATTENTION = ("scale", "mask_filter_value", "unidirectional")


@rule(MICROSOFT + "Attention", takes=_ATTENTION, do_rotary=(0,), past_present_share_buffer=(0,))
def _projected_attention(
    x: Value, w: Value, *given: Any, num_heads: int, qkv_hidden_sizes: Any = (), **attrs: Any
) -> list[Value]:
    bias, mask, past, score_bias = inputs(given, 4)
    _refuse("past_sequence_length", given[4:])
    q, k, v = (_heads(each, num_heads) for each in split(total([matmul(x, w), bias]), 2, qkv_hidden_sizes or 3))
    if past:
        k, v = (joined([element(past, 0, side), new], 2) for side, new in enumerate((k, v)))
    return [_attended(q, k, v, mask, score_bias, attrs), *([stacked([k, v])] if is_same(k.dims[3], v.dims[3]) else [])]


@rule(MICROSOFT + "MultiHeadAttention", takes=_ATTENTION)
def _multi_head_attention(q: Value, *given: Any, num_heads: int, **attrs: Any) -> list[Value]:
    k, v, bias, mask, score_bias, past_k, past_v = inputs(given, 7)
    _refuse("past_sequence_length cache_indirection", given[7:])
    if not v:
        raise NotSupportedError("dnnjit lacks its packed inputs")
    q, k, v = (_heads(each, num_heads) for each in (q, k, v))
    if bias:  # keys and values that came with heads have had theirs
        parts = split(bias, 0, [num_heads * each.dims[3] for each in (q, k, v)])[: 1 if given[0].rank == 4 else 3]
        q, k, v = (total([x, b and reshaped(b, [num_heads, 1, -1])]) for x, b in zip((q, k, v), [*parts, None, None]))
    k, v = (joined([past, new], 2) if past else new for past, new in ((past_k, k), (past_v, v)))
    return [_attended(q, k, v, mask, score_bias, attrs), k, v]


@rule(
    MICROSOFT + "GroupQueryAttention",
    takes=("scale", "softcap", "local_window_size", "do_rotary", "rotary_interleaved"),
    smooth_softmax=(0, -1),
    qk_output=(0,),
)
def _grouped_attention(q: Value, *given: Any, num_heads: int, kv_num_heads: int, **attrs: Any) -> list[Value]:
    k, v, past_k, past_v, last, longest, cosines, sines, given_places, bias = inputs(given, 10)
    _refuse("head_sink k_scale v_scale q_norm_weight k_norm_weight", given[10:])
    if k:
        q, k, v = _heads(q, num_heads), _heads(k, kv_num_heads), _heads(v, kv_num_heads)
    else:
        q, k, v = split(_heads(q, num_heads + 2 * kv_num_heads), 1, [num_heads, kv_num_heads, kv_num_heads])
    (batch, _, queries, _), (keys,) = q.dims, numbers(longest)
    # A first prompt starts at 0, however it is padded. Later tokens end at their sample's last place.
    lengths = along(cast(last, INT64) + 1, 0, 2)
    at = expanded(
        positions(queries) + where(equal(known(keys, INT64), queries), 0, lengths - queries), [batch, queries]
    )
    if attrs.get("do_rotary"):
        q, k = (_rotated(x, given_places or at, cosines, sines, attrs.get("rotary_interleaved", 0)) for x in (q, k))
    if past_k and not past_k.is_empty:
        room = keys - past_k.dims[2] if keys > past_k.dims[2] else 0
        places = reshaped(at, [batch, 1, queries, 1])
        k, v = (
            scattered(padded(past, {2: (0, room)}), expanded(places, x.dims), x, 2)
            for past, x in ((past_k, k), (past_v, v))
        )
    groups = [batch, kv_num_heads, num_heads // kv_num_heads]
    scores = _scores(reshaped(q, [*groups, *q.dims[2:]]), unsqueezed(k, 2), attrs.get("scale", 0))
    if cap := attrs.get("softcap"):
        scores = pointwise("tanh", scores / cap) * cap
    if bias:
        bias = expanded(padded(bias, {3: (0, k.dims[2] - bias.dims[3])}), [batch, num_heads, 1, 1])
        scores = scores + reshaped(bias, [*groups, *bias.dims[2:]])
    behind = reshaped(at, [batch, 1, 1, queries, 1]) - positions(k.dims[2])
    is_seen = behind >= 0
    if (window := attrs.get("local_window_size", -1)) >= 0:
        is_seen = is_seen & (behind < window)
    y = matmul(softmax(where(is_seen, scores, -math.inf), -1), unsqueezed(v, 2))
    return [_features(reshaped(y, [batch, num_heads, queries, v.dims[3]])), k, v]
