"""A linear layer whose weights are in NF4, a format that dnnjit knows nothing of, as one kernel.

NF4, from QLoRA, has 16 levels at quantiles of a normal distribution, and a scale for every 64 weights.

    python examples/nf4.py [--device sim:gfx942] [--rows 1] [--source]
"""

import argparse
from statistics import NormalDist

import numpy as np

import dnnjit
from dnnjit import ops

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--device", default="cpu")
parser.add_argument("--rows", type=int, default=1)
parser.add_argument("--source", action="store_true", help="print the kernel's source too")
arguments = parser.parse_args()
INPUTS, OUTPUTS, BLOCK = 512, 768, 64


@dnnjit.jit(device=arguments.device)
def linear(x, packed, scales, levels):
    codes = ops.concatenate([(packed >> 4)[..., None], (packed & 15)[..., None]], 2)
    weights = levels[codes].reshape(OUTPUTS, -1, BLOCK) * scales[..., None]
    return x @ weights.reshape(OUTPUTS, INPUTS).T


def nf4_levels():
    """Seven below zero and eight above it, from -1 to 1."""
    below, above = ([NormalDist().inv_cdf(p) for p in np.linspace(0.5, 0.9677083, count + 1)] for count in (7, 8))
    return (np.concatenate([np.negative(below[:0:-1]), above]) / above[-1]).astype(np.float32)


rng, levels = np.random.default_rng(0), nf4_levels()
x, blocks = (
    rng.standard_normal(dims, np.float32) for dims in ((arguments.rows, INPUTS), (OUTPUTS, INPUTS // BLOCK, BLOCK))
)
scales = np.abs(blocks).max(-1, keepdims=True)
codes = np.abs((blocks / scales)[..., None] - levels).argmin(-1).astype(np.uint8)
inputs = x, (codes[..., ::2] << 4 | codes[..., 1::2]).reshape(OUTPUTS, -1), scales[..., 0], levels

graph = linear.graph(*inputs)
(kernel,) = graph.kernels
print(kernel.source if arguments.source else graph.explain())

result, weights = linear(*inputs), (levels[codes].astype(np.float64) * scales).reshape(OUTPUTS, INPUTS)
error = np.abs(result - x @ weights.T)
assert np.all(error <= INPUTS * 2.0**-24 * (np.abs(x) @ np.abs(weights.T)))
print(f"one kernel, {kernel.name}: ok (the greatest error is {error.max():.1e})")
