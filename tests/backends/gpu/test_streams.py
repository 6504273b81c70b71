"""Products of a few rows."""

import numpy as np
import pytest
from hypothesis import strategies as st

import dnnjit
from benchmarks import stream_code_objects as layers
from dnnjit.graph.verification import Trial
from dnnjit.toolchain import code_objects
from tests import transformer_graphs as graphs
from tests.backends.gpu.convolutions import small_gpu
from tests.support import BFLOAT16, FLOAT, FLOATS, HALF, check, handle, new_graph, output
from tests.sweeps import drawn, sampled, slow
from tests.toolchain.toolchains import needs_hiprtc

INT8, INT32, DOUBLE = dnnjit.data_type.INT8, dnnjit.data_type.INT32, dnnjit.data_type.DOUBLE
SIMULATED = [
    f"sim:{name}" for name in ("gfx942", "gfx1201", "gfx1100", "sm_90", "gfx908", "gfx950", "sm_75", "gfx1030")
]


def launched(g):
    plan = g._plan()
    return [step for step in plan.steps if min(plan.grid(step)) > 0]


def is_streamed(g):
    schedules = " ".join(step.schedule for step in launched(g))
    return "stream" in schedules and "tile" not in schedules


def linear(g, rows, depth, is_linear=True, width=43):
    output(
        g.relu(
            g.add(g.matmul(g.tensor([rows, depth]), graphs.weights(g, depth, width, is_linear)), g.tensor([1, width]))
        )
    )


def normalised(g, rows, depth, is_linear=True):
    x = g.add(g.matmul(g.tensor([rows, depth]), graphs.weights(g, depth, 96, is_linear)), g.tensor([rows, 96]))
    output(x, g.rmsnorm("inference", x, g.tensor([1, 96]))[0])


def batched(g, rows, depth, is_linear=True):
    strides = [24 * depth, 1, depth] if is_linear else None
    output(g.matmul(g.tensor([3, rows, depth]), g.tensor([3, depth, 24], strides)))


def dequantised(g, rows, depth, is_linear=True):
    dtype = (x := g.tensor([rows, depth])).get_data_type() or HALF
    weights = g.mul(graphs.weights(g, depth, 48, is_linear).set_data_type(INT8), g.tensor([1, 48]))
    output(g.matmul(g.neg(x).set_data_type(dtype), weights.set_data_type(dtype)))


MAKERS = [
    linear,
    normalised,
    batched,
    dequantised,
    graphs.gated,
    graphs.gated_halves,
    graphs.rotary,
    graphs.projections,
]


@drawn(
    3,
    200,
    st.sampled_from(SIMULATED),
    st.sampled_from(MAKERS),
    st.tuples(st.integers(1, 16), st.sampled_from([256, 288, 1056, 2304, 259, 300])),
    st.sampled_from(FLOATS),
    st.tuples(st.booleans(), st.booleans(), st.booleans()),
    st.tuples(st.sampled_from([0, 0, 1]), st.integers(0, 3), st.sampled_from([0, 0, 1, 3])),
)
def test_random_layers_in_any_schedule(device, make, sizes, dtype, flags, knobs):
    is_linear, is_dynamic, is_small = flags
    g = dnnjit.Graph(io_data_type=dtype, handle=(small_gpu if is_small else handle)(device))
    make(g.set_dynamic_shape_enabled(is_dynamic), *sizes, is_linear=is_linear)
    tile = min(knobs[1], g.get_knobs_for_engine(knobs[0])[0].max_value)
    g.create_execution_plan(knobs[0], {"tile": tile, "split_k": knobs[2]})
    check(g, integers=make is not normalised)


CASES = [(make, rows, is_linear) for make in MAKERS for rows in (1, 3, 13) for is_linear in (True, False)]
QUICK = [(graphs.gated, 3, False), (graphs.rotary, 13, True), (graphs.projections, 13, False), (normalised, 1, True)]


@pytest.mark.devices("sim:gfx942", "sim:sm_90", "sim:gfx1100", "sim:gfx1201", in_turn=True)
@pytest.mark.parametrize(("make", "rows", "is_linear"), sampled(CASES, QUICK))
def test_each_kind_of_layer_streams_and_gains_no_launch(make, rows, is_linear, device):
    make(g := new_graph(device, BFLOAT16), rows, 544, is_linear=is_linear)
    check(g, integers=make is not normalised)
    assert device == "cpu" or (is_streamed(g) and len(launched(g)) <= 1 + (make in (normalised, dequantised)))


