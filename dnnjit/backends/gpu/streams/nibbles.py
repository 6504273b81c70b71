"""Streaming 4-bit weights. A lane sums its run of bare codes, and applies the zero point and the scale to that sum."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from dnnjit.backends.gpu.scope import Scope
from dnnjit.backends.gpu.states import States
from dnnjit.ir import scalar
from dnnjit.ir.anchors import Contract
from dnnjit.ir.binding import flat
from dnnjit.ir.index import Index, Var
from dnnjit.ir.nibbles import Nibbles, nibbles
from dnnjit.ir.quantised import Parts, is_quantised
from dnnjit.ir.scalar import FLOAT, Expr

WORD = 8  # codes in a register


@dataclass(frozen=True)
class Coded:
    parts: Parts
    codes: Nibbles
    block: int
    depth: Var

    @staticmethod
    def of(anchor: Contract) -> Coded | None:
        if anchor.accumulator is not FLOAT or len(anchor.operands) > 2 or not is_quantised(anchor.operands[1]):
            return None
        (depth,), parts = anchor.over, Parts.of(anchor.operands[1])
        codes, block = nibbles(parts.code, depth), parts.block(depth)
        is_whole = block >= WORD and depth.extent.multiple_of % WORD == 0 and not parts.guard
        return Coded(parts, codes, block, depth) if codes and is_whole else None

    def add_run(
        self,
        scope: Scope,
        states: States,
        run: int,
        operand: Callable[[int, Index, Expr | None], Expr],
        loaded: Callable[[list[Expr], tuple[Var, ...]], list[Expr]],
    ) -> None:
        """`operand` gives one of the two, or a part of it, at a k of the run."""
        (column, row), parts, codes = states.axes, self.parts, self.codes
        pair, half, word = Var("pair", run // 2), Var("half", 2), Var("word", run // codes.per_word)
        a = operand(0, pair.index * 2 + (1 - half.index if codes.is_high_first else half.index), None)
        (words,) = scalar.substitute([codes.word], {codes.words: self.depth.index // codes.per_word})
        shared = [operand(1, Index.of(0), x or scalar.zero(FLOAT)) for x in (parts.zero, parts.scale, parts.offset)]
        wanted = [scalar.cast(a, FLOAT), operand(1, word.index * codes.per_word, words), *shared]
        a, words, zero, scale, offset = loaded(wanted, (row, pair, half, column, word))

        values, sums = scope.fresh("a_values"), scope.fresh("a_sums")
        scope.lines.append(f"float {values}[{row.extent.const}][{run}], {sums}[{row.extent.const}];")
        with scope.unrolled(row) as line:
            own = f"{values}[{line.index(row.index)}]"
            with line.unrolled(pair, half) as body:
                (text,) = body.values([a])
                body.lines.append(f"{own}[{body.index(flat((pair, half)))}] = {text};")
            line.lines.append(f"{sums}[{line.index(row.index)}] = sum_of({own});")

        dot, total = scalar.register("dot", FLOAT), scalar.register("a_sum", FLOAT)
        # A signed code is read with its top bit flipped, which adds 8.
        excess = [zero] * bool(parts.zero) + [scalar.const(8, FLOAT)] * (codes.dtype.least == -8)
        term = dot - sum(excess[1:], excess[0]) * total if excess else dot
        term = term * scale if parts.scale else term
        term = term + offset * total if parts.offset else term
        with scope.unrolled(column) as each:
            packed = each.declare("auto", "codes", f"bit_cast<Vec<u32, {run // WORD}>>({each.vector(words, (word,))})")
            with each.unrolled(row) as body:
                at, name = body.index(row.index), body.fresh("dot")
                body.lines.append(f"const float {name} = dot_{codes.dtype.value}({packed}, {values}[{at}]);")
                body.hold(dot, name)
                body.hold(total, sums, [row.index])
                (text,) = body.values([term])
                body.lines.append(f"{states.at(body)}.value += {text};")
