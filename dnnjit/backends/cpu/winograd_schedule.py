"""Finding the products that are 3x3 convolutions at stride 1, and scheduling them by Winograd's method."""

from __future__ import annotations

from dataclasses import dataclass

from dnnjit._dtypes import DataType
from dnnjit.backends.cpu.axes import Accesses
from dnnjit.backends.cpu.product_schedule import (
    CACHE_BYTES,
    STREAM_COST,
    TRANSPOSE_COST,
    RegisterTile,
    even_sizes,
    parallel_cost,
    register_tile,
    sweep_direction,
)
from dnnjit.backends.cpu.targets import CpuTarget
from dnnjit.ir import scalar
from dnnjit.ir.anchors import Axes, Contract, Kernel, extent
from dnnjit.ir.index import ZERO, Index, Var
from dnnjit.ir.scalar import Expr

# With fewer channels the transforms cost more than they save.
_LEAST_CHANNELS = 24
_SHARED_CACHE_BYTES = 2**24  # Larger weights come from memory, and arithmetic hides less of that.
_BESIDE_DIRECT = 1.2  # A unit of its cost takes so much longer than one of a direct sum.


@dataclass(frozen=True)
class Winograd:
    side: int  # of the square of results that a tile gives
    registers: RegisterTile
    batch: Axes
    images: Axes  # the rows' other axes
    pixels: Axes  # of the result, height first
    sources: Axes  # of the padded image
    taps: Axes
    channels: Axes  # the other summed axes
    filters: Axes
    image: Expr
    weights: Expr
    reads_transposed: bool
    writes_transposed: bool
    tiles: int  # in a task
    panels: int
    cost: float

    @property
    def tile_counts(self) -> list[Index]:
        return [axis.extent.ceil_div(self.side) for axis in self.pixels]


def winograd_schedules(kernel: Kernel, anchor: Contract, target: CpuTarget) -> list[Winograd]:
    if anchor.accumulator is not DataType.FLOAT or not anchor.b_is_weights or len(anchor.rows) < 3:
        return []
    image, weights = (scalar.cast(operand, DataType.FLOAT) for operand in anchor.operands)
    indices, pixels = scalar.indices([image]), anchor.rows[-2:]

    def slides(pixel: Var, tap: Var) -> bool:
        steps = [(index.stride(pixel), index.stride(tap)) for index in indices]
        return tap.extent == 3 and pixel.extent != 1 and all(a is not None and a == b for a, b in steps)

    taps = tuple(dict.fromkeys(tap for pixel in pixels for tap in anchor.over if slides(pixel, tap)))
    channels = tuple(axis for axis in anchor.over if axis not in taps)
    depth, width = extent(channels).value or 0, extent(anchor.cols).value or 0
    if len(taps) != 2 or not all(map(slides, pixels, taps)) or min(depth, width) < _LEAST_CHANNELS:
        return []
    sources = tuple(Var(f"u{at}", pixel.extent + 2) for at, pixel in enumerate(pixels))
    moved = {pixel: source.index for pixel, source in zip(pixels, sources)} | dict.fromkeys(taps, ZERO)
    (image,) = scalar.substitute([image], moved)

    lanes, images = target.vector_bytes // 4, anchor.rows[:-2]
    read_cost, reads_transposed = sweep_direction(Accesses.of([image]), sources, channels, lanes, TRANSPOSE_COST)
    write_cost, writes_transposed = sweep_direction(
        Accesses.of(stores=kernel.stores), pixels, anchor.cols, lanes, TRANSPOSE_COST
    )
    found = []
    for side in (4, 2):
        points = (side + 2) ** 2
        all_tiles = extent(images) * pixels[0].extent.ceil_div(side) * pixels[1].extent.ceil_div(side)
        registers = register_tile(DataType.FLOAT, DataType.FLOAT, all_tiles, Index.of(width), target)
        all_panels, options = -(-width // registers.panel), []
        # Weights too large for the cache are worth a larger block of tiles, since each task streams them all.
        nbytes = points * depth * width * 4
        room = CACHE_BYTES if nbytes <= 3 * CACHE_BYTES else 8 * CACHE_BYTES
        most = min(max(room // (points * depth * 4), 4 * registers.rows), 10 * registers.rows)
        for tiles in even_sizes(all_tiles.hint, most, target.threads):
            for panels in even_sizes(all_panels, all_panels, target.threads):
                cols = panels * registers.panel
                multiplying = points * registers.cost(max(tiles, registers.rows), cols, depth)
                streaming = points * depth * cols * 4 * STREAM_COST
                each = max(multiplying, 1.5 * streaming) + streaming / 2
                each += tiles * depth * (points * (side + 3) / lanes + (side + 2) * side * read_cost)
                each += tiles * cols * (points * (side + 1) / lanes + side * side * write_cost)
                tasks = extent(anchor.batch).hint * -(-all_tiles.hint // tiles) * -(-all_panels // panels)
                options.append((parallel_cost(tasks, each, target.threads), tiles, panels))
        axes = (anchor.batch, images, pixels, sources, taps, channels, anchor.cols)
        for cost, tiles, panels in sorted(options)[:2]:
            from_memory = nbytes * (nbytes > _SHARED_CACHE_BYTES) * extent(anchor.batch).hint * all_tiles.hint / tiles
            cost = (cost + from_memory * STREAM_COST / target.threads) * _BESIDE_DIRECT
            found.append(
                Winograd(
                    side, registers, *axes, image, weights, reads_transposed, writes_transposed, tiles, panels, cost
                )
            )
    return found
