"""The contract kernel for CPUs."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from dnnjit._dtypes import DataType
from dnnjit.backends.choice import Choice
from dnnjit.backends.cpu import product_schedule
from dnnjit.backends.cpu.axes import Accesses
from dnnjit.backends.cpu.dot_schedule import dots_schedule
from dnnjit.backends.cpu.dots import emit_dots
from dnnjit.backends.cpu.maps import emit_map, emit_packing
from dnnjit.backends.cpu.product_schedule import Blocking, Dataflow, Operand
from dnnjit.backends.cpu.reductions import add_statistics, emit_reduce, is_small_window
from dnnjit.backends.cpu.row_pointers import add_result_finder, add_row_finder
from dnnjit.backends.cpu.source import Source, round_up, tile
from dnnjit.backends.cpu.strassen import Strassen, emit_strassen, strassen_schedule
from dnnjit.backends.cpu.sweeps import Domain, add_reader, add_sweep, add_writer
from dnnjit.backends.cpu.targets import CpuTarget
from dnnjit.backends.cpu.thin import emit_thin, thin_schedule
from dnnjit.backends.cpu.winograd import emit_winograd
from dnnjit.backends.cpu.winograd_schedule import Winograd, winograd_schedules
from dnnjit.backends.launch import Launch, Purpose
from dnnjit.ir import rewrites, scalar
from dnnjit.ir.anchors import Contract, Kernel, Store, extent
from dnnjit.ir.binding import Binding, bind, bind_stores
from dnnjit.ir.index import Index, Var
from dnnjit.ir.value import Value

_TWINS = ("", "_twin")  # what ends the names of each operand's functions
_BLOCKINGS_KEPT = 3
_PREFETCH_BYTES = 256  # the bytes that multiply.h prefetches from each place
# Smaller tensors stay in the caches, where prefetching only costs. The processor itself foresees rows better.
_STREAMED_RESULTS, _STREAMED_ROWS = 2**20, 2**22
_PACKED_WORDS = 128  # of depth, in each task that packs weights


def emit_contract(kernel: Kernel, target: CpuTarget, choice: Choice) -> list[Launch]:
    anchor = kernel.anchor
    assert isinstance(anchor, Contract)
    if anchor.groups or anchor.b_is_coded:  # a split would take a launch, or room for every group's sums of all rows
        choice = replace(choice, split_k=1 if anchor.groups else choice.split_k or 1)
    if not (thin := thin_schedule(kernel, anchor, target, choice)):
        return _emit_many(kernel, anchor, target, choice)
    few = [emit_thin(kernel, anchor, thin, target)]
    few += emit_reduce(kernel.statistics, target) if kernel.statistics else []
    if thin.is_used == 1:
        return few
    if anchor.groups:  # each takes the groups that suit it
        return [
            *few,
            *(_only_if(1 - thin.is_used, x, 0) for x in _emit_many(kernel, anchor, target, choice, thin.most)),
        ]
    # Both are compiled at once, and at any size those of one kind have no tasks.
    many = _emit_many(kernel, anchor, target, choice)
    return [*(_only_if(thin.is_used, x, 1) for x in few), *(_only_if(1 - thin.is_used, x, 0) for x in many)]


def _only_if(is_used: Index, launch: Launch, case: int) -> Launch:
    assert launch.part
    tasks = launch.part.blocks * is_used
    return replace(launch, grid=(tasks, *launch.grid[1:]), case=case, part=replace(launch.part, blocks=tasks))


def _emit_many(kernel: Kernel, anchor: Contract, target: CpuTarget, choice: Choice, above: int = 0) -> list[Launch]:
    """Of groups, it takes those with more rows than `above`."""
    if not anchor.groups and (untiled := _untiled(kernel, anchor, target)):
        return untiled + (emit_reduce(kernel.statistics, target) if kernel.statistics else [])
    ranked = sorted(_schedules(kernel, anchor, target, choice), key=lambda option: option[0])
    _, chosen = ranked[min(choice.tile, len(ranked) - 1)]
    if isinstance(chosen, Winograd):
        launches = emit_winograd(kernel, chosen, target)
    elif isinstance(chosen, Strassen):
        launches = emit_strassen(kernel, anchor, chosen, target)
    else:
        launches = _direct(kernel, *chosen, target, above)
    return [replace(launch, alternatives=len(ranked)) for launch in launches]


def _schedules(
    kernel: Kernel, anchor: Contract, target: CpuTarget, choice: Choice
) -> Iterator[tuple[float, Winograd | Strassen | tuple[Dataflow, Blocking]]]:
    """Each with its cost."""
    varying = extent(anchor.batch + anchor.cols + anchor.over).hint * (anchor.b_is_weights and choice.weights_vary)
    varying *= len(anchor.results)
    preparing = varying * product_schedule.PREPARING_COST / target.threads
    direct = []
    for operands in [anchor, replace(anchor, b_is_weights=False)] if varying else [anchor]:
        for flow in product_schedule.dataflows(kernel, operands, target, choice):
            blockings = product_schedule.blockings(flow, target, choice)
            if operands is not anchor:  # Tasks may pack weights in their own caches, if no two pack the same.
                blockings = [blocks for blocks in blockings if blocks.rows >= flow.rows.counts[0]]
            whole = flow.cost * flow.results * extent(anchor.batch).hint / target.threads
            for blocks in blockings[:_BLOCKINGS_KEPT]:
                direct.append(((whole + blocks.cost) / 2 + preparing * flow.is_prepared, (flow, blocks)))
    yield from direct
    if "WINOGRAD" not in choice.avoid and choice.split_k <= 1 and not (anchor.groups or anchor.b_is_coded):
        for schedule in winograd_schedules(kernel, anchor, target):
            yield schedule.cost + preparing * (schedule.side + 2) ** 2 / 9, schedule
        typical_rows = product_schedule.typical_counts(anchor)[0][0]
        may_prepare = not (choice.weights_vary or choice.saves_memory)
        if may_prepare and (fewer := strassen_schedule(kernel, anchor, target, typical_rows)):
            cost, (_, blocks) = min(direct, key=lambda option: option[0])
            yield cost * fewer.cost / blocks.cost, fewer


def _untiled(kernel: Kernel, anchor: Contract, target: CpuTarget) -> list[Launch]:
    """The launches for a product that is too thin for panels. Others give none."""
    if len(anchor.results) > 1:
        as_sums = rewrites.as_reduction(anchor, anchor.operands, kernel.stores)
        return emit_reduce(as_sums, target) if _has_no_reuse(anchor) else []
    if dots := dots_schedule(kernel, anchor, target):
        return emit_dots(kernel, anchor, dots, target)
    return (_as_reduction if _has_no_reuse(anchor) else _across_groups)(kernel, anchor, target)


def _has_no_reuse(anchor: Contract) -> bool:
    """Whether it is a matrix times a vector, or many such side by side, as a depthwise convolution is."""
    sides = sorted(extent(side).hi for side in (anchor.rows, anchor.cols))
    offsets = [load.offset for load in scalar.loads(anchor.operands[:1])]
    are_interleaved = any(offset.stride(axis) == 1 for offset in offsets for axis in anchor.batch)
    return sides[0] == 1 or (are_interleaved and sides[0] <= 8)


def _as_reduction(kernel: Kernel, anchor: Contract, target: CpuTarget) -> list[Launch]:
    a, b = (scalar.cast(operand, anchor.accumulator) for operand in anchor.operands)
    launches = []
    if anchor.b_is_weights and extent(anchor.rows) != 1 and extent(anchor.batch) != 1:
        lanes_axis = Accesses.of([a]).vectorized(anchor.axes, target.vector_bytes // 4)[-1]
        if lanes_axis in anchor.batch:
            packing, b = emit_packing(b, anchor.cols + anchor.over + anchor.batch, target)
            launches.append(packing)
    return launches + emit_reduce(rewrites.as_reduction(anchor, (a, b), kernel.stores), target)


def _across_groups(kernel: Kernel, anchor: Contract, target: CpuTarget) -> list[Launch]:
    """Groups narrower than a vector share one, if they lie side by side and keep their number of channels."""
    width, lanes, channels = extent(anchor.cols).value, target.vector_bytes // 4, anchor.batch + anchor.cols
    if not (anchor.b_is_weights and width and width < lanes and lanes % width == 0 and extent(anchor.batch) != 1):
        return []
    channel = Var("channel", extent(channels))
    merged = [Binding(channels, channel.index, True)]
    a, b = bind([scalar.cast(operand, anchor.accumulator) for operand in anchor.operands], merged)
    stores = bind_stores(kernel.stores, merged)
    if any(x.stride(channel) not in (0, 1) and not x.rounding(channel) for x in Accesses.of([a], stores).offsets):
        return []
    packing, b = emit_packing(b, (*anchor.over, channel), target)
    reduction = rewrites.as_reduction(replace(anchor, batch=(), cols=(channel,)), (a, b), stores)
    if not is_small_window(reduction):
        return []
    return [packing, emit_map(rewrites.unroll_reduction(reduction), target)]


def _add_operand(
    source: Source, name: str, flow: Dataflow, side: Operand, share: int, depth: int, pitches: Sequence[int]
) -> None:
    for suffix, expr in zip(_TWINS, (side.expr, *side.twins)):
        if side.along_depth:
            add_reader(source, name + suffix, Domain(flow.batch, side.axes, flow.over, depth), expr, pitches[0])
        else:
            add_reader(source, name + suffix, Domain(flow.batch, flow.over, side.axes, share), expr, pitches[1])


def _add_patch_reader(source: Source, flow: Dataflow, pitch: int) -> int | None:
    """Read rows of a few short runs, as a first layer has, with the runs side by side. It gives a run's length."""
    rows = flow.rows
    run = Accesses.of([rows.expr]).innermost(flow.over)
    outer = tuple(axis for axis in flow.over if axis not in run)
    if not (rows.along_depth and 1 < extent(outer).hi <= 8 and extent(run).hi <= 32 and extent(flow.over).value):
        return None
    patch, position = tile(rows.expr.dtype), Domain((), rows.axes, flow.over).position(pitch)
    each_run = [[Binding(outer, Index.of(at), True)] for at in range(extent(outer).const)]
    stores = [store for bindings in each_run for store in bind_stores([Store(patch, position, rows.expr)], bindings)]
    add_sweep(source, "read_rows", Domain(flow.batch, rows.axes, run), stores, [patch])
    return extent(run).const


