"""What attention adds to a call: ragged arrays, indices that are out of range, and a seed of its own."""

import functools
import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from dnnjit import Buffer, GraphError, cli
from dnnjit.graph.verification import Trial
from tests.runtime import ragged
from tests.runtime.helpers import nans, new_graph
from tests.runtime.ragged import KEYS, LONGEST, QUERIES, TOKEN, B, D, H, arrays, column, dropout, starts
from tests.support import judge
from tests.sweeps import slow

on_two = pytest.mark.devices("cpu", "sim:gfx942")
KINDS = [None, "padded", "packed"]
attention = functools.cache(ragged.attention)
close = functools.partial(assert_allclose, atol=2e-5)


@on_two
@pytest.mark.parametrize("paged", KINDS)
def test_arrays_need_only_hold_the_tokens_that_exist(device, paged):
    for queries, keys in ((QUERIES, KEYS), ((7, 7, 7), (7, 7, 7)), ((0, 0, 0), (0, 0, 0)), ((1, 0, 0), (1, 0, 1))):
        pack, expected = arrays(paged, queries, keys)
        attention(device, paged).execute(pack)
        close(pack["o"], expected)


def declared(tokens):
    whole = nans(B * LONGEST, H, D)
    whole[: len(tokens)] = tokens
    return whole.reshape(B, LONGEST, H, D).swapaxes(1, 2)


def misaligned(tokens):
    moved = nans(tokens.size + 1)[1:].reshape(tokens.shape)
    moved[...] = tokens
    return moved


FORMS = {
    "declared": (declared, lambda x: x.swapaxes(1, 2)),
    "flat": (np.ravel, np.ravel),
    "bytes": (lambda x: x.ravel().view(np.uint8), lambda x: x.view(np.float32)),
    "rows": (lambda x: x.reshape(-1, TOKEN), np.ravel),
    "longer than declared": (lambda x: np.concatenate([x, nans(99, H, D)]), np.ravel),
    "misaligned": (misaligned, np.ravel),
}


@on_two
@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_array(device, form):
    (pack, expected), (make, in_order) = arrays(), FORMS[form]
    pack |= {name: make(pack[name]) for name in "qkvo"}
    attention(device, None).execute(pack)
    found = in_order(pack["o"]).ravel()
    close(found[: expected.size], expected.ravel())
    assert np.isnan(found[expected.size :]).all()


@on_two
def test_buffers(device):
    g, (pack, expected) = attention(device, None), arrays()
    for name, array in pack.items():
        pack[name] = Buffer.like(array, g._handle)
        pack[name].host()[...] = array
    g.execute(pack)
    close(pack["o"].host(), expected)


def test_the_batchs_stride_means_nothing():
    g, (pack, expected) = ragged.attention("cpu"), arrays(None, (7, 7, 7), (7, 7, 7))
    for name in "qkvo":
        g.find_tensor(name).set_stride([TOKEN, D, TOKEN, 1])
    assert g.key() == attention("cpu", None).key()
    g.execute(pack)
    close(pack["o"], expected)


def test_bare_addresses_may_lie_closer_than_the_declared_spans():
    pack, expected = arrays()
    memory = np.concatenate([pack[name] for name in "okqv"])
    offsets = np.cumsum([0, *(pack[name].nbytes for name in "okq")]).tolist()
    attention("cpu", None).execute(pack | {name: memory.ctypes.data + at for name, at in zip("okqv", offsets)})
    close(memory[: len(expected)], expected)
    with pytest.raises(GraphError, match=r"'q' is ragged and its address is not aligned"):
        attention("cpu", None).execute(pack | {"q": memory.ctypes.data + 1})


def test_overlap_follows_the_real_sizes():
    pack, expected = arrays()
    memory, count = np.concatenate([pack["o"], pack["k"]]), len(expected)
    attention("cpu", None).execute(pack | {"o": memory[:count], "k": memory[count:]})
    close(memory[:count], expected)
    with pytest.raises(GraphError, match=r"the output tensor 'o' overlaps tensor 'k'"):
        attention("cpu", None).execute(pack | {"o": memory[: count + 1], "k": memory[count:]})


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (nans(8, 2 * H, D)[:, :H], r"strides \[16, 8, 1\] for its tokens, heads and features, but .* \[32, 8, 1\]"),
        (nans(H, 8, D).swapaxes(0, 1), "for its tokens, heads and features"),
        (nans(8, 2 * TOKEN)[:, :TOKEN], r"must be \[3, 2, 7, 8\], or \[tokens, 2, 8\], or dense"),
        (nans(B, H, LONGEST, D), r"has the strides \[112, 8, 16, 1\], but"),
        (np.zeros((8, H, D)), "is FLOAT, but its array is DOUBLE"),
    ],
)
def test_an_array_that_would_be_misread_is_refused(array, message):
    with pytest.raises(GraphError, match=message):
        attention("cpu", None).execute(arrays()[0] | {"q": array})


