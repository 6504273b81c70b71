"""Batched matrix multiplication."""

from __future__ import annotations

import math
from typing import Any, Unpack

from dnnjit._dtypes import DataType
from dnnjit.ir.anchors import Contract
from dnnjit.ir.index import Var
from dnnjit.operations.entry import Backward, Entries, Operation, Options, T
from dnnjit.operations.json_form import JsonForm
from dnnjit.operations.lowering import Lowering
from dnnjit.operations.shapes import Dims, Shapes

_NARROW = {DataType.FLOAT: (DataType.HALF, DataType.BFLOAT16), DataType.INT32: (DataType.INT8,)}


def operand_type(node: Lowering) -> DataType:
    """The type in which a product's operands are held: their own where matrix instructions take it as it is."""
    a, b = node.inputs[:2]
    return a.dtype if a.dtype is b.dtype and a.dtype in _NARROW.get(node.compute, ()) else node.compute


def _shape(node: Shapes) -> list[Dims]:
    a, b = node.inputs
    if min(len(a), len(b)) < 2 or not node.same(a[-1:], b[-2:-1]):
        node.fail(f"{node.show(0)} and {node.show(1)} must be [..., M, K] and [..., K, N]")
    if (batch := node.broadcast(a[:-2], b[:-2])) is None:
        node.fail(f"the batch dimensions of {node.show(0)} and {node.show(1)} do not broadcast")
    # The size that counts features is constant. In attention that is written out, the other two count tokens.
    sizes, features = {"m": a[-2], "k": b[-2], "n": b[-1]}, node.attrs.get("features", "kn")
    fix = node.sizes.fix if "features" in node.attrs else node.sizes.prefer_fixed
    fix(*(size for name, size in sizes.items() if name in features))
    node.sizes.free(*(size for name, size in sizes.items() if name not in features))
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


def _gradient(node: Backward) -> list[Any]:
    def transposed(x: Any) -> Any:
        *batch, row, col = range(len(x.get_dim()))
        return node.g.transpose(x, [*batch, col, row])

    def as_rows(x: Any) -> Any:
        *rows, cols = x.get_dim()
        return node.g.reshape(x).set_dim([math.prod(rows), cols])

    (a, b), dy = node.inputs, node.loss
    da = node.g.matmul(dy, transposed(b))
    if len(b.get_dim()) > 2:
        return [da, node.g.matmul(transposed(a), dy)]
    # Weights that all samples share get one long product, over rows whose number varies.
    return [da, node.g._add("matmul", [transposed(as_rows(a)), as_rows(dy)], {}, features="mn")]


class Products(Entries[T]):
    @Operation("a b -> c", _shape, _lower, _gradient, JsonForm("MatmulAttributes"), is_matrix_product=True)
    def matmul(self, A: T, B: T, **options: Unpack[Options]) -> T:
        return self._add("matmul", [A, B], options)
