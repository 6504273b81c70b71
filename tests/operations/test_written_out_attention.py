"""A matmul, a softmax and a matmul fuse into attention, or explain() says why not. The results are right either way."""

import math

import numpy as np
import pytest
from hypothesis import strategies as st

from dnnjit import data_type
from tests.compiler.interpreter import builder, interpret, kernels
from tests.support import BFLOAT16, FLOAT, FLOATS, HALF, check, main_kernels, new_graph, output
from tests.sweeps import drawn, sampled


def by_hand(g, x, shift=None, summed=None, inverts=False):
    def along_rows(x, mode):
        return g.reduction(x, mode).set_dim([*x.get_dim()[:-1], 1])

    powers = g.exp(g.sub(x, along_rows(x, "max") if shift is None else shift))
    total = along_rows(summed or powers, "add")
    return g.mul(powers, g.reciprocal(total)) if inverts else g.div(powers, total)


def distance(g, x):
    """How far each key is behind its query."""
    rank = len(x.get_dim())
    return g.sub(g.gen_index(x, rank - 2), g.gen_index(x, rank - 1))


def unless(g, x, is_masked):
    return g.binary_select(-math.inf, x, is_masked)


SOFTMAXES = {
    "operation": lambda g, x: g.softmax(x),
    "division": by_hand,
    "reciprocal": lambda g, x: by_hand(g, x, inverts=True),
}
# Each with the number of bounds on positions that it is, if it is nothing else.
MASKS = {
    "none": (lambda g, x: x, 0),
    "causal": (lambda g, x: g.binary_select(x, -math.inf, g.cmp_ge(distance(g, x), 0)), 1),
    "filled": (lambda g, x: unless(g, x, g.cmp_lt(distance(g, x), -2)), 1),
    "added": (lambda g, x: g.add(x, g.binary_select(0.0, -math.inf, g.cmp_ge(distance(g, x), 0))), 1),
    "window": (lambda g, x: unless(g, x, g.logical_or(g.cmp_lt(d := distance(g, x), 0), g.cmp_gt(d, 140))), 2),
    "both sides": (lambda g, x: g.binary_select(x, -math.inf, g.cmp_lt(g.abs(distance(g, x)), 140)), 2),
    "bias": (lambda g, x: g.add(x, g.tensor(x.get_dim()[-2:])), None),
    "capped": (lambda g, x: g.mul(g.tanh(x), 3.0), 0),
    "stripes": (lambda g, x: unless(g, x, g.cmp_eq(g.mod(g.gen_index(x, len(x.get_dim()) - 1), 3), 1)), None),
}


def scores(g, lead=(2, 3), queries=19, keys=37, size=16):
    q, k = g.tensor([*lead, queries, size]), g.tensor([*lead, keys, size])
    return g.mul(g.matmul(q, g.transpose(k, [*range(len(lead)), len(lead) + 1, len(lead)])), 3 / math.sqrt(size))


def weighted(g, weights, size=8):
    *lead, _, keys = weights.get_dim()
    return output(g.matmul(weights, g.tensor([*lead, keys, size])))


def written_out(g, softmax, mask, *shape):
    weighted(g, SOFTMAXES[softmax](g, MASKS[mask][0](g, scores(g, *shape))))
    return g


@drawn(
    25,
    300,
    st.sampled_from(FLOATS),
    st.booleans(),
    st.sampled_from(list(SOFTMAXES)),
    st.sampled_from(list(MASKS)),
    st.tuples(
        st.sampled_from([(), (3,), (2, 2), (2, 1, 2)]), st.integers(1, 40), st.integers(2, 70), st.integers(2, 40)
    ),
    st.booleans(),
)
def test_every_spelling_is_one_right_kernel(dtype, is_all_narrow, softmax, mask, shape, is_dynamic):
    g = written_out(builder(dtype, intermediate=dtype if is_all_narrow else FLOAT), softmax, mask, *shape)
    assert len(kernels(g)) == 1
    interpret(g, is_dynamic=is_dynamic, may_be_inconclusive=is_all_narrow)


@pytest.mark.devices("sim:gfx942", "cpu", in_turn=True)
@pytest.mark.parametrize("mask", sampled(MASKS, ["causal", "bias"]))
def test_on_a_device(mask, device):
    at = list(MASKS).index(mask)
    g = new_graph(device, (HALF, BFLOAT16, FLOAT)[(at + len(device)) % 3])
    check(written_out(g, list(SOFTMAXES)[at % 3], mask, (1, 2), 150, 200, 32))
    assert ["attention" in kernel.schedule for kernel in main_kernels(g)] == [True]


@pytest.mark.parametrize("mask", [name for name, (_, count) in MASKS.items() if count is not None])
def test_a_mask_of_positions_becomes_bounds_by_which_blocks_are_skipped(mask):
    (fused,) = kernels(written_out(builder(BFLOAT16), "operation", mask, (2,), 300, 300))
    assert len(getattr(fused.kernel.anchor.mask, "guard", ())) == MASKS[mask][1]


@pytest.mark.devices("cpu")
def test_a_row_with_no_key_is_nan_as_in_a_softmax_of_its_own(device):
    g = new_graph(device)
    o = weighted(g, g.softmax(unless(g, x := scores(g), g.cmp_lt(distance(g, x), 1))))
    result = check(g, may_be_inconclusive=True).outputs[o]
    assert np.isnan(result[:, :, 0]).all() and np.isfinite(result[:, :, 1:]).all()


def without_a_shift(g):
    powers = g.exp(scores(g))
    return g.div(powers, g.reduction(powers, "add").set_dim([2, 3, 19, 1]))


def with_another_maximum(g):
    x = scores(g)
    return by_hand(g, x, shift=g.reduction(g.abs(x), "max").set_dim([2, 3, 19, 1]))


REFUSALS = {
    "the row's maximum is not taken from its scores": (FLOAT, without_a_shift),
    "what is taken from the scores is not their row's maximum": (FLOAT, lambda g: by_hand(g, scores(g), shift=2.0)),
    "are not those of the scores that it weights": (HALF, with_another_maximum),
    "their softmax are needed elsewhere too": (HALF, lambda g: output(g.softmax(scores(g)))),
    "the scores or their softmax are needed elsewhere": (FLOAT, lambda g: g.softmax(output(scores(g)))),
    "it is not computed in float32": (data_type.DOUBLE, lambda g: g.softmax(scores(g))),
    "the scores do not come from a product": (BFLOAT16, lambda g: g.softmax(g.tensor([2, 3, 19, 37]))),
}


@pytest.mark.parametrize("reason", REFUSALS)
def test_explain_says_why_it_does_not_fuse(reason):
    dtype, weights = REFUSALS[reason]
    for device in ("cpu", "sim:gfx942"):
        weighted(g := new_graph(device, dtype), weights(g))
        assert "does not fuse with its softmax as attention" in g.explain() and reason in g.explain()
    interpret(g)


def test_a_softmax_along_the_queries_is_not_taken_for_attention():
    weighted(g := builder(FLOAT), g.softmax(scores(g, queries=37), -2))
    assert len(kernels(g)) > 1
    interpret(g)