@pytest.mark.devices("sim:gfx942", "sim:sm_90", "sim:gfx1100", in_turn=True)
@pytest.mark.parametrize(
    ("dtype", "compute", "rows"),
    [(INT8, INT32, 7), slow(INT8, INT32, 2), slow(DOUBLE, DOUBLE, 9), slow(INT32, INT32, 3)],
)
def test_other_types(dtype, compute, rows, device):
    g = new_graph(device, dtype, intermediate_data_type=compute, compute_data_type=compute)
    output(g.matmul(g.tensor([rows, 320]), graphs.weights(g, 320, 21)), dtype=compute)
    check(g, integers=True)
    assert device == "cpu" or is_streamed(g)


@pytest.mark.devices("sim:gfx942")
@pytest.mark.parametrize("rows", [slow(3), 5])
def test_rows_and_columns_that_are_read_again_reach_no_other_result(rows, device):
    linear(g := new_graph(device, HALF), rows, 256, width=19)
    x, weights, _ = (trial := Trial(g, integers=True)).inputs
    given = {tensor: trial.inputs[tensor].copy() for tensor in (x, weights)}
    given[x][0, 7], given[weights][9, 0] = np.nan, np.inf
    trial = check(g, may_be_inconclusive=True, integers=True, given=given)
    (y,) = trial.expected
    assert np.isfinite(trial.pack[y][1:, 1:]).all() and np.isnan(trial.pack[y][0]).all()


@pytest.mark.devices("sim:gfx942")
@pytest.mark.parametrize("make", [normalised, slow(graphs.projections)])
def test_run_time_rows_choose_between_streaming_and_tiles(make, device):
    sources, most = set(), 4 if device == "sim:gfx1030" else 16  # it has no matrix instruction
    for rows in (2, 16, 17):
        make(g := new_graph(device, HALF, is_dynamic_shape_enabled=True), rows, 1024)
        g.create_execution_plan(0, {"split_k": 2 * (make is normalised)})
        check(g, integers=make is not normalised)
        sources.add(tuple(g._plan().recipe.sources))
        assert device == "cpu" or (is_streamed(g) == (rows <= most) and len(launched(g)) == 1 + (make is normalised))
    assert len(sources) == 1


def test_the_partial_results_of_few_rows_take_no_room_when_rows_are_many():
    def sizes(rows):
        normalised(g := new_graph("gfx942", HALF, is_dynamic_shape_enabled=True), rows, 8192)
        plan = g._plan()
        streamed = next(step for step in plan.recipe.steps if "stream" in step.schedule)
        return [plan.temporaries[x.of] for x in streamed.arguments if x.kind == "workspace"]

    assert sizes(16) > [0] == sizes(500)


def test_the_last_rank_is_a_tiled_kernel():
    linear(g := new_graph("gfx942", HALF), 8, 4096, width=4096)
    last = g.get_knobs_for_engine(0)[0].max_value
    g.create_execution_plan(0, {"tile": last})
    assert last > 1 and "tile" in launched(g)[0].schedule


@pytest.mark.parametrize("architecture", ["gfx942", slow("gfx1100"), slow("sm_90"), slow("gfx90a")])
@pytest.mark.parametrize("layout", layers.LAYOUTS)
def test_real_layers_fill_every_compute_unit_in_one_launch(architecture, layout):
    for name, layer in ((name, layer) for name in ("8B", "13B") for layer in layers.LAYERS):
        g = layers.graph(architecture, "bfloat16", name, layer, 2, layout)
        assert is_streamed(g) and layers.blocks_a_unit(g, architecture) >= 1, (name, layer)
        assert len(launched(g)) == 1 + (layer in ("attention's output", "narrowing"))


TARGETS = [
    (architecture, dtype, layer, rows, layout)
    for architecture, dtype in (("gfx942", "bfloat16"), ("gfx1100", "float16"), ("gfx1201", "float32"))
    for layer in layers.LAYERS[:4]
    for rows in (4, 16)
    for layout in layers.LAYOUTS
]


@needs_hiprtc
@pytest.mark.parametrize(("architecture", "dtype", "layer", "rows", "layout"), sampled(TARGETS, TARGETS[8:10]))
def test_code_objects_meet_their_targets(architecture, dtype, layer, rows, layout):
    g = layers.graph(architecture, dtype, "7B", layer, rows, layout)
    code = code_objects.read(g.kernels[0].binary, g.kernels[0].name)
    assert not layers.faults(g, code, architecture, dtype, layer, rows, layout)
    assert rows <= 4 or dtype == FLOAT.value or code.hot.matrix_instructions
