"""Sums of the first weight along the rows, which a task adds to its share of the workspace as it goes."""

from __future__ import annotations

from dnnjit.backends.cpu.attention.matrices import Matrix, odd_pitch
from dnnjit.backends.cpu.attention.schedule import Schedule
from dnnjit.backends.cpu.source import Source, round_up
from dnnjit.backends.cpu.sweeps import Domain
from dnnjit.ir import scalar
from dnnjit.ir.anchors import Attend, Kernel, Reduce
from dnnjit.ir.binding import flat
from dnnjit.ir.index import Index, Var
from dnnjit.ir.rewrites import Partials
from dnnjit.ir.value import packed_strides


class Across:
    """`kernel` is written over its host's variables, with the rows and the keys changing places."""

    def __init__(self, source: Source, kernel: Kernel, plan: Schedule) -> None:
        anchor = kernel.anchor
        assert isinstance(anchor, Attend)
        width, height = anchor.col.extent.const, plan.tile * plan.tiles
        domain, value = Domain(plan.batch, plan.rows, (anchor.col,)), scalar.cast(anchor.values[0], scalar.FLOAT)
        self.values = Matrix("across", domain, value, height, width, odd_pitch(width, source.lanes))
        self.pitch = odd_pitch(height, source.lanes)  # of the weights of all a task's tiles

        share, cols = Var("share", plan.shares), round_up(width, source.lanes)
        lines = (*anchor.batch, share, *anchor.rows)
        dims = (*(axis.extent for axis in lines), Index.of(cols))
        self.partials = Partials(scalar.FLOAT, dims, packed_strides(dims, range(len(dims))))
        source.written.add(self.partials)
        partial = scalar.load(self.partials, flat(lines) * cols + anchor.col.index)
        self.finishing = Kernel(Reduce(anchor.axes, (share,), anchor.combiner, (partial,)), kernel.stores)
