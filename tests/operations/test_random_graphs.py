"""Random graphs give the reference's result on every device. Each device draws graphs of its own."""

import zlib

import pytest

from dnnjit import data_type
from tests.random_graphs import CONVOLUTIONS, EVERYTHING, describe, grow
from tests.support import BFLOAT16, FLOAT, HALF, check, new_graph
from tests.sweeps import sampled

TYPES = [FLOAT, HALF, BFLOAT16, HALF, FLOAT, data_type.INT8, HALF, FLOAT, data_type.DOUBLE, BFLOAT16, HALF]
# Sizes below, at and just past those of vectors and tiles.
SIZES = (1, 2, 3, 4, 7, 8, 16, 17, 24, 32, 33, 64, 70)


def random_graph(device, seed):
    g = new_graph(device, TYPES[seed % 11], is_dynamic_shape_enabled=seed % 4 == 0)
    kinds = CONVOLUTIONS if seed % 3 == 0 else EVERYTHING
    return grow(g, seed, steps=(1, 4), kinds=kinds, sizes=SIZES, limit=12000, mixed_types=seed % 7 == 0)


@pytest.mark.devices("cpu", "sim:gfx90a", "sim:gfx1100")
@pytest.mark.parametrize("number", sampled(range(60), [0]))
def test_random_graph(number, device):
    seed = zlib.crc32(device.encode()) % 1000 * 1000 + number
    g = random_graph(device, seed)
    try:
        verdict = check(g, seed=seed, may_be_inconclusive=True).check()
    except Exception as error:
        error.add_note(f"seed {seed}\n{describe(g)}")
        raise
    if verdict.is_inconclusive:
        pytest.skip(f"seed {seed} gives an ill-conditioned graph: {verdict}")
