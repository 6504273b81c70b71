"""Layers shaped like those of real networks, which reach the tuned paths, under any tile and split."""

import math
import random
import zlib

import pytest

from dnnjit import data_type, knob_type
from tests.random_graphs import describe
from tests.support import BFLOAT16, FLOAT, HALF, LAYOUTS, check, new_graph, output, tensor
from tests.sweeps import sampled

CHANNELS = (1, 3, 4, 8, 16, 24, 32, 40, 48, 64, 64, 96, 128, 130, 192, 256)
SIDES = (1, 2, 4, 7, 8, 9, 14, 16, 19, 28, 32, 56, 130)


def _geometry(rng, work):
    """The image, the filter, the result and the keywords of a convolution of up to `work` multiply-adds."""
    while True:
        rank, channels, filters = rng.choice([1, 2, 2, 2, 2, 3]), rng.choice(CHANNELS), rng.choice(CHANNELS)
        groups = rng.choice([1] * 5 + [channels, math.gcd(channels, filters, rng.choice([2, 4, 32]))])
        filters = channels * rng.choice([1, 1, 2]) if groups == channels > 1 else filters
        taps, stride, dilation = rng.choice([1, 1, 2, 3, 3, 3, 5, 7]), rng.choice([1, 1, 2]), rng.choice([1] * 5 + [2])
        padding, side = rng.choice([0, *[taps // 2 * dilation] * 3]), rng.choice(SIDES)
        x = [rng.choice([1, 2, 3, 8]), channels, *(rng.choice([side, side, rng.choice(SIDES)]) for _ in range(rank))]
        w = [filters, channels // groups, *[taps] * rank]
        y = [x[0], filters, *((size + 2 * padding - (taps - 1) * dilation - 1) // stride + 1 for size in x[2:])]
        if min(y) > 0 and math.prod(y) * math.prod(w[1:]) <= work and max(map(math.prod, (x, w, y))) <= work / 40:
            return x, w, y, {"padding": padding, "stride": stride, "dilation": dilation}


def random_layer(device, seed):
    rng = random.Random(seed)
    dtype, layout = rng.choice([FLOAT, FLOAT, HALF, HALF, BFLOAT16, data_type.INT8]), rng.choice(LAYOUTS)
    g = new_graph(device, dtype, is_dynamic_shape_enabled=rng.random() < 0.25).set_weights_vary(seed % 2)
    x, w, y, geometry = _geometry(rng, 4e6 if device.startswith("sim") else 3e7)

    def new(dims):
        return tensor(g, dims, layout if rng.random() < 0.93 else rng.choice(LAYOUTS))

    def per_channel(dims):
        return tensor(g, [1, dims[1], *[1] * (len(dims) - 2)], dtype=FLOAT)

    def operand(dims):
        if not dtype.is_float or rng.random() < 0.75:
            return new(dims)
        return g.relu(g.bias(new(dims), per_channel(dims)))

    result = rng.choice(
        [
            lambda: g.conv_fprop(operand(x), new(w), **geometry),
            lambda: g.conv_fprop(operand(x), new(w), **geometry),
            lambda: g.conv_dgrad(operand(y), new(w), **geometry).set_dim(x),
            lambda: g.conv_wgrad(operand(x), operand(y), **geometry).set_dim(w),
        ]
    )()
    dims = result.get_dim()
    if rng.random() < 0.6:
        result = g.bias(result, per_channel(dims))
        result = g.relu(g.add(result, new(dims)) if rng.random() < 0.5 else result, 0.25)
    output(result, dtype=None if dtype.is_float else data_type.INT32)
    if rng.random() < 0.6:
        choices = {knob_type.TILE: range(99), knob_type.SPLIT_K: (0, 0, 1, 2, 3, 8)}
        knobs = {
            k.type: [n for n in choices[k.type] if k.min_value <= n <= k.max_value] for k in g.get_knobs_for_engine(0)
        }
        g.create_execution_plan(0, {knob: rng.choice(numbers) for knob, numbers in knobs.items()})
        g.build_plan_at_index(g.get_execution_plan_count() - 1)
    return g


@pytest.mark.devices("cpu", "sim:gfx1030", "sim:sm_90")
@pytest.mark.parametrize("number", sampled(range(60), [0]))
def test_random_layer(number, device):
    seed = zlib.crc32(device.encode()) % 1000 * 1000 + number
    g = random_layer(device, seed)
    try:
        check(g, seed=seed)
    except Exception as error:
        error.add_note(f"seed {seed}\n{describe(g)}")
        raise
