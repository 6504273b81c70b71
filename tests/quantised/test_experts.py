"""Grouped products against float64, and offsets that are out of range."""

import numpy as np
import pytest
from hypothesis import strategies as st

import dnnjit
from dnnjit.graph.verification import Trial
from tests.quantised.test_products import DEVICES
from tests.quantised_graphs import E4M3, INT4, experts
from tests.support import FLOATS, check, new_graph, output
from tests.sweeps import drawn, spread

MODES = ("none", "gather", "scatter")
WEIGHTS = [{}, {"along": 2}, {"codes": INT4, "blocks": [32, 1]}, {"codes": E4M3, "blocks": [128, 128]}]


def given_starts(g, starts):
    return {g.find_tensor("starts"): np.reshape(starts, (-1, 1, 1))}


@drawn(
    8,
    400,
    st.sampled_from(DEVICES),
    st.lists(st.sampled_from([0, 0, 0, 1, 2, 5, 16, 17, 60, 150]), min_size=2, max_size=9),
    st.tuples(st.sampled_from([5, 40, 256, 288]), st.sampled_from([1, 24, 70, 264]), st.integers(1, 5)),
    st.fixed_dictionaries({"mode": st.sampled_from(MODES), "io": st.sampled_from(FLOATS), "dynamic": st.booleans()}),
    st.sampled_from(WEIGHTS),
)
def test_any_groups(device, counts, sizes, keywords, weights):
    """The first count is of the rows before any group."""
    rows = max(2, sum(counts) + sum(counts) % 2)
    g = experts(device, rows, *sizes, groups=len(counts) - 1, **keywords, **weights)
    check(g, given=given_starts(g, np.cumsum(counts[:-1])), integers=True)


@pytest.mark.parametrize(("case", "device"), spread([(6, "gather"), (200, "none"), (120, "scatter")], DEVICES, among=2))
def test_one_plan_serves_any_routing(case, device):
    rows, mode = case
    g = experts(device, rows, 256, 264, 4, mode)
    for starts in ([0, 0, 0, 0], [0, rows, rows, rows], [0, 0, rows, rows], [0, 1, 3, rows - 1], [rows] * 4):
        check(g, given=given_starts(g, starts))
    assert g.get_workspace_size() == 0
    assert device.startswith("cpu") or len(g.kernels) == 1 + (mode == "scatter")


def test_the_reference_follows_the_definition():
    g = experts("cpu", 4, 1, 1, 2, "scatter", io="float32", groups=3)
    given = {"starts": [1, 2, 3], "index": [0, 1, 0, 1], "ks": [0, 1, 1, 0], 1: [1, 2, 3, 4], 2: [10, 100]}
    trial = check(g, given={(x := g.find_tensor(name)): np.reshape(own, x.get_dim()) for name, own in given.items()})
    assert [y.ravel().tolist() for y in trial.outputs.values()] == [[0, 300, 40, 20]]


BAD = {
    ("none", "starts", 2, 1): "has 1 for group 2, but starts must not fall below 3",
    ("none", "starts", 3, 41): "has 41 for group 3, .* or pass 40",
    ("gather", "starts", 0, -1): "has -1 for group 0",
    ("scatter", "starts", 1, 2**31 - 1): "has 2147483647 for group 1",
    ("gather", "index", 39, 20): "has 20 for row 39, which may have 0 to 19",
    ("scatter", "index", 0, -1): "has -1 for row 0",
    ("scatter", "ks", 7, 2): "has 2 for row 7, which may have 0 to 1",
}


@pytest.mark.parametrize(("case", "device"), spread(BAD, ["cpu", "sim:gfx942", "sim:sm_90"], among=2))
def test_offsets_and_indices_out_of_range_are_errors(case, device):
    """The simulator stops at any access outside a tensor."""
    mode, name, at, value = case
    g = experts(device, 40, 32, 24, 4, mode)
    trial = Trial(g, given=given_starts(g, [0, 3, 20, 20]))
    trial.inputs[g.find_tensor(name)].reshape(-1)[at] = value
    with pytest.raises(dnnjit.Error, match=BAD[case]):
        g.execute(trial.pack)
    assert not any(storage.strays() for storage in trial._storage.values())


@pytest.mark.parametrize("starts", [[0, 3, 2], [0, 2, 5], [5, 5, 5], [-1, 0, 0]])
@pytest.mark.devices("cpu", "sim:gfx942")
def test_bad_offsets_of_a_few_rows_are_errors_too(starts, device):
    g = experts(device, 4, 256, 24, 3)
    with pytest.raises(dnnjit.Error, match="starts must not fall"):
        g.execute(Trial(g, given=given_starts(g, starts)).pack)


@pytest.mark.parametrize(
    ("dims", "keywords", "message"),
    [
        ([[8, 4], [2, 4, 3], [2, 1, 1]], {}, r"must be \[1, T, K\] and \[E, K, N\]"),
        ([[1, 8, 4], [2, 4, 3], [1, 2, 1]], {}, r"must be \[G, 1, 1\]"),
        ([[1, 8, 4], [2, 4, 3], [2, 1, 1]], {"mode": "gather"}, "needs token_index"),
        ([[1, 8, 4], [2, 4, 3], [2, 1, 1], [1, 8, 1], [1, 8, 1]], {"mode": "scatter"}, "top_k is 0"),
        ([[1, 8, 4], [2, 4, 3], [2, 1, 1], [1, 6, 1], [1, 8, 1]], {"mode": "scatter"}, "an element for each row"),
    ],
)
def test_wrong_shapes_are_refused(dims, keywords, message):
    g = new_graph("cpu")
    output(g.moe_grouped_matmul(*map(g.tensor, dims), **keywords))
    with pytest.raises(dnnjit.GraphError, match=message):
        g.validate()
