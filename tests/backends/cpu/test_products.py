"""Matrix products on the CPU: every schedule, every instruction set, and the memory around the tensors."""

import ctypes
import itertools
import mmap
import re

import numpy as np
import pytest
from hypothesis import strategies as st

import dnnjit
from dnnjit import data_type, numerical_note
from dnnjit.graph.verification import Trial
from tests.backends.cpu.levels import at_every_level
from tests.support import BFLOAT16, FLOAT, HALF, LAYOUTS, check, handle, output, strides, tensor
from tests.sweeps import drawn, sampled, slow

INT8 = data_type.INT8


def convolution(on, direction, x, w, dtype=FLOAT, layout="last", is_dynamic=False, **geometry):
    shapes = dnnjit.Graph()
    y = shapes.conv_fprop(shapes.tensor(x), shapes.tensor(w), **geometry).set_output(True).get_dim()
    g = dnnjit.Graph(io_data_type=dtype, handle=on, is_dynamic_shape_enabled=is_dynamic)
    *operands, dims = {"fprop": (x, w, y), "dgrad": (y, w, x), "wgrad": (x, y, w)}[direction]
    result = getattr(g, f"conv_{direction}")(*(tensor(g, each, layout) for each in operands), **geometry).set_dim(dims)
    result = g.add(result, tensor(g, dims, layout)).set_stride(strides(dims, layout))
    output(result, dtype=data_type.INT32 if dtype is INT8 else dtype)
    return g


def fenced(array, at_end):
    """A copy that touches a page which may be neither read nor written."""
    span = sum((size - 1) * step for size, step in zip(array.shape, array.strides)) + array.itemsize
    usable = -(-span // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, usable + 2 * mmap.PAGESIZE), np.uint8)
    for start in (0, mmap.PAGESIZE + usable):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + start), mmap.PAGESIZE, 0) == 0
    copy = np.ndarray(array.shape, array.dtype, memory, mmap.PAGESIZE + (usable - span) * at_end, array.strides)
    copy[...] = array
    return copy


def check_between_fences(g, **keywords):
    trial = check(g, **keywords)
    for at_end in (False, True):
        pack = {each: fenced(array, at_end) for each, array in trial.pack.items()}
        g.execute(pack)
        for each, array in trial.outputs.items():
            assert pack[each].tobytes() == array.tobytes()


@pytest.mark.parametrize(
    ("processor", "direction", "x", "w", "dtype", "layout", "geometry"),
    at_every_level(
        ("avx512", "fprop", [2, 37, 13, 35], [45, 37, 3, 3], FLOAT, "first", {"padding": 1}),
        ("avx512bf16", "fprop", [2, 3, 29, 31], [70, 3, 7, 7], BFLOAT16, "last", {"padding": 3, "stride": 2}),
        ("avx512vnni", "fprop", [1, 1300, 9, 9], [33, 1300, 1, 1], INT8, "last", {}),
        ("avx2", "dgrad", [2, 18, 11, 19], [20, 18, 3, 3], HALF, "first", {"padding": 1, "stride": 2}),
        ("baseline", "wgrad", [3, 10, 23, 21], [19, 10, 3, 3], INT8, "last", {"padding": 1}),
        ("avx512", "fprop", [2, 21, 15, 18], [21, 1, 3, 3], HALF, "last", {"padding": 1}),
        ("baseline", "fprop", [2, 21, 9, 31], [21, 1, 5, 5], FLOAT, "last", {"padding": 2, "stride": 2}),
        ("avx2", "fprop", [2, 1, 700], [20, 1, 9], FLOAT, "last", {"padding": 4}),
        ("avx2", "fprop", [2, 20, 15, 18], [20, 4, 3, 3], FLOAT, "last", {"padding": 1}),
        ("avx512", "dgrad", [2, 22, 9, 8], [22, 2, 3, 3], HALF, "last", {"padding": 1, "stride": 2}),
    ),
    indirect=["processor"],
)
def test_each_instruction_set_stays_inside_its_tensors(processor, direction, x, w, dtype, layout, geometry):
    check_between_fences(convolution(processor, direction, x, w, dtype, layout, **geometry))


@pytest.mark.parametrize(("total", "first"), [(40, 0), (48, 8), (42, 2), (43, 0)])
def test_small_groups_share_vectors_wherever_their_channels_start(total, first):
    g = dnnjit.Graph(handle=handle("cpu"))
    x = g.slice(tensor(g, [2, total, 6, 9], "last"), [slice(None), slice(first, first + 40), slice(None), slice(None)])
    y = g.conv_fprop(x, tensor(g, [40, 4, 1, 3], "last"), padding=[0, 1])
    output(y.set_stride(strides([2, 40, 6, 9], "last")))
    check_between_fences(g, integers=True)
    if total % 4 == 0:
        assert "= spread<4, 3>(" in g.kernels[-1].source


def uses_dots(g):
    return any("dot products" in kernel.schedule for kernel in g.kernels)


