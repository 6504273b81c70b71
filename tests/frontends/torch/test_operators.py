"""Each rule of the torch.compile backend, forward and backward, against eager code in float64."""

import pytest

from tests.frontends.torch.helpers import assert_close, compiled, fresh_start, torch

F = torch.nn.functional
IMAGE, CHANNEL = (2, 6, 7, 8), (6,)


@pytest.fixture(autouse=True)
def _fresh():
    fresh_start()


def activations(x):
    functions = (F.relu, F.relu6, F.silu, F.hardswish, F.hardsigmoid, F.gelu, F.elu, F.selu, F.leaky_relu, F.softplus)
    return (*(f(3 * x) for f in functions), x.sigmoid(), x.tanh(), F.gelu(x, approximate="tanh"), F.elu(x + 0, 2, True))


def arithmetic(a, b):
    positive = a * a + 1
    roots = positive.sqrt() + positive.rsqrt() - positive.log() + positive.reciprocal() + positive**1.5 + a**3
    chosen = torch.where((a > b) | (b <= -1), a, 2 - b) + a.masked_fill(a < 0, 3) + a.clamp(-0.5, 0.5)
    return roots, chosen, torch.add(a, b, alpha=3) / positive, (-a).exp() + b.sin() * a.cos() + torch.addcmul(a, a, b)


def views(x):
    left, right = x.chunk(2, 1)
    return (
        x.permute(0, 2, 3, 1).reshape(2, -1) * 2,
        left * right.sigmoid(),
        torch.cat([x, x.flatten(2).unsqueeze(-1).view_as(x) * 2], 1).transpose(1, 2).contiguous(),
        torch.stack([x + 1, x], 2),
    )


def reductions(x):
    return x.sum(), x.mean((2, 3)), x.sum(1, keepdim=True), x.softmax(1), x.log_softmax(-1), F.mse_loss(x, x.tanh())


def evaluated_batchnorm(x, weight, bias):
    return F.batch_norm(x, bias.detach() * 2, weight.detach().square() + 0.5, weight, bias)


def slow(function, *shapes):
    return pytest.param(function, shapes, marks=pytest.mark.slow)


CASES = {
    "activations": (activations, [IMAGE]),
    "arithmetic": (arithmetic, [IMAGE, (6, 1, 1)]),
    "log1p": (lambda x: ((x * x).log1p(), (x * 1e-9).log1p() * 1e9), [IMAGE]),
    "views": (views, [IMAGE]),
    "reductions": slow(reductions, IMAGE),
    "prelu": slow(F.prelu, IMAGE, CHANNEL),
    "slices": slow(lambda x: (x[:, 1:4, :, 2:] + 1, x[:, -1] * 2, x.detach()[..., ::3] * x[..., :3]), IMAGE),
    "padding": slow(lambda x: F.pad(x, (1, 2, -1, 1), value=0.5), IMAGE),
    "grouped convolution": (lambda x, w, b: F.conv2d(x, w, b, 2, (1, 2), (1, 2), 2), [IMAGE, (4, 3, 3, 3), (4,)]),
    "transposed": (lambda x, w, b: F.conv_transpose2d(x, w, b, 2, 1, 1, 2), [IMAGE, (6, 2, 3, 3), (4,)]),
    "1-D": slow(lambda x, w: F.max_pool1d(F.conv1d(x, w, padding="same"), 2), (2, 3, 9), (4, 3, 4)),
    "3-D": slow(lambda x, w: F.avg_pool3d(F.max_pool3d(F.conv3d(x, w), 2, 1), 2), (1, 2, 5, 6, 6), (3, 2, 2, 2, 3)),
    "linear": slow(F.linear, (2, 3, 8), (5, 8), (5,)),
    "batched products": slow(lambda a, b, c: (a @ b, c.baddbmm(a, b, beta=2, alpha=3)), (2, 3, 4), (2, 4, 5), (3, 5)),
    "max pooling": slow(lambda x: F.max_pool2d(x, 3, 2, 1, ceil_mode=True), IMAGE),
    "average pooling": slow(
        lambda x: (
            F.avg_pool2d(x, 3, 2, 1),
            F.avg_pool2d(x, 3, 2, 1, ceil_mode=True, count_include_pad=False),
            F.avg_pool2d(x, 2, ceil_mode=True),
            F.avg_pool2d(x, 3, 1, 1, divisor_override=2),
            F.adaptive_avg_pool2d(x, (1, 4)),
        ),
        IMAGE,
    ),
    "upsampling": slow(lambda x: (F.interpolate(x, scale_factor=(2, 3)), F.interpolate(x, (14, 16)) * 2), IMAGE),
    "batchnorm of rows": slow(lambda x, w, b: F.batch_norm(x, None, None, w, b, True), (9, 6), CHANNEL, CHANNEL),
    "evaluated batchnorm": (evaluated_batchnorm, [IMAGE, CHANNEL, CHANNEL]),
    "group norm": (lambda x, w, b: F.group_norm(x, 2, w, b), [IMAGE, CHANNEL, CHANNEL]),
    "plain norms": slow(lambda x: (F.group_norm(x, 1), F.group_norm(x, 6), F.layer_norm(x, (7, 8))), IMAGE),
    "instance norm": slow(lambda x, w, b: F.instance_norm(x, weight=w, bias=b), IMAGE, CHANNEL, CHANNEL),
    "layer norm": (lambda x, w, b: F.layer_norm(x, (8,), w, b), [IMAGE, (8,), (8,)]),
    "scalars": slow(lambda a, b: (a * b, (a + 1).sum(), a.unsqueeze(0) * 2), (), (3,)),
}


