"""Memory that migrates between the host and a device."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import NDArray

from dnnjit._dtypes import DataType, to_data_type
from dnnjit._errors import DeviceError, GraphError
from dnnjit.ir.layouts import packed
from dnnjit.runtime.arrays import HOST, NOWHERE, Array, describe
from dnnjit.runtime.devices.base import Memory
from dnnjit.runtime.devices.cpu import HostMemory
from dnnjit.runtime.handle import Handle, checked, create_handle

if TYPE_CHECKING:
    from dnnjit.runtime.devices.base import Device


class Buffer:
    """An array that starts as zeros, and is copied to whichever side asks for it if the other has changed it.

    `execute` keeps track of what it writes. Writes through `host()` or `device()` must be followed by
    `mark_host_modified()` or `mark_device_modified()`. A Buffer of a 4-bit type is its flat bytes.
    """

    def __init__(
        self,
        dim: Iterable[int],
        data_type: object,
        *,
        stride: Iterable[int] | None = None,
        handle: Handle | None = None,
    ) -> None:
        try:
            dims = tuple(map(operator.index, dim))
            strides = packed(dims) if stride is None else tuple(map(operator.index, stride))
        except TypeError:
            raise GraphError(
                f"a Buffer's dimensions and strides are lists of integers, not {dim!r}, {stride!r}"
            ) from None
        if len(dims) != len(strides) or min(dims, default=1) < 0 or min(strides, default=0) < 0:
            raise GraphError(f"a Buffer cannot have the dimensions {list(dims)} with the strides {list(strides)}")
        if (dtype := to_data_type(data_type)) is DataType.NOT_SET:
            raise GraphError("a Buffer needs a data type")
        span = 0 if 0 in dims else 1 + sum((dim - 1) * step for dim, step in zip(dims, strides))
        self.nbytes = dtype.nbytes(span)
        if dtype.is_packed:
            dtype, dims, strides = DataType.UINT8, (self.nbytes,), (1,)
        if self.nbytes > 2**48:
            raise GraphError(f"a Buffer of {self.nbytes:,} bytes is past the limit of 2^48")
        self._description = Array(dtype, dims, strides, 0, NOWHERE)
        self._handle = create_handle() if handle is None else checked(handle)
        self._device: Device = self._handle.device
        self._host: HostMemory | None = None
        self._memory: Memory | None = None
        self._host_is_newer, self._device_is_newer = True, False
        self._written_on: int | None = None  # the stream of the execution that last wrote it

    @classmethod
    def like(cls, tensor: Any, handle: Handle | None = None) -> Self:
        """With the type, dimensions and strides of a tensor or an array. A tensor brings its graph's handle."""
        if hasattr(tensor, "get_dim"):
            handle = handle or getattr(tensor._graph, "_handle", None)
            return cls(tensor.get_dim(), tensor.get_data_type(), stride=tensor.get_stride(), handle=handle)
        array = describe(tensor)
        return cls(array.dims, array.dtype, stride=array.strides, handle=handle)

    def __repr__(self) -> str:
        return f"<dnnjit Buffer {self._description.dtype.name} {list(self._description.dims)} on {self._device.name}>"

    def _host_memory(self) -> HostMemory:
        if self._host is None:
            self._host = HostMemory(self.nbytes, is_zeroed=True)
        return self._host

    def _stream(self) -> int:
        return self._handle._stream or 0 if self._written_on is None else self._written_on

    def host(self) -> NDArray[Any]:
        """A view of the contents, once pending work has written them."""
        memory = self._host_memory()
        if self._device_is_newer and self._memory is not None and self.nbytes:
            self._device.copy(memory.address, self._memory.address, self.nbytes, self._stream())
            self._device.synchronize(self._stream())
        self._device_is_newer = False
        dtype, dims, strides = self._description[:3]
        return np.ndarray(dims, dtype.numpy, memory.bytes, memory.start, [step * dtype.itemsize for step in strides])

    def device(self) -> int:
        """The address of the contents on the device. It never changes."""
        return self._address(self._handle._stream or 0)

    def _address(self, stream: int) -> int:
        if not self._device.can_execute:
            raise DeviceError(f"{self._device.name} is an architecture to build for, and has no memory")
        if self._device.dlpack == HOST:
            return self._host_memory().address
        if self._memory is None:
            self._memory = self._device.allocate(max(self.nbytes, 1))
        if self._host_is_newer and self.nbytes:
            self._device.copy(self._memory.address, self._host_memory().address, self.nbytes, stream)
            self._device.synchronize(stream)  # the host may write again at once
        self._host_is_newer = False
        return self._memory.address

    def mark_host_modified(self) -> None:
        self._host_is_newer, self._device_is_newer = True, False

    def mark_device_modified(self) -> None:
        self._mark_written(None)

    def _mark_written(self, stream: int | None) -> None:
        if self._memory is not None:
            self._host_is_newer, self._device_is_newer, self._written_on = False, True, stream
