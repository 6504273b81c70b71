"""A broad sample of graphs, small enough for the float64 reference, to verify on a card before anything is timed."""

import functools
import itertools

from dnnjit import data_type, norm_forward_phase, reduction_mode
from tests import random_graphs
from tests.support import FLOATS, LAYOUTS, new_graph, output, tensor


def _forward(x, w, **geometry):
    def build(g, given):
        bias = given([1, w[0], *[1] * (len(w) - 2)])
        return [g.relu(g.bias(g.conv_fprop(given(x), given(w), **geometry), bias))]

    return build


def _channel_parameters(given, channels, count):
    return [given([1, channels, 1, 1], data_type.FLOAT) for _ in range(count)]


def _prologue(g, given):
    normalised = g.relu(g.batchnorm_inference(given([2, 32, 9, 9]), *_channel_parameters(given, 32, 4)))
    return [g.swish(g.add(g.conv_fprop(normalised, given([32, 32, 3, 3]), padding=1), given([2, 32, 9, 9])))]


def _data_gradient(g, given):
    return [g.conv_dgrad(given([2, 48, 7, 7]), given([48, 32, 3, 3]), padding=1, stride=2).set_dim([2, 32, 14, 14])]


def _weight_gradient(g, given):
    return [g.conv_wgrad(given([8, 32, 14, 14]), given([8, 48, 14, 14]), padding=1).set_dim([48, 32, 3, 3])]


def _batchnorm(g, given):
    return g.batchnorm(given([8, 35, 9, 9]), *_channel_parameters(given, 35, 2), None, None, 1e-5, None)


def _layernorm(g, given):
    return g.layernorm(norm_forward_phase.TRAINING, given([37, 768]), given([1, 768]), given([1, 768]), 1e-5)


GRAPHS = {
    "3x3": _forward([2, 64, 14, 14], [96, 64, 3, 3], padding=1),
    "1x1 strided": _forward([2, 128, 14, 14], [256, 128, 1, 1], stride=2),
    "first layer": _forward([2, 3, 32, 32], [64, 3, 7, 7], padding=3, stride=2),
    "ragged": _forward([3, 21, 11, 13], [37, 21, 3, 2], padding=[2, 1], dilation=[2, 1]),
    "depthwise": _forward([2, 48, 14, 14], [48, 1, 3, 3], padding=1),
    "grouped": _forward([2, 32, 9, 9], [32, 4, 3, 3], padding=1),
    "3-D": _forward([1, 16, 4, 6, 6], [24, 16, 3, 3, 3], padding=1),
    "prologue and residual": _prologue,
    "data gradient": _data_gradient,
    "weight gradient": _weight_gradient,
    "matmul": lambda g, given: [g.gelu(g.matmul(given([3, 130, 72]), given([1, 72, 200])))],
    "diamond": lambda g, given: [g.mul(x := given([3, 17, 9, 11]), g.sigmoid(x))],
    "batchnorm training": _batchnorm,
    "layernorm": _layernorm,
    "reduction": lambda g, given: [g.reduction(given([4, 8, 60, 60]), reduction_mode.ADD).set_dim([1, 8, 1, 1])],
}


def _named(name, dtype, layout, device):
    g = new_graph(device, dtype)
    output(*GRAPHS[name](g, lambda dims, own_type=None: tensor(g, dims, layout, own_type)))
    return g


def _integer(device):
    g = new_graph(device, data_type.INT8)
    y = g.conv_fprop(tensor(g, [2, 64, 9, 9], "last"), tensor(g, [48, 64, 3, 3], "last"), padding=1)
    output(y, dtype=data_type.INT32)
    return g


def _random(seed, device):
    g = new_graph(device, FLOATS[seed % len(FLOATS)])
    random_graphs.grow(g, seed)
    return g


def checks(is_small):
    """Names, each with a function from a device's name to a graph."""
    variants = list(itertools.product(FLOATS, LAYOUTS))
    for position, name in enumerate(GRAPHS):
        for dtype, layout in [variants[position % len(variants)]] if is_small else variants:
            yield f"{name}, {dtype.value}, channels {layout}", functools.partial(_named, name, dtype, layout)
    yield "3x3, int8", _integer
    for seed in range(2 if is_small else 30):
        yield f"random graph {seed}", functools.partial(_random, seed)
