"""Convolutions of sizes that reach the GPU's tuned paths, which tiny ones never do."""

import random
from dataclasses import dataclass, replace

from dnnjit import Graph, data_type, knob_type
from dnnjit.runtime.devices.sim import SimDevice
from dnnjit.runtime.handle import Handle
from tests.support import BFLOAT16, FLOAT, HALF, LAYOUTS, handle, output, strides, tensor

INT8, INT32 = data_type.INT8, data_type.INT32


def small_gpu(device, **changes):
    """A simulated GPU of one compute unit gives small problems the large tiles that real ones get."""
    if not device.startswith("sim:"):
        return handle(device)
    simulator = SimDevice(device.removeprefix("sim:"))
    simulator._target = replace(simulator.target, compute_units=1, **changes)
    return Handle(simulator)


@dataclass(frozen=True)
class Convolution:
    x: tuple
    filters: int
    taps: tuple
    padding: int = 0
    stride: int = 1
    dilation: int = 1
    groups: int = 1
    layout: str = "last"
    direction: str = "forward"
    dtype: data_type = HALF
    has_prologue: bool = False
    is_dynamic: bool = False
    tile: int = 0
    split: int = 0

    def graph(self, handle):
        """Its results are exact on small integers."""
        wide = {"intermediate_data_type": INT32, "compute_data_type": INT32} if self.dtype is INT8 else {}
        g = Graph(handle=handle, io_data_type=self.dtype, is_dynamic_shape_enabled=self.is_dynamic, **wide)
        reach = (2 * self.padding - self.dilation * (taps - 1) - 1 for taps in self.taps)
        y = (self.x[0], self.filters, *((size + more) // self.stride + 1 for size, more in zip(self.x[2:], reach)))
        w = (self.filters, self.x[1] // self.groups, *self.taps)
        method, *given, dims = {
            "forward": (g.conv_fprop, self.x, w, y),
            "data": (g.conv_dgrad, y, w, self.x),
            "weights": (g.conv_wgrad, self.x, y, w),
        }[self.direction]
        a, b = (tensor(g, each, self.layout) for each in given)
        if self.has_prologue:  # not zero at zero, so padding shows if it goes through
            a = g.add(a, tensor(g, (1, given[0][1], *[1] * len(self.taps)), self.layout)).set_data_type(self.dtype)
        result = method(a, b, padding=self.padding, stride=self.stride, dilation=self.dilation).set_dim(dims)
        result = g.add(result, tensor(g, dims, self.layout)).set_stride(strides(dims, self.layout))
        output(result, dtype=INT32 if wide else self.dtype)
        if self.tile or self.split:
            g.validate()
            g.build_operation_graph()
            asked = {knob_type.TILE: self.tile, knob_type.SPLIT_K: self.split}
            knobs = {knob.type: min(asked[knob.type], knob.max_value) for knob in g.get_knobs_for_engine(0)}
            g.create_execution_plan(0, knobs)
        return g


def random_convolution(seed):
    draw = random.Random(seed).choice
    rank = draw([1, 2, 2, 2, 3])
    while True:
        groups = draw([1, 1, 1, 1, 1, 2, 8, 12])
        counts = [1, 2, 3, 4, 7, 8, 12, 16, 24, 32, 64, 72, 128, 160] if groups < 3 else [1, 1, 1, 2, 4, 8]
        channels, filters = draw(counts), draw(counts)
        sizes = [draw([1, 2, 4, 5, 7, 8, 12, 14, 16, 19, 32, 40 * draw([1, 8])]) for _ in range(rank)]
        taps = tuple(draw([1, 1, 2, 3, 3, 3, 5, 7]) for _ in range(rank))
        padding, dilation, x = draw([0, 1, 1, 2, 3]), draw([1, 1, 1, 2, 3]), (draw([1, 2, 3, 8, 33]), groups * channels)
        work = x[0] * groups * max(channels, 8) * max(filters, 16)
        for size, count in zip(sizes, taps):
            work *= (size + padding) * count * (size + 2 * padding > dilation * (count - 1))
        if 0 < work < 3e7:
            return Convolution(
                (*x, *sizes),
                groups * filters,
                taps,
                padding,
                draw([1, 1, 2, 2, 3]),
                dilation,
                groups,
                draw(LAYOUTS),
                draw(["forward", "forward", "data", "weights"]),
                draw([HALF, HALF, BFLOAT16, FLOAT, INT8, data_type.DOUBLE]),
                has_prologue=draw([False, False, True]),
                is_dynamic=draw([False, False, True]),
                tile=draw([0, 0, 3, 7]),
                split=draw([0, 1, 1, 3]),
            )
