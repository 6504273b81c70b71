"""Running a model's stages on a call's arrays."""

from __future__ import annotations

import math
import random
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from dnnjit._errors import CompileError
from dnnjit._forking import Lock
from dnnjit._spec import Role, TensorSpec
from dnnjit.frontends.onnx.algebra.sizes import Numbers
from dnnjit.frontends.onnx.algebra.types import held_as
from dnnjit.frontends.onnx.algebra.values import Value
from dnnjit.frontends.onnx.entry import Entry, Input, laid_out
from dnnjit.frontends.onnx.pieces import Held, Piece
from dnnjit.frontends.onnx.stages import Point, Program, Stage, Symbols, recall
from dnnjit.frontends.onnx.translation import SEED
from dnnjit.frontends.shared.callers import leader, new_array, shared_handle
from dnnjit.runtime import arrays, staging
from dnnjit.runtime.buffer import Buffer
from dnnjit.runtime.executor import Executor
from dnnjit.runtime.handle import get_stream

_KEPT_SHAPES = 128  # of all points together
_KEPT_ENTRIES = 16
_seeds = random.SystemRandom()


class _Sized(NamedTuple):
    """A stage at one call's sizes."""

    stage: Stage
    executors: list[Executor]
    number: Numbers
    stored: list[tuple[str, list[int], Value]]


class Runner:
    def __init__(self, program: Program) -> None:
        self.program, self.handle, self._lock = program, program.weights.handle, Lock()
        self._entries: dict[object, Entry] = {}
        self._starts: dict[object, tuple[Entry, Symbols]] = {}
        self._sized: dict[object, _Sized] = {}

    def start(self, shapes: Sequence[tuple[Input, tuple[int, ...]]]) -> tuple[Entry, Symbols]:
        def found() -> tuple[Entry, Symbols]:
            for given, dims in shapes:
                given.check_shape(dims)
            layout, symbols = laid_out(shapes)
            return recall(self._entries, layout, _KEPT_ENTRIES, lambda: Entry(self.program, layout)), symbols

        with self._lock:
            entry, symbols = recall(self._starts, tuple(shapes), _KEPT_SHAPES, found)
        return entry, symbols.copy()

    def sized(self, point: Point, symbols: Symbols) -> _Sized:
        def found() -> _Sized:
            failures = []
            for stage, sizes in point.stages(symbols):
                try:
                    executors = list(map(Piece.executor, stage.pieces, sizes))
                except CompileError as error:  # a bundle may have a more general one
                    failures.append(error)
                else:
                    number = Numbers(symbols)
                    stored = [(slot, list(map(number, x.dims)), x) for slot, x in stage.stored.items()]
                    return _Sized(stage, executors, number, stored)
            raise failures[0]

        with self._lock:
            sized: _Sized = recall(self._sized, (point, repr(symbols)), _KEPT_SHAPES, found)
        return sized

    def run(self, feeds: Sequence[tuple[Input, Any]]) -> list[Any]:
        accepted = [given.accepted(array) for given, array in feeds]
        point, symbols = self.start([(given, dims) for (given, _), (_, dims) in zip(feeds, accepted)])
        return _Call(self, {given.slot: array for (given, _), (array, _) in zip(feeds, accepted)}, symbols).run(point)


