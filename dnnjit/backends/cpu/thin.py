"""The contract kernel for a few rows, which takes as long as reading the other operand, and so reads it where it lies.

Where that matrix is contiguous along the depth, each result is a dot product. Where it is contiguous along its columns,
a few of its lines at a time are added to sums that stay in the cache.
"""

from __future__ import annotations

from dataclasses import dataclass

from dnnjit._dtypes import DataType
from dnnjit.backends.choice import Choice
from dnnjit.backends.cpu.axes import Accesses
from dnnjit.backends.cpu.decoding import Decoder
from dnnjit.backends.cpu.product_schedule import element_type, group_rows, parallel_cost
from dnnjit.backends.cpu.source import Source, round_up
from dnnjit.backends.cpu.sweeps import Domain, add_reader, add_writer
from dnnjit.backends.cpu.targets import CpuTarget
from dnnjit.backends.launch import Launch
from dnnjit.ir import scalar
from dnnjit.ir.anchors import Axes, Contract, Kernel, extent
from dnnjit.ir.binding import Binding, bind
from dnnjit.ir.index import ONE, ZERO, Index, Var
from dnnjit.ir.quantised import Parts, is_quantised
from dnnjit.ir.scalar import Expr, Load

FLOAT = DataType.FLOAT
_TASK_ROWS = 16
_MOST_BESIDE_PANELS = 3  # rows, where prepared panels would hold the same bytes
_MOST_DECODINGS = 6  # of each weight, once for each tile of rows, beyond which it is better to decode it into a panel
_LARGE = 2**16  # elements of weights, from which a run-time number of rows is worth a second kernel
_DOT_TASK_BYTES = 2**17
_SUM_BYTES = 2**12  # of a task, so that they stay in the L1 cache


@dataclass(frozen=True)
class Thin:
    few: Expr
    matrices: tuple[Load, ...]
    rows: Axes
    cols: Axes
    depth: Var
    along_depth: bool
    is_used: Index  # 1, or 0 at the run-time sizes where the rows are too many
    most: int  # rows of a group that it takes
    decoder: Decoder | None = None  # in the place of matrices


def _plain_load(expr: Expr) -> Load | None:
    while isinstance(expr, scalar.Op) and expr.name == "convert" and expr.dtype is FLOAT:
        expr = expr.args[0]
    is_plain = isinstance(expr, Load) and not expr.guard and FLOAT.holds(expr.dtype)
    return expr if isinstance(expr, Load) and is_plain else None


def _most_rows(anchor: Contract, matrix: Load, along_depth: bool, target: CpuTarget, choice: Choice) -> int:
    """Beyond a few rows arithmetic takes longer than memory does, and packed panels are better at that."""
    if element_type(anchor, target, choice) is not FLOAT:
        return _TASK_ROWS // 2
    if (
        anchor.b_is_weights and not choice.weights_vary
    ):  # panels hold float32, which is twice the bytes of a narrow type
        return _MOST_BESIDE_PANELS if matrix.dtype is FLOAT else _TASK_ROWS
    return 3 * _TASK_ROWS if along_depth else _TASK_ROWS


def _decoded_rows(target: CpuTarget) -> int:
    return target.registers // 8


def thin_schedule(kernel: Kernel, anchor: Contract, target: CpuTarget, choice: Choice) -> Thin | None:
    if anchor.accumulator is not FLOAT or len(anchor.over) > 1 or choice.split_k > 1:
        return None
    (depth,), (few, *others), lanes = anchor.over, anchor.operands, target.vector_bytes // 4
    rows, cols = anchor.rows, anchor.cols
    if len(others) == 1 and extent(cols).hi <= _TASK_ROWS < extent(rows).hi and not anchor.b_is_weights:
        rows, cols, few, others = cols, rows, others[0], [few]
    # With 16 lanes, the scale is in the table that decodes.
    decoder = Decoder.of(others[0], anchor.over, lanes if lanes < 16 else 0) if len(others) == 1 else None
    matrices = (decoder.main,) if decoder else tuple(filter(None, map(_plain_load, others)))
    if len(matrices) < len(others) or len({load.dtype for load in matrices}) > 1 or depth.extent.value is None:
        return None
    accesses = Accesses.of(matrices)
    cols = accesses.ordered(cols)
    steps = {ONE if decoder else load.offset.stride(depth) for load in matrices}
    is_along_cols = len(accesses.runs(cols)) == 1 and all(load.offset.stride(cols[-1]) == 1 for load in matrices)
    if steps == {ONE}:
        fills_vectors = depth.extent.const >= 4 * lanes and extent(cols).hint >= 4
    else:
        fills_vectors = is_along_cols and len(steps) == 1 and None not in steps and extent(cols).hint >= 4 * lanes
    count, most = extent(rows), _most_rows(anchor, matrices[0], steps == {ONE}, target, choice)
    most = _MOST_DECODINGS * _decoded_rows(target) if decoder else most
    is_worth_two = anchor.is_linear and (extent(cols) * depth.extent).lo >= _LARGE and most > _MOST_BESIDE_PANELS
    if not fills_vectors or (count.lo > most and not anchor.groups) or (count.hi > most and not is_worth_two):
        return None
    rows, is_used = Accesses.of([few], kernel.stores).ordered(rows), ONE // count.ceil_div(most)
    return Thin(few, matrices, rows, cols, depth, steps == {ONE}, is_used, most, decoder)


