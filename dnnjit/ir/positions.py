"""Expressions that are only arithmetic on positions, and so can be indices again."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable

from dnnjit.ir import scalar
from dnnjit.ir.index import MEMORY, ZERO, Index
from dnnjit.ir.scalar import BOOLEAN, Const, Expr, Op

_ARITHMETIC: dict[str, Callable[..., Index]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
}


def as_index(expr: Expr) -> Index | None:
    """Arithmetic on positions, if its type holds it exactly. Integers are taken to hold any run-time size."""
    index: Index | None = None
    match expr:
        case scalar.IndexValue():
            index = expr.index
        case Const() if expr.dtype is not BOOLEAN and math.isfinite(expr.number) and expr.number == int(expr.number):
            index = Index.of(int(expr.number))
        case Op(name="convert", args=(x,)):
            index = as_index(x)
        case Op(name="select", args=(Op(name="lt", args=sides), Const() as limit, x)) if limit in sides:
            index = as_index(x) if abs(limit.number) in (2**31 - 1, 2**31) else None  # saturating to 32 bits
        case Op(name=name, args=args) if name in _ARITHMETIC:
            operands = [found for found in map(as_index, args) if found is not None]
            index = _ARITHMETIC[name](*operands) if len(operands) == len(args) else None
    if index is None:
        return None
    reach = max(-index.lo, index.hi)
    return index if reach < 2**expr.dtype.precision or (reach == math.inf and not expr.dtype.is_float) else None


def is_never_negative(index: Index) -> bool:
    """Unlike the index's own range, this knows that a variable stays under a run-time size."""
    for var in index.vars - {MEMORY}:
        if (step := index.stride(var)) is not None and (step.lo >= 0 or step.hi <= 0):
            index = index.substitute({var: ZERO if step.lo >= 0 else var.extent - 1})
    return index.lo >= 0
