"""From cuDNN's and torch's ways of asking for attention to a node's inputs and attributes."""

from __future__ import annotations

import enum
import numbers
from collections.abc import Mapping
from typing import Any

from dnnjit._errors import GraphError
from dnnjit.operations.arguments import Named, choice, integers


class DiagonalAlignment(Named):
    TOP_LEFT = enum.auto()
    BOTTOM_RIGHT = enum.auto()


class AttentionImplementation(Named):
    """All three give the same kernels."""

    AUTO = enum.auto()
    COMPOSITE = enum.auto()
    UNIFIED = enum.auto()


def attributes(**given: Any) -> dict[str, Any]:
    """Checked, and with every one that a node has."""
    attrs: dict[str, Any] = {"left": None, "right": None, "bottom_right": False, "alibi": False, "dropout": 0.0} | given
    for key, what, least in (
        ("left", "the band's left bound", 1),
        ("right", "the band's right bound", 0),
        ("max_seq_len_kv", "paged_attention_max_seq_len_kv", 1),
    ):
        if attrs.setdefault(key, None) is not None:
            (attrs[key],) = integers([attrs[key]], what)
            if attrs[key] < least:
                raise GraphError(f"{what} must be at least {least}, not {attrs[key]}")
            attrs[key] = min(attrs[key], 2**30)  # no sequence is longer, and sums of positions stay in 32 bits
    if not (isinstance(attrs["dropout"], numbers.Real) and 0 <= float(attrs["dropout"]) < 1):
        raise GraphError(f"dropout's probability must be at least 0 and below 1, not {attrs['dropout']!r}")
    is_banded = attrs["left"] is not None or attrs["right"] is not None
    settled = {"bottom_right": bool(attrs["bottom_right"]) and is_banded, "alibi": bool(attrs["alibi"])}
    return attrs | settled | {"dropout": float(attrs["dropout"])}


def from_cudnn(given: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The inputs, by port, and the attributes, from the arguments of `sdpa` or `sdpa_backward`."""
    same = ("q", "k", "v", "bias", "block_mask", "seq_len_q", "seq_len_kv", "sink_token", "o", "stats")
    inputs = {name: given.get(name) for name in same} | {"do": given.get("dO")}
    inputs |= {f"page_table_{side}": given.get(f"paged_attention_{side}_table") for side in "kv"}
    inputs["scale"] = 1.0 if given["attn_scale"] is None else given["attn_scale"]
    if len({bool(given["use_padding_mask"]), inputs["seq_len_q"] is not None, inputs["seq_len_kv"] is not None}) > 1:
        raise GraphError("use_padding_mask, seq_len_q and seq_len_kv come together, or not at all")
    if (inputs["page_table_k"] or inputs["page_table_v"]) and not given["use_padding_mask"]:
        raise GraphError("paged keys and values need use_padding_mask, with seq_len_q and seq_len_kv")

    left, right = given["diagonal_band_left_bound"], given["diagonal_band_right_bound"]
    if (window := given["sliding_window_length"]) is not None:
        if left is not None:
            raise GraphError("sliding_window_length is another name for diagonal_band_left_bound: give only one")
        left = window
    bottom_right = choice(DiagonalAlignment, given["diagonal_alignment"]) is DiagonalAlignment.BOTTOM_RIGHT
    if given["use_causal_mask"] and given["use_causal_mask_bottom_right"]:
        raise GraphError("give use_causal_mask or use_causal_mask_bottom_right, not both")
    if given["use_causal_mask"] or given["use_causal_mask_bottom_right"]:
        if right not in (None, 0):
            raise GraphError(f"a causal mask is a diagonal_band_right_bound of 0, not {right!r}")
        right, bottom_right = 0, given["use_causal_mask_bottom_right"]
    if given["use_alibi_mask"] and right != 0:
        raise GraphError("use_alibi_mask needs a causal mask, or a diagonal_band_right_bound of 0")

    probability = 0.0
    match given["dropout"]:
        case None:
            pass
        case (numbers.Real() as number, seed, offset):
            probability, inputs["seed"], inputs["offset"] = float(number), seed, offset
        case (mask, scale) | (mask, scale, _) if not isinstance(mask, numbers.Real):
            inputs["dropout_mask"], inputs["dropout_scale"] = mask, scale
        case other:
            raise GraphError(f"dropout must be (probability, seed, offset) or (mask, scale), not {other!r}")
    return inputs, attributes(
        left=left,
        right=right,
        bottom_right=bottom_right,
        alibi=given["use_alibi_mask"],
        dropout=probability,
        max_seq_len_kv=given.get("paged_attention_max_seq_len_kv"),
    )


def band(causal: bool, window: object) -> dict[str, Any]:
    """A window is the greatest distance plus 1, or the greatest distances to the left and right; -1 is unbounded."""
    if window is None:
        return {"right": 0 if causal else None}
    if isinstance(window, numbers.Integral):
        if int(window) < 1:
            raise GraphError(f"a window holds at least the query's own position, so it cannot be {window}")
        window = (int(window) - 1,) * 2
    if not isinstance(window, tuple | list) or len(window) != 2:
        raise GraphError(f"a window is an integer or a pair of them, not {window!r}")
    left, right = (None if side in (None, -1) else integers([side], "a window")[0] for side in window)
    if min(left or 0, right or 0) < 0:
        raise GraphError(f"each side of a window is at least 0, or -1 for no bound, not {window!r}")
    return {"left": None if left is None else left + 1, "right": 0 if causal else right}
