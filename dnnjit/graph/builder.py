"""A graph's tensors and nodes, as they are added."""

from __future__ import annotations

import itertools
import numbers
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np

from dnnjit._dtypes import DataType, to_data_type
from dnnjit._errors import GraphError
from dnnjit._spec import Role, TensorSpec
from dnnjit.graph.gradients import backpropagate
from dnnjit.graph.inference import GraphTypes, Inference, Resolved
from dnnjit.graph.tensor import Declared, Node, Tensor
from dnnjit.operations import OPERATIONS, Operations
from dnnjit.operations.entry import Attrs, Options
from dnnjit.runtime.arrays import describe

MAX_NODES = 50_000  # an optimiser's step takes about 25 for each of a model's parameters


class Builder(Operations[Tensor]):
    _new_inference: type[Inference] = Inference

    def __init__(self, name: str, types: GraphTypes) -> None:
        self._name, self._types = name, types
        self._nodes: list[Node] = []
        self._tensors: dict[int, Tensor] = {}
        self._automatic_uids: set[int] = set()
        self._uids = itertools.count(1)
        self._resolution: Resolved | None = None
        self._inference = self._new_inference(types)

    def _changed(self) -> None:
        self._resolution = None

    def _renamed(self) -> None:
        """A tensor's name or uid has changed."""

    def _resolved(self) -> Resolved:
        if self._resolution is None:
            self._resolution = Resolved(self._nodes, self._new_inference(self._types, self._nodes))
        return self._resolution

    def _redeclared(self, tensor: Tensor) -> None:
        self._inference.forget(tensor)
        self._changed()

    def _described(self, tensor: Tensor) -> TensorSpec:
        """One tensor, which needs only the nodes before it to be complete."""
        return self._resolution[tensor] if self._resolution else self._inference.describe(tensor)

    def _validated(self) -> Resolved:
        """As `_resolved`, with the checks that a graph still being written could not pass."""
        resolved = self._resolved()
        if not any(tensor.role is Role.OUTPUT for tensor in resolved.spec.tensors):
            advice = "call set_output(True) on a result" if self._nodes else "it has no operations"
            raise GraphError(f"the graph has no output: {advice}")
        return resolved

    def get_name(self) -> str:
        return self._name

    def set_name(self, name: str) -> Self:
        self._name = str(name)
        return self

    def _set_types(self, **given: object) -> Self:
        self._types = replace(self._types, **{key: to_data_type(dtype) for key, dtype in given.items()})
        self._inference = self._new_inference(self._types, self._nodes)
        self._changed()
        return self

    def set_io_data_type(self, data_type: object) -> Self:
        """The type of inputs and outputs that have none of their own."""
        return self._set_types(io=data_type)

    def set_intermediate_data_type(self, data_type: object) -> Self:
        """The type to which virtual tensors with none of their own are rounded."""
        return self._set_types(intermediate=data_type)

    def set_compute_data_type(self, data_type: object) -> Self:
        return self._set_types(compute=data_type)

    def tensor(
        self,
        dim: Iterable[int],
        stride: Iterable[int] | None = None,
        data_type: object = DataType.NOT_SET,
        is_virtual: bool = False,
        is_pass_by_value: bool = False,
        *,
        name: str = "",
        uid: int = -1,
        alignment: int = 16,
    ) -> Tensor:
        """Declare an input. Dimensions are N, C, spatial; strides are in elements, and default to packed."""
        declared = Declared(dtype=to_data_type(data_type), is_virtual=is_virtual, is_by_value=is_pass_by_value)
        tensor = self._new_tensor(name, declared)
        try:
            tensor.set_dim(dim).set_alignment(alignment).set_stride(() if stride is None else stride)
            return tensor if uid == -1 else tensor.set_uid(uid)
        except GraphError:
            del self._tensors[tensor._uid]
            raise

    def tensor_like(self, template: object, name: str = "") -> Tensor:
        """Declare an input with the type, dimensions and strides of an array or a tensor."""
        if isinstance(template, Tensor):
            return self.tensor(template.get_dim(), template.get_stride(), template.get_data_type(), name=name)
        array = describe(template)
        strides = [stride if dim > 1 else abs(stride) for dim, stride in zip(array.dims, array.strides)]
        return self.tensor(array.dims, strides, array.dtype, name=name)

    def find_tensor(self, name_or_uid: str | int) -> Tensor:
        if isinstance(name_or_uid, str):
            found = [tensor for tensor in self._tensors.values() if tensor.get_name() == name_or_uid]
        else:
            found = [self._tensors[name_or_uid]] if name_or_uid in self._tensors else []
        if len(found) != 1:
            kind = "name" if isinstance(name_or_uid, str) else "uid"
            raise GraphError(f"{len(found) or 'no'} tensors of this graph have the {kind} {name_or_uid!r}")
        return found[0]

    def _new_tensor(self, name: str, declared: Declared) -> Tensor:
        tensor = Tensor(self, -1, str(name), declared)
        self._assign_automatic_uid(tensor)
        return tensor

    def _assign_automatic_uid(self, tensor: Tensor) -> None:
        tensor._uid = next(uid for uid in self._uids if uid not in self._tensors)
        self._tensors[tensor._uid] = tensor
        self._automatic_uids.add(tensor._uid)

    def _assign_uid(self, tensor: Tensor, uid: int) -> None:
        holder = self._tensors.get(uid, tensor)
        if holder is not tensor:
            if uid not in self._automatic_uids:
                raise GraphError(f"{tensor} cannot have the uid {uid}: {holder} has it")
            self._assign_automatic_uid(holder)  # a uid that the user chose beats one that was handed out
        del self._tensors[tensor._uid]
        self._automatic_uids -= {tensor._uid, uid}
        tensor._uid, self._tensors[uid] = uid, tensor
        self._renamed()

    def _operand(self, given: object, label: str) -> Tensor | Declared:
        """A tensor of this graph, or what a number's constant will be."""
        if isinstance(given, Tensor):
            if given._graph is not self:
                raise GraphError(f"node {label!r}: {given} belongs to another graph")
            return given
        if isinstance(given, numbers.Integral | np.bool_) and -(2**63) <= int(given) < 2**63:
            return Declared((1,), dtype=DataType.INT64, value=int(given))
        if not isinstance(given, numbers.Real):
            raise GraphError(f"node {label!r} takes tensors of its graph and numbers, not a {type(given).__name__}")
        try:
            return Declared((1,), dtype=DataType.DOUBLE, value=float(given))
        except OverflowError:
            raise GraphError(f"node {label!r} is given a number that is too large for any type") from None

    def _tensor(self, given: object, what: str) -> Tensor:
        if not isinstance(given, Tensor) or given._graph is not self:
            raise GraphError(f"{what} must be a tensor of this graph, not {given!r}")
        return given

    def _result(self, given: object, label: str, port: str, operands: Sequence[object]) -> Tensor:
        """A new tensor, unless the caller has made one for it."""
        if given is True:
            return self._new_tensor(f"{label}::{port.upper()}", Declared(is_virtual=True))
        given = self._tensor(given, f"node {label!r}: its result {port}")
        if given in operands or self._inference.is_used(given):
            raise GraphError(f"node {label!r}: {given} is already in use, so it cannot be its result {port}")
        return given

    def _type_of(self, operand: object) -> DataType:
        return self._tensor(operand, "the input").get_data_type()

    def _typed(self, result: Tensor, data_type: object) -> Tensor:
        return result if data_type is None else result.set_data_type(data_type)

    def _gradients(self, losses: Mapping[Tensor, Tensor], wanted: Sequence[Tensor]) -> list[Tensor]:
        return backpropagate(self, losses, wanted)

    def _add_node(
        self, op: str, inputs: Sequence[object], options: Attrs, gives: Sequence[object] = (), **attrs: Any
    ) -> tuple[Any, ...]:
        if unknown := options.keys() - Options.__annotations__.keys():
            raise TypeError(f"{op} got an unexpected keyword argument {min(unknown)!r}")
        if len(self._nodes) >= MAX_NODES:
            raise GraphError(f"a graph may have at most {MAX_NODES:,} nodes")
        operation, compute = OPERATIONS[op], to_data_type(options.get("compute_data_type"))
        name = (
            str(options.get("name", "")) or f"{attrs['mode'].lower() if op == 'pointwise' else op}_{len(self._nodes)}"
        )
        optional = [at for at, port in enumerate(operation.inputs) if port.is_optional]
        checked = [None if x is None and at in optional else self._operand(x, name) for at, x in enumerate(inputs)]
        operands = tuple(self._new_tensor("", x) if isinstance(x, Declared) else x for x in checked)
        results = tuple(
            self._result(given, name, port.name, operands) if given else None
            for port, given in zip(operation.outputs, gives or itertools.repeat(True))
        )
        self._nodes.append(Node(op, name, operands, results, attrs, compute))
        self._inference.add(self._nodes[-1])
        self._changed()
        return results
