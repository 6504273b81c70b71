"""Bad input to attention gets an error that names the cause."""

import numpy as np
import pytest

import dnnjit
from dnnjit.graph.verification import Trial
from tests.operations.attention_cases import Case, problem
from tests.support import new_graph, output
from tests.sweeps import sampled

SHAPES = {"q": [2, 4, 5, 8], "k": [2, 2, 7, 8], "v": [2, 2, 7, 6]}
PADDING = {"use_padding_mask": True, "seq_len_q": [2, 1, 1, 1], "seq_len_kv": [2, 1, 1, 1]}


def declared(g, arguments):
    """A list is a tensor's dimensions, perhaps with its type after them."""

    def made(x):
        return g.tensor(x[:-1], None, x[-1]) if isinstance(x[-1], str) else g.tensor(x)

    return {name: made(x) if isinstance(x, list) else x for name, x in arguments.items()}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"k": [2, 3, 7, 8]}, "3 heads of k .* must divide the 4"),
        ({"v": [2, 8, 7, 6]}, "8 heads of v .* must divide the 4"),
        ({"q": [4, 5, 8]}, r"q .* must be \[batch, heads, length, head size\]"),
        ({"k": [2, 2, 7, 9]}, "same head size"),
        ({"v": [2, 2, 8, 6]}, "same length"),
        ({"v": [3, 2, 7, 6]}, "same batch"),
        ({"q": [2, 4, 5, 8, "int32"]}, "q .* must be a float"),
        ({"bias": [2, 4, 7, 5]}, r"bias .* must broadcast to the scores, \[2, 4, 5, 7\]"),
        ({"bias": [5, 7, "bool"]}, "bias .* must be a float"),
        ({"attn_scale": [2, 1, 1, 1]}, "one element"),
        ({"sink_token": [1, 2, 1, 1]}, r"sink_token .* must be \[1, 4, 1, 1\]"),
        ({"block_mask": [2, 4, 2, 1]}, r"block_mask .* must be \[2, 4, 1, 1\]"),
        ({"seq_len_q": [2, 1, 1, 1]}, "come together"),
        (PADDING | {"seq_len_kv": [3, 1, 1, 1]}, r"seq_len_kv .* must be \[2, 1, 1, 1\]"),
        (PADDING | {"seq_len_q": [2, 1, 1, 1, "float32"]}, "seq_len_q .* must be INT32 or INT64"),
        ({"paged_attention_k_table": [2, 1, 1, 1]}, "need use_padding_mask"),
        (PADDING | {"paged_attention_k_table": [3, 1, 1, 1]}, r"page_table_k .* must be \[2, 1, pages, 1\]"),
        (PADDING | {"paged_attention_k_table": [2, 1, 1, 1], "paged_attention_max_seq_len_kv": 8}, "room for 7"),
        ({"sliding_window_length": 0}, "left bound must be at least 1"),
        ({"diagonal_band_right_bound": -1}, "right bound must be at least 0"),
        ({"use_causal_mask": True, "use_causal_mask_bottom_right": True}, "not both"),
        ({"use_alibi_mask": True}, "needs a causal mask"),
        ({"dropout": (1.0, 1, 1)}, "below 1"),
        ({"dropout": 0.1}, r"\(probability, seed, offset\)"),
        ({"generate_stats": True, "is_inference": True}, "opposite"),
        ({"score_mod": "tanh"}, "must be a function"),
        ({"score_mod": lambda g, score: 1.0}, "must give a tensor"),
        ({"score_mod": lambda g, score: g.transpose(score, [0, 1, 3, 2])}, r"must give \[2, 4, 5, 7\]"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_forward(arguments, message):
    g = new_graph("cpu")
    with pytest.raises(dnnjit.GraphError, match=message):
        output(g.sdpa(**declared(g, SHAPES | arguments))[0])
        g.validate()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"o": [2, 4, 5, 8]}, r"o .* must be \[2, 4, 5, 6\]"),
        ({"dO": [2, 4, 7, 6]}, r"do .* must be \[2, 4, 5, 6\]"),
        ({"stats": [2, 4, 5]}, r"stats .* must be \[2, 4, 5, 1\]"),
        ({"dSink_token": [1, 4, 1, 1]}, "needs sink_token"),
        ({"bias": [1, 1, 5, 7], "dBias": [2, 4, 5, 7]}, r"gives \[1, 1, 5, 7\]"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_backward(arguments, message):
    g, saved = new_graph("cpu"), {"o": [2, 4, 5, 6], "dO": [2, 4, 5, 6], "stats": [2, 4, 5, 1]}
    with pytest.raises(dnnjit.GraphError, match=message):
        output(*g.sdpa_backward(**declared(g, SHAPES | saved | arguments)))
        g.validate()


def test_a_ragged_tensor_needs_lengths_and_an_offset_for_each_sample():
    for arguments, offsets, message in (({}, 3, "needs the padding mask"), (PADDING, 2, r"input \[3, 1, 1, 1\]")):
        g = new_graph("cpu")
        given = declared(g, SHAPES | arguments)
        given["q"].set_ragged_offset(g.tensor([offsets, 1, 1, 1]))
        output(g.sdpa(**given)[0])
        with pytest.raises(dnnjit.GraphError, match=message):
            g.validate()


_RAGGED = Case("float16", 2, (2, 1, 1), 20, 70, lengths=((20, 3), (9, 70)), is_ragged=True, layout="tokens first")
INDEXED = {
    "paged": Case(**vars(_RAGGED) | {"pages": (16, 16)}),
    "split": Case(**vars(_RAGGED) | {"pages": (16, 0), "split": 2, "is_dynamic": True}),
    "backward": Case(**vars(_RAGGED) | {"passes": "backward", "bias": "ij", "sink": True}),
}


@pytest.mark.devices("cpu", "sim:gfx942")
@pytest.mark.parametrize("name", sampled(INDEXED, ["paged"]))
def test_an_index_out_of_range_is_an_error_and_reaches_no_other_memory(name, device):
    """Every length, page table and list of offsets takes its turn. Afterwards the graph still gives right results."""
    made = problem(device, INDEXED[name])
    trial = Trial(made.g, given=made.given)
    indices = [array for array in trial.inputs.values() if array.dtype.kind == "i"]
    assert len(indices) >= 5
    for array in indices:
        limits, right = np.iinfo(array.dtype), array[1, 0, 0, 0]
        for wrong in (-1, -16, 2**20, limits.max, limits.max - 15, limits.min):
            array[1, 0, 0, 0] = wrong
            with pytest.raises(dnnjit.Error, match=f"{wrong}|out of range"):
                made.g.execute(trial.pack)
            trial.reset()
        array[1, 0, 0, 0] = right
    made.g.execute(trial.pack)
    assert trial.check().ok
