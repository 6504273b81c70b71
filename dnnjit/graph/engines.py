"""Engines and knobs: the list of plans that a graph may run by, and the choice among them."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from dnnjit._errors import GraphError, NotSupportedError
from dnnjit.backends.choice import Choice
from dnnjit.graph.enums import BehaviorNote, KnobType, NumericalNote
from dnnjit.graph.provider import Provider
from dnnjit.operations.arguments import choice
from dnnjit.runtime.executor import Executor
from dnnjit.runtime.plan import Plan

# The fastest, and the plainest arithmetic.
ENGINES = (Choice(), Choice(avoid=frozenset(NumericalNote.__members__), has_exact_functions=True))
TUNED, PARTLY_TUNED = "tuned", "partly_tuned"
MAX_SPLIT = 256
_LISTED_TILES = 6
_LISTED_SPLITS = (1, 4, 16)


class Knob(NamedTuple):
    type: KnobType
    min_value: int
    max_value: int
    stride: int = 1


@dataclass
class Candidate:
    engine: int
    tile: int = 0
    split_k: int = 0
    title: str = ""  # of a plan from tuning, whose kernels each have their own knobs
    plan: Plan | None = None
    choice: Choice | None = None  # that the plan was made by, if it has no title
    executor: Executor | None = None

    @property
    def name(self) -> str:
        knobs = {"tile": self.tile, "split_k": self.split_k}
        named = "".join(f"_{name}={value}" for name, value in knobs.items() if value)
        return self.title or f"eng{self.engine}{named}"


def within(given: Any, least: int, most: int, what: str) -> int:
    try:
        if least <= (number := operator.index(given)) <= most:
            return number
    except TypeError:
        pass
    raise GraphError(f"{what} must be an integer from {least} to {most}, not {given!r}")


class Filters(NamedTuple):
    notes: frozenset[str] = frozenset()
    workspace: float = float("inf")
    required: frozenset[str] = frozenset()  # notes too
    names: frozenset[str] = frozenset()  # a plan whose name contains one is deselected


class Candidates:
    """Planning a candidate takes time, so those after the heuristic's first choice are listed only on demand."""

    def __init__(self, provider: Provider, filters: Filters) -> None:
        self._provider, self._filters = provider, filters
        self._listed: list[Candidate] = []
        self._unlisted: Iterator[Candidate] = iter(())
        self._added: list[Candidate] = []
        self._is_suggested = False  # by the usual heuristic

    def __bool__(self) -> bool:
        return bool(self._listed)

    def suggest(self, is_fallback: bool) -> None:
        self._added, self._is_suggested = [], not is_fallback
        if is_fallback:
            self._listed, self._unlisted = [Candidate(1)], iter([Candidate(1, split_k=1)])
            return
        self._listed, self._unlisted = [Candidate(0)], self._alternatives()
        if (tuned := self._provider.tuned_plan()) and not tuned[0].recipe.notes & self._filters.notes:
            self._listed = [Candidate(0, title=TUNED if tuned[1] else PARTLY_TUNED, plan=tuned[0])]

    @property
    def are_usual(self) -> bool:
        """Whether what wins among them would win for any other caller."""
        return self._is_suggested and not self._added and self._filters == Filters()

    def untuned(self) -> Candidates:
        """As they would be if nothing had been tuned."""
        if not any(candidate.title for candidate in self._listed):
            return self
        others = Candidates(self._provider, self._filters)
        others._listed, others._unlisted = [Candidate(0)], itertools.chain(others._alternatives(), self._added)
        return others

    def _alternatives(self) -> Iterator[Candidate]:
        yield from (Candidate(0, tile) for tile in range(min(self.knobs(0)[0].max_value + 1, _LISTED_TILES)))
        yield from (Candidate(0, split_k=split) for split in _LISTED_SPLITS)
        yield from (Candidate(1), Candidate(1, split_k=1))

    def __iter__(self) -> Iterator[Candidate]:
        yield from self._listed
        for candidate in self._unlisted:
            launches = self.plan(candidate).recipe[:2]
            if all(launches != self.plan(other).recipe[:2] for other in self._listed):
                self._listed.append(candidate)
                yield candidate

    def at(self, index: int) -> Candidate:
        if isinstance(index, int) and 0 <= index < len(self._listed):
            return self._listed[index]
        listed = list(self)
        return listed[within(index, 0, len(listed) - 1, "a plan's index")]

    def knobs(self, engine: int) -> list[Knob]:
        recipe = self.plan(Candidate(within(engine, 0, len(ENGINES) - 1, "an engine's id"))).recipe
        return [Knob(KnobType.TILE, 0, recipe.alternatives - 1), Knob(KnobType.SPLIT_K, 0, MAX_SPLIT)]

    def add(self, engine: int, settings: Mapping[Any, int]) -> None:
        knobs = {knob.type: knob for knob in self.knobs(engine)}
        values = dict.fromkeys(knobs, 0)
        for key, value in settings.items():
            knob = knobs[choice(KnobType, key)]
            values[knob.type] = within(value, knob.min_value, knob.max_value, f"the knob {knob.type.name}")
        self._added.append(Candidate(engine, values[KnobType.TILE], values[KnobType.SPLIT_K]))
        self._listed = [*self, self._added[-1]]

    def refilter(self, filters: Filters) -> None:
        self._filters = filters
        for candidate in self._listed:
            if candidate.plan and candidate.plan.recipe.notes & filters.notes:
                candidate.plan, candidate.executor, candidate.title = None, None, ""

    def forget_names(self) -> None:
        for candidate in self._listed:
            candidate.executor = None

    def plan(self, candidate: Candidate) -> Plan:
        if candidate.plan is None:
            wanted = replace(ENGINES[candidate.engine], tile=candidate.tile, split_k=candidate.split_k)
            plan = self._provider.plan(wanted)
            if plan.recipe.notes & self._filters.notes:  # otherwise the usual plan, which may be cached, will do
                plan = self._provider.plan(wanted := replace(wanted, avoid=wanted.avoid | self._filters.notes))
            candidate.plan, candidate.choice = plan, wanted
        return candidate.plan

    def objection(self, candidate: Candidate) -> str:
        plan = self.plan(candidate)
        notes = plan.recipe.notes | {BehaviorNote.RUNTIME_COMPILATION.name}
        if unwanted := notes & self._filters.notes:
            return f"{candidate.name} has the deselected note {min(unwanted)}"
        if missing := self._filters.required - notes:
            return f"{candidate.name} lacks the selected note {min(missing)}"
        if any(name in candidate.name for name in self._filters.names):
            return f"{candidate.name} is deselected by name"
        if plan.workspace_size > self._filters.workspace:
            return (
                f"{candidate.name} needs {plan.workspace_size:,} bytes of workspace, past {self._filters.workspace:,}"
            )
        return ""

    def supported(self) -> Iterator[Candidate]:
        """Raises NotSupportedError if there is none."""
        objections = []
        for candidate in self:
            objections.append(self.objection(candidate))
            if not objections[-1]:
                yield candidate
        if all(objections):
            raise NotSupportedError(f"every plan has been deselected: {'; '.join(objections)}")
