"""The vectorised functions and conversions, over the whole range of float32."""

import math

import ml_dtypes
import numpy as np
import pytest

import dnnjit

SPECIAL = [0.0, -0.0, np.inf, -np.inf, np.nan, 1.0, -1.0, 0.5, 2.5, -3.5, 1e-45, 88.72, 88.73, -103.9, 2.0**23, 65520]


def every_kind_of_float():
    rng = np.random.default_rng(0)
    anywhere = rng.integers(0, 2**32, 2**16, np.uint32).view(np.float32)
    return np.concatenate([np.float32(SPECIAL), anywhere, rng.uniform(-6, 6, 2**16).astype(np.float32)])


def computed(handle, x, functions, dtypes=None):
    g = dnnjit.Graph(handle=handle)
    given = g.tensor_like(x)
    arrays = [np.full(x.shape, np.nan, dtype) for dtype in dtypes or [x.dtype] * len(functions)]
    pack = {getattr(g, name)(given).set_output(True).set_data_type(y.dtype): y for name, y in zip(functions, arrays)}
    g.execute({given: x, **pack})
    return arrays


@np.errstate(all="ignore")
def test_functions_are_within_a_few_units_in_the_last_place(processor):
    definitions = {
        "exp": (np.exp, 2),
        "log": (np.log, 2),
        "tanh": (np.tanh, 4),
        "erf": (np.vectorize(math.erf), 3),
        "elu": (lambda x: np.where(x > 0, x, np.expm1(x)), 3),
        "softplus": (lambda x: np.logaddexp(x, 0), 4),
        "sqrt": (np.sqrt, 0.5),
        "floor": (np.floor, 0),
        "ceil": (np.ceil, 0),
    }
    x = every_kind_of_float()
    for (name, (definition, allowed)), y in zip(definitions.items(), computed(processor, x, definitions)):
        exact = definition(x.astype(np.float64))
        rounded = exact.astype(np.float32)
        finite = np.isfinite(rounded)
        np.testing.assert_array_equal(y[~finite], rounded[~finite], name)
        errors = np.abs(y - exact)[finite] / np.spacing(np.abs(rounded[finite]))
        assert errors.max() <= allowed, (name, x[finite][errors.argmax()])


@np.errstate(all="ignore")
@pytest.mark.parametrize("narrow", [np.float16, ml_dtypes.bfloat16])
def test_every_16_bit_number_converts_exactly_and_ties_go_to_even(processor, narrow):
    numbers = np.arange(2**16, dtype=np.uint16).view(narrow)
    (wide,) = computed(processor, numbers, ["identity"], [np.float32])
    np.testing.assert_array_equal(wide, numbers.astype(np.float32))

    ties = wide[:-1] / 2 + wide[1:] / 2
    x = np.concatenate([ties, np.nextafter(ties, np.float32(0)), every_kind_of_float()])
    (rounded,) = computed(processor, x, ["identity"], [narrow])
    np.testing.assert_array_equal(rounded.astype(np.float32), x.astype(narrow).astype(np.float32))
