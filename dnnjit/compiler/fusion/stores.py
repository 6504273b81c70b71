"""Dropping stores that repeat another of the same kernel, exactly or but for a little arithmetic.

An epilogue takes in all that reads it in step, so it would store a result, its reshaped self and its square.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from dnnjit._spec import Role
from dnnjit.compiler.fusion.kernels import Fused
from dnnjit.ir import rows, scalar
from dnnjit.ir.anchors import Kernel, Map, Reduce, Sort, Store
from dnnjit.ir.index import lookups
from dnnjit.ir.scalar import Expr
from dnnjit.ir.value import Value

_MAX_OPERATIONS = 3  # that each reader repeats


def without_repeated_stores(fused: Sequence[Fused]) -> list[Fused]:
    kernels = [kernel for each in fused for kernel in each.kernel.in_turn]
    writers = Counter(value for kernel in kernels for value in kernel.writes)
    whole = {lookup.source for kernel in kernels for lookup in lookups(kernel.indices)}  # read other than by loads
    whole.update(value for kernel in kernels if isinstance(kernel.anchor, Sort) for value in kernel.reads)
    tiled = [x for kernel in kernels if not isinstance(kernel.anchor, Map | Reduce) for x in kernel.anchor.operands]
    multiplied = {load.value for load in scalar.loads(tiled)}
    dropped: dict[Value, tuple[Store, Store]] = {}

    def from_original(expr: Expr) -> Expr:
        if not (isinstance(expr, scalar.Load) and expr.value in dropped):
            return expr
        repeat, original = dropped[expr.value]
        (made,) = rows.replaced([repeat.expr], original.expr, scalar.load(original.value, expr.offset, expr.guard))
        return scalar.where(expr.guard, made, scalar.zero(made.dtype))

    def kept(stores: Sequence[Store]) -> tuple[Store, ...]:
        originals: list[Store] = []
        for store in sorted(stores, key=lambda store: (len(scalar.walk([store.expr])), store.value.position is None)):
            if writers[store.value] > 1:
                continue
            if store.value.role is Role.VIRTUAL and store.value not in whole:
                most = 0 if store.value in multiplied else _MAX_OPERATIONS
                if original := next((each for each in originals if _repeats(store, each, most)), None):
                    dropped[store.value] = store, original
                    continue
            originals.append(store)
        return tuple(store for store in stores if store.value not in dropped)

    def changed(kernel: Kernel) -> Kernel:
        if len(kernel.writes) > 1:
            kernel = replace(kernel, stores=kept(kernel.stores), input_stores=kept(kernel.input_stores))
        is_touched = any(value in dropped for each in kernel.in_turn for value in each.reads)
        return kernel.rewritten(from_original) if is_touched else kernel

    return [replace(each, kernel=changed(each.kernel)) for each in fused]


def _repeats(store: Store, original: Store, most: int) -> bool:
    """Whether at most so many cheap operations make it from the original, which lies in memory just as it does."""
    ours, theirs = store.value, original.value
    if (store.offset, store.guard, ours.span) != (original.offset, original.guard, theirs.span):
        return False
    if theirs.alignment < ours.alignment:
        return False
    stand_in = scalar.register("original", original.expr.dtype)
    terms = scalar.walk(rows.replaced([store.expr], original.expr, stand_in))
    operations = [term for term in terms if term is not stand_in and not isinstance(term, scalar.Const)]
    is_cheap = all(isinstance(term, scalar.Op) and not scalar.is_costly_itself(term) for term in operations)
    return stand_in in terms and is_cheap and len(operations) <= most
