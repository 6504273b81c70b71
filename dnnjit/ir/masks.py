"""What can be told of attention's mask without computing it."""

from __future__ import annotations

from dataclasses import dataclass

from dnnjit.ir import scalar
from dnnjit.ir.anchors import Attend
from dnnjit.ir.index import ZERO, Guard, Index, Var
from dnnjit.ir.scalar import BOOLEAN, Expr

TRUE, FALSE = scalar.const(1, BOOLEAN), scalar.const(0, BOOLEAN)


@dataclass(frozen=True)
class Keys:
    """If `conditions` hold, those from the greatest of `begins` up to the least of `ends`. That may be none."""

    begins: tuple[Index, ...]
    ends: tuple[Index, ...]
    conditions: Guard


def is_bound(condition: Index, anchor: Attend) -> bool:
    """Whether it is linear in the row, and either cuts the keys in two or does not depend on them."""
    by_row, by_key = condition.stride(anchor.rows[-1]), condition.stride(anchor.over[-1])
    is_linear = by_row is not None and by_row.value is not None and by_key is not None and by_key.value in (-1, 0, 1)
    return is_linear and condition.vars.isdisjoint(anchor.rows[:-1] + anchor.over[:-1])


class Mask:
    """`bounds` on the positions of the row and the key, and an expression for the `rest`, if there is more."""

    def __init__(self, anchor: Attend) -> None:
        self._row, self._key, mask = anchor.rows[-1], anchor.over[-1], anchor.mask
        self.bounds: Guard = ()
        if isinstance(mask, scalar.Where) and mask.args[1] is FALSE and all(is_bound(c, anchor) for c in mask.guard):
            self.bounds, mask = mask.guard, mask.args[0]
        self.rest: Expr | None = None if mask is TRUE else mask

    def reached(self, first_row: Index, last_row: Index) -> Keys:
        """No row from the first to the last position sees a key outside these."""
        return self._keys(last_row, first_row)

    def whole(self, first_row: Index, last_row: Index) -> Keys:
        """For these keys, the bounds hold in every such row."""
        return self._keys(first_row, last_row)

    def _keys(self, if_rising: Index, if_falling: Index) -> Keys:
        sides: dict[int, list[Index]] = {1: [ZERO], -1: [self._key.extent], 0: []}
        for bound in self.bounds:
            sign = _slope(bound, self._key)
            row = if_rising if _slope(bound, self._row) > 0 else if_falling
            others = bound.substitute({self._key: ZERO, self._row: row})
            sides[sign].append({1: -others, -1: others + 1, 0: others}[sign])
        return Keys(tuple(sides[1]), tuple(sides[-1]), tuple(sides[0]))


def _slope(bound: Index, var: Var) -> int:
    return (bound.stride(var) or ZERO).const


def without_scale(score: Expr) -> tuple[Expr, float]:
    """A score as another times a positive constant, which an exponential can take in at no cost."""
    if isinstance(score, scalar.Op) and score.name == "mul":
        for factor, other in (score.args, score.args[::-1]):
            if isinstance(factor, scalar.Const) and 2**-64 < factor.number <= 1:
                return other, factor.number
    return score, 1
