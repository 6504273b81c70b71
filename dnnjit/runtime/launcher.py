"""Launches with their arguments prepared, so that running them is filling in a few slots and one call."""

from __future__ import annotations

import collections
import ctypes
import os
from collections.abc import Mapping, Sequence

from dnnjit._errors import GraphError
from dnnjit._spec import TensorSpec
from dnnjit.compiler import memory
from dnnjit.compiler.recipe import Argument, Step
from dnnjit.runtime.devices.base import Call, Extent, Run, Slots
from dnnjit.runtime.observation import observable
from dnnjit.runtime.plan import Plan
from dnnjit.runtime.replay import replaying


class Frame:
    """A slot table, and what launches from it. One thread at a time has it."""

    __slots__ = ("checked", "run", "slots", "workspace")

    def __init__(self, slots: Slots, run: Run) -> None:
        self.slots, self.run = slots, run
        self.checked: object = None  # the pack that the slots hold, if it passed every check
        self.workspace = 0


class Launcher:
    """Some of a plan's steps. The temporaries in `placed` have addresses of their own; the rest share a workspace."""

    def __init__(self, plan: Plan, steps: Sequence[Step], placed: Mapping[int, int], replays: bool = False) -> None:
        shared = {at: nbytes for at, nbytes in plan.temporaries.items() if at not in placed}
        offsets, self.workspace_bytes = plan.offsets, plan.workspace_bytes
        # First fit can do worse with fewer temporaries, and callers size a workspace for the whole plan.
        if len(steps) < len(plan.steps) and (own := memory.lay_out(steps, shared))[1] < self.workspace_bytes:
            offsets, self.workspace_bytes = own
        self._device, self._plan, self._steps = plan.device, plan, steps
        self._calls: list[Call] = []
        # Each ragged tensor has a slot ahead of the arguments, where the simulator finds how far its pointer reaches.
        self.capacity_slots = {at: [slot] for slot, (at, _) in enumerate(plan.spec.ragged)}
        self._initial = [0] * len(self.capacity_slots)
        self.flag_slots: list[int] = []
        self._seed_slots: list[int] = []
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
                elif x.kind == "flag":
                    extent = Extent(4, True)
                    self.flag_slots.append(slot)
                elif x.kind == "seed":
                    self._seed_slots.append(slot)
                elif x.kind == "capacity":
                    self.capacity_slots[x.of].append(slot)
                else:
                    extent = self._extent(plan.tensors[x.of], x) if x.kind == "tensor" else None
                    self.tensor_slots[x.of].append(slot)
                extents.append(extent)
                self._initial.append(content)
            function, block = plan.functions[step.source, step.name], (step.block[0], step.block[1], step.block[2])
            first_slot = len(self._initial) - len(extents)
            self._calls.append(Call(function, plan.grid(step), block, step.scratch, first_slot, tuple(extents)))
        self._replays = replays and plan.device.can_capture and len(steps) > 1 and not self._seed_slots

    def _extent(self, tensor: TensorSpec, x: Argument) -> Extent:
        if x.of in self.capacity_slots:
            return Extent(tensor.dtype.itemsize, x.is_written, count_slot=self.capacity_slots[x.of][0])
        return Extent(tensor.nbytes, x.is_written)

    def new_frame(self, fixed: Mapping[int, int], suspicion: str = "") -> Frame:
        """With the given tensors' slots filled. `suspicion` is the message for a raised flag."""
        slots = (ctypes.c_uint64 * max(len(self._initial), 1))(*self._initial)
        for position, content in fixed.items():
            for slot in self.tensor_slots.get(position, ()):
                slots[slot] = content
        run = observable(self._plan, self._steps, self._calls, slots)
        if self.flag_slots:
            run, flag = self._device.watch(run, suspicion)
            for slot in self.flag_slots:
                slots[slot] = flag
        if self._seed_slots:
            run = self._seeding(run, slots)
        return Frame(slots, replaying(self._device, run, slots) if self._replays else run)

    def _seeding(self, run: Run, slots: Slots) -> Run:
        device, seed_slots = self._device, self._seed_slots

        def seeded(stream: int) -> None:
            if device.is_capturing(stream):
                raise GraphError(
                    "dropout without a seed cannot be captured, since every replay would drop the same weights: "
                    "give it a seed tensor in device memory, and change that between replays"
                )
            seed = int.from_bytes(os.urandom(8))
            for slot in seed_slots:
                slots[slot] = seed
            run(stream)

        return seeded

    def set_workspace(self, frame: Frame, address: int) -> None:
        for slot, offset in self._workspace_slots:
            frame.slots[slot] = address + offset
        frame.workspace = address
