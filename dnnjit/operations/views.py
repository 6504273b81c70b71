"""Operations that only move elements. Each is an index map, which its readers take in."""

from __future__ import annotations

import builtins
import itertools
import math
import numbers
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Unpack

from dnnjit._dtypes import DataType
from dnnjit._errors import GraphError, NotSupportedError
from dnnjit._spec import Role, TensorSpec
from dnnjit.ir import layouts, scalar
from dnnjit.ir.anchors import Map, Part
from dnnjit.ir.index import ZERO, Index, Var, below, product, total
from dnnjit.ir.scalar import Expr
from dnnjit.ir.value import Value
from dnnjit.operations.arguments import PerAxis, both_sides, integers
from dnnjit.operations.entry import Attrs, Backward, Entries, Operation, Options, T, always
from dnnjit.operations.json_form import Json, Reading, attributes
from dnnjit.operations.lowering import Lowering
from dnnjit.operations.shapes import Dims, Shapes

Coords = Sequence[Index]

# A kernel that joins tensors tests each of them at every point.
_JOINED_AT_ONCE = 8


def _view(source_coords: Callable[[Lowering, Coords], Coords]) -> Callable[[Lowering], None]:
    def lower(node: Lowering) -> None:
        (x,), (y,) = node.inputs, node.outputs
        node.define(y, lambda at: node.read(x, source_coords(node, at), x.dtype))

    return lower


def _reshape_shape(node: Shapes) -> list[Dims]:
    if node.given is None:
        node.fail("set the output's dimensions with set_dim")
    if math.prod(node.given) != math.prod(node.inputs[0]):
        node.fail(f"{node.show(0)} cannot become {list(node.given)}: the numbers of elements differ")
    for ours, theirs in _blocks(node.inputs[0], node.given, node.attrs):
        node.sizes.multiply_alike(tuple(node.inputs[0][at] for at in ours), tuple(node.given[at] for at in theirs))
    return [node.given]


def _settle_view(node: Shapes, ports: Sequence[TensorSpec]) -> None:
    """Two layouts of the same memory list the same elements when each runs through its axes by falling stride."""
    x, y = ports
    if layouts.may_overlap(x.dims, x.strides) or len({tuple(layouts.footprint(t.dims, t.strides)) for t in ports}) > 1:
        raise NotSupportedError(
            f"{node.label}: a view must cover each element of its input once, but {node.show(0)} has the strides "
            f"{list(x.strides)} and the view {list(y.dims)} has {list(y.strides)}. A logical reshape takes any strides"
        )
    node.attrs["orders"] = tuple(tuple(layouts.order_of(t.dims, t.strides)) for t in ports)


def _blocks(before: Sequence[int], after: Sequence[int], attrs: Attrs) -> list[tuple[list[int], list[int]]]:
    """The shortest runs of axes that hold the same elements before and after a reshape, without those of size 1."""
    orders = attrs.get("orders") or (range(len(before)), range(len(after)))
    left, right = ([axis for axis in order if dims[axis] != 1] for dims, order in zip((before, after), orders))
    blocks = []
    while left:
        ours, theirs = [left.pop(0)], [right.pop(0)]
        while excess := math.prod(before[axis] for axis in ours) - math.prod(after[axis] for axis in theirs):
            if excess < 0:
                ours.append(left.pop(0))
            else:
                theirs.append(right.pop(0))
        blocks.append((ours, theirs))
    return blocks


def _reshaped(node: Lowering, at: Coords) -> Coords:
    (x,), (y,) = node.inputs, node.outputs
    coords = [ZERO] * len(x.dims)
    # With these for its run-time sizes, two products are equal only if they are at every size.
    sizes = dict.fromkeys(atom for dim in x.dims for atom in dim.atoms())
    stand_ins = {size: 2 ** (2 ** (6 + at)) + 1 for at, size in enumerate(sizes)}  # Fermat's numbers share no factor
    before, after = ([dim.evaluate(stand_ins.__getitem__) for dim in value.dims] for value in (x, y))
    for ours, theirs in _blocks(before, after, node.attrs):
        flat = total(at[axis] * product(y.dims[a] for a in theirs[n + 1 :]) for n, axis in enumerate(theirs))
        for axis in reversed(ours[1:]):
            coords[axis], flat = flat % x.dims[axis], flat // x.dims[axis]
        coords[ours[0]] = flat
    return coords


