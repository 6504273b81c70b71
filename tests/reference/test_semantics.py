"""What PyTorch cannot vouch for: conversions, integers, special values and the running of a graph."""

import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dnnjit._dtypes import DataType
from dnnjit._spec import Role
from tests.reference.graphs import Builder, pointwise, run

NAN, INF = np.nan, np.inf
WINDOW = {"stride": (2,), "pre_padding": (1,), "post_padding": (1,)}


def assert_exactly(estimate, expected):
    np.testing.assert_array_equal(estimate.value.ravel(), expected)
    assert not estimate.bound.any()


@pytest.mark.parametrize(
    ("dtype", "numbers", "expected"),
    [
        (DataType.INT8, [0.5, 1.5, -2.5, 300, -INF, NAN], [0, 2, -2, 127, -128, 0]),
        (DataType.UINT8, [-1, 254.5, 1e9], [0, 254, 255]),
        (DataType.INT64, [1e30, -1e30, 2.0**63, 2.0**62], [2**63 - 1, -(2**63), 2**63 - 1, 2**62]),
        (DataType.BOOLEAN, [0, -0.0, 0.1, -3, NAN], [0, 0, 1, 1, 1]),
        (DataType.HALF, [2049, 2051, 65519, 65520, 2.0**-24], [2048, 2052, 65504, INF, 2.0**-24]),
        (DataType.BFLOAT16, [257, 257 + 1e-9, 3.4e38, 2.0**-133, 2.0**-134], [256, 258, INF, 2.0**-133, 0]),
    ],
)
def test_conversion(dtype, numbers, expected):
    assert_exactly(pointwise("IDENTITY", np.float64(numbers), compute=DataType.DOUBLE, dtype=dtype), expected)


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.data(), st.sampled_from([DataType.INT32, DataType.INT64]))
def test_integer_arithmetic_is_that_of_c_with_wrapping(data, compute):
    half = 2 ** (8 * compute.itemsize - 1)
    numbers = st.integers(-half, half - 1) | st.sampled_from([-half, half - 1, -1, 0, 3])
    a, b = data.draw(numbers), data.draw(numbers)
    quotient = abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1) if b else 0
    x, y = np.array([[a]], compute.numpy), np.array([[b]], compute.numpy)
    results = {"ADD": a + b, "SUB": a - b, "MUL": a * b, "ADD_SQUARE": a + b * b, "MAX": max(a, b), "CMP_LT": a < b}
    results |= {"DIV": quotient, "MOD": a - quotient * b if b else 0, "RELU_BWD": a * (b > 0)}
    checks = [(pointwise(mode, x, y, compute=compute), result) for mode, result in results.items()]
    for mode, result in {"NEG": -a, "FLOOR": a, "RELU_FWD": max(a, 0)}.items():
        checks.append((pointwise(mode, x, compute=compute), result))
    pair = np.hstack([x, y])
    checks.append((*run("matmul", [pair, pair.T], (1, 1), compute=compute), a * a + b * b))
    for mode, result in {"ADD": a + b, "MUL": a * b, "MIN": min(a, b), "MUL_NO_ZEROS": (a or 1) * (b or 1)}.items():
        checks.append((*run("reduction", [pair], (1, 1), compute=compute, mode=mode), result))
    for estimate, result in checks:
        assert int(estimate.value.item()) == (result + half) % (2 * half) - half
        assert not estimate.bound.any()


def test_integer_narrowing_saturates():
    x = np.int8([100, -100])
    assert_exactly(pointwise("ADD", x, x, compute=DataType.INT32, dtype=DataType.INT8), [127, -128])


def test_doubt_in_a_quantised_value_reaches_integer_results():
    g = Builder()
    x = g.pointwise("IDENTITY", g.blurred(np.float32([[2.50001, 4.1]]), 1e-3), dtype=DataType.INT8)
    g.compute = DataType.INT32
    product, total = g.node("matmul", [x, g.input(np.int8([[5], [7]]))], (1, 1)), g.pointwise("ADD", x, x)
    estimates = g.evaluate()
    assert estimates[product].bound.tolist() == [[5]]
    assert estimates[total].bound.tolist() == [[2, 0]]


