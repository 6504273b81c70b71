"""Flagged tensors, values that are not finite, interpolation and torch.func, against eager code."""

import math
import warnings

import pytest

from tests.frontends.torch.helpers import assert_close, assert_same, compiled, fresh_start, torch

# isort: split
from torch.autograd import forward_ad
from torch.testing._internal.two_tensor import TwoTensor

from dnnjit.interop.torch_backend import FallbackWarning
from tests.sweeps import slow

F, NAN, INF = torch.nn.functional, math.nan, math.inf


@pytest.fixture(autouse=True)
def _fresh():
    fresh_start()


def test_flags_of_inputs_results_and_gradients_are_applied():
    def function(x, z):
        return x + 1, torch._neg_view(x * 2) + 1, z.conj().imag + 1

    x, z = torch.tensor([1.0, 2.0], requires_grad=True), torch.tensor([1 + 3j, 2 + 4j])
    results = compiled(function)(torch._neg_view(x), z)
    assert [result.tolist() for result in results] == [[0, -1], [3, 5], [-2, -3]]
    for dy, expected in [(torch._neg_view(torch.ones(2)), [-1, -1]), (torch._efficientzerotensor(2), [0, 0])]:
        assert torch.autograd.grad(results[:2], x, [dy, dy], retain_graph=True)[0].tolist() == expected


@pytest.mark.slow
@pytest.mark.parametrize("prepare_weights", [False, True])
@torch.no_grad()
def test_flags_of_weights_are_applied(prepare_weights):
    model, x = torch.nn.Linear(4, 3), torch.randn(2, 4)
    fast, weight = compiled(model, prepare_weights=prepare_weights), model.weight.detach()
    for flagged in (weight, torch._neg_view(weight), torch._efficientzerotensor(3, 4)):
        model.weight = torch.nn.Parameter(flagged, requires_grad=False)
        assert_close(fast(x), F.linear(x.double(), flagged.clone().double(), model.bias.double()))


@pytest.mark.slow
def test_a_negated_input_is_updated_through_its_flag():
    stored = torch.tensor([1.0, 2.0])
    with pytest.warns(FallbackWarning, match="aten.copy"):
        assert compiled(lambda x: x.add_(1) * 2, fallback=True)(torch._neg_view(stored)).tolist() == [0, -2]
    assert stored.tolist() == [0, 1]


@pytest.mark.slow
def test_wrapped_tensors_keep_their_meaning():
    fast, x = compiled(lambda x: x * x, fallback=True), torch.tensor([1.0, 2.0], requires_grad=True)
    with pytest.warns(FallbackWarning, match="a tensor that wraps another"):
        (jacobian,) = torch.autograd.grad(fast(x), x, torch.eye(2), is_grads_batched=True)
    assert jacobian.tolist() == [[2, 0], [0, 4]]
    # From 2.14, torch keeps dual tensors from the backend, which then has nothing to warn of.
    with warnings.catch_warnings(action="ignore"), forward_ad.dual_level():
        tangent = forward_ad.unpack_dual(fast(forward_ad.make_dual(x.detach(), torch.ones(2)))).tangent
    assert tangent.tolist() == [2, 4]
    pair = fast(TwoTensor(torch._neg_view(x.detach()), x.detach() + 1))
    assert (pair.a.tolist(), pair.b.tolist()) == ([1, 4], [4, 9])


def test_a_term_whose_factor_is_zero_is_left_out():
    def function(ones, nans, huge):
        return (
            torch.addmm(ones, nans, ones, alpha=0),
            torch.addmm(ones[0], ones, nans, alpha=0, beta=2),
            torch.addmm(nans, nans, ones, alpha=0, beta=0),
            torch.addmm(nans, ones, ones, beta=0),
            torch.addmm(nans, ones, ones, beta=1e-60),  # which float32 cannot tell from 0
            torch.baddbmm(ones, nans[None], ones[None], alpha=0),
            torch.addcmul(ones, huge, huge, value=0),
            torch.add(ones, nans, alpha=0),  # which eager code does not leave out
            nans**0,
        )

    arguments = [torch.full((8, 8), value) for value in (1.0, NAN, 1e30)]
    for actual, expected in zip(compiled(function)(*arguments), function(*arguments), strict=True):
        assert_same(actual, expected)


PIECEWISE = (F.hardswish, F.hardsigmoid, F.leaky_relu, F.relu6, F.elu)
OTHERS = (F.relu, F.hardtanh, F.selu, F.silu, F.gelu, F.softplus, torch.sigmoid, torch.tanh)
OTHERS += (
    lambda x: F.elu(x * 1, 2, inplace=True),
    lambda x: F.leaky_relu(x, 0.0),
    lambda x: F.gelu(x, approximate="tanh"),
    lambda x: F.prelu(x, torch.full([1], 0.25, dtype=x.dtype)),
    lambda x: x.clamp(-1, 1),
)


@pytest.mark.parametrize(
    ("functions", "dtype", "copies"),
    [
        (PIECEWISE, torch.float32, 32),
        slow(OTHERS, torch.float32, 32),
        slow(PIECEWISE + OTHERS, torch.float32, 1),
        slow(PIECEWISE + OTHERS, torch.float64, 32),
        slow(PIECEWISE + OTHERS, torch.bfloat16, 32),
    ],
)
def test_activations_and_their_gradients_where_nothing_is_finite(functions, dtype, copies, monkeypatch):
    """Eager's vector loop and its scalar one disagree at NaN, so the sizes give each of them a whole tensor."""
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)  # its GELU of infinity is NaN, unlike torch's own

    def function(inputs):
        return [f(x) for f, x in zip(functions, inputs)]

    values = [NAN, INF, -INF, -1000, 1000, -3, 0, 3, 6, 0.5]
    inputs = [torch.tensor(values * copies, dtype=dtype, requires_grad=True) for _ in functions]
    ours, theirs = compiled(function)(inputs), function(inputs)
    tolerance = {"equal_nan": True, "atol": 1e-5, "rtol": 4 * torch.finfo(dtype).eps}
    torch.testing.assert_close(ours, theirs, **tolerance)
    for dy in (2, INF, -INF, NAN, 0):
        losses = [torch.full_like(x, dy) for x in inputs]
        gradients = [torch.autograd.grad(results, inputs, losses, retain_graph=True) for results in (ours, theirs)]
        torch.testing.assert_close(*gradients, **tolerance)


