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
from dnnjit.ir.combiners import Combiner
from dnnjit.ir.index import ZERO, Index, Var, below
from dnnjit.ir.scalar import Expr
from dnnjit.ir.value import Value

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
    reduction: Reduction | None
    prefetches: Sequence[Prefetch]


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

    def __init__(self, source: Source, lane: Var, tiles: Mapping[Value, str], variables: Mapping[Value, str]) -> None:
        super().__init__(source, lane, tiles)
        self._variables = variables

    def write(self, stores: Sequence[Store], depth: int) -> None:
        super().write(with_exprs(stores, lambda exprs: scalar.rewrite(exprs, _as_instruction)), depth)

    def _load(self, load: scalar.Load) -> str:
        return self._variables.get(load.value) or super()._load(load)

    def _store(self, store: Store) -> str:
        if store.value in self._variables:
            return f"{self._variables[store.value]} = {self._known[store.expr][0]};"
        return super()._store(store)

    def _operation(self, name: str, dtype: DataType, operand: DataType, args: Sequence[str]) -> str:
        if name in ("evens", "odds", "greater", "lesser"):
            return f"{name}({', '.join(args)})"
        return super()._operation(name, dtype, operand, args)


def _parameters(tiles: Mapping[Value, str]) -> str:
    return "".join(f", {value.dtype.cpu}* {name}" for value, name in tiles.items())


def add_pass(source: Source, name: str, anchor: Rows, work: Pass, tiles: Sequence[Value]) -> None:
    """Add `name(arguments, begin, end, tiles..., states...)`, which leaves a vector of each state for each row."""
    identity = work.reduction.combiner.identity if work.reduction else ()
    states = {tile(x.dtype): f"state{at}" for at, x in enumerate(identity)}
    named = {value: f"tile{at}" for at, value in enumerate(tiles)}
    loops = _Loops(source, anchor, work, named, states)
    loops.statements.write([Store(state, ZERO, x) for state, x in zip(states, identity)], _ROW)
    inner = loops.lines()
    lines = [
        "for (i64 row = begin; row < end; ++row) {",
        *(f"Vec<{value.dtype.cpu}> {state};" for value, state in states.items()),
        *loops.statements.leave(_ROW),
        *inner,
        *(f"store(all_{state} + (row - begin) * L, {state});" for state in states.values()),
        "}",
    ]
    parameters = _parameters(named) + _parameters({value: f"all_{state}" for value, state in states.items()})
    head = f"static inline void {name}(const u64* arguments, i64 begin, i64 end{parameters})"
    source.add_function(head, [*loops.statements.leave(0), *lines])


class _Loops:
    """Along one row: several vectors at a time, then single ones, and then what does not fill one."""

    def __init__(
        self, source: Source, anchor: Rows, work: Pass, tiles: Mapping[Value, str], states: Mapping[Value, str]
    ) -> None:
        self._source, self._anchor, self._work, self._states = source, anchor, work, list(states)
        self._row = Binding((anchor.row,), Var("row", anchor.row.extent, _ROW).index, True)
        self._column = Var("column", anchor.column.extent, _COLUMN)
        self._lane = Var("lane", source.lanes, _COLUMN)
        self.statements = _Statements(source, self._lane, tiles, states)

    def lines(self) -> list[str]:
        work, lanes, length = self._work, self._source.lanes, self._column.extent
        exprs = [*(work.reduction.operands if work.reduction else ()), *(store.expr for store in work.stores)]
        unroll = max(1, int(min(4, _UNROLLED_NODES // len(scalar.walk(exprs)), min(length.hi, 4 * lanes) // lanes)))
        lines, left, end = ["i64 column = 0;"], length, self._source.index(length)
        for count in dict.fromkeys([unroll, 1]):
            if left.hi >= lanes:
                body = [*(self._prefetches(count) if count == unroll else ()), *self._body(count)]
                lines += [f"for (; column + {count} * L <= {end}; column += {count} * L) {{", *body, "}"]
                left = length % (count * lanes)
        if left != 0:
            self.statements.live = "live"
            lines += [f"if (column < {end}) {{", f"const Mask live = first({end} - column);", *self._body(1), "}"]
        return lines

    def _prefetches(self, vectors: int) -> list[str]:
        lines = []
        for value, start, shares in self._work.prefetches:
            at = self._row.apply(start) + self._column.index * shares // _SHARES
            for ahead in range(0, vectors * self._source.lanes * shares // _SHARES, _LINE // value.dtype.itemsize):
                lines.append(f"prefetch({self._source.name(value)} + {self._source.index(at + ahead)});")
        return lines

    def _body(self, vectors: int) -> list[str]:
        positions = [self._column.index + self._lane.index + ahead * self._source.lanes for ahead in range(vectors)]
        bound = [[self._row, Binding((self._anchor.column,), position, True)] for position in positions]
        stores = [store for bindings in bound for store in bind_stores(self._work.stores, bindings)]
        if reduction := self._work.reduction:
            combiner = reduction.combiner
            terms = combiner.merge_all([tuple(bind(reduction.operands, bindings)) for bindings in bound])
            if self.statements.live:
                inside = [below(positions[0], self._column.extent)]
                terms = tuple(scalar.where(inside, *pair) for pair in zip(terms, combiner.identity))
            merged = combiner.merge(tuple(scalar.load(state, ZERO) for state in self._states), terms)
            stores += [Store(state, ZERO, expr) for state, expr in zip(self._states, merged)]
        self.statements.write(stores, _COLUMN)
        return self.statements.leave(_COLUMN)


def add_lane_merge(source: Source, name: str, combiner: Combiner) -> None:
    """Add `name(count, states...)`, which turns so many vectors into one that has a lane for each, by halving."""
    pair, lane = Var("pair", source.lanes, 1), Var("lane", source.lanes, 1)
    states = {tile(x.dtype): f"state{at}" for at, x in enumerate(combiner.identity)}
    places = [(pair.index * 2 + side) * source.lanes + lane.index for side in (0, 1)]
    evens, odds = (
        tuple(scalar.Op(state.dtype, tuple(scalar.load(state, at) for at in places), half) for state in states)
        for half in ("evens", "odds")
    )
    statements, place = _Statements(source, lane, states, {}), pair.index * source.lanes + lane.index
    statements.write([Store(state, place, expr) for state, expr in zip(states, combiner.merge(evens, odds))], 1)
    loops = ["for (int width = L; width > 1; width /= 2) {", "count = (count + 1) / 2;"]
    loops += ["for (i64 pair = 0; pair < count; ++pair) {", *statements.leave(1), "}", "}"]
    source.add_function(f"static inline void {name}(i64 count{_parameters(states)})", [*statements.leave(0), *loops])
