"""Turns the tensors and nodes of a JSON graph into calls on a builder."""

from __future__ import annotations

import heapq
import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from dnnjit._dtypes import DataType
from dnnjit._errors import Error
from dnnjit._json import Fields
from dnnjit.graph.builder import Builder
from dnnjit.graph.json.ranks import fit_parameters
from dnnjit.graph.tensor import Declared, Tensor
from dnnjit.operations import OPERATIONS
from dnnjit.operations.entry import PortName
from dnnjit.operations.json_form import AXIS, PREFIX, SUFFIX, Inlined, Reading

VALUE_TYPES = {
    DataType.FLOAT: "Float32Value",
    DataType.HALF: "Float16Value",
    DataType.BFLOAT16: "BFloat16Value",
    DataType.DOUBLE: "Float64Value",
    DataType.INT32: "Int32Value",
    DataType.INT64: "Int64Value",
    DataType.BOOLEAN: "BoolValue",
}
RAGGED_KEY = "ragged_offset" + SUFFIX
NAMES_KEY = PREFIX + "dim_names"
_OPERATION_OF_TYPE = {
    kind: op for op, operation in OPERATIONS.items() for kind in (operation.json.hipdnn_type, PREFIX + op) if kind
}


@dataclass
class _Node:
    op: str
    fields: Fields
    inputs: list[int | None]
    outputs: list[int | None]


def _parse_node(number: int, given: object) -> _Node:
    fields = Fields(f"node {number}", given)
    if name := fields.get("name", str, ""):
        fields.place = f"node {name!r}"
    kind = fields.get("type", str)
    if kind not in _OPERATION_OF_TYPE:
        fields.refuse(f"dnnjit has no operation of the type {kind!r}")
    op = _OPERATION_OF_TYPE[kind]
    # hipDNN's releases disagree on which of these a key belongs in.
    fields.flatten("inputs", "outputs", "parameters", "attributes")
    form, inputs, outputs = OPERATIONS[op].json, OPERATIONS[op].inputs, OPERATIONS[op].outputs
    known = {*(form.key(port.name) for port in inputs + outputs), *form.other_keys, AXIS}
    for key, value in fields.present.items():
        if key.endswith(SUFFIX) and key not in known and value != []:
            fields.refuse(f"dnnjit's {op} has no {key.removesuffix(SUFFIX)!r} tensor")

    def uids(ports: Sequence[PortName]) -> Iterator[int | None]:
        for port in ports:
            if port.is_list:
                yield from fields.integers(form.key(port.name))
            else:
                is_optional = port.is_optional or (form.inlined and form.inlined.port == port.name)
                is_absent = is_optional and form.key(port.name) not in fields.present
                yield None if is_absent else fields.get(form.key(port.name), int)

    return _Node(op, fields, [*uids(inputs)], [*uids(outputs)])


def _in_order(nodes: Sequence[_Node]) -> Iterator[_Node]:
    """Producers before consumers, and otherwise as the file has them."""
    producer: dict[int | None, _Node] = {}
    for node in nodes:
        for uid in node.outputs:
            if uid in producer:
                node.fields.fail(f"tensor {uid} is already an output of {producer[uid].fields.place}")
            if uid is not None:
                producer[uid] = node
    waiting: list[set[int | None]] = [{uid for uid in node.inputs if uid in producer} for node in nodes]
    readers = defaultdict(list)
    for at, uids in enumerate(waiting):
        for uid in uids:
            readers[uid].append(at)
    ready = [at for at, uids in enumerate(waiting) if not uids]
    while ready:
        yield (node := nodes[heapq.heappop(ready)])
        for uid in node.outputs:
            for at in readers.pop(uid, ()):
                waiting[at].remove(uid)
                if not waiting[at]:
                    heapq.heappush(ready, at)
    for node, uids in zip(nodes, waiting):
        if uids:
            node.fields.fail(f"the graph has a cycle, so its input, tensor {uids.pop()}, can never be computed")


