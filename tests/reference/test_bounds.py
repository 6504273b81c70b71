"""Bounds accept every correct way to compute a result, and little else."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dnnjit._dtypes import DataType
from dnnjit.reference import compare
from dnnjit.reference._call import Call
from dnnjit.reference._functions import DERIVATIVES, FUNCTIONS
from dnnjit.reference._interval import Interval
from dnnjit.reference._pointwise import apply
from tests.reference.graphs import Builder, normal, pointwise, run

seeded = settings(max_examples=40, derandomize=True, deadline=None, database=None)
BINARY = (
    "ATAN2",
    "BITWISE_",
    "LEFT_SHIFT",
    "RIGHT_SHIFT",
    "MAX",
    "MIN",
    "ADD",
    "SUB",
    "MUL",
    "DIV",
    "MOD",
    "POW",
    "CMP",
    "LOGICAL_AND",
    "LOGICAL_OR",
    "PRELU",
)


def in_sequence(terms):
    return np.cumsum(terms, -1, np.float32)[..., -1:]


@seeded
@given(st.integers(1, 6000), st.integers(0, 1000), st.sampled_from([0, 1, 100]), st.booleans())
def test_a_sum_may_be_taken_in_any_order(count, seed, mean, alike):
    x = normal(8, 1 if alike else count, seed=seed) + np.full(count, mean, np.float32)
    (estimate,) = run("reduction", [x], (8, 1), mode="ADD")
    for result in (in_sequence(x), in_sequence(np.sort(x)), x.sum(1, keepdims=True)):
        assert compare(result, estimate).ok


def test_a_long_dot_product_is_held_to_float32():
    a, b = normal(32, 4608), normal(4608, 32)
    (estimate,) = run("matmul", [a, b], (32, 32))
    assert compare(in_sequence(a[:, None] * b.T)[..., 0], estimate).ok
    assert compare(a[:, 1:] @ b[1:], estimate).mismatches > 800
    assert compare(a.astype(np.float16).astype(np.float32) @ b.astype(np.float16), estimate).mismatches > 100


def test_a_float16_result_is_mostly_pinned():
    a, b = normal(32, 16).astype(np.float16), normal(16, 32).astype(np.float16)
    (estimate,) = run("matmul", [a, b], (32, 32), dtype=DataType.HALF)
    assert compare((a.astype(np.float32) @ b).astype(np.float16), estimate).ok
    assert np.mean(estimate.bound == 0) > 0.9


def test_a_multiply_and_add_may_be_fused():
    a, b = normal(1000), normal(1000, seed=1)
    c = -(a * b)
    g = Builder()
    y = g.pointwise("ADD", g.pointwise("MUL", g.input(a), g.input(b)), g.input(c))
    estimate = g.evaluate()[y]
    assert compare(a * b + c, estimate).ok
    assert compare((a.astype(float) * b + c).astype(np.float32), estimate).ok
    assert np.all(estimate.bound <= 1.001 * np.spacing(np.abs(c)))


def test_exact_arithmetic_has_no_slack():
    assert not pointwise("MUL", np.float32([3, 0.5, 0]), np.float32([7])).bound.any()


@pytest.mark.parametrize("mode", [*FUNCTIONS, *DERIVATIVES])
def test_a_range_holds_the_result_at_every_point_inside(mode):
    rng, size = np.random.default_rng(0), 3000
    call = Call({"slope": -0.5, "upper_clip": 0.5, "beta": 1.5}, DataType.FLOAT, (), ())
    operands = []
    for _ in range(3 if mode == "BINARY_SELECT" else 2 if mode.startswith(BINARY) else 1):
        centre, radius = rng.uniform(-5, 5, size), rng.choice([0, 0.1, 1, 4], size)
        centre = np.where(rng.random(size) < 0.3, np.rint(centre), centre)
        operands.append(Interval(centre, centre - radius, centre + radius))
    with np.errstate(all="ignore"):
        y = apply(call, mode, *operands)
        for trial in range(12):
            points = [rng.uniform(x.lo, x.hi) for x in operands]
            points = [np.clip(np.rint(p), x.lo, x.hi) if trial % 2 else p for p, x in zip(points, operands)]
            inside = apply(call, mode, *map(Interval.exactly, points)).value
            assert np.all(y.unknown | ((y.lo <= inside) & (inside <= y.hi)) | (np.isnan(inside) & np.isnan(y.value)))


@pytest.mark.parametrize("mode", ["LOG", "SQRT", "RSQRT", "RECIPROCAL"])
def test_a_bound_is_infinite_only_across_a_singularity(mode):
    g = Builder()
    y = g.pointwise(mode, g.blurred(np.float32([-1e-5, 1.1, -1.1]), 1e-3))
    assert list(np.isinf(g.evaluate()[y].bound)) == [True, False, False]


def test_relu_keeps_an_uncertain_input_out_of_the_negatives():
    g = Builder()
    y = g.pointwise("SQRT", g.pointwise("RELU_FWD", g.blurred(np.float32([-1e-5, 1e-5]), 1e-3)))
    assert np.all(g.evaluate()[y].bound < 0.1)


def test_an_unknown_element_spoils_only_the_results_that_use_it():
    g = Builder()
    x = g.pointwise("LOG", g.blurred(np.float32([[-1e-5, 2], [1, 2]]), 1e-3))
    results = [g.node("matmul", [x, g.input(np.float32([[0], [1]]))], (2, 1))]
    results += [g.node("reduction", [x], (2, 1), mode=mode) for mode in ("ADD", "MAX", "MUL", "NORM2")]
    one = g.input(np.float32([1]))
    results.append(g.node("layernorm", [x, one, one, one], (2, 2), None, None, axes=(1,))[0])
    estimates = g.evaluate()
    for y in results:
        assert list(np.isinf(estimates[y].bound[:, 0])) == [True, False]


def test_a_winner_in_doubt_may_take_the_gradient_or_not():
    g = Builder()
    x, dy = g.blurred(np.float32([[[1.0001, 1.0002, 0, 3, 5, 4]]]), 1e-3), g.input(np.float32([[[2, 7]]]))
    attrs = {"mode": "MAXPOOL", "window": (3,), "stride": (3,), "pre_padding": (0,), "post_padding": (0,)}
    dx = g.node("resample_backward", [dy, x], (1, 1, 6), **attrs)
    estimate = g.evaluate()[dx]
    assert list(estimate.bound.flat) == [2, 2, 0, 0, 0, 0]
    assert list(estimate.value.flat[2:]) == [0, 0, 7, 0]


@pytest.mark.parametrize("op", ["matmul", "layernorm", "rmsnorm", "MUL", "NORM2"])
def test_uncertainty_passes_through(op):
    def build(g, x):
        if op == "matmul":
            return g.node(op, [x, g.node("transpose", [x], (9, 4), permutation=(1, 0))], (4, 4))
        if op.isupper():
            return g.node("reduction", [x], (4, 1), mode=op)
        return g.node(op, [x, *(g.input(np.float32([v])) for v in (2, 1, 1e-5))], (4, 9), axes=(1,))

    g = Builder()
    x = g.blurred(normal(4, 9), 2.0**-8)
    y = build(g, x)
    estimates = g.evaluate()
    assert np.isfinite(estimates[y].bound).all()
    for rounding in (np.floor, np.ceil):
        h = Builder()
        z = build(h, h.input(rounding(normal(4, 9) * 2**8) / 2**8))
        assert compare(h.evaluate()[z].value, estimates[y]).ok


@seeded
@given(st.sampled_from([2, 7, 100, 1500]), st.sampled_from([0, 30, 10_000]), st.booleans(), st.integers(0, 1000))
def test_welford_statistics_are_accepted(count, offset, ordered, seed):
    x, epsilon = normal(8, count, seed=seed) + np.float32(offset), np.float32([1e-5])
    x = np.sort(x) if ordered else x
    mean = squares = np.zeros((8, 1), np.float32)
    for seen, column in enumerate(x.T[..., None], 1):
        step = column - mean
        mean = mean + step / np.float32(seen)
        squares = squares + step * (column - mean)
    inverse = 1 / np.sqrt(squares / np.float32(count) + epsilon)
    operands = [x, np.float32([1]), np.float32([0]), epsilon]
    estimates = run("layernorm", operands, x.shape, (8, 1), (8, 1), axes=(1,))
    for result, estimate in zip([(x - mean) * inverse, mean, inverse], estimates):
        assert compare(result, estimate).ok


def test_a_variance_from_the_mean_of_squares_is_rejected():
    x = normal(8, 256) + np.float32(1000)
    naive = (x * x).mean(1, keepdims=True) - x.mean(1, keepdims=True) ** 2
    _, estimate = run("layernorm", [x, *np.float32([[1], [0], [0]])], x.shape, None, (8, 1), axes=(1,))
    assert not compare(1 / np.sqrt(naive), estimate).ok
