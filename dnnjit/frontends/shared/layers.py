"""Compound operations, written in a graph's own. Parameters may have any shape that holds the right count."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from dnnjit._errors import NotSupportedError
from dnnjit.frontends.shared.composer import Composer, Ints, keeping, packed_strides
from dnnjit.graph.tensor import Tensor
from dnnjit.ir import layouts
from dnnjit.operations.shapes import aligned


def convolution(g: Composer, x: Tensor, w: Tensor, bias: Any, dims: Ints, transposed: bool, **geometry: Any) -> Tensor:
    """`dims` are the result's. The gradient of x is the convolution of dy that is transposed if this one is not."""
    y = g.image((g.conv_dgrad if transposed else g.conv_fprop)(g.image(x), w, **geometry), dims)
    return y if bias is None else g.image(g.bias(y, g.reshaped(bias, keeping(dims, [1]))), dims)


def weight_gradient(g: Composer, x: Tensor, dy: Tensor, dims: Ints, transposed: bool, **geometry: Any) -> Tensor:
    """A transposed convolution is a data gradient, so its image and its result trade places."""
    return g.laid_out(g.conv_wgrad(*((dy, x) if transposed else (x, dy)), **geometry), dims)


def channel_sums(g: Composer, x: Tensor) -> Tensor:
    return g.reduced(x, [0, *range(2, len(x.get_dim()))], "ADD")


def _product_dims(a: Tensor, b: Tensor) -> list[int]:
    left, right = a.get_dim(), b.get_dim()
    return [*np.broadcast_shapes(left[:-2], right[:-2]), left[-2], right[-1]]


def matmul(g: Composer, a: Tensor, b: Tensor) -> Any:
    return g.matmul(a, b).set_stride(packed_strides(_product_dims(a, b)))


def addmm(g: Composer, c: Tensor, a: Tensor, b: Tensor, beta: float, alpha: float) -> Any:
    """beta c + alpha a b. A term whose factor is 0 is left out, with whatever NaN it holds."""
    if not alpha:
        return (g.mul(c, beta) if beta else g.identity(0)).set_dim(_product_dims(a, b))
    product = g.scaled(matmul(g, a, b), alpha)
    return g.add(product, g.scaled(c, beta)) if beta else product


def _parameters(g: Composer, dims: Ints, *given: Tensor | None) -> list[Tensor]:
    """A scale and a bias, which are 1 and 0 where they are missing."""
    return [g.reshaped(x, dims) if x else g.broadcast(neutral, dims) for x, neutral in zip(given, (1, 0))]


def batchnorm(g: Composer, x: Tensor, scale: Any, bias: Any, running: Sequence[Any], *numbers: Any) -> list[Any]:
    """Takes the running mean and variance, or Nones, then epsilon and momentum. Gives what a graph's batchnorm does."""
    channels = keeping(dims := x.get_dim(), [1])
    running = [statistic and g.reshaped(statistic, channels) for statistic in running]
    y, *statistics = g.batchnorm(x, *_parameters(g, channels, scale, bias), *running, *numbers)
    return [g.laid_out(y, dims, x), *statistics]


def batchnorm_backward(g: Composer, dy: Tensor, x: Tensor, scale: Any, *saved: Tensor) -> list[Any]:
    """`saved` are the batch's mean and inverse deviation."""
    channels = keeping(dims := x.get_dim(), [1])
    dx, *sums = g.batchnorm_backward(dy, x, *_parameters(g, channels, scale), *(g.reshaped(z, channels) for z in saved))
    return [g.laid_out(dx, dims, x), *sums]


def inference_batchnorm_backward(
    g: Composer, dy: Tensor, x: Tensor, scale: Any, mean: Tensor, variance: Tensor, epsilon: float
) -> list[Any]:
    channels = keeping(dims := x.get_dim(), [1])
    (scale,), inverse = _parameters(g, channels, scale), g.rsqrt(g.add(g.reshaped(variance, channels), epsilon))
    dx, centred = g.mul(dy, g.mul(inverse, scale)), g.sub(x, g.reshaped(mean, channels))
    products, total = (channel_sums(g, z) for z in (g.mul(dy, centred), dy))
    return [g.laid_out(dx, dims, x), g.mul(products, inverse), total]