@on_two
@pytest.mark.parametrize("make", [np.asarray, misaligned])
def test_what_lies_between_samples_is_left_alone(device, make):
    pack, expected = arrays()
    pack |= {"o": make(np.full((12, H, D), 9, np.float32)), "o_starts": column([8, -5, 1, -5], np.int64) * TOKEN}
    attention(device, None).execute(pack)
    close(pack["o"][[8, 9, 10, 1, 2, 3, 4, 5]], expected)
    assert (pack["o"][[0, 6, 7, 11]] == 9).all()


@on_two
def test_gradients_may_interleave(device):
    pack, _ = arrays(keys=QUERIES)
    do, gradients = np.cos(pack["q"]), np.full((sum(QUERIES) + 1, 3, H, D), 9, np.float32)
    pack |= {"do": do, "do_starts": starts(QUERIES)}
    for at, name in enumerate(("dq", "dk", "dv")):
        pack |= {name: gradients[:, at], f"{name}_starts": starts(QUERIES, 3 * TOKEN)}
    ragged.attention(device, backward=True, token=3 * TOKEN).execute(pack)
    close(gradients[:-1], np.stack(ragged.results(*map(pack.get, "qkv"), do, keys=QUERIES)[1:], 1))
    assert (gradients[-1] == 9).all()


@on_two
@pytest.mark.parametrize("bound", ["k v k_starts kv_lengths", "q_lengths o", "q k v q_lengths kv_lengths"])
def test_bind(device, bound):
    pack, expected = arrays()
    o, run = pack["o"], attention(device, None).bind({name: pack.pop(name) for name in bound.split()})
    run(pack)
    close(o, expected)
    with pytest.raises(GraphError, match=r"sample 2 of tensor 'v' at element 160, .* the tensor has 208"):
        run(pack | {"v_starts": starts((7, 3, 4))})


BAD = [
    (None, "q_lengths", 2, 8, "tensor 'q_lengths' has 8 for sample 2, which may have 0 to 7 queries"),
    (None, "kv_lengths", 0, -1, "tensor 'kv_lengths' has -1 for sample 0, which may have 0 to 7 keys"),
    ("padded", "kv_lengths", 0, 2**31 - 1, "has 2147483647 for sample 0, which may have 0 to 7 keys"),
    (None, "kv_lengths", 2, 5, "sample 2 of tensor 'k' at element 144, but the sample spans 80 elements and .* 208"),
    (None, "q_starts", 0, -TOKEN, "tensor 'q_starts' starts sample 0 of tensor 'q' at element -16, but"),
    (None, "o_starts", 2, 4 * TOKEN, "sample 2 of tensor 'o' at element 64, but the sample spans 80 .* has 128"),
    (None, "o_starts", 2, 2**32, "at element 4294967296"),
    (None, "v_starts", 2, 2**63 - 16, "at element 9223372036854775792"),
    (None, "k_starts", 2, 9, "at element 9, which is no multiple of 4: offsets count elements, not tokens"),
    ("padded", "table", 9, 12, "tensor 'table' has 12 for page 1 of sample 2, but tensor 'k' has the pages 0 to 11"),
    ("padded", "table", 0, -1, "has -1 for page 0 of sample 0"),
    ("packed", "table", 6, 2**31 - 1, "has 2147483647 for page 1 of sample 2"),
    ("packed", "table_starts", 2, 6, "sample 2 of tensor 'table' at element 6, but the sample spans 2 .* has 7"),
]


@on_two
@pytest.mark.parametrize(("paged", "name", "at", "value", "message"), BAD)
def test_a_bad_index_is_named_and_the_next_call_is_unharmed(device, paged, name, at, value, message):
    """The simulator would raise DeviceError for any access outside the arrays."""
    g, (pack, expected) = attention(device, paged), arrays(paged)
    bad = pack[name].copy()
    bad.flat[at] = value
    with pytest.raises(GraphError, match=message):
        g.execute(pack | {name: bad})
    g.execute(pack)
    close(pack["o"], expected)


def fenced(array):
    """The array, and what lies around it."""
    memory = np.full(array.size + 512, 77, array.dtype)
    memory[256:-256] = array.ravel()
    return memory[256:-256].reshape(array.shape), (memory[:256], memory[-256:])


WILD = st.sampled_from([2**31 - 1, -(2**31), 2**32, 2**32 + 16, -(2**63), 2**63 - 1]) | st.integers(-20, 230)


