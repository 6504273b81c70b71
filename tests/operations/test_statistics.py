"""Reductions over a product's rows, which the product gathers as it stores its results."""

import numpy as np
import pytest

from dnnjit import Graph, knob_type, numerical_note, reduction_mode
from tests.backends.gpu.convolutions import small_gpu
from tests.support import BFLOAT16, FLOAT, HALF, check, main_kernels, new_graph, output, tensor


def normalized(device, x, w, dtype=FLOAT, layout="last", is_dynamic=False):
    g = Graph(io_data_type=dtype, handle=small_gpu(device), is_dynamic_shape_enabled=is_dynamic)
    y = output(g.conv_fprop(tensor(g, x, layout), tensor(g, w, layout), padding=w[2] // 2))
    scale, bias = (tensor(g, (1, w[0], 1, 1), dtype=FLOAT) for _ in range(2))
    z, mean, inverse, _, _ = g.batchnorm(y, scale, bias)
    output(g.relu(z))
    output(mean, inverse, dtype=FLOAT)
    return g


def gathers(g):
    return any("gathering statistics" in kernel.schedule for kernel in main_kernels(g))


@pytest.mark.devices("cpu", "sim:gfx942", "sim:gfx1100", in_turn=True)
@pytest.mark.parametrize(
    ("x", "w", "dtype", "is_dynamic"),
    [
        ((2, 16, 16, 16), (64, 16, 1, 1), HALF, False),
        ((3, 32, 13, 11), (72, 32, 3, 3), FLOAT, False),
        ((3, 16, 19, 9), (128, 8, 1, 1), BFLOAT16, False),
        ((2, 8, 15, 17), (48, 8, 3, 3), HALF, True),
    ],
)
def test_a_convolution_gathers_its_batchnorms_statistics(device, x, w, dtype, is_dynamic):
    g = normalized(device, x, w, dtype, is_dynamic=is_dynamic)
    check(g)
    assert gathers(g)
    assert len(main_kernels(g)) == 2


@pytest.mark.devices("sim:gfx942", "cpu", "sim:gfx1100", in_turn=True)
@pytest.mark.parametrize(
    ("w", "layout", "split"), [((40, 32, 3, 3), "first", 0), ((32, 1, 3, 3), "last", 0), ((40, 32, 3, 3), "last", 2)]
)
def test_schedules_that_cannot_gather_leave_it_to_a_kernel(device, w, layout, split):
    g = normalized(device, (2, 32, 12, 20), w, layout=layout)
    if split:
        g.create_execution_plan(0, {knob_type.SPLIT_K: split})
    check(g)
    assert not gathers(g)


@pytest.mark.devices("sim:gfx1100", "sim:gfx942", "cpu", in_turn=True)
@pytest.mark.parametrize("mode", [reduction_mode.ADD, reduction_mode.MAX, reduction_mode.MIN], ids=str)
def test_rows_past_the_end_count_for_nothing(device, mode):
    g = Graph(io_data_type=FLOAT, handle=small_gpu(device))
    bias = tensor(g, (1, 1, 60))
    y = output(g.add(g.matmul(tensor(g, (2, 203, 24)), tensor(g, (2, 24, 60))), bias))
    output(g.reduction(y, mode).set_dim((2, 1, 60)))
    check(g, integers=True, given={bias: np.resize([1000, -1000], (1, 1, 60))})
    assert gathers(g)


@pytest.mark.devices("cpu", "sim:gfx942")
def test_variance_survives_a_large_mean(device):
    g = new_graph(device).deselect_numeric_notes([numerical_note.WINOGRAD])
    offset = tensor(g, (1, 32, 1, 1))
    y = output(g.add(g.conv_fprop(tensor(g, (4, 8, 20, 20), "last"), tensor(g, (32, 8, 1, 1), "last")), offset))
    z, mean, inverse, _, _ = g.batchnorm(y, tensor(g, (1, 32, 1, 1)), tensor(g, (1, 32, 1, 1)))
    output(z, mean, inverse)
    trial = check(g, integers=True, given={offset: np.full((1, 32, 1, 1), 30000)})
    assert gathers(g)
    deviation = trial.outputs[y].astype(np.float64).std(axis=(0, 2, 3))
    np.testing.assert_allclose(1 / trial.outputs[inverse].ravel(), deviation, rtol=1e-3)
