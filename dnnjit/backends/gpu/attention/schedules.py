"""Ranked schedules for attention.

Both products are transposed: keys, and then columns, feed the instruction's M, and rows its N. So a lane holds the
scores of one or two rows, a softmax needs little from other lanes, and the scores are already laid out as an operand.
"""

from __future__ import annotations

import enum
import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from dnnjit.backends.choice import Choice
from dnnjit.backends.gpu import access, k_tiles
from dnnjit.backends.gpu.attention.direct import can_copy
from dnnjit.backends.gpu.instructions import PACKET, Instruction, instruction_for
from dnnjit.backends.gpu.k_tiles import Direction
from dnnjit.backends.gpu.targets import GpuTarget
from dnnjit.backends.gpu.tiles import LdsTile, RegisterTile, patch_for
from dnnjit.ir import scalar
from dnnjit.ir.anchors import Attend, extent
from dnnjit.ir.index import ONE, Index
from dnnjit.ir.scalar import Expr

_ALTERNATIVES = 8
_KEYS = (64, 32, 16)  # in a step. With more, the mask of a line of scores would not fit one word
_MOST_SPLITS = 128
_LEAST_SPLIT_KEYS = 512  # fewer take less time than a second launch
_FEW_ROWS = 128
_STREAMED_BYTES = 128  # of a row, at a time
_MOST_REGISTERS = 246  # of 256, since the estimate may be short by a few
_SPARE_REGISTERS = 44  # for addresses, and for operands on their way from LDS
# Rough figures in clocks, which only rank schedules.
_LOAD_BYTES, _BARRIERS, _LATENCY, _LAUNCH, _SIMDS = 48, 150, 600, 4000, 4


class Home(enum.Enum):
    """Where the rows' side of a product waits while the keys go by."""

    REGISTERS = enum.auto()
    LDS = enum.auto()
    MEMORY = enum.auto()  # both sides go through LDS a stretch at a time, so any depth fits


