"""Each path through the GPU templates gives the reference's result."""

from dataclasses import replace

import pytest

import dnnjit
from dnnjit import data_type, numerical_note
from dnnjit.runtime.sim import simulation
from tests.backends.gpu.convolutions import INT8, Convolution, random_convolution, small_gpu
from tests.support import BFLOAT16, FLOAT, HALF, LAYOUTS, check, handle, main_kernels, output, strides, tensor
from tests.sweeps import sampled, spread

GPUS = ("sim:gfx942", "sim:gfx1100", "sim:sm_90", "sim:gfx1201", "sim:gfx1030", "sim:gfx90a", "sim:gfx908")
LAYER = Convolution((2, 64, 12, 16), 136, (3, 3), 1)
DEPTHWISE = Convolution((4, 24, 14, 14), 24, (3, 3), 1, groups=24)
IMAGE = Convolution((2, 3, 32, 32), 64, (7, 7), 3, 2)

# A name, a convolution, and words from the schedule that it is there to test.
PATHS = {
    "channels last": (LAYER, "tile"),
    "channels first": (replace(LAYER, layout="first"), "3 phases"),
    "prologue": (replace(LAYER, has_prologue=True), "tile"),
    "strided channels first": (replace(LAYER, layout="first", stride=2, has_prologue=True), "3 phases"),
    "three channels": (IMAGE, "7 phases"),
    "three channels first": (replace(IMAGE, layout="first"), "7 phases"),
    "split": (replace(LAYER, split=4), "split K"),
    "data gradient": (replace(LAYER, direction="data", stride=2), "tile"),
    "weight gradient": (Convolution((32, 64, 7, 7), 72, (3, 3), 1, direction="weights", split=3), "split K 3"),
    "run-time sizes": (replace(LAYER, is_dynamic=True), "tile"),
    "more splits than steps": (
        Convolution((2, 16, 4, 4), 16, (3, 3), 1, direction="weights", is_dynamic=True, split=8),
        "split K 8",
    ),
    "depthwise": (DEPTHWISE, "window: 4x8"),
    "depthwise channels first": (replace(DEPTHWISE, layout="first"), "window: 14"),
    "depthwise weights": (replace(DEPTHWISE, direction="weights"), "columns: 3x8"),
    "depthwise weights first": (replace(DEPTHWISE, direction="weights", layout="first"), "rows: 3"),
    "small groups first": (replace(DEPTHWISE, groups=6, layout="first", x=(4, 24, 8, 8)), "window: 4x8"),
}


@pytest.fixture
def gpu(where, pytestconfig):
    chosen = pytestconfig.getoption("--device") or where
    if chosen == "cpu":
        pytest.skip("these are paths of the GPU templates")
    return chosen


@pytest.mark.parametrize(("name", "where"), spread(PATHS, GPUS, among=3))
def test_path(name, gpu):
    convolution, words = PATHS[name]
    g = convolution.graph(small_gpu(gpu))
    check(g, integers=True)
    assert words in main_kernels(g)[0].schedule
    with simulation(reverse=True):
        check(g, seed=1)


@pytest.mark.parametrize(
    ("dtype", "where"),
    [(dtype, where) for where in GPUS for dtype in (BFLOAT16, INT8)] + [(FLOAT, GPUS[0]), (data_type.DOUBLE, GPUS[2])],
)
def test_instruction(dtype, gpu):
    check(Convolution((1, 80, 70), 72, (1,), dtype=dtype).graph(small_gpu(gpu)), integers=True)


@pytest.mark.parametrize(
    ("seed", "where"),
    [pytest.param(seed, GPUS[seed % 7], marks=() if seed < 3 else pytest.mark.slow) for seed in range(300)],
)
def test_random_convolution(seed, gpu):
    check(random_convolution(seed).graph(small_gpu(gpu) if seed % 3 else handle(gpu)), integers=True)


def test_run_time_sizes_with_more_tiles_than_chiplets():
    convolution = Convolution((1, 24, 7, 320), 4, (1, 7), 1, 2, direction="data", is_dynamic=True)
    check(convolution.graph(small_gpu("sim:gfx942")), integers=True)


def test_a_compiler_without_buffer_loads():
    g = LAYER.graph(small_gpu("sim:gfx942", has_buffer_builtins=False))
    check(g, integers=True)
    assert "buffer" not in main_kernels(g)[0].source


def test_a_note_that_is_refused_takes_the_matrix_instruction_with_it():
    convolution = Convolution((1, 32, 40), 32, (1,))
    assert numerical_note.FLUSHES_SUBNORMALS in convolution.graph(handle("sim:gfx90a")).get_numerical_notes()
    g = convolution.graph(handle("sim:gfx90a")).deselect_numeric_notes([numerical_note.FLUSHES_SUBNORMALS])
    check(g)
    assert not g.get_numerical_notes()
    assert "mfma" not in main_kernels(g)[0].source


@pytest.mark.parametrize(("layout", "where"), spread(LAYOUTS, GPUS))
def test_a_map_shares_parameters_between_vectors(layout, gpu):
    g = dnnjit.Graph(io_data_type=HALF, handle=small_gpu(gpu))
    x = tensor(g, (7, 104, 7, 7), layout)
    output(g.relu(g.batchnorm_inference(x, *(tensor(g, (1, 104, 1, 1), dtype=FLOAT) for _ in range(4)))))
    check(g)
    assert not gpu.startswith("sim:") or "4x8" in g.kernels[0].schedule


@pytest.mark.parametrize(("layout", "where"), spread(LAYOUTS, GPUS))
def test_a_change_of_layout_is_wide_on_both_sides(layout, gpu):
    g, dims = dnnjit.Graph(io_data_type=HALF, handle=handle(gpu)), (3, 24, 6, 12)
    output(g.identity(tensor(g, dims, layout)).set_stride(strides(dims, "first" if layout == "last" else "last")))
    check(g)
    assert "8x8" in g.kernels[0].schedule


@pytest.mark.parametrize(("layout", "where"), spread(LAYOUTS, GPUS))
def test_statistics_are_split_to_fill_the_device(layout, gpu):
    g = dnnjit.Graph(io_data_type=HALF, handle=handle(gpu))
    x = tensor(g, (9, 8, 104, 77), layout)
    output(*g.batchnorm(x, *(tensor(g, (1, 8, 1, 1), dtype=FLOAT) for _ in range(2)), epsilon=1e-5))
    check(g)
    assert [kernel.purpose for kernel in g.kernels] == ["main", "finish", "main"]


@pytest.mark.parametrize("where", sampled(GPUS, GPUS[:1]))
def test_an_operand_that_is_all_padding_gives_zeros(gpu):
    """The stride steps over the image's one column."""
    g = dnnjit.Graph(handle=small_gpu(gpu))
    x, dy = g.tensor([17, 32, 2, 1]), g.tensor([17, 64, 2, 2])
    dw = (
        g.conv_wgrad(x, dy, None, (3, 2), pre_padding=(0, 1), post_padding=(3, 1))
        .set_dim([64, 32, 1, 1])
        .set_output(True)
    )
    assert not check(g).outputs[dw].any()
