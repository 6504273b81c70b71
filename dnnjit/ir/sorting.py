"""The memory of a sort, and a scatter as kernels that need keep no order."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from dnnjit._dtypes import DataType
from dnnjit.ir import rewrites, scalar
from dnnjit.ir.anchors import Kernel, Map, Scan, Scatter, Sort, Store, extent, with_exprs, with_results
from dnnjit.ir.binding import Binding, bind, bind_stores, flat
from dnnjit.ir.index import Index, Var, guard
from dnnjit.ir.scalar import Expr
from dnnjit.ir.value import Value


class SortMemory(NamedTuple):
    keys: Value
    origins: Value
    ties: Value | None
    spare_keys: Value  # these two have room for every row twice
    spare_origins: Value

    @staticmethod
    def of(kernel: Kernel) -> SortMemory:
        anchor = kernel.anchor
        assert isinstance(anchor, Sort)
        (keys,), stored = anchor.operands, {store.expr: store.value for store in kernel.stores}
        assert isinstance(keys, scalar.Load) and keys.offset == flat(anchor.rows + anchor.over)
        origin, ties = anchor.results
        spare = (Value.temporary(x.dtype, [keys.value.count * 2]) for x in (keys, origin))
        return SortMemory(keys.value, stored[origin], stored.get(ties), *spare)


def in_sorted_order(kernel: Kernel) -> list[Kernel]:
    """A scatter's points are sorted by where they land, and the last of those that meet does the work of all."""
    anchor = kernel.anchor
    assert isinstance(anchor, Scatter)
    count, others = extent(anchor.along), tuple(axis for axis in anchor.axes if axis not in anchor.along)
    rows, slot = tuple(axis for axis in others if axis in anchor.key.vars), Var("slot", count)
    key = scalar.index_value(anchor.key, DataType.INT32 if anchor.key.hi < 2**31 else DataType.INT64)
    keying, keys = rewrites.pack(key, rows + anchor.along)
    sort = Sort(rows, Var("place", count), anchor.along, (keys,))
    origins, ties = (Value.temporary(DataType.INT32, [axis.extent for axis in sort.axes]) for _ in sort.results)
    sorting = Kernel(sort, tuple(Store(x, flat(sort.axes), result) for x, result in zip((origins, ties), sort.results)))

    row = [axis.index for axis in rows]
    length = ties.subscript([*row, slot.index], count + 1).index

    def point(place: Index) -> list[Binding]:
        return [Binding(anchor.along, origins.subscript([*row, place], count).index)]

    def if_last(exprs: Sequence[Expr]) -> list[Expr]:
        """In place, no other thread may even read the element."""
        return scalar.rewrite(
            exprs, lambda x: scalar.load(x.value, x.offset, (*x.guard, length - 1)) if isinstance(x, scalar.Load) else x
        )

    last, (new, *old), axes = point(slot.index), anchor.operands, (*others, slot)
    stores = bind_stores(kernel.stores if old else with_results(kernel.stores, {anchor.total: new}), last)
    stores = tuple(Store(x.value, x.offset, x.expr, guard([*x.guard, length - 1])) for x in with_exprs(stores, if_last))
    if not old:
        return [keying, sorting, Kernel(Map(axes), stores)]
    step = Var("step", count)
    operands = (*bind([new], point(slot.index - length + 1 + step.index)), *if_last(bind(old, last)))
    return [keying, sorting, Kernel(Scan(axes, step, length, operands, anchor.dtype), stores)]
