"""The attend kernel for CPUs."""

from __future__ import annotations

import math
from collections.abc import Sequence

from dnnjit._dtypes import DataType
from dnnjit.backends.choice import Choice
from dnnjit.backends.cpu.attention.across import Across
from dnnjit.backends.cpu.attention.blocks import Blocks
from dnnjit.backends.cpu.attention.matrices import Matrix, add_matrix_reader
from dnnjit.backends.cpu.attention.pairs import Pairs, add_key_ranges
from dnnjit.backends.cpu.attention.prefetching import Prefetching
from dnnjit.backends.cpu.attention.schedule import Schedule, both_ways, panel_vectors, schedule
from dnnjit.backends.cpu.reductions import emit_reduce
from dnnjit.backends.cpu.source import Source, round_up, tile
from dnnjit.backends.cpu.sweeps import Domain, add_sweep
from dnnjit.backends.cpu.targets import CpuTarget
from dnnjit.backends.launch import Launch, Purpose
from dnnjit.ir import rewrites, scalar
from dnnjit.ir.anchors import Attend, Kernel, Store, extent, with_results
from dnnjit.ir.binding import Binding, bind_stores, flat
from dnnjit.ir.index import ZERO, Var
from dnnjit.ir.scalar import FLOAT, Expr

_PREFETCH_ROWS = 48  # a block is prefetched in the time that up to this many rows take over the one before


def emit_attend(kernel: Kernel, target: CpuTarget, choice: Choice) -> list[Launch]:
    anchor = kernel.anchor
    assert isinstance(anchor, Attend)
    plan = schedule(anchor, target, choice.split_k)
    if kernel.statistics:
        if not plan.is_wide or choice.split_k > 1:
            return [launch for each in kernel.in_turn for launch in emit_attend(each, target, choice)]
        plan = both_ways(anchor, plan)
    stores, split, after = kernel.stores, Var("split", plan.splits), []
    if plan.splits > 1:
        stores, finishing = rewrites.split_reduction(kernel, anchor.axes, split)
        after = emit_reduce(finishing, target, Purpose.FINISH)
    source = Source(target, [store.value for store in stores])
    source.headers |= {"functions.h", "transpose.h", "weighted_sums.h"}

    pairs, blocks = Pairs(source, anchor, plan), Blocks(source, anchor, plan)
    own = [_own(f"own{at}", a, depth, plan, source.lanes) for at, (depth, a, _) in enumerate(anchor.products)]
    copied = [block.matrix for block in blocks.distinct if not block.address]
    if across := kernel.statistics and Across(source, kernel.statistics, plan):
        copied.append(across.values)
        after = emit_reduce(across.finishing, target, Purpose.FINISH)
    staging = [add_matrix_reader(source, matrix) for matrix in (*own, *copied, *pairs.staged.values())]
    add_key_ranges(source, anchor, plan)
    cols = round_up(anchor.col.extent.const, source.lanes)
    written = Domain((split, *plan.batch), plan.rows, (anchor.col,))
    _add_writers(source, anchor, stores, written, plan.tile * cols)

    # With one row there is no arithmetic to hide prefetches behind, and the processor's own do better.
    wanted = [block.matrix for block in blocks.distinct if plan.tile > 1 or not block.address]
    prefetching = Prefetching(source, may_look_up=pairs.mask.rest is None)
    for matrix in (*own, *wanted, *pairs.staged.values()):
        prefetching.add(matrix.name, matrix.domain, scalar.loads([matrix.expr]), (matrix.height, matrix.width))
    touched: list[Store | scalar.Load] = [*stores, *scalar.loads(store.expr for store in stores)]
    prefetching.add("results", written, touched, (plan.tile * plan.tiles, cols))
    launch = source.launch(
        "attend",
        extent(plan.batch) * (plan.shares or plan.row_blocks * plan.splits),
        str(plan),
        anchor=anchor,
        plan=plan,
        pairs=pairs,
        own=own,
        across=across,
        others=blocks.of_products,
        values=blocks.of_values,
        blocks=blocks.distinct,
        staging=max(*staging, plan.tile * cols * len(anchor.values)),
        batches=extent(plan.batch),
        rows=extent(plan.rows),
        heads=extent(anchor.over[:-1]),
        cols=cols,
        vectors=panel_vectors(target),
        log2e=math.log2(math.e),
        float32=FLOAT,
        word=DataType.INT64,
        wanted=wanted,
        spans=prefetching.spans * max(plan.tiles, 2),  # a task lists all of its tiles, and two blocks
        pace=max(min(plan.tile, _PREFETCH_ROWS) // anchor.values[0].dtype.itemsize, 1),
    )
    return [launch, *after]


def _own(name: str, operand: Expr, depth: Var, plan: Schedule, lanes: int) -> Matrix:
    """A product's operand at a tile of rows."""
    expr, width = scalar.cast(operand, FLOAT), depth.extent.const
    if plan.is_wide:
        return Matrix(name, Domain(plan.batch, (depth,), plan.rows), expr, width, plan.tile, plan.tile)
    return Matrix(name, Domain(plan.batch, plan.rows, (depth,)), expr, plan.tile, width, round_up(width, lanes))


def _add_writers(source: Source, anchor: Attend, stores: Sequence[Store], domain: Domain, plane: int) -> None:
    """Add `write`, and `write_rows` for the stores that have no column. They take sums, greatest scores and totals."""
    tiles, pitch = [tile(FLOAT) for _ in range(3)], round_up(anchor.col.extent.const, source.lanes)
    results = [scalar.load(tiles[0], domain.position(pitch) + at * plane) for at in range(len(anchor.values))]
    results += [scalar.load(each, flat(domain.rows)) for each in tiles[1:]]
    stores = with_results(stores, dict(zip(anchor.results, results)))
    once = [store for store in stores if -anchor.col.index in store.guard]
    add_sweep(source, "write", domain, [store for store in stores if store not in once], tiles)
    by_row = bind_stores(once, [Binding((anchor.col,), ZERO, True)])
    add_sweep(source, "write_rows", Domain(domain.batch, (), domain.rows), by_row, tiles)
