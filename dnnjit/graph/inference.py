"""Validation: work out every type, dimension and stride, and freeze the graph."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from dnnjit._dtypes import DataType
from dnnjit._errors import GraphError
from dnnjit._spec import GraphSpec, NodeSpec, Role, TensorSpec
from dnnjit.graph import layouts
from dnnjit.graph.operations import OPERATIONS
from dnnjit.graph.operations.base import Dims, Shapes
from dnnjit.graph.tensor import Node, Tensor

NOT_SET = DataType.NOT_SET
MAX_BYTES = 2**48
_COMPUTE_TYPES = (DataType.FLOAT, DataType.DOUBLE, DataType.INT32, DataType.INT64)
_VIEWS = ("reshape", "transpose", "slice", "upsample")


@dataclass(frozen=True)
class GraphTypes:
    io: DataType = NOT_SET
    intermediate: DataType = NOT_SET
    compute: DataType = NOT_SET


class Resolved:
    """Every tensor's full description, and the frozen graph."""

    def __init__(self, nodes: Sequence[Node], types: GraphTypes) -> None:
        self._found: dict[Tensor, TensorSpec] = {}
        self._multiplied = {x for node in nodes if OPERATIONS[node.op].is_matrix_product for x in node.inputs}
        if types.io is NOT_SET:
            declared = (x._declared for node in nodes for x in node.inputs if x)
            typed = (d.dtype for d in declared if d.value is None and not d.is_by_value)
            types = replace(types, io=next((t for t in typed if t not in (NOT_SET, DataType.BOOLEAN)), DataType.FLOAT))
        self._types = types
        finished = [self._resolve(node) for node in nodes]

        self.tensors = tuple(self._found)
        position = {tensor: at for at, tensor in enumerate(self.tensors)}
        self.spec = GraphSpec(
            tuple(map(_canonical, self._found.values())),
            tuple(
                replace(
                    spec,
                    inputs=tuple(position[x] if x else None for x in node.inputs),
                    outputs=tuple(position[x] if x else None for x in node.outputs),
                )
                for node, spec in zip(nodes, finished)
            ),
        )

    def __getitem__(self, tensor: Tensor) -> TensorSpec:
        return self._found.get(tensor) or self._source(tensor)

    def _source(self, tensor: Tensor) -> TensorSpec:
        declared = tensor._declared
        if declared.dims is None:
            raise GraphError(f"{tensor} has no dimensions")
        if declared.is_virtual:
            raise GraphError(f"{tensor} is virtual, but no operation computes it")
        role = Role.CONSTANT if declared.value is not None else Role.BY_VALUE if declared.is_by_value else Role.INPUT
        if role is not Role.INPUT and max(declared.dims) > 1:
            raise GraphError(f"{tensor} is passed by value, so it must have one element, not {list(declared.dims)}")
        dtype = self._types.io if declared.dtype is NOT_SET else declared.dtype
        return _described(tensor, role, dtype, declared.dims, range(len(declared.dims)))

    def _resolve(self, node: Node) -> NodeSpec:
        operation = OPERATIONS[node.op]
        for tensor in node.inputs:
            if tensor and tensor not in self._found:
                self._found[tensor] = self._source(tensor)
        inputs = [self._found[x] if x else None for x in node.inputs]
        present = [x for x in inputs if x]
        shapes = Shapes(
            f"node {node.name!r}",
            [x.dims if x else () for x in inputs],
            [repr(x) for x in node.inputs],
            node.outputs[0]._declared.dims if node.outputs[0] else None,
            dict(node.attrs),
        )
        all_dims = operation.shape(shapes)
        compute = self._compute_type(node, present, operation.is_exact_on_integers(shapes.attrs))
        for tensor, dims in zip(node.outputs, all_dims):
            if tensor is None:
                continue
            if tensor._declared.dims not in (None, dims):
                shapes.fail(f"{tensor} was set to {tensor.get_dim()}, but the operation gives {list(dims)}")
            role = Role.VIRTUAL if tensor._declared.is_virtual else Role.OUTPUT
            order = _order(node, present, operation.layout_from, dims)
            spec = _described(tensor, role, self._result_type(tensor, node, present[0], compute), dims, order)
            if role is Role.OUTPUT and layouts.may_overlap(dims, spec.strides):
                shapes.fail(f"the output {tensor} {list(dims)} overlaps itself with the strides {list(spec.strides)}")
            self._found[tensor] = spec
        return NodeSpec(node.op, (), (), shapes.attrs, compute)

    def _compute_type(self, node: Node, inputs: Sequence[TensorSpec], is_exact_on_integers: bool) -> DataType:
        chosen = self._types.compute if node.compute is NOT_SET else node.compute
        if chosen not in _COMPUTE_TYPES:  # a narrower one is met by computing in a wider
            types = {self._types.io, *(x.dtype for x in inputs if x.role in (Role.INPUT, Role.OUTPUT, Role.VIRTUAL))}
            if DataType.DOUBLE in types:
                chosen = DataType.DOUBLE
            elif chosen.is_float or self._types.io.is_float or any(x.dtype.is_float for x in inputs):
                chosen = DataType.FLOAT
            else:
                chosen = DataType.INT64 if DataType.INT64 in types else DataType.INT32
        return chosen if chosen.is_float or is_exact_on_integers else DataType.FLOAT

    def _result_type(self, tensor: Tensor, node: Node, data: TensorSpec, compute: DataType) -> DataType:
        io, intermediate = self._types.io, self._types.intermediate
        if tensor._declared.dtype is not NOT_SET:
            return tensor._declared.dtype
        if not tensor._declared.is_virtual or (io.itemsize == 2 and tensor in self._multiplied):
            return io
        if intermediate is not NOT_SET:
            return intermediate
        if node.op in _VIEWS:
            return data.dtype  # the same numbers, in the least room
        if DataType.DOUBLE in (io, compute):
            return DataType.DOUBLE
        return DataType.FLOAT if io.is_float else compute


