"""Every operation of a Graph as a function of the same name, for use under `@dnnjit.jit` or directly on arrays."""

from collections.abc import Callable as _Callable
from typing import Any as _Any

from dnnjit.frontends.jit.function import operation as _operation
from dnnjit.operations import OPERATION_NAMES as _NAMES

__all__ = list(_NAMES)


def __getattr__(name: str) -> _Callable[..., _Any]:
    if name not in _NAMES:
        raise AttributeError(f"dnnjit has no operation {name!r}")
    function: _Callable[..., _Any] = globals().setdefault(name, _operation(name))
    return function


def __dir__() -> list[str]:
    return __all__
