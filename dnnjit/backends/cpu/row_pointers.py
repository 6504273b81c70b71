"""Reading a product's rows in place, through pointers, as indirect convolution does."""

from __future__ import annotations

from dnnjit.backends.cpu.source import Source
from dnnjit.backends.cpu.sweeps import Domain
from dnnjit.ir import scalar
from dnnjit.ir.anchors import extent
from dnnjit.ir.binding import Binding, bind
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
