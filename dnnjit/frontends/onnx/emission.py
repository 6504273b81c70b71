"""Writing values as a dnnjit graph, in which every size that varies has a name."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from dnnjit._dtypes import DataType
from dnnjit.frontends.onnx.algebra.sizes import Dim, Size, hint
from dnnjit.frontends.onnx.algebra.types import computed_as, held_as, is_float
from dnnjit.frontends.onnx.algebra.values import Dims, Value
from dnnjit.frontends.shared.composer import packed_strides
from dnnjit.graph.graph import Graph
from dnnjit.graph.tensor import Tensor
from dnnjit.operations import OPERATIONS
from dnnjit.runtime.handle import Handle

_PACKED = {"matmul", "reshape", "take", "gather", "expand"}  # which would follow a layout that means nothing to them
_TAKE_IMAGES = {"conv_fprop", "conv_dgrad"}


def ancestry(results: Iterable[Value]) -> list[Value]:
    """The values and all that they are made from, operands first. Of equal ones it has one."""
    found: dict[str, Value] = {}
    waiting = [(value, False) for value in reversed(list(results))]
    while waiting:
        value, is_ready = waiting.pop()
        if is_ready:
            found.setdefault(value.key, value)
        elif value.key not in found:
            waiting += [(value, True), *((x, False) for x in reversed(value.operands))]
    return list(found.values())


class Emission:
    """No name from the model reaches the graph."""

    def __init__(self, results: Sequence[tuple[Value, bool]], handle: Handle) -> None:
        """Each result says whether it is to lie channels last."""
        self.graph = Graph("", DataType.FLOAT, handle=handle)
        self.graph._saves_memory = True
        self.inputs: list[tuple[Tensor, str]] = []
        self.numbers: list[tuple[Tensor, Size]] = []
        self.weights: list[tuple[Tensor, Value]] = []
        self.formulas: dict[str, Size] = {}
        self._tensors: dict[str, Tensor] = {}
        self._several: dict[object, Any] = {}
        values, turns = ancestry(value for value, _ in results), dict[str, int]()
        for value in values:  # the model's order, as far as equal values that were made twice allow
            turns[value.key] = max([value.serial, *(turns[x.key] for x in value.operands)])
        for value in sorted(values, key=lambda value: turns[value.key]):
            if value.op != "known":
                self._tensors[value.key] = self._declared(self._made(value), value)
        self.outputs = [self._output(*result) for result in results]

    def _sized(self, tensor: Tensor, dims: Dims) -> Tensor:
        self.formulas.update({dim.text: dim for dim in dims if type(dim) is Size})
        return tensor.set_dim(map(hint, dims)).set_dim_names([x.text if type(x) is Size else None for x in dims or [1]])

    def _declared(self, tensor: Tensor, value: Value) -> Tensor:
        self._sized(tensor, value.dims).set_data_type(held_as(value.dtype))
        if value.is_image or value.op in _PACKED:
            tensor.set_stride(packed_strides(value.shown, value.is_image))
        return tensor

    def _output(self, value: Value, is_image: bool) -> Tensor:
        tensor = self._tensor(value)
        if not tensor.get_is_virtual() or is_image != value.is_image:
            tensor = self._declared(self.graph.identity(tensor, compute_data_type=computed_as(value.dtype)), value)
        return tensor.set_output(True).set_stride(packed_strides(value.shown, is_image) or [1])

    def _number(self, number: Dim, value: Value) -> Any:
        if type(number) is not Size:
            return float(number) if is_float(value.dtype) else int(number)
        tensor = self.graph.tensor([1], data_type=computed_as(value.dtype), is_pass_by_value=True)
        self.numbers.append((tensor, number))
        return tensor

    def _operand(self, value: Value) -> Any:
        """For pointwise work, which takes numbers too."""
        is_number = value.is_known and value.array.size == 1
        return self._number(value.array.item(), value) if is_number else self._tensor(value)

    def _tensor(self, value: Value) -> Tensor:
        if value.key not in self._tensors:
            self._tensors[value.key] = self._declared(self._known(value), value)
        return self._tensors[value.key]

    def _weight(self, value: Value) -> Tensor:
        self.weights.append((tensor := self.graph.tensor(value.shown), value))
        return tensor

    def _known(self, value: Value) -> Tensor:
        if value.array.dtype != object:
            return self._weight(value)
        g, dtype, options = self.graph, held_as(value.dtype), {"compute_data_type": computed_as(value.dtype)}
        parts = [g.identity(self._number(x, value), **options).set_data_type(dtype) for x in value.array.flat]  # type: ignore[arg-type]
        return g.reshape(g.concatenate(parts, 0, **options).set_data_type(dtype), **options)  # type: ignore[arg-type]

    def _made(self, value: Value) -> Any:
        g: Any = self.graph
        op, attrs, operands = value.op, dict(value.attrs), value.operands
        if op == "input":
            self.inputs.append((tensor := g.tensor(value.shown), attrs["slot"]))
            return tensor
        if op == "weight":
            return self._weight(value)
        # A comparison or a sort computes in its operands' type, and a conversion in one that holds both.
        typed = operands[op == "where"] if operands else value
        attrs["compute_data_type"] = computed_as(typed.dtype)
        if op == "convert" and not is_float(typed.dtype) and is_float(value.dtype):
            attrs["compute_data_type"] = computed_as(value.dtype)
        if op == "positions":
            return g.gen_index(self._declared(g.identity(0, **attrs), value), 0, **attrs)
        if op in ("convert", "expand") or op not in OPERATIONS:
            return getattr(g, "identity" if op in ("convert", "expand") else op)(*map(self._operand, operands), **attrs)
        tensors: list[Any] = list(map(self._tensor, operands))
        if op in _TAKE_IMAGES and tensors[0].get_is_virtual():
            tensors[0].set_stride(packed_strides(operands[0].shown, channels_last=True))
        if op == "concatenate":
            tensors = [tensors]
        elif op == "take":
            tensors = [tensors[0], tensors[1:]]
        elif op in ("put", "put_add"):
            tensors = [tensors[0], tensors[2:], tensors[1]]
        elif op.endswith("norm"):
            tensors = ["INFERENCE", *tensors]
        if (which := attrs.pop("result", None)) is None:
            return getattr(g, op)(*tensors, **attrs)
        if (key := (op, operands[0].key, repr(attrs), repr(operands[-1].dims))) not in self._several:
            self._several[key] = getattr(g, op)(*tensors, **attrs)
        return self._several[key][which]
