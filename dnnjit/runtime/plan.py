"""A recipe at given sizes, and with its code."""

from __future__ import annotations

import functools
from collections.abc import Mapping

from dnnjit._spec import GraphSpec
from dnnjit.compiler import memory
from dnnjit.compiler.recipe import Argument, Formula, Recipe, Step, derive, evaluate
from dnnjit.runtime.devices.base import Device


@functools.lru_cache(512)
def _loaded(device: Device, binary: bytes, name: str) -> object:
    """Graphs that differ only in their run-time sizes share the loaded code too."""
    return device.load(binary, name)


class Plan:
    def __init__(self, recipe: Recipe, spec: GraphSpec, sizes: Mapping[str, int], device: Device) -> None:
        self.recipe, self.spec, self.tensors, self.device, self._sizes = recipe, spec, spec.tensors, device, sizes
        self.steps = [step for step in recipe.steps if min(self.grid(step)) > 0]
        self.temporaries = {at: max(evaluate(nbytes, sizes), 0) for at, nbytes in enumerate(recipe.temporaries)}
        self.offsets, self.workspace_bytes = memory.lay_out(self.steps, self.temporaries)
        # What callers are asked for has room to align any address.
        self.workspace_size = self.workspace_bytes and self.workspace_bytes + memory.ALIGNMENT
        self.binaries: list[bytes] | None = None  # one for each source, once built
        self.functions: dict[tuple[int, str], object] = {}

    def grid(self, step: Step) -> tuple[int, int, int]:
        x, y, z = (evaluate(extent, self._sizes) for extent in step.grid)
        return x, y, z

    def number(self, argument: Argument) -> int:
        number = evaluate(argument.of, self._sizes)
        return derive(argument.form, number if argument.form == "value" else max(number, 1))

    def amount(self, given: Formula) -> int:
        return evaluate(given, self._sizes)

    def load(self, binaries: list[bytes]) -> None:
        """Raises DeviceError, and stays unbuilt, if the device refuses any."""
        if self.device.can_execute:
            wanted = {(step.source, step.name) for step in self.steps}
            self.functions = {(at, name): _loaded(self.device, binaries[at], name) for at, name in wanted}
        self.binaries = binaries
