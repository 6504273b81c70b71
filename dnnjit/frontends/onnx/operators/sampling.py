"""Reading an image between its pixels, and the Fourier transform."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from typing import Any

from dnnjit._errors import GraphError, NotSupportedError
from dnnjit.frontends.onnx.algebra.arrays import (
    along,
    axes_in,
    axis_in,
    element,
    guarded_take,
    matmul,
    moved,
    padded,
    reshaped,
    stacked,
    taken,
    total,
    unsqueezed,
    with_size,
)
from dnnjit.frontends.onnx.algebra.sizes import Dim, hint, is_same
from dnnjit.frontends.onnx.algebra.types import DOUBLE, FLOAT, INT64, is_float
from dnnjit.frontends.onnx.algebra.values import (
    Value,
    cast,
    clamped,
    known,
    made,
    pointwise,
    positions,
    saturated,
    where,
)
from dnnjit.frontends.onnx.files.model import Node
from dnnjit.frontends.onnx.operators.table import by_definition, constants, inputs, numbers, rule

_MOST_TAPS = 256
_LONGEST_TRANSFORM = 8192
_TRANSFORMS = ("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric")

by_definition("AffineGrid")

_floor, _abs = (functools.partial(pointwise, op) for op in ("floor", "abs"))


def _real(size: Dim) -> Value:
    return cast(known(size, INT64), FLOAT)


def _whole(x: Value) -> Value:
    return saturated(x, INT64)


def _weight(distance: Value, mode: str, slope: float) -> Value:
    d = _abs(distance)
    if mode == "linear":
        return pointwise("max", 1 - d, 0)
    far = where(d < 2, ((d * slope - 5 * slope) * d + 8 * slope) * d - 4 * slope, 0)
    return where(d <= 1, (d * (slope + 2) - (slope + 3)) * d * d + 1, far)


def _source(transform: str, size: Dim, count: Dim, scale: Value, region: list[Value]) -> Value:
    """Where each pixel of the result lies in the input."""
    at, last = cast(positions(count), FLOAT), _real(size - 1)
    if transform == "tf_crop_and_resize":
        start, end = region
        return (
            start * last + at * (end - start) * last / _real(count - 1)
            if count > 1
            else (at + start + end) * 0.5 * last
        )
    if transform == "asymmetric":
        return at / scale
    if transform in ("align_corners", "pytorch_half_pixel") and count == 1:
        return at
    if transform == "align_corners":
        return at * last / _real(count - 1)
    centred = (at + 0.5) / scale - (0 if transform == "tf_half_pixel_for_nn" else 0.5)
    if transform == "half_pixel_symmetric":
        return centred + _real(size) * 0.5 * (1 - _real(count) / (scale * _real(size)))
    return centred


def _interpolated(x: Value, axis: int, at: Value, shrink: float, attrs: dict[str, Any]) -> Value:
    mode, size = attrs["mode"], x.dims[axis]
    if mode == "nearest":
        rounding = attrs.get("nearest_mode", "round_prefer_floor")
        near = {"round_prefer_floor": ("ceil", -0.5), "round_prefer_ceil": ("floor", 0.5)}.get(rounding, (rounding, 0))
        return guarded_take(x, _whole(pointwise(near[0], at + near[1])), axis)
    if (reach := math.ceil((1 if mode == "linear" else 2) / shrink)) * 2 > _MOST_TAPS:
        raise NotSupportedError(f"each pixel would need {2 * reach} others along an axis; the limit is {_MOST_TAPS}")
    taps = [_floor(at) + offset for offset in range(1 - reach, reach + 1)]
    weights = [_weight((tap - at) * shrink, mode, attrs.get("cubic_coeff_a", -0.75)) for tap in taps]
    if attrs.get("exclude_outside"):
        weights = [where((tap < 0) | (tap >= _real(size)), 0, weight) for tap, weight in zip(taps, weights)]
    if attrs.get("exclude_outside") or shrink < 1:
        weights = [weight / total(weights) for weight in weights]
    return total(
        guarded_take(x, _whole(tap), axis) * along(cast(weight, x.dtype), axis, x.rank)
        for tap, weight in zip(taps, weights)
    )


def _targets(sizes: list[Dim], scales: Value | None, given: Value | None, policy: str) -> tuple[list[Dim], list[Value]]:
    """The result's sizes and the scales."""
    if given and not given.is_empty:
        counts = numbers(given)
        factors = [_real(count) / _real(size) for count, size in zip(counts, sizes, strict=True)]
        if policy == "stretch":
            return counts, factors
        factors = [functools.reduce(functools.partial(pointwise, "min" if policy == "not_larger" else "max"), factors)]
        return [numbers(cast(factors[0] * _real(size) + 0.5, INT64))[0] for size in sizes], factors * len(sizes)
    if not scales or len(each := numbers(scales)) != len(sizes):
        raise GraphError(f"it needs a scale or a size for each of {len(sizes)} axes")
    factors = [known(scale, FLOAT) for scale in each]
    counts = [
        size * int(x.number) if x.number and x.number % 1 == 0 else numbers(cast(x * _real(size), INT64))[0]
        for size, x in zip(sizes, factors)
    ]
    return counts, factors


