"""hipDNN's JSON: the public graphs, the round trip, drift, and bad files."""

import copy
import json
import math

import numpy as np
import pytest
from hypothesis import strategies as st

import dnnjit
from dnnjit import Graph, GraphError, NotSupportedError
from tests import catalogue
from tests.random_graphs import grow
from tests.support import HALF, check, handle, output
from tests.sweeps import drawn, slow

PUBLIC = [
    "bn_inference_fp32_Small_legacy_keys",
    "conv_bias_nhwc",
    "sample_add",
    "sample_batchnorm_backward",
    "sample_batchnorm_training",
    "sample_conv_dgrad",
    "sample_conv_fwd",
    "sample_layernorm",
    "sample_matmul_broadcast",
    "sample_reduction",
    "sample_relu",
    "sample_resample_fwd",
    "sample_rmsnorm",
    "sample_sdpa",
]
LARGE = ("sample_add", "sample_relu")


def identity(g):
    tensors = {uid: tensor.get_name() for uid, tensor in g._tensors.items()}
    return g.key(), g.get_name(), tensors, [t.get_uid() for t in g._resolved().tensors], [n.name for n in g._nodes]


def round_trip(g):
    text = g.to_json()
    again = Graph.from_json(text)
    assert identity(again) == identity(g)
    assert again.to_json() == text
    return json.loads(text, parse_constant=pytest.fail)


def fused():
    g = Graph("fused", HALF)
    x, w = g.tensor([1, 2, 4, 4], name="x", uid=0), g.tensor([3, 2, 3, 3], name="w")
    y = g.bias(g.conv_fprop(x, w, padding=1, name="conv"), g.tensor([1, 3, 1, 1], name="b"), name="bias")
    output(g.relu(y, upper_clip=6, name="relu").set_name("y").set_uid(40))
    return g


def load(document):
    return Graph.from_json(json.dumps(document))


@pytest.mark.parametrize("name", PUBLIC)
def test_public_graph_keeps_its_tensors_and_needs_no_extension(test_data, name):
    original = json.loads((test_data / f"hipdnn_graphs/{name}.json").read_text())
    written = round_trip(load(original))
    assert "dnnjit." not in json.dumps(written)
    assert [node["type"] for node in written["nodes"]] == [node["type"] for node in original["nodes"]]

    def tensors(document):
        return {
            t["uid"]: (t["name"], t["data_type"], math.prod(t["dims"]), t.get("value")) for t in document["tensors"]
        }

    assert tensors(written) == tensors(original)
    for ours, theirs in zip(written["nodes"], original["nodes"]):
        for group in ("inputs", "outputs", "parameters"):
            assert theirs.get(group, {}).items() <= ours.get(group, ours).items()


@pytest.mark.parametrize("name", [pytest.param(n, marks=[pytest.mark.slow] * (n in LARGE)) for n in PUBLIC])
@pytest.mark.devices("cpu")
def test_public_graph_verifies(test_data, name, device):
    if name in LARGE and device.startswith("sim"):
        pytest.skip("millions of elements are too many for the simulator")
    check(Graph.from_json((test_data / f"hipdnn_graphs/{name}.json").read_bytes(), handle(device)))


def test_ports_mean_what_hipdnn_means():
    """The ports are listed in an order of their own, and the result is worked out by hand."""
    values = {"bias": 100, "scale": 10, "inv_variance": 0.5, "mean": 1, "x": [3, 5], "y": None}
    tensors = [{"uid": at, "name": n, "dims": [2 if n in "xy" else 1, 1, 1]} for at, n in enumerate(values)]
    ports = {f"{name}_tensor_uid": at for at, name in enumerate(values)}
    g = load({"tensors": tensors, "nodes": [{"type": "BatchnormInferenceAttributes", "inputs": ports}]})
    pack = {name: np.array(value or [np.nan] * 2, np.float32).reshape(-1, 1, 1) for name, value in values.items()}
    g.execute(pack)
    assert pack["y"].ravel().tolist() == [110, 120]


@pytest.mark.parametrize("name", catalogue.GRAPHS)
def test_every_operation_survives_the_round_trip(name):
    for layout in ("first", "last"):
        round_trip(catalogue.fill(Graph(name), name, layout))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["adalayernorm", "genstats", "max_pooling_with_index", "views"])
def test_an_operation_survives_serialize(name):
    g = Graph()
    g.deserialize(catalogue.fill(Graph(), name, "last").serialize())
    check(g)


