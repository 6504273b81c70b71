"""The simulator runs right kernels and catches planted faults."""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dnnjit import CompileError, DeviceError
from dnnjit.cache import binary_for
from dnnjit.runtime.devices.sim import SimDevice, simulation
from tests.runtime.devices.kernels import launch
from tests.sweeps import slow

AMD = SimDevice("gfx942")
NVIDIA = SimDevice("sm_90")

SOURCE = """
typedef unsigned Words __attribute__((vector_size(16)));

extern "C" __global__ void __launch_bounds__(256) copy(const float* x, float* y, int from, int to) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  y[i + to] += x[i + from];
}
extern "C" __global__ __launch_bounds__(64, 2) void wide(const char* x, Words* y, long from) {
  y[threadIdx.x] = *(const Words*)(x + from);
}
extern "C" __global__ void mirror(float* x, int before_reading, int before_writing, int shift) {
  __shared__ float lds[128];
  for (int round = 0; round < 3; ++round) {
    lds[threadIdx.x] = x[threadIdx.x];
    if (before_reading) __syncthreads();
    x[threadIdx.x] = lds[127 - threadIdx.x + shift];
    if (before_writing) __syncthreads();
  }
}
extern "C" __global__ void early_return() {
  if (threadIdx.x == 70) return;
  __syncthreads();
}
extern "C" __global__ void order(int* log) {
  int thread = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
  log[++log[0]] = ((blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x) * 1000 + thread;
}
extern "C" __global__ void last(unsigned* seen) { seen[blockIdx.x % 7] = blockIdx.x; }
extern "C" __global__ void scalars(double* y, float a, double b, signed char c, long d, _Float16 e) {
  static const float table[] = {2, 3, 5};
  y[0] = a, y[1] = b, y[2] = table[c + 3], y[3] = d / (c + 2), y[4] = erff(e);
}
extern "C" __global__ void buffered(char* x, Words* y, int bytes, int voffset, int soffset, int flags) {
  auto buffer = __builtin_amdgcn_make_buffer_rsrc(x, 0, bytes, flags);
  *y = __builtin_amdgcn_raw_buffer_load_b128(buffer, voffset, soffset, 0);
}
extern "C" __global__ void lanes(int* y) {
  int t = threadIdx.x;
  y[t] = __builtin_amdgcn_ds_bpermute(4 * (t ^ 33), t) + 1000 * __builtin_amdgcn_readfirstlane(t);
}
extern "C" __global__ void within_wave(int* y, int distance) {
  __shared__ int lds[128];
  lds[threadIdx.x] = threadIdx.x;
  __builtin_amdgcn_wave_barrier();
  y[threadIdx.x] = lds[threadIdx.x ^ distance];
}
"""


def run(name, *arguments, **keywords):
    arguments = [np.int32(a) if type(a) is int else a for a in arguments]
    launch(AMD, SOURCE, *arguments, name=name, **keywords)


def ramp(count):
    return np.arange(count, dtype=np.float32)


def test_accesses_within_bounds_pass():
    y = np.ones(128, np.float32)
    run("copy", ramp(128), y, 0, 0, grid=2, read_only=[0])
    np.testing.assert_array_equal(y, ramp(128) + 1)


@pytest.mark.parametrize(
    ("source", "destination", "message"),
    [
        (1, 0, r"block \(1, 0, 0\), thread \(63, 0, 0\): out of bounds: a read of 4 .* offset 512 of argument 0"),
        (-1, 0, r"block \(0, 0, 0\), thread \(0, 0, 0\): out of bounds: .* 0x\w+, which is offset -4 of argument 0"),
        (0, 1, "out of bounds: .* offset 512 of argument 1"),
        (1 << 30, 0, "out of bounds"),
    ],
)
def test_a_planted_out_of_bounds_access_is_caught(source, destination, message):
    storage = np.zeros(1024, np.float32)
    with pytest.raises(DeviceError, match="copy on sim:gfx942, .*" + message):
        run("copy", storage[64:192], storage[512:640], source, destination, grid=2)
    test_accesses_within_bounds_pass()  # A fault leaves the simulator usable.


