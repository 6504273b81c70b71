"""`dnnjit.profile`: listening to launches, and what is said of them afterwards."""

from __future__ import annotations

import contextlib
import functools
import json
import math
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from dnnjit._files import write_whole
from dnnjit._forking import Lock
from dnnjit.compiler.recipe import Step
from dnnjit.profiling.peaks import Peaks
from dnnjit.profiling.table import KernelRow, table
from dnnjit.runtime.arrays import HOST
from dnnjit.runtime.handle import create_handle
from dnnjit.runtime.observation import LISTENERS, Observed
from dnnjit.runtime.plan import Plan

_MOST_PENDING = 2**14  # launches, each of which holds an event on a GPU


class _Launch(NamedTuple):
    row: KernelRow
    track: str
    start: float
    seconds: float
    flops: int
    bytes: int


def amounts_of(plan: Plan, step: Step) -> tuple[int, int]:
    """A step's flops and bytes at the plan's sizes."""
    _, flops, touched = step.work or (None, 0, [])
    sizes = {}
    for at, x in enumerate(step.arguments):
        if x.kind == "workspace":
            sizes[at] = plan.temporaries[x.of]
        elif x.kind == "tensor":
            tensor = plan.tensors[x.of]
            sizes[at] = min(tensor.nbytes, math.prod(tensor.dims) * tensor.dtype.itemsize)
    for at, most in touched:
        if at in sizes:
            sizes[at] = min(sizes[at], max(plan.amount(most), 0))
    return max(plan.amount(flops), 0), sum(sizes.values())


@functools.cache
def _peaks(device: str) -> Peaks | None:
    return None if device.startswith("sim:") else Peaks(create_handle(device))


class Report:
    """What `dnnjit.profile` gives. Print it for a table of the kernels."""

    def __init__(self) -> None:
        self._pending: list[Observed] = []
        self._pending_launches = 0
        self._rows: dict[tuple[str, str, str], KernelRow] = {}
        self._launches: list[_Launch] = []
        self._ends: dict[str, float] = {}  # of each track's last launch
        self._lock = Lock()

    def _hear(self, observed: Observed) -> None:
        with self._lock:
            self._pending.append(observed)
            self._pending_launches += len(observed.steps)
            if self._pending_launches > _MOST_PENDING:
                self._settle()

    def _settle(self) -> None:
        """Wait for the launches, and take their times."""
        with self._lock:
            pending, self._pending, self._pending_launches = self._pending, [], 0
            amounts: dict[tuple[Plan, int], tuple[int, int]] = {}
            for plan, steps, read_marks, stream, thread in pending:
                device, marks = plan.device, read_marks()
                track = f"{device.name} thread {thread}" if device.dlpack == HOST else f"{device.name} stream {stream}"
                # A GPU's marks begin when the work was queued, and it may have waited behind earlier work.
                delay = max(self._ends.get(track, 0) - marks[0], 0)
                self._ends[track] = marks[-1] + delay
                for step, start, end in zip(steps, marks, marks[1:]):
                    if (key := (device.name, step.name, plan.recipe.sources[step.source])) not in self._rows:
                        dtype = step.work[0] if step.work else "float32"
                        self._rows[key] = KernelRow(step.name, device.name, dtype, step.schedule)
                    if (plan, id(step)) not in amounts:
                        amounts[plan, id(step)] = amounts_of(plan, step)
                    row, (flops, nbytes) = self._rows[key], amounts[plan, id(step)]
                    row.calls += 1
                    row.seconds += end - start
                    row.flops += flops
                    row.bytes += nbytes
                    self._launches.append(_Launch(row, track, start + delay, end - start, flops, nbytes))

    @property
    def kernels(self) -> list[KernelRow]:
        """Rows with name, calls, seconds, flops and bytes, the slowest first. The figures are totals over the calls."""
        self._settle()
        return sorted(map(replace, self._rows.values()), key=lambda row: -row.seconds)

    def __str__(self) -> str:
        if not (rows := self.kernels):
            return "No dnnjit kernel was launched."
        devices, seconds = sorted({row.device for row in rows}), sum(row.seconds for row in rows)
        summary = f"{sum(row.calls for row in rows):,} launches took {seconds * 1e3:,.3f} ms on {', '.join(devices)}."
        if any(map(_peaks, devices)):
            summary += " The peaks were measured on the device."
        if not all(map(_peaks, devices)):
            summary += " The simulator's times say nothing of a GPU's."
        return "\n".join([*table(rows, _peaks), summary])

    def __repr__(self) -> str:
        return f"<dnnjit profile of {len(self.kernels)} kernels>"

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write every launch in Chrome's trace format, which Perfetto and chrome://tracing open."""
        self._settle()
        tracks, process = {track: at for at, track in enumerate(self._ends, 1)}, os.getpid()
        origin = min((launch.start for launch in self._launches), default=0)
        events: list[dict[str, object]] = [
            {"name": x.row.name, "cat": "kernel", "ph": "X", "pid": process, "tid": tracks[x.track]}
            | {"ts": (x.start - origin) * 1e6, "dur": x.seconds * 1e6}
            | {"args": {"flops": x.flops, "bytes": x.bytes, "schedule": x.row.schedule}}
            for x in self._launches
        ]
        events += [
            {"name": "thread_name", "ph": "M", "pid": process, "tid": at, "args": {"name": track}}
            for track, at in tracks.items()
        ]
        write_whole(Path(path), json.dumps({"traceEvents": events, "displayTimeUnit": "ms"}).encode())


@contextlib.contextmanager
def profile() -> Iterator[Report]:
    """Time every kernel that dnnjit launches in this process during the block, whenever its graph was built."""
    report = Report()
    LISTENERS.append(report._hear)
    try:
        yield report
    finally:
        LISTENERS.remove(report._hear)
        report._settle()
