"""Tensors as the compiler sees them."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass

from dnnjit._dtypes import DataType
from dnnjit._spec import Role
from dnnjit.ir.index import ONE, Index, Var, product, total


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor of the graph, or a temporary. A virtual one gets workspace only if a kernel stores it."""

    dtype: DataType
    dims: tuple[Index, ...]
    strides: tuple[Index, ...]
    role: Role = Role.VIRTUAL
    alignment: int = 16
    position: int | None = None  # among the graph's tensors

    @staticmethod
    def temporary(dtype: DataType, dims: Sequence[Index], order: Sequence[int] | None = None) -> Value:
        return Value(dtype, tuple(dims), packed_strides(dims, range(len(dims)) if order is None else order))

    @functools.cached_property
    def axes(self) -> tuple[Var, ...]:
        """The variables over which this value's definition is written."""
        return tuple(Var(f"i{axis}", dim) for axis, dim in enumerate(self.dims))

    @functools.cached_property
    def coords(self) -> tuple[Index, ...]:
        return tuple(axis.index for axis in self.axes)

    @property
    def order(self) -> list[int]:
        """The axes, from the outermost in memory to the innermost."""
        return sorted(range(len(self.dims)), key=lambda axis: -self.strides[axis].hint)

    @property
    def storage(self) -> DataType:
        return DataType.UINT8 if self.dtype is DataType.BOOLEAN else self.dtype

    @functools.cached_property
    def count(self) -> Index:
        return product(self.dims)

    @functools.cached_property
    def span(self) -> Index:
        """Elements from the first to the last, gaps included."""
        return self.offset([dim - 1 for dim in self.dims]) + 1

    @property
    def nbytes(self) -> Index:
        return self.span * self.dtype.itemsize

    def offset(self, coords: Sequence[Index]) -> Index:
        return total(c * stride for c, dim, stride in zip(coords, self.dims, self.strides) if dim != 1).recombined()


def packed_strides(dims: Sequence[Index], order: Sequence[int]) -> tuple[Index, ...]:
    strides, step = [ONE] * len(dims), ONE
    for axis in reversed(order):
        strides[axis], step = step, step * dims[axis]
    return tuple(strides)