class _Call:
    def __init__(self, runner: Runner, feeds: dict[str, Any], symbols: Symbols) -> None:
        self._runner, self._symbols, self._handle = runner, symbols, runner.handle
        self._slots = feeds
        self._like: Any = None
        if others := [x for x in feeds.values() if type(x) is not np.ndarray]:
            self._like, device, stream = others[0], "", 0
            if not any(isinstance(x, Buffer) for x in others):
                self._like, device, stream = leader(others)
            if device not in ("", "cpu"):
                self._handle = shared_handle(runner.handle.device.name, stream)
        self._stream = get_stream(self._handle)

    def _new(self, dims: Sequence[int], value: Value) -> Any:
        if self._like is None:
            return np.empty(dims, held_as(value.dtype).numpy)
        return new_array(dims, held_as(value.dtype), self._like, self._handle)

    def _held(self, dims: Sequence[int], value: Value) -> Held:
        return Held(self._handle, math.prod(dims) * held_as(value.dtype).itemsize, self._stream)

    def _pack(self, piece: Piece, number: Numbers) -> dict[Any, Any]:
        """All but its outputs, and the inputs that a loop has yet to give."""
        number = Numbers(self._symbols | {SEED: _seeds.getrandbits(62)}) if piece.draws else number
        pack: dict[Any, Any] = {tensor: number(formula) for tensor, formula in piece.numbers}
        for tensor, slot in piece.inputs:
            if (given := self._slots.get(slot)) is not None:
                pack[tensor] = given.address if type(given) is Held else given
        return pack

    def run(self, point: Point | None) -> list[Any]:
        while point:
            stage, executors, number, stored = self._runner.sized(point, self._symbols)
            if stage.piece:
                pack = self._pack(stage.piece, number)
                for tensor, (slot, dims, value) in zip(stage.piece.outputs, stored):
                    made = self._slots[slot] = self._held(dims, value) if stage.next else self._new(dims, value)
                    pack[tensor] = made.address if stage.next else made
                executors[0](pack, handle=self._handle)
            if stage.loop:
                self._repeat(stage, executors[-1], number)
            elif stage.asked and stage.next:
                self._symbols.update(zip(stage.next.fresh, self._read(stage.asked)))
            point = stage.next
        return [self._result(value, number) for value in stage.results]

    def _address(self, value: Value, number: Numbers) -> int:
        """In the device's memory, where a feed may not be yet."""
        if type(given := self._slots[slot := value.attrs["slot"]]) is not Held:
            self._slots[slot], device = self._held(dims := list(map(number, value.dims)), value), self._handle.device
            source = (
                given._address(self._stream)
                if isinstance(given, Buffer)
                else arrays.describe(given, self._stream).address
            )
            device.copy(
                self._slots[slot].address, source, math.prod(dims) * held_as(value.dtype).itemsize, self._stream
            )
        address: int = self._slots[slot].address
        return address

    def _read(self, value: Value) -> list[Any]:
        if type(given := self._slots[value.attrs["slot"]]) is not np.ndarray:
            spec = TensorSpec(Role.INPUT, held_as(value.dtype), (int(value.count),), (1,))
            given = staging.fetched(
                self._handle.device, spec, self._address(value, Numbers(self._symbols)), self._stream
            )
        elements: list[Any] = given.ravel().tolist()
        return elements

    def _repeat(self, stage: Stage, executor: Executor, number: Numbers) -> None:
        """Each state takes turns between two arrays, and each step has its own part of the others."""
        assert stage.loop and stage.step
        loop, step, count = stage.loop, stage.step, number(stage.loop.count)
        pack, tensors = self._pack(step, number), {slot: tensor for tensor, slot in step.inputs}
        places = [tensors.get(x.attrs.get("slot", "")) for x in loop.places]
        outputs, turning, advancing, spares = iter(step.outputs), [], [], []

        def nbytes(value: Value) -> int:
            return int(math.prod(map(number, value.dims))) * held_as(value.dtype).itemsize

        for at, (value, whole) in enumerate(zip(loop.results, stage.loop_results)):
            if not value.is_empty:
                held = self._slots[whole.attrs["slot"]] = Held(self._handle, nbytes(whole), self._stream)
                if at < len(loop.states):
                    spares.append(Held(self._handle, nbytes(whole), self._stream))
                    pair = held.address, spares[-1].address
                    turning.append((places[at], next(outputs), pair, self._address(loop.states[at], number)))
                else:
                    advancing.append((next(outputs), held.address, nbytes(value)))
        for tensor, sequence in zip(places[len(loop.states) :], loop.sequences):
            advancing += [(tensor, self._address(sequence, number), nbytes(sequence) // count)] if tensor else []
        for done in range(count):
            for old, new, pair, first in turning:
                pack[new] = pair[(count - 1 - done) % 2]
                if old:
                    pack[old] = pair[(count - done) % 2] if done else first
            for tensor, start, distance in advancing:
                pack[tensor] = start + done * distance
            executor(pack, handle=self._handle)

    def _result(self, value: Value, number: Numbers) -> Any:
        if value.is_known:
            elements = list(map(number, value.array.flat)) if value.array.dtype == object else value.array
            made = np.array(elements, held_as(value.dtype).numpy).reshape(list(map(number, value.dims)))
            if self._like is not None:
                host, made = made, self._new(made.shape, value)
                target = made._address(self._stream) if isinstance(made, Buffer) else arrays.describe(made).address
                if host.size:
                    self._handle.device.copy(target, arrays.address_of(host), host.nbytes, self._stream)
                    self._handle.device.synchronize(self._stream)
                if isinstance(made, Buffer):
                    made.mark_device_modified()
        else:
            made = self._slots[value.attrs["slot"]]
        return made.astype(value.dtype, copy=False) if self._like is None else made
