"""Tilings that only large products would choose give the right result, and their code objects meet their targets."""

import contextlib
import re
import subprocess
import tempfile

import pytest
from hypothesis import strategies as st

import dnnjit
from benchmarks import product_code_objects as layers
from benchmarks import winners
from dnnjit.backends.gpu.products import kernel, ranking, tilings
from dnnjit.compiler import families
from dnnjit.runtime.sim import simulation
from tests import transformer_graphs as graphs
from tests.backends.gpu.convolutions import INT8, INT32, Convolution, small_gpu
from tests.backends.gpu.test_streams import batched, dequantised, launched, linear, normalised
from tests.runtime.helpers import ROOT
from tests.support import BFLOAT16, FLOAT, HALF, check, handle, output
from tests.sweeps import drawn, sampled, slow
from tests.toolchain.toolchains import ROCM7_PYTHON, needs_hiprtc, needs_rocm7


@contextlib.contextmanager
def forced(choose):
    """Every product takes the tiling that `choose` picks from all its candidates."""
    with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory() as folder:
        patch.setenv("DNNJIT_CACHE_DIR", folder)
        patch.setattr(kernel, "ranked", lambda *given: [choose(list(tilings.candidates(*given)))])
        yield


def having(tile, **fields):
    def choose(candidates):
        return next(x for x in candidates if x.tile == tile and all(getattr(x, k) == v for k, v in fields.items()))

    return choose


def product(gpu, dtype, rows, cols, depth, is_along_k=(True, True)):
    wide = {"intermediate_data_type": INT32, "compute_data_type": INT32} if dtype is INT8 else {}
    g = dnnjit.Graph(io_data_type=dtype, handle=gpu, **wide)
    a = g.tensor([rows, depth], None if is_along_k[0] else [1, rows])
    b = g.tensor([depth, cols], [1, depth] if is_along_k[1] else None)
    output(g.add(g.matmul(a, b), g.tensor([1, cols])), dtype=INT32 if wide else FLOAT)
    return g


# A target, a type, which operands lie along K, a tiling, and words of the source that it is there to test.
FORMS = {
    "the largest": ("gfx942", BFLOAT16, (True, True), having((256, 256)), "interleave<"),
    "odd counts of fragments": ("gfx942", HALF, (True, True), having((224, 160), paired=None), "interleave<"),
    "pairs": ("gfx942", BFLOAT16, (True, True), having((224, 128), paired=1), "partner_sums"),
    "pairs along the rows": ("gfx942", HALF, (True, True), having((128, 224), paired=0), "partner_sums"),
    "a side that no load divides": ("gfx942", HALF, (True, True), having((80, 128), is_interleaved=True), "interl"),
    "transposed": ("gfx90a", HALF, (False, False), having((256, 128), is_interleaved=True), "patch_row"),
    "int8": ("gfx942", INT8, (True, True), having((192, 128), is_interleaved=True), "x32_i8"),
    "float32": ("gfx942", FLOAT, (True, True), having((96, 128), is_interleaved=True), "x4f32"),
    "direct loads": ("gfx950", BFLOAT16, (True, True), having((256, 224), stages=2), "buffer_copy(a"),
    "double-rate float16": ("gfx950", HALF, (True, False), having((160, 128), is_interleaved=True), "16x16x32_f16"),
    "double-rate int8": ("gfx950", INT8, (True, True), having((128, 192), stages=2), "16x16x64_i8"),
    "RDNA 3": ("gfx1100", HALF, (True, True), having((128, 256), waves=(2, 4)), "wmma"),
    "RDNA 4": ("gfx1201", BFLOAT16, (True, True), having((256, 96)), "wmma"),
    "shared memory past 48 KiB": ("sm_90", HALF, (True, True), having((256, 128)), "extern __shared__"),
}


@pytest.mark.parametrize("name", sampled(list(FORMS), ["pairs", "direct loads", "double-rate int8"]))
def test_form(name, pytestconfig):
    architecture, dtype, is_along_k, choose, words = FORMS[name]
    device = pytestconfig.getoption("--device") or f"sim:{architecture}"
    if not device.startswith("sim:") and getattr(handle(device).device.target, "name", None) != architecture:
        pytest.skip(f"this is a tiling of {architecture}")
    with forced(choose):
        g = product(small_gpu(device), dtype, 264, 272, 592 if dtype is INT8 else 296, is_along_k)
        check(g, integers=True)
        with simulation(reverse=True):
            check(g, seed=1)
        assert words in g.kernels[-1].source


MAKERS = [linear, normalised, batched, dequantised, graphs.gated, graphs.gated_halves, graphs.rotary]
TARGETS = ["gfx942", "gfx950", "gfx942", "gfx950", "gfx90a", "gfx908", "gfx1100", "gfx1201", "sm_90"]


