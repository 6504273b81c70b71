"""Attention in JSON: hipDNN's keys, the round trip, and bad files."""

import json

import numpy as np
import pytest
from hypothesis import strategies as st

import dnnjit
from dnnjit import Graph, GraphError, NotSupportedError, data_type
from tests.graph.test_json import load, round_trip
from tests.support import HALF, handle, output
from tests.sweeps import drawn

B, H, QUERIES, KEYS, D = 2, 2, 3, 5, 4
FORWARD, BACKWARD = "SdpaAttributes", "SdpaBackwardAttributes"
COMMON = "q k v attn_mask scale seq_len_q seq_len_kv seed offset dropout_mask dropout_scale"
SETTINGS = (
    "alibi_mask padding_mask causal_mask causal_mask_bottom_right dropout_probability attn_scale_value left_bound "
    "right_bound diagonal_alignment"
)


def qkv(g):
    return [g.tensor([B, H, n, D], name=name) for name, n in zip("qkv", (QUERIES, KEYS, KEYS))]


def padded(g):
    q, kv = (g.tensor([B, 1, 1, 1], data_type="int32", name=name) for name in ("lq", "lk"))
    return {"use_padding_mask": True, "seq_len_q": q, "seq_len_kv": kv}


def counter(g):
    return g.tensor([1, 1, 1, 1], data_type="int64")


def capped(g, score):
    return g.tanh(g.mul(score, 0.5))


# The keywords that `sdpa` and `sdpa_backward` share, and whether hipDNN can say each node.
SHARED = {
    "plain": (lambda g: {}, True, True),
    "scale": (lambda g: {"attn_scale": 0.25}, True, True),
    "whole scale": (lambda g: {"attn_scale": 2}, True, True),
    "scale by value": (lambda g: {"attn_scale": g.tensor([1, 1, 1, 1], is_pass_by_value=True)}, True, True),
    "bias": (lambda g: {"bias": g.tensor([1, H, QUERIES, KEYS])}, True, True),
    "alibi": (lambda g: {"use_causal_mask": True, "use_alibi_mask": True}, True, True),
    "bottom right": (lambda g: {"use_causal_mask_bottom_right": True} | padded(g), True, True),
    "window": (lambda g: {"use_causal_mask_bottom_right": True, "sliding_window_length": 2}, True, True),
    "band": (lambda g: {"diagonal_band_right_bound": 1, "diagonal_alignment": "BOTTOM_RIGHT"}, True, True),
    "dropout": (lambda g: {"dropout": (0.25, counter(g), counter(g))}, True, True),
    "no dropout": (lambda g: {"dropout": (0.0, counter(g), counter(g))}, True, True),
    "dropout mask": (lambda g: {"dropout": (g.tensor([B, H, QUERIES, KEYS]), 2.0)}, True, True),
    "sink": (lambda g: {"sink_token": g.tensor([1, H, 1, 1])}, True, False),
    "score function": (lambda g: {"score_mod": capped}, False, False),
}


def both_ways(keywords, dtype=HALF):
    g = Graph("attention", dtype)
    (q, k, v), keywords = qkv(g), keywords(g)
    o, stats = g.sdpa(q, k, v, generate_stats=True, name="forward", **keywords)
    results = {"dBias": g.tensor_like(keywords["bias"])} if "bias" in keywords else {}
    results |= {"dSink_token": g.tensor([1, H, 1, 1])} if "sink_token" in keywords else {}
    do = g.tensor_like(o, "do")
    output(o, stats, *g.sdpa_backward(q, k, v, o, do, stats, name="backward", **keywords, **results))
    return g


def named(document, name):
    return next(entry for entry in document["nodes"] + document["tensors"] if entry["name"] == name)


@pytest.mark.parametrize("case", SHARED)
def test_each_feature_survives_and_is_hipdnns_where_it_can_be(case):
    keywords, is_forward_native, is_backward_native = SHARED[case]
    document = round_trip(both_ways(keywords))
    assert named(document, "forward")["type"] == (FORWARD if is_forward_native else "dnnjit.sdpa")
    assert named(document, "backward")["type"] == (BACKWARD if is_backward_native else "dnnjit.sdpa_backward")
    assert ("dnnjit." in json.dumps(document)) == (not is_backward_native)


