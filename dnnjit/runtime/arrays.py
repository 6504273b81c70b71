"""Where another library's array is, and how it is laid out."""

from __future__ import annotations

import ctypes
import functools
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dnnjit._dtypes import DataType, to_data_type
from dnnjit._errors import GraphError
from dnnjit.ir.layouts import packed

# Places, as DLPack's device type and number.
HOST = (1, 0)
ANY_GPU = (2, -1)  # __cuda_array_interface__ names neither the vendor nor the card
NOWHERE = (0, 0)  # a description without memory
CUDA, ROCM = 2, 10
_PINNED = (3, 11)
_MANAGED = 13

# In NumPy's C ABI, the data pointer follows the object header. Indexed by an array's own address in words, this gives
# that pointer without making a ctypes object.
DATA_POINTERS = ctypes.cast(object.__basicsize__, ctypes.POINTER(ctypes.c_uint64))
_data_type = functools.lru_cache(64)(to_data_type)


class Array(NamedTuple):
    dtype: DataType
    dims: tuple[int, ...]
    strides: tuple[int, ...]  # in elements
    address: int
    device: tuple[int, int]
    is_writable: bool = True
    owner: object = None  # keeps the address valid
    stream: int | None = None  # on which its library may still be working on it


def address_of(array: NDArray[Any]) -> int:
    """As `array.ctypes.data`, in a tenth of the time."""
    address: int = DATA_POINTERS[id(array) >> 3]
    return address


def view(address: int, dtype: DataType, dims: Sequence[int], strides: Sequence[int]) -> NDArray[Any]:
    """A NumPy array over memory that it does not own."""
    size = dtype.itemsize
    nbytes = size * (1 + sum((dim - 1) * stride for dim, stride in zip(dims, strides)))
    memory = np.asarray(_Bytes(address, nbytes))
    return np.ndarray(dims, dtype.numpy, memory, strides=[stride * size for stride in strides])


class _Bytes:
    def __init__(self, address: int, nbytes: int) -> None:
        self.__array_interface__ = {"version": 3, "data": (address, False), "shape": (nbytes,), "typestr": "|u1"}


def is_torch(given: object) -> bool:
    return (torch := sys.modules.get("torch")) is not None and isinstance(given, torch.Tensor)


@functools.lru_cache(64)
def check_plain(kind: Any) -> None:
    """A subclass with arithmetic of its own, for a mask or a unit, means more than the numbers in its memory."""
    base, hooks = np.ndarray, ["__add__", "__array_ufunc__"]
    if (torch := sys.modules.get("torch")) and issubclass(kind, torch.Tensor):
        base, hooks = torch.Tensor, [] if issubclass(kind, torch._subclasses.FakeTensor) else ["__torch_dispatch__"]
    if issubclass(kind, base) and any(getattr(kind, hook) is not getattr(base, hook) for hook in hooks):
        raise GraphError(
            f"a {kind.__name__} has arithmetic of its own, such as for a mask or a unit, which dnnjit would ignore: "
            f"give a plain {base.__name__}, such as a masked array's filled(value)"
        )


def describe(given: Any, stream: int | None = None) -> Array:
    """Nothing is copied. With a stream, a DLPack producer makes it wait for the array's pending work."""
    if type(given) is not np.ndarray:
        check_plain(given.__class__)
    if isinstance(given, np.ndarray | np.generic):
        array = np.asarray(given)
        strides = _in_elements(array.shape, array.strides, array.itemsize)
        if (dtype := _data_type(array.dtype)).is_packed:
            raise GraphError(f"an array of {dtype.value} has a byte for each element: give dnnjit.pack_nibbles(array)")
        return Array(dtype, array.shape, strides, address_of(array), HOST, array.flags.writeable, array)
    if is_torch(given):
        return _from_torch(given)
    if isinstance(own := getattr(given, "_description", None), Array):  # a Buffer, which has no one address
        return own
    if hasattr(given, "__dlpack__"):
        return _from_dlpack(given, stream)
    if (interface := getattr(given, "__cuda_array_interface__", None)) is not None:
        dtype, dims = _data_type(interface["typestr"]), tuple(interface["shape"])
        steps = interface.get("strides")
        strides = packed(dims) if steps is None else _in_elements(dims, steps, dtype.itemsize)
        address, is_read_only = interface["data"]
        own = interface.get("stream")  # 1 is this protocol's name for the default stream
        return Array(dtype, dims, strides, address, ANY_GPU, not is_read_only, given, 0 if own == 1 else own)
    raise GraphError(
        f"a {type(given).__name__} is not an array: give a NumPy array, a Buffer, "
        "or an object with __dlpack__ or __cuda_array_interface__"
    )


