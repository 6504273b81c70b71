"""The hip and cuda devices' own code. test_drivers.py runs this in a process that has loaded a stand-in driver."""

import ctypes
import gc
import os
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import dnnjit
from dnnjit.cache import binary_for
from dnnjit.frontends.shared.callers import shared_handle
from dnnjit.graph.verification import Trial
from dnnjit.runtime.devices import cuda, hip
from dnnjit.runtime.devices.base import Call, Extent
from dnnjit.runtime.plan import Plan
from dnnjit.selftest import checks as selftest
from tests.runtime import ragged
from tests.runtime.devices.stand_in import CAPACITY, CONTEXT, StandIn, build
from tests.runtime.helpers import integers, nans, two_products, two_products_of
from tests.support import output, tensor
from tests.sweeps import sampled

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
def driver(loaded, monkeypatch):
    load = Plan.load

    def remember_sources(plan, binaries):
        loaded.sources.update(zip(binaries, plan.recipe.sources))
        load(plan, binaries)

    monkeypatch.setattr(Plan, "load", remember_sources)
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


def test_memory_goes_at_the_next_wait_after_its_last_reference_and_modules_stay(driver):
    device = DEVICE(0)
    axpy = Axpy(driver, device)
    module, _ = driver.objects[max(driver.objects)]
    addresses = {axpy.x.address, axpy.y.address}
    axpy.run(5)
    driver.calls.clear()
    del axpy
    gc.collect()
    assert not driver.calls
    device.synchronize(6)
    assert not driver.pending
    assert not addresses & driver.memory.keys()
    assert module in driver.objects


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
    trial = Trial(graph)
    graph.execute(trial.pack)
    verdict = trial.check()
    assert verdict.ok, verdict
    assert driver.launches == [(kernel.name, stream) for kernel in graph.kernels]


def test_the_default_card_is_the_current_one(driver, monkeypatch):
    monkeypatch.setenv("DNNJIT_DEVICE", KIND)
    for card in (1, 0):
        driver.current = card + CONTEXT * (KIND == "cuda")
        assert dnnjit.create_handle().device.name == shared_handle(KIND).device.name == f"{KIND}:{card}"


@pytest.mark.skipif(KIND != "cuda", reason="it is about NVIDIA's releases")
def test_a_driver_older_than_the_bindings_is_named(driver, monkeypatch):
    monkeypatch.setattr(driver, "release", 12)
    monkeypatch.setattr(cuda.libraries, "cuda_release", lambda: 13)
    with pytest.raises(dnnjit.DeviceError, match=r"driver is for CUDA 12.*dnnjit\[cuda12\]"):
        DEVICE(0)


class Products:
    """A graph with a workspace and work on weights, and its arrays on the card."""

    def __init__(self):
        self.handle = dnnjit.create_handle(f"{KIND}:0")
        self.graph, self.device = two_products(self.handle), self.handle.device
        self.buffers = {name: dnnjit.Buffer.like(self.graph.find_tensor(name)) for name in "xwy"}
        self.fill(0)
        self.pack = {name: buffer.device() for name, buffer in self.buffers.items()}

    def fill(self, seed):
        self.x, self.w = integers(6, 16, seed=seed), integers(16, 16, seed=100)
        for buffer, contents in zip(self.buffers.values(), (self.x, self.w, nans(6, 16))):
            buffer.host()[...] = contents
            buffer.mark_host_modified()
            buffer.device()

    def check(self, stream):
        self.device.synchronize(stream)
        self.buffers["y"].mark_device_modified()
        np.testing.assert_array_equal(self.buffers["y"].host(), two_products_of(self.x, self.w))


@pytest.mark.parametrize("is_bound", [False, True])
@pytest.mark.parametrize("is_first_stream", [False, True])
def test_a_second_call_can_be_captured_whatever_is_collected_meanwhile(driver, is_bound, is_first_stream):
    products, garbage = Products(), [Products()]
    garbage[0].graph.execute(garbage[0].pack)
    stream = products.device.create_stream().handle if is_first_stream else 0
    dnnjit.set_stream(products.handle, stream)
    run = products.graph.bind({"w": products.pack.pop("w")}) if is_bound else products.graph.execute
    run(products.pack)
    products.check(stream)
    dnnjit.set_stream(products.handle, stream := stream or 0x7000 + is_bound)

    def work():
        garbage.clear()
        gc.collect()
        driver.calls.clear()
        run(products.pack)
        assert not is_first_stream or set(driver.calls) <= {"launch", "get_current", "set_current"}

    replay = products.device.capture(work, stream)
    assert not driver.pending
    for seed in (1, 2):
        products.fill(seed)
        replay(0)
        products.check(0)


