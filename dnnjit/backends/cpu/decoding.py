"""Turning a matrix's codes into vectors of floats, in registers, where they are contiguous along the depth.

Lanes take neighbouring *words*, and each of a word's codes gives a vector of its own, so a *step* comes out with its
depth shuffled. What is the same for a *block* of the depth, such as a scale, is a *parameter*, and is worked out first.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import Any, NamedTuple

from dnnjit._dtypes import DataType
from dnnjit.backends.cpu.source import Source, tile
from dnnjit.backends.cpu.statements import Statements
from dnnjit.backends.cpu.sweeps import Domain, add_sweep
from dnnjit.backends.cpu.tables import tabulated
from dnnjit.ir import scalar
from dnnjit.ir.anchors import Axes, Store, extent
from dnnjit.ir.binding import Binding, bind
from dnnjit.ir.index import Index, Var, below, guard
from dnnjit.ir.quantised import Parts, block_of, bytes_an_element, is_op, is_quantised
from dnnjit.ir.ranges import Ranges
from dnnjit.ir.scalar import FLOAT, Expr
from dnnjit.ir.value import Value

_LEAST_BLOCK = 16
_LONGEST_STEP = 128


class Terms(NamedTuple):
    """What turns a step's sum over bare codes into that over weights."""

    zero: Expr | None
    scale: Expr
    offset: Expr | None


