"""@jit: a Python function of arrays, traced into a graph for each kind of arguments that it meets."""

from __future__ import annotations

import functools
import inspect
import sys
import types
from collections.abc import Callable, Hashable, Sequence
from typing import Any, overload

import numpy as np

from dnnjit._errors import GraphError
from dnnjit._forking import Lock
from dnnjit.frontends.jit.tracing import SCORING, Trace, Traced
from dnnjit.frontends.shared.callers import allocator, is_array, leader, leaves, mapped, shared_handle
from dnnjit.graph.graph import Graph
from dnnjit.graph.tensor import Tensor
from dnnjit.runtime.arrays import is_torch
from dnnjit.runtime.handle import Handle

_KEPT_GRAPHS = 256


class _Arguments:
    """A call's arguments, apart into arrays and the rest, which a graph is made for."""

    def __init__(self, given: object) -> None:
        self.arrays: list[Any] = []  # and NumPy floats, which are passed by value
        self.layouts: list[Hashable] = []
        self.trace: Trace | None = None
        self.kind = self._kind(given)

    def _kind(self, given: Any) -> Any:
        if isinstance(given, tuple | list):
            return type(given), *map(self._kind, given)
        if isinstance(given, dict):
            return dict, *given, *map(self._kind, given.values())
        if isinstance(given, np.floating) or is_array(given):
            self.arrays.append(given)
            if not is_torch(given):
                self.layouts.append((given.shape, getattr(given, "strides", None)))
            elif given.requires_grad and sys.modules["torch"].is_grad_enabled():
                raise GraphError('@jit gives no gradients: use torch.no_grad(), or torch.compile(backend="dnnjit")')
            else:
                self.layouts.append((given.shape, given.stride()))
            return type(given), given.dtype, given.ndim
        if isinstance(given, Traced):
            self.trace = given._trace
            return None
        if isinstance(given, Tensor) and (trace := SCORING.get()):
            self.trace = trace
            return None
        if isinstance(given, float | slice):  # as text, -0.0 differs from 0.0 and NaN equals NaN
            return repr(given)
        if not isinstance(given, Hashable):
            raise GraphError(f"a @jit function takes arrays and hashable constants, not a {type(given).__name__}")
        return type(given), given


class _Compiled:
    def __init__(self, function: Callable[..., Any], given: Any, like: Any, graph: Graph) -> None:
        self.graph, trace = graph, Trace(graph)
        inputs: list[Tensor] = []

        def stand_in(leaf: Any) -> Any:
            if not (isinstance(leaf, np.floating) or is_array(leaf)):
                return leaf
            inputs.append((traced := trace.argument(leaf))._tensor)
            return traced

        def output(leaf: Any) -> Any:
            if not isinstance(leaf, Traced):
                return leaf
            outputs.append(trace.converted(leaf._tensor, leaf.dtype).set_output(True))
            return outputs[-1]

        outputs: list[Tensor] = []
        arguments, keywords = mapped(stand_in, given)
        try:
            self._results = mapped(output, function(*arguments, **keywords))
        finally:
            trace.is_open = False
        if not outputs:
            raise GraphError(f"{graph.get_name()!r} returns no array computed from its arguments")
        graph.build()
        used = set(graph._resolved().tensors)
        self._inputs = [(tensor, at) for at, tensor in enumerate(inputs) if tensor in used]
        self._captured = {x._tensor: array for x, array in trace.captured.values() if x._tensor in used}
        self._outputs = [(tensor, allocator(tensor, like)) for tensor in outputs]

    def __call__(self, arrays: Sequence[Any], handle: Handle) -> Any:
        made = {tensor: allocate() for tensor, allocate in self._outputs}
        pack: dict[Any, Any] = {tensor: arrays[at] for tensor, at in self._inputs}
        self.graph.execute(pack | self._captured | made, handle=handle)
        return mapped(lambda leaf: made[leaf] if isinstance(leaf, Tensor) else leaf, self._results)


class Function:
    """What @jit makes of a function."""

    def __init__(self, function: Callable[..., Any], device: str | None) -> None:
        functools.update_wrapper(self, function)
        self._function, self._device = function, device
        self._compiled: dict[tuple[Hashable, ...], _Compiled] = {}
        self._first_shapes: dict[Hashable, list[Any]] = {}
        self._lock = Lock()

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        call = _Arguments((arguments, keywords))
        if call.trace:  # from another @jit function, of which this one becomes a part
            return self._function(*arguments, **keywords)
        compiled, handle = self._find(call, (arguments, keywords))
        return compiled(call.arrays, handle)

    def graph(self, *arguments: Any, **keywords: Any) -> Graph:
        """The built graph that a call with these arguments runs."""
        return self._find(_Arguments((arguments, keywords)), (arguments, keywords))[0].graph

    def _find(self, call: _Arguments, given: Any) -> tuple[_Compiled, Handle]:
        like, device, stream = leader(call.arrays)
        # A GPU's name without a number leaves the choice of card to the arrays.
        handle = shared_handle(
            device if self._device in (None, device.partition(":")[0]) else str(self._device), stream
        )
        key = (call.kind, (device, handle.device), *call.layouts)
        if (compiled := self._compiled.get(key)) is None:
            with self._lock:
                if (compiled := self._compiled.get(key)) is None:
                    shapes = [array.shape for array in call.arrays]
                    is_dynamic = self._first_shapes.get(key[:2], shapes) != shapes
                    name = getattr(self._function, "__name__", "function")
                    graph = Graph(name, handle=handle, is_dynamic_shape_enabled=is_dynamic).set_weights_vary(True)
                    compiled = self._compiled[key] = _Compiled(self._function, given, like, graph)
                    self._first_shapes.setdefault(key[:2], shapes)
                    for kept in (self._compiled, self._first_shapes):
                        if len(kept) > _KEPT_GRAPHS:
                            del kept[next(iter(kept))]  # type: ignore[arg-type]
        return compiled, handle


@overload
def jit(function: Callable[..., Any], /, *, device: str | None = None) -> Function: ...
@overload
def jit(*, device: str | None = None) -> Callable[[Callable[..., Any]], Function]: ...
def jit(function: Callable[..., Any] | None = None, /, *, device: str | None = None) -> Any:
    """Compile a function written with `dnnjit.ops` and operators. It takes and gives NumPy, torch or CuPy arrays.

    It runs where its arrays are, unless `device` names another place. The first shapes get kernels of their own;
    later ones share kernels that take sizes at run time.
    """
    return functools.partial(jit, device=device) if function is None else Function(function, device)


def operation(name: str) -> Callable[..., Any]:
    """A graph operation as a function: traced under @jit, and compiled by itself on arrays."""

    def traced(*arguments: Any, **keywords: Any) -> Any:
        trace: Any = next((x._trace for x in leaves((arguments, keywords)) if isinstance(x, Traced)), SCORING.get())
        return trace.call(name, *arguments, **keywords)

    traced.__name__ = traced.__qualname__ = name
    traced.__doc__, traced.__module__ = getattr(Graph, name).__doc__, "dnnjit.ops"
    vars(traced)["__signature__"] = inspect.signature(getattr(Graph(), name))
    return Function(traced, None)
