"""Laying a plan's temporaries out in one workspace."""

import bisect
from collections.abc import Mapping, Sequence

from dnnjit.compiler.recipe import Step

ALIGNMENT = 256


def rounded_up(number: int) -> int:
    return number + -number % ALIGNMENT


def lay_out(steps: Sequence[Step], nbytes: Mapping[int, int]) -> tuple[dict[int, int], int]:
    """The offset of each temporary in `nbytes` that the steps use, by first fit, and the total."""
    used = [[x.of for x in step.arguments if x.kind == "workspace" and x.of in nbytes] for step in steps]
    last_use = {temporary: at for at, temporaries in enumerate(used) for temporary in temporaries}
    offsets: dict[int, int] = {}
    live: list[tuple[int, int, int]] = []  # start, end and last use, by start
    total = 0
    for at, temporaries in enumerate(used):
        live = [span for span in live if span[2] >= at]
        for temporary in temporaries:
            if temporary in offsets:
                continue
            start, size = 0, rounded_up(max(nbytes[temporary], 1))
            for taken, end, _ in live:
                if taken - start >= size:
                    break
                start = end
            bisect.insort(live, (start, start + size, last_use[temporary]))
            offsets[temporary], total = start, max(total, start + size)
    return offsets, total
