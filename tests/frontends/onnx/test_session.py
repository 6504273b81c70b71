"""ONNX Runtime's interface, bad feeds, threads and memory."""

import itertools
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
import torch

import dnnjit
from dnnjit import GraphError
from dnnjit.onnx import InferenceSession, backend
from tests.frontends.onnx.support import assert_close, check, encoder, floats, model, opened, peer, tokens, upsampler
from tests.sweeps import slow

PAIR = model(
    "(float[n, 3] x, float[3] b) => (float[n, 3] sum, float[n, 3] product) { sum = Add(x, b) product = Mul(x, b) }",
    b=floats(3),
)


def test_it_describes_a_model_as_onnx_runtime_does():
    made = encoder()
    made.producer_name, made.doc_string, made.model_version = "me", "about", 4
    onnx.helper.set_model_props(made, {"rate": "16000"})
    ours = InferenceSession(made.SerializeToString(), object(), providers=["CPUExecutionProvider"])
    for method in ("get_inputs", "get_outputs"):
        assert getattr(ours, method)() == [(x.name, x.type, x.shape) for x in getattr(peer(made), method)()]
    meta = ours.get_modelmeta()
    assert list(meta) == [getattr(peer(made).get_modelmeta(), field) for field in meta._fields]


def test_outputs_are_chosen_by_name_and_an_initializer_may_be_fed():
    session, x = check(PAIR, {"x": floats(2, 3)}, {"x": floats(2, 3), "b": floats(3, seed=1)}), floats(4, 3)
    assert [port.name for port in session.get_inputs() + session.get_overridable_initializers()] == ["x", "b"]
    assert_close(session.run(["product", "sum"], {"x": x}), [x * floats(3), x + floats(3)])


def test_a_feed_may_be_strided_a_list_or_a_tensor():
    session, x = opened(PAIR), floats(3, 4).T
    for given in (x, x.tolist(), torch.from_numpy(x)):
        (y,) = session.run(["sum"], {"x": given})
        assert isinstance(y, torch.Tensor) == isinstance(given, torch.Tensor)
        np.testing.assert_array_equal(np.asarray(y), x + floats(3))


@pytest.mark.devices("sim:gfx942")
def test_device_arrays_give_device_arrays(device):
    x = dnnjit.Buffer([4, 3], dnnjit.data_type.FLOAT, handle=dnnjit.create_handle(device))
    x.host()[...] = floats(4, 3)
    x.mark_host_modified()
    (y,) = opened(PAIR, device).run(["sum"], {"x": x})
    np.testing.assert_array_equal(y.host(), floats(4, 3) + floats(3))


def test_results_share_memory_with_nothing():
    made = model(
        "(float[2] x) => (float[2] a, float[2] b, float[2] c) { a = Identity(x) b = Identity(x) }", c=floats(2)
    )
    session, x = opened(made), floats(2, seed=1)
    arrays = [x, *session.run(None, {"x": x}), *session.run(None, {"x": x})]
    assert not any(np.shares_memory(a, b) for a, b in itertools.combinations(arrays, 2))
    assert_close(arrays[1:4], [x, x, floats(2)])


@pytest.mark.parametrize(
    ("outputs", "feed", "cause"),
    [
        (None, {"z": floats(2, 3)}, "has no input 'z': its inputs are 'x'"),
        (None, {}, "lacks the input 'x'"),
        (None, [floats(2, 3)], "it is not a list"),
        (None, {"x": np.ones((2, 3))}, "'x' has the type float32, but was given float64"),
        (None, {"x": torch.ones(2, 3).int()}, "'x' has the type float32, but was given int32"),
        (None, {"x": floats(3)}, r"'x' has rank 2, \['n', 3\], but was given rank 1"),
        (None, {"x": floats(2, 4)}, "axis 1 of the input 'x' has the size 3, but was given 4"),
        (None, {"x": "text"}, "'x' takes an array, not a str"),
        (None, {"x": [[1], [2, 3]]}, "'x' was given a list that is no float32 array"),
        (["z"], {"x": floats(2, 3)}, "has no output 'z': its outputs are 'sum', 'product'"),
        ("sum", {"x": floats(2, 3)}, "names are a list"),
    ],
)
def test_a_bad_call_names_its_cause(outputs, feed, cause):
    with pytest.raises(GraphError, match=cause):
        opened(PAIR).run(outputs, feed)


