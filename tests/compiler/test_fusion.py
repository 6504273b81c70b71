"""How many kernels a graph takes, and how often they pass over its tensors."""

import sys
from collections import Counter

import pytest

from dnnjit._dtypes import DataType
from dnnjit._spec import Role
from dnnjit.ir import scalar
from dnnjit.ir.anchors import Contract
from tests import networks
from tests.compiler.interpreter import builder, interpret, kernels
from tests.sweeps import slow

HALF, FLOAT = DataType.HALF, DataType.FLOAT
X, W = [2, 8, 6, 6], [8, 8, 3, 3]


def per_channel(g, count):
    return [g.tensor([1, 8, 1, 1], None, FLOAT) for _ in range(count)]


def conv(g, x=None):
    return g.conv_fprop(x or g.tensor(X), g.tensor(W), 1)


def batchnorm(g, x):
    return g.batchnorm_inference_variance_ext(x, *per_channel(g, 4))


def diamond(g, x):
    return g.add(g.mul(x, g.sigmoid(x)), g.tanh(x))


KERNELS = {
    "conv, bias, activation": (1, lambda g: g.gelu(g.bias(conv(g), *per_channel(g, 1)))),
    "conv, batchnorm, residual, activation": (1, lambda g: g.swish(g.add(batchnorm(g, conv(g)), g.tensor(X)))),
    "batchnorm, ReLU": (1, lambda g: g.relu(batchnorm(g, g.tensor(X)))),
    "a diamond": (1, lambda g: diamond(g, g.exp(g.tensor(X)))),
    "a diamond in an epilogue": (1, lambda g: diamond(g, conv(g))),
    "two outputs of an epilogue": (1, lambda g: g.relu(conv(g).set_output(True))),
    "a transposed epilogue": (1, lambda g: g.relu(g.transpose(conv(g), [0, 2, 3, 1]))),
    "a cheap prologue": (1, lambda g: conv(g, g.relu(g.batchnorm_inference(g.tensor(X), *per_channel(g, 4))))),
    "views in a prologue": (1, lambda g: conv(g, g.upsample(g.tensor([2, 8, 3, 3]), [1, 1, 2, 2]))),
    "a reduction's prologue and epilogue": (
        1,
        lambda g: g.log(g.reduction(g.exp(g.tensor(X)), "add").set_dim([2, 8, 6, 1])),
    ),
    "dead work": (1, lambda g: [conv(g), g.neg(g.tensor(X))][1]),
    "a costly prologue": (2, lambda g: conv(g, g.gelu(g.tensor(X)))),
    "a prologue of two tensors": (2, lambda g: conv(g, g.add(g.tensor(X), g.tensor(X)))),
    "a result and its convolution": (2, lambda g: g.add(a := conv(g), conv(g, a))),
    "a result and its transpose": (2, lambda g: g.add(a := conv(g), g.transpose(a, [0, 1, 3, 2]))),
    "a pooled value on its input": (1, lambda g: g.mul(x := g.tensor(X), g.resample(x, "maxpool", 6))),
    "the same channels last": (2, lambda g: g.mul(x := g.tensor(X, [288, 1, 48, 8]), g.resample(x, "maxpool", 6))),
}


@pytest.mark.parametrize("name", KERNELS)
def test_kernel_counts(name):
    count, make = KERNELS[name]
    make(g := builder(HALF)).set_output(True)
    assert len(kernels(g)) == count
    assert all(fused.reason for fused in kernels(g))
    interpret(g)


def passes(g, is_gpu=True):
    """For each tensor, the places at which kernels load it and the kernels that store it."""
    tensors, loads, stores = g._resolved().tensors, Counter(), Counter()
    for fused in kernels(g, is_gpu):
        for counter, values in (
            (loads, [x.value for x in scalar.loads(fused.kernel.exprs)]),
            (stores, fused.kernel.writes),
        ):
            counter.update(value if value.position is None else tensors[value.position] for value in values)
    return loads, stores


def has_large_temporary(stores):
    return any(getattr(value, "role", None) is Role.VIRTUAL and value.count.hint > 8 for value in stores)


@pytest.mark.parametrize("is_gpu", [False, True])
def test_batchnorm_training_reads_twice_and_writes_once(is_gpu):
    g = builder(HALF)
    y, *statistics = g.batchnorm(x := g.tensor(X), *per_channel(g, 4), 1e-5, 0.1)
    for result in (y := g.relu(y), *statistics):
        result.set_output(True)
    loads, stores = passes(g, is_gpu)
    assert (loads[x], stores[y], len(kernels(g, is_gpu))) == (2, 1, 2) and not has_large_temporary(stores)


@pytest.mark.parametrize("is_gpu", [False, True])
@pytest.mark.parametrize("kind", ["saved", "recomputed", "after ReLU"])
def test_batchnorm_backward_reads_twice(kind, is_gpu):
    g = builder(HALF)
    dy, x, (scale, bias, *saved) = g.tensor(X), g.tensor(X), per_channel(g, 4)
    loss = g.relu_backward(dy, g.batchnorm_inference(x, *saved, scale, bias)) if kind == "after ReLU" else dy
    for result in g.batchnorm_backward(loss, x, scale, *([] if kind == "recomputed" else saved)):
        result.set_output(True)
    loads, stores = passes(g, is_gpu)
    assert (loads[x], loads[dy], len(kernels(g, is_gpu))) == (2, 2, 2) and not has_large_temporary(stores)