def _depth_pitch(depth: int, flow: Dataflow, lanes: int) -> int:
    """An odd number of vectors, so that rows do not compete for the same sets of the cache."""
    unit = lanes * flow.registers.group
    return (-(-depth // unit) | 1) * unit


def _pack(flow: Dataflow, target: CpuTarget) -> tuple[Value, int, Launch]:
    registers, lanes = flow.registers, target.vector_bytes // 4
    cols, depth = extent(flow.cols.axes).const, extent(flow.over).const
    panels, chunk = -(-cols // registers.panel), _PACKED_WORDS * registers.group
    panel_words, all_panels = round_up(-(-depth // registers.group), lanes), extent(flow.batch) * panels
    word = DataType.INT32 if registers.group > 1 else registers.element
    packed = Value.temporary(word, [all_panels * (panel_words * registers.panel)])
    source, pitch = Source(target, [packed]), _depth_pitch(chunk, flow, lanes)
    source.headers.add("transpose.h")
    _add_operand(source, "read_cols", flow, flow.cols, registers.panel, chunk, (pitch, registers.panel))
    launch = source.launch(
        "pack",
        all_panels * -(-depth // chunk),
        f"weights into panels of {registers.panel}",
        Purpose.PREPARE,
        registers=registers,
        packed=packed,
        cols=cols,
        depth=depth,
        panels=panels,
        panel_words=panel_words,
        chunk=chunk,
        chunks=-(-depth // chunk),
        depth_pitch=pitch,
        along_depth=flow.cols.along_depth,
    )
    return packed, panel_words, launch


def _add_row_reader(source: Source, flow: Dataflow, blocks: Blocking, unit: int, pitches: Sequence[int]) -> int | None:
    """Rows are used where they lie, or copied as patches, or copied plainly. For patches it gives a run's length."""
    if flow.rows.segment:
        domain = Domain(flow.batch, flow.rows.axes, flow.over)
        for suffix, expr in zip(_TWINS, (flow.rows.expr, *flow.rows.twins)):
            add_row_finder(source, domain, expr, flow.rows.segment, f"find_row{suffix}")
        return None
    is_one_block = blocks.splits == 1 and extent(flow.over).hi <= blocks.depth
    if is_one_block and (run := _add_patch_reader(source, flow, pitches[0])):
        return run
    _add_operand(source, "read_rows", flow, flow.rows, blocks.rows, unit, pitches)
    return None


def _direct(kernel: Kernel, flow: Dataflow, blocks: Blocking, target: CpuTarget, above: int) -> list[Launch]:
    assert isinstance(kernel.anchor, Contract)
    registers, lanes = flow.registers, target.vector_bytes // 4
    before, after, packed, panel_words = [], [], [], 0
    if flow.cols.is_weights and extent(flow.cols.axes + flow.over).value:
        for expr in (flow.cols.expr, *flow.cols.twins):
            value, panel_words, launch = _pack(replace(flow, cols=replace(flow.cols, expr=expr, twins=())), target)
            packed.append(value)
            before.append(launch)
    elif flow.rows.is_weights and not flow.rows.segment:
        axes = flow.batch + flow.rows.axes + flow.over
        packings = [emit_packing(expr, axes, target) for expr in (flow.rows.expr, *flow.rows.twins)]
        flow = product_schedule.with_packed_rows(flow, *(load for _, load in packings))
        blocks = replace(blocks, depth=product_schedule.depth_for(flow, blocks.splits, target))
        before += [launch for launch, _ in packings]
    rows, cols, depth = (extent(axes) for axes in (flow.rows.axes, flow.cols.axes, flow.over))
    stores, write_batch = kernel.stores, flow.batch
    writes_transposed = flow.writes_transposed and blocks.splits == 1
    if blocks.splits > 1:
        split, axes = Var("split", blocks.splits), flow.batch + flow.rows.axes + flow.cols.axes
        stores, finishing = rewrites.split_reduction(kernel, axes, split)
        write_batch, after = (split, *flow.batch), emit_reduce(finishing, target, Purpose.FINISH)

    source = Source(target, [store.value for store in stores])
    source.headers.add("transpose.h")
    unit = flow.rows.segment or lanes * registers.group
    share = depth.ceil_div(unit * blocks.splits) * unit
    row_pitch = (-(-(blocks.rows + registers.rows) // lanes) | 1) * lanes
    depth_pitch = _depth_pitch(blocks.depth, flow, lanes)
    read_depth = _add_row_reader(source, flow, blocks, unit, (depth_pitch, row_pitch))
    decoding: dict[str, Any] = {"decoder": None}
    if flow.cols.decoder:
        decoding = flow.cols.decoder.add_to(source, flow.batch, flow.cols.axes, 1)
    elif not packed:
        _add_operand(source, "read_cols", flow, flow.cols, registers.panel, unit, (depth_pitch, registers.panel))
    if writes_transposed:
        domain, pitch = Domain(write_batch, flow.cols.axes, flow.rows.axes, blocks.rows), row_pitch
    else:
        domain, pitch = Domain(write_batch, flow.rows.axes, flow.cols.axes, registers.panel), registers.panel
    add_writer(source, "write", domain, stores, registers.accumulator, pitch, flow.results)
    streams = 0 if writes_transposed else add_result_finder(source, domain, stores, _STREAMED_RESULTS)
    row_bytes = flow.rows.segment * registers.element.itemsize
    row_prefetches = -(-row_bytes // _PREFETCH_BYTES) * any(
        load.value.nbytes.hint > _STREAMED_ROWS for load in scalar.loads([flow.rows.expr])
    )
    whole = domain if blocks.splits == 1 and not writes_transposed else None
    states, rest = add_statistics(source, kernel.statistics, whole, rows.ceil_div(blocks.rows))

    fewest_rows = 2 * registers.rows if len(flow.rows.counts) > 1 else blocks.rows  # that prefetches must keep up with

    # Neighbouring tasks share the larger operand's block, so that it comes from memory once.
    grid = [("col_block", cols.ceil_div(blocks.panels * registers.panel)), ("row_block", rows.ceil_div(blocks.rows))]
    grid = grid[:: 1 if rows.hint >= cols.hint else -1]
    grid.insert(0 if flow.is_interleaved else 2, ("batch", extent(flow.batch)))
    grid.append(("split", Index.of(blocks.splits)))
    schedule = f"{registers.rows}x{registers.panel} registers of {registers.element.name}"
    schedule += f", tasks of {blocks.rows}x{blocks.panels * registers.panel}x{blocks.depth}"
    launch = source.launch(
        "product",
        grid[0][1] * grid[1][1] * grid[2][1] * blocks.splits,
        schedule + (f", split {blocks.splits}" if blocks.splits > 1 else "") + ", gathering statistics" * bool(states),
        notes=["FLUSHES_SUBNORMALS"] if registers.element is DataType.BFLOAT16 else [],
        **decoding,
        group_rows=product_schedule.group_rows(kernel.anchor),
        above=above,
        flow=flow,
        read_depth=read_depth,
        states=states,
        registers=registers,
        blocks=blocks,
        grid=grid,
        rows=rows,
        cols=cols,
        depth=depth,
        share=share,
        packed=packed,
        panels=cols.ceil_div(registers.panel).hint,
        panel_words=panel_words,
        segments=blocks.depth // (flow.rows.segment or blocks.depth),
        pointer=DataType.INT64,
        table_pitch=blocks.rows + registers.rows,
        streams=streams,
        row_prefetches=row_prefetches,
        prefetch_bytes=_PREFETCH_BYTES if streams or row_prefetches else 0,
        row_pitch=row_pitch,
        depth_pitch=depth_pitch,
        step=1 if flow.rows.segment or flow.rows.along_depth else row_pitch,
        prefetch_step=registers.prefetch_step(min(blocks.rows, fewest_rows)) if packed else 0,
        is_paced=fewest_rows < blocks.rows,
        is_ragged=blocks.rows % registers.rows != 0 or rows.multiple_of % registers.rows != 0,
        keeps_sums=share.hi > blocks.depth or flow.results > 1,
        writes_transposed=writes_transposed,
        write_batch=f"split * {source.index(extent(flow.batch))} + batch",
    )
    return [*before, launch, *after, *rest]
