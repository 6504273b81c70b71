"""Choosing each distinct kernel's schedule, by verifying a graph's plans and timing their launches."""

from __future__ import annotations

import functools
import itertools
import math
import statistics
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from dnnjit import _settings
from dnnjit._errors import CompileError, DeviceError, Error
from dnnjit.backends.choice import Choice
from dnnjit.compiler.winners import Winner, Winners
from dnnjit.graph.engines import TUNED, Candidate
from dnnjit.graph.lifecycle import Lifecycle
from dnnjit.graph.verification import Trial, uploaded
from dnnjit.runtime.devices.base import Device
from dnnjit.runtime.executor import Executor, Pack
from dnnjit.runtime.observation import LISTENERS, Observed

if TYPE_CHECKING:
    from dnnjit.compiler.planning import Unit

Seconds: TypeAlias = dict[str, float]  # of one unit with each key

MAX_CANDIDATES = 12
_ROUNDS = 7
_ROUND_SECONDS = 0.003
_MAX_REPEATS = 200
_HOPELESS = 2.0  # times the best so far, in every kernel, past which a plan is timed no more
_MARGIN = 0.98  # a schedule must beat the first plan's by more than noise would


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
    """Give each kernel the schedule that ran this pack soonest, in the plans in which `problem_of` finds nothing."""
    provider, candidates = graph._planner()[0], graph._candidates()
    planner = provider.planner()
    units, known = planner.units, provider.known_winners() if candidates.are_usual else {}
    known = {unit.key: known[unit.key] for unit in units if unit.key in known}

    def tried(candidate: Candidate) -> Executor | str:
        try:
            return (
                candidates.objection(candidate) or problem_of(run := graph._new_executor(candidate, constants)) or run
            )
        except (CompileError, DeviceError) as error:
            return str(error)

    def mixed(winners: Winners, rest: Candidate) -> Candidate:
        by_key = {key: winner.choice for key, winner in winners.items()}
        plan = provider.mixed_plan(planner, rest.choice or Choice(), by_key)
        return replace(rest, plan=plan, executor=None)

    def selected(winner: Candidate, timings: list[Timing]) -> list[Timing]:
        graph._selected, graph._executor = winner, None
        provider.remember(candidates.plan(winner))
        return timings

    if known and all(unit.key in known for unit in units if unit.has_choices):
        tuned = mixed(known, Candidate(0, title=TUNED, choice=Choice()))
        if isinstance(run := tried(tuned), Executor):
            if any(unit.key not in known for unit in units):
                provider.remember_winners(known := _fastest(units, [tuned], _time([run], pack, units)) | known)
            return selected(tuned, [Timing(TUNED, sum(known[unit.key].seconds for unit in units))])
        _settings.log().warning("tuning starts afresh, since the winners from other graphs fail here: %s", run)
        known = {}

    listed = list(itertools.islice(candidates.untuned().supported(), MAX_CANDIDATES))
    if known:
        listed = _distinct([mixed(known, candidate) for candidate in listed])
    try:
        provider.build([candidates.plan(candidate) for candidate in listed])
    except (CompileError, DeviceError):
        _settings.log().debug("tuning: not every plan builds")  # each is tried again below, on its own

    outcomes = [(candidate, tried(candidate)) for candidate in listed]
    rejected = [Timing(candidate.name, None, problem) for candidate, problem in outcomes if isinstance(problem, str)]
    for timing in rejected:
        _settings.log().warning("tuning rejects the plan %s: %s", timing.name, timing.problem)
    if not (sound := [candidate for candidate, run in outcomes if isinstance(run, Executor)]):
        raise Error(f"no plan passed verification; {rejected[0].name}: {rejected[0].problem}")

    seconds = _time([run for _, run in outcomes if isinstance(run, Executor)], pack, units)
    totals = [Timing(x.name, sum(own[unit.key] for unit in units)) for x, own in zip(sound, seconds)]
    winners = _fastest(units, sound, seconds) | known
    best = mixed(winners, Candidate(0, title=TUNED))
    at = next((at for at, candidate in enumerate(sound) if _launches(candidate) == _launches(best)), None)
    if at is None and isinstance(problem := tried(best), str):
        rejected.append(Timing(TUNED, None, problem))
        at = min(range(len(sound)), key=lambda at: totals[at].seconds or 0)
        winners = _fastest(units, [sound[at]], [seconds[at]]) | known
    first = Timing(TUNED, sum(winners[unit.key].seconds for unit in units)) if at is None else totals.pop(at)
    if candidates.are_usual:
        provider.remember_winners(winners)
    return selected(
        best if at is None else sound[at], [first, *sorted(totals, key=lambda x: x.seconds or 0), *rejected]
    )


