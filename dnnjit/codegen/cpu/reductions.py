"""The reduce kernel for CPUs."""

from __future__ import annotations

import itertools

from dnnjit.codegen.cpu.maps import emit_map
from dnnjit.codegen.cpu.source import Source, round_up, tile
from dnnjit.codegen.cpu.sweeps import Domain, Merge, add_sweep, with_results
from dnnjit.codegen.launch import Launch, Purpose
from dnnjit.ir import scalar
from dnnjit.ir.anchors import Axes, Kernel, Map, Reduce, Store, extent
from dnnjit.ir.combiners import Combiner
from dnnjit.ir.index import Index, Var
from dnnjit.ir.value import Value
from dnnjit.schedule.cpu_axes import Accesses, flat
from dnnjit.schedule.processors import CpuTarget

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
    if not along_cols and (unrolled := _unrolled(kernel, anchor)):
        return [emit_map(unrolled, target, purpose, "reduce")]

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

    states = tuple(tile(part.dtype) for part in anchor.combiner.identity)
    width = lanes if along_cols else 1
    parts = [tuple(scalar.load(state, flat(kept) * width + lane) for state in states) for lane in range(width)]
    results = anchor.combiner.merge_all(parts)
    finish = []
    if split.extent == 1:
        epilogue = with_results(kernel.stores, dict(zip(anchor.results, results)))
    else:
        partials, finishing = split_off(kernel, anchor.combiner, kept, split)
        epilogue = [Store(value, flat((split, *kept)), result) for value, result in zip(partials, results)]
        source = Source(target, [*kernel.writes, *partials])
        finish = emit_reduce(finishing, target, Purpose.FINISH) if kernel.stores else []

    slot = Var("slot", count * width)
    cleared = [Store(state, slot.index, part) for state, part in zip(states, anchor.combiner.identity)]
    add_sweep(source, "start", Domain((), (), (slot,), block * width), cleared, states)
    unroll = 8 if len(scalar.walk(kernel.exprs)) < 30 and len(states) <= 3 and not kernel.input_stores else 4
    domain = Domain((), kept, over, lanes) if along_cols else Domain((), over, kept, block)
    merge = Merge(anchor.combiner, anchor.operands, states, along_cols, unroll)
    add_sweep(source, "merge", domain, kernel.input_stores, states, merge)
    add_sweep(source, "finish", Domain((split,), (), kept, block), epilogue, states)
    schedule = f"reduce, lanes along the {'reduction' if along_cols else 'results'}"
    launch = source.launch(
        "reduce",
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


def split_off(kernel: Kernel, combiner: Combiner, axes: Axes, split: Var) -> tuple[list[Value], Kernel]:
    """Temporaries for partial results, laid out by split and then `axes`, and the kernel that merges them."""
    partials = [Value.temporary(part.dtype, [split.extent * extent(axes)]) for part in combiner.identity]
    operands = tuple(scalar.load(value, flat((split, *axes))) for value in partials)
    return partials, Kernel(Reduce(axes, (split,), combiner, operands), kernel.stores)


def _unrolled(kernel: Kernel, anchor: Reduce) -> Kernel | None:
    points = extent(anchor.over).value
    if points is None or kernel.input_stores:
        return None
    merging = anchor.combiner.merge(anchor.results, anchor.operands)
    if points > 64 or points * len(scalar.walk(merging)) > _UNROLLED_NODES:
        return None
    states = [
        tuple(scalar.substitute(anchor.operands, dict(zip(anchor.over, map(Index.of, point)))))
        for point in itertools.product(*(range(axis.extent.const) for axis in anchor.over))
    ]
    results = dict(zip(anchor.results, anchor.combiner.merge_all(states)))
    return Kernel(Map(anchor.axes), tuple(with_results(kernel.stores, results)))
