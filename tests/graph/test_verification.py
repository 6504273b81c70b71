"""The check that the other tests rely on can fail, in each way that a kernel can."""

import numpy as np
import pytest

from dnnjit._dtypes import DataType
from dnnjit.graph.verification import Trial
from tests import catalogue
from tests.compiler.interpreter import builder, interpret


def pitched_copy(dtype):
    g = builder(dtype)
    y = g.identity(g.tensor([3, 5], alignment=4)).set_output(True).set_stride([8, 1])
    return g, y


@pytest.mark.parametrize("dtype", [dtype for dtype in DataType if dtype.bits >= 8])
def test_an_unwritten_output_fails(dtype):
    trial = interpret(pitched_copy(dtype)[0], integers=True)
    trial.reset()
    assert [result.mismatches for result in trial.check().comparisons.values()] == [15]


@pytest.mark.parametrize("wrong", [np.nan, 0.0])
def test_one_wrong_element_fails(wrong):
    g, y = pitched_copy(DataType.FLOAT)
    trial = interpret(g)
    trial.outputs[y][2, 1] = wrong
    assert not trial.check().ok and "(2, 1)" in str(trial.check())


@pytest.mark.parametrize("offset", [5, 21])
def test_a_write_between_or_past_the_elements_fails(offset):
    g, y = pitched_copy(DataType.FLOAT)
    trial = interpret(g)
    np.lib.stride_tricks.as_strided(trial.outputs[y], [22], [4])[offset] = 0
    assert trial.check().strays == {y: 4} and not trial.check().ok


def test_inputs_are_seeded_signed_and_only_as_aligned_as_declared():
    g, _ = pitched_copy(DataType.FLOAT)
    (x,), (same,), (other,) = (Trial(g, seed=seed).inputs.values() for seed in (1, 1, 2))
    assert np.array_equal(x, same) and not np.array_equal(x, other)
    assert x.min() < 0 < x.max() and x.ctypes.data % 8 == 4


@pytest.mark.parametrize("name", catalogue.GRAPHS)
def test_inputs_give_finite_results_with_tight_bounds(name):
    trial = Trial(catalogue.fill(builder(DataType.HALF), name))
    assert all(np.abs(x).min() >= 2**-14 for x in trial.inputs.values() if x.dtype == np.float16)
    for y in trial.expected.values():
        assert np.isfinite(y.value).all() and np.median(y.bound) <= 2**-9 * np.abs(y.value).max()


def test_adalayernorm_and_its_gradient_get_a_positive_epsilon_and_deviation():
    g = builder(DataType.FLOAT)
    x, scale, epsilon = g.tensor([64, 8]), g.tensor([1, 8]), g.tensor([1, 1])
    mean, inverse = g.tensor([64, 1]), g.tensor([64, 1])
    y = g.adalayernorm("inference", x, scale, epsilon=epsilon)[0]
    g.adalayernorm_backward(y, x, scale, mean, inverse)[0].set_output(True)
    inputs = Trial(g).inputs
    assert 0 < inputs[epsilon].item() <= 1e-3 and inputs[mean].min() < 0 < inputs[inverse].min()
