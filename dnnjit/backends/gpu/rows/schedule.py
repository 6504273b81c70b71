"""How many threads share a row, and whether their registers hold it."""

from __future__ import annotations

from dataclasses import dataclass

from dnnjit.backends.gpu import access
from dnnjit.backends.gpu.sweeps.schedule import THREADS
from dnnjit.backends.gpu.targets import GpuTarget
from dnnjit.ir import rows, scalar
from dnnjit.ir.anchors import Rows
from dnnjit.ir.index import Index
from dnnjit.ir.scalar import Load

_LARGEST_TEAM = 512  # which leaves each thread 128 registers on every card
_MOST_WORDS = 96  # of those, for the row
_USUAL_WORDS = 80
_USUAL_ELEMENTS = 32
_MOST_OPERATIONS = 6144  # in the unrolled passes, which bounds compile time
_RESIDENT_THREADS = 512  # in a compute unit, each with several loads under way
_RUN_TIME_TEAMS = ((512, 64), (4096, THREADS))  # from each length on, so many threads; and 16 below the first


@dataclass(frozen=True)
class RowPlan:
    """In a round, each of `team` threads takes `repeats` vectors of `width` elements."""

    team: Index
    width: int
    repeats: int
    is_held: bool  # one round covers the row, so it is loaded once
    turns: int = 1  # rows that a team takes, one after another

    @property
    def threads(self) -> int:
        return max(THREADS, self.team.value or 0)

    def __str__(self) -> str:
        kept = f"{self.repeats}x{self.width} elements in each" if self.is_held else "read again in each pass"
        turns = f", {self.turns} rows in turn" * (self.turns > 1)
        return f"rows: {self.team.value or f'up to {THREADS}'} threads a row, {kept}{turns}"


def streams(anchor: Rows, work: rows.Work) -> list[Load]:
    """The accesses that move along the row, the largest first."""
    found = [*scalar.loads(work.after(0)), *map(access.place, work.point_stores)]
    found = [x for x in found if x.value.dims and anchor.column in x.offset.vars]
    return sorted(found, key=lambda x: -x.value.nbytes.hint)


def _widest(accesses: list[Load]) -> int:
    large = (x for x in accesses if x.value.count.hint * 2 > accesses[0].value.count.hint)
    return min(access.WIDEST // min((x.dtype.itemsize for x in large), default=4), 8)


def _turns(anchor: Rows, work: rows.Work, team: int, target: GpuTarget) -> int:
    """Each block leaves partial results for the columns, so there are only as many blocks as fill the device."""
    count = anchor.row.extent
    wanted = -(-count.hint * team // (target.compute_units * _RESIDENT_THREADS))
    return min(wanted, 256 if count.value else 16) if work.column_operands else 1


def held(anchor: Rows, work: rows.Work, target: GpuTarget) -> RowPlan | None:
    """None if the row does not fit in registers. One with segments has to, and a segment's lanes are neighbours."""
    if (length := anchor.column.extent.value) is None:
        return None
    accesses, exprs = streams(anchor, work), work.after(0)
    width = next(x for x in reversed(access.powers_of_two(_widest(accesses))) if length % x == 0)
    loaded = [load for load in scalar.loads(exprs) if anchor.column in load.offset.vars]  # or carried
    words = max(1, sum(-(-x.dtype.itemsize // 4) for x in (*loaded, *work.column_operands)))
    most = min(_MOST_WORDS // words, _MOST_OPERATIONS // len(scalar.walk(exprs)))
    while width > max(most, 1):
        width //= 2
    vectors, usual = length // width, max(1, min(_USUAL_ELEMENTS, _USUAL_WORDS // words, most) // width)
    lanes = (each.segment // width for each in work.segmented)
    team = access.round_up_to_power(max(min(vectors, 8), -(-vectors // usual), *lanes))
    while team < vectors and anchor.row.extent.hint * team < target.compute_units * THREADS:
        team *= 2  # few rows are done sooner by more threads
    team = min(team, _LARGEST_TEAM)
    if (repeats := -(-vectors // team)) * width > max(most, 1) and not work.segmented:
        return None
    return RowPlan(Index.of(team), width, repeats, True, _turns(anchor, work, team, target))


def streamed(anchor: Rows, work: rows.Work, target: GpuTarget) -> RowPlan:
    accesses, length = streams(anchor, work), anchor.column.extent
    room = max(1, min(_USUAL_WORDS // max(len(accesses), 1), _MOST_OPERATIONS // 4 // len(scalar.walk(work.after(0)))))
    width = access.powers_of_two(min(_widest(accesses), room))[-1]
    repeats = access.powers_of_two(min(4, room // width))[-1]
    if length.value or work.column_operands:
        team = _LARGEST_TEAM if length.value else THREADS
        return RowPlan(Index.of(team), width, repeats, False, _turns(anchor, work, team, target))
    chosen, smaller = Index.of(16), 16
    for start, team in _RUN_TIME_TEAMS:
        chosen, smaller = chosen + length * 2 // (length + start) * (team - smaller), team  # the quotient is 0 or 1
    return RowPlan(chosen, width, repeats, False)
