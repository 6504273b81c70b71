"""A device's measured limits: its rate of arithmetic, and how fast it copies."""

from __future__ import annotations

import ctypes

from dnnjit import cache
from dnnjit._dtypes import DataType
from dnnjit._errors import Error
from dnnjit._spec import GraphSpec
from dnnjit.cli.console import message_and_log, note
from dnnjit.cli.running import Run, timings, traffic
from dnnjit.cli.sampling import operations
from dnnjit.graph.graph import Graph
from dnnjit.operations import OPERATIONS
from dnnjit.runtime.devices.base import Call
from dnnjit.runtime.devices.cpu import CpuDevice
from dnnjit.runtime.handle import Handle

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


class Limits:
    """Each is measured when a problem first needs it, and is the best of its samples."""

    def __init__(self, handle: Handle) -> None:
        self._handle, self._has_warned = handle, False
        self.rates: dict[DataType, float] = {}  # operations a second, by the operands' type
        self.bandwidths: dict[int, float] = {}  # bytes a second, by the bytes read and written

    def least_seconds(self, spec: GraphSpec) -> dict[str, float]:
        """How long the graph's traffic alone, and its arithmetic alone, would take. Empty if that is not known."""
        try:
            seconds = {"memory": (nbytes := traffic(spec)) / self._bandwidth(nbytes)}
            for node in spec.nodes:
                if OPERATIONS[node.op].is_matrix_product:
                    rate = self._rate(spec.tensors[node.inputs[0] or 0].dtype)
                    seconds["compute"] = seconds.get("compute", 0) + operations(GraphSpec(spec.tensors, (node,))) / rate
            return seconds
        except (Error, MemoryError) as error:  # measuring compiles, which a problem from a bundle does not
            if not self._has_warned:
                self._has_warned = True
                note(f"The device's limits cannot be measured: {message_and_log(error)[0] or 'out of memory'}")
            return {}

    def _bandwidth(self, nbytes: int) -> float:
        """Of a copy that is about as large, and so lives in the same level of memory."""
        nbytes = 2 ** min(max(nbytes.bit_length() - 1, _COPY_SIZES[0]), _COPY_SIZES[-1])
        if nbytes not in self.bandwidths:
            g = Graph(io_data_type=DataType.FLOAT, handle=self._handle)
            g.identity(g.tensor([nbytes // 8])).set_output(True)
            self.bandwidths[nbytes] = nbytes / min(Run(g).timings(_DURATION))
        return self.bandwidths[nbytes]

    def _rate(self, dtype: DataType) -> float:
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
        return 2 * side**3 / min(Run(g).timings(_DURATION))

    @staticmethod
    def _register_rate(device: CpuDevice, dtype: DataType) -> float:
        """Of multiply-adds that touch no memory, on every thread."""
        scalar, itemsize = ("double", 8) if dtype is DataType.DOUBLE else ("float", 4)
        width, tasks = device.target.vector_bytes, 8 * device.target.threads
        source = _MULTIPLY_ADDS.format(scalar=scalar, width=width, chains=_CHAINS, steps=_STEPS)
        function = device.load(cache.binary_for(device.compiler, source), "multiply_adds")
        run = device.prepare([Call(function, (tasks, 1, 1), (1, 1, 1), 0, 0, ())], (ctypes.c_uint64 * 1)())
        return 2 * tasks * _CHAINS * _STEPS * (width // itemsize) / min(timings(device, lambda: run(0), _DURATION))
