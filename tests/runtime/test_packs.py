"""What a variant pack may hold, on the host."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import dnnjit
from dnnjit import data_type
from dnnjit.compiler.memory import lay_out
from dnnjit.compiler.recipe import Argument, Step
from dnnjit.runtime import arrays
from tests.runtime.helpers import (
    DIMS,
    add_relu,
    compiles,
    integers,
    nans,
    new_graph,
    run_two_products,
    two_products,
    two_products_of,
)

A, B = integers(*DIMS), integers(*DIMS, seed=1)
Y = np.maximum(A + B, 0)


class Exported:
    """Offers only DLPack."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


class OldExported(Exported):
    def __init__(self, array):
        super().__init__(array)
        self.__dlpack__ = lambda stream=None: array.__dlpack__()


def as_torch(array):
    return pytest.importorskip("torch").from_numpy(array).requires_grad_()


def read_only(array):
    return np.broadcast_to(array, array.shape)


@pytest.mark.parametrize(
    "kind",
    [np.asarray, np.ravel, Exported, OldExported, as_torch, lambda x: x.ctypes.data, lambda x: x.ravel().view("u1")],
)
def test_kinds_of_value(kind):
    g = add_relu()
    for a, b in ((A, B), (B, B)):  # the second time takes the quick path
        g.execute({"a": kind(a), "b": kind(b), "y": kind(y := nans(*DIMS))})
        assert_array_equal(y, np.maximum(a + b, 0))


def test_keys_are_tensors_uids_or_names():
    g = add_relu()
    unused = g.tensor([3])
    g.execute(
        {
            g.find_tensor("a"): A,
            np.int64(g.find_tensor("b").get_uid()): read_only(B),
            "y": (y := nans(*DIMS)),
            unused: A,
        }
    )
    assert_array_equal(y, Y)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"a": A.astype("f8")}, "'a' is FLOAT, but its array is DOUBLE"),
        ({"a": A.view("i4")}, "'a' is FLOAT, but its array is INT32"),
        ({"a": A.astype(">f4")}, "not one of dnnjit's data types"),
        ({"a": A[:1]}, r"dimensions \[2, 8, 4, 4\], but its array has \[1, 8, 4, 4\]"),
        ({"a": A.reshape(16, 16)}, r"but its array has \[16, 16\]"),
        ({"a": A.swapaxes(2, 3)}, r"strides \[128, 16, 4, 1\], but its array has \[128, 16, 1, 4\]"),
        ({"a": A[::-1]}, r"its array has \[-128"),
        ({"a": A.ravel()[1:]}, "needs 1,024 bytes, but its flat array has 1,020"),
        ({"a": np.zeros(512, "f4")[::2]}, "must be contiguous"),
        ({"a": A.tolist()}, "a list is not an array"),
        ({"a": None}, "a NoneType is not an array"),
        ({"a": 0}, "no address"),
        ({"a": 3}, "no address"),
        ({"a": 1.5}, "a float is not an array"),
        ({"y": read_only(nans(*DIMS))}, "read-only"),
        ({"y": Exported(read_only(nans(*DIMS)))}, "read-only|exported"),
        ({"sum": nans(*DIMS)}, "set_output"),
        ({"z": A}, "the name 'z'"),
        ({1234: A}, "the uid 1234"),
        ({1: A}, "'a' is given twice"),
        ({add_relu().find_tensor("a"): A}, "not of this graph"),
    ],
)
def test_a_bad_pack_is_named_and_writes_nothing(change, message):
    g, y = add_relu(), nans(*DIMS)
    g.execute({"a": A, "b": B, "y": nans(*DIMS)})
    with pytest.raises(dnnjit.GraphError, match=message):
        g.execute({"a": A, "b": B, "y": y} | change)
    assert np.isnan(y).all()
    g.execute({"a": A, "b": B, "y": y})
    assert_array_equal(y, Y)


@pytest.mark.parametrize("kind", [as_torch, lambda x: dnnjit.Buffer.like(x, dnnjit.create_handle("cpu"))])
def test_a_good_array_does_not_vouch_for_the_next_of_its_kind(kind):
    g = add_relu()
    for bad, message in ((A.astype("f8"), "DOUBLE"), (A[:1], "dimensions"), (A.swapaxes(2, 3), "strides")):
        g.execute({"a": kind(A), "b": B, "y": nans(*DIMS)})
        with pytest.raises(dnnjit.GraphError, match=message):
            g.execute({"a": kind(bad), "b": B, "y": nans(*DIMS)})


def test_an_incomplete_pack_never_uses_an_earlier_ones_arrays():
    g = add_relu()
    g.execute({"a": A, "b": B, "y": nans(*DIMS)})
    with pytest.raises(dnnjit.GraphError, match="lacks tensor 'b', tensor 'y'"):
        g.execute({"a": A})
    with pytest.raises(dnnjit.GraphError, match="not a list"):
        g.execute([A, B])
    g.find_tensor("b").set_name("a")
    with pytest.raises(dnnjit.GraphError, match="several tensors"):
        g.execute({"a": A})


