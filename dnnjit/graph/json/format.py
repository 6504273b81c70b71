"""Graphs in hipDNN's JSON, read leniently and written strictly. docs/formats.md describes the format."""

from __future__ import annotations

import json
import math
from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

from dnnjit._dtypes import DataType
from dnnjit._errors import GraphError
from dnnjit._json import TYPE_NAMES, Fields, json_number
from dnnjit._spec import NodeSpec, TensorSpec
from dnnjit.graph.builder import MAX_NODES, Builder
from dnnjit.graph.inference import Resolved
from dnnjit.graph.json.reader import NAMES_KEY, RAGGED_KEY, VALUE_TYPES, Reader
from dnnjit.graph.tensor import Tensor
from dnnjit.operations import OPERATIONS
from dnnjit.operations.entry import PortName
from dnnjit.operations.json_form import PREFIX, Json

MAX_BYTES = 64 * 2**20
VERSION = 1  # of the node types and keys that dnnjit adds
_MAX_TENSORS = 12 * MAX_NODES  # no operation but concatenate has more ports
_VERSION_KEY = PREFIX + "version"


class Flags(NamedTuple):
    """Those that are set are keys of the graph."""

    is_dynamic_shape_enabled: bool = False
    weights_vary: bool = False
    saves_memory: bool = False


def _tensor(tensor: Tensor, spec: TensorSpec) -> Json:
    written: Json = {
        "uid": tensor.get_uid(),
        "name": tensor.get_name(),
        "data_type": TYPE_NAMES[spec.dtype],
        "dims": list(spec.dims),
        "strides": list(spec.strides),
        "virtual": tensor.get_is_virtual(),
        "alignment": spec.alignment,
        "is_runtime_pass_by_value": tensor.get_is_pass_by_value() and spec.value is None,
    }
    if (offsets := tensor.get_ragged_offset()) and not offsets.get_is_virtual():
        written[RAGGED_KEY] = offsets.get_uid()
    if (names := tensor.get_dim_names()) is not None:
        written[NAMES_KEY] = names
    if spec.value is None:
        return written
    if math.isfinite(spec.value):
        return written | {"value_type": VALUE_TYPES.get(spec.dtype, "Int32Value"), "value": spec.value}
    return written | {PREFIX + "value": json_number(spec.value)}


def _inlined_port(node: NodeSpec) -> int | None:
    operation = OPERATIONS[node.op]
    return operation.by_name(node.inputs)[operation.json.inlined.port] if operation.json.inlined else None


def _plain_numbers(resolved: Resolved) -> set[int]:
    """The constants that are written as a number in their node: reading that makes the very same tensor."""
    spec = resolved.spec
    uses = Counter(at for node in spec.nodes for at in node.inputs)

    def is_plain(at: int) -> bool:
        x, tensor = spec.tensors[at], resolved.tensors[at]
        is_anonymous = not tensor.get_name() and tensor.get_uid() in tensor._graph._automatic_uids
        is_number = x.value is not None and math.isfinite(x.value) and (x.dtype, x.dims) == (DataType.DOUBLE, (1,))
        return is_anonymous and is_number and uses[at] == 1

    return {at for at in map(_inlined_port, spec.nodes) if at is not None and is_plain(at)}


def _node(
    name: str, node: NodeSpec, tensors: Sequence[TensorSpec], uids: Sequence[int], numbers: Collection[int]
) -> Json:
    operation = OPERATIONS[node.op]
    form = operation.json

    def ports(described: Sequence[PortName], positions: Sequence[int | None]) -> Json:
        given = [None if at is None else uids[at] for at in positions]
        listed = given[len(described) - 1 :]
        named = {form.key(p.name): listed if p.is_list else uid for p, uid in zip(described, [*given, None, None])}
        return {k: uid for k, uid in named.items() if uid is not None or (form.writes_absent_ports and PREFIX not in k)}

    is_native = form.hipdnn_type and form.hipdnn_can_say(node, tensors)
    kind = form.hipdnn_type if is_native else PREFIX + node.op
    parameters = form.write(node, tensors)
    inputs = ports(operation.inputs, node.inputs) | parameters.pop("inputs", {})
    outputs = ports(operation.outputs, node.outputs) | parameters.pop("outputs", {})
    if form.inlined and (at := _inlined_port(node)) is not None and at in numbers:
        inputs[form.key(form.inlined.port)] = None
        parameters[form.inlined.group][form.inlined.key] = tensors[at].value
    connections = inputs | outputs if form.is_flat else {"inputs": inputs, "outputs": outputs}
    return {"name": name, "type": kind, "compute_data_type": TYPE_NAMES[node.compute], **connections, **parameters}


