"""Attention's kernels against the reference: chosen cases, drawn ones, and what the docs promise of them."""

import random
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import dnnjit
from dnnjit.graph.gradients import backpropagate
from dnnjit.graph.verification import Trial
from tests.compiler.interpreter import builder, interpret
from tests.operations.attention_cases import Case, problem, random_case, run
from tests.support import BFLOAT16, FLOAT, HALF, check, new_graph, output
from tests.sweeps import sampled, slow, spread

TARGETS = ("cpu", "sim:gfx942", "sim:gfx1100", "sim:gfx1201", "sim:sm_90", "sim:gfx90a")
_LONG = Case("bfloat16", 1, (2, 1, 1), 150, 280, (64, 64), has_nans=True)
_PADDED = Case("float16", 3, (4, 2, 1), 40, 140, (32, 16), lengths=((40, 0, 7), (131, 5, 0)), has_nans=True)
_DECODING = Case("bfloat16", 2, (4, 1, 1), 1, 2100, (64, 64), lengths=((1, 1), (2100, 77)), has_nans=True)
CASES = {
    "causal": replace(_LONG, right=0, passes="both", layout="packed"),
    "ragged": replace(_PADDED, is_ragged=True, right=0, bottom_right=True, passes="backward", layout="tokens first"),
    "paged decoding": replace(_DECODING, pages=(16, 16), sink=True),
    "bias and dropout": Case("float32", 2, (3, 3, 3), bias="hij", dropout="seed", passes="backward", has_extras=True),
    "score function": replace(_LONG, score="cap", left=70, right=9, is_torch=True, is_dynamic=True),
    "ALiBi": Case("float16", 1, (6, 2, 3), 70, 70, (20, 40), right=0, alibi=True, has_extras=True, sharpness=4),
}
QUICK = list(CASES)
CASES |= {
    "one of everything": Case(queries=1, keys=1, sizes=(1, 1)),
    "bottom right, with empty rows": replace(
        _LONG, queries=280, keys=150, right=0, bottom_right=True, passes="backward"
    ),
    "window": replace(_LONG, left=33, right=0, bottom_right=True, passes="backward"),
    "padding and a sink": replace(_PADDED, sink=True, passes="backward", layout="misaligned"),
    "padding, forward": replace(_PADDED, sink=True, has_extras=True, layout="transposed"),
    "ragged, forward": replace(_PADDED, is_ragged=True, layout="packed", is_dynamic=True),
    "pages of two sizes": replace(_PADDED, pages=(5, 32), right=0, bottom_right=True),
    "split keys": replace(_DECODING, split=8, has_extras=True),
    "block mask": replace(_LONG, keys=1100, sizes=(16, 16), heads=(1, 1, 1), block_mask=True),
    "boolean mask": replace(_LONG, dtype="float32", is_torch=True, mask="ij", passes="both"),
    "a bias that masks": replace(_LONG, bias="bhij", bias_masks=True, passes="backward"),
    "dropout mask": replace(_LONG, dropout="mask", has_scale_tensor=True, passes="backward"),
    "a score function that masks": replace(_LONG, score="holes", passes="backward"),
    "a score function's table": replace(_LONG, score="table", bias="j", passes="backward"),
    "prologue and epilogue": replace(_LONG, dtype="float16", prologue=True, epilogue=True, passes="backward"),
    "float64": Case("float64", 2, (4, 2, 1), right=0, bias="ij", sink=True, dropout="seed", passes="both"),
    **{
        f"head size {size}, {dtype}": Case(dtype, 1, (2, 1, 1), 70, 90, (size, size), right=30, passes=passes)
        for size in (1, 72, 128, 256, 320)
        for dtype, passes in (("bfloat16", "backward"), ("float16", "forward"), ("float32", "both"))
    },
}


@pytest.mark.devices(*TARGETS, in_turn=True)
@pytest.mark.parametrize("name", sampled(CASES, QUICK))
def test_case(name, device):
    run(device, CASES[name])


@pytest.mark.parametrize("name", sampled(CASES, QUICK[3:4]))
def test_case_in_the_interpreter(name):
    run("interpreter", CASES[name])


def holds_for_drawn_cases(device, examples, work):
    """A case whose bounds show little, as with one key and so no gradient, must be right too, but does not count."""

    @settings(max_examples=examples)
    @given(st.integers(0, 2**32).map(lambda seed: random_case(random.Random(f"{device}{seed}"), work)))
    def holds(case):
        _, trial = run(device, case, may_be_inconclusive=True)
        assume(trial.check().ok)

    holds()


