"""Reading a product's rows in place, through pointers, as indirect convolution does, and prefetching results."""

from __future__ import annotations

from collections.abc import Sequence

from dnnjit.backends.cpu.source import Source
from dnnjit.backends.cpu.sweeps import Domain
from dnnjit.ir import scalar
from dnnjit.ir.anchors import Store, extent
from dnnjit.ir.binding import Binding, bind, bind_stores
from dnnjit.ir.index import Var
from dnnjit.ir.scalar import Expr


def add_row_finder(source: Source, domain: Domain, expr: Expr, segment: int, name: str = "find_row") -> None:
    """Add a function that points to a segment of a row, or to `padding`. The domain's columns are the depth."""
    places = (domain.batch, "batch", 1), (domain.rows, "row", 1), (domain.cols, "segment", segment)
    bindings = [Binding(axes, Var(own, extent(axes) // unit).index * unit, True) for axes, own, unit in places]
    (load,) = bind([expr], bindings)
    result = "padding"
    if isinstance(load, scalar.Load):
        result = f"{source.name(load.value)} + {source.index(load.offset)}"
        if load.guard:
            result = f"({' | '.join(map(source.index, load.guard))}) >= 0 ? {result} : padding"
    pointer = f"const {expr.dtype.cpu}*"
    head = f"INLINE {pointer} {name}(const u64* arguments, i64 batch, i64 row, i64 segment, {pointer} padding)"
    source.add_function(head, [f"return {result};"])


def add_result_finder(source: Source, domain: Domain, stores: Sequence[Store], least_bytes: int) -> int:
    """Add a function that lists where an epilogue will stream through memory, and give the number of places."""
    axes = {"batch": domain.batch, "row": domain.rows, "col": domain.cols}
    bound = bind_stores(stores, [Binding(own, Var(name, extent(own)).index, True) for name, own in axes.items()])
    places: list[scalar.Load | Store] = [*scalar.loads(store.expr for store in bound), *bound]
    lines = [
        f"*list++ = (const char*)({source.name(place.value)} + {source.index(place.offset)});"
        for place in places
        if place.value.nbytes.hint > least_bytes
    ]
    head = "INLINE const char** find_results(const u64* arguments, i64 batch, i64 row, i64 col, const char** list)"
    source.add_function(head, [*lines, "return list;"])
    return len(lines)
