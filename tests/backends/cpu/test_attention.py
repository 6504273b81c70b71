"""Attention on the CPU: the corners of both arrangements, on every instruction set."""

import re
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import strategies as st

from tests.backends.cpu.levels import OFFERED, at_every_level
from tests.backends.cpu.test_products import check_between_fences
from tests.operations.attention_cases import Case, problem
from tests.support import check, new_graph, output
from tests.sweeps import drawn

GROUPED = (4, 2, 2)


def on(level):
    if level not in OFFERED:
        pytest.skip(f"this processor lacks {level}")
    return f"cpu/{level}"


def schedules(g):
    return [kernel.schedule for kernel in g.kernels if kernel.schedule.startswith("attention")]


@pytest.mark.parametrize(
    ("level", "lanes_along", "case"),
    at_every_level(
        # Last tiles of every width, last blocks of every height, and features that fill no vector.
        ("avx512", "rows", Case(queries=177, keys=135, sizes=(21, 7), right=0, bias="hij", bias_masks=True)),
        ("avx2", "rows", Case("bfloat16", heads=GROUPED, queries=45, keys=70, sizes=(9, 17), passes="backward")),
        ("baseline", "rows", Case("float16", queries=70, keys=66, sizes=(264, 1), mask="ij", is_torch=True)),
        ("avx512", "rows", Case(queries=33, keys=200, layout="transposed", dropout="mask", is_dynamic=True)),
        ("avx2", "rows", Case(queries=300, keys=300, block_mask=True, left=140, has_nans=True)),
        # Keys and values where they lie, and splits that get no key.
        ("avx512", "rows", Case(queries=16, keys=130, sizes=(32, 48), layout="packed", split=5)),
        ("avx512", "features", Case(heads=(7, 1, 1), queries=1, keys=1101, sizes=(64, 112), sink=True)),
        ("baseline", "features", Case(queries=1, keys=67, layout="tokens first", score="holes", has_nans=True)),
        ("avx2", "features", Case("bfloat16", 2, GROUPED, 1, 1500, (64, 64), layout="packed", is_dynamic=True)),
        # Tiles that begin within one head and end within another.
        ("avx512", "features", Case(heads=(20, 1, 1), queries=2, keys=90, sizes=(19, 5), right=0, bottom_right=True)),
        ("avx2", "features", Case("float16", 2, GROUPED, 2, 99, lengths=((2, 1), (99, 0)), pages=(5, 5))),
    ),
    ids=str,
)
def test_corners_are_right_and_stay_within_their_tensors(level, lanes_along, case):
    made = problem(on(level), case)
    check_between_fences(made.g, given=made.given)
    assert all(f"lanes along the {lanes_along}" in schedule for schedule in schedules(made.g)) and schedules(made.g)


@pytest.mark.parametrize(("level", "queries"), at_every_level(("avx2", 21), ("baseline", 2)))
def test_scores_may_come_from_three_products_of_different_depths(level, queries):
    g = new_graph(on(level))
    first, second, third = (g.matmul(g.tensor([2, queries, depth]), g.tensor([2, depth, 75])) for depth in (24, 8, 5))
    output(g.matmul(g.softmax(g.add(first, g.mul(second, third))), g.tensor([2, 75, 10])))
    check_between_fences(g)
    assert len(g.kernels) == len(schedules(g)) == 1


def run(g, inputs, arrays, result):
    y = np.full(result.get_dim(), np.nan, np.float32)
    g.execute({**dict(zip(inputs, arrays)), result: y})
    return y


def signed(*shapes):
    rng = np.random.default_rng(0)
    return [rng.normal(size=shape).astype(np.float32) for shape in shapes]


def attend(device, arrays, **keywords):
    """`arrays` are q, k, v and perhaps a mask."""
    g = new_graph(device)
    inputs = list(map(g.tensor_like, arrays))
    o = output(g.attention(*inputs[:3], **dict(zip(["mask"], inputs[3:])), **keywords))
    return run(g, inputs, arrays, o), g


def exact(q, k, v, bias=0.0):
    scores = q.astype(np.float64) @ k.swapaxes(-1, -2) / np.sqrt(q.shape[-1]) + bias
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True) @ v


