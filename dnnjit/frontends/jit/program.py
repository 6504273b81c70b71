"""A traced graph with its inputs and results in order, and the programs that differentiate it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

from dnnjit._dtypes import DataType
from dnnjit._errors import NotSupportedError
from dnnjit._forking import Lock
from dnnjit._spec import Role
from dnnjit.frontends.shared.callers import allocator
from dnnjit.graph.gradients import backpropagate
from dnnjit.graph.graph import Graph
from dnnjit.graph.tensor import Declared, Tensor
from dnnjit.ir import layouts
from dnnjit.operations import OPERATIONS
from dnnjit.runtime.handle import Handle

Strides: TypeAlias = tuple[int, ...]
Wanted: TypeAlias = tuple[bool, ...]  # for each input, whether its gradient is

_KEPT_DERIVATIVES = 16


class Result(NamedTuple):
    tensor: Tensor
    has_axes: bool = True  # a graph gives a number the dimensions [1]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.tensor.get_dim()) if self.has_axes else ()


def differentiated(
    graph: Graph, losses: Mapping[Tensor, Tensor], wanted: Sequence[Tensor], numbers: dict[Tensor, Any]
) -> list[Tensor]:
    """Add the gradients' nodes, which compute in float32 or wider. `numbers` gains what they take by value."""

    def passed(number: float) -> Tensor:
        numbers[tensor := graph.tensor([1], data_type=DataType.DOUBLE, is_pass_by_value=True)] = number
        return tensor

    _settle_for_gradients(graph)
    return backpropagate(graph, losses, wanted, passed if graph._is_dynamic else float)


def _settle_for_gradients(graph: Graph) -> None:
    """Attention gives its statistics, so that it is not run again for them. Rules' untyped results get a wide type."""
    for node in graph._nodes:
        if node.op == "sdpa" and not node.outputs[1]:
            node.outputs = (node.outputs[0], graph._new_tensor("", Declared(is_virtual=True)), *node.outputs[2:])
    is_double = any(node.compute is DataType.DOUBLE for node in graph._nodes)
    graph.set_io_data_type(DataType.DOUBLE if is_double else DataType.FLOAT)


def seeded(graph: Graph) -> list[Tensor]:
    """A new input, if any node would draw a seed of its own. A backward pass can then draw the same numbers."""
    seeds: list[Tensor] = []
    for node in graph._nodes:
        ports = [port.name for port in OPERATIONS[node.op].inputs]
        if "seed" in ports and node.inputs[at := ports.index("seed")] is None and node.attrs.get("dropout", True):
            seeds = seeds or [graph.tensor([1], data_type=DataType.INT64)]
            node.inputs = (*node.inputs[:at], seeds[0], *node.inputs[at + 1 :])
    if seeds:
        graph._set_types()  # so that it looks at its nodes afresh
    return seeds


def name_sizes(x: Tensor, at: int, axes: Collection[int]) -> None:
    """Leave them to run time. The operations tell which are equal, and which must be constant after all."""
    if axes:
        x.set_dim_names([f"input {at} axis {axis}" if axis in axes else None for axis in range(len(x.get_dim()))])


class _Copy:
    """A new graph with the nodes that `wanted` needs. None of its tensors is an output, and `given` are inputs."""

    def __init__(self, source: Graph, wanted: Iterable[Tensor], given: Collection[Tensor] = ()) -> None:
        self.graph = Graph(source.get_name(), source._types.io, handle=source._handle).set_weights_vary(True)
        self.graph.set_dynamic_shape_enabled(source._is_dynamic)
        self._copies = {x: self.graph.tensor_like(x) for x in given}
        needed, nodes = set(wanted), []
        for node in reversed(source._nodes):
            if any(y in needed and y not in self._copies for y in node.outputs):
                needed.update(filter(None, node.inputs))
                nodes.append(node)
        for node in reversed(nodes):
            inputs = tuple(x and self[x] for x in node.inputs)
            made = [y and self.graph._new_tensor("", replace(y._declared, is_virtual=True)) for y in node.outputs]
            self._copies = {y: copy for y, copy in zip(node.outputs, made) if y and copy} | self._copies
            self.graph._nodes.append(replace(node, inputs=inputs, outputs=tuple(made)))
            self.graph._inference.add(self.graph._nodes[-1])

    def __getitem__(self, tensor: Tensor) -> Tensor:
        if tensor not in self._copies:
            self._copies[tensor] = self.graph._new_tensor("", replace(tensor._declared))
        return self._copies[tensor]

    def numbers(self, given: Mapping[Tensor, Any]) -> dict[Tensor, Any]:
        return {self[tensor]: number for tensor, number in given.items()}


