"""Copies for arrays that a kernel cannot use where they lie: on the host for a GPU, or less aligned than declared."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dnnjit._spec import TensorSpec
from dnnjit.runtime import arrays
from dnnjit.runtime.arrays import HOST, Array
from dnnjit.runtime.devices.base import Device
from dnnjit.runtime.devices.cpu import HostMemory
from dnnjit.runtime.pack import Port


def copy_in(device: Device, port: Port, array: Array, address: int, stream: int) -> None:
    # An output in device memory comes back by a plain copy, so its gaps must make the round trip. So must what
    # lies between a ragged one's samples.
    is_needed = not port.is_output or port.is_ragged or (array.device != HOST and _has_gaps(port))
    if is_needed and port.spec.nbytes:
        device.copy(address, array.address, port.spec.nbytes, stream)


def copy_out(device: Device, port: Port, array: Array, address: int, stream: int) -> None:
    spec = port.spec
    if array.device == HOST and _has_gaps(port):
        arrays.view(array.address, spec.dtype, spec.dims, spec.strides)[...] = fetched(device, spec, address, stream)
    elif spec.nbytes:
        device.copy(array.address, address, spec.nbytes, stream)


def fetched(device: Device, spec: TensorSpec, address: int, stream: int) -> NDArray[Any]:
    """A tensor in the device's memory, copied to the host."""
    landed = HostMemory(spec.nbytes)
    device.copy(landed.address, address, spec.nbytes, stream)
    device.synchronize(stream)
    steps = [stride * spec.dtype.itemsize for stride in spec.strides]
    return np.ndarray(spec.dims, spec.dtype.numpy, landed.bytes, landed.start, steps)


def _has_gaps(port: Port) -> bool:
    return port.spec.nbytes > math.prod(port.spec.dims) * port.spec.dtype.itemsize
