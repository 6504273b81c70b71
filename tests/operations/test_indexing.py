"""Indices that are data: NumPy's results, what fuses, what happens out of range, and updates in place."""

import functools
import zlib

import numpy as np
import pytest
from hypothesis import strategies as st

import dnnjit
from dnnjit import data_type
from dnnjit.graph.verification import Trial, uploaded
from tests.compiler.interpreter import builder, interpret, kernels
from tests.random_graphs import INDEXING, describe, grow
from tests.support import FLOAT, FLOATS, check, handle, new_graph, output
from tests.sweeps import drawn, sampled

INT32, INT64 = data_type.INT32, data_type.INT64
EXACTLY = {"compute_data_type": INT64}
SHAPES = st.lists(st.integers(1, 5), min_size=1, max_size=3)


@drawn(6, 300, SHAPES, SHAPES, st.integers(0, 2), st.booleans(), st.integers(0, 2**16))
def test_selections_are_numpys(dims, index_dims, axis, is_dynamic, seed):
    g, axis = builder(FLOAT), axis % len(dims)
    selection, each = [*dims[:axis], *index_dims, *dims[axis + 1 :]], [*dims[:axis], 7, *dims[axis + 1 :]]
    inputs = g.tensor(dims), g.tensor(index_dims), g.tensor(selection), g.tensor(each), g.tensor(each)
    x, rows, slices, places, elements = inputs
    results = [g.take(x, rows, axis), g.put(x, rows, slices, axis), g.put_add(x, rows, slices, axis)]
    results += [g.gather(x, places, axis), *(f(x, places, elements, axis) for f in (g.scatter, g.scatter_add))]
    output(*results)
    trial = interpret(g, integers=True, is_dynamic=is_dynamic, seed=seed)

    x, rows, slices, places, elements = map(trial.inputs.get, inputs)
    grid = list(np.indices(each))
    grid[axis], expected = places, []
    for at, new in (((slice(None),) * axis + (rows,), slices), (tuple(grid), elements)):
        replaced, added = x.copy(), x.copy()
        replaced[at] = new
        np.add.at(added, at, new)
        expected += [x[at], replaced, added]
    for y, exact in zip(results, expected):
        np.testing.assert_array_equal(trial.outputs[y], exact, strict=True)


@drawn(8, 200, SHAPES, st.integers(0, 2), st.sampled_from([FLOAT, data_type.DOUBLE, INT64]), st.integers(0, 2**16))
def test_orderings_are_numpys(dims, axis, dtype, seed):
    g, axis = builder(dtype), axis % len(dims)
    x, k = g.tensor(dims), 1 + seed % dims[axis]
    results = [g.cumsum(x, axis), g.argmax(x, axis), g.argmin(x, axis), *g.sort(x, axis), g.topk(x, k, axis)[1]]
    output(*results)
    trial = interpret(g, integers=True, seed=seed)
    x = trial.inputs[x]
    expected = [x.cumsum(axis), x.argmax(axis, keepdims=True), x.argmin(axis, keepdims=True), np.sort(x, axis)]
    expected += [x.argsort(axis, "stable"), (-x).argsort(axis, "stable").take(range(k), axis)]
    for y, exact in zip(results, expected, strict=True):
        np.testing.assert_array_equal(trial.outputs[y], exact, strict=True)


def random_graph(g, seed, run, **keywords):
    grow(g, seed, kinds=INDEXING, mixed_types=seed % 5 == 0, **keywords)
    try:
        run(g, seed=seed, may_be_inconclusive=True)
    except Exception as error:
        error.add_note(f"seed {seed}\n{describe(g)}")
        raise


@pytest.mark.parametrize("batch", sampled(range(40), [0]))
def test_random_graphs_fuse_into_right_kernels(batch):
    for seed in range(15 * batch, 15 * batch + 15):
        run = functools.partial(interpret, is_gpu=seed % 2 == 0, is_dynamic=seed % 3 == 0)
        random_graph(builder(FLOAT), seed, run, steps=(2, 6), limit=400)


@pytest.mark.slow
@pytest.mark.parametrize("number", range(30))
def test_random_graph(number, device):
    seed = zlib.crc32(device.encode()) % 1000 * 1000 + number
    g = new_graph(device, FLOATS[seed % 4 % 3], is_dynamic_shape_enabled=seed % 3 == 0)
    random_graph(g, seed, check, steps=(2, 4), sizes=(1, 2, 3, 8, 16, 17, 33, 70), limit=6000)


@pytest.mark.parametrize("is_gpu", [False, True])
def test_an_embedding_joins_the_sum_and_the_norm_after_it(is_gpu):
    g = builder(FLOAT)
    ids, positions = g.tensor([2, 9], None, INT32), g.gen_index(0, 1, **EXACTLY).set_dim([1, 9]).set_data_type(INT64)
    x = g.add(g.take(g.tensor([50, 32]), ids), g.take(g.tensor([16, 32]), positions))
    output(g.layernorm("inference", x, g.tensor([1, 1, 32]), g.tensor([1, 1, 32]))[0])
    assert len(kernels(g, is_gpu)) == 1
    interpret(g, is_gpu=is_gpu, is_dynamic=True)


def test_indices_that_a_kernel_computes_are_stored_before_they_are_used():
    g = builder(FLOAT)
    x, ids = g.tensor([6, 16]), g.tensor([6, 16], None, INT64)
    halves = output(g.div(ids, 2, **EXACTLY), dtype=INT64)
    output(g.reduction(g.add(g.gather(x, halves, 1), halves), "add").set_dim([6, 1]))
    output(g.sub(x, g.gather(x, g.argmax(x), 1)), g.take(g.take(x, halves, 1), g.argmin(g.reshape(x).set_dim([16, 6]))))
    interpret(g)


