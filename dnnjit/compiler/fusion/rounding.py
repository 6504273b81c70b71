"""Keep a product equal to itself where its greatest or least is taken.

A compiler would fuse `a * b - greatest` into one multiply-add, which is then not zero for the greatest itself. For
large numbers, such as those that mask a whole row, that is enough to overflow softmax's exponential.
"""

from collections.abc import Sequence

from dnnjit.ir import rows, scalar
from dnnjit.ir.anchors import Anchor, Define, Reduce, Stage
from dnnjit.ir.scalar import Expr, Op, Read
from dnnjit.ir.value import Value


def with_compared_products_rounded(program: Sequence[Define | Stage]) -> list[Define | Stage]:
    """Adding zero does it, and costs nothing, since that is the addition which is then fused."""
    compared: set[Value] = set()
    steps = []
    for step in reversed(program):
        if isinstance(step, Stage):
            compared.update(x.value for part in step.parts for x in _picked_from(part.anchor) if isinstance(x, Read))
        elif step.value in compared and isinstance(step.expr, Read):  # a view
            compared.add(step.expr.value)
        elif step.value in compared and _is(step.expr, "mul") and step.expr.dtype.is_float:
            step = step._replace(expr=Op(step.expr.dtype, (step.expr, scalar.zero(step.expr.dtype)), "add"))
        steps.append(step)
    return steps[::-1]


def _is(expr: Expr, name: str) -> bool:
    return isinstance(expr, Op) and expr.name == name


def _picked_from(anchor: Anchor) -> Sequence[Expr]:
    picks = isinstance(anchor, Reduce) and any(_is(x, "select") for x in rows.formula(anchor.combiner))
    return anchor.operands if picks else ()
