"""A @jit function inside torch.compile. Each pass is one opaque operator, which every backend can run.

TorchDynamo follows `call` and `made` alone. The rest runs as plain Python: on fake tensors meanwhile, or later.
"""

from __future__ import annotations

import functools
import itertools
import types
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch._dynamo.comptime import comptime
from torch._subclasses.fake_tensor import is_fake
from torch.utils._python_dispatch import _disable_current_modes

from dnnjit._errors import Error, GraphError
from dnnjit.frontends.jit import autograd
from dnnjit.frontends.jit.extrapolation import Point, extrapolated
from dnnjit.frontends.jit.program import Program, Wanted
from dnnjit.frontends.jit.recording import Place, Recording
from dnnjit.frontends.shared.callers import leaves, mapped
from dnnjit.graph.graph import Graph
from dnnjit.ir import layouts


class _Kept:
    """What has been made while TorchDynamo traced. As attributes, since it would not see a list grow."""


_kept, _numbers = _Kept(), itertools.count()
_steps: list[Callable[[Sequence[Any], Sequence[int]], list[Any]]] = []


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _keep(kind: Callable[..., Any], *constants: Any) -> str:
    setattr(_kept, name := f"made{next(_numbers)}", kind(*constants))
    return name


def _require_constant(context: Any) -> None:
    if not context.get_local("function").is_python_constant():
        context.graph_break(
            "dnnjit cannot trace a function that names values of the compiled code: pass them as arguments"
        )


def _pin(constants: Sequence[Any]) -> None:
    """What TorchDynamo sees read, it checks at each call. It would take any closure of the same code for the same."""
    for function in constants:
        if isinstance(function, types.FunctionType):
            comptime(_require_constant)
            id(function)
        elif isinstance(function, torch.nn.Module):
            bool(function.training)


def made(kind: Callable[..., Any], *constants: Any) -> Any:
    """An object that is made once, while TorchDynamo traces, and out of its sight."""
    if not torch.compiler.is_dynamo_compiling():  # it has given this frame up
        return kind(*constants)
    _pin(constants)
    return getattr(_kept, _keep(kind, *constants))


def call(function: Any, arguments: Any, keywords: Any) -> Any:
    if not torch.compiler.is_dynamo_compiling():
        return torch.compiler.disable(function.__call__)(*arguments, **keywords)
    found = leaves((arguments, keywords))
    kinds = tuple(map(_kind, found))
    values = [torch.as_tensor(x) if kind == "numpy" else x for x, kind in zip(found, kinds) if kind != "constant"]
    constants = [x for x, kind in zip(found, kinds) if kind == "constant"]
    _pin(constants)
    name = _keep(_Site, function, mapped(lambda _: None, (arguments, keywords)), kinds, *constants)
    _inspect(name, *values)
    site = getattr(_kept, name)
    results = _run(name, *values, *site.tensors)
    if "tensor" not in kinds:
        results = [y.numpy() for y in results]
    return mapped(lambda leaf: results[leaf.at] if isinstance(leaf, Place) else leaf, site.form)


def _kind(leaf: Any) -> str:
    if isinstance(leaf, np.ndarray):  # TorchDynamo takes NumPy's numbers for arrays too
        return "numpy"
    return "tensor" if isinstance(leaf, torch.Tensor) else "number" if isinstance(leaf, int | float) else "constant"


def _hint(size: Any) -> Any:
    if not isinstance(size, torch.SymInt):
        return size
    if size.node.hint is None:
        raise GraphError("a @jit function cannot take a tensor whose size depends on another tensor's contents")
    return int(size.node.hint)


class _Layout(NamedTuple):
    dtype: torch.dtype
    sizes: Sequence[Any]
    order: Sequence[int]

    @staticmethod
    def of(tensor: Any) -> _Layout:
        hints = ([_hint(x) for x in part] for part in (tensor.shape, tensor.stride()))
        return _Layout(tensor.dtype, tuple(tensor.shape), layouts.order_of(*hints))


class _Site:
    """One call in the code that torch.compile is tracing."""

    def __init__(self, function: Any, skeleton: Any, kinds: Sequence[str], *constants: Any) -> None:
        self.function, self._skeleton, self._kinds, self._constants = function, skeleton, kinds, constants
        self.count = len(kinds) - len(constants)  # of the values
        self.form: Any = None
        self.tensors: list[Any] = []  # that the function captures
        self.has_seed, self.results = False, 0
        self.formulas: dict[object, Any] = {}

    def given(self, values: Sequence[Any]) -> Any:
        """The arguments and keywords."""
        kinds, rest, constants = iter(self._kinds), iter(values), iter(self._constants)

        def leaf(_: None) -> Any:
            x = next(constants if (kind := next(kinds)) == "constant" else rest)
            if kind != "numpy" or x.ndim or not x.is_floating_point():
                return x
            return np.dtype(str(x.dtype).removeprefix("torch.")).type(0 if x.is_meta else x.item())

        return mapped(leaf, self._skeleton)

    def traced(self, values: Sequence[Any], size: Callable[[Any], int]) -> Recording:
        """On tensors without memory, whose sizes are given by a function of the values' own."""

        def stand_in(x: Any) -> Any:
            if not isinstance(x, torch.Tensor):
                return size(x)
            dims = list(map(size, x.shape))
            return torch.empty_strided(dims, layouts.packed(dims, _Layout.of(x).order), dtype=x.dtype, device="meta")

        with _disable_current_modes():
            graph = Graph(self.function._name)
            return Recording(self.function._function, self.given(list(map(stand_in, values))), graph, is_for_torch=True)


