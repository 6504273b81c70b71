"""Dropout. Its mask is a hash of the seed and of each element's place, so the gradient computes it again."""

from __future__ import annotations

import numbers
from typing import Any, Unpack

from dnnjit._dtypes import DataType
from dnnjit._errors import GraphError
from dnnjit.ir import scalar
from dnnjit.ir.binding import flat
from dnnjit.ir.value import SEED
from dnnjit.operations.attention.dropout import is_kept
from dnnjit.operations.entry import Backward, Entries, Operation, Options, T, never
from dnnjit.operations.json_form import Json, Reading, attributes
from dnnjit.operations.lowering import Lowering
from dnnjit.operations.shapes import Dims, Shapes

INT32, INT64 = DataType.INT32, DataType.INT64


def _shape(node: Shapes) -> list[Dims]:
    node.require_scalar(1)
    node.require_scalar(2)
    return node.inputs[:1]


def _lower(node: Lowering) -> None:
    (x, seed, offset), (y,), probability = node.inputs, node.outputs, node.attrs["probability"]
    counters = (node.read(number, dtype=INT64) for number in (seed or SEED, offset))
    places = (scalar.IndexValue(INT32, (), index) for index in (flat(y.axes[:-1]), y.coords[-1]))
    kept = is_kept(probability, next(counters), next(counters), scalar.zero(INT32), *places)
    scale = scalar.const(1 / (1 - probability) if probability < 1 else 0, node.compute)
    node.define(y, lambda at: node.read(x, at) * scalar.select(kept, scale, 0))


def _gradient(node: Backward) -> list[Any]:
    return [node.g.dropout(node.loss, node.attrs["probability"], *node.inputs[1:])]


def _read(node: Reading) -> Json:
    offset, seed = node.arguments.pop(), node.arguments.pop()
    return {"probability": node.fields.number("probability"), "seed": seed, "offset": offset}


class Dropout(Entries[T]):
    _nodes: list[Any]

    @Operation(
        "x seed?:int64 offset:int64 -> y",
        _shape,
        _lower,
        _gradient,
        attributes(probability=float)._replace(read=_read),
        is_exact_on_integers=never,
    )
    def dropout(
        self,
        input: T,
        probability: float = 0.5,
        seed: T | int | None = None,
        offset: T | int | None = None,
        **options: Unpack[Options],
    ) -> T:
        """Each element times 0 with that probability, and otherwise times 1 / (1 - probability).

        One seed and offset always drop the same places. Without a seed, each execution and each node drops others.
        """
        if not isinstance(probability, numbers.Real) or not 0 <= probability <= 1:
            raise GraphError(f"dropout's probability must be a number from 0 to 1, not {probability!r}")
        if offset is None:
            offset = len(self._nodes) if seed is None else 0
        return self._add("dropout", [input, seed, offset], options, probability=float(probability))
