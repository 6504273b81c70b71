"""A large linear layer by one level of Strassen's method: seven products of half the size, in place of eight.

A task halves its rows and the depth, and pairs each panel of columns with the next. The sums of the weights' quarters
are prepared. Each row and column is first scaled by a power of two, so that none drowns in its partner's rounding.
"""

from __future__ import annotations

from dataclasses import dataclass

from dnnjit._dtypes import DataType
from dnnjit.backends.cpu.axes import Accesses
from dnnjit.backends.cpu.product_schedule import STREAM_COST, RegisterTile, even_sizes, parallel_cost, register_tile
from dnnjit.backends.cpu.row_pointers import add_result_finder, add_row_finder
from dnnjit.backends.cpu.source import Source, round_up
from dnnjit.backends.cpu.sweeps import Domain, add_reader, add_writer
from dnnjit.backends.cpu.targets import CpuTarget
from dnnjit.backends.launch import Launch, Purpose
from dnnjit.ir import scalar
from dnnjit.ir.anchors import Axes, Contract, Kernel, extent
from dnnjit.ir.index import Index
from dnnjit.ir.value import Value

FLOAT = DataType.FLOAT
_LEAST_ROWS, _LEAST_SIDE, _MOST_DEPTH = 96, 256, 2**14
_MOST_HEIGHT = 102  # pairs of rows
_DEEPEST = 512  # of half the depth, at a time
_SUM_BYTES = 2**20  # of a task
_MIXING_COST = 1.2  # for each element of a task's rows, to scale it and add it to others
_CHUNK = 128  # of the depth, that preparing transposes at a time
_STREAMED_BYTES = 2**16  # of a tensor that the epilogue touches, from which it is prefetched
_NOTES = ["WINOGRAD"]


@dataclass(frozen=True)
class Strassen:
    registers: RegisterTile
    rows: Axes
    cols: Axes
    height: int  # a task's pairs of rows
    pairs: int  # and of panels
    cost: float  # as a blocking's


def strassen_schedule(kernel: Kernel, anchor: Contract, target: CpuTarget, typical_rows: int) -> Strassen | None:
    if len(anchor.operands) > 2 or len(anchor.over) > 1 or extent(anchor.batch) != 1 or kernel.statistics:
        return None
    (a, b), (axis,), lanes = anchor.operands, anchor.over, target.vector_bytes // 4
    n, k = extent(anchor.cols).value or 0, axis.extent.value or 0
    if not anchor.b_is_weights or extent(anchor.rows).lo < _LEAST_ROWS or min(n, k) < _LEAST_SIDE:
        return None
    if k % (2 * lanes) or k > _MOST_DEPTH or anchor.accumulator is not FLOAT:
        return None
    if not (isinstance(a, scalar.Load) and isinstance(b, scalar.Load)) or a.guard or b.guard or a.dtype is not FLOAT:
        return None
    written = Accesses.of(stores=kernel.stores)
    rows, cols = written.ordered(anchor.rows), written.ordered(anchor.cols)
    if a.offset.stride(axis) != 1 or b.offset.stride(axis) is None:
        return None
    if written.sweep_cost(rows, cols, lanes) > written.sweep_cost(cols, rows, lanes):
        return None
    registers = register_tile(FLOAT, FLOAT, extent(rows).ceil_div(2), Index.of(-(-n // 2)), target)
    m = extent(rows).value or max(typical_rows, int(extent(rows).lo))
    all_pairs, found = -(-n // (2 * registers.panel)), []
    for height in even_sizes(-(-m // 2), _MOST_HEIGHT, target.threads):
        for pairs in even_sizes(all_pairs, _SUM_BYTES // (16 * height * registers.panel), target.threads):
            width = 2 * pairs * registers.panel
            each = 7 * registers.cost(max(height, registers.rows), width // 2, k // 2)
            each += 2 * height * (k * _MIXING_COST + width / lanes) + width * k * 7 * STREAM_COST
            tasks = -(-m // (2 * height)) * -(-all_pairs // pairs)
            found.append(Strassen(registers, rows, cols, height, pairs, parallel_cost(tasks, each, target.threads)))
    return min(found, key=lambda schedule: schedule.cost)


def _prepare(anchor: Contract, plan: Strassen, target: CpuTarget) -> tuple[Value, Launch]:
    """For each pair of panels: its columns' scales, and the seven panels of sums."""
    panel, cols, depth = plan.registers.panel, extent(plan.cols).const, extent(anchor.over).const
    pairs, weights = -(-cols // (2 * panel)), anchor.operands[1]
    packed = Value.temporary(FLOAT, [Index.of(pairs * (2 + 7 * depth // 2) * panel)])
    source = Source(target, [packed])
    source.headers.update(["transpose.h", "strassen.h"])
    along_depth, pitch = scalar.loads([weights])[0].offset.stride(anchor.over[0]) == 1, _CHUNK + source.lanes
    if along_depth:
        add_reader(source, "read_cols", Domain((), plan.cols, anchor.over, _CHUNK), weights, pitch)
    else:
        add_reader(source, "read_cols", Domain((), anchor.over, plan.cols, panel), weights, panel)
    return packed, source.launch(
        "strassen_weights",
        Index.of(pairs),
        f"weights into Strassen's seven sums, in panels of {panel}",
        Purpose.PREPARE,
        _NOTES,
        packed=packed,
        panel=panel,
        cols=cols,
        depth=depth,
        chunk=_CHUNK,
        depth_pitch=pitch,
        along_depth=along_depth,
    )


def emit_strassen(kernel: Kernel, anchor: Contract, plan: Strassen, target: CpuTarget) -> list[Launch]:
    packed, preparing = _prepare(anchor, plan, target)
    source, registers, (a, b) = Source(target, kernel.writes), plan.registers, anchor.operands
    source.headers.add("strassen.h")
    rows, cols, depth = extent(plan.rows), extent(plan.cols), extent(anchor.over).const
    add_row_finder(source, Domain((), plan.rows, anchor.over), a, depth)
    add_row_finder(source, Domain((), plan.cols, anchor.over), b, depth, "find_col")
    add_writer(
        source, "write", Domain((), plan.rows, plan.cols, registers.panel), kernel.stores, FLOAT, registers.panel
    )
    streams = add_result_finder(source, Domain((), plan.rows, plan.cols), kernel.stores, _STREAMED_BYTES)
    chunk = round_up(-(-depth // 2 // -(-depth // 2 // _DEEPEST)), source.lanes)
    width = 2 * plan.pairs * registers.panel
    launch = source.launch(
        "strassen",
        rows.ceil_div(2 * plan.height) * cols.ceil_div(width),
        f"Strassen, {registers.rows}x{registers.panel} registers, tasks of {2 * plan.height}x{width}x{2 * chunk}",
        notes=_NOTES,
        plan=plan,
        registers=registers,
        packed=packed,
        rows=rows,
        cols=cols,
        depth=depth,
        chunk=chunk,
        pitch=(chunk // source.lanes | 1) * source.lanes,
        col_blocks=cols.ceil_div(width),
        weight_step=scalar.loads([b])[0].offset.stride(anchor.over[0]),
        table_pitch=0,
        streams=streams,
        prefetch_bytes=8 * registers.panel,
        step=1,
        prefetch_step=registers.prefetch_step(plan.height),
        is_ragged=plan.height % registers.rows != 0 or rows.multiple_of % (2 * plan.height) != 0,
    )
    return [preparing, launch]
