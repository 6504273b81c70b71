"""Ranked tilings of a matrix product."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass, replace

from dnnjit.backends.choice import Choice
from dnnjit.backends.gpu import access, k_tiles
from dnnjit.backends.gpu.instructions import PACKET, Instruction, instruction_for
from dnnjit.backends.gpu.k_tiles import Direction, KTile
from dnnjit.backends.gpu.targets import GpuTarget
from dnnjit.backends.gpu.tiles import LdsTile, RegisterTile, patch_for
from dnnjit.ir import scalar
from dnnjit.ir.anchors import Axes, Contract, Kernel, Rows, extent
from dnnjit.ir.binding import Binding, bind, runs
from dnnjit.ir.index import Index, Var

_SHAPES = ((128, 128), (256, 128), (256, 64), (128, 64), (64, 64), (128, 32), (64, 32), (32, 32), (128, 16))
_ALTERNATIVES = 8
_MOST_SPLITS = 1024
_ROWS_THAT_REPAY_PACKING = 1024
_RING = 3  # tiles in LDS when copies are asynchronous
# Rough figures in clocks, which only rank tilings.
_LOAD_BYTES, _MEMORY_BYTES, _LATENCY, _LAUNCH = 32, 4, 500, 4000


@dataclass(frozen=True)
class Tiling:
    """Pairs are for the two operands in order."""

    anchor: Contract  # with its axes in the order in which tiles take them
    instruction: Instruction
    k_tile: KTile
    tile: tuple[int, int]
    m_operand: int  # it feeds the instruction's M, along which a lane's results are neighbours
    run: int  # so many of them make the widest store
    packs: bool  # the second operand is rearranged first
    stages: int  # tiles in LDS
    splits: int = 1

    @property
    def sides(self) -> tuple[Axes, Axes]:
        return self.anchor.rows, self.anchor.cols

    @property
    def row_bytes(self) -> int:
        return self.k_tile.depth * self.instruction.operand.itemsize

    @property
    def whole_tile(self) -> tuple[int, int]:
        """With a twin's columns."""
        return self.tile[0], self.tile[1] * len(self.anchor.results)

    @property
    def nbytes(self) -> int:
        """In LDS, for one stage."""
        return sum(self.whole_tile) * self.row_bytes

    @property
    def _least_share(self) -> int:
        return max(self.instruction.m, self.instruction.n)

    @functools.cached_property
    def waves(self) -> tuple[int, int]:
        """A wave's share is kept square, since it reads its rows and columns from LDS."""
        share = list(self.tile)
        while math.prod(self.tile) // math.prod(share) < self.instruction.waves and max(share) > self._least_share:
            share[max((1 - self.m_operand, self.m_operand), key=share.__getitem__)] //= 2
        return self.tile[0] // share[0], self.tile[1] // share[1]

    @property
    def counts(self) -> list[Index]:
        """Of tiles."""
        return [extent(axes).ceil_div(size) for axes, size in zip(self.sides, self.tile)]

    def lds_tile(self, operand: int, target: GpuTarget) -> LdsTile:
        name, operand = "abc"[operand], min(operand, 1)
        instruction, rows, direction = self.instruction, self.tile[operand], self.k_tile.directions[operand]
        threads, itemsize = math.prod(self.waves) * target.wave, instruction.operand.itemsize
        is_m = operand == self.m_operand
        count = rows // self.waves[operand] // (instruction.m if is_m else instruction.n)
        interleaved = max(1, min(count, self.run // instruction.lanes.elements)) if is_m else 1
        has_few_channels = self.k_tile.phases > 1 and self.k_tile.sides[-1][0].extent.hi <= 4 and itemsize <= 2
        patch = patch_for(direction, rows * self.k_tile.depth // threads, itemsize, 2 if has_few_channels else 1)
        reader = RegisterTile(instruction, is_m, count, interleaved)
        return LdsTile(name, rows, self.k_tile.depth, threads, patch, bool(direction.contiguous), reader, target)

    def __str__(self) -> str:
        phases = f" in {self.k_tile.phases} phases" if self.k_tile.phases > 1 else ""
        split = f", split K {self.splits}" if self.splits > 1 else ""
        phases += " with a twin" * (len(self.anchor.results) > 1)
        return f"tile {self.tile[0]}x{self.tile[1]}x{self.k_tile.depth}{phases}, {self.instruction.name}{split}"


def _ordered(kernel: Kernel) -> Contract:
    """The anchor with its axes in memory order, and those of K merged where both operands allow."""
    anchor = kernel.anchor
    assert isinstance(anchor, Contract)
    output = access.largest(map(access.place, kernel.stores))
    mains = [access.largest(scalar.loads([operand])) for operand in anchor.operands]
    sides = []
    for axes, main in zip((anchor.rows, anchor.cols), mains):
        is_read_along = any(axis.extent.hint >= 8 and access.pace(main, axis) == 1 for axis in axes)
        sides.append(access.in_memory_order(axes, main if is_read_along else output))
    over, operands = [], list(anchor.operands)
    for run in runs(access.in_memory_order(anchor.over, mains[0]), scalar.indices(operands)):
        over.append(Var("_".join(axis.name for axis in run), extent(run)))
        operands = bind(operands, [Binding(run, over[-1].index, exact=True)])
    return replace(anchor, rows=sides[0], cols=sides[1], over=tuple(over) or (Var("k", 1),), operands=tuple(operands))


def _m_operand(kernel: Kernel, sides: tuple[Axes, Axes]) -> tuple[int, int]:
    output = access.largest(map(access.place, kernel.stores))
    assert output is not None
    widths = access.powers_of_two(access.WIDEST // output.dtype.itemsize)
    found = [access.best_count([output], axes, widths)[0] for axes in sides]
    if max(found) > 1:
        return found.index(max(found)), max(found)
    # With no wide store to be had, the contiguous side goes across lanes.
    paces = [access.pace(output, axes[-1]) if axes else math.inf for axes in sides]
    return paces.index(max(paces)), 1


def _clocks(tiling: Tiling, target: GpuTarget, splits: int) -> float:
    (rows, cols), units = tiling.whole_tile, target.compute_units
    blocks = extent(tiling.anchor.batch).hint * math.prod(count.hint for count in tiling.counts)
    rounds = math.ceil(blocks * splits / units)
    loads = sum(size * max(1, each.loads * 8) for size, each in zip((rows, cols), tiling.k_tile.directions))
    step = rows * cols * tiling.k_tile.depth / tiling.instruction.rate + loads * tiling.row_bytes / _LOAD_BYTES
    steps = math.ceil(tiling.k_tile.steps.hint / splits) * tiling.k_tile.phases
    overlapping = 2 if rows * cols >= 128 * 128 else 3
    main = rounds * (steps * step + rows * cols / 16) + math.ceil(rounds / overlapping) * (steps + 2) * _LATENCY
    partials = (
        2 * splits * len(tiling.anchor.results) * extent(tiling.anchor.axes).hint * tiling.anchor.accumulator.itemsize
    )
    return main + (_LAUNCH + partials / units / _MEMORY_BYTES) * (splits > 1)


def most_splits_in_rows(follower: Kernel) -> int:
    """That a row kernel can add up as fast as a finish kernel would, though it gives a row only one block."""
    assert isinstance(follower.anchor, Rows)
    return max(1, min(32, 2**15 // follower.anchor.column.extent.hint))


def _most_splits(kernel: Kernel, anchor: Contract) -> int:
    """A linear layer is one of a long chain of short launches, where one more costs more than its clocks."""
    is_linear = anchor.b_is_weights and len(anchor.over) == 1
    if kernel.follower and is_linear:
        return most_splits_in_rows(kernel.follower)
    widens = (extent(anchor.cols) * len(anchor.results)).hint > extent(anchor.over).hint
    return 1 if kernel.share < 1 or (is_linear and widens) else _MOST_SPLITS


def _with_splits(tiling: Tiling, target: GpuTarget, asked: int, most: int) -> tuple[float, Tiling]:
    steps = tiling.k_tile.steps
    counts = [asked]
    if not asked:
        blocks = extent(tiling.anchor.batch).hint * math.prod(count.hint for count in tiling.counts)
        filling = (rounds * target.compute_units // blocks for rounds in (1, 2, 3))
        counts = [1, *(max(1, min(count, steps.hint // share, most)) for count in filling for share in (2, 4, 8))]
    splits = min(_MOST_SPLITS, min(counts, key=lambda count: _clocks(tiling, target, count)))
    if steps.value is not None:  # leave none empty
        splits = math.ceil(steps.value / math.ceil(steps.value / splits))
    return _clocks(tiling, target, splits), replace(tiling, splits=splits)


def is_plain_copy(operand: scalar.Expr, direction: Direction) -> bool:
    """Whether an operand goes to LDS as it is, a packet at a time."""
    is_whole_packets = direction.contiguous is not None and direction.width * operand.dtype.itemsize == PACKET
    return isinstance(operand, scalar.Load) and is_whole_packets


def tilings(kernel: Kernel, target: GpuTarget, choice: Choice) -> list[Tiling]:
    """The best first."""
    assert isinstance(kernel.anchor, Contract)
    anchor, most_splits = _ordered(kernel), _most_splits(kernel, kernel.anchor)
    # Siblings fill the device together.
    target = replace(target, compute_units=max(1, round(target.compute_units * kernel.share)))
    instruction = instruction_for(target, anchor.operands[0].dtype, anchor.accumulator, choice.avoid)
    anchor = replace(anchor, operands=tuple(scalar.cast(x, instruction.operand) for x in anchor.operands))
    sides, itemsize = (anchor.rows, anchor.cols), instruction.operand.itemsize
    m_operand, run = _m_operand(kernel, sides)

    def with_k_tile(walk: tuple[Var | None, list[Direction]], row_bytes: int) -> tuple[KTile, bool]:
        unrolled, directions = walk
        own = directions[1]
        is_ideal = own.contiguous is not None and own.is_wide and directions[0].contiguous in (None, own.contiguous)
        is_repaid = extent(anchor.rows).hint >= _ROWS_THAT_REPAY_PACKING or own.loads > 0.25
        packs = anchor.b_is_weights and not is_ideal and is_repaid
        k_tile = k_tiles.best_k_tile(
            anchor.operands, anchor.over, unrolled, directions[: 2 - packs], row_bytes // itemsize
        )
        packed = Direction(k_tile.sides[-1][0], PACKET // itemsize, itemsize / PACKET)
        return (replace(k_tile, directions=(directions[0], packed)) if packs else k_tile), packs

    walks = k_tiles.walks(anchor.operands[:2], sides, anchor.over)
    walk = min(walks, key=lambda walk: k_tiles.cost_of(with_k_tile(walk, 64)[0]))
    # Deeper tiles need fewer barriers, but they are held in registers on their way.
    is_light = len(scalar.loads(anchor.operands[:2])) <= 2 and instruction.kind != "fma" and walk[0] is None
    most_sums = instruction.sums * 4 // anchor.accumulator.itemsize * instruction.waves * target.wave
    # On AMD two blocks should fit, so that one's loads overlap the other's work.
    room, ranked = target.lds_bytes // (2 if target.vendor == "amd" else 1), []
    for k_tile, packs in (with_k_tile(walk, row_bytes) for row_bytes in ((64, 128) if is_light else (64,))):
        is_wide = all(each.is_wide for each in k_tile.directions)
        has_copies = packs or any(map(is_plain_copy, anchor.operands, k_tile.directions))
        stages = _RING if target.family == "sm_80" and k_tile.phases == 1 and has_copies else 1
        for tile in dict.fromkeys([*_SHAPES, *((cols, rows) for rows, cols in _SHAPES)]):
            tiling = Tiling(anchor, instruction, k_tile, tile, m_operand, run, packs, stages)
            nbytes, sums = tiling.nbytes, math.prod(tiling.whole_tile)
            fits = nbytes * stages <= room and sums <= most_sums
            fits &= kernel.share == 1 or math.prod(tiling.waves) == instruction.waves  # one size of block for all
            fits &= min(tile) >= max(instruction.m, instruction.n)
            if fits and ((is_light and is_wide) or (nbytes <= 20 << 10 and sums <= 128 * 128)):
                ranked.append(_with_splits(tiling, target, choice.split_k, most_splits))
    return [tiling for _, tiling in sorted(ranked, key=lambda pair: pair[0])[:_ALTERNATIVES]]
