"""hipDNN's objects that exist apart from any graph: handles, tensors, errors, knobs and device memory."""

from __future__ import annotations

import enum
import itertools
import math
import weakref
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from dnnjit._dtypes import DataType, to_data_type
from dnnjit._errors import GraphError
from dnnjit.ir.layouts import packed
from dnnjit.runtime import handle as core
from dnnjit.runtime.buffer import Buffer

_automatic_uids = itertools.count(1 << 32)  # far from any that a script would choose


class ErrorCode(enum.Enum):
    OK = enum.auto()
    INVALID_VALUE = enum.auto()
    HIPDNN_BACKEND_ERROR = enum.auto()
    ATTRIBUTE_NOT_SET = enum.auto()
    GRAPH_NOT_SUPPORTED = enum.auto()


@dataclass
class Error:
    """The outcome of a step of a graph's lifecycle, which does not raise."""

    code: ErrorCode = ErrorCode.OK
    err_msg: str = ""

    def is_good(self) -> bool:
        return self.code is ErrorCode.OK

    def is_bad(self) -> bool:
        return not self.is_good()

    def get_code(self) -> ErrorCode:
        return self.code

    def get_message(self) -> str:
        return self.err_msg


@dataclass(frozen=True)
class Knob:
    knob_id: str
    description: str
    min_value: int
    max_value: int
    default_value: int = 0


@dataclass
class KnobSetting:
    knob_id: str
    value: Any


class Handle(core.Handle):
    def __init__(self, stream: int | None = None, *, device: str | None = None) -> None:
        super().__init__(core.open_device(device))
        self.set_stream(stream)

    def set_stream(self, stream: int | None) -> None:
        core.set_stream(self, stream)

    def get_stream(self) -> int:
        return core.get_stream(self)

    def __int__(self) -> int:
        """What stands for hipDNN's pointer: it tells handles apart, and is 0 once this one is destroyed."""
        return id(self) if self._device else 0


def create_handle(stream: int | str | None = None, *, device: str | None = None) -> Handle:
    """A device's name may take the place of the stream."""
    return Handle(device=stream) if isinstance(stream, str) else Handle(stream, device=device)


class DeviceBuffer:
    def __init__(self, nbytes: int, handle: core.Handle | None = None) -> None:
        self._buffer = Buffer([nbytes], DataType.UINT8, handle=handle)

    def size(self) -> int:
        return self._buffer.nbytes

    def ptr(self) -> int:
        return self._buffer.device()

    def copy_from_host(self, data: bytes) -> None:
        if len(data) != self.size():
            raise GraphError(f"a DeviceBuffer of {self.size():,} bytes was given {len(data):,}")
        self._buffer.host()[:] = np.frombuffer(data, np.uint8)
        self._buffer.mark_host_modified()
        self._buffer.device()  # now, since kernels know only the address

    def copy_to_host(self) -> bytes:
        self._buffer.mark_device_modified()
        return self._buffer.host().tobytes()

    def zeros(self) -> None:
        self.copy_from_host(bytes(self.size()))


