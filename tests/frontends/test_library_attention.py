"""Attention in scripts of hipDNN's and cuDNN's styles."""

import functools

import numpy as np
import pytest
from numpy.testing import assert_allclose

import dnnjit
import dnnjit.cudnn as cudnn
import dnnjit.hipdnn as hipdnn
from tests.runtime import ragged
from tests.runtime.helpers import nans

FLOAT = hipdnn.DataType.FLOAT
DIMS = {"q": [2, 2, 3, 4], "k": [2, 2, 5, 4], "v": [2, 2, 5, 4], "do": [2, 2, 3, 4], "bias": [1, 2, 3, 5]}
ARRAYS = {name: np.random.default_rng(at).normal(size=DIMS[name]).astype(np.float32) for at, name in enumerate(DIMS)}
close = functools.partial(assert_allclose, atol=2e-5)


def in_float64():
    """With a scale of 0.5, the bias, and a window of 2 that ends at the bottom right."""
    q, k, v, do, bias = (array.astype(np.float64) for array in ARRAYS.values())
    behind = np.arange(3)[:, None] + 2 - np.arange(5)
    scores = np.where((behind >= 0) & (behind < 2), q @ k.swapaxes(2, 3) / 2 + bias, -np.inf)
    stats = np.log(np.exp(scores).sum(3, keepdims=True))
    o = (weights := np.exp(scores - stats)) @ v
    dscore = weights * (do @ v.swapaxes(2, 3) - (do * o).sum(3, keepdims=True))
    gradients = {"dq": dscore @ k / 2, "dk": dscore.swapaxes(2, 3) @ q / 2, "dv": weights.swapaxes(2, 3) @ do}
    return gradients | {"o": o, "stats": stats, "max": scores.max(3, keepdims=True), "dbias": dscore.sum(0)[None]}


def check(execute, inputs, outputs):
    expected = in_float64()
    found = {name: nans(*expected[name].shape) for name in outputs}
    execute({x: ARRAYS[name] for name, x in inputs.items()} | {x: found[name] for name, x in outputs.items()})
    for name, array in found.items():
        close(array, expected[name], err_msg=name)


def hipdnn_tensors(names="qkv"):
    return {name: hipdnn.Tensor.create(DIMS[name], FLOAT).set_name(name) for name in names}


def test_hipdnn_forward_and_backward():
    graph, handle, x = hipdnn.Graph(), hipdnn.create_handle(), hipdnn_tensors(DIMS)
    made = {"max": hipdnn.Tensor(), "dbias": hipdnn.Tensor.create(DIMS["bias"], FLOAT)}
    forward = hipdnn.SdpaAttributes().set_generate_stats(True).set_attn_scale(0.5).set_bias(x["bias"])
    forward.set_causal_mask_bottom_right(True).set_diagonal_band_left_bound(2).set_logit_max(made["max"])
    backward = hipdnn.SdpaBackwardAttributes().set_bias(x["bias"]).set_dbias(made["dbias"])
    backward.attn_scale_value, backward.left_bound, backward.right_bound = 0.5, 2, 0
    backward.diagonal_alignment = hipdnn.DiagonalAlignment.BOTTOM_RIGHT
    o, stats = graph.sdpa(x["q"], x["k"], x["v"], forward)
    gradients = graph.sdpa_backward(x["q"], x["k"], x["v"], o, x["do"], stats, backward)
    made |= dict(zip(("o", "stats", "dq", "dk", "dv"), (o, stats, *gradients)))
    for tensor in made.values():
        tensor.set_output(True)
    assert graph.build(handle).is_good()
    assert made["max"].get_dim() == [2, 2, 3, 1]
    check(lambda pack: graph.execute(handle, pack), x, made)

    loaded = hipdnn.Graph()
    assert loaded.from_json(handle, graph.to_json()).is_good()
    check(lambda pack: loaded.execute(handle, {x.get_uid(): array for x, array in pack.items()}), x, made)


