"""Integer arrays as indices of a traced value, and the methods that NumPy has too."""

import numpy as np
import pytest
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import dnnjit
from tests.runtime.helpers import integers
from tests.sweeps import drawn, slow

X = np.arange(4**4, dtype=np.float32).reshape(4, 4, 4, 4) - 100
ARRAYS = [np.array([3, -4, 3]), np.array([[1], [-2]], np.int32), np.array(2), np.array([0], np.uint8)]
PARTS = st.lists(st.sampled_from([*range(4), (1,), (slice(None, None, -2),), (None,), (slice(None),)]), max_size=4)


@drawn(5, 150, PARTS, st.sampled_from(range(4)), st.integers(0, 4), st.integers(0, 8))
def test_indices_and_their_gradients_follow_numpy(chosen, first, place, ellipsis):
    """A number chooses one of the arrays, and a tuple holds another kind of index."""
    chosen = chosen[:3]
    chosen.insert(place, first)
    if ellipsis <= len(chosen):
        chosen.insert(ellipsis, (...,))

    def index(arrays):
        return tuple(part[0] if isinstance(part, tuple) else arrays[part] for part in chosen)

    def loss(x, dy, arrays):
        return (x[index(arrays)] * dy).sum(), x[index(arrays)]

    expected = np.atleast_1d(X[index(ARRAYS)])
    dy, total = integers(*expected.shape), np.zeros_like(X)
    np.add.at(total, index(ARRAYS), dy.reshape(X[index(ARRAYS)].shape))
    dx, y = dnnjit.grad(loss, has_aux=True)(X, dy, ARRAYS)
    assert_array_equal(y, expected, strict=True)
    assert_array_equal(dx, total, strict=True)


@pytest.mark.parametrize("dtype", [np.float32, slow(np.float16), slow(np.int64)])
def test_methods_follow_numpy(dtype):
    def function(x, rows):
        places = x.argmax(0), x.argmin(-1, keepdims=True), x.argmax(keepdims=True), x.argsort(1), rows[rows]
        bits = (rows & 1) | (~rows ^ 6)
        return *places, bits, x.cumsum(1), x.cumsum(), x.take(rows, 1), x.take(rows), x.clip(-2, 3), x[:2].prod(0)

    x, rows = np.random.default_rng(0).permutation(np.arange(-7, 8)).reshape(3, 5).astype(dtype), np.array([2, 0, -1])
    for found, expected in zip(dnnjit.jit(function)(x, rows), function(x, rows), strict=True):
        assert_array_equal(found, expected, strict=True)


def test_a_running_count_of_truths_is_an_integer():
    x = integers(300)
    assert_array_equal(dnnjit.jit(lambda x: (x > -3).cumsum())(x), (x > -3).cumsum())


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x, rows: x[x > 0], "use ops.where"),
        (lambda x, rows: x[x], "must hold integers, not float32"),
        (lambda x, rows: x[rows:], "bounds must be integers"),
        (lambda x, rows: X[rows], "ops.take"),
        (lambda x, rows: x[rows], r"has 3 at \[0\], which is out of range"),
    ],
)
def test_bad_indices_are_explained(function, message):
    with pytest.raises(dnnjit.GraphError, match=message):
        dnnjit.jit(function)(integers(3), np.array([3]))
