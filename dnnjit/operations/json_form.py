"""How an operation looks in JSON, beyond its ports."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple, TypeAlias

from dnnjit._json import Fields, json_number
from dnnjit._spec import NodeSpec, TensorSpec

Json: TypeAlias = dict[str, Any]
Tensors: TypeAlias = Sequence[TensorSpec]

PREFIX = "dnnjit."  # of the types and keys that hipDNN lacks
SUFFIX = "_tensor_uid"
AXIS = "axis" + SUFFIX  # a number, despite its name


class Reading(NamedTuple):
    fields: Fields
    dims: list[int]  # of the first output, or if the file has none, of the first input
    arguments: list[Any]  # for the operation's method: its inputs, unless `read` changes them

    def has(self, port: str) -> bool:
        return port + SUFFIX in self.fields.present


class Inlined(NamedTuple):
    """A port for which hipDNN also takes a plain number, under `key` in the node's `group`."""

    port: str
    group: str
    key: str
    default: float


class JsonForm(NamedTuple):
    hipdnn_type: str = ""  # empty if hipDNN lacks the operation
    write: Callable[[NodeSpec, Tensors], Json] = lambda node, tensors: {}
    read: Callable[[Reading], Json] = lambda node: {}  # keywords for the operation's method
    hipdnn_can_say: Callable[[NodeSpec, Tensors], bool] = lambda node, tensors: True
    port_names: Mapping[str, str] = MappingProxyType({})  # where they differ from the operation's
    other_keys: Sequence[str] = ()  # that end as a port's does, and are no port
    is_flat: bool = False  # its ports are on the node itself
    writes_absent_ports: bool = True  # as null
    inlined: Inlined | None = None
    # Adds the node to a graph and gives a result for each port, where `read` and the method could not say every node.
    add: Callable[[Any, Reading, Json], tuple[Any, ...]] | None = None

    def key(self, port: str) -> str:
        return self.port_names.get(port, port) + SUFFIX


def written(node: NodeSpec, keys: Iterable[str]) -> Json:
    found = {key: node.attrs[key] for key in keys}
    return {key: list(value) if isinstance(value, tuple) else json_number(value) for key, value in found.items()}


def attributes(**kinds: type) -> JsonForm:
    """For an operation whose attributes are its method's parameters: each a plain value or a list of integers."""

    def value(fields: Fields, key: str) -> object:
        if kinds[key] is list:
            return fields.integers(key)
        return fields.number(key) if kinds[key] is float else fields.get(key, kinds[key])

    return JsonForm("", lambda node, _: written(node, kinds), lambda node: {k: value(node.fields, k) for k in kinds})


def spellings(names: Iterable[str]) -> dict[str, str]:
    """Each mode under the names that it may have in a file."""
    names = list(names)
    return {name.lower(): name for name in names} | {
        f"{name.lower()}_op": name for name in ("MAX", "MIN") if name in names
    }
