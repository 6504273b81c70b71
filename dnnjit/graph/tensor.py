"""A tensor of a graph: what the user has said of it, and on request what follows from that."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, Self

from dnnjit._dtypes import DataType, to_data_type
from dnnjit._errors import GraphError
from dnnjit._spec import TensorSpec
from dnnjit.operations.arguments import integers

MAX_RANK = 8


@dataclass
class Declared:
    """What the user has said of a tensor. None and NOT_SET are left to inference."""

    dims: tuple[int, ...] | None = None
    strides: tuple[int, ...] | None = None
    dtype: DataType = DataType.NOT_SET
    is_virtual: bool = False
    is_by_value: bool = False
    alignment: int = 16
    value: float | None = None
    ragged_offset: Tensor | None = None
    dim_names: tuple[str | None, ...] | None = None


@dataclass
class Node:
    op: str
    name: str
    inputs: tuple[Tensor | None, ...]
    outputs: tuple[Tensor | None, ...]
    attrs: dict[str, Any] = field(default_factory=dict)
    compute: DataType = DataType.NOT_SET


class Owner(Protocol):
    """What a tensor needs of its graph."""

    _automatic_uids: set[int]

    def _described(self, tensor: Tensor) -> TensorSpec: ...
    def _redeclared(self, tensor: Tensor) -> None: ...
    def _renamed(self) -> None: ...
    def _assign_uid(self, tensor: Tensor, uid: int) -> None: ...


class Tensor:
    """Made by `Graph.tensor`, `Graph.tensor_like` and the operations. Setters return the tensor."""

    def __init__(self, graph: Owner, uid: int, name: str, declared: Declared) -> None:
        self._graph, self._uid, self._name, self._declared = graph, uid, name, declared

    def __repr__(self) -> str:
        return f"tensor {self._name!r}" if self._name else f"tensor {self._uid}"

    def __getitem__(self, index: Any) -> Any:
        """For `attention`'s score function, whose positions know how to index a table."""
        parts = index if isinstance(index, tuple) else (index,)
        for position in (part for part in parts if hasattr(part, "_pick")):
            return position._pick(self, parts)
        raise TypeError(f"{self} can be indexed only by a score function's positions: use the graph's slice")

    __iter__ = None  # or Python would iterate by indexing

    def _declare(self, **changes: Any) -> Self:
        if any(getattr(self._declared, key) != value for key, value in changes.items()):
            vars(self._declared).update(changes)
            self._graph._redeclared(self)
        return self

    def get_name(self) -> str:
        return self._name

    def set_name(self, name: str) -> Self:
        self._name = str(name)
        self._graph._renamed()
        return self

    def get_uid(self) -> int:
        return self._uid

    def set_uid(self, uid: int) -> Self:
        self._graph._assign_uid(self, integers([uid], "a uid")[0])
        return self

    def get_dim(self) -> list[int]:
        return list(self._declared.dims or self._graph._described(self).dims)

    def set_dim(self, dim: Iterable[int]) -> Self:
        dims = integers(dim, f"the dimensions of {self}") or (1,)
        if len(dims) > MAX_RANK:
            raise GraphError(f"{self} has {len(dims)} dimensions; the limit is {MAX_RANK}")
        if min(dims) < 1:
            raise GraphError(f"{self} has the dimensions {list(dims)}; each must be 1 or more")
        return self._declare(dims=dims)

    def get_dim_names(self) -> list[str | None] | None:
        return None if self._declared.dim_names is None else list(self._declared.dim_names)

    def set_dim_names(self, names: Sequence[str | None] | None) -> Self:
        """For each axis, the name of a size that is left to run time, or None for a constant one."""
        is_list = isinstance(names, Sequence) and not isinstance(names, str)
        if names is not None and not (is_list and all(name is None or isinstance(name, str) for name in names)):
            raise GraphError(f"the dimensions' names of {self} must be a list of strings and Nones, not {names!r}")
        return self._declare(dim_names=None if names is None else tuple(names))

    def get_stride(self) -> list[int]:
        return list(self._declared.strides or self._graph._described(self).strides)

    def set_stride(self, stride: Iterable[int]) -> Self:
        strides = integers(stride, f"the strides of {self}")
        if any(stride < 0 for stride in strides):
            raise GraphError(f"{self} has the strides {list(strides)}; none may be negative")
        return self._declare(strides=strides or None)

    def get_data_type(self) -> DataType:
        dtype = self._declared.dtype
        return self._graph._described(self).dtype if dtype is DataType.NOT_SET else dtype

    def set_data_type(self, data_type: object) -> Self:
        return self._declare(dtype=to_data_type(data_type))

    def get_is_virtual(self) -> bool:
        return self._declared.is_virtual

    def set_is_virtual(self, is_virtual: bool) -> Self:
        return self._declare(is_virtual=bool(is_virtual))

    def set_output(self, is_output: bool = True) -> Self:
        """An operation's result is virtual, and may never reach memory, until this is set."""
        return self.set_is_virtual(not is_output)

    def get_is_pass_by_value(self) -> bool:
        return self._declared.is_by_value

    def set_is_pass_by_value(self, is_pass_by_value: bool) -> Self:
        return self._declare(is_by_value=bool(is_pass_by_value))

    def get_ragged_offset(self) -> Tensor | None:
        return self._declared.ragged_offset

    def set_ragged_offset(self, ragged_offset: Tensor | None) -> Self:
        """For attention: a tensor [batch + 1, 1, 1, 1] with the element at which each sample starts."""
        if not (ragged_offset is None or (isinstance(ragged_offset, Tensor) and ragged_offset._graph is self._graph)):
            raise GraphError(f"the ragged offsets of {self} must be a tensor of its graph, not {ragged_offset!r}")
        if ragged_offset and ragged_offset._declared.dtype is DataType.NOT_SET:
            ragged_offset.set_data_type(DataType.INT64)
        return self._declare(ragged_offset=ragged_offset)

    def get_alignment(self) -> int:
        return self._declared.alignment

    def set_alignment(self, alignment: int) -> Self:
        (alignment,) = integers([alignment], "an alignment")
        if alignment < 1 or alignment & (alignment - 1):
            raise GraphError(f"{self} has the alignment {alignment}; it must be a power of two")
        return self._declare(alignment=alignment)