@on_two
@pytest.mark.parametrize("dtype", ["float32", slow("float16")])
@pytest.mark.parametrize("kind", [*KINDS, "backward"])
def test_no_indices_reach_other_memory(device, kind, dtype):
    paged = None if kind == "backward" else kind
    g = ragged.attention(device, paged, kind == "backward").set_io_data_type(dtype)

    @settings(max_examples=25)
    @given(st.lists(st.tuples(st.integers(0, 99), st.integers(0, 99), WILD), min_size=1, max_size=4))
    def check(changes):
        pack, _ = arrays(paged)
        for name, like in {"do": "q", "dq": "q", "dk": "k", "dv": "v"}.items() if kind == "backward" else ():
            pack |= {name: pack[like].copy(), f"{name}_starts": pack[f"{like}_starts"].copy()}
        pack |= {name: array.astype(dtype) for name, array in pack.items() if array.dtype.kind == "f"}
        indices = [array for array in pack.values() if array.dtype.kind == "i"]
        for which, at, value in changes:
            array = indices[which % len(indices)]
            array.flat[at % array.size] = np.int64(value).astype(array.dtype)
        fences = {name: fenced(array) for name, array in pack.items()}
        try:
            g.execute({name: array for name, (array, _) in fences.items()})
        except GraphError as error:
            assert "sample" in str(error)
        assert all((side == 77).all() for _, sides in fences.values() for side in sides)

    check()


def test_a_computed_length_that_is_bad_is_an_error_too():
    g = new_graph()
    x, counts = g.tensor([2, 1, 3, 4], name="x"), g.tensor([2, 1, 1, 1], data_type="int32", name="counts")
    lengths = g.add(counts, 1).set_data_type("int32").set_name("lengths")
    g.sdpa(x, x, x, use_padding_mask=True, seq_len_q=lengths, seq_len_kv=lengths)[0].set_output(True).set_name("o")
    pack = {"x": np.ones((2, 1, 3, 4), np.float32), "o": nans(2, 1, 3, 4)}
    g.execute(pack | {"counts": column([2, 2])})
    close(pack["o"], 1)
    with pytest.raises(GraphError, match="ragged offset in tensor 'lengths' was out of range"):
        g.bind({"counts": column([2, 3])})(pack)


def test_one_threads_bad_call_is_not_anothers():
    g = attention("cpu", None)

    def fails(is_bad):
        try:
            g.execute(arrays()[0] | {"q_lengths": column([3, 0, 5 + 9 * is_bad])})
        except GraphError:
            return True
        return False

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(fails, [False, True] * 50)) == [False, True] * 50


@pytest.mark.parametrize("paged", KINDS)
def test_a_trial_verifies(paged):
    trial = Trial(g := attention("cpu", paged))
    g.execute(trial.pack)
    judge(trial)


def test_a_serialized_graph_with_dynamic_shapes():
    g, (pack, expected) = new_graph(), arrays("packed")
    g.deserialize(ragged.attention("cpu", "packed", is_dynamic_shape_enabled=True).serialize())
    g.execute(pack)
    close(pack["o"], expected)


@on_two
def test_each_execution_has_one_seed_of_its_own(device):
    (g, inputs), seen = dropout(device), set()
    outputs = {"o": nans(1, 1, 16, 16), "dv": nans(1, 1, 16, 16)}
    for run in [functools.partial(g.execute, inputs | outputs), functools.partial(g.bind(inputs), outputs)] * 2:
        run()
        assert set(outputs["o"].round(5).flat) == {0, 0.125}
        assert_array_equal(outputs["o"] > 0, outputs["dv"].swapaxes(2, 3) > 0)
        seen.add(outputs["o"].tobytes())
    assert len(seen) == 4


def test_kernels_and_launches_name_the_supplied_arguments(tmp_path):
    def supplied(g):
        arguments = (x for kernel in g.kernels for x in kernel.arguments)
        return {(x.kind, x.dtype, x.tensor) for x in arguments if x.kind in ("flag", "capacity", "seed")}

    assert supplied(dropout("cpu")[0]) == {("seed", "int64", None)}
    expected = {("flag", "int32", None), *(("capacity", "int64", name) for name in "qkvo")}
    assert supplied(attention("cpu", None)) == expected

    (tmp_path / "graph.json").write_text(attention("cpu", None).to_json())
    assert not cli.main(["inspect", "--arch", "cpu", "--dump", str(tmp_path / "dump"), str(tmp_path / "graph.json")])
    (written,) = json.loads((tmp_path / "dump/launches.json").read_text())["graphs"]
    arguments = [x for launch in written["launches"] for x in launch["arguments"]]
    assert {(x["kind"], x["dtype"], x.get("tensor")) for x in arguments} > expected
    tensors = {x["name"]: x for x in written["tensors"]}
    assert tensors["q"]["ragged_offset_uid"] == tensors["q_starts"]["uid"]
