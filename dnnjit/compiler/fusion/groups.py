"""A kernel's work while it is still growing."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from dnnjit._spec import Role
from dnnjit.ir import scalar
from dnnjit.ir.anchors import Axes, Define, Stage
from dnnjit.ir.index import ONE, ZERO, Index, Var, lookups
from dnnjit.ir.scalar import Expr, Read
from dnnjit.ir.value import Value


def reads(exprs: Iterable[Expr]) -> list[Read]:
    return [expr for expr in scalar.walk(exprs) if isinstance(expr, Read)]


def sources(step: Define | Stage) -> set[Value]:
    exprs = [step.expr] if isinstance(step, Define) else [x for part in step.parts for x in part.anchor.operands]
    return used_by(exprs) | {lookup.source for lookup in lookups(step.places if isinstance(step, Stage) else ())}


def looked_up(exprs: Sequence[Expr]) -> set[Value]:
    """The tensors of indices. They are read from memory, so an earlier kernel must have stored them."""
    return {lookup.source for lookup in lookups(scalar.indices(exprs))}


def used_by(exprs: Sequence[Expr]) -> set[Value]:
    """Those that are read, and those that indices are looked up in."""
    return {*(read.value for read in reads(exprs)), *looked_up(exprs)}


def aliased(step: Define | Stage) -> Value | None:
    """The value whose very memory a step's result would be a copy of, as after most reshapes and transposes."""
    if not (isinstance(step, Define) and isinstance(read := step.expr, Read)) or step.value.role is Role.OUTPUT:
        return None
    view, source = step.value, read.value
    return source if view.count == source.count and view.offset(view.coords) == source.offset(read.coords) else None


def _digits(coord: Index, dim: Index) -> list[Var] | None:
    """The variables, the fastest first, that count `coord` through `dim` as a number's digits do."""
    if (var := coord.as_var) and var.extent == dim:
        return [var]
    digits: list[Var] = []
    counted, step = ZERO, ONE
    while var := next((var for var in coord.vars.difference(digits) if coord.stride(var) == step), None):
        digits.append(var)
        counted, step = counted + var.index * step, step * var.extent
    return digits if (counted, step) == (coord, dim) else None


def _visits_once(read: Read, axes: Sequence[Var], may_split: bool = False) -> bool:
    """Whether it reaches each element at exactly one point of `axes`.

    With `may_split`, several of them may share an axis of the value. That is never its innermost in memory, where a
    division would break up wide accesses.
    """
    used: list[Var] = []
    long_axes = [axis for axis in read.value.order if read.value.dims[axis] != 1]
    for axis in long_axes:
        digits = _digits(read.coords[axis], read.value.dims[axis])
        if digits is None or (len(digits) > 1 and not (may_split and axis != long_axes[-1])):
            return False
        used += digits
    return len(set(used)) == len(used) and set(used) == {axis for axis in axes if axis.extent != 1}


@dataclass(frozen=True)
class Waiting:
    """A value that is in no kernel yet: an expression, for its readers to take in or to have stored."""

    value: Value
    expr: Expr
    nodes: frozenset[int]
    reason: str
    is_alias: bool = False  # of a value that was waiting too. Readers judge that one, so that it is stored only once


@dataclass
class Sweep:
    """The values that are computed at each point of one domain."""

    axes: Axes
    members: dict[Value, Expr] = field(default_factory=dict)
    coords: dict[Value, tuple[Index, ...]] = field(default_factory=dict)  # of members, and of whole tensors read

    def note_reads(self, exprs: Sequence[Expr]) -> None:
        for read in reads(exprs):
            if _visits_once(read, self.axes):
                self.coords.setdefault(read.value, read.coords)

    def align(self, exprs: Sequence[Expr], axes: Axes, may_split: bool = False) -> dict[Var, Index] | None:
        """How to rename `axes` so that `exprs` run in step with this sweep, if they can.

        With `may_split`, some may become quotients and remainders, as after a reshape of [B * T, C] to [B, T, C].
        """
        found = reads(exprs)
        links = [
            r for r in found if r.value in self.coords and _visits_once(r, axes, may_split and r.value in self.members)
        ]
        if not links:
            return None
        link = max(links, key=lambda read: read.value in self.members)
        renaming = {}
        for theirs, ours, dim in zip(link.coords, self.coords[link.value], link.value.dims):
            for var in (digits := _digits(theirs, dim) or []):
                renaming[var], ours = (ours if var is digits[-1] else ours % var.extent), ours // var.extent
        if not may_split and not all(coord.as_var for coord in renaming.values()):
            return None
        in_step = all(
            tuple(coord.substitute(renaming).recombined() for coord in read.coords) == self.coords[read.value]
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
