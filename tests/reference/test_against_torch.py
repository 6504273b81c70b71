"""Every operation against PyTorch: in float64 this checks the values, and in float32 the bounds."""

import numpy as np
import pytest

from dnnjit._dtypes import DataType
from dnnjit.reference import Estimate, compare
from tests.reference.graphs import normal, run

torch = pytest.importorskip("torch", reason="PyTorch is the independent oracle for the reference")
F = torch.nn.functional


@pytest.fixture(params=[DataType.DOUBLE, DataType.FLOAT], ids=["float64", "float32"])
def compute(request):
    return request.param


@pytest.fixture
def new(compute):
    seeds = iter(range(100))
    return lambda *dims: torch.tensor(normal(*dims, seed=next(seeds)).astype(compute.numpy), requires_grad=True)


@pytest.fixture
def check(compute):
    def as_array(x):
        return x.detach().numpy() if torch.is_tensor(x) else x if x is None else np.array([x], compute.numpy)

    def check(op, inputs, outputs, **attrs):
        shapes = [None if y is None else y.shape for y in outputs]
        estimates = run(op, map(as_array, inputs), *shapes, compute=compute, **attrs)
        for y, estimate in zip([as_array(y) for y in outputs if y is not None], estimates, strict=True):
            result = compare(y, estimate)
            assert result.ok, f"{op}: {result}"
            scale = np.max(np.abs(y, dtype=float), where=np.isfinite(y), initial=0)
            assert estimate.bound.max() <= scale * (1e-12 if compute is DataType.DOUBLE else 2e-4)
            if np.isfinite(y).all() and scale:
                planted = y.astype(float)
                planted.flat[-1] += 1e-3 * scale
                assert compare(planted, estimate).mismatches == 1

    return check


UNARY = {
    **{name.upper(): getattr(torch, name) for name in ("abs", "ceil", "cos", "erf", "exp", "floor", "log", "neg")},
    **{name.upper(): getattr(torch, name) for name in ("reciprocal", "rsqrt", "sin", "sqrt", "tan", "logical_not")},
    "IDENTITY": torch.clone,
}
BINARY = {
    **{name.upper(): getattr(torch, name) for name in ("add", "sub", "mul", "div", "pow", "logical_and", "logical_or")},
    **{f"CMP_{name.upper()}": getattr(torch, name) for name in ("eq", "gt", "ge", "lt", "le")},
    "CMP_NEQ": torch.ne,
    "MAX": torch.maximum,
    "MIN": torch.minimum,
    "MOD": torch.fmod,
    "ADD_SQUARE": lambda a, b: a + b * b,
}
ACTIVATIONS = [
    ("RELU", F.relu, {}),
    ("RELU", lambda x: F.leaky_relu(x, 0.1), {"slope": 0.1}),
    ("RELU", lambda x: F.hardtanh(x, -0.3, 1.7), {"lower_clip": -0.3, "upper_clip": 1.7}),
    ("ELU", F.elu, {}),
    ("ELU", lambda x: F.elu(x, 0.7), {"alpha": 0.7}),
    ("GELU", F.gelu, {}),
    ("GELU_APPROX_TANH", lambda x: F.gelu(x, approximate="tanh"), {}),
    ("SIGMOID", torch.sigmoid, {}),
    ("TANH", torch.tanh, {}),
    ("SOFTPLUS", lambda x: F.softplus(x, threshold=50), {}),
    ("SOFTPLUS", lambda x: F.softplus(x, 1.3, threshold=50), {"beta": 1.3}),
    ("SWISH", F.silu, {}),
    ("SWISH", lambda x: x * torch.sigmoid(1.7 * x), {"beta": 1.7}),
    ("HARDSWISH", F.hardswish, {}),
    ("HARDSIGMOID", lambda x: F.relu6(x + 3) / 6, {}),  # F.hardsigmoid's gradient holds 1/6 as a float32
]


def with_specials(x):
    return torch.cat([x, x.new_tensor([0, 1, -1, 2, np.inf, -np.inf, np.nan])])


