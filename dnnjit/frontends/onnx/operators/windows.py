"""Convolution and pooling."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from dnnjit._errors import GraphError, NotSupportedError
from dnnjit.frontends.onnx.algebra.arrays import along, padded, put, reduced, reshaped, taken, with_size
from dnnjit.frontends.onnx.algebra.sizes import Dim, agreed, most
from dnnjit.frontends.onnx.algebra.types import INT8, INT32, INT64, limits
from dnnjit.frontends.onnx.algebra.values import Dims, Value, full, made, pointwise, positions
from dnnjit.frontends.onnx.files.model import Node
from dnnjit.frontends.onnx.operators.table import numbers, rule

AUTO_PADS = ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER", "")
GEOMETRY = ("auto_pad", "pads", "strides", "dilations", "kernel_shape")


class _Window(NamedTuple):
    taps: int
    stride: int
    dilation: int
    before: int
    after: int
    extra: int = 0  # more padding at the end, for `ceil_mode`

    @property
    def span(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    def count(self, size: Dim) -> Dim:
        return (size + self.before + self.after + self.extra - self.span) // self.stride + 1

    def sharing(self, padding: int, auto_pad: str) -> _Window:
        before = padding // 2 if auto_pad == "SAME_UPPER" else padding - padding // 2
        return self._replace(before=before, after=padding - before)


def _declared(x: Value, taps: Dims, attrs: dict[str, Any]) -> list[_Window]:
    count = x.rank - 2
    pads = attrs.get("pads") or [0] * 2 * count
    steps = [attrs.get(key) or [1] * count for key in ("strides", "dilations")]
    if count < 1 or {len(taps), *map(len, steps), len(pads) / 2} != {count} or min(*taps, *steps[0], *steps[1]) < 1:
        raise GraphError(f"its window, strides, dilations or pads do not suit the input {x.shown}")
    return [_Window(*map(int, each)) for each in zip(taps, *steps, pads, pads[count:])]


def _windows(x: Value, taps: Dims, attrs: dict[str, Any]) -> list[_Window]:
    windows, auto_pad = _declared(x, taps, attrs), attrs.get("auto_pad", "")
    for axis, (size, window) in enumerate(zip(x.dims[2:], windows)):
        if auto_pad.startswith("SAME"):
            window = window.sharing(
                int(most((size - 1) // window.stride * window.stride + window.span - size, 0)), auto_pad
            )
        elif attrs.get("ceil_mode") and auto_pad != "VALID":
            # It admits a last window that hangs over the end, as long as that starts before the padding.
            window = window._replace(extra=max(0, min(window.stride - 1, window.span - 1 - window.after)))
        windows[axis] = window
    return windows


def _geometry(windows: Sequence[_Window]) -> dict[str, Any]:
    sides = {"pre_padding": [x.before for x in windows], "post_padding": [x.after + x.extra for x in windows]}
    return {"stride": [x.stride for x in windows], "is_image": True, **sides}


def _convolved(op: str, x: Value, w: Value, bias: Value | None, dims: Dims, windows: Sequence[_Window]) -> Value:
    if x.dtype != w.dtype:
        raise GraphError(f"its input is {x.dtype}, and its weights are {w.dtype}")
    dtype = INT32 if x.dtype == INT8 else x.dtype
    y = made(op, [x, w], dims, dtype, dilation=[window.dilation for window in windows], **_geometry(windows))
    return y + along(bias, 1, y.rank) if bias else y


@rule("Conv", takes=GEOMETRY, auto_pad=AUTO_PADS)
def convolution(x: Value, w: Value, bias: Value | None = None, *, group: int = 1, **attrs: Any) -> Value:
    windows = _windows(x, w.dims[2:], attrs)
    agreed(x.dims[1], w.dims[1] * group, "the input's channels and the filter's")
    dims = [x.dims[0], w.dims[0], *map(_Window.count, windows, x.dims[2:])]
    if min(dims[2:]) < 1:
        raise GraphError(f"the filter {w.shown} is longer than the input {x.shown} with its padding")
    return _convolved("conv_fprop", x, w, bias, dims, windows)


@rule("ConvTranspose", takes=(*GEOMETRY, "output_padding", "output_shape"), auto_pad=AUTO_PADS)
def _transposed_convolution(x: Value, w: Value, bias: Value | None = None, *, group: int = 1, **attrs: Any) -> Value:
    windows, auto_pad = _declared(x, w.dims[2:], attrs), attrs.get("auto_pad", "")
    agreed(x.dims[1], w.dims[0], "the input's channels and the filter's")
    dims, rest = [x.dims[0], w.dims[1] * group], {}
    for axis, (size, window) in enumerate(zip(x.dims[2:], windows)):
        more = (attrs.get("output_padding") or [0] * len(windows))[axis]
        whole = (size - 1) * window.stride + window.span + more
        if shape := attrs.get("output_shape"):
            padding = int(whole - shape[axis - len(windows)])
            window = window.sharing(padding, auto_pad) if padding > 0 else window._replace(before=0, after=padding)
        elif auto_pad.startswith("SAME"):
            window = window.sharing(max(int(whole - size * window.stride), 0), auto_pad)
        # What no tap reaches is padding of the result.
        rest[axis + 2] = 0, max(more - window.after, 0)
        windows[axis] = window = window._replace(after=max(window.after - more, 0))
        dims.append(whole - more - window.before - window.after)
    y = padded(_convolved("conv_dgrad", x, w, None, dims, windows), rest)
    return y + along(bias, 1, y.rank) if bias else y


def _is_native(windows: Sequence[_Window]) -> bool:
    return len(windows) <= 3 and all(x.dilation == 1 and max(x.before, x.after + x.extra) < x.taps for x in windows)


def _resampled(x: Value, windows: Sequence[_Window], mode: str, dtype: Any = None, **attrs: Any) -> Value:
    dims = [*x.dims[:2], *map(_Window.count, windows, x.dims[2:])]
    geometry = _geometry(windows) | {"window": [window.taps for window in windows]}
    return made("resample", [x], dims, dtype or x.dtype, mode=mode, **geometry, **attrs)


def _pooled(x: Value, windows: Sequence[_Window], mode: str, filling: Any) -> Value:
    """Any window, an axis at a time."""
    for axis, window in enumerate(windows, 2):
        at = (
            positions(count := window.count(x.dims[axis]), 1) * window.stride + positions(window.taps) * window.dilation
        )
        taps = taken(padded(x, {axis: (window.before, window.after + window.extra)}, filling), [at], axis)
        x = reshaped(reduced(taps, [axis + 1], mode), with_size(x.dims, axis, count))
    return x


@rule("MaxPool", takes=(*GEOMETRY, "ceil_mode"), auto_pad=AUTO_PADS)
def _max_pool(x: Value, *, node: Node, storage_order: int = 0, **attrs: Any) -> list[Value]:
    if not _is_native(windows := _windows(x, attrs["kernel_shape"], attrs)):
        return [_pooled(x, windows, "MAX", limits(x.dtype)[0])]
    if not any(node.outputs[1:]):
        return [_resampled(x, windows, "MAXPOOL")]
    y, at = (
        _resampled(x, windows, "MAXPOOL", t, generate_index=True, result=n) for n, t in enumerate((x.dtype, INT64))
    )
    sizes = x.dims[2:]
    if storage_order:
        coordinates = [pointwise("mod", at / math.prod(sizes[axis + 1 :]), size) for axis, size in enumerate(sizes)]
        at = sum((each * math.prod(sizes[:axis]) for axis, each in enumerate(coordinates)), start=at * 0)
    planes = reshaped(positions(math.prod(x.dims[:2])), [*x.dims[:2], *[1] * len(sizes)])
    return [y, at + planes * math.prod(sizes)]


@rule("AveragePool", takes=(*GEOMETRY, "ceil_mode"), widens=True, auto_pad=AUTO_PADS)
def _average_pool(x: Value, *, count_include_pad: int = 0, **attrs: Any) -> Value:
    windows = _windows(x, attrs["kernel_shape"], attrs)
    if count_include_pad and any(window.extra and window.dilation > 1 for window in windows):
        # ONNX's example counts the taps that hang over the end, and ONNX Runtime does not.
        raise NotSupportedError("dnnjit lacks dilations together with ceil_mode and count_include_pad")
    counts_padding = count_include_pad and any(window.before or window.after for window in windows)
    if _is_native(windows) and not (counts_padding and any(window.extra for window in windows)):
        return _resampled(x, windows, "AVGPOOL_INCLUDE_PADDING" if counts_padding else "AVGPOOL_EXCLUDE_PADDING")
    sizes = [size + (w.before + w.after) * bool(counts_padding) for size, w in zip(x.dims[2:], windows)]
    counted = [window._replace(before=0, after=0) for window in windows] if counts_padding else windows
    return _pooled(x, windows, "ADD", 0) / _pooled(full([1, 1, *sizes], 1, x.dtype), counted, "ADD", 0)


@rule("LpPool", takes=(*GEOMETRY, "ceil_mode"), widens=True, auto_pad=AUTO_PADS)
def _norm_pool(x: Value, *, p: int = 2, **attrs: Any) -> Value:
    powers = pointwise("pow", pointwise("abs", x), p)
    return pointwise("pow", _pooled(powers, _windows(x, attrs["kernel_shape"], attrs), "ADD", 0), 1 / p)


rule("GlobalAveragePool")(lambda x: reduced(x, range(2, x.rank), "AVG"))
rule("GlobalMaxPool")(lambda x: reduced(x, range(2, x.rank), "MAX"))


@rule("GlobalLpPool", widens=True)
def _global_norm(x: Value, *, p: int = 2) -> Value:
    return pointwise("pow", reduced(pointwise("pow", pointwise("abs", x), p), range(2, x.rank), "ADD"), 1 / p)


@rule("MaxUnpool", takes=("kernel_shape", "pads", "strides"))
def _unpool(x: Value, at: Value, shape: Value | None = None, **attrs: Any) -> Value:
    windows = _declared(x, attrs["kernel_shape"], attrs)
    dims = [*x.dims[:2], *((size - 1) * w.stride + w.taps - w.before - w.after for size, w in zip(x.dims[2:], windows))]
    dims = numbers(shape or dims)
    return reshaped(put(full([math.prod(dims)], 0, x.dtype), [at], x), dims)


@rule("Col2Im", takes=("pads", "strides", "dilations"))
def _columns_to_image(x: Value, image_shape: Value, block_shape: Value, **attrs: Any) -> Value:
    sizes, taps = numbers(image_shape), numbers(block_shape)
    windows = _declared(full([1, 1, *sizes], 0, x.dtype), taps, attrs)
    places = [
        positions(w.taps, 2 * len(taps) - 1 - axis) * w.dilation
        + positions(w.count(size), len(taps) - 1 - axis) * w.stride
        for axis, (size, w) in enumerate(zip(sizes, windows))
    ]
    planes = x.count // (math.prod(taps) * x.dims[2])
    blank = full([planes, *(size + w.before + w.after for size, w in zip(sizes, windows))], 0, x.dtype)
    source = reshaped(x, [planes, *taps, *map(_Window.count, windows, sizes)])
    sums = put(blank, [positions(planes, 2 * len(taps)), *places], source, adds=True)
    image = padded(sums, {axis: (-w.before, -w.after) for axis, w in enumerate(windows, 1)})
    return reshaped(image, [x.dims[0], -1, *sizes])
