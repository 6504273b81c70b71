"""Validation: work out every type, dimension and stride, and freeze the graph."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from dnnjit._dtypes import DataType
from dnnjit._errors import GraphError
from dnnjit._promotion import compute_type, promoted
from dnnjit._spec import GraphSpec, NodeSpec, Role, TensorSpec
from dnnjit.graph.ragged import check_ragged
from dnnjit.graph.tensor import Node, Tensor
from dnnjit.ir import layouts
from dnnjit.operations import OPERATIONS
from dnnjit.operations.shapes import Dims, Shapes

NOT_SET = DataType.NOT_SET
MAX_BYTES = 2**48
_COMPUTE_TYPES = (DataType.FLOAT, DataType.DOUBLE, DataType.INT32, DataType.INT64)


@dataclass(frozen=True)
class GraphTypes:
    io: DataType = NOT_SET
    intermediate: DataType = NOT_SET
    compute: DataType = NOT_SET


class Resolved:
    """Every tensor's full description, and the frozen graph."""

    def __init__(self, nodes: Sequence[Node], inference: Inference) -> None:
        self._inference = inference
        finished = self._inference.through(len(nodes))
        found = {tensor: _canonical(spec) for tensor, spec in inference.found.items()}
        ragged = {tensor: offsets for tensor in found if (offsets := tensor._declared.ragged_offset)}
        found |= {offsets: _canonical(inference.describe(offsets)) for offsets in ragged.values()}
        self.tensors = tuple(found)
        position = {tensor: at for at, tensor in enumerate(self.tensors)}
        if ragged:
            check_ragged(nodes, ragged, found)
            found |= {x: replace(found[x], ragged_offset=position[offsets]) for x, offsets in ragged.items()}
        self.size_names, named = _numbered_names(found)
        self.spec = GraphSpec(
            tuple(found.values()),
            tuple(
                NodeSpec(
                    node.op,
                    tuple(position[x] if x else None for x in node.inputs),
                    tuple(position[x] if x else None for x in node.outputs),
                    spec.attrs,
                    spec.compute,
                )
                for node, spec in zip(nodes, finished)
            ),
            named,
        )

    def __getitem__(self, tensor: Tensor) -> TensorSpec:
        return self._inference.found.get(tensor) or self._inference.describe(tensor)


def _numbered_names(found: Mapping[Tensor, TensorSpec]) -> tuple[list[str], tuple[Any, ...]]:
    """The names of run-time sizes, and `GraphSpec.named`."""
    first: dict[str, tuple[int, int, Tensor]] = {}
    named = []
    for at, (tensor, spec) in enumerate(found.items()):
        if (names := tensor._declared.dim_names) is None:
            continue
        if len(names) != len(spec.dims):
            raise GraphError(f"{tensor} has the dimensions {list(spec.dims)} but {len(names)} names, {list(names)}")
        for name, size in zip(names, spec.dims):
            if name is not None and (known := first.setdefault(name, (len(first), size, tensor)))[1] != size:
                raise GraphError(f"the size {name!r} is {known[1]} in {known[2]}, but {size} in {tensor}")
        named.append((at, tuple(None if name is None else first[name][0] for name in names)))
    return list(first), tuple(named) if first else ()


