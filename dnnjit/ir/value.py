"""Tensors as the compiler sees them."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from dnnjit._dtypes import DataType
from dnnjit._spec import Role
from dnnjit.ir.index import ONE, ZERO, Guard, Index, Lookup, Subscript, Var, below, guard, product, weighted_total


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
        steps = ((c, stride) for c, dim, stride in zip(coords, self.dims, self.strides) if dim != 1)
        return weighted_total(steps).recombined()

    def bounds(self, coords: Sequence[Index]) -> Guard:
        """That the coordinates are inside it, not simplified."""
        return tuple(condition for at, dim in zip(coords, self.dims) for condition in (at, below(at, dim)))

    def subscript(self, coords: Sequence[Index], count: Index, from_end: bool = False) -> Subscript:
        """An element, as an index into an axis of `count`."""
        return Subscript(self, self.offset(coords), count, self.bounds(coords), from_end)

    def guard(self, coords: Sequence[Index]) -> Guard:
        """The conditions under which an element has a place in memory."""
        return ()


@dataclass(frozen=True, eq=False, kw_only=True)
class Supplied(Value):
    """An argument that the runtime provides. `kind` is its name in a recipe."""

    kind: str


FLAG = Supplied(DataType.INT32, (ONE,), (ONE,), kind="flag")  # set by a lookup that is out of range
SEED = Supplied(DataType.INT64, (ONE,), (ONE,), Role.BY_VALUE, kind="seed")  # another at each execution


def length_of(lengths: Value, sample: Index, longest: Index) -> Index:
    """From a tensor with one for each sample. A length that is out of range becomes `longest` + 1."""
    return Lookup("length", lengths, lengths.offset([sample]), longest + 1).index


@dataclass(frozen=True, eq=False, kw_only=True)
class Ragged(Value):
    """[batch, heads, length, features], whose samples each begin where `starts` says and have their own length."""

    starts: Value
    lengths: Value
    longest: Index  # of those
    tokens_a_row: int = 1

    def _rows(self, sample: Index) -> Index:
        return (length_of(self.lengths, sample, self.longest) + (self.tokens_a_row - 1)) // self.tokens_a_row

    @functools.cached_property
    def _capacity(self) -> Index:
        """The elements in the array that is bound to it."""
        given = Supplied(DataType.INT64, (ONE,), (ONE,), Role.BY_VALUE, position=self.position, kind="capacity")
        return Lookup("capacity", given, ZERO, self.span + 1).index

    def _start(self, sample: Index) -> Lookup:
        length = self._rows(sample)
        last = Value.offset(self, [ZERO, self.dims[1] - 1, length - 1, self.dims[3] - 1])
        # A sample starts at a token, and so is as well aligned as one.
        steps = (stride.multiple_of for dim, stride in zip(self.dims[1:3], self.strides[1:3]) if dim != 1)
        unit = math.gcd(max(1, self.alignment // self.dtype.itemsize), self.dims[3].const, *steps)
        return Lookup("start", self.starts, self.starts.offset([sample]), self._capacity - last, (length - 1,), unit)

    def offset(self, coords: Sequence[Index]) -> Index:
        start = self._start(coords[0])
        return start.index * start.unit + super().offset([ZERO, *coords[1:]])

    def guard(self, coords: Sequence[Index]) -> Guard:
        return guard([below(coords[2], self._rows(coords[0])), self._start(coords[0]).is_valid])

    @functools.cached_property
    def span(self) -> Index:
        return Value.offset(self, [dim - 1 for dim in self.dims]) + 1


def packed_strides(dims: Sequence[Index], order: Sequence[int]) -> tuple[Index, ...]:
    strides, step = [ONE] * len(dims), ONE
    for axis in reversed(order):
        strides[axis], step = step, step * dims[axis]
    return tuple(strides)
