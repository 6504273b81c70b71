"""Turning a matrix's codes into vectors of floats, in registers, where they are contiguous along the depth.

Lanes take neighbouring *words*, and each of a word's codes gives a vector of its own, so a *step* comes out with its
depth shuffled. What is the same for a *block* of the depth, such as a scale, is a *parameter*, and is worked out first.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from dnnjit._dtypes import DataType
from dnnjit.backends.cpu.source import Source, tile
from dnnjit.backends.cpu.statements import Statements
from dnnjit.backends.cpu.sweeps import Domain, add_sweep
from dnnjit.backends.cpu.tables import tabulated
from dnnjit.ir import scalar
from dnnjit.ir.anchors import Axes, Store, extent
from dnnjit.ir.binding import Binding, bind
from dnnjit.ir.index import Index, Var, below
from dnnjit.ir.quantised import Parts, block_of, is_quantised
from dnnjit.ir.scalar import FLOAT, Expr
from dnnjit.ir.value import Value

_LEAST_BLOCK = 16
_LONGEST_STEP = 128


@dataclass(frozen=True)
class Decoder:
    expr: Expr
    depth: Var
    main: scalar.Load  # of the words
    codes: int  # in a word
    block: int
    parameters: tuple[Expr, ...]

    @staticmethod
    def of(operand: Expr, over: Axes) -> Decoder | None:
        if len(over) != 1 or over[0].extent.value is None or not is_quantised(operand):
            return None
        (depth,), parts = over, Parts.of(operand)
        expr = parts.whole
        if parts.scale and (parts.zero or parts.offset):  # as one multiply-add
            rest = (parts.offset or scalar.zero(FLOAT)) - (parts.zero * parts.scale if parts.zero else 0)
            expr = parts.masked(parts.code * parts.scale + rest)
        loads = scalar.loads([expr])
        main = max(loads, key=lambda load: load.value.nbytes.hint)
        if not (codes := next((count for count in (1, 2, 4, 8, 16) if _shares_words(expr, main, depth, count)), 0)):
            return None
        blocks = [block_of([load], depth) for load in loads if load.value is not main.value]
        block = min((size for size in blocks if size >= _LEAST_BLOCK), default=_LONGEST_STEP)
        shared = {x for x in scalar.walk([expr]) if block_of([x], depth) >= block}
        roots = (arg for x in scalar.walk([expr]) if x not in shared for arg in x.args if arg in shared)
        parameters = [x for x in dict.fromkeys(roots) if scalar.loads([x]) and x.dtype is not DataType.BOOLEAN]
        return Decoder(expr, depth, main, codes, block, tuple(parameters))

    def step(self, lanes: int) -> int:
        return max(lanes * self.codes, min(self.block, _LONGEST_STEP))

    def add_to(self, source: Source, batch: Axes, cols: Axes, count: int) -> dict[str, Any]:
        """Add what templates/cpu/decoding.h needs, for `count` columns at a time, and give its variables."""
        step, length = self.step(source.lanes), self.depth.extent.const
        block = Var("block", -(-length // self.block))
        pitch = block.extent.const + 2 * source.lanes
        tiles = [tile(x.dtype) for x in self.parameters]
        domain = Domain(batch, cols, (block,), source.lanes)
        each = scalar.substitute(self.parameters, {self.depth: block.index * self.block})
        add_sweep(source, "read_parameters", domain, list(map(Store, tiles, [block.index] * len(tiles), each)), tiles)

        names = {value: f"parameters[{{n}}].of{at}" for at, value in enumerate(tiles)}
        held = {x: scalar.load(value, self.depth.index // self.block) for x, value in zip(self.parameters, tiles)}
        expr = scalar.replaced(self.expr, held)
        self._add_step(source, "decode", expr, batch, cols, count, names, Var("step", max(1, length // step), 1).index)
        if length % step:
            self._add_step(source, "decode_last", expr, batch, cols, count, names, Index.of(length // step))

        bindings = [
            Binding(axes, Var(name, extent(axes)).index, True) for name, axes in (("batch", batch), ("col", cols))
        ]
        (start,) = scalar.loads(bind(scalar.substitute([self.main], {self.depth: Index.of(0)}), bindings))
        head = "INLINE const char* find_codes(const u64* arguments, i64 batch, i64 col)"
        source.add_function(head, [f"return (const char*)({source.name(start.value)} + {source.index(start.offset)});"])
        nbytes = step // self.codes * self.main.dtype.itemsize
        return {"decoder": self, "decoded_step": step, "step_bytes": nbytes, "parameter_pitch": pitch}

    def _add_step(
        self,
        source: Source,
        name: str,
        expr: Expr,
        batch: Axes,
        cols: Axes,
        count: int,
        tiles: dict[Value, str],
        step: Index,
    ) -> None:
        lanes, length = source.lanes, self.step(source.lanes)
        lane, own = Var("lane", lanes, 1), [{value: tile(value.dtype) for value in tiles} for _ in range(count)]
        names = {copy: tiles[value].format(n=n) for n, copies in enumerate(own) for value, copy in copies.items()}
        statements, place = Statements(source, lane, names), Binding(batch, Var("batch", extent(batch)).index, True)
        for vector in range(length // lanes):
            k = step * length + (vector // self.codes * lanes + lane.index) * self.codes + vector % self.codes
            inside = [below(k, self.depth.extent)] * (name != "decode")
            for n, copies in enumerate(own):
                moved = {x: scalar.load(copies[x.value], x.offset) for x in scalar.loads([expr]) if x.value in copies}
                bindings = [place, Binding(cols, Var(f"cols[{n}]", extent(cols)).index, True)]
                (bound,) = bind([scalar.replaced(expr, moved)], [*bindings, Binding((self.depth,), k, not inside)])
                (text,) = statements.compute([scalar.where(inside, tabulated(bound, lane, source), scalar.zero(FLOAT))])
                statements.lines[1].append(f"use({vector}, {n}, {text});")
        given = "const u64* arguments, i64 batch, const i64* cols, const P* parameters, i64 step, Use use"
        source.add_function(
            f"template <class P, class Use> INLINE void {name}({given})", statements.lines[0] + statements.lines[1]
        )


def _shares_words(expr: Expr, main: scalar.Load, depth: Var, count: int) -> bool:
    """Whether each `count` neighbours along the depth come from one element, which follows that of those before."""
    word = Var("word", depth.extent.ceil_div(count))
    placed = [scalar.substitute([expr], {depth: word.index * count + at})[0] for at in range(count)]
    loads = [load for load in scalar.loads(placed) if load.value is main.value]
    return len(loads) == 1 and loads[0].offset.stride(word) == 1 and not loads[0].guard
