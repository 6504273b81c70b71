"""The table of definitions, and what each is told besides its operands."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from dnnjit._dtypes import DataType

_Definition = TypeVar("_Definition", bound=Callable[..., Any])

# Each takes a Call and then the node's inputs, and gives an Interval or a tuple of them.
OPERATIONS: dict[str, Callable[..., Any]] = {}
# These take their operands as they are, since no compute type may round what they move, compare or count with.
UNCONVERTED: set[str] = set()


def defines(*names: str, converts: bool = True) -> Callable[[_Definition], _Definition]:
    def enter(definition: _Definition) -> _Definition:
        OPERATIONS.update(dict.fromkeys(names, definition))
        UNCONVERTED.update(() if converts else names)
        return definition

    return enter


@dataclass(frozen=True)
class Call:
    attrs: Mapping[str, Any]
    compute: DataType
    input_types: tuple[DataType, ...]  # of the operands that are present, before their conversion to compute
    output_dims: tuple[tuple[int, ...] | None, ...]
    output_types: tuple[DataType, ...] = ()  # of the results that are present
    is_multiplied: bool = False  # its result is dequantised numbers on their way to a product

    def places(self, dims: tuple[int, ...]) -> tuple[Any, ...]:
        """Each element's index along each axis. In a sample of a larger graph, they are those that it has there."""
        return np.ix_(*self.attrs.get("places", map(np.arange, dims)))

    @property
    def dims(self) -> tuple[int, ...]:
        """Of the first output."""
        assert self.output_dims[0] is not None
        return self.output_dims[0]
