"""One compiled graph of a model, bound to its weights, at any sizes that it serves."""

from __future__ import annotations

import copy
import weakref
from collections.abc import Mapping, MutableMapping, Sequence
from typing import Any

from dnnjit.backends.choice import Choice
from dnnjit.compiler.families import Variant
from dnnjit.frontends.onnx.algebra.sizes import GUARDS, Numbers
from dnnjit.frontends.onnx.algebra.values import Value
from dnnjit.frontends.onnx.emission import Emission
from dnnjit.frontends.onnx.files.storage import Storage
from dnnjit.frontends.onnx.translation import SEED
from dnnjit.runtime.arrays import address_of
from dnnjit.runtime.devices.cpu import CpuDevice
from dnnjit.runtime.executor import Executor
from dnnjit.runtime.handle import Handle
from dnnjit.runtime.plan import Plan
from dnnjit.runtime.preparation import Shared, split_constant_work


class Held:
    """An array in the device's memory."""

    __slots__ = ("__weakref__", "_memory", "address")

    def __init__(self, handle: Handle, nbytes: int, stream: int = 0) -> None:
        self._memory = handle.device.allocate_for(max(nbytes, 1), stream)
        self.address = self._memory.address


class Weights:
    """What all of a session's plans share, so that each weight is held once: as it is, or as a plan prepared it."""

    def __init__(self, storage: Storage, handle: Handle) -> None:
        self.storage, self.handle = storage, handle
        self.labels: dict[str, str] = {}  # of the inputs' slots, for errors
        self.prepared: Shared = weakref.WeakValueDictionary()
        self._arrays: MutableMapping[str, Any] = weakref.WeakValueDictionary()
        self._copies: MutableMapping[str, Held] = weakref.WeakValueDictionary()

    def array(self, value: Value) -> Any:
        """Prepared weights are found by the address that they came from, so equal values must have one."""
        return self._arrays.setdefault(value.key, value.array)

    def copy(self, value: Value) -> Held:
        if (held := self._copies.get(value.key)) is None:
            held = self._copies[value.key] = Held(self.handle, value.array.nbytes)
            self.handle.device.copy(held.address, address_of(value.array), value.array.nbytes, 0)
        return held


class Piece:
    def __init__(self, results: Sequence[tuple[Value, bool]], weights: Weights) -> None:
        made = Emission(results, weights.handle)
        self.graph, self.inputs, self.outputs, self.numbers = made.graph, made.inputs, made.outputs, made.numbers
        self._weights, self._constants = weights, made.weights
        self.draws = any(SEED in formula.text for _, formula in self.numbers)
        self._provider = self.graph._planner()[0]
        self._formulas = [made.formulas[name] for name in self.graph._resolved().size_names]
        self._own = list(map(GUARDS.get().number, self._formulas))
        self._is_gpu = not isinstance(weights.handle.device, CpuDevice)
        self._executors: dict[Variant, Executor] = {}
        self._kept: list[object] = []

    def sizes(self, number: Numbers) -> dict[str, int] | None:
        """Those of its family, which are none at its own sizes. None if it has compiled in one that differs."""
        named = list(map(number, self._formulas))
        return {} if named == self._own else self._provider.family.resized(named, {})

    def _bound(self, plan: Plan) -> Executor:
        """A weight that kernels go on reading is copied out of its file. The others are read from there once."""
        weights, positions = self._weights, {tensor: at for at, tensor in enumerate(self.graph._resolved().tensors)}
        _, always = split_constant_work(plan, {positions[tensor] for tensor, _ in self._constants})
        still_read = {x.of for step in always for x in step.arguments if x.kind == "tensor"}
        weights.storage.check_unchanged()
        pack: dict[Any, Any] = {}
        for tensor, value in self._constants:
            self._kept.append(kept := weights.copy(value) if positions[tensor] in still_read else weights.array(value))
            pack[tensor] = kept.address if isinstance(kept, Held) else kept
        names = self.graph._names()
        given = {positions[tensor]: weights.labels.get(slot) for tensor, slot in self.inputs}
        names = names._replace(labels=[given.get(at) or label for at, label in enumerate(names.labels)])
        executor = Executor(plan, names, weights.handle, pack, weights.prepared)
        weights.storage.release()
        return executor

    def executor(self, sizes: Mapping[str, int]) -> Executor:
        family = self._provider.family
        if (variant := family.variant(self._is_gpu, sizes)) not in self._executors:
            provider = copy.copy(self._provider)
            provider.variant = variant
            plan, _ = provider.tuned_plan() or (provider.plan(Choice()), False)
            provider.build([plan])
            self._executors[variant] = self._bound(plan)
        return self._executors[variant]._resized(family, sizes) if sizes else self._executors[variant]
