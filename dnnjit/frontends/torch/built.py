"""A piece of a torch graph as a dnnjit graph at one shape, and the way from there to other shapes."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import torch
from torch.fx import Node

from dnnjit.frontends.torch.partition import Piece
from dnnjit.frontends.torch.sizes import ConcreteSizes, formula_of
from dnnjit.frontends.torch.translation import Translation
from dnnjit.graph.graph import Graph
from dnnjit.graph.tensor import Tensor
from dnnjit.runtime.executor import Executor

Values: TypeAlias = dict[Node, Any]
Ports: TypeAlias = list[tuple[Tensor, Node]]


@dataclass(eq=False)
class Built:
    graph: Graph
    constants: Ports
    variables: Ports  # with the outputs that overwrite them
    outputs: list[tuple[Tensor, Node, list[int], list[int], torch.dtype]]
    numbers: dict[Tensor, int]
    host_scalars: Ports
    copied_back: dict[Node, Node]  # new values that a kernel cannot store over the old, which it still needs
    wants_tuning: bool = False
    unbound: Executor | None = None
    origin: Built | None = None  # if the graph is that of another shape
    sizes: dict[str, int] = field(default_factory=dict)  # and then its family's, at this shape

    def by_value(self, values: Values) -> dict[Tensor, Any]:
        return self.numbers | {tensor: values[node].item() for tensor, node in self.host_scalars}

    def resize(self, run: Executor) -> Executor:
        return run._resized(self.graph._planner()[0].family, self.sizes)


class General:
    """A graph whose plan serves other shapes too, once its sizes have been worked out from torch's formulas."""

    def __init__(self, built: Built, translation: Translation, formulas: dict[str, Any], values: Values) -> None:
        resolved = built.graph._resolved()
        self._built, self._provider, self._equal = built, built.graph._planner()[0], translation.equal
        self._formulas = [formulas[name] for name in resolved.size_names]
        self._numbers = {tensor: formula_of(translation.numbers[tensor]) for tensor in built.numbers}
        self._positions = {tensor: at for at, tensor in enumerate(resolved.tensors)}
        varies = self._provider.family.varies
        self._varying = [(at, node) for tensor, node in built.variables if varies(at := self._positions[tensor])]
        self._steady = [(x, n, values[n].stride()) for x, n in built.variables if not varies(self._positions[x])]
        # A cache's layers are alike, so the first stands for the rest.
        likes, first = self._provider.family.likes, dict[object, int]()
        kinds = (
            (likes[self._positions[tensor]], translation.sizes.described(node)) for tensor, node, *_ in built.outputs
        )
        self._output_likes = [first.setdefault(kind, at) for at, kind in enumerate(kinds)]

    def resized(self, values: Values, sizes: ConcreteSizes) -> Built | None:
        if any(sizes.number(a) != sizes.number(b) for a, b in self._equal):
            return None
        for tensor, node, strides in self._steady:
            given = values[node].stride()
            if given != strides and any(dim > 1 and a != b for dim, a, b in zip(tensor.get_dim(), given, strides)):
                return None
        strides_at = {at: values[node].stride() for at, node in self._varying}
        if (own := self._provider.sizes_for(list(map(sizes.number, self._formulas)), strides_at)) is None:
            return None
        outputs, family = self._built.outputs.copy(), self._provider.family
        for at, like in enumerate(self._output_likes):
            tensor, node, dims, _, dtype = outputs[at]
            if like < at:
                outputs[at] = (tensor, node, *outputs[like][2:])
                continue
            spec, eager = family.tensor(self._positions[tensor], own), sizes[node]
            # The stride of an axis of one element is free, and views were traced for eager code's.
            steps = [a if dim > 1 else b for dim, a, b in zip(spec.dims, spec.strides, eager.strides)]
            outputs[at] = tensor, node, list(spec.dims[: len(dims)]), steps, dtype
        numbers = {tensor: sizes.number(formula) for tensor, formula in self._numbers.items()}
        return replace(self._built, outputs=outputs, numbers=numbers, unbound=None, origin=self._built, sizes=own)


class Translated:
    def __init__(self, graph: Graph, piece: Piece, values: Values, sizes: ConcreteSizes) -> None:
        self._graph, self._piece, self._values, self._sizes = graph, piece, values, sizes
        self._translation = t = Translation(graph, sizes)
        self._inputs = [(t.add_input(node, values[node].stride()), node) for node in piece.inputs]
        for node in piece.nodes:
            t.add_node(node)
        self._made = {node: t.add_output(node, any_layout=node in piece.any_layout) for node in piece.outputs}
        self._formulas = t.name_sizes()
        self._used = set(graph._resolved().tensors)

    def build(self, fixed: Collection[Node]) -> Built:
        graph, in_place, sizes, made = self._graph, self._piece.in_place, self._sizes, self._made
        graph.build()
        if self._formulas:
            graph._planner()[0].compile_other_variants()
        inputs = [(tensor, node) for tensor, node in self._inputs if tensor in self._used]
        host_scalars = [(tensor, node) for tensor, node in inputs if sizes.is_host_scalar(node)]
        inputs = [(tensor, node) for tensor, node in inputs if not sizes.is_host_scalar(node)]
        variables = [(tensor, node) for tensor, node in inputs if node not in fixed]
        read, may_replace = {node: tensor for tensor, node in variables}, graph._replaceable()
        copied_back = {x: old for x, old in in_place.items() if old in read and (read[old], made[x]) not in may_replace}
        variables += [(made.pop(new), old) for new, old in in_place.items() if new not in copied_back]
        outputs = [
            (tensor, node, list(sizes[node].dims), tensor.get_stride()[: len(sizes[node].dims)], sizes[node].dtype)
            for node, tensor in made.items()
        ]
        constants = [(tensor, node) for tensor, node in inputs if node in fixed]
        numbers = {tensor: int(number) for tensor, number in self._translation.numbers.items() if tensor in self._used}
        return Built(graph, constants, variables, outputs, numbers, host_scalars, copied_back)

    def generalized(self, built: Built) -> General | None:
        if not (self._translation.holds_at_any_size and self._sizes.key):
            return None
        return General(built, self._translation, self._formulas, self._values)
