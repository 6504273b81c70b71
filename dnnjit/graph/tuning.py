"""Choosing among a graph's plans by verifying and timing them."""

from __future__ import annotations

import functools
import itertools
import math
import statistics
from collections.abc import Callable
from typing import NamedTuple

from dnnjit import _settings
from dnnjit._errors import CompileError, DeviceError, Error
from dnnjit.graph.lifecycle import Lifecycle
from dnnjit.graph.verification import Trial, uploaded
from dnnjit.runtime.devices.base import Device
from dnnjit.runtime.executor import Executor, Pack
from dnnjit.runtime.handle import Handle

MAX_CANDIDATES = 12
_ROUNDS = 7
_ROUND_SECONDS = 0.003
_MAX_REPEATS = 200
_HOPELESS = 2.0  # times the best so far, past which a plan is timed no more
_MARGIN = 0.98  # a plan must beat the first in the list by more than noise would


class Timing(NamedTuple):
    name: str
    seconds: float | None  # None if the plan was rejected
    problem: str = ""


def autotune(graph: Lifecycle, trial: Trial | None = None) -> list[Timing]:
    """A caller that already has a trial, with its reference worked out, may lend it."""
    if not (device := graph._planner()[0].device).can_execute:
        raise DeviceError(f"{device.name} can be built for, but tuning needs a device that runs")
    trial = trial or Trial(graph)
    return select_fastest(graph, functools.partial(_problem, trial), uploaded(trial.pack, graph._handle_in_use()))


def select_fastest(
    graph: Lifecycle, problem_of: Callable[[Executor], str], pack: Pack, constants: Pack | None = None
) -> list[Timing]:
    """Of the plans in which `problem_of` finds nothing, select and remember the one that runs this pack soonest."""
    provider, candidates = graph._planner()[0], graph._candidates()
    listed = list(itertools.islice(candidates.supported(), MAX_CANDIDATES))
    try:
        provider.build([candidates.plan(candidate) for candidate in listed])
    except (CompileError, DeviceError):
        _settings.log().debug("tuning: not every plan builds")  # each is tried again below, on its own

    sound, runs, rejected = [], [], []
    for candidate in listed:
        try:
            problem = problem_of(run := graph._new_executor(candidate, constants))
        except (CompileError, DeviceError) as error:
            problem = str(error)
        if problem:
            rejected.append(Timing(candidate.name, None, problem))
        else:
            sound.append(candidate)
            runs.append(run)
    for timing in rejected:
        _settings.log().warning("tuning rejects the plan %s: %s", timing.name, timing.problem)
    if not sound:
        raise Error(f"no plan passed verification; {rejected[0].name}: {rejected[0].problem}")

    seconds = _time(graph._handle_in_use(), runs, pack)
    ranked = sorted(range(len(sound)), key=lambda at: seconds[at] * (1 if at else _MARGIN))
    winner = sound[ranked[0]]
    graph._selected, graph._executor = winner, None
    provider.remember(candidates.plan(winner))
    return [Timing(sound[at].name, seconds[at]) for at in ranked] + rejected


def _problem(trial: Trial, run: Executor) -> str:
    trial.reset()
    run(trial.pack)
    verdict = trial.check()
    return str(verdict) if verdict.is_wrong else ""  # Wide bounds are the graph's doing, not a plan's.


def seconds_each(device: Device, stream: int, launch: Callable[[], None], count: int) -> float:
    """From one timing of several launches in a row."""

    def repeat() -> None:
        for _ in range(count):
            launch()

    return device.time(repeat, stream) / count


def _time(handle: Handle, runs: list[Executor], pack: Pack) -> list[float]:
    """Each one's median. They take turns, so that a drift in the machine's speed falls on all alike."""
    device, stream = handle.device, handle._stream or 0
    for run in runs:
        run(pack)
    timers = [functools.partial(seconds_each, device, stream, functools.partial(run, pack)) for run in runs]
    samples: list[list[float]] = [[] for _ in timers]
    repeats = min(_MAX_REPEATS, math.ceil(_ROUND_SECONDS / max(timers[0](1), 1e-9)))
    for turn in range(_ROUNDS):
        best = min(min(taken) for taken in samples) if turn > 1 else math.inf
        for measure, taken in zip(timers, samples):
            if min(taken, default=0.0) <= _HOPELESS * best:
                taken.append(measure(repeats))
    return list(map(statistics.median, samples))
