"""What would bound a launch on a GPU, by the card's nominal rates. Nothing here is measured."""

from __future__ import annotations

import math
from typing import NamedTuple

from dnnjit.backends.gpu.instructions import rate_of
from dnnjit.backends.gpu.products.ranking import fill
from dnnjit.backends.gpu.targets import GpuTarget
from dnnjit.compiler.recipe import Step
from dnnjit.profiling.report import amounts_of
from dnnjit.runtime.plan import Plan
from dnnjit.toolchain.disassembly import Counts

_MEMORY_BYTES = 8  # a clock, for each compute unit. Cards with matrix cores have about 7 to 13


class Estimate(NamedTuple):
    bound: str  # "matrix rate", "arithmetic", "memory", "LDS" or "idle compute units"
    clocks: dict[str, int]  # that each resource needs if all compute units share the work
    fill: float  # of the rounds in which compute units take the blocks


def estimate(plan: Plan, step: Step, target: GpuTarget, loop: Counts | None) -> Estimate | None:
    """None for a launch with no blocks. Reads of LDS count only if there is a main `loop` to take them from."""
    if not (blocks := math.prod(plan.grid(step))):
        return None
    flops, nbytes = amounts_of(plan, step)
    products = flops / 2 / target.compute_units
    clocks = {
        "matrix rate" if "TENSOR_CORE" in step.notes else "arithmetic": products / rate_of(target, step.schedule),
        "memory": nbytes / target.compute_units / _MEMORY_BYTES,
    }
    if loop and loop.multiply_adds and loop.lds_read_bytes:
        clocks["LDS"] = products * loop.lds_read_bytes / loop.multiply_adds / target.bank_bytes
    share = fill(blocks, target)
    bound = "idle compute units" if share <= 0.5 else max(clocks, key=clocks.__getitem__)
    return Estimate(bound, {name: math.ceil(count) for name, count in clocks.items()}, share)
