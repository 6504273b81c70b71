"""A sampled check accepts the whole reference's result, and notices damage. No kernel runs here."""

import random
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import strategies as st

from dnnjit import Graph
from dnnjit.cli.sampling import SampledTrial, operations
from dnnjit.interop.miopen import problems
from tests.operations.attention_cases import Case, problem, random_case
from tests.random_graphs import grow
from tests.sweeps import drawn


def solved(g):
    trial = SampledTrial(g, budget=1)
    with np.errstate(all="ignore"):
        for tensor, estimate in trial.expected.items():
            trial._storage[tensor].write(estimate.value)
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


_ATTENTION = Case("float32", 4, (8, 4, 4), 40, 50, right=0, bottom_right=True, alibi=True, dropout="seed")
_PADDED = replace(_ATTENTION, lengths=((40,) * 4, (50,) * 4), is_ragged=True, layout="tokens first")


@pytest.mark.parametrize(
    ("case", "coverage"),
    [
        (replace(_PADDED, pages=(16, 8)), "3 of 4 samples, 3 of 4 groups, 16 of 40 queries"),
        (replace(_PADDED, passes="backward"), "3 of 4 samples, 3 of 4 groups, 16 of 40 queries"),
        (replace(_ATTENTION, heads=(8, 1, 1), score="holes"), "3 of 4 samples, 3 of 8 heads, 16 of 40 queries"),
        (replace(_ATTENTION, heads=(8, 1, 1), passes="both", sink=True), "16 of 40 queries"),
    ],
    ids=["paged", "backward", "score function", "shared gradients"],
)
def test_attention_is_sampled_by_samples_heads_and_queries(case, coverage):
    trial = solved(problem("interpreter", case).g)
    assert trial.coverage == coverage
    assert trial.check().ok
    for array in trial.outputs.values():
        kept, array[0, 0, 0, 0] = array[0, 0, 0, 0], 1000
        assert not trial.check().ok
        array[0, 0, 0, 0] = kept


def test_a_backward_pass_is_timed_on_all_of_its_loss():
    trial = SampledTrial(problem("interpreter", replace(_ATTENTION, passes="backward")).g, budget=1)
    assert not all(array.all() for array in trial.inputs.values())
    trial.prepare(is_timed=True)
    assert all(array.all() for array in trial.inputs.values())


@drawn(15, 300, st.integers(0, 2**32))
def test_sampling_never_changes_a_result_of_attention(seed):
    case = random_case(random.Random(seed), 1e5)
    assert (
        not solved(problem("interpreter", replace(case, batch=4, lengths=case.lengths and [[0] * 4] * 2)).g)
        .check()
        .is_wrong
    )


def test_attentions_arithmetic_counts_the_pairs_in_its_band():
    def counted(**changes):
        return operations(problem("interpreter", Case(queries=4, keys=6, sizes=(8, 2), **changes)).g._resolved().spec)

    assert counted() == 2 * 24 * 10
    assert counted(right=0, score="cap") == 2 * (1 + 2 + 3 + 4) * 10
    assert counted(left=4, right=0, bottom_right=True, passes="backward", score="cap") == 2 * 15 * (3 * 8 + 2 * 2)
