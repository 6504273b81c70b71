"""Two attend kernels that sum the same weights, one along the keys and one along the queries, as gradients do.

A CPU's task can own a whole head, so one kernel can make both sums in a fixed order, with each product computed once.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from dnnjit.compiler.fusion.kernels import Fused
from dnnjit.ir import scalar
from dnnjit.ir.anchors import Attend, Kernel, Store
from dnnjit.ir.index import guard


def with_shared_weights(fused: Sequence[Fused]) -> list[Fused]:
    merged: list[Fused] = []
    last = None  # the place of the latest attention
    for work in fused:
        if isinstance(work.kernel.anchor, Attend):
            if last is not None and (across := _across(merged[last].kernel, work.kernel)):
                written = {value for each in merged[last:] for part in each.kernel.in_turn for value in part.writes}
                passed = {value for each in merged[last + 1 :] for value in each.kernel.reads + each.kernel.writes}
                if written.isdisjoint(work.kernel.reads) and passed.isdisjoint(work.kernel.writes):  # it runs earlier
                    nodes = tuple(sorted({*merged[last].nodes, *work.nodes}))
                    merged[last] = Fused(replace(work.kernel, statistics=across), nodes, merged[last].reason)
                    continue
            last = len(merged)
        merged.append(work)
    return merged


def _across(kernel: Kernel, host: Kernel) -> Kernel | None:
    """`kernel` over the host's variables, if its one weight is the host's first."""
    ours, theirs = kernel.anchor, host.anchor
    if not (isinstance(ours, Attend) and isinstance(theirs, Attend)) or ours.is_softmax or theirs.is_softmax:
        return None
    if kernel.statistics or len(ours.weights) > 1:
        return None
    before = ours.batch, ours.rows, ours.over, (ours.col,), ours.depths
    after = theirs.batch, theirs.over, theirs.rows, (theirs.col,), theirs.depths
    if any([x.extent for x in a] != [x.extent for x in b] for a, b in zip(before, after)):
        return None
    renaming = {old: new.index for a, b in zip(before, after) for old, new in zip(a, b)}
    operands = tuple(scalar.substitute(ours.operands, renaming))
    anchor = Attend(*after[:3], theirs.col, theirs.depths, operands, ours.accumulator, False)
    is_same = (anchor.mask, anchor.weights[0]) == (theirs.mask, theirs.weights[0])
    if not is_same or [(b, a) for _, a, b in anchor.products] != [(a, b) for _, a, b in theirs.products]:
        return None
    exprs = scalar.substitute([store.expr for store in kernel.stores], renaming)
    stores = (
        Store(x.value, x.offset.substitute(renaming), expr, guard(c.substitute(renaming) for c in x.guard))
        for x, expr in zip(kernel.stores, exprs)
    )
    return Kernel(anchor, tuple(stores))
