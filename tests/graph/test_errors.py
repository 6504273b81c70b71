"""An invalid graph is refused, with a message that names the node, the tensor and the numbers."""

import random

import pytest

import dnnjit
from dnnjit import GraphError, data_type
from tests.compiler.interpreter import builder, interpret
from tests.random_graphs import grow

X, C = [2, 4, 6, 6], [1, 4, 1, 1]

# What to do, given the graph and a way to make tensors, and what the message must hold.
INVALID = [
    (lambda g, t: g.conv_fprop(t(1, 1, 2), t(1, 1, 3), stride=2, name="c"), ["'c'", "spans 3", "longer", ": 2"]),
    (lambda g, t: g.conv_fprop(t(1, 7, 5), t(4, 2, 1)), ["2 channels", "the 7"]),
    (lambda g, t: g.conv_fprop(t(1, 6, 5), t(4, 2, 1)), ["3 groups", "4 filters"]),
    (lambda g, t: g.conv_fprop(t(*X), t(4, 4, 3)), ["[2, 4, 6, 6]", "[4, 4, 3]"]),
    (lambda g, t: g.conv_fprop(t(*X), t(4, 4, 3, 3), stride=0), ["stride", "[0, 0]"]),
    (lambda g, t: g.conv_fprop(t(*X), t(4, 4, 3, 3), [1, 1, 1]), ["2 numbers", "[1, 1, 1]"]),
    (lambda g, t: g.conv_fprop(t(*X), t(4, 4, 3, 3), -1), ["padding", "-1"]),
    (lambda g, t: g.conv_fprop(t(*X), t(4, 4, 3, 3), 1.5), ["padding", "1.5"]),
    (lambda g, t: g.conv_fprop(t(*X), t(4, 4, 3, 3), 1, pre_padding=1), ["either padding"]),
    (lambda g, t: g.conv_fprop(t(*X), t(4, 4, 3, 3)).set_dim(X), ["[2, 4, 6, 6]", "[2, 4, 4, 4]"]),
    (lambda g, t: g.conv_dgrad(t(*X), t(4, 4, 3, 3)).set_dim(X), ["[2, 4, 4, 4]", "loss"]),
    (lambda g, t: g.conv_wgrad(t(*X), t(3, 4, 4, 4)), ["[3, 4, 4, 4]", "loss"]),
    (lambda g, t: g.matmul(t(3, 4), t(5, 6)), ["[3, 4]", "[5, 6]"]),
    (lambda g, t: g.matmul(t(2, 3, 4), t(5, 4, 6)), ["batch", "[5, 4, 6]"]),
    (lambda g, t: g.batchnorm(t(1, 256, 1, 1), t(1, 256, 1, 1), 0)[0], ["[1, 256, 1, 1]", "only 1 value"]),
    (lambda g, t: g.batchnorm(t(*X), t(4), t(4))[0], ["[4]", "rank"]),
    (lambda g, t: g.batchnorm(t(*X), t(*C), t(*C), t(*C))[0], ["together"]),
    (lambda g, t: g.batchnorm(t(*X), t(*C), t(*C), epsilon=t(*C))[0], ["one element"]),
    (lambda g, t: g.batchnorm_backward(t(*X), t(*X), t(*C), t(*X), t(*C))[0], ["statistics", "[1, 4, 1, 1]"]),
    (lambda g, t: g.bias(t(2, 6, 6, 6), t(6)), ["[6]", "rank"]),
    (lambda g, t: g.add(t(2, 3), t(3, 2)), ["[2, 3]", "[3, 2]", "broadcast"]),
    (lambda g, t: g.add(t(2), "3"), ["not a str"]),
    (lambda g, t: g.add(t(2), None), ["NoneType"]),
    (lambda g, t: g.add(t(2), 10**400), ["too large"]),
    (lambda g, t: g.add(t(2), dnnjit.Graph().tensor([2])), ["another graph"]),
    (lambda g, t: g.pointwise(t(2), mode="add"), ["2 inputs, not 1"]),
    (lambda g, t: g.pointwise(t(2), mode="mish"), ["'mish'", "RELU_FWD"]),
    (lambda g, t: g.relu(t(2), lower_clip=2, upper_clip=1), ["lower_clip 2.0", "upper_clip 1.0"]),
    (lambda g, t: g.softplus(t(2), 0), ["softplus_beta", "0"]),
    (lambda g, t: g.gen_index(t(2, 3), 2), ["axis 2"]),
    (lambda g, t: g.prelu(t(*X), t(3)), ["[3]", "each channel"]),
    (lambda g, t: g.reduction(t(*X), "add"), ["set_dim"]),
    (lambda g, t: g.reduction(t(*X), "add").set_dim([2, 2, 1, 1]), ["[2, 2, 1, 1]"]),
    (lambda g, t: g.resample(t(*X), "maxpool", 2, padding=2), ["smaller than the window"]),
    (lambda g, t: g.resample_backward(t(*X), t(*X), "maxpool", 2), ["[2, 4, 3, 3]"]),
    (lambda g, t: g.reshape(t(2, 3)).set_dim([7]), ["[2, 3]", "[7]"]),
    (lambda g, t: g.transpose(t(2, 3), [0, 0]), ["[0, 0]", "permutation"]),
    (lambda g, t: g.slice(t(2, 3), [slice(2, 2)]), ["empty"]),
    (lambda g, t: g.concatenate([t(2, 3), t(3, 2)], 0), ["[2, 3]", "[3, 2]", "axis 0"]),
    (lambda g, t: g.neg(t(2, 0)), ["[2, 0]"]),
    (lambda g, t: g.neg(t(*[1] * 9)), ["9 dimensions", "limit is 8"]),
    (lambda g, t: g.neg(t(2**30, 2**30)), ["2^48"]),
    (lambda g, t: g.add(t(2**40, 1), t(1, 2**40)), ["2^48"]),
    (lambda g, t: g.neg(t(2, 3).set_stride([1])), ["1 strides"]),
    (lambda g, t: g.neg(t(2, 3).set_stride([-3, 1])), ["negative"]),
    (lambda g, t: g.neg(t(2, 3)).set_stride([1, 1]), ["overlaps itself"]),
    (lambda g, t: g.neg(t(2).set_is_virtual(True)), ["no operation computes"]),
    (lambda g, t: g.neg(t(2).set_is_pass_by_value(True)), ["one element"]),
    (lambda g, t: g.neg(t(1)).set_is_pass_by_value(True), ["passed by value", "result"]),
    (lambda g, t: g.neg(t(2).set_alignment(3)), ["power of two"]),
    (lambda g, t: g.neg(t(2).set_data_type("complex64")), ["complex64", "BFLOAT16"]),
    (lambda g, t: g.add(t(2).set_uid(9), t(2).set_uid(9)), ["uid 9"]),
]


