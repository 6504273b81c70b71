"""The schedule for a product with too few columns to fill a vector, such as a layer that gives an image's 3 channels.

Vectors run along the depth, so each result is a dot product whose lanes are added up at the end.
"""

from __future__ import annotations

from dataclasses import dataclass

from dnnjit._dtypes import DataType
from dnnjit.backends.cpu.axes import Accesses
from dnnjit.backends.cpu.product_schedule import MAX_ROWS, TASK_COST, segment_of
from dnnjit.backends.cpu.targets import CpuTarget
from dnnjit.ir import scalar
from dnnjit.ir.anchors import Axes, Contract, Kernel, extent
from dnnjit.ir.index import Index, total

_LANE_SUM_STEPS = 4  # adding up a result's lanes takes as long as this many multiply-adds
_MAX_TASK_ROWS = 512


@dataclass(frozen=True)
class Dots:
    rows: Axes
    over: Axes
    segment: int  # contiguous elements of the depth
    offset_in_row: Index  # from a row's first element to the one at a point of the depth
    height: int  # the rows in registers
    block: int  # the rows of a task


def dots_schedule(kernel: Kernel, anchor: Contract, target: CpuTarget) -> Dots | None:
    """It takes rows where they lie, and only if that beats broadcasting them one element at a time."""
    load, lanes = anchor.operands[0], target.vector_bytes // 4
    cols, depth = extent(anchor.cols).value, extent(anchor.over).value
    if not (anchor.b_is_weights and anchor.accumulator is DataType.FLOAT and cols and depth):
        return None
    if not (isinstance(load, scalar.Load) and load.dtype.is_float and DataType.FLOAT.holds(load.dtype)):
        return None
    if any(load.offset.stride(axis) in (1, 2) for axis in anchor.rows if axis.extent != 1):
        return None  # vectors can run along the rows
    accesses = Accesses.of([load])
    over = accesses.ordered(anchor.over)
    segment, offset_in_row = segment_of(load, accesses, over, 1), _offset_in_row(load, over)
    height = min((target.registers - 2) // (cols + 1), MAX_ROWS)
    if offset_in_row is None or 2 * segment < lanes or height < 3 or extent(anchor.rows).hint < height * target.threads:
        return None
    steps = cols * (depth // segment * -(-segment // lanes) + _LANE_SUM_STEPS)
    if cols > 1 and steps > depth:
        return None
    block = -(-min(20 * TASK_COST // steps + 1, _MAX_TASK_ROWS) // height) * height
    return Dots(Accesses.of([load], kernel.stores).ordered(anchor.rows), over, segment, offset_in_row, height, block)


def _offset_in_row(load: scalar.Load, over: Axes) -> Index | None:
    """None unless it is the same for every row, and a row whose two ends lie inside the tensor does so throughout."""
    for condition in load.guard:
        axes = [axis for axis in over if axis in condition.vars]
        if len(axes) > 1 or any(condition.stride(axis) is None for axis in axes):
            return None
    steps = {axis: step for axis in over if (step := load.offset.stride(axis)) is not None and not step.vars}
    return total(axis.index * step for axis, step in steps.items()) if len(steps) == len(over) else None
