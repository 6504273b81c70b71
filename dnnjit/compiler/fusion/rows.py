"""Merging neighbouring maps and reductions over the same rows into one kernel of several passes.

Each is rewritten over a row and a column. They can merge if each loads what another stores at the very offset of that
store, for then a row needs nothing from any other. The loads become the stored expressions.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from dnnjit._spec import Role
from dnnjit.compiler.fusion.costs import FULL, MAX_NODES, MAX_READS, Costs
from dnnjit.compiler.fusion.groups import looked_up
from dnnjit.compiler.fusion.kernels import Fused
from dnnjit.ir import rows, scalar
from dnnjit.ir.anchors import Axes, Kernel, Map, Reduce, Reduction, Rows, Store, extent, with_exprs, with_results
from dnnjit.ir.binding import Binding, bind, bind_stores
from dnnjit.ir.index import Index, Var
from dnnjit.ir.scalar import Expr
from dnnjit.ir.value import Value

_REACH = 12  # kernels to either side of a reduction, which keeps the work in step with the graph
_MAX_REDUCTIONS = 6
_MAX_TERMS = 600
_STRIDED = "its rows are not contiguous in memory, so one kernel would not read them faster"
_OUT_OF_STEP = "it does not follow the rows of the reduction before it"

_Place = tuple[Value, Index]


def _places(exprs: Sequence[Expr], stores: Sequence[Store]) -> list[_Place]:
    return [*((x.value, x.offset) for x in scalar.loads(exprs)), *((x.value, x.offset) for x in stores)]


class _Member(NamedTuple):
    """A kernel over the row and the column. One with a reduction along the row or the column has stores after it."""

    point_stores: Sequence[Store] = ()
    row_stores: Sequence[Store] = ()
    column_stores: Sequence[Store] = ()
    along_row: Sequence[Reduction] = ()
    along_column: Sequence[Reduction] = ()
    segment_stores: Sequence[Store] = ()  # at the first point of each

    @property
    def stores(self) -> list[Store]:
        return [*self.point_stores, *self.row_stores, *self.column_stores, *self.segment_stores]

    @property
    def exprs(self) -> list[Expr]:
        operands = (x for each in (*self.along_row, *self.along_column) for x in each.operands)
        return [*operands, *(store.expr for store in self.stores)]

    @property
    def places(self) -> list[_Place]:
        return _places(self.exprs, self.stores)


def with_row_kernels(fused: Sequence[Fused], costs: Costs) -> list[Fused]:
    work, tried, at = list(fused), set[int](), 0
    readers = Counter(value for each in work for value in _reads(each))
    writers = Counter(value for each in work for value in _writes(each))
    while at < len(work):
        if isinstance(work[at].kernel.anchor, Reduce) and id(work[at].kernel) not in tried:
            tried.add(id(work[at].kernel))
            start = max(at - _REACH, 0)
            window = work[start : at + _REACH]
            work[start : at + _REACH] = _Merger(window, at - start, readers, writers, costs).merged()
            at = start
        else:
            at += 1
    return work


def _reads(work: Fused) -> set[Value]:
    return {value for kernel in work.kernel.in_turn for value in kernel.reads}


def _writes(work: Fused) -> set[Value]:
    return {value for kernel in work.kernel.in_turn for value in kernel.writes}


def _orders(kernel: Kernel, axes: Axes) -> list[Axes]:
    """The axes as each of the largest tensors lays them out."""
    offsets = [offset for _, offset in _places(kernel.exprs, kernel.input_stores + kernel.stores)]
    long = [axis for axis in axes if axis.extent != 1]
    whole = [offset for offset in offsets if offset.vars.issuperset(long)]
    orders = (tuple(sorted(long, key=lambda axis: -offset.mean_stride(axis))) for offset in whole)
    return list(dict.fromkeys([*orders, tuple(long)]))


class _Merger:
    """Gathers the kernels around a reduction, the seed, which gives the rows."""

    def __init__(
        self, window: list[Fused], seed: int, readers: Counter[Value], writers: Counter[Value], costs: Costs
    ) -> None:
        self._window, self._seed, self._readers, self._writers, self._costs = window, seed, readers, writers, costs
        anchor = window[seed].kernel.anchor
        assert isinstance(anchor, Reduce)
        self._row, self._column = Var("row", extent(anchor.axes)), Var("column", extent(anchor.over))
        self._members: dict[int, _Member] = {}

    def merged(self) -> list[Fused]:
        window, seed, costs = self._window, self._seed, self._costs
        followers = [at for at in range(seed + 1, len(window)) if self._is_whole(at) and self._follows(at, seed)]
        if not followers or self._column.extent == 1:
            return window
        first = next(filter(self._is_contiguous, self._forms(seed)), None)
        if refused := costs.of_rows(self._row.extent.hint, self._column.extent.hint) if first else _STRIDED:
            return self._explained(dict.fromkeys(followers, refused))
        assert first
        self._members[seed] = first
        refusals = {at: self._add(at) for at in (*range(seed + 1, len(window)), *reversed(range(seed)))}
        window = self._explained({at: refusals[at] for at in followers if refusals[at]})
        if not self._members.keys() & followers:
            return window
        later = self._dependants(self._members.keys())
        members = [window[at] for at in sorted(self._members)]
        inside = Counter(value for each in members for value in _reads(each))
        kernel = self._kernel({value for value in inside if inside[value] == self._readers[value]})
        made = Fused(kernel, tuple(sorted({node for each in members for node in each.nodes})), members[0].reason)
        self._readers.subtract(inside)
        self._readers.update(_reads(made))
        last = max(self._members)
        before = [window[at] for at in range(last) if at not in later]
        return [*before, made, *(window[at] for at in range(len(window)) if self._runs_after(at, later, last))]

    def _runs_after(self, at: int, dependants: set[int], last: int) -> bool:
        return at not in self._members and (at in dependants or at > last)

    def _explained(self, refusals: dict[int, str]) -> list[Fused]:
        return [
            replace(each, reason=f"{each.reason}; {why}") if (why := refusals.get(at, "")) not in each.reason else each
            for at, each in enumerate(self._window)
        ]

    def _is_whole(self, at: int) -> bool:
        anchor = self._window[at].kernel.anchor
        axes = anchor.axes + anchor.over if isinstance(anchor, Reduce) else anchor.axes
        return isinstance(anchor, Map | Reduce) and extent(axes) == self._row.extent * self._column.extent

    def _follows(self, at: int, earlier: int) -> bool:
        return not _reads(self._window[at]).isdisjoint(_writes(self._window[earlier]))

    def _dependants(self, of: Collection[int]) -> set[int]:
        """These, and all that must run after any of them."""
        found: set[int] = set()
        written: set[Value] = set()
        for at, each in enumerate(self._window):
            if at in of or not written.isdisjoint(_reads(each)):
                found.add(at)
                written |= _writes(each)
        return found

    def _add(self, at: int) -> str:
        """Make a kernel a member, or say why it cannot be one."""
        if not isinstance(self._window[at].kernel.anchor, Map | Reduce):
            return _OUT_OF_STEP
        shared = {place for each in self._members.values() for place in each.places if self._is_telling(place)}
        if not any(value in self._window[at].kernel.reads + self._window[at].kernel.writes for value, _ in shared):
            return _OUT_OF_STEP
        members = {*self._members, at}
        if not members.isdisjoint(self._dependants(self._dependants(members) - members)):
            return "other work must come between it and the reduction before it"
        segmented = [each for each, member in self._members.items() if member.segment_stores]
        if isinstance(self._window[at].kernel.anchor, Reduce) and at in self._dependants(segmented):
            return _OUT_OF_STEP
        refused = _OUT_OF_STEP
        for form in self._forms(at):
            if shared.intersection(form.places) and _are_in_step([*self._members.values(), form]):
                refused = self._lack_of_room(at, form) if self._is_contiguous(form) else _STRIDED
            if not refused:
                self._members[at] = form
                break
        return refused

    def _is_telling(self, place: _Place) -> bool:
        """Whether two kernels that both touch it have the same rows."""
        return self._row in place[1].vars or self._row.extent == 1

    def _lack_of_room(self, at: int, form: _Member) -> str:
        members = [*self._members.values(), form]
        terms = scalar.walk(x for each in members for x in each.exprs)
        is_full = (
            len({node for each in (*self._members, at) for node in self._window[each].nodes}) > MAX_NODES
            or len({value for each in members for value, _ in each.places}) > 2 * MAX_READS
            or sum(len(each.along_row) + len(each.along_column) for each in members) > _MAX_REDUCTIONS
            or len(terms) > _MAX_TERMS
        )
        return FULL if is_full else ""

    def _is_contiguous(self, member: _Member) -> bool:
        """The finish kernel, which makes the stores of columns, has a schedule of its own."""
        held = {(x.value, x.offset) for each in (*self._members.values(), member) for x in each.segment_stores}
        member = member._replace(column_stores=())
        indices = set(scalar.indices(member.exprs)) - {offset for _, offset in held}
        is_linear = all(index.stride(self._column) is not None for index in indices)
        return is_linear and all(offset.stride(self._column) in (0, 1) for _, offset in set(member.places) - held)

    def _forms(self, at: int) -> Iterator[_Member]:
        """The ways to write a kernel over the row and the column."""
        kernel, row, column = self._window[at].kernel, self._row, self._column
        anchor = kernel.anchor
        if any(store.guard or self._writers[store.value] > 1 for store in kernel.stores + kernel.input_stores):
            return
        if isinstance(anchor, Map):
            for axes in _orders(kernel, anchor.axes):
                if extent(axes) == row.extent:
                    yield _Member(row_stores=bind_stores(kernel.stores, [Binding(axes, row.index, True)]))
                elif extent(axes) == row.extent * column.extent:
                    yield _Member(point_stores=bind_stores(kernel.stores, self._points(axes)))
        elif isinstance(anchor, Reduce):
            results = tuple(scalar.register(f"result{at}_{n}", x.dtype) for n, x in enumerate(anchor.results))
            finished = with_results(kernel.stores, dict(zip(anchor.results, results)))
            for order in _orders(kernel, anchor.axes + anchor.over):
                kept, over = (tuple(axis for axis in order if axis in side) for side in (anchor.axes, anchor.over))
                for outer, inner in ((row, column), (column, row)):
                    if (extent(kept), extent(over)) == (outer.extent, inner.extent):
                        bindings = [Binding(kept, outer.index, True), Binding(over, inner.index, True)]
                        reductions = [Reduction(anchor.combiner, tuple(bind(anchor.operands, bindings)), results)]
                        points, stores = bind_stores(kernel.input_stores, bindings), bind_stores(finished, bindings)
                        if outer is row:
                            yield _Member(points, row_stores=stores, along_row=reductions)
                        elif at != self._seed:
                            yield _Member(points, column_stores=stores, along_column=reductions)
                segment, is_whole = extent(over).value or 0, extent(kept + over) == row.extent * column.extent
                if at > self._seed and is_whole and self._costs.takes_segments(segment, column.extent.value or 0):
                    bindings = self._points(kept + over)
                    reduction = Reduction(anchor.combiner, tuple(bind(anchor.operands, bindings)), results, segment)
                    firsts = [replace(x, guard=(-(column.index % segment),)) for x in bind_stores(finished, bindings)]
                    points = bind_stores(kernel.input_stores, bindings)
                    yield _Member(points, along_row=[reduction], segment_stores=firsts)

    def _points(self, axes: Axes) -> list[Binding]:
        row, column = self._row, self._column
        for cut in range(len(axes)):
            if extent(axes[cut:]) == column.extent:
                return [Binding(axes[:cut], row.index, True), Binding(axes[cut:], column.index, True)]
        return [Binding(axes, row.index * column.extent + column.index, True)]

    def _kernel(self, private: set[Value]) -> Kernel:
        """`private` are the values that no other kernel reads."""
        whole = _joined([self._members[at] for at in sorted(self._members)])
        private -= {load.value for load in scalar.loads(store.expr for store in whole.column_stores)}

        def needed(stores: Sequence[Store]) -> tuple[Store, ...]:
            return tuple(x for x in stores if x.value.role is Role.OUTPUT or x.value not in private)

        row, column, statistics = self._row, self._column, None
        row_stores, point_stores = needed(whole.row_stores), needed(whole.point_stores)
        exprs = [store.expr for store in row_stores + point_stores]
        if whole.along_column:
            used = scalar.walk(store.expr for store in whole.column_stores)
            combiner, operands, results, _ = rows.pruned(rows.together(whole.along_column), used)
            anchor = Reduce((column,), (row,), combiner, operands)
            statistics = Kernel(anchor, tuple(with_results(whole.column_stores, dict(zip(results, anchor.results)))))
            exprs += operands
        reductions: list[Reduction] = []
        for each in reversed(whole.along_row):
            reductions.insert(0, rows.pruned(each, scalar.walk(exprs)))
            exprs += reductions[0].operands
        return Kernel(
            Rows(row, column, tuple(each for each in reductions if each.results)), row_stores, point_stores, statistics
        )


def _are_in_step(members: Sequence[_Member]) -> bool:
    """Whether each load of what a member stores finds it at hand. Columns are not, until every row is done."""
    stored = {store.value for each in members for store in each.stores}
    at_hand = {(store.value, store.offset) for each in members for store in each._replace(column_stores=()).stores}
    columns = {store.value for each in members for store in each.column_stores}
    for each in members:
        if not stored.isdisjoint(looked_up(each.exprs)):
            return False
        if any(load.value in columns for load in scalar.loads(store.expr for store in each.column_stores)):
            return False
        loads = scalar.loads(each._replace(column_stores=()).exprs)
        if any(load.value in stored and (load.value, load.offset) not in at_hand for load in loads):
            return False
    return True


def _joined(members: Sequence[_Member]) -> _Member:
    """One that does the work of all, taking what they store from registers. A repeated reduction is done once."""
    stored: dict[Value, Expr] = {}
    twins: dict[Expr, Expr] = {}
    known: dict[object, Reduction] = {}
    points: list[Store] = []
    per_row: list[Store] = []
    along_column: list[Reduction] = []

    def forwarded(expr: Expr) -> Expr:
        if isinstance(expr, scalar.Load) and expr.value in stored:
            return scalar.where(expr.guard, stored[expr.value], scalar.zero(expr.dtype))
        return twins.get(expr, expr)

    def changed(exprs: Sequence[Expr]) -> list[Expr]:
        return scalar.rewrite(exprs, forwarded)

    for member in members:
        along_column += [each._replace(operands=tuple(changed(each.operands))) for each in member.along_column]
        for each in member.along_row:
            each = each._replace(operands=tuple(changed(each.operands)))
            twin = known.setdefault((rows.formula(each.combiner), each.operands, each.segment), each)
            twins |= zip(each.results, twin.results)
        points += with_exprs([*member.point_stores, *member.segment_stores], changed)
        per_row += with_exprs(member.row_stores, changed)
        stored |= {store.value: store.expr for store in points + per_row}
    column_stores = [store for member in members for store in member.column_stores]
    return _Member(points, per_row, column_stores, list(known.values()), along_column)
