"""Attention under @jit, and the score functions of `attention`, against NumPy in float64."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import dnnjit
from dnnjit import GraphError, NotSupportedError, ops

B, H, SQ, SKV, D = 2, 4, 6, 9, 4
INF = float("inf")
rng = np.random.default_rng(0)


def signed(*dims, dtype=np.float32):
    return rng.standard_normal(dims).astype(dtype)


Q, K, V = signed(B, H, SQ, D), signed(B, H, SKV, D), signed(B, H, SKV, D)
SLOPES, REL, BIAS = signed(H), signed(H, 2 * SKV), signed(B, H, SQ, SKV)
DOC = np.array([0, 0, 1, 1, 1, 2, 2, 2, 2], np.int32)


def expected(q, k, v, score_mod=None, scale=None):
    q, k, v = (np.asarray(x, np.float64) for x in (q, k, v))
    scores = q @ k.swapaxes(-1, -2) * (q.shape[-1] ** -0.5 if scale is None else scale)
    scores = score_mod(scores, *np.indices(scores.shape)) if score_mod else scores
    weights = np.exp(scores - np.maximum(scores.max(-1, keepdims=True), -1e300))
    return weights @ v / np.maximum(weights.sum(-1, keepdims=True), 1e-300)


def main_kernels(graph):
    return [kernel.name for kernel in graph.kernels if kernel.purpose == "main"]


def variants(xp, slopes, rel, bias, doc):
    return {
        "alibi": lambda s, b, h, i, j: s + slopes[h] * abs(i - j),
        "documents": lambda s, b, h, i, j: xp.where((doc[i] == doc[j]) & ~(j > i + 1), s, -INF),
        "tables": lambda s, b, h, i, j: xp.tanh(s + bias[b, h, i, j]) * 3 + rel[h, i - j + SKV],
        "blocks": lambda s, b, h, i, j: xp.where(((i - j) // 2 % 3 == 1) | (j // 4 == 0), s * slopes[h // 2], -INF),
    }


@pytest.mark.parametrize("name", ["alibi", "documents", "tables", "blocks"])
def test_a_score_function_reads_traced_values_in_one_kernel(name):
    @dnnjit.jit
    def attend(q, k, v, *tables):
        return ops.attention(q, k, v, score_mod=variants(ops, *tables)[name])

    given = (Q, K, V, SLOPES, REL, BIAS, DOC)
    np.testing.assert_allclose(attend(*given), expected(Q, K, V, variants(np, *given[3:])[name]), atol=1e-5)
    assert len(main_kernels(attend.graph(*given))) == 1


def test_a_score_function_reads_the_arrays_that_it_names_at_each_call():
    local = signed(SKV)

    def bump(j, table=REL):
        return local[j] + table[1, j]

    def score_mod(s, b, h, i, j):
        return s * SLOPES[h] + bump(j) + BIAS

    for _ in range(2):
        result = ops.attention(Q, K, V, score_mod=score_mod)
        np.testing.assert_allclose(result, expected(Q, K, V, score_mod), atol=1e-5)
        local[:] = signed(SKV)


def test_a_graphs_score_function_reads_its_tensors():
    g = dnnjit.Graph()
    arrays = (Q, K, V, SLOPES, REL)
    q, k, v, slopes, rel = tensors = [g.tensor_like(x) for x in arrays]
    o = g.attention(q, k, v, score_mod=lambda s, b, h, i, j: ops.exp(slopes)[h] * s + rel[h, j - i]).set_output(True)
    result = np.full(Q.shape, np.nan, np.float32)
    g.execute({**dict(zip(tensors, arrays)), o: result})
    wanted = expected(Q, K, V, lambda s, b, h, i, j: np.exp(SLOPES)[h] * s + REL[h, j - i])
    np.testing.assert_allclose(result, wanted, atol=1e-5)


@settings(max_examples=4, derandomize=True, deadline=None)
@given(st.lists(st.lists(st.integers(-2, 2), min_size=5, max_size=5), min_size=1, max_size=2))
def test_any_affine_index_picks_what_numpy_picks(rows):
    table = signed(*[41] * len(rows))

    def score_mod(s, *places):
        return s + table[tuple(sum(n * x for n, x in zip(row, places)) + row[4] for row in rows)]

    np.testing.assert_allclose(ops.attention(Q, K, V, score_mod=score_mod), expected(Q, K, V, score_mod), atol=1e-5)


@pytest.mark.parametrize(
    ("score_mod", "error", "message"),
    [
        (lambda s, b, h, i, j: s + SLOPES[j], GraphError, r"from 0 to 8, outside axis 0 .* \[4\]"),
        (lambda s, b, h, i, j: s + SLOPES[-j], GraphError, "from -8 to 0"),
        (lambda s, b, h, i, j: s + SLOPES[DOC[i]], NotSupportedError, "whole multiples"),
        (lambda s, b, h, i, j: s + REL[h, abs(i - j)], NotSupportedError, "whole multiples"),
        (lambda s, b, h, i, j: s + REL[h], GraphError, "needs 2 indices"),
        (lambda s, b, h, i, j: s + REL[h, :], GraphError, "positions and integers"),
        (lambda s, b, h, i, j: s + globals()["SLOPES"][h], GraphError, "variable of its own"),
        (lambda s, b, h, i, j: i >= j, GraphError, "ops.where"),
        (lambda s, b, h, i, j: None, GraphError, "must give a tensor"),
    ],
)
def test_what_a_score_function_cannot_do_is_named(score_mod, error, message):
    with pytest.raises(error, match=message):
        ops.attention(Q, K, V, score_mod=score_mod)


def test_a_graphs_score_function_cannot_read_an_array():
    g = dnnjit.Graph()
    with pytest.raises(GraphError, match="tensor_like"):
        g.attention(*map(g.tensor_like, (Q, K, V)), score_mod=lambda s, *_: s + BIAS)


@pytest.mark.parametrize(("dtype", "other"), [(ml_dtypes.bfloat16, np.float32), (np.float32, np.float16)])
def test_the_result_has_the_type_of_q_whatever_the_bias(dtype, other):
    q, k, v, bias = Q[0].astype(dtype), K[0].astype(dtype), V[0].astype(dtype), BIAS[0].astype(other)
    result = dnnjit.jit(lambda bias, q, k, v: ops.attention(q, k, v, mask=bias))(bias, q, k, v)
    assert result.dtype == dtype
    wanted = expected(q, k, v, lambda s, *_: s + bias)
    np.testing.assert_allclose(result.astype(np.float64), wanted, atol=1e-5 if dtype is np.float32 else 2e-2)


def test_sdpa_and_its_gradients_with_a_captured_value():
    @dnnjit.jit
    def both(q, k, v, bias, cap, do):
        keywords = {"bias": bias, "score_mod": lambda g, s: g.tanh(s / cap) * cap}
        o, stats = ops.sdpa(q, k, v, generate_stats=True, **keywords)
        return o, *ops.sdpa_backward(q, k, v, o, do, stats, dBias=True, **keywords)

    def forward(q, k, v, bias):
        return expected(q, k, v, lambda s, *_: np.tanh(s / 2) * 2 + bias, scale=1)

    inputs, do = [x.astype(np.float64) for x in (Q, K, V, BIAS)], signed(*Q.shape)
    o, *gradients = both(Q, K, V, BIAS, np.array([2], np.float32), do)
    np.testing.assert_allclose(o, forward(*inputs), atol=1e-5)
    for at, gradient in enumerate(gradients):
        step = signed(*gradient.shape, dtype=np.float64) * 1e-6
        ahead, behind = (forward(*inputs[:at], inputs[at] + sign * step, *inputs[at + 1 :]) for sign in (1, -1))
        assert (gradient * step).sum() == pytest.approx(((ahead - behind) * do).sum() / 2, rel=1e-3)


@pytest.mark.parametrize("dtype", [np.float32, pytest.param(ml_dtypes.bfloat16, marks=pytest.mark.slow)])
def test_written_out_attention_is_one_kernel_for_any_lengths(dtype):
    @dnnjit.jit
    def attend(q, k, v):
        scores = q @ k.permute(0, 1, 3, 2) * D**-0.5
        is_seen = ops.gen_index(scores, 3) <= ops.gen_index(scores, 2)
        return ops.softmax(ops.where(is_seen, scores, -INF)) @ v

    counts = []
    for queries, keys in ((6, 9), (7, 11), (20, 70)):
        inputs = [signed(B, H, length, D, dtype=dtype) for length in (queries, keys, keys)]
        wanted = expected(*inputs, lambda s, b, h, i, j: np.where(j <= i, s, -INF))
        np.testing.assert_allclose(
            attend(*inputs).astype(np.float64), wanted, atol=1e-5 if dtype is np.float32 else 0.03
        )
        assert len(main_kernels(attend.graph(*inputs))) == 1
        counts.append(dnnjit.cache_info().compiles)
    assert counts[1] == counts[2]


@pytest.mark.parametrize("dtype", [np.int32, np.float32])
def test_quotients_remainders_and_where_are_numpys(dtype):
    def compute(xp, a, b):
        return a // b, a % b, a // -3, a % 4, 7 // b, 7 % b, xp.where((a < 0) ^ (b < 0), a, 1)

    a, b = np.arange(-8, 8).astype(dtype)[:, None], np.array([-3, -2, 1, 5], dtype)
    for ours, theirs in zip(dnnjit.jit(compute)(ops, a, b), compute(np, a, b)):
        np.testing.assert_array_equal(ours, theirs, strict=True)
