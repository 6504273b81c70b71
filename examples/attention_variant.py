"""A kind of attention that no library has, as one kernel.

Its scores are capped, each head prefers near keys by a learned table, and a query sees a window of its own document
and the first few tokens.

    python examples/attention_variant.py [--device sim:gfx942] [--source]
"""

import argparse

import numpy as np

import dnnjit
from dnnjit import ops

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--device", default="cpu")
parser.add_argument("--source", action="store_true", help="print the kernel's source too")
arguments = parser.parse_args()
HEADS, LENGTH, SIZE, WINDOW, ANCHORS, CAP = 2, 96, 32, 24, 4, 5.0


@dnnjit.jit(device=arguments.device)
def attend(q, k, v, nearness, document):
    def score_mod(score, batch, head, i, j):
        score = CAP * ops.tanh(score / CAP) + nearness[head, i - j + LENGTH]
        is_near = (document[i] == document[j]) & (i - j < WINDOW)
        return ops.where((j <= i) & (is_near | (j < ANCHORS)), score, -np.inf)

    return ops.attention(q, k, v, score_mod=score_mod)


def written_out(q, k, v, nearness, document):
    """The same in float64, with every score in memory."""
    i, j = np.indices((LENGTH, LENGTH))
    scores = q.astype(np.float64) @ k.swapaxes(-1, -2) / np.sqrt(SIZE)
    scores = CAP * np.tanh(scores / CAP) + nearness[:, i - j + LENGTH]
    is_seen = (j <= i) & (((document[i] == document[j]) & (i - j < WINDOW)) | (j < ANCHORS))
    weights = np.exp(scores) * is_seen
    return weights @ v / weights.sum(-1, keepdims=True)


rng = np.random.default_rng(0)
q, k, v = rng.standard_normal((3, 1, HEADS, LENGTH, SIZE), np.float32)
inputs = q, k, v, rng.standard_normal((HEADS, 2 * LENGTH), np.float32), np.sort(rng.integers(0, 3, LENGTH, np.int32))

graph = attend.graph(*inputs)
(kernel,) = graph.kernels
print(kernel.source if arguments.source else graph.explain())

result, expected = attend(*inputs), written_out(*inputs)
np.testing.assert_allclose(result, expected, rtol=0, atol=1e-5)
print(f"one kernel, {kernel.name}: ok (the greatest error is {np.abs(result - expected).max():.1e})")
