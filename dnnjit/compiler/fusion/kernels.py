"""Turn finished groups into kernels: decide what is stored, and replace coordinates with offsets."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace

from dnnjit._spec import Role
from dnnjit.compiler.fusion.groups import Group, Sweep, looked_up, reads
from dnnjit.ir import index, scalar
from dnnjit.ir.anchors import Contract, Kernel, Map, Part, Reduce, Store
from dnnjit.ir.index import Guard, Index, Var
from dnnjit.ir.scalar import Expr, Read, Where
from dnnjit.ir.value import Value


@dataclass(frozen=True)
class Fused:
    kernel: Kernel
    nodes: tuple[int, ...]
    reason: str
    is_sibling: bool = False  # of the one before it, with which it can share a launch


def to_kernels(groups: Sequence[Group]) -> list[Fused]:
    needed: set[Value] = set()
    fused, pending = [], list(groups)
    while pending:
        group = pending.pop()
        statistics, nodes = None, group.nodes
        if pending and (part := _along_rows(group, pending[-1])):
            statistics = _kernel(group, part, needed)
            if statistics.stores and not statistics.input_stores:
                needed.update(statistics.reads)
                group = pending.pop()
                nodes = nodes | group.nodes
            else:
                statistics = None
        parts = group.stage.parts if group.stage else (Part(Map(group.outputs.axes), _coords(group.outputs)),)
        kernels = [replace(_kernel(group, part, needed), statistics=statistics) for part in parts]
        for kernel in reversed(kernels):
            if kernel.writes:
                needed.update(kernel.reads)
                fused.append(Fused(kernel, tuple(sorted(nodes)), group.reason))
    return fused[::-1]


def _along_rows(group: Group, earlier: Group) -> Part | None:
    """A reduction over the axes of the product before it, if it reads that product's results and merges their rows."""
    if not (group.stage and earlier.stage and len(group.stage.parts) == len(earlier.stage.parts) == 1):
        return None
    (part,), (source,) = group.stage.parts, earlier.stage.parts
    reduction, product = part.anchor, source.anchor
    if not (isinstance(reduction, Reduce) and isinstance(product, Contract)) or source.guard:
        return None
    renaming = earlier.outputs.align(reduction.operands, reduction.axes + reduction.over)
    if renaming is None or not any(read.value in earlier.outputs.members for read in reads(reduction.operands)):
        return None
    if looked_up([*reduction.operands, *group.outputs.members.values()]):
        return None
    placement = dict(zip(earlier.outputs.axes, source.coords))
    moved = {axis: coord.substitute(placement) for axis, coord in renaming.items()}
    merged = {moved[axis].as_var for axis in reduction.over if axis.extent != 1}
    if not merged or merged != {axis for axis in product.rows if axis.extent != 1}:
        return None
    operands = tuple(scalar.substitute(reduction.operands, moved))
    anchor = Reduce(product.batch + product.cols, product.rows, reduction.combiner, operands)
    return Part(anchor, tuple(coord.substitute(moved) for coord in part.coords))


def _coords(sweep: Sweep) -> tuple[Index, ...]:
    return tuple(axis.index for axis in sweep.axes)


def _kernel(group: Group, part: Part, needed: set[Value]) -> Kernel:
    anchor = replace(part.anchor, operands=tuple(_to_loads(x, ()) for x in part.anchor.operands))
    results = dict(zip(group.stage.results, anchor.results)) if group.stage else {}

    def stores(sweep: Sweep, placement: dict[Var, Index], guard: Guard) -> tuple[Store, ...]:
        made = []
        for value, expr in sweep.members.items():
            if value.role is Role.OUTPUT or value in needed:
                (expr,) = scalar.substitute([expr], placement)
                (expr,) = scalar.rewrite([expr], lambda x: results.get(x.value, x) if isinstance(x, Read) else x)
                own = sweep.coords[value]
                coords = [coord.substitute(placement) for coord in own]
                # A value that lacks an axis is stored at the first point along it.
                once = (-x.index.substitute(placement) for x in sweep.axes if all(x not in at.vars for at in own))
                conditions = index.guard([*guard, *once, *value.guard(coords)])
                expr = scalar.cast(_to_loads(expr, guard), value.storage)
                made.append(Store(value, value.offset(coords), expr, conditions))
        return tuple(made)

    epilogue = stores(group.outputs, dict(zip(group.outputs.axes, part.coords)), part.guard)
    input_stores = stores(group.inputs, {}, ()) if group.inputs else ()
    return Kernel(Map(anchor.axes) if isinstance(anchor, Map) else anchor, epilogue, input_stores)


def _to_loads(root: Expr, conditions: Guard) -> Expr:
    """Make each read a load that is guarded by those enclosing conditions that keep it in bounds."""

    @functools.cache
    def lowered(expr: Expr, conditions: Guard) -> Expr:
        if not reads([expr]):
            return expr
        # Conditions flow down, while rewriting goes up: so each Where is done whole, from its original.
        done: dict[Expr, Expr] = {}
        for node in _outside_wheres(expr):
            if isinstance(node, Where):
                inside, outside = lowered(node.args[0], conditions + node.guard), lowered(node.args[1], conditions)
                done[node] = scalar.where(node.guard, inside, outside)
            elif isinstance(node, Read):
                offset = node.value.offset(node.coords)
                relevant = [c for c in conditions if not c.vars or not c.vars.isdisjoint(offset.vars)]
                relevant += node.value.guard(node.coords)
                done[node] = scalar.cast(scalar.load(node.value, offset, relevant), node.dtype)
            elif isinstance(node, scalar.Op):
                done[node] = scalar.Op(node.dtype, tuple(done[arg] for arg in node.args), node.name)
            else:
                done[node] = node
        return done[expr]

    return lowered(root, conditions)


def _outside_wheres(root: Expr) -> list[Expr]:
    ordered = scalar.walk([root])
    reached = {root}
    for node in reversed(ordered):
        if node in reached and not isinstance(node, Where):
            reached.update(node.args)
    return [node for node in ordered if node in reached]
