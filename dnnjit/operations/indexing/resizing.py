"""Interpolation, an axis at a time. A small table gives each pixel its sources and their weights."""

from __future__ import annotations

import enum
import functools
import math
import numbers
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple, Unpack

from dnnjit._dtypes import DataType
from dnnjit._errors import GraphError
from dnnjit.ir import scalar
from dnnjit.ir.anchors import Map, Part
from dnnjit.ir.index import Index, Var
from dnnjit.ir.scalar import Expr, apply, maximum, minimum, select
from dnnjit.ir.value import Value
from dnnjit.operations.arguments import Named, choice, integers
from dnnjit.operations.entry import Attrs, Backward, Entries, Operation, Options, T
from dnnjit.operations.indexing import lowering
from dnnjit.operations.indexing.lowering import Coords, with_item
from dnnjit.operations.json_form import Json, JsonForm, Reading, spellings
from dnnjit.operations.lowering import Lowering
from dnnjit.operations.shapes import Dims, Shapes

_CUBIC = -0.75  # the slope of the kernel at 1, as in torch and OpenCV
_LONGEST = 2**24  # from which float32 cannot count pixels


class Interpolation(Named):
    NEAREST = enum.auto()
    NEAREST_EXACT = enum.auto()
    LINEAR = enum.auto()
    CUBIC = enum.auto()


def _only_picks(attrs: Attrs) -> bool:
    return str(attrs["mode"]).startswith("NEAREST")


def _shape(node: Shapes) -> list[Dims]:
    x, scales = node.inputs[0], node.attrs["scale"]
    if (kept := len(x) - len(scales)) < 0:
        node.fail(f"{node.show(0)} has no {len(scales)} axes to resize")
    if (sizes := node.attrs.pop("size", None)) is None and node.given:  # it is no attribute, so that it may vary
        sizes = node.given[kept:]
    elif sizes is None:
        sizes = tuple(math.floor(size * scale) for size, scale in zip(x[kept:], scales))
    if not all(0 < size <= _LONGEST for size in (*x[kept:], *sizes)):
        node.fail(f"{node.show(0)} cannot be resized to {list(sizes)}: each size must be from 1 to 2^24")
    return [x[:kept] + sizes]


class _Taps(NamedTuple):
    """For one axis of the forward operation, as [tap, pixel]."""

    sources: Value
    weights: Value

    def source(self, tap: Index, pixel: Index, size: Index) -> Index:
        return self.sources.subscript([tap, pixel], size).index


def _cubic_weight(distance: Expr) -> Expr:
    near = ((_CUBIC + 2) * distance - (_CUBIC + 3)) * distance * distance + 1
    return select(
        distance <= 1, near, ((_CUBIC * distance - 5 * _CUBIC) * distance + 8 * _CUBIC) * distance - 4 * _CUBIC
    )


def _taps(node: Lowering, before: Index, after: Index, scale: float) -> _Taps:
    mode, aligns = node.attrs["mode"], node.attrs["align_corners"]
    dtype = DataType.FLOAT if _only_picks(node.attrs) else node.compute
    axes = Var("tap", {"LINEAR": 2, "CUBIC": 4}.get(mode, 1)), Var("pixel", after)
    tap, pixel, last = (scalar.index_value(index, dtype) for index in (axes[0].index, axes[1].index, before - 1))
    nothing, one = scalar.zero(dtype), scalar.const(1, dtype)
    if aligns:
        place = last / maximum(scalar.index_value(after - 1, dtype), one) * pixel
    else:
        step = scalar.const(1 / scale, dtype) if scale else (last + 1) / scalar.index_value(after, dtype)
        place = step * (pixel if mode == "NEAREST" else pixel + 0.5)
        place = place if _only_picks(node.attrs) else place - 0.5
    place = maximum(place, nothing) if mode == "LINEAR" else place
    first = minimum(apply("floor", place), last)
    fraction, offset = minimum(maximum(place - first, nothing), one), tap - (mode == "CUBIC")
    distance = apply("abs", offset - fraction)
    source = scalar.cast(minimum(maximum(first + offset, nothing), last), DataType.INT32)
    weight = scalar.cast(_cubic_weight(distance) if mode == "CUBIC" else 1 - distance, node.compute)
    # One kernel makes both, since two might round a place to different sides of a whole number.
    part = Part(Map(axes, (source, weight)), tuple(axis.index for axis in axes))
    taps = _Taps(*(Value.temporary(x.dtype, [axis.extent for axis in axes]) for x in (source, weight)))
    node.add_stage(taps, part, reason="it is the table of a resized axis", is_closed=True)
    return taps


def _axes(node: Lowering, small: Value, large: Value) -> list[tuple[int, _Taps]]:
    """Those that change, the outermost in memory first. `small` stands for the forward input, whatever its size."""
    scales = dict(zip(range(len(small.dims))[::-1], node.attrs["scale"][::-1]))
    changed = (x for x in small.order if x in scales and (small.dims[x] != large.dims[x] or scales[x] not in (0, 1)))
    return [(axis, _taps(node, small.dims[axis], large.dims[axis], scales[axis])) for axis in changed]


