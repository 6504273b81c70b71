"""The contract kernel for a few columns, as dot products."""

from __future__ import annotations

from dnnjit._dtypes import DataType
from dnnjit.backends.cpu.dot_schedule import Dots
from dnnjit.backends.cpu.maps import emit_packing
from dnnjit.backends.cpu.row_pointers import add_row_finder
from dnnjit.backends.cpu.source import Source
from dnnjit.backends.cpu.sweeps import Domain, add_writer
from dnnjit.backends.cpu.targets import CpuTarget
from dnnjit.backends.launch import Launch
from dnnjit.ir import scalar
from dnnjit.ir.anchors import Contract, Kernel, extent
from dnnjit.ir.binding import Binding
from dnnjit.ir.index import Var


def emit_dots(kernel: Kernel, anchor: Contract, dots: Dots, target: CpuTarget) -> list[Launch]:
    a, b = anchor.operands
    packing, weights = emit_packing(scalar.cast(b, DataType.FLOAT), anchor.batch + anchor.cols + dots.over, target)
    source = Source(target, [store.value for store in kernel.stores])
    source.converts(a.dtype)
    add_row_finder(source, Domain(anchor.batch, dots.rows, dots.over), a, dots.segment)
    segment = Var("segment", extent(dots.over) // dots.segment)
    offset = source.index(Binding(dots.over, segment.index * dots.segment, True).apply(dots.offset_in_row))
    source.add_function("INLINE i64 offset_in_row(const u64* arguments, i64 segment)", [f"return {offset};"])
    # As one long row, so that the epilogue fills its vectors wherever the results are contiguous.
    add_writer(source, "write", Domain(anchor.batch, (), dots.rows + anchor.cols), kernel.stores, DataType.FLOAT, 0)
    rows, cols = extent(dots.rows), extent(anchor.cols).const
    launch = source.launch(
        "dots",
        extent(anchor.batch) * rows.ceil_div(dots.block),
        f"{dots.height}x{cols} dot products, tasks of {dots.block} rows",
        dots=dots,
        element=a.dtype,
        sum=DataType.FLOAT,
        weights=scalar.loads([weights])[0].value,
        batches=extent(anchor.batch),
        rows=rows,
        cols=cols,
        segments=segment.extent.const,
    )
    return [packing, launch]