class Tensor:
    """A description, which any number of graphs may use. A getter gives what was set, else what a graph inferred."""

    def __init__(self) -> None:
        self._given: dict[str, Any] = {}
        self._inferred: dict[str, Any] = {"uid": next(_automatic_uids)}
        self._graphs: weakref.WeakSet[Any] = weakref.WeakSet()

    @classmethod
    def create(cls, dims: Iterable[int], data_type: object) -> Self:
        sizes = list(dims)
        return cls().set_dim(sizes).set_stride(packed(sizes)).set_data_type(data_type)

    def _set(self, key: str, value: Any) -> Self:
        if self._given.get(key) != value:
            self._given[key] = value
            for graph in self._graphs:
                graph._changed()
        return self

    def _get(self, key: str, default: Any) -> Any:
        value = self._given.get(key)
        return self._inferred.get(key, default) if value is None else value

    def set_name(self, name: str) -> Self:
        return self._set("name", name)

    def set_uid(self, uid: int) -> Self:
        return self._set("uid", uid)

    def clear_uid(self) -> Self:
        return self._set("uid", None)

    def set_dim(self, dims: Iterable[int]) -> Self:
        return self._set("dim", list(dims))

    def set_stride(self, strides: Iterable[int]) -> Self:
        return self._set("stride", list(strides))

    def set_data_type(self, data_type: object) -> Self:
        dtype = to_data_type(data_type)
        return self._set("data_type", None if dtype is DataType.NOT_SET else dtype)

    def set_alignment(self, alignment: int) -> Self:
        return self._set("alignment", alignment)

    def set_ragged_offset(self, offsets: Tensor | None) -> Self:
        return self._set("ragged_offset", offsets)

    def get_ragged_offset(self) -> Tensor | None:
        return self._given.get("ragged_offset")

    def set_is_pass_by_value(self, is_pass_by_value: bool) -> Self:
        return self._set("is_pass_by_value", is_pass_by_value)

    def set_is_virtual(self, is_virtual: bool) -> Self:
        return self._set("is_virtual", is_virtual)

    def set_output(self, is_output: bool = True) -> Self:
        return self.set_is_virtual(not is_output)

    def set_value(self, value: float, data_type: object = None) -> Self:
        """Make it a constant of one element."""
        own = {bool: DataType.BOOLEAN, int: DataType.INT64}.get(type(value), DataType.FLOAT)
        self.set_data_type(data_type or self._given.get("data_type") or own)
        dims = self.get_dim() or [1]
        self._inferred["stride"] = [1] * len(dims)
        return self.set_dim(dims)._set("is_pass_by_value", None)._set("value", value)

    def clear_value(self) -> Self:
        return self._set("value", None)

    def set_as_runtime_parameter(self) -> Self:
        """Make it a number that each execution gives."""
        return self._set("value", None)._set("is_pass_by_value", True)

    def get_name(self) -> str:
        return str(self._get("name", ""))

    def has_uid(self) -> bool:
        return self._given.get("uid") is not None

    def get_uid(self) -> int:
        return int(self._get("uid", 0))

    def get_dim(self) -> list[int]:
        return list(self._get("dim", ()))

    def get_stride(self) -> list[int]:
        return list(self._get("stride", ()))

    def get_volume(self) -> int:
        return math.prod(self.get_dim())

    def get_data_type(self) -> DataType:
        return to_data_type(self._get("data_type", None))

    def get_alignment(self) -> int:
        return int(self._get("alignment", 16))

    def get_is_virtual(self) -> bool:
        return bool(self._get("is_virtual", False))

    def get_has_compile_time_constant(self) -> bool:
        return self._given.get("value") is not None

    def get_is_runtime_pass_by_value(self) -> bool:
        return bool(self._given.get("is_pass_by_value"))

    def get_is_pass_by_value(self) -> bool:
        return self.get_has_compile_time_constant() or self.get_is_runtime_pass_by_value()

    def validate(self) -> Error:
        """Check this description by itself. A graph infers some of what this asks for."""
        dims, strides = self.get_dim(), self.get_stride()
        unset, invalid = ErrorCode.ATTRIBUTE_NOT_SET, ErrorCode.INVALID_VALUE
        for is_wrong, code, fault in (
            (self.get_data_type() is DataType.NOT_SET, unset, "has no data type"),
            (self.get_is_virtual() and self.get_is_pass_by_value(), invalid, "is both virtual and passed by value"),
            (not dims, unset, "has no dimensions"),
            (len(strides) != len(dims), invalid, f"has the dimensions {dims} but the strides {strides}"),
            (min(dims, default=1) < 1, invalid, f"has the dimensions {dims}; each must be 1 or more"),
            (self.get_alignment() < 1, invalid, f"has the alignment {self.get_alignment()}; it must be 1 or more"),
        ):
            if is_wrong:
                return Error(code, f"the tensor {self.get_name()!r} {fault}")
        return Error()