@rule(
    "Resize",
    "Upsample",
    takes=("antialias", "axes", "cubic_coeff_a", "exclude_outside", "extrapolation_value"),
    widens=True,
    mode=("nearest", "linear", "cubic"),
    nearest_mode=("round_prefer_floor", "round_prefer_ceil", "floor", "ceil"),
    keep_aspect_ratio_policy=("stretch", "not_larger", "not_smaller"),
    coordinate_transformation_mode=(*_TRANSFORMS, "tf_crop_and_resize", "tf_half_pixel_for_nn"),
)
def _resize(x: Value, *given: Any, node: Node, **attrs: Any) -> Value:
    attrs = {"mode": "nearest", "coordinate_transformation_mode": "half_pixel"} | attrs
    if node.opset < 11:
        given, attrs = (None, *given), attrs | {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    (region, scales, sizes), transform = inputs(given, 3), attrs["coordinate_transformation_mode"]
    axes, dtype = axes_in(attrs.get("axes", range(x.rank)), x.rank), x.dtype
    counts, factors = _targets(
        [x.dims[axis] for axis in axes], scales, sizes, attrs.get("keep_aspect_ratio_policy", "stretch")
    )
    is_cropped, outside = transform == "tf_crop_and_resize", []
    repeats = attrs["mode"] == "nearest" and (transform, attrs.get("nearest_mode")) == ("asymmetric", "floor")
    x = x if is_float(dtype) or attrs["mode"] == "nearest" else cast(x, FLOAT)
    for place, (axis, count, scale) in reversed(list(enumerate(zip(axes, counts, factors)))):
        size = x.dims[axis]
        if not is_cropped and is_same(count, size) and (sizes or scale.number == 1):
            continue
        if repeats and is_same(count, size * (times := hint(count) // hint(size))) and (sizes or scale.number == times):
            dims, factor = with_size(x.dims, axis, count), with_size([1] * x.rank, axis, times)
            x = made("upsample", [x], dims, x.dtype, is_image=x.is_image, factor=factor)
            continue
        ends = [cast(element(region, 0, place + side * len(axes)), FLOAT) for side in (0, 1) if is_cropped]
        at = _source(transform, size, count, scale, ends)
        x = _interpolated(x, axis, at, min(constants(scale)[0], 1) if attrs.get("antialias") else 1, attrs)
        outside += [along((at < 0) | (at > _real(size - 1)), axis, x.rank)] * is_cropped
    x = where(functools.reduce(operator.or_, outside), attrs.get("extrapolation_value", 0), x) if outside else x
    return x if x.dtype == dtype else saturated(x, dtype)


def _reflected(at: Value, lowest: Any, width: Value) -> Value:
    folded = pointwise("mod", _abs(at - lowest), width * 2)
    return where(width > 0, pointwise("min", folded, width * 2 - folded) + lowest, 0)


@rule(
    "GridSample",
    widens=True,
    mode=("nearest", "linear", "cubic", "bilinear", "bicubic"),
    padding_mode=("zeros", "border", "reflection"),
)
def _grid_sample(
    x: Value, grid: Value, *, align_corners: int = 0, mode: str = "linear", padding_mode: str = "zeros"
) -> Value:
    mode, dtype, choices = mode.removeprefix("bi"), x.dtype, []
    x = x if is_float(dtype) else cast(x, grid.dtype)
    for axis, size in enumerate(x.dims[2:]):
        last, margin = cast(known(size - 1, INT64), grid.dtype), 0 if align_corners else 0.5
        width = last + 2 * margin
        at = (element(grid, -1, x.rank - 3 - axis) + 1) * 0.5 * width - margin
        if padding_mode != "zeros" and mode != "cubic":
            at = clamped(_reflected(at, -margin, width) if padding_mode == "reflection" else at, 0, last)
        offsets = {"nearest": (), "linear": (0, 1), "cubic": (-1, 0, 1, 2)}[mode]
        taps = []
        for tap in [_floor(at) + offset for offset in offsets] or [pointwise("round", at)]:
            weight = _weight(tap - at, mode, -0.75) if offsets else known(1, grid.dtype)
            weight = where((tap < 0) | (tap > last), 0, weight) if padding_mode == "zeros" else weight
            tap = _reflected(tap, -margin, width) if padding_mode == "reflection" else tap
            taps.append((clamped(_whole(tap), 0, size - 1), cast(weight, x.dtype)))
        choices.append(taps)
    pixels, samples, terms = moved(x, 1, -1), positions(x.dims[0], x.rank - 2), []
    for corner in itertools.product(*choices):
        weight = functools.reduce(operator.mul, (weight for _, weight in corner))
        terms.append(taken(pixels, [samples, *(place for place, _ in corner)]) * unsqueezed(weight, -1))
    return cast(moved(total(terms), -1, 1), dtype)


def _transformed(x: Value, length: int, count: int, sign: int) -> Value:
    """The first `count` terms of the Fourier transform of `[..., n, 1 or 2]`, as one matrix product."""
    if length > _LONGEST_TRANSFORM:
        raise NotSupportedError(f"it has a length of {length:,}; the limit is {_LONGEST_TRANSFORM:,}")
    x = padded(x, {x.rank - 2: (0, length - x.dims[-2])})
    angles = cast(pointwise("mod", positions(length, 1) * positions(count), length), DOUBLE) * (
        sign * math.tau / length
    )
    cosines, sines = (cast(pointwise(op, angles), x.dtype) for op in ("cos", "sin"))
    rows = [stacked([cosines, sines], -1), stacked([-sines, cosines], -1)][: int(x.dims[-1])]
    y = matmul(reshaped(x, [*x.dims[:-2], length * len(rows)]), reshaped(stacked(rows, 1), [-1, 2 * count]))
    return reshaped(y, [*x.dims[:-2], count, 2])


@rule("DFT", widens=True)
def _fourier(
    x: Value, given: Any = None, along: Any = None, *, node: Node, axis: int = 1, inverse: int = 0, onesided: int = 0
) -> Value:
    axis = axis_in(constants(along)[0] if along else -2 if node.opset >= 20 else axis, x.rank)
    dtype, x, is_real = x.dtype, cast(moved(x, axis, -2), DOUBLE), bool(inverse and onesided)
    length = constants(given)[0] if given else int(2 * (x.dims[-2] - 1) if is_real else x.dims[-2])
    if is_real:  # the terms that are left out mirror those between the ends
        at = positions(x.dims[-2], 1)
        x = x * cast(cast(at * 2 <= length, INT64) + cast((at > 0) & (at * 2 < length), INT64), x.dtype)
    y = _transformed(x, length, length // 2 + 1 if onesided and not inverse else length, 1 if inverse else -1)
    y = cast(y / length if inverse else y, dtype)
    return moved(unsqueezed(element(y, -1, 0), -1) if is_real else y, -2, axis)


@rule("STFT", widens=True)
def _short_time_fourier(x: Value, hop: Value, window: Any = None, given: Any = None, *, onesided: int = 1) -> Value:
    x = unsqueezed(x, -1) if x.rank == 2 else x
    (step,), length = constants(hop), constants(given)[0] if given else int(window.count)
    frames = taken(x, [positions((x.dims[1] - length) // step + 1, 1) * step + positions(length)], 1)
    frames = frames * unsqueezed(window, -1) if window else frames
    return _transformed(frames, length, length // 2 + 1 if onesided else length, -1)
