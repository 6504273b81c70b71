"""Choosing which cases of a sweep are quick. The rest are marked slow."""

import pytest
from hypothesis import given, settings


def slow(*values, **keywords):
    return pytest.param(*values, marks=pytest.mark.slow, **keywords)


def sampled(cases, quick):
    """Every case, of which those in `quick` are not slow. A tuple holds several arguments."""
    return [case if case in quick else slow(*case) if isinstance(case, tuple) else slow(case) for case in cases]


def spread(cases, places, among=None):
    """Every pair of a case and a place. In the quick run the cases take turns at the first `among` places."""
    quick = [(case, places[at % (among or len(places))]) for at, case in enumerate(cases)]
    return sampled([(case, place) for case in cases for place in places], quick)


def drawn(quick, thorough, *strategies):
    """As Hypothesis's `given`, with so many examples in the quick run and so many in the slow one."""

    def decorate(check):
        @pytest.mark.parametrize("examples", [quick, slow(thorough)])
        def test(examples):
            settings(max_examples=examples)(given(*strategies)(check))()

        return test

    return decorate
