"""A model repeats a few kernels many times, on other tensors. Each is scheduled and emitted once."""

from __future__ import annotations

import dataclasses
import hashlib
from collections.abc import Hashable, Sequence
from typing import Any

from dnnjit import backends
from dnnjit._spec import Role
from dnnjit.backends.choice import Choice
from dnnjit.backends.launch import Argument, Launch, Number
from dnnjit.ir import rows, scalar
from dnnjit.ir.anchors import Kernel
from dnnjit.ir.combiners import Combiner
from dnnjit.ir.index import Division, Index, Lookup, Size, Var
from dnnjit.ir.value import Supplied, Value

_DERIVED = ("key", "vars", "lo", "hi")  # a lookup's attributes that follow from its others


class _Structure:
    """Equal for kernels that differ only in which values and variables they have."""

    def __init__(self, kernel: Kernel | tuple[Kernel, ...]) -> None:
        self.values: list[Value] = []
        self._parts: list[Hashable] = []
        self._places: dict[object, int] = {}
        self.key = self._of(kernel), tuple(self._parts)

    def _of(self, given: Any) -> Hashable:
        if isinstance(given, Index):
            if not given.vars:
                return given.key
            return given.const, *[(self._of(atoms), factor) for atoms, factor in given.terms.items()]
        if isinstance(given, tuple):
            return tuple([self._of(part) for part in given])
        if isinstance(given, scalar.Expr | Value | Var | Division | Lookup):
            if given not in self._places:
                # From the leaves up, so that a long expression does not go deep.
                for part in scalar.walk([given]) if isinstance(given, scalar.Expr) else [given]:
                    self._enter(part)
            return "part", self._places[given]
        if isinstance(given, Combiner):
            return self._of((given.identity, rows.formula(given)))
        return self._fields(given) if dataclasses.is_dataclass(given) else given

    def _fields(self, given: Any) -> Hashable:
        return type(given), *[self._of(getattr(given, field.name)) for field in dataclasses.fields(given)]

    def _enter(self, given: Any) -> None:
        if given in self._places:
            return
        if isinstance(given, Var):
            described = self._of((given.name, given.extent, given.depth))
        elif isinstance(given, Division):
            described = self._of((given.numerator, given.divisor, given.is_remainder))
        elif isinstance(given, Lookup):
            described = self._of((type(given), *(x for name, x in vars(given).items() if name not in _DERIVED)))
        elif isinstance(given, Value):
            described = self._fields(dataclasses.replace(given, position=None if given.position is None else 0))
            self.values.append(given)
        else:
            described = self._fields(given)
        self._places[given] = len(self._parts)
        self._parts.append(described)


class _Likeness(_Structure):
    """Also blind to names, to tensors' roles and to their shapes, which tell only of the graph around a kernel."""

    def _of(self, given: Any) -> Hashable:
        if isinstance(given, Index):
            return given.const, *[(self._of(atoms), factor) for atoms, factor in given.terms.items()]
        if isinstance(given, Var):
            return self._numbered(given, given.extent)
        if isinstance(given, Size):
            return self._numbered(given, given.hint)
        if isinstance(given, Value):
            return self._numbered(given, given.dtype, given.span, given.alignment, given.role is Role.BY_VALUE)
        return super()._of(given)

    def _numbered(self, given: object, *facts: object) -> Hashable:
        if given not in self._places:
            self._parts.append(self._of((type(given).__name__, *facts)))
            self._places[given] = len(self._parts) - 1
        return "part", self._places[given]


def likeness(kernels: Sequence[Kernel], *circumstances: object) -> str:
    """A digest that is the same for the same work in every graph and process."""
    return hashlib.sha256(repr((_Likeness(tuple(kernels)).key, circumstances)).encode()).hexdigest()[:24]


class Emitter:
    def __init__(self, target: backends.Target, choice: Choice) -> None:
        self._target, self._choice = target, choice
        self._emitted: dict[Hashable, tuple[list[Value], list[Launch]]] = {}

    def __call__(self, kernel: Kernel) -> list[Launch]:
        structure = _Structure(kernel)
        if structure.key not in self._emitted:
            self._emitted[structure.key] = structure.values, backends.emit(kernel, self._target, self._choice)
            return self._emitted[structure.key][1]
        values, launches = self._emitted[structure.key]
        replaced = dict(zip(values, structure.values))

        def moved(given: Argument) -> Argument:
            if isinstance(given, Number) or (isinstance(given.value, Supplied) and given.value not in replaced):
                return given
            if given.value not in replaced:  # a temporary of the emitter's own
                replaced[given.value] = dataclasses.replace(given.value)
            return dataclasses.replace(given, value=replaced[given.value])

        return [dataclasses.replace(launch, arguments=tuple(map(moved, launch.arguments))) for launch in launches]