@pytest.mark.parametrize("mode", UNARY)
def test_unary(mode, new, check):
    x = with_specials(3 * new(1000))
    check("pointwise", [x], [UNARY[mode](x)], mode=mode)


@pytest.mark.parametrize("mode", BINARY)
def test_binary(mode, new, check):
    a, b = with_specials(new(30))[:, None], with_specials(new(20))
    check("pointwise", [a, b], [BINARY[mode](a, b)], mode=mode)


def test_select_and_index(new, check):
    a, b, mask = new(3, 4), new(4), new(3, 1) > 0
    check("pointwise", [a, b, mask], [torch.where(mask, a, b)], mode="BINARY_SELECT")
    check("pointwise", [a], [torch.arange(3)[:, None].expand(3, 4)], mode="GEN_INDEX", axis=0)


@pytest.mark.parametrize(("mode", "function", "attrs"), ACTIVATIONS)
@pytest.mark.parametrize("spread", [0.1, 3, 40])
def test_activation(mode, function, attrs, spread, new, check):
    x, dy = spread * new(5000), new(5000)
    y = function(x)
    check("pointwise", [x], [y], mode=f"{mode}_FWD", **attrs)
    check("pointwise", [dy, x], torch.autograd.grad(y, x, dy), mode=f"{mode}_BWD", **attrs)


@pytest.mark.parametrize(("dims", "weights"), [((7,), 1), ((4, 3), 3), ((2, 3, 4, 5), 3), ((2, 3, 4), 1)])
def test_prelu(dims, weights, new, check):
    x, w, dy = new(*dims), new(weights), new(*dims)
    y = F.prelu(x, w)
    check("prelu", [x, w], [y])
    check("prelu_backward", [dy, x, w], torch.autograd.grad(y, [x, w], dy))


