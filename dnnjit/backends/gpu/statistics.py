"""A product's statistics, gathered from the registers that hold its results. Each wave stores a partial state."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from dnnjit.backends.gpu.scope import Scope
from dnnjit.backends.gpu.spelling import TYPES
from dnnjit.backends.gpu.sweep import split_in_two
from dnnjit.ir import scalar
from dnnjit.ir.anchors import Kernel, Reduce
from dnnjit.ir.binding import Binding, bind, bind_stores, overrun
from dnnjit.ir.combiners import State
from dnnjit.ir.index import ZERO, Index, Var, guard
from dnnjit.ir.scalar import Expr


class Gathering:
    def __init__(self, product: Kernel, parts: Index) -> None:
        statistics = product.statistics
        assert statistics and isinstance(statistics.anchor, Reduce)
        self._combiner, self._part = statistics.anchor.combiner, Var("part", parts)
        self.partials, self.finish = split_in_two(statistics, statistics.anchor.axes, self._combiner, self._part)
        stored = {store.value: store.expr for store in product.stores}

        def from_registers(expr: Expr) -> Expr:
            if isinstance(expr, scalar.Load) and expr.value in stored:
                return scalar.where(expr.guard, stored[expr.value], scalar.zero(expr.dtype))
            return expr

        self._operands = scalar.rewrite(statistics.anchor.operands, from_registers)

    def operands(self, bindings: Sequence[Binding]) -> list[Expr]:
        """The last binding is of the rows. Those past the end count for nothing."""
        pairs = zip(bind(self._operands, bindings), self._combiner.identity)
        return [scalar.where(overrun(bindings[-1:]), operand, identity) for operand, identity in pairs]

    def store(
        self,
        scope: Scope,
        seen: Sequence[Sequence[State]],
        lane: Index,
        distances: Sequence[int],
        part: Index,
        place: Callable[[Index], list[Binding]],
    ) -> None:
        """`seen` has a lane's rows for each of its columns, and lanes at `distances` have other rows of the same.

        At each exchange a lane gives away half of its columns, so the whole takes about one merge for each.
        """
        states = [self._combiner.merge_all(rows) for rows in seen]
        scope.values([expr for state in states for expr in state])  # all at once, so that loads are wide
        held, conditions = ZERO, []
        for distance in distances:
            side, half = lane // distance % 2, len(states) // 2
            pairs = list(zip(states[:half], states[half:])) if half else [(states[0], states[0])]
            held, states = held + side * half, []
            conditions += [] if half else [-side]
            for low, high in pairs:
                kept = tuple(scalar.where([-side], a, b) for a, b in zip(low, high))
                given = (scalar.where([-side], b, a) for a, b in zip(low, high))
                states.append(self._combiner.merge(kept, tuple(_shuffled(scope, x, distance) for x in given)))
        for at, state in enumerate(states):
            stores = bind_stores(self.partials, [Binding((self._part,), part, exact=True), *place(held + at)])
            scope.store([replace(s, expr=x, guard=guard([*s.guard, *conditions])) for s, x in zip(stores, state)])


def _shuffled(scope: Scope, expr: Expr, distance: int) -> Expr:
    if isinstance(expr, scalar.Const):
        return expr
    kind = TYPES[expr.dtype]
    name = scope.declare(kind, "other", f"shuffle<{kind}>({scope.values([expr])[0]}, {distance})")
    scope.know({scalar.register(name, expr.dtype): name})
    return scalar.register(name, expr.dtype)
