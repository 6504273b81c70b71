"""The simulator's matrix instructions, against lane maps that it does not share."""

import json
import re

import ml_dtypes
import numpy as np
import pytest

from dnnjit import DeviceError
from dnnjit.cache import binary_for
from dnnjit.runtime.devices.offline import OfflineDevice
from dnnjit.runtime.devices.sim import SimDevice
from dnnjit.toolchain import code_objects
from tests.runtime.devices.kernels import launch
from tests.toolchain.toolchains import needs_hiprtc

TYPES = {"f16": np.float16, "bf16": ml_dtypes.bfloat16, "f32": np.float32, "i8": np.int8, "iu8": np.int8}
VECTOR = "template <class T, int n> using V __attribute__((vector_size(n * sizeof(T)))) = T;\n"


def element_of(instruction):
    return re.search(r"(bf16|f16|f32|iu?8)(_1k)?$", instruction)[1]


def builtin_of(architecture, instruction):
    name = instruction.removeprefix("v_")
    if name.startswith("wmma"):
        return name + ("_w32_gfx12" if architecture == "gfx1201" else "_w32")
    if architecture == "gfx942" and not name.endswith(
        "i8"
    ):  # Its instructions were renamed, and the builtins were not.
        return re.sub(r"_(b?f\d+)$", r"\1", name).replace("bf16", "bf16_1k")
    return name


def kernel_for(architecture, instruction, table):
    element, count = element_of(instruction), len(table["A"][0])
    operand = {"f16": f"V<_Float16, {count}>", "bf16": f"V<short, {count}>", "f32": "float"}.get(element)
    operand = operand or {"i8": "int" if count == 4 else "long", "iu8": f"V<int, {count // 4}>"}[element]
    arguments = "a[l], b[l], d[l]" + (", 0, 0, 0" if "mfma" in instruction else "")
    return f"""
    extern "C" __global__ void {instruction}({operand}* a, {operand}* b,
                                             V<{"int" if "8" in element else "float"}, {len(table["D"][0])}>* d) {{
      int l = threadIdx.x;
      d[l] = __builtin_amdgcn_{builtin_of(architecture, instruction)}(
          {"true, a[l], true, b[l], d[l], false" if element == "iu8" else arguments});
    }}"""


def spread(matrix, places, dtype):
    rows, columns = np.moveaxis(np.array(places), -1, 0)
    return np.ascontiguousarray(matrix[rows, columns].astype(dtype))


def check_product(device, source, name, table, element):
    random = np.random.default_rng(0)
    m, n, k = table["m"], table["n"], table["k"]
    a, b, c = (random.integers(-100, 100, shape) for shape in [(m, k), (k, n), (m, n)])
    d = spread(c, table["D"], np.int32 if "8" in element else np.float32)
    operands = spread(a, table["A"], TYPES[element]), spread(b, table["B"], TYPES[element])
    launch(device, source, *operands, d, name=name, block=len(d))
    np.testing.assert_array_equal(d, spread(a @ b + c, table["D"], d.dtype), name)


@pytest.fixture(params=[("gfx90a", 8), ("gfx942", 8), ("gfx1100", 3), ("gfx1201", 3)], ids=lambda pair: pair[0])
def instructions(request, test_data):
    """An architecture, the tables of its instructions with 32-bit results, and a source with a kernel for each."""
    architecture, count = request.param
    tables = json.loads((test_data / "matrix_layouts.json").read_text())[architecture]
    tables = {name: table for name, table in tables.items() if name.split("_")[2] in ("f32", "i32")}
    assert len(tables) == count
    return architecture, tables, VECTOR + "".join(kernel_for(architecture, *item) for item in tables.items())


def test_lane_maps_match_amds_calculator(instructions):
    architecture, tables, source = instructions
    for name, table in tables.items():
        check_product(SimDevice(architecture), source, name, table, element_of(name))


@needs_hiprtc
def test_each_builtin_is_the_instruction_that_its_table_describes(instructions):
    architecture, tables, source = instructions
    binary = binary_for(OfflineDevice(architecture).compiler, source)
    for name, table in tables.items():
        code = code_objects.read(binary, name)
        assert f" {name} " in code.disassembly
        assert code.whole.multiply_adds == table["m"] * table["n"] * table["k"]