@pytest.mark.parametrize("flip", [False, True])
@pytest.mark.parametrize(
    ("x_dims", "w_dims", "pre", "post", "stride", "dilation"),
    [
        ((2, 3, 12), (4, 3, 3), (2,), (0,), (3,), (2,)),
        ((2, 6, 9, 8), (4, 3, 3, 2), (1, 0), (2, 1), (2, 1), (1, 3)),
        ((2, 5, 8, 8), (10, 1, 3, 3), (1, 1), (1, 1), (2, 2), (1, 1)),
        ((2, 5, 2, 3), (5, 1, 7, 1), (3, 2), (3, 2), (1, 1), (1, 1)),
        ((1, 4, 5, 6, 4), (2, 2, 2, 3, 1), (0, 1, 1), (1, 1, 0), (1, 2, 3), (2, 1, 1)),
    ],
)
def test_convolution(x_dims, w_dims, pre, post, stride, dilation, flip, new, check):
    x, w = new(*x_dims), new(*w_dims)
    padded = F.pad(x, [amount for pair in zip(pre[::-1], post[::-1]) for amount in pair])
    kernel = w.flip(list(range(2, w.ndim))) if flip else w
    y = getattr(F, f"conv{len(pre)}d")(padded, kernel, None, stride, 0, dilation, x_dims[1] // w_dims[1])
    dy = new(*y.shape)
    dx, dw = torch.autograd.grad(y, [x, w], dy)
    attrs = {"pre_padding": pre, "post_padding": post, "stride": stride, "dilation": dilation, "flip": flip}
    check("conv_fprop", [x, w], [y], **attrs)
    check("conv_dgrad", [dy, w], [dx], **attrs)
    check("conv_wgrad", [x, dy], [dw], **attrs)


def test_matmul(new, check):
    a, b = new(2, 1, 5, 300), new(3, 300, 7)
    check("matmul", [a, b], [a @ b])


REDUCTIONS = {
    "ADD": lambda x: x.sum(1),
    "AVG": lambda x: x.mean(1),
    "MIN": lambda x: x.amin(1),
    "MAX": lambda x: x.amax(1),
    "AMAX": lambda x: x.abs().amax(1),
    "NORM1": lambda x: x.norm(1, 1),
    "NORM2": lambda x: x.norm(2, 1),
    "MUL": lambda x: x.prod(1),
    "MUL_NO_ZEROS": lambda x: (x + (x == 0)).prod(1),
}


@pytest.mark.parametrize("mode", REDUCTIONS)
def test_reduction(mode, new, check):
    x = new(4, 5, 6).detach()
    x[0, 1, 0], x[1, 2, 3] = 0, np.nan
    check("reduction", [x], [REDUCTIONS[mode](x.transpose(0, 1).flatten(1))[None, :, None]], mode=mode)


POOLS = {
    "MAXPOOL": F.max_pool2d,
    "AVGPOOL_INCLUDE_PADDING": F.avg_pool2d,
    "AVGPOOL_EXCLUDE_PADDING": lambda *arguments: F.avg_pool2d(*arguments, count_include_pad=False),
}


@pytest.mark.parametrize("mode", POOLS)
@pytest.mark.parametrize(("window", "stride", "padding"), [((3, 3), (2, 1), (1, 1)), ((2, 4), (3, 4), (0, 2))])
def test_pooling(mode, window, stride, padding, new, check):
    x = new(2, 3, 9, 8).round() - 1  # with ties, and windows that zero padding would win
    y = POOLS[mode](x, window, stride, padding)
    dy = new(*y.shape)
    attrs = {"mode": mode, "window": window, "stride": stride, "pre_padding": padding, "post_padding": padding}
    check("resample", [x], [y], **attrs)
    check("resample_backward", [dy, x], dx := torch.autograd.grad(y, x, dy), **attrs)
    if mode != "MAXPOOL":
        check("resample_bwd", [dy, None], dx, **attrs)


@pytest.mark.parametrize("pads_with_zeros", [False, True])
def test_pooling_with_an_index(pads_with_zeros, new, check):
    x, dy = new(2, 3, 9, 8).round() - 1, new(2, 3, 5, 8)
    padded = F.pad(x, [1] * 4, value=0 if pads_with_zeros else -np.inf)
    y, places = F.max_pool2d(padded, 3, (2, 1), return_indices=True)
    index = F.pad(torch.arange(72).view(9, 8), [1] * 4, value=-1).flatten()[places]
    attrs = {"mode": "MAXPOOL", "window": (3, 3), "stride": (2, 1), "pre_padding": (1, 1), "post_padding": (1, 1)}
    check("resample", [x], [y, index], generate_index=True, pads_with_zeros=pads_with_zeros, **attrs)
    check("resample_bwd", [dy, index.int()], torch.autograd.grad(y, x, dy), **attrs)


def test_genstats(new, check):
    x = new(4, 3, 5, 6)
    check("genstats", [x], [each.sum((0, 2, 3), keepdim=True) for each in (x, x * x)])


def statistics(x, axes):
    variance, mean = torch.var_mean(x, axes, correction=0, keepdim=True)
    return mean, torch.rsqrt(variance + 1e-5)


def test_batchnorm(new, check):
    x, dy, scale, bias = new(4, 3, 5, 6) + 2, new(4, 3, 5, 6), new(1, 3, 1, 1), new(1, 3, 1, 1)
    running = [new(1, 3, 1, 1).detach(), new(1, 3, 1, 1).detach().exp()]
    following = [t.clone() for t in running]
    y = F.batch_norm(x, *(t.view(3) for t in (*following, scale, bias)), True, 0.1, 1e-5)
    axes = (0, 2, 3)
    saved, gradients = statistics(x, axes), torch.autograd.grad(y, [x, scale, bias], dy)
    check("batchnorm", [x, scale, bias, *running, 1e-5, 0.1], [y, *saved, *following], axes=axes)
    check("batchnorm", [x, scale, bias, None, None, 1e-5, None], [y, *saved, None, None], axes=axes)
    check("batchnorm_backward", [dy, x, scale, *saved, None], gradients, axes=axes)
    check("batchnorm_backward", [dy, x, scale, None, None, 1e-5], gradients, axes=axes)


def test_batchnorm_inference(new, check):
    x, mean, variance, scale, bias = new(4, 3, 5), new(1, 3, 1), new(1, 3, 1).exp(), new(1, 3, 1), new(1, 3, 1)
    inverse = torch.rsqrt(variance + 1e-3)
    y = (x - mean) * inverse * scale + bias
    check("batchnorm_inference", [x, mean, inverse, scale, bias], [y])
    check("batchnorm_inference_variance_ext", [x, mean, variance, scale, bias, 1e-3], [y])


@pytest.mark.parametrize("op", ["layernorm", "instancenorm"])
def test_layernorm_and_instancenorm(op, new, check):
    x, dy, axes = new(2, 3, 5, 6), new(2, 3, 5, 6), (2, 3)
    if op == "layernorm":
        scale, bias = new(1, 1, 5, 6), new(1, 1, 5, 6)
        y = F.layer_norm(x, (5, 6), scale[0, 0], bias[0, 0])
    else:
        scale, bias = new(1, 3, 1, 1), new(1, 3, 1, 1)
        y = F.instance_norm(x, weight=scale.view(3), bias=bias.view(3))
    saved = statistics(x, axes)
    check(op, [x, scale, bias, 1e-5], [y, *saved], axes=axes)
    check(op, [x, scale, bias, 1e-5], [y, None, None], axes=axes)
    check(f"{op}_backward", [dy, x, scale, *saved], torch.autograd.grad(y, [x, scale, bias], dy), axes=axes)


def test_adalayernorm(new, check):
    x, dy, scale, bias = new(3, 5, 8), new(3, 5, 8), new(3, 1, 8), new(3, 1, 8)
    scaled, saved = F.layer_norm(x, (8,)) * scale, statistics(x, (2,))
    gradients = torch.autograd.grad(scaled + bias, [x, scale, bias], dy)
    check("adalayernorm", [x, scale, bias, 1e-5], [scaled + bias, *saved], axes=(2,))
    check("adalayernorm", [x, scale, None, 1e-5], [scaled, None, None], axes=(2,))
    check("adalayernorm_backward", [dy, x, scale, *saved], gradients, axes=(2,))


def test_rmsnorm(new, check):
    x, dy, scale, bias = new(6, 40), new(6, 40), new(1, 40), new(1, 40)
    y, inverse = F.rms_norm(x, (40,), scale[0], 1e-5), torch.rsqrt(x.square().mean(1, keepdim=True) + 1e-5)
    gradients = torch.autograd.grad(y + bias, [x, scale, bias], dy)
    check("rmsnorm", [x, scale, None, 1e-5], [y, None], axes=(1,))
    check("rmsnorm", [x, scale, bias, 1e-5], [y + bias, inverse], axes=(1,))
    check("rmsnorm_backward", [dy, x, scale, inverse], gradients, axes=(1,))
    check("rmsnorm_backward", [dy, x, scale, inverse], [*gradients[:2], None], axes=(1,))


def test_movement(new, check):
    x, other = new(2, 3, 6), new(2, 1, 6)
    check("reshape", [x], [x.reshape(9, 4)])
    stored = x.permute(0, 2, 1).contiguous()  # as x is in memory with its channels last
    check("view", [x], [stored.as_strided((9, 4), (1, 9))], orders=((0, 2, 1), (1, 0)))
    check("transpose", [x], [x.permute(1, 2, 0)], permutation=(1, 2, 0))
    check("slice", [x], [x[1:, :2, 1::2]], start=(1, 0, 1), step=(1, 1, 2))
    check("slice", [x], [x.flip(2)], start=(0, 0, 5), step=(1, 1, -1))
    check("upsample", [x], [F.interpolate(x, scale_factor=3)], factor=(1, 1, 3))
    check("concatenate", [x, other, x], [torch.cat([x, other, x], 1)], axis=1)


def test_bfloat16_rounds_as_torch_does():
    x = np.random.default_rng(0).integers(0, 2**17, 20000, np.uint32) * np.uint32(2**15)  # half of them are ties
    (estimate,) = run("reshape", [x.view(np.float32)], x.shape, dtype=DataType.BFLOAT16)
    expected = torch.from_numpy(x.view(np.float32)).bfloat16().double().numpy()
    assert compare(estimate.value, Estimate(expected, np.zeros(x.shape))).ok
