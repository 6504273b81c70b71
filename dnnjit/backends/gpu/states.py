"""Reductions in registers: of a thread, and along a tile. templates/hip/states.j2 spells them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from dnnjit.backends.gpu import access
from dnnjit.backends.gpu.scope import Scope
from dnnjit.backends.gpu.source import Source
from dnnjit.backends.gpu.tiles import Accumulators
from dnnjit.backends.readability import fresh
from dnnjit.ir import scalar
from dnnjit.ir.anchors import Axes, Store, extent, with_results
from dnnjit.ir.binding import flat
from dnnjit.ir.combiners import Combiner
from dnnjit.ir.index import ZERO, Guard, Index, guard
from dnnjit.ir.scalar import Expr


class States:
    """An array with a combiner's state for each point of `axes`."""

    def __init__(self, source: Source, combiner: Combiner, axes: Axes, array: str = "states") -> None:
        self.axes, self.count, self.combiner = axes, extent(axes).const, combiner
        self.array, self.kind = array, array.replace("states", "state").title().replace("_", "")
        self.merges_in_pairs, self.wave = False, source.target.wave
        self.fields: list[str] = []
        for _ in combiner.identity:
            self.fields.append(fresh("value", self.fields))
        self.types = [x.dtype.gpu for x in combiner.identity]
        self.identity = Scope(source).values(combiner.identity)
        self.shuffled = self.fields  # those that differ between lanes
        self.merge = Scope(source)
        self._left, self._right = (self._held(self.merge, name, ()) for name in ("left", "right"))
        self.merged = self.merge.values(combiner.merge(self._left, self._right))

    def _held(self, scope: Scope, name: str, indices: Sequence[Index]) -> tuple[Expr, ...]:
        state = tuple(scalar.register(f"{name}.{f}", x.dtype) for f, x in zip(self.fields, self.combiner.identity))
        for register, field in zip(state, self.fields):
            scope.hold(register, name, indices, f".{field}")
        return state

    def at(self, scope: Scope) -> str:
        """The state of the point of `axes` that the scope is at."""
        return f"{self.array}[{scope.index(flat(self.axes))}]"

    def take_in(self, scope: Scope, operands: Sequence[Expr], over: Axes, how: str = "tree") -> None:
        """Merge the operands at every point of `over`, whose loads are at hand.

        A "tree" merges them with each other first, and "first" does that for states that hold nothing yet. A "chain"
        merges them one by one, so that every product is one fused multiply-add.
        """
        count = 1 if how == "chain" else extent(over).const
        with scope.unrolled(*self.axes, *(over if count == 1 else ())) as body:
            if count == 1:
                new = f"{{{', '.join(body.values(operands))}}}"
            else:
                body.lines.append(f"{self.kind} {(terms := body.fresh('terms'))}[{count}];")
                with body.unrolled(*over) as point:
                    term = ", ".join(point.values(operands))
                    point.lines.append(f"{terms}[{point.index(flat(over))}] = {{{term}}};")
                new, self.merges_in_pairs = f"merge_all<{count}>({terms})", True
            state = self.at(body)
            body.lines.append(f"{state} = {new if how == 'first' else f'merge({state}, {new})'};")

    def store(self, scope: Scope, stores: Sequence[Store], results: Sequence[Expr], axes: Axes) -> None:
        """Stores in terms of `results`, for which the first states stand, one at each point of `axes`."""
        state = self._held(scope, self.array, [flat(axes)])
        scope.store(with_results(stores, dict(zip(results, state))), axes)

    def reduce_tile(self, scope: Scope, tile: Accumulators, operands: Sequence[Expr]) -> tuple[int, Index, Guard]:
        """Merge one run of a tile's elements along N: first a lane's own lines, and then across the wave's lanes.

        At each exchange a lane gives away half of its states, so the whole takes about one merge for each. Gives how
        many a lane is left with, the element of its first, and the conditions under which no other lane has the same.
        """
        scope.lines.append(f"State states[{self.count}];")
        self.take_in(scope, scope.load(operands, tile.lines + self.axes), tile.lines, "first")
        # A count of elements that are all there is the same in every lane, and so stays a constant.
        merged = self.combiner.merge(self._left, self._right)
        self.shuffled = [
            field
            for field, operand, result, *own in zip(self.fields, operands, merged, self._left, self._right)
            if not (isinstance(operand, scalar.Const) and list(result.args) == own)
        ]
        count, first, conditions = self.count, ZERO, []
        for distance in access.powers_of_two(scope.source.target.wave // 2):
            if tile.lanes.receives(Index.of(distance))[1] != 0:
                scope.lines.append(f"exchange<{count}>(states, {distance});")
                side = tile.lane // distance % 2
                conditions += [-side] * (count == 1)
                count, first = max(1, count // 2), first + side * (count // 2)
        return count, first, guard(conditions)


def guarded(stores: Sequence[Store], conditions: Guard) -> list[Store]:
    return [replace(store, guard=guard([*store.guard, *conditions])) for store in stores]
