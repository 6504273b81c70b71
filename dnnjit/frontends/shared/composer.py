"""Adding operations to a graph: their compute type, their results' layout, and steps that fold away if idle."""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence
from typing import Any, TypeAlias

from dnnjit._dtypes import DataType
from dnnjit._promotion import compute_type, promoted
from dnnjit.graph.graph import Graph
from dnnjit.graph.tensor import Tensor
from dnnjit.ir import layouts
from dnnjit.operations import OPERATION_NAMES

Ints: TypeAlias = Sequence[int]


def packed_strides(dims: Ints, channels_last: bool = False) -> tuple[int, ...]:
    rank = len(dims)
    return layouts.packed(dims, [0, *range(2, rank), 1] if channels_last and rank > 2 else range(rank))


def keeping(dims: Ints, axes: Collection[int]) -> list[int]:
    """Dimensions that broadcast to `dims`, and vary only along `axes`."""
    return [size if axis in axes else 1 for axis, size in enumerate(dims)]


class Composer:
    """It has each of a graph's operations as a method. An image is a tensor whose second axis holds channels."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self.compute = graph, DataType.NOT_SET
        self.numbers: dict[Tensor, int] = {}  # passed by value, and the same at every run of this graph
        self._images: set[Tensor] = set()

    def __getattr__(self, name: str) -> Any:
        if name not in OPERATION_NAMES:
            raise AttributeError(name)
        return functools.partial(self.apply, name)

    def apply(self, operation: str, *arguments: Any, **keywords: Any) -> Any:
        result = getattr(self.graph, operation)(*arguments, compute_data_type=self.compute, **keywords)
        # The graph would give float32 to a result with no type of its own.
        return result.set_data_type(self.compute) if self.compute in (DataType.INT32, DataType.INT64) else result

    def dims(self, tensor: Tensor) -> list[int]:
        return tensor.get_dim()

    def image(self, tensor: Tensor, dims: Ints | None = None) -> Tensor:
        """Declare an image. Unless it is an input or an output, it lies channels last if it reaches memory."""
        dims = tensor.get_dim() if dims is None else dims
        if len(dims) > 2:
            self._images.add(tensor)
            if tensor.get_is_virtual():
                tensor.set_stride(packed_strides(dims, channels_last=True))
        return tensor.set_dim(dims)

    def is_image(self, tensor: object) -> bool:
        return isinstance(tensor, Tensor) and tensor in self._images

    def laid_out(self, tensor: Tensor, dims: Ints, *operands: Any) -> Tensor:
        """Give `tensor` its dimensions, and make it an image if one of the operands of its rank is."""
        is_image = any(self.is_image(x) and len(x.get_dim()) == len(dims) for x in operands)
        return self.image(tensor, dims) if is_image else tensor.set_dim(dims)

    def converted(self, x: Tensor, dtype: DataType, compute: DataType | None = None) -> Tensor:
        """By way of `compute`, or else of a type that holds x."""
        compute = compute or compute_type(promoted([x.get_data_type(), dtype if dtype.is_float else DataType.BOOLEAN]))
        return self.graph.identity(x, compute_data_type=compute).set_data_type(dtype)

    def broadcast(self, given: Tensor | float, dims: Ints) -> Tensor:
        return self.laid_out(self.identity(given), dims)

    def reduced(self, x: Tensor, axes: Collection[int], mode: str) -> Tensor:
        kept = [1 if axis in axes else size for axis, size in enumerate(x.get_dim())]
        return self.laid_out(self.reduction(x, mode), kept)

    def reshaped(self, x: Tensor, dims: Ints) -> Tensor:
        return x if x.get_dim() == (list(dims) or [1]) else self.laid_out(self.reshape(x), dims)

    def sliced(self, x: Tensor, axis: int, start: int | None, stop: int | None, step: int = 1) -> Tensor:
        dims = x.get_dim()
        axis, kept = axis % len(dims), range(dims[axis])[start:stop:step]
        if len(kept) == dims[axis]:
            return x
        dims[axis] = len(kept)
        return self.laid_out(self.slice(x, [*[slice(None)] * axis, slice(kept.start, kept.stop, step)]), dims, x)

    def scaled(self, x: Any, factor: Any) -> Any:
        return x if factor == 1 else self.mul(x, factor)

    def clamped(self, x: Any, least: Any, most: Any) -> Any:
        x = x if least is None else self.max(x, least)
        return x if most is None else self.min(x, most)

    def truncated(self, x: Any) -> Any:
        return self.where(self.cmp_lt(x, 0), self.ceil(x), self.floor(x)) if self.compute.is_float else self.identity(x)

    def raised(self, x: Any, exponent: Any) -> Any:
        exact = {1: self.identity, 0.5: self.sqrt, -0.5: self.rsqrt, -1: self.reciprocal}
        exact[3] = lambda x: self.mul(self.mul(x, x), x)
        return exact[exponent](x) if exponent in exact else self.pow(x, exponent)
