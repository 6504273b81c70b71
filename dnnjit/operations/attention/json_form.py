"""Attention in hipDNN's words, which its JSON and its attribute objects share."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

from dnnjit._errors import GraphError
from dnnjit._spec import NodeSpec
from dnnjit.operations.attention.arguments import AttentionImplementation, DiagonalAlignment, from_cudnn
from dnnjit.operations.entry import OPERATIONS, Attrs
from dnnjit.operations.json_form import PREFIX, SUFFIX, Inlined, Json, JsonForm, Reading, Tensors

_TYPES = {"sdpa": "SdpaAttributes", "sdpa_backward": "SdpaBackwardAttributes"}
_PORT_NAMES = {"bias": "attn_mask"} | {
    port: PREFIX + port for port in ("mask", "raw_score", "score", "dstats", "raw_dscore", "dscore")
}
_COMMON = "q k v attn_mask scale seq_len_q seq_len_kv seed offset dropout_mask dropout_scale"
# The tensor keys that hipDNN's reader needs, null or not.
_KEYS = {
    "sdpa": {
        "inputs": f"{_COMMON} page_table_k page_table_v block_mask sink_token"
        " descale_q descale_k descale_v descale_s scale_s scale_o",
        "outputs": "o stats max sum_exp rng_dump amax_s amax_o",
    },
    "sdpa_backward": {"inputs": f"{_COMMON} o do stats dropout_scale_inv", "outputs": "dq dk dv dbias"},
}
_FLAGS = ("alibi_mask", "padding_mask", "causal_mask", "causal_mask_bottom_right")
_BOUNDS = ("left_bound", "right_bound", "max_seq_len_kv")


def add_node(graph: Any, op: str, given: Mapping[str, Any], wanted: Mapping[str, Any], options: Attrs) -> Json:
    """`given` has inputs under their ports, and settings under hipDNN's keys. Gives the results by port."""
    left, right = (None if given.get(key) == -1 else given.get(key) for key in _BOUNDS[:2])
    scale = given.get("scale") or given.get("attn_scale_value")
    inputs, attrs = from_cudnn(
        {
            **given,
            "attn_scale": scale,
            "use_alibi_mask": given.get("alibi_mask", False),
            "use_padding_mask": given.get("padding_mask", False),
            "use_causal_mask": given.get("causal_mask", False),
            "use_causal_mask_bottom_right": given.get("causal_mask_bottom_right", False),
            "sliding_window_length": None,
            "diagonal_alignment": given.get("diagonal_alignment", DiagonalAlignment.TOP_LEFT),
            "diagonal_band_left_bound": left,
            "diagonal_band_right_bound": right,
            "dropout": (given.get("dropout_probability") or 0.0, None, None),
            "paged_attention_k_table": given.get("page_table_k"),
            "paged_attention_v_table": given.get("page_table_v"),
            "paged_attention_max_seq_len_kv": given.get("max_seq_len_kv"),
        }
    )
    if wanted.get("dsink_token") and not given.get("sink_token"):
        raise GraphError("dsink_token needs sink_token")
    if not any(wanted.values()):
        raise GraphError("it has no output")
    results: Json = graph._attend(op, {**given, "scale": inputs["scale"]}, wanted, options, attrs)
    return results


def require_seed(given: Mapping[str, Any]) -> None:
    """hipDNN has no seed of its own, and without one a backward graph could not drop what its forward one did."""
    if given.get("dropout_probability") and not (given.get("seed") or given.get("dropout_mask")):
        raise GraphError("dropout_probability needs a seed tensor, or a dropout_mask")


def _add(op: str, graph: Any, node: Reading, options: Attrs) -> tuple[Any, ...]:
    fields, operation = node.fields, OPERATIONS[op]
    given = operation.by_name(node.arguments)
    given |= {key: fields.get(key, bool, False) for key in _FLAGS}
    given |= {key: fields.get(key, int) for key in _BOUNDS if key in fields.present}
    given["dropout_probability"] = fields.number("dropout_probability")
    for key, kind in (("diagonal_alignment", DiagonalAlignment), ("implementation", AttentionImplementation)):
        names = {member.name.lower(): member for member in kind}
        given[key] = fields.choice(key, names, next(iter(names)))
    if fields.data_type("mma_core_mode").is_tiny:
        fields.refuse(f"'mma_core_mode' is {fields.present['mma_core_mode']!r}, but attention takes 16 bits or more")
    if fields.get("type", str) in _TYPES.values():
        require_seed(given)
    wanted = {port.name: operation.json.key(port.name) in fields.present for port in operation.outputs}
    return tuple(add_node(graph, op, given, wanted, options).values())


def _used(node: NodeSpec) -> set[str]:
    ports = OPERATIONS[node.op].by_name(node.inputs, node.outputs)
    return {_PORT_NAMES.get(port, port) for port, at in ports.items() if at is not None}


def _can_say(node: NodeSpec, tensors: Tensors) -> bool:
    """Not with keys that only hipDNN's later revisions have, which the earlier ones would pass over."""
    used = _used(node)
    needed = {"seed", "offset"} if node.attrs["dropout"] else set()
    needed |= {"dq", "dk", "dv"} if node.op == "sdpa_backward" else set()
    return needed <= used <= set(" ".join(_KEYS[node.op].values()).split())


def _group(op: str) -> str:
    return "parameters" if op == "sdpa_backward" else "attributes"


def _write(node: NodeSpec, tensors: Tensors) -> Json:
    attrs, used = node.attrs, _used(node)
    is_causal = attrs["left"] is None and attrs["right"] == 0
    settings = {
        "alibi_mask": attrs["alibi"],
        "padding_mask": "seq_len_q" in used,
        "causal_mask": is_causal and not attrs["bottom_right"],
        "causal_mask_bottom_right": is_causal and attrs["bottom_right"],
        "dropout_probability": attrs["dropout"] or None,
        "attn_scale_value": None,
        "left_bound": attrs["left"],
        "right_bound": None if is_causal else attrs["right"],
        "diagonal_alignment": "BOTTOM_RIGHT" if attrs["bottom_right"] else "TOP_LEFT",
    }
    if node.op != "sdpa_backward":
        settings |= {"generate_stats": "stats" in used, "max_seq_len_kv": attrs["max_seq_len_kv"]}
        settings |= {"mma_core_mode": "unset", "implementation": "AUTO"}
    keys = _KEYS[node.op] if node.op in _KEYS and _can_say(node, tensors) else {}
    unused = {side: {key + SUFFIX: None for key in own.split() if key not in used} for side, own in keys.items()}
    return unused | {_group(node.op): settings}


def form(op: str) -> JsonForm:
    return JsonForm(
        _TYPES.get(op, ""),
        _write,
        hipdnn_can_say=_can_say,
        port_names=_PORT_NAMES,
        other_keys=["dropout_scale_inv" + SUFFIX] * (op == "sdpa_backward"),  # it follows from dropout_scale
        writes_absent_ports=False,
        inlined=Inlined("scale", _group(op), "attn_scale_value", 1.0),
        add=partial(_add, op),
    )
