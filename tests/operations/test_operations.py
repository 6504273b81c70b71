"""Every operation and data type gives the reference's result on every device."""

import itertools

import numpy as np
import pytest

from dnnjit import data_type
from dnnjit.operations.formulas import FORMULAS
from dnnjit.runtime.sim import simulation
from tests import catalogue
from tests.support import FLOATS, LAYOUTS, check, main_kernels, new_graph, output, tensor

FORMS = list(itertools.product(FLOATS, LAYOUTS))
EXACT = ["conv_1d_dilated", "dgrad_strided", "wgrad_strided", "matmul", "pointwise", "reductions", "max_pooling"]


def form_for(name, device):
    """One type and layout, which differs between a graph's devices."""
    return FORMS[(list(catalogue.GRAPHS).index(name) + sum(device.encode())) % len(FORMS)]


def check_twice(g):
    """Right, and the same bits again, with a simulator's threads in the opposite order."""
    trial = check(g)
    first = [array.tobytes() for array in trial.outputs.values()]
    trial.reset()
    with simulation(reverse=True):
        g.execute(trial.pack)
    assert [array.tobytes() for array in trial.outputs.values()] == first


@pytest.mark.devices("sim:gfx942", "cpu", in_turn=True)
@pytest.mark.parametrize("name", catalogue.GRAPHS)
def test_operation(name, device):
    dtype, layout = form_for(name, device)
    check_twice(catalogue.fill(new_graph(device, dtype), name, layout))


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "layout"), [*FORMS, (data_type.DOUBLE, "first")])
@pytest.mark.parametrize("name", catalogue.GRAPHS)
def test_operation_in_every_form(name, dtype, layout, device):
    check_twice(catalogue.fill(new_graph(device, dtype), name, layout))


@pytest.mark.slow
@pytest.mark.parametrize("name", catalogue.GRAPHS)
def test_operation_with_run_time_sizes(name, device):
    dtype, layout = form_for(name, device + "1")
    check(catalogue.fill(new_graph(device, dtype, is_dynamic_shape_enabled=True), name, layout))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [data_type.INT8, data_type.UINT8, data_type.INT32, data_type.INT64])
@pytest.mark.parametrize("name", EXACT)
def test_operation_on_integers(name, dtype, device):
    g = catalogue.fill(new_graph(device, dtype), name, "last")
    verdict = check(g, integers=True, may_be_inconclusive=True).check()
    # Only what is computed in floats may be left open, since it may land on a half and round either way.
    in_floats = {
        y for node, spec in zip(g._nodes, g._resolved().spec.nodes) if spec.compute.is_float for y in node.outputs
    }
    assert {y for y, comparison in verdict.comparisons.items() if comparison.weakness} <= in_floats


@pytest.mark.devices("cpu", "sim:gfx942")
def test_every_conversion(device):
    g = new_graph(device)
    check(g, given=catalogue.conversions(g))


@pytest.mark.devices("cpu")
@pytest.mark.parametrize("dtype", [data_type.FLOAT, pytest.param(data_type.DOUBLE, marks=pytest.mark.slow)])
def test_pointwise_at_the_edges_of_the_range(dtype, device):
    greatest = float(np.finfo(dtype.numpy).max)
    edges = [1e-30, 1e-6, 0.3, 1, 3, 10, 17, 50, 87, 89, 104, 1e3, 1e6, 1e12, greatest**0.6, 0.9 * greatest, np.inf]
    values = np.array([0, np.nan, *edges, *np.negative(edges)])
    g = new_graph(device, dtype)
    a, b = g.tensor([len(values), 1]), g.tensor([1, len(values)])
    for mode, formula in FORMULAS.items():
        output(g.pointwise(*(a, b, b)[: formula.arity], mode=mode, axis=0))
    for forward, backward in ((g.softplus, g.softplus_backward), (g.swish, g.swish_backward)):
        output(forward(a, 3.0), backward(a, b, 3.0), forward(a, -3.0), backward(a, b, -3.0))
    # A few results are left open, such as infinity times a gradient that may have underflowed.
    trial = check(g, given={a: values[:, None], b: values}, may_be_inconclusive=True)
    assert all(np.isinf(y.bound).mean() < 0.1 for y in trial.expected.values())