@settings(max_examples=40, deadline=None)
@given(size=st.integers(1, 200), threads=st.integers(1, 130), offset=st.integers(-3, 100))
def test_a_launch_faults_exactly_when_it_leaves_its_buffer(size, threads, offset):
    x, y = ramp(1000)[400 : 400 + size], np.zeros(threads, np.float32)
    if 0 <= offset <= size - threads:
        run("copy", x, y, offset, 0, block=threads)
        np.testing.assert_array_equal(y, x[offset : offset + threads])
    else:
        with pytest.raises(DeviceError, match="out of bounds"):
            run("copy", x, y, offset, 0, block=threads)


def test_a_write_to_an_input_is_caught_before_it_happens():
    y = np.zeros(64, np.float32)
    with pytest.raises(DeviceError, match=r"read-only memory: a write .* argument 1"):
        run("copy", ramp(64), y, 0, 0, read_only=[0, 1])
    assert not y.any()


def test_a_misaligned_vector_is_caught():
    with pytest.raises(DeviceError, match="misaligned: a read of 16 bytes"):
        run("wide", ramp(64), ramp(256), np.int64(4))


@pytest.mark.parametrize("reverse", [False, True])
def test_a_planted_missing_barrier_is_caught(reverse):
    with simulation(reverse=reverse):
        x = ramp(128)
        run("mirror", x, 1, 1, 0, block=128)
        np.testing.assert_array_equal(x, ramp(128)[::-1])
        for barriers in (0, 1), (1, 0):
            with pytest.raises(DeviceError, match=r"LDS race: .* with no barrier in between"):
                run("mirror", x, *barriers, 0, block=128)


def test_a_wave_barrier_orders_only_its_own_wave():
    y = np.zeros(128, np.int32)
    run("within_wave", y, 5, block=128)
    np.testing.assert_array_equal(y, np.arange(128) ^ 5)
    with pytest.raises(DeviceError, match="LDS race"):
        run("within_wave", y, 64, block=128)


def test_a_barrier_that_some_threads_skip_is_caught():
    with pytest.raises(DeviceError, match="thread 70 never reaches"):
        run("early_return", block=128)


def test_lds_has_bounds_and_starts_poisoned():
    x = ramp(64)
    run("mirror", x, 1, 1, 0)
    assert np.isnan(x).all()
    with pytest.raises(DeviceError, match=r"out of bounds: .* of LDS"):
        run("mirror", x, 1, 1, 1000)


def test_the_workspace_starts_poisoned():
    y = np.zeros(64, np.float32)
    run("copy", ramp(64), y, 0, 0, workspace=[1])
    assert np.isnan(y).all()


def test_threads_run_in_either_order(monkeypatch):
    def order():
        log = np.zeros(1 + 12 * 120, np.int32)
        run("order", log, grid=(2, 3, 2), block=(10, 4, 3))
        return log[1:].tolist()

    forward = [block * 1000 + thread for block in range(12) for thread in range(120)]
    monkeypatch.delenv("DNNJIT_SIM_REVERSE", raising=False)
    assert order() == forward
    with simulation(reverse=True):
        assert order() == forward[::-1]
    monkeypatch.setenv("DNNJIT_SIM_REVERSE", "1")
    assert order() == forward[::-1]


def test_chosen_blocks_of_a_huge_launch():
    seen = np.zeros(7, np.uint32)
    with simulation(blocks=[1, -1], above=5):
        run("last", seen, grid=7_000_000)
        assert seen.tolist() == [0, 1, 0, 0, 0, 0, 6_999_999]
        run("last", seen, grid=5)
        assert seen.tolist() == [0, 1, 2, 3, 4, 0, 6_999_999]


@pytest.mark.parametrize(("grid", "block"), [(1 << 26, 64), ((1, 65536, 1), 64), (1, 1025)])
def test_a_launch_past_the_limits_is_refused(grid, block):
    with pytest.raises(DeviceError, match="past the device's limits"):
        run("last", np.zeros(7, np.uint32), grid=grid, block=block)


def test_scalar_arguments_constants_and_division_by_zero():
    y = np.zeros(5)
    run("scalars", y, np.float32(1.5), np.float64(0.1), np.int8(-1), np.int64(1 << 40), np.float16(10), block=1)
    assert y.tolist() == [1.5, 0.1, 5, 1 << 40, 1]
    with pytest.raises(DeviceError, match="division by zero"):
        run("scalars", y, np.float32(0), np.float64(0), np.int8(-2), np.int64(1), np.float16(0), block=1)
    with pytest.raises(DeviceError, match="takes 6 arguments, not 1"):
        run("scalars", y)