def _add_matrix_finder(source: Source, thin: Thin, batch: Axes) -> None:
    bindings = [
        Binding(axes, Var(name, extent(axes)).index, True) for name, axes in (("batch", batch), ("col", thin.cols))
    ]
    starts = scalar.loads(bind(scalar.substitute(thin.matrices, {thin.depth: ZERO}), bindings))
    places = [f"{source.name(load.value)} + {source.index(load.offset)}" for load in starts]
    choices = "".join(f"matrix == {at} ? {place} : " for at, place in enumerate(places[:-1]))
    head = f"INLINE const {starts[0].dtype.cpu}* find_col(const u64* arguments, i64 matrix, i64 batch, i64 col)"
    source.add_function(head, [f"return {choices}{places[-1]};"])


def _task_cols(thin: Thin, height: int, products: int, unit: int, target: CpuTarget) -> int:
    """No sum's order depends on it, so it may follow the number of threads."""
    cols, nbytes = extent(thin.cols).hint, thin.depth.extent.const * thin.matrices[0].dtype.itemsize
    if thin.decoder:
        nbytes, most = nbytes // thin.decoder.codes, 256
    elif thin.along_depth:  # each task reads the rows anew, which must cost little beside its columns
        most = min(max(_DOT_TASK_BYTES // nbytes, 8 * height), 1024)
    else:  # the longer the pieces of each line, the better memory serves them
        most = max(_SUM_BYTES // (4 * height), 256)
    fewest = -(-cols // most)
    widths = {round_up(-(-cols // count), unit) for count in range(fewest, fewest + target.threads)}
    cycles = nbytes * len(thin.matrices) / 4
    return min(sorted(widths), key=lambda n: parallel_cost(products * -(-cols // n), n * cycles, target.threads))


def emit_thin(kernel: Kernel, anchor: Contract, thin: Thin, target: CpuTarget) -> Launch:
    source, rows, cols, element = Source(target, kernel.writes), extent(thin.rows), extent(thin.cols), thin.matrices[0]
    lanes, depth = source.lanes, thin.depth.extent.const
    source.converts(element.dtype)
    if anchor.groups and rows.hi > thin.most:
        rows = Index.of(thin.most)
    height = _TASK_ROWS if rows.value is None else -(-rows.const // -(-rows.const // _TASK_ROWS))
    row_blocks = rows.ceil_div(height)
    in_registers = (target.registers - 4) // (4 if thin.along_depth else 2)
    in_registers = _decoded_rows(target) if thin.decoder else in_registers
    in_registers = min(in_registers, 6 if thin.along_depth else 8, height)
    if row_blocks == 1 and not anchor.groups:  # as equal as can be, which takes at most two heights
        tiles = -(-height // in_registers)
        heights = sorted({-(-height // tiles), height // tiles})
    else:
        heights = list(range(1, in_registers + 1))
    width = _task_cols(thin, height, anchor.typical[0], 2 * lanes, target)
    padded = round_up(depth, thin.decoder.step(lanes) if thin.decoder else lanes)
    depth_pitch = (padded // lanes | 1) * lanes  # an odd number of vectors, so that rows share no set of the cache
    pitch = width + lanes

    add_reader(
        source,
        "read_rows",
        Domain(anchor.batch, thin.rows, (thin.depth,), lanes),
        Parts.of(thin.few).whole if is_quantised(thin.few) else scalar.cast(thin.few, FLOAT),
        depth_pitch,
    )
    decoding = thin.decoder.add_to(source, anchor.batch, thin.cols, 4) if thin.decoder else {}
    if not thin.decoder:
        _add_matrix_finder(source, thin, anchor.batch)
    domain = Domain(anchor.batch, thin.rows, thin.cols, width)
    add_writer(source, "write", domain, kernel.stores, FLOAT, pitch, len(thin.matrices))
    return source.launch(
        "thin",
        extent(anchor.batch) * row_blocks * cols.ceil_div(width),
        f"few rows, lanes along the {'depth' if thin.along_depth else 'columns'}, tasks of {height}x{width}"
        + (", decoding" + " bare codes" * bool(thin.decoder.terms) if thin.decoder else ""),
        **decoding,
        group_rows=group_rows(anchor),
        thin=thin,
        element=element.dtype,
        sum=FLOAT,
        step=element.offset.stride(thin.depth),
        rows=rows,
        cols=cols,
        depth=depth,
        height=height,
        heights=heights,
        width=width,
        pitch=pitch,
        depth_pitch=depth_pitch,
        row_blocks=row_blocks,
        col_blocks=cols.ceil_div(width),
    )
