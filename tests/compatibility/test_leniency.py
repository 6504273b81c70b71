"""What the first release accepted without promising to."""

import json
import pickle

import pytest

import dnnjit


def test_a_named_mode_ignores_the_parameters_of_others_but_takes_no_mode():
    g = dnnjit.Graph()
    x = g.tensor([2, 2])
    g.sigmoid(x, swish_beta=2.0, axis=None).set_output(True)
    assert g._resolved().spec.nodes[0].attrs == {"mode": "SIGMOID_FWD"}
    with pytest.raises(TypeError, match="mode"):
        g.bias(x, 1.0, mode="MUL")


def test_any_node_in_json_may_have_an_axis():
    g = dnnjit.Graph()
    g.matmul(g.tensor([2, 2]), g.tensor([2, 2])).set_output(True)
    document = json.loads(g.to_json())
    document["nodes"][0]["inputs"]["axis_tensor_uid"] = 0
    assert dnnjit.Graph.from_json(json.dumps(document)).key() == g.key()


@pytest.mark.parametrize(
    "kind",
    ["convolution_mode", "norm_forward_phase", "padding_mode", "pointwise_mode", "reduction_mode", "resample_mode"],
)
def test_pickled_modes_load(kind):
    member = next(iter(getattr(dnnjit, kind)))
    assert pickle.loads(f"cdnnjit.graph.enums\n{type(member).__name__}\n(V{member.name}\ntR.".encode()) is member
