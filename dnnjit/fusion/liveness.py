"""Drop the work that no output needs."""

from collections.abc import Sequence

from dnnjit._spec import Role
from dnnjit.fusion.groups import reads
from dnnjit.ir.anchors import Define, Stage
from dnnjit.ir.value import Value


def without_dead_work(program: Sequence[Define | Stage]) -> list[Define | Stage]:
    needed: set[Value] = set()
    live = []
    for step in reversed(program):
        if isinstance(step, Define):
            made, exprs = [step.value], [step.expr]
        else:
            made, exprs = list(step.results), [x for part in step.parts for x in part.anchor.operands]
        if any(value.role is Role.OUTPUT or value in needed for value in made):
            needed.update(read.value for read in reads(exprs))
            live.append(step)
    return live[::-1]
