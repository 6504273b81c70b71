"""The kernels that keep to an order, for CPUs: scans and sorts."""

from __future__ import annotations

from dnnjit.backends.cpu.axes import Accesses
from dnnjit.backends.cpu.source import Source, round_up
from dnnjit.backends.cpu.statements import Statements
from dnnjit.backends.cpu.targets import CpuTarget
from dnnjit.backends.launch import Launch
from dnnjit.ir.anchors import Kernel, Scan, Sort, extent
from dnnjit.ir.binding import Binding, bind, bind_stores
from dnnjit.ir.index import Index, Var, lookups
from dnnjit.ir.sorting import SortMemory

_TASK_POINTS = 2**14
_INSERTED = 64  # up to this many places are kept in order as the keys go by
_ROW, _COLUMN, _STEP = 1, 2, 3  # the depths of a scan's loops


def emit(kernel: Kernel, target: CpuTarget) -> Launch:
    anchor = kernel.anchor
    assert isinstance(anchor, Scan | Sort)
    return _scan(kernel, anchor, target) if isinstance(anchor, Scan) else _sort(kernel, anchor, target)


def _scan(kernel: Kernel, anchor: Scan, target: CpuTarget) -> Launch:
    """Lanes run along the steps of a running sum if memory does, and otherwise along columns with equal lengths."""
    source, accesses = Source(target, kernel.writes), Accesses.of(anchor.operands, kernel.stores)
    lanes, others = source.lanes, [axis for axis in anchor.axes if axis != anchor.step]
    looked_up = {var for lookup in lookups([anchor.length]) for var in lookup.vars}
    cols = accesses.innermost(accesses.vectorized((axis for axis in others if axis not in looked_up), lanes))
    along_steps = anchor.is_running and accesses.cost((anchor.step,), lanes) < accesses.cost(cols, lanes)
    cols = () if along_steps else cols
    rows = accesses.ordered(axis for axis in others if axis not in cols)

    lane = Var("lane", lanes, _STEP if along_steps else _COLUMN)
    row, col = Var("row", extent(rows), _ROW), Var("col", extent(cols), _COLUMN)
    step = Var("step", anchor.step.extent, _STEP)
    bindings = [
        Binding(rows, row.index, True),
        Binding(cols, col.index + lane.index, True),
        Binding((anchor.step,), step.index + lane.index * int(along_steps), True),
    ]
    statements = Statements(source, lane, {})
    statements.live, length = "live", statements.index(bindings[0].apply(anchor.length))
    term, start = statements.compute(bind(anchor.operands, bindings))
    c_type, stores = anchor.total.dtype.cpu, bind_stores(kernel.stores, bindings)
    statements.lines[_STEP].append(
        f"total = last(total) + running_sums({term});" if along_steps else f"total += {term};"
    )
    statements.hold(anchor.total, "total", _STEP)
    if anchor.is_running:
        statements.write(stores, _STEP)
    inner = statements.leave(_STEP)
    if along_steps:
        source.headers.add("running_sums.h")
        inner = [f"const Mask live = first({length} - step);", *inner]
    statements.lines[_COLUMN] += [
        f"Vec<{c_type}> total = {start};",
        f"for (i64 step = 0; step < {length}; step += {'L' if along_steps else 1}) {{",
        *inner,
        "}",
    ]
    if not anchor.is_running:
        statements.hold(anchor.total, "total", _COLUMN)
        statements.write(stores, _COLUMN)
    live = [] if along_steps else ["const Mask live = first(col_end - col);"]
    inner = ["for (i64 col = col_begin; col < col_end; col += L) {", *live, *statements.leave(_COLUMN), "}"]
    inner = [*statements.leave(_ROW), *[f"if (!{length}) continue;"] * (not anchor.is_running), *inner]
    lines = [*statements.leave(0), "for (i64 row = row_begin; row < row_end; ++row) {", *inner, "}"]
    ranges = "i64 batch, i64 row_begin, i64 row_end, i64 col_begin, i64 col_end"
    source.add_function(f"static inline void sweep(const u64* arguments, {ranges})", lines)

    steps = anchor.step.extent.hint if anchor.is_running else 1
    width = round_up(int(min(max(_TASK_POINTS // steps, 4 * lanes), extent(cols).hi)), lanes)
    height = max(1, _TASK_POINTS // (steps * min(width, extent(cols).hint)))
    blocks = {"rows": Index.of(height), "cols": width, "col_blocks": extent(cols).ceil_div(width)}
    return source.launch(
        "map",
        extent(rows).ceil_div(height) * extent(cols).ceil_div(width),
        f"scan, lanes along the {'steps' if along_steps else 'columns'}",
        rows=extent(rows),
        cols=extent(cols),
        blocks=blocks,
        transposed=(),
        twins=None,
    )


def _sort(kernel: Kernel, anchor: Sort, target: CpuTarget) -> Launch:
    keys, origins, ties, *spare = SortMemory.of(kernel)
    rows, length = extent(anchor.rows), extent(anchor.over)
    is_long, share = anchor.place.extent.hi > _INSERTED, max(1, _TASK_POINTS // 4 // length.hint)
    return Source(target, [*kernel.writes, *spare]).launch(
        "sort",
        rows.ceil_div(share),
        f"sort by {'digits' if is_long else 'insertion'}",
        rows=rows,
        share=share,
        length=length,
        kept=anchor.place.extent,
        inserted=_INSERTED,
        keys=keys,
        origins=origins,
        ties=ties,
        spare=spare if is_long else None,
    )
