"""Reductions along the axes on which the output has size 1."""

from __future__ import annotations

from collections.abc import Callable

from dnnjit._dtypes import DataType
from dnnjit.ir import combiners, scalar
from dnnjit.ir.index import product
from dnnjit.ir.scalar import Expr
from dnnjit.operations.base import Dims, Lowering, Operation, Shapes
from dnnjit.operations.pointwise import FORMULAS

_same, _magnitude = FORMULAS["IDENTITY"].compute, FORMULAS["ABS"].compute

_MODES: dict[str, tuple[Callable[[DataType], combiners.Combiner], Callable[[Expr], Expr]]] = {
    "ADD": (combiners.sums, _same),
    "AVG": (combiners.sums, _same),
    "NORM1": (combiners.sums, _magnitude),
    "NORM2": (combiners.sums, lambda x: x * x),
    "MUL": (combiners.products, _same),
    "MUL_NO_ZEROS": (combiners.products, lambda x: scalar.select(scalar.apply("eq", x, 0), 1, x)),
    "MIN": (combiners.least, _same),
    "MAX": (combiners.greatest, _same),
    "AMAX": (combiners.greatest, _magnitude),
}


def _shape(node: Shapes) -> list[Dims]:
    x, y = node.inputs[0], node.given
    if y is None:
        node.fail("set the output's dimensions with set_dim: a size of 1 chooses an axis to reduce")
    if len(x) != len(y) or any(out not in (1, size) for out, size in zip(y, x)):
        node.fail(f"the output {list(y)} must have the rank of {node.show(0)}, with each size equal or 1")
    return [y]


def _lower(node: Lowering) -> None:
    (x,), (y,), mode = node.inputs, node.outputs, node.attrs["mode"]
    combiner, term = _MODES[mode]
    axes = [axis for axis, dim in enumerate(y.dims) if dim == 1]
    (merged,) = node.reduce(x, axes, combiner(node.compute), [term(node.read(x, x.coords))])
    if mode == "AVG":
        count = scalar.index_value(product(x.dims[axis] for axis in axes), node.compute)
        node.define(y, lambda at: node.read(merged, at) / count)
    elif mode == "NORM2":
        node.define(y, lambda at: scalar.apply("sqrt", node.read(merged, at)))
    else:
        node.copy(y, merged)


def _genstats_shape(node: Shapes) -> list[Dims]:
    if len(x := node.inputs[0]) < 2:
        node.fail(f"{node.show(0)} has no axis of channels")
    return [tuple(size if axis == 1 else 1 for axis, size in enumerate(x))] * 2


def _lower_genstats(node: Lowering) -> None:
    (x,) = node.inputs
    element, axes = node.read(x, x.coords), [axis for axis in range(len(x.dims)) if axis != 1]
    for y, sums in zip(
        node.outputs, node.reduce(x, axes, combiners.sums(node.compute, 2), [element, element * element])
    ):
        node.copy(y, sums)


OPERATIONS = {
    "reduction": Operation(_shape, _lower, is_exact_on_integers=lambda attrs: attrs["mode"] not in ("AVG", "NORM2")),
    "genstats": Operation(_genstats_shape, _lower_genstats),
}
