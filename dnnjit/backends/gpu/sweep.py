"""The map and reduce kernels."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

from dnnjit.backends.choice import Choice
from dnnjit.backends.gpu import access
from dnnjit.backends.gpu.scope import Partials, Scope
from dnnjit.backends.gpu.signature import Signature
from dnnjit.backends.gpu.spelling import TYPES
from dnnjit.backends.gpu.sweep_schedule import THREADS, Patch, Reduction, schedule_map, schedule_reduce
from dnnjit.backends.gpu.targets import GpuTarget
from dnnjit.backends.launch import Launch, Purpose
from dnnjit.ir import scalar
from dnnjit.ir.anchors import Axes, Kernel, Reduce, Store, extent, reindex_stores, with_results
from dnnjit.ir.binding import Binding, bind, bind_stores, tiled
from dnnjit.ir.combiners import Combiner, State
from dnnjit.ir.index import Index, Var
from dnnjit.ir.scalar import Expr
from dnnjit.ir.value import packed_strides


def stores_at(stores: Sequence[Store], point: dict[Var, Index], results: dict[Expr, Expr]) -> list[Store]:
    """The stores at one point, with other expressions for the anchor's results."""
    return with_results(reindex_stores(stores, lambda index: index.substitute(point)), results)


def _unrolled(stores: Sequence[Store], axes: Axes) -> list[Store]:
    return [store for point in access.points(axes) for store in stores_at(stores, point, {})]


def _lay_out(scope: Scope, patch: Patch, item: Index) -> tuple[list[Binding], Axes]:
    """Bindings for an item's patch, and the variables that run within it."""
    digits = tuple(Var(f"patch{at}", extent(axes).ceil_div(count)) for at, (axes, count) in enumerate(patch.groups))
    within = tuple(Var(f"within{at}", count) for at, (_, count) in enumerate(patch.groups))
    scope.let_digits(digits, item)
    groups = zip(patch.groups, digits, within)
    return [tiled(axes, digit.index * count + inner.index, count) for (axes, count), digit, inner in groups], within


def emit_map(kernel: Kernel, target: GpuTarget, choice: Choice, purpose: Purpose = Purpose.MAIN) -> Launch:
    patch, signature = schedule_map(kernel, target), Signature(target, choice, kernel.writes)
    body, tail = Scope(signature), Scope(signature)
    items, left = patch.items, Index.of(0)
    if len(patch.groups) == 1:
        ((axes, count),) = patch.groups
        items, left = extent(axes) // count, extent(axes) % count
        within: Axes = (Var("within", count),)
        bindings = [Binding(axes, Var("item", items).index * count + within[0].index, exact=True)]
        if left != 0:
            position = tail.let(Var("point", extent(axes)), Var("item", items + left).index + items * (count - 1))
            tail.store(bind_stores(kernel.stores, [Binding(axes, position, exact=True)]))
    else:
        bindings, within = _lay_out(body, patch, Var("item", items).index)
    if items != 0:
        body.store(_unrolled(bind_stores(kernel.stores, bindings), within))
    return signature.launch(
        "map",
        (items + left).ceil_div(THREADS),
        THREADS,
        f"map: {patch} elements a thread",
        purpose,
        index=signature.type_of((items + left) * 2 + THREADS),
        items=body.index(items),
        body=body,
        end=body.index(items + left),
        tail=tail,
    )


def split_in_two(kernel: Kernel, axes: Axes, combiner: Combiner, split: Var) -> tuple[tuple[Store, ...], Kernel]:
    """Stores of each split's partial results, and the kernel that merges them and runs the epilogue."""
    coords = [axis.index for axis in (split, *axes)]
    dims = tuple(axis.extent for axis in (split, *axes))
    strides = packed_strides(dims, range(len(dims)))
    partials = [(Partials(result.dtype, dims, strides), result) for result in kernel.anchor.results]
    stores = tuple(Store(value, value.offset(coords), result) for value, result in partials)
    operands = tuple(scalar.load(store.value, store.offset) for store in stores)
    return stores, Kernel(Reduce(axes, (split,), combiner, operands), kernel.stores)


def emit_reduce(
    kernel: Kernel,
    target: GpuTarget,
    choice: Choice,
    purpose: Purpose = Purpose.MAIN,
    splits: int = 0,
    reused: Var | None = None,
) -> list[Launch]:
    plan = schedule_reduce(kernel, target, splits, reused)
    if plan.splits == 1:
        return [_ReduceWriter(kernel, plan, Signature(target, choice, kernel.writes)).launch(purpose)]
    assert isinstance(kernel.anchor, Reduce)
    kept = tuple(axis for axes, _ in plan.patch.groups for axis in axes)
    partials, finish = split_in_two(kernel, kept, kernel.anchor.combiner, Var("split", plan.splits))
    kernel = replace(kernel, stores=partials)
    first = _ReduceWriter(kernel, plan, Signature(target, choice, kernel.writes)).launch(purpose)
    return [first, *emit_finish(finish, target, choice)] if finish.stores else [first]


def emit_finish(kernel: Kernel, target: GpuTarget, choice: Choice) -> list[Launch]:
    return emit_reduce(kernel, target, choice, Purpose.FINISH, splits=1)


