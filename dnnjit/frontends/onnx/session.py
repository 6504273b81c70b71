"""ONNX Runtime's interface to a model."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from dnnjit._errors import GraphError
from dnnjit.frontends.onnx.entry import Port, described, inputs_of
from dnnjit.frontends.onnx.files.model import Model
from dnnjit.frontends.onnx.pieces import Weights
from dnnjit.frontends.onnx.running import Runner
from dnnjit.frontends.onnx.stages import Program
from dnnjit.frontends.onnx.translation import check_operators
from dnnjit.runtime.handle import create_handle


class ModelMetadata(NamedTuple):
    producer_name: str
    graph_name: str
    graph_description: str
    domain: str
    description: str
    version: int
    custom_metadata_map: dict[str, str]


def _listed(names: Any) -> str:
    return ", ".join(map(repr, names))


class InferenceSession:
    """An ONNX model on one device. `sess_options`, `providers` and their options are accepted, and change nothing."""

    def __init__(
        self,
        path_or_bytes: str | os.PathLike[str] | bytes,
        sess_options: object = None,
        providers: object = None,
        provider_options: object = None,
        *,
        device: str | None = None,
        **ignored: object,
    ) -> None:
        if isinstance(path_or_bytes, bytearray | memoryview):
            path_or_bytes = bytes(path_or_bytes)
        if not isinstance(path_or_bytes, str | os.PathLike | bytes):
            raise GraphError(f"a model is a path or bytes, not a {type(path_or_bytes).__name__}")
        self._model = model = Model(path_or_bytes)
        check_operators(model)
        graph = model.proto.graph
        self._inputs = {given.name: given for given in inputs_of(model)}
        self._required = [name for name in self._inputs if name not in model.body.constants]
        self._outputs = list(map(described, graph.output))
        self._places = {port.name: at for at, port in enumerate(self._outputs)}
        weights = Weights(model.storage, create_handle(device))
        weights.labels = {given.slot: f"the input {name!r}" for name, given in self._inputs.items()}
        self._runner = Runner(Program(model, weights))

    def get_inputs(self) -> list[Port]:
        return [self._inputs[name].port for name in self._required]

    def get_overridable_initializers(self) -> list[Port]:
        return [given.port for name, given in self._inputs.items() if name not in self._required]

    def get_outputs(self) -> list[Port]:
        return list(self._outputs)

    def get_providers(self) -> list[str]:
        return ["DnnjitExecutionProvider"]

    def get_modelmeta(self) -> ModelMetadata:
        model, graph = self._model.proto, self._model.proto.graph
        custom = {entry.key: entry.value for entry in model.metadata_props}
        about = model.domain, model.doc_string, model.model_version
        return ModelMetadata(model.producer_name, graph.name, graph.doc_string, *about, custom)

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: object = None
    ) -> list[Any]:
        """The named outputs, or all. They are arrays of the feeds' library, on the feeds' device."""
        if not isinstance(input_feed, Mapping):
            raise GraphError(f"the feed maps the inputs' names to arrays; it is not a {type(input_feed).__name__}")
        if unknown := [name for name in input_feed if name not in self._inputs]:
            raise GraphError(f"the model has no input {_listed(unknown)}: its inputs are {_listed(self._required)}")
        if missing := [name for name in self._required if input_feed.get(name) is None]:
            raise GraphError(f"the feed lacks the input {_listed(missing)}")
        if isinstance(output_names, str):
            raise GraphError(f"the outputs' names are a list, such as [{output_names!r}], or None for all")
        if unknown := [name for name in output_names or () if name not in self._places]:
            raise GraphError(f"the model has no output {_listed(unknown)}: its outputs are {_listed(self._places)}")
        feeds = [(given, array) for name, given in self._inputs.items() if (array := input_feed.get(name)) is not None]
        results = self._runner.run(feeds)
        return [results[self._places[name]] for name in output_names] if output_names else results