@pytest.mark.parametrize("check", sampled(selftest.NEED_STREAMS, ["capture" if KIND == "hip" else "streams"]))
def test_the_self_tests_checks_of_streams(driver, check):
    for case in selftest.cases(every_variant=False)[check]:
        case.run(dnnjit.create_handle(f"{KIND}:0").device)
    assert len({stream for _, stream in driver.launches}) > 1


def test_a_failed_capture_ends(driver):
    with pytest.raises(ZeroDivisionError):
        DEVICE(0).capture(lambda: 1 / 0, 9)
    assert not driver.captures


def test_recurring_arguments_are_replayed_but_not_into_a_callers_capture(driver):
    products = Products()
    run, replays = products.graph._bind_sharing(None, None, replays=True), []
    for seed in range(3):
        products.fill(seed)
        driver.calls.clear()
        run(products.pack)
        replays.append((driver.calls.count("replay"), "launch" in driver.calls))
        products.check(0)
    assert replays == [(0, True), (1, True), (1, False)]
    other = Products()
    other.fill(7)
    run(other.pack)
    other.check(0)
    dnnjit.set_stream(products.handle, 8)
    replay = products.device.capture(lambda: [run(products.pack) for _ in range(3)], 8)
    products.fill(4)
    replay(0)
    products.check(0)


@pytest.mark.parametrize(("named", "stream"), [(77, 77), (1, 0)])
def test_an_array_interfaces_stream_is_waited_for_and_waits_in_turn(driver, named, stream):
    products, x = Products(), integers(6, 16, seed=5)
    interface = {"typestr": "<f4", "shape": (6, 16), "version": 3, "stream": named}
    pack = products.pack | {
        name: SimpleNamespace(__cuda_array_interface__=interface | {"data": (products.pack[name], False)})
        for name in "xy"
    }
    dnnjit.set_stream(products.handle, 5)
    products.graph.execute(products.pack)
    products.check(5)
    products.device.copy(products.pack["x"], x.ctypes.data, x.nbytes, stream)
    products.graph.execute(pack)
    driver.synchronize(stream)
    y = np.ctypeslib.as_array((ctypes.c_float * x.size).from_address(products.pack["y"])).reshape(x.shape)
    np.testing.assert_array_equal(y, two_products_of(x, products.w))


def test_on_torchs_stream_memory_comes_from_torch(driver, monkeypatch):
    products, lent = Products(), []

    def empty(nbytes, dtype, device):
        assert device == "cuda:0"
        lent.append(memory := products.device.allocate(nbytes))
        return SimpleNamespace(data_ptr=lambda: memory.address)

    state = SimpleNamespace(is_initialized=lambda: True, current_stream=lambda card: SimpleNamespace(cuda_stream=31))
    version = SimpleNamespace(hip="7.0" if KIND == "hip" else None)
    torch = SimpleNamespace(Tensor=(), uint8=None, empty=empty, cuda=state, version=version)
    monkeypatch.setitem(sys.modules, "torch", torch)
    for stream, is_torchs in ((31, True), (32, False)):
        dnnjit.set_stream(products.handle, stream)
        products.fill(stream)
        lent.clear()
        driver.calls.clear()
        products.graph.execute(products.pack)
        products.graph.bind({"w": products.pack["w"]})
        assert driver.calls.count("allocate") == (len(lent) if is_torchs else 3) and bool(lent) == is_torchs
        products.check(stream)


@pytest.mark.slow  # it starts torch
@pytest.mark.skipif(KIND != "hip", reason="one vendor is enough")
def test_torch_compile_replays_and_gives_each_call_its_own_results(driver):
    torch = pytest.importorskip("torch", reason="the torch.compile backend needs PyTorch")
    w = torch.from_numpy(integers(16, 16))
    fast = torch.compile(two_products_in_torch, backend="dnnjit", options={"device": KIND, "capture": True})
    inputs = [torch.from_numpy(integers(6, 16, seed=seed)) for seed in range(3)]
    driver.calls.clear()
    for x, y in zip(inputs, [fast(x, w) for x in inputs]):
        assert torch.equal(y, two_products_in_torch(x, w))
    assert driver.calls.count("replay") == 2