def _reshape_gradient(node: Backward) -> list[Any]:
    g, dims = node.g, node.inputs[0].get_dim()
    if "orders" not in node.attrs:
        return [g.reshape(node.loss).set_dim(dims)]
    before, after = node.attrs["orders"]
    as_stored = g.reshape(g.transpose(node.loss, after)).set_dim(dims[axis] for axis in before)
    return [g.transpose(as_stored, _inverse(before))]


def _inverse(permutation: Sequence[int]) -> list[int]:
    return [permutation.index(axis) for axis in range(len(permutation))]


def _transpose_shape(node: Shapes) -> list[Dims]:
    x, permutation = node.inputs[0], node.attrs["permutation"]
    if sorted(permutation) != list(range(len(x))):
        node.fail(f"{list(permutation)} is not a permutation of the axes of {node.show(0)}")
    return [tuple(x[axis] for axis in permutation)]


def _transposed(node: Lowering, at: Coords) -> Coords:
    return [at[axis] for axis in _inverse(node.attrs["permutation"])]


def _transpose_gradient(node: Backward) -> list[Any]:
    return [node.g.transpose(node.loss, _inverse(node.attrs["permutation"]))]


def _resized(node: Shapes, dims: Sequence[int]) -> list[Dims]:
    """The axes that keep their length keep their symbols."""
    return [tuple(before if before == after else after for before, after in zip(node.inputs[0], dims))]


def _slice_shape(node: Shapes) -> list[Dims]:
    if node.given and "start" in node.attrs:  # the slices have been settled
        return _resized(node, node.given)
    x, slices = node.inputs[0], node.attrs.pop("slices")
    if len(slices) > len(x) or any(step == 0 for _, _, step in slices):
        node.fail(f"{node.show(0)} takes at most {len(x)} slices, and no step of 0")
    ranges = [range(size)[slice(*part)] for size, part in zip(x, [*slices, *[(None,)] * len(x)])]
    if not all(ranges):
        node.fail(f"the slice of {node.show(0)} is empty: {[len(part) for part in ranges]}")
    node.attrs.update(start=tuple(part.start for part in ranges), step=tuple(part.step for part in ranges))
    return [tuple(map(len, ranges))]


def _sliced(node: Lowering, at: Coords) -> Coords:
    return [coord * step + start for coord, start, step in zip(at, node.attrs["start"], node.attrs["step"])]


def _slice_gradient(node: Backward) -> list[Any]:
    """The loss in rising order, with zeros between its elements and around them."""
    g, steps = node.g, node.attrs["step"]
    gaps, spans = list(map(abs, steps)), [(n - 1) * abs(step) + 1 for n, step in zip(node.loss.get_dim(), steps)]
    dx = g.upsample(g.slice(node.loss, [slice(None, None, 1 if step > 0 else -1) for step in steps]), gaps)
    for axis, gap in enumerate(gaps):
        if gap > 1:
            exactly = {"compute_data_type": DataType.INT64}
            place = g.gen_index(dx, axis, **exactly).set_data_type(DataType.INT64)
            dx = g.binary_select(0, dx, g.mod(place, gap, **exactly))
    before = [start if step > 0 else start + 1 - span for start, step, span in zip(node.attrs["start"], steps, spans)]
    after = [size - first - span for size, first, span in zip(node.inputs[0].get_dim(), before, spans)]
    return [g.pad(g.slice(dx, list(map(slice, spans))), pre_padding=before, post_padding=after)]


def _read_slice(node: Reading) -> Json:
    starts, steps = node.fields.integers("start"), node.fields.integers("step")
    stops = [start + step * count for start, step, count in zip(starts, steps, node.dims)]
    return {"slices": [slice(at, None if stop < 0 else stop, step) for at, stop, step in zip(starts, stops, steps)]}


def _crop_shape(node: Shapes) -> list[Dims]:
    x, y, axis = node.inputs[0], node.given, node.axis(len(node.inputs[0]))
    if y is None:
        node.fail("set the output's dimensions with set_dim")
    if len(y) != len(x) or y[axis] > x[axis] or not node.same(x[:axis] + x[axis + 1 :], y[:axis] + y[axis + 1 :]):
        node.fail(f"the output {list(y)} must be {node.show(0)}, but for having no more along axis {axis}")
    return [y]


def _cropped(node: Lowering, at: Coords) -> Coords:
    (x,), (y,) = node.inputs, node.outputs
    return [coord + (whole - kept) * node.attrs["from_end"] for coord, whole, kept in zip(at, x.dims, y.dims)]


