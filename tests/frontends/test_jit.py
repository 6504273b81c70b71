"""@dnnjit.jit and dnnjit.ops."""

import inspect
import sys
import types

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_array_equal

import dnnjit
from dnnjit import ops
from dnnjit.frontends.shared.callers import allocator, leader
from dnnjit.operations import Operations

rng = np.random.default_rng(0)


def small(*shape, dtype=np.float32, most=4):
    return rng.integers(-most, most + 1, shape).astype(dtype)


def convolved(x, w):
    padded = np.pad(x.astype(np.float64), [(0, 0), (0, 0), (1, 1), (1, 1)])
    return np.einsum("nchwrs,kcrs->nkhw", sliding_window_view(padded, (3, 3), (2, 3)), w.astype(np.float64))


def block(x, w, b, skip):
    return ops.relu(ops.conv_fprop(x, w, padding=1) + b + skip)


def block_arguments(batch=2, side=6):
    return small(batch, 4, side, side), small(8, 4, 3, 3), small(8, 1, 1), small(batch, 8, side, side)


def expected_block(x, w, b, skip):
    return np.maximum(convolved(x, w) + b + skip, 0).astype(np.float32)


@pytest.mark.devices("cpu", "sim:gfx942")
def test_a_block_is_one_kernel(device):
    function, arguments = dnnjit.jit(block, device=device), block_arguments()
    assert_array_equal(function(*arguments), expected_block(*arguments), strict=True)
    assert [kernel.purpose for kernel in function.graph(*arguments).kernels].count("main") == 1


def test_the_first_shape_is_static_and_later_ones_share_kernels():
    function, sources = dnnjit.jit(block), []
    for batch, side in [(2, 6), (3, 7), (5, 9), (2, 12), (2, 6)]:
        arguments = block_arguments(batch, side)
        assert_array_equal(function(*arguments), expected_block(*arguments))
        sources.append([kernel.source for kernel in function.graph(*arguments).kernels])
    assert sources[0] == sources[4] != sources[1] == sources[2] == sources[3]


def test_the_function_is_traced_once_for_each_kind_of_arguments():
    traces = []

    @dnnjit.jit
    def scaled(x, factor):
        traces.append(factor)
        return x * factor

    x = small(3, 5)
    for factor in (2.0, 2.0, np.float32(3), np.float32(5), 0.0, -0.0):
        assert scaled(x, factor).tobytes() == (x * factor).tobytes()
    assert len(traces) == 4  # a NumPy float is passed by value


def test_operators_follow_numpy():
    def function(a, b):
        chosen = ((a > b) & ~(a == 2)) | (b <= 1) & (a != b)
        return (
            2 - a * b + -a / 4,
            abs(a) ** 2,
            chosen,
            a @ a.T,
            8 / (b * 0 + 2),
            (a - b).max(0),
            a.sum(-1, keepdims=True),
        )

    a, b = small(3, 5), small(5)
    for actual, expected in zip(dnnjit.jit(function)(a, b), function(a, b), strict=True):
        assert_array_equal(actual, expected, strict=True)


@settings(max_examples=8)
@given(st.data())
def test_indexing_follows_numpy(data):
    x = np.arange(60, dtype=np.float32).reshape(3, 4, 5)
    index = data.draw(arrays.basic_indices(x.shape, min_dims=1, allow_newaxis=True).filter(lambda at: x[at].size))
    assert_array_equal(dnnjit.jit(lambda x: x[index])(x), x[index], strict=True)


@pytest.mark.parametrize(
    ("function", "types", "result"),
    [
        (lambda a, b: a + b * 0.5, (np.float16, np.float16), np.float16),
        (lambda a, b: a + b, (np.float16, np.float32), np.float32),
        (lambda a, b: a / 2 + b, (np.int32, np.int32), np.float32),
        (lambda a, b: a * 3 - b, (np.int8, np.int64), np.int64),
        (lambda a, b: (a * b).astype(np.float64) + 2.0**-40, (np.float32, np.int8), np.float64),
    ],
)
def test_results_have_the_promoted_type(function, types, result):
    a, b = (small(7, dtype=dtype) for dtype in types)
    assert_array_equal(dnnjit.jit(function)(a, b), function(a, b).astype(result), strict=True)


