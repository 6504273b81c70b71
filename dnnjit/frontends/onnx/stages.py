"""A model as stages, cut wherever a size, a branch or a loop needs what has been computed.

A *point* is a place in the model with the values that are alive there. Its *stages* are translations from there to the
next cut. It translates at stand-in sizes where those serve the call at hand, so that the plans, and what a bundle must
hold, do not depend on which shape came first.
"""

from __future__ import annotations

import contextlib
import itertools
import weakref
from collections import deque
from collections.abc import Iterator, MutableMapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from dnnjit._errors import GraphError, NotSupportedError
from dnnjit.frontends.onnx.algebra.sizes import GUARDS, Guards, Numbers, Unequal, solved, symbol
from dnnjit.frontends.onnx.algebra.values import Value, known, placeholder
from dnnjit.frontends.onnx.emission import ancestry
from dnnjit.frontends.onnx.files.model import Model
from dnnjit.frontends.onnx.operators.table import REQUESTS
from dnnjit.frontends.onnx.pieces import Piece, Weights
from dnnjit.frontends.onnx.translation import SEED, Cut, Loop, Translation

Symbols: TypeAlias = dict[str, Any]  # a value for each

_KEPT_STAGES = 16  # for each point, of each kind
_MOST_RESTARTS = 256
_LONGER = 512  # times the usual stand-ins, for a model such as one of sound, which shortens its input by much


def recall(recent: dict[Any, Any], key: object, limit: int, make: Any) -> Any:
    """From a map that keeps only what was used last."""
    found = recent[key] = recent.pop(key) if key in recent else make()
    if len(recent) > limit:
        del recent[next(iter(recent))]
    return found


class State(NamedTuple):
    position: int
    values: dict[str, Value]
    answers: dict[int, list[Value]]

    @property
    def key(self) -> object:
        values = [(name, x.key) for name, x in self.values.items()]
        return repr((self.position, values, [(at, [x.key for x in some]) for at, some in self.answers.items()]))


class Program:
    def __init__(self, model: Model, weights: Weights) -> None:
        self.model, self.weights = model, weights
        # Ways that meet again share the rest.
        self.points: MutableMapping[object, Point] = weakref.WeakValueDictionary()
        self.last_reads = {name: at for at, node in enumerate(model.body.nodes) for name in node.reads}
        self.last_reads |= dict.fromkeys(model.body.outputs, len(model.body.nodes))


class Stage:
    """It runs `piece`, which fills the slots in `stored`. Then it gives `results`, or goes on to the point `next`."""

    def __init__(self, program: Program, state: State, guards: Guards, name: str) -> None:
        self.guards, self._name = guards, name
        self.stored: dict[str, Value] = {}  # by slot, each as the next stage sees it
        self._computed: list[tuple[Value, bool]] = []
        self._slots: dict[str, Value] = {}
        self.results: list[Value] = []
        self.asked: Value | None = None
        self.loop: Loop | None = None
        self.loop_results: list[Value] = []
        self.step: Piece | None = None
        self.next: Point | None = None
        values = program.model.body.constants | state.values
        translation = Translation(program.model, state.position, values, state.answers)
        token = REQUESTS.set(translation)
        try:
            self.results = [self._result(x) for x in translation.run()]
        except Cut as cut:
            self._cut(program, translation, cut)
        finally:
            REQUESTS.reset(token)
        self.piece = Piece(self._computed, program.weights) if self._computed else None

    def _store(self, value: Value, is_image: bool = False) -> Value:
        self._computed.append((value, is_image))
        slot = f"{self._name} value {len(self.stored)}"
        self.stored[slot] = stored = placeholder(slot, value.dims, value.dtype, is_image)
        return stored

    def _result(self, value: Value) -> Value:
        return value if value.is_known else self._store(value)

    def _in_memory(self, value: Value, may_be_image: bool = False) -> Value:
        is_image = value.is_image and may_be_image
        if value.is_empty or (value.op == "input" and value.is_image == is_image):
            return value
        if (key := f"{value.key} {is_image}") not in self._slots:
            self._slots[key] = self._store(value, is_image)
        return self._slots[key]

    def _carried(self, value: Value) -> Value:
        """What follows from weights and sizes alone is left for its readers to take in."""
        return self._in_memory(value, may_be_image=True) if value.reads_data else value

    def _cut(self, program: Program, translation: Translation, cut: Cut) -> None:
        position, constants = translation.position, program.model.body.constants
        values = {
            name: self._carried(x)
            for name, x in translation.values.items()
            if program.last_reads.get(name, -1) >= position and constants.get(name) is not x
        }
        name, fresh = f"{position}.{cut.ordinal}", []
        if isinstance(request := cut.request, Loop):
            answer = self._plan_loop(request, program.weights, name)
        else:
            self.asked = self._in_memory(request)
            fresh = [f"read{name}.{at}" for at in range(int(request.count))]
            answer = [known(np.array(list(map(symbol, fresh)), object).reshape(request.shown), request.dtype)]
        state = State(position, values, translation.answers | {cut.ordinal: answer})
        self.next = program.points.setdefault(state.key, Point(program, state, self.guards.hints, fresh, name))

    def _plan_loop(self, loop: Loop, weights: Weights, name: str) -> list[Value]:
        """Data from before the loop is computed once, and the step takes it as it takes its states."""
        varying, swapped = {x.key for x in loop.places}, dict[str, Value]()
        for value in ancestry(loop.results):
            if value.key in varying or any(x.key in varying for x in value.operands):
                varying.add(value.key)
                operands = [swapped.get(x.key) or self._carried(x) for x in value.operands]
                swapped[value.key] = Value(
                    value.op, operands, value.dims, value.dtype, is_image=value.is_image, **value.attrs
                )
        results = [swapped.get(x.key) or self._carried(x) for x in loop.results]
        states, sequences = (list(map(self._in_memory, some)) for some in (loop.states, loop.sequences))
        self.loop = Loop(loop.count, states, sequences, loop.places, results)
        self.step = Piece([(x, False) for x in results if not x.is_empty], weights)
        for at, x in enumerate(results):
            dims = x.dims if at < len(states) else (loop.count, *x.dims)
            self.loop_results.append(placeholder(f"{name} loop {at}", dims, x.dtype))
        return self.loop_results

    @property
    def pieces(self) -> list[Piece]:
        return [piece for piece in (self.piece, self.step) if piece]

    def sizes(self, number: Numbers) -> list[dict[str, int]] | None:
        """For each of its pieces, if it serves a call with these symbols."""
        if not self.guards.hold(number):
            return None
        found = [piece.sizes(number) for piece in self.pieces]
        return None if None in found else [x for x in found if x is not None]


