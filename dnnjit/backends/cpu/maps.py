"""The map kernel for CPUs."""

from __future__ import annotations

from dataclasses import dataclass

from dnnjit.backends.cpu.axes import Accesses
from dnnjit.backends.cpu.source import Source, round_up, tile
from dnnjit.backends.cpu.sweeps import Domain, add_reader, add_sweep
from dnnjit.backends.cpu.targets import CpuTarget
from dnnjit.backends.launch import Launch, Purpose
from dnnjit.ir import rewrites, scalar
from dnnjit.ir.anchors import Axes, Kernel, extent, with_results
from dnnjit.ir.index import Index
from dnnjit.ir.scalar import Expr

_TASK_ACCESSES = 2**15  # a few microseconds of work: enough to hide the taking of a task
_TRANSPOSED_SIDE = 64
_TOGETHER_NODES = 1600  # of expressions in one loop, for the sake of compiling time


@dataclass(frozen=True)
class _Blocks:
    rows: Index
    cols: int
    col_blocks: Index


def emit_map(kernel: Kernel, target: CpuTarget, purpose: Purpose = Purpose.MAIN) -> Launch:
    source, stores = Source(target, kernel.writes), list(kernel.stores)
    accesses = Accesses.of(stores=stores)
    rows, cols, strided = _arrange(kernel, accesses, source.lanes)
    length = extent(cols)
    if strided:
        width, height = _TRANSPOSED_SIDE, _TRANSPOSED_SIDE
    else:
        points = round_up(max(_TASK_ACCESSES * 2 // (len(accesses.offsets) + 1), 1024), source.lanes)
        width = round_up(int(min(points, length.hi)), source.lanes)
        height = max(1, points // round_up(length.hint, source.lanes))
    together = 1 if strided else _rows_together(kernel, accesses.innermost(rows))
    if together > 1:
        line = extent(accesses.innermost(rows)).hint
        height = round_up(height, line if line <= 8 * together else together)
    domain, blocks = Domain((), rows, cols, width, together), _Blocks(Index.of(height), width, length.ceil_div(width))

    transposed = [tile(load.dtype) for load in strided]
    for at, load in enumerate(strided):
        source.headers.add("transpose.h")
        add_reader(source, f"read_transposed{at}", Domain((), cols, rows, height), load, height)
    replaced = {load: scalar.load(value, domain.position(width)) for load, value in zip(strided, transposed)}
    add_sweep(source, "sweep", domain, with_results(stores, replaced), transposed)
    return source.launch(
        "map",
        extent(rows).ceil_div(height) * blocks.col_blocks,
        f"map, {source.lanes} lanes" + (", transposing" if strided else ""),
        purpose,
        rows=extent(rows),
        cols=length,
        blocks=blocks,
        transposed=transposed,
        twins=kernel.copied and (kernel.copied, *kernel.writes),
    )


def emit_packing(operand: Expr, axes: Axes, target: CpuTarget) -> tuple[Launch, Expr]:
    """A launch that copies an operand in the order of `axes`, and the load that takes its place."""
    kernel, load = rewrites.pack(operand, axes)
    return emit_map(kernel, target, Purpose.PREPARE), load


def _rows_together(kernel: Kernel, run: Axes) -> int:
    """How many neighbours along a run to compute at once. It pays where their windows overlap."""
    loads = scalar.loads(kernel.exprs)
    # Each neighbour is one more stream of memory, which a small window does not repay.
    most = min(len(loads) // 7, _TOGETHER_NODES // len(scalar.walk(kernel.exprs)), 7)
    if not run or most < 2:
        return 1
    places = {(load.value, load.offset) for load in loads}
    shared = [load for load in loads if (load.value, load.offset.substitute({run[-1]: run[-1].index + 1})) in places]
    if 2 * len(shared) < len(loads):
        return 1
    length = extent(run).hint
    return min(range(most, 1, -1), key=lambda count: length // count * (count + 3) + length % count * 4)


def _arrange(kernel: Kernel, accesses: Accesses, lanes: int) -> tuple[Axes, Axes, list[Expr]]:
    """The rows, the columns, and the loads that are better made along the rows and transposed."""
    axes = accesses.vectorized(kernel.anchor.axes, lanes)
    cols = accesses.innermost(axes)
    best = (axes[: len(axes) - len(cols)], cols, list[Expr]())

    written = Accesses(tuple(store.offset for store in kernel.stores), accesses.indices)
    axes = written.vectorized(kernel.anchor.axes, lanes)
    if len(found := accesses.runs(axes)) < 2:
        return best
    rows, cols = axes[: -len(found[-1])], found[-1]
    strided = [
        load
        for load in scalar.loads(kernel.exprs)
        if load.offset.stride(cols[-1]) not in (0, 1, 2) and not load.offset.vars.isdisjoint(rows)
    ]
    along_rows = Accesses.of(strided)
    rows = along_rows.vectorized(rows, lanes)
    transposed_cost = along_rows.cost(rows, lanes) + len(strided) / 4 + written.cost(cols, lanes)
    if 0 < len(strided) <= 4 and transposed_cost < accesses.cost(best[0] + best[1], lanes):
        return rows, cols, [*strided]
    return best