@dataclass(frozen=True)
class Schedule:
    anchor: Attend  # with operands of the instruction's type
    target: GpuTarget
    instruction: Instruction
    waves: int
    fragments: int  # of rows, in a wave
    keys: int  # in a step
    cols: int  # in a block. If that is not all, other blocks compute the same weights again
    homes: tuple[Home, ...]
    is_direct: bool = False  # keys and values take the way of direct.py, through two stages of LDS
    splits: Index = ONE  # of the keys, among blocks

    @property
    def threads(self) -> int:
        return self.waves * self.target.wave

    @property
    def rows(self) -> int:
        return self.waves * self.row_tile.rows

    @property
    def row_tile(self) -> RegisterTile:
        return RegisterTile(self.instruction, False, self.fragments)

    @property
    def key_tile(self) -> RegisterTile:
        """Interleaved so that the keys of a lane's scores are those that it must feed to the second product."""
        instruction = self.instruction
        return RegisterTile(instruction, True, self.keys // instruction.m, max(1, instruction.depth // instruction.m))

    @property
    def col_tile(self) -> RegisterTile:
        count, widest = self.cols // self.instruction.m, PACKET // self.instruction.operand.itemsize
        # Interleaved, a transposing read would use half of each bank.
        interleaved = 1 if self.is_direct else math.gcd(count, max(1, widest // self.instruction.lanes.elements))
        return RegisterTile(self.instruction, True, count, interleaved)

    @property
    def row_blocks(self) -> Index:
        return extent(self.anchor.rows).ceil_div(self.rows)

    @property
    def col_blocks(self) -> int:
        return -(-self.anchor.col.extent.const // self.cols)

    @property
    def blocks(self) -> Index:
        """For each split of the keys."""
        return extent(self.anchor.batch) * self.row_blocks * self.col_blocks

    @property
    def steps(self) -> Index:
        return self.anchor.over[-1].extent.ceil_div(self.keys)

    def slices(self, product: int) -> int:
        """How many reads of LDS cover the depth that is at hand at once."""
        depth = self.anchor.depths[product].extent.const
        if self.homes[product] is Home.MEMORY:
            depth = min(depth, _STREAMED_BYTES // self.instruction.operand.itemsize)
        return -(-depth // self.instruction.depth)

    def depth(self, product: int) -> int:
        """Of its tiles in LDS, whose swizzle needs a power of two."""
        return access.round_up_to_power(self.slices(product)) * self.instruction.depth

    def lds_tile(self, name: str, rows: int, depth: int, reader: RegisterTile, direction: Direction) -> LdsTile:
        patch = patch_for(direction, rows * depth // self.threads, self.instruction.operand.itemsize)
        return LdsTile(name, rows, depth, self.threads, patch, bool(direction.contiguous), reader, self.target)

    @property
    def width(self) -> int:
        """Of the values' tiles in LDS."""
        depth = self.instruction.depth
        return -(-self.cols // depth) * depth if self.is_direct else access.round_up_to_power(self.cols)

    def product_with(self, value: Expr) -> int | None:
        """The product whose tile of keys serves these values too, as it can in the backward pass."""
        return _product_with(self.anchor, value) if self.is_direct and self.col_blocks == 1 else None

    @property
    def copied(self) -> list[tuple[int, Expr]]:
        """The elements of each tile that a step copies, with its operand."""
        anchor = self.anchor
        tiles = [(self.width * self.keys, value) for value in anchor.values if self.product_with(value) is None]
        for at, product in enumerate(anchor.products):
            depth = self.slices(at) * self.instruction.depth if self.is_direct else self.depth(at)
            tiles.append((self.keys * depth, product.b))
            tiles += [(self.rows * self.depth(at), product.a)] * (self.homes[at] is Home.MEMORY)
        return tiles

    @functools.cached_property
    def lds_bytes(self) -> int:
        kept = sum(self.rows * self.depth(at) for at, home in enumerate(self.homes) if home is Home.LDS)
        return (
            kept + sum(count for count, _ in self.copied) * (1 + self.is_direct)
        ) * self.instruction.operand.itemsize

    @functools.cached_property
    def registers(self) -> float:
        """An estimate of what a lane holds at once."""
        anchor, lanes = self.anchor, self.instruction.lanes
        lines, packet = self.row_tile.rows / self.target.wave, 4 * lanes.reads
        kept = sum(self.slices(at) for at, home in enumerate(self.homes) if home is Home.REGISTERS)
        fetched = sum(count * _bytes_loaded(operand) for count, operand in self.copied) / self.threads / 4
        fetched *= not self.is_direct
        scores = self.keys * lines * (len(self.homes) + len(anchor.weights) / 2)
        by_key = self.keys * lines * _words_by_key(anchor, self.fragments * lanes.columns)
        read = 24 if self.instruction.kind == "fma" else 16 * (lanes.reads - 1)
        sums = self.cols * lines * len(anchor.values)
        return sums + kept * self.fragments * packet + fetched + scores + by_key + read + _SPARE_REGISTERS

    def clocks(self, splits: int) -> float:
        anchor, instruction, units = self.anchor, self.instruction, self.target.compute_units
        itemsize, depths = instruction.operand.itemsize, [depth.extent.const for depth in anchor.depths]
        depth = sum(depths) + self.cols * len(anchor.values)
        streamed = sum(own for own, home in zip(depths, self.homes) if home is Home.MEMORY)
        reread = sum(own for own, home in zip(depths, self.homes) if home is not Home.REGISTERS)
        read = self.waves * (self.keys * depth + self.row_tile.rows * reread) * (1 + instruction.lanes.is_duplicated)
        copied = sum(count for count, _ in self.copied) if self.is_direct else self.keys * depth + self.rows * streamed
        work = self.rows * self.keys * (depth / instruction.rate + 1 / 8)
        step = work + (read / self.target.bank_bytes + copied / _LOAD_BYTES) * itemsize
        step += _BARRIERS / (1 + self.is_direct)
        step *= 1.5 if self.is_alone else 1  # no other wave multiplies while this one works out its weights
        waiting = _LATENCY * (1 + streamed * itemsize / _STREAMED_BYTES)
        alone = step + work * (max(1, _SIMDS / self.waves) - 1) + waiting
        rounds = math.ceil(self.blocks.hint * splits / units)
        steps = math.ceil(self.steps.hint / splits) * extent(anchor.over[:-1]).hint + 1
        main = steps * max(rounds * step, math.ceil(rounds / self.resident) * alone)
        return main + (splits > 1) * (_LAUNCH + splits * extent(anchor.axes).hint * 2 / units)

    @property
    def resident(self) -> int:
        """The blocks that a compute unit has room for."""
        waves = _SIMDS * int((1536 if self.instruction.kind == "wmma" else 512) // self.registers)
        lds_bytes = self.target.lds_bytes * (2 if self.target.family.startswith("rdna") else 1)
        return max(1, min(lds_bytes // self.lds_bytes, waves // self.waves))

    @property
    def is_alone(self) -> bool:
        """Whether a wave has its SIMD to itself, and so on CDNA 2 and later twice the registers."""
        is_cdna = self.target.family in ("cdna2", "cdna3", "cdna4")
        return is_cdna and self.target.lds_bytes // self.lds_bytes * self.waves <= _SIMDS

    def __str__(self) -> str:
        cols = f" by {self.cols} columns" if self.col_blocks > 1 else ""
        homes = "".join(
            f", rows in {home.name.lower()}" for home in dict.fromkeys(self.homes) if home is not Home.REGISTERS
        )
        direct = ", direct loads" * self.is_direct
        split = f", split keys {self.splits.value or 'to fill the device'}" if self.splits != 1 else ""
        return f"attention {self.rows} rows by {self.keys} keys{cols}, {self.instruction.name}{homes}{direct}{split}"


@functools.lru_cache(64)
def _product_with(anchor: Attend, value: Expr) -> int | None:
    for at, product in enumerate(anchor.products):
        (renamed,) = scalar.substitute([value], {anchor.col: product.depth.index})
        if product.depth.extent == anchor.col.extent and renamed is product.b:
            return at
    return None


@functools.lru_cache(64)
def _bytes_loaded(operand: Expr) -> int:
    """For one element, counting a whole register for each load that stands alone."""
    return sum(load.dtype.itemsize if _run(load) >= 4 else 4 for load in scalar.loads([operand]))


def _run(load: scalar.Load) -> int:
    """The bytes that lie together, and aligned, at most."""
    strides = [stride for dim, stride in zip(load.value.dims, load.value.strides) if dim != 1]
    elements = math.gcd(16, *(stride.multiple_of for stride in strides if stride != 1))
    return min(elements * load.dtype.itemsize, load.value.alignment)


@functools.lru_cache(64)
def _words_by_key(anchor: Attend, lines: int) -> float:
    """What is loaded for each score, in registers. What all rows share counts once for a lane's `lines`."""
    loads = scalar.loads(anchor.operands[: 1 + anchor.is_softmax + len(anchor.weights)])
    by_key = [load for load in loads if anchor.over[-1] in load.offset.vars]
    return sum(1 if anchor.rows[-1] in load.offset.vars else 1 / lines for load in by_key)


def directions(anchor: Attend) -> tuple[list[Direction], list[Direction], list[Direction]]:
    """How each product's a and b, and each value, lie in memory."""
    row, key = anchor.rows[-1:], anchor.over[-1:]
    return (
        [k_tiles.direction(product.a, row, (product.depth,)) for product in anchor.products],
        [k_tiles.direction(product.b, key, (product.depth,)) for product in anchor.products],
        [k_tiles.direction(value, (anchor.col,), key) for value in anchor.values],
    )


def _candidates(anchor: Attend, target: GpuTarget, instruction: Instruction, is_wide: bool) -> Iterator[Schedule]:
    by_key = [*((each.b, each.depth) for each in anchor.products), *((value, anchor.col) for value in anchor.values)]
    may_be_direct = target.family == "cdna4" and target.has_buffer_builtins and instruction.kind == "mfma"
    may_be_direct = may_be_direct and all(can_copy(x, anchor.over[-1], along, is_wide) for x, along in by_key)
    rows, keys, size = extent(anchor.rows).hi, anchor.over[-1].extent.hi, anchor.col.extent.const
    whole = -(-size // instruction.m) * instruction.m
    widths = [whole, *(width for width in (256, 128, 64, 32, 16) if width < whole)]
    # A lane that multiplies by itself needs all of each of its rows, which no registers hold.
    allowed = list(Home)[instruction.kind == "fma" :]
    least = max(instruction.m, instruction.depth)
    for waves, fragments, step in itertools.product((4, 8, 2, 1), (2, 1), _KEYS):
        is_idle = waves * fragments > 1 and waves * fragments * instruction.n >= 2 * rows
        if is_idle or step < least or (step > least and step >= 2 * keys) or (waves == 8 and target.wave == 64):
            continue
        for cols, homes in itertools.product(
            widths, itertools.combinations_with_replacement(allowed, len(anchor.depths))
        ):
            plain = Schedule(anchor, target, instruction, waves, fragments, step, cols, homes)
            if may_be_direct and Home.MEMORY not in homes:
                direct, at_once = replace(plain, is_direct=True), PACKET * plain.threads // instruction.operand.itemsize
                if all(count % at_once == 0 for count, _ in direct.copied):
                    yield direct
            yield plain


def fitting_schedules(anchor: Attend, target: GpuTarget, choice: Choice) -> list[Schedule]:
    """All whose tiles fit in LDS."""
    instruction = instruction_for(target, anchor.values[0].dtype, anchor.accumulator, choice.avoid)
    count = 1 + anchor.is_softmax + len(anchor.weights)
    sides = (scalar.cast(side, instruction.operand) for side in anchor.operands[count:])
    anchor = replace(anchor, operands=(*anchor.operands[:count], *sides))
    return [
        each for each in _candidates(anchor, target, instruction, choice.is_wide) if each.lds_bytes <= target.lds_bytes
    ]


def _splits(schedule: Schedule, asked: int) -> Index:
    anchor = schedule.anchor
    if asked:
        return Index.of(min(asked, _MOST_SPLITS))
    if extent(anchor.rows).hi > _FEW_ROWS or not anchor.is_softmax:  # partial results would outweigh the keys
        return ONE
    if schedule.steps.value is None:  # a decoder's batch and length may be anything, so no typical size tells
        room = schedule.target.compute_units * schedule.resident
        return Index.of(room) // (schedule.blocks + -(-2 * room // _MOST_SPLITS)) + 1
    if extent(anchor.over).hi < _LEAST_SPLIT_KEYS:
        return ONE
    counts = (count for count in access.powers_of_two(_MOST_SPLITS) if count == 1 or count * 4 <= schedule.steps.const)
    return Index.of(min(counts, key=schedule.clocks))


def schedules(anchor: Attend, target: GpuTarget, choice: Choice) -> list[Schedule]:
    """The best first."""

    def excess(schedule: Schedule) -> float:
        return max(0, schedule.registers - _MOST_REGISTERS * (1.5 if schedule.is_alone else 1))

    found = fitting_schedules(anchor, target, choice)
    least = min(map(excess, found))
    found = [each for each in found if excess(each) == least]
    if extent(anchor.rows).hi <= _FEW_ROWS:  # their time goes on reading keys, which each block of columns does again
        widest = max(each.cols for each in found)
        found = [each for each in found if each.cols == widest]
    found = [replace(each, splits=_splits(each, choice.split_k)) for each in found]
    return sorted(found, key=lambda each: each.clocks(each.splits.hint))[:_ALTERNATIVES]
