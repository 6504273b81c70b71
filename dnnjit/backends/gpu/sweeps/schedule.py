"""Schedules for maps and reductions: which points a thread takes, and how many threads share a result."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from dnnjit.backends.gpu import access
from dnnjit.backends.gpu.targets import GpuTarget
from dnnjit.ir import scalar
from dnnjit.ir.anchors import Axes, Kernel, Reduce, extent
from dnnjit.ir.binding import runs
from dnnjit.ir.index import Index, Var, product
from dnnjit.ir.scalar import Load

THREADS = 256
_RESIDENT_THREADS = 1024  # in a compute unit: enough to hide the latency of memory
_MOST_OPERATIONS = 2048  # in an unrolled body, which bounds compile time
_MOST_LOADED = 128  # elements in an unrolled body, since the compiler starts all their loads at once
_MOST_STATE_BYTES = 128  # in a thread, and so THREADS times that in LDS
_WINDOW = 16  # up to this many points, a thread does a whole reduction
_FILTER = 1024  # and up to this many where it shares loads between results


@dataclass(frozen=True)
class Patch:
    """A thread's points: of each group of axes, the outermost first, so many neighbours."""

    groups: tuple[tuple[Axes, int], ...]

    @property
    def items(self) -> Index:
        """The number of patches."""
        return product(extent(axes).ceil_div(count) for axes, count in self.groups)

    def __str__(self) -> str:
        return "x".join([str(count) for _, count in self.groups if count > 1] or "1")


def _streams(accesses: Sequence[Load]) -> list[Load]:
    """Those that move most of the data, the largest first."""
    most = max((each.value.count.hint for each in accesses), default=0)
    large = (each for each in accesses if each.value.count.hint * 4 >= most)
    return sorted(large, key=lambda each: -each.value.nbytes.hint)


