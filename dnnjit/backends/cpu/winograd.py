"""Winograd's convolution for CPUs, with the same generated prologues and epilogues as the direct one."""

from __future__ import annotations

from dnnjit._dtypes import DataType
from dnnjit.backends.cpu.axes import Accesses
from dnnjit.backends.cpu.product_schedule import TRANSPOSE_COST, sweep_direction
from dnnjit.backends.cpu.reductions import add_statistics
from dnnjit.backends.cpu.source import Source, round_up
from dnnjit.backends.cpu.sweeps import Domain, add_reader, add_writer
from dnnjit.backends.cpu.targets import CpuTarget
from dnnjit.backends.cpu.winograd_schedule import Winograd
from dnnjit.backends.launch import Launch, Purpose
from dnnjit.ir.anchors import Kernel, extent
from dnnjit.ir.value import Value

_STRIP = 32  # pixels that are read or written together
_CHUNK = 64  # channels likewise; no fewer than a panel has
_WEIGHTS_CHUNK = 16


def _transform_weights(plan: Winograd, target: CpuTarget) -> tuple[Value, Launch]:
    depth, cols, panel = extent(plan.channels).const, extent(plan.filters).const, plan.registers.panel
    panels, chunks, over = -(-cols // panel), -(-depth // _WEIGHTS_CHUNK), plan.taps + plan.channels
    packed = Value.temporary(DataType.FLOAT, [extent(plan.batch) * (panels * (plan.side + 2) ** 2 * depth * panel)])
    source = Source(target, [packed])
    source.headers.add("transpose.h")
    _, along_depth = sweep_direction(Accesses.of([plan.weights]), over, plan.filters, source.lanes, TRANSPOSE_COST)
    if along_depth:
        add_reader(source, "read_cols", Domain(plan.batch, plan.filters, over), plan.weights, _WEIGHTS_CHUNK)
    else:
        add_reader(source, "read_cols", Domain(plan.batch, over, plan.filters, panel), plan.weights, panel)
    return packed, source.launch(
        "winograd_weights",
        extent(plan.batch) * (panels * chunks),
        f"weights for Winograd F({plan.side}x{plan.side}, 3x3)",
        Purpose.PREPARE,
        side=plan.side,
        float32=DataType.FLOAT,
        packed=packed,
        depth=depth,
        cols=cols,
        panel=panel,
        panels=panels,
        chunk=_WEIGHTS_CHUNK,
        chunks=chunks,
        along_depth=along_depth,
    )


def emit_winograd(kernel: Kernel, plan: Winograd, target: CpuTarget) -> list[Launch]:
    packed, preparation = _transform_weights(plan, target)
    source, registers = Source(target, kernel.writes), plan.registers
    source.headers.add("transpose.h")
    sources, pixels = plan.images + plan.sources, plan.images + plan.pixels
    if plan.reads_transposed:
        add_reader(source, "read_image", Domain(plan.batch, plan.channels, sources), plan.image, _STRIP)
    else:
        add_reader(source, "read_image", Domain(plan.batch, sources, plan.channels, _CHUNK), plan.image, _CHUNK)
    weights = Domain(plan.batch, plan.taps + plan.channels, plan.filters, registers.panel)
    add_reader(source, "read_weights", weights, plan.weights, registers.panel)
    if plan.writes_transposed:
        domain, pitch = Domain(plan.batch, plan.filters, pixels), _STRIP
    else:
        domain, pitch = Domain(plan.batch, pixels, plan.filters, registers.panel), registers.panel
    add_writer(source, "write", domain, kernel.stores, DataType.FLOAT, pitch)

    def odd_lines(count: int) -> int:
        """So that the planes of a transform fall in different sets of the cache."""
        return round_up(count, 16) | 16

    depth, cols = extent(plan.channels).const, extent(plan.filters).const
    all_tiles, panels = extent(plan.images) * plan.tile_counts[0] * plan.tile_counts[1], -(-cols // registers.panel)
    tile_blocks, col_blocks = all_tiles.ceil_div(plan.tiles), -(-panels // plan.panels)
    states, rest = add_statistics(source, kernel.statistics, None if plan.writes_transposed else domain, tile_blocks)
    schedule = f"Winograd F({plan.side}x{plan.side}, 3x3), tasks of {plan.tiles}x{plan.panels * registers.panel}"
    launch = source.launch(
        "winograd",
        extent(plan.batch) * tile_blocks * col_blocks,
        schedule + ", gathering statistics" * bool(states),
        notes=["WINOGRAD"],
        plan=plan,
        states=states,
        side=plan.side,
        registers=registers,
        float32=DataType.FLOAT,
        grid=[("tile_block", tile_blocks), ("col_block", col_blocks), ("batch", extent(plan.batch))],
        packed=packed,
        all_tiles=all_tiles,
        depth=depth,
        cols=cols,
        panels=panels,
        strip=_STRIP,
        chunk=_CHUNK,
        depth_pitch=odd_lines(depth) if depth >= 256 else round_up(depth, source.lanes),
        image_plane=odd_lines(plan.tiles * odd_lines(depth)),
        sums_plane=odd_lines((plan.tiles + registers.rows) * registers.panel),
        table_pitch=0,
        prefetch_bytes=0,
        step=1,
        prefetch_step=registers.prefetch_step(plan.tiles),
        is_ragged=plan.tiles % registers.rows != 0 or all_tiles.multiple_of % registers.rows != 0,
    )
    return [preparation, launch, *rest]
