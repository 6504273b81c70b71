"""A recipe at given sizes, and with its code."""

from __future__ import annotations

import copy
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from dnnjit._spec import GraphSpec, TensorSpec
from dnnjit.compiler import memory
from dnnjit.compiler.families import Family
from dnnjit.compiler.recipe import Argument, Formula, Recipe, Step, derive, evaluate
from dnnjit.runtime.devices.base import Device


@functools.lru_cache(512)
def _loaded(device: Device, binary: bytes, name: str) -> object:
    """Graphs that differ only in their run-time sizes share the loaded code too."""
    return device.load(binary, name)


class _Tensors(Sequence[TensorSpec]):
    """A family's tensors at other sizes. Few are ever asked for."""

    def __init__(self, family: Family, sizes: Mapping[str, int]) -> None:
        self._family, self._sizes, self._found = family, sizes, dict[int, TensorSpec]()

    def __len__(self) -> int:
        return len(self._family.likes)

    def __getitem__(self, at: Any) -> Any:
        at = self._family.likes[at]
        return self._found.get(at) or self._found.setdefault(at, self._family.tensor(at, self._sizes))


class Plan:
    def __init__(self, recipe: Recipe, spec: GraphSpec, sizes: Mapping[str, int], device: Device) -> None:
        self.recipe, self.spec, self.device = recipe, spec, device
        self.tensors: Sequence[TensorSpec] = spec.tensors
        self._texts: dict[int, str] = {}  # of the recipe's formulas, by their ids: a model repeats a few many times
        self._sizes, self._amounts = sizes, dict[str, int]()
        self.temporaries = self._nbytes(range(len(recipe.temporaries)))
        self.changing_temporaries = [at for at, nbytes in enumerate(recipe.temporaries) if type(nbytes) is not int]
        # With names, a step that has nothing to do now may have at other sizes.
        self.steps = [step for step in recipe.steps if spec.named or min(self.grid(step)) > 0]
        self.offsets, self.workspace_bytes = memory.lay_out(self.steps, self.temporaries)
        # What callers are asked for has room to align any address.
        self.workspace_size = self.workspace_bytes and self.workspace_bytes + memory.ALIGNMENT
        self.binaries: list[bytes] | None = None  # one for each source, once built
        self.functions: dict[tuple[int, str], object] = {}

    def _nbytes(self, temporaries: Iterable[int]) -> dict[int, int]:
        return {at: max(self.amount(self.recipe.temporaries[at]), 0) for at in temporaries}

    def resized(self, family: Family, sizes: Mapping[str, int]) -> Plan:
        """For `Executor.resized`, which lays out a workspace of its own."""
        plan = copy.copy(self)
        plan.tensors, plan._sizes, plan._amounts = _Tensors(family, sizes), sizes, {}
        plan.temporaries = self.temporaries | plan._nbytes(self.changing_temporaries)
        return plan

    def amount(self, given: Formula) -> int:
        """The value of one of the recipe's formulas."""
        if type(given) is int:
            return given
        text = self._texts.get(id(given)) or self._texts.setdefault(id(given), repr(given))
        if (number := self._amounts.get(text)) is None:
            number = self._amounts[text] = evaluate(given, self._sizes)
        return number

    def grid(self, step: Step) -> tuple[int, int, int]:
        x, y, z = map(self.amount, step.grid)
        return x, y, z

    def number(self, argument: Argument) -> int:
        number = self.amount(argument.of)
        return number if argument.form == "value" else derive(argument.form, max(number, 1))

    def varies(self, step: Step) -> bool:
        """Whether it would differ in a resized plan."""
        numbers = (x.of for x in step.arguments if x.kind == "number")
        temporaries = (self.recipe.temporaries[x.of] for x in step.arguments if x.kind == "workspace")
        return bool(self.spec.named) and not all(isinstance(x, int) for x in (*step.grid, *numbers, *temporaries))

    def load(self, binaries: list[bytes]) -> None:
        """Raises DeviceError, and stays unbuilt, if the device refuses any."""
        if self.device.can_execute:
            wanted = {(step.source, step.name) for step in self.steps}
            self.functions = {(at, name): _loaded(self.device, binaries[at], name) for at, name in wanted}
        self.binaries = binaries