def _widths(streams: Sequence[Load], most: int) -> list[int]:
    narrowest = min((each.dtype.itemsize for each in streams), default=access.WIDEST)
    return access.powers_of_two(max(1, min(access.WIDEST // narrowest, most)))


def _dividing(counts: Sequence[int], axes: Axes) -> list[int]:
    return [count for count in counts if extent(axes).multiple_of % count == 0]


def _two_ways(axes: Axes, second: Var, indices: Sequence[Index], counts: tuple[int, int]) -> Patch:
    """Neighbours along `second` as well as along the innermost axes."""
    cut = axes.index(second) + 1
    run = runs(axes[:cut], indices)[-1]
    return Patch(((axes[: cut - len(run)], 1), (run, counts[0]), (axes[cut:], counts[1])))


def schedule_map(kernel: Kernel, target: GpuTarget) -> Patch:
    """A patch of one group may leave a remainder, which further threads take an element at a time."""
    places = [access.place(store) for store in kernel.stores]
    streams = _streams([*places, *scalar.loads(kernel.exprs)])
    axes = access.in_memory_order(kernel.anchor.axes, access.largest(places))
    room = _MOST_OPERATIONS // len(scalar.walk(kernel.exprs))
    widths = _widths(streams, room)
    for stream in streams:
        own = [axis for axis in axes if access.pace(stream, axis) == 1]
        if own and access.pace(stream, axes[-1]) >= 8:  # a transposition: a square patch is wide both ways
            cut = axes.index(own[-1]) + 1
            inner, _ = access.best_count(places, axes[cut:], _dividing(widths[:4], axes[cut:]))
            outer, _ = access.best_count([stream], axes[:cut], _dividing(widths[:4], axes[:cut]))
            if 1 < outer <= room // inner:
                return _two_ways(axes, own[-1], [each.offset for each in streams], (outer, inner))
    width, _ = access.best_count(streams, axes, widths)
    # Parameters such as batchnorm's outweigh a vector of data, so a thread uses them for several.
    parameters = [each for each in scalar.loads(kernel.exprs) if each not in streams and each.offset.vars]
    cut = next((at for at, axis in enumerate(axes) if any(axis in each.offset.vars for each in parameters)), 0)
    is_large = extent(axes).hint >= 4 * width * target.compute_units * _RESIDENT_THREADS
    if len(parameters) > 1 and is_large and extent(axes[:cut]).hint >= 4 and 4 * width <= room:
        inner, _ = access.best_count(streams, axes[cut:], _dividing(widths, axes[cut:]))
        if inner == width:
            return Patch(((axes[:cut], 4), (axes[cut:], width)))
    return Patch(((axes, width),))


@dataclass(frozen=True)
class Reduction:
    """In a round, each of `team` threads takes `repeats` vectors of `width` points of `looped`, with all `unrolled`."""

    patch: Patch
    looped: Axes
    unrolled: Axes = ()
    width: int = 1
    repeats: int = 1
    team: int = 1
    team_is_adjacent: bool = False  # its threads are neighbours, as suits a reduction along contiguous memory
    splits: int = 1  # blocks that share a result

    def __str__(self) -> str:
        mode = "rows" if self.team_is_adjacent else "window" if self.unrolled else "columns"
        split = f", split {self.splits}" if self.splits > 1 else ""
        return f"reduce by {mode}: {self.patch} results a thread, {self.team} threads a result{split}"


def schedule_reduce(kernel: Kernel, target: GpuTarget, splits: int = 0, reused: Var | None = None) -> Reduction:
    """`splits` of 0 leaves that number open. Neighbours along the axis `reused` share some of their loads."""
    anchor = kernel.anchor
    assert isinstance(anchor, Reduce)
    visited = [*anchor.operands, *(store.expr for store in kernel.input_stores)]
    inputs = [*scalar.loads(visited), *map(access.place, kernel.input_stores)]
    outputs = [access.place(store) for store in kernel.stores]
    main, streams = access.largest(inputs), _streams(inputs)
    kept = access.in_memory_order(anchor.axes, *_streams(inputs + outputs))
    over = access.in_memory_order(anchor.over, *streams)
    room = max(1, _MOST_OPERATIONS // (len(scalar.walk(visited)) + 4 * len(anchor.operands)))
    if streams and not reused:
        room = min(room, max(1, _MOST_LOADED // len(streams)))
    wanted = target.compute_units * _RESIDENT_THREADS
    length = extent(over)

    slides = len(runs(over, kernel.indices)) > 1 and extent(kept).hint >= 16 * length.hint
    is_window = length.hi <= _WINDOW or (slides and length.hi <= (_FILTER if reused else _WINDOW * 4))
    taps = (reused,) if reused and kept[-1:] == (reused,) and reused.extent.hi <= min(7, room) else ()
    kept_paces = (access.pace(each, axis) for each in streams for axis in kept if axis not in taps)
    by_rows = (
        bool(over) and not is_window and access.pace(main, over[-1]) <= min(filter(None, kept_paces), default=math.inf)
    )
    unrolled: Axes = ()
    if by_rows:
        patch = Patch(((kept[: len(kept) - len(taps)], 1), (taps, extent(taps).const)))
        room //= extent(taps).const
        width, _ = access.best_count(streams, over, _widths(streams, room), taps)
        team = min(THREADS, access.round_up_to_power(max(1, length.hint // (4 * width))))
        if patch.items.hint * target.wave >= wanted:
            team = min(team, target.wave)  # no barriers
        team = max(team, min(8, access.round_up_to_power(length.hint // width)))
    else:
        while is_window and over and extent(over[-1:] + unrolled).hi <= min(room, 4 if unrolled else 16):
            over, unrolled = over[:-1], over[-1:] + unrolled
        state_bytes = sum(part.dtype.itemsize for part in anchor.combiner.identity)
        room //= extent(unrolled).const
        most = min(room, _MOST_STATE_BYTES // state_bytes, _MOST_OPERATIONS // len(scalar.walk(kernel.exprs)))
        patch = _column_patch(kernel, kept, _streams(inputs + outputs), unrolled, max(1, most), reused)
        room //= product(count for _, count in patch.groups).const
        width, team, items = 1, 1, patch.items.hint
        while not is_window and items * team < wanted and team * 8 <= length.hint and team * min(items, 8) <= 128:
            team *= 2
    rounds = extent(over).hint // (team * width)
    repeats = 1 if unrolled else access.powers_of_two(max(1, min(4, room // width, rounds)))[-1]
    if not splits:
        worthwhile = 0 if is_window or rounds < 32 else rounds // 8
        splits = max(1, min(wanted // (patch.items.hint * team), worthwhile, 512))
    return Reduction(patch, over, unrolled, width, repeats, team, by_rows, splits)


def _column_patch(
    kernel: Kernel, kept: Axes, streams: Sequence[Load], unrolled: Axes, most: int, reused: Var | None
) -> Patch:
    counts = _widths(streams, most)
    if kept and reused == kept[-1]:  # a sliding window: any neighbours share loads, aligned or not
        counts = _dividing(range(1, min(most, 14) + 1), kept[-1:])
        if len(counts) == 1:
            return Patch(((kept[:-1], 1), (kept[-1:], min(most, 4))))
    width, _ = access.best_count(streams, kept, _dividing(counts, kept), unrolled)
    filters = next((axis for axis in kept[:-1] if access.pace(streams[0], axis) == 0 and axis.extent.hi <= 4), None)
    if filters and reused == kept[-1] and filters.extent.const * width <= most:  # a small group's, which share inputs
        return _two_ways(kept, filters, kernel.indices, (filters.extent.const, width))
    if reused in kept[:-1] and most >= 2 * width:
        assert reused is not None
        size = reused.extent.hint
        count = min(range(2, min(most // width, 4) + 1), key=lambda count: -(-size // count) * (count + 2))
        return _two_ways(kept, reused, kernel.indices, (count, width))
    return Patch(((kept, width),))