def test_sizes_that_disagree_name_their_node():
    session = opened(model("(float[a] x, float[b] y) => (float[a] z) { [adder] z = Add(x, y) }"))
    with pytest.raises(GraphError, match=r"node 'adder' \(Add\): .* must be equal, but are 2 and 3"):
        session.run(None, {"x": floats(2), "y": floats(3)})


def test_an_index_out_of_range_is_an_error_and_the_session_goes_on():
    session = opened(encoder())
    with pytest.raises(GraphError, match=r"'ids'.*100"):
        session.run(None, {"ids": np.array([[1, 100, 2]])})
    assert_close(session.run(None, tokens(1, 3)), peer(encoder()).run(None, tokens(1, 3)))


def test_the_backend_runs_a_node():
    (y,) = backend.run_node(onnx.helper.make_node("Neg", ["x"], ["y"]), [floats(3)])
    np.testing.assert_array_equal(y, -floats(3))
    assert backend.supports_device("CPU") and not backend.supports_device("ABACUS")


MIXED = {
    "encoder": (encoder(), lambda n: tokens(1 + n % 5, 2 + n % 61)),
    "upsampler": (upsampler(), lambda n: {"x": floats(1 + n % 97, seed=n) * 3}),
}


@pytest.mark.parametrize("name", MIXED)
def test_threads_share_a_session_from_its_first_call(name):
    made, feed = MIXED[name]
    session, theirs, feeds = opened(made), peer(made), list(map(feed, range(400)))
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(8) as pool:
            results = list(pool.map(lambda given: session.run(None, given), feeds))
    finally:
        sys.setswitchinterval(interval)
    for result, given in zip(results, feeds):
        assert_close(result, theirs.run(None, given))


_MEMORY = """
import sys
from pathlib import Path

import numpy as np
from dnnjit.onnx import InferenceSession

session, rng = InferenceSession(sys.argv[1]), np.random.default_rng(0)
(port,) = session.get_inputs()
for calls in (2_000, 10_000):
    for _ in range(calls):
        dims = rng.integers(1, [9, 129] if port.name == "ids" else [2000])
        session.run(None, {port.name: rng.integers(0, 100, dims) if port.name == "ids" else rng.random(dims, "f4") * 9})
    print(int(Path("/proc/self/statm").read_text().split()[1]) * 4096, sys.getallocatedblocks())
assert not {"torch", "onnxruntime"} & sys.modules.keys()
"""


@pytest.mark.parametrize("name", ["encoder", slow("upsampler")])
def test_memory_stays_flat_over_ten_thousand_calls_of_mixed_shapes(name, tmp_path):
    """In a process of its own, where no freed memory can hide a leak, and which shows that torch is not needed."""
    onnx.save(MIXED[name][0], tmp_path / "model.onnx")
    said = subprocess.check_output([sys.executable, "-c", _MEMORY, tmp_path / "model.onnx"], text=True)
    resident, objects, resident_after, objects_after = map(int, said.split())
    assert resident_after - resident < 4 * 2**20
    assert objects_after - objects < 5_000


def test_a_large_layers_weights_are_held_once():
    made = model("(float[n, 200, 768] x) => (float[n, 200, 768] y) { y = MatMul(x, w) }", w=floats(768, 768))
    session = opened(made, "cpu")
    with dnnjit.profile() as report:
        session.run(None, {"x": floats(2, 200, 768)})
    assert not any("Strassen" in row.schedule for row in report.kernels)
    weights = session._runner.program.weights
    assert (len(weights.prepared), len(weights._copies)) == (1, 0)