def _settled(values: Sequence[Any]) -> list[Any]:
    """A float is a constant of the function's graph, so torch must trace again for another."""
    return [float(x) if isinstance(x, torch.SymFloat) else x for x in values]


def _is_real(values: Sequence[Any]) -> bool:
    return not any(is_fake(x) for x in values if isinstance(x, torch.Tensor))


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _inspect(name: str, *values: Any) -> None:
    """Learn what TorchDynamo must know before the call: the tensors that the function captures, and what it returns."""
    if (site := getattr(_kept, name)).form is None:
        recording = site.traced(_settled(values), _hint)
        if torch.is_grad_enabled():
            recording.check_captured()
        site.tensors, site.has_seed = recording.captured_tensors, recording.has_seed
        site.form, site.results = recording.form, len(recording.program.results)


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _run(name: str, *values: Any) -> list[Any]:
    site = getattr(_kept, name)
    if _is_real(values):  # the backend runs TorchDynamo's graph as it is
        return list(site.function._results(site.given(values[: site.count]))[1])
    values = tuple(_settled(values))
    tensors = [x for x in values if isinstance(x, torch.Tensor)]
    device = next((x.device for x in tensors if x.device.type != "cpu"), tensors[0].device)
    seeds = [autograd.new_seed(device)] if site.has_seed else []
    return autograd.applied(_Deferred(site, values[: site.count], device), [*tensors, *seeds])


def _variables(values: Sequence[Any]) -> list[Any]:
    """One symbolic size for each value that they have now. Equal ones are taken to stay so, which torch then checks."""
    found: dict[int, Any] = {}
    for size in (size for x in values for size in (x.shape if isinstance(x, torch.Tensor) else [x])):
        if _varies(size):
            bool(found.setdefault(_hint(size), size) == size)
    return list(found.values())