@pytest.mark.devices("cpu", "sim:gfx942")
def test_the_variance_of_an_infinity_is_nan(device):
    g = new_graph(device)
    x = g.tensor([2, 4, 1, 1])
    results = g.batchnorm(x, *per_channel(g, 4, 4), 1e-5, 0.1)
    output(*results)
    data = np.reshape([[np.inf, 1, np.inf, 1], [1, -np.inf, -np.inf, 3]], (2, 4, 1, 1))
    outputs = check(g, given={x: data}, may_be_inconclusive=True).outputs
    for variance in (results[2], results[4]):
        assert np.isnan(outputs[variance]).ravel().tolist() == [True, True, True, False]


@pytest.mark.devices("cpu", "sim:gfx1100")
def test_every_type_in_a_reduction(device):
    g = new_graph(device)
    types = [dtype for dtype in data_type if dtype is not data_type.NOT_SET]
    for dtype, mode in zip(types, itertools.cycle(["add", "max", "min"])):
        compute = dtype if dtype.itemsize > 2 else data_type.FLOAT if dtype.is_float else data_type.INT32
        y = g.reduction(tensor(g, [3, 37], dtype=dtype), mode, compute_data_type=compute)
        output(y.set_dim([3, 1]), dtype=dtype)
    check(g)


def per_channel(g, channels, count):
    return [tensor(g, [1, channels, 1, 1], dtype=data_type.FLOAT) for _ in range(count)]


@pytest.mark.devices("sim:gfx90a", "sim:gfx1030", "sim:gfx1201", "sim:sm_90")
def test_a_fused_layer_is_one_kernel(device):
    g = new_graph(device, data_type.HALF)
    y = g.conv_fprop(tensor(g, [2, 32, 7, 9], "last"), tensor(g, [48, 32, 3, 3], "last"), 1)
    y = g.batchnorm_inference_variance_ext(y, *per_channel(g, 48, 4))
    output(g.swish(g.add(y, tensor(g, [2, 48, 7, 9], "last"))))
    check(g)
    assert len(main_kernels(g)) == 1 + (device == "cpu")  # which takes the square roots apart, for `bind` to do once


@pytest.mark.devices("cpu", "sim:gfx942", "sim:gfx1100", "sim:sm_90")
def test_int8_convolution_is_exact(device):
    g = new_graph(device, data_type.INT8, intermediate_data_type=data_type.INT32, compute_data_type=data_type.INT32)
    y = g.conv_fprop(tensor(g, [1, 64, 32, 32], "last"), tensor(g, [4, 64, 3, 3], "last"), 1)
    y = output(g.pointwise(y, y, mode="identity"), dtype=data_type.INT32)
    assert not check(g).expected[y].bound.any()
    (kernel,) = main_kernels(g)
    assert ("TENSOR_CORE" in kernel.notes) == (device not in ("cpu", "sim:gfx1030"))


@pytest.mark.devices("cpu", "sim:gfx942")
def test_int8_results_are_scaled_and_saturate(device):
    g = new_graph(device, data_type.INT8)
    scale, bias = tensor(g, [1, 1, 24], dtype=data_type.FLOAT), tensor(g, [1, 1, 24], dtype=data_type.FLOAT)
    sums = g.matmul(tensor(g, [2, 19, 70]), tensor(g, [70, 24]))
    y = output(g.relu(g.bias(g.scale(sums, scale), bias), negative_slope=0.5))
    result = check(g, given={scale: 0.006}).outputs[y]
    assert result.min() == -128 and result.max() == 127 and len(np.unique(result)) > 100


@pytest.mark.parametrize("weights", [1, 4])
@pytest.mark.parametrize(("dtype", "tolerance"), list(zip(FLOATS, (1.5e-6, 8.2e-3, 6.56e-2))))
@pytest.mark.slow
def test_prelu_backward_meets_miopens_tolerances(dtype, tolerance, weights, device):
    g = new_graph(device, dtype)
    dy, x = (tensor(g, [256, 4, 1, 1, 8723]) for _ in range(2))
    output(*g.prelu_backward(dy, x, tensor(g, [weights])))
    verdict = check(g, may_be_inconclusive=True).check()  # the bound on a sum of millions of terms is wide
    assert all(result.rms_error < tolerance for result in verdict.comparisons.values())
