"""dnnjit.grad and dnnjit.value_and_grad."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import dnnjit
from dnnjit import grad, ops, value_and_grad
from tests.frontends.jit.cases import CASES, assert_near, expected_of, normal, torch
from tests.runtime.helpers import compiles, integers
from tests.sweeps import sampled


@pytest.mark.parametrize("name", sampled(CASES, ["steps", "views"]))
@pytest.mark.devices("cpu")
def test_against_torch_in_float64(name, device):
    ours, theirs, shapes = CASES[name]
    y, *expected = expected_of(theirs, inputs := normal(*shapes))
    (dy,) = normal(y.shape, dtype=torch.bfloat16, seed=1)
    loss = dnnjit.jit(lambda dy, *x: (ours(*x) * dy).sum(), device=device)
    arrays = [x.detach().float().numpy() for x in (dy, *inputs)]
    value, gradients = value_and_grad(loss, tuple(range(1, len(arrays))))(*arrays)
    assert_near([value, *gradients], [(y * dy).sum(), *expected])


def test_a_gradient_has_the_form_and_type_of_its_argument():
    def loss(x, parts, *, shift):
        return ((x * parts["w"][0] + parts["b"] + shift) ** 2).sum(), {"twice": x * 2}

    x, parts = integers(3, 4), {"w": [integers(4).astype(np.float16), None], "b": np.array(2.0), "unused": integers(2)}
    (value, aux), found = value_and_grad(loss, -1, has_aux=True)(x, parts, shift=1)
    residual = x * parts["w"][0].astype(float) + 3
    assert_array_equal(value, np.array((residual**2).sum()), strict=True)
    assert_array_equal(found["w"][0], (2 * residual * x).sum(0).astype(np.float16), strict=True)
    assert_array_equal(found["b"], np.array(2 * residual.sum()), strict=True)
    assert_array_equal(found["unused"], np.zeros(2, np.float32), strict=True)
    assert_array_equal(aux["twice"], 2 * x)
    assert found["w"][1] is None


def test_derivatives_of_a_python_float_to_the_third():
    y = math.tanh(0.5)
    for function, expected in (
        (first := grad(ops.tanh), 1 - y * y),
        (grad(grad(first)), (6 * y * y - 2) * (1 - y * y)),
    ):
        assert float(function(0.5)) == pytest.approx(expected, rel=1e-12)
    before = compiles()
    assert float(first(0.0)) == 1 and compiles() == before


def test_inside_jit_only_the_chosen_argument_varies():
    @dnnjit.jit
    def step(w, rate):
        inner = grad(lambda a, b: (a * b * w).sum())(w, w)  # not 3 w^2
        return w - rate * inner, grad(lambda s: (s * s * w).sum())(1.5), grad(lambda w: grad(cubes)(w).sum())(w)

    def cubes(w):
        return (w**3).sum()

    w = integers(5)
    for found, expected in zip(step(w, np.float32(0.5)), (w - 0.5 * w * w, 3 * w.sum(), 6 * w), strict=True):
        assert_array_equal(found, expected)


def test_a_mean_compiles_nothing_for_a_third_size():
    function, counts = grad(lambda x: (x * x).mean()), []
    for rows in (2, 3, 7):
        x = integers(rows, 4)
        assert_allclose(function(x), x / (2 * rows), rtol=1e-6)
        counts.append([kernel.source for kernel in function.graph(x).kernels])
    assert counts[1] == counts[2]


def test_attention_runs_once_and_products_keep_their_16_bits():
    q = np.ones((1, 2, 8, 16), np.float16)
    function = dnnjit.jit(lambda q, w: ops.attention(q @ w, q, q).astype("float32").sum())
    recording, _ = value_and_grad(function, 1)._recording(((q, np.ones((16, 16), np.float16)), {}))
    spec = recording.program.graph._resolved().spec
    assert [node.op for node in spec.nodes].count("sdpa") == 1
    operands = {spec.tensors[at].dtype for node in spec.nodes if node.op == "matmul" for at in node.inputs}
    assert operands == {dnnjit.data_type.HALF}


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda x: grad(lambda x: x * 2)(x), r"gives one float, not Traced\(float32\[3\]\)"),
        (lambda x: grad(lambda x: (x > 0).sum())(x), "gives one float"),
        (lambda x: grad(lambda x: x.sum())(x.astype(np.int32)), "with respect to floats, not int32"),
        (lambda x: grad(lambda x, n: x.sum(), 1)(x, 3), "with respect to floats, not int"),
        (lambda x: grad(lambda x: x.sum(), 1)(x), "has 1 positional"),
        (lambda x: grad(lambda x: x.sum(), (0, -1))(x), "twice"),
        (lambda x: grad(lambda x: x.sum(), "x"), "argnums must be"),
        (lambda x: grad(lambda x: x.sum(), has_aux=True)(x), "must give a pair"),
        (lambda x: grad(x), "of a function"),
    ],
)
def test_mistakes_are_explained(attempt, message):
    with pytest.raises(dnnjit.GraphError, match=message):
        attempt(integers(3))
