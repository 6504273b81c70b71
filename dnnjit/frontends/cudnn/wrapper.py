"""cuDNN frontend's `Graph`: operations on arrays inside a `with` block, and a callable after it."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Sequence
from typing import Any, Self

from dnnjit._errors import GraphError
from dnnjit.frontends.cudnn.graph import PyGraph
from dnnjit.frontends.shared.callers import allocator, is_array, leader, mapped
from dnnjit.graph.tensor import Tensor
from dnnjit.operations import OPERATION_NAMES


class GraphWrapper:
    """A port is named `node::keyword` or `node::position`, and a result `node::Y` and the like."""

    def __init__(
        self,
        *,
        handle: Any = None,
        inputs: Sequence[object] = (),
        outputs: Sequence[object] = (),
        heuristics: Any = None,
        workspace_alloc: bool = True,
        **settings: Any,
    ) -> None:
        self._graph = PyGraph(handle=None if handle == "auto" else handle, **settings)
        self._heuristics, self._order = heuristics, (inputs or (), outputs or ())
        self._ports: dict[str, Tensor] = {}
        self._arrays: dict[int, tuple[Tensor, object]] = {}  # by id, and kept so that the id is not reused
        self._counts: Counter[str] = Counter()
        self._inputs: list[Tensor] = []
        self._outputs: list[Tensor] = []
        self._is_built = False

    def __repr__(self) -> str:
        return f"<dnnjit.cudnn.Graph {self._graph.get_name()!r}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        if failure is None:
            self._graph.build(self._heuristics)
            self._is_built = True
            self.set_io_tuples(*self._order)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        name = name.replace("scaled_dot_product_flash_attention", "sdpa")
        return functools.partial(self._add, name) if name in OPERATION_NAMES else getattr(self._graph, name)

    def _tensor(self, given: object) -> object:
        if not is_array(given):
            return given
        if id(given) not in self._arrays:
            self._arrays[id(given)] = self._graph.tensor_like(given), given
        return self._arrays[id(given)][0]

    def _add(self, operation: str, *arguments: Any, **keywords: Any) -> Any:
        if self._is_built:
            raise GraphError("operations are added inside the Graph's `with` block")
        node = keywords.setdefault("name", f"{operation}.{self._counts[operation]}")
        if any(node == other.name for other in self._graph._nodes):
            raise GraphError(f"two nodes cannot have the name {node!r}")
        self._counts[operation] += 1
        arguments, keywords = mapped(self._tensor, (arguments, keywords))
        results = getattr(self._graph, operation)(*arguments, **keywords)
        for port, given in (*enumerate(arguments), *keywords.items()):
            if isinstance(given, Tensor):
                self._ports[f"{node}::{port}"] = self._find(given)
        self._ports.update({tensor.get_name(): tensor for tensor in self._graph._nodes[-1].outputs if tensor})
        self._ports.update(self._graph._other_names)
        return results

    def _find(self, key: Any) -> Tensor:
        if isinstance(key, Tensor):
            return self._graph._adopted.get(key, key)
        if id(key) in self._arrays:
            return self._arrays[id(key)][0]
        if not isinstance(key, str | int):
            raise GraphError(f"this {type(key).__name__} is not one that the graph's operations were given")
        if isinstance(key, str) and "::" in key and key not in self._ports:
            raise GraphError(f"the graph has no port {key!r}; it has {', '.join(self._ports)}")
        return self._ports[key] if key in self._ports else self._graph.find_tensor(key)

    def set_io_tuples(self, inputs: Sequence[object], outputs: Sequence[object]) -> None:
        """Order a call's arguments and results. Each is a port, a tensor, its name or uid, or an array of the block."""
        self._order = inputs, outputs
        if self._is_built:
            self._inputs, self._outputs = list(map(self._find, inputs)), list(map(self._find, outputs))

    def __call__(self, *arrays: Any, workspace: Any = None, handle: Any = None) -> Any:
        """With arrays, gives the outputs. With one dictionary, adds to it the outputs that it lacks."""
        if not self._is_built:
            raise GraphError("a Graph can be called once its `with` block has ended")
        if len(arrays) == 1 and isinstance(named := arrays[0], dict):
            pack = {self._find(key): array for key, array in named.items()}
            results = (x for node in self._graph._nodes for x in node.outputs if x and not x.get_is_virtual())
            made = self._run(pack, [tensor for tensor in results if tensor not in pack], workspace, handle)
            ports = {tensor: port for port, tensor in reversed(self._ports.items())}
            named.update({ports[tensor]: array for tensor, array in made.items()})
            named.update({port: made[tensor] for port, tensor in self._graph._other_names.items() if tensor in made})
            return named
        if len(arrays) != len(self._inputs):
            raise GraphError(f"the graph's inputs, from set_io_tuples, are {len(self._inputs)}, not {len(arrays)}")
        outputs = list(self._run(dict(zip(self._inputs, arrays)), self._outputs, workspace, handle).values())
        return outputs[0] if len(outputs) == 1 else outputs

    def _run(self, pack: dict[Tensor, Any], wanted: list[Tensor], workspace: Any, handle: Any) -> dict[Tensor, Any]:
        made = {tensor: allocator(tensor, leader(pack.values())[0])() for tensor in wanted}
        self._graph.execute(pack | made, workspace, handle)
        return made
