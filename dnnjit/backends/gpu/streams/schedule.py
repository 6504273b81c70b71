"""Ranked ways to deal a product's matrix out to lanes, when it has so few rows that each weight is used only once."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from dnnjit.backends.choice import Choice
from dnnjit.backends.gpu import access
from dnnjit.backends.gpu.instructions import PACKET, Instruction
from dnnjit.backends.gpu.products.operands import Scales, multiplied, unrounded
from dnnjit.backends.gpu.streams.nibbles import Coded
from dnnjit.backends.gpu.targets import GpuTarget
from dnnjit.ir import scalar
from dnnjit.ir.anchors import Contract, Kernel, extent
from dnnjit.ir.quantised import bytes_an_element, is_quantised

THREADS = 256  # for all, so that siblings can share a launch
MOST_ROWS = 16
FEWEST_ROWS = 4  # up to so many, plain multiply-adds keep pace with memory
_LEAST_DEPTH = 256
_TYPICAL_ROWS = 1024  # run-time rows that are typically more are never taken to be few
_ALTERNATIVES = 4
_MOST_HELD = 416  # bytes of sums and loads in a lane. The compiler takes about as many again
_MOST_OPERATIONS = 2048  # in the unrolled body, which bounds compile time
_MOST_LDS = 32 << 10
_WORTH_FILLING, _WORTH_A_LAUNCH = 2 << 10, 8 << 10  # bytes of the matrix for each compute unit
_CODED_COLUMNS = 8
_MMA_SLOTS = 4  # lanes that share a row of an operand of mma.sync
# Rough figures, which only rank schedules: bytes a clock for a compute unit, and clocks.
_MEMORY_BYTES, _UNIT_BYTES, _CACHE_BYTES, _LINE = 8, 16, 48, 128
_LATENCY, _LAUNCH, _RESIDENT_BLOCKS = 1000, 8000, 4


@dataclass(frozen=True)
class Stream:
    """A block takes `columns` of the matrix. K is cut into *runs*, which the `team` members of each split take in turn.

    A member is a wave if there is a matrix instruction, and otherwise a thread.
    """

    anchor: Contract  # with one axis of K, and the others in memory order
    instruction: Instruction | None
    rows: int  # the most that it serves
    is_along_k: bool  # so the matrix lies in memory
    count: int  # columns that a lane takes
    across: int  # lanes that take different ones
    team: int
    run: int
    width: int  # neighbours along K that a lane takes
    splits: int = 1
    coded: Coded | None = None
    scales: Scales | None = None

    @property
    def columns(self) -> int:
        return self.count * self.across

    @property
    def tiles(self) -> int:
        return math.ceil(extent(self.anchor.cols).const / self.columns)

    @property
    def runs(self) -> int:
        return extent(self.anchor.over).const // self.run

    @property
    def blocks(self) -> int:
        return self.anchor.typical[0] * self.tiles * self.splits

    @property
    def held_rows(self) -> int:
        return self.instruction.m if self.instruction else self.rows

    def shares(self, wave: int) -> int:
        """The waves that have a part of each sum."""
        return max(1, self.team // wave) if self.is_along_k and not self.instruction else THREADS // wave

    def lds_bytes(self, wave: int) -> int:
        sums = len(self.anchor.results) * self.shares(wave) * self.held_rows * self.columns
        return math.ceil(sums * self.anchor.accumulator.itemsize / PACKET) * PACKET

    def __str__(self) -> str:
        twin = " with a twin" * (len(self.anchor.results) > 1)
        split = f", split K {self.splits}" if self.splits > 1 else ""
        name = (
            self.instruction.name
            if self.instruction
            else f"fma of {self.coded.codes.dtype.value}"
            if self.coded
            else "fma"
        )
        name += f", scales every {self.scales.block}" if self.scales else ""
        return f"stream {self.rows}x{self.columns}x{self.team * self.run}{twin}, {name}{split}"


def slots(instruction: Instruction) -> int:
    """Among how many packets a row's neighbours along K are dealt out."""
    return _MMA_SLOTS if instruction.kind == "mma" else instruction.lanes.packets