def _in_elements(dims: Sequence[int], steps: Sequence[int], itemsize: int) -> tuple[int, ...]:
    if not itemsize or any(step % itemsize for dim, step in zip(dims, steps) if dim > 1):
        raise GraphError(f"an array's strides, {list(steps)} bytes, are not multiples of its elements' size")
    return tuple([step // itemsize for step in steps])


def _from_torch(tensor: Any) -> Array:
    torch = sys.modules["torch"]
    if tensor.layout is not torch.strided or tensor.is_neg():
        raise GraphError("a torch tensor must be dense, with no pending negation: call to_dense() or resolve_neg()")
    place: tuple[int, int] = NOWHERE
    if not isinstance(tensor, torch._subclasses.FakeTensor):
        if tensor.is_cpu:
            place = HOST
        elif tensor.is_cuda:
            place = (ROCM if torch.version.hip else CUDA, tensor.get_device())
    address = 0 if place is NOWHERE else tensor.data_ptr()
    dtype = _data_type(tensor.dtype)  # torch's dimensions count the bytes of a 4-bit type
    return Array(
        DataType.UINT8 if dtype.is_packed else dtype, tuple(tensor.shape), tensor.stride(), address, place, True, tensor
    )


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _VersionedTensor(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("context", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


_READ_ONLY_OR_COPIED = 0b11
_KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat"}
_NAMED = {6: "bool", 10: "float8_e4m3fn", 11: "float8_e4m3fnuz", 12: "float8_e5m2", 13: "float8_e5m2fnuz"}
_NAMED[14] = "float8_e8m0fnu"
_TYPES = {dtype.value: dtype for dtype in DataType if not dtype.is_packed}
_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _export(given: Any, stream: int | None) -> object:
    kind = given.__dlpack_device__()[0]
    if kind not in (CUDA, ROCM, _MANAGED):
        stream = None
    elif stream is None:
        stream = -1  # wait for nothing
    elif stream == 0 and kind != ROCM:
        stream = 1  # CUDA's number for the default stream
    try:
        return given.__dlpack__(stream=stream, max_version=(1, 0))
    except TypeError:  # a producer from before DLPack 1.0
        return given.__dlpack__(stream=stream)


def _from_dlpack(given: Any, stream: int | None) -> Array:
    try:
        capsule = _export(given, stream)
    except BufferError as error:
        raise GraphError(f"a {type(given).__name__} could not be exported through DLPack: {error}") from error
    # The capsule is never marked as consumed, so its own destructor releases the array.
    name = _capsule_name(capsule)
    if name == b"dltensor_versioned":
        managed = _VersionedTensor.from_address(_capsule_pointer(capsule, name))
        tensor, is_writable = managed.tensor, not managed.flags & _READ_ONLY_OR_COPIED
    else:
        tensor, is_writable = _Tensor.from_address(_capsule_pointer(capsule, name)), True
    dtype = _TYPES.get(_NAMED.get(tensor.code) or f"{_KINDS.get(tensor.code)}{tensor.bits}")
    if dtype is None or tensor.lanes != 1:
        raise GraphError(f"DLPack's type {tensor.code}, of {tensor.bits} bits, is not one of dnnjit's data types")
    dims = tuple(tensor.shape[: tensor.ndim])
    strides = tuple(tensor.strides[: tensor.ndim]) if tensor.strides else packed(dims)
    place = (tensor.device_type, tensor.device_id)
    if place[0] == HOST[0] or place[0] in _PINNED:
        place = HOST
    elif place[0] == _MANAGED:
        place = ANY_GPU
    return Array(dtype, dims, strides, tensor.data + tensor.byte_offset, place, is_writable, capsule)
