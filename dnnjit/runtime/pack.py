"""The rules for what a variant pack may give a tensor."""

from __future__ import annotations

import math
import numbers
import operator
from collections.abc import Collection, Sequence
from typing import Any, NoReturn, TypeAlias

import numpy as np

from dnnjit._dtypes import DataType
from dnnjit._errors import GraphError
from dnnjit._spec import Role, TensorSpec
from dnnjit.runtime import arrays
from dnnjit.runtime.arrays import ANY_GPU, HOST, Array
from dnnjit.runtime.buffer import Buffer
from dnnjit.runtime.devices.base import Device

_LEAST_ADDRESS = 4096
_start = operator.itemgetter(0)
_OVERLAP_WORK = 100_000  # steps of NumPy's exact test, after which two arrays are taken to overlap


def _torch_layout(tensor: Any) -> object:
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device, tensor.is_neg()


def _steps(layout: Array | TensorSpec) -> list[tuple[int, int]]:
    return [(stride, dim) for stride, dim in zip(layout.strides, layout.dims) if dim != 1]


def is_dense(array: Array) -> bool:
    """Whether it is one block, with its axes in any order."""
    count = 1
    for stride, dim in sorted(_steps(array)):
        count *= dim if stride == count else 0
    return count > 0


def _can_hold(array: Array, spec: TensorSpec) -> bool:
    """Whether the array differs only by axes of size 1, or is one block with room for the tensor."""
    has_room = is_dense(array) and math.prod(array.dims) * array.dtype.itemsize >= spec.nbytes
    return has_room or _steps(array) == _steps(spec)


class StridesError(GraphError):
    """An array has its tensor's type and dimensions, but other strides."""

    position: int
    strides: tuple[int, ...]