@dataclass(frozen=True)
class _Loop:
    """`for (name = start; name < stop; name += step) body`"""

    kind: str
    name: str
    start: str
    stop: str
    step: int
    body: Scope


class _ReduceWriter:
    def __init__(self, kernel: Kernel, plan: Reduction, signature: Signature) -> None:
        assert isinstance(kernel.anchor, Reduce)
        self.kernel, self.anchor, self.plan, self.signature = kernel, kernel.anchor, plan, signature
        self.item = Var("item", plan.patch.items).index
        self.member, self.split = Var("member", plan.team).index, Var("split", plan.splits).index
        self.setup = Scope(signature)
        self.bindings, self.within = _lay_out(self.setup, plan.patch, self.item)
        self.states = self._registers("state")

    def _registers(self, stem: str) -> list[State]:
        identity, count = self.anchor.combiner.identity, extent(self.within).const
        return [
            tuple(scalar.register(f"{stem}{part}[{at}]", x.dtype) for part, x in enumerate(identity))
            for at in range(count)
        ]

    def _assign(self, scope: Scope, states: Sequence[State], new: Sequence[State], also: Sequence[Expr] = ()) -> None:
        registers, merged = list(itertools.chain(*states)), list(itertools.chain(*new))
        scope.know(_names(scalar.walk(merged)))
        texts = scope.values([*merged, *also])
        scope.lines += [f"{name} = {text};" for name, text in zip(_names(registers).values(), texts)]

    def _visit(self, scope: Scope, position: Index, inner: Axes) -> None:
        """Take in the points that `inner` and the unrolled axes make."""
        bindings, inner = [*self.bindings, Binding(self.plan.looped, position, exact=True)], inner + self.plan.unrolled
        operands = bind(self.anchor.operands, bindings)
        stores = _unrolled(bind_stores(self.kernel.input_stores, bindings), self.within + inner)
        combiner, merged = self.anchor.combiner, list[State]()
        for state, each in zip(self.states, access.unroll(operands, self.within)):
            seen = [tuple(point) for point in access.unroll(each, inner)]
            if (
                self.plan.unrolled and len(self.anchor.operands) == 1
            ):  # a chain, so that every product is one fused multiply-add
                merged.append(functools.reduce(combiner.merge, seen, state))
            else:
                merged.append(combiner.merge(state, combiner.merge_all(seen)))
        self._assign(scope, self.states, merged, [store.expr for store in stores])
        scope.store(stores)

    def _loops(self) -> list[_Loop]:
        """Whole rounds, which need no masks, and then what is left."""
        plan, length = self.plan, extent(self.plan.looped)
        kind, text = self.signature.type_of(length * 2 + plan.splits * THREADS), self.setup.index
        per_round, loops = plan.repeats * plan.team * plan.width, []
        if (rounds := length // per_round) != 0:
            turn, repeat, element = Var("turn", rounds), Var("repeat", plan.repeats), Var("element", plan.width)
            vector = (turn.index * plan.repeats + repeat.index) * plan.team + self.member
            self._visit(body := self.setup.inner(turn), vector * plan.width + element.index, (repeat, element))
            loops.append(_Loop(kind, "turn", text(self.split), text(rounds), plan.splits, body))
        if length % per_round != 0:
            width = plan.width if length.multiple_of % plan.width == 0 else 1
            extra, element = Var("extra", length // width), Var("element", width)
            self._visit(body := self.setup.inner(extra), extra.index * width + element.index, (element,))
            start = rounds * (per_round // width) + self.split * plan.team + self.member
            loops.append(_Loop(kind, "extra", text(start), text(extra.extent), plan.splits * plan.team, body))
        return loops

    def launch(self, purpose: Purpose) -> Launch:
        plan, signature, identity = self.plan, self.signature, self.anchor.combiner.identity
        loops, merge, epilogue = self._loops(), Scope(signature), Scope(signature)
        if plan.team > 1:
            signature.helpers.add("shuffle")
            own = tuple(scalar.register(f"state{at}[i]", x.dtype) for at, x in enumerate(identity))
            other = tuple(scalar.register(f"other{at}", x.dtype) for at, x in enumerate(identity))
            self._assign(merge, [own], [self.anchor.combiner.merge(own, other)])

        bindings, within = _lay_out(epilogue, plan.patch, self.item)
        stores = bind_stores(self.kernel.stores, bindings)
        epilogue.know(_names(list(itertools.chain(*self.states))))
        results = (dict(zip(self.anchor.results, state)) for state in self.states)
        epilogue.store([s for point, own in zip(access.points(within), results) for s in stores_at(stores, point, own)])

        per_block = THREADS // plan.team
        blocks = plan.patch.items.ceil_div(per_block) * plan.splits
        return signature.launch(
            "reduce",
            blocks,
            THREADS,
            str(plan),
            purpose,
            plan=plan,
            index=signature.type_of(blocks * per_block * 2),
            items=self.setup.index(plan.patch.items),
            results=len(self.states),
            states=list(zip((TYPES[x.dtype] for x in identity), Scope(signature).values(identity))),
            setup=self.setup,
            loops=loops,
            merge=merge,
            epilogue=epilogue,
        )


def _names(exprs: Sequence[Expr]) -> dict[Expr, str]:
    return {expr: expr.name for expr in exprs if isinstance(expr, scalar.Register)}