@pytest.mark.parametrize(("examples", "work"), [(20, 5e4), slow(300, 2e6)])
def test_any_mixture_of_features_lowers_and_fuses(examples, work):
    holds_for_drawn_cases("interpreter", examples, work)


@pytest.mark.slow
def test_any_mixture_of_features(device):
    holds_for_drawn_cases(device, 40, 8e6)


@pytest.mark.slow
@pytest.mark.parametrize("axes", ["bhij", "hij", "bij", "bhj", "ij", "bj", "hj", "j"])
def test_the_gradient_of_a_bias_with_any_broadcasting(axes, device):
    run(device, Case("float16", 2, (4, 2, 2), right=20, bias=axes, passes="backward"))


@pytest.mark.devices("cpu", "sim:gfx942")
@pytest.mark.parametrize("sink", [False, slow(True)])
def test_a_fully_masked_row_gives_zero(sink, device):
    case = Case("bfloat16", 1, (2, 2, 2), 40, 9, right=0, bottom_right=True, sink=sink, has_nans=True)
    made, trial = run(device, case)
    o, stats = (trial.outputs[y][:, :, :31].astype(np.float64) for y in made.results)
    sinks = [trial.inputs[x] for x in trial.inputs if x.get_dim() == [1, 2, 1, 1]]
    assert not o.any() and np.allclose(stats, sinks[0] if sink else -np.inf)


@pytest.mark.devices("cpu", "sim:gfx1201", in_turn=True)
@pytest.mark.parametrize(
    ("dtype", "size", "split"),
    sampled(
        [(dtype, size, split) for dtype in (FLOAT, HALF, BFLOAT16) for size in (1e4, 1e19, 3e38) for split in (1, 3)],
        [(FLOAT, 3e38, 1), (BFLOAT16, 1e19, 3)],
    ),
)
def test_scores_of_any_finite_size_give_finite_results(dtype, size, split, device):
    """Each score is `size` times a number from -1 to 1. Some rows have ties, and some only hugely negative scores."""
    g, rng = new_graph(device, dtype), np.random.default_rng(0)
    q, k, v, do = (g.tensor([1, 2, length, 16]) for length in (40, 200, 200, 40))
    scale = g.tensor([1, 1, 1, 1], None, FLOAT)
    o, stats = g.sdpa(q, k, v, attn_scale=scale, generate_stats=True)
    output(o, stats, g.sdpa_backward(q, k, v, o, do, stats, attn_scale=scale)[2])
    g.create_execution_plan(0, {dnnjit.knob_type.SPLIT_K: split})
    queries, keys = np.zeros(q.get_dim()), np.zeros(k.get_dim())
    queries[..., 0] = rng.choice([-1, -0.5, 0, 0.25, 1], (1, 2, 40))
    keys[..., 0] = rng.integers([[[-64], [32]]], 65, (1, 2, 200)) / 64
    trial = check(g, given={q: queries, k: keys, scale: size}, may_be_inconclusive=True)
    assert all(np.isfinite(y.astype(np.float64)).all() for y in trial.outputs.values())
    # Ties leave the reference's bounds open, but these products are exact, so tied keys must weigh the same.
    assert np.abs(trial.outputs[o].astype(np.float64) - trial.expected[o].value).max() < 2**-6


@pytest.mark.devices("cpu", "sim:gfx942", in_turn=True)
@pytest.mark.parametrize("name", sampled(["causal", "ragged", "ALiBi"], []))
def test_new_lengths_compile_nothing(name, device):
    def case(batch, queries, keys):
        lengths = CASES[name].lengths and ((queries,) * batch, (keys - 1,) * batch)
        return replace(CASES[name], is_dynamic=True, batch=batch, queries=queries, keys=keys, lengths=lengths)

    # A GPU has a second kernel for scores in memory whose rows are multiples of 8.
    graphs = [run(device, case(*sizes))[0].g for sizes in ((2, 35, 50), (3, 128, 140), (4, 5, 7))]
    assert len({tuple(kernel.source for kernel in g.kernels) for g in graphs}) == 1


def test_a_nan_in_a_padded_query_does_not_reach_the_gradient_of_the_scale():
    g = builder(FLOAT)
    (q, k, v, do), (scale, length) = (g.tensor([1, 1, 6, 4]) for _ in range(4)), (g.tensor([1] * 4) for _ in range(2))
    o, _ = g.sdpa(q, k, v, attn_scale=scale, use_padding_mask=True, seq_len_q=length, seq_len_kv=length)
    dscale = output(*backpropagate(g, {o: do}, [scale]))
    trial = interpret(g, given={length: 4, q: [[0.5]] * 4 + [[np.nan]] * 2})
    assert np.isfinite(trial.outputs[dscale]).all()


