"""A graph's way from validation to execution. Each step runs the earlier ones if need be."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, Self

from dnnjit import cache
from dnnjit._errors import GraphError, NotSupportedError
from dnnjit._forking import Lock
from dnnjit.backends.choice import Choice
from dnnjit.graph.builder import Builder
from dnnjit.graph.engines import ENGINES, Candidate, Candidates, Filters, Knob, within
from dnnjit.graph.enums import BehaviorNote, BuildPlanPolicy, HeurMode, NumericalNote
from dnnjit.graph.inference import GraphTypes
from dnnjit.graph.provider import Provider
from dnnjit.operations.arguments import choice
from dnnjit.runtime.executor import AMBIGUOUS, UNUSED, Executor, Names, Pack
from dnnjit.runtime.handle import Handle, checked, create_handle
from dnnjit.runtime.plan import Plan
from dnnjit.runtime.preparation import Shared


def _several(kind: Any, given: Any) -> list[Any]:
    return [choice(kind, x) for x in (given if isinstance(given, Iterable) and not isinstance(given, str) else [given])]


class Lifecycle(Builder):
    _takes_any_shape = False

    def __init__(self, name: str, types: GraphTypes, handle: Handle | None, is_dynamic: bool) -> None:
        super().__init__(name, types)
        self._handle = None if handle is None else checked(handle)
        self._is_dynamic, self._weights_vary, self._saves_memory = bool(is_dynamic), False, False
        self._carried: list[cache.Bundle] = []  # what `deserialize` brought
        self._filters = Filters()
        self._lock = Lock()
        self._forget_plans()

    def _forget_plans(self) -> None:
        self._planning: tuple[Provider, Candidates] | None = None
        self._selected: Candidate | None = None
        self._executor: Executor | None = None

    def _changed(self) -> None:
        super()._changed()
        self._forget_plans()

    def _renamed(self) -> None:
        super()._renamed()
        self._executor = None
        if self._planning:
            self._planning[1].forget_names()

    def _record(self, key: str) -> None:
        """Called as the graph is about to be planned, with its family's hash."""

    def _handle_in_use(self) -> Handle:
        if self._handle is None:
            self._handle = create_handle()
        return self._handle

    def _use_handle(self, handle: Handle | None) -> None:
        if handle is not None and checked(handle) is not self._handle:
            if self._planning and self._planning[0].device is not handle.device:
                self._forget_plans()
            self._handle = handle
            self._renamed()

    def _planner(self) -> tuple[Provider, Candidates]:
        with self._lock:
            if self._planning is None:
                spec, device = self._validated().spec, self._handle_in_use().device
                hints = Choice(weights_vary=self._weights_vary, saves_memory=self._saves_memory)
                provider = Provider(spec, self._is_dynamic, device, self._carried, hints)
                self._planning = provider, Candidates(provider, self._filters)
                self._record(provider.family.key)
            return self._planning

    def _candidates(self) -> Candidates:
        with self._lock:
            if not (candidates := self._planner()[1]):
                candidates.suggest(is_fallback=False)
            return candidates

    def _chosen(self) -> Candidate:
        with self._lock:
            if self._selected is None:
                self._selected = next(self._candidates().supported())
            return self._selected

    def _plan(self, candidate: Candidate | None = None) -> Plan:
        with self._lock:
            return self._candidates().plan(candidate or self._chosen())

    def _built_plan(self, candidate: Candidate | None = None) -> Plan:
        with self._lock:
            plan = self._plan(candidate)
            if candidate and (objection := self._candidates().objection(candidate)):
                raise NotSupportedError(objection)
            self._planner()[0].build([plan])
            return plan

    def _replaceable(self) -> set[tuple[Any, Any]]:
        """The pairs of an input and an output that may be one array."""
        tensors = self._resolved().tensors
        return {(tensors[old], tensors[new]) for old, new in self._plan().recipe.in_place}

    def _names(self) -> Names:
        tensors = self._resolved().tensors
        used = {tensor: at for at, tensor in enumerate(tensors)}
        positions: dict[object, int] = {}
        for uid, tensor in self._tensors.items():
            positions[tensor] = positions[uid] = used.get(tensor, UNUSED)
            if name := tensor.get_name():
                positions[name] = AMBIGUOUS if name in positions else positions[tensor]
        return Names(positions, list(map(repr, tensors)))

    def _new_executor(self, candidate: Candidate | None, constants: Pack | None = None) -> Executor:
        with self._lock:
            executor = Executor(self._built_plan(candidate), self._names(), self._handle_in_use(), constants)
            for port in executor._ports:
                port.takes_any_shape = self._takes_any_shape
            return executor

    def _executor_of(self, candidate: Candidate) -> Executor:
        with self._lock:
            if candidate.executor is None:
                candidate.executor = self._new_executor(candidate)
            return candidate.executor

    def set_weights_vary(self, do_vary: bool) -> Self:
        """Plan for `execute` rather than `bind`: the cost of rearranging weights counts at every call."""
        self._weights_vary = bool(do_vary)
        self._forget_plans()
        return self

    def set_dynamic_shape_enabled(self, is_enabled: bool = True) -> Self:
        """Leave batch and spatial sizes to run time, so that graphs which differ only in those share kernels."""
        self._is_dynamic = bool(is_enabled)
        self._forget_plans()
        return self

    def validate(self) -> None:
        """Infer every type, dimension and stride, or raise GraphError."""
        self._validated()

    def build_operation_graph(self, handle: Handle | None = None) -> None:
        """Fix the device: the handle's, else the graph's own, else the default."""
        self._use_handle(handle)
        self._planner()

    def create_execution_plans(self, modes: Iterable[HeurMode] | HeurMode | None = None) -> None:
        """List plans afresh, the best first. A and B are the same heuristic; FALLBACK alone lists engine 1."""
        wanted = set(_several(HeurMode, () if modes is None else modes))
        with self._lock:
            self._planner()[1].suggest(is_fallback=wanted == {HeurMode.FALLBACK})
            self._selected = self._executor = None

    def check_support(self) -> None:
        """Choose a plan without compiling it, or raise NotSupportedError."""
        self._chosen()

    def build_plans(self, policy: BuildPlanPolicy = BuildPlanPolicy.HEURISTICS_CHOICE) -> None:
        with self._lock:
            if choice(BuildPlanPolicy, policy) is BuildPlanPolicy.ALL:
                self._planner()[0].build([self._plan(candidate) for candidate in self._candidates().supported()])
            self._built_plan()

    def build(self, modes: Iterable[HeurMode] | HeurMode | None = None) -> None:
        """Every step, up to a plan that is ready to execute."""
        if modes is not None:
            self.create_execution_plans(modes)
        self.build_plans()

    def get_workspace_size(self) -> int:
        return self._plan().workspace_size

    def execute(self, tensor_dict: Pack, workspace: Any = None, handle: Handle | None = None) -> None:
        """Queue the work on the handle's stream. With host arrays, return once they are written."""
        if (executor := self._executor) is None:
            with self._lock:
                if self._handle is None:
                    self._use_handle(handle)
                executor = self._executor = self._executor_of(self._chosen())
        executor(tensor_dict, workspace, handle)

    def bind(self, constants: Pack) -> Executor:
        """Do now the work that depends only on these tensors, which must not change while the result is in use.

        Gives a callable like `execute`, which takes the rest of the pack.
        """
        if not isinstance(constants, Mapping):
            raise GraphError(f"bind takes a map from tensors to arrays, not a {type(constants).__name__}")
        return self._new_executor(None, constants)

    def _bind_sharing(self, constants: Pack | None, shared: Shared | None, replays: bool = False) -> Executor:
        """As `bind`, but work that another graph has done on the same arrays is not done again, nor stored twice."""
        with self._lock:
            return Executor(self._built_plan(), self._names(), self._handle_in_use(), constants, shared, replays)

    def get_execution_plan_count(self) -> int:
        with self._lock:
            return len(list(self._candidates()))

    def _at(self, index: int) -> Candidate:
        with self._lock:
            return self._candidates().at(index)

    def get_plan_name(self) -> str:
        """Of the plan that `execute` runs."""
        return self._chosen().name

    def get_plan_name_at_index(self, index: int) -> str:
        return self._at(index).name

    def get_workspace_size_plan_at_index(self, index: int) -> int:
        return self._plan(self._at(index)).workspace_size

    def build_plan_at_index(self, index: int) -> None:
        """Build this plan, and make it the one that `execute` runs."""
        with self._lock:
            self._built_plan(candidate := self._at(index))
            self._selected, self._executor = candidate, None

    def execute_plan_at_index(
        self, tensor_dict: Pack, workspace: Any, index: int, handle: Handle | None = None
    ) -> None:
        self._executor_of(self._at(index))(tensor_dict, workspace, handle)

    def get_engine_count(self) -> int:
        return len(ENGINES)

    def get_knobs_for_engine(self, engine_id: int) -> list[Knob]:
        with self._lock:
            return self._planner()[1].knobs(engine_id)

    def create_execution_plan(self, engine_id: int, knobs: Mapping[Any, int] | None = None) -> None:
        """Add a plan to the end of the list. On a graph that has none yet, it becomes the only one."""
        if not isinstance(knobs or {}, Mapping):
            raise GraphError(f"the knobs are a map from knob_type to integers, not a {type(knobs).__name__}")
        with self._lock:
            self._planner()[1].add(engine_id, knobs or {})

    def _filter(self, filters: Filters) -> Self:
        with self._lock:
            self._filters, self._selected, self._executor = filters, None, None
            if self._planning:
                self._planning[1].refilter(filters)
        return self

    def deselect_workspace_greater_than(self, nbytes: int) -> Self:
        return self._filter(self._filters._replace(workspace=within(nbytes, 0, 2**64, "a workspace's size")))

    def deselect_numeric_notes(self, notes: Iterable[NumericalNote] | NumericalNote) -> Self:
        """Plans that would have one of these notes are made without it."""
        names = {note.name for note in _several(NumericalNote, notes)}
        if names & {"WINOGRAD_TILE_4x4", "WINOGRAD_TILE_6x6"}:
            names.add("WINOGRAD")
        return self._filter(self._filters._replace(notes=self._filters.notes | names))

    def deselect_behavior_notes(self, notes: Iterable[BehaviorNote] | BehaviorNote) -> Self:
        names = {note.name for note in _several(BehaviorNote, notes)}
        return self._filter(self._filters._replace(notes=self._filters.notes | names))

    def _select(self, notes: Iterable[NumericalNote | BehaviorNote]) -> Self:
        return self._filter(self._filters._replace(required=self._filters.required | {note.name for note in notes}))

    def select_numeric_notes(self, notes: Iterable[NumericalNote] | NumericalNote) -> Self:
        """Keep only the plans that have all of these notes."""
        return self._select(_several(NumericalNote, notes))

    def select_behavior_notes(self, notes: Iterable[BehaviorNote] | BehaviorNote) -> Self:
        return self._select(_several(BehaviorNote, notes))

    def deselect_engines(self, names: Iterable[str] | str) -> Self:
        """Leave out the plans whose names contain one of these, such as "eng0"."""
        given = {names} if isinstance(names, str) else set(map(str, names))
        return self._filter(self._filters._replace(names=self._filters.names | given))

    def get_numerical_notes(self) -> list[NumericalNote]:
        """Of the plan that `execute` runs."""
        notes = self._plan().recipe.notes
        return [note for note in NumericalNote if note.name in notes]

    def get_behavior_notes(self) -> list[BehaviorNote]:
        return [BehaviorNote.RUNTIME_COMPILATION]

    def get_behavior_notes_for_plan_at_index(self, index: int) -> list[BehaviorNote]:
        self._at(index)
        return self.get_behavior_notes()
