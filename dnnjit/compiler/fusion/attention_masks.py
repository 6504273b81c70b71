"""Finding attention's mask in its scores, and the bounds on positions in that mask."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterator
from dataclasses import replace

from dnnjit.compiler.fusion.groups import reads
from dnnjit.ir import scalar
from dnnjit.ir.anchors import Attend
from dnnjit.ir.index import Index
from dnnjit.ir.masks import FALSE, TRUE, is_bound
from dnnjit.ir.positions import as_index
from dnnjit.ir.scalar import Const, Expr, Op


def with_plain_mask(anchor: Attend) -> Attend:
    """The mask becomes bounds around a rest that reads no product, and nothing else tests them again."""
    own = list(conjuncts(anchor.mask))
    implied = [each for each in _unmasked(anchor.score) if not _reads_product(each)] if anchor.is_softmax else []
    conditions = list(dict.fromkeys([*own, *implied]))
    early, late = [x for x in conditions if not _reads_product(x)], list(filter(_reads_product, conditions))
    known = {anchor.mask: TRUE} if not late else {}
    known |= dict.fromkeys(early, TRUE) | {x.args[0]: FALSE for x in early if isinstance(x, Op) and x.name == "not"}

    def folded(expr: Expr) -> Expr:
        if isinstance(expr, Op) and expr.name == "select":
            condition = expr.args[0]
            is_implied = all(each in known and known[each] is TRUE for each in conjuncts(condition))
            return scalar.select(TRUE if is_implied else known.get(condition, condition), *expr.args[1:])
        return expr

    count = 1 + anchor.is_softmax + len(anchor.weights)
    terms = list(anchor.operands[1:count])
    if late:
        outside = -math.inf if anchor.is_softmax else 0
        masked = slice(1 if anchor.is_softmax else None)
        terms[masked] = [scalar.select(functools.reduce(operator.and_, late), x, outside) for x in terms[masked]]
    bounds, rest = list[Index](), list[Expr]()
    for condition in early:
        indices = _as_bounds(condition)
        if indices is not None and all(is_bound(index, anchor) for index in indices):
            bounds += indices
        else:
            rest.append(condition)
    mask = scalar.where(bounds, functools.reduce(operator.and_, rest) if rest else TRUE, FALSE)
    return replace(anchor, operands=(mask, *scalar.rewrite(terms, folded), *anchor.operands[count:]))


def _reads_product(expr: Expr) -> bool:
    return any(isinstance(each, scalar.Register) for each in scalar.walk([expr]))


def _number(expr: Expr) -> float | None:
    """A constant, through any conversions between floats that keep it."""
    if isinstance(expr, Op) and expr.name == "convert" and expr.dtype.is_float:
        return number if (number := _number(expr.args[0])) in (0, 1, -math.inf) else None
    return expr.number if isinstance(expr, Const) else None


def _truth(expr: Expr) -> Expr | None:
    """c, if the expression is 1 where c holds and 0 elsewhere."""
    while isinstance(expr, Op) and expr.name == "convert":
        expr = expr.args[0]
    is_flag = isinstance(expr, Op) and expr.name == "select" and list(map(_number, expr.args[1:])) == [1, 0]
    return expr.args[0] if is_flag else None


def conjuncts(condition: Expr) -> Iterator[Expr]:
    match condition:
        case Op(name="and", args=(a, b)):
            yield from (*conjuncts(a), *conjuncts(b))
        case Op(name="ne", args=(x, limit)) if _number(limit) == -math.inf:
            yield from _unmasked(x)
        case Op(name="ne", args=(x, zero)) if _number(zero) == 0 and (truth := _truth(x)):
            yield from conjuncts(truth)
        case Op(name="eq", args=(x, zero)) if _number(zero) == 0 and (truth := _truth(x)):
            yield from conjuncts(~truth)
        case Op(name="not", args=(inner,)):
            yield from _negated(inner)
        case _ if condition is not TRUE:
            yield condition


def _negated(condition: Expr) -> Iterator[Expr]:
    match condition:
        case Op(name="or", args=(a, b)):
            yield from (*_negated(a), *_negated(b))
        case Op(name="not", args=(inner,)):
            yield from conjuncts(inner)
        case _ if (same := list(conjuncts(condition))) != [condition] and len(same) == 1:
            yield from _negated(same[0])
        case _:
            yield ~condition


def _unmasked(score: Expr) -> Iterator[Expr]:
    """Conditions without which a score is minus infinity."""
    match score:
        case Op(name="select", args=(condition, kept, other)) if _number(other) == -math.inf:
            yield from (*conjuncts(condition), *_unmasked(kept))
        case Op(name="select", args=(condition, other, kept)) if _number(other) == -math.inf:
            yield from (*_negated(condition), *_unmasked(kept))
        case Op(name="convert", args=(x,)) if x.dtype.is_float:
            yield from _unmasked(x)
        case Op(name="add", args=(a, b)):
            yield from (*_unmasked(a), *_unmasked(b))
        case Op(name="mul" | "div", args=(x, factor)) if 0 < (_number(factor) or 0) < math.inf:
            yield from _unmasked(x)
        case scalar.Read():
            yield scalar.apply(
                "ne", scalar.cast(score, scalar.FLOAT) if score.dtype.is_narrow_float else score, -math.inf
            )


def _as_bounds(condition: Expr) -> list[Index] | None:
    """Indices that are all at least 0 just where the condition holds."""
    if isinstance(condition, scalar.Where):
        return list(condition.guard) if condition.args == (TRUE, FALSE) else None
    is_negated = isinstance(condition, Op) and condition.name == "not"
    comparison = condition.args[0] if is_negated else condition
    if not isinstance(comparison, Op) or comparison.name not in ("lt", "le") or reads([comparison]):
        return None
    small, large = comparison.args
    # |x| is less than a limit where both x and -x are.
    match small:
        case Op(name="abs", args=(x,)) if not is_negated:
            lesser = [x, -x]
        case Op(name="select", args=(sign, opposite, x)) if not is_negated and (sign, opposite) == (x < 0, -x):
            lesser = [x, -x]
        case _:
            lesser = [small]
    indices = [found for found in map(as_index, [large, *lesser]) if found is not None]
    if len(indices) <= len(lesser):
        return None
    gaps = [indices[0] - other - int(comparison.name == "lt") for other in indices[1:]]
    return [-gaps[0] - 1] if is_negated else gaps