def test_a_convolutions_operand_is_rounded_as_in_eager_code():
    """The scale is float32, so the batchnorm's result is float16 only because its input is."""
    x, w, scale = (
        small(1, 4, 5, 5, dtype=np.float16, most=2000),
        small(4, 4, 3, 3, dtype=np.float16, most=1),
        small(1, 4, 1, 1),
    )

    @dnnjit.jit
    def function(x, w, scale):
        return ops.conv_fprop(ops.batchnorm_inference(x, 0, 1, scale, 1), w, padding=1).astype(np.float32)

    rounded = (x * scale + 1).astype(np.float16)
    assert (rounded != x * scale + 1).any()
    assert_array_equal(function(x, w, scale), convolved(rounded, w).astype(np.float32), strict=True)


def test_structures_captured_arrays_methods_and_nesting():
    offset, double = small(2, 3), dnnjit.jit(lambda x: x * 2)

    class Model:
        @dnnjit.jit
        def run(self, parts, *, named):
            return {"joined": ops.concatenate([double(parts[0]), offset + parts[1]], 0), "same": (named["x"], None)}

    a, b, model = small(2, 3), small(2, 3), Model()
    for _ in range(2):
        result = model.run([a, b], named={"x": a})
        assert_array_equal(result["joined"], np.concatenate([a * 2, offset + b]))
        assert_array_equal(result["same"][0], a)
        assert result["same"][1] is None
        offset += 1


def test_ops_has_every_operation_and_each_runs_on_arrays():
    operations = {name for name, _ in inspect.getmembers(Operations, callable) if name[0] != "_"}
    assert {"conv_fprop", "max", "hardswish"} <= operations == set(dir(ops))
    x = small(2, 3, 4, 4).transpose(0, 3, 1, 2)
    assert_array_equal(y := ops.relu(x, upper_clip=2), x.clip(0, 2))
    assert y.strides == x.strides
    assert_array_equal(ops.neg(np.array(3, np.float32)), [-3])


def test_torch_tensors_give_torch_tensors():
    torch = pytest.importorskip("torch", reason="needs PyTorch")
    arguments = block_arguments()
    x, w, b, skip = map(torch.from_numpy, arguments)
    function, w = dnnjit.jit(block), torch.nn.Parameter(w)
    with torch.no_grad():
        assert torch.equal(function(x, w, b, skip), torch.from_numpy(expected_block(*arguments)))
        assert torch.equal(y := ops.relu(x.bfloat16()), x.bfloat16().relu()) and y.dtype is torch.bfloat16
    assert function(x, w, b, skip).requires_grad


def test_cupy_arrays_choose_their_device_stream_and_allocator(monkeypatch):
    """With a stand-in for CuPy, which needs a GPU."""

    class Device:
        id, depth = 1, 0

        def __enter__(self):
            Device.depth += 1

        def __exit__(self, *_):
            Device.depth -= 1

    class Array:
        device = Device()

        def __init__(self, *made):
            self.made, self.depth = made, Device.depth

    stream = types.SimpleNamespace
    cuda = stream(runtime=stream(is_hip=True), get_current_stream=lambda: stream(ptr=77 * Device.depth))
    monkeypatch.setitem(sys.modules, "cupy", stream(ndarray=Array, cuda=cuda, empty=lambda n, _: stream(data=n)))
    x = Array()
    assert leader([small(2), x]) == (x, "hip:1", 77)
    y = allocator(dnnjit.Graph().tensor([2, 3], [1, 2], np.float16), x)()
    assert (y.made, y.depth) == (([2, 3], np.float16, 6, [2, 4]), 1)