class Port:
    """One of a graph's tensors, as a pack meets it."""

    takes_any_shape = False  # as libraries do that see only an array's address
    is_ragged = False

    def __init__(self, position: int, spec: TensorSpec, label: str, device: Device, alignment: int) -> None:
        self.position, self.spec, self.label, self.device = position, spec.as_bound, label, device
        self._packed = spec if spec.dtype.is_packed else None
        self.is_output, self.is_by_value = spec.role is Role.OUTPUT, spec.role is Role.BY_VALUE
        self.misalignment = alignment - 1  # the bits of an address that must be clear
        self.capacity = spec.span  # the elements that a kernel may reach
        self.numpy_layout: object = None  # of the last NumPy array that could be used as it stood
        self._layout: object = None  # of the last array that was accepted
        self._torch_layout: tuple[object, object, object] = (None, None, None)
        self._last_number: tuple[object, int] = (0, 0)

    def fail(self, message: str) -> NoReturn:
        raise GraphError(f"{self.label} {message}")

    def quick_address(self, given: Any) -> int:
        """The address, if what was given is like something that `locate` has passed and needs no more; else 0."""
        kind = type(given)
        if kind is int:
            return int(given) if _LEAST_ADDRESS <= given < 2**64 else 0
        if kind is Buffer:
            is_known = given._device.dlpack == self.device.dlpack == HOST and given._description[:3] == self._layout
            return int(given._address(0)) if is_known else 0
        torch_kind, strided, layout = self._torch_layout
        if kind is torch_kind and given.layout is strided and _torch_layout(given) == layout:
            return int(given.data_ptr())
        return 0

    def locate(self, given: Any, stream: int) -> Array:
        """Check what was given, and find its memory: the device's or the host's."""
        spec, own = self.spec, self.device.dlpack
        if isinstance(given, int | np.integer) and not isinstance(given, bool):
            if not _LEAST_ADDRESS <= int(given) < 2**64:
                self.fail(f"was given {given}, which is no address; only a pass-by-value tensor takes a number")
            return Array(spec.dtype, spec.dims, spec.strides, int(given), own)
        try:
            array = arrays.describe(given, stream)
        except GraphError as error:
            self.fail(f"cannot take what it was given: {error}")
        if array[:3] != self._layout:
            self._check_layout(array)
            self._layout = array[:3]
        if self.is_output and not array.is_writable:
            self.fail("is an output, but its array is read-only")
        if isinstance(given, Buffer):
            if given._device.dlpack not in (own, HOST):
                self.fail(f"was given a Buffer of {given._device.name}, but the graph runs on {self.device.name}")
            return array._replace(address=given._address(stream), device=given._device.dlpack, owner=given)
        if array.device == ANY_GPU and own != HOST:
            return array._replace(device=own)
        if array.device not in (own, HOST):
            self.fail(f"was given an array {place_name(array.device)}, but the graph runs on {self.device.name}")
        self._remember(given, array)
        return array

    def fitted(self, array: Array) -> Port:
        """This port, with the memory that it has in a located array."""
        return self

    def _remember(self, given: Any, array: Array) -> None:
        own = self.device.dlpack
        if type(given) is np.ndarray and own == HOST:
            self.numpy_layout = (given.shape, given.strides, given.dtype)
        elif array.device == own and arrays.is_torch(given):
            self._torch_layout = (type(given), given.layout, _torch_layout(given))

    def _check_layout(self, array: Array) -> None:
        spec = self.spec
        if self._packed:
            self._check_packing(array, self._packed)
            return
        is_flat = len(array.dims) <= 1 and (len(spec.dims) > 1 or not array.dims)
        is_bytes = array.dtype is DataType.UINT8 and len(array.dims) == 1 and spec.dtype is not DataType.UINT8
        if array.dtype is not spec.dtype and not (is_bytes and is_flat):
            self.fail(f"is {spec.dtype.name}, but its array is {array.dtype.name}")
        if is_flat:
            count = math.prod(array.dims)
            if count > 1 and array.strides != (1,):
                self.fail(f"was given a flat array with the stride {array.strides[0]}; raw storage must be contiguous")
            if (nbytes := count * array.dtype.itemsize) < spec.nbytes:
                self.fail(f"needs {spec.nbytes:,} bytes, but its flat array has {nbytes:,}")
        elif array.dims != spec.dims:
            if not (self.takes_any_shape and _can_hold(array, spec)):
                self.fail(f"has the dimensions {list(spec.dims)}, but its array has {list(array.dims)}")
        elif any(dim > 1 and ours != theirs for dim, ours, theirs in zip(spec.dims, spec.strides, array.strides)):
            message = f"{self.label} has the strides {list(spec.strides)}, but its array has {list(array.strides)}"
            error = StridesError(message)
            error.position, error.strides = self.position, array.strides
            raise error

    def _check_packing(self, array: Array, spec: TensorSpec) -> None:
        """Bytes with axes are the tensor with its contiguous axis halved, and flat ones are exactly enough."""
        wanted = f"is {spec.dtype.name} {list(spec.dims)}, two to a byte, so it takes {spec.nbytes:,} bytes as uint8"
        if array.dtype is not DataType.UINT8:
            self.fail(f"{wanted}, not {array.dtype.name}")
        halved = [(stride // 2, dim) if stride > 1 else (1, dim / 2) for stride, dim in _steps(spec)]
        is_alike = _steps(array) == [step for step in halved if step[1] != 1] and not any(
            stride % 2 for stride, _ in _steps(spec) if stride > 1
        )
        is_flat = is_dense(array) and (self.takes_any_shape or len(_steps(array)) <= 1)
        if not (is_alike or (is_flat and math.prod(array.dims) == spec.nbytes)):
            self.fail(f"{wanted}, but its array is {list(array.dims)} with the strides {list(array.strides)}")

    def number(self, given: Any) -> Any:
        if isinstance(given, Buffer):
            given = given.host()
        elif not isinstance(given, numbers.Real | np.ndarray | np.generic):
            array = arrays.describe(given) if hasattr(given, "__dlpack__") else None
            if array is None or array.device != HOST or math.prod(array.dims) != 1:
                self.fail(
                    f"is passed by value: give a number or a host array of one element, not a {type(given).__name__}"
                )
            given = arrays.view(array.address, array.dtype, (1,), (1,)).copy()
        if isinstance(given, np.ndarray | np.generic):
            if given.size != 1 or not isinstance(given.item(), numbers.Real):
                self.fail(
                    f"is passed by value, so its array must be one real number, not {given.dtype} {list(given.shape)}"
                )
            return given.item()
        return given

    def bits(self, given: Any) -> int:
        """A pass-by-value number, as its slot holds it."""
        last = self._last_number
        if given is last[0]:
            return last[1]
        bits = self._converted(self.number(given))
        if type(given) in (int, float):
            self._last_number = given, bits
        return bits

    def _converted(self, number: Any) -> int:
        dtype = self.spec.dtype
        if dtype is DataType.BOOLEAN:
            return int(number != 0)
        if dtype.is_float:
            if dtype.is_tiny and abs(number) > dtype.greatest and (math.isfinite(number) or not dtype.has_infinity):
                number = math.copysign(dtype.greatest, number)
            with np.errstate(over="ignore"):
                return int.from_bytes(np.array(float(number)).astype(dtype.numpy).tobytes(), "little")
        limits = np.iinfo(dtype.numpy)
        whole: int = round(min(max(number, limits.min), limits.max)) if number == number else 0
        return whole % 2**64


def place_name(place: tuple[int, int]) -> str:
    names = {arrays.NOWHERE: "without memory that dnnjit can reach", ANY_GPU: "on a GPU"}
    vendor = {arrays.CUDA: "cuda", arrays.ROCM: "hip"}.get(place[0], f"DLPack device {place[0]}")
    return names.get(place) or f"on {vendor}:{place[1]}"


Span: TypeAlias = tuple[int, int, Port | None]  # from, to, and whose: None is the workspace


def _share_elements(a: Port, a_address: int, b: Port, b_address: int) -> bool:
    first = arrays.view(a_address, a.spec.dtype, a.spec.dims, a.spec.strides)
    second = arrays.view(b_address, b.spec.dtype, b.spec.dims, b.spec.strides)
    try:
        return bool(np.shares_memory(first, second, _OVERLAP_WORK))  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def check_overlap(spans: Sequence[Span], in_place: Collection[tuple[int, int]]) -> list[tuple[Port, Port]]:
    """Refuse what a kernel could write while it or another still needs it. Gives the outputs that interleave."""
    interleaved = []
    ordered, reach, first_open = sorted(spans, key=_start), 0, 0
    for at, (start, end, port) in enumerate(ordered):
        if start >= reach:
            first_open, reach = at, end
            continue
        reach = max(reach, end)
        for other_start, other_end, other in ordered[first_open:at]:
            if other_end <= start:
                continue
            if port is None or other is None:
                raise GraphError(f"the workspace overlaps {next(x.label for x in (port, other) if x)}")
            a, b = (other, port) if port.is_output else (port, other)
            if not b.is_output or (start == other_start and (a.position, b.position) in in_place):
                continue
            if _share_elements(port, start, other, other_start):
                raise GraphError(
                    f"the output {b.label} overlaps {a.label}. An output may only be the very array of an input, "
                    "where each element is read for the last time as it is written"
                )
            if a.is_output:
                interleaved.append((a, b))
    return interleaved