def _described(graph: Builder) -> list[Json]:
    """The tensors that the nodes use, and the inputs that were declared beside them."""
    resolved = graph._resolved()
    used = set(resolved.tensors)
    unused = (t for t in graph._tensors.values() if t not in used and t._declared.dims and not t.get_is_virtual())
    return [_tensor(tensor, resolved[tensor]) for tensor in (*resolved.tensors, *unused)]


def to_json(graph: Builder, flags: Flags) -> str:
    """Every type, dimension and stride is written out, so that no reader has to infer them as dnnjit does."""
    resolved = graph._resolved()
    uids, numbers = [tensor.get_uid() for tensor in resolved.tensors], _plain_numbers(resolved)
    tensors = [tensor for at, tensor in enumerate(_described(graph)) if at not in numbers]
    nodes = [
        _node(node.name, spec, resolved.spec.tensors, uids, numbers)
        for node, spec in zip(graph._nodes, resolved.spec.nodes)
    ]
    document: Json = {"name": graph.get_name()}
    document |= {f"{key}_data_type": TYPE_NAMES[dtype] for key, dtype in vars(graph._types).items()}
    words = (word for entry in (*tensors, *nodes) for word in (entry.get("type", ""), *entry, *entry.get("inputs", ())))
    if any(flags) or any(word.startswith(PREFIX) for word in words):
        document[_VERSION_KEY] = VERSION
    document |= {PREFIX + name: True for name, is_set in flags._asdict().items() if is_set}
    return json.dumps(document | {"tensors": tensors, "nodes": nodes}, indent=1, allow_nan=False)


def _parse(text: str | bytes) -> object:
    if not isinstance(text, str | bytes | bytearray):
        raise GraphError(f"a graph in JSON is a string or bytes, not a {type(text).__name__}")
    if len(text) > MAX_BYTES:
        raise GraphError(f"a graph file may have at most {MAX_BYTES // 2**20} MiB")
    try:
        return json.loads(text.removeprefix("\ufeff") if isinstance(text, str) else text)
    except RecursionError:
        raise GraphError("this JSON is nested too deeply to be a graph") from None
    except ValueError as error:
        raise GraphError(f"this is not valid JSON: {error}") from None


def load_json(graph: Builder, text: str | bytes) -> Flags:
    """Fill an empty graph and validate it."""
    fields = Fields("the graph", _parse(text))
    if (version := fields.get(_VERSION_KEY, int, VERSION)) > VERSION:
        fields.refuse(f"a newer dnnjit wrote it: {_VERSION_KEY} is {version}, and this one reads up to {VERSION}")
    nodes, tensors = fields.get("nodes", list), fields.get("tensors", list)
    for what, count, limit in (("nodes", len(nodes), MAX_NODES), ("tensors", len(tensors), _MAX_TENSORS)):
        if count > limit:
            fields.fail(f"it has {count:,} {what}; the limit is {limit:,}")
    graph.set_name(fields.get("name", str, ""))
    graph._set_types(**{key: fields.data_type(f"{key}_data_type", f"{key}_type") for key in vars(graph._types)})
    Reader(graph, tensors, nodes).read()
    _described(graph)  # so that whatever loads can be saved
    return Flags(*(fields.get(PREFIX + name, bool, False) for name in Flags._fields))