def _along(node: Lowering, x: Value, axis: int, taps: _Taps) -> Value:
    dtype = x.dtype if _only_picks(node.attrs) else node.compute

    def term(at: Coords, tap: Index) -> Expr:
        element = lowering.picked(node, x, with_item(at, axis, taps.source(tap, at[axis], x.dims[axis])), dtype)
        return element if _only_picks(node.attrs) else element * node.read(taps.weights, [tap, at[axis]])

    y = Value.temporary(dtype, with_item(x.dims, axis, taps.sources.dims[1]), x.order)
    count = taps.sources.dims[0].const
    node.define(y, lambda at: functools.reduce(operator.add, (term(at, Index.of(tap)) for tap in range(count))))
    return y


def _lower(node: Lowering) -> None:
    (x,), (y,) = node.inputs, node.outputs
    for axis, taps in reversed(_axes(node, x, y)):  # the innermost looks up each element, so it goes before any growth
        x = _along(node, x, axis, taps)
    node.define(y, lambda at: node.read(x, at, x.dtype))


def _lower_backward(node: Lowering) -> None:
    (dy,), (dx,) = node.inputs, node.outputs
    for axis, taps in _axes(node, dx, dy):
        tap, pixel = Var("tap", taps.sources.dims[0]), dy.coords[axis]
        term = node.read(dy, dy.coords)
        term = term if _only_picks(node.attrs) else term * node.read(taps.weights, [tap.index, pixel])
        sums = Value.temporary(node.compute, with_item(dy.dims, axis, dx.dims[axis]), dy.order)
        coords = with_item(dy.coords, axis, taps.source(tap.index, pixel, dx.dims[axis]))
        along = tap, dy.axes[axis]
        lowering.scatter(
            node, sums, lambda _, dtype: scalar.zero(dtype), (*dy.axes, tap), along, coords, term, adds=True
        )
        dy = sums
    node.copy(dx, dy)


def _gradient(node: Backward) -> list[Any]:
    settings = {key: node.attrs[key] for key in ("mode", "align_corners", "scale")}
    return [node.g.resize_backward(node.loss, node.inputs[0].get_dim()[-len(settings["scale"]) :], **settings)]


def _read(node: Reading) -> Json:
    scale = node.fields.get("scale", list)
    mode = node.fields.choice("mode", spellings(Interpolation.__members__))
    aligns = node.fields.get("align_corners", bool)
    return {"size": node.dims[len(node.dims) - len(scale) :], "mode": mode, "align_corners": aligns, "scale": scale}


_JSON = JsonForm(
    "", lambda node, _: {**node.attrs, "mode": node.attrs["mode"].lower(), "scale": [*node.attrs["scale"]]}, _read
)
_ALIASES = {"BILINEAR": "LINEAR", "TRILINEAR": "LINEAR", "BICUBIC": "CUBIC", "NEAREST-EXACT": "NEAREST_EXACT"}


def _attrs(size: Any, mode: Any, align_corners: bool, scale: Any) -> dict[str, Any]:
    name = choice(Interpolation, _ALIASES.get(mode.upper(), mode) if isinstance(mode, str) else mode).name
    sizes = None if size is None else integers(size, "size")
    scales = [0] * len(sizes or ()) if scale is None else scale
    if not isinstance(scales, Sequence) or not all(
        isinstance(x, numbers.Real) and 0 <= float(x) <= _LONGEST for x in scales
    ):
        raise GraphError(f"scale must be a list of factors up to 2^24, with 0 for none, not {scale!r}")
    if not scales or len(scales) != len(scales if sizes is None else sizes):
        raise GraphError("give a size, a scale or both, each with a number for every one of the last axes that change")
    attrs = {"mode": name, "align_corners": bool(align_corners), "scale": tuple(map(float, scales)), "size": sizes}
    if align_corners and _only_picks(attrs):
        raise GraphError("align_corners is for the linear and cubic modes")
    return attrs


class Resizing(Entries[T]):
    @Operation("x -> y", _shape, _lower, _gradient, _JSON, is_exact_on_integers=_only_picks, only_picks=_only_picks)
    def resize(
        self,
        input: T,
        size: Sequence[int] | None = None,
        mode: str = "nearest",
        align_corners: bool = False,
        *,
        scale: Sequence[float] | None = None,
        **options: Unpack[Options],
    ) -> T:
        """Interpolate the last axes as torch does, by "nearest", "nearest_exact", "linear" or "cubic"."""
        return self._add("resize", [input], options, **_attrs(size, mode, align_corners, scale))

    @Operation("dy -> dx", _shape, _lower_backward, json=_JSON, is_exact_on_integers=_only_picks)
    def resize_backward(
        self,
        loss: T,
        size: Sequence[int],
        mode: str = "nearest",
        align_corners: bool = False,
        *,
        scale: Sequence[float] | None = None,
        **options: Unpack[Options],
    ) -> T:
        """The input's gradient. `size` is the input's, and the rest is as it was for `resize`."""
        return self._add(
            "resize_backward", [loss], options, **_attrs(integers(size, "size"), mode, align_corners, scale)
        )
