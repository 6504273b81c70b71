"""Typed access to a JSON object, with errors that say where in the file the fault is."""

from __future__ import annotations

import math
import reprlib
from collections.abc import Mapping
from typing import Any, NoReturn, TypeVar

from dnnjit._dtypes import DataType
from dnnjit._errors import GraphError, NotSupportedError

_T = TypeVar("_T")
_KINDS = {int: "an integer", str: "a string", bool: "true or false", list: "a list", dict: "an object"}

TYPE_NAMES = {dtype: dtype.name.lower() for dtype in DataType} | {DataType.NOT_SET: "unset"}
_TYPES = {name: dtype for dtype, first in TYPE_NAMES.items() for name in (first, dtype.value, dtype.name.lower())}


def _whole(value: Any) -> Any:
    """Some writers spell 2 as 2.0."""
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**53 else value


def json_number(number: float | None) -> float | str | None:
    """JSON has no infinity and no NaN."""
    return number if number is None or math.isfinite(number) else str(number)


class Fields:
    """A key that is null counts as absent."""

    def __init__(self, place: str, given: object) -> None:
        self.place = place
        if not isinstance(given, dict):
            self.fail(f"expected an object, not {reprlib.repr(given)}")
        self.present: dict[str, Any] = {key: value for key, value in given.items() if value is not None}

    def fail(self, message: str) -> NoReturn:
        raise GraphError(f"{self.place}: {message}")

    def refuse(self, message: str) -> NoReturn:
        raise NotSupportedError(f"{self.place}: {message}")

    def flatten(self, *groups: str) -> None:
        """Lift the keys of these nested objects to the top."""
        for group in groups:
            self.present |= Fields(self.place, self.get(group, dict, {})).present

    def get(self, key: str, kind: type[_T], default: _T | None = None) -> _T:
        value = self.present.get(key, default)
        if value is None:
            self.fail(f"the key {key!r} is missing")
        value = _whole(value)
        if type(value) is not kind:
            self.fail(f"{key!r} must be {_KINDS[kind]}, not {reprlib.repr(value)}")
        return value

    def integers(self, key: str, default: list[int] | None = None) -> list[int]:
        numbers = list(map(_whole, self.get(key, list, default)))
        if not all(type(n) is int and abs(n) < 2**63 for n in numbers):
            self.fail(f"{key!r} must be a list of 64-bit integers, not {reprlib.repr(numbers)}")
        return numbers

    def number(self, key: str) -> float | None:
        value = self.present.get(key)
        if value in ("inf", "-inf", "nan"):
            return float(value)
        if not (value is None or isinstance(value, float) or (isinstance(value, int) and abs(value) <= 2**63)):
            self.fail(f"{key!r} must be a number, not {reprlib.repr(value)}")
        return value

    def choice(self, key: str, options: Mapping[str, _T], default: str | None = None) -> _T:
        """`options` has lower-case keys; the file may use any case."""
        name = self.get(key, str, default)
        if name.lower() not in options:
            self.fail(f"{key!r} is {reprlib.repr(name)}, not one of {', '.join(options)}")
        return options[name.lower()]

    def data_type(self, *keys: str) -> DataType:
        """The first of several keys that is present."""
        key = next((key for key in keys if key in self.present), keys[0])
        name = self.get(key, str, "unset")
        if name.lower() not in _TYPES:
            self.refuse(f"{key!r} is {reprlib.repr(name)}; dnnjit has {', '.join(TYPE_NAMES.values())}")
        return _TYPES[name.lower()]
