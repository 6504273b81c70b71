"""Laying a plan's temporaries out in one workspace."""

import bisect
from collections.abc import Container, Mapping, Sequence

from dnnjit.compiler.recipe import Step

ALIGNMENT = 256


def rounded_up(number: int) -> int:
    return number + -number % ALIGNMENT


def lifetimes(steps: Sequence[Step], wanted: Container[int]) -> dict[int, tuple[int, int]]:
    """The first and the last step that uses each temporary, in the order of their first uses."""
    found: dict[int, tuple[int, int]] = {}
    for at, step in enumerate(steps):
        for x in step.arguments:
            if x.kind == "workspace" and x.of in wanted:
                found[x.of] = found.get(x.of, (at,))[0], at
    return found


def first_fit(uses: Mapping[int, tuple[int, int]], nbytes: Mapping[int, int]) -> tuple[dict[int, int], int]:
    """The offset of each temporary, and the total."""
    offsets: dict[int, int] = {}
    live: list[tuple[int, int, int]] = []  # start, end and last use, by start
    total = 0
    for temporary, (first, last) in uses.items():
        live = [span for span in live if span[2] >= first]
        start, size = 0, rounded_up(nbytes[temporary] or 1)
        for taken, end, _ in live:
            if taken - start >= size:
                break
            start = end
        bisect.insort(live, (start, start + size, last))
        offsets[temporary], total = start, max(total, start + size)
    return offsets, total


def lay_out(steps: Sequence[Step], nbytes: Mapping[int, int]) -> tuple[dict[int, int], int]:
    """Of the temporaries in `nbytes` that the steps use."""
    return first_fit(lifetimes(steps, nbytes), nbytes)
