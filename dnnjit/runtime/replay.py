"""Launching many kernels as one captured graph."""

from __future__ import annotations

from dnnjit.runtime.devices.base import Device, Run, Slots
from dnnjit.runtime.observation import LISTENERS

_MOST_GRAPHS = 32
_MOST_REMEMBERED = 256


def replaying(device: Device, run: Run, slots: Slots) -> Run:
    """As `run`, but arguments that come a second time are captured, and replayed from then on.

    A loop over a caching allocator soon repeats its addresses. So nothing need be copied to fixed buffers, and no
    call overwrites the results of the one before.
    """
    graphs: dict[bytes, Run] = {}
    seen: set[bytes] = set()

    def launch(stream: int) -> None:
        arguments = bytes(slots)
        if LISTENERS or device.is_capturing(stream):  # A profile, or the caller's own graph, takes each kernel.
            return run(stream)
        if arguments in seen and arguments not in graphs and len(graphs) < _MOST_GRAPHS:
            own = device.create_stream()  # The caller's may be the default one, which cannot be captured.
            graphs[arguments] = device.capture(lambda: run(own.handle), own.handle)
        if len(seen) == _MOST_REMEMBERED:
            seen.clear()
        seen.add(arguments)
        graphs.get(arguments, run)(stream)

    return launch