def _stored(graph: Graph, x: Tensor, like: Tensor) -> Tensor:
    """An output with x's values, in the type and the order of axes of another tensor."""
    dims, dtype = like.get_dim(), like.get_data_type()
    strides = layouts.packed(dims, layouts.order_of(dims, like.get_stride()))
    return graph.identity(x).set_data_type(dtype).set_stride(strides).set_output(True)


def _worth_saving(graph: Graph) -> set[Tensor]:
    """Matrix products' results. All else is cheaper to compute again, and attention's scores must not be stored."""
    scores, saved = set[Tensor | None](), set[Tensor]()
    for node in reversed(graph._nodes):
        is_ahead_of_softmax = node.op == "softmax" or not scores.isdisjoint(node.outputs)
        if not OPERATIONS[node.op].is_matrix_product:
            scores.update(filter(None, node.inputs) if is_ahead_of_softmax else ())
        elif node.op == "matmul" and is_ahead_of_softmax and all(x and len(x.get_dim()) > 2 for x in node.inputs):
            continue
        elif node.op not in ("sdpa_scores", "sdpa_backward"):
            saved.update(y for y in node.outputs if y and graph._described(y).role is Role.VIRTUAL)
    return saved


class Program:
    """It is built at its first run."""

    def __init__(
        self, graph: Graph, inputs: Sequence[Result], results: Sequence[Result], numbers: Mapping[Tensor, Any]
    ) -> None:
        self.graph, self.inputs, self.results, self._numbers = graph, inputs, results, numbers
        self._ports: tuple[list[tuple[Tensor, int]], list[tuple[Tensor, Callable[[], Any]]]] | None = None
        self._derived: dict[object, Any] = {}
        self._lock = Lock()

    def run(self, arrays: Sequence[Any], like: Any, handle: Handle) -> list[Any]:
        """The results are of the library and on the device of `like`, which must be the same at every run."""
        if self._ports is None:
            with self._lock:
                self.graph.build()
                used = set(self.graph._resolved().tensors)
                self._ports = (
                    [(x.tensor, at) for at, x in enumerate(self.inputs) if x.tensor in used],
                    [(y.tensor, allocator(y.tensor, like, y.has_axes)) for y in self.results],
                )
        made = {tensor: allocate() for tensor, allocate in self._ports[1]}
        pack: dict[Any, Any] = {tensor: arrays[at] for tensor, at in self._ports[0]}
        self.graph.execute({**pack, **self._numbers, **made}, handle=handle)
        return list(made.values())

    def _remembered(self, make: Callable[..., Any], *key: object) -> Any:
        if (found := self._derived.get(key)) is None:
            with self._lock:
                if len(self._derived) >= _KEPT_DERIVATIVES:
                    del self._derived[next(reversed(self._derived))]
                found = self._derived[key] = make(*key)
        return found

    def forward(self, wanted: Wanted) -> Program:
        """After this one's results, it gives those that `backward` takes, so that no product is computed twice."""
        program: Program = self._remembered(self._forward, wanted)[0]
        return program

    def backward(self, wanted: Wanted, saved: Sequence[Strides] | None, losses: Sequence[Strides | None]) -> Program:
        """It takes this one's inputs, what `forward` saved, and the results' gradients that are not None.

        Without `saved` it computes all from the inputs, and so can be differentiated in its turn.
        """
        program: Program = self._remembered(self._backward, wanted, (saved and tuple(saved)) or (), tuple(losses))
        return program

    @functools.cached_property
    def _whole(self) -> Program:
        """A copy without outputs, which every derived program copies in turn."""
        copy = _Copy(self.graph, (y.tensor for y in self.results))
        _settle_for_gradients(copy.graph)
        return self._in(copy)

    def _in(self, copy: _Copy) -> Program:
        inputs, results = ([x._replace(tensor=copy[x.tensor]) for x in side] for side in (self.inputs, self.results))
        return Program(copy.graph, inputs, results, copy.numbers(self._numbers))

    def _joint(self, wanted: Wanted, losses: Sequence[Strides | None]) -> tuple[Program, _Copy]:
        """From the inputs and the results' gradients to the inputs' gradients."""
        whole = self._whole._in(copy := _Copy(self._whole.graph, (y.tensor for y in self._whole.results)))
        graph, numbers = whole.graph, dict(whole._numbers)
        given = {
            y.tensor: y._replace(tensor=graph.tensor(y.tensor.get_dim(), strides or None, y.tensor.get_data_type()))
            for y, strides in zip(whole.results, losses)
            if strides is not None
        }
        sources = [x for x, is_wanted in zip(whole.inputs, wanted) if is_wanted]
        found = differentiated(graph, {y: dy.tensor for y, dy in given.items()}, [x.tensor for x in sources], numbers)
        results = [x._replace(tensor=_stored(graph, dx, x.tensor)) for x, dx in zip(sources, found)]
        return Program(graph, [*whole.inputs, *given.values()], results, numbers), copy

    def _forward(self, wanted: Wanted) -> tuple[Program, list[Tensor]]:
        """Also gives the saved tensors, as they are in `_whole`."""
        whole, saved = self._whole, []
        if candidates := _worth_saving(whole.graph):
            try:
                joint, copy = self._joint(
                    wanted, [() if y.tensor.get_data_type().is_float else None for y in self.results]
                )
            except NotSupportedError:  # the backward pass says so, if one is ever asked for
                return self, []
            ordered = [y for node in whole.graph._nodes for y in node.outputs if y and y in candidates]
            cut = _Copy(joint.graph, (dx.tensor for dx in joint.results), [copy[y] for y in ordered])
            saved = [y for y in ordered if cut.graph._inference.is_used(cut[copy[y]])]
        if not saved:
            return self, []
        program = whole._in(copy := _Copy(whole.graph, (y.tensor for y in whole.results)))
        for y, original in zip(program.results, self.results):
            y.tensor.set_stride(original.tensor.get_stride()).set_output(True)
        program.results = [*program.results, *(Result(_stored(copy.graph, copy[y], copy[y])) for y in saved)]
        return program, saved

    def _backward(self, wanted: Wanted, strides: Sequence[Strides], losses: Sequence[Strides | None]) -> Program:
        joint, copy = self._joint(wanted, losses)
        saved = [copy[y] for y in self._remembered(self._forward, wanted)[1]] if strides else []
        program = joint._in(cut := _Copy(joint.graph, (dx.tensor for dx in joint.results), saved))
        for dx in program.results:
            dx.tensor.set_output(True)
        taken, count = [Result(cut[y].set_stride(own)) for y, own in zip(saved, strides)], len(self.inputs)
        program.inputs = [*program.inputs[:count], *taken, *program.inputs[count:]]
        if any(x.tensor.get_dim_names() for x in self.inputs):
            for at, x in enumerate(program.inputs[count:], count):
                name_sizes(x.tensor, at, range(len(x.tensor.get_dim())))
        program.graph.set_name(f"{self.graph.get_name()} backward")
        return program
