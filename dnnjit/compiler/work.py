"""How much a launch computes and how much of each array it touches, as formulas in the run-time sizes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence

from dnnjit._dtypes import DataType
from dnnjit.backends.launch import Launch, Pointer, Purpose
from dnnjit.compiler.recipe import Work, formula
from dnnjit.ir import scalar
from dnnjit.ir.anchors import Attend, Contract, Kernel, Rows, extent
from dnnjit.ir.index import ZERO, Index, Lookup, Var, total
from dnnjit.ir.value import Value

_NO_ARITHMETIC = ("cast", "bit_cast", "select")


def work_of(kernels: Sequence[Kernel], launches: Sequence[Launch]) -> list[Work]:
    """One for each launch of some siblings. A kernel's arithmetic goes to the first main one that does its work."""
    pointers = [{x.value for x in launch.arguments if isinstance(x, Pointer)} for launch in launches]
    amounts = [ZERO] * len(launches)
    touched: dict[Value, Index] = {}
    for kernel in kernels:
        dtype, flops = _arithmetic(kernel)
        touched |= _touched(kernel)
        for case in {launch.case for launch in launches} if _is_known(flops) else ():
            mains = [at for at, x in enumerate(launches) if x.purpose is Purpose.MAIN and x.case == case]
            stored = [at for at in mains if len(kernels) > 1 and not pointers[at].isdisjoint(kernel.writes)]
            for at in (stored or mains)[:1]:
                amounts[at] += flops
    return [
        Work(
            dtype.value,
            formula(amount),
            [
                [at, formula(touched[x.value])]
                for at, x in enumerate(launch.arguments)
                if isinstance(x, Pointer) and x.value in touched
            ],
        )
        for launch, amount in zip(launches, amounts)
    ]


def _is_known(index: Index) -> bool:
    return not any(isinstance(atom, Var | Lookup) for atom in index.atoms())


def _operations(exprs: Iterable[scalar.Expr]) -> set[scalar.Op]:
    found = (x for x in scalar.walk(exprs) if isinstance(x, scalar.Op))
    return {x for x in found if x.dtype.is_float and x.name not in _NO_ARITHMETIC}


def _arithmetic(kernel: Kernel) -> tuple[DataType, Index]:
    """Of a kernel with matrix products, those alone, as is the custom. Of another, one for each operation on floats."""
    anchor = kernel.anchor
    if isinstance(anchor, Contract):
        return anchor.operands[0].dtype, extent(anchor.axes + anchor.over) * 2 * len(anchor.results)
    if isinstance(anchor, Attend):
        depth = total(axis.extent for axis in (*anchor.depths, *[anchor.col] * len(anchor.values)))
        return anchor.values[0].dtype, extent(anchor.batch + anchor.rows + anchor.over) * depth * 2
    over = (anchor.column,) if isinstance(anchor, Rows) else getattr(anchor, "over", ())
    merged = [*anchor.operands, *(kernel.statistics.anchor.operands if kernel.statistics else ())]
    inner = _operations([*merged, *(store.expr for store in kernel.input_stores)])
    outer = _operations(store.expr for store in kernel.stores) - inner
    merges = sum(x.dtype.is_float for x in merged) if over else 0
    is_double = any(x.dtype is DataType.DOUBLE for x in scalar.walk(kernel.exprs))
    flops = extent(anchor.axes) * (extent(over) * (len(inner) + merges) + len(outer))
    return DataType.DOUBLE if is_double else DataType.FLOAT, flops


def _touched(kernel: Kernel) -> dict[Value, Index]:
    """For the values that it may reach only a part of, as a slice or an embedding does, the most bytes that it can."""
    offsets: defaultdict[Value, set[Index]] = defaultdict(set)
    for each in kernel.in_turn:
        loads = (x for x in scalar.walk(each.exprs) if isinstance(x, scalar.Load))
        for value, offset in (*((x.value, x.offset) for x in loads), *((x.value, x.offset) for x in each.stores)):
            offsets[value].add(offset)
        for store in each.input_stores:
            offsets[store.value].add(store.offset)
    touched = {}
    for value, places in offsets.items():
        points = ZERO
        for offset in places:
            points += extent(list({atom for atom in offset.atoms() if isinstance(atom, Var)}))
        if _is_known(points) and ((spare := (value.count - points).value) is None or spare > 0):
            touched[value] = points * value.dtype.itemsize
    return touched
