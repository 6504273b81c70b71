"""The kernels that keep to an order: scans and sorts."""

from __future__ import annotations

from collections.abc import Collection

from dnnjit.backends.choice import Choice
from dnnjit.backends.gpu import access
from dnnjit.backends.gpu.scope import Scope
from dnnjit.backends.gpu.source import Source
from dnnjit.backends.gpu.sweeps.schedule import THREADS
from dnnjit.backends.gpu.targets import GpuTarget
from dnnjit.backends.launch import Launch, Purpose
from dnnjit.ir import scalar
from dnnjit.ir.anchors import Kernel, Scan, Sort, extent
from dnnjit.ir.binding import Binding, bind, bind_stores
from dnnjit.ir.index import Index
from dnnjit.ir.sorting import SortMemory

_SHARED_LENGTH = 16  # from which a wave shares a running sum along contiguous memory
_MOST_THREADS = 1024
_PIECE = 4**5  # keys. An even number of merges leaves a sorted piece in the half where it began


def emit(kernel: Kernel, target: GpuTarget, choice: Choice) -> list[Launch]:
    anchor = kernel.anchor
    assert isinstance(anchor, Scan | Sort)
    if isinstance(anchor, Sort):
        return _sort(kernel, anchor, target, choice)
    return [_scan(kernel, anchor, target, choice)]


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


def _sort(kernel: Kernel, anchor: Sort, target: GpuTarget, choice: Choice) -> list[Launch]:
    """A block sorts a row. For a long one, blocks first sort its pieces, and that block only merges those."""
    memory, rows, length = SortMemory.of(kernel), extent(anchor.rows), extent(anchor.over)
    piece = _PIECE if length.hint > 4 * _PIECE else 0
    threads = min(max(access.round_up_to_power(length.hint // 2), target.wave), _MOST_THREADS)

    def launch(blocks: Index, threads: int, schedule: str, unused: Collection[str], is_finish: bool = False) -> Launch:
        source = Source(target, choice, (), [*kernel.writes, memory.spare_keys, memory.spare_origins])
        used = {name: value for name, value in memory._asdict().items() if value and name not in unused}
        source.roles |= {value: f"all_{name}" for name, value in used.items()}
        index = Scope(source).index
        return source.launch(
            "sort",
            blocks,
            threads,
            f"sort by merging: {threads} threads {schedule}",
            Purpose.FINISH if is_finish else Purpose.MAIN,
            key=memory.keys.dtype.gpu,
            rows=index(rows),
            length=index(length),
            kept=index(anchor.place.extent),
            piece=piece,
            is_finish=is_finish,
            pointers={"ties": None} | {name: source.pointer(value) for name, value in used.items()},
        )

    if not piece:
        return [launch(rows, threads, "a row", ())]
    pieces = launch(rows * length.ceil_div(piece), THREADS, f"for each {piece} keys", ("origins", "ties"))
    return [pieces, launch(rows, threads, "a row", ("keys",), is_finish=True)]
