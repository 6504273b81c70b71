"""No result is verified under a bound that garbage would meet, and deep graphs get bounds that it would not."""

import math

import numpy as np
import pytest

from dnnjit import reference
from dnnjit.cli.sampling import SampledTrial
from dnnjit.graph.verification import Trial, estimates, verify
from tests.compiler.interpreter import builder, interpret
from tests.support import BFLOAT16, FLOAT, FLOATS, HALF, new_graph


def attention(g, layers=3, rows=16, width=32, residual=True):
    x = g.tensor([rows, width])
    for _ in range(layers):
        q, k, v = (g.matmul(x, g.tensor([width, width])) for _ in range(3))
        scores = g.mul(g.matmul(q, g.transpose(k, [1, 0])), 1 / math.sqrt(width))
        powers = g.exp(g.sub(scores, g.reduction(scores, "MAX").set_dim([rows, 1])))
        mixed = g.matmul(g.div(powers, g.reduction(powers, "ADD").set_dim([rows, 1])), v)
        x = g.add(x, mixed) if residual else mixed
    return x.set_output(True)


def perceptron(g, layers=12, rows=8, width=48):
    x = g.tensor([rows, width])
    for _ in range(layers):
        x = g.matmul(g.relu(x, 0.25), g.tensor([width, width]))
    return x.set_output(True)


def gated(g, layers=8, rows=8, width=48):
    """A backward pass, in which a value near zero may open or close a gate."""
    x, dy = g.tensor([rows, width]), g.tensor([rows, width])
    for _ in range(layers):
        x = g.matmul(x, g.tensor([width, width]))
        dy = g.matmul(g.relu_backward(dy, x), g.tensor([width, width]))
    return dy.set_output(True)


def test_zeros_fail_for_three_attention_layers_whose_worst_case_allows_them():
    y = attention(g := builder(FLOAT))
    trial = Trial(g)
    resolved = g._resolved()
    inputs = {at: trial.inputs[x] for at, x in enumerate(resolved.tensors) if x in trial.inputs}
    (worst_case,) = reference.evaluate(resolved.spec, inputs).values()
    trial.outputs[y][...] = 0
    assert "inconclusive" in str(reference.compare(trial.outputs[y], worst_case))
    assert trial.check().is_wrong and not trial.check()


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("network", [attention, perceptron])
def test_a_deep_graph_is_verified_and_small_faults_show(network, dtype):
    y = network(g := builder(dtype))
    trial = interpret(g)
    result = trial.outputs[y]
    result[-1] = result[-1].astype(float) * {FLOAT: 1.01, HALF: 1.2, BFLOAT16: 2}[dtype]
    assert trial.check().is_wrong


@pytest.mark.slow
@pytest.mark.devices("cpu")
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("network", [attention, perceptron, gated])
def test_real_kernels_stay_well_within_the_narrowed_bounds(network, dtype):
    network(g := new_graph("cpu", dtype))
    verdicts = [verify(g, seed=seed) for seed in range(20)]
    assert not any(verdict.is_wrong for verdict in verdicts)
    if dtype is FLOAT or (dtype is HALF and network is not gated):
        assert sum(map(bool, verdicts)) >= 15


def test_a_narrowed_bound_allows_for_a_step_that_may_go_either_way():
    g = builder(FLOAT)
    y = perceptron(g, layers=8)
    gate = g.cmp_gt(y, threshold := g.tensor(y.get_dim()))
    z = g.matmul(gate, w := g.tensor([48, 4])).set_output(True)
    resolved, plain = g._resolved(), Trial(g)
    at_the_step = np.where(np.eye(8, 48), plain.expected[y].value, 1e9)
    inputs = {**plain.inputs, threshold: at_the_step}
    found = estimates(resolved.spec, {resolved.tensors.index(x): array for x, array in inputs.items()})
    for is_open in (0, 1):
        assert reference.compare(is_open * plain.inputs[w][:8], found[resolved.tensors.index(z)]).ok


@pytest.mark.parametrize("kind", [Trial, SampledTrial])
def test_an_ill_conditioned_graph_is_inconclusive_even_when_right(kind):
    g = builder(FLOAT)
    y = g.sin(g.mul(g.matmul(g.tensor([4, 64]), g.tensor([64, 4])), 1e9)).set_output(True)
    trial = kind(g)
    trial.outputs[y][...] = trial.expected[y].value
    verdict = trial.check()
    assert (verdict.ok, verdict.is_wrong, verdict.is_inconclusive) == (False, False, True)
    assert "inconclusive" in str(verdict)


@pytest.mark.parametrize(
    ("value", "bound", "is_weak"),
    [
        ([1, -2, 0, 1e-9], [1e-3] * 4, False),
        ([0, 0], [0, 0], False),
        ([1] * 100, [0] * 99 + [1], False),
        ([1] * 100, [0] * 99 + [np.inf], True),
        ([1, -2, 3], [0.9, 1, 2], True),
        ([1e6, 1, 1, 1], [1, 5, 5, 5], True),
        ([0] * 99 + [1], [0] * 99 + [1], True),
    ],
)
def test_which_bounds_are_of_no_use(value, bound, is_weak):
    assert bool(reference.Estimate(np.float64(value), np.float64(bound)).weakness) == is_weak
