"""Running source text on a device, with no graph in between."""

import ctypes

import numpy as np

from dnnjit.cache import binary_for
from dnnjit.runtime.devices.base import Call, Extent


def launch(device, source, *arguments, name="k", grid=1, block=64, read_only=(), workspace=(), scratch=0):
    """Arguments are host arrays and NumPy scalars, so the device must work in host memory."""
    slots = (ctypes.c_uint64 * len(arguments))()
    extents = []
    for position, argument in enumerate(arguments):
        is_array = isinstance(argument, np.ndarray)
        slots[position] = argument.ctypes.data if is_array else int.from_bytes(argument.tobytes(), "little")
        extents.append(Extent(argument.nbytes, position not in read_only, position in workspace) if is_array else None)
    function = device.load(binary_for(device.compiler, source), name)
    grid = grid if isinstance(grid, tuple) else (grid, 1, 1)
    block = block if isinstance(block, tuple) else (block, 1, 1)
    device.prepare([Call(function, grid, block, scratch, 0, tuple(extents))], slots)(0)
