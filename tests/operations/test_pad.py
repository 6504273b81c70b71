"""pad and log1p, against NumPy's."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import dnnjit
from dnnjit import ops
from tests.compiler.interpreter import builder, interpret
from tests.support import FLOAT


@pytest.mark.parametrize(("dtype", "value"), [(np.float32, np.nan), (np.int64, np.int64(2**53 + 1)), (np.bool_, True)])
def test_pad_keeps_its_value_exactly_and_through_json(dtype, value):
    x = np.arange(-3, 3).reshape(2, 3).astype(dtype)
    g = dnnjit.Graph()
    g.pad(g.tensor_like(x, "x"), value=value, pre_padding=[1, 0], post_padding=2).set_name("y").set_output(True)
    g.find_tensor("y").set_data_type(dtype)
    loaded, y = dnnjit.Graph.from_json(g.to_json()), np.zeros((5, 5), dtype)
    assert loaded.key() == g.key()
    loaded.execute({"x": x, "y": y})
    assert_array_equal(y, np.pad(x, [(1, 2), (0, 2)], constant_values=value))


def test_pad_with_run_time_sizes():
    g = builder(FLOAT)
    y = g.pad(g.exp(g.tensor([2, 3, 5])), pre_padding=[1, 0, 2], post_padding=[0, 1, 1], value=2)
    g.conv_fprop(y, g.tensor([2, 4, 3]), 1).set_output(True)
    interpret(g, is_dynamic=True)


@pytest.mark.parametrize(
    ("keywords", "cause"),
    [({"padding": [1]}, "2 numbers"), ({"padding": -1}, "from 0"), ({"value": "1"}, "value"), ({"value": 2**63}, "64")],
)
def test_a_bad_padding_is_named(keywords, cause):
    with pytest.raises(dnnjit.GraphError, match=cause):
        ops.pad(np.zeros((2, 3), np.float32), **keywords)


def test_log1p_keeps_the_digits_of_a_small_number():
    x = np.float32([-1, -0.9, -1e-7, 1e-30, 1e-7, 3, 1e30])
    with np.errstate(divide="ignore"):
        assert_allclose(ops.log1p(x), np.log1p(x.astype(np.float64)), rtol=2**-21)
