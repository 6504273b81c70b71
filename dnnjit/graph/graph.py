"""The Graph: its lifecycle, with the ways to look inside it, tune it and save it."""

from __future__ import annotations

import os
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Self

from dnnjit import cache
from dnnjit._dtypes import DataType, to_data_type
from dnnjit._errors import Error, GraphError
from dnnjit.cache.bundle import write_whole
from dnnjit.graph.explanation import explain
from dnnjit.graph.inference import GraphTypes
from dnnjit.graph.lifecycle import Lifecycle
from dnnjit.runtime.handle import Handle, checked

if TYPE_CHECKING:
    from dnnjit.graph.kernels import Kernel
    from dnnjit.graph.tuning import Timing

_SERIALIZED_GRAPH = "graph.json"


class Graph(Lifecycle):
    """Operations on tensors, which `build` fuses and compiles for one device."""

    def __init__(
        self,
        name: str = "",
        io_data_type: object = DataType.NOT_SET,
        intermediate_data_type: object = DataType.NOT_SET,
        compute_data_type: object = DataType.NOT_SET,
        handle: Handle | None = None,
        *,
        is_dynamic_shape_enabled: bool = False,
    ) -> None:
        types = GraphTypes(*map(to_data_type, (io_data_type, intermediate_data_type, compute_data_type)))
        super().__init__(str(name), types, handle, is_dynamic_shape_enabled)

    def key(self) -> str:
        """The graph hash. Names, uids and the device are no part of it."""
        return self._validated().spec.key

    def explain(self) -> str:
        """Which nodes went into which kernel, and why each split happened. It compiles nothing."""
        return explain(self._name or "graph", self._plan(), [node.name for node in self._nodes])

    @property
    def kernels(self) -> list[Kernel]:
        """The built kernels, in launch order."""
        from dnnjit.graph.kernels import kernels_of

        plan, tensors = self._built_plan(), self._resolved().tensors
        names, uids = [tensor.get_name() for tensor in tensors], [tensor.get_uid() for tensor in tensors]
        return kernels_of(plan, names, uids, [node.name for node in self._nodes])

    def autotune(self) -> list[Timing]:
        """Verify and time the listed plans on data of their own, and remember each kernel's fastest schedule.

        Gives the timings, the selected plan first. A kernel that any graph has tuned here keeps its winner.
        """
        from dnnjit.graph.tuning import autotune

        with self._lock:
            return autotune(self)

    def to_json(self) -> str:
        from dnnjit.graph.json.format import Flags, to_json

        return to_json(self, Flags(self._is_dynamic, self._weights_vary, self._saves_memory))

    @classmethod
    def from_json(
        cls, text: str | bytes, handle: Handle | None = None, *, is_dynamic_shape_enabled: bool = False
    ) -> Self:
        from dnnjit.graph.json.format import load_json

        graph = cls(handle=handle)
        flags = load_json(graph, text)
        graph.set_weights_vary(flags.weights_vary)._saves_memory = flags.saves_memory
        return graph.set_dynamic_shape_enabled(flags.is_dynamic_shape_enabled or is_dynamic_shape_enabled)

    def serialize(self) -> bytes:
        """The graph with its selected plan, built."""
        entries = self._planner()[0].entries_for_plan(self._built_plan())
        return cache.pack_bundle({_SERIALIZED_GRAPH: self.to_json().encode(), **entries})

    def deserialize(self, handle: Handle | bytes | None = None, data: bytes | None = None) -> None:
        """`deserialize([handle,] data)`: become the serialized graph, built. If that fails, nothing changes.

        On the kind of device that it was serialized on, nothing is compiled.
        """
        given, data = (None, handle) if data is None else (handle, data)  # type: ignore[assignment]
        if not isinstance(data, bytes | bytearray | memoryview):
            raise GraphError(f"deserialize takes the bytes that serialize gave, not a {type(data).__name__}")
        try:
            bundle = cache.Bundle(bytes(data), "the serialized graph")
        except Error as error:
            raise GraphError(str(error)) from error
        if (text := bundle.get(_SERIALIZED_GRAPH)) is None:
            raise GraphError("the data is damaged, or is not a serialized graph")
        loaded = self.from_json(text, self._handle if given is None else checked(given))
        loaded._carried, loaded._filters = [bundle], self._filters
        loaded.build()
        for tensor in self._tensors.values():
            tensor._graph = loaded  # they are no longer this graph's
        for tensor in loaded._tensors.values():
            tensor._graph = self
        self.__dict__, loaded.__dict__ = loaded.__dict__, self.__dict__

    def _warm(self) -> dict[str, bytes]:
        """Compile all that this graph and its family could need, and give it as a bundle's entries."""
        with self._lock:
            provider = self._planner()[0]
            return {f"graph/{provider.family.key}": self.to_json().encode(), **provider.entries_for_family()}

    def _record(self, key: str) -> None:
        if folder := os.environ.get("DNNJIT_LOG_GRAPH_DIR"):
            path = Path(folder, f"{key[:32]}.json")
            try:
                if not path.exists():
                    path.parent.mkdir(parents=True, exist_ok=True)
                    write_whole(path, self.to_json().encode())
            except OSError as error:
                message = f"graphs cannot be saved in DNNJIT_LOG_GRAPH_DIR, {folder}: {error.strerror}"
                warnings.warn(message, RuntimeWarning, stacklevel=1)
