"""A sampled check accepts the whole reference's result, and notices damage. No kernel runs here."""

import numpy as np
import pytest
from hypothesis import strategies as st

from dnnjit import Graph
from dnnjit.cli.sampling import SampledTrial
from dnnjit.interop.miopen import problems
from tests.random_graphs import grow
from tests.sweeps import drawn


def solved(g):
    trial = SampledTrial(g, budget=1)
    with np.errstate(all="ignore"):
        for tensor, estimate in trial.expected.items():
            trial.outputs[tensor][...] = estimate.value
    return trial


@pytest.mark.parametrize(
    ("line", "coverage"),
    [
        ("conv -n 9 -c 5 -k 7 -F 1 -b 1", "3 of 9 images, 3 of 7 channels"),
        ("conv -n 9 -c 5 -k 7 -F 2", "3 of 9 images, 3 of 5 channels"),
        ("conv -n 9 -c 5 -k 7 -F 4", "3 of 7 filters, 3 of 5 input channels"),
        ("conv -n 9 -c 10 -k 15 -g 5 -F 1 -b 1", "3 of 9 images, 3 of 5 groups"),
        ("conv -n 9 -c 10 -k 15 -g 5 -F 4", "3 of 5 groups"),
        ("bnorm -n 9 -c 5 -m 1 -s 1 -r 1", "3 of 5 channels"),
        ("bnorm -n 9 -c 5 -m 1 -b 1 -f 3", "3 of 5 channels"),
        ("bnorm -n 9 -c 5 -F 2 -r 1", "3 of 9 images, 3 of 5 channels"),
        ("prelu -D 9x5x8 -P 5 -F 2", "3 of 5 channels"),
        ("prelu -D 9x5x8 -F 2", ""),
        ("pool -W 9x5x8x8 -F 2", "3 of 9 images, 3 of 5 channels"),
    ],
)
def test_each_problem_is_sampled_along_its_independent_axes(line, coverage):
    trial = solved(problems(line)[0].graph)
    assert trial.coverage == coverage
    assert trial.check().ok
    for array in trial.outputs.values():
        for corner in (0, -1):
            kept = array[at := (corner,) * array.ndim]
            array[at] += 1000
            assert not trial.check().ok
            array[at] = kept


def test_an_unwritten_element_shows_outside_the_sample_too():
    trial = solved(problems("activ -n 9 -H 2 -W 2 -F 1")[0].graph)
    (y,) = trial.outputs.values()
    for image in range(9):
        kept, y[image, 1, 0, 0] = y[image, 1, 0, 0], np.nan
        assert not trial.check().ok
        y[image, 1, 0, 0] = kept


@drawn(80, 300, st.integers(0, 2**32))
def test_sampling_never_changes_a_result(seed):
    grow(g := Graph(), seed, steps=(1, 3), sizes=(1, 4, 5, 6), limit=1000)
    verdict = solved(g).check()
    assert not verdict.is_wrong, verdict
