"""Rules for ATen's convolutions, matrix products, normalisations and pooling."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import dnnjit.frontends.torch.rewrites  # noqa: F401  (defines the dnnjit:: operators)
from dnnjit.frontends.torch.translation import Translation, refuse, rule
from dnnjit.graph.tensor import Tensor
from dnnjit.ir import layouts

Ints = Sequence[int]


def _each(numbers: Ints, count: int) -> list[int]:
    return list(numbers) * (count if len(numbers) == 1 else 1)


def _all_but_channels(rank: int) -> list[int]:
    return [0, *range(2, rank)]


@rule("convolution")
def _convolution(
    t: Translation,
    x: Tensor,
    w: Tensor,
    bias: Any,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    transposed: bool,
    *_: Any,
) -> Tensor:
    dims = t.result.dims
    geometry = (_each(numbers, len(dims) - 2) for numbers in (padding, stride, dilation))
    y = t.image((t.ops.conv_dgrad if transposed else t.ops.conv_fprop)(t.image(x, x.get_dim()), w, *geometry), dims)
    return y if bias is None else t.image(t.ops.bias(y, t.per_channel(bias, len(dims))), dims)


@rule("convolution_backward")
def _convolution_backward(t: Translation, dy: Tensor, x: Tensor, w: Tensor, _: Any, *rest: Any) -> Any:
    (stride, padding, dilation, transposed), wanted, rank = rest[:4], rest[-1], len(x.get_dim())
    geometry = [_each(numbers, rank - 2) for numbers in (padding, stride, dilation)]
    dy, dx, dw, dbias = t.image(dy, dy.get_dim()), None, None, None
    if wanted[2]:  # first, so that it can join the kernel that makes dy
        dbias = t.reshape(t.reduce(dy, dy.get_dim(), _all_but_channels(rank), "ADD"), dy.get_dim()[1:2])
    if wanted[1]:
        dw = t.ops.conv_wgrad(*((dy, x) if transposed else (x, dy)), *geometry)
    if wanted[0]:
        dx = t.image((t.ops.conv_fprop if transposed else t.ops.conv_dgrad)(dy, w, *geometry), x.get_dim())
    return dx, dw, dbias


@rule("bmm")
def _matmul(t: Translation, a: Tensor, b: Tensor) -> Any:
    dims = t.result.dims
    return t.ops.matmul(a, b).set_stride(layouts.packed(dims, range(len(dims))))


@rule("mm")
def _matrix_product(t: Translation, a: Tensor, b: Tensor) -> Any:
    if not t.varies(0, axis=1):
        return _matmul(t, a, b)
    # A linear layer's weight gradient sums over the batch. matmul's depth is fixed, but conv_wgrad's is not.
    (rows, depth), columns = a.get_dim(), b.get_dim()[1]
    dy = t.reshape(t.ops.transpose(a, [1, 0]).set_dim([depth, rows]), [depth, rows, 1])
    dw = t.ops.conv_wgrad(t.reshape(b, [depth, columns, 1]), dy).set_dim([rows, columns, 1])
    return t.reshape(dw, t.result.dims)


@rule("addmm", "baddbmm")
def _matmul_and_add(t: Translation, c: Tensor, a: Tensor, b: Tensor, beta: float, alpha: float) -> Any:
    """A term whose factor is 0 is left out, with whatever NaN it holds."""
    if not alpha:
        return t.ops.mul(c, beta).set_dim(t.result.dims) if beta else t.filled(0, t.result.dims)
    product = _matmul(t, a, b) if alpha == 1 else t.ops.mul(_matmul(t, a, b), alpha)
    return t.ops.add(product, c if beta == 1 else t.ops.mul(c, beta)) if beta else product


def _affine(t: Translation, parameter: Tensor | None, default: int, dims: Ints) -> Tensor:
    return t.filled(default, dims) if parameter is None else t.reshape(parameter, dims)


def _flattened(t: Translation, tensors: Sequence[Any], dims: Ints) -> list[Tensor | None]:
    """Statistics and parameters' gradients of the dimensions `dims`, as torch's results after the first hold them."""
    return [x and shaped and t.reshape(x.set_dim(dims), shaped.dims) for x, shaped in zip(tensors, t.result[1:])]


@rule("_native_batch_norm_legit_functional")
def _batchnorm(t: Translation, x: Tensor, scale: Any, bias: Any, mean: Any, variance: Any, *rest: Any) -> Any:
    is_training, momentum, epsilon = rest
    if not is_training:
        refuse("it is not in training mode")
    dims = x.get_dim()
    channels = [1, dims[1], *[1] * (len(dims) - 2)]
    running = [statistic and t.reshape(statistic, channels) for statistic in (mean, variance)]
    affine = _affine(t, scale, 1, channels), _affine(t, bias, 0, channels)
    y, *statistics = t.ops.batchnorm(x, *affine, *running, epsilon, momentum)
    return [t.image(y, dims) if t.is_image(x) else y, *_flattened(t, statistics, channels)]


@rule("_native_batch_norm_legit.no_stats")
def _untracked_batchnorm(t: Translation, x: Tensor, scale: Any, bias: Any, *rest: Any) -> Any:
    return _batchnorm(t, x, scale, bias, None, None, *rest)


@rule("native_batch_norm_backward")
def _batchnorm_backward(t: Translation, dy: Tensor, x: Tensor, scale: Any, *rest: Any) -> Any:
    running_mean, running_variance, mean, inverse, is_training, epsilon, _ = rest
    g, dims = t.ops, x.get_dim()
    channels = [1, dims[1], *[1] * (len(dims) - 2)]
    scale = _affine(t, scale, 1, channels)
    if is_training:
        dx, *sums = g.batchnorm_backward(dy, x, scale, t.reshape(mean, channels), t.reshape(inverse, channels))
    else:
        inverse = g.rsqrt(g.add(t.reshape(running_variance, channels), epsilon))
        dx, centred = g.mul(dy, g.mul(inverse, scale)), g.sub(x, t.reshape(running_mean, channels))
        products, total = (t.reduce(z, dims, _all_but_channels(len(dims)), "ADD") for z in (g.mul(dy, centred), dy))
        sums = [g.mul(products, inverse), total]
    return [t.image(dx, dims) if t.is_image(x) else dx, *_flattened(t, sums, channels)]


class _Groups:
    """Group normalisation is instance normalisation of [N, groups, channels in each, spatial]."""

    def __init__(self, t: Translation, x: Tensor, groups: int) -> None:
        self._t, self._is_image, self._plain = t, t.is_image(x), x.get_dim()
        batch, channels, *spatial = self._plain
        self._dims = [batch, groups, channels // groups, *spatial]
        self.parameters = [1, groups, channels // groups, *[1] * len(spatial)]
        self.statistics = [batch, groups, *[1] * (len(spatial) + 1)]

    def _laid_out(self, tensor: Tensor) -> Tensor:
        order = [0, *range(3, len(self._dims)), 1, 2] if self._is_image else range(len(self._dims))
        return tensor.set_dim(self._dims).set_stride(layouts.packed(self._dims, order))

    def split(self, tensor: Tensor) -> Tensor:
        return self._laid_out(self._t.ops.reshape(tensor))

    def joined(self, tensor: Tensor) -> Tensor:
        whole = self._t.reshape(self._laid_out(tensor), self._plain)
        return self._t.image(whole, self._plain) if self._is_image else whole


@rule("native_group_norm")
def _groupnorm(t: Translation, x: Tensor, scale: Any, bias: Any, *rest: Any) -> Any:
    groups, epsilon = _Groups(t, x, rest[3]), rest[4]
    affine = _affine(t, scale, 1, groups.parameters), _affine(t, bias, 0, groups.parameters)
    y, *statistics = t.ops.instancenorm("TRAINING", groups.split(x), *affine, epsilon)
    return [groups.joined(y), *_flattened(t, statistics, groups.statistics)]


@rule("native_group_norm_backward")
def _groupnorm_backward(t: Translation, dy: Tensor, x: Tensor, mean: Any, inverse: Any, scale: Any, *rest: Any) -> Any:
    groups = _Groups(t, x, rest[3])
    saved = (t.reshape(statistic, groups.statistics) for statistic in (mean, inverse))
    scale = _affine(t, scale, 1, groups.parameters)
    dx, *sums = t.ops.instancenorm_backward(groups.split(dy), groups.split(x), scale, *saved)
    return [groups.joined(dx), *_flattened(t, sums, groups.parameters)]


def _row(x: Tensor, normalized: Ints) -> list[int]:
    return [*[1] * (len(x.get_dim()) - len(normalized)), *normalized]


@rule("native_layer_norm")
def _layernorm(t: Translation, x: Tensor, normalized: Ints, scale: Any, bias: Any, epsilon: float) -> Any:
    row = _row(x, normalized)
    return t.ops.layernorm("TRAINING", x, _affine(t, scale, 1, row), _affine(t, bias, 0, row), epsilon)


@rule("native_layer_norm_backward")
def _layernorm_backward(t: Translation, dy: Tensor, x: Tensor, normalized: Ints, *rest: Any) -> Any:
    (mean, inverse, scale), row = rest[:3], _row(x, normalized)
    dx, *sums = t.ops.layernorm_backward(dy, x, _affine(t, scale, 1, row), mean, inverse)
    return [dx, *_flattened(t, sums, row)]


def _pool(t: Translation, x: Tensor, dy: Tensor | None, mode: str, window: Ints, stride: Ints, padding: Ints) -> Tensor:
    """Pool x, or with dy, give x's gradient. Padding at the far end grows to give torch's ceil_mode."""
    shaped = t.result[0] if isinstance(t.result, tuple) else t.result
    sizes, pooled = x.get_dim()[2:], (dy.get_dim() if dy else shaped.dims)[2:]
    if len(sizes) != len(window):
        refuse("its input has no batch axis")
    stride, padding = _each(stride or window, len(sizes)), _each(padding, len(sizes))
    post = [max(p, (out - 1) * s + w - size - p) for size, out, w, s, p in zip(sizes, pooled, window, stride, padding)]
    if post != padding and mode == "AVGPOOL_INCLUDE_PADDING":
        if any(padding):
            refuse("it counts its padding, but not what ceil_mode adds to it")
        mode = "AVGPOOL_EXCLUDE_PADDING"
    geometry = {"mode": mode, "window": window, "stride": stride, "pre_padding": padding, "post_padding": post}
    if dy is None:
        return t.image(t.ops.resample(x, **geometry), shaped.dims)
    return t.image(t.ops.resample_backward(dy, x, last_nan_wins=mode == "MAXPOOL", **geometry), shaped.dims)


def _average(t: Translation, x: Tensor, dy: Any, window: Ints, stride: Ints, padding: Ints, *rest: Any) -> Tensor:
    ceil_mode, counts_padding, divisor = rest
    if divisor and ceil_mode:
        refuse("it has both divisor_override and ceil_mode")
    mode = "AVGPOOL_INCLUDE_PADDING" if counts_padding or divisor else "AVGPOOL_EXCLUDE_PADDING"
    y = _pool(t, x, dy, mode, window, stride, padding)
    return t.like(t.ops.mul(y, math.prod(window) / divisor), y) if divisor else y


def _adaptive(t: Translation, x: Tensor, dy: Tensor | None, pooled: Ints) -> Tensor:
    sizes = x.get_dim()[-len(pooled) :]
    if any(size % out for size, out in zip(sizes, pooled)):
        refuse(f"its output size {list(pooled)} does not divide its input size {sizes}")
    return _pool(t, x, dy, "AVGPOOL_INCLUDE_PADDING", [size // out for size, out in zip(sizes, pooled)], (), [0])


def _pooling_rules(rank: int) -> None:
    @rule(f"max_pool{rank}d_with_indices")
    def maximum(t: Translation, x: Tensor, window: Ints, stride: Ints, padding: Ints, dilation: Ints, _: bool) -> Any:
        if max(dilation) > 1:
            refuse("it is dilated")
        return _pool(t, x, None, "MAXPOOL", _each(window, rank), stride, padding), None

    rule(f"avg_pool{rank}d")(lambda t, x, window, *rest: _average(t, x, None, _each(window, rank), *rest))
    rule(f"avg_pool{rank}d_backward")(lambda t, dy, x, window, *rest: _average(t, x, dy, _each(window, rank), *rest))
    rule(f"_adaptive_avg_pool{rank}d")(lambda t, x, _: _adaptive(t, x, None, t.result.dims[-rank:]))
    rule(f"_adaptive_avg_pool{rank}d_backward")(lambda t, dy, x: _adaptive(t, x, dy, dy.get_dim()[-rank:]))


_pooling_rules(2)
_pooling_rules(3)


@rule("dnnjit::max_pool_backward")
def _max_pool_backward(
    t: Translation, dy: Tensor, x: Tensor, window: Ints, stride: Ints, padding: Ints, _: bool
) -> Any:
    return _pool(t, x, dy, "MAXPOOL", window, stride, padding)