@pytest.mark.parametrize("weights", [1, 4])
def test_prelu_backward_reads_once(weights):
    g = builder(HALF)
    dy, x = (g.tensor([256, 4, 1, 1, 8723]) for _ in range(2))
    for result in g.prelu_backward(dy, x, g.tensor([weights])):
        result.set_output(True)
    loads, _ = passes(g)
    assert (loads[x], loads[dy], len(kernels(g))) == (1, 1, 1)


def test_what_is_only_picked_and_rounded_is_stored_rounded():
    def stored(mode):
        g = builder(HALF)
        y = g.resample(g.upsample(g.relu(conv(g)), [1, 1, 2, 2]), mode, 2)
        conv(g, y).set_output(True)
        interpret(g)
        return kernels(g)[0].kernel.writes[0].dtype

    assert (stored("maxpool"), stored("avgpool_include_padding")) == (HALF, FLOAT)


def kernels_after_binding(g, parameters, is_gpu):
    """Those that do not depend on the parameters alone."""
    tensors, constant, left = g._resolved().tensors, set(), []
    for fused in kernels(g, is_gpu):
        reads = fused.kernel.reads
        if all(x in constant if x.position is None else tensors[x.position] in parameters for x in reads):
            constant.update(fused.kernel.writes)
        else:
            left.append(fused.kernel)
    return left


@pytest.mark.parametrize("is_gpu", [False, True])
def test_resnet50_takes_a_kernel_for_each_layer(is_gpu):
    parameters = set(networks.resnet50(g := builder(HALF)))
    # The convolutions, the first pooling and the classifier. The last convolution gathers the mean of its one image.
    assert len(kernels_after_binding(g, parameters, is_gpu)) == 53 + 1 + 1


def test_work_on_weights_has_kernels_of_its_own():
    g = builder(HALF)
    w, gain = g.tensor(W), g.tensor([8, 1, 1, 1])
    g.relu(g.conv_fprop(g.tensor(X), g.mul(w, g.rsqrt(gain)), 1)).set_output(True)
    (kernel,) = kernels_after_binding(g, {w, gain}, is_gpu=True)
    assert isinstance(kernel.anchor.operands[1], scalar.Load)


def test_a_training_step_feeds_its_products_plain_loads():
    networks.resnet18_step(g := builder(HALF))
    found = [fused.kernel.anchor for fused in kernels(g)]
    products = [anchor for anchor in found if isinstance(anchor, Contract)]
    with_prologue = [anchor for anchor in products if not all(isinstance(x, scalar.Load) for x in anchor.operands)]
    assert len(with_prologue) == 1  # the first layer's weight gradient, whose loss nothing else reads
    # Each of the 20 batchnorms takes at most two passes in each direction.
    assert len(found) - len(products) <= 4 * 20 + 3


def chain(g, nodes):
    x = g.tensor(X)
    for at in range(nodes):
        x = g.relu(x) if at % 2 else g.add(x, 0.5)
    return x


def layers(g, nodes):
    x = g.tensor(X)
    for _ in range(nodes // 4):
        x = g.relu(g.add(batchnorm(g, conv(g, x)), x))
        assert x.get_dim() == X and x.get_data_type()  # as a tracer asks of every result
    return x


def fan(g, nodes):
    x = g.exp(g.tensor(X))
    return g.concatenate([g.add(x, at) for at in range(nodes)], 1)


def shuffles(g, nodes):
    x = g.tensor([6, 5, 7])
    for _ in range(nodes // 2):
        x = g.reshape(g.transpose(x, [2, 0, 1])).set_dim([6, 5, 7])
    return x


def calls(work):
    """The Python and C calls that some work makes: a measure of its time that does not vary."""
    count = 0

    def counted(frame, event, argument):
        nonlocal count
        count += 1

    sys.setprofile(counted)
    try:
        work()
    finally:
        sys.setprofile(None)
    return count


@pytest.mark.parametrize(
    ("make", "nodes"), [(layers, 40), *(slow(x, n) for x in (layers, chain, fan, shuffles) for n in (100, 500))]
)
def test_work_grows_in_step_with_the_graph(make, nodes):
    def build(size):
        make(g := builder(HALF), size).set_output(True)
        assert kernels(g)

    assert calls(lambda: build(10 * nodes)) <= 12 * calls(lambda: build(nodes))


@pytest.mark.parametrize("nodes", [1500, slow(10_000)])
def test_a_long_chain_needs_no_recursion(nodes):
    chain(g := builder(FLOAT), nodes).set_output(True)
    assert len(kernels(g)) <= 10_000 // 40


@pytest.mark.parametrize("make", [chain, fan, shuffles])
def test_graphs_too_large_for_one_kernel_are_right(make):
    make(g := builder(FLOAT), 120).set_output(True)
    assert len(kernels(g)) > 1
    interpret(g)
