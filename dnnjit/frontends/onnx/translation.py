"""Applying the table to a model's nodes, until they end or one needs what only running can tell."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import onnx

from dnnjit._errors import Error, GraphError, NotSupportedError
from dnnjit.frontends.onnx.algebra.patterns import recognised
from dnnjit.frontends.onnx.algebra.sizes import Dim, Unequal, agreed, is_same, symbol
from dnnjit.frontends.onnx.algebra.types import INT64, is_float
from dnnjit.frontends.onnx.algebra.values import (
    MOST_KNOWN,
    Value,
    cast,
    empty,
    known,
    placeholder,
    saturated,
    settled,
    widened,
)
from dnnjit.frontends.onnx.files.model import Body, Model, Node
from dnnjit.frontends.onnx.operators import RULES
from dnnjit.frontends.onnx.operators.table import NEWEST_OPSET, Requests, Step

SEED = "seed"  # a symbol that is drawn afresh for each run
_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype")


def check_operators(model: Model) -> None:
    """Refuse a model with all that dnnjit lacks of it."""
    lacked = set[str]()
    for node in model.body.all_nodes():
        if node.function:
            continue
        if node.op not in RULES:
            lacked.add(node.op)
        elif node.opset > NEWEST_OPSET and not _is_unchanged(node):
            lacked.add(f"{node.op} of opset {node.opset}")
        else:
            lacked.update(RULES[node.op].objections(node))
            for code in filter(None, map(node.attrs.get, _TYPE_ATTRIBUTES)):
                model.has_type(code if isinstance(code, int) else -1)
    if lacked or model.lacked:
        raise NotSupportedError(
            f"{model.storage.name} needs what dnnjit lacks: {', '.join(sorted(lacked | model.lacked))}"
        )


def _is_unchanged(node: Node) -> bool:
    if node.opset > onnx.defs.onnx_opset_version() or not onnx.defs.has(node.op):
        return False
    return bool(onnx.defs.get_schema(node.op, node.opset).since_version <= NEWEST_OPSET)


class Loop(NamedTuple):
    """One step, from placeholders to results, and what it is to be repeated on."""

    count: Dim
    states: list[Value]
    sequences: list[Value]
    places: list[Value]  # for the states and then the elements
    results: list[Value]  # the next states, and then what is collected


class Cut(Exception):
    """The node at hand needs a value's elements, or a loop's results. It is translated again once they are there."""

    def __init__(self, ordinal: int, request: Value | Loop) -> None:
        self.ordinal, self.request = ordinal, request


class Translation(Requests):
    def __init__(
        self, model: Model, position: int, values: dict[str, Value], answers: Mapping[int, list[Value]]
    ) -> None:
        """`answers` are for the first node's requests, by their order."""
        self._model, self.position, self.values, self.answers = model, position, values, dict(answers)
        self._requests = self._open_loops = 0
        self._read: dict[str, Value] = {}  # by the key of the value that was asked about

    def run(self) -> list[Value]:
        body = self._model.body
        for self.position in range(self.position, len(body.nodes)):  # noqa: B020
            self._apply(body.nodes[self.position], self.values)
            if self._read:
                self.values.update({name: self._read[x.key] for name, x in self.values.items() if x.key in self._read})
            self._requests, self.answers, self._read = 0, {}, {}
        return [self.values[name] for name in body.outputs]

    def read(self, value: Value) -> Value:
        self._requests += not self._open_loops
        if value.is_known:
            return value
        if value.key not in self._read:
            if int(value.count) > MOST_KNOWN:
                raise NotSupportedError(f"it needs the values of {value.shown} as sizes; the limit is {MOST_KNOWN}")
            if self._open_loops:
                raise NotSupportedError("the body of a loop has a size or a condition that depends on data")
            if self._requests not in self.answers:
                raise Cut(self._requests, value)
            (self._read[value.key],) = self.answers[self._requests]
        return self._read[value.key]

    def repeat(self, step: Step, count: Dim, states: Sequence[Value], sequences: Sequence[Value]) -> list[Value]:
        self._requests += 1
        if self._open_loops:
            raise NotSupportedError("the body of a loop has another loop")
        for sequence in sequences:
            (count,) = settled([agreed(count, sequence.dims[0], "the lengths of its sequences")])
        if self._requests in self.answers:
            return self.answers[self._requests]
        shapes = [(x.dims, x.dtype) for x in states] + [(x.dims[1:], x.dtype) for x in sequences]
        places = [placeholder(f"step {at}", *shape) for at, shape in enumerate(shapes)]
        self._open_loops += 1
        after, results = step(places[: len(states)], places[len(states) :])
        self._open_loops -= 1
        for old, new in zip(states, after, strict=True):
            if (old.rank, old.dtype) != (new.rank, new.dtype) or not all(a == b for a, b in zip(old.dims, new.dims)):
                raise NotSupportedError(f"its state changes from {old.dtype} {old.shown} to {new.dtype} {new.shown}")
        if is_same(count, 0):
            return [*states, *(empty([0, *x.dims], x.dtype) for x in results)]
        raise Cut(self._requests, Loop(count, list(states), list(sequences), places, [*after, *results]))

    def seed(self) -> Value:
        if self._open_loops:
            raise NotSupportedError("the body of a loop draws random numbers")
        self._requests += 1
        drawn = known(symbol(SEED) + (self.position << 16) + self._requests, INT64)
        return saturated(drawn, INT64)  # no longer known, so that nothing asks about its value

    def _call(self, body: Body, captured: Mapping[str, Value], *inputs: Value | None) -> list[Value]:
        values: dict[str, Any] = {**captured, **dict.fromkeys(body.inputs), **body.constants}
        values.update(zip(body.inputs, inputs))
        for node in body.nodes:
            self._apply(node, values)
        return [values[name] for name in body.outputs]

    def _definition(self, node: Node, inputs: Sequence[Value | None]) -> Body:
        schema: Any = onnx.defs.get_schema(node.op, node.opset)
        proto = onnx.helper.make_node(
            node.op, node.inputs, [name or f"unused {at}" for at, name in enumerate(node.outputs)]
        )
        defaults = {key: x.default_value for key, x in schema.attributes.items() if x.default_value.type}
        for key, given in node.attrs.items():
            proto.attribute.append(onnx.helper.make_attribute(key, given, attr_type=int(schema.attributes[key].type)))
        if versions := schema.context_dependent_function_opset_versions:
            types = [_type_proto(x).SerializeToString() for x in inputs]
            version = max([x for x in versions if x <= node.opset] or versions[:1])
            data = schema.get_context_dependent_function_with_opset_version(version, proto.SerializeToString(), types)
        else:
            data = schema.get_function_with_opset_version(schema.function_opset_versions[-1])
        if not data:
            raise GraphError("its inputs or attributes do not suit its definition")
        function = onnx.FunctionProto.FromString(data)
        function.attribute_proto.extend(defaults.values())
        del function.output[len(node.outputs) :]
        body = self._model.function(function, node.attrs)
        if lacked := sorted({inner.op for inner in body.all_nodes()} - RULES.keys()):
            raise NotSupportedError(f"its definition needs what dnnjit lacks: {', '.join(lacked)}")
        return body

    def _results(self, node: Node, values: Mapping[str, Value]) -> Sequence[Value | None]:
        inputs = [values[name] if name else None for name in node.inputs]
        if node.function:
            return self._call(node.function, {}, *inputs)
        if (rule := RULES[node.op]).translate is None:
            return self._call(self._definition(node, inputs), {}, *inputs)
        captured = {inner: values[name] for inner, name in node.captured.items()}
        attrs = {key: Closure(x, captured, self._call) if isinstance(x, Body) else x for key, x in node.attrs.items()}
        attrs |= {"node": node} if "node" in rule.keywords else {}
        while inputs and inputs[-1] is None:
            inputs.pop()
        made = rule.translate(*([x and widened(x) for x in inputs] if rule.widens else inputs), **attrs)
        made = [recognised(made)] if isinstance(made, Value) else made
        if rule.widens and inputs[0] and is_float(inputs[0].dtype):
            return [cast(x, inputs[0].dtype) if x and is_float(x.dtype) else x for x in made]
        return list(made)

    def _apply(self, node: Node, values: dict[str, Value]) -> None:
        try:
            results = self._results(node, values)
            for at, name in enumerate(node.outputs):
                if name and (at >= len(results) or results[at] is None):
                    raise NotSupportedError(f"dnnjit lacks its output number {at + 1}")
                values.update({name: results[at]} if name else {})  # type: ignore[dict-item]
        except Unequal as error:
            raise Unequal(f"{node}: {error}", error.difference) from None
        except Error as error:
            raise (NotSupportedError if isinstance(error, NotSupportedError) else GraphError)(
                f"{node}: {error}"
            ) from None
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
            raise GraphError(f"{node}: its inputs or attributes are not valid ({error})") from error


def _type_proto(x: Value | None) -> onnx.TypeProto:
    if x is None:
        return onnx.TypeProto()
    dims = [dim if type(dim) is int else None for dim in x.dims]
    return onnx.helper.make_tensor_type_proto(onnx.helper.np_dtype_to_tensor_dtype(x.dtype), dims)


class Closure(NamedTuple):
    """A graph that is an attribute, as a function of values."""

    body: Body
    captured: Mapping[str, Value]
    call: Callable[..., list[Value]]

    def __call__(self, *inputs: Value) -> list[Value]:
        return self.call(self.body, self.captured, *inputs)
