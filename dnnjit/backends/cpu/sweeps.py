"""The one loop nest of CPU kernels: work at every point of a range of rows and a range of columns.

Vectors run along the columns. Inner loops move only the innermost run of axes (see `binding.runs`), so that
offsets and masks are linear in the lane. Maps, reductions, packers and epilogues are all sweeps.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from dnnjit._dtypes import DataType
from dnnjit.backends.cpu.axes import Accesses
from dnnjit.backends.cpu.source import Source, tile
from dnnjit.backends.cpu.statements import Statements
from dnnjit.ir import scalar
from dnnjit.ir.anchors import Axes, Store, extent, with_exprs, with_results
from dnnjit.ir.binding import Binding, bind, bind_stores, flat
from dnnjit.ir.combiners import Combiner
from dnnjit.ir.index import Guard, Index, IndexLike, Var, guard, subscripts
from dnnjit.ir.quantised import is_code, is_op
from dnnjit.ir.scalar import Expr
from dnnjit.ir.value import Value


@dataclass(frozen=True)
class Domain:
    batch: Axes
    rows: Axes
    cols: Axes
    col_multiple: int = 1  # every range of columns starts at a multiple of this, and ends at one or at the last
    rows_together: int = 1  # in the innermost loop, so that they share loads

    def position(self, pitch: IndexLike) -> Index:
        """Where a point lies in a tile whose pointer has been moved back by the tile's own first position."""
        return flat(self.rows) * pitch + flat(self.cols)


@dataclass(frozen=True)
class Merge:
    """Running states in tiles. Along columns, each row has a state for every lane."""

    combiner: Combiner
    operands: tuple[Expr, ...]
    states: tuple[Value, ...]
    along_cols: bool
    unroll: int


def add_sweep(
    source: Source,
    name: str,
    domain: Domain,
    stores: Sequence[Store],
    tiles: Sequence[Value] = (),
    merge: Merge | None = None,
) -> None:
    """Add `name(arguments, batch, row_begin, row_end, col_begin, col_end, tiles...)`."""
    tile_names = {value: f"tile{at}" for at, value in enumerate(tiles)}
    parameters = "".join(f", {value.dtype.cpu}* {label}" for value, label in tile_names.items())
    ranges = "i64 batch, i64 row_begin, i64 row_end, i64 col_begin, i64 col_end"
    lines = _Nest(source, domain, stores, tile_names, merge).lines()
    source.add_function(f"static inline void {name}(const u64* arguments, {ranges}{parameters})", lines)


def add_reader(source: Source, name: str, domain: Domain, expr: Expr, pitch: IndexLike) -> None:
    """Add a sweep that fills a tile with an expression's values."""
    destination = tile(expr.dtype)
    add_sweep(source, name, domain, [Store(destination, domain.position(pitch), expr)], [destination])


def add_writer(
    source: Source, name: str, domain: Domain, stores: Sequence[Store], dtype: DataType, pitch: int, count: int = 1
) -> None:
    """Add a sweep that takes a tile of each of a product's results through an epilogue."""
    tiles, at = [tile(dtype) for _ in range(count)], domain.position(pitch)
    loaded = {scalar.register(f"state{number}", dtype): scalar.load(each, at) for number, each in enumerate(tiles)}
    add_sweep(source, name, domain, with_results(stores, loaded), tiles)


class _Side:
    """Rows or columns: the innermost run of axes, and those outside it."""

    def __init__(self, name: str, axes: Axes, accesses: Accesses) -> None:
        self.name, self.run = name, accesses.innermost(axes)
        self.outside = tuple(axis for axis in axes if axis not in self.run)
        self.length = extent(self.run)

    def place(self, outer_depth: int, inner_depth: int) -> None:
        self.outer = Var(f"{self.name}_outer", extent(self.outside), outer_depth)
        self.inner = Var(self.name, self.length, inner_depth)

    def bindings(self, ahead: IndexLike, multiple: int = 1) -> list[Binding]:
        start = self.inner.index // multiple * multiple
        return [Binding(self.outside, self.outer.index, True), Binding(self.run, start + ahead, True)]

    def outer_loop(self, index: Callable[[IndexLike], str]) -> list[str]:
        name, length = self.name, index(self.length)
        if self.outer.extent == 1:
            return ["{", f"const i64 {name}_from = {name}_begin, {name}_to = {name}_end;"]
        start = f"{name}_outer * {length}"
        return [
            f"for (i64 {name}_outer = quotient({name}_begin, {length}); {start} < {name}_end; ++{name}_outer) {{",
            f"const i64 {name}_from = max({name}_begin - {start}, 0), {name}_to = min({name}_end - {start}, {length});",
        ]