def is_size(given: object) -> bool:
    return type(given) is int and given > 0


class Point:
    def __init__(self, program: Program, state: State, hints: Symbols, fresh: Sequence[str], name: str) -> None:
        """`fresh` are the symbols that get their values here. The others keep the hints that the stage before had."""
        self._program, self._state, self.fresh, self._name = program, state, list(fresh), name
        self._hints = hints
        self.stand_ins: Symbols = dict(zip(fresh, itertools.count(53, 2)))
        self._general: dict[object, Stage | None] = {}
        self._exact: deque[Stage] = deque(maxlen=_KEPT_STAGES)

    def state(self, constant: Symbols) -> State:
        """With some fresh symbols as constants."""
        if not constant:
            return self._state
        ordinal, (answer,) = max(self._state.answers.items())
        elements = np.array([constant.get(name, symbol(name)) for name in self.fresh], object).reshape(answer.dims)
        return self._state._replace(answers=self._state.answers | {ordinal: [known(elements, answer.dtype)]})

    def constant_choices(self, symbols: Symbols) -> Iterator[Symbols]:
        """Which fresh symbols to make constants for a call, the best choice first."""
        yield {name: symbols[name] for name in self.fresh if not is_size(symbols[name])}

    def _translated(self, constant: Symbols, hints: Symbols) -> Stage:
        token = GUARDS.set(guards := Guards(hints | {SEED: 0}, constant))
        try:
            return Stage(self._program, self.state(constant), guards, self._name)
        finally:
            GUARDS.reset(token)

    def _at_stand_ins(self, constant: Symbols) -> Stage | None:
        free = [name for name in self.fresh if name not in constant]
        for scale in (1, _LONGER)[: 1 + bool(free)]:
            hints = self._hints | {name: x * (scale if x > 16 else 1) for name, x in self.stand_ins.items()} | constant
            with contextlib.suppress(GraphError, NotSupportedError):
                for _ in range(_MOST_RESTARTS):
                    try:
                        return self._translated(constant, hints)
                    except Unequal as error:  # as when a mask is as long as the cache and the new tokens together
                        if not (solution := solved(error.difference, free, hints)):
                            break
                        hints[solution[0]] = solution[1]
        return None

    def general(self, constant: Symbols) -> Stage | None:
        stage: Stage | None = recall(self._general, repr(constant), _KEPT_STAGES, lambda: self._at_stand_ins(constant))
        return stage

    def exact(self, symbols: Symbols) -> Stage:
        constant = {name: symbols[name] for name in self.fresh if not is_size(symbols[name]) or symbols[name] == 1}
        return self._translated(constant, symbols)

    def stages(self, symbols: Symbols) -> Iterator[tuple[Stage, list[dict[str, int]]]]:
        """Those that serve a call, the best first. Only if there is none is one translated at the call's own sizes."""
        number, is_served = Numbers(symbols), False
        for stage in itertools.chain(map(self.general, self.constant_choices(symbols)), reversed(self._exact.copy())):
            if stage and (sizes := stage.sizes(number)) is not None:
                is_served = True
                yield stage, sizes
        if not is_served:
            self._exact.append(stage := self.exact(symbols))
            yield stage, [{} for _ in stage.pieces]