def check_exactly(function, x, losses=None, fast=None):
    ours, theirs = (fast or compiled(function))(x.requires_grad_()), function(x)
    losses = losses or [torch.randint(-8, 9, y.shape).to(y.dtype) for y in theirs]
    for actual, expected in zip(ours, theirs, strict=True):
        assert_same(actual, expected)
    gradients = [torch.autograd.grad(results, x, losses) for results in (ours, theirs)]
    torch.testing.assert_close(*gradients, equal_nan=True, rtol=1e-5, atol=1e-3)


@pytest.mark.slow
def test_pooling_passes_on_gradients_that_are_not_finite():
    def function(x):
        return F.max_pool2d(x, 3, 2, 1), F.avg_pool2d(x, 2), F.adaptive_avg_pool2d(x, 3)

    x, dy = torch.randint(-9, 9, (1, 2, 6, 6)).float(), torch.ones(1, 2, 3, 3)
    x[0, 0, :3, :3], x[0, 1, 1, 1], x[0, 1, 4, 4:] = -INF, NAN, INF
    dy[0, 0, 0, 0], dy[0, 1, 2, 0] = INF, NAN
    check_exactly(function, x, [dy] * 3)


@pytest.mark.parametrize(
    ("pool", "shape"),
    [
        (lambda x: F.max_pool2d(x, 2), (1, 2, 4, 4)),
        slow(lambda x: F.max_pool2d(x, 3, 2, 1, ceil_mode=True), (2, 17, 7, 6)),
        slow(lambda x: F.max_pool1d(x, 4, 1), (2, 3, 9)),
        slow(lambda x: F.max_pool3d(x, 2, 1, 1), (1, 2, 3, 4, 3)),
    ],
)
def test_max_poolings_gradient_goes_to_the_last_nan_or_the_first_maximum(pool, shape):
    x = torch.tensor([NAN, -INF, 1, -1])[torch.randint(4, shape)]
    x.view(-1)[:2] = NAN
    check_exactly(lambda x: [pool(x)], x)


def pixels(*shape):
    return torch.arange(math.prod(shape), dtype=torch.float32).view(shape)


def test_interpolation_copies_the_pixels_that_eager_code_does():
    """In float32, 41 times 2/82 is less than 1."""
    check_exactly(lambda x: [F.interpolate(x, 82)], pixels(1, 2, 2))


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["nearest", "nearest-exact"])
def test_interpolation_by_whole_factors_at_changing_sizes(mode):
    def function(x):
        return [
            F.interpolate(x, scale_factor=(41, 47), mode=mode),
            F.interpolate(x[0], 61 * x.shape[-1], mode=mode),
            F.interpolate(x[None], scale_factor=(2, 55, 3), mode=mode),
        ]

    fast = compiled(function, dynamic=True)
    for shape in [(2, 3, 4, 5), (2, 3, 9, 7)]:
        check_exactly(function, pixels(*shape), fast=fast)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["nearest", "nearest-exact"])
def test_interpolation_at_other_sizes(mode):
    def function(x):
        resized = [F.interpolate(x, size, mode=mode) for size in ((3, 46), (33, 74), (1, 1))]
        return resized + [F.interpolate(x, scale_factor=factor, mode=mode) for factor in (0.7, 1.7)]

    def barely(x):
        return [F.interpolate(x, scale_factor=factor, mode=mode) for factor in (1.05, 2.03)]

    check_exactly(function, pixels(1, 2, 14, 26))
    with pytest.warns(FallbackWarning, match="eager's kernels disagree"):
        check_exactly(barely, pixels(1, 2, 14, 26), fast=compiled(barely, fallback=True))


def enlarged(x):
    return F.interpolate(x, scale_factor=2).square().sum()


def layers(x):
    hidden = F.group_norm(F.conv2d(x, torch.ones(2, 2, 1, 1, dtype=x.dtype)) * x, 1)
    pooled = F.max_pool2d(F.interpolate(hidden, scale_factor=3, mode="nearest-exact"), 2)
    return (F.adaptive_avg_pool2d(pooled.tanh(), 1) * F.hardswish(x).softmax(1)).square().sum()


TRANSFORMS = {
    "grad": torch.func.grad,
    "vmap": lambda f: lambda x: torch.func.vmap(torch.func.grad(f))(torch.stack([x, 2 * x])),
    "jvp": lambda f: lambda x: torch.func.jvp(f, (x,), (x.cos(),))[1],
    "second": lambda f: torch.func.grad(lambda x: torch.func.grad(f)(x).square().sum()),
}


def test_grad_over_interpolation():
    x = torch.randn(1, 2, 3, 3)
    assert_close(compiled(torch.func.grad(enlarged))(x), 8 * x)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::dnnjit.interop.torch_backend.FallbackWarning")
@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_function_transforms(transform):
    x = torch.randn(2, 2, 4, 4)
    assert_close(compiled(transform(layers), fallback=True)(x), transform(layers)(x.double()), 1e-4)
