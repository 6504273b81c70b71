"""Bringing together kernels that need nothing of each other, so that they can share a launch.

Those are products of one operand, such as the projections of Q, K and V, and maps, such as an optimiser's. A kernel
moves up to the first such group that comes after all that it depends on.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace

from dnnjit._spec import Role
from dnnjit.compiler.fusion.kernels import Fused
from dnnjit.ir import scalar
from dnnjit.ir.anchors import Attend, Contract, Kernel, Map, extent
from dnnjit.ir.binding import Binding, bind
from dnnjit.ir.index import Var
from dnnjit.ir.value import Value


def with_siblings(fused: Sequence[Fused]) -> list[Fused]:
    groups: list[list[Fused]] = []
    of_kind: dict[Hashable, list[int]] = defaultdict(list)
    written: dict[Value, int] = {}  # by which group, last
    read: dict[Value, int] = {}
    replaceable: dict[Value, set[Value]] = defaultdict(set)  # the inputs whose array an output might be
    varying: set[Value] = set()  # what `bind` could not compute ahead
    positions: dict[Hashable, Var] = {}
    products = [anchor for work in fused if isinstance(anchor := work.kernel.anchor, Contract) and anchor.b_is_weights]
    weights = {load.value for anchor in products for load in scalar.loads(anchor.operands[1:])}
    for work in fused:
        kernel = work.kernel
        reads = {value for each in kernel.in_turn for value in each.reads}
        writes = [value for each in kernel.in_turn for value in each.writes]
        for output in (value for value in writes if value.role is Role.OUTPUT):
            loads = scalar.loads(store.expr for store in kernel.stores)
            replaceable[output].update(
                x.value for x in loads if x.value.role is Role.INPUT and x.value.dims == output.dims
            )
        does_vary = isinstance(kernel.anchor, Contract | Attend) or not varying.isdisjoint(reads)
        does_vary |= any(value.role is Role.OUTPUT for value in writes)
        varying.update(writes if does_vary else ())

        needed = [written.get(value, -1) for value in (*reads, *writes)]
        needed += [read.get(value, -1) for output in writes for value in replaceable[output]]
        kind, after = _kind(kernel, positions), max(needed)
        if not does_vary:  # Weights are taken to be bound all together, but there is no telling of other inputs.
            kind = "weights" if kind is Map and weights.issuperset(writes) else None
        at = next((at for at in of_kind[kind] if at > after), len(groups))
        if at == len(groups):
            groups.append([])
            of_kind[kind] += [at] * (kind is not None)
        groups[at].append(work)
        written |= dict.fromkeys(writes, at)
        read |= {value: max(at, read.get(value, -1)) for value in reads}
    return [each for group in groups for each in _marked(group)]


def _kind(kernel: Kernel, positions: dict[Hashable, Var]) -> Hashable:
    """Equal for kernels that suit one launch, and None for one that goes alone."""
    anchor = kernel.anchor
    if isinstance(anchor, Map):
        return Map
    if not isinstance(anchor, Contract) or kernel.statistics or len(anchor.over) > 1 or anchor.groups:
        return None
    sides = enumerate((anchor.batch, anchor.rows, anchor.over))
    shared = [(axes, positions.setdefault((at, extent(axes)), Var("position", extent(axes)))) for at, axes in sides]
    return bind(anchor.operands[:1], [Binding(axes, position.index, True) for axes, position in shared])[0]


def _marked(group: list[Fused]) -> list[Fused]:
    if len(group) > 1 and isinstance(first := group[0].kernel.anchor, Contract):
        sizes = [extent(work.kernel.anchor.axes).hint * len(work.kernel.anchor.results) for work in group]
        shares = (round(size / sum(sizes), 3) or 0.001 for size in sizes)
        widths = tuple(sorted(size // extent(first.batch + first.rows).hint for size in sizes))
        group = [replace(x, kernel=replace(x.kernel, share=share, widths=widths)) for x, share in zip(group, shares)]
    return [replace(work, is_sibling=at > 0) for at, work in enumerate(group)]
