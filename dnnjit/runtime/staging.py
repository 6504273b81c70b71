"""Copies for arrays that a kernel cannot use where they lie: on the host for a GPU, or less aligned than declared."""

from __future__ import annotations

import math

from dnnjit.runtime import arrays
from dnnjit.runtime.arrays import HOST, Array
from dnnjit.runtime.devices.base import Device
from dnnjit.runtime.devices.cpu import HostMemory
from dnnjit.runtime.pack import Port


def copy_in(device: Device, port: Port, array: Array, address: int, stream: int) -> None:
    # An output in device memory comes back by a plain copy, so its gaps must make the round trip.
    if not port.is_output or (array.device != HOST and _has_gaps(port)):
        device.copy(address, array.address, port.spec.nbytes, stream)


def copy_out(device: Device, port: Port, array: Array, address: int, stream: int) -> None:
    spec = port.spec
    if array.device == HOST and _has_gaps(port):
        landed = HostMemory(spec.nbytes)
        device.copy(landed.address, address, spec.nbytes, stream)
        device.synchronize(stream)
        result = arrays.view(landed.address, spec.dtype, spec.dims, spec.strides)
        arrays.view(array.address, spec.dtype, spec.dims, spec.strides)[...] = result
    else:
        device.copy(array.address, address, spec.nbytes, stream)


def _has_gaps(port: Port) -> bool:
    return port.spec.nbytes > math.prod(port.spec.dims) * port.spec.dtype.itemsize
