"""The fusion rule. It knows only who reads what, and at which index.

A definition joins the latest group that it reads from, if it reads that group's values at the point where they are
computed. Otherwise it waits as an expression, for its readers to take in or to have stored.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from dnnjit._spec import Role
from dnnjit.compiler.fusion.costs import FULL, MAX_NODES, MAX_READS, Costs, is_full
from dnnjit.compiler.fusion.groups import Group, Sweep, Waiting, looked_up, reads, used_by
from dnnjit.ir import scalar
from dnnjit.ir.anchors import Attend, Contract, Define, Map, Part, Reduce, Scan, Stage, extent
from dnnjit.ir.index import ZERO, Index, Var, lookups
from dnnjit.ir.scalar import Expr, Read
from dnnjit.ir.value import Value

_KINDS = {
    Contract: "a matrix product",
    Reduce: "a reduction",
    Map: "a concatenation",
    Attend: "attention",
    Scan: "a running sum",
}
_INDICES = "indices are looked up in memory"


class Grouper:
    def __init__(self, costs: Costs) -> None:
        self.groups: list[Group] = []
        self._costs = costs
        self._waiting: dict[Value, Waiting] = {}
        self._producer: dict[Value, Group] = {}
        self._last_reader: dict[Value, Group] = {}

    def add_definition(self, step: Define) -> None:
        if self._costs.aliases.get(step.value) in self._waiting:
            (expr,), nodes, _ = self._taken_in([step.expr], only_aliases=True)
            if not is_full(alias := Waiting(step.value, expr, nodes | {step.node}, "", is_alias=True)):
                self._waiting[step.value] = alias
                return
        (expr,), nodes, reason = self._inline([step.expr], partial(self._costs.of_definition, step.value))
        work = Waiting(step.value, expr, nodes | {step.node}, reason)
        if (group := self._latest_source([expr])) and not self._costs.keeps_codes(work):
            if not (refused := self._join(work, group)):
                return
            work = replace(work, reason=refused)
        self._waiting[step.value] = work
        if step.value.role is Role.OUTPUT:
            self._store(work)

    def add_stage(self, stage: Stage) -> None:
        parts, nodes = [], stage.taken | {stage.node}
        self._store_indices(stage.places)
        for part in stage.parts:
            operands = []
            for at, operand in enumerate(part.anchor.operands):
                (operand,), taken, _ = self._inline([operand], partial(self._costs.of_prologue, part.anchor, at))
                operands.append(operand)
                nodes |= taken
            parts.append(part._replace(anchor=replace(part.anchor, operands=tuple(operands))))
        stage = stage._replace(parts=tuple(parts))

        first = stage.results[0]
        coords = {x: tuple(ZERO if dim == 1 else at for at, dim in zip(first.coords, x.dims)) for x in stage.results}
        outputs = Sweep(first.axes, {value: scalar.read(value, at) for value, at in coords.items()}, coords)
        anchor = parts[0].anchor
        exprs = [operand for part in parts for operand in part.anchor.operands]
        group = self._take_over_map(stage, anchor, outputs) if isinstance(anchor, Reduce) else None
        if group is None:
            group = Group(
                (len(self.groups), 0), stage.reason or f"{_KINDS[type(anchor)]} starts a kernel", outputs, stage
            )
            self.groups.append(group)
            if isinstance(anchor, Reduce):
                group.inputs = Sweep(anchor.axes + anchor.over)
                group.inputs.note_reads(exprs)
        self._record(group, stage.results, exprs, nodes)

    def _take_over_map(self, stage: Stage, anchor: Reduce, outputs: Sweep) -> Group | None:
        """Make a map over a reduction's input domain part of the reduction, so that the inputs are read once."""
        for group in self._neighbours(anchor.operands):
            if group.stage is not None or len(group.nodes) >= MAX_NODES:
                continue
            renaming = group.outputs.align(anchor.operands, anchor.axes + anchor.over)
            if renaming is None or self._makes_indices(group, anchor.operands):
                continue
            axes, over = (_renamed(axes, renaming) for axes in (anchor.axes, anchor.over))
            anchor = Reduce(axes, over, anchor.combiner, tuple(group.outputs.adopt(anchor.operands, renaming)))
            coords = tuple(coord.substitute(renaming) for coord in stage.parts[0].coords)
            group.stage = stage._replace(parts=(Part(anchor, coords),))
            group.inputs, group.outputs = group.outputs, outputs
            return group
        return None

    def _inline(
        self, exprs: Sequence[Expr], refusal: Callable[[Waiting], str]
    ) -> tuple[list[Expr], frozenset[int], str]:
        """Take in the waiting values that `exprs` read, or have them stored if there is a reason to refuse."""
        self._store_indices(scalar.indices(exprs))
        exprs, views, _ = self._taken_in(exprs, only_aliases=True)
        for read in reads(exprs):
            if (source := self._waiting.get(read.value)) and (refused := refusal(source)):
                self._store(replace(source, reason=refused))
        exprs, nodes, reason = self._taken_in(exprs)
        return exprs, views | nodes, reason

    def _taken_in(self, exprs: Sequence[Expr], only_aliases: bool = False) -> tuple[list[Expr], frozenset[int], str]:
        found = (self._waiting.get(read.value) for read in reads(exprs))
        taken = {source.value: source for source in found if source and (source.is_alias or not only_aliases)}

        def expanded(expr: Expr) -> Expr:
            if isinstance(expr, Read) and expr.value in taken:
                return scalar.substitute([taken[expr.value].expr], dict(zip(expr.value.axes, expr.coords)))[0]
            return expr

        nodes = frozenset(node for source in taken.values() for node in source.nodes)
        reason = next((source.reason for source in taken.values() if source.reason), "")
        return scalar.rewrite(exprs, expanded) if taken else list(exprs), nodes, reason

    def _store_indices(self, indices: Sequence[Index]) -> None:
        for lookup in lookups(indices):
            if source := self._waiting.get(lookup.source):
                self._store(replace(source, reason=source.reason or _INDICES))

    def _makes_indices(self, group: Group, exprs: Sequence[Expr]) -> bool:
        return any(self._producer.get(value) is group for value in looked_up(exprs))

    def _latest_source(self, exprs: Sequence[Expr]) -> Group | None:
        sources = [self._producer[value] for value in used_by(exprs) if value in self._producer]
        return max(sources, key=lambda group: group.position, default=None)

    def _neighbours(self, exprs: Sequence[Expr]) -> list[Group]:
        """The groups that touch the same tensors as `exprs` and run late enough to compute them."""
        latest = self._latest_source(exprs)
        readers = [self._last_reader[read.value] for read in reads(exprs) if read.value in self._last_reader]
        if latest is None:
            return readers
        return [latest, *(group for group in readers if group.position > latest.position)]

    def _join(self, work: Waiting, group: Group) -> str:
        """Add `work` to `group`, or say why it cannot go there."""
        used = {read.value for read in reads([work.expr])}
        score_function = group.stage.taken if group.stage else frozenset()  # which has a limit of its own
        if len((group.nodes | work.nodes) - score_function) > MAX_NODES or len(group.operands | used) > 2 * MAX_READS:
            return FULL
        if self._makes_indices(group, [work.expr]):
            return _INDICES
        if group.stage and group.stage.is_closed:
            return "the kernel before it takes no other work"
        own = {value for value in used if self._producer.get(value) is group}
        for sweep in (group.outputs, group.inputs):
            if sweep is None or not own <= sweep.members.keys():
                continue
            if (renaming := sweep.align([work.expr], work.value.axes, may_split=True)) is not None:
                sweep.members[work.value] = sweep.adopt([work.expr], renaming)[0]
                sweep.coords[work.value] = tuple(coord.substitute(renaming) for coord in work.value.coords)
                self._record(group, [work.value], [work.expr], work.nodes)
                return ""
        if work.value.count.hint > extent(group.outputs.axes).hint:
            return "it is larger than the result that it reads"
        return "it reads an earlier result at another index"

    def _store(self, work: Waiting) -> None:
        del self._waiting[work.value]
        if work.is_alias:
            (expr,), nodes, _ = self._taken_in([work.expr])
            work = Waiting(work.value, expr, work.nodes | nodes, work.reason)
        for group in self._neighbours([work.expr]):
            is_spare = group.stage is None or group.inputs is not None
            if is_spare and not self._join(work, group):
                return
        # It runs as early as it can, so that it never comes between an anchor and that anchor's epilogue.
        latest = self._latest_source([work.expr])
        position = (latest.position[0] if latest else -1, len(self.groups) + 1)
        group = Group(position, work.reason or "it reads only the graph's inputs", Sweep(work.value.axes))
        group.outputs.members[work.value], group.outputs.coords[work.value] = work.expr, work.value.coords
        group.outputs.note_reads([work.expr])
        self.groups.append(group)
        self._record(group, [work.value], [work.expr], work.nodes)

    def _record(self, group: Group, made: Sequence[Value], exprs: Sequence[Expr], nodes: frozenset[int]) -> None:
        group.nodes |= nodes
        for value in made:
            self._producer[value] = group
        for read in reads(exprs):
            if self._producer.get(read.value) is not group:
                group.operands.add(read.value)
                self._last_reader[read.value] = group


def _renamed(axes: Sequence[Var], renaming: dict[Var, Index]) -> tuple[Var, ...]:
    return tuple(var for axis in axes if axis in renaming and (var := renaming[axis].as_var))
