"""Cutting in two a map that appends a product's results to an input, as the growth of a key-value cache does.

One part is then a plain copy that waits for nothing, and the other can become the product's epilogue.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from dnnjit._spec import Role
from dnnjit.compiler.fusion.kernels import Fused
from dnnjit.ir import scalar
from dnnjit.ir.anchors import Contract, Kernel, Map, Store
from dnnjit.ir.index import NEVER, ZERO, Guard, Index, Var, below
from dnnjit.ir.scalar import Expr
from dnnjit.ir.value import Value


def with_appends_apart(fused: Sequence[Fused]) -> list[Fused]:
    copies, rest = list[Fused](), list[Fused]()
    results: set[Value] = set()
    writers = Counter(value for work in fused for value in work.kernel.writes)
    for work in fused:
        kernel = work.kernel
        if isinstance(kernel.anchor, Contract):
            results.update(kernel.writes)
        is_candidate = (
            isinstance(kernel.anchor, Map) and len(kernel.stores) == 1 and not results.isdisjoint(kernel.reads)
        )
        if is_candidate and writers[kernel.writes[0]] == 1 and (parts := _cut(kernel)):
            copies.append(Fused(parts[0], work.nodes[-1:], "it copies an input"))
            work = replace(work, kernel=parts[1])
        rest.append(work)
    return copies + rest


def _cut(kernel: Kernel) -> tuple[Kernel, Kernel] | None:
    (store,) = kernel.stores
    for load in scalar.loads(kernel.exprs) if not store.guard else ():
        if load.value.role is not Role.INPUT or len(load.guard) != 1 or len(load.guard[0].vars) != 1:
            continue
        (condition,), (axis,) = load.guard, load.guard[0].vars
        length = condition + axis.index + 1  # if the condition is that the axis is below it
        if axis not in kernel.anchor.axes or length.vars or length.lo < 1 or (axis.extent - length).lo < 1:
            continue
        old, new = _part(kernel, axis, ZERO, length), _part(kernel, axis, length, axis.extent - length)
        if isinstance(old.stores[0].expr, scalar.Load) and not old.stores[0].expr.guard and load.value not in new.reads:
            return old, new
    return None


def _part(kernel: Kernel, axis: Var, start: Index, length: Index) -> Kernel:
    own, (store,) = Var(axis.name, length), kernel.stores
    moved, room = {axis: own.index + start}, below(own.index, length)

    def undecided(conditions: Guard) -> Guard:
        """Ranges alone do not show that a variable stays below a run-time size."""
        fails = any((condition + room).hi < 0 for condition in conditions)
        return NEVER if fails else tuple(condition for condition in conditions if (condition - room).lo < 0)

    def decided(expr: Expr) -> Expr:
        if isinstance(expr, scalar.Load):
            return scalar.load(expr.value, expr.offset, undecided(expr.guard))
        return scalar.where(undecided(expr.guard), *expr.args) if isinstance(expr, scalar.Where) else expr

    (expr,) = scalar.rewrite(scalar.substitute([store.expr], moved), decided)
    axes = tuple(own if each is axis else each for each in kernel.anchor.axes)
    return Kernel(Map(axes), (Store(store.value, store.offset.substitute(moved), expr),))
