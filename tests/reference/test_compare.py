import ml_dtypes
import numpy as np
import pytest

from dnnjit.reference import Estimate, compare

NAN, INF = np.nan, np.inf


@pytest.mark.parametrize(
    ("got", "value", "bound", "ok"),
    [
        (1.5, 1, 0.5, True),
        (1.5, 1, 0.4, False),
        (NAN, NAN, 0, True),
        (NAN, 1, 1e30, False),
        (1, NAN, 0, False),
        (INF, INF, 0, True),
        (-INF, INF, 0, False),
        (INF, 1, 1e30, False),
        (NAN, 1, INF, True),
    ],
)
def test_one_element_decides(got, value, bound, ok):
    result = compare(np.array([2, got], ml_dtypes.bfloat16), Estimate(np.float64([2, value]), np.float64([0, bound])))
    assert (result.ok, result.mismatches, result.worst <= 1) == (ok, int(not ok), ok)


def test_the_report():
    result = compare(np.float32([[4, 1], [3, 0]]), Estimate(np.float64([[4, 1], [1, 0]]), np.full((2, 2), 0.5)))
    assert (result.worst, result.rms_error) == (4, 0.25)
    assert "at (1, 0): got 3.0, expected 1.0, bound 0.5" in str(result)


def test_an_unexpected_nan_reaches_the_rms_error():
    assert np.isnan(compare(np.float32([NAN, 1]), Estimate(np.ones(2), np.ones(2))).rms_error)


def test_int64_is_compared_to_the_last_bit():
    value = np.int64([2**62, 2**63 - 1, 7])
    assert compare(np.int64([2**62 + 1, -(2**63), 7]), Estimate(value, np.zeros(3))).mismatches == 2


def test_dimensions_must_match():
    with pytest.raises(ValueError, match="dimensions"):
        compare(np.ones(1), Estimate(np.ones(2), np.ones(2)))
