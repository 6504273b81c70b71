"""@jit: a Python function of arrays, traced into a graph for each kind of arguments that it meets."""

from __future__ import annotations

import functools
import inspect
import sys
import types
from collections.abc import Callable, Hashable, Sequence
from typing import Any, overload

import numpy as np

from dnnjit._errors import GraphError, NotSupportedError
from dnnjit._forking import Lock
from dnnjit.frontends.jit.recording import Recording
from dnnjit.frontends.jit.tracing import SCORING, Trace, Traced
from dnnjit.frontends.shared.callers import is_array, leader, leaves, shared_handle, torch_place
from dnnjit.graph.graph import Graph
from dnnjit.graph.tensor import Tensor
from dnnjit.runtime.arrays import is_torch
from dnnjit.runtime.handle import Handle

_KEPT_GRAPHS = 256


def is_compiling() -> bool:
    """Whether TorchDynamo is following this code, and not Python running it."""
    return "torch" in sys.modules and bool(sys.modules["torch"].compiler.is_dynamo_compiling())


def made(kind: Callable[..., Function], *arguments: Any) -> Function:
    """A new function, also in code that torch.compile is tracing."""
    if not is_compiling():
        return kind(*arguments)
    from dnnjit.frontends.jit import compiling

    function: Function = compiling.made(kind, *arguments)
    return function


class _Arguments:
    """A call's arguments, apart into arrays and the rest, which a graph is made for."""

    def __init__(self, given: object) -> None:
        self.arrays: list[Any] = []  # and NumPy floats, which are passed by value
        self.layouts: list[Hashable] = []
        self.trace: Trace | None = None
        self.requires_grad = False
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
            else:
                self.requires_grad |= given.requires_grad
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
        return type(given), given, getattr(given, "training", None) is True  # as a module of torch's has


def _refuse_tangents(arrays: Sequence[Any]) -> None:
    unpack = sys.modules["torch"].autograd.forward_ad.unpack_dual
    if any(unpack(x).tangent is not None for x in filter(is_torch, arrays)):
        raise NotSupportedError("@jit has no forward-mode differentiation, and would drop a dual tensor's tangent")


def _varying_axes(first: Sequence[Any], shapes: Sequence[Any]) -> list[set[int]]:
    """If axis 1 has turned out to be a length and not channels, each array's axes to leave to run time."""
    if not any(len(a) > 2 and a[1] != b[1] and a[2:] == b[2:] for a, b in zip(first, shapes)):
        return []
    changed = ({axis for axis in range(len(a)) if a[axis] != b[axis]} for a, b in zip(first, shapes))
    return [axes and axes | {0} for axes in changed]


