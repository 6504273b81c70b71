"""Running one piece of a torch graph as one dnnjit graph."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from dnnjit._errors import GraphError, NotSupportedError
from dnnjit.cache.bundle import write_whole
from dnnjit.graph.graph import Graph
from dnnjit.graph.jit_arrays import shared_handle, torch_place
from dnnjit.graph.tensor import Tensor
from dnnjit.interop.torch_memory import Spare
from dnnjit.interop.torch_partition import Piece
from dnnjit.interop.torch_sizes import Formulas, Shaped, Sizes, eager_order
from dnnjit.interop.torch_translation import Translation
from dnnjit.interop.torch_weights import Prepared
from dnnjit.runtime.handle import Handle, get_stream

Values: TypeAlias = dict[Node, Any]

KEPT_SHAPES = 64
_KEPT_BINDINGS = 8  # each may hold a packed copy of the weights


class FallbackWarning(UserWarning):
    """Some of a model's operations are left to torch."""


@dataclass(frozen=True)
class Options:
    fallback: bool = True
    record: str | Path | None = None
    device: str | None = None
    prepare_weights: bool = True

    def leave_to_torch(self, what: str) -> None:
        if not self.fallback:
            raise NotSupportedError(f"the option fallback is off, and dnnjit cannot run {what}")
        warnings.warn(f"dnnjit leaves to torch {what}", FallbackWarning, stacklevel=2)


def run_in_torch(node: Node, values: Values) -> None:
    values[node] = node.target(*map_arg(node.args, values.__getitem__), **map_arg(node.kwargs, values.__getitem__))


def in_eager_layout(tensor: Any, shaped: Shaped) -> Any:
    """Torch's nodes were traced for eager code's layouts, which dnnjit does not keep for its own tensors."""
    if not isinstance(shaped, Shaped) or tensor.stride() == shaped.strides or len(shaped.dims) < 3:
        return tensor
    order = eager_order(shaped)
    return tensor.permute(order).contiguous().permute([order.index(axis) for axis in range(len(order))])


@dataclass(eq=False)
class _Built:
    graph: Graph
    constants: list[tuple[Tensor, Node]]
    variables: list[tuple[Tensor, Node]]  # with the outputs that overwrite them
    outputs: list[tuple[Tensor, Node, list[int], list[int], torch.dtype]]
    numbers: dict[Tensor, int]


class Region:
    def __init__(
        self,
        piece: Piece,
        formulas: Formulas,
        device: torch.device,
        options: Options,
        name: str,
        constants: Collection[Node] = (),
        recycled: Collection[Node] = (),
    ) -> None:
        self._piece, self._device, self._options, self._name = piece, device, options, name
        self._constants = {node for node in piece.inputs if node in constants}
        self._variables = [node for node in piece.inputs if node not in constants]
        self._is_dynamic = any(map(formulas.varies, piece.nodes))
        self._built: dict[object, _Built | None] = {}
        self._spares = {node: Spare() for node in piece.outputs if node in recycled and device.type == "cpu"}
        self._lock = threading.Lock()

    def _current_handle(self) -> Handle:
        device, stream = torch_place(self._device)
        return shared_handle(self._options.device or device, stream)

    def __call__(self, values: Values, sizes: Sizes, prepared: Prepared | None) -> None:
        key = (sizes.key, *[values[node].stride() for node in self._variables])
        with self._lock:
            built = self._built.pop(key) if key in self._built else self._build(values, sizes)
            _keep(self._built, key, built, KEPT_SHAPES)
            if built is not None:
                for _, node, dims, strides, dtype in built.outputs:
                    allocate = self._spares.get(node, torch.empty_strided)
                    values[node] = allocate(dims, strides, dtype=dtype, device=self._device)
                run = self._bound(built, values, prepared) if prepared and built.constants else built.graph.execute
        if built is None:
            return self._run_in_torch(values, sizes)
        pack: dict[Any, Any] = {tensor: values[node].data_ptr() for tensor, node in built.variables}
        pack.update({output[0]: values[output[1]].data_ptr() for output in built.outputs})
        pack.update(built.numbers)
        run(pack, handle=self._current_handle())

    def _bound(self, built: _Built, values: Values, prepared: Prepared) -> Any:
        bindings = prepared.bound.setdefault(self, {})
        run = bindings.pop(built, None)
        if run is None:
            constants = {tensor: values[node].data_ptr() for tensor, node in built.constants}
            handle = self._current_handle()
            handle.device.synchronize(get_stream(handle))  # `bind` works on the stream that the graph was built on
            run = built.graph.bind(constants)
        _keep(bindings, built, run, _KEPT_BINDINGS)
        return run

    def _build(self, values: Values, sizes: Sizes) -> _Built | None:
        piece = self._piece
        graph = Graph(
            self._name, torch.float32, handle=self._current_handle(), is_dynamic_shape_enabled=self._is_dynamic
        )
        translation = Translation(graph, sizes)
        try:
            inputs = [(translation.add_input(node, values[node].stride()), node) for node in piece.inputs]
            for node in piece.nodes:
                translation.add_node(node)
            made = {node: translation.add_output(node, any_layout=node in piece.any_layout) for node in piece.outputs}
            used = set(graph._resolved().tensors)
        except (GraphError, NotSupportedError) as error:
            self._options.leave_to_torch(f"{len(piece.nodes)} operations at these input sizes: {error}")
            return None
        if self._options.record is not None:
            folder = Path(self._options.record)
            folder.mkdir(parents=True, exist_ok=True)
            write_whole(folder / f"{self._name}-{graph.key()[:16]}.json", graph.to_json().encode())
        graph.build()
        variables = [(tensor, node) for tensor, node in inputs if tensor in used and node not in self._constants]
        variables += [(made.pop(new), old) for new, old in piece.in_place.items()]
        outputs = [
            (tensor, node, list(sizes[node].dims), tensor.get_stride()[: len(sizes[node].dims)], sizes[node].dtype)
            for node, tensor in made.items()
        ]
        constants = [(tensor, node) for tensor, node in inputs if tensor in used and node in self._constants]
        numbers = {tensor: number for tensor, number in translation.numbers.items() if tensor in used}
        return _Built(graph, constants, variables, outputs, numbers)

    def _run_in_torch(self, values: Values, sizes: Sizes) -> None:
        own = {node: in_eager_layout(values[node], sizes[node]) for node in self._piece.inputs}
        for node in self._piece.nodes:
            own.update({number: sizes[number] for number in node.all_input_nodes if number not in own})
            run_in_torch(node, own)
        values.update({node: own[node] for node in self._piece.outputs})
        for new, old in self._piece.in_place.items():
            values[old].copy_(own[new])


def _keep(recent: dict[Any, Any], key: object, value: object, limit: int) -> None:
    recent[key] = value
    if len(recent) > limit:
        del recent[next(iter(recent))]
