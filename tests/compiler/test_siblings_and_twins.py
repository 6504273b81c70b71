"""Kernels that share a launch, and products with two results."""

import numpy as np
import pytest
from hypothesis import strategies as st

import dnnjit
from dnnjit.graph.verification import Trial
from dnnjit.ir import scalar
from dnnjit.toolchain import code_objects
from tests import transformer_graphs as graphs
from tests.compiler.interpreter import builder, interpret, kernels
from tests.support import BFLOAT16, FLOAT, FLOATS, HALF, check, main_kernels, new_graph, output
from tests.sweeps import drawn, slow
from tests.toolchain.toolchains import needs_hiprtc

ONE_LAUNCH = {
    "projections": (graphs.projections, {}),
    "gated": (graphs.gated, {}),
    "rotary": (graphs.rotary, {}),
    "updates": (graphs.updates, {}),
    "projections of one row": (graphs.projections, {"rows": 1}),
    "gated, of one row": (graphs.gated, {"rows": 1, "keeps_gate": True}),
    "gated halves": (graphs.gated_halves, {"is_linear": False}),
    "interleaved rotary": (graphs.rotary, {"is_interleaved": True}),
}


def launches(g):
    return [step for step in g._plan().steps if step.purpose != "prepare"]


@pytest.mark.parametrize("name", ONE_LAUNCH)
@pytest.mark.parametrize("target", ["cpu", "gfx942"])
def test_each_is_one_launch(name, target):
    make, keywords = ONE_LAUNCH[name]
    make(g := new_graph(target, HALF), **keywords)
    assert len(launches(g)) == 1
    interpret(g, is_gpu=target != "cpu", integers=True)


@pytest.mark.devices("sim:gfx942", "cpu", "sim:gfx1100", in_turn=True)
@pytest.mark.parametrize("name", [*list(ONE_LAUNCH)[:5], *map(slow, list(ONE_LAUNCH)[5:])])
def test_each_is_right(name, device):
    make, keywords = ONE_LAUNCH[name]
    make(g := new_graph(device, BFLOAT16), **keywords)
    check(g, integers=True)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["projections", "gated", "rotary"])
def test_a_run_time_number_of_rows(name, device):
    sources = set()
    for rows in (3, 70):
        ONE_LAUNCH[name][0](g := new_graph(device, is_dynamic_shape_enabled=True).set_weights_vary(True), rows, 800)
        check(g, integers=True)
        sources.add(tuple(g._plan().recipe.sources))
    assert len(sources) == 1


@drawn(
    1,
    100,
    st.sampled_from([graphs.gated, graphs.gated_halves, graphs.rotary, graphs.projections]),
    st.sampled_from([1, 2, 7, 50, 130]),
    st.sampled_from([5, 64, 130, 1300]),
    st.sampled_from(FLOATS),
    st.tuples(st.booleans(), st.booleans()),
    st.tuples(st.integers(0, 5), st.sampled_from([0, 0, 2])),
)
def test_random_layers_in_any_schedule_on_the_cpu(make, rows, depth, dtype, flags, knobs):
    make(g := new_graph("cpu/avx512/3", dtype).set_weights_vary(flags[0]), rows, depth, is_linear=flags[1])
    tile = next(knob for knob in g.get_knobs_for_engine(0) if knob.type.name == "TILE")
    g.create_execution_plan(0, {tile.type: min(knobs[0], tile.max_value), dnnjit.knob_type.SPLIT_K: knobs[1]})
    check(g)


def test_projections_copy_no_weights_and_equal_ones_share_their_code():
    graphs.projections(g := new_graph("gfx942", HALF).set_weights_vary(True), 128, 768, (768, 256, 256))
    (step,) = g._plan().steps
    assert g._plan().workspace_bytes == 0 and step.schedule.count(" of tile") == 3
    g = new_graph("gfx942", HALF)
    x = g.tensor([128, 768])
    output(*(g.matmul(x, graphs.weights(g, 768, 768)) for _ in range(3)))
    assert g._plan().recipe.sources[0].count("void run(") == 1


@pytest.mark.parametrize("rows", [1, 5])
def test_a_growing_cache_is_a_plain_copy_and_an_epilogue(rows):
    graphs.rotary(g := builder(HALF), rows, cached=6)
    copy, product = (fused.kernel for fused in kernels(g))
    assert isinstance(copy.stores[0].expr, scalar.Load) and len(product.anchor.results) == 2
    assert copy.writes == product.writes
    interpret(g, integers=True)