@drawn(
    2,
    150,
    st.sampled_from(TARGETS),
    st.sampled_from(MAKERS),
    st.tuples(st.integers(17, 300), st.sampled_from([192, 200, 320, 448])),
    st.sampled_from([HALF, BFLOAT16, FLOAT]),
    st.tuples(st.booleans(), st.booleans()),
    st.tuples(st.integers(0, 999), st.sampled_from([1, 1, 2, 3])),
)
def test_random_layers_in_any_tiling(architecture, make, sizes, dtype, flags, picks):
    (is_linear, is_dynamic), (place, splits) = flags, picks
    with forced(lambda found: ranking._with_splits(found[place % len(found)], splits)):
        g = dnnjit.Graph(io_data_type=dtype, handle=small_gpu(f"sim:{architecture}"))
        make(g.set_dynamic_shape_enabled(is_dynamic), *sizes, is_linear=is_linear)
        check(g, integers=make is not normalised)


@drawn(1, 80, st.sampled_from(TARGETS), st.sampled_from(["forward", "data", "weights"]), st.booleans(), st.integers(0))
def test_convolutions_in_any_tiling(architecture, direction, has_prologue, place):
    layer = Convolution((3, 64, 9, 10), 136, (3, 3), 1, direction=direction, has_prologue=has_prologue)
    with forced(lambda found: found[place % len(found)]):
        check(layer.graph(small_gpu(f"sim:{architecture}")), integers=True)


@pytest.mark.parametrize("cols", [slow(384), 424])
def test_bands_reach_every_tile_once(cols):
    with forced(having((32, 32))):
        g = product(handle("sim:gfx942"), HALF, 500, cols, 64)
        check(g, integers=True)
        assert "band" in g.kernels[0].source


@pytest.mark.parametrize("architecture", ["gfx942", slow("gfx950")])
def test_with_64_bit_offsets_rows_past_the_end_need_no_mask(architecture, monkeypatch):
    monkeypatch.setattr(families, "_WIDE", 1)
    with forced(having((128, 64), is_interleaved=True)):
        g = dnnjit.Graph(io_data_type=HALF, handle=small_gpu(f"sim:{architecture}"), is_dynamic_shape_enabled=True)
        linear(g, 150, 256, width=64)
        check(g, integers=True)
        assert re.search(r"a_next\[patch\] = load<Packet>\([^,]*\);", g._plan().recipe.sources[launched(g)[0].source])


@pytest.mark.parametrize("make", [linear, slow(normalised), slow(graphs.projections), slow(graphs.gated)])
def test_run_time_rows_change_to_a_larger_tile_when_they_are_many(make, monkeypatch):
    def small(found):
        return min(found, key=lambda tiling: (tiling.threads != 256, tiling.tile))

    monkeypatch.setattr(ranking, "_MANY_ROWS", (1100, 1200))
    schedules = set()
    with forced(small):
        for rows in (40, 1150):
            g = dnnjit.Graph(io_data_type=HALF, handle=small_gpu("sim:gfx942"), is_dynamic_shape_enabled=True)
            make(g, rows, 192)
            check(g, integers=make is not normalised)
            assert len(launched(g)) == 1 + (make is normalised)
            schedules.add(launched(g)[0].schedule)
    assert len(schedules) == 2


CASES = [
    (name, layer, tokens) for name in ("7B", "8B", "13B", "70B") for layer in layers.LAYERS for tokens in (2048, 8192)
]
# With every tile that reads little enough, a quarter of their rounds is idle.
HEAVY_READERS = [("13B", "attention's output", 2048), ("13B", "narrowing", 2048)]


@needs_hiprtc
@pytest.mark.parametrize(("name", "layer", "tokens"), sampled(CASES, [("8B", "widening", 2048)]))
def test_code_objects_meet_their_targets(name, layer, tokens):
    known = ["too many reads of LDS"] * ((name, layer, tokens) in HEAVY_READERS)
    assert layers.faults(layers.graph("gfx942", name, layer, tokens), "gfx942") == known


@needs_hiprtc
@pytest.mark.parametrize("layer", sampled(layers.LAYERS, ["logits"]))
def test_so_do_those_of_run_time_rows(layer):
    assert layers.faults(layers.graph("gfx942", "70B", layer, 4096, is_dynamic=True), "gfx942") == []


@needs_rocm7
@pytest.mark.parametrize("dtype", ["bfloat16", "int8", slow("float16")])
def test_gfx950_multiplies_at_the_double_rate_from_direct_loads(dtype):
    options = f"--arch gfx950 --model 8B --layer logits --tokens 2048 --dtype {dtype}".split()
    command = [ROCM7_PYTHON, "-m", "benchmarks.product_code_objects", *options]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.slow
def test_the_model_agrees_with_the_winners_that_it_was_not_fitted_on(test_data):
    can_be_made, _, among_eight, _ = winners.shares(winners.halves(test_data / "hipblaslt_gfx942.json")[1])
    assert can_be_made >= 0.85 and among_eight >= 0.7
