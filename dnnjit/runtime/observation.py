"""Timing each launch of a plan, while anything listens."""

from __future__ import annotations

import contextvars
import threading
from collections.abc import Callable, Sequence
from typing import NamedTuple

from dnnjit.compiler.recipe import Step
from dnnjit.runtime.devices.base import Call, Marks, Run, Slots
from dnnjit.runtime.plan import Plan


class Observed(NamedTuple):
    """One run of some of a plan's steps."""

    plan: Plan
    steps: Sequence[Step]
    marks: Marks
    stream: int
    thread: int


LISTENERS: list[Callable[[Observed], None]] = []  # of every thread: autograd launches from threads of its own
IS_HIDDEN = contextvars.ContextVar("is_hidden", default=False)  # dnnjit's own measurements are no part of a profile


def observable(plan: Plan, steps: Sequence[Step], calls: Sequence[Call], slots: Slots) -> Run:
    """As `device.prepare`. It asks at each run whether anything listens, so a graph may be built at any time."""
    device, plain = plan.device, plan.device.prepare(calls, slots)
    timed: list[Callable[[int], Marks]] = []

    def run(stream: int) -> None:
        if not LISTENERS or IS_HIDDEN.get() or device.is_capturing(stream):
            return plain(stream)
        if not timed:
            timed.append(device.prepare_timed(calls, slots))
        observed = Observed(plan, steps, timed[0](stream), stream, threading.get_native_id())
        for listener in LISTENERS.copy():
            listener(observed)

    return run
