"""A recipe at given sizes, and with its code."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from dnnjit._spec import TensorSpec
from dnnjit.compiler import memory
from dnnjit.compiler.recipe import Argument, Recipe, Step, derive, evaluate
from dnnjit.runtime.devices.base import Device


@dataclass(frozen=True)
class KernelArgument:
    kind: str  # "tensor", "workspace", "value" (a pass-by-value tensor) or "number"
    dtype: str  # NumPy's name for the number's type, or for the elements'
    tensor: str | None = None
    uid: int | None = None
    offset: int | None = None  # into the workspace
    nbytes: int | None = None
    is_written: bool = False
    number: int | None = None


@dataclass(frozen=True, repr=False)
class Kernel:
    """One launch of a built graph. On `cpu` its grid counts tasks."""

    name: str
    source: str
    binary: bytes
    grid: tuple[int, int, int]  # in blocks
    block: tuple[int, int, int]
    scratch: int  # bytes of dynamic shared memory, or of a CPU thread's own
    purpose: str  # "main", "prepare" (weights) or "finish" (a split reduction)
    schedule: str
    notes: frozenset[str]
    nodes: tuple[str, ...]
    reason: str
    arguments: tuple[KernelArgument, ...]

    def __repr__(self) -> str:
        return f"<kernel {self.name}, grid {self.grid}, block {self.block}>"


@functools.lru_cache(512)
def _loaded(device: Device, binary: bytes, name: str) -> object:
    """Graphs that differ only in their run-time sizes share the loaded code too."""
    return device.load(binary, name)


class Plan:
    def __init__(self, recipe: Recipe, tensors: Sequence[TensorSpec], sizes: Mapping[str, int], device: Device) -> None:
        self.recipe, self.tensors, self.device, self._sizes = recipe, tensors, device, sizes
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

    def load(self, binaries: list[bytes]) -> None:
        """Raises DeviceError, and stays unbuilt, if the device refuses any."""
        if self.device.can_execute:
            wanted = {(step.source, step.name) for step in self.steps}
            self.functions = {(at, name): _loaded(self.device, binaries[at], name) for at, name in wanted}
        self.binaries = binaries

    def kernels(self, names: Sequence[str], uids: Sequence[int], node_names: Sequence[str]) -> list[Kernel]:
        assert self.binaries is not None

        def described(x: Argument) -> KernelArgument:
            if x.kind == "number":
                return KernelArgument(x.kind, x.dtype, number=self.number(x))
            if x.kind == "workspace":
                return KernelArgument(
                    x.kind, x.dtype, None, None, self.offsets[x.of], self.temporaries[x.of], x.is_written
                )
            return KernelArgument(
                x.kind, x.dtype, names[x.of], uids[x.of], None, self.tensors[x.of].nbytes, x.is_written
            )

        return [
            Kernel(
                step.name,
                self.recipe.sources[step.source],
                self.binaries[step.source],
                self.grid(step),
                (step.block[0], step.block[1], step.block[2]),
                step.scratch,
                step.purpose,
                step.schedule,
                frozenset(step.notes),
                tuple(node_names[at] for at in self.recipe.groups[step.group].nodes),
                self.recipe.groups[step.group].reason,
                tuple(map(described, step.arguments)),
            )
            for step in self.steps
        ]