class _Problem:
    def __init__(self, kernel: Kernel, anchor: Contract, rows: int, target: GpuTarget) -> None:
        found = (access.largest(scalar.loads([operand])) for operand in anchor.operands[1:])
        self.matrices = [load for load in found if load]
        main, output = access.largest(self.matrices), access.largest(map(access.place, kernel.stores))
        self.anchor = anchor = replace(
            anchor,
            rows=access.in_memory_order(anchor.rows, output),
            cols=access.in_memory_order(anchor.cols, main, output),
            over=access.in_memory_order(anchor.over),
        )
        self.rows, self.wave, self.units = rows, target.wave, max(1, round(target.compute_units * kernel.share))
        self.depth, self.cols, self.results = extent(anchor.over).const, extent(anchor.cols).const, len(anchor.results)
        self.is_along_k = not anchor.cols or access.pace(main, anchor.over[0]) <= access.pace(main, anchor.cols[-1])
        self.loaded = [sum(self._bytes(x, each) for x in scalar.loads([each])) for each in anchor.operands[:2]]
        self.itemsize = (main and self._bytes(main, anchor.operands[1])) or anchor.accumulator.itemsize
        self.nbytes = anchor.typical[0] * self.cols * self.depth * self.results * self.itemsize
        self.is_followed = bool(kernel.follower)  # so a split takes no launch of its own
        self.packet = int(PACKET / self.itemsize)
        self.operations = [len(scalar.walk(each)) for each in (anchor.operands[:1], anchor.operands[1:])]
        self._has_fp8 = bool(target.fp8) and target.vendor == "amd"  # whose conversions serve 4 bits too
        self.coded = Coded.of(anchor) if self.is_along_k else None
        self._load_bytes = functools.cache(self._measure_loads)

    def _bytes(self, load: scalar.Load, operand: scalar.Expr) -> float:
        axes = access.moving([load.offset], self.anchor.cols) + self.anchor.over
        return bytes_an_element(load, axes) if is_quantised(operand) else load.dtype.itemsize

    def _operations(self, stream: Stream) -> float:
        """For a weight."""
        if not stream.coded:
            return self.operations[1]
        return 8 if stream.coded.codes.dtype.is_float and not self._has_fp8 else 1

    def _measure_loads(self, neighbours: int) -> float:
        axes = self.anchor.over if self.is_along_k else self.anchor.cols
        loads = access.accesses_per_point(self.matrices, axes, neighbours)
        return min(PACKET, self.results * self.itemsize / loads) if loads else PACKET

    def load_bytes(self, stream: Stream) -> float:
        """That one of a lane's loads takes of the matrix."""
        return self._load_bytes(stream.width if self.is_along_k else stream.count)

    def plain(self) -> Iterator[Stream]:
        whole = math.gcd(self.depth, self.packet if self.is_along_k else 8)
        whole = math.gcd(whole, self.coded.block) if self.coded else whole
        runs = [whole] if self.is_along_k else access.powers_of_two(whole)
        counts = access.powers_of_two(8 if self.is_along_k else self.packet)
        acrosses = access.powers_of_two(THREADS // 8 if self.is_along_k else self.wave)
        for run, count, across in itertools.product(runs, counts, acrosses):
            way = Stream(self.anchor, None, self.rows, self.is_along_k, count, across, THREADS // across, run, run)
            way, sums = replace(way, coded=self.coded), self.rows * count * self.results
            loaded = run * (self.rows * self.loaded[0] + count * self.results * self.loaded[1])
            operations = run * (self.rows * self.operations[0] + count * self._operations(way) + sums)
            fits = sums * self.anchor.accumulator.itemsize + loaded <= _MOST_HELD
            if (fits and operations <= _MOST_OPERATIONS) or (run, count) == (runs[0], 1):
                yield way

    def by_matrices(self, instruction: Instruction, scales: Scales | None) -> Iterator[Stream]:
        size, team = instruction.operand.itemsize, THREADS // self.wave
        width = max(PACKET // size, math.gcd(self.packet, self.depth // slots(instruction)) if self.is_along_k else 1)
        if scales:  # what the lanes load together must lie in one block
            if scales.block < slots(instruction) * PACKET // size:
                return
            width = min(width, scales.block // slots(instruction))
        for count, repeats in itertools.product(access.powers_of_two(8), access.powers_of_two(8)):
            run = repeats * slots(instruction) * width
            share = run * instruction.n // self.wave * (1 + instruction.lanes.is_duplicated)  # of a fragment
            loaded = share * (self.loaded[0] + count * self.results * self.loaded[1])
            operations = share * (self.operations[0] + count * self.operations[1])
            fits = loaded <= _MOST_HELD and operations <= _MOST_OPERATIONS
            if self.depth % run == 0 and (fits or count == repeats == 1):
                yield Stream(
                    self.anchor,
                    instruction,
                    self.rows,
                    self.is_along_k,
                    count,
                    instruction.n,
                    team,
                    run,
                    width,
                    scales=scales,
                )

    def clocks(self, stream: Stream) -> float:
        rounds, steps = math.ceil(stream.blocks / self.units), math.ceil(stream.runs / stream.team / stream.splits)
        depth, rows, columns = steps * stream.team * stream.run, stream.held_rows, stream.columns * self.results
        weights = columns * depth * self.itemsize
        # Elements of the first operand that a block's lanes load between them.
        inputs = rows * depth * (1 if stream.instruction else stream.across)
        input_load = min(PACKET, stream.width * self.anchor.operands[0].dtype.itemsize)
        loads = (weights / self.load_bytes(stream) + inputs * self.loaded[0] / input_load) / 4
        along = stream.run * (1 if stream.instruction else stream.team) if self.is_along_k else stream.columns
        sharers = max(1, _LINE / (along * self.itemsize))  # blocks that want one line, which may be fetched again
        cached = weights * sharers + self.rows * depth * self.loaded[0]
        arithmetic = (inputs * self.operations[0] + stream.columns * depth * self._operations(stream)) / 64
        arithmetic += rows * columns * depth / (stream.instruction.rate if stream.instruction else 64)
        arithmetic += 400 + (0 if stream.instruction else 16 * rows * stream.count * self.results)
        bounds = (
            self.nbytes / self.units / _MEMORY_BYTES * (1 + (sharers - 1) / 8),
            rounds * max(weights / _UNIT_BYTES, cached / _CACHE_BYTES, loads, arithmetic),
            math.ceil(rounds / _RESIDENT_BLOCKS) * (steps + 1) * _LATENCY,
        )
        partials = stream.splits * self.cols * self.results * self.anchor.accumulator.itemsize  # of a row
        merging = partials / _CACHE_BYTES if self.is_followed else _LAUNCH
        merging += 2 * self.rows * extent(self.anchor.batch).hint * partials / self.units / _MEMORY_BYTES
        return max(bounds) + (sum(bounds) + rounds * arithmetic) / 4 + merging * (stream.splits > 1)

    def shortfall(self, stream: Stream) -> tuple[bool, bool, int]:
        """Memory alone bounds the fewest rows, and reaches its rate only with whole packets on every compute unit."""
        if self.rows > FEWEST_ROWS:
            return False, False, 0
        may_split = self.is_followed or self.nbytes >= self.units * _WORTH_A_LAUNCH
        idle = max(0, self.units - stream.blocks // (1 if may_split else stream.splits))
        is_large = self.nbytes >= self.units * _WORTH_FILLING
        # 4-bit weights come so fast that widening the row must be shared between many of them.
        is_busy = bool(stream.coded) and stream.count * stream.rows < _CODED_COLUMNS and is_large
        return self.load_bytes(stream) < PACKET, is_busy, idle * is_large


def streams(kernel: Kernel, target: GpuTarget, choice: Choice, most_splits: int) -> list[Stream]:
    """The best first, or none if tiles suit the product. With run-time rows, they serve only the small counts."""
    anchor = kernel.anchor
    assert isinstance(anchor, Contract)
    rows, depth = extent(anchor.rows), extent(anchor.over).value or 0
    has_one_depth = sum(axis.extent != 1 for axis in anchor.over) == 1
    if kernel.statistics or not has_one_depth or depth < _LEAST_DEPTH or extent(anchor.cols).value is None:
        return []
    if rows.hi > MOST_ROWS and not (anchor.is_linear and rows.value is None and rows.hint <= _TYPICAL_ROWS):
        return []

    usable = [x for x in multiplied(anchor, target, choice.avoid, 0) if not x.instruction.takes_scales]
    has_matrices = usable[0].instruction.kind != "fma"
    most = int(rows.hi) if rows.hi <= MOST_ROWS else MOST_ROWS if has_matrices else FEWEST_ROWS
    if rows.lo > most:
        return []
    ways: list[tuple[_Problem, Stream]] = []
    for narrow, instruction, scales in usable:
        if (
            instruction.kind != "fma"
            and (most > 1 or instruction.operand.is_tiny)
            and (not ways or ways[0][1].width < ways[0][0].packet)
        ):
            problem = _Problem(kernel, narrow, most, target)
            ways += [(problem, way) for way in problem.by_matrices(instruction, scales)]
    is_native = ways and ways[0][0].anchor.operands[0].dtype.is_tiny  # so the instruction saves converting each weight
    if (most <= FEWEST_ROWS and not is_native) or not has_matrices:
        problem = _Problem(kernel, unrounded(anchor), most, target)
        ways += [(problem, way) for way in problem.plain()]

    ranked = []
    for problem, way in (pair for pair in ways if pair[1].lds_bytes(target.wave) <= _MOST_LDS):
        limit = math.ceil(way.runs / way.team)
        filling = (math.ceil(rounds * problem.units / way.blocks) for rounds in (1, 2, 4))
        counts = [choice.split_k] if choice.split_k else [1, *(min(count, most_splits) for count in filling)]
        for stream in (replace(way, splits=splits) for splits in dict.fromkeys(min(x, limit) for x in counts)):
            ranked.append(((problem.shortfall(stream), problem.clocks(stream)), stream))
    return [stream for _, stream in sorted(ranked, key=lambda pair: pair[0])[:_ALTERNATIVES]]