class _Nest:
    def __init__(
        self, source: Source, domain: Domain, stores: Sequence[Store], tiles: dict[Value, str], merge: Merge | None
    ) -> None:
        self._source, self._domain, self._stores, self._merge = source, domain, stores, merge
        accesses = Accesses.of(merge.operands if merge else (), stores)
        self._rows, self._cols = _Side("row", domain.rows, accesses), _Side("col", domain.cols, accesses)
        # Masks cost more than strided memory does, so those that change with the column are kept for all the rows.
        terms = scalar.walk([*(merge.operands if merge else ()), *(store.expr for store in stores)])
        masks = (c for x in (*terms, *stores) for c in getattr(x, "guard", ()) if not c.vars.isdisjoint(self._cols.run))
        masks_vary = any(not subscripts([c]) or c.vars.isdisjoint(self._rows.run) for c in masks)
        is_short = self._cols.length.hi <= source.lanes
        self._cols_outside = (masks_vary or is_short) and not (merge and merge.along_cols)
        self._cols.place(1, 2 if self._cols_outside else 4)
        self._rows.place(*((3, 4) if self._cols_outside else (2, 3)))
        self._batch = Var("batch", extent(domain.batch))
        self._lane = Var("lane", source.lanes, self._cols.inner.depth)
        self._statements = Statements(source, self._lane, tiles)
        self._is_whole = self._cols.length.multiple_of % source.lanes == 0 and domain.col_multiple % source.lanes == 0
        # Saying where vectors start shows which lanes share a word of codes, or a scale.
        is_aligned = self._is_whole or (not self._cols.outside and domain.col_multiple % source.lanes == 0)
        has_codes = any(is_op(x, "dequantise") or (isinstance(x, scalar.Load) and is_code(x.dtype)) for x in terms)
        is_shared = any(x.offset.stride(axis) is None for x in scalar.loads(terms) for axis in self._cols.run)
        are_grouped = any(x.offset.rounding(axis) for x in scalar.loads(terms) for axis in self._cols.run)
        self._multiple = source.lanes if is_aligned and has_codes and is_shared and not are_grouped else 1

    def lines(self) -> list[str]:
        index, leave = self._source.index, self._statements.leave
        if self._cols_outside:
            inner = self._row_loops(lambda count, known: self._work([(ahead, 0) for ahead in range(count)], known))
            inner = [*self._rows.outer_loop(index), *leave(3), *inner, "}"]
            inner = [*self._col_loop(), *leave(2), *inner, "}"]
        else:
            inner = self._row_loops(lambda count, _: self._col_loops(count))
            inner = [*self._rows.outer_loop(index), *leave(2), *inner, "}"]
        inner = [*self._cols.outer_loop(index), *leave(1), *inner, "}"]
        return [*leave(0), *inner]

    def _row_loops(self, body: Callable[[int, Guard], list[str]]) -> list[str]:
        def scoped(count: int, known: Guard) -> list[str]:
            inner = body(count, known)
            return [*self._statements.leave(self._rows.inner.depth), *inner]

        unroll = self._merge.unroll if self._merge and not self._merge.along_cols else self._domain.rows_together
        unroll, lines = int(min(unroll, self._rows.length.hi)), ["i64 row = row_from;"]
        for count in dict.fromkeys([unroll, 1]):
            inner = scoped(count, ())
            if unroll == 1 and self._cols_outside and (borders := self._borders()):
                ends = guard(
                    border.substitute({self._lane: Index.of(lane)})
                    for border in borders
                    for lane in (0, self._source.lanes - 1)
                )
                inside = " | ".join(map(self._source.index, ends)) or "0"
                inner = [f"if (({inside}) >= 0) {{", *scoped(count, borders), "continue;", "}", *inner]
            lines += [f"for (; row + {count} <= row_to; row += {count}) {{", *inner, "}"]
        return lines

    def _borders(self) -> Guard:
        """The conditions that change with both the row and the lane. Most rows pass them, and need no mask for them."""
        exprs = bind([store.expr for store in self._stores], self._bindings(0, 0))
        found = (condition for expr in scalar.walk(exprs) for condition in getattr(expr, "guard", ()))
        both = {self._rows.inner, self._lane}
        return guard(c for c in found if both <= c.vars and c.stride(self._lane) is not None)

    def _col_loop(self, start: str = "i64 col = col_from") -> list[str]:
        live = [] if self._is_whole else ["const Mask live = first(col_to - col);"]
        return [f"for ({start}; col < col_to; col += L) {{", *live]

    def _col_loops(self, rows: int) -> list[str]:
        lines, lanes = ["i64 col = col_from;"], self._source.lanes
        unroll = int(min(self._merge.unroll * lanes, self._cols.length.hi)) // lanes if self._merge else 0
        if self._merge and self._merge.along_cols and unroll > 1:
            inner = self._work([(0, ahead * lanes) for ahead in range(unroll)], is_whole=True)
            lines += [f"for (; col + {unroll} * L <= col_to; col += {unroll} * L) {{", *inner, "}"]
        return [*lines, *self._col_loop(""), *self._work([(ahead, 0) for ahead in range(rows)]), "}"]

    def _bindings(self, row: int, col: int) -> list[Binding]:
        batch = Binding(self._domain.batch, self._batch.index, True)
        return [batch, *self._rows.bindings(row), *self._cols.bindings(self._lane.index + col, self._multiple)]

    def _work(self, points: Sequence[tuple[int, int]], known: Guard = (), is_whole: bool = False) -> list[str]:
        """The innermost loop's lines, for points some rows and columns ahead of the current one, if `known` holds."""
        bound = [self._bindings(*point) for point in points]
        stores = [store for bindings in bound for store in bind_stores(self._stores, bindings)]
        if known:
            stores = with_exprs(stores, lambda exprs: scalar.assuming(exprs, known))
        if merge := self._merge:
            kept = flat(self._domain.rows) * self._source.lanes + self._lane.index
            at = kept if merge.along_cols else flat(self._domain.cols)
            for binding in bound[0]:
                at = binding.apply(at)
            news = merge.combiner.merge_all([tuple(bind(merge.operands, bindings)) for bindings in bound])
            merged = merge.combiner.merge(tuple(scalar.load(state, at) for state in merge.states), news)
            stores += [Store(state, at, expr) for state, expr in zip(merge.states, merged)]
        self._statements.live = "" if is_whole or self._is_whole else "live"
        self._statements.write(with_exprs(stores, lambda exprs: scalar.rewrite(exprs, self._shuffled)), 4)
        return self._statements.leave(4)

    def _shuffled(self, expr: Expr) -> Expr:
        """Where each group of lanes reads one of its own elements, as in a small-group convolution, load them all."""
        if not (isinstance(expr, scalar.Load) and (rounding := expr.offset.rounding(self._lane))):
            return expr
        position, group = rounding
        chosen = expr.offset.const % group
        start = expr.offset - position // group * group - chosen
        # With all of these aligned, a group lies wholly inside its vector, its mask and its tensor.
        aligned = (start, expr.value.span, self._cols.length, self._domain.col_multiple, self._source.lanes)
        if position != self._cols.inner.index + self._lane.index or any(Index.of(n) % group != 0 for n in aligned):
            return expr
        if any(self._lane in condition.vars for condition in expr.guard):
            return expr
        whole = scalar.load(expr.value, start + position, expr.guard)
        return scalar.Op(expr.dtype, (whole,), f"spread<{group}, {chosen}>")
