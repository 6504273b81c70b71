"""The reduce kernel for CPUs."""

from __future__ import annotations

from dataclasses import replace

from dnnjit.backends.cpu.axes import Accesses
from dnnjit.backends.cpu.maps import emit_map
from dnnjit.backends.cpu.source import Source, round_up, tile
from dnnjit.backends.cpu.sweeps import Domain, Merge, add_sweep
from dnnjit.backends.cpu.targets import CpuTarget
from dnnjit.backends.launch import Launch, Purpose
from dnnjit.ir import rewrites, scalar
from dnnjit.ir.anchors import Kernel, Reduce, Store, extent, with_results
from dnnjit.ir.binding import flat
from dnnjit.ir.index import Index, Var
from dnnjit.ir.value import Value

_UNROLLED_NODES = 700  # a window of no more expression nodes than this is written out, and becomes a map
_TASK_POINTS = 2**16
_MAX_SPLITS = 256


def emit_reduce(kernel: Kernel, target: CpuTarget, purpose: Purpose = Purpose.MAIN) -> list[Launch]:
    anchor = kernel.anchor
    assert isinstance(anchor, Reduce)
    source = Source(target, kernel.writes)
    lanes, accesses = source.lanes, Accesses.of(anchor.operands, kernel.input_stores)
    kept, over = accesses.vectorized(anchor.axes, lanes), accesses.vectorized(anchor.over, lanes)
    # Lanes along the reduction must be merged with each other at the end.
    along_cols = accesses.cost(over, lanes) + 2 * lanes / extent(over).hint < accesses.cost(kept, lanes)
    if not along_cols and is_small_window(kernel):
        return [emit_map(rewrites.unroll_reduction(kernel), target, purpose)]

    count, length = extent(kept), extent(over)
    if along_cols:
        block = max(1, min(_TASK_POINTS // length.hint, 256))
    else:
        block = round_up(min(max(_TASK_POINTS // length.hint, 512), count.hint), lanes)
    blocks = count.ceil_div(block)
    # The split is the same for any number of threads. It also keeps each running sum short.
    splits = min(
        length.hint * min(block, count.hint) // _TASK_POINTS, max(_MAX_SPLITS // blocks.hint, 1), length.hint // 32
    )
    split = Var("split", splits if splits > 1 and purpose is Purpose.MAIN else 1)

    stores, finish = kernel.stores, []
    if split.extent != 1:
        stores, finishing = rewrites.split_reduction(kernel, kept, split)
        source = Source(target, [*kernel.writes, *(store.value for store in stores)])
        finish = emit_reduce(finishing, target, Purpose.FINISH) if kernel.stores else []
    domain = Domain((), kept, over, lanes) if along_cols else Domain((), over, kept, block)
    states = _add_sweeps(source, replace(kernel, stores=stores), domain, along_cols, block, split)
    width = lanes if along_cols else 1
    schedule = f"reduce, lanes along the {'reduction' if along_cols else 'results'}"
    launch = source.launch(
        "reduce",
        blocks * split.extent,
        schedule + (f", split {split.extent}" if split.extent != 1 else ""),
        purpose,
        kept=count,
        over=length,
        share=length.ceil_div(split.extent.const * width) * width,
        block=block,
        blocks=blocks,
        states=states,
        width=width,
    )
    return [launch, *finish]


def _add_sweeps(
    source: Source, kernel: Kernel, domain: Domain, along_cols: bool, block: int, split: Var
) -> tuple[Value, ...]:
    """Add the sweeps `start`, `merge` and `finish`, and give the tiles of running states that they share."""
    anchor = kernel.anchor
    assert isinstance(anchor, Reduce)
    kept, width = (domain.rows, source.lanes) if along_cols else (domain.cols, 1)
    states = tuple(tile(x.dtype) for x in anchor.combiner.identity)
    slot = Var("slot", extent(kept) * width)
    cleared = [Store(state, slot.index, x) for state, x in zip(states, anchor.combiner.identity)]
    add_sweep(source, "start", Domain((), (), (slot,), block * width), cleared, states)

    unroll = 8 if len(scalar.walk(anchor.operands)) < 16 and len(states) <= 3 and not kernel.input_stores else 4
    merge = Merge(anchor.combiner, anchor.operands, states, along_cols, unroll)
    add_sweep(source, "merge", domain, kernel.input_stores, states, merge)

    by_lane = [tuple(scalar.load(state, flat(kept) * width + lane) for state in states) for lane in range(width)]
    epilogue = with_results(kernel.stores, dict(zip(anchor.results, anchor.combiner.merge_all(by_lane))))
    add_sweep(source, "finish", Domain((split, *domain.batch), (), kept, block), epilogue, states)
    return states


def add_statistics(
    source: Source, statistics: Kernel | None, written: Domain | None, row_blocks: Index
) -> tuple[tuple[Value, ...], list[Launch]]:
    """Let a product's tasks reduce what they have `written` while it is in the cache, if its vectors are columns.

    It gives the tiles of their states, and the launches that do the rest.
    """
    if statistics is None:
        return (), []
    anchor = statistics.anchor
    assert isinstance(anchor, Reduce)
    if written is None or not set(written.rows) <= set(anchor.over):
        return (), emit_reduce(statistics, source.target)
    split = Var("split", row_blocks)
    stores, finishing = rewrites.split_reduction(statistics, written.batch + written.cols, split)
    source.written.update(store.value for store in stores)
    states = _add_sweeps(source, replace(statistics, stores=stores), written, False, written.col_multiple, split)
    return states, emit_reduce(finishing, source.target, Purpose.FINISH)


def is_small_window(kernel: Kernel) -> bool:
    """Whether a reduction is better unrolled."""
    anchor = kernel.anchor
    assert isinstance(anchor, Reduce)
    points = extent(anchor.over).value
    if points is None or points > 72 or kernel.input_stores:
        return False
    return points * len(scalar.walk(anchor.combiner.merge(anchor.results, anchor.operands))) <= _UNROLLED_NODES
