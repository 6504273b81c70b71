"""How attention is cut into tasks, tiles of rows and blocks of keys."""

from __future__ import annotations

from dataclasses import dataclass, replace

from dnnjit.backends.cpu.source import round_up
from dnnjit.backends.cpu.targets import CpuTarget
from dnnjit.ir.anchors import Attend, Axes, extent
from dnnjit.ir.index import Index

_KEYS = 64
_NARROW_ROWS = 32
_TASK_BYTES = 2**18  # of a task's own rows and sums, which stay in the second cache
_TASKS_A_THREAD = 6
# Splits change the order of sums, so they never depend on the number of threads.
_ENOUGH_TASKS = 32
_SPLIT_KEYS = 512
# Each share has partial sums of its own.
_SHARE_ROWS, _MOST_SHARES, _SHARES_BYTES = 128, 8, 2**28


@dataclass(frozen=True)
class Schedule:
    """A wide schedule lays vectors along the rows. A narrow one, for few rows, lays them along features and keys."""

    is_wide: bool
    batch: Axes
    rows: Axes
    tile: int  # rows that meet a block of keys together
    tiles: int  # in a task, which share the reading of each block
    keys: int  # in a block
    splits: int  # of the keys
    shares: int = 0  # tasks for all of a head's rows, if they also sum along those rows

    @property
    def row_blocks(self) -> Index:
        return extent(self.rows).ceil_div(self.tile * self.tiles)

    def __str__(self) -> str:
        text = f"attention, lanes along the {'rows' if self.is_wide else 'features'}"
        text += f", tasks of {self.tile * self.tiles} rows, {self.tile}x{self.keys} at a time"
        text += f", summing both ways in {self.shares} shares" if self.shares else ""
        return text + (f", split {self.splits}" if self.splits > 1 else "")


def panel_vectors(target: CpuTarget) -> int:
    """Six rows of this many sums leave just enough registers for their operands."""
    return target.registers // 8


def schedule(anchor: Attend, target: CpuTarget, splits: int) -> Schedule:
    """`splits` is the caller's choice, or 0."""
    lanes, positions = target.vector_bytes // 4, anchor.rows[-1].extent
    is_wide = positions.hint * 4 >= lanes * 3
    if is_wide:
        batch, rows = anchor.batch + anchor.rows[:-1], anchor.rows[-1:]
        tile = round_up(int(min(positions.hi, panel_vectors(target) * lanes)), lanes)
    else:
        batch, rows = anchor.batch, anchor.rows
        tile = int(min(extent(rows).hi, _NARROW_ROWS))
    count = extent(rows).ceil_div(tile).hint
    if not splits and positions.value:  # or partial results might be many times a long output
        splits = min(_ENOUGH_TASKS // (extent(batch).hint * count), anchor.over[-1].extent.hint // _SPLIT_KEYS)
    most = extent(batch).hint * count // (_TASKS_A_THREAD * target.threads) if target.threads > 1 else count
    tiles = _tiles(anchor, tile, count, most, len(anchor.values)) if is_wide and splits <= 1 else 1
    return Schedule(is_wide, batch, rows, tile, tiles, _KEYS, max(splits, 1))


def both_ways(anchor: Attend, plan: Schedule) -> Schedule:
    """A wide schedule whose tasks also sum along the rows. Its tiles order those sums, so they ignore the threads."""
    batches, rows = extent(plan.batch).hint, extent(plan.rows).hint
    affordable = _SHARES_BYTES // (4 * batches * extent((*anchor.over, anchor.col)).hint)
    shares = max(min(-(-_ENOUGH_TASKS // batches), rows // _SHARE_ROWS, _MOST_SHARES, affordable), 1)
    count = -(-rows // plan.tile)
    # Two blocks to a share even out a causal mask's work.
    most = count // (2 * shares) if shares > 1 else count
    return replace(plan, tiles=_tiles(anchor, plan.tile, count, most, len(anchor.values) + 1), splits=1, shares=shares)


def _tiles(anchor: Attend, tile: int, count: int, most: int, sums: int) -> int:
    """As many as fit the cache, up to `most`, in equal shares of `count`."""
    features = sum(depth.extent.const for depth in anchor.depths) + anchor.col.extent.const * sums
    most = min(most, _TASK_BYTES // (4 * features * tile))
    blocks = -(-count // max(most, 1))
    return -(-count // blocks)
