"""From a family of graphs to a recipe: fuse, emit, and write the launches down as data."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from dnnjit import backends
from dnnjit._spec import Role
from dnnjit.backends import launch
from dnnjit.backends.choice import Choice
from dnnjit.backends.cpu.targets import CpuTarget
from dnnjit.compiler.families import Family, Variant
from dnnjit.compiler.fusion import Fused
from dnnjit.compiler.launching import Batch, Linked, batches, linked
from dnnjit.compiler.lowering import fused_kernels
from dnnjit.compiler.naming import named
from dnnjit.compiler.recipe import Argument, FusedNodes, Recipe, Step, formula
from dnnjit.compiler.repeats import Emitter, likeness
from dnnjit.compiler.work import work_of
from dnnjit.ir import scalar
from dnnjit.ir.anchors import Attend, Contract, Kernel, Map, Reduce, Reduction, Rows
from dnnjit.ir.index import lookups
from dnnjit.ir.value import Supplied, Value


class Unit(NamedTuple):
    """What tuning times and chooses for as one."""

    key: str  # the same for the same kernels in any graph
    groups: frozenset[int]  # its steps are those of these groups, in every recipe of the graph
    has_choices: bool


def make_recipe(family: Family, variant: Variant, target: backends.Target, choice: Choice) -> Recipe:
    return Planner(family, variant, target, choice).recipe(choice)


def _group(siblings: Sequence[Fused]) -> tuple[tuple[int, ...], str]:
    return tuple(sorted({node for each in siblings for node in each.nodes})), siblings[0].reason


class Planner:
    """Fuses once, for any number of recipes."""

    def __init__(self, family: Family, variant: Variant, target: backends.Target, hints: Choice) -> None:
        """Of the `hints`, only what they say about weights counts. It holds for every recipe."""
        self._family, self._target, self._given = family, target, replace(hints, is_wide=variant.is_wide)
        self._fused = fused_kernels(family.spec, family.values(variant), is_gpu=not isinstance(target, CpuTarget))
        self._linked = linked(self._fused, target)
        self._emitters: dict[Choice, Emitter] = {}

    @functools.cached_property
    def _units(self) -> list[Unit]:
        """Of each linked set. Those that compute the same nodes, as the phases of a data gradient do, share theirs."""
        groups = dict.fromkeys(_group(siblings) for work in self._linked for siblings in work.groups)
        numbers, owners, firsts = {group: at for at, group in enumerate(groups)}, dict[int, int](), []
        kernels: defaultdict[int, list[Kernel]] = defaultdict(list)
        for at, work in enumerate(self._linked):
            own = [numbers[_group(siblings)] for siblings in work.groups]
            firsts.append(owners.get(own[0], at))
            owners |= {number: firsts[-1] for number in own if number not in owners}
            kernels[firsts[-1]] += [each.kernel for siblings in work.groups for each in siblings]
        owned: defaultdict[int, set[int]] = defaultdict(set)
        for number, first in owners.items():
            owned[first].add(number)
        units = {
            first: Unit(
                likeness(own, self._given),
                frozenset(owned[first]),
                any(isinstance(kernel.anchor, Contract | Attend) for kernel in own),
            )
            for first, own in kernels.items()
        }
        return [units[first] for first in firsts]

    @property
    def units(self) -> list[Unit]:
        return list(dict.fromkeys(self._units))

    def _batches(self, work: Linked, choice: Choice) -> list[Batch]:
        choice = replace(choice.with_hints(self._given), is_wide=self._given.is_wide)
        emit = self._emitters.setdefault(choice, Emitter(self._target, choice))
        return batches(work, emit, self._target, choice)

    def recipe(self, choice: Choice, by_key: Mapping[str, Choice] | None = None) -> Recipe:
        """`choice` serves the units that `by_key` leaves out."""
        choices = [by_key.get(unit.key, choice) for unit in self._units] if by_key else [choice] * len(self._linked)
        made = [batch for work, own in zip(self._linked, choices) for batch in self._batches(work, own)]
        return _written(self._family, self._fused, made)


def _written(family: Family, fused: Sequence[Fused], emitted_batches: Sequence[Batch]) -> Recipe:
    sources: dict[str, int] = {}
    temporaries: dict[Value, int] = {}
    groups: dict[tuple[tuple[int, ...], str], int] = {}

    def argument(given: launch.Argument) -> Argument:
        if isinstance(given, launch.Number):
            return Argument("number", given.dtype.value, formula(given.index), form=given.form)
        value = given.value
        if isinstance(value, Supplied):
            return Argument(value.kind, value.dtype.value, value.position, isinstance(given, launch.Pointer))
        if isinstance(given, launch.ByValue):
            return Argument("value", value.dtype.value, value.position)
        if value.position is None:
            return Argument(
                "workspace", value.dtype.value, temporaries.setdefault(value, len(temporaries)), given.is_written
            )
        return Argument("tensor", value.dtype.value, value.position, given.is_written)

    steps, alternatives = [], 1
    last_work = {node: work for work in fused for node in work.nodes}
    for siblings, launches in emitted_batches:
        work = siblings[0]
        is_first_pass = isinstance(work.kernel.anchor, Reduce) and last_work[work.nodes[-1]] is not work
        group = groups.setdefault(_group(siblings), len(groups))
        for emitted, amount in zip(launches, work_of([each.kernel for each in siblings], launches)):
            made = named(emitted, family.spec, [each.nodes for each in siblings], is_first_pass)
            alternatives = max(alternatives, made.alternatives)
            steps.append(
                Step(
                    made.name,
                    sources.setdefault(made.source, len(sources)),
                    group,
                    list(map(argument, made.arguments)),
                    list(map(formula, made.grid)),
                    list(made.block),
                    made.scratch,
                    made.schedule,
                    made.purpose.value,
                    sorted(made.notes),
                    amount,
                )
            )
    return Recipe(
        list(sources),
        steps,
        [FusedNodes(list(nodes), reason) for nodes, reason in groups],
        [formula(value.nbytes) for value in temporaries],
        list(_in_place_pairs([kernel for work in fused for kernel in _in_order(work.kernel)])),
        alternatives,
    )


def _in_order(kernel: Kernel) -> list[Kernel]:
    """Its reads and writes, launch by launch. A row kernel reads for its statistics, and leaves only their stores."""
    if not (isinstance(kernel.anchor, Rows) and (statistics := kernel.statistics)):
        return kernel.in_turn
    assert isinstance(statistics.anchor, Reduce)
    columns = Reduction(statistics.anchor.combiner, statistics.anchor.operands, ())
    anchor = replace(kernel.anchor, reductions=(*kernel.anchor.reductions, columns))
    return [Kernel(anchor, kernel.stores, kernel.input_stores), Kernel(Map(statistics.anchor.axes), statistics.stores)]


def _in_place_pairs(kernels: Sequence[Kernel]) -> Iterator[list[int]]:
    """An output may replace an input that has had its last read, or has it at the point where the output is stored."""
    last_read = {value: at for at, kernel in enumerate(kernels) for value in kernel.reads}
    written: set[Value] = set()
    for at, kernel in enumerate(kernels):
        for output in kernel.writes:
            if output.role is Role.OUTPUT and output not in written:
                for value in kernel.reads:
                    is_updated = kernel.copied is value and _updates(kernels[last_read[value]], value, output)
                    is_last = value.role is Role.INPUT and (last_read[value] == at or is_updated)
                    if is_last and _is_read_in_step(kernel, value, output):
                        assert value.position is not None and output.position is not None
                        yield [value.position, output.position]
        written.update(kernel.writes)


def _updates(kernel: Kernel, value: Value, output: Value) -> bool:
    """Whether it is the part of a scatter that follows the copy, and reads only the elements that it changes."""
    offsets = {load.offset for load in scalar.loads(kernel.exprs) if load.value is value}
    is_index = any(lookup.source is value for lookup in lookups(kernel.indices))
    return kernel.writes == (output,) and offsets == {kernel.stores[0].offset} and not is_index


def _is_read_in_step(kernel: Kernel, value: Value, output: Value) -> bool:
    if (value.dims, value.dtype.itemsize) != (output.dims, output.dtype.itemsize):
        return False
    if any(lookup.source is value for lookup in lookups(kernel.indices)):
        return False
    if scalar.Table(value.dtype, (), value) in scalar.walk(kernel.exprs):
        return False
    stores = [store for store in kernel.stores if store.value is output]
    elsewhere = [*kernel.anchor.operands, *(store.expr for store in kernel.input_stores)]

    def offsets(exprs: Sequence[scalar.Expr]) -> set[object]:
        return {x.offset for x in scalar.walk(exprs) if isinstance(x, scalar.Load) and x.value is value}

    if isinstance(kernel.anchor, Rows) and (last := [x for x in kernel.input_stores if x.value is output]):
        return offsets(kernel.exprs) == {last[0].offset}  # only the last pass stores
    return (
        len(stores) == 1 and not offsets(elsewhere) and offsets([s.expr for s in kernel.stores]) == {stores[0].offset}
    )
