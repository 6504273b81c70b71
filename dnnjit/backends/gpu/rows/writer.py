"""The row kernel's statements. templates/hip/rows.j2 is their frame."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from dnnjit.backends.choice import Choice
from dnnjit.backends.gpu.rows import schedule
from dnnjit.backends.gpu.scope import Scope, array_sizes
from dnnjit.backends.gpu.source import MOST_BLOCKS, Source
from dnnjit.backends.gpu.states import States, guarded
from dnnjit.backends.gpu.sweeps.kernel import emit_finish
from dnnjit.backends.gpu.targets import GpuTarget
from dnnjit.backends.launch import Launch
from dnnjit.ir import rows, scalar
from dnnjit.ir.anchors import Axes, Kernel, Reduce, Reduction, Rows, Store, with_exprs
from dnnjit.ir.binding import Binding, bind, bind_stores, flat
from dnnjit.ir.combiners import Combiner
from dnnjit.ir.index import ZERO, Guard, Index, Var
from dnnjit.ir.rewrites import split_reduction
from dnnjit.ir.scalar import Expr
from dnnjit.ir.value import Value

_Visit = Callable[[Scope, Binding, Axes], None]  # writes the work at each point of some axes, which bind the column


def emit_rows(kernel: Kernel, target: GpuTarget, choice: Choice) -> list[Launch]:
    anchor = kernel.anchor
    assert isinstance(anchor, Rows)
    work = rows.carrying(rows.work_of(kernel, is_row_at_hand=True), anchor)
    if not (plan := schedule.held(anchor, work, target)):
        work = rows.work_of(kernel, is_row_at_hand=False)
        plan = schedule.streamed(anchor, work, target)
    writer = _Writer(kernel, work, plan, target, choice)
    return [writer.launch(), *(emit_finish(writer.finish, target, choice) if writer.finish else [])]


def _masked(operands: Sequence[Expr], combiner: Combiner, conditions: Guard) -> list[Expr]:
    return [scalar.where(conditions, *pair) for pair in zip(operands, combiner.identity)]


class _Writer:
    def __init__(
        self, kernel: Kernel, work: rows.Work, plan: schedule.RowPlan, target: GpuTarget, choice: Choice
    ) -> None:
        assert isinstance(kernel.anchor, Rows)
        self.kept: dict[Value, Expr] = {}  # the registers that stand for what passes carry
        for at, store in enumerate(store for stores in work.carried for store in stores):
            self.kept[store.value] = scalar.register(f"kept{at}", store.expr.dtype)
            work = work.with_replaced(scalar.load(store.value, store.offset), self.kept[store.value])
        self.kernel, self.anchor, self.work, self.plan = kernel, kernel.anchor, work, plan
        self.blocks = (self.anchor.row.extent * plan.team).ceil_div(plan.threads * plan.turns)
        # A grid of several layers has a few blocks too many.
        self.block = Var("block", self.blocks * (2 if self.blocks.hi > MOST_BLOCKS else 1))
        self.partials: Sequence[Store] = ()
        self.finish: Kernel | None = None
        if kernel.statistics:
            split = Var("split", self.blocks)
            stores, self.finish = split_reduction(kernel.statistics, (self.anchor.column,), split)
            self.partials = bind_stores(stores, [Binding((split,), self.block.index, self.blocks.hi <= MOST_BLOCKS)])
        written = [*kernel.writes, *(store.value for store in self.partials)]
        self.source = source = Source(target, choice, [*kernel.exprs, *work.column_operands], written)
        self.teams = Index.of(plan.threads) // plan.team
        self.member = source.variable("member", plan.team, is_counter=True).index
        self.team = source.variable("team", self.teams, is_counter=True).index
        self.turn = source.variable("turn", plan.turns)
        size = source.variable("team_size", plan.threads + 1).index
        self.team_size = plan.team if plan.team.value else size
        self.body = Scope(source)
        self.states: list[States] = []

    def launch(self) -> Launch:
        plan, source, body = self.plan, self.source, self.body
        (self._hold_rows if plan.is_held else self._stream_rows)()
        kind, team = source.type_of(self.block.extent), body.index(plan.team)
        return source.launch(
            "rows", self.blocks, plan.threads, str(plan), index=kind, team=team, states=self.states, body=body
        )

    def _row_scope(self, outer: Scope) -> tuple[Scope, Binding]:
        scope, count = outer.inner(self.turn), self.block.extent * self.plan.turns * self.teams
        row = scope.let(Var("row", count), self._first_row + self.team)
        return scope, Binding((self.anchor.row,), row)

    @property
    def _first_row(self) -> Index:
        """Of the block, in this turn."""
        return (self.block.index * self.plan.turns + self.turn.index) * self.teams

    def _in_turn(self, outer: Scope, scope: Scope) -> None:
        if self.plan.turns == 1:
            outer.lines += scope.lines
        else:
            more = f"turn < {self.plan.turns} && {scope.index(self._first_row)} < {scope.index(self.anchor.row.extent)}"
            _loop(outer, f"int turn = 0; {more}; ++turn", scope)

    def _declare(self, scope: Scope, combiner: Combiner, axes: Axes = ()) -> States:
        states = States(self.source, combiner, axes, self.source.global_name("states"))
        self.states.append(states)
        scope.lines.append(f"{states.kind} {states.array}[{states.count}];")
        return states

    def _clear(self, scope: Scope, states: States) -> None:
        with scope.unrolled(*states.axes) as body:
            body.lines.append(f"{states.at(body)} = {{{', '.join(states.identity)}}};")

    def _conclude(self, scope: Scope, states: States, results: Sequence[Expr], lanes: int = 0) -> None:
        """Give the whole team the row's results, or so many lanes their segment's."""
        is_repeated = str(self.plan.turns > 1 or bool(lanes)).lower()
        with scope.unrolled(*states.axes) as body:
            state = states.at(body)
            body.lines.append(f"{state} = merge_across<1, {is_repeated}>({state}, {lanes or 'team_size'});")
        for result, field in zip(results, states.fields):
            scope.hold(result, states.array, [flat(states.axes)], f".{field}")

    def _store_row(self, scope: Scope, row: Binding) -> None:
        scope.store(guarded(bind_stores(self.work.row_stores, [row]), (-self.member,)))

    def _last_pass(self, row: Binding, columns: States | None, scope: Scope, column: Binding, axes: Axes) -> None:
        stores, count = bind_stores(self.work.point_stores, [row, column]), len(self.work.column_operands)
        operands = bind(self.work.column_operands, [row, column])
        exprs = scope.load([*operands, *(store.expr for store in stores)], axes)
        if columns:
            columns.take_in(scope, _masked(exprs[:count], columns.combiner, row.guard), ())
        if stores:
            scope.store(with_exprs(stores, lambda _: exprs[count:]), axes)

    def _start_columns(self, scope: Scope, axes: Axes) -> States | None:
        if not self.kernel.statistics:
            return None
        anchor = self.kernel.statistics.anchor
        assert isinstance(anchor, Reduce)
        self._clear(scope, columns := self._declare(scope, anchor.combiner, axes))
        return columns

    def _store_columns(self, scope: Scope, columns: States, column: Binding) -> None:
        if self.teams != 1:
            with scope.unrolled(*columns.axes) as body:
                state, team = columns.at(body), self.plan.team.const
                body.lines.append(f"{state} = merge_across<{team}, true>({state}, {self.plan.threads});")
        stores = guarded(bind_stores(self.partials, [column]), (-self.team,))
        columns.store(scope, stores, [store.expr for store in self.partials], columns.axes)

    # The row in registers

    def _hold_rows(self) -> None:
        plan, work = self.plan, self.work
        axes = repeat, element = Var("repeat", plan.repeats), Var("element", plan.width)
        position = (repeat.index * plan.team + self.member) * plan.width + element.index
        column, columns = Binding((self.anchor.column,), position), self._start_columns(self.body, axes)
        scope, row = self._row_scope(self.body)
        # All loads start before any is needed.
        scope.load(bind(work.after(0), [row, column]), axes)
        for each, kept in zip(work.passes, work.carried):
            operands = bind(each.operands, [row, column])
            for store in kept:
                (computed,) = bind([store.expr], [row, column])
                self._keep(scope, computed, self.kept[store.value], axes)
                operands = rows.replaced(operands, computed, self.kept[store.value])
            states = self._declare(scope, each.combiner)
            states.take_in(scope, scope.load(_masked(operands, each.combiner, column.guard), axes), axes, "first")
            self._conclude(scope, states, each.results)
        for each in work.segmented:
            states = self._declare(scope, each.combiner, (repeat,))
            states.take_in(scope, scope.load(bind(each.operands, [row, column]), axes), (element,), "first")
            self._conclude(scope, states, each.results, each.segment // plan.width)
        self._last_pass(row, columns, scope, column, axes)
        self._store_row(scope, row)
        self._in_turn(self.body, scope)
        if columns:
            self._store_columns(self.body, columns, column)

    def _keep(self, scope: Scope, computed: Expr, held: Expr, axes: Axes) -> None:
        (computed,), array = scope.load([computed], axes), scope.fresh("kept")
        indices = [axis.index for axis in axes if axis.extent != 1]
        scope.lines.append(f"{computed.dtype.gpu} {array}{array_sizes(axes)};")
        with scope.unrolled(*axes) as body:
            (text,) = body.values([computed])
            body.lines.append(f"{array}{body.subscripts(indices)} = {text};")
        scope.hold(held, array, indices)

    # The row read again in each pass

    def _stream_rows(self) -> None:
        scope, row = self._row_scope(self.body)
        for each in self.work.passes:
            self._clear(scope, states := self._declare(scope, each.combiner))
            self._sweep(scope, self._head(row), self.plan.repeats, self._taking_in(each, states, row))
            self._conclude(scope, states, each.results)
        if not self.partials:
            self._sweep(scope, self._head(row), self.plan.repeats, functools.partial(self._last_pass, row, None))
        self._store_row(scope, row)
        if self.partials:
            self._stream_columns(scope)
        else:
            self._in_turn(self.body, scope)

    def _taking_in(self, reduction: Reduction, states: States, row: Binding) -> _Visit:
        def visit(scope: Scope, column: Binding, axes: Axes) -> None:
            states.take_in(scope, scope.load(bind(reduction.operands, [row, column]), axes), axes)

        return visit

    def _stream_columns(self, first_passes: Scope) -> None:
        """The rows' results wait in LDS, so that the last pass can go down each column with its state in registers."""
        body, turn = self.body, first_passes.index(self.turn.index)
        saved = [(states, self.source.global_name("saved")) for states in self.states]
        for states, name in saved:
            body.lines.append(f"__shared__ {states.kind} {name}[{self.plan.turns}];")
            first_passes.lines.append(f"if (member == 0) {name}[{turn}] = {states.array}[0];")
        self._in_turn(body, first_passes)
        body.lines.append("__syncthreads();")

        def visit(outer: Scope, column: Binding, axes: Axes) -> None:
            columns, (scope, row) = self._start_columns(outer, axes), self._row_scope(outer)
            assert columns
            for (states, name), each in zip(saved, self.work.passes):
                for result, field in zip(each.results, states.fields):
                    scope.hold(result, name, [self.turn.index], f".{field}")
            self._last_pass(row, columns, scope, column, axes)
            self._in_turn(outer, scope)
            self._store_columns(outer, columns, column)

        self._sweep(body, ZERO, 1, visit)

    def _head(self, row: Binding) -> Index:
        """How many elements come before the first that lies on a boundary of vectors."""
        main = schedule.streams(self.anchor, self.work)[:1]
        start = row.apply(main[0].offset.substitute({self.anchor.column: ZERO})) if main else ZERO
        return start.ceil_div(self.plan.width) * self.plan.width - start if start.lo >= 0 else ZERO

    def _sweep(self, outer: Scope, head: Index, repeats: int, visit: _Visit) -> None:
        """Loops over whole rounds, the vectors that are left, and the elements before and after those."""
        source, length, width, team = self.source, self.anchor.column.extent, self.plan.width, self.team_size
        kind, step, member = source.type_of(length * 2 + 2**16), outer.index(team), outer.index(self.member)
        before, size = outer.named(head, "head"), outer.index(length)
        count = outer.declare(kind, "vectors", f"({size} - {before}) / {width}" if head != 0 else f"{size} / {width}")
        vector = Var(outer.fresh("vector"), length + 1)
        outer.lines.append(f"{kind} {vector.name} = {member};")
        for each in dict.fromkeys([repeats, 1]):
            axes = repeat, element = Var("repeat", each), Var("element", width)
            position = head + (vector.index + repeat.index * team) * width + element.index
            visit(scope := outer.inner(vector), Binding((self.anchor.column,), position, True), axes)
            last = scope.index(vector.index + team * (each - 1))
            _loop(outer, f"; {last} < {count}; {vector.name} += {outer.index(team * each)}", scope)
        if head != 0 or length.multiple_of % width:
            edge, column = (Var(outer.fresh(name), length) for name in ("edge", "column"))
            scope, skipped = outer.inner(column), f"{count} * {width}"
            place = f"{edge.name} + ({edge.name} < {before} ? 0 : {skipped})"
            scope.lines.append(f"const {kind} {column.name} = {place};")
            visit(scope, Binding((self.anchor.column,), column.index, True), ())
            _loop(
                outer, f"{kind} {edge.name} = {member}; {edge.name} < {size} - {skipped}; {edge.name} += {step}", scope
            )


def _loop(outer: Scope, head: str, body: Scope) -> None:
    if body.lines:
        outer.lines.append("#pragma unroll 1")
        outer.nest(f"for ({head})", body.lines)
