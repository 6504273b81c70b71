"""Reading the same bits as another type."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Unpack

from dnnjit._dtypes import DataType, to_data_type
from dnnjit._errors import GraphError
from dnnjit._spec import TensorSpec
from dnnjit.ir import bits
from dnnjit.operations.entry import Entries, Operation, Options, T
from dnnjit.operations.json_form import JsonForm
from dnnjit.operations.lowering import Lowering
from dnnjit.operations.shapes import Dims, Shapes

_TYPES = [dtype for dtype in DataType if dtype.bits in (4, 8, 32) and dtype is not DataType.BOOLEAN]


def _shape(node: Shapes) -> list[Dims]:
    *outer, length = node.inputs[0]
    before, after = (DataType(node.attrs[key]).bits for key in ("source", "target"))
    if length * before % after:
        node.fail(f"the last axis of {node.show(0)} must be a multiple of {after // before}, to fill whole words")
    if before != after:
        node.sizes.fix(length, length := node.sizes.new(length * before // after))
    return [(*outer, length)]


def _settle(node: Shapes, ports: Sequence[TensorSpec]) -> None:
    if [port.dtype.value for port in ports] != [node.attrs["source"], node.attrs["target"]]:
        node.fail("the types of its input and its result must stay as they were when it was added")


def _lower(node: Lowering) -> None:
    (x,), (y,) = node.inputs, node.outputs
    *outer, at = y.coords
    if count := x.dtype.bits // y.dtype.bits:
        element = bits.field(node.read(x, [*outer, at // count], x.dtype), at % count, y.dtype)
    else:
        count = y.dtype.bits // x.dtype.bits
        element = bits.joined([node.read(x, [*outer, at * count + n], x.dtype) for n in range(count)], y.dtype)
    node.define(y, lambda _: element)


_JSON = JsonForm(
    "",
    lambda node, _: {"data_type": node.attrs["target"]},
    lambda node: {"data_type": node.fields.data_type("data_type")},
)


class Words(Entries[T]):
    @Operation("x -> y", _shape, _lower, json=_JSON, settle=_settle, reads_codes=True)
    def reinterpret(self, input: T, data_type: object, **options: Unpack[Options]) -> T:
        """The same bits as another type of 4, 8 or 32. The last axis grows or shrinks, with the low bits first."""
        source, target = self._type_of(input), to_data_type(data_type)
        if wrong := [dtype for dtype in (source, target) if dtype not in _TYPES]:
            raise GraphError(f"reinterpret takes numbers of 4, 8 or 32 bits, not {wrong[0].name}")
        return self._typed(self._add("reinterpret", [input], options, source=source.value, target=target.value), target)