@pytest.mark.parametrize(
    ("processor", "direction", "x", "w", "dtype", "geometry"),
    at_every_level(
        ("avx2", "dgrad", [2, 3, 21, 40], [37, 3, 3, 4], FLOAT, {"padding": 1, "stride": [2, 1]}),
        ("baseline", "fprop", [2, 38, 9, 23], [2, 19, 3, 3], HALF, {"padding": 2, "dilation": 2, "is_dynamic": True}),
    ),
    indirect=["processor"],
)
def test_a_few_channels_come_from_dot_products(processor, direction, x, w, dtype, geometry):
    g = convolution(processor, direction, x, w, dtype, **geometry)
    check_between_fences(g, integers=True)
    assert uses_dots(g)


def test_dot_products_take_views_and_feed_statistics():
    g = dnnjit.Graph(handle=handle("cpu"))
    x = g.slice(tensor(g, [2, 50, 12, 30], "last"), [slice(None), slice(3, 43), slice(11, 0, -2), slice(None)])
    y = g.conv_fprop(x, tensor(g, [3, 40, 3, 3], "last"), pre_padding=[0, 2], post_padding=[1, 0])
    output(*g.batchnorm(y, tensor(g, [1, 3, 1, 1]), tensor(g, [1, 3, 1, 1])))
    check_between_fences(g)
    assert uses_dots(g)


@pytest.mark.parametrize(
    ("processor", "depth"), at_every_level(("avx2", 1152), ("avx512vnni", 4608)), indirect=["processor"]
)
def test_int8_sums_are_exact_beyond_what_a_float_holds(processor, depth):
    g = dnnjit.Graph(io_data_type=INT8, handle=processor)
    x, w = tensor(g, [1, depth, 4, 4], "last"), tensor(g, [32, depth, 1, 1], "last")
    y = output(g.conv_fprop(x, w), dtype=data_type.INT32)
    trial = check(g, given={each: np.full(each.get_dim(), -127) for each in (x, w)})
    np.testing.assert_array_equal(trial.outputs[y], 127 * 127 * depth)


@pytest.mark.parametrize(("layout", "is_exhaustive"), [("last", False), slow("last", True), slow("first", True)])
def test_every_ranked_schedule_is_right(layout, is_exhaustive):
    """Otherwise it is the best of each algorithm."""

    def graph():
        return convolution(handle("cpu"), "fprop", [2, 40, 11, 14], [72, 40, 3, 3], layout=layout, padding=1)

    tile = next(knob for knob in graph().get_knobs_for_engine(0) if knob.type.name == "TILE")
    schedules, algorithms = set(), set()
    for rank in range(tile.max_value + 1):
        g = graph()
        g.create_execution_plan(0, {tile.type: rank})
        algorithm = "".join(re.findall(r"Winograd F\(\w+", g.explain()))
        if algorithm in algorithms and not is_exhaustive:
            continue
        algorithms.add(algorithm)
        check(g)
        schedules |= {kernel.schedule.partition(", tasks")[0] for kernel in g.kernels if kernel.purpose == "main"}
    assert {"Winograd F(2x2, 3x3)", "Winograd F(4x4, 3x3)"} < schedules