def _launches(candidate: Candidate) -> object:
    return candidate.plan and candidate.plan.recipe[:2]


def _distinct(listed: list[Candidate]) -> list[Candidate]:
    launches = list(map(_launches, listed))
    return [candidate for at, candidate in enumerate(listed) if launches.index(launches[at]) == at]


def _fastest(units: Sequence[Unit], sound: Sequence[Candidate], seconds: Sequence[Seconds]) -> Winners:
    """Plans that give a unit the same code are one contender, so that noise cannot tell them apart."""
    winners = {}
    for unit in {unit.key: unit for unit in units}.values():
        contenders: dict[object, list[int]] = {}
        for at, candidate in enumerate(sound if unit.has_choices else sound[:1]):
            assert candidate.plan
            recipe = candidate.plan.recipe
            code = tuple(recipe.sources[step.source] for step in recipe.steps if step.group in unit.groups)
            contenders.setdefault(code, []).append(at)
        taken = {places[0]: statistics.median(seconds[at][unit.key] for at in places) for places in contenders.values()}
        at = min(taken, key=lambda at: taken[at] * (1 if at else _MARGIN))
        winners[unit.key] = Winner(sound[at].choice or Choice(), taken[at])
    return winners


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


def _sample(run: Executor, pack: Pack, units: Sequence[Unit], repeats: int) -> Seconds:
    """Each kernel is timed in its place, so that it finds in the caches what it will find in use."""
    heard: list[Observed] = []
    LISTENERS.append(heard.append)
    try:
        for _ in range(repeats):
            run(pack)
    finally:
        LISTENERS.remove(heard.append)
    keys, counts = {group: unit.key for unit in units for group in unit.groups}, Counter(unit.key for unit in units)
    seconds = dict.fromkeys(counts, 0.0)
    for observed in heard:
        marks = observed.marks()  # also of other threads' launches, since reading them frees a GPU's events
        for step, start, end in zip(observed.steps if observed.plan is run._plan else (), marks, marks[1:]):
            seconds[keys[step.group]] += (end - start) / repeats / counts[keys[step.group]]
    return seconds


def _time(runs: Sequence[Executor], pack: Pack, units: Sequence[Unit]) -> list[Seconds]:
    """Each one's medians. They take turns, so that a drift in the machine's speed falls on all alike."""
    for run in runs:
        run(pack)
    once = _sample(runs[0], pack, units, 1)
    whole = sum(once[unit.key] for unit in units)
    repeats = min(_MAX_REPEATS, math.ceil(_ROUND_SECONDS / max(whole, 1e-9)))
    samples: list[list[Seconds]] = [[] for _ in runs]
    keys = {unit.key for unit in units if unit.has_choices} or {unit.key for unit in units}
    for turn in range(_ROUNDS):
        least = [{key: min((x[key] for x in taken), default=0) for key in keys} for taken in samples]
        best = {key: min(own[key] for own in least) for key in keys}
        for run, taken, own in zip(runs, samples, least):
            if turn < 2 or any(own[key] <= _HOPELESS * best[key] for key in keys):
                taken.append(_sample(run, pack, units, repeats))
    return [{key: statistics.median(x[key] for x in taken) for key in taken[0]} for taken in samples]
