"""Row kernels give the reference's result in every schedule, in as few launches as they promise."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import dnnjit
from dnnjit.backends.cpu.rows import passes
from dnnjit.runtime.sim import simulation
from tests import row_graphs
from tests.backends.gpu.convolutions import small_gpu
from tests.support import BFLOAT16, FLOAT, FLOATS, HALF, check, new_graph, output
from tests.sweeps import sampled, slow

DEVICES = ("cpu", "sim:gfx942", "sim:gfx1201", "sim:sm_90", "sim:gfx90a", "sim:gfx1100")
CASES = {  # dimensions, and whether they are run-time sizes
    "a few lanes": ([3, 13, 24], False),
    "an odd length": ([21, 77], False),
    "a wave": ([19, 512], False),
    "a block": ([5, 4104], False),
    "one row": ([1, 200], False),
    "too long for registers": ([3, 30001], False),
    "short at run time": ([2, 9, 5], True),
    "middling at run time": ([7, 520], True),
    "long at run time": ([2, 4099], True),
}
QUICK = [(name, list(CASES)[at * 4 % len(CASES)]) for at, name in enumerate(row_graphs.GRAPHS)]


def graph(device, dtype=FLOAT, is_dynamic=False):
    return dnnjit.Graph(io_data_type=dtype, handle=small_gpu(device), is_dynamic_shape_enabled=is_dynamic)


def check_twice(g, **keywords):
    """Right, and the same bits again, with a simulator's threads in the opposite order."""
    trial = check(g, **keywords)
    first = [array.tobytes() for array in trial.outputs.values()]
    trial.reset()
    with simulation(reverse=True):
        g.execute(trial.pack)
    assert [array.tobytes() for array in trial.outputs.values()] == first


@pytest.mark.devices(*DEVICES[:4], in_turn=True)
@pytest.mark.parametrize(("name", "case"), sampled([(x, case) for x in row_graphs.GRAPHS for case in CASES], QUICK))
def test_row_operation(name, case, device):
    dims, is_dynamic = CASES[case]
    g = row_graphs.fill(graph(device, FLOATS[len(name + case + device) % 3], is_dynamic), name, dims)
    check_twice(g)
    assert len(g.kernels) <= row_graphs.GRAPHS[name][0] or "too short" in g.explain()


@pytest.mark.devices("cpu", "sim:gfx942", in_turn=True)
@pytest.mark.parametrize("dims", [[70, 40], [9, 9000], slow([300, 1032]), slow([3, 9001])], ids=str)
def test_columns_are_summed_over_many_rows(dims, device):
    check_twice(row_graphs.fill(graph(device, BFLOAT16), "layernorm_backward", dims))


@pytest.mark.devices("cpu/avx2", "sim:gfx1100")
@pytest.mark.parametrize("examples", [2, slow(40)])
def test_random_sizes_and_strides(examples, device):
    @settings(max_examples=examples)
    @given(
        st.sampled_from(list(row_graphs.GRAPHS)),
        st.tuples(st.integers(1, 3), st.integers(2, 20), st.integers(8, 40) | st.integers(8, 700)),
        st.sampled_from([0, 0, 1, 8]),
        st.booleans(),
        st.sampled_from([*FLOATS, dnnjit.data_type.DOUBLE]),
        st.booleans(),
    )
    def right(name, dims, gap, is_swapped, dtype, is_dynamic):
        pitch = dims[2] + gap
        strides = [pitch, dims[0] * pitch, 1] if is_swapped else [dims[1] * pitch, pitch, 1]
        g = row_graphs.fill(graph(device, dtype, is_dynamic), name, dims, strides)
        check(g)
        assert len(g.kernels) == row_graphs.GRAPHS[name][0]

    right()


@pytest.mark.devices("cpu", "sim:gfx942")
@pytest.mark.parametrize("strides", [[37, 1], [1, 7]], ids=["fused", "apart"])
def test_softmax_at_the_edges_of_the_range(strides, device):
    g = graph(device)
    x = g.tensor([7, 37], strides)
    y = output(g.softmax(g.mul(x, 0.3)))
    data = np.random.default_rng(0).normal(size=(7, 37))
    data[0, 1:], data[1], data[2] = -np.inf, np.finfo("f4").min, data[2] * 1e30
    data[3], data[4, 36], data[5, 20], data[6] = -np.inf, np.nan, np.inf, data[6] * 200
    result = check(g, given={x: data}, may_be_inconclusive=True).outputs[y]
    np.testing.assert_array_equal(result[[0, 2]], np.eye(37)[[0, data[2].argmax()]])
    np.testing.assert_allclose(result[1], 1 / 37, 1e-6)
    assert np.isnan(result[3:6]).all() and np.isfinite(result[6]).all()


