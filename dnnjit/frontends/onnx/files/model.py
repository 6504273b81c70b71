"""A model's graphs as plain data, without the nodes that repeat another or that nothing needs."""

from __future__ import annotations

import graphlib
import itertools
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import onnx

from dnnjit._errors import GraphError
from dnnjit.frontends.onnx.algebra.types import from_code, is_supported, type_name
from dnnjit.frontends.onnx.algebra.values import Value, weight
from dnnjit.frontends.onnx.files.storage import Storage

_DEEPEST = 32  # graphs and functions within each other
_MOST_NODES = 1_000_000


class Node(NamedTuple):
    op: str  # with its domain, unless that is ONNX's own
    name: str
    inputs: tuple[str, ...]  # "" for one that is left out
    outputs: tuple[str, ...]
    attrs: dict[str, Any]
    opset: int
    captured: dict[str, str]  # for each name that its graphs take from around them, the name here
    function: Body | None = None  # if the model defines the operator

    @property
    def reads(self) -> list[str]:
        return [name for name in (*self.inputs, *self.captured.values()) if name]

    def __str__(self) -> str:
        return f"node {self.name or next(iter(self.outputs), '')!r} ({self.op})"


class Body(NamedTuple):
    inputs: list[str]
    nodes: list[Node]
    outputs: list[str]
    constants: dict[str, Value]
    captured: list[str]

    def all_nodes(self) -> Iterable[Node]:
        for node in self.nodes:
            yield node
            for inner in (node.function, *node.attrs.values()):
                yield from inner.all_nodes() if isinstance(inner, Body) else ()


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _opsets(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    return {_domain(entry.domain): entry.version for entry in imports}


def _in_order(nodes: Sequence[onnx.NodeProto], reads: list[list[str]]) -> Sequence[int]:
    """The format asks for this, but some optimisers do not sort."""
    makers = {name: at for at, node in enumerate(nodes) for name in node.output if name}
    needs = {at: {makers[name] for name in names if name in makers} for at, names in enumerate(reads)}
    if all(earlier < at for at in needs for earlier in needs[at]):
        return range(len(nodes))
    try:
        return list(graphlib.TopologicalSorter(needs).static_order())
    except graphlib.CycleError as error:
        raise GraphError(f"the node {nodes[error.args[1][0]].name!r} depends on its own result") from None


class Model:
    def __init__(self, given: str | os.PathLike[str] | bytes) -> None:
        self.storage = Storage(given)
        self.proto, tensors = self.storage.parsed()
        self.lacked: set[str] = set()  # the types and kinds of data that dnnjit does not have
        self._identities, self._node_count = itertools.count(), 0
        self._functions = {(_domain(f.domain), f.name, f.overload): f for f in self.proto.functions}
        graph = self.proto.graph
        self.body = self._graph(graph, tensors, _opsets(self.proto.opset_import), {}, 0)
        if self.body.captured:
            raise GraphError(f"nothing in {self.storage.name} gives the value {self.body.captured[0]!r}")
        for port in (*graph.input, *graph.output):
            kind = port.type.WhichOneof("value")
            if kind not in ("tensor_type", None):
                self.lacked.add(f"the type {kind.removesuffix('_type')}")
            elif port.name in self.body.inputs or port.type.tensor_type.elem_type:
                self.has_type(port.type.tensor_type.elem_type)
        del self.proto.graph.node[:]

    def has_type(self, code: int) -> bool:
        if not is_supported(code):
            self.lacked.add(f"the type {type_name(code)}")
        return is_supported(code)

    def _tensor(self, tensor: onnx.TensorProto, raw: memoryview | None = None) -> Any:
        if not self.has_type(tensor.data_type):
            return None
        return weight(self.storage.array(tensor, raw), from_code(tensor.data_type), next(self._identities))

    def _graph(
        self, graph: Any, tensors: Iterable[Any], opsets: dict[str, int], given: Mapping[str, Any], depth: int
    ) -> Body:
        if graph.sparse_initializer:
            self.lacked.add("the type sparse_tensor")
        constants = {tensor.name: self._tensor(tensor, raw) for tensor, raw in tensors}
        constants |= dict.fromkeys((tensor.values.name for tensor in graph.sparse_initializer), None)
        inputs, outputs = ([port.name for port in ports] for ports in (graph.input, graph.output))
        return self._body(inputs, graph.node, outputs, constants, opsets, given, depth)

    def function(self, function: onnx.FunctionProto, attrs: Mapping[str, Any], depth: int = 0) -> Body:
        """With the attributes that its nodes refer to filled in."""
        opsets = _opsets(self.proto.opset_import) | _opsets(function.opset_import)
        given = {x.name: self._attribute(x, opsets, {}, depth) for x in function.attribute_proto} | dict(attrs)
        return self._body(list(function.input), function.node, list(function.output), {}, opsets, given, depth)

    def _attribute(
        self, proto: onnx.AttributeProto, opsets: dict[str, int], given: Mapping[str, Any], depth: int
    ) -> Any:
        if proto.ref_attr_name:
            return given.get(proto.ref_attr_name)
        if proto.type == proto.TENSOR:
            return self._tensor(proto.t)
        if proto.type == proto.GRAPH:
            return self._graph(proto.g, [(x, None) for x in proto.g.initializer], opsets, given, depth + 1)
        try:
            found = onnx.helper.get_attribute_value(proto)
        except ValueError:
            raise GraphError(f"the attribute {proto.name!r} has no type that ONNX defines") from None
        if proto.type == proto.STRINGS:
            return [text.decode(errors="replace") for text in found]
        return found.decode(errors="replace") if isinstance(found, bytes) else found

    def _node(self, proto: onnx.NodeProto, opsets: dict[str, int], given: Mapping[str, Any], depth: int) -> Node:
        attrs = {
            x.name: found for x in proto.attribute if (found := self._attribute(x, opsets, given, depth)) is not None
        }
        captured = {name: name for x in attrs.values() if isinstance(x, Body) for name in x.captured}
        if not all(isinstance(text, str) for text in (proto.domain, proto.op_type, *attrs)):
            raise GraphError(f"{self.storage.name} is damaged: an operator's or an attribute's name is not UTF-8")
        domain = _domain(proto.domain)
        own = self._functions.get((domain, proto.op_type, proto.overload))
        op = f"{domain}.{proto.op_type}" if domain else proto.op_type
        function = own and self.function(own, attrs, depth + 1)
        return Node(
            op, proto.name, tuple(proto.input), tuple(proto.output), attrs, opsets.get(domain, 1), captured, function
        )

    def _body(
        self,
        inputs: list[str],
        protos: Sequence[onnx.NodeProto],
        outputs: list[str],
        constants: dict[str, Any],
        opsets: dict[str, int],
        given: Mapping[str, Any],
        depth: int,
    ) -> Body:
        self._node_count += len(protos)
        if depth > _DEEPEST or (depth and self._node_count > _MOST_NODES):
            raise GraphError(
                f"functions and graphs may be nested {_DEEPEST} deep, and have {_MOST_NODES:,} nodes in all"
            )
        read = [self._node(proto, opsets, given, depth) for proto in protos]
        nodes, first, renamed = [], dict[object, Node](), dict[str, str]()
        for node in map(read.__getitem__, _in_order(protos, [node.reads for node in read])):
            node = node._replace(
                inputs=tuple([renamed.get(name, name) for name in node.inputs]),
                captured={inner: renamed.get(name, name) for inner, name in node.captured.items()},
            )
            attrs = [(key, x.key if isinstance(x, Value) else x) for key, x in node.attrs.items()]
            is_unique = node.op.startswith("Random") or node.function or any(isinstance(x, Body) for _, x in attrs)
            key = id(node) if is_unique else (node.op, node.inputs, repr(attrs), *map(bool, node.outputs))
            if (same := first.setdefault(key, node)) is node:
                nodes.append(node)
            else:
                renamed.update(zip(node.outputs, same.outputs))
        outputs = [renamed.get(name, name) for name in outputs]
        needed, live = dict.fromkeys(outputs), []
        for node in reversed(nodes):
            if any(name in needed for name in node.outputs):
                live.append(node._replace(outputs=tuple([name if name in needed else "" for name in node.outputs])))
                needed.update(dict.fromkeys(node.reads))
        own = {*inputs, *constants, *(name for node in live for name in node.outputs)}
        return Body(inputs, live[::-1], outputs, constants, [name for name in needed if name not in own])