class Reader:
    def __init__(self, graph: Builder, tensors: Sequence[object], nodes: Sequence[object]) -> None:
        self._graph = graph
        self._nodes = [_parse_node(number, node) for number, node in enumerate(nodes)]
        self._described: dict[int, Fields] = {}
        self._tensors: dict[int, Tensor] = {}
        self._free_uids = (uid for uid in itertools.count(1) if uid not in self._described)
        for number, given in enumerate(tensors):
            fields = Fields(f"entry {number} of the tensors", given)
            uid = fields.get("uid", int)
            if uid in self._described:
                fields.fail(f"the uid {uid} is used twice")
            fields.place, self._described[uid] = f"tensor {uid}", fields

    def read(self) -> None:
        for node in self._nodes:
            for uid in (*node.inputs, *node.outputs):
                if uid is not None and uid not in self._described:
                    node.fields.fail(f"no tensor has the uid {uid}")
        computed = {uid for node in self._nodes for uid in node.outputs}
        for uid in self._described:
            if uid not in computed:
                self._describe(uid, self._graph.tensor([1]))
        counts = []
        for node in _in_order(self._nodes):
            self._add(node)
            counts.append(node.fields.get("normalized_dim_count", int, 0))
        for uid, fields in self._described.items():
            if RAGGED_KEY in fields.present:
                self._make_ragged(self._tensors[uid], fields)
        fit_parameters(self._graph._nodes, counts)

    def _make_ragged(self, tensor: Tensor, fields: Fields) -> None:
        if (offsets := fields.get(RAGGED_KEY, int)) not in self._tensors:
            fields.fail(f"no tensor has the uid {offsets}, which its {RAGGED_KEY} gives")
        if fields.get("ragged_offset_multiplier", int, 1) != 1:
            fields.refuse("dnnjit's ragged offsets count elements, so 'ragged_offset_multiplier' must be 1")
        tensor.set_ragged_offset(self._tensors[offsets])

    def _dims(self, uid: int | None) -> list[int]:
        return [] if uid is None else self._described[uid].integers("dims", [])

    def _describe(self, uid: int, tensor: Tensor) -> None:
        fields = self._described[uid]
        for key in fields.present:
            if key.endswith(SUFFIX) and key != RAGGED_KEY:
                fields.refuse(f"dnnjit's tensors have no {key!r}")
        self._tensors[uid] = tensor.set_uid(uid).set_name(fields.get("name", str, ""))
        if fields.integers("dims", [] if tensor.get_is_virtual() else None):
            tensor.set_dim(self._dims(uid))
        tensor.set_stride(fields.integers("strides", [])).set_data_type(dtype := fields.data_type("data_type"))
        tensor.set_alignment(fields.get("alignment", int, 16)).set_is_virtual(fields.get("virtual", bool, False))
        if NAMES_KEY in fields.present:
            tensor.set_dim_names(fields.get(NAMES_KEY, list))
        value = fields.number("value" if "value" in fields.present else PREFIX + "value")
        if fields.get("is_runtime_pass_by_value", bool, False):
            tensor.set_is_pass_by_value(True)
        elif value is not None:
            if dtype is DataType.NOT_SET:
                types = {name.lower(): dtype for dtype, name in VALUE_TYPES.items()}
                tensor.set_data_type(fields.choice("value_type", types, "Float64Value"))
            tensor._declare(value=value)

    def _number(self, fields: Fields, inlined: Inlined) -> Tensor:
        """It takes the first uid that the file leaves free, which is the one it had unless uids were chosen."""
        value = fields.number(inlined.key)
        declared = Declared((1,), dtype=DataType.DOUBLE, value=inlined.default if value is None else float(value))
        tensor = self._graph._new_tensor("", declared).set_uid(next(self._free_uids))
        self._graph._automatic_uids.add(tensor.get_uid())
        return tensor

    def _add(self, node: _Node) -> None:
        fields, operation = node.fields, OPERATIONS[node.op]
        operands: list[Any] = [None if uid is None else self._tensors[uid] for uid in node.inputs]
        if inlined := operation.json.inlined:
            at = [port.name for port in operation.inputs].index(inlined.port)
            operands[at] = operands[at] or self._number(fields, inlined)
        if operation.inputs[last := len(operation.inputs) - 1].is_list:
            operands = [*operands[:last], operands[last:]]
        dims = self._dims(node.outputs[0]) or self._dims(next(iter(node.inputs), None))
        keywords = operation.json.read(reading := Reading(fields, dims, operands))
        keywords |= {"name": fields.get("name", str, ""), "compute_data_type": fields.data_type("compute_data_type")}
        while operands[-1] is None:  # the method has a default for it
            operands.pop()
        try:
            if operation.json.add:
                made = operation.json.add(self._graph, reading, keywords)
            else:  # by Builder's method, since a subclass may have other defaults
                made = getattr(Builder, node.op)(self._graph, *operands, **keywords)
        except Error as error:
            raise type(error)(f"{fields.place}: {str(error).removeprefix(fields.place + ': ')}") from None
        results = made if isinstance(made, tuple) else (made,)
        for port, uid, result in zip(operation.outputs, node.outputs, results):
            if uid is None:
                continue
            if result is None:
                fields.fail(f"its inputs do not give the output {operation.json.key(port.name).removesuffix(SUFFIX)!r}")
            self._describe(uid, result)