def _crop_gradient(node: Backward) -> list[Any]:
    lost = [whole - kept for whole, kept in zip(node.inputs[0].get_dim(), node.loss.get_dim())]
    before, after = (lost, 0) if node.attrs["from_end"] else (0, lost)
    return [node.g.pad(node.loss, pre_padding=before, post_padding=after)]


def _upsample_shape(node: Shapes) -> list[Dims]:
    x = node.inputs[0]
    return _resized(node, [size * factor for size, factor in zip(x, node.per_axis("factor", len(x), 1))])


def _upsampled(node: Lowering, at: Coords) -> Coords:
    return [coord // factor for coord, factor in zip(at, node.attrs["factor"])]


def _upsample_gradient(node: Backward) -> list[Any]:
    g, dx, dims = node.g, node.loss, node.inputs[0].get_dim()
    for axis, factor in enumerate(node.attrs["factor"]):
        outer, inner = math.prod(dims[: axis + 1]), math.prod(node.loss.get_dim()[axis + 1 :])
        if factor > 1:
            dx = g.reduction(g.reshape(dx).set_dim([outer, factor, inner]), "ADD").set_dim([outer, 1, inner])
    return [g.reshape(dx).set_dim(dims)]


def _pad_shape(node: Shapes) -> list[Dims]:
    x = node.inputs[0]
    sides = (node.per_axis(key, len(x), 0) for key in ("pre_padding", "post_padding"))
    return _resized(node, list(map(sum, zip(x, *sides))))


def _lower_pad(node: Lowering) -> None:
    (x,), (y,) = node.inputs, node.outputs
    own = [coord - before for coord, before in zip(y.coords, node.attrs["pre_padding"])]
    inside = [*own, *(below(at, size) for at, size, after in zip(own, x.dims, node.attrs["post_padding"]) if after)]
    value = scalar.const(node.attrs["value"], y.dtype)
    node.define(y, lambda _: scalar.where(inside, node.read(x, own, y.dtype), value))


def _pad_gradient(node: Backward) -> list[Any]:
    spans = zip(node.attrs["pre_padding"], node.inputs[0].get_dim())
    return [node.g.slice(node.loss, [slice(before, before + size) for before, size in spans])]


def _concatenate_shape(node: Shapes) -> list[Dims]:
    first = node.inputs[0]
    axis = node.axis(len(first))
    for at, dims in enumerate(node.inputs):
        if len(dims) != len(first) or not node.same(dims[:axis] + dims[axis + 1 :], first[:axis] + first[axis + 1 :]):
            node.fail(f"{node.show(0)} and {node.show(at)} may differ only along axis {axis}")
    return [(*first[:axis], sum(dims[axis] for dims in node.inputs), *first[axis + 1 :])]


def _joined(node: Lowering, inputs: Sequence[Value], at: Coords) -> Expr:
    axis, dtype = node.attrs["axis"], node.outputs[0].dtype
    result, start = scalar.zero(dtype), ZERO
    for x in inputs:
        own = at[axis] - start
        element = node.read(x, [*at[:axis], own, *at[axis + 1 :]], dtype)
        inside = [own, below(own, x.dims[axis])] if len(inputs) > 1 else []
        result, start = scalar.where(inside, element, result), start + x.dims[axis]
    return result


def _lower_concatenate(node: Lowering) -> None:
    inputs, (y,), axis = node.inputs, node.outputs, node.attrs["axis"]
    # An output is stored anyway, and a part of its own tells fusion that a run-time length is the sum of the others.
    hides_sum = y.role is Role.OUTPUT and y.dims[axis] != total(x.dims[axis] for x in inputs)
    if len(inputs) <= _JOINED_AT_ONCE and not hides_sum:
        return node.define(y, lambda at: _joined(node, inputs, at))
    parts, start = [], ZERO
    for first in range(0, len(inputs), _JOINED_AT_ONCE):
        some = inputs[first : first + _JOINED_AT_ONCE]
        along = Var("j", total(x.dims[axis] for x in some))
        axes = (*y.axes[:axis], along, *y.axes[axis + 1 :])
        coords = (*y.coords[:axis], along.index + start, *y.coords[axis + 1 :])
        parts.append(Part(Map(axes, (_joined(node, some, [var.index for var in axes]),)), coords))
        start += along.extent
    (whole,) = node.stage(y.dims, y.order, parts)
    node.define(y, lambda at: scalar.read(whole, at))


def _concatenate_gradient(node: Backward) -> list[Any]:
    axis = node.attrs["axis"]
    ends = itertools.accumulate((x.get_dim()[axis] for x in node.inputs), initial=0)
    return [node.g.slice(node.loss, [slice(None)] * axis + [slice(*part)]) for part in itertools.pairwise(ends)]


_picking = partial(Operation, is_view=True, only_picks=always)


class Views(Entries[T]):
    @_picking("x -> y", _reshape_shape, _view(_reshaped), _reshape_gradient)
    def reshape(self, input: T, **options: Unpack[Options]) -> T:
        """The same elements in row-major order, with the dimensions that the result's set_dim gives."""
        return self._add("reshape", [input], options)

    @_picking("x -> y", _reshape_shape, _view(_reshaped), _reshape_gradient, settle=_settle_view)
    def view(self, input: T, **options: Unpack[Options]) -> T:
        """The input's memory, read with the dimensions and strides that the result's set_dim and set_stride give."""
        return self._add("view", [input], options)

    @_picking("x -> y", _transpose_shape, _view(_transposed), _transpose_gradient, attributes(permutation=list))
    def transpose(self, input: T, permutation: Sequence[int], **options: Unpack[Options]) -> T:
        return self._add("transpose", [input], options, permutation=integers(permutation, "a permutation"))

    @_picking(
        "x -> y",
        _slice_shape,
        _view(_sliced),
        _slice_gradient,
        attributes(start=list, step=list)._replace(read=_read_slice),
    )
    def slice(self, input: T, slices: Sequence[builtins.slice], **options: Unpack[Options]) -> T:
        if not isinstance(slices, Sequence) or not all(isinstance(part, builtins.slice) for part in slices):
            raise GraphError(f"slices must be a list of slice objects, not {slices!r}")
        bounds = [(part.start, part.stop, part.step) for part in slices]
        integers([bound for part in bounds for bound in part if bound is not None], "a slice's bounds")
        plain = tuple(tuple(None if bound is None else int(bound) for bound in part) for part in bounds)
        return self._add("slice", [input], options, slices=plain)

    @_picking("x -> y", _crop_shape, _view(_cropped), _crop_gradient, attributes(axis=int, from_end=int))
    def crop(self, input: T, axis: int, from_end: bool = False, **options: Unpack[Options]) -> T:
        """The first or last elements along an axis, as many as the result's set_dim gives. Both counts may vary."""
        return self._add("crop", [input], options, axis=integers([axis], "axis")[0], from_end=int(bool(from_end)))

    @_picking("x -> y", _upsample_shape, _view(_upsampled), _upsample_gradient, attributes(factor=list))
    def upsample(self, input: T, factor: Sequence[int], **options: Unpack[Options]) -> T:
        """Repeat each element `factor[axis]` times along every axis: nearest-neighbour upsampling."""
        return self._add("upsample", [input], options, factor=integers(factor, "factor"))

    @Operation(
        "x -> y",
        _pad_shape,
        _lower_pad,
        _pad_gradient,
        attributes(pre_padding=list, post_padding=list, value=float),
        is_view=True,
    )
    def pad(
        self,
        input: T,
        padding: PerAxis | None = None,
        value: float = 0,
        *,
        pre_padding: PerAxis | None = None,
        post_padding: PerAxis | None = None,
        **options: Unpack[Options],
    ) -> T:
        """Surround the input with `value`. A padding is one number for every axis, or one for each."""
        if not isinstance(value, numbers.Real) or (
            isinstance(value, numbers.Integral) and not -(2**63) <= int(value) < 2**63
        ):
            raise GraphError(f"pad's value must be a float or a 64-bit integer, not {value!r}")
        is_long = isinstance(value, numbers.Integral) and abs(int(value)) > 2**53
        exact = int(value) if is_long else float(value)  # so that 0 and 0.0 give one graph
        return self._add("pad", [input], options, value=exact, **both_sides(padding, pre_padding, post_padding))

    @_picking("x* -> y", _concatenate_shape, _lower_concatenate, _concatenate_gradient, attributes(axis=int))
    def concatenate(self, inputs: Sequence[T], axis: int, **options: Unpack[Options]) -> T:
        if not isinstance(inputs, Sequence) or not inputs:
            raise GraphError("concatenate needs a list of at least one tensor")
        return self._add("concatenate", inputs, options, axis=integers([axis], "axis")[0])
