"""A row kernel's tasks, and the steps that each takes on a *block* of rows.

A pass leaves each row a vector of states. Merging the lanes of all the block's rows at once gives a lane for each row,
so the work between passes is done for all of them in one vector, and no row waits for its own results.
"""

from __future__ import annotations

from collections.abc import Sequence

from dnnjit._dtypes import DataType
from dnnjit.backends.cpu.reductions import emit_reduce
from dnnjit.backends.cpu.rows.passes import ROWS_TOGETHER, Pass, add_lane_merge, add_pass, prefetches, streamed
from dnnjit.backends.cpu.source import Source, round_up, tile
from dnnjit.backends.cpu.sweeps import Domain, add_sweep
from dnnjit.backends.cpu.targets import CpuTarget
from dnnjit.backends.launch import Launch, Purpose
from dnnjit.ir import rewrites, rows, scalar
from dnnjit.ir.anchors import Kernel, Reduce, Reduction, Rows, Store, with_exprs, with_results
from dnnjit.ir.index import Index, Var
from dnnjit.ir.scalar import Expr
from dnnjit.ir.value import Value

_BLOCK_POINTS = 2048
_TASK_POINTS = 2**15
_CACHED_LENGTH = 2**18  # a longer row would not stay near the core


def emit_rows(kernel: Kernel, target: CpuTarget) -> list[Launch]:
    anchor = kernel.anchor
    assert isinstance(anchor, Rows)
    source, count, length = Source(target, kernel.writes), anchor.row.extent, anchor.column.extent
    source.headers.add("lanes.h")
    fewest = ROWS_TOGETHER if kernel.statistics else 1
    block = max(fewest, min(_BLOCK_POINTS // length.hint, source.lanes))
    # Tasks are the same for any number of threads, and so is the order in which columns are summed.
    least = max(1, min(64, count.hint // 32)) if kernel.statistics else 1
    if length.value:
        share = Index.of(round_up(max(_TASK_POINTS // length.const, least), block))
    else:
        share = Index.of(_TASK_POINTS) // length + least
    tasks = (count + share - 1) // share
    partials, finish = _start_columns(source, kernel.statistics, tasks) if kernel.statistics else ((), [])

    is_cached = length.lo <= _CACHED_LENGTH
    work, pitch = rows.work_of(kernel, is_cached), length.ceil_div(source.lanes) * source.lanes
    carrying = rows.carrying(work, anchor, pitch) if is_cached else work
    forms = [carrying, work] if length.hi > _CACHED_LENGTH and any(carrying.carried) else [carrying]
    launch = source.launch(
        "rows",
        tasks,
        f"rows: {len(work.passes) + bool(work.last_exprs)} passes, {source.lanes} lanes",
        count=count,
        length=length,
        share=share,
        block=block if length.value else f"min(max({_BLOCK_POINTS} / {source.index(length)}, {fewest}), L)",
        cached_length=_CACHED_LENGTH,
        streams=bool(streamed(anchor, work, source.lanes)),
        has_columns=bool(partials),
        forms=[_Steps(source, kernel, form, block, pitch, partials) for form in forms],
    )
    return [launch, *finish]


def _start_columns(source: Source, statistics: Kernel, tasks: Index) -> tuple[Sequence[Value], list[Launch]]:
    """Each task merges its rows into partial results of its own. Gives those, and the launch that finishes them."""
    anchor, task = statistics.anchor, Var("task", tasks)
    assert isinstance(anchor, Reduce)
    stores, finishing = rewrites.split_reduction(statistics, anchor.axes, task)
    source.written.update(store.value for store in stores)
    cleared = with_exprs(stores, lambda _: list(anchor.combiner.identity))
    add_sweep(source, "clear_columns", Domain((task,), (), anchor.axes, source.lanes), cleared)
    return [store.value for store in stores], emit_reduce(finishing, source.target, Purpose.FINISH)


class _Steps:
    """Adds a function for each step. `calls` run them on the rows from `begin` to `end`, after `declarations`."""

    def __init__(
        self, source: Source, kernel: Kernel, work: rows.Work, block: int, pitch: Index, partials: Sequence[Value]
    ) -> None:
        assert isinstance(kernel.anchor, Rows)
        self._source, self._anchor = source, kernel.anchor
        self.declarations: list[str] = []
        self.calls: list[str] = []
        self._pointers: dict[Value, str] = {}  # to tiles, moved back by the block's first position
        self._results: dict[Expr, Expr] = {}  # the load that gives each
        capacity = block * pitch.const if pitch.value else (ROWS_TOGETHER if partials else 1) * _CACHED_LENGTH
        for store in (store for stores in work.carried for store in stores):
            name = self._scratch(store.value.dtype, capacity)
            self._pointers[store.value] = f"{name} - begin * {source.index(pitch)}"
        ahead, bypassing = prefetches(self._anchor, work, block), streamed(self._anchor, work, source.lanes)
        for each, kept, wanted in zip(work.passes, work.carried, ahead):
            self._reduce(Pass(kept, wanted, bypassing, along_row=each), each)
        last = Pass(work.point_stores, ahead[-1], bypassing)
        if kernel.statistics:
            assert isinstance(kernel.statistics.anchor, Reduce)
            states = [tile(value.dtype) for value in partials]
            for state, value in zip(states, partials):
                self._pointers[state] = f"{source.name(value)} + task * {source.index(self._anchor.column.extent)}"
            columns = Reduction(kernel.statistics.anchor.combiner, work.column_operands, ())
            last = last._replace(along_column=columns, column_states=states)
        if exprs := self._with_rows_done(last.exprs, work.row_stores):
            self._pass(last.with_exprs(exprs))

    def _scratch(self, dtype: DataType, count: int) -> str:
        name = f"kept{len(self.declarations)}"
        self.declarations.append(f"const auto {name} = {self._source.scratch(dtype, count)};")
        return name

    def _call(self, stem: str, *arguments: str) -> str:
        """Gives the name of the function, which is to be added next."""
        name = f"{stem}{len(self._source.functions)}"
        self.calls.append(f"{name}({', '.join(arguments)});")
        return name

    def _tiles(self, stores: Sequence[Store], operands: Sequence[Expr] = ()) -> dict[Value, str]:
        loads = scalar.loads([*operands, *(store.expr for store in stores)])
        used = [*(load.value for load in loads), *(store.value for store in stores)]
        return {value: self._pointers[value] for value in used if value in self._pointers}

    def _per_row(self, stores: Sequence[Store]) -> None:
        tiles = self._tiles(stores)
        name = self._call("per_row", "arguments, 0, 0, 1, begin, end", *tiles.values())
        add_sweep(self._source, name, Domain((), (), (self._anchor.row,)), stores, list(tiles))

    def _pass(self, work: Pass, states: Sequence[str] = ()) -> None:
        tiles = self._tiles(work.stores, work.exprs) | {state: self._pointers[state] for state in work.column_states}
        name = self._call("pass", "arguments, begin, end", *tiles.values(), *states)
        add_pass(self._source, name, self._anchor, work, list(tiles))

    def _with_rows_done(self, exprs: list[Expr], others: Sequence[Store] = ()) -> list[Expr]:
        """Add a step for what these make of each row's results, and give them in terms of what that step stores."""
        varying, dependent = rows.along(exprs, self._anchor.column), set(self._results)
        for expr in scalar.walk(exprs):
            if expr not in varying and dependent.intersection(expr.args):
                dependent.add(expr)
        stores, row = list(others), self._anchor.row.index
        for expr in rows.outermost(exprs, dependent):
            if expr not in self._results:
                store, kept = rows.keeping(expr, row)
                self._pointers[store.value] = f"{self._scratch(store.value.dtype, self._source.lanes)} - begin"
                stores.append(store)
                exprs = rows.replaced(exprs, expr, kept)
        if stores:
            self._per_row(with_results(stores, self._results))
        return scalar.rewrite(exprs, lambda expr: self._results.get(expr, expr))

    def _reduce(self, work: Pass, reduction: Reduction) -> None:
        states = [self._scratch(result.dtype, self._source.lanes**2) for result in reduction.results]
        self._pass(work.with_exprs(self._with_rows_done(work.exprs)), states)
        add_lane_merge(self._source, self._call("merge_lanes", "end - begin", *states), reduction.combiner)
        for result, name in zip(reduction.results, states):
            self._pointers[value := tile(result.dtype)] = f"{name} - begin"
            self._results[result] = scalar.load(value, self._anchor.row.index)