def test_hipdnns_pooling_gradient_has_its_keys_on_the_node():
    g = Graph()
    dy, index = g.tensor([1, 2, 3, 3], uid=1), g.tensor([1, 2, 3, 3], uid=2)
    output(g.resample_bwd(dy, "maxpool", 2, index=index).set_uid(3))
    written = round_trip(g)
    ports = {"type": "ResampleBwdAttributes", "dy_tensor_uid": 1, "index_tensor_uid": 2, "dx_tensor_uid": 3}
    assert ports.items() <= written["nodes"][0].items() and "dnnjit." not in json.dumps(written)
    assert [tensor["data_type"] for tensor in written["tensors"]] == ["float", "int32", "float"]


@pytest.mark.parametrize("name", ["sample_batchnorm_training", "sample_batchnorm_backward"])
def test_batchnorm_parameters_may_have_a_lower_rank(test_data, name):
    document = json.loads((test_data / f"hipdnn_graphs/{name}.json").read_text())
    key = load(document).key()
    parameters = [tensor for tensor in document["tensors"] if math.prod(tensor["dims"]) == tensor["dims"][-3:][0] > 1]
    for tensor in parameters:
        tensor.update(dims=tensor["dims"][:2], strides=tensor["strides"][:2])
    assert parameters and load(document).key() == key


@drawn(80, 400, st.integers(0, 2**32), st.booleans())
def test_random_graphs_survive_the_round_trip(seed, mixed_types):
    g = Graph(f"graph {seed}", [dnnjit.data_type.FLOAT, HALF, None][seed % 3])
    grow(g, seed, mixed_types=mixed_types)
    round_trip(g)


@pytest.mark.parametrize(
    ("make", "kind"),
    [
        (lambda g, x: g.cos(x), "dnnjit.pointwise"),
        (lambda g, x: g.relu(x, lower_clip=-math.inf), "dnnjit.pointwise"),
        (lambda g, x: g.max(x, -math.inf), "PointwiseAttributes"),
        (lambda g, x: g.add(x, math.nan), "PointwiseAttributes"),
        (lambda g, x: g.slice(x, [slice(None), slice(None, None, -2)]), "dnnjit.slice"),
        (lambda g, x: g.concatenate([x, x, x], 1), "dnnjit.concatenate"),
        (lambda g, x: g.layernorm("inference", x, g.tensor([1, 3, 1]), 0)[0], "dnnjit.layernorm"),
        (lambda g, x: g.batchnorm_backward(x, x, g.tensor([1, 3, 1]))[0], "BatchnormBackwardAttributes"),
        (lambda g, x: g.batchnorm_backward(x, x, g.tensor([1, 3, 1]), epsilon=0.5)[0], "dnnjit.batchnorm_backward"),
    ],
)
def test_what_hipdnn_cannot_say_is_marked_and_versioned(make, kind):
    g = Graph()
    output(make(g, g.tensor([2, 3, 4])))
    written = round_trip(g)
    assert (written["nodes"][0]["type"], written["dnnjit.version"]) == (kind, 1)
    with pytest.raises(NotSupportedError, match="newer dnnjit"):
        load(written | {"dnnjit.version": 2})


def test_scalars_unused_tensors_and_dynamic_shapes_survive():
    g = Graph("é\ud800", is_dynamic_shape_enabled=True)
    g.tensor([7], name="unused", uid=-5)
    x = g.tensor([4], data_type=dnnjit.data_type.INT64, alignment=8)
    output(g.mul(g.add(x, 2**62 + 1), g.tensor([1], is_pass_by_value=True, name="factor")))
    assert Graph.from_json(json.dumps(round_trip(g)))._is_dynamic


def drifted(document):
    yield json.dumps(document | {"nodes": document["nodes"][::-1], "tensors": document["tensors"][::-1]})
    yield "\ufeff" + json.dumps(document, indent=2).replace("\n", "\r\n")
    yield json.dumps(document).encode("utf-16")
    yield json.dumps(document).replace("_data_type", "_type").replace("relu_fwd", "RELU_FWD")
    yield json.dumps(json.loads(json.dumps(document), object_hook=lambda o: {k: o[k] for k in o if o[k] is not None}))
    yield json.dumps(json.loads(json.dumps(document), parse_int=float))
    yield json.dumps(document | {"from_a_later_release": {"major": 9}})


def test_drift_gives_the_same_graph():
    for text in drifted(json.loads(fused().to_json())):
        assert identity(Graph.from_json(text)) == identity(fused())