@pytest.mark.parametrize("case", [case for case, (_, _, is_native) in SHARED.items() if is_native])
def test_a_native_backward_node_has_exactly_the_keys_that_hipdnn_reads(case):
    node = named(round_trip(both_ways(SHARED[case][0])), "backward")
    assert node["inputs"].keys() == {f"{key}_tensor_uid" for key in f"{COMMON} o do stats dropout_scale_inv".split()}
    assert node["outputs"].keys() == {f"{key}_tensor_uid" for key in ("dq", "dk", "dv", "dbias")}
    assert node["parameters"].keys() == set(SETTINGS.split())


def test_the_public_sample_is_written_back_as_it_was(test_data):
    original = json.loads((test_data / "hipdnn_graphs/sample_sdpa.json").read_text())
    (ours,), (theirs,) = round_trip(load(original))["nodes"], original["nodes"]
    theirs["attributes"] |= {"mma_core_mode": "unset", "generate_stats": False}
    assert ours == theirs


def paged_and_ragged(g):
    q = g.tensor([B, H, QUERIES, D], [QUERIES * H * D, D, H * D, 1], name="q")
    starts = g.tensor([B + 1, 1, 1, 1], name="starts")
    k, v = (g.tensor([7, 1, 2, D], name=name) for name in "kv")
    table = g.tensor([B, 1, 3, 1], name="table")
    o, _ = g.sdpa(
        *(q.set_ragged_offset(starts), k, v),
        **padded(g),
        paged_attention_k_table=table,
        paged_attention_v_table=table,
        paged_attention_max_seq_len_kv=KEYS,
        score_max=g.tensor([B, H, QUERIES, 1]),
        score_sum_exp=g.tensor([B, H, QUERIES, 1]),
        block_mask=g.tensor([B, H, 1, 1]),
        name="forward",
    )
    output(o.set_ragged_offset(starts).set_name("o"))
    return g


def test_pages_and_ragged_offsets_are_hipdnns():
    document = round_trip(paged_and_ragged(Graph()))
    assert "dnnjit." not in json.dumps(document)
    assert named(document, "forward")["attributes"]["max_seq_len_kv"] == KEYS
    ragged = {x["name"]: x["ragged_offset_tensor_uid"] for x in document["tensors"] if "ragged_offset_tensor_uid" in x}
    assert ragged == dict.fromkeys("qo", named(document, "starts")["uid"])


@pytest.mark.parametrize(
    "keywords",
    [
        lambda g: {"mask": g.tensor([QUERIES, KEYS], data_type=data_type.BOOLEAN)},
        lambda g: {"dropout": 0.5},
        lambda g: {"dropout": 0.5, "seed": 7},
        lambda g: {"score_mod": lambda score, batch, head, i, j: score * (i - j + head), "window": (1, 2)},
    ],
    ids=["boolean mask", "no seed", "no offset", "score function"],
)
def test_torchs_attention_and_its_gradient_survive(keywords):
    g = Graph()
    inputs = qkv(g)
    o = output(g.attention(*inputs, name="forward", **keywords(g)))
    output(*g._gradients({o: g.tensor_like(o)}, inputs))
    assert named(round_trip(g), "forward")["type"] == "dnnjit.sdpa"


def forward(**keywords):
    g = Graph(handle=handle("cpu"))
    output(g.sdpa(*qkv(g), name="forward", **keywords)[0].set_name("o"))
    return g