@dataclass(frozen=True)
class Decoder:
    expr: Expr
    depth: Var
    main: scalar.Load  # of the words
    codes: int  # in a word
    block: int
    parameters: tuple[Expr, ...]
    terms: Terms | None = None  # if `expr` is the bare code

    @staticmethod
    def of(operand: Expr, over: Axes, bare_lanes: int = 0) -> Decoder | None:
        """With `bare_lanes`, it gives bare codes if a step of such vectors lies within a block."""
        if len(over) != 1 or over[0].extent.value is None or not is_quantised(operand):
            return None
        (depth,), parts = over, Parts.of(operand)
        expr = parts.whole
        if parts.scale:
            is_fixed = not parts.zero or isinstance(parts.zero, scalar.Const)
            rest = [] if is_fixed or not parts.zero else [-parts.zero * parts.scale]
            rest += [parts.offset] if parts.offset else []
            expr = (parts.unscaled if is_fixed else parts.code) * parts.scale
            expr = parts.masked(expr + sum(rest[1:], rest[0]) if rest else expr)
        loads = scalar.loads([expr])
        words = max(loads, key=lambda load: load.value.nbytes.hint).value
        found = ((count, _shared_word(expr, words, depth, count)) for count in (1, 2, 4, 8, 16))
        codes, main = next((pair for pair in found if pair[1]), (0, None))
        if not main:
            return None
        blocks = [block_of([load], depth) for load in loads if load.value is not main.value]
        block = min((size for size in blocks if size >= _LEAST_BLOCK), default=_LONGEST_STEP)
        terms = None
        if parts.scale and not parts.guard and 0 < bare_lanes * codes <= block <= parts.block(depth):
            expr, zero = _without_excess(parts.code, parts.zero)
            terms = Terms(zero, parts.scale, parts.offset)
        shared = {x for x in scalar.walk([expr]) if block_of([x], depth) >= block}
        roots = [arg for x in scalar.walk([expr]) if x not in shared for arg in x.args if arg in shared]
        roots += filter(None, terms or ())
        parameters = [x for x in dict.fromkeys(roots) if scalar.loads([x]) and x.dtype is not DataType.BOOLEAN]
        return Decoder(expr, depth, main, codes, block, tuple(parameters), terms)

    def step(self, lanes: int) -> int:
        return max(lanes * self.codes, min(self.block, _LONGEST_STEP))

    def add_to(self, source: Source, batch: Axes, cols: Axes, count: int) -> dict[str, Any]:
        """Add what templates/cpu/decoding.h needs, for `count` columns at a time, and give its variables."""
        step, length = self.step(source.lanes), self.depth.extent.const
        block = Var("block", -(-length // self.block))
        tiles = [tile(x.dtype) for x in self.parameters]
        each = scalar.substitute(self.parameters, {self.depth: block.index * self.block})
        stores = [Store(value, block.index, x) for value, x in zip(tiles, each)]
        add_sweep(source, "read_parameters", Domain(batch, cols, (block,), source.lanes), stores, tiles)
        self._add_step(source, "decode", batch, cols, count, Var("step", max(2, length // step), 1).index)
        if length % step:
            self._add_step(source, "decode_last", batch, cols, count, Index.of(length // step))

        bindings = [_counted("batch", batch), _counted("col", cols)]
        (start,) = scalar.loads(bind(scalar.substitute([self.main], {self.depth: Index.of(0)}), bindings))
        head = "INLINE const char* find_codes(const u64* arguments, i64 batch, i64 col)"
        source.add_function(head, [f"return (const char*)({source.name(start.value)} + {source.index(start.offset)});"])
        nbytes = step * bytes_an_element(self.main, (self.depth,))
        pitch = block.extent.const + 2 * source.lanes
        return {"decoder": self, "decoded_step": step, "step_bytes": int(nbytes), "parameter_pitch": pitch}

    def _add_step(self, source: Source, name: str, batch: Axes, cols: Axes, count: int, step: Index) -> None:
        """A function that calls `use(vector, column, weights, terms...)` for each of a step's."""
        lanes, length, lane = source.lanes, self.step(source.lanes), Var("lane", source.lanes, 1)
        tiles = [[tile(x.dtype) for x in self.parameters] for _ in range(count)]
        names = {x: f"parameters[{n}].of{at}" for n, own in enumerate(tiles) for at, x in enumerate(own)}
        places = [[_counted("batch", batch), _counted(f"cols[{n}]", cols)] for n in range(count)]
        statements = Statements(source, lane, names)
        for vector, n in itertools.product(range(length // lanes), range(count)):
            k = step * length + (vector // self.codes * lanes + lane.index) * self.codes + vector % self.codes
            inside = guard([] if step.vars else [below(k, self.depth.extent)])
            held = {x: scalar.load(own, self.depth.index // self.block) for x, own in zip(self.parameters, tiles[n])}
            (bound,) = bind([scalar.replaced(self.expr, held)], [*places[n], Binding((self.depth,), k, not inside)])
            bound = tabulated(scalar.rewrite([bound], Ranges().simplified)[0], lane, source)
            terms = [scalar.replaced(x or scalar.zero(FLOAT), held) for x in self.terms or ()]
            terms = bind(terms, [*places[n], Binding((self.depth,), step * length, True)])
            texts = statements.compute([scalar.where(inside, bound, scalar.zero(FLOAT)), *terms])
            statements.lines[1].append(f"use({vector}, {n}, {', '.join(texts)});")
        given = "const u64* arguments, i64 batch, const i64* cols, const P* parameters, i64 step, Use use"
        head = f"template <class P, class Use> INLINE void {name}({given})"
        source.add_function(head, statements.lines[0] + statements.lines[1])


def _without_excess(code: Expr, zero: Expr | None) -> tuple[Expr, Expr | None]:
    """A signed field is read as an unsigned one less a constant, which may as well join the zero point."""
    inner = code.args[0] if is_op(code, "convert") else code
    if is_op(inner, "sub") and isinstance(inner.args[1], scalar.Const) and Ranges().fits(inner, -128, 127):
        field, excess = (scalar.cast(x, FLOAT) for x in inner.args)
        if Ranges().fits(inner.args[0], 0, 255) and inner.dtype.bits >= 32:
            return field, zero + excess if zero else excess
    return code, zero


def _counted(name: str, axes: Axes) -> Binding:
    return Binding(axes, Var(name, extent(axes)).index, True)


def _shared_word(expr: Expr, words: Value, depth: Var, count: int) -> scalar.Load | None:
    """The element that each `count` neighbours along the depth come from, if it follows that of those before."""
    word = Var("word", depth.extent.ceil_div(count))
    placed = [scalar.substitute([expr], {depth: word.index * count + at})[0] for at in range(count)]
    loads = [load for load in scalar.loads(placed) if load.value is words]
    if len(loads) > 1 or loads[0].offset.stride(word) != 1 or loads[0].guard:
        return None
    return scalar.loads(scalar.substitute(loads, {word: depth.index // count}))[0]
