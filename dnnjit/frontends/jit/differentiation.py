"""`grad` and `value_and_grad`: functions whose trace also adds the gradient's operations."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from dnnjit._errors import GraphError
from dnnjit.frontends.jit.function import Function, made
from dnnjit.frontends.jit.program import differentiated
from dnnjit.frontends.jit.tracing import TRACING, Trace, Traced
from dnnjit.frontends.shared.callers import is_array, leaves, mapped
from dnnjit.graph.tensor import Tensor


def _positions(argnums: int | Sequence[int], count: int) -> list[int]:
    chosen = [argnums] if isinstance(argnums, int) else list(argnums)
    if not all(-count <= at < count for at in chosen):
        raise GraphError(f"argnums is {argnums}, but the call has {count} positional arguments")
    if len(set(positions := [at % count for at in chosen])) < len(chosen):
        raise GraphError(f"argnums, {argnums}, names an argument twice")
    return positions


def _variable(trace: Trace, leaf: Any) -> Traced | None:
    """A tensor of its own, so that other uses of the same value are constants."""
    if leaf is None:
        return None
    if isinstance(leaf, float | np.floating):
        leaf = Traced(trace, trace.graph.identity(float(leaf), compute_data_type="float64").set_data_type("float64"))
        trace.bare.add(leaf._tensor)
    x: Traced | None = trace.call("alias", leaf) if isinstance(leaf, Traced) or is_array(leaf) else None
    if x is None or not x.dtype.is_float:
        kind = type(leaf).__name__ if x is None else x.dtype.value
        raise GraphError(f"a gradient is taken with respect to floats, not {kind}")
    return x


def _traced(
    function: Callable[..., Any], argnums: int | Sequence[int], has_aux: bool, arguments: Any, keywords: Any
) -> tuple[Any, Any]:
    trace = next(x._trace for x in leaves((arguments, keywords)) if isinstance(x, Traced))
    arguments, positions = list(arguments), _positions(argnums, len(arguments))
    for at in positions:
        arguments[at] = mapped(functools.partial(_variable, trace), arguments[at])
    variables = mapped(lambda x: x, tuple(arguments[at] for at in positions))  # the function may change a list
    returned = function(*arguments, **keywords)
    if has_aux and not (isinstance(returned, tuple | list) and len(returned) == 2):
        raise GraphError(f"with has_aux the function must give a pair, its value and anything else, not {returned!r}")
    value = returned[0] if has_aux else returned
    if not isinstance(value, Traced) or math.prod(value.shape) != 1 or not value.dtype.is_float:
        raise GraphError(f"a gradient is taken of a function that gives one float, not {value!r}: sum its result")
    graph, value = trace.graph, trace.call("alias", value.reshape(1))
    trace.given_bare.add(value._tensor)
    one = graph.identity(1.0).set_data_type(value._tensor.get_data_type())
    wanted: list[Tensor] = [x._tensor for x in leaves(variables) if x is not None]
    found = dict(zip(wanted, differentiated(graph, {value._tensor: one}, wanted, trace.numbers)))
    gradients = mapped(lambda x: None if x is None else trace.gradient(found[x._tensor], x._tensor), variables)
    return (value, returned[1]) if has_aux else value, gradients[0] if isinstance(argnums, int) else gradients


class _Gradient(Function):
    def __init__(self, function: Any, argnums: int | Sequence[int], has_aux: bool, gives_value: bool) -> None:
        if not callable(function):
            raise GraphError(f"a gradient is taken of a function, not of a {type(function).__name__}")
        numbers = argnums if isinstance(argnums, tuple | list) else [argnums]
        if not numbers or not all(type(at) is int for at in numbers):
            raise GraphError(f"argnums must be an integer, or a tuple of them, not {argnums!r}")

        def gradient(*arguments: Any, **keywords: Any) -> Any:
            value, gradients = _traced(function, argnums, has_aux, arguments, keywords)
            return (value, gradients) if gives_value else (gradients, value[1]) if has_aux else gradients

        gradient.__name__ = gradient.__qualname__ = f"{getattr(function, '__name__', 'function')}_gradient"
        super().__init__(gradient, function._device if isinstance(function, Function) else None)
        self._argnums = argnums

    def _prepared(self, arguments: Any, keywords: Any) -> Any:
        """A Python float to differentiate by is passed at run time: by value, or if there is no array, as one."""
        found, trace = leaves((arguments, keywords)), TRACING.get()
        if any(isinstance(x, Traced) for x in found):
            return arguments, keywords
        passed = np.float64 if any(map(is_array, found)) else np.asarray

        def variable(x: Any) -> Any:
            if trace:  # The function may name the values of the one that calls it.
                return _variable(trace, x)
            return passed(x) if isinstance(x, float | np.floating) else x

        positions = _positions(self._argnums, len(arguments))
        return tuple(mapped(variable, x) if at in positions else x for at, x in enumerate(arguments)), keywords


def grad(function: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False) -> Function:
    """A `@jit` function that gives the gradient of one with a scalar result, with respect to the arguments `argnums`.

    Each gradient has the form of its argument. With `has_aux`, (value, aux) becomes (gradient, aux).
    """
    return made(_Gradient, function, argnums, has_aux, False)


def value_and_grad(function: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False) -> Function:
    """As `grad`, but it gives (value, gradient), or with `has_aux` ((value, aux), gradient)."""
    return made(_Gradient, function, argnums, has_aux, True)