@pytest.mark.parametrize(("make", "words"), INVALID, ids=[words[-1] for _, words in INVALID])
def test_invalid_graph(make, words):
    g = dnnjit.Graph()
    with pytest.raises(GraphError) as caught:
        make(g, lambda *dims: g.tensor(dims)).set_output(True)
        g.validate()
    assert all(word in str(caught.value) for word in words), caught.value


def test_a_graph_needs_an_output():
    g = dnnjit.Graph()
    with pytest.raises(GraphError, match="no operations"):
        g.validate()
    y = g.neg(g.tensor([2]))
    with pytest.raises(GraphError, match="set_output"):
        g.validate()
    y.set_output(True)
    g.validate()


def test_the_limit_on_nodes():
    g = dnnjit.Graph()
    x = g.tensor([2])
    for _ in range(50_000):
        g.neg(x)
    with pytest.raises(GraphError, match="50,000 nodes"):
        g.neg(x)


def test_a_refused_call_leaves_no_tensor_behind():
    g = dnnjit.Graph()
    x = g.tensor([2])
    for refused in (lambda: g.tensor([0], name="x"), lambda: g.add(1, "a"), lambda: g.neg(x, compute_data_type="text")):
        with pytest.raises(GraphError):
            refused()
    assert list(g._tensors.values()) == [x]


def test_a_result_is_described_before_later_nodes_are_complete():
    g = builder(data_type.HALF)
    x = g.tensor(X)
    y = g.relu(x)
    g.reduction(y, "add")
    assert (y.get_dim(), y.get_data_type()) == (X, data_type.FLOAT)
    g.conv_fprop(y, g.tensor([4, 4, 1, 1]))
    x.set_dim([3, 4, 6, 6])
    assert (y.get_dim(), y.get_data_type()) == ([3, 4, 6, 6], data_type.HALF)


def test_a_damaged_graph_is_refused_or_right():
    """Random graphs with one tensor's dimensions changed: no other exception, and no wrong result."""
    refused = 0
    for seed in range(400):
        g, rng = grow(builder(data_type.FLOAT), seed, limit=200, steps=(1, 3)), random.Random(seed)
        victim = rng.choice([x for x in g._resolved().tensors if x._declared.value is None])
        dims = victim.get_dim()
        at = rng.randrange(len(dims))
        dims[at : at + 1] = rng.choice([[], [1], [dims[at] + 1], [1, dims[at]], [2 * dims[at]]])
        try:
            victim.set_dim(dims).set_stride([])
            g._validated()
        except GraphError:
            refused += 1
        else:
            interpret(g, is_dynamic=seed % 2 == 0)
    assert 100 < refused < 350