@pytest.mark.parametrize(
    ("settings", "keywords"),
    [
        ({"attn_scale_value": None}, {}),
        ({"attn_scale_value": 2}, {"attn_scale": 2.0}),
        ({"left_bound": -1, "right_bound": -1}, {}),
        ({"left_bound": -1, "right_bound": 0}, {"use_causal_mask": True}),
        ({"causal_mask": True, "diagonal_alignment": "BOTTOM_RIGHT"}, {"use_causal_mask": True}),
        ({"right_bound": 0.0, "diagonal_alignment": "bottom_right"}, {"use_causal_mask_bottom_right": True}),
        ({"left_bound": 2, "causal_mask": True}, {"sliding_window_length": 2, "use_causal_mask": True}),
        ({"mma_core_mode": "HALF", "implementation": "UNIFIED", "dropout_probability": 0}, {}),
        (dict.fromkeys(SETTINGS.split()), {}),
    ],
)
def test_hipdnns_other_spellings_give_the_same_graph(settings, keywords):
    document = json.loads(forward().to_json())
    document["nodes"][0]["attributes"] |= settings
    assert load(document).key() == forward(**keywords).key()


@pytest.mark.parametrize(
    ("where", "changes", "error", "message"),
    [
        ("forward", {"descale_q_tensor_uid": 1}, NotSupportedError, "sdpa has no 'descale_q' tensor"),
        ("forward", {"amax_o_tensor_uid": 1}, NotSupportedError, "sdpa has no 'amax_o' tensor"),
        ("forward", {"mma_core_mode": "fp8_e4m3"}, NotSupportedError, "'mma_core_mode' is 'fp8_e4m3'"),
        ("forward", {"left_bound": 0}, GraphError, "left bound must be at least 1, not 0"),
        ("forward", {"right_bound": "0"}, GraphError, "'right_bound' must be an integer"),
        ("forward", {"causal_mask": "false"}, GraphError, "'causal_mask' must be true or false"),
        ("forward", {"attn_scale_value": "0,5"}, GraphError, "'attn_scale_value' must be a number"),
        ("forward", {"diagonal_alignment": "LEFT"}, GraphError, "not one of top_left, bottom_right"),
        ("forward", {"padding_mask": True}, GraphError, "seq_len_q and seq_len_kv come together"),
        ("forward", {"dropout_probability": 0.5}, GraphError, "needs a seed tensor"),
        ("q", {"ragged_offset_tensor_uid": 99}, GraphError, "no tensor has the uid 99"),
        ("q", {"ragged_offset_tensor_uid": 2}, GraphError, "is ragged, so it needs the padding mask"),
    ],
)
def test_bad_files_name_the_cause(where, changes, error, message):
    document = json.loads(forward().to_json())
    entry = named(document, where)
    entry.get("attributes", entry).update(changes)
    with pytest.raises(error, match=message):
        load(document)


@drawn(40, 1500, st.randoms(use_true_random=False))
def test_ports_that_are_moved_or_dropped_give_a_plan_or_a_dnnjit_error(rng):
    g = paged_and_ragged(Graph()) if rng.random() < 0.3 else both_ways(rng.choice(list(SHARED.values()))[0])
    document = json.loads(g.to_json())
    uids = [None, *(x["uid"] for x in document["tensors"])]
    for _ in range(rng.randint(1, 3)):
        ports = rng.choice(document["nodes"])[rng.choice(["inputs", "outputs"])]
        ports[rng.choice(list(ports))] = rng.choice([None, rng.choice(uids)])
    try:
        loaded = Graph.from_json(json.dumps(document), handle("cpu"))
        text = loaded.explain()
    except dnnjit.Error:
        return
    assert text
    assert Graph.from_json(loaded.to_json()).key() == loaded.key()


def test_a_serialized_graph_runs():
    again, rng = Graph(handle=handle("cpu")), np.random.default_rng(0)
    again.deserialize(forward(attn_scale=0.5, score_mod=capped).serialize())
    pack = {name: rng.normal(size=again.find_tensor(name).get_dim()).astype(np.float32) for name in "qkvo"}
    again.execute(pack)
    q, k, v = (pack[name].astype(np.float64) for name in "qkv")
    weights = np.exp(np.tanh(q @ k.swapaxes(2, 3) / 4))
    np.testing.assert_allclose(pack["o"], weights / weights.sum(3, keepdims=True) @ v, atol=1e-5)
