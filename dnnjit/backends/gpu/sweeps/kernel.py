"""The map and reduce kernels."""

from __future__ import annotations

from dataclasses import dataclass, replace

from dnnjit.backends.choice import Choice
from dnnjit.backends.gpu.scope import Scope
from dnnjit.backends.gpu.source import Source
from dnnjit.backends.gpu.states import States
from dnnjit.backends.gpu.sweeps.schedule import THREADS, Patch, Reduction, schedule_map, schedule_reduce
from dnnjit.backends.gpu.targets import GpuTarget
from dnnjit.backends.launch import Launch, Purpose
from dnnjit.ir.anchors import Axes, Kernel, Reduce, extent, with_exprs
from dnnjit.ir.binding import Binding, bind, bind_stores, tiled
from dnnjit.ir.index import ZERO, Index, Var
from dnnjit.ir.rewrites import split_reduction


class _Patches:
    """Where an item's patch lies: `digits` number the patch, and `within` run inside it."""

    def __init__(self, patch: Patch, item: Var) -> None:
        groups = list(zip(("plane", "row", "column")[-len(patch.groups) :], patch.groups))
        self._item = item
        self.digits = tuple(Var(f"patch_{name}", extent(axes).ceil_div(count)) for name, (axes, count) in groups)
        self.within: Axes = tuple(Var(name, count) for name, (_, count) in groups)
        self.bindings = [
            tiled(axes, digit.index * count + inner.index, count)
            for (axes, count), digit, inner in zip(patch.groups, self.digits, self.within)
        ]

    def scope(self, source: Source) -> Scope:
        scope = Scope(source)
        scope.let_digits(self.digits, self._item.index)
        for binding in self.bindings:
            scope.title(binding, "point")
        return scope


def emit_map(kernel: Kernel, target: GpuTarget, choice: Choice, purpose: Purpose = Purpose.MAIN) -> Launch:
    patch, source = schedule_map(kernel, target), Source(target, choice, kernel.exprs, kernel.writes)
    tail, items, left = Scope(source), patch.items, ZERO
    if len(patch.groups) == 1:
        ((axes, count),) = patch.groups
        items, left = extent(axes) // count, extent(axes) % count
        body = Scope(source)
        within: Axes = (Var("element", count),)
        bindings = [Binding(axes, source.variable("item", items).index * count + within[0].index, exact=True)]
        body.title(bindings[0], "point")
        if left != 0:
            point = source.variable("item", items + left).index + items * (count - 1)
            tail.store(bind_stores(kernel.stores, [Binding(axes, tail.let(Var("point", extent(axes)), point), True)]))
    else:
        patches = _Patches(patch, source.variable("item", items))
        body, bindings, within = patches.scope(source), patches.bindings, patches.within
    if items != 0:
        body.store(bind_stores(kernel.stores, bindings), within)
    return source.launch(
        "map",
        (items + left).ceil_div(THREADS),
        THREADS,
        f"map: {patch} elements a thread",
        purpose,
        index=source.type_of((items + left) * 2 + THREADS),
        items=body.index(items),
        body=body,
        end=body.index(items + left),
        tail=tail,
        twins=kernel.copied and [source.pointer(value) for value in (kernel.copied, *kernel.writes)],
    )


def emit_reduce(
    kernel: Kernel,
    target: GpuTarget,
    choice: Choice,
    purpose: Purpose = Purpose.MAIN,
    splits: int = 0,
    reused: Var | None = None,
) -> list[Launch]:
    plan = schedule_reduce(kernel, target, splits, reused)
    split, after = Var("split", plan.splits), []
    if plan.splits > 1:
        kept = tuple(axis for axes, _ in plan.patch.groups for axis in axes)
        partials, finish = split_reduction(kernel, kept, split)
        kernel = replace(kernel, stores=partials)
        after = emit_finish(finish, target, choice) if finish.stores else []
    source = Source(target, choice, kernel.exprs, kernel.writes)
    return [_ReduceWriter(kernel, plan, split, source).launch(purpose), *after]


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
    def __init__(self, kernel: Kernel, plan: Reduction, split: Var, source: Source) -> None:
        assert isinstance(kernel.anchor, Reduce)
        self.kernel, self.anchor, self.plan, self.source = kernel, kernel.anchor, plan, source
        self.member, self.split = source.variable("member", plan.team, is_counter=True).index, split.index
        self.patches = _Patches(plan.patch, source.variable("item", plan.patch.items))
        self.setup, self.states = self.patches.scope(source), States(source, self.anchor.combiner, self.patches.within)

    def _visit(self, turn: Var, position: Index, inner: Axes) -> Scope:
        """Take in the points that `inner` and the unrolled axes make."""
        scope, over, count = self.setup.inner(turn), inner + self.plan.unrolled, len(self.anchor.operands)
        bindings = [*self.patches.bindings, Binding(self.plan.looped, position, exact=True)]
        scope.title(bindings[-1], "term")
        stores, axes = bind_stores(self.kernel.input_stores, bindings), self.patches.within + over
        exprs = scope.load([*bind(self.anchor.operands, bindings), *(store.expr for store in stores)], axes)
        self.states.take_in(scope, exprs[:count], over, "chain" if self.plan.unrolled and count == 1 else "tree")
        if stores:
            scope.store(with_exprs(stores, lambda _: exprs[count:]), axes)
        return scope

    def _loops(self) -> list[_Loop]:
        """Whole rounds, which need no masks, and then what is left."""
        plan, length = self.plan, extent(self.plan.looped)
        kind, text = self.source.type_of(length * 2 + plan.splits * THREADS), self.setup.index
        per_round, loops = plan.repeats * plan.team * plan.width, []
        if (rounds := length // per_round) != 0:
            turn = self.source.variable("turn", rounds)
            repeat, element = Var("repeat", plan.repeats), Var("element", plan.width)
            vector = (turn.index * plan.repeats + repeat.index) * plan.team + self.member
            body = self._visit(turn, vector * plan.width + element.index, (repeat, element))
            loops.append(_Loop(kind, turn.name, text(self.split), text(rounds), plan.splits, body))
        if length % per_round != 0:
            width = plan.width if length.multiple_of % plan.width == 0 else 1
            extra, element = self.source.variable("extra", length // width), Var("element", width)
            body = self._visit(extra, extra.index * width + element.index, (element,))
            start = rounds * (per_round // width) + self.split * plan.team + self.member
            loops.append(_Loop(kind, extra.name, text(start), text(extra.extent), plan.splits * plan.team, body))
        return loops

    def launch(self, purpose: Purpose) -> Launch:
        plan, source, patches = self.plan, self.source, self.patches
        loops, epilogue = self._loops(), patches.scope(source)
        stores = bind_stores(self.kernel.stores, patches.bindings)
        self.states.store(epilogue, stores, self.anchor.results, patches.within)
        per_block = THREADS // plan.team
        blocks = plan.patch.items.ceil_div(per_block) * plan.splits
        return source.launch(
            "reduce",
            blocks,
            THREADS,
            str(plan),
            purpose,
            plan=plan,
            index=source.type_of(blocks * per_block * 2),
            items=self.setup.index(plan.patch.items),
            states=self.states,
            setup=self.setup,
            loops=loops,
            epilogue=epilogue,
        )