def test_hipdnns_attributes_are_setters_and_fields():
    attributes, seed, scale = hipdnn.SdpaAttributes(), hipdnn.Tensor(), hipdnn.Tensor()
    assert (attributes.causal_mask, attributes.left_bound, attributes.generate_stats) == (False, None, None)
    assert attributes.implementation is hipdnn.AttentionImplementation.AUTO
    attributes.set_dropout(0.25, seed, seed).set_paged_attention_k_table(seed).set_paged_attention_max_seq_len_kv(9)
    assert (attributes.dropout_probability, attributes.max_seq_len_kv) == (0.25, 9)
    assert attributes.get_seed() is attributes.get_page_table_k() is seed
    assert attributes.set_attn_scale(scale).get_attn_scale() is scale
    assert (attributes.set_attn_scale(2).get_attn_scale(), attributes.attn_scale_value) == (None, 2.0)
    with pytest.raises(TypeError, match="set_dropout takes"):
        attributes.set_dropout(0.25)


@pytest.mark.parametrize(
    ("change", "code", "message"),
    [
        (lambda a, x: a.set_descale_q(x), "GRAPH_NOT_SUPPORTED", "no 'descale_q' tensor"),
        (lambda a, x: a.set_dropout_probability(0.5), "INVALID_VALUE", "needs a seed"),
        (lambda a, x: a.set_padding_mask(True), "INVALID_VALUE", "come together"),
        (lambda a, x: a.set_bias(hipdnn.Tensor()), "ATTRIBUTE_NOT_SET", "has no dimensions"),
    ],
)
def test_hipdnn_reports_bad_attention(change, code, message):
    graph, x = hipdnn.Graph(), hipdnn_tensors()
    o, stats = graph.sdpa(*x.values(), change(hipdnn.SdpaAttributes(), x["q"]))
    o.set_output(True)
    assert stats is None
    assert graph.validate().get_code().name == code
    assert message in graph.validate().get_message()


def test_hipdnn_takes_dnnjits_keywords_too():
    graph, handle, x = hipdnn.Graph(), hipdnn.create_handle(), hipdnn_tensors([*"qkv", "bias"])
    window = {"use_causal_mask_bottom_right": True, "sliding_window_length": 2}
    o, stats = graph.sdpa(x["q"], x["k"], x["v"], False, 0.5, x["bias"], **window)
    check(lambda pack: graph.execute(handle, pack), x, {"o": o.set_output(True), "stats": stats.set_output(True)})


def test_hipdnns_ragged_tensors():
    (pack, expected), graph, handle = ragged.arrays(), hipdnn.Graph(), hipdnn.create_handle()
    x = {name: hipdnn.Graph.tensor_like(array) for name, array in pack.items() if array.dtype.kind == "i"}
    x |= {name: hipdnn.Tensor.create([ragged.B, ragged.H, ragged.LONGEST, ragged.D], FLOAT) for name in "qkv"}
    attributes = hipdnn.SdpaAttributes().set_attn_scale(0.5).set_padding_mask(True)
    attributes.set_seq_len_q(x["q_lengths"]).set_seq_len_kv(x["kv_lengths"])
    x["o"] = graph.sdpa(x["q"], x["k"], x["v"], attributes)[0].set_output(True)
    for name in "qkvo":
        x[name].set_stride([ragged.LONGEST * ragged.TOKEN, ragged.D, ragged.TOKEN, 1])
        assert x[name].set_ragged_offset(x[f"{name}_starts"]).get_ragged_offset() is x[f"{name}_starts"]
    assert graph.execute(handle, {x[name].get_uid(): array for name, array in pack.items()}).is_good()
    close(pack["o"], expected)


WINDOW = {"attn_scale": 0.5, "diagonal_band_left_bound": 2, "diagonal_band_right_bound": 0}
WINDOW["diagonal_alignment"] = cudnn.diagonal_alignment.BOTTOM_RIGHT


