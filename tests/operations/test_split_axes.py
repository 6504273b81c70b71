"""Epilogues that follow a reshape, so that their loads and stores divide the kernel's own coordinates."""

import random

import pytest

from dnnjit.ir import layouts
from tests.support import FLOAT, HALF, LAYOUTS, check, new_graph, output, tensor

PRODUCERS = {
    "matmul": lambda g, new: g.matmul(new(36, 16), new(16, 24)),
    "thin matmul": lambda g, new: g.matmul(new(4, 36, 40), new(40, 2)),
    "convolution": lambda g, new: g.conv_fprop(new(4, 32, 12, 12), new(32, 32, 3, 3), 1),
    "depthwise": lambda g, new: g.conv_fprop(new(4, 12, 8, 6), new(12, 1, 3, 3), 1),
    "data gradient": lambda g, new: g.conv_dgrad(new(4, 8, 6, 4), new(8, 12, 3, 3), 1, 2).set_dim([4, 12, 12, 8]),
    "weight gradient": lambda g, new: g.conv_wgrad(new(9, 12, 20, 20), new(9, 8, 17, 17)),
    "reduction": lambda g, new: g.reduction(new(12, 30, 18), "add").set_dim([12, 1, 18]),
    "batchnorm": lambda g, new: g.batchnorm(new(4, 12, 6, 4), new(1, 12, 1, 1), 0)[0].set_output(True),
    "map": lambda g, new: g.neg(new(12, 6, 20)).set_output(True),
}


def split(size, rng):
    factors = [n for n in range(2, size) if size % n == 0]
    return [n := rng.choice(factors), *split(size // n, rng)] if factors and rng.random() < 0.6 else [size]


def graph(device, producer, seed):
    rng = random.Random(seed)
    layout, dims = rng.choice(LAYOUTS), [0] * 9
    g = new_graph(device, rng.choice([FLOAT, HALF]), is_dynamic_shape_enabled=rng.random() < 0.5)
    y = PRODUCERS[producer](g, lambda *sizes: tensor(g, sizes, layout))
    innermost = layouts.order_of(y.get_dim(), y.get_stride())[-1]
    while not len(y.get_dim()) < len(dims) <= 8:
        dims = [n for axis, size in enumerate(y.get_dim()) for n in ([size] if axis == innermost else split(size, rng))]
    z = g.add(g.reshape(y).set_dim(dims), g.tensor([rng.choice([1, size]) for size in dims]))
    order = rng.sample(range(len(dims)), len(dims)) if rng.random() < 0.5 else range(len(dims))
    output(g.relu(z).set_stride(layouts.packed(dims, order)))
    return g


@pytest.mark.devices("cpu", "sim:gfx942")
def test_after_a_matmul(device):
    check(graph(device, "matmul", 1))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("producer", PRODUCERS)
@pytest.mark.parametrize("device", ["cpu", "sim:gfx942", "sim:gfx1201"])
def test_after_every_kind_of_kernel(device, producer, seed):
    check(graph(device, producer, f"{device} {producer} {seed}"))
