"""Reading real code objects, of kernels whose contents are known."""

import pytest

from dnnjit import NotSupportedError
from dnnjit.cache import binary_for
from dnnjit.runtime.devices.offline import OfflineDevice
from dnnjit.toolchain import code_objects
from dnnjit.toolchain.code_objects import Parameter
from dnnjit.toolchain.disassembly import Instruction, find_hot_code
from tests.toolchain.toolchains import needs_hiprtc, needs_nvrtc

PRODUCT = """
template <class T, int n> using V __attribute__((vector_size(n * sizeof(T)))) = T;
extern "C" __global__ void __launch_bounds__(256) k(const V<unsigned, 4>* x, int steps, {sum}* y) {{
  __shared__ V<unsigned, 4> lds[1024];
  {sum} sum = {{}};
  #pragma unroll {unroll}
  for (int step = 0; step < {steps}; ++step) {{
    lds[threadIdx.x] = x[step * 256 + threadIdx.x];
    __syncthreads();
    auto* operands = (const V<_Float16, {halves}>*)lds + threadIdx.x;
    sum = {multiply}(operands[1], operands[2], sum{modifiers});
    sum = {multiply}(operands[3], operands[4], sum{modifiers});
    __syncthreads();
  }}
  y[threadIdx.x] = sum;
}}"""
INSTRUCTIONS = {
    "gfx942": ("__builtin_amdgcn_mfma_f32_16x16x16f16", 4, "V<float, 4>", ", 0, 0, 0"),
    "gfx1100": ("__builtin_amdgcn_wmma_f32_16x16x16_f16_w32", 16, "V<float, 8>", ""),
    "gfx1201": ("__builtin_amdgcn_wmma_f32_16x16x16_f16_w32_gfx12", 8, "V<float, 8>", ""),
}


def read(architecture, source):
    return code_objects.read(binary_for(OfflineDevice(architecture).compiler, source), "k")


def product(architecture, steps="steps", unroll=1):
    fields = dict(zip(["multiply", "halves", "sum", "modifiers"], INSTRUCTIONS[architecture]))
    return read(architecture, PRODUCT.format(steps=steps, unroll=unroll, **fields))


@needs_hiprtc
@pytest.mark.parametrize("architecture", INSTRUCTIONS)
def test_a_main_loop_is_found_and_counted(architecture):
    code = product(architecture)
    assert (code.architecture, code.lds_bytes, code.max_threads) == (architecture, 16384, 256)
    assert (code.spills, code.scratch_bytes) == (0, 0)
    assert code.waves_per_simd == (4 if architecture == "gfx942" else 16)
    assert code.parameters == (Parameter(0, 8, True), Parameter(8, 4, False), Parameter(16, 8, True))
    hot = code.hot
    assert code.hot_is_loop
    assert (hot.matrix_instructions, hot.multiply_adds, hot.barriers, hot.lds_writes) == (2, 8192, 2, 1)
    assert (hot.global_loads, hot.bytes_per_load, hot.global_stores) == ({16: 1}, 16, {})
    assert (hot.longest_matrix_run, hot.waits_for_own_loads) in ((1, 1), (2, 1))
    assert hot.lds_bytes_per_8192 == 4 * 2 * INSTRUCTIONS[architecture][1] * (64 if architecture == "gfx942" else 32)
    assert hot.alu_per_8192 == hot.alu < code.whole.alu
    assert code.whole.alu == code.disassembly.count("  v_") - 2
    assert code.disassembly.endswith("s_endpgm\n")


@needs_hiprtc
def test_an_unrolled_kernel_is_taken_from_its_first_matrix_instruction_to_its_last():
    code = product("gfx942", steps=3, unroll=3)
    assert not code.hot_is_loop
    assert code.hot.multiply_adds == 3 * 8192
    assert code.hot.instructions < code.whole.instructions


SMALL = """
extern "C" __global__ void __launch_bounds__(128) k(const unsigned char* a, const short* b, float* y, short n) {
  __shared__ float lds[128];
  float table[256];
  for (int i = 0; i < 256; ++i) table[i] = y[i];
  lds[threadIdx.x] = table[a[threadIdx.x]] + b[threadIdx.x];
  __syncthreads();
  y[threadIdx.x] = lds[n];
}"""


@needs_hiprtc
@pytest.mark.parametrize("architecture", ["gfx90a", "gfx1100"])
def test_scratch_and_narrow_loads_show(architecture):
    code = read(architecture, SMALL)
    assert code.scratch_bytes >= 1024
    assert code.whole.global_loads[1] == code.whole.global_loads[2] == 1


@needs_nvrtc
@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
def test_a_cubins_attributes(architecture):
    code = read(architecture, SMALL)
    assert [(p.offset, p.size) for p in code.parameters] == [(0, 8), (8, 8), (16, 8), (24, 2)]
    assert (code.max_threads, code.scratch_bytes) == (128, 1024)
    assert code.lds_bytes in (512, 512 + 1024)  # From sm_90 on, the system keeps 1 KiB of each block's.
    assert 8 <= code.vector_registers <= 255


def hot_code(*texts):
    return find_hot_code([Instruction(4 * n, text) for n, text in enumerate(texts)], 64, is_matrix_kernel=True)


def test_branches_that_are_not_the_main_loop():
    mfma = "v_mfma_f32_16x16x16_f16 a[0:3]"
    nested = hot_code("s_nop", "s_nop", mfma, "s_cbranch_scc1 65533", mfma, mfma, "s_cbranch_scc1 65529")
    assert nested == (slice(1, 4), True)
    out_of_line = hot_code("s_cbranch_execz 3", mfma, mfma, "s_endpgm", "s_nop", "s_branch 65531")
    assert out_of_line == (slice(1, 3), False)
    two_ways_round = hot_code(mfma, "s_cbranch_scc1 65534", "v_mov_b32", "s_cbranch_scc1 65532", "s_endpgm")
    assert two_ways_round == (slice(0, 4), True)
    two_heads = hot_code("s_nop", "buffer_load_dword", mfma, "s_cbranch_scc1 65534", "v_mov_b32", "s_branch 65531")
    assert two_heads == (slice(1, 6), True)


@pytest.mark.parametrize(
    ("arguments", "waves"),
    [
        (("gfx942", 128, 0, 4), 4),
        (("gfx942", 129, 0, 4), 3),
        (("gfx90a", 64, 40000, 4), 1),
        (("gfx1100", 256, 0, 8), 4),
    ],
)
def test_occupancy(arguments, waves):
    assert code_objects.waves_per_simd(*arguments) == waves


def test_other_binaries_are_refused():
    with pytest.raises(NotSupportedError, match="neither"):
        code_objects.read(b"text", "k")
