"""Launches with their arguments prepared, so that running them is filling in a few slots and one call."""

from __future__ import annotations

import collections
import copy
import ctypes
import os
from collections.abc import Mapping, Sequence
from itertools import compress

from dnnjit._errors import GraphError
from dnnjit.compiler import memory
from dnnjit.compiler.recipe import Argument, Step
from dnnjit.runtime.devices.base import Call, Extent, Run, Slots
from dnnjit.runtime.observation import observable
from dnnjit.runtime.plan import Plan
from dnnjit.runtime.replay import replaying

_MOST_SLACK = 2**16  # bytes, for a temporary to grow into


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
        self._device, self._all_steps, self._placed = plan.device, steps, placed
        self._lifetimes = memory.lifetimes(steps, plan.temporaries.keys() - placed.keys())
        # Each ragged tensor has a slot ahead of the arguments, where the simulator finds how far its pointer reaches.
        self.capacity_slots = {at: [slot] for slot, (at, _) in enumerate(plan.spec.ragged)}
        contents = [0] * len(self.capacity_slots)
        self.flag_slots: list[int] = []
        self._seed_slots: list[int] = []
        self._number_slots: list[tuple[int, Argument]] = []
        self._workspace_slots: list[tuple[int, int]] = []  # with their temporaries
        self.tensor_slots: dict[int, list[int]] = collections.defaultdict(list)  # by position
        self._first_slots = []
        for step in steps:
            self._first_slots.append(len(contents))
            for slot, x in enumerate(step.arguments, len(contents)):
                contents.append(placed.get(x.of, 0) if x.kind == "workspace" else 0)
                if x.kind == "number":
                    self._number_slots.append((slot, x))
                elif x.kind == "workspace":
                    self._workspace_slots += [(slot, x.of)] * (x.of not in placed)
                elif x.kind in ("flag", "seed"):
                    (self.flag_slots if x.kind == "flag" else self._seed_slots).append(slot)
                else:
                    (self.capacity_slots if x.kind == "capacity" else self.tensor_slots)[x.of].append(slot)
        self._initial = (ctypes.c_uint64 * max(len(contents), 1))(*contents)
        self._replays = replays and plan.device.can_capture and len(steps) > 1 and not self._seed_slots
        layout = plan.offsets, plan.workspace_bytes
        # First fit can do worse with fewer temporaries, and callers size a workspace for the whole plan.
        if len(steps) < len(plan.steps) and (own := memory.first_fit(self._lifetimes, plan.temporaries))[1] < layout[1]:
            layout = own
        self._plan, (self._offsets, self.workspace_bytes) = plan, layout
        self._roomy: tuple[dict[int, int], dict[int, int], int] = plan.temporaries, *layout
        self._all_calls = [self._call(at) for at in range(len(steps))]
        self._changing = [
            at
            for at, step in enumerate(steps)
            if self._device.checks_extents or any(type(x) is not int for x in step.grid)
        ]

    def _call(self, at: int) -> Call:
        step = self._all_steps[at]
        function, (x, y, z) = self._plan.functions[step.source, step.name], step.block
        extents = tuple(map(self._extent, step.arguments)) if self._device.checks_extents else ()
        return Call(function, self._plan.grid(step), (x, y, z), step.scratch, self._first_slots[at], extents)

    def resized(self, plan: Plan) -> Launcher:
        """It takes the last layout that had room, so that a length which creeps up is seldom laid out again."""
        launcher, roomy, nbytes = copy.copy(self), self._roomy, plan.temporaries
        if any(nbytes[at] > roomy[0][at] for at in plan.changing_temporaries):
            room = nbytes | {at: nbytes[at] + min(nbytes[at] // 4, _MOST_SLACK) for at in plan.changing_temporaries}
            roomy = self._roomy = room, *memory.first_fit(self._lifetimes, room)
        launcher._plan, (_, launcher._offsets, launcher.workspace_bytes) = plan, roomy
        launcher._all_calls = self._all_calls.copy()
        for at in self._changing:
            launcher._all_calls[at] = launcher._call(at)
        return launcher

    def _extent(self, x: Argument) -> Extent | None:
        if x.kind == "workspace":
            return Extent(self._plan.temporaries[x.of], x.is_written, x.of not in self._placed)
        if x.kind != "tensor":
            return Extent(4, True) if x.kind == "flag" else None
        tensor = self._plan.tensors[x.of]
        if x.of in self.capacity_slots:
            return Extent(tensor.dtype.itemsize, x.is_written, count_slot=self.capacity_slots[x.of][0])
        return Extent(tensor.nbytes, x.is_written)

    def new_frame(self, fixed: Mapping[int, int], suspicion: str = "") -> Frame:
        """With the given tensors' slots filled. `suspicion` is the message for a raised flag."""
        slots = type(self._initial).from_buffer_copy(self._initial)
        for slot, x in self._number_slots:
            slots[slot] = self._plan.number(x) % 2**64
        for position, content in fixed.items():
            for slot in self.tensor_slots.get(position, ()):
                slots[slot] = content
        has_work = [min(call.grid) > 0 for call in self._all_calls]
        steps, calls = list(compress(self._all_steps, has_work)), list(compress(self._all_calls, has_work))
        run = observable(self._plan, steps, calls, slots)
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
        slots, offsets = frame.slots, self._offsets
        for slot, temporary in self._workspace_slots:
            slots[slot] = address + offsets[temporary]
        frame.workspace = address
