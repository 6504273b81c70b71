"""Products with two results at each point, from one first operand and two second ones.

The second come from two products whose results meet, as a gated MLP's do. Or they are two parts of one matrix, where a
map reads the result in two places, as rotary embedding does. That map then becomes the epilogue.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from dnnjit._spec import Role
from dnnjit.compiler.fusion.costs import MAX_NODES
from dnnjit.compiler.fusion.kernels import Fused
from dnnjit.ir import scalar
from dnnjit.ir.anchors import Axes, Contract, Kernel, Map, Store, extent, with_results
from dnnjit.ir.binding import Binding, bind, bind_stores, flat, runs
from dnnjit.ir.index import MEMORY, Index, Var, total
from dnnjit.ir.scalar import Expr
from dnnjit.ir.value import Value


def with_twins(fused: Sequence[Fused]) -> list[Fused]:
    kernels = [kernel for work in fused for kernel in work.kernel.in_turn]
    readers = Counter(value for kernel in kernels for value in kernel.reads)
    writers = Counter(value for kernel in kernels for value in kernel.writes)
    made: list[Fused | None] = []
    products: dict[Value, int] = {}

    def is_private(value: Value) -> bool:
        return value.role is Role.VIRTUAL and readers[value] == 1

    for work in fused:
        kernel = work.kernel
        is_whole = all(writers[value] == 1 for value in kernel.writes)
        fits = _is_plain(kernel) and is_whole
        for at in dict.fromkeys(products[value] for value in kernel.reads if value in products):
            if not (first := made[at]) or len({*first.nodes, *work.nodes}) > MAX_NODES:
                continue
            merged = None
            if fits and at == len(made) - 1:
                merged = _paired(first.kernel, kernel)
            elif isinstance(kernel.anchor, Map) and all(map(is_private, first.kernel.writes)):
                merged = _as_epilogue(first.kernel, kernel)
            if merged:
                stores = (x for x in merged.stores if not (is_private(x.value) and x.value in kernel.reads))
                nodes = tuple(sorted({*first.nodes, *work.nodes}))
                made[at], work = None, Fused(replace(merged, stores=tuple(stores)), nodes, first.reason)
                break
        if is_whole and _is_plain(work.kernel):
            products |= dict.fromkeys(work.kernel.writes, len(made))
        made.append(work)
    return list(filter(None, made))


def _is_plain(kernel: Kernel) -> bool:
    """Whether it is one matrix product, with nothing out of the way."""
    anchor = kernel.anchor
    if not isinstance(anchor, Contract) or len(anchor.operands) > 2 or len(anchor.over) > 1 or kernel.statistics:
        return False
    is_masked = any(store.guard for store in kernel.stores) or any(MEMORY in index.vars for index in kernel.indices)
    return extent(anchor.batch) == 1 and not is_masked


def _are_alike(operands: Sequence[Expr]) -> bool:
    """Whether one schedule suits them all: they are loads in the same pattern, perhaps converted."""
    patterns = set()
    for operand in operands:
        *inner, load = scalar.walk([operand])[::-1]
        if not isinstance(load, scalar.Load) or load.guard or any(len(expr.args) != 1 for expr in inner):
            return False
        steps = tuple((expr.dtype, getattr(expr, "name", "")) for expr in (*inner, load))
        patterns.add((steps, load.offset - load.offset.const))
    return len(patterns) == 1


def _forwarded(stores: Sequence[Store], earlier: Sequence[Store]) -> tuple[Store, ...] | None:
    """With what `earlier` store taken from registers. None if any of it is wanted at another point."""
    at_hand = {scalar.load(store.value, store.offset): store.expr for store in earlier}
    changed, stored = with_results(stores, at_hand), {store.value for store in earlier}
    return None if any(x.value in stored for x in scalar.loads(x.expr for x in changed)) else tuple(changed)


def _paired(first: Kernel, second: Kernel) -> Kernel | None:
    ours, theirs = first.anchor, second.anchor
    assert isinstance(ours, Contract) and isinstance(theirs, Contract)
    sides = [(ours.rows, theirs.rows), (ours.cols, theirs.cols), (ours.over, theirs.over)]
    if any(extent(old) != extent(new) for old, new in sides) or ours.accumulator is not theirs.accumulator:
        return None
    bindings = [Binding(old, flat(new), True) for old, new in sides]
    a, b = bind(ours.operands, bindings)
    if a is not theirs.operands[0] or not _are_alike([b, theirs.operands[1]]):
        return None
    if not set(first.writes).isdisjoint(load.value for load in scalar.loads(theirs.operands)):
        return None
    anchor = replace(theirs, operands=(*theirs.operands, b), b_is_weights=ours.b_is_weights and theirs.b_is_weights)
    earlier = with_results(bind_stores(first.stores, bindings), {ours.results[0]: anchor.results[1]})
    later = _forwarded(second.stores, earlier)
    return Kernel(anchor, (*earlier, *later)) if later else None


def _as_epilogue(product: Kernel, reader: Kernel) -> Kernel | None:
    """The product over the map's own axes, computing just the results that each of its points reads."""
    anchor = product.anchor
    assert isinstance(anchor, Contract)
    width = extent(anchor.cols).value
    if not width or any(store.offset != flat(anchor.rows + anchor.cols) for store in product.stores):
        return None
    if any(store.guard for store in reader.stores) or any(MEMORY in index.vars for index in reader.indices):
        return None
    for axes, stores in _forms(reader, set(product.writes)):
        loads = [load for load in scalar.loads(store.expr for store in stores) if load.value in product.writes]
        shifts = sorted({load.offset.const for load in loads})
        if len(shifts) not in (1, 2) or len({load.offset - load.offset.const for load in loads}) > 1:
            continue
        steps = {axis: step for axis in axes if (step := loads[0].offset.stride(axis)) is not None and step.lo > 0}
        if len(steps) < len(axes) or (extent(anchor.axes) - extent(axes) * len(shifts)).lo < 0:
            continue
        ordered = sorted(axes, key=lambda axis: -steps[axis].hint)
        rows = tuple(axis for axis in ordered if steps[axis].multiple_of % width == 0)
        cols = tuple(axis for axis in ordered if axis not in rows)
        row, col = (total(axis.index * steps[axis] for axis in side) for side in (rows, cols))
        if row + col != loads[0].offset - loads[0].offset.const or not cols or shifts[0] < 0:
            continue
        if (col + shifts[-1]).hi >= width:
            continue
        places = [[Binding(anchor.rows, row // width, True), Binding(anchor.cols, col + by, True)] for by in shifts]
        operands = [bind(anchor.operands, bindings) for bindings in places]
        twin = replace(anchor, rows=rows, cols=cols, operands=(operands[0][0], *(b for _, b in operands)))
        earlier = [
            store
            for bindings, result in zip(places, twin.results)
            for store in with_results(bind_stores(product.stores, bindings), {anchor.results[0]: result})
        ]
        later = _forwarded(stores, earlier)
        if later and _are_alike(twin.operands[1:]) and _has_long_runs(twin, later):
            return Kernel(twin, later)
    return None


def _has_long_runs(anchor: Contract, stores: Sequence[Store]) -> bool:
    """Whether the operands and the epilogue can still move whole vectors."""
    last = anchor.cols[-1]
    is_read_well = last.extent.hint >= 8 or len(runs(anchor.cols, scalar.indices(anchor.operands[1:]))) == 1
    steps = [load.offset.stride(axis) for load in scalar.loads(anchor.operands[1:2]) for axis in (last, *anchor.over)]
    return is_read_well and 1 in steps and all(store.offset.stride(last) in (1, 2) for store in stores)


def _forms(kernel: Kernel, read: set[Value]) -> Iterator[tuple[Axes, Sequence[Store]]]:
    """A map as it is, and with two points at a time: from the two halves of an axis, or neighbours along it."""
    axes = tuple(axis for axis in kernel.anchor.axes if axis.extent != 1)
    yield axes, kernel.stores
    loads = [load for load in scalar.loads(kernel.exprs) if load.value in read]
    moving: list[Index] = [condition for load in loads for condition in load.guard]
    moving += [
        condition for expr in scalar.walk(kernel.exprs) if isinstance(expr, scalar.Where) for condition in expr.guard
    ]
    for axis in axes:
        if (length := axis.extent.value or 1) % 2 == 0 and any(axis in index.vars for index in moving):
            half = Var(axis.name, length // 2)
            for pair in ((half.index, half.index + length // 2), (half.index * 2, half.index * 2 + 1)):
                stores = [x for at in pair for x in bind_stores(kernel.stores, [Binding((axis,), at, True)])]
                yield tuple(half if each is axis else each for each in axes), stores
