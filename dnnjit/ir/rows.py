"""A row kernel's reductions as passes over the row, and what is worth carrying from one pass to the next."""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from dnnjit._dtypes import DataType
from dnnjit.ir import combiners, scalar
from dnnjit.ir.anchors import Kernel, Reduction, Rows, Store, with_exprs
from dnnjit.ir.combiners import Combiner, State
from dnnjit.ir.index import ZERO, Index, Var
from dnnjit.ir.scalar import Expr
from dnnjit.ir.value import Value

_REPEATED_OPERATIONS = 6  # that cost no more than keeping their result


class Work(NamedTuple):
    """What a row kernel does, in order. Each step may use the results of the passes before it."""

    passes: tuple[Reduction, ...]
    row_stores: tuple[Store, ...]
    # The last pass. Nothing else writes a tensor, so an output may replace an input that every pass reads.
    point_stores: tuple[Store, ...]
    column_operands: tuple[Expr, ...]
    carried: tuple[tuple[Store, ...], ...] = ()  # for each pass, stores to rows of the kernel's own
    segmented: tuple[Reduction, ...] = ()  # they open the last pass

    @property
    def last_exprs(self) -> list[Expr]:
        segments = (x for each in self.segmented for x in each.operands)
        return [*self.column_operands, *segments, *(store.expr for store in self.point_stores)]

    def after(self, done: int) -> list[Expr]:
        """What is computed along the row once so many passes are over."""
        kept = (store.expr for stores in self.carried[done:] for store in stores)
        return [*(x for each in self.passes[done:] for x in each.operands), *kept, *self.last_exprs]

    def with_replaced(self, old: Expr, new: Expr, done: int = 0) -> Work:
        """With `new` for `old` in all that comes after so many passes."""
        change = functools.partial(replaced, old=old, new=new)
        later = (each._replace(operands=tuple(change(each.operands))) for each in self.passes[done:])
        return Work(
            (*self.passes[:done], *later),
            tuple(with_exprs(self.row_stores, change)),
            tuple(with_exprs(self.point_stores, change)),
            tuple(change(self.column_operands)),
            (*self.carried[:done], *(tuple(with_exprs(stores, change)) for stores in self.carried[done:])),
            tuple(each._replace(operands=tuple(change(each.operands))) for each in self.segmented),
        )


def work_of(kernel: Kernel, is_row_at_hand: bool) -> Work:
    """Reductions that need nothing of each other share a pass. If the row is at hand, a further pass costs little."""
    anchor = kernel.anchor
    assert isinstance(anchor, Rows)
    column_operands = kernel.statistics.anchor.operands if kernel.statistics else ()
    whole, segmented = (tuple(x for x in anchor.reductions if bool(x.segment) is each) for each in (False, True))
    work = Work(whole, kernel.stores, kernel.input_stores, column_operands, segmented=segmented)
    for at in reversed(range(len(work.passes))) if is_row_at_hand else ():
        if _is_variance(work.passes[at]):
            work = _about_the_mean(work, at, anchor.column)
    levels: dict[Expr, int] = {}
    passes: dict[int, list[Reduction]] = {}
    for each in work.passes:
        level = 1 + max((levels.get(expr, 0) for expr in scalar.walk(each.operands)), default=0)
        levels |= dict.fromkeys(each.results, level)
        passes.setdefault(level, []).append(each)
    return work._replace(passes=tuple(map(together, passes.values())), carried=((),) * len(passes))


def together(reductions: Sequence[Reduction]) -> Reduction:
    return Reduction(
        functools.reduce(combiners.together, (each.combiner for each in reductions)),
        tuple(x for each in reductions for x in each.operands),
        tuple(x for each in reductions for x in each.results),
    )


def formula(combiner: Combiner) -> State:
    """Equal for combiners that merge alike."""
    return combiner.merge(_probe(combiner, "left"), _probe(combiner, "right"))


def _probe(combiner: Combiner, side: str) -> State:
    return tuple(scalar.register(f"{side}{at}", x.dtype) for at, x in enumerate(combiner.identity))


