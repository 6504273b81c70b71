"""Launches with their arguments prepared, so that running them is filling in a few slots and one call."""

from __future__ import annotations

import collections
import ctypes
from collections.abc import Mapping, Sequence

from dnnjit.runtime import workspace
from dnnjit.runtime.device import Call, Extent, Memory, Run, Slots
from dnnjit.runtime.plan import Plan
from dnnjit.runtime.recipe import Argument, Step


class Frame:
    """A slot table, and what launches from it. One thread at a time has it."""

    __slots__ = ("checked", "run", "slots", "workspace")

    def __init__(self, slots: Slots, run: Run) -> None:
        self.slots, self.run = slots, run
        self.checked: object = None  # the pack that the slots hold, if it passed every check
        self.workspace = 0


class Program:
    """Some of a plan's steps. The temporaries in `placed` have addresses of their own; the rest share a workspace."""

    def __init__(self, plan: Plan, steps: Sequence[Step], placed: Mapping[int, int]) -> None:
        shared = {at: nbytes for at, nbytes in plan.temporaries.items() if at not in placed}
        offsets, self.workspace_bytes = plan.offsets, plan.workspace_bytes
        # First fit can do worse with fewer temporaries, and callers size a workspace for the whole plan.
        if len(steps) < len(plan.steps) and (own := workspace.lay_out(steps, shared))[1] < self.workspace_bytes:
            offsets, self.workspace_bytes = own
        self._device = plan.device
        self._calls: list[Call] = []
        self._initial: list[int] = []
        self._workspace_slots: list[tuple[int, int]] = []
        self.tensor_slots: dict[int, list[int]] = collections.defaultdict(list)  # by position
        for step in steps:
            extents: list[Extent | None] = []
            for slot, x in enumerate(step.arguments, len(self._initial)):
                extent, content = None, 0
                if x.kind == "number":
                    content = plan.number(x) % 2**64
                elif x.kind == "workspace":
                    extent, content = Extent(plan.temporaries[x.of], x.is_written, x.of in shared), placed.get(x.of, 0)
                    if x.of in shared:
                        self._workspace_slots.append((slot, offsets[x.of]))
                else:
                    extent = Extent(plan.tensors[x.of].nbytes, x.is_written) if x.kind == "tensor" else None
                    self.tensor_slots[x.of].append(slot)
                extents.append(extent)
                self._initial.append(content)
            function, block = plan.functions[step.source, step.name], (step.block[0], step.block[1], step.block[2])
            first_slot = len(self._initial) - len(extents)
            self._calls.append(Call(function, plan.grid(step), block, step.scratch, first_slot, tuple(extents)))

    def new_frame(self, fixed: Mapping[int, int]) -> Frame:
        """With the given tensors' slots filled."""
        slots = (ctypes.c_uint64 * max(len(self._initial), 1))(*self._initial)
        for position, content in fixed.items():
            for slot in self.tensor_slots.get(position, ()):
                slots[slot] = content
        return Frame(slots, self._device.prepare(self._calls, slots))

    def set_workspace(self, frame: Frame, address: int) -> None:
        for slot, offset in self._workspace_slots:
            frame.slots[slot] = address + offset
        frame.workspace = address


def split_constant_work(steps: Sequence[Step], constants: set[int]) -> tuple[list[Step], list[Step]]:
    """The steps that only make temporaries from the constant tensors, and the others."""
    varies = [
        any(x.kind in ("tensor", "value") and (x.is_written or x.of not in constants) for x in step.arguments)
        for step in steps
    ]
    users: dict[int, list[int]] = collections.defaultdict(list)
    for at, step in enumerate(steps):
        for x in step.arguments:
            if x.kind == "workspace":
                users[x.of].append(at)
    # What a varying step writes lives in the workspace, so even its other writers must run every time.
    pending = [at for at, does_vary in enumerate(varies) if does_vary]
    while pending:
        written = [x.of for x in steps[pending.pop()].arguments if x.kind == "workspace" and x.is_written]
        for user in (user for temporary in written for user in users.pop(temporary, ())):
            if not varies[user]:
                varies[user] = True
                pending.append(user)
    return [s for s, v in zip(steps, varies) if not v], [s for s, v in zip(steps, varies) if v]


class Prepared:
    """The temporaries that the steps `once` make and the steps `always` read, kept outside the workspace."""

    def __init__(self, plan: Plan, once: Sequence[Step], always: Sequence[Step], constants: Mapping[int, int]) -> None:
        def described(x: Argument) -> object:
            if x.kind == "workspace":
                return x.of, plan.temporaries[x.of]
            return plan.number(x) if x.kind == "number" else constants[x.of]

        made, needed = ({x.of for s in steps for x in s.arguments if x.kind == "workspace"} for steps in (once, always))
        self._wanted = made & needed
        launches = [(plan.recipe.sources[s.source], plan.grid(s), list(map(described, s.arguments))) for s in once]
        self.origin = (plan.device, self._wanted, launches)  # with unchanged constants, equal origins give equal bytes
        self.addresses: dict[int, int] = {}
        self._memory: dict[int, Memory] = {}

    def run(self, plan: Plan, once: Sequence[Step], constants: Mapping[int, int], stream: int) -> None:
        device = plan.device
        self._memory = {at: device.allocate(max(plan.temporaries[at], 1)) for at in self._wanted}
        self.addresses = {at: memory.address for at, memory in self._memory.items()}
        program = Program(plan, once, self.addresses)
        frame, scratch = program.new_frame(constants), device.allocate(max(program.workspace_bytes, 1))
        program.set_workspace(frame, scratch.address)
        frame.run(stream)
        device.synchronize(stream)  # before the scratch is freed
