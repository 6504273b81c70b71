"""Reductions along the axes on which the output has size 1."""

from __future__ import annotations

import enum
import math
from collections.abc import Callable
from typing import Any, Unpack

from dnnjit._dtypes import DataType
from dnnjit.ir import combiners, scalar
from dnnjit.ir.index import product
from dnnjit.ir.scalar import Expr
from dnnjit.operations.arguments import Named, choice
from dnnjit.operations.entry import Backward, Entries, Operation, Options, T
from dnnjit.operations.formulas import FORMULAS
from dnnjit.operations.json_form import JsonForm, spellings
from dnnjit.operations.lowering import Lowering
from dnnjit.operations.pointwise import sign
from dnnjit.operations.shapes import Dims, Shapes


class ReductionMode(Named):
    ADD = enum.auto()
    MUL = enum.auto()
    MIN = enum.auto()
    MAX = enum.auto()
    AMAX = enum.auto()
    AVG = enum.auto()
    NORM1 = enum.auto()
    NORM2 = enum.auto()
    MUL_NO_ZEROS = enum.auto()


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
    if len(x) != len(y) or not node.broadcasts_to(y, x):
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


def _gradient(node: Backward) -> list[Any]:
    g, (x,), (y,), dy, mode = node.g, node.inputs, node.outputs, node.loss, node.attrs["mode"]

    def reduced(terms: Any, how: str = "ADD") -> Any:
        return g.reduction(terms, how).set_dim(y.get_dim())

    if mode in ("ADD", "AVG"):
        return [dy if mode == "ADD" else g.mul(dy, node.passed(math.prod(y.get_dim()) / math.prod(x.get_dim())))]
    if mode == "NORM1":
        return [g.mul(dy, sign(g, x))]
    if mode == "NORM2":
        return [g.binary_select(g.mul(x, g.div(dy, y)), 0, y)]
    if mode.startswith("MUL"):  # the product of the others, without dividing by zero
        is_zero = g.cmp_eq(x, 0)
        others = g.div(reduced(x, "MUL_NO_ZEROS"), g.add(x, is_zero))
        return [g.binary_select(0, g.mul(dy, others), g.sub(reduced(is_zero), is_zero) if mode == "MUL" else is_zero)]
    compared = g.abs(x) if mode == "AMAX" else x
    won = g.cmp_eq(compared, reduced(compared, mode))  # not y, which may have been rounded
    return [g.mul(g.div(dy, reduced(won)), g.mul(won, sign(g, x)) if mode == "AMAX" else won)]


def _genstats_gradient(node: Backward) -> list[Any]:
    g, (of_sums, of_squares) = node.g, node.losses
    return [g.add(g.mul(g.mul(of_squares, 2), node.inputs[0]), of_sums or 0) if of_squares else of_sums]


_JSON = JsonForm(
    "ReductionAttributes",
    lambda node, _: {"mode": node.attrs["mode"].lower(), "is_deterministic": True},
    lambda node: {"mode": node.fields.choice("mode", spellings(ReductionMode.__members__))},
    port_names={"x": "in", "y": "out"},
    is_flat=True,
)


class Reductions(Entries[T]):
    @Operation(
        "x -> y", _shape, _lower, _gradient, _JSON, is_exact_on_integers=lambda of: of["mode"] not in ("AVG", "NORM2")
    )
    def reduction(self, input: T, mode: ReductionMode | str, **options: Unpack[Options]) -> T:
        """Reduces the axes on which the result's set_dim gives a size of 1."""
        return self._add("reduction", [input], options, mode=choice(ReductionMode, mode).name)

    @Operation("x -> sum sq_sum", _genstats_shape, _lower_genstats, _genstats_gradient)
    def genstats(self, input: T, **options: Unpack[Options]) -> tuple[T, T]:
        """Gives each channel's sum and sum of squares."""
        return self._add_node("genstats", [input], options)
