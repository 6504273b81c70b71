"""Replacing the arrays that a function names, since an array's own library cannot index it by a traced value."""

from __future__ import annotations

import types
from collections.abc import Callable, Iterator
from typing import Any

from dnnjit.frontends.shared.callers import is_array


def _global_names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from _global_names(inner)


def with_arrays_replaced(function: Any, replace: Callable[[Any], Any], callers: tuple[Any, ...] = ()) -> Any:
    """A copy, if it or a function of its module that it calls has arrays among its globals, closure or defaults."""
    if not isinstance(function, types.FunctionType) or function in callers:
        return function
    is_changed = False

    def replaced(given: Any) -> Any:
        nonlocal is_changed
        new = replace(given) if is_array(given) else given
        if isinstance(given, types.FunctionType) and given.__globals__ is function.__globals__:
            new = with_arrays_replaced(given, replace, (*callers, function))
        is_changed |= new is not given
        return new

    def replaced_cell(cell: types.CellType) -> types.CellType:
        if cell == types.CellType():  # it has no value yet
            return cell
        return cell if (new := replaced(cell.cell_contents)) is cell.cell_contents else types.CellType(new)

    scope = function.__globals__
    named = {name: replaced(scope[name]) for name in _global_names(function.__code__) if name in scope}
    defaults = tuple(map(replaced, function.__defaults__ or ()))
    closure = tuple(map(replaced_cell, function.__closure__ or ()))
    copy = types.FunctionType(function.__code__, scope | named, function.__name__, defaults, closure)
    copy.__kwdefaults__ = {name: replaced(x) for name, x in (function.__kwdefaults__ or {}).items()}
    return copy if is_changed else function