def _order(node: Node, inputs: Sequence[TensorSpec], layout_from: int | None, dims: Dims) -> Sequence[int]:
    data = next((x for x in inputs if x.dims == dims), inputs[0]) if layout_from is None else inputs[layout_from]
    if len(data.dims) != len(dims):
        return range(len(dims))
    order = layouts.order_of(data.dims, data.strides)
    if node.op == "transpose" and node.outputs[0] and node.outputs[0].get_is_virtual():
        return [node.attrs["permutation"].index(axis) for axis in order]  # nothing need move
    return order


def _described(tensor: Tensor, role: Role, dtype: DataType, dims: Dims, order: Sequence[int]) -> TensorSpec:
    declared = tensor._declared
    strides = declared.strides or layouts.packed(dims, order)
    if len(strides) != len(dims):
        raise GraphError(f"{tensor} has the dimensions {list(dims)} but {len(strides)} strides, {list(strides)}")
    spec = TensorSpec(role, dtype, dims, strides, max(declared.alignment, dtype.itemsize), declared.value)
    if max(spec.nbytes, layouts.packed((1, *dims), range(len(dims) + 1))[0]) > MAX_BYTES:
        raise GraphError(f"{tensor} {list(dims)} with the strides {list(strides)} is past the limit of 2^48 bytes")
    return spec


def _canonical(tensor: TensorSpec) -> TensorSpec:
    """Without the differences that no kernel could see."""
    strides, alignment = tensor.strides, min(tensor.alignment, 16)
    if tensor.role is Role.VIRTUAL:
        strides, alignment = layouts.packed(tensor.dims, layouts.order_of(tensor.dims, strides)), 16
    strides = tuple(1 if dim == 1 else stride for dim, stride in zip(tensor.dims, strides))
    return TensorSpec(tensor.role, tensor.dtype, tensor.dims, strides, alignment, tensor.value)
