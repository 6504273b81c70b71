"""What amd.j2 and nvidia.j2 define for each card: its meaning in the simulator, and its machine code."""

import re

import numpy as np
import pytest

from dnnjit import DeviceError
from dnnjit.backends.gpu.targets import gpu_target
from dnnjit.backends.readability import used_by
from dnnjit.backends.templates import render
from dnnjit.cache import binary_for
from dnnjit.runtime.devices.offline import OfflineDevice
from dnnjit.runtime.devices.sim import SimDevice
from dnnjit.toolchain import code_objects
from tests.runtime.devices.kernels import launch
from tests.toolchain.toolchains import needs_hiprtc


def whole(architecture, body):
    return used_by(body, render("hip/prelude.j2", target=gpu_target(architecture))) + body


def simulate(architecture, body, *arguments, **keywords):
    launch(SimDevice(architecture), whole(architecture, body), *arguments, **keywords)


def machine_code(architecture, body):
    binary = binary_for(OfflineDevice(architecture).compiler, whole(architecture, body))
    return code_objects.read(binary, "k").disassembly


MIRROR = """
extern "C" __global__ void k(const float* x, float* y) {
    __shared__ float lds[128];
    const float own = x[threadIdx.x];
    lds[threadIdx.x] = threadIdx.x;
    lds_barrier();
    y[threadIdx.x] = lds[127 - threadIdx.x] * fast_reciprocal(own);
}"""


@pytest.mark.parametrize("architecture", ["gfx950", "gfx1201", "sm_90"])
def test_a_barrier_orders_lds_and_a_reciprocal_flushes(architecture):
    x, y = np.float32([-4, 2**127, -(2**-127), *[2] * 125]), np.full(128, np.nan, np.float32)
    simulate(architecture, MIRROR, x, y, block=128)
    assert y.tolist() == [-127 / 4, 0, -np.inf, *np.arange(124, -1, -1) / 2]


@needs_hiprtc
@pytest.mark.parametrize("architecture", ["gfx90a", "gfx942", "gfx1030", "gfx1100", "gfx1201"])
def test_a_barrier_waits_for_lds_alone(architecture):
    before, after = machine_code(architecture, MIRROR).split("s_barrier", 1)
    assert re.search(r"ds_(write|store).*(lgkmcnt\(0\)|dscnt 0x0)", before, re.DOTALL)
    assert "global_load" in before and not re.search("vmcnt|loadcnt", before)
    assert "_inv" not in after


SHUFFLES = """
extern "C" __global__ void k(int* y) {
    #pragma unroll
    for (int at = 0; at < %d; ++at) y[at * 128 + threadIdx.x] = shuffle(threadIdx.x, 1 << at);
}"""


@pytest.mark.parametrize(("architecture", "count"), [("gfx942", 6), ("gfx950", 6), ("gfx1100", 5)])
def test_a_shuffle_reaches_the_lane_at_each_distance(architecture, count):
    y = np.full((count, 128), -1, np.int32)
    simulate(architecture, SHUFFLES % count, y, block=128)
    np.testing.assert_array_equal(y, np.arange(128) ^ (1 << np.arange(count)[:, None]))


@needs_hiprtc
@pytest.mark.parametrize("architecture", ["gfx942", "gfx1100"])
def test_a_shuffle_within_32_lanes_takes_no_address(architecture):
    assert "ds_bpermute" not in machine_code(architecture, SHUFFLES % 5)


COPY = """
extern "C" __global__ void k(const u32* x, Packet* y, int outstanding, int has_barrier, int stray) {
    __shared__ Packet shared[256];
    const int thread = threadIdx.x;
    u8* const own = reinterpret_cast<u8*>(shared + thread / 64 * 64 + thread * stray);
    buffer_copy(make_buffer(x), own, thread == 5 ? nowhere : thread * 16, 32);
    buffer_copy(make_buffer(x), own + 2048, 0, 0);
    outstanding == 1 ? await_copies<1>() : await_copies<18>();
    if (has_barrier) lds_barrier();
    y[thread] = shared[127 - thread];
}"""


def copied(outstanding=1, has_barrier=1, stray=0):
    x, y = np.arange(130 * 4, dtype=np.int32), np.zeros((128, 4), np.int32)
    simulate("gfx950", COPY, x, y, *np.int32([outstanding, has_barrier, stray]), block=128)
    return y[::-1]


def test_a_direct_load_fills_lds_in_the_order_of_lanes():
    expected = np.arange(8, 130 * 4).reshape(128, 4)
    expected[5] = 0
    np.testing.assert_array_equal(copied(), expected)


def test_a_direct_load_needs_its_wait_its_barrier_and_one_address():
    assert (copied(outstanding=18) == -1).all()
    with pytest.raises(DeviceError, match="LDS race"):
        copied(has_barrier=0)
    with pytest.raises(DeviceError, match="different addresses"):
        copied(stray=1)


TRANSPOSE = """
extern "C" __global__ void k(const Vec<u32, 2>* x, Vec<u32, 2>* y) {
    extern __shared__ u8 lds[];
    store(lds + threadIdx.x * 8, x[threadIdx.x]);
    lds_barrier();
    y[threadIdx.x] = read_transposed(lds + threadIdx.x * 8);
}"""


def test_a_transposing_read_gives_each_lane_a_column():
    x, y = np.arange(256, dtype=np.int16).reshape(4, 4, 16), np.zeros((4, 16, 4), np.int16)
    simulate("gfx950", TRANSPOSE, x, y, scratch=512)
    np.testing.assert_array_equal(y, x.transpose(0, 2, 1))


@pytest.mark.parametrize(("scratch", "message"), [(0, "out of bounds"), (504, "out of bounds"), (1 << 18, "asks for")])
def test_dynamic_lds_has_the_size_that_the_launch_gives(scratch, message):
    x = np.zeros(256, np.int16)
    with pytest.raises(DeviceError, match=message):
        simulate("gfx950", TRANSPOSE, x, x, scratch=scratch)


FOR_ONE_LANE = """
extern "C" __global__ void k(float* x) {
    const float own = x[threadIdx.x], sum = own + bit_cast<float>(shuffle_word(bit_cast<u32>(own), %d));
    if (threadIdx.x == 0) x[64] = sum;
}"""


@needs_hiprtc
@pytest.mark.parametrize("architecture", ["gfx942", "gfx1100", "gfx1201"])
@pytest.mark.parametrize("distance", [4, 16])
def test_an_exchange_stays_outside_the_branch_that_uses_it(architecture, distance):
    before, _, after = machine_code(architecture, FOR_ONE_LANE % distance).partition("s_cbranch_execz")
    assert re.search("permlane|dpp|swizzle", before) and not re.search("permlane|dpp|swizzle", after)
