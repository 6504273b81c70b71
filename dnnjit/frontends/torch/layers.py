"""Rules for ATen's convolutions, matrix products, normalisations, softmax and pooling."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import dnnjit.frontends.torch.rewrites  # noqa: F401  (defines the dnnjit:: operators)
from dnnjit._dtypes import DataType
from dnnjit.frontends.shared import layers
from dnnjit.frontends.shared.composer import Ints
from dnnjit.frontends.torch.sizes import Varying
from dnnjit.frontends.torch.translation import Translation, refuse, rule
from dnnjit.graph.tensor import Tensor


def _each(numbers: Ints, count: int) -> list[int]:
    return list(numbers) * (count if len(numbers) == 1 else 1)


def _geometry(x: Tensor, *given: Ints) -> dict[str, Any]:
    return {key: _each(numbers, len(x.get_dim()) - 2) for key, numbers in zip(("stride", "padding", "dilation"), given)}


@rule("convolution", any_size=True)
def _convolution(t: Translation, x: Tensor, w: Tensor, bias: Any, *rest: Any) -> Tensor:
    *geometry, transposed, _, _ = rest
    return layers.convolution(t, x, w, bias, t.result.dims, transposed, **_geometry(x, *geometry))


@rule("convolution_backward", any_size=True)
def _convolution_backward(t: Translation, dy: Tensor, x: Tensor, w: Tensor, _: Any, *rest: Any) -> Any:
    geometry, (transposed, _, _, wanted), dy = _geometry(x, *rest[:3]), rest[3:], t.image(dy)
    # The bias's comes first, so that it can join the kernel that makes dy.
    dbias = t.reshaped(layers.channel_sums(t, dy), dy.get_dim()[1:2]) if wanted[2] else None
    dw = layers.weight_gradient(t, x, dy, w.get_dim(), transposed, **geometry) if wanted[1] else None
    dx = layers.convolution(t, dy, w, None, x.get_dim(), not transposed, **geometry) if wanted[0] else None
    return dx, dw, dbias


@rule("mm", any_size=True)
def _matrix_product(t: Translation, a: Tensor, b: Tensor) -> Any:
    if not t.varies(0, axis=1):
        return layers.matmul(t, a, b)
    # A linear layer's weight gradient sums over the batch. matmul's depth is fixed, but conv_wgrad's is not.
    (rows, depth), columns = a.get_dim(), b.get_dim()[1]
    dy = t.reshaped(t.transpose(a, [1, 0]).set_dim([depth, rows]), [depth, rows, 1])
    dw = t.conv_wgrad(t.reshaped(b, [depth, columns, 1]), dy).set_dim([rows, columns, 1])
    return t.reshaped(dw, t.result.dims)


@rule("_native_batch_norm_legit_functional", any_size=True)
def _batchnorm(t: Translation, x: Tensor, scale: Any, bias: Any, *rest: Any) -> Any:
    *running, is_training, momentum, epsilon = rest
    if not is_training:
        refuse("it is not in training mode")
    return layers.batchnorm(t, x, scale, bias, running, epsilon, momentum)


@rule("native_batch_norm_backward", any_size=True)
def _batchnorm_backward(t: Translation, dy: Tensor, x: Tensor, scale: Any, *rest: Any) -> Any:
    running_mean, running_variance, mean, inverse, is_training, epsilon, _ = rest
    if is_training:
        return layers.batchnorm_backward(t, dy, x, scale, mean, inverse)
    return layers.inference_batchnorm_backward(t, dy, x, scale, running_mean, running_variance, epsilon)


@rule("native_group_norm", any_size=True)
def _groupnorm(t: Translation, x: Tensor, scale: Any, bias: Any, *rest: Any) -> Any:
    *_, groups, epsilon = rest
    return layers.GroupNorm(t, x, groups).forward(scale, bias, epsilon)


@rule("native_group_norm_backward", any_size=True)
def _groupnorm_backward(t: Translation, dy: Tensor, x: Tensor, mean: Any, inverse: Any, scale: Any, *rest: Any) -> Any:
    *_, groups, _ = rest
    return layers.GroupNorm(t, x, groups).backward(dy, scale, mean, inverse)


rule("bmm", any_size=True)(layers.matmul)
rule("addmm", "baddbmm", any_size=True)(lambda t, *arguments: layers.addmm(t, *map(t.operand, arguments)))
rule("_native_batch_norm_legit.no_stats", any_size=True)(
    lambda t, x, w, b, *rest: _batchnorm(t, x, w, b, None, None, *rest)
)
rule("native_layer_norm", any_size=True)(layers.layernorm)
rule("native_layer_norm_backward", any_size=True)(lambda t, *arguments: layers.layernorm_backward(t, *arguments[:-2]))


def _softmax_rules(name: str) -> None:
    rule(f"_{name}", any_size=True)(lambda t, x, axis, _: t.laid_out(t.apply(name, x, axis), t.result.dims, x))
    rule(f"_{name}_backward_data", any_size=True)(
        lambda t, dy, y, axis, _: t.laid_out(t.apply(f"{name}_backward", dy, y, axis), t.result.dims, y)
    )


_softmax_rules("softmax")
_softmax_rules("log_softmax")


@rule("_safe_softmax", any_size=True)
def _safe_softmax(t: Translation, x: Tensor, axis: int, _: Any) -> Any:
    """A row that is all minus infinity gives zeros."""
    is_empty = t.cmp_eq(t.reduced(x, [axis % len(x.get_dim())], "MAX"), -math.inf).set_data_type(DataType.BOOLEAN)
    return t.where(is_empty, 0, t.softmax(x, axis))


def _in_batch(t: Translation, rank: int, pool: Callable[..., Tensor], x: Tensor, dy: Any, *rest: Any) -> Tensor:
    """An image may come without a batch axis."""
    if len(x.get_dim()) == rank + 2:
        return pool(t, x, dy, *rest)
    t.specialize()
    y = pool(t, *(z and t.reshaped(z, [1, *z.get_dim()]) for z in (x, dy)), *rest)
    return t.reshaped(y, y.get_dim()[1:])


def _pool(t: Translation, x: Tensor, dy: Any, mode: str, window: Ints, stride: Ints, *rest: Any) -> Tensor:
    (padding, ceil_mode), rank = rest, len(window)
    if ceil_mode or any(isinstance(n, Varying) for n in (*window, *stride, *padding)):
        t.specialize()
    geometry = window, _each(stride or window, rank), _each(padding, rank), ceil_mode
    return _in_batch(t, rank, layers.pooling, x, dy, mode, *geometry)


def _average(t: Translation, x: Tensor, dy: Any, window: Ints, stride: Ints, padding: Ints, *rest: Any) -> Tensor:
    ceil_mode, counts_padding, divisor = rest
    if divisor and ceil_mode:
        refuse("it has both divisor_override and ceil_mode")
    mode = "AVGPOOL_INCLUDE_PADDING" if counts_padding or divisor else "AVGPOOL_EXCLUDE_PADDING"
    y = _pool(t, x, dy, mode, window, stride, padding, ceil_mode)
    return t.image(t.mul(y, math.prod(window) / divisor), t.result.dims) if divisor else y


def _pooling_rules(rank: int) -> None:
    @rule(f"max_pool{rank}d_with_indices", any_size=True)
    def maximum(t: Translation, x: Tensor, window: Ints, stride: Ints, padding: Ints, *rest: Any) -> Any:
        dilation, ceil_mode = rest
        if max(dilation) > 1:
            refuse("it is dilated")
        y = _pool(t, x, None, "MAXPOOL", _each(window, rank), stride, padding, ceil_mode)
        if not any(user.args[1] == 1 and user.users for user in t.node.users):
            return y, None
        window, stride, padding = (_each(each, rank) for each in (window, stride or window, padding))
        geometry = layers.pooling_geometry(x, "MAXPOOL", window, stride, padding, ceil_mode)
        y, places = t.resample(x, generate_index=True, **geometry)
        return t.image(y), t.image(places)

    rule(f"avg_pool{rank}d", any_size=True)(
        lambda t, x, window, *rest: _average(t, x, None, _each(window, rank), *rest)
    )
    rule(f"avg_pool{rank}d_backward", any_size=True)(
        lambda t, dy, x, window, *rest: _average(t, x, dy, _each(window, rank), *rest)
    )
    adaptive = layers.adaptive_pooling
    rule(f"_adaptive_avg_pool{rank}d")(lambda t, x, _: _in_batch(t, rank, adaptive, x, None, t.result.dims[-rank:]))
    rule(f"_adaptive_avg_pool{rank}d_backward")(
        lambda t, dy, x: _in_batch(t, rank, adaptive, x, dy, dy.get_dim()[-rank:])
    )


_pooling_rules(2)
_pooling_rules(3)
rule("dnnjit::max_pool_backward", any_size=True)(lambda t, dy, x, *geometry: _pool(t, x, dy, "MAXPOOL", *geometry))
