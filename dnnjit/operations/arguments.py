"""Checking the arguments of operations."""

from __future__ import annotations

import enum
import numbers
import operator
from collections.abc import Sequence
from typing import Any, TypeAlias, TypeVar

from dnnjit._errors import GraphError

PerAxis: TypeAlias = int | Sequence[int]
_Choice = TypeVar("_Choice", bound=enum.Enum)


class Named(enum.Enum):
    """Each member's value is its name."""

    @staticmethod
    def _generate_next_value_(name: str, start: int, count: int, last_values: list[str]) -> str:
        return name


def choice(kind: type[_Choice], given: object) -> _Choice:
    """A member of an enumeration, or its name in any case."""
    try:
        return kind(given.upper() if isinstance(given, str) else given)
    except ValueError:
        raise GraphError(f"{given!r} is not one of {', '.join(kind.__members__)}") from None


def integers(given: Any, what: str) -> tuple[int, ...]:
    try:
        return tuple(map(operator.index, given))
    except TypeError:
        raise GraphError(f"{what} must be a list of integers, not {given!r}") from None


def per_axis(**given: object) -> dict[str, Any]:
    return {k: int(v) if isinstance(v, numbers.Integral) else integers(v, k) for k, v in given.items()}


def both_sides(padding: PerAxis | None, pre: PerAxis | None, post: PerAxis | None) -> dict[str, Any]:
    if padding is not None and not (pre is None and post is None):
        raise GraphError("give either padding, or pre_padding and post_padding")
    both = 0 if padding is None else padding
    return per_axis(pre_padding=both if pre is None else pre, post_padding=both if post is None else post)
