"""The scatter kernel for CPUs. One task takes in order all the points that can meet, so nothing need be sorted."""

from __future__ import annotations

from typing import Any

from dnnjit.backends.cpu.axes import Accesses
from dnnjit.backends.cpu.source import Source, round_up
from dnnjit.backends.cpu.sweeps import Domain, add_sweep
from dnnjit.backends.cpu.targets import CpuTarget
from dnnjit.backends.launch import Launch
from dnnjit.ir.anchors import Kernel, Scatter, extent, with_results
from dnnjit.ir.index import ONE

_TASK_POINTS = 2**14
_LEAST_COLUMNS = 128  # of a task, so that it uses whole cache lines of each row


def emit_scatter(kernel: Kernel, target: CpuTarget) -> Launch | None:
    """None if sums cannot gather in the result itself, because they are rounded or have an epilogue."""
    anchor = kernel.anchor
    assert isinstance(anchor, Scatter)
    source, (new, *old) = Source(target, kernel.writes), anchor.operands
    if old and any(store.expr is not anchor.total for store in kernel.stores):
        return None
    source.summed.update(kernel.writes if old else ())
    stores, lanes = with_results(kernel.stores, {anchor.total: new}), source.lanes
    accesses, along = Accesses.of(stores=stores), tuple(axis for axis in anchor.along if axis.extent != 1)
    others = accesses.ordered(axis for axis in anchor.axes if axis not in along)
    cols = accesses.innermost(accesses.vectorized((axis for axis in others if axis not in anchor.key.vars), lanes))
    steps = extent(along)
    always_meet = any(along[-1] not in store.offset.vars for store in stores)  # so lanes would add to one old value
    if always_meet or accesses.cost(cols, lanes) < accesses.cost(along, lanes):
        width = round_up(max(_TASK_POINTS // steps.hint, _LEAST_COLUMNS), lanes)
        domain = Domain((), (*(axis for axis in others if axis not in cols), *along), cols, width)
        height = steps * max(1, _TASK_POINTS // (steps.hint * min(width, extent(cols).hint)))
        blocks: dict[str, Any] = {"rows": height, "cols": width, "col_blocks": extent(cols).ceil_div(width)}
    else:
        domain, height = Domain((), others, along, lanes), ONE * max(1, _TASK_POINTS // steps.hint)
        blocks = {"rows": height, "cols": source.index(steps), "col_blocks": ONE}
    add_sweep(source, "sweep", domain, stores)
    return source.launch(
        "map",
        (extent(domain.rows) + height - 1) // height * blocks["col_blocks"],
        f"scatter in order, lanes along the {'indices' if domain.cols == along else 'columns'}",
        rows=extent(domain.rows),
        cols=extent(domain.cols),
        blocks=blocks,
        transposed=(),
        twins=None,
    )
