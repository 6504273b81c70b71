"""A rough model of a product's time, which ranks its tilings and decides whether to split K."""

from __future__ import annotations

import math
import operator
from dataclasses import replace
from typing import NamedTuple

from dnnjit.backends.choice import Choice
from dnnjit.backends.gpu.products.tilings import Tiling, candidates
from dnnjit.backends.gpu.targets import GpuTarget
from dnnjit.ir.anchors import Contract, Kernel, Rows, extent

_ALTERNATIVES = 8
_MOST_SPLITS = 1024
_MANY_ROWS = (1536, 2048, 3072, 4096, 6144, 8192, 12288)  # Beyond them, a family has its large variant.
_WORTH_A_KERNEL = 0.95
_CLOSE, _FULL = 1.1, 0.9
# A SIMD's registers for each lane, and a compute unit's LDS over what one block may have.
_ROOM = {"mfma": (512, 1), "wmma": (1536, 2), "mma": (512, 1), "fma": (512, 1), "scaled": (512, 1)}


class Costs(NamedTuple):
    """What the busiest compute unit does."""

    matrix_clocks: float
    read_bytes: float  # from LDS
    loaded_bytes: float
    results: float
    lone_results: float  # stored while no other block can work
    starts: float  # of blocks that run together
    plain_steps: float  # each of which waits for its loads
    interleaved_steps: float
    exchanged: float  # results that paired waves give each other
    launches: float  # of a finish kernel
    partial_bytes: float


# The clocks that each of those takes. benchmarks/winners.py says how they were chosen.
CLOCKS = Costs(1, 0.011, 0.014, 0.049, 0.13, 1000, 330, 100, 0.028, 3600, 0.46)


class Sizes(NamedTuple):
    """Of a product, at typical run-time sizes."""

    batch: int
    rows: int
    widths: tuple[int, ...]  # its columns and a twin's, and those of each sibling, which is taken to be tiled alike


def waves_per_simd(tiling: Tiling, target: GpuTarget) -> int:
    """That the compiler must leave room for."""
    is_roomy = tiling.sums + tiling.operand_registers <= 256 and 2 * tiling.nbytes * tiling.stages <= target.lds_bytes
    return 2 if is_roomy or not tiling.is_interleaved else 1