MMA = """
extern "C" __global__ void {0}(const unsigned* a, const unsigned* b, {1}* d) {{
  a += 4 * threadIdx.x, b += 2 * threadIdx.x, d += 4 * threadIdx.x;
  asm volatile("mma.sync.aligned.{2} "
               "{{%0,%1,%2,%3}}, {{%4,%5,%6,%7}}, {{%8,%9}}, {{%0,%1,%2,%3}};"
               : "+{3}"(d[0]), "+{3}"(d[1]), "+{3}"(d[2]), "+{3}"(d[3])
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}}"""
MMA_SOURCE = (
    MMA.format("f16", "float", "m16n8k16.row.col.f32.f16.f16.f32", "f")
    + MMA.format("bf16", "float", "m16n8k16.row.col.f32.bf16.bf16.f32", "f")
    + MMA.format("i8", "int", "m16n8k32.row.col.s32.s8.s8.s32", "r")
)


@pytest.mark.parametrize("element", ["f16", "bf16", "i8"])
def test_mma_sync_follows_the_ptx_manual(element):
    lanes = [divmod(lane, 4) for lane in range(32)]
    if element == "i8":
        a = [[(g + 8 * (4 <= i < 8 or i >= 12), 4 * t + i % 4 + 16 * (i >= 8)) for i in range(16)] for g, t in lanes]
        b = [[(4 * t + i % 4 + 16 * (i >= 4), g) for i in range(8)] for g, t in lanes]
    else:
        a = [[(g + 8 * (i in (2, 3, 6, 7)), 2 * t + i % 2 + 8 * (i >= 4)) for i in range(8)] for g, t in lanes]
        b = [[(2 * t + i % 2 + 8 * (i >= 2), g) for i in range(4)] for g, t in lanes]
    d = [[(g + 8 * (i >= 2), 2 * t + i % 2) for i in range(4)] for g, t in lanes]
    table = {"m": 16, "n": 8, "k": 32 if element == "i8" else 16, "A": a, "B": b, "D": d}
    check_product(SimDevice("sm_90"), MMA_SOURCE, element, table, element)


HALF_MFMA = f"""{VECTOR}
extern "C" __global__ void k(V<_Float16, 4>* a, V<_Float16, 4>* b, V<float, 4>* d, int lanes) {{
  int l = threadIdx.x;
  if (l < lanes) d[l] = __builtin_amdgcn_mfma_f32_16x16x16f16(a[l], b[l], d[l], 0, 0, 0);
}}"""


@pytest.mark.parametrize(
    ("architecture", "value", "expected"),
    [("gfx90a", 2**-20, 0), ("gfx90a", -(2**-14), -(2**-10)), ("gfx942", 2**-20, 2**-16), ("gfx942", -np.inf, -np.inf)],
)
def test_only_gfx90a_flushes_subnormal_inputs(architecture, value, expected):
    a, b, d = np.full(256, value, np.float16), np.ones(256, np.float16), np.zeros(256, np.float32)
    launch(SimDevice(architecture), HALF_MFMA, a, b, d, np.int32(64))
    assert (d == expected).all()


def test_a_matrix_instruction_needs_the_whole_wave():
    a, d = np.ones(256, np.float16), np.zeros(256, np.float32)
    with pytest.raises(DeviceError, match="lane 60 takes no part"):
        launch(SimDevice("gfx942"), HALF_MFMA, a, a, d, np.int32(60))


def test_rdna3_needs_its_operands_in_both_halves():
    name = "v_wmma_f32_16x16x16_f16"
    source = VECTOR + kernel_for("gfx1100", name, {"A": [range(16)], "D": [range(8)]})
    a, d = np.ones((32, 16), np.float16), np.zeros((32, 8), np.float32)
    a[19, 5] = 2
    with pytest.raises(DeviceError, match="lanes 3 and 19"):
        launch(SimDevice("gfx1100"), source, a, a, d, name=name, block=32)
