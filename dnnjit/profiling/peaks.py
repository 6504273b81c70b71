"""A device's measured peaks: its rate of arithmetic, and how fast it copies."""

from __future__ import annotations

import ctypes
import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from dnnjit import cache
from dnnjit._dtypes import DataType
from dnnjit.graph.graph import Graph
from dnnjit.graph.tuning import seconds_each
from dnnjit.graph.verification import uploaded
from dnnjit.runtime.arrays import HOST
from dnnjit.runtime.buffer import Buffer
from dnnjit.runtime.devices.base import Call, Device
from dnnjit.runtime.devices.cpu import CpuDevice
from dnnjit.runtime.handle import Handle
from dnnjit.runtime.observation import IS_HIDDEN

_LARGEST_CACHE = 2**29  # bytes: twice that of any GPU
_MOST_COPIES = 64
_SHORTEST_SAMPLE = 2e-3  # seconds, so that the timer's own cost does not show
_FEWEST_SAMPLES = 5
_DURATION = 0.2  # seconds
_COPY_SIZES = range(20, 30)  # as powers of two of the bytes read and written
_CHAINS, _STEPS = 12, 2**18  # enough independent sums to hide the latency of a multiply-add
_MULTIPLY_ADDS = """
typedef {scalar} vector __attribute__((vector_size({width})));

extern "C" void multiply_adds(const unsigned long* arguments, long task, char*) {{
  const vector factor = vector{{}} + 1 / {scalar}(task + 2);
  vector sums[{chains}];
#pragma GCC unroll {chains}
  for (int i = 0; i < {chains}; ++i) sums[i] = factor * {scalar}(i);
  for (int step = 0; step < {steps}; ++step) {{
#pragma GCC unroll {chains}
    for (int i = 0; i < {chains}; ++i) sums[i] = sums[i] * factor + factor;
  }}
#pragma GCC unroll {chains}
  for (int i = 0; i < {chains}; ++i) {{
    volatile vector kept = sums[i];
  }}
}}
"""


def timings(device: Device, launch: Callable[[], None], duration: float) -> list[float]:
    """Samples of the seconds that one launch takes, gathered over about `duration`."""
    launch()
    once = max(device.time(launch, 0), 1e-7)
    repeats = min(1000, math.ceil(_SHORTEST_SAMPLE / once))
    samples = max(_FEWEST_SAMPLES, min(1000, round(duration / (once * repeats))))
    return [seconds_each(device, 0, launch, repeats) for _ in range(samples)]


def copies_to_defeat_cache(nbytes: int) -> int:
    """Among how many copies of their data a GPU's launches must take turns."""
    return min(_MOST_COPIES, math.ceil(_LARGEST_CACHE / nbytes))


class Peaks:
    """Each is measured when it is first asked for, and is the best of its samples."""

    def __init__(self, handle: Handle) -> None:
        self._handle = handle
        self.rates: dict[DataType, float] = {}  # operations a second, by the operands' type
        self.bandwidths: dict[int, float] = {}  # bytes a second, by the bytes read and written

    def bandwidth(self, nbytes: int) -> float:
        """Of a copy that is about as large, and so lives in the same level of memory."""
        nbytes = 2 ** min(max(nbytes.bit_length() - 1, _COPY_SIZES[0]), _COPY_SIZES[-1])
        if nbytes not in self.bandwidths:
            g = Graph(io_data_type=DataType.FLOAT, handle=self._handle)
            g.identity(g.tensor([nbytes // 8])).set_output(True)
            self.bandwidths[nbytes] = nbytes / self._least_seconds(g)
        return self.bandwidths[nbytes]

    def rate(self, dtype: DataType) -> float:
        if dtype not in self.rates:
            device = self._handle.device
            rates = [self._register_rate(device, dtype)] if isinstance(device, CpuDevice) else []
            if not rates or dtype not in (DataType.FLOAT, DataType.DOUBLE):  # it may have dot-product instructions
                rates.append(self._matmul_rate(dtype, 1024 if rates else 4096))
            self.rates[dtype] = max(rates)
        return self.rates[dtype]

    def _matmul_rate(self, dtype: DataType, side: int) -> float:
        g = Graph(io_data_type=dtype, handle=self._handle)
        g.matmul(g.tensor([side, side]), g.tensor([side, side], [1, side])).set_output(True)
        return 2 * side**3 / self._least_seconds(g)

    def _least_seconds(self, g: Graph) -> float:
        """On signed data, since a GPU multiplies zeros faster."""
        device, rng = self._handle.device, np.random.default_rng(0)
        pack: dict[Any, Any] = {tensor: Buffer.like(tensor) for tensor in g._resolved().tensors}
        for buffer in pack.values():
            array = buffer.host()
            array[...] = np.resize(rng.normal(0, 8, 4099).astype(np.float32).astype(array.dtype), array.shape)
        packs = [pack]
        if device.dlpack != HOST:
            arrays = {tensor: buffer.host() for tensor, buffer in pack.items()}
            copies = copies_to_defeat_cache(sum(buffer.nbytes for buffer in pack.values()))
            packs = [uploaded(arrays, self._handle) for _ in range(copies)]
        hidden, turns = IS_HIDDEN.set(True), itertools.cycle(packs)
        try:
            return min(timings(device, lambda: g.execute(next(turns)), _DURATION))
        finally:
            IS_HIDDEN.reset(hidden)

    @staticmethod
    def _register_rate(device: CpuDevice, dtype: DataType) -> float:
        """Of multiply-adds that touch no memory, on every thread."""
        scalar, itemsize = ("double", 8) if dtype is DataType.DOUBLE else ("float", 4)
        width, tasks = device.target.vector_bytes, 8 * device.target.threads
        source = _MULTIPLY_ADDS.format(scalar=scalar, width=width, chains=_CHAINS, steps=_STEPS)
        function = device.load(cache.binary_for(device.compiler, source), "multiply_adds")
        run = device.prepare([Call(function, (tasks, 1, 1), (1, 1, 1), 0, 0, ())], (ctypes.c_uint64 * 1)())
        return 2 * tasks * _CHAINS * _STEPS * (width // itemsize) / min(timings(device, lambda: run(0), _DURATION))
