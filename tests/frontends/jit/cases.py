"""Functions for @jit, each beside the same in torch, whose autograd in float64 is the reference."""

from typing import NamedTuple

import numpy as np
import pytest

from dnnjit import ops

torch = pytest.importorskip("torch", reason="torch's autograd is the reference")
F = torch.nn.functional
ROWS = torch.tensor([[2, -1], [2, 0]])


class Case(NamedTuple):
    ours: object
    theirs: object
    shapes: list


def _capped(q, k, v, slopes):
    return ops.attention(q, k, v, causal=True, score_mod=lambda s, b, h, i, j: ops.tanh(s) + slopes[h] * (j - i))


def _capped_in_torch(q, k, v, slopes):
    distance = torch.arange(5) - torch.arange(5)[:, None]
    scores = torch.tanh(q @ k.mT / 2) + slopes[:, None, None] * distance
    return scores.masked_fill(distance > 0, -np.inf).softmax(-1) @ v


def _image(x, scale, slope):
    x = ops.prelu(ops.batchnorm(x, scale, 0.25)[0], slope)
    return ops.resize(ops.resample(x, "MAXPOOL", [2, 2], 2), [4, 5], "linear")


def _image_in_torch(x, scale, slope):
    x = F.prelu(F.batch_norm(x, None, None, training=True) * scale + 0.25, slope)
    return F.interpolate(F.max_pool2d(x, 2), [4, 5], mode="bilinear")


CASES = {
    "gated": Case(lambda a, b: ops.swish(a) * b, lambda a, b: F.silu(a) * b, [(3, 5), (5,)]),
    "norm": Case(
        lambda x, w: x * ops.rsqrt((x**2).mean(-1, keepdims=True) + 1e-3) * w,
        lambda x, w: F.rms_norm(x, (12,), w, 1e-3),
        [(2, 3, 12), (12,)],
    ),
    "layers": Case(
        lambda x, w, b, u: ops.gelu(x @ w + b) @ u,
        lambda x, w, b, u: F.gelu(x @ w + b) @ u,
        [(2, 3, 4), (4, 6), (6,), (6, 5)],
    ),
    "convolution": Case(
        lambda x, w: ops.relu(ops.conv_fprop(x, w, padding=1, stride=2)),
        lambda x, w: F.conv2d(x, w, padding=1, stride=2).relu(),
        [(2, 3, 5, 6), (4, 3, 3, 3)],
    ),
    "attention": Case(_capped, _capped_in_torch, [*[(2, 2, 5, 4)] * 3, (2,)]),
    "written-out attention": Case(
        lambda q, k, v: ops.softmax(q @ k.permute(0, 2, 1)) @ v,
        lambda q, k, v: (q @ k.mT).softmax(-1) @ v,
        [(2, 5, 4), (2, 6, 4), (2, 6, 3)],
    ),
    "views": Case(
        lambda x: ops.concatenate([x[1:, ::2].T, abs(x[:3].max(1, keepdims=True))], 1),
        lambda x: torch.cat([x[1:, ::2].T, x[:3].amax(1, keepdim=True).abs()], 1),
        [(4, 5)],
    ),
    "rows": Case(
        lambda x, y: x[y.argmax(1)].cumsum(0) * x[ROWS, 1:].sum() + ops.topk(y, 2)[0].sum(1, keepdims=True),
        lambda x, y: x[y.argmax(1)].cumsum(0) * x[ROWS, 1:].sum() + y.topk(2)[0].sum(1, keepdim=True),
        [(4, 3), (7, 4)],
    ),
    "scatter": Case(
        lambda x, y: ops.layernorm("inference", ops.scatter_add(x, ROWS % 3, y, 1), x[:1], 0.5, 1e-3)[0],
        lambda x, y: F.layer_norm(x.scatter_add(1, ROWS % 3, y), (4,), x[0], eps=1e-3) + 0.5,
        [(2, 4), (2, 2)],
    ),
    "image": Case(_image, _image_in_torch, [(2, 3, 6, 4), (1, 3, 1, 1), (3,)]),
    "steps": Case(
        lambda x: x * x.astype("int32") + ops.where(x > 0, x, 0.5) + x % 0.75,
        lambda x: x * x.round().int() + torch.where(x > 0, x, 0.5) + x % 0.75,
        [(7,)],
    ),
}


def normal(*shapes, dtype=torch.float32, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(shape, generator=generator).to(dtype).requires_grad_() for shape in shapes]


def results_and_gradients(function, inputs):
    y = function(*inputs)
    (dy,) = normal(y.shape, dtype=torch.bfloat16, seed=1)
    return [y, *torch.autograd.grad(y, inputs, dy.to(y.dtype))]


def expected_of(function, inputs):
    return results_and_gradients(function, [x.detach().double().requires_grad_() for x in inputs])


def assert_near(found, expected, dtype=torch.float32):
    """Sums are short, so a few roundings at the size of the largest element bound the error."""
    for ours, theirs in zip(found, expected, strict=True):
        ours, bound = torch.as_tensor(ours), (4 if dtype.itemsize == 2 else 64) * torch.finfo(dtype).eps
        assert ours.dtype is dtype
        torch.testing.assert_close(ours.double(), theirs, rtol=0, atol=bound * max(theirs.abs().max().item(), 1))