@st.composite
def problems(draw):
    rank, groups = draw(st.sampled_from([1, 2, 2, 2, 3])), draw(st.sampled_from([1, 1, 1, 2, 19]))
    taps, stride = draw(st.sampled_from([1, 2, 3, 3, 3, 5])), draw(st.sampled_from([1, 1, 1, 2, 3]))
    channels, filters = (draw(st.sampled_from([1, 3, 8] if groups > 2 else [1, 3, 16, 30, 64, 75, 130])) for _ in "ck")
    sizes = [draw(st.integers(taps, (300, 36, 8)[rank - 1])) for _ in range(rank)]
    return {
        "direction": draw(st.sampled_from(["fprop", "dgrad", "wgrad"])),
        "x": [draw(st.integers(1, 3)), groups * channels, *sizes],
        "w": [groups * filters, channels, *[taps] * rank],
        "dtype": draw(st.sampled_from([FLOAT, FLOAT, HALF, BFLOAT16, INT8, data_type.DOUBLE])),
        "layout": draw(st.sampled_from(LAYOUTS)),
        "is_dynamic": draw(st.booleans()),
        "padding": draw(st.integers(0, taps // 2 + 1)),
        "stride": stride,
    }


@drawn(5, 300, problems())
def test_random_convolutions_of_several_tiles(problem):
    check_between_fences(convolution(handle("cpu"), **problem))


@drawn(
    3,
    120,
    problems(),
    st.integers(1, 9),
    st.sampled_from([8, 16, 21, 64, 100]),
    st.sampled_from([FLOAT, HALF, BFLOAT16]),
)
def test_random_convolutions_into_a_few_channels(problem, few, many, dtype):
    (batch, total, *sizes), (_, each, *taps) = problem["x"], problem["w"]
    groups, is_forward = min(total // each, 2), problem["direction"] == "fprop"
    channels, filters = (many, few) if is_forward else (few, many)
    problem |= {"x": [batch, groups * channels, *sizes], "w": [groups * filters, channels, *taps]}
    problem |= {"direction": "fprop" if is_forward else "dgrad", "dtype": dtype, "layout": "last"}
    check_between_fences(convolution(handle("cpu"), **problem), integers=True)


def test_winograd_is_declared_and_can_be_deselected():
    def graph():
        return convolution(handle("cpu"), "fprop", [2, 64, 20, 20], [64, 64, 3, 3], padding=1)

    default, direct = graph(), graph().deselect_numeric_notes([numerical_note.WINOGRAD])
    check(default)
    assert numerical_note.WINOGRAD in default.get_numerical_notes()
    trial = check(direct, integers=True)
    assert numerical_note.WINOGRAD not in direct.get_numerical_notes()
    for each, array in trial.outputs.items():
        np.testing.assert_array_equal(array, trial.expected[each].value)


def test_winograd_keeps_its_stated_bound_when_magnitudes_differ():
    channels, g = 48, dnnjit.Graph(handle=handle("cpu"))
    x, w = tensor(g, [2, channels, 24, 24], "last"), tensor(g, [64, channels, 3, 3], "last")
    y = output(g.conv_fprop(x, w, padding=1))
    rng = np.random.default_rng(0)
    trial = Trial(g, given={x: rng.standard_normal(x.get_dim()) * 10.0 ** rng.integers(-6, 4, x.get_dim())})
    g.execute(trial.pack)
    assert numerical_note.WINOGRAD in g.get_numerical_notes()
    largest = np.abs(trial.inputs[w]).max((2, 3)) @ np.abs(trial.inputs[x]).max((0, 2, 3))
    error = np.abs(trial.outputs[y] - trial.expected[y].value).max((0, 2, 3))
    assert (error <= 564 * (channels + 16) * 2.0**-24 * largest).all()
    assert (error <= 64 * 2.0**-24 * largest).all()  # roundings are independent, so the worst case is far off


@pytest.mark.parametrize("layout", LAYOUTS)
def test_winograd_keeps_what_is_not_finite_to_the_results_that_it_belongs_to(layout):
    g = dnnjit.Graph(handle=handle("cpu"))
    x, w = tensor(g, [2, 70, 22, 37], layout), tensor(g, [45, 70, 3, 3], layout)
    y = output(g.conv_fprop(x, w, padding=1))
    assert numerical_note.WINOGRAD in g.get_numerical_notes()
    for spoilt, place, number in [
        (x, (0, 3, 10, 10), np.inf),
        (x, (1, 69, 21, 36), np.nan),
        (x, (1, 0, 0, 28), -np.inf),
        (w, (44, 65, 1, 1), np.inf),
        (x, (0, 5, 7, 7), 3e38),
    ]:
        data = {each: np.random.default_rng(0).choice([-1, -0.5, 0.5, 1], each.get_dim()) for each in (x, w)}
        data[spoilt][place] = number
        trial = Trial(g, given=data)
        g.execute(trial.pack)
        padded = np.pad(data[x], [(0, 0), (0, 0), (1, 1), (1, 1)])
        windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (2, 3))
        expected = np.einsum("nchwrs,kcrs->nkhw", windows, data[w], optimize=True)
        if np.isfinite(number):  # Beside so large a number, Winograd's error covers the rest of its tile.
            assert np.isfinite(trial.outputs[y]).all()
        else:
            np.testing.assert_allclose(trial.outputs[y], expected, atol=1e-3)


def test_few_rows_pack_weights_that_vary_in_their_tasks():
    def purposes(g):
        return [step.purpose for step in g._plan().recipe.steps]

    g = convolution(handle("cpu"), "fprop", [1, 96, 5, 5], [200, 96, 3, 3], padding=1)
    key = g.key()
    assert "prepare" in purposes(g)
    saved = dnnjit.Graph.from_json(g.set_weights_vary(True).to_json(), handle("cpu"))
    assert "prepare" not in purposes(g) + purposes(saved) and saved.key() == key
    check_between_fences(g, integers=True)


@pytest.mark.parametrize("processor", ["avx512vnni"], indirect=True)
@pytest.mark.parametrize(
    ("direction", "layout", "channels", "keywords"),
    sampled(
        list(
            itertools.product(
                ["fprop", "dgrad", "wgrad"], ["first", "last"], [3, 37, 64, 700], [{}, {"is_dynamic": True}]
            )
        ),
        [("fprop", "first", 37, {})],
    ),
)
def test_vnni_makes_up_for_its_unsigned_side(processor, direction, layout, channels, keywords):
    g = convolution(
        processor, direction, [2, channels, 9, 11], [70, channels, 3, 3], INT8, layout, padding=1, **keywords
    )
    check_between_fences(g, integers=True)
    assert any("registers of INT8" in kernel.schedule for kernel in g.kernels)
