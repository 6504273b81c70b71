"""Drop the work that no output needs."""

from collections.abc import Sequence

from dnnjit._spec import Role
from dnnjit.compiler.fusion.groups import sources
from dnnjit.ir.anchors import Define, Stage
from dnnjit.ir.value import Value


def without_dead_work(program: Sequence[Define | Stage]) -> list[Define | Stage]:
    needed: set[Value] = set()
    live = []
    for step in reversed(program):
        made = (step.value,) if isinstance(step, Define) else step.results
        if any(value.role is Role.OUTPUT or value in needed for value in made):
            needed |= sources(step)
            live.append(step)
    return live[::-1]
