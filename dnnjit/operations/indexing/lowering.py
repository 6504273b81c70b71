"""What lowerings do with indices that are data: look them up, and scatter by them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias, TypeVar

from dnnjit._dtypes import DataType
from dnnjit._spec import Role
from dnnjit.ir import scalar
from dnnjit.ir.anchors import Anchor, Axes, Map, Part, Scatter, extent
from dnnjit.ir.index import ONE, ZERO, Guard, Index, Subscript, below, guard, subscripts
from dnnjit.ir.positions import as_index, is_never_negative
from dnnjit.ir.ranges import Ranges
from dnnjit.ir.scalar import Expr, Op, Read
from dnnjit.ir.value import Value
from dnnjit.operations.lowering import Lowering

Coords: TypeAlias = Sequence[Index]
Reader: TypeAlias = Callable[[Coords, DataType], Expr]
_Item = TypeVar("_Item")

_MOST_STEPS = 12  # of arithmetic that is followed back, to see if an index is only a position
_LONGEST_TABLE = 256


def with_item(items: Sequence[_Item], axis: int, item: _Item) -> tuple[_Item, ...]:
    return (*items[:axis], item, *items[axis + 1 :])


def _defined(node: Lowering, expr: Expr) -> Expr:
    if isinstance(expr, Read) and (definition := node.definition(expr.value)) is not None:
        return scalar.substitute([definition], dict(zip(expr.value.axes, expr.coords)))[0]
    return expr


def _unwidened(expr: Expr) -> Expr:
    is_conversion = isinstance(expr, Op) and expr.name == "convert"
    return expr.args[0] if is_conversion and expr.dtype.holds(expr.args[0].dtype) else expr


def _written_out(node: Lowering, expr: Expr, most_terms: int) -> Expr | None:
    for _ in range(_MOST_STEPS):
        before, (expr,) = expr, scalar.rewrite([expr], lambda x: _defined(node, x))
        if len(scalar.walk([expr])) > most_terms:
            return None
        if expr is before:
            break
    return expr


def table_entry(node: Lowering, table: Value, codes: Value, at: Coords) -> Expr | None:
    """An element of a short input, if shifts and masks keep the index inside it. That needs no check and no memory."""
    is_short = len(table.dims) == 1 and table.strides[0] == 1 and table.dims[0].hi <= _LONGEST_TABLE
    if not (is_short and table.role is Role.INPUT and table.storage is table.dtype):
        return None
    code = node.read(codes, at, codes.dtype)
    whole, ranges = _written_out(node, code, 8 * _MOST_STEPS), Ranges()
    if whole is None or not ranges.fits(scalar.rewrite([whole], ranges.simplified)[0], 0, table.dims[0].const - 1):
        return None
    return Op(table.dtype, (scalar.Table(table.dtype, (), table), scalar.cast(code, DataType.INT32)), "entry")


def _as_position(node: Lowering, given: Expr, count: Index, from_end: bool) -> Index | None:
    """An index that needs no memory, such as a range, if it is sure to lie inside its axis."""
    if (expr := _written_out(node, given, 4 * _MOST_STEPS)) is None:
        return None
    if (index := as_index(expr)) is None:
        return None
    index = index + count if from_end and index.hi < 0 else index
    return index if is_never_negative(index) and is_never_negative(below(index, count)) else None


def subscript(node: Lowering, indices: Value, at: Coords, count: Index, from_end: bool = False) -> Index:
    """The element of `indices` at broadcast coordinates, as an index into an axis of `count`. See `inside`."""
    element = node.read(indices, at, indices.dtype)
    if (position := _as_position(node, element, count, from_end)) is not None:
        return position
    if not isinstance(element, Read):  # a number, which must be in memory to be checked
        node.define(number := Value.temporary(indices.dtype, [ONE]), lambda _: element)
        return number.subscript([ZERO], count, from_end).index
    bounds = indices.bounds(element.coords)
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

    Only points that differ `along` some axes can meet.
    """
    valid, key = inside(coords), ZERO
    operands = [
        scalar.where(valid, x, scalar.zero(x.dtype)) for x in (new, *([old(coords, new.dtype)] if adds else []))
    ]
    for at, dim in zip(coords, y.dims):
        if not at.vars.isdisjoint(along):
            key = key * (dim + 1) + at  # an index that is out of range is the first past its axis
    changes: Anchor = Scatter(points, along, key, tuple(operands), y.dtype)
    if extent(along) == 1:
        changes = Map(points, (scalar.cast(operands[1] + operands[0] if adds else operands[0], y.dtype),))
    parts = Part(Map(y.axes, (old(y.coords, y.dtype),)), y.coords), Part(changes, tuple(coords), valid)
    # An output may be the very array of the old values. Work that joined would go through all of them.
    node.add_stage([y], *parts, reason="a scatter starts a kernel", is_closed=y.role is Role.OUTPUT)