class Inference:
    """Works forwards through the nodes, no further than it is asked to.

    A change undoes only what follows it, so asking about each new result of a growing graph takes linear time in all.
    """

    def __init__(self, types: GraphTypes, nodes: Sequence[Node] = ()) -> None:
        self.found: dict[Tensor, TensorSpec] = {}
        self._given = types
        self._types = replace(types, io=DataType.FLOAT) if types.io is NOT_SET else types
        self._searched = 0  # nodes whose inputs suggest no I/O type
        self._nodes: list[Node] = []
        self._finished: list[NodeSpec] = []
        self._first_node: dict[Tensor, int] = {}
        self._multiplied: set[Tensor] = set()
        for node in nodes:
            self.add(node)

    def add(self, node: Node) -> None:
        for tensor in filter(None, node.inputs + node.outputs):
            self._first_node.setdefault(tensor, len(self._nodes))
        self._nodes.append(node)
        if OPERATIONS[node.op].is_matrix_product:
            for tensor in set(operands_of(node)) - self._multiplied:
                self._multiplied.add(tensor)
                if tensor._declared.is_virtual and self._types.io.is_half:
                    self.forget(tensor)

    def is_used(self, tensor: Tensor) -> bool:
        return tensor in self._first_node

    def forget(self, tensor: Tensor) -> None:
        """What was declared of `tensor` has changed."""
        if (first := self._first_node.get(tensor)) is not None:
            del self._finished[first:]
            self._searched = min(self._searched, first)

    def describe(self, tensor: Tensor) -> TensorSpec:
        self.through(self._first_node.get(tensor, -1) + 1)
        return self.found[tensor] if tensor in self._first_node else self._source(tensor)

    def through(self, count: int) -> list[NodeSpec]:
        """Resolve the first `count` nodes."""
        if self._given.io is NOT_SET and (io := self._suggested_io()) is not self._types.io:
            self._types = replace(self._types, io=io)
            self._finished.clear()
        while len(self._finished) < count:
            self._finished.append(self._resolve(self._nodes[len(self._finished)]))
        return self._finished

    def _suggested_io(self) -> DataType:
        """The type of the first array of numbers that has one."""
        while self._searched < len(self._nodes):
            node = self._nodes[self._searched]
            for declared in (x._declared for x in node.inputs if x and x not in own_types(node)):
                is_array = declared.value is None and not declared.is_by_value
                is_coded = declared.dtype.is_tiny or OPERATIONS[node.op].reads_codes
                if is_array and declared.dtype not in (NOT_SET, DataType.BOOLEAN) and not is_coded:
                    return declared.dtype
            if any(port.name == "raw_score" for port in OPERATIONS[node.op].inputs):
                break  # attention takes floats, whatever integers its score function has
            self._searched += 1
        return DataType.FLOAT

    def _source(self, tensor: Tensor) -> TensorSpec:
        declared = tensor._declared
        if declared.dims is None:
            raise GraphError(f"{tensor} has no dimensions")
        if declared.is_virtual:
            raise GraphError(f"{tensor} is virtual, but no operation computes it")
        role = Role.CONSTANT if declared.value is not None else Role.BY_VALUE if declared.is_by_value else Role.INPUT
        if role is not Role.INPUT and max(declared.dims) > 1:
            raise GraphError(f"{tensor} is passed by value, so it must have one element, not {list(declared.dims)}")
        own = own_types(self._nodes[self._first_node[tensor]]).get(tensor) if tensor in self._first_node else None
        dtype = declared.dtype if declared.dtype is not NOT_SET else _at_least(own, self._types.io) or self._types.io
        return _described(tensor, role, dtype, declared.dims, layouts.packed(declared.dims))

    def _resolve(self, node: Node) -> NodeSpec:
        operation = OPERATIONS[node.op]
        for tensor in node.inputs:
            if tensor and self._first_node[tensor] == len(self._finished):
                self.found[tensor] = self._source(tensor)
        inputs = [self.found[x] if x else None for x in node.inputs]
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
                shapes.fail(
                    f"{tensor} was set to {list(tensor._declared.dims or ())}, but the operation gives {list(dims)}"
                )
            if tensor._declared.is_by_value:
                shapes.fail(f"{tensor} is a result, so it cannot be passed by value")
            role = Role.VIRTUAL if tensor._declared.is_virtual else Role.OUTPUT
            dtype = self._result_type(tensor, node, present, compute)
            spec = _described(tensor, role, dtype, dims, self._result_strides(tensor, node, present, dims))
            if role is Role.OUTPUT and layouts.may_overlap(dims, spec.strides):
                shapes.fail(f"the output {tensor} {list(dims)} overlaps itself with the strides {list(spec.strides)}")
            self.found[tensor] = spec
        if operation.settle:
            operation.settle(shapes, [x and self.found[x] for x in node.inputs + node.outputs])
        return NodeSpec(node.op, (), (), shapes.attrs, compute)

    def _result_strides(self, tensor: Tensor, node: Node, inputs: Sequence[TensorSpec], dims: Dims) -> Dims:
        """Those of a result that has none of its own."""
        operation = OPERATIONS[node.op]
        if operation.outputs[node.outputs.index(tensor)].name in operation.packed_results:
            return layouts.packed(dims)
        return layouts.packed(dims, _order(node, inputs, operation.layout_from, dims))

    def _compute_type(self, node: Node, inputs: Sequence[TensorSpec], is_exact_on_integers: bool) -> DataType:
        chosen = self._types.compute if node.compute is NOT_SET else node.compute
        if chosen not in _COMPUTE_TYPES:  # a narrower one is met by computing in a wider
            types = {self._types.io, *(x.dtype for x in inputs if x.role in (Role.INPUT, Role.OUTPUT, Role.VIRTUAL))}
            is_float = chosen.is_float or any(x.dtype.is_float for x in inputs)
            chosen = compute_type(promoted(types, [DataType.FLOAT] * is_float))
        return chosen if chosen.is_float or is_exact_on_integers else DataType.FLOAT

    def _result_type(self, tensor: Tensor, node: Node, inputs: Sequence[TensorSpec], compute: DataType) -> DataType:
        io, intermediate = self._types.io, self._types.intermediate
        if tensor._declared.dtype is not NOT_SET:
            return tensor._declared.dtype
        if own := _at_least(own_types(node).get(tensor), compute):
            return own
        if not tensor._declared.is_virtual or (io.is_half and tensor in self._multiplied):
            return io
        if intermediate is not NOT_SET:
            return intermediate
        if OPERATIONS[node.op].keeps_type:
            return inputs[0].dtype
        if OPERATIONS[node.op].is_view and len({x.dtype for x in inputs}) == 1:
            return inputs[0].dtype  # the same numbers, in the least room
        if DataType.DOUBLE in (io, compute):
            return DataType.DOUBLE
        return DataType.FLOAT if io.is_float else compute