def test_cudnns_older_names_and_its_names_for_results():
    graph = cudnn.pygraph()
    x = {name: graph.tensor_like(array) for name, array in ARRAYS.items()}
    qkv, made = [x[name] for name in "qkv"], {"dbias": graph.tensor_like(ARRAYS["bias"])}
    unused = graph.tensor([2, 2, 3, 5])  # without dropout, cuDNN passes it over
    o, stats = graph.scaled_dot_product_flash_attention(
        *qkv, is_inference=False, bias=x["bias"], rng_dump=unused, name="f", **WINDOW
    )
    gradients = graph.scaled_dot_product_flash_attention_backward(
        *qkv, o, x["do"], stats, bias=x["bias"], dBias=made["dbias"], name="b", **WINDOW
    )
    results = [tensor.set_output(True) for tensor in (o, stats, *gradients)]
    assert [tensor.get_name() for tensor in results] == ["f::O", "f::Stats", "b::dQ", "b::dK", "b::dV"]
    check(graph.execute, x, made | dict(zip(("o", "stats", "dq", "dk", "dv"), results)))


def test_cudnns_wrapper():
    with cudnn.Graph(inputs=["f::q", "f::k", "f::v", "f::bias"], outputs=["f::O", "f::Stats"]) as graph:
        arrays = {name: ARRAYS[name] for name in (*"qkv", "bias")}
        for result in graph.sdpa(**arrays, generate_stats=True, name="f", **WINDOW):
            result.set_output(True)
    for found, name in zip(graph(*arrays.values()), ("o", "stats"), strict=True):
        close(found, in_float64()[name])


def test_cudnns_ragged_tensors_may_come_from_another_graph():
    (pack, expected), graph, other = ragged.arrays(), cudnn.pygraph(), cudnn.pygraph()
    x = {name: other.tensor_like(array) for name, array in pack.items() if array.dtype.kind == "i"}
    dims = [ragged.B, ragged.H, ragged.LONGEST, ragged.D]
    strides = [ragged.LONGEST * ragged.TOKEN, ragged.D, ragged.TOKEN, 1]
    for name, maker in zip("qkv", (graph, graph, other)):
        x[name] = maker.tensor(dims, strides, FLOAT, ragged_offset=x[f"{name}_starts"])
    lengths = {"use_padding_mask": True, "seq_len_q": x["q_lengths"], "seq_len_kv": x["kv_lengths"]}
    x["o"], _ = graph.sdpa(x["q"], x["k"], x["v"], True, 0.5, **lengths)
    x["o"].set_output(True).set_ragged_offset(x["q"].get_ragged_offset())
    graph.execute({x[name]: array for name, array in pack.items() if name != "o_starts"})
    close(pack["o"], expected)


def test_cudnn_takes_lengths_without_the_flag_beside_a_score_function():
    def key(**keywords):
        graph = cudnn.pygraph()
        keywords |= {name: graph.tensor([2, 1, 1, 1]) for name in ("seq_len_q", "seq_len_kv")}
        qkv = [graph.tensor_like(ARRAYS[name]) for name in "qkv"]
        graph.sdpa(*qkv, generate_stats=False, score_mod=lambda g, x: g.tanh(x), **keywords)[0].set_output(True)
        return graph.key()

    assert key() == key(use_padding_mask=True)


def test_cudnn_refuses_where_cudnn_does():
    graph = cudnn.pygraph()
    qkv = [graph.tensor_like(ARRAYS[name]) for name in "qkv"]
    for keywords in ({}, {"is_inference": True, "generate_stats": False}):
        with pytest.raises(dnnjit.GraphError, match="exactly one of generate_stats"):
            graph.sdpa(*qkv, **keywords)
    graph.sdpa(*qkv, generate_stats=False, use_alibi_mask=True)[0].set_output(True)
    with pytest.raises(cudnn.cudnnGraphNotSupportedError, match="use_alibi_mask needs a causal mask"):
        graph.validate()