@pytest.mark.parametrize(("asked", "used"), [(None, "hip:1"), ("hip", "hip:1"), ("hip:0", "hip:0")])
def test_each_call_runs_on_the_arrays_card_and_current_stream(monkeypatch, asked, used):
    places, streams = [], iter([5, 6])
    monkeypatch.setattr("dnnjit.frontends.jit.function.leader", lambda given: (given[0], "hip:1", next(streams)))
    monkeypatch.setattr(
        "dnnjit.frontends.jit.function.shared_handle", lambda *place: places.append(place) or dnnjit.create_handle()
    )
    function, x = dnnjit.jit(lambda x: x * 2, device=asked), small(2, 3)
    assert_array_equal(function(x), function(x))
    assert places == [(used, 5), (used, 6)]


class Metres(np.ndarray):
    def __array_ufunc__(self, *_, **__):
        return NotImplemented


@pytest.mark.parametrize("dress", [lambda x: np.ma.masked_less(x, 0), lambda x: x.view(Metres)])
def test_an_array_that_means_more_than_its_numbers_is_refused(dress):
    x, y, double = small(2, 3), small(2, 3), dnnjit.jit(lambda x: x * 2)
    assert_array_equal(double(x.view(np.memmap)), 2 * x)
    g, odd = double.graph(x), dress(x)
    source, *_, result = g._resolved().tensors
    g.execute({source: x, result: y})  # the layout is now known, which opens the quick path
    for use in (
        lambda: double(odd),
        lambda: ops.relu(odd),
        lambda: dnnjit.jit(lambda x: x + odd)(x),
        lambda: g.tensor_like(odd),
        lambda: g.execute({source: odd, result: y}),
        lambda: g.execute({source: x, result: dress(y)}),
        lambda: g.bind({source: odd}),
    ):
        with pytest.raises(dnnjit.GraphError, match="arithmetic of its own"):
            use()


@pytest.mark.filterwarnings("ignore")
def test_a_matrix_and_torchs_masked_tensor_are_refused():
    with pytest.raises(dnnjit.GraphError, match="element by element"):
        dnnjit.jit(lambda x: x * x)(np.asmatrix(small(2, 2)))
    torch = pytest.importorskip("torch", reason="torch is not installed")
    x = torch.ones(2)
    assert dnnjit.Graph().tensor_like(torch.nn.Parameter(x)).get_dim() == [2]
    with pytest.raises(dnnjit.GraphError, match="arithmetic of its own"):
        ops.relu(torch.masked.masked_tensor(x, x > 0))


def test_astype_rounds_unless_it_is_asked_to_truncate():
    @dnnjit.jit
    def convert(x, big):
        truncated = (x.astype(dtype, truncate=True) for dtype in ("int32", "float16", "bool"))
        return x.astype("int32"), *truncated, big.astype("int64", truncate=True)

    x, big = np.float32([2.7, -2.7, 2.5, 3.5, -0.5, 0.99, -3, 2**14]), np.float64([2**40 + 0.75, -(2**40) - 0.75])
    expected = np.rint(x).astype(np.int32), x.astype(np.int32), x.astype(np.float16), x != 0, big.astype(np.int64)
    for result, right in zip(convert(x, big), expected, strict=True):
        assert_array_equal(result, right, strict=True)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x if x > 0 else -x, "cannot branch"),
        (lambda x: np.asarray(x), "use dnnjit.ops"),
        (lambda x: x & x, "results of comparisons"),
        (lambda x: x[[0, 1]], "an index takes"),
        (lambda x: x + x.T, r"\[2, 3\] and .* \[3, 2\] do not broadcast"),
        (lambda x: x.sum(2), r"does not have the axes \[2\]"),
        (lambda x: 3, "returns no array"),
    ],
)
def test_what_cannot_be_traced_is_explained(function, message):
    with pytest.raises(dnnjit.GraphError, match=message):
        dnnjit.jit(function)(small(2, 3))


def test_a_value_cannot_outlive_its_function():
    leaked = []
    dnnjit.jit(lambda x: leaked.append(x) or x * 2)(small(2, 3))
    with pytest.raises(dnnjit.GraphError, match="after the function had returned"):
        leaked[0] + 1