class Function:
    """What @jit makes of a function."""

    def __init__(self, function: Callable[..., Any], device: str | None) -> None:
        functools.update_wrapper(self, function)
        self._function, self._device = function, device
        self._name = getattr(function, "__name__", "function")
        self._recordings: dict[tuple[Hashable, ...], Recording] = {}
        self._first_shapes: dict[Hashable, list[Any]] = {}
        self._lock = Lock()
        # What inspects a method, as torch.compile does a module's forward, expects a plain function in it.
        self._method = functools.update_wrapper(
            lambda *given, **keywords: self(*given, **keywords), function, updated=()
        )
        vars(self._method)["graph"] = self.graph

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        if instance is None:
            return self
        return functools.partial(self, instance) if is_compiling() else types.MethodType(self._method, instance)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        if is_compiling():
            from dnnjit.frontends.jit import compiling

            return compiling.call(self, arguments, keywords)
        call = _Arguments(given := self._prepared(arguments, keywords))
        if call.trace:  # from another @jit function, of which this one becomes a part
            return self._function(*given[0], **given[1])
        recording, results = self._results(given, call)
        return recording.returned(results)

    def graph(self, *arguments: Any, **keywords: Any) -> Graph:
        """The built graph that a call with these arguments runs."""
        given = self._prepared(arguments, keywords)
        (graph := self._find(_Arguments(given), given)[0].program.graph).build()
        return graph

    def _prepared(self, arguments: Any, keywords: Any) -> Any:
        return arguments, keywords

    def _results(self, given: Any, call: _Arguments | None = None) -> tuple[Recording, list[Any]]:
        recording, like, handle = self._find(call := call or _Arguments(given), given)
        arrays = call.arrays + recording.captured
        if is_torch(like) and sys.modules["torch"].autograd.forward_ad._current_level >= 0:
            _refuse_tangents(arrays)
        if is_torch(like) and (call.requires_grad or recording.captured_tensors or recording.has_seed):
            from dnnjit.frontends.jit import autograd

            if sys.modules["torch"].is_grad_enabled():
                recording.check_captured()
            seeds = [autograd.new_seed(like.device)] if recording.has_seed else []
            passes = autograd.Direct(recording.program, like.device, self._torch_handle)
            return recording, autograd.applied(passes, arrays + seeds)
        return recording, recording.program.run(arrays, like, handle)

    def _recording(self, given: Any) -> tuple[Recording, list[Any]]:
        """Also gives the arguments' arrays."""
        return self._find(call := _Arguments(given), given)[0], call.arrays

    def _handle(self, device: str, stream: int) -> Handle:
        # A GPU's name without a number leaves the choice of card to the arrays.
        return shared_handle(device if self._device in (None, device.partition(":")[0]) else str(self._device), stream)

    def _torch_handle(self, device: Any) -> Handle:
        return self._handle(*torch_place(device))

    def _find(self, call: _Arguments, given: Any) -> tuple[Recording, Any, Handle]:
        """Also gives the array that results follow. Only torch's can carry a gradient."""
        like, device, stream = leader(filter(is_torch, call.arrays) if call.requires_grad else call.arrays)
        handle = self._handle(device, stream)
        key = (call.kind, (device, handle.device, is_torch(like)), *call.layouts)
        if (recording := self._recordings.get(key)) is None:
            with self._lock:
                if (recording := self._recordings.get(key)) is None:
                    shapes = [array.shape for array in call.arrays]
                    first = self._first_shapes.get(key[:2], shapes)
                    graph = Graph(self._name, handle=handle, is_dynamic_shape_enabled=first != shapes)
                    graph.set_weights_vary(True)
                    recording = Recording(self._function, given, graph, is_torch(like), _varying_axes(first, shapes))
                    self._recordings[key] = recording
                    self._first_shapes.setdefault(key[:2], shapes)
                    for kept in (self._recordings, self._first_shapes):
                        if len(kept) > _KEPT_GRAPHS:
                            del kept[next(iter(kept))]  # type: ignore[arg-type]
        return recording, like, handle


@overload
def jit(function: Callable[..., Any], /, *, device: str | None = None) -> Function: ...
@overload
def jit(*, device: str | None = None) -> Callable[[Callable[..., Any]], Function]: ...
def jit(function: Callable[..., Any] | None = None, /, *, device: str | None = None) -> Any:
    """Compile a function written with `dnnjit.ops` and operators. It takes and gives NumPy, torch or CuPy arrays.

    It runs where its arrays are, unless `device` names another place. The first shapes get kernels of their own;
    later ones share kernels that take sizes at run time.
    """
    return functools.partial(jit, device=device) if function is None else made(Function, function, device)


def operation(name: str) -> Callable[..., Any]:
    """A graph operation as a function: traced under @jit, and compiled by itself on arrays."""

    def traced(*arguments: Any, **keywords: Any) -> Any:
        trace: Any = next((x._trace for x in leaves((arguments, keywords)) if isinstance(x, Traced)), SCORING.get())
        return trace.call(name, *arguments, **keywords)

    traced.__name__ = traced.__qualname__ = name
    traced.__doc__, traced.__module__ = getattr(Graph, name).__doc__, "dnnjit.ops"
    vars(traced)["__signature__"] = inspect.signature(getattr(Graph(), name))
    return Function(traced, None)
