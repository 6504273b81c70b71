"""Running several axes from one flat position, which is how every schedule lays a loop over a kernel."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from dnnjit.ir import scalar
from dnnjit.ir.anchors import Axes, Store, extent
from dnnjit.ir.index import ONE, ZERO, Guard, Index, Var, below, guard, total
from dnnjit.ir.scalar import Expr


def flat(axes: Sequence[Var]) -> Index:
    """A point's position when the axes are counted through in order."""
    return total(axis.index * extent(axes[at + 1 :]) for at, axis in enumerate(axes))


def unflat(axes: Sequence[Var], position: Index) -> Iterator[tuple[Var, Index]]:
    """Each axis with its value at a position that `flat` gave. The outermost needs no remainder."""
    for at, axis in enumerate(axes):
        above = position // extent(axes[at + 1 :])
        yield axis, above % axis.extent if extent(axes[:at]) != 1 else above


def points(axes: Sequence[Var]) -> list[dict[Var, Index]]:
    """Every point of some static axes, the last changing fastest."""
    ranges = (range(axis.extent.const) for axis in axes)
    return [dict(zip(axes, map(Index.of, point))) for point in itertools.product(*ranges)]


def runs(axes: Sequence[Var], indices: Iterable[Index]) -> list[Axes]:
    """Coalesce axes: a *run* is neighbours that every index treats as one long axis. Axes of one element go."""
    indices = list(indices)

    def continues(outer: Var, inner: Var) -> bool:
        for index in indices:
            step, inner_step = index.stride(outer), index.stride(inner)
            if step is None or inner_step is None or step != inner_step * inner.extent:
                return False
        return True

    grouped: list[Axes] = []
    for axis in axes:
        if axis.extent == 1:
            continue
        if grouped and continues(grouped[-1][-1], axis):
            grouped[-1] += (axis,)
        else:
            grouped.append((axis,))
    return grouped


@dataclass(frozen=True)
class Binding:
    """`axes`, the outermost first, take the mixed-radix digits of `position`, as in `numpy.unravel_index`.

    Unless `exact`, the position may run past their end.
    """

    axes: Axes
    position: Index
    exact: bool = False

    @property
    def guard(self) -> Guard:
        return () if self.exact else guard([below(self.position, extent(self.axes))])

    def apply(self, index: Index) -> Index:
        if index.vars.isdisjoint(self.axes):
            return index
        # Merging first keeps a contiguous offset free of divisions, which is what lets accesses be wide.
        values: dict[Var, Index] = {}
        inner_extent = ONE
        grouped = runs(self.axes, [index])
        for run in reversed(grouped):
            digit = self.position // inner_extent
            values |= dict.fromkeys(run, ZERO)
            values[run[-1]] = digit if run is grouped[0] else digit % extent(run)
            inner_extent *= extent(run)
        return index.substitute(values)


def tiled(axes: Sequence[Var], position: Index, period: int) -> Binding:
    """A binding whose position stops at the first multiple of `period` that covers the axes."""
    return Binding(tuple(axes), position, extent(axes).multiple_of % period == 0)


def _applied(index: Index, bindings: Sequence[Binding]) -> Index:
    for binding in bindings:
        index = binding.apply(index)
    return index


def in_range(bindings: Sequence[Binding]) -> Guard:
    """The conditions under which every binding is in range."""
    return guard(condition for binding in bindings for condition in binding.guard)


def bind(exprs: Sequence[Expr], bindings: Sequence[Binding]) -> list[Expr]:
    """Bind expressions. Past the end of a binding their values mean nothing, but their loads are safe."""
    risky = [(binding.axes, conditions) for binding in bindings if (conditions := binding.guard)]

    def protected(expr: Expr) -> Expr:
        if not isinstance(expr, scalar.Load):
            return expr
        added = [c for axes, conditions in risky if not expr.offset.vars.isdisjoint(axes) for c in conditions]
        return scalar.load(expr.value, expr.offset, (*expr.guard, *added))

    return scalar.reindex(scalar.rewrite(exprs, protected), lambda index: _applied(index, bindings))


def bind_stores(stores: Sequence[Store], bindings: Sequence[Binding]) -> tuple[Store, ...]:
    conditions = in_range(bindings)
    return tuple(
        Store(
            store.value,
            _applied(store.offset, bindings),
            expr,
            guard([*(_applied(condition, bindings) for condition in store.guard), *conditions]),
        )
        for store, expr in zip(stores, bind([store.expr for store in stores], bindings))
    )