@pytest.mark.parametrize("shape", [[1], [4]])
def test_an_update_in_place_leaves_the_rest_alone(shape):
    for name, new in (("put", 5), ("put_add", 6)):
        g = new_graph("cpu")
        x, index, v = g.tensor([2, 8, 3]), g.tensor(shape, None, INT64), g.tensor([2, *shape, 3])
        y = output(getattr(g, name)(x, index, v, 1))
        total = output(g.reduction(y, "add").set_dim([1, 1, 1]))
        cache, places, summed = np.ones((2, 8, 3), np.float32), np.arange(*shape) * 2, np.empty((1, 1, 1), np.float32)
        g.execute({x: cache, index: places, v: np.full((2, *shape, 3), 5, np.float32), y: cache, total: summed})
        assert cache[0, :, 0].tolist() == [new if at in places else 1 for at in range(8)]
        assert summed == cache.sum()


@pytest.mark.devices("sim:gfx942")
def test_two_caches_are_updated_in_device_memory(device):
    g = new_graph(device)
    caches, index, new = [g.tensor([2, 300, 4]) for _ in "kv"], g.tensor([1], None, INT64), g.tensor([2, 1, 4])
    updated = [output(g.put(cache, index, new, 1)) for cache in caches]
    trial = Trial(g)
    pack = uploaded(trial.inputs, handle(device))
    g.execute(pack | {y: pack[x] for x, y in zip(caches, updated)})
    for x, y in zip(caches, updated):
        np.testing.assert_array_equal(pack[x].host(), trial.expected[y].value)


def test_a_scatter_that_reads_other_elements_cannot_be_in_place():
    g = new_graph("cpu")
    x, index = g.tensor([4, 3]), g.tensor([4], None, INT64)
    y, array = output(g.put(x, index, x)), np.ones((4, 3), np.float32)
    with pytest.raises(dnnjit.GraphError, match="overlaps"):
        g.execute({x: array, index: np.arange(4), y: array})


@pytest.mark.devices("cpu", "sim:gfx942", in_turn=True)
@pytest.mark.parametrize("name", sampled(["take", "put_add", "put"], ["take", "put_add"]))
def test_an_index_out_of_range_is_an_error_and_reaches_no_memory(name, device):
    g = new_graph(device)
    x, index = g.tensor([5, 3]), g.tensor([3], None, INT64, name="rows")
    y = output(g.take(x, index) if name == "take" else getattr(g, name)(x, index, 1))
    for bad in (5, -6, 2**32, -(2**63)):
        pack = {x: np.ones((5, 3), np.float32), index: np.array([4, bad, -5]), y: np.empty(y.get_dim(), np.float32)}
        with pytest.raises(IndexError, match=rf"'rows'.* has {bad} at \[1\].* -5 to 4"):
            g.execute(pack)
    check(g)


@pytest.mark.devices("cpu")
def test_numbers_beside_the_indices_raise_no_flag(device):
    g = new_graph(device)
    x, ids = g.tensor([5]), g.tensor([3, 9], None, INT32)
    output(g.pad(g.take(x, g.slice(ids, [slice(None), slice(2, 7)])), 2))
    check(g, given={ids: np.pad(np.arange(15).reshape(3, 5) % 5, [(0, 0), (2, 2)], constant_values=99)})


@pytest.mark.devices("cpu")
def test_sums_into_an_axis_of_one(device):
    g = new_graph(device)
    output(g.put_add(g.tensor([3, 1]), g.tensor([20], None, INT64), g.tensor([3, 20]), 1))
    check(g, integers=True)


@pytest.mark.slow
@pytest.mark.parametrize("is_dynamic", [False, True])
@pytest.mark.parametrize("length", [2, 64, 65, 1500, 5000])
def test_long_rows(length, is_dynamic, device):
    g = new_graph(device, is_dynamic_shape_enabled=is_dynamic)
    x, index = g.tensor([3, length]), g.tensor([3, length], None, INT32)
    output(g.cumsum(x), *g.sort(x, descending=True), *g.topk(x, min(length, 70)), *g.topk(x, 2, largest=False))
    output(g.scatter_add(g.tensor([3, 300]), index, x, 1), g.argmax(x))
    check(g, integers=True)
    check(
        g,
        given={x: np.resize([np.nan, -0.0, np.inf, 0.0, -1e-40, 3.5, -np.inf], (3, length))},
        may_be_inconclusive=True,
    )


@pytest.mark.parametrize(
    ("add", "message"),
    [
        (lambda g, x: g.take(x, g.tensor([2], None, FLOAT)), "is float32: give it an integer type"),
        (lambda g, x: g.take(x, [g.tensor([2]), g.tensor([3])]), "do not broadcast"),
        (lambda g, x: g.take(x, [g.tensor([2])] * 2, 1), "has no 2 axes from axis 1 on"),
        (lambda g, x: g.take(x, []), "at least one"),
        (lambda g, x: g.gather(x, g.tensor([4, 4]), 1), "no larger except along axis 1"),
        (lambda g, x: g.scatter(x, g.tensor([3, 4]), g.tensor([3, 2]), 1), "must broadcast to"),
        (lambda g, x: g.put(x, g.tensor([2]), g.tensor([3, 4])), r"which are \[2, 4\]"),
        (lambda g, x: g.topk(x, 5)[0], "k must be from 1"),
        (lambda g, x: g.cumsum(x, 2), "axis 2 does not exist"),
    ],
)
def test_a_mistake_is_named(add, message):
    g = new_graph("cpu")
    with pytest.raises(dnnjit.GraphError, match=message):
        output(add(g, g.tensor([3, 4])))
        g.validate()
