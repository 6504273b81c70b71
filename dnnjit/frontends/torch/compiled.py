"""An ATen graph as a list of steps, each a dnnjit graph or one of torch's operators."""

from __future__ import annotations

import functools
import operator
from collections import Counter
from collections.abc import Collection
from typing import Any

from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from dnnjit.frontends.torch.built import Values
from dnnjit.frontends.torch.options import BackendOptions
from dnnjit.frontends.torch.partition import Partition, Piece
from dnnjit.frontends.torch.region import KEPT_SHAPES, Region, in_eager_layout, run_in_torch
from dnnjit.frontends.torch.sizes import ConcreteSizes, Formulas, Shaped
from dnnjit.frontends.torch.weights import Prepared, prepared_for


class CompiledModule:
    def __init__(
        self,
        module: GraphModule,
        options: BackendOptions,
        name: str,
        weights: Collection[int] = (),
        visible: int | None = None,
    ) -> None:
        """`weights` are positions among the inputs. The results after the first `visible` are for the backward pass."""
        self._boxed_call = True  # AOTAutograd passes one list, which is emptied so that tensors can be freed early
        nodes = list(module.graph.nodes)
        self._inputs, self._results = [node for node in nodes if node.op == "placeholder"], nodes[-1].args[0]
        self._attributes = {n: operator.attrgetter(n.target)(module) for n in nodes if n.op == "get_attr"}
        self._formulas = formulas = Formulas(nodes)
        self._sizes = functools.lru_cache(KEPT_SHAPES)(formulas.sizes)
        shown = self._results[:visible]
        saved = {node for node in self._results[len(shown) :] if isinstance(node, Node) and node not in shown}
        static = (self._inputs[at] for at in weights)  # a DTensor's mesh is one too
        fixed = [node for node in static if isinstance(formulas.described(node), Shaped) and not formulas.varies(node)]
        partition = Partition(nodes, formulas, fixed, saved)
        if left := Counter(f"{node.target} ({reason})" for node, reason in partition.left_to_torch()):
            listed = "".join(f"\n  {count} x {what}" for what, count in left.items())
            options.leave_to_torch(f"{left.total()} of the {name} graph's operations:{listed}")

        region = functools.partial(Region, formulas=formulas, device=partition.device, options=options)
        self._weights = [node for node in fixed if node in partition.weights and node.users]
        self._preparation = region(partition.preparation, name="weights") if partition.preparation else None
        constants = {*self._weights, *(partition.preparation.outputs if partition.preparation else ())}
        recycled = set(nodes[-1].all_input_nodes) if name == "backward" else saved
        steps = partition.steps()
        self._steps = [
            (
                region(step, name=name, constants=constants, recycled=recycled) if isinstance(step, Piece) else step,
                finished,
            )
            for step, finished in zip(steps, _last_uses(steps, nodes[-1]))
        ]
        self._numbers = [node for node in partition.read_by_torch() if formulas.is_number(node)]
        self._relaid = [node for node in partition.read_by_torch() if node.op == "placeholder" and name == "backward"]

    def __call__(self, arguments: list[Any]) -> list[Any]:
        values: Values = dict(zip(self._inputs, arguments)) | self._attributes
        arguments.clear()
        sizes = self._sizes(self._formulas.read(values))
        values.update({node: sizes[node] for node in self._numbers})
        for node in self._relaid:
            if self._formulas.is_known(node):
                values[node] = in_eager_layout(values[node], sizes[node])
        prepared = prepared_for([values[node] for node in self._weights]) if self._weights else None
        if self._preparation:
            values.update(self._derive(self._preparation, values, sizes, prepared))
        for step, finished in self._steps:
            if isinstance(step, Region):
                step(values, sizes, prepared)
            else:
                run_in_torch(step, values)
            for node in finished:
                del values[node]
        return list(map_arg(self._results, values.__getitem__))

    def _derive(self, preparation: Region, values: Values, sizes: ConcreteSizes, prepared: Prepared | None) -> Values:
        """The values that depend on weights alone."""
        if prepared and (known := prepared.users.get(self)):
            return known
        derived = preparation.derive(values, sizes, prepared.derived if prepared else {})
        return prepared.users.setdefault(self, derived) if prepared else derived


def _last_uses(steps: list[Node | Piece], output: Node) -> list[list[Node]]:
    """For each step, the values that nothing after it reads."""
    needed, finished = set(output.all_input_nodes), []
    for step in reversed(steps):
        read = step.inputs if isinstance(step, Piece) else step.all_input_nodes
        finished.append([node for node in read if node not in needed])
        needed.update(read)
    return finished[::-1]
