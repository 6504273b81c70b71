"""From a family of graphs to a recipe: fuse, emit, and write the launches down as data."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from dnnjit import backends
from dnnjit._spec import Role
from dnnjit.backends import launch
from dnnjit.backends.choice import Choice
from dnnjit.backends.cpu.targets import CpuTarget
from dnnjit.compiler.families import Family, Variant
from dnnjit.compiler.launching import batches
from dnnjit.compiler.lowering import fused_kernels
from dnnjit.compiler.naming import named
from dnnjit.compiler.recipe import Argument, FusedNodes, Recipe, Step, formula
from dnnjit.compiler.repeats import Emitter
from dnnjit.compiler.work import work_of
from dnnjit.ir import scalar
from dnnjit.ir.anchors import Kernel, Map, Reduce, Reduction, Rows
from dnnjit.ir.index import lookups
from dnnjit.ir.value import Supplied, Value


def make_recipe(family: Family, variant: Variant, target: backends.Target, choice: Choice) -> Recipe:
    fused = fused_kernels(family.spec, family.values(variant), is_gpu=not isinstance(target, CpuTarget))
    emit = Emitter(target, replace(choice, is_wide=variant.is_wide))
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
    for siblings, launches in batches(fused, emit, target, choice):
        work, nodes = siblings[0], tuple(sorted({node for each in siblings for node in each.nodes}))
        is_first_pass = isinstance(work.kernel.anchor, Reduce) and last_work[work.nodes[-1]] is not work
        group = groups.setdefault((nodes, work.reason), len(groups))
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
    stores = [store for store in kernel.stores if store.value is output]
    elsewhere = [*kernel.anchor.operands, *(store.expr for store in kernel.input_stores)]

    def offsets(exprs: Sequence[scalar.Expr]) -> set[object]:
        return {x.offset for x in scalar.walk(exprs) if isinstance(x, scalar.Load) and x.value is value}

    if isinstance(kernel.anchor, Rows) and (last := [x for x in kernel.input_stores if x.value is output]):
        return offsets(kernel.exprs) == {last[0].offset}  # only the last pass stores
    return (
        len(stores) == 1 and not offsets(elsewhere) and offsets([s.expr for s in kernel.stores]) == {stores[0].offset}
    )
