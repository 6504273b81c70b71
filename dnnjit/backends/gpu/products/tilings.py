"""The ways to tile a matrix product."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from dnnjit.backends.choice import Choice
from dnnjit.backends.gpu import access, k_tiles
from dnnjit.backends.gpu.instructions import PACKET, Instruction
from dnnjit.backends.gpu.k_tiles import Direction, KTile
from dnnjit.backends.gpu.products.operands import Multiplied, Scales, multiplied
from dnnjit.backends.gpu.targets import GpuTarget
from dnnjit.backends.gpu.tiles import LdsTile, RegisterTile, patch_for
from dnnjit.ir import scalar
from dnnjit.ir.anchors import Axes, Contract, Kernel, extent
from dnnjit.ir.binding import Binding, bind, runs
from dnnjit.ir.index import Index, Var
from dnnjit.ir.quantised import is_quantised

_LONGEST_SIDE = 256
_ROWS_THAT_REPAY_PACKING = 1024
_RING = 3  # tiles in LDS when copies are asynchronous
_ADDRESSES = 40  # registers for everything but data


@dataclass(frozen=True)
class Tiling:
    """Pairs are for the two operands in order."""

    anchor: Contract  # with its axes in the order in which tiles take them
    instruction: Instruction
    k_tile: KTile
    m_operand: int  # it feeds the instruction's M, along which a lane's results are neighbours
    run: int  # so many of them make the widest store
    packs: bool  # the second operand is rearranged first
    wave: int  # its lanes
    stages: int = 1  # tiles in LDS
    is_interleaved: bool = False  # the main loop is the one of interleaving.py
    tile: tuple[int, int] = (0, 0)
    waves: tuple[int, int] = (1, 1)
    paired: int | None = None  # two waves that are neighbours along this operand share their rows, and halve K
    splits: int = 1
    scales: Scales | None = None

    @property
    def sides(self) -> tuple[Axes, Axes]:
        return self.anchor.rows, self.anchor.cols

    @property
    def threads(self) -> int:
        return self.waves[0] * self.waves[1] * self.wave

    @property
    def row_bytes(self) -> int:
        return self.k_tile.depth * self.instruction.operand.itemsize

    @property
    def slices(self) -> int:
        """Reads of LDS by which a wave takes its share of a row."""
        return self.k_tile.depth // self.instruction.depth // (1 if self.paired is None else 2)

    @functools.cached_property
    def copied_rows(self) -> tuple[int, ...]:
        """Of each tile in LDS, a twin's too. Every thread copies as many, so some may be the next tile's."""
        at_once = self.threads * PACKET // self.row_bytes
        sizes = (*self.tile, *self.tile[1:] * (len(self.anchor.results) - 1))
        is_exact = (size.bit_count() == 1 and not self.is_interleaved for size in sizes)
        return tuple(size if exact else -(-size // at_once) * at_once for size, exact in zip(sizes, is_exact))

    @property
    def nbytes(self) -> int:
        """In LDS, for one stage."""
        return sum(self.copied_rows) * self.row_bytes

    @functools.cached_property
    def share(self) -> tuple[int, int]:
        """The rows and columns that a wave multiplies, a twin's and a partner's too."""
        rows, cols = (self.tile[at] // self.waves[at] * (2 if at == self.paired else 1) for at in range(2))
        return rows, cols * len(self.anchor.results)

    @property
    def sums(self) -> int:
        """A lane's registers for results."""
        return self.share[0] * self.share[1] * self.anchor.accumulator.itemsize // 4 // self.wave

    @property
    def read_bytes(self) -> int:
        """From LDS, by a wave for one slice."""
        lanes = self.instruction.lanes
        return sum(self.share) * lanes.packets * PACKET * (2 if lanes.is_duplicated else 1)

    @property
    def is_lean(self) -> bool:
        """Whether a wave reads no more of LDS for its work than with a share of 96 by 128."""
        return sum(self.share) * 96 * 128 <= (96 + 128) * math.prod(self.share)

    @property
    def operand_registers(self) -> int:
        """A lane's, roughly, for all but results."""
        fragments = self.read_bytes * (self.slices if self.is_interleaved else 1) // self.wave
        return (fragments + self.nbytes // self.threads * (self.stages == 1)) // 4 + _ADDRESSES + self._scaling

    @property
    def _scaling(self) -> int:
        """A lane's registers for decoding, or for a block's own sums and the scales of this step and the next."""
        if not self.scales:
            return 24 * all(is_quantised(x) and x.dtype.is_half for x in self.anchor.operands)
        if self.scales.are_in_hardware:
            return sum(self.share) // 8 * self.slices
        blocks, held = max(1, self.k_tile.depth // self.scales.block), 16 if self.is_interleaved else self.sums
        return held + self.share[self.m_operand] * blocks * self.instruction.lanes.elements // 8

    @property
    def counts(self) -> list[Index]:
        """Of tiles."""
        return [extent(axes).ceil_div(size) for axes, size in zip(self.sides, self.tile)]

    def lds_tile(self, operand: int, target: GpuTarget) -> LdsTile:
        name, rows, operand = "abc"[operand], self.copied_rows[operand], min(operand, 1)
        instruction, direction = self.instruction, self.k_tile.directions[operand]
        threads, itemsize, is_m = self.threads, instruction.operand.itemsize, operand == self.m_operand
        count = self.tile[operand] // self.waves[operand] // (instruction.m if is_m else instruction.n)
        run = min(self.run, 8) if self.stages == 2 else self.run  # a longer one's swizzle does not suit direct loads
        interleaved = math.gcd(count, max(1, run // instruction.lanes.elements)) if is_m else 1
        has_few_channels = self.k_tile.phases > 1 and self.k_tile.sides[-1][0].extent.hi <= 4 and itemsize <= 2
        patch = patch_for(direction, rows * self.k_tile.depth // threads, itemsize, 2 if has_few_channels else 1)
        reader = RegisterTile(instruction, is_m, count, interleaved)
        return LdsTile(name, rows, self.k_tile.depth, threads, patch, bool(direction.contiguous), reader, target)

    def __str__(self) -> str:
        phases = f" in {self.k_tile.phases} phases" if self.k_tile.phases > 1 else ""
        phases += " with a twin" * (len(self.anchor.results) > 1)
        loop = ", interleaved" * self.is_interleaved + ", waves in pairs" * (self.paired is not None)
        loop += f", scales every {self.scales.block * (self.instruction.operand.is_float or 2)}" if self.scales else ""
        split = f", split K {self.splits}" if self.splits > 1 else ""
        return f"tile {self.tile[0]}x{self.tile[1]}x{self.k_tile.depth}{phases}, {self.instruction.name}{loop}{split}"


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


def is_plain_copy(operand: scalar.Expr, direction: Direction) -> bool:
    """Whether an operand goes to LDS as it is, a packet at a time."""
    is_whole_packets = direction.contiguous is not None and direction.width * operand.dtype.itemsize == PACKET
    return isinstance(operand, scalar.Load) and is_whole_packets


def _lengths(axes: Axes, direction: Direction, unit: int) -> list[int]:
    """That a tile's side may have. Only powers of two suit a transposing copy, or a length that is not known."""
    size = extent(axes)
    longest = min(_LONGEST_SIDE, access.round_up_to_power(max(32, int(min(size.hi, _LONGEST_SIDE)))))
    is_free = direction.contiguous is not None and size.value is not None
    return [x for x in range(unit, longest + 1, unit) if x.bit_count() == 1 or (is_free and x < size.hi + unit)]


@functools.cache
def _waves(tile: tuple[int, int], twins: int, most: int, m_operand: int, unit: int) -> tuple[int, int]:
    """As many as the tile has room for. A wave's share is kept square, since it reads its rows and columns from LDS."""

    def rank(waves: tuple[int, int]) -> tuple[int, int, bool, int]:
        rows, cols = tile[0] // waves[0], tile[1] // waves[1]
        has_narrow_stores = (rows, cols)[m_operand] % 32 > 0
        return -waves[0] * waves[1], rows + cols * twins, has_narrow_stores, waves[m_operand]

    counts = [[count for count in access.powers_of_two(most) if size % (unit * count) == 0] for size in tile]
    return min(((a, b) for a in counts[0] for b in counts[1] if a * b <= most), key=rank)


def _fits(tiling: Tiling, target: GpuTarget) -> bool:
    if tiling.nbytes * tiling.stages > target.lds_bytes:
        return False
    if tiling.is_interleaved:  # One wave a SIMD has 256 registers for its sums, and 256 more.
        can_halve = max(tiling.share) >= 32
        is_transposed = (each.contiguous is None for each in tiling.k_tile.directions)
        is_padded = any(a > b and c for a, b, c in zip(tiling.copied_rows, tiling.tile, is_transposed))
        # Only where two blocks share a unit does hiprtc leave products in registers that the vector unit can read.
        nbytes, registers = tiling.nbytes * tiling.stages, tiling.sums + tiling.operand_registers
        if tiling.scales and not tiling.scales.are_in_hardware and (registers > 256 or 2 * nbytes > target.lds_bytes):
            return False
        return tiling.sums <= 256 and tiling.operand_registers <= 240 and can_halve and not is_padded
    most = tiling.instruction.sums if tiling.instruction.kind == "fma" else 128
    return tiling.sums <= most and tiling.sums + tiling.operand_registers <= 256


def _sized(bare: Tiling, target: GpuTarget, is_sibling: bool) -> Iterator[Tiling]:
    instruction, twins = bare.instruction, len(bare.anchor.results)
    # Siblings need one size of block. Otherwise fewer waves than usual, or more, may have a better share.
    counts = (4, 8) if instruction.kind in ("wmma", "mma") and not is_sibling else (instruction.waves,)
    unit = max(instruction.m, instruction.n)
    rows, cols = (_lengths(*side, unit) for side in zip(bare.sides, bare.k_tile.directions))
    if bare.scales and not bare.scales.are_in_hardware:  # A wave that straddles blocks needs many more scales.
        rows, cols = ([x for x in lengths if x.bit_count() == 1] for lengths in (rows, cols))
    for tile in itertools.product(rows, cols):
        for waves in dict.fromkeys(_waves(tile, twins, count, bare.m_operand, unit) for count in counts):
            is_full = waves[0] * waves[1] in counts
            if is_full or (not is_sibling and 16 < max(tile) <= 64 * waves[0] * waves[1] and math.prod(tile) <= 3072):
                yield replace(bare, tile=tile, waves=waves)
            may_pair = bare.is_interleaved and twins == 1 and bare.slices == 2 and not bare.scales
            if is_full and may_pair and math.prod(tile) > 128 * 128:
                shares = [size // count for size, count in zip(tile, waves)]
                shorter = min((at for at in range(2) if waves[at] > 1), key=shares.__getitem__)
                yield replace(bare, tile=tile, waves=waves, paired=shorter)


def _for_tiles(ways: list[Multiplied]) -> Multiplied:
    """A tile's rows share each weight, so scaling the sums pays only for long blocks and a faster instruction."""
    first, plain = ways[0], next(way for way in ways if not way.scales)
    if not first.scales or first.scales.are_in_hardware or plain.instruction.operand is scalar.FLOAT:
        return first
    return first if first.scales.block >= 64 and first.instruction.rate > plain.instruction.rate else plain


def candidates(kernel: Kernel, target: GpuTarget, choice: Choice) -> Iterator[Tiling]:
    """With no split of K."""
    anchor = _ordered(kernel)
    m_operand, run = _m_operand(kernel, sides := (anchor.rows, anchor.cols))
    anchor, instruction, scales = _for_tiles(list(multiplied(anchor, target, choice.avoid, m_operand)))
    itemsize = instruction.operand.itemsize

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
    is_coded = any(map(is_quantised, anchor.operands))
    is_light = (
        len(scalar.loads(anchor.operands[:2])) <= 2 + 2 * is_coded and instruction.kind != "fma" and walk[0] is None
    )
    least = max(64, instruction.depth * itemsize)
    for row_bytes in (x for x in (64, 128, 256) if x == least or (is_light and x > least)):
        k_tile, packs = with_k_tile(walk, row_bytes)
        is_wide = is_light and all(each.is_wide for each in k_tile.directions)
        copies = [*map(is_plain_copy, anchor.operands[: 2 - packs], k_tile.directions), *[True] * packs]
        stages = _RING if target.family == "sm_80" and k_tile.phases == 1 and any(copies) else 1
        is_interleaved = is_wide and instruction.kind in ("mfma", "scaled") and row_bytes > 64 and k_tile.steps.hint > 2
        is_interleaved &= not scales or scales.are_in_hardware or scales.block >= k_tile.depth
        if row_bytes > 128 and not is_interleaved:
            continue
        if is_interleaved and target.family == "cdna4" and all(copies):
            stages = 2  # one is read while loads fill the other
        bare = Tiling(anchor, instruction, k_tile, m_operand, run, packs, target.wave, stages, is_interleaved)
        bare = replace(bare, scales=scales)
        for tiling in _sized(bare, target, kernel.share < 1):
            is_small = tiling.nbytes <= 20 << 10 and math.prod(tiling.tile) * len(anchor.results) <= 128 * 128
            if (is_wide or (is_small and tiling.sums <= instruction.sums)) and _fits(tiling, target):
                yield tiling
