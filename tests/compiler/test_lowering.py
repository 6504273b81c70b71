"""Lowering and fusion give the reference's results, by way of the interpreter."""

import numpy as np
import pytest

from dnnjit._dtypes import DataType
from dnnjit.compiler.families import Family
from dnnjit.graph.verification import Trial
from dnnjit.operations import OPERATIONS
from tests import catalogue, networks
from tests.compiler.interpreter import builder, interpret
from tests.random_graphs import describe, grow
from tests.sweeps import slow, spread

FLOAT, HALF = DataType.FLOAT, DataType.HALF
TYPES = [FLOAT, HALF, FLOAT, DataType.BFLOAT16, DataType.DOUBLE, DataType.INT8, FLOAT]


def test_the_catalogue_has_every_operation():
    used = {node.op for name in catalogue.GRAPHS for node in catalogue.fill(builder(FLOAT), name)._nodes}
    assert used == OPERATIONS.keys()


@pytest.mark.parametrize("name", catalogue.GRAPHS)
def test_catalogue(name):
    interpret(catalogue.fill(builder(FLOAT), name, "first"), is_gpu=False)
    interpret(catalogue.fill(builder(HALF), name, "last"), is_dynamic=True)


@pytest.mark.parametrize(
    ("name", "planted"), spread(catalogue.GRAPHS, [[np.inf], [np.nan], [np.inf, -np.inf]]), ids=str
)
def test_infinities_and_nans_reach_every_result_that_uses_them(name, planted):
    """Loss scaling relies on it. Where the reference leaves open which of the two comes out, one still must."""
    g, rng = catalogue.fill(builder(FLOAT), name), np.random.default_rng(0)
    for x, clean in Trial(g).inputs.items():
        if clean.dtype.kind == "f":
            data = clean.copy()
            data.flat[rng.integers(0, data.size, len(planted))] = planted
            trial = interpret(g, given={x: data}, may_be_inconclusive=True)
            for y, result in trial.outputs.items():
                assert not np.isfinite(result[~np.isfinite(trial.expected[y].value)]).any(), (x, planted, y)


def test_conversions():
    g = builder(FLOAT)
    interpret(g, given=catalogue.conversions(g))


def test_views_do_not_pass_through_the_compute_type():
    g = builder(FLOAT, compute=FLOAT)
    x = g.tensor([1, 2], None, DataType.INT64)
    y = g.concatenate([g.transpose(x, [1, 0])] * 2, 1).set_data_type(DataType.INT64).set_output(True)
    assert interpret(g, given={x: [2**60 + 1, -3]}).outputs[y].tolist() == [[2**60 + 1] * 2, [-3] * 2]


@pytest.mark.parametrize(("batch", "count"), [(1, 80), *(slow(at, 200) for at in range(60))])
def test_random_graphs(batch, count):
    for seed in range(200 * batch, 200 * batch + count):
        g = grow(builder(TYPES[seed % 7]), seed, mixed_types=seed % 5 == 0, limit=300, steps=(1, 6 + 6 * (batch % 2)))
        try:
            interpret(
                g,
                is_gpu=seed % 2 == 0,
                is_dynamic=seed % 3 == 0,
                seed=seed,
                integers=seed % 11 == 0,
                may_be_inconclusive=True,
            )
        except AssertionError as error:
            raise AssertionError(f"seed {seed}: {error}\n{describe(g)}") from error


def test_every_one_dimensional_data_gradient():
    """Stride phases, their holes and their edges, with sizes known and left to run time."""
    for taps, stride, dilation, pre, size in np.ndindex(4, 4, 3, 3, 2):
        taps, stride, dilation, size, post = taps + 1, stride + 1, dilation + 1, 10 + size, (pre + size) % 3
        g = builder(FLOAT)
        dy = g.tensor([1, 2, (size + pre + post - (taps - 1) * dilation - 1) // stride + 1])
        dx = g.conv_dgrad(dy, g.tensor([2, 1, taps]), None, stride, dilation, pre_padding=pre, post_padding=post)
        dx.set_dim([1, 1, size]).set_output(True)
        interpret(g, is_dynamic=size == 10, integers=True)


def test_graphs_of_one_family_may_swap_kernels(monkeypatch):
    """Kernels made for one size are right for another, which is what lets a new shape compile nothing."""

    def block(batch, height, width):
        g = builder(FLOAT)
        x, w = g.tensor([batch, 3, height, width]), g.tensor([4, 3, 3, 3])
        y = g.conv_fprop(x, w, 1, 2)
        z = g.instancenorm("inference", y, g.tensor([1, 4, 1, 1]), g.tensor([1, 4, 1, 1]))[0]
        g.resample(z, "avgpool_exclude_padding", 3, 2, 1).set_output(True)
        g.conv_dgrad(z, w, 1, 2).set_dim(x.get_dim()).set_output(True)
        g.conv_wgrad(x, z, 1, 2).set_dim(w.get_dim()).set_output(True)
        return g

    first = Family(block(2, 9, 9)._resolved().spec, True)
    values = first.values
    monkeypatch.setattr(Family, "values", lambda self, variant: values(variant))
    for sizes in ((3, 6, 13), (2, 16, 5), (5, 7, 7)):
        assert Family(block(*sizes)._resolved().spec, True).key == first.key
        interpret(block(*sizes), is_dynamic=True)


@pytest.mark.parametrize("network", [networks.resnet50, networks.resnet18_step])
def test_networks(network):
    g = builder(DataType.DOUBLE)
    network(g, batch=2, side=24, width=2, depths=(1, 1))
    trial = interpret(g)
    # The float32 parameters leave room for error, but not so much that the comparison says nothing.
    assert all(np.median(y.bound) < 0.01 * np.abs(y.value).max() for y in trial.expected.values())