def _resident(tiling: Tiling, target: GpuTarget) -> int:
    """The blocks that a compute unit holds. More than three gain nothing."""
    registers, lds = _ROOM[tiling.instruction.kind]
    waves = registers // (tiling.sums + tiling.operand_registers) * 4
    by_lds = target.lds_bytes * lds // (tiling.nbytes * tiling.stages)
    return max(1, min(3, waves // (tiling.waves[0] * tiling.waves[1]), by_lds))


def _blocks(tiling: Tiling, sizes: Sizes) -> int:
    across = sum(-(-width // (tiling.tile[1] * len(tiling.anchor.results))) for width in sizes.widths)
    return sizes.batch * -(-sizes.rows // tiling.tile[0]) * across


def fill(blocks: int, target: GpuTarget) -> float:
    """How full the rounds are in which compute units take blocks."""
    return blocks / (math.ceil(blocks / target.compute_units) * target.compute_units)


def options(tiling: Tiling, target: GpuTarget, sizes: Sizes, asked: int, most: int) -> dict[int, Costs]:
    """For each split of K that is worth a thought."""
    waves, twins = tiling.waves[0] * tiling.waves[1], len(tiling.anchor.results)
    blocks = _blocks(tiling, sizes)
    units, whole, resident = target.compute_units, tiling.k_tile.steps.hint, _resident(tiling, target)
    filling = (rounds * units // blocks for rounds in (1, 2, 3))
    counts = {asked} if asked else {1, *(min(x, whole // share, most) or 1 for x in filling for share in (2, 4, 8))}
    area, directions = tiling.tile[0] * tiling.tile[1] * twins, tiling.k_tile.directions
    loaded = sum(rows * max(1, directions[min(at, 1)].loads * 8) for at, rows in enumerate(tiling.copied_rows))
    found = {}
    for splits in sorted(min(count, _MOST_SPLITS) for count in counts):
        rounds, steps = -(-blocks * splits // units), -(-whole // splits) * tiling.k_tile.phases
        together, starts = min(rounds, resident), -(-rounds // resident)
        idle_simds = max(1, 4 / (waves * together))
        partials = 2 * splits * sizes.batch * sizes.rows * sum(sizes.widths) * tiling.anchor.accumulator.itemsize
        found[splits] = Costs(
            rounds * steps * area * tiling.k_tile.depth / tiling.instruction.rate * idle_simds,
            rounds * steps * waves * tiling.slices * tiling.read_bytes * 128 / target.bank_bytes,
            rounds * steps * loaded * tiling.row_bytes,
            rounds * area,
            rounds * area * (resident == 1),
            starts,
            starts * steps * (not tiling.is_interleaved),
            starts * steps * tiling.is_interleaved,
            rounds * area * (tiling.paired is not None),
            splits > 1,
            partials / units * (splits > 1),
        )
    return found


def most_splits_in_rows(follower: Kernel) -> int:
    """That a row kernel can add up as fast as a finish kernel would, though it gives a row only one block."""
    assert isinstance(follower.anchor, Rows)
    return max(1, min(32, 2**15 // follower.anchor.column.extent.hint))


def may_split(kernel: Kernel, anchor: Contract, is_linear: bool) -> bool:
    """A linear layer is one of a long chain of short launches, where one more costs more than its clocks."""
    widens = (extent(anchor.cols) * len(anchor.results)).hint > extent(anchor.over).hint
    return kernel.share >= 1 and not (is_linear and widens) and not anchor.groups


def most_splits(kernel: Kernel, anchor: Contract) -> int:
    if kernel.follower and anchor.is_linear and not anchor.groups:
        return most_splits_in_rows(kernel.follower)
    return _MOST_SPLITS if may_split(kernel, anchor, anchor.is_linear) else 1


def sizes_of(kernel: Kernel) -> Sizes:
    anchor = kernel.anchor
    assert isinstance(anchor, Contract)
    return Sizes(*anchor.typical, kernel.widths or (extent(anchor.cols).hint * len(anchor.results),))


def _clocks(costs: Costs) -> float:
    return float(sum(map(operator.mul, costs, CLOCKS)))


def ranked(kernel: Kernel, target: GpuTarget, choice: Choice) -> list[Tiling]:
    """The best first, each with another size of tile."""
    assert isinstance(kernel.anchor, Contract)
    sizes, most = sizes_of(kernel), most_splits(kernel, kernel.anchor)
    best: dict[tuple[int, int], tuple[float, int, Tiling]] = {}
    for tiling in candidates(kernel, target, choice):
        for splits, costs in options(tiling, target, sizes, choice.split_k, most).items():
            clocks = _clocks(costs)
            if tiling.tile not in best or clocks < best[tiling.tile][0]:
                best[tiling.tile] = clocks, splits, tiling
    found = sorted(best.values(), key=operator.itemgetter(0))
    if found[0][2].is_interleaved:  # The model is too rough to tell close ones apart, so two plainer signs decide.
        close = [each for each in found if each[0] <= _CLOSE * found[0][0] and each[2].is_lean]
        full = (each for each in close if fill(_blocks(each[2], sizes) * each[1], target) >= _FULL)
        first = next(full, (close or found)[0])
        found = [first, *(each for each in found if each is not first)]
    return [_with_splits(tiling, splits) for _, splits, tiling in found[:_ALTERNATIVES]]


def for_many_rows(kernel: Kernel, target: GpuTarget, choice: Choice, usual: Tiling) -> tuple[int, Tiling] | None:
    """Past how many run-time rows a linear layer had better change from its usual tiling, and to which."""
    anchor, sizes = kernel.anchor, sizes_of(kernel)
    assert isinstance(anchor, Contract)
    is_linear = anchor.is_linear and not (kernel.statistics or anchor.groups)
    counts = [rows for rows in _MANY_ROWS if sizes.rows < rows <= extent(anchor.rows).hi]
    if not (is_linear and counts) or choice.split_k > 1:
        return None

    def clocks(tiling: Tiling, rows: list[int]) -> float:
        """For one row."""
        each = (options(tiling, target, sizes._replace(rows=x), tiling.splits, 1)[tiling.splits] for x in rows)
        return sum(_clocks(costs) / count for costs, count in zip(each, rows))

    unpacked = replace(kernel, anchor=replace(anchor, b_is_weights=False))  # or the weights would be held twice
    best = min(candidates(unpacked, target, choice), key=lambda tiling: clocks(tiling, counts))
    if clocks(best, counts) > _WORTH_A_KERNEL * clocks(usual, counts):
        return None
    gains = [clocks(usual, counts[at:]) - clocks(best, counts[at:]) for at in range(len(counts))]
    return [sizes.rows, *counts][gains.index(max(gains))], best


def _with_splits(tiling: Tiling, splits: int) -> Tiling:
    if (steps := tiling.k_tile.steps.value) is not None:  # leave none empty
        splits = math.ceil(steps / math.ceil(steps / splits))
    return replace(tiling, splits=splits)
