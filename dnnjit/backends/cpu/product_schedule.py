"""Schedules for a matrix product on a CPU.

The *register tile* is a few *rows* by a *panel* of columns. Each step along the *depth*, which is K, broadcasts one
*word* of every row (the elements that one instruction adds up) and multiplies it with vectors from the packed panel.
A *segment* is a contiguous stretch of a row that is read in place. Costs are rough cycles.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from dnnjit._dtypes import DataType
from dnnjit.backends.choice import Choice
from dnnjit.backends.cpu.axes import Accesses
from dnnjit.backends.cpu.decoding import Decoder
from dnnjit.backends.cpu.targets import CpuTarget
from dnnjit.ir import scalar
from dnnjit.ir.anchors import Axes, Contract, Kernel, extent
from dnnjit.ir.binding import Binding
from dnnjit.ir.index import Index, Var
from dnnjit.ir.quantised import Parts, is_quantised
from dnnjit.ir.scalar import FLOAT, Expr

TRANSPOSE_COST = 0.3
STREAM_COST = 0.1  # of a byte that comes from outside a core's own caches
PREPARING_COST = 3.7  # of an element that a launch of its own prepares, with no arithmetic to hide the traffic
_SCATTERED_COST = 1.2  # of an element that a task moves between a panel and lines that nothing has prefetched
TASK_COST = 1500
_WAKING_COST = 3000
CACHE_BYTES = 2**18  # for each of a task's row block, panel and results, so that all stay in a core's L2
_TOKENS = (256, 32, 1024)
MAX_ROWS = 8  # each takes a general register for its pointer
_INSTRUCTIONS = {
    DataType.FLOAT: "vfmadd231ps",
    DataType.DOUBLE: "vfmadd231pd",
    DataType.BFLOAT16: "vdpbf16ps",
    DataType.INT8: "vpdpbusd",
}


@dataclass(frozen=True)
class RegisterTile:
    element: DataType  # of the operands as they are multiplied
    accumulator: DataType
    lanes: int
    vectors: int
    rows: int
    instruction: str  # that multiplies and adds, unless the compiler chooses it

    @property
    def group(self) -> int:
        """The elements in a word, whose products one instruction adds up."""
        return self.accumulator.itemsize // self.element.itemsize

    @property
    def sums_in_float(self) -> bool:
        """Floats multiply faster than integers do, and hold the sum of 1,024 int8 products exactly."""
        return self.element is DataType.FLOAT and self.accumulator is DataType.INT32

    @property
    def panel(self) -> int:
        return self.vectors * self.lanes

    def prefetch_step(self, rows: int) -> int:
        """The bytes to prefetch at each step, if the next panel is to arrive while these rows use the present one."""
        return min(-(-self.panel * self.accumulator.itemsize // -(-rows // self.rows)), 64)

    def cost(self, rows: int, cols: int, depth: int) -> float:
        loads = (self.rows + self.vectors) / (self.rows * self.vectors)
        return rows * -(-cols // self.panel) * self.vectors * (depth / self.group + 6) * (0.9 + loads / 4)


@dataclass(frozen=True)
class Operand:
    expr: Expr
    axes: Axes
    is_weights: bool
    along_depth: bool  # whether its reader's vectors run along the summed axes
    cost: float  # of reading an element
    counts: tuple[int, ...]  # of its rows or columns, at each of the sizes that a schedule must suit
    segment: int = 0  # if it is used where it lies: the contiguous elements behind each pointer
    twins: tuple[Expr, ...] = ()  # further operands, which are read in the same way
    decoder: Decoder | None = None  # in the place of a reader


@dataclass(frozen=True)
class Dataflow:
    """Which operand supplies the rows, the order of the axes, and which way each sweep's vectors run."""

    registers: RegisterTile
    batch: Axes
    over: Axes
    rows: Operand
    cols: Operand
    writes_transposed: bool  # whether the epilogue's vectors run along the rows
    cost: float
    is_matmul: bool  # whose long rows lie far apart, unlike a convolution's

    @property
    def results(self) -> int:
        return 1 + len(self.rows.twins + self.cols.twins)

    @property
    def is_prepared(self) -> bool:
        """Whether the weights are rearranged in a launch of their own."""
        return self.cols.is_weights or (self.rows.is_weights and not self.rows.segment)

    @property
    def is_interleaved(self) -> bool:
        """Whether the products of the batch share lines of memory, as groups do with channels last."""
        offsets = [load.offset for load in scalar.loads([self.rows.expr])]
        steps = [offset.stride(axis) for offset in offsets for axis in self.batch if axis in offset.vars]
        return any(step is not None and abs(step.hint) <= 64 for step in steps)