def own_types(node: Node) -> dict[Tensor, DataType]:
    """The tensors at those of a node's ports that have a type of their own."""
    operation = OPERATIONS[node.op]
    ports = operation.inputs + operation.inputs[-1:] * (len(node.inputs) - len(operation.inputs))
    pairs = (*zip(node.inputs, ports), *zip(node.outputs, operation.outputs))
    return {tensor: port.dtype for tensor, port in pairs if tensor and port.dtype}


def operands_of(node: Node) -> list[Tensor]:
    """The inputs that a matrix product multiplies."""
    return [x for x, port in zip(node.inputs, OPERATIONS[node.op].inputs) if x and not (port.is_optional or port.dtype)]


def _at_least(own: DataType | None, data: DataType) -> DataType | None:
    return promoted([own, data]) if own and own.is_float and not own.is_tiny else own


def _order(node: Node, inputs: Sequence[TensorSpec], layout_from: int | None, dims: Dims) -> Sequence[int]:
    data = next((x for x in inputs if x.dims == dims), inputs[0]) if layout_from is None else inputs[layout_from]
    if len(data.dims) != len(dims):
        return range(len(dims))
    order = layouts.order_of(data.dims, data.strides)
    if node.op == "block_scale_quantize" and node.attrs["transpose"]:
        return sorted(order, key=lambda axis: axis == node.attrs["axis"] % len(dims))
    if node.op == "transpose" and node.outputs[0] and node.outputs[0].get_is_virtual():
        return [node.attrs["permutation"].index(axis) for axis in order]  # nothing need move
    return order


def _described(tensor: Tensor, role: Role, dtype: DataType, dims: Dims, usual_strides: Dims) -> TensorSpec:
    declared = tensor._declared
    strides = declared.strides or usual_strides
    if len(strides) != len(dims):
        raise GraphError(f"{tensor} has the dimensions {list(dims)} but {len(strides)} strides, {list(strides)}")
    if declared.ragged_offset:
        # The offsets take the place of the batch's stride, which scripts set to anything. It gives each sample room.
        strides = (
            max([strides[0], *(dim * step for dim, step in zip(dims[1:], strides[1:]) if dim > 1)]),
            *strides[1:],
        )
    spec = TensorSpec(role, dtype, dims, strides, max(declared.alignment, dtype.itemsize), declared.value)
    if dtype.is_packed and role is Role.BY_VALUE:
        raise GraphError(f"{tensor} is passed by value, so it cannot be {dtype.name}")
    if dtype.is_packed and role is Role.OUTPUT and not layouts.is_packed(dims, strides):
        raise GraphError(f"the output {tensor} has two elements in a byte, so its strides may leave no gaps: {strides}")
    if max(spec.nbytes, math.prod(dims)) > MAX_BYTES:
        raise GraphError(f"{tensor} {list(dims)} with the strides {list(strides)} is past the limit of 2^48 bytes")
    return spec


def _canonical(tensor: TensorSpec) -> TensorSpec:
    """Without the differences that no kernel could see."""
    strides, alignment = tensor.strides, min(tensor.alignment, 16)
    if tensor.role is Role.VIRTUAL:
        strides, alignment = layouts.packed(tensor.dims, layouts.order_of(tensor.dims, strides)), 16
    strides = tuple(1 if dim == 1 else stride for dim, stride in zip(tensor.dims, strides))
    return TensorSpec(tensor.role, tensor.dtype, tensor.dims, strides, alignment, tensor.value)
