"""Running one piece of a torch graph as one dnnjit graph."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from dnnjit._errors import GraphError, NotSupportedError
from dnnjit._files import write_whole
from dnnjit._forking import Lock
from dnnjit.frontends.shared.callers import shared_handle, torch_place
from dnnjit.frontends.torch.built import Built, General, Ports, Translated, Values
from dnnjit.frontends.torch.memory import Spare
from dnnjit.frontends.torch.operands import is_plain, may_be_dual
from dnnjit.frontends.torch.options import BackendOptions
from dnnjit.frontends.torch.partition import Piece
from dnnjit.frontends.torch.sizes import ConcreteSizes, Formulas, Shaped
from dnnjit.frontends.torch.tuning import tune
from dnnjit.frontends.torch.weights import Prepared
from dnnjit.graph.graph import Graph
from dnnjit.runtime.arrays import HOST
from dnnjit.runtime.executor import Executor
from dnnjit.runtime.handle import Handle, get_stream

KEPT_SHAPES = 64
_KEPT_GRAPHS = 8  # of those that serve many shapes


def run_in_torch(node: Node, values: Values) -> None:
    values[node] = node.target(*map_arg(node.args, values.__getitem__), **map_arg(node.kwargs, values.__getitem__))


def in_eager_layout(tensor: Any, shaped: Shaped) -> Any:
    """Torch's nodes were traced for eager code's layouts, which dnnjit does not keep for its own tensors."""
    if not isinstance(shaped, Shaped) or tensor.stride() == shaped.strides or len(shaped.dims) < 3:
        return tensor
    order = sorted(range(len(shaped.dims)), key=lambda axis: (-shaped.strides[axis], shaped.dims[axis] == 1))
    return tensor.permute(order).contiguous().permute([order.index(axis) for axis in range(len(order))])


class Region:
    def __init__(
        self,
        piece: Piece,
        formulas: Formulas,
        device: torch.device,
        options: BackendOptions,
        name: str,
        constants: Collection[Node] = (),
        recycled: Collection[Node] = (),
    ) -> None:
        self._piece, self._device, self._options, self._name = piece, device, options, name
        self._constants = {node for node in piece.inputs if node in constants}
        self._variables = [node for node in piece.inputs if node not in constants]
        self._types = {node: formulas.example[node].dtype for node in [*piece.inputs, *piece.in_place.values()]}
        self._variable_types = {node: dtype for node, dtype in self._types.items() if node not in self._constants}
        self._general: deque[General] = deque(maxlen=_KEPT_GRAPHS)
        self._built: dict[object, Built | None] = {}
        self._spares = {node: Spare() for node in piece.outputs if node in recycled and device.type == "cpu"}
        # An address is quickest, but a GPU that is given the host's tensors must see that they need copying.
        is_copied = device.type == "cpu" and options.device and self._current_handle().device.dlpack != HOST
        self._passed: Callable[[Any], Any] = (lambda tensor: tensor) if is_copied else torch.Tensor.data_ptr
        self._lock = Lock()

    def _current_handle(self) -> Handle:
        device, stream = torch_place(self._device)
        chosen = shared_handle(self._options.device or device, stream)
        # An architecture that is only being recorded for leaves the results to the tensors' own device.
        return chosen if chosen.device.can_execute or self._options.record is None else shared_handle(device, stream)

    def __call__(self, values: Values, sizes: ConcreteSizes, prepared: Prepared | None) -> None:
        # Weights that have been bound are the very tensors that passed before.
        types = self._variable_types if prepared and self in prepared.users and not may_be_dual() else self._types
        if unusual := [node for node, dtype in types.items() if not is_plain(values[node], dtype)]:
            return self._run_on_copies(unusual, values, sizes)
        with self._lock:
            if built := self._built_for(values, sizes):
                for _, node, dims, strides, dtype in built.outputs:
                    allocate = self._spares.get(node, torch.empty_strided)
                    values[node] = allocate(dims, strides, dtype=dtype, device=self._device)
                prepared = prepared if built.constants else None
                given = built.variables if prepared else built.variables + built.constants
                if built.wants_tuning:
                    self._tune(built, values, given, built.constants if prepared else [])
                run = self._bound(built, values, prepared) if prepared else self._unbound(built)
        if built is None:
            return self._run_in_torch(values, sizes)
        pack: dict[Any, Any] = {tensor: self._passed(values[node]) for tensor, node in given}
        pack.update({output[0]: self._passed(values[output[1]]) for output in built.outputs})
        pack.update(built.by_value(values))
        run(pack, handle=self._current_handle())
        for new, old in built.copied_back.items():
            values[old].copy_(values.pop(new))

    def derive(self, values: Values, sizes: ConcreteSizes, known: dict[object, list[Any]]) -> Values:
        """The piece's results. If `known` has those of an equal graph on the same memory, it does not run."""
        with self._lock:
            built = self._built_for(values, sizes)
        key: object = self
        nodes = self._piece.outputs
        if built:
            position = {tensor: at for at, tensor in enumerate(built.graph._resolved().tensors)}
            pack = {tensor: values[node].data_ptr() for tensor, node in built.variables} | built.by_value(values)
            key = built.graph.key(), frozenset((position[tensor], given) for tensor, given in pack.items())
            nodes = [output[1] for output in sorted(built.outputs, key=lambda output: position[output[0]])]
        if key not in known:
            self(values, sizes, None)
            self._finish()
            known[key] = [values[node] for node in nodes]
        return dict(zip(nodes, known[key]))

    def _finish(self) -> None:
        """What is kept may next be read on another stream."""
        handle = self._current_handle()
        handle.device.synchronize(get_stream(handle))

    def _built_for(self, values: Values, sizes: ConcreteSizes) -> Built | None:
        key = (sizes.key, *[values[node].stride() for node in self._variables])
        built = self._built.pop(key) if key in self._built else self._build(values, sizes)
        _keep(self._built, key, built)
        return built

    def _unbound(self, built: Built) -> Executor:
        if built.unbound is None and built.origin:
            built.unbound = built.resize(self._unbound(built.origin))
        if built.unbound is None:
            built.unbound = built.graph._bind_sharing(None, None, self._options.capture)
        return built.unbound

    def _bound(self, built: Built, values: Values, prepared: Prepared) -> Executor:
        bindings: dict[Built, Executor] = prepared.users.setdefault(self, {})
        if (run := bindings.pop(built, None)) is None and built.origin:
            run = built.resize(self._bound(built.origin, values, prepared))
        if run is None:
            constants = {tensor: self._passed(values[node]) for tensor, node in built.constants}
            self._finish()  # binding works on the stream that the graph was built on
            run = built.graph._bind_sharing(constants, prepared.packed, self._options.capture)
        _keep(bindings, built, run)
        return run

    def _tune(self, built: Built, values: Values, given: Ports, bound: Ports) -> None:
        built.wants_tuning = False
        given = [*given, *(output[:2] for output in built.outputs)]
        pack, constants = ({tensor: values[node] for tensor, node in ports} for ports in (given, bound))
        tune(built.graph, pack, constants, built.by_value(values), self._passed)

    def _build(self, values: Values, sizes: ConcreteSizes) -> Built | None:
        for general in reversed(self._general):
            if resized := general.resized(values, sizes):
                return resized
        graph = Graph(self._name, torch.float32, handle=self._current_handle())
        self._options.restrict(graph.set_weights_vary(not self._constants))
        try:
            translated = Translated(graph, self._piece, values, sizes)
        except (GraphError, NotSupportedError) as error:
            self._options.leave_to_torch(f"{len(self._piece.nodes)} operations at these input sizes: {error}")
            return None
        if self._options.record is not None:
            folder = Path(self._options.record)
            folder.mkdir(parents=True, exist_ok=True)
            write_whole(folder / f"{self._name}-{graph.key()[:16]}.json", graph.to_json().encode())
        built = translated.build(self._constants)
        # A shape that shares its kernels with one that was tuned finds that record too.
        built.wants_tuning = self._options.autotune and self._name != "weights" and graph.get_plan_name() != "tuned"
        self._general.extend(filter(None, [translated.generalized(built)]))
        return built

    def _run_on_copies(self, unusual: list[Node], values: Values, sizes: ConcreteSizes) -> None:
        """A copy applies a tensor's flags. What a wrapper means, only torch knows."""
        own = values | {node: values[node].to(self._types[node], copy=True) for node in unusual}
        if not all(is_plain(own[node], self._types[node]) for node in unusual):
            self._options.leave_to_torch(f"{len(self._piece.nodes)} operations on a tensor that wraps another")
            return self._run_in_torch(values, sizes)
        self(own, sizes, None)
        values.update({node: own[node] for node in self._piece.outputs if node not in self._piece.in_place})
        for old in set(unusual).intersection(self._piece.in_place.values()):
            values[old].copy_(own[old])

    def _run_in_torch(self, values: Values, sizes: ConcreteSizes) -> None:
        own = {node: in_eager_layout(values[node], sizes[node]) for node in self._piece.inputs}
        for node in self._piece.nodes:
            own.update({number: sizes[number] for number in node.all_input_nodes if number not in own})
            run_in_torch(node, own)
        values.update({node: own[node] for node in self._piece.outputs})
        for new, old in self._piece.in_place.items():
            values[old].copy_(own[new])


def _keep(recent: dict[Any, Any], key: object, value: object) -> None:
    recent[key] = value
    if len(recent) > KEPT_SHAPES:
        del recent[next(iter(recent))]