def buffered(size, voffset, soffset, flags=0x20000):
    y = np.full(4, 99, np.uint32)
    run("buffered", np.arange(1, 17, dtype=np.uint32), y, size, voffset, soffset, flags, block=1)
    return y.tolist()


def test_buffer_loads_read_zeros_out_of_range():
    assert buffered(64, 16, 32) == [13, 14, 15, 16]
    assert buffered(64, 56, 0) == [15, 16, 0, 0]
    assert buffered(64, -(1 << 31), 32) == buffered(64, -16, 32) == [0, 0, 0, 0]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((1 << 30, 64, 0), "out of bounds: a read"),
        ((32, 16, 16), "soffset 16"),
        ((64, 16, -16), "soffset -16"),
        ((62, 48, 0), "partly out of range"),
        ((64, 0, 0, 0x31004000), "flags 0x20000"),
    ],
)
def test_buffer_loads_that_hardware_would_get_wrong(arguments, message):
    with pytest.raises(DeviceError, match=message):
        buffered(*arguments)


def test_lanes_exchange_values_within_their_wave():
    y = np.zeros(128, np.int32)
    run("lanes", y, block=128)
    np.testing.assert_array_equal(y, (np.arange(128) ^ 33) + np.arange(128) // 64 * 64_000)


def load_and_launch_from_many_threads(launches):
    binary, has_ended = binary_for(AMD.compiler, SOURCE), threading.Event()

    def load():
        while not has_ended.is_set():
            AMD.load(binary, "mirror")

    def mirror(offset):
        x = ramp(128) + offset
        run("mirror", x, 1, 1, 0, block=128)
        np.testing.assert_array_equal(x, ramp(128)[::-1] + offset)

    with ThreadPoolExecutor(8) as pool:
        loaders = [pool.submit(load) for _ in range(3)]
        try:
            list(pool.map(mirror, range(launches)))
        finally:
            has_ended.set()
    for loader in loaders:
        loader.result()


@pytest.mark.parametrize("launches", [200, slow(1000)])
def test_host_threads_may_load_and_launch_at_once(launches):
    """In a process of its own, because a deadlock in the dynamic loader would stop every later test."""
    code = f"import {__name__} as tests; tests.load_and_launch_from_many_threads({launches})"
    subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[3], check=True, timeout=300)


def test_a_compile_error_keeps_the_kernels_own_source_and_lines():
    with pytest.raises(CompileError, match="kernel:2:") as caught:
        AMD.compiler.compile("\nnonsense")
    assert caught.value.source == "\nnonsense"


PTX = """
template <int groups> __device__ void wait() { asm volatile("cp.async.wait_group %0;" :: "n"(groups) : "memory"); }

extern "C" __global__ void k(const unsigned short* x, unsigned* d, int groups_left, int transposed, int bytes) {
  __shared__ __align__(16) unsigned short lds[32][8];
  unsigned row = (unsigned)__cvta_generic_to_shared(lds[threadIdx.x]);
  d += 4 * threadIdx.x;
  // The word asm( in a comment is not a statement.
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" :: "r"(row), "l"(x + 8 * threadIdx.x), "r"(bytes));
  asm volatile("cp.async.commit_group;");
  groups_left ? wait<1>() : wait<0>();
  __syncthreads();
  if (transposed)
    asm("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
        : "=r"(d[0]), "=r"(d[1]), "=r"(d[2]), "=r"(d[3]) : "r"(row));
  else
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(d[0]), "=r"(d[1]), "=r"(d[2]), "=r"(d[3]) : "r"((unsigned)(row + 0)));
}
"""


def load_matrices(groups_left=0, transposed=0, size=16):
    d = np.zeros((8, 4, 4, 2), np.uint16)  # lane / 4, lane % 4, matrix, element
    launch(NVIDIA, PTX, np.arange(256, dtype=np.uint16), d, *np.int32([groups_left, transposed, size]), block=32)
    return d.transpose(2, 0, 1, 3).reshape(4, 8, 8)


def test_ldmatrix_after_an_asynchronous_copy():
    matrices = np.arange(256).reshape(4, 8, 8)
    np.testing.assert_array_equal(load_matrices(), matrices)
    np.testing.assert_array_equal(load_matrices(transposed=1), matrices.transpose(0, 2, 1))
    assert not load_matrices(size=0).any()


def test_a_copy_that_is_not_waited_for_has_not_landed():
    assert (load_matrices(groups_left=1) == 0xFFFF).all()
