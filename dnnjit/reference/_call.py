"""What an operation is told besides its operands."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from dnnjit._dtypes import DataType


@dataclass(frozen=True)
class Call:
    attrs: Mapping[str, Any]
    compute: DataType
    input_types: tuple[DataType, ...]  # of the operands that are present, before their conversion to compute
    output_dims: tuple[tuple[int, ...] | None, ...]

    @property
    def dims(self) -> tuple[int, ...]:
        """Of the first output."""
        assert self.output_dims[0] is not None
        return self.output_dims[0]
