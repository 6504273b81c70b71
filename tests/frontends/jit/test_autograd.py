"""A @jit function of torch tensors in autograd."""

import numpy as np
import pytest

import dnnjit
from dnnjit import ops
from tests.frontends.jit.cases import CASES, F, assert_near, expected_of, normal, results_and_gradients, torch
from tests.sweeps import sampled, slow


@pytest.mark.parametrize("dtype", [torch.float32, slow(torch.bfloat16), slow(torch.float64)], ids=str)
@pytest.mark.parametrize("name", sampled(CASES, ["gated", "layers"]))
@pytest.mark.devices("cpu")
def test_against_torch_in_float64(name, dtype, device):
    ours, theirs, shapes = CASES[name]
    inputs = normal(*shapes, dtype=dtype)
    assert_near(results_and_gradients(dnnjit.jit(ours, device=device), inputs), expected_of(theirs, inputs), dtype)


def test_no_product_is_computed_twice_and_no_gradient_that_is_not_wanted():
    ours, _, shapes = CASES["layers"]
    x, *weights = normal(*shapes)
    first, second = 2 * 6 * 4 * 6, 2 * 6 * 6 * 5
    y = dnnjit.jit(ours)(x.detach(), *weights)
    with dnnjit.profile() as report:
        y.backward(torch.ones_like(y))
    products = [row.flops for row in report.kernels if "matmul" in row.name and "tasks of" in row.schedule]
    assert sum(products) == first + 2 * second


@pytest.mark.slow
@pytest.mark.parametrize("name", ["layers", "norm"])
def test_a_third_batch_and_length_compile_nothing(name):
    ours, theirs, ((*_, features), *weights) = CASES[name]
    function, sources = dnnjit.jit(ours), []
    for rows in [(2, 3), (3, 7), (5, 2)]:
        inputs = normal((*rows, features), *weights)
        with dnnjit.profile() as report:
            assert_near(results_and_gradients(function, inputs), expected_of(theirs, inputs))
        sources.append({source for _, _, source in report._rows})
    assert sources[2] <= sources[1]


def test_a_norms_backward_pass_is_one_kernel():
    ours, theirs, shapes = CASES["norm"]
    inputs = normal(*shapes)
    with dnnjit.profile() as report:
        assert_near(results_and_gradients(dnnjit.jit(ours), inputs), expected_of(theirs, inputs))
    assert sum(row.calls for row in report.kernels if not row.name.endswith("_finish")) == 2


def test_unused_results_scalars_other_arrays_and_captured_parameters():
    x, scale, captured = normal((3, 4), (), (4, 3))

    @dnnjit.jit
    def function(offset, x, scale, number):
        return x * scale * number + offset + captured.T, x > 0, x * 3

    for _ in range(2):
        x.grad = scale.grad = captured.grad = None
        y, is_positive, _ = function(np.ones(4, np.float32), x, scale, np.float32(2))
        y.sum().backward()  # whose gradient has strides of 0
        expected = (x * scale * 2 + 1 + captured.T, 2 * scale.expand(3, 4), 2 * x.sum(), torch.ones(4, 3))
        assert_near([y, x.grad, scale.grad, captured.grad], [z.double() for z in expected])
        assert not is_positive.requires_grad
        with torch.no_grad():
            captured += 1


def test_what_would_go_stale_is_refused():
    x, w = normal((3,), (3,))
    with pytest.raises(dnnjit.GraphError, match="give it as an argument"):
        dnnjit.jit(lambda x: x * (w * 2))(x)
    with torch.inference_mode():
        (function := dnnjit.jit(lambda x: x * (w * 2)))(x)
    with pytest.raises(dnnjit.GraphError, match="give it as an argument"):
        function(x)
    y = dnnjit.jit(lambda x: x * x)(changed := x * 1)
    changed += 1
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        y.sum().backward()


def test_a_missing_gradient_is_an_error_only_in_the_backward_pass():
    x, w = normal((2, 2), (2,))
    y = dnnjit.jit(lambda x, w: ops.prelu_backward(x @ x, x, w)[0])(x, w)
    with pytest.raises(dnnjit.NotSupportedError, match="prelu_backward has no gradient"):
        y.sum().backward()


@pytest.mark.slow
def test_torchs_other_ways_of_differentiating_are_refused():
    function, x, forward = dnnjit.jit(lambda x: x * x), torch.ones(3), torch.autograd.forward_ad
    with pytest.raises(dnnjit.NotSupportedError, match=r"torch\.func"):
        torch.func.grad(lambda x: function(x).sum())(x)
    with forward.dual_level(), pytest.raises(dnnjit.NotSupportedError, match="tangent"):
        function(forward.make_dual(x, x))


@pytest.mark.parametrize(
    "name", sampled(["gated", "layers", "convolution", "written-out attention", "scatter"], ["gated"])
)
def test_a_gradient_penalty(name):
    def penalty(function):
        return lambda *x: torch.autograd.grad(function(*x).square().sum(), x[0], create_graph=True)[0] ** 2

    ours, theirs, shapes = CASES[name]
    inputs = normal(*shapes)
    assert_near(results_and_gradients(penalty(dnnjit.jit(ours)), inputs), expected_of(penalty(theirs), inputs))


@pytest.mark.slow
def test_dropouts_backward_pass_drops_the_same_elements():
    x = torch.ones(64, requires_grad=True)
    a, b = dnnjit.jit(lambda x: (ops.dropout(x, 0.5), ops.dropout(x, 0.5)))(x)
    (a + 2 * b).sum().backward()
    assert torch.equal(x.grad, a + 2 * b) and not torch.equal(a, b)


@pytest.mark.slow
def test_attentions_backward_pass_drops_the_same_weights():
    """With the identity for v, the result is the weights."""
    function, (q, k) = dnnjit.jit(lambda q, k, v: ops.attention(q, k, v, dropout=0.5)), normal((8, 4), (8, 4))
    v, results = torch.eye(8, requires_grad=True), []
    for seed in (0, 0, 1):
        torch.manual_seed(seed)
        results.append(found := results_and_gradients(function, [q, k, v]))
        kept = 2 * (found[0] != 0)
        assert_near(found, expected_of(lambda q, k, v: (F.softmax(q @ k.T / 2, -1) * kept) @ v, [q, k, v]))  # noqa: B023
    assert torch.equal(results[0][0], results[1][0]) and not torch.equal(results[0][0], results[2][0])
