"""What lowerings do with indices that are data: look them up, sort them, and scatter by them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias, TypeVar

from dnnjit._dtypes import DataType
from dnnjit._spec import Role
from dnnjit.ir import scalar
from dnnjit.ir.anchors import Axes, Map, Part, Scan, Sort, extent
from dnnjit.ir.binding import unflat
from dnnjit.ir.index import ONE, ZERO, Guard, Index, Subscript, Var, below, guard, subscripts
from dnnjit.ir.positions import as_index, is_never_negative
from dnnjit.ir.scalar import Expr, Op, Read
from dnnjit.ir.value import Value
from dnnjit.operations.lowering import Lowering

Coords: TypeAlias = Sequence[Index]
Reader: TypeAlias = Callable[[Coords, DataType], Expr]
_Item = TypeVar("_Item")

_MOST_STEPS = 12  # of arithmetic that is followed back, to see if an index is only a position


def with_item(items: Sequence[_Item], axis: int, item: _Item) -> tuple[_Item, ...]:
    return (*items[:axis], item, *items[axis + 1 :])


def _defined(node: Lowering, expr: Expr) -> Expr:
    if isinstance(expr, Read) and (definition := node.definition(expr.value)) is not None:
        return scalar.substitute([definition], dict(zip(expr.value.axes, expr.coords)))[0]
    return expr


def _unwidened(expr: Expr) -> Expr:
    is_conversion = isinstance(expr, Op) and expr.name == "convert"
    return expr.args[0] if is_conversion and expr.dtype.holds(expr.args[0].dtype) else expr


def _as_position(node: Lowering, expr: Expr, count: Index, from_end: bool) -> Index | None:
    """An index that needs no memory, such as a range, if it is sure to lie inside its axis."""
    for _ in range(_MOST_STEPS):
        (expr,) = scalar.rewrite([expr], lambda x: _defined(node, x))
        if len(scalar.walk([expr])) > 4 * _MOST_STEPS:
            return None
    if (index := as_index(expr)) is None:
        return None
    index = index + count if from_end and index.hi < 0 else index
    return index if is_never_negative(index) and is_never_negative(below(index, count)) else None


def _bounds(x: Value, coords: Coords) -> Guard:
    return tuple(condition for at, dim in zip(coords, x.dims) for condition in (at, below(at, dim)))


def stored(indices: Value, coords: Coords, count: Index, from_end: bool = False) -> Subscript:
    return Subscript(indices, indices.offset(coords), count, _bounds(indices, coords), from_end)


def subscript(node: Lowering, indices: Value, at: Coords, count: Index, from_end: bool = False) -> Index:
    """The element of `indices` at broadcast coordinates, as an index into an axis of `count`. See `inside`."""
    element = node.read(indices, at, indices.dtype)
    if (position := _as_position(node, element, count, from_end)) is not None:
        return position
    if not isinstance(element, Read):  # a number, which must be in memory to be checked
        node.define(number := Value.temporary(indices.dtype, [ONE]), lambda _: element)
        return stored(number, [ZERO], count, from_end).index
    bounds = _bounds(indices, element.coords)
    # A view of indices is not worth storing.
    while isinstance(earlier := _unwidened(_defined(node, element)), Read) and earlier is not element:
        element = earlier
    return Subscript(element.value, element.value.offset(element.coords), count, bounds, from_end).index


def inside(coords: Coords) -> Guard:
    """The conditions under which the indices that were looked up for these coordinates are valid."""
    return guard(each.is_valid for each in subscripts(coords))


def picked(node: Lowering, x: Value, coords: Coords, dtype: DataType | None = None) -> Expr:
    """The element at coordinates that were looked up, or 0 if one is out of range."""
    element = node.read(x, coords, dtype)
    return scalar.where(inside(coords), element, scalar.zero(element.dtype))


def sort(node: Lowering, rows: Axes, over: Axes, key: Expr, count: Index) -> tuple[Value, Value]:
    """Gives the sort anchor's results, as [rows..., count]. Those who read them look them up."""
    keys, place = Value.temporary(key.dtype, [axis.extent for axis in rows + over]), Var("place", count)
    node.define(keys, lambda at: scalar.substitute([key], dict(zip(rows + over, at)))[0])
    anchor = Sort(rows, place, over, (scalar.read(keys, [axis.index for axis in rows + over]),))
    origins, ties = (Value.temporary(DataType.INT32, [axis.extent for axis in anchor.axes]) for _ in range(2))
    part = Part(anchor, tuple(axis.index for axis in anchor.axes))
    node.add_stage([origins, ties], part, reason="a sort is a kernel of its own", is_closed=True)
    return origins, ties


def scatter(
    node: Lowering,
    y: Value,
    old: Reader,
    points: Axes,
    along: Axes,
    coords: Coords,
    new: Expr,
    *,
    adds: bool,
) -> None:
    """Make y `old`, except that at each of `points`, `new` replaces the element at `coords` or is added to it.

    Only points that differ `along` some axes can meet. They are sorted by where they land, and the last of those that
    meet does the work of all, in their original order. So the work grows with the points, whatever the size of y.
    """
    copy = Part(Map(y.axes, (old(y.coords, y.dtype),)), y.coords)
    if extent(along) == 1:
        valid = inside(coords)
        result = scalar.cast(old(coords, new.dtype) + new if adds else new, y.dtype)
        changes = Part(Map(points, (scalar.where(valid, result, scalar.zero(y.dtype)),)), tuple(coords), valid)
    else:
        changes = _in_order(node, y, old, points, along, coords, new, adds)
    # An output may be the very array of the old values. Work that joined would go through all of them.
    node.add_stage([y], copy, changes, reason="a scatter starts a kernel", is_closed=y.role is Role.OUTPUT)


def _in_order(
    node: Lowering,
    y: Value,
    old: Reader,
    points: Axes,
    along: Axes,
    coords: Coords,
    new: Expr,
    adds: bool,
) -> Part:
    key, count, others = ZERO, extent(along), tuple(axis for axis in points if axis not in along)
    for at, dim in zip(coords, y.dims):
        if not at.vars.isdisjoint(along):
            key = key * (dim + 1) + at  # an index that is out of range is the first past its axis
    rows, slot, step = tuple(axis for axis in others if axis in key.vars), Var("slot", count), Var("step", count)
    origins, ties = sort(node, rows, along, scalar.index_value(key, _key_type(key)), count)
    row = [axis.index for axis in rows]
    length = stored(ties, [*row, slot.index], count + 1)

    def point(place: Index) -> tuple[dict[Var, Index], Guard]:
        origin = stored(origins, [*row, place], count)
        return dict(unflat(along, origin.index)), (origin.is_valid,)

    last, is_known = point(slot.index)
    place = tuple(at.substitute(last) for at in coords)
    valid, axes = guard([length.index - 1, *is_known, *inside(place)]), (*others, slot)
    if not adds:
        result = scalar.cast(scalar.substitute([new], last)[0], y.dtype)
        return Part(Map(axes, (scalar.where(valid, result, scalar.zero(y.dtype)),)), place, valid)
    each, is_known = point(slot.index - length.index + 1 + step.index)
    nothing = scalar.zero(new.dtype)
    (term,) = scalar.substitute([new], each)
    operands = scalar.where(is_known, term, nothing), scalar.where(valid, old(place, new.dtype), nothing)
    return Part(Scan(axes, step, length.index, operands, y.dtype), place, valid)


def _key_type(key: Index) -> DataType:
    return DataType.INT32 if key.hi < 2**31 else DataType.INT64
