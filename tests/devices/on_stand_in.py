"""The hip and cuda devices' own code. test_drivers.py runs this in a process that has loaded a stand-in driver."""

import ctypes
import gc
import os
from pathlib import Path

import numpy as np
import pytest

import dnnjit
from dnnjit.cache import binary_for
from dnnjit.graph.verification import Trial
from dnnjit.runtime import cuda, hip
from dnnjit.runtime.device import Call, Extent

from ..support import output, tensor
from .stand_in import CAPACITY, StandIn, build

ARCHITECTURE = os.environ["STAND_IN_ARCHITECTURE"]
KIND, MODULE, DEVICE = ("hip", hip, hip.HipDevice) if "gfx" in ARCHITECTURE else ("cuda", cuda, cuda.CudaDevice)
SOURCE = """
extern "C" __global__ void __launch_bounds__(64) axpy(short a, const float* x, double b, float* y) {
  int i = blockIdx.x * 64 + threadIdx.x;
  y[i] = a * x[i] + b;
}"""


@pytest.fixture(scope="module")
def loaded(tmp_path_factory):
    # It is on no search path, so this also shows that dnnjit binds to the copy that is already loaded.
    return StandIn(build(KIND, tmp_path_factory.mktemp("driver")), ARCHITECTURE)


@pytest.fixture
def driver(loaded):
    loaded.launches.clear()
    yield loaded
    problems, loaded.problems = loaded.problems, []
    assert not problems, "\n".join(problems)


def test_discovery(driver):
    assert MODULE.device_count() == 2
    device = DEVICE(1)
    assert (device.name, device.model, device.architecture) == (f"{KIND}:1", "Stand-in 1", ARCHITECTURE)
    assert device.dlpack == (10 if KIND == "hip" else 2, 1)
    with pytest.raises(dnnjit.DeviceError, match=f"no device {KIND}:2: the driver sees 2"):
        DEVICE(2)
    assert Path("/proc/self/maps").read_text().count("/libamdhip64.so.") == 0


class Axpy:
    def __init__(self, driver, device, block=64):
        binary = binary_for(device.compiler, SOURCE)
        driver.sources[binary] = SOURCE
        self.x, self.y = device.allocate(512), device.allocate(512)
        self.slots = (ctypes.c_uint64 * 5)(0, 3, self.x.address, np.float64(0.5).view(np.uint64), self.y.address)
        arguments = (None, Extent(512, False), None, Extent(512, True))
        call = Call(device.load(binary, "axpy"), (2, 1, 1), (block, 1, 1), 0, 1, arguments)
        self.run = device.prepare([call], self.slots)


@pytest.mark.parametrize(("index", "stream"), [(0, 0), (1, 0x7F00_0000_1000)])
def test_a_launch_on_any_card_and_stream(driver, index, stream):
    device, before = DEVICE(index), driver.current
    axpy = Axpy(driver, device)
    x, y = np.arange(128, dtype=np.float32), np.full(128, np.nan, np.float32)
    device.copy(axpy.x.address, x.ctypes.data, 512, stream)
    axpy.run(stream)
    axpy.slots[1] = 100
    device.copy(y.ctypes.data, axpy.y.address, 512, stream)
    assert np.isnan(y).all()
    device.synchronize(stream)
    np.testing.assert_array_equal(y, 3 * x + 0.5)
    assert driver.launches == [("axpy", stream)]
    assert driver.current == before
    assert device.time(lambda: [axpy.run(stream) for _ in range(3)], stream) == 0.75


def test_memory_and_modules_go_with_their_last_reference_after_pending_work(driver):
    gc.collect()
    allocations = len(driver.memory)
    axpy = Axpy(driver, DEVICE(0))
    module, _ = driver.objects[max(driver.objects)]
    axpy.run(5)
    del axpy
    assert not driver.pending
    assert len(driver.memory) == allocations
    assert module not in driver.objects


@pytest.mark.parametrize(
    ("slot", "value", "block", "problem"),
    [(1, 1 << 20, 64, "too big for its parameter"), (1, 3, 128, "launch bounds")]
    + [(2, 64, 64, "argument 1 is 0x40")] * (KIND == "hip"),
)
def test_the_stand_in_refuses_what_the_metadata_forbids(driver, slot, value, block, problem):
    axpy = Axpy(driver, DEVICE(0), block)
    axpy.slots[slot] = value
    with pytest.raises(dnnjit.DeviceError, match=r"launching axpy failed .*(InvalidValue|INVALID_VALUE)"):
        axpy.run(0)
    assert problem in driver.problems.pop()


def test_failures_name_their_cause(driver):
    device = DEVICE(0)
    with pytest.raises(dnnjit.DeviceError, match=rf"{CAPACITY + 1} bytes .*(OutOfMemory|OUT_OF_MEMORY)"):
        device.allocate(CAPACITY + 1)
    with pytest.raises(dnnjit.DeviceError, match=r"InvalidImage|INVALID_IMAGE"):
        device.load(b"not a code object", "axpy")
    objects = len(driver.objects)
    with pytest.raises(dnnjit.DeviceError, match=r"NotFound|NOT_FOUND"):
        device.load(binary_for(device.compiler, SOURCE), "absent")
    assert len(driver.objects) == objects


def convolution(graph):
    x, w, b = tensor(graph, [2, 16, 7, 7], "last"), tensor(graph, [24, 16, 3, 3], "last"), tensor(graph, [1, 24, 1, 1])
    return graph.relu(graph.bias(graph.conv_fprop(x, w, padding=1), b))


def scaled_twice_convolved(graph):
    x, w = tensor(graph, [1, 8, 5, 5]), tensor(graph, [8, 8, 1, 1])
    scale = graph.tensor([1, 1, 1, 1], data_type=dnnjit.data_type.FLOAT, is_pass_by_value=True)
    return graph.mul(graph.conv_fprop(graph.conv_fprop(x, w), w), scale)


@pytest.mark.parametrize(("model", "index", "stream"), [(convolution, 0, 0), (scaled_twice_convolved, 1, 0x5000)])
def test_a_graph_gives_the_references_result(driver, model, index, stream):
    handle = dnnjit.create_handle(f"{KIND}:{index}")
    dnnjit.set_stream(handle, stream)
    graph = dnnjit.Graph(io_data_type=dnnjit.data_type.HALF, handle=handle)
    output(model(graph))
    graph.build()
    driver.sources.update({kernel.binary: kernel.source for kernel in graph.kernels})
    trial = Trial(graph)
    graph.execute(trial.pack)
    verdict = trial.check()
    assert verdict.ok, verdict
    assert driver.launches == [(kernel.name, stream) for kernel in graph.kernels]