class _Deferred:
    """Puts a call's passes in torch's graph."""

    def __init__(self, site: _Site, values: Sequence[Any], device: torch.device) -> None:
        self._site, self._values, self._device, self.count = site, values, device, site.results
        self._integers = [x for x in values if isinstance(x, torch.SymInt)]
        # What each step knows of the values, without the fake tensors.
        self._blanks = [torch.Tensor if isinstance(x, torch.Tensor) else x for x in values]
        self._blanks = [torch.SymInt if isinstance(x, torch.SymInt) else x for x in self._blanks]

    def _layouts(self, wanted: Wanted) -> list[_Layout]:
        """Of the forward pass's results."""
        site, variables = self._site, _variables(self._values)
        point = tuple(map(_hint, variables))

        @functools.cache
        def traced(at: Point) -> tuple[Recording, Program]:
            moved = dict(zip(point, at))
            recording = site.traced(self._values, lambda x: moved.get(_hint(x), _hint(x)) if _varies(x) else _hint(x))
            own = _spread(recording, wanted)
            return recording, recording.program.forward(own) if any(own) else recording.program

        def measure(at: Point) -> tuple[object, list[int]] | None:
            try:
                recording, program = traced(at)
                shapes = [(y.tensor.get_data_type(), y.shape) for y in program.results]
            except Exception:  # the function refuses these sizes, in whatever way it likes
                if at == point:
                    raise
                return None
            kinds = [(dtype, len(shape)) for dtype, shape in shapes]
            facts = repr(recording.form), kinds, [node.op for node in recording.program.graph._nodes]
            return facts, [size for _, shape in shapes for size in shape]

        if (key := (wanted, point)) not in site.formulas:
            results = traced(point)[1].results
            orders = [layouts.order_of(y.shape, y.tensor.get_stride()) for y in results]
            dtypes = [getattr(torch, y.tensor.get_data_type().value) for y in results]
            site.formulas[key] = *extrapolated(measure, point), dtypes, orders
        formulas, fixed, dtypes, orders = site.formulas[key]
        for at in fixed:
            int(variables[at])  # so that torch traces again for another value
        sizes = (formula.at(variables) for formula in formulas)
        return [_Layout(dtype, [next(sizes) for _ in order], order) for dtype, order in zip(dtypes, orders)]

    def _emit(self, run: Callable[..., list[Any]], tensors: Sequence[Any], results: Sequence[_Layout]) -> list[Any]:
        """`run` takes the recording, its `Direct`, the program's inputs, and the tensors that follow those."""
        site, blanks, device = self._site, self._blanks, self._device
        count = len(site.tensors) + site.has_seed

        def step(given: Sequence[Any], integers: Sequence[int]) -> list[Any]:
            rest, numbers = iter(given), iter(integers)
            values = [next(rest) if x is torch.Tensor else next(numbers) if x is torch.SymInt else x for x in blanks]
            recording, arrays = site.function._recording(site.given(values))
            direct = autograd.Direct(recording.program, device, site.function._torch_handle)
            taken = iter([next(rest) for _ in range(count)])
            arrays += [next(taken) if isinstance(x, torch.Tensor) else x for x in recording.captured]
            return run(recording, direct, [*arrays, *taken], list(rest))

        _steps.append(step)
        # torch's caches outlive this process, so all that is known of the results must be in the arguments.
        kinds = " ".join(f"{y.dtype}:{''.join(map(str, y.order))}".removeprefix("torch.") for y in results)
        sizes = [size for y in results for size in y.sizes]
        return list(torch.ops.dnnjit.jit(list(tensors), self._integers, _steps.index(step), kinds, sizes, self._device))

    def forward(self, wanted: Wanted, arrays: Sequence[Any]) -> list[Any]:
        def run(recording: Recording, direct: autograd.Direct, inputs: list[Any], _: object) -> list[Any]:
            return direct.forward(_spread(recording, wanted), inputs)

        return self._emit(run, arrays, self._layouts(wanted))

    def backward(self, wanted: Wanted, arrays: Sequence[Any], saved: Sequence[Any], losses: Sequence[Any]) -> list[Any]:
        count, are_given = len(saved), [x is not None for x in losses]

        def run(recording: Recording, direct: autograd.Direct, inputs: list[Any], rest: list[Any]) -> list[Any]:
            given = iter(rest[count:])
            own = [next(given) if is_given else None for is_given in are_given]
            return direct.backward(_spread(recording, wanted), inputs, rest[:count], own)

        results = [_Layout.of(x) for x, is_wanted in zip(arrays, wanted) if is_wanted]
        return self._emit(run, [*arrays, *saved, *autograd.present(losses)], results)


def _varies(size: Any) -> bool:
    return isinstance(size, torch.SymInt) and not size.node.expr.is_number


def _spread(recording: Recording, wanted: Wanted) -> Wanted:
    """For each of the program's inputs. torch does not see those that the function captures from NumPy."""
    start = len(wanted) - len(recording.captured_tensors) - recording.has_seed
    rest = iter(wanted[start:])
    return *wanted[:start], *(isinstance(x, torch.Tensor) and next(rest) for x in recording.captured), *rest


def _described(kinds: str, sizes: Sequence[Any]) -> list[tuple[Any, Any, torch.dtype]]:
    """Each result's sizes, strides and type."""
    rest, described = iter(sizes), []
    for dtype, _, order in (kind.partition(":") for kind in kinds.split()):
        dims = tuple(next(rest) for _ in order)
        described.append((dims, layouts.packed(dims, list(map(int, order))), getattr(torch, dtype)))
    return described


def _fake(tensors: Any, integers: Any, step: int, kinds: str, sizes: Any, device: torch.device) -> list[Any]:
    return [torch.empty_strided(*layout, dtype=dtype, device=device) for *layout, dtype in _described(kinds, sizes)]


def _real(tensors: Any, integers: Any, step: int, kinds: str, sizes: Any, device: torch.device) -> list[Any]:
    with torch.no_grad():
        results, described = _steps[step](tensors, integers), _described(kinds, sizes)
    if (found := [(y.shape, y.dtype) for y in results]) != (
        foreseen := [(dims, dtype) for dims, _, dtype in described]
    ):
        raise Error(
            f"a @jit function gave {found}, where its traces at other sizes foretold {foreseen}. "
            "Mark the sizes that it tests as static, or give torch.compile dynamic=False"
        )
    return [_laid_out(y, strides) for y, (_, strides, _) in zip(results, described)]


def _laid_out(y: Any, strides: Sequence[int]) -> Any:
    return y if y.stride() == strides else y.new_empty_strided(y.shape, strides).copy_(y)


_library = torch.library.Library("dnnjit", "FRAGMENT")
_library.define(
    "jit(Tensor[] tensors, SymInt[] integers, int step, str kinds, SymInt[] sizes, Device device) -> Tensor[]"
)
_library.impl("jit", torch.compiler.disable(_real), "CompositeExplicitAutograd")
torch.library.register_fake("dnnjit::jit", _fake, lib=_library)