def pruned(reduction: Reduction, used: Collection[Expr]) -> Reduction:
    """Without the fields of its state that no used result depends on."""
    whole = reduction.combiner
    merged, sides = formula(whole), list(zip(_probe(whole, "left"), _probe(whole, "right")))
    kept = [at for at, result in enumerate(reduction.results) if result in used]
    for _ in merged:
        needed = set(scalar.walk(merged[at] for at in kept))
        kept = [at for at, pair in enumerate(sides) if at in kept or needed.intersection(pair)]

    def picked(state: State) -> State:
        return tuple(state[at] for at in kept)

    def filled(state: State) -> State:
        return tuple(state[kept.index(at)] if at in kept else x for at, x in enumerate(whole.identity))

    combiner = Combiner(picked(whole.identity), lambda a, b: picked(whole.merge(filled(a), filled(b))))
    return Reduction(combiner, picked(reduction.operands), picked(reduction.results), reduction.segment)


def _is_variance(reduction: Reduction) -> bool:
    if len(reduction.operands) != 3 or not (x := reduction.operands[1]).dtype.is_float:
        return False
    is_moments = formula(reduction.combiner) == formula(combiners.moments(x.dtype))
    return is_moments and reduction.operands == combiners.observation(x)


def _about_the_mean(work: Work, at: int, column: Var) -> Work:
    """Moments as two plain sums. The second also corrects the mean, so that a constant row has no deviations."""
    x, results = work.passes[at].operands[1], work.passes[at].results
    count = scalar.index_value(column.extent, x.dtype)
    rough, error, squares = (scalar.register(f"{name}{at}", x.dtype) for name in ("rough", "error", "squares"))
    first = Reduction(combiners.sums(x.dtype), (x * (1 / count),), (rough,))
    second = Reduction(combiners.sums(x.dtype, 2), (x - rough, (x - rough) * (x - rough)), (error, squares))
    shift = error * (1 / count)
    deviations = scalar.maximum(squares - error * shift, scalar.zero(x.dtype))
    work = work._replace(passes=(*work.passes[:at], first, second, *work.passes[at + 1 :]))
    for old, new in zip(results, (count, rough + shift, deviations)):
        work = work.with_replaced(old, new)
    return work


def along(exprs: Iterable[Expr], column: Var) -> dict[Expr, None]:
    """The subexpressions that change along the row, each after its arguments."""
    found: dict[Expr, None] = {}
    for expr in scalar.walk(exprs):
        own = [] if isinstance(expr, scalar.Op) else scalar.indices([expr])
        if any(arg in found for arg in expr.args) or any(column in index.vars for index in own):
            found[expr] = None
    return found


def outermost(roots: Iterable[Expr], among: Collection[Expr]) -> list[Expr]:
    """Those of `among` that `roots` use other than by way of another of them, each before its own arguments."""
    reached = set(roots := list(roots))
    found = []
    for expr in reversed(scalar.walk(roots)):
        if expr in reached and expr in among:
            found.append(expr)
        elif expr in reached:
            reached.update(expr.args)
    return found


def keeping(expr: Expr, offset: Index) -> tuple[Store, Expr]:
    """A store to memory of the kernel's own, which has no dimensions, and what reads it back."""
    value = Value(DataType.UINT8 if expr.dtype is DataType.BOOLEAN else expr.dtype, (), ())
    return Store(value, offset, scalar.cast(expr, value.dtype)), scalar.cast(scalar.load(value, offset), expr.dtype)


def replaced(exprs: Sequence[Expr], old: Expr, new: Expr) -> list[Expr]:
    return scalar.rewrite(exprs, lambda expr: new if expr is old else expr)


def carrying(work: Work, anchor: Rows, pitch: Index = ZERO) -> Work:
    """Each pass stores what later ones would pay to compute again, such as softmax's exponentials."""
    column = anchor.column
    for at in range(len(work.passes)):
        stores = []
        for expr in outermost(work.after(at + 1), along(work.passes[at].operands, column)):
            operations = [x for x in along([expr], column) if isinstance(x, scalar.Op) and x.name != "convert"]
            if len(operations) > _REPEATED_OPERATIONS or any(map(scalar.is_costly_itself, operations)):
                store, kept = keeping(expr, anchor.row.index * pitch + column.index)
                stores.append(store)
                work = work.with_replaced(expr, kept, at + 1)
        work = work._replace(carried=(*work.carried[:at], tuple(stores), *work.carried[at + 1 :]))
    return work