@pytest.mark.parametrize(
    ("path", "value", "error", "message"),
    [
        ("nodes 0 inputs w_tensor_uid", 99, GraphError, "node 'conv': no tensor has the uid 99"),
        ("nodes 0 inputs w_tensor_uid", None, GraphError, "node 'conv': the key 'w_tensor_uid' is missing"),
        ("nodes 0 inputs x_tensor_uid", 40, GraphError, "cycle"),
        ("nodes 0 outputs y_tensor_uid", 40, GraphError, "tensor 40 is already an output of node 'conv'"),
        ("nodes 0 outputs index_tensor_uid", 0, NotSupportedError, "no 'index' tensor"),
        ("nodes 0 parameters stride", [1, "1"], GraphError, "'stride' must be a list of 64-bit integers"),
        ("nodes 0 parameters stride", [2, 2], GraphError, r"node 'conv'.*\[1, 3, 4, 4\].*\[1, 3, 2, 2\]"),
        ("nodes 2 inputs operation", "relu", GraphError, "node 'relu': 'operation' is 'relu', not one of"),
        ("nodes 1 inputs in_1_tensor_uid", None, GraphError, "node 'bias'.*takes 2 inputs"),
        ("tensors 1 uid", 0, GraphError, "the uid 0 is used twice"),
        ("tensors 0 data_type", "fp6_e2m3", NotSupportedError, "tensor 0: 'data_type' is 'fp6_e2m3'"),
        ("tensors 0 dims", [1] * 9, GraphError, "the limit is 8"),
        ("tensors 0 value", 1.0, GraphError, "must have one element"),
        ("nodes", [{}] * 50_001, GraphError, "50,001 nodes; the limit is 50,000"),
    ],
)
def test_bad_graphs_name_the_cause(path, value, error, message):
    place = document = json.loads(fused().to_json())
    *steps, last = (int(step) if step.isdecimal() else step for step in path.split())
    for step in steps:
        place = place[step]
    place[last] = value
    with pytest.raises(error, match=message):
        load(document)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: "", "not valid JSON"),
        (lambda: fused().to_json()[:-40], "not valid JSON.*line"),
        (lambda: b"\xff\x81{", "not valid JSON"),
        (lambda: "[" * 100_000, "nested too deeply"),
        (lambda: "9" * 100_000, "not valid JSON"),
        (lambda: "[]", "expected an object"),
        (lambda: " " * (64 * 2**20 + 1), "at most 64 MiB"),
    ],
)
def test_what_is_no_graph_is_refused(make, message):
    with pytest.raises(GraphError, match=message):
        Graph.from_json(make())


def test_what_would_be_computed_differently_is_refused():
    g = Graph()
    pooled = g.resample(g.tensor([1, 2, 4, 4]), "maxpool", 3, 1, 1)
    output(g.layernorm("inference", pooled, g.tensor([1, 1, 1, 4]), 0)[0])
    text = g.to_json()
    with pytest.raises(NotSupportedError, match="MAXPOOL with the padding_mode EDGE_VAL_PAD"):
        Graph.from_json(text.replace("neg_inf_pad", "edge_val_pad"))
    with pytest.raises(NotSupportedError, match="last 2 dimensions"):
        Graph.from_json(text.replace('"normalized_dim_count": 1', '"normalized_dim_count": 2'))


@pytest.mark.parametrize("count", [1500, slow(10_000)])
def test_a_chain_up_to_the_node_limit_loads_in_any_order(count):
    inputs = ({"operation": "neg", "in_0_tensor_uid": uid, "out_0_tensor_uid": uid + 1} for uid in range(count))
    nodes = [{"type": "PointwiseAttributes", "inputs": each} for each in inputs]
    tensors = [{"uid": uid, "dims": [2], "virtual": 0 < uid < count} for uid in range(count + 1)]
    assert len(load({"nodes": nodes[::-1], "tensors": tensors})._nodes) == count


def places(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


def test_a_bad_tensor_is_refused_even_if_no_node_uses_it():
    g = Graph()
    g.relu(g.tensor([4, 4])).set_output(True)
    g.tensor([2, 3], name="spare")
    document = json.loads(g.to_json())
    document["tensors"][-1]["strides"] = [1]
    with pytest.raises(dnnjit.GraphError, match=r"spare.*1 strides"):
        load(document)


ODD = [
    None,
    True,
    -1,
    0,
    1,
    3,
    2**70,
    10**400,
    0.5,
    math.inf,
    math.nan,
    "",
    "nan",
    "float",
    [],
    [0],
    [-1, 2],
    [[1]],
    {},
]


@drawn(80, 400, st.integers(0, 60), st.randoms(use_true_random=False))
def test_a_damaged_graph_loads_or_gives_a_dnnjit_error(seed, rng):
    grow(g := Graph(), seed)
    document = json.loads(g.to_json())
    holder, key = rng.choice(list(places(document)))
    holder[key] = copy.deepcopy(rng.choice(ODD))
    try:
        loaded = load(document)
    except dnnjit.Error as error:
        assert len(str(error)) < 2000
    else:
        assert Graph.from_json(loaded.to_json()).key() == loaded.key()
