"""A kernel's work while it is still growing."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from dnnjit.ir import scalar
from dnnjit.ir.anchors import Axes, Define, Stage
from dnnjit.ir.index import Index, Var
from dnnjit.ir.scalar import Expr, Read
from dnnjit.ir.value import Value


def reads(exprs: Iterable[Expr]) -> list[Read]:
    return [expr for expr in scalar.walk(exprs) if isinstance(expr, Read)]


def sources(step: Define | Stage) -> set[Value]:
    exprs = [step.expr] if isinstance(step, Define) else [x for part in step.parts for x in part.anchor.operands]
    return {read.value for read in reads(exprs)}


def _visits_once(coords: Sequence[Index], axes: Sequence[Var], value: Value) -> bool:
    """Whether `coords` reach each element of `value` at exactly one point of `axes`."""
    used = [coord.as_var for coord, dim in zip(coords, value.dims) if dim != 1]
    whole = all(var is not None and var.extent == dim for var, dim in zip(used, (d for d in value.dims if d != 1)))
    return whole and len(set(used)) == len(used) and set(used) == {axis for axis in axes if axis.extent != 1}


@dataclass(frozen=True)
class Waiting:
    """A value that is in no kernel yet: an expression, for its readers to take in or to have stored."""

    value: Value
    expr: Expr
    nodes: frozenset[int]
    reason: str


@dataclass
class Sweep:
    """The values that are computed at each point of one domain."""

    axes: Axes
    members: dict[Value, Expr] = field(default_factory=dict)
    coords: dict[Value, tuple[Index, ...]] = field(default_factory=dict)  # of members, and of whole tensors read

    def note_reads(self, exprs: Sequence[Expr]) -> None:
        for read in reads(exprs):
            if _visits_once(read.coords, self.axes, read.value):
                self.coords.setdefault(read.value, read.coords)

    def align(self, exprs: Sequence[Expr], axes: Axes) -> dict[Var, Index] | None:
        """How to rename `axes` so that `exprs` run in step with this sweep, if they can."""
        found = reads(exprs)
        links = [r for r in found if r.value in self.coords and _visits_once(r.coords, axes, r.value)]
        if not links:
            return None
        link = max(links, key=lambda read: read.value in self.members)
        renaming = {var: ours for theirs, ours in zip(link.coords, self.coords[link.value]) if (var := theirs.as_var)}
        in_step = all(
            tuple(coord.substitute(renaming) for coord in read.coords) == self.coords[read.value]
            for read in found
            if read.value in self.members
        )
        return renaming if in_step else None

    def adopt(self, exprs: Sequence[Expr], renaming: dict[Var, Index]) -> list[Expr]:
        """`exprs` over this sweep's axes, taking its members from registers."""
        renamed = scalar.substitute(exprs, renaming)
        self.note_reads(renamed)
        return scalar.rewrite(renamed, lambda x: self.members.get(x.value, x) if isinstance(x, Read) else x)


@dataclass(eq=False)
class Group:
    """Groups run in order of `position`, and read only from earlier groups, so they cannot form a cycle."""

    position: tuple[int, int]
    reason: str  # why this work is not part of an earlier group
    outputs: Sweep
    stage: Stage | None = None
    inputs: Sweep | None = None  # of a reduction
    nodes: set[int] = field(default_factory=set)
    operands: set[Value] = field(default_factory=set)