@pytest.mark.parametrize(("level", "queries"), at_every_level(("avx512", 40), ("avx2", 2)))
def test_a_value_that_is_not_finite_reaches_only_the_rows_that_weigh_it(level, queries):
    q, k, v, bias = signed((queries, 16), (150, 16), (150, 16), (queries, 150))
    # The first block outweighs nothing but itself, so its weights vanish only when the next one comes.
    bias[:, :64], bias[::2, 100] = -1e30, -np.inf
    expected = exact(q, k, v, bias)
    clean, _ = attend(on(level), [q, k, v, bias])
    v[3], v[100, 9] = np.nan, np.inf
    o, _ = attend(on(level), [q, k, v, bias])
    expected[1::2, 9] = clean[1::2, 9] = np.inf
    np.testing.assert_allclose(o, expected, 1e-5, 1e-6)
    np.testing.assert_array_equal(o, clean)


@pytest.mark.parametrize(("level", "queries"), at_every_level(("baseline", 20), ("avx512", 1)))
def test_huge_scores_pick_their_greatest(level, queries):
    q, k, v = signed((queries, 12), (130, 12), (130, 12))
    for size in (133120, 1e18):
        o, _ = attend(on(level), [q * np.float32(size), k * np.float32(size), v])
        np.testing.assert_array_equal(o, v[(q @ k.T).argmax(-1)])


@pytest.mark.parametrize(("queries", "keys"), [(256, 256), pytest.param(1, 3000, marks=pytest.mark.slow)])
def test_the_number_of_threads_changes_no_bit(queries, keys):
    arrays = signed((2, queries, 16), (2, keys, 16), (2, keys, 16))
    (few, first), (many, second) = (attend(f"cpu/{OFFERED[0]}/{count}", arrays, window=(90, keys)) for count in (1, 7))
    assert few.tobytes() == many.tobytes() and np.isfinite(few).all()
    assert queries == 1 or schedules(first) != schedules(second)


def test_a_long_sequence_needs_no_workspace():
    q, k, v = signed(*[(32768, 8)] * 3)
    o, g = attend("cpu", [q, k, v], causal=True)
    assert len(g.kernels) == 1 and g.get_workspace_size() == 0
    for row in (0, 63, 64, 20001, 32767):
        np.testing.assert_allclose(o[row], exact(q[row], k[: row + 1], v[: row + 1]), 1e-5, 1e-6)


@drawn(12, 300, st.sampled_from([1, 2, 5, 16, 33, 64, 150]), st.integers(2, 300))
def test_kernels_for_run_time_lengths_serve_any(queries, keys):
    g = new_graph("cpu", is_dynamic_shape_enabled=True)
    inputs = [g.tensor(dims) for dims in ((1, 6, queries, 20), *[(1, 2, keys, 20)] * 2)]
    output(g.sdpa(*inputs, attn_scale=0.7, use_causal_mask_bottom_right=True, sliding_window_length=70)[0])
    check(g)


@pytest.mark.parametrize(
    ("level", "case"),
    at_every_level(
        ("avx2", Case(heads=GROUPED, queries=150, keys=300, sizes=(12, 12), right=0, bottom_right=True, left=100)),
        ("avx512", Case(queries=140, keys=520, sizes=(20, 20), score="holes", has_nans=True, is_dynamic=True)),
    ),
    ids=str,
)
def test_the_backward_pass_computes_each_product_once(level, case):
    made = problem(on(level), replace(case, passes="backward"))
    check_between_fences(made.g, given=made.given)
    (schedule,) = schedules(made.g)
    assert re.search("summing both ways in [2-8] shares", schedule)


@pytest.mark.slow
def test_work_on_one_gradient_does_not_keep_the_others_apart():
    g = new_graph("cpu")
    q, k, v, do = (g.tensor([1, 2, 40, 16]) for _ in range(4))
    o, stats = g.sdpa(q, k, v, generate_stats=True)
    dq, dk, dv = g.sdpa_backward(q, k, v, o, do, stats)
    output(g.add(dq, g.slice(dq, [*[slice(None)] * 3, slice(None, None, -1)])), dk, dv)
    check(g)
    assert ["both ways" in schedule for schedule in schedules(g)] == [False, True]