def test_products_of_different_operands_or_in_a_chain_stay_apart():
    g = builder(FLOAT)
    x, w = g.tensor([8, 8]), g.tensor([8, 8])
    output(first := g.matmul(x, w), g.matmul(g.tensor([8, 8]), w), g.matmul(x, first))
    assert [fused.is_sibling for fused in kernels(g)] == [False] * 3
    interpret(g)


def check_in_place(g, pairs):
    trial = Trial(g, integers=True)
    expected = {tensor: estimate.value.copy() for tensor, estimate in trial.expected.items()}
    g.execute(pack := trial.pack | {new: trial.pack[old] for old, new in pairs})
    for tensor, value in expected.items():
        np.testing.assert_array_equal(pack[tensor], value)


def many_updates(target):
    pairs = graphs.updates(g := new_graph(target), [[3 + at % 50, 1 + at % 3] for at in range(200)])
    return g, pairs


def test_hundreds_of_updates_take_a_few_launches_and_work_in_place():
    g, pairs = many_updates("cpu")
    check_in_place(g, pairs)
    assert len(g.kernels) == 4 and len({kernel.source for kernel in g.kernels}) == 2


@needs_hiprtc
def test_a_table_fits_the_arguments_and_stays_out_of_scratch_memory():
    kernel = many_updates("gfx942")[0].kernels[0]
    code = code_objects.read(kernel.binary, kernel.name)
    assert [parameter.size for parameter in code.parameters] == [8 * len(kernel.arguments)]
    assert 3500 < code.parameters[0].size <= 4096 - 256 and not code.scratch_bytes and not code.spills


def test_a_map_that_may_replace_an_input_waits_for_its_other_readers():
    g = new_graph("cpu")
    x = g.tensor([40, 40])
    output(g.slice(x, [slice(30, None)]), y := g.relu(x), g.neg(g.tensor([9])))
    check_in_place(g, [(x, y)])
    assert len(g.kernels) == 2


def test_work_on_weights_shares_a_launch_only_with_its_like():
    g = new_graph("gfx942", HALF)
    x = g.gelu(g.tensor([40, 64])).set_data_type(HALF)
    rounded = [g.identity(g.tensor([64, width], None, FLOAT)).set_data_type(HALF) for width in (64, 32)]
    output(g.neg(g.tensor([9])), *(g.matmul(x, w) for w in rounded))
    assert sorted(step.name for step in launches(g)) == [
        "gelu_kernel",
        "identity_kernel",
        "matmul_kernel",
        "neg_kernel",
    ]


@pytest.mark.devices("sim:gfx942")
def test_a_norm_finishes_the_split_product_before_it(device):
    g = new_graph(device)
    x = output(g.add(g.matmul(g.tensor([9, 200]), g.tensor([200, 96])), g.tensor([9, 96])))
    output(*g.layernorm("inference", x, g.tensor([1, 96]), g.tensor([1, 96])))
    g.create_execution_plan(0, {dnnjit.knob_type.SPLIT_K: 3})
    check(g)
    assert len(main_kernels(g)) == 2 and (device == "cpu" or len(launches(g)) == 2)


@pytest.mark.parametrize("is_gpu", [False, True])
def test_a_norm_between_products_is_stored_once_by_its_row_kernel(is_gpu):
    g = builder(FLOAT)
    x = g.add(g.reshape(g.matmul(g.tensor([12, 16]), g.tensor([16, 24]))).set_dim([2, 6, 24]), g.tensor([2, 6, 24]))
    normed = g.mul(x, g.rsqrt(g.reduction(g.mul(x, x), "avg").set_dim([2, 6, 1])))
    output(x, *(g.matmul(g.reshape(normed).set_dim([12, 24]), g.tensor([24, 8])) for _ in range(2)))
    found = [fused.kernel for fused in kernels(g, is_gpu)]
    assert [type(kernel.anchor).__name__ for kernel in found] == ["Contract", "Rows", "Contract", "Contract"]
    assert [len(kernel.writes) for kernel in found] == [1] * 4 and len(found[-1].reads) == 2
    interpret(g, is_gpu=is_gpu)
