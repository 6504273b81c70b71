"""What the real compilers make of the kernels."""

import itertools

import pytest

from benchmarks.code_objects import ARCHITECTURES, DIRECTIONS, LAYERS, Case, built, faults, layer_graph, products
from benchmarks.layers import square
from dnnjit.backends.gpu.targets import TARGETS
from dnnjit.toolchain import code_objects
from tests.support import FLOAT, HALF, LAYOUTS, main_kernels, new_graph, output, tensor
from tests.sweeps import slow, spread
from tests.toolchain.toolchains import needs_hiprtc, needs_nvrtc

WINDOW, POINT, FIRST = square(256, 64, 56, 64, 3), square(256, 256, 14, 1024, 1), LAYERS[0]
SHORT = square(256, 64, 56, 64, 1)
SAMPLE = {
    *(Case(architecture, layout, "forward", WINDOW) for architecture, layout in zip(ARCHITECTURES, LAYOUTS[::-1] * 2)),
    Case("gfx1100", "last", "forward", POINT, "bfloat16"),
    *(
        Case("gfx942", layout, "forward", layer)
        for layout, layer in (("first", POINT), ("last", FIRST), ("last", SHORT))
    ),
    *(Case("gfx942", "last", direction, WINDOW) for direction in DIRECTIONS),
}
CASES = [
    case
    for case in itertools.starmap(
        Case, itertools.product(ARCHITECTURES, LAYOUTS, DIRECTIONS, LAYERS, ("float16", "bfloat16"))
    )
    if case.direction == "forward" or (case[:2] == ("gfx942", "last") and case.layer.x[1] >= 64)
]


@needs_hiprtc
@pytest.mark.parametrize(
    "case", [pytest.param(c, marks=() if c in SAMPLE else pytest.mark.slow, id=" ".join(map(str, c))) for c in CASES]
)
def test_resnet_layer(case):
    kernels = products(built(case))
    assert kernels
    assert [fault for _, code in kernels for fault in faults(case, code)] == []


@needs_hiprtc
def test_a_kernel_that_misses_its_target_is_noticed():
    case = Case("gfx942", "first", "forward", WINDOW)
    ((_, code),) = products(built(case))
    assert faults(case._replace(layout="last"), code) == ["narrow loads", "more than two barriers"]


@needs_hiprtc
@pytest.mark.parametrize(("size", "taps", "widest"), [(56, 1, 16), (56, 3, 16), (14, 1, 8)])
def test_channels_first_loads_are_as_wide_as_the_rows_allow(size, taps, widest):
    ((_, code),) = products(built(Case("gfx942", "first", "forward", square(256, 256, size, 256, taps))))
    loads = code.hot.global_loads
    halo = loads.get(2, 0)  # a pixel on each side of a vector
    assert min(loads.keys() - {2}) == widest
    assert halo <= (2 * loads[widest] if taps > 1 else 0)


@needs_hiprtc
@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("layer", [square(251, 32, 7, 40, 1), square(251, 128, 7, 136, 1)], ids=str)
def test_matrix_instructions_run_with_every_lane(architecture, layer):
    """A compiler that sinks one into a masked store gives wrong results, and the simulator cannot see that."""
    g = layer_graph(Case(architecture, "last", "forward", layer))
    g.build()
    ((_, code),) = products(g)
    before, _, after = code.disassembly.rpartition("v_mfma" if "v_mfma" in code.disassembly else "v_wmma")
    assert "exec" in after  # the last tile is ragged
    assert "exec" not in before.rpartition("s_barrier")[2]


def _targets():
    """One of each family is quick. hiprtc 6.3 lacks the newest, and older NVRTCs know nothing after sm_90."""
    families, newest = set(), ("gfx950", "gfx1152", "gfx1153", "gfx1250")
    for name, target in TARGETS.items():
        if name not in newest and (target.vendor == "amd" or name in ("sm_75", "sm_80", "sm_90")):
            marks = [needs_hiprtc if target.vendor == "amd" else needs_nvrtc]
            yield pytest.param(name, marks=marks + [pytest.mark.slow] * (target.family in families and name != "sm_90"))
            families.add(target.family)


@pytest.mark.parametrize("architecture", list(_targets()))
@pytest.mark.parametrize("dtype", [slow("float32"), slow("float16"), "bfloat16"])
def test_every_target_compiles(architecture, dtype):
    g = layer_graph(Case(architecture, "last", "forward", square(1, 32, 8, 32, 3), dtype))
    g.build()
    ((schedule, code),) = products(g)
    family = TARGETS[architecture].family
    has_matrix_cores = family.startswith("cdna") or (family in ("rdna3", "rdna4", "sm_80") and dtype != "float32")
    has_matrix_cores |= (family, dtype) == ("sm_75", "float16")
    assert (", fma" not in schedule) == has_matrix_cores
    assert code.scratch_bytes == 0
    if code.whole:
        assert bool(code.whole.matrix_instructions) == has_matrix_cores


@needs_hiprtc
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("size", [56, 7])
@pytest.mark.parametrize("has_batchnorm", [False, True])
def test_maps_move_16_bytes_a_lane(layout, size, has_batchnorm):
    g = new_graph("gfx942", HALF)
    x = tensor(g, (256, 64, size, size), layout)
    parameters = [tensor(g, (1, 64, 1, 1), dtype=FLOAT) for _ in range(4 * has_batchnorm)]
    output(g.relu(g.batchnorm_inference(x, *parameters) if parameters else g.add(x, g.mul(x, x))))
    g.build()
    (kernel,) = main_kernels(g)
    counts = code_objects.read(kernel.binary, kernel.name).whole
    assert counts.global_stores.keys() == {16}
    assert counts.global_loads[16] >= counts.global_stores[16]
    assert counts.global_loads.keys() <= ({16, 4} if parameters else {16})  # a parameter has 4 bytes


@needs_hiprtc
@pytest.mark.parametrize(
    ("layer", "architecture"), spread([WINDOW, square(251, 256, 14, 1024, 1)], ARCHITECTURES[::-1]), ids=str
)
def test_gathering_statistics_spills_nothing(layer, architecture):
    x, w = layer.x, layer.w
    g = new_graph(architecture, HALF)
    y = output(g.conv_fprop(tensor(g, x, "last"), tensor(g, w, "last"), padding=w[2] // 2))
    output(*g.batchnorm(y, *(tensor(g, (1, w[0], 1, 1), dtype=FLOAT) for _ in range(2))))
    g.build()
    ((schedule, code),) = products(g)
    assert "gathering statistics" in schedule
    assert (code.spills, code.scratch_bytes) == (0, 0)
    assert code.waves_per_simd >= 2