@pytest.mark.devices("cpu", "sim:gfx1100")
def test_a_large_mean_costs_the_variance_no_accuracy(device):
    g = graph(device)
    x = g.tensor([3, 300])
    y, mean, inverse = g.layernorm("training", x, g.identity(1).set_dim([1, 300]), 0)
    output(y, mean, inverse)
    data = np.float32([np.full(300, 1000.1), 1e4 + np.random.default_rng(0).normal(size=300), [1e4] + [0.1] * 299])
    results = check(g, given={x: data}, may_be_inconclusive=True).outputs
    assert not results[y][0].any()
    np.testing.assert_allclose(results[inverse][:, 0], (data.var(1, dtype="f8") + 1e-5) ** -0.5, 1e-6)


@pytest.mark.devices("cpu", "sim:gfx942", in_turn=True)
@pytest.mark.parametrize(
    ("name", "length"),
    [
        ("softmax", 100),
        ("residual_norm_cast", 30001),
        ("layernorm_backward", 72),
        *(slow(name, 30001) for name in ("softmax", "layernorm_backward")),
    ],
)
def test_a_result_may_replace_an_input(name, length, device):
    g = row_graphs.fill(graph(device), name, [3, length])
    trial = check(g)
    x, y = (next(t for t in side if t.get_dim() == [3, length]) for side in (trial.inputs, trial.outputs))
    expected = {tensor: array.copy() for tensor, array in trial.outputs.items()}
    trial.reset()
    g.execute({**trial.pack, x: (shared := trial.inputs[x].copy()), y: shared})
    for tensor, array in expected.items():
        np.testing.assert_array_equal(shared if tensor is y else trial.outputs[tensor], array)


def test_a_result_may_not_replace_an_input_that_is_read_elsewhere_in_the_row():
    g, data = new_graph("cpu"), np.ones((4, 40), "f4")
    x = g.tensor_like(data)
    y = output(g.softmax(g.sub(x, g.slice(x, [slice(None), slice(0, 1)]))))
    with pytest.raises(dnnjit.GraphError, match="overlaps"):
        g.execute({x: data, y: data})


@pytest.mark.parametrize("device", ["cpu", "cpu/avx2", slow("cpu/baseline")])
def test_results_that_bypass_the_cache_at_every_alignment(device, monkeypatch, tmp_path):
    monkeypatch.setenv("DNNJIT_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(passes, "STREAMED_BYTES", 1)
    monkeypatch.setattr(passes, "QUICK_LANES", 1)
    g = row_graphs.fill(new_graph(device), "residual_norm_cast", [9, 104])
    trial = check(g)
    assert "stream(out" in g.kernels[0].source
    for shift in (0, 4, 16, 32):
        memory = {y: np.full(array.nbytes + 128, 255, "u1") for y, array in trial.outputs.items()}
        moved = {y: raw[-raw.ctypes.data % 64 + shift :][: raw.size - 128] for y, raw in memory.items()}
        g.execute({**trial.pack, **{y: raw.view(trial.outputs[y].dtype) for y, raw in moved.items()}})
        assert all(raw.tobytes() == trial.outputs[y].tobytes() for y, raw in moved.items())


@pytest.mark.parametrize("length", [2**18, slow(2**18 + 21)])
def test_the_longest_rows_that_a_cpu_keeps_and_longer_ones(length):
    check(row_graphs.fill(new_graph("cpu", HALF, is_dynamic_shape_enabled=True), "softmax", [2, length]))


@pytest.mark.parametrize("axis", [2, -3, 1.5])
def test_an_axis_that_does_not_exist_is_named(axis):
    g = new_graph("cpu")
    with pytest.raises(dnnjit.GraphError, match="axis"):
        output(g.softmax(g.tensor([4, 5]), axis))
        g.validate()