def as_tuple(results):
    return results if isinstance(results, tuple) else (results,)


def check_with_gradients(function, inputs, **options):
    exact_inputs = [x.detach().double().requires_grad_() for x in inputs]
    results, exact = as_tuple(compiled(function, **options)(*inputs)), as_tuple(function(*exact_inputs))
    losses = [torch.randn_like(result) for result in results]
    gradients = torch.autograd.grad(results, inputs, losses)
    exact_gradients = torch.autograd.grad(exact, exact_inputs, [loss.double() for loss in losses])
    for actual, expected in zip(results + gradients, exact + exact_gradients, strict=True):
        assert actual.dtype is torch.float32
        assert_close(actual, expected)


@pytest.mark.parametrize(("function", "shapes"), CASES.values(), ids=CASES)
@pytest.mark.parametrize("layout", ["first", pytest.param("last", marks=pytest.mark.slow)])
def test_results_and_gradients_follow_eager(function, shapes, layout):
    inputs = [torch.randn(shape) for shape in shapes]
    if layout == "last":
        inputs = [x.contiguous(memory_format=torch.channels_last) if x.dim() == 4 else x for x in inputs]
    check_with_gradients(function, [x.requires_grad_() for x in inputs])


def test_integers_and_masks_are_exact():
    def function(a, b, x):
        return a * 3 + b, torch.add(a, b, alpha=2) > 2**40, torch.where(x > 0, a, b), (a > b).float() * x, a / 4

    arguments = torch.tensor([2**40 + 1, -5, 7]), torch.tensor([1, 2**53 + 1, -3]), torch.tensor([1.0, -2.0, 3.0])
    for actual, expected in zip(compiled(function)(*arguments), function(*arguments), strict=True):
        assert actual.dtype is expected.dtype and torch.equal(actual, expected)


def test_a_gradient_that_relu_stops_is_zero_even_if_infinite():
    x = torch.tensor([-1.0, 2.0], requires_grad=True)
    compiled(F.relu)(x).backward(torch.tensor([float("inf"), 3.0]))
    assert x.grad.tolist() == [0, 3]


@pytest.mark.parametrize(
    "dtype", [torch.bfloat16, *(pytest.param(x, marks=pytest.mark.slow) for x in (torch.float16, torch.float64))]
)
def test_a_convolution_rounds_where_eager_code_does(dtype):
    """Small integers make each sum exact, so the one rounding between the two convolutions decides the bits."""
    x, w = torch.randint(-30, 30, (1, 4, 5, 5)).to(dtype), torch.randint(-9, 9, (4, 4, 3, 3)).to(dtype)
    hidden = F.conv2d(x.double(), w.double(), padding=1).to(dtype) * 3
    signs = w.sign()
    actual = compiled(lambda x, w, signs: F.conv2d(F.conv2d(x, w, padding=1) * 3, signs))(x, w, signs)
    assert torch.equal(actual, F.conv2d(hidden.double(), signs.double()).to(dtype))