def test_rectifiers_on_special_values():
    x, dy, weight = np.float32([-INF, NAN, 0, 6, INF]), np.full(5, 2, np.float32), np.float32([0.5])
    assert_exactly(pointwise("RELU_FWD", x, upper_clip=6), [0, NAN, 0, 6, 6])
    assert_exactly(pointwise("RELU_BWD", dy, x, upper_clip=6), [0, 2, 0, 2, 0])
    assert_exactly(run("prelu_backward", [dy, x, weight], (5,), (1,))[0], [1, 1, 1, 2, 2])
    assert pointwise("RELU_FWD", np.float32([-3]), lower_clip=1, slope=0.5).value == -1


@pytest.mark.parametrize(
    ("x", "compute", "y", "dx"),
    [
        (np.float32([-INF, -INF, INF, NAN, NAN]), DataType.FLOAT, [-INF, NAN, NAN], [1, 0, 0, 6, 0]),
        (np.int8([-5, -5, -7, -2, -1]), DataType.INT32, [-5, -2, -1], [1, 0, 0, 2, 4]),
    ],
)
def test_the_first_maximum_wins_and_padding_never_does(x, compute, y, dx):
    x, attrs = x[None, None], {"mode": "MAXPOOL", "window": (3,), "compute": compute, **WINDOW}
    assert_exactly(*run("resample", [x], (1, 1, 3), **attrs), y)
    (estimate,) = run("resample_backward", [np.array([[[1, 2, 4]]], x.dtype), x], x.shape, **attrs)
    assert list(estimate.value.flat) == dx


def test_an_infinite_weight_may_turn_padding_into_nan():
    (y,) = run("conv_fprop", [np.float32([[[1, 2, 3]]]), np.float32([[[INF, 1, 1]]])], (1, 1, 2), **WINDOW)
    assert list(y.value.flat) == [3, INF]
    assert np.isinf(y.bound.flat[0])  # a kernel may multiply the padding's zero, or skip it
    x, unpadded = np.float32([[[1, 2, 3]]]), {**WINDOW, "pre_padding": (0,), "post_padding": (0,)}
    assert_exactly(*run("conv_fprop", [x, np.float32([[[INF, 1, 1]]])], (1, 1, 1), **unpadded), [INF])


def test_constants_and_virtual_tensors_are_rounded_to_their_types():
    g = Builder()
    constant = g.tensor(Role.CONSTANT, DataType.HALF, (1,), 2049.0)
    number = g.tensor(Role.BY_VALUE, DataType.HALF, (1,))
    g.inputs[number] = 3.0001
    virtual = g.pointwise("ADD", constant, number, dtype=DataType.HALF, role=Role.VIRTUAL)
    y = g.node("pointwise", [virtual], (2, 2), mode="NEG")
    estimates = g.evaluate()
    assert list(estimates) == [y]
    assert_exactly(estimates[y], [-2052] * 4)


def test_a_long_chain_needs_little_memory():
    g = Builder()
    x = g.input(np.ones(2000, np.float32))
    for _ in range(5000):
        x = g.node("pointwise", [x], (2000,), mode="NEG", role=Role.VIRTUAL)
    y = g.pointwise("IDENTITY", x)
    tracemalloc.start()
    try:
        assert_exactly(g.evaluate()[y], 1)
        assert tracemalloc.get_traced_memory()[1] < 4e6  # keeping them all would take 80 MB
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(("inputs", "message"), [({}, "no value"), ({0: np.ones(3)}, r"dimensions \(2,\)")])
def test_a_bad_input_is_named(inputs, message):
    g = Builder()
    g.pointwise("NEG", g.input(np.ones(2)))
    g.inputs = inputs
    with pytest.raises(ValueError, match=message):
        g.evaluate()
