"""Doing once the part of a plan that depends only on constant tensors."""

from __future__ import annotations

import collections
from collections.abc import Mapping, MutableMapping, Sequence
from typing import TypeAlias

from dnnjit.cache.entries import digest
from dnnjit.compiler.recipe import Argument, Step
from dnnjit.runtime.devices.base import Memory
from dnnjit.runtime.launcher import Launcher
from dnnjit.runtime.plan import Plan

Shared: TypeAlias = MutableMapping[str, Memory]
"""Prepared temporaries by their origins. It holds only while no array that was bound with it changes or is freed."""


def split_constant_work(plan: Plan, constants: set[int]) -> tuple[list[Step], list[Step]]:
    """The steps that only make temporaries from the constant tensors, and the others."""

    def is_constant(x: Argument) -> bool:
        if x.kind in ("tensor", "value"):
            return x.of in constants and not x.is_written
        return x.kind in ("workspace", "number")

    steps = plan.steps
    varies = [not all(map(is_constant, step.arguments)) or plan.varies(step) for step in steps]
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


def _temporaries(step: Step, *, written: bool = False) -> set[int]:
    return {x.of for x in step.arguments if x.kind == "workspace" and (x.is_written or not written)}


def _origins(plan: Plan, steps: Sequence[Step], constants: Mapping[int, int]) -> dict[int, str]:
    """For each temporary, a hash of all that went into it. In any plan, equal origins give equal bytes."""
    origins: dict[int, str] = {}

    def described(x: Argument) -> object:
        if x.kind == "workspace":
            return origins.get(x.of), plan.temporaries[x.of]
        return plan.number(x) if x.kind == "number" else constants[x.of]

    for step in steps:
        launch = [plan.device.name, plan.recipe.sources[step.source], plan.grid(step), *map(described, step.arguments)]
        for place, x in enumerate(step.arguments):
            if x.kind == "workspace" and x.is_written:
                origins[x.of] = digest(repr([*launch, place]))
    return origins


def prepare(
    plan: Plan,
    once: Sequence[Step],
    always: Sequence[Step],
    constants: Mapping[int, int],
    identities: Mapping[int, int],
    shared: Shared,
    stream: int,
) -> dict[int, Memory]:
    """The temporaries that the steps `once` make and the steps `always` read, ready for use on any stream.

    `constants` are the slots' contents, and `identities` what they were before any was copied to the device.
    """
    device, origins = plan.device, _origins(plan, once, identities)
    wanted = origins.keys() & {at for step in always for at in _temporaries(step)}
    found = {at: memory for at in wanted if (memory := shared.get(origins[at]))}
    made = {at: device.allocate_for(max(plan.temporaries[at], 1), stream) for at in wanted - found.keys()}
    needed, steps = set(made), []
    for step in reversed(once):
        if needed & _temporaries(step, written=True):
            needed |= _temporaries(step)
            steps.append(step)
    if steps:
        launcher = Launcher(plan, steps[::-1], {at: memory.address for at, memory in made.items()})
        frame, scratch = launcher.new_frame(constants), device.allocate_for(max(launcher.workspace_bytes, 1), stream)
        launcher.set_workspace(frame, scratch.address)
        frame.run(stream)
    device.synchronize(stream)
    shared.update({origins[at]: memory for at, memory in made.items()})
    return found | made