def test_an_array_on_a_gpu_or_nowhere_is_refused():
    class OnGpu:
        def __init__(self):
            self.__cuda_array_interface__ = {"shape": DIMS, "typestr": "<f4", "data": (2**40, False), "version": 3}

    assert new_graph().tensor_like(OnGpu()).get_stride() == [128, 16, 4, 1]
    for array, place in (
        (OnGpu(), "on a GPU"),
        (pytest.importorskip("torch").empty(DIMS, device="meta"), "without memory"),
    ):
        with pytest.raises(dnnjit.GraphError, match=f"{place}.* runs on cpu"):
            add_relu().execute({"a": array, "b": B, "y": nans(*DIMS)})


def test_the_stride_of_a_single_element_never_matters():
    g = add_relu(dims=(1, 8, 1, 4))
    g.execute({"a": (a := integers(3, 8, 4)[1][None, :, None]), "b": a.copy(), "y": (y := nans(1, 8, 1, 4))})
    assert_array_equal(y, np.maximum(2 * a, 0))


@pytest.mark.parametrize("dtype", [dtype for dtype in data_type if dtype.bits >= 8])
def test_every_library_describes_an_array_alike(dtype):
    torch = pytest.importorskip("torch")
    tensor = torch.zeros((4, 5, 6), dtype=getattr(torch, dtype.value))[1:, :, 2:].transpose(0, 2)
    expected = (dtype, (4, 5, 3), (1, 6, 30), tensor.data_ptr(), arrays.HOST)
    as_numpy = arrays.view(tensor.data_ptr(), *expected[:3])
    assert [arrays.describe(x)[:5] for x in (tensor, Exported(tensor), as_numpy)] == [expected] * 3


def shifted(array, nbytes):
    raw = np.full(array.nbytes + 64, 0xFF, np.uint8)
    moved = np.ndarray(array.shape, array.dtype, raw, -raw.ctypes.data % 16 + nbytes)
    moved[...] = array
    return moved


@pytest.mark.parametrize("nbytes", [1, 4])
def test_misaligned_arrays_on_a_plan_first_run_aligned(device, nbytes):
    g = add_relu(device)
    g.execute({"a": A, "b": B, "y": nans(*DIMS)})
    before = compiles()
    g.execute({"a": shifted(A, nbytes), "b": B, "y": (y := shifted(nans(*DIMS), nbytes))})
    assert_array_equal(y, Y)
    assert compiles() == before


def test_an_output_may_be_the_very_array_of_a_pointwise_input(device):
    add_relu(device).execute({"a": (a := A.copy()), "b": a, "y": a})
    assert_array_equal(a, np.maximum(2 * A, 0))


def test_running_statistics_are_updated_in_place(device):
    g = new_graph(device)
    x, scale, bias, mean, variance = g.tensor(DIMS), *(g.tensor([1, 8, 1, 1]) for _ in range(4))
    y, _, _, next_mean, next_variance = g.batchnorm(x, scale, bias, mean, variance, 1e-5, 0.25)
    for output in (y, next_mean, next_variance):
        output.set_output(True)
    ones, means, variances = (np.ones(8, "f4") for _ in range(3))
    running = {mean: means, next_mean: means, variance: variances, next_variance: variances}
    g.execute({x: A, scale: ones, bias: ones, y: nans(*DIMS)} | running)
    np.testing.assert_allclose(means, 0.75 + 0.25 * A.mean((0, 2, 3)), 1e-5)
    np.testing.assert_allclose(variances, 0.75 + 0.25 * A.var((0, 2, 3), ddof=1), 1e-5)


def squares(make):
    g = new_graph()
    x = g.tensor([16, 16], name="x")
    for name, result in zip("yz", make(g, x)):
        result.set_output(True).set_name(name).set_stride([16, 1])
    return g


@pytest.mark.parametrize(
    "make",
    [
        lambda g, x: [g.matmul(x, x)],
        lambda g, x: [g.add(x, g.transpose(x, [1, 0]))],
        lambda g, x: [y := g.relu(x), g.matmul(y, x)],
    ],
)
def test_in_place_is_refused_where_the_input_is_still_needed(make):
    g, x = squares(make), integers(16, 16)
    extra = {"z": nans(16, 16)} if any(tensor.get_name() == "z" for tensor in g._tensors.values()) else {}
    with pytest.raises(dnnjit.GraphError, match="output tensor 'y' overlaps tensor 'x'"):
        g.execute({"x": x, "y": x} | extra)
    assert_array_equal(x, integers(16, 16))


def test_partial_overlap_and_shared_outputs_are_refused():
    g, memory = squares(lambda g, x: [g.relu(x), g.neg(x)]), np.zeros(1024, "f4")
    for starts in ((0, 4, 512), (255, 0, 512), (0, 512, 512), (0, 0, 0), (0, 512, 767)):
        with pytest.raises(dnnjit.GraphError, match="overlaps"):
            g.execute({name: memory[start:] for name, start in zip("xyz", starts)})
    memory[:256] = x = integers(256)
    g.execute({"x": memory, "y": memory, "z": memory[256:]})
    assert_array_equal(memory[:512], [*np.maximum(x, 0), *-x])