@dataclass(frozen=True)
class Blocking:
    """What one task takes on."""

    rows: int
    panels: int
    depth: int  # at a time
    splits: int
    cost: float


def register_tile(
    element: DataType, accumulator: DataType, rows: Index, cols: Index, target: CpuTarget
) -> RegisterTile:
    lanes, options = target.vector_bytes // accumulator.itemsize, []
    instruction = _INSTRUCTIONS.get(element, "") if "fma" in target.features else ""
    for vectors in range(target.registers // 8, 0, -1):
        height = min((target.registers - vectors - 2) // vectors, MAX_ROWS)
        if rows.value is not None:
            height = -(-rows.const // -(-rows.const // height))
        if vectors * lanes % (target.vector_bytes // 4) == 0:
            options.append(RegisterTile(element, accumulator, lanes, vectors, height, instruction))
    return min(options, key=lambda option: option.cost(rows.hint, cols.hint, 64))


def element_type(anchor: Contract, target: CpuTarget, choice: Choice) -> DataType:
    given = anchor.operands[0].dtype
    if given is DataType.INT8 and anchor.accumulator is DataType.INT32:
        return given if "avx512_vnni" in target.features else DataType.FLOAT
    is_coded = any(map(is_quantised, anchor.operands))
    if (
        given is DataType.BFLOAT16
        and not is_coded
        and "avx512_bf16" in target.features
        and "FLUSHES_SUBNORMALS" not in choice.avoid
    ):
        return given
    return anchor.accumulator


def group_rows(anchor: Contract) -> Index | None:
    """How many rows the group `batch` has."""
    if not anchor.groups:
        return None
    rows, batch = extent(anchor.rows), Binding(anchor.batch, Var("batch", extent(anchor.batch)).index, True)
    start, end = map(batch.apply, anchor.groups)
    return end - end // (rows + 1) - start


def typical_counts(anchor: Contract) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Of rows and of columns, the main case first. A linear layer meets anything from a sentence to a large batch."""
    rows, cols = extent(anchor.rows), extent(anchor.cols)
    if anchor.groups:  # some are far above the mean, and each block of rows packs the weights again
        return (int(min(max(2 * anchor.typical[1], _TOKENS[0]), rows.hi)),), (cols.hint,)
    if rows.value is None and cols.value and len(anchor.over) == 1 and extent(anchor.batch) == 1:
        return _TOKENS, (cols.const,) * len(_TOKENS)
    return (rows.hint,), (cols.hint,)


def sweep_direction(accesses: Accesses, rows: Axes, cols: Axes, lanes: int, penalty: float) -> tuple[float, bool]:
    """The cost of an element of a tile, and whether to sweep it transposed, at an extra `penalty`."""
    return min(
        (accesses.sweep_cost(rows, cols, lanes), False), (accesses.sweep_cost(cols, rows, lanes) + penalty, True)
    )


def orders(axes: Axes, lanes: int, *users: Accesses) -> list[Axes]:
    natural = tuple(axis for axis in axes if axis.extent != 1)
    return list(dict.fromkeys([natural, *(user.vectorized(axes, lanes) for user in users)]))


def segment_of(expr: Expr, accesses: Accesses, over: Axes, group: int) -> int:
    run = accesses.innermost(over)
    length = extent(run).value
    if not (isinstance(expr, scalar.Load) and run and length and expr.offset.stride(run[-1]) == 1):
        return 0
    if any(not condition.vars.isdisjoint(run) for condition in expr.guard):
        return 0
    least = 1 if run == over and length < 64 else 4 if length <= 1024 else 64
    sizes = (size for size in range(min(length, 1024), least - 1, -1) if length % size == 0 and size % group == 0)
    return next(sizes, 0)


def _with_longer_runs(expr: Expr, axes: Axes, lanes: int) -> Expr:
    """Restate the bounds on a tap as bounds on its position among a few channels, which makes the two one run."""
    ordered = Accesses.of([expr]).ordered(axes)
    if len(ordered) < 2 or (length := ordered[-1].extent.value or lanes) >= lanes:
        return expr
    outer, inner = ordered[-2:]

    def restated(condition: Index) -> Index:
        sign = condition.stride(outer)
        if inner in condition.vars or sign not in (1, -1):
            return condition
        return condition * length + (inner.index if sign == 1 else length - 1 - inner.index)

    def changed(node: Expr) -> Expr:
        if isinstance(node, scalar.Load):
            return scalar.load(node.value, node.offset, map(restated, node.guard))
        return scalar.where(map(restated, node.guard), *node.args) if isinstance(node, scalar.Where) else node

    joined = scalar.rewrite([expr], changed)[0]
    is_better = len(Accesses.of([joined]).innermost(ordered)) > 1 and Accesses.of([joined]).cost(ordered, lanes) < 1
    return joined if is_better else expr


def dataflows(kernel: Kernel, anchor: Contract, target: CpuTarget, choice: Choice) -> list[Dataflow]:
    """The best order of the axes for each choice of the operand that supplies the rows."""
    lanes, element = target.vector_bytes // 4, element_type(anchor, target, choice)
    sides, depth, counts = (anchor.rows, anchor.cols), extent(anchor.over).hint, typical_counts(anchor)
    exprs = [
        scalar.cast(Parts.of(x).whole if is_quantised(x) and element is FLOAT else x, element) for x in anchor.operands
    ]
    decoder = Decoder.of(exprs[1], anchor.over) if element is FLOAT and len(exprs) == 2 else None
    twins = (), tuple(exprs[2:])
    # The taps are summed over, except in a weight gradient.
    exprs = [_with_longer_runs(_with_longer_runs(x, anchor.over, lanes), side, lanes) for x, side in zip(exprs, sides)]
    written, read = Accesses.of(stores=kernel.stores), [Accesses.of([expr]) for expr in exprs]

    def options(r: int, c: int) -> Iterator[Dataflow]:
        registers = register_tile(element, anchor.accumulator, extent(sides[r]), extent(sides[c]), target)
        m, n, group = counts[r][0], counts[c][0], registers.group
        interleave = 0.1 * (group > 1)
        for over, rows, cols in itertools.product(
            orders(anchor.over, lanes, *read),
            orders(sides[r], lanes, written, read[r]),
            orders(sides[c], lanes, written, read[c]),
        ):
            cost, transposed = sweep_direction(read[r], rows, over, lanes, 0.1 + interleave)
            # Long segments leave a task room for fewer rows, and each task decodes the weights anew.
            segment = 0 if decoder and not anchor.b_is_weights else segment_of(exprs[r], read[r], over, group)
            row_side = Operand(
                exprs[r], rows, anchor.b_is_weights and r == 1, not transposed, cost * (not segment), counts[r], segment
            )
            cost, transposed = sweep_direction(read[c], over, cols, lanes, TRANSPOSE_COST / group - interleave)
            col_side = Operand(exprs[c], cols, anchor.b_is_weights and c == 1, transposed, cost + interleave, counts[c])
            if decoder and c == 1 and not col_side.is_weights:
                col_side = replace(col_side, along_depth=True, cost=0.1 + TRANSPOSE_COST, decoder=decoder)
            cost, transposed = sweep_direction(written, rows, cols, lanes, TRANSPOSE_COST)
            cost = registers.cost(m, n, depth) + cost * m * n
            for side, own, other in ((row_side, m, n), (col_side, n, m)):
                cost += side.cost * own * depth * (0.2 if side.is_weights else -(-other // 384))
            row_side, col_side = replace(row_side, twins=twins[r]), replace(col_side, twins=twins[c])
            yield Dataflow(registers, anchor.batch, over, row_side, col_side, transposed, cost, len(anchor.over) == 1)

    pairs = [(0, 1)] if anchor.groups or decoder else [(0, 1), (1, 0)]
    return [min(options(*pair), key=lambda flow: flow.cost) for pair in pairs]


def with_packed_rows(flow: Dataflow, expr: Expr, *twins: Expr) -> Dataflow:
    """The dataflow once its rows have been packed in the order in which they are used, and `expr` loads them."""
    segment = segment_of(expr, Accesses.of([expr]), flow.over, flow.registers.group)
    return replace(
        flow, rows=Operand(expr, flow.rows.axes, True, True, 0 if segment else 0.1, flow.rows.counts, segment, twins)
    )


def even_sizes(total: int, most: int, threads: int) -> list[int]:
    """Sizes of at most `most` that cut `total` into nearly equal parts."""
    fewest = -(-total // max(most, 1))
    counts = [-(-fewest // threads) * threads * factor for factor in (1, 2, 3, 4, 8)]
    counts += [count for count in (fewest, *(2**power for power in range(threads.bit_length()))) if count >= fewest]
    return sorted({-(-total // count) for count in counts})


def parallel_cost(tasks: int, each: float, threads: int) -> float:
    """Threads seldom run at one pace, so part of a task is lost at the end even when the tasks divide evenly."""
    return (-(-tasks // threads) + 0.08 * (threads > 1)) * (each + TASK_COST) + _WAKING_COST * (min(tasks, threads) > 1)


def depth_for(flow: Dataflow, splits: int, target: CpuTarget) -> int:
    """How much of the depth a task takes at a time: whole segments, in passes of nearly equal length."""
    rows, group = flow.rows, flow.registers.group
    unit = rows.segment or target.vector_bytes // 4 * group
    with_panels = 1024 if flow.registers.sums_in_float else 1152
    deepest = (with_panels if flow.cols.is_weights else 512 if rows.is_weights else 256) * group
    units = -(-extent(flow.over).hint // (unit * splits))
    return unit * -(-units // -(-units // max(deepest // unit, 1)))


def blockings(flow: Dataflow, target: CpuTarget, choice: Choice) -> list[Blocking]:
    registers, rows, cols = flow.registers, flow.rows, flow.cols
    m, n, k = rows.counts[0], cols.counts[0], extent(flow.over).hint
    size, batch, all_panels = registers.element.itemsize, extent(flow.batch).hint, -(-n // registers.panel)
    unit = rows.segment or target.vector_bytes // 4 * registers.group
    found = []
    worth_trying = split_counts(k, m * n * batch, target) * (len(rows.counts) == 1)
    for splits in [min(choice.split_k, -(-k // unit))] if choice.split_k else [1, *worth_trying]:
        units = -(-k // (unit * splits))
        depth = depth_for(flow, splits, target)
        passes = -(-units * unit // depth)
        for height in even_sizes(m, min(CACHE_BYTES // (depth * size), 512), target.threads):
            result_bytes = height * registers.panel * registers.accumulator.itemsize * flow.results
            keeps_sums = passes * flow.results > 1 or extent(flow.over).value is None
            for panels in even_sizes(
                all_panels, CACHE_BYTES // result_bytes if keeps_sums else all_panels, target.threads
            ):
                blocks = Blocking(height, panels, depth, splits, 0)
                costs = [
                    _cost(flow, blocks, units * unit, *case, target) * m * n / math.prod(case)
                    for case in zip(rows.counts, cols.counts)
                ]
                found.append(replace(blocks, cost=sum(costs) / len(costs)))
    return sorted(found, key=lambda blocks: blocks.cost)


def _cost(flow: Dataflow, blocks: Blocking, share: int, m: int, n: int, target: CpuTarget) -> float:
    """With `m` rows and `n` columns, and `share` of the depth in each task."""
    registers, size = flow.registers, flow.registers.element.itemsize
    all_panels = -(-n // registers.panel)
    height, width = min(blocks.rows, m), min(blocks.panels, all_panels) * registers.panel
    each = registers.cost(max(height, registers.rows), width, share)
    each += height * share * (flow.rows.cost + STREAM_COST * size)
    each += width * share * (flow.cols.cost * (not flow.cols.is_weights) + STREAM_COST * size)
    each += height * width * 0.6 * (blocks.splits > 1)
    if flow.is_matmul:
        each += width * share * _SCATTERED_COST * (not flow.cols.is_weights)
        each += height * width * _SCATTERED_COST * (flow.writes_transposed + 2 * (blocks.splits > 1))
    tasks = extent(flow.batch).hint * blocks.splits * -(-m // blocks.rows) * -(-all_panels // blocks.panels)
    return parallel_cost(tasks, each * flow.results, target.threads)


def split_counts(depth: int, results: int, target: CpuTarget) -> list[int]:
    """The splits worth trying. Their partial results must stay small beside the operands."""
    counts = (target.threads * factor for factor in (1, 2, 4, 8))
    return [count for count in counts if count > 1 and depth >= 256 * count and results * count <= 2**22]
