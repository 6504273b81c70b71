"""Fusion: from lowered definitions and stages to kernels, with the reason for every split."""

from collections.abc import Sequence

from dnnjit.compiler.fusion.appending import with_appends_apart
from dnnjit.compiler.fusion.attention import with_attention
from dnnjit.compiler.fusion.costs import Costs
from dnnjit.compiler.fusion.grouping import Grouper
from dnnjit.compiler.fusion.kernels import Fused, to_kernels
from dnnjit.compiler.fusion.liveness import without_dead_work
from dnnjit.compiler.fusion.rounding import with_compared_products_rounded
from dnnjit.compiler.fusion.rows import with_row_kernels
from dnnjit.compiler.fusion.shared_weights import with_shared_weights
from dnnjit.compiler.fusion.siblings import with_siblings
from dnnjit.compiler.fusion.stores import without_repeated_stores
from dnnjit.compiler.fusion.twins import with_twins
from dnnjit.ir.anchors import Define, Stage

__all__ = ["Fused", "fuse"]


def fuse(program: Sequence[Define | Stage], *, launches_are_cheap: bool) -> list[Fused]:
    """The kernels of a program, in an order in which they can run."""
    program = without_dead_work(with_attention(without_dead_work(program)))
    program = with_compared_products_rounded(program)
    grouper = Grouper(costs := Costs(program, launches_are_cheap))
    for step in program:
        if isinstance(step, Define):
            grouper.add_definition(step)
        else:
            grouper.add_stage(step)
    fused = without_repeated_stores(to_kernels(sorted(grouper.groups, key=lambda group: group.position)))
    fused = with_twins(with_appends_apart(with_row_kernels(fused, costs)))
    return with_siblings(with_shared_weights(fused) if launches_are_cheap else fused)