def two_products_in_torch(x, w):
    return (x @ (w * 2)).relu() @ w


def on_the_card(pack, handle):
    """Buffers with the pack's contents. Integers lie one element past an aligned address, as a slice of them would."""
    buffers, addresses = {}, {}
    for name, array in pack.items():
        skipped = array.itemsize * (array.dtype.kind == "i")
        buffers[name] = dnnjit.Buffer([skipped + array.nbytes], "uint8", handle=handle)
        buffers[name].host()[skipped:] = array.ravel().view(np.uint8)
        addresses[name] = buffers[name].device() + skipped
    return buffers, addresses


def test_a_bad_index_is_raised_by_the_next_wait_even_from_a_captured_graph(driver):
    handle, (pack, expected) = dnnjit.create_handle(f"{KIND}:0"), ragged.arrays("padded")
    graph, device = ragged.attention(handle, "padded"), handle.device
    buffers, good = on_the_card(pack | {"bad": pack["table"] + 9}, handle)
    bad_table = good.pop("bad")
    bad = good | {"table": bad_table}
    graph.execute(good)
    device.synchronize(0)
    driver.calls.clear()
    graph.execute(bad)
    assert set(driver.calls) <= {"launch", "get_current", "set_current"}
    buffers["o"].mark_device_modified()
    with pytest.raises(dnnjit.GraphError, match=f"launched on {KIND}:0, .* or tensor 'table' .* out of range"):
        buffers["o"].host()
    graph.execute(good)
    np.testing.assert_allclose(buffers["o"].host().view(np.float32), expected.ravel(), atol=2e-5)

    dnnjit.set_stream(handle, 9)
    replay = device.capture(lambda: graph.execute(bad), 9)
    for _ in range(2):
        device.synchronize(0)
        replay(0)
        with pytest.raises(dnnjit.GraphError, match="out of range"):
            dnnjit.synchronize(dnnjit.create_handle(f"{KIND}:0"))


def test_a_call_on_host_arrays_copies_their_real_sizes_and_names_its_own_bad_index(driver):
    graph, (pack, expected) = ragged.attention(f"{KIND}:0", "padded"), ragged.arrays("padded")
    with pytest.raises(dnnjit.GraphError, match="'q_lengths' has 8 for sample 1"):
        graph.execute(pack | {"q_lengths": ragged.column([3, 8, 5])})
    memory = np.full((20, ragged.H, ragged.D), 9, np.float32)
    graph.execute(pack | {"o": memory[:9]})
    np.testing.assert_allclose(memory[:8], expected, atol=2e-5)
    assert (memory[8:] == 9).all()


@pytest.mark.slow
def test_dropout_without_a_seed_is_never_replayed(driver):
    handle = dnnjit.create_handle(f"{KIND}:0")
    graph, inputs = ragged.dropout(handle)
    buffers, pack = on_the_card(inputs | {"o": inputs["q"], "dv": inputs["q"]}, handle)
    run, seen = graph._bind_sharing(None, None, replays=True), set()
    for _ in range(4):
        run(pack)
        buffers["o"].mark_device_modified()
        seen.add(buffers["o"].host().tobytes())
    assert len(seen) == 4
    dnnjit.set_stream(handle, 9)
    with pytest.raises(dnnjit.GraphError, match="without a seed cannot be captured"):
        handle.device.capture(lambda: run(pack), 9)


def test_a_profile_times_each_launch_by_events_and_waits_only_at_its_end(driver):
    products = Products()
    run = products.graph._bind_sharing(None, None, replays=True)
    for _ in range(2):
        run(products.pack)
    products.check(0)
    products.fill(3)
    driver.calls.clear()
    with dnnjit.profile() as report:
        run(products.pack)
        run(products.pack)
        assert not {"replay", "synchronize", "synchronize_all"} & set(driver.calls)
    products.check(0)
    assert sum(row.calls for row in report.kernels) == driver.calls.count("launch") == 2 * len(products.graph.kernels)
    assert all(row.seconds == pytest.approx(0.25 * row.calls) for row in report.kernels)
    assert driver.calls.count("create_event") == driver.calls.count("destroy")
