"""A caller's arrays: finding them among its arguments, their library, device and stream, and new ones like them."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from dnnjit._dtypes import DataType
from dnnjit._errors import GraphError
from dnnjit.graph.tensor import Tensor
from dnnjit.runtime.arrays import is_torch
from dnnjit.runtime.buffer import Buffer
from dnnjit.runtime.handle import Handle, create_handle, open_device, set_stream


def is_array(given: object) -> bool:
    kinds = ("__dlpack__", "__cuda_array_interface__")
    return not isinstance(given, type) and any(hasattr(type(given), kind) for kind in kinds)


def mapped(function: Callable[[Any], Any], given: Any) -> Any:
    """`given` with each leaf of its tuples, lists and dictionaries passed through `function`."""
    if isinstance(given, tuple | list):
        parts = [mapped(function, part) for part in given]
        return given._make(parts) if hasattr(given, "_make") else type(given)(parts)
    if isinstance(given, dict):
        return {key: mapped(function, part) for key, part in given.items()}
    return function(given)


def leaves(given: Any) -> list[Any]:
    found: list[Any] = []
    mapped(found.append, given)
    return found


def shared_handle(device: str, stream: int = 0) -> Handle:
    # Without a number, a GPU's name means whichever card is current now.
    return _kept_handle(open_device(device).name if device in ("hip", "cuda") else device, stream)


@functools.lru_cache(256)
def _kept_handle(device: str, stream: int) -> Handle:
    handle = create_handle(device)
    set_stream(handle, stream)
    return handle


def torch_place(device: Any) -> tuple[str, int]:
    """dnnjit's name for one of torch's devices, and torch's current stream on it."""
    torch = sys.modules["torch"]
    if device.type == "cpu":
        return "cpu", 0
    if device.type != "cuda":
        raise GraphError(f"dnnjit cannot work on torch's device {device}")
    return f"{'hip' if torch.version.hip else 'cuda'}:{device.index}", torch.cuda.current_stream(device).cuda_stream


def _is_cupy(array: object) -> bool:
    return (cupy := sys.modules.get("cupy")) is not None and isinstance(array, cupy.ndarray)


def _place_of(array: Any) -> tuple[str, int]:
    """The array's device, and its library's current stream there."""
    if isinstance(array, np.ndarray):
        return "cpu", 0
    if is_torch(array):
        return torch_place(array.device)
    if _is_cupy(array):
        cuda = sys.modules["cupy"].cuda
        with array.device:
            return f"{'hip' if cuda.runtime.is_hip else 'cuda'}:{array.device.id}", cuda.get_current_stream().ptr
    raise GraphError(f"dnnjit allocates results for NumPy, torch and CuPy arrays, not for a {type(array).__name__}")


def leader(arrays: Iterable[Any]) -> tuple[Any, str, int]:
    """The array that results follow (the first on a GPU, else the first), with its device and stream."""
    placed = [(array, *_place_of(array)) for array in arrays if not isinstance(array, np.floating | float | int)]
    if not placed:
        raise GraphError("at least one argument must be an array")
    return next((entry for entry in placed if entry[1] != "cpu"), placed[0])


def allocator(tensor: Tensor, like: Any, has_axes: bool = True) -> Callable[[], Any]:
    """Makes uninitialised arrays for `tensor`, of the library and on the device of `like`."""
    dims, strides, dtype = tensor.get_dim(), tensor.get_stride(), tensor.get_data_type()
    if not has_axes:
        dims, strides = [], []
    if is_torch(like):
        torch = sys.modules["torch"]
        return functools.partial(
            torch.empty_strided, dims, strides, dtype=getattr(torch, dtype.value), device=like.device
        )
    steps = [stride * dtype.itemsize for stride in strides]
    count = 1 + sum((dim - 1) * stride for dim, stride in zip(dims, strides))
    if not _is_cupy(like):
        return lambda: np.ndarray(dims, dtype.numpy, np.empty(count * dtype.itemsize, np.uint8), strides=steps)
    cupy, device = sys.modules["cupy"], like.device

    def allocate() -> Any:
        with device:
            return cupy.ndarray(dims, dtype.numpy, cupy.empty(count, dtype.numpy).data, steps)

    return allocate


def new_array(dims: Sequence[int], dtype: DataType, like: Any, handle: Handle) -> Any:
    """A packed one, of the library and on the device of `like`: a torch tensor, a CuPy array or a Buffer."""
    if is_torch(like):
        return like.new_empty(dims, dtype=getattr(sys.modules["torch"], dtype.value))
    if not _is_cupy(like):
        return Buffer(dims, dtype, handle=handle)
    with like.device:
        return sys.modules["cupy"].empty(dims, dtype.numpy)
