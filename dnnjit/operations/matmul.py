"""Batched matrix multiplication."""

from __future__ import annotations

from dnnjit._dtypes import DataType
from dnnjit.ir.anchors import Contract
from dnnjit.ir.index import Var
from dnnjit.operations.base import Dims, Links, Lowering, Operation, Shapes, broadcast

_NARROW = {DataType.FLOAT: (DataType.HALF, DataType.BFLOAT16), DataType.INT32: (DataType.INT8,)}


def operand_type(node: Lowering) -> DataType:
    """The type in which a product's operands are held: their own where matrix instructions take it as it is."""
    a, b = node.inputs
    return a.dtype if a.dtype is b.dtype and a.dtype in _NARROW.get(node.compute, ()) else node.compute


def _shape(node: Shapes) -> list[Dims]:
    a, b = node.inputs
    if min(len(a), len(b)) < 2 or a[-1] != b[-2]:
        node.fail(f"{node.show(0)} and {node.show(1)} must be [..., M, K] and [..., K, N]")
    if (batch := broadcast(a[:-2], b[:-2])) is None:
        node.fail(f"the batch dimensions of {node.show(0)} and {node.show(1)} do not broadcast")
    return [(*batch, a[-2], b[-1])]


def _lower(node: Lowering) -> None:
    (a, b), (c,) = node.inputs, node.outputs
    *leading, row, col = c.axes
    depth, dtype = Var("k", a.dims[-1]), operand_type(node)
    operands = (
        node.read(a, [*c.coords[:-1], depth.index], dtype),
        node.read(b, [*c.coords[:-2], depth.index, col.index], dtype),
    )
    # A batch axis along which one operand repeats just makes the other taller or wider.
    in_a, in_b = ({axis for axis, dim in zip(leading[::-1], x.dims[-3::-1]) if dim != 1} for x in (a, b))
    batch, rows, cols = (tuple(x for x in leading if x in side) for side in (in_a & in_b, in_a - in_b, in_b - in_a))
    anchor = Contract(batch, (*rows, row), (*cols, col), (depth,), operands, node.compute, b_is_weights=not in_b)
    node.copy(c, *node.anchor(c, anchor, c.coords))


def _link(links: Links) -> None:
    (a, b), (c,) = links.inputs, links.outputs
    links.broadcast([a, b, c], skip_last=2)
    links.same((a, -2), (c, -2))
    links.free(c, -2)
    links.fix(a, [-1])
    links.fix(b, [-2, -1])
    links.fix(c, [-1])


OPERATIONS = {"matmul": Operation(_shape, _lower, _link, is_matrix_product=True)}
