"""Ways to reach a product's operands that several of its kernels share."""

from __future__ import annotations

from dnnjit.backends.cpu.axes import flat
from dnnjit.backends.cpu.maps import emit_map
from dnnjit.backends.cpu.source import Source
from dnnjit.backends.cpu.sweeps import Domain
from dnnjit.backends.cpu.targets import CpuTarget
from dnnjit.backends.launch import Launch, Purpose
from dnnjit.ir import scalar
from dnnjit.ir.anchors import Axes, Kernel, Map, Store, extent
from dnnjit.ir.binding import Binding, bind
from dnnjit.ir.index import Var
from dnnjit.ir.scalar import Expr
from dnnjit.ir.value import Value


def copied(expr: Expr, axes: Axes, target: CpuTarget) -> tuple[Value, Launch]:
    """A temporary that holds an expression's values in the order of `axes`."""
    value = Value.temporary(expr.dtype, [extent(axes)])
    return value, emit_map(Kernel(Map(axes), (Store(value, flat(axes), expr),)), target, Purpose.PREPARE, "pack")


def add_row_finder(source: Source, domain: Domain, expr: Expr, segment: int) -> None:
    """Add a function that points to a segment of a row, or to `padding`. The domain's columns are the depth."""
    places = (domain.batch, "batch", 1), (domain.rows, "row", 1), (domain.cols, "segment", segment)
    bindings = [Binding(axes, Var(name, extent(axes) // unit).index * unit, True) for axes, name, unit in places]
    (load,) = bind([expr], bindings)
    result = "padding"
    if isinstance(load, scalar.Load):
        result = f"{source.name(load.value)} + {source.index(load.offset)}"
        if load.guard:
            result = f"({' | '.join(map(source.index, load.guard))}) >= 0 ? {result} : padding"
    pointer = f"const {expr.dtype.cpu}*"
    head = f"INLINE {pointer} find_row(const u64* arguments, i64 batch, i64 row, i64 segment, {pointer} padding)"
    source.add_function(head, [f"return {result};"])
