"""Dropout's masks: how random they are, and when they repeat."""

import numpy as np
import pytest

import dnnjit
from dnnjit.graph.gradients import backpropagate
from tests.support import new_graph, output

DIMS = (200, 301)


@pytest.mark.devices("cpu")
def test_masks_without_a_seed_are_independent_and_the_gradient_has_the_same(device):
    g = new_graph(device)
    x = g.tensor(DIMS)
    first, second = g.dropout(x, 0.25), g.dropout(x, 0.25)
    results = first, second, *backpropagate(g, {first: x}, [x])
    output(*results)
    masks = []
    for _ in range(2):
        pack = {y: np.full(DIMS, np.nan, np.float32) for y in results}
        g.execute({x: np.full(DIMS, 3, np.float32), **pack})
        assert np.unique(pack[first]).tolist() == [0, 4] and np.array_equal(pack[first], pack[results[2]])
        masks += [pack[first] == 0, pack[second] == 0]
    masks += [np.roll(masks[0], 1, axis) for axis in (0, 1)]
    spread = 6 / np.sqrt(masks[0].size)  # standard deviations
    assert all(abs(mask.mean() - 0.25) < spread / 2 for mask in masks)
    assert np.abs(np.corrcoef([mask.ravel() for mask in masks]) - np.eye(len(masks))).max() < spread


@pytest.mark.parametrize("probability", [-0.1, 1.5, float("nan"), "half"])
def test_a_probability_is_checked(probability):
    g = dnnjit.Graph()
    with pytest.raises(dnnjit.GraphError, match="from 0 to 1"):
        g.dropout(g.tensor([3]), probability)
