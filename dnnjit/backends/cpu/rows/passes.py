"""One pass over a block of rows, with its states in registers, and the merging of their lanes."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from dnnjit._dtypes import DataType
from dnnjit.backends.cpu.source import Source, tile
from dnnjit.backends.cpu.statements import Statements
from dnnjit.ir import rows, scalar
from dnnjit.ir.anchors import Reduction, Rows, Store, with_exprs
from dnnjit.ir.binding import Binding, bind, bind_stores
from dnnjit.ir.combiners import Combiner, State
from dnnjit.ir.index import ZERO, Index, Var, below
from dnnjit.ir.scalar import Expr
from dnnjit.ir.value import Value

ROWS_TOGETHER = 2  # in a pass that merges columns, so that it seldom loads their states
STREAMED_BYTES = 2**25  # a result of this size would leave the cache before it is read
QUICK_LANES = 16  # with fewer, an exponential cannot keep up with memory
_UNROLLED_NODES = 400
_PREFETCHED_LENGTH = 2**15
_SHARES = 8  # of a row, which the passes divide between them to prefetch
_LINE = 64  # bytes
_ROW, _COLUMN = 1, 2  # the depths of their loops


class Prefetch(NamedTuple):
    """While a pass goes along a row, it asks for `shares` of a later one, from the element at `start`."""

    value: Value
    start: Index
    shares: int


class Pass(NamedTuple):
    stores: Sequence[Store]
    prefetches: Sequence[Prefetch]
    streamed: Mapping[Value, Index]  # results that may bypass the cache, each with a stride that must be aligned
    along_row: Reduction | None = None
    along_column: Reduction | None = None
    column_states: Sequence[Value] = ()

    @property
    def exprs(self) -> list[Expr]:
        reduction = self.along_row or self.along_column
        return [*(reduction.operands if reduction else ()), *(store.expr for store in self.stores)]

    def with_exprs(self, exprs: Sequence[Expr]) -> Pass:
        count = len(exprs) - len(self.stores)
        along = (each and each._replace(operands=tuple(exprs[:count])) for each in (self.along_row, self.along_column))
        stores = with_exprs(self.stores, lambda _: list(exprs[count:]))
        return Pass(stores, self.prefetches, self.streamed, next(along), next(along), self.column_states)


def streamed(anchor: Rows, work: rows.Work, lanes: int) -> dict[Value, Index]:
    """The results whose rows are evenly spaced, with that spacing."""
    if lanes < QUICK_LANES and any(map(scalar.is_costly_itself, rows.along(work.after(0), anchor.column))):
        return {}  # The arithmetic is the limit. It hides prefetches, but not a burst of such stores.
    large = (store for store in work.point_stores if store.value.nbytes.hi >= STREAMED_BYTES)
    steps = ((store, store.offset.stride(anchor.row) or ZERO) for store in large)
    return {x.value: step for x, step in steps if x.offset == anchor.row.index * step + anchor.column.index}


def prefetches(anchor: Rows, work: rows.Work, block: int) -> list[list[Prefetch]]:
    """For each pass, its part of the next block, by how long it takes. Memory would otherwise rest during most."""
    row, column = anchor.row, anchor.column
    places = [(x.value, x.offset) for x in scalar.loads(work.after(0))] + [
        (x.value, x.offset) for x in work.point_stores
    ]
    starts = {
        value: offset.substitute({row: row.index + block, column: ZERO})
        for value, offset in places
        if value.dims and offset.stride(column) == 1 and offset.stride(row) not in (None, 0)
        if column.extent.hint <= _PREFETCHED_LENGTH
    }
    costs = [
        sum(8 if scalar.is_costly_itself(x) else 1 for x in rows.along(exprs, column)) + 2 * bool(exprs)
        for exprs in (*(each.operands for each in work.passes), work.last_exprs)
    ]
    ends = [round(_SHARES * sum(costs[:at]) / sum(costs)) for at in range(len(costs) + 1)]
    return [
        [Prefetch(value, at + column.extent * begin // _SHARES, end - begin) for value, at in starts.items()]
        for begin, end in itertools.pairwise(ends)
    ]


def _as_instruction(expr: Expr) -> Expr:
    """The compiler would make four instructions of a maximum that keeps NaN."""
    if isinstance(expr, scalar.Op) and expr.name == "select" and expr.dtype is DataType.FLOAT:
        for name, function in (("greater", scalar.maximum), ("lesser", scalar.minimum)):
            if expr is function(*expr.args[1:]):
                return scalar.Op(expr.dtype, expr.args[1:], name)
    return expr


class _Statements(Statements):
    """Some values are `variables` that hold one vector, and some operations are functions of templates/cpu/lanes.h."""

    def __init__(
        self,
        source: Source,
        lane: Var,
        tiles: Mapping[Value, str],
        variables: Mapping[Value, str],
        streams: Mapping[Value, str],
    ) -> None:
        super().__init__(source, lane, tiles)
        self._variables, self._streams = variables, streams

    def write(self, stores: Sequence[Store], depth: int) -> None:
        super().write(with_exprs(stores, lambda exprs: scalar.rewrite(exprs, _as_instruction)), depth)

    def _load(self, load: scalar.Load) -> str:
        return self._variables.get(load.value) or super()._load(load)

    def _store(self, store: Store) -> str:
        if store.value in self._variables:
            return f"{self._variables[store.value]} = {self._known[store.expr][0]};"
        if store.value in self._streams and not self.live:
            address = f"{self._pointer(store.value)} + {self._at_first_lane(store.offset)}"
            return f"stream({address}, {self._known[store.expr][0]}, {self._streams[store.value]});"
        return super()._store(store)

    def _operation(self, name: str, dtype: DataType, operand: DataType, args: Sequence[str]) -> str:
        if name in ("evens", "odds", "greater", "lesser"):
            return f"{name}({', '.join(args)})"
        return super()._operation(name, dtype, operand, args)


def _parameters(tiles: Mapping[Value, str]) -> str:
    return "".join(f", {value.dtype.cpu}* {name}" for value, name in tiles.items())


def add_pass(source: Source, name: str, anchor: Rows, work: Pass, tiles: Sequence[Value]) -> None:
    """Add `name(arguments, begin, end, tiles..., states...)`, which leaves a vector of each state for each row."""
    identity = work.along_row.combiner.identity if work.along_row else ()
    states = {tile(x.dtype): f"state{at}" for at, x in enumerate(identity)}
    named = {value: f"tile{at}" for at, value in enumerate(tiles)}
    loops, lines = _Loops(source, anchor, work, named, states), ["i64 row = begin;"]
    for count in (ROWS_TOGETHER, 1) if work.along_column else (1,):
        loops.statements.write([Store(state, ZERO, x) for state, x in zip(states, identity)], _ROW)
        inner = loops.lines(count)
        lines += [
            f"for (; row + {count} <= end; row += {count}) {{",
            *(f"Vec<{value.dtype.cpu}> {state};" for value, state in states.items()),
            *loops.statements.leave(_ROW),
            *inner,
            *(f"store(all_{state} + (row - begin) * L, {state});" for state in states.values()),
            "}",
        ]
    parameters = _parameters(named) + _parameters({value: f"all_{state}" for value, state in states.items()})
    head = f"static inline void {name}(const u64* arguments, i64 begin, i64 end{parameters})"
    source.add_function(head, [*loops.declarations, *loops.statements.leave(0), *lines])


class _Loops:
    """Along a row, or a few: several vectors at a time, then single ones, and then what does not fill one."""

    def __init__(
        self, source: Source, anchor: Rows, work: Pass, tiles: Mapping[Value, str], states: Mapping[Value, str]
    ) -> None:
        self._source, self._anchor, self._work, self._states = source, anchor, work, list(states)
        self._row = Var("row", anchor.row.extent, _ROW)
        self._column = Var("column", anchor.column.extent, _COLUMN)
        self._lane = Var("lane", source.lanes, _COLUMN)
        self.declarations: list[str] = []
        self._streams: dict[Value, str] = {}
        for value, multiple in work.streamed.items():
            name = source.name(value)
            self._streams[value] = f"streams_{name}"
            test = f"is_aligned({name}, {source.index(multiple)}) && {source.index(value.nbytes)} >= {STREAMED_BYTES}"
            self.declarations.append(f"const bool streams_{name} = {test};")
        self.statements = _Statements(source, self._lane, tiles, states, self._streams)

    def lines(self, rows: int) -> list[str]:
        lanes, length = self._source.lanes, self._column.extent
        room = min(4, _UNROLLED_NODES // len(scalar.walk(self._work.exprs))) // rows
        unroll = max(1, int(min(room * lanes, length.hi)) // lanes)
        lines, left, end = ["i64 column = 0;"], length, self._source.index(length)
        for count in dict.fromkeys([unroll, 1]):
            if left.hi >= lanes:
                body = [*(self._prefetches(rows, count) if count == unroll else ()), *self._body(rows, count)]
                lines += [f"for (; column + {count} * L <= {end}; column += {count} * L) {{", *body, "}"]
                left = length % (count * lanes)
        if left != 0:
            body = self._body(rows, 1, "live")
            lines += [f"if (column < {end}) {{", f"const Mask live = first({end} - column);", *body, "}"]
        return lines

    def _at_row(self, ahead: int) -> Binding:
        return Binding((self._anchor.row,), self._row.index + ahead, True)

    def _prefetches(self, rows: int, vectors: int) -> list[str]:
        lines = []
        for (value, start, shares), row in itertools.product(self._work.prefetches, range(rows)):
            at = self._at_row(row).apply(start) + self._column.index * shares // _SHARES
            condition = f"if (!{self._streams[value]}) " if value in self._streams else ""
            for ahead in range(0, vectors * self._source.lanes * shares // _SHARES, _LINE // value.dtype.itemsize):
                lines.append(f"{condition}prefetch({self._source.name(value)} + {self._source.index(at + ahead)});")
        return lines

    def _body(self, rows: int, vectors: int, live: str = "") -> list[str]:
        work, position = self._work, self._column.index + self._lane.index
        columns = [Binding((self._anchor.column,), position + at * self._source.lanes, True) for at in range(vectors)]
        points = [[self._at_row(row), column] for row in range(rows) for column in columns]
        stores = [store for point in points for store in bind_stores(work.stores, point)]
        if work.along_row:
            combiner, terms = work.along_row.combiner, _merged(work.along_row, points)
            inside = [below(position, self._column.extent)] if live else []
            terms = tuple(scalar.where(inside, *pair) for pair in zip(terms, combiner.identity))
            stores += _into(combiner, self._states, ZERO, terms)
        for column in columns if work.along_column else ():
            assert work.along_column
            terms = _merged(work.along_column, [point for point in points if column in point])
            stores += _into(work.along_column.combiner, work.column_states, column.position, terms)
        self.statements.live = live
        self.statements.write(stores, _COLUMN)
        return self.statements.leave(_COLUMN)


def _merged(reduction: Reduction, points: Sequence[Sequence[Binding]]) -> State:
    return reduction.combiner.merge_all([tuple(bind(reduction.operands, point)) for point in points])


def _into(combiner: Combiner, states: Sequence[Value], offset: Index, terms: State) -> list[Store]:
    merged = combiner.merge(tuple(scalar.load(state, offset) for state in states), terms)
    return [Store(state, offset, expr) for state, expr in zip(states, merged)]


def add_lane_merge(source: Source, name: str, combiner: Combiner) -> None:
    """Add `name(count, states...)`, which turns so many vectors into one that has a lane for each, by halving."""
    pair, lane = Var("pair", source.lanes, 1), Var("lane", source.lanes, 1)
    states = {tile(x.dtype): f"state{at}" for at, x in enumerate(combiner.identity)}
    places = [(pair.index * 2 + side) * source.lanes + lane.index for side in (0, 1)]
    evens, odds = (
        tuple(scalar.Op(state.dtype, tuple(scalar.load(state, at) for at in places), half) for state in states)
        for half in ("evens", "odds")
    )
    statements, place = _Statements(source, lane, states, {}, {}), pair.index * source.lanes + lane.index
    statements.write([Store(state, place, expr) for state, expr in zip(states, combiner.merge(evens, odds))], 1)
    loops = ["for (int width = L; width > 1; width /= 2) {", "count = (count + 1) / 2;"]
    loops += ["for (i64 pair = 0; pair < count; ++pair) {", *statements.leave(1), "}", "}"]
    source.add_function(f"static inline void {name}(i64 count{_parameters(states)})", [*statements.leave(0), *loops])