def launches(g):
    return [line.split()[0] for line in g.explain().splitlines() if "; grid " in line]


@pytest.mark.devices(*TARGETS, in_turn=True)
@pytest.mark.parametrize(
    "name", sampled([name for name, x in CASES.items() if x.dtype != "float64" and "head size" not in name], QUICK)
)
def test_forward_is_one_launch_or_two_with_split_keys(name, device):
    for split, expected in ((1, ["kernel"]), (2, ["kernel", "finish"])):
        case = replace(CASES[name], passes="forward", has_extras=False, split=split, keys=2100)
        assert (
            launches(problem(device, replace(case, batch=1, lengths=tuple(x[:1] for x in case.lengths))).g) == expected
        )


@pytest.mark.devices("cpu", "sim:gfx942")
def test_decoding_splits_its_keys_unasked(device):
    g = new_graph(device, BFLOAT16)
    output(g.attention(g.tensor([1, 8, 1, 128]), g.tensor([1, 2, 16384, 128]), g.tensor([1, 2, 16384, 128])))
    assert launches(g) == ["kernel", "finish"]


@pytest.mark.devices("cpu", "sim:gfx942", in_turn=True)
@pytest.mark.parametrize(
    ("variant", "is_dynamic"),
    spread(["plain", "dropout", "score function", "bias of the keys", "unlike heads"], [False, True]),
)
def test_memory_grows_with_the_length_and_not_its_square(variant, is_dynamic, device):
    def workspace(length):
        g = new_graph(device, BFLOAT16, is_dynamic_shape_enabled=is_dynamic)
        heads = (8, 2, 1, 8) if variant == "unlike heads" else (8,) * 4
        q, k, v, do = (g.tensor([1, count, length, 128]) for count in heads)
        keywords = {
            "dropout": {"dropout": (0.1, 1, 2)},
            "score function": {"score_mod": lambda g, score: g.tanh(score)},
            "bias of the keys": {"bias": g.tensor([1, 1, 1, length])},
        }.get(variant, {})
        o, stats = g.sdpa(q, k, v, use_causal_mask=True, generate_stats=True, **keywords)
        extras = {"dBias": output(g.tensor([1, 1, 1, length]))} if "bias" in keywords else {}
        output(o, *g.sdpa_backward(q, k, v, o, do, stats, use_causal_mask=True, **keywords, **extras))
        return int(g.explain().split(" bytes of workspace")[0].split()[-1].replace(",", ""))

    one_tensor = 8 * 32768 * 128 * 2
    most = 17 if device == "cpu" else 1  # whose backward pass has up to 8 partial sums of dQ, in float32
    assert workspace(32768) <= min(2.1 * workspace(16384), most * one_tensor)


@pytest.mark.slow
@pytest.mark.devices("cpu")
def test_32768_tokens(device):
    """The reference takes the last rows alone, which under a bottom-right mask see the same keys."""

    def graph(queries):
        g = new_graph(device)
        q, k, v = (g.tensor([1, 1, length, 16]) for length in (queries, 32768, 32768))
        window = {"sliding_window_length": 100} if device.startswith("sim") else {}
        return g, (q, k, v), output(g.sdpa(q, k, v, attn_scale=2.0, use_causal_mask_bottom_right=True, **window)[0])

    g, inputs, o = graph(32768)
    g.execute((trial := Trial(g)).pack)
    assert g.get_workspace_size() == 0 and np.isfinite(trial.outputs[o]).all()
    last, own, y = graph(8)
    sample = Trial(last, given={x: trial.inputs[whole][:, :, -x.get_dim()[2] :] for x, whole in zip(own, inputs)})
    sample.outputs[y][...] = trial.outputs[o][:, :, -8:]
    assert sample.check().ok


@pytest.mark.devices("cpu")
def test_without_a_seed_each_execution_drops_other_weights(device):
    g = new_graph(device)
    q, k, v = (g.tensor([1, 2, 64, 64]) for _ in range(3))
    o = output(g.attention(q, k, v, dropout=0.25))
    trial, kept = Trial(g, given={q: 0, v: np.eye(64)}), []
    for _ in range(2):
        g.execute(trial.pack)
        kept.append(trial.outputs[o] != 0)
        np.testing.assert_allclose(trial.outputs[o], kept[-1] / 64 / 0.75, rtol=1e-5)
    assert all(abs(each.mean() - 0.75) < 0.04 for each in kept) and abs(np.mean(kept[0] & kept[1]) - 0.5625) < 0.04
    assert trial.check().is_inconclusive