def test_outputs_may_interleave(device):
    g = new_graph(device)
    x = g.tensor([8, 3])
    y, z = (result.set_output(True).set_stride([7, 1]) for result in (g.relu(x), g.neg(x)))
    data, both = integers(8, 3), nans(8, 7)
    g.execute({x: data, y: both[:, :3], z: both[:, 3:6]})
    assert_array_equal(both, np.hstack([np.maximum(data, 0), -data, nans(8, 1)]))


@pytest.mark.parametrize(
    ("dtype", "numbers", "stored"),
    [
        (
            data_type.FLOAT,
            [2, -0.5, np.float64(3), np.array([[4]], "f4"), Exported(np.ones(1, "f4"))],
            [2, -0.5, 3, 4, 1],
        ),
        (data_type.BFLOAT16, [1.001, -3], [1, -3]),
        (data_type.INT8, [-5, 2.5, 1000, float("nan")], [-5, 2, 127, 0]),
    ],
)
def test_a_new_number_by_value_compiles_nothing(device, dtype, numbers, stored):
    g = new_graph(device)
    x, alpha = g.tensor(DIMS), g.tensor([1], data_type=dtype, is_pass_by_value=True)
    y = g.mul(x, alpha).set_output(True)
    g.build()
    before, result = compiles(), nans(*DIMS)
    for number, expected in zip(numbers, stored, strict=True):
        g.execute({x: A, alpha: number, y: result})
        assert_array_equal(result, A * expected)
    assert compiles() == before
    for bad in ("1", A, 1j):
        with pytest.raises(dnnjit.GraphError, match="passed by value"):
            g.execute({x: A, alpha: bad, y: result})


def test_a_workspace_of_ones_own(device):
    g = two_products(device)
    size, x, w = g.get_workspace_size(), integers(6, 16), integers(16, 16)
    for start in (0, 1):
        memory = np.full(size + 300, 0xFF, np.uint8)
        g.execute({"x": x, "w": w, "y": (y := nans(6, 16))}, memory[start : start + size])
        assert_array_equal(y, two_products_of(x, w))
        assert (memory[start + size :] == 0xFF).all()


def test_a_bad_workspace_is_refused():
    g = two_products()
    memory = np.zeros(g.get_workspace_size(), np.uint8)
    pack = {"x": integers(6, 16), "w": integers(16, 16), "y": nans(6, 16)}
    for workspace, message in (
        (memory[1:], "are needed"),
        (read_only(memory), "writable"),
        (memory[::-1], "contiguous"),
    ):
        with pytest.raises(dnnjit.GraphError, match=message):
            g.execute(pack, workspace)
    with pytest.raises(dnnjit.GraphError, match="the workspace overlaps tensor 'y'"):
        g.execute(pack | {"y": memory[256:]}, memory)


def test_threads_build_and_execute_one_graph(device):
    g = two_products(device)
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(lambda seed: run_two_products(g, seed), range(400 if device == "cpu" else 24)))


def test_bound_results_outlive_other_work(device):
    g, x = two_products(device), integers(6, 16)
    weights = [integers(16, 16, seed=seed) for seed in range(2)]
    runs = [g.bind({"w": w.copy()}) for w in weights]
    run_two_products(g, seed=5)
    for run, w in zip(runs, weights):
        for workspace in (None, np.full(g.get_workspace_size(), 0xFF, np.uint8)):
            run({"x": x, "y": (y := nans(6, 16))}, workspace)
            assert_array_equal(y, two_products_of(x, w))
    with pytest.raises(dnnjit.GraphError, match="'w' is already bound"):
        runs[0]({"x": x, "w": weights[0], "y": y})


def test_everything_may_be_bound():
    x, w, y = integers(6, 16), integers(16, 16), nans(6, 16)
    run = two_products().bind({"x": x, "w": w, "y": y})
    assert np.isnan(y).all()
    run({})
    assert_array_equal(y, two_products_of(x, w))


@given(st.lists(st.lists(st.integers(0, 11), max_size=4), max_size=12), st.lists(st.integers(0, 2000), min_size=12))
def test_temporaries_that_are_alive_together_never_overlap(uses, sizes):
    steps = [Step("", 0, 0, [Argument("workspace", "", x) for x in used], [], [], 0, "", "", []) for used in uses]
    offsets, total = lay_out(steps, dict(enumerate(sizes)))
    for at in range(len(uses)):
        alive = set().union(*uses[: at + 1]) & set().union(*uses[at:])
        edges = [edge for x in sorted(alive, key=offsets.get) for edge in (offsets[x], offsets[x] + sizes[x])]
        assert [*edges, total] == sorted([*edges, total])