class GroupNorm:
    """Instance normalisation of [N, groups, channels in each, spatial]."""

    def __init__(self, g: Composer, x: Tensor, groups: int) -> None:
        self._g, self._x, (batch, channels, *spatial) = g, x, x.get_dim()
        self._dims = dims = [batch, groups, channels // groups, *spatial]
        self._strides = layouts.packed(dims, [0, *range(3, len(dims)), 1, 2] if g.is_image(x) else range(len(dims)))

    def _grouped(self, tensor: Tensor) -> Tensor:
        return tensor.set_dim(self._dims).set_stride(self._strides)

    def _joined(self, first: Tensor, *rest: Tensor) -> list[Tensor]:
        dims = self._x.get_dim()
        return [self._g.laid_out(self._g.reshaped(self._grouped(first), dims), dims, self._x), *rest]

    def forward(self, scale: Any, bias: Any, epsilon: float) -> list[Tensor]:
        g, affine = self._g, _parameters(self._g, keeping(self._dims, [1, 2]), scale, bias)
        return self._joined(*g.instancenorm("TRAINING", self._grouped(g.reshape(self._x)), *affine, epsilon))

    def backward(self, dy: Tensor, scale: Any, *saved: Tensor) -> list[Tensor]:
        g, (scale,) = self._g, _parameters(self._g, keeping(self._dims, [1, 2]), scale)
        dy, x = (self._grouped(g.reshape(z)) for z in (dy, self._x))
        statistics = (g.reshaped(z, keeping(self._dims, [0, 1])) for z in saved)
        return self._joined(*g.instancenorm_backward(dy, x, scale, *statistics))


def layernorm(g: Composer, x: Tensor, row: Ints, scale: Any, bias: Any, epsilon: float) -> Any:
    """Over the last axes, whose sizes are `row`."""
    return g.layernorm("TRAINING", x, *_parameters(g, aligned(tuple(row), len(x.get_dim())), scale, bias), epsilon)


def layernorm_backward(g: Composer, dy: Tensor, x: Tensor, row: Ints, mean: Tensor, inverse: Tensor, scale: Any) -> Any:
    return g.layernorm_backward(dy, x, *_parameters(g, aligned(tuple(row), len(x.get_dim())), scale), mean, inverse)


def pooling_geometry(
    x: Tensor, mode: str, window: Ints, stride: Ints, padding: Ints, ceil_mode: bool
) -> dict[str, Any]:
    """Keywords for `resample`. `ceil_mode` pads the far end for a last window that starts inside x."""
    if len(sizes := x.get_dim()[2:]) != len(window):
        raise NotSupportedError("its input has no batch axis")
    post = list(padding)
    for axis, (size, taps, step, pad) in enumerate(zip(sizes, window, stride, padding)) if ceil_mode else ():
        last_start = min(size + 2 * pad - taps + step - 1, size + pad - 1) // step * step - pad
        post[axis] = max(pad, last_start + taps - size)
    if post != list(padding) and mode == "AVGPOOL_INCLUDE_PADDING":
        if any(padding):
            raise NotSupportedError("it counts its padding, but not what ceil_mode adds to it")
        mode = "AVGPOOL_EXCLUDE_PADDING"
    return {"mode": mode, "window": window, "stride": stride, "pre_padding": padding, "post_padding": post}


def pooling(g: Composer, x: Tensor, dy: Tensor | None, mode: str, *windows: Any) -> Tensor:
    """Pool x, or with dy, give x's gradient. `windows` are the rest of `pooling_geometry`'s arguments."""
    geometry = pooling_geometry(x, mode, *windows)
    if dy is None:
        return g.image(g.resample(x, **geometry))
    return g.image(g.resample_backward(dy, x, last_nan_wins=mode == "MAXPOOL", **geometry), x.get_dim())


def adaptive_pooling(g: Composer, x: Tensor, dy: Tensor | None, pooled: Ints) -> Tensor:
    sizes = x.get_dim()[-len(pooled) :]
    if any(size % out for size, out in zip(sizes, pooled)):
        raise NotSupportedError(f"its output size {list(pooled)} does not divide its input size {sizes}")
    window = [size // out for size, out in zip(sizes, pooled)]
    return pooling(g, x, dy, "AVGPOOL_INCLUDE_PADDING", window, window, [0] * len(window), False)


def repeated(g: Composer, x: Tensor, counts: Ints) -> Tensor:
    """As `np.tile`, with a count for each of the result's axes."""
    pairs = list(zip(counts, aligned(tuple(g.dims(x)), len(counts))))
    spread = g.broadcast(g.reshaped(x, [n for _, size in pairs for n in (1, size)]), [*itertools.chain(*pairs)])
    return g.reshaped(spread, [count * size for count, size in pairs])


def padded(g: Composer, x: Tensor, widths: Mapping[int, Ints], value: Any) -> Tensor:
    """`widths` gives an axis the counts to add before and after. A negative one removes."""
    original, dtype = x, x.get_data_type()
    for axis, (before, after) in widths.items():
        x = g.sliced(x, axis, max(-before, 0), min(after, 0) or None)
        dims = g.dims(x)
        first, last = (
            [g.broadcast(value, [*dims[:axis], size, *dims[axis + 1 :]]).set_data_type(dtype)] if size > 0 else []
            for size in (before, after)
        )
        if first or last:
            x = g.concatenate([*first, x, *last], axis).set_data_type(dtype)
    return g.laid_out(g.identity(x), x.get_dim(), original)
