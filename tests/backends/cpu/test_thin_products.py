"""Products with a few rows, which read the other operand where it lies."""

import pytest
from hypothesis import strategies as st

import dnnjit
from tests.backends.cpu.levels import at_every_level
from tests.backends.cpu.test_products import check_between_fences
from tests.support import BFLOAT16, FLOAT, FLOATS, HALF, check, handle, output
from tests.sweeps import drawn


def linear(on, rows, depth, cols, along_depth, dtype=FLOAT, is_dynamic=False, gap=0):
    g = dnnjit.Graph(io_data_type=dtype, handle=on, is_dynamic_shape_enabled=is_dynamic).set_weights_vary(True)
    w = g.tensor([depth, cols], [1, depth + gap] if along_depth else [cols + gap, 1])
    x = g.relu(g.tensor([rows, depth])).set_data_type(dtype)
    output(g.add(g.matmul(x, w), g.tensor([1, cols])))
    return g


def is_thin(g):
    return [kernel.schedule.startswith("few rows") for kernel in g.kernels] == [True]


@pytest.mark.parametrize(
    ("processor", "rows", "depth", "cols", "along_depth", "dtype"),
    at_every_level(
        ("avx512", 7, 133, 71, True, FLOAT),
        ("avx512", 11, 45, 301, False, HALF),
        ("baseline", 1, 70, 130, True, BFLOAT16),
    ),
    indirect=["processor"],
)
def test_each_instruction_set_stays_inside_its_tensors(processor, rows, depth, cols, along_depth, dtype):
    g = linear(processor, rows, depth, cols, along_depth, dtype)
    check_between_fences(g, integers=True)
    assert is_thin(g)


@drawn(2, 80, st.integers(1, 8), st.integers(64, 200), st.integers(64, 700), st.booleans(), st.sampled_from(FLOATS))
def test_random_linear_layers(rows, depth, cols, along_depth, dtype):
    g = linear(handle("cpu/avx512/3"), rows * (1 + depth % 2), depth, cols, along_depth, dtype, gap=cols % 3)
    check_between_fences(g)
    assert is_thin(g)


@pytest.mark.parametrize("along_depth", [True, False])
def test_a_run_time_row_count_picks_its_kernel_and_compiles_nothing(along_depth):
    sources = set()
    for rows in (2, 13, 16, 17, 48, 49):
        g = linear(handle("cpu"), rows, 250, 270, along_depth, is_dynamic=True)
        check(g, integers=True)
        assert is_thin(g) == (rows <= (48 if along_depth else 16))
        sources.add(tuple(g._plan().recipe.sources))
    assert len(sources) == 1


def test_a_batch_of_matrices_times_a_few_columns():
    g = dnnjit.Graph(handle=handle("cpu"))
    output(g.matmul(g.tensor([3, 50, 70]), g.tensor([3, 70, 2])))
    check_between_fences(g, integers=True)
    assert is_thin(g)


def test_a_layer_of_any_length_is_shared_between_threads():
    g = dnnjit.Graph(handle=handle("cpu/avx512/4"), is_dynamic_shape_enabled=True)
    output(g.matmul(g.tensor([20, 384]), g.tensor([384, 1536], [1, 384])))
    plan = g._plan()
    assert [step.purpose for step in plan.steps] == ["prepare", "main"] and plan.grid(plan.steps[1])[0] >= 4
