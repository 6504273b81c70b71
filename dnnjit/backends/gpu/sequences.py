"""The kernels that keep to an order: scans and sorts."""

from __future__ import annotations

from dnnjit.backends.choice import Choice
from dnnjit.backends.gpu import access
from dnnjit.backends.gpu.scope import Scope
from dnnjit.backends.gpu.source import Source
from dnnjit.backends.gpu.sweep_schedule import THREADS
from dnnjit.backends.gpu.targets import GpuTarget
from dnnjit.backends.launch import Launch
from dnnjit.ir import scalar
from dnnjit.ir.anchors import Kernel, Scan, Sort, extent
from dnnjit.ir.binding import Binding, bind, bind_stores
from dnnjit.ir.sorting import SortMemory

_SHARED_LENGTH = 16  # from which a wave shares a running sum along contiguous memory
_MOST_THREADS = 1024


def emit(kernel: Kernel, target: GpuTarget, choice: Choice) -> Launch:
    anchor = kernel.anchor
    assert isinstance(anchor, Scan | Sort)
    return _scan(kernel, anchor, target, choice) if isinstance(anchor, Scan) else _sort(kernel, anchor, target, choice)


def _scan(kernel: Kernel, anchor: Scan, target: GpuTarget, choice: Choice) -> Launch:
    source = Source(target, choice, kernel.exprs, kernel.writes)
    places = access.largest(map(access.place, kernel.stores)), access.largest(scalar.loads(anchor.operands))
    axes = access.in_memory_order(anchor.axes, *places)
    is_shared = axes[-1:] == (anchor.step,) and anchor.length.hint >= _SHARED_LENGTH
    team, kept = target.wave if is_shared else 1, access.without(axes, (anchor.step,))
    item, step = source.variable("item", extent(kept)), source.variable("step", anchor.step.extent)
    source.global_names |= {"total", "term", "member", "length", "group_sum"}
    bindings = [Binding(kept, item.index, True), Binding((anchor.step,), step.index, True)]

    setup = Scope(source)
    taking, giving = setup.inner(step), setup.inner(step)
    term, start = bind(anchor.operands, bindings)
    texts = {"length": setup.index(bindings[0].apply(anchor.length)), "start": setup.values([start])[0]}
    taking.lines.append(f"term = {taking.values([term])[0]};")
    giving.hold(anchor.total, "total")
    giving.store(bind_stores(kernel.stores, bindings))
    return source.launch(
        "scan",
        (item.extent * team).ceil_div(THREADS),
        THREADS,
        f"scan: {team} threads a sum",
        index=source.type_of((item.extent * team + THREADS) * 2),
        steps=source.type_of(step.extent + team),
        items=setup.index(item.extent),
        kind=anchor.total.dtype.gpu,
        team=team,
        is_running=anchor.is_running,
        setup=setup,
        taking=taking,
        giving=giving,
        texts=texts,
    )


def _sort(kernel: Kernel, anchor: Sort, target: GpuTarget, choice: Choice) -> Launch:
    memory = SortMemory.of(kernel)
    source, length = (
        Source(target, choice, (), [*kernel.writes, memory.spare_keys, memory.spare_origins]),
        extent(anchor.over),
    )
    named = memory._asdict()
    source.roles |= {value: f"all_{name}" for name, value in named.items() if value}
    scope = Scope(source)
    threads = min(max(access.round_up_to_power(length.hint // 2), target.wave), _MOST_THREADS)
    return source.launch(
        "sort",
        extent(anchor.rows),
        threads,
        f"sort by merging: {threads} threads a row",
        key=memory.keys.dtype.gpu,
        rows=scope.index(extent(anchor.rows)),
        length=scope.index(length),
        kept=scope.index(anchor.place.extent),
        pointers={name: value and source.pointer(value) for name, value in named.items()},
    )
