"""Index expressions mean what Python's integers mean, however they are simplified."""

import itertools
import operator

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from dnnjit.compiler.recipe import derive
from dnnjit.ir.binding import Binding, runs
from dnnjit.ir.index import Division, Index, Size, Var, below, guard

N = Size("n", 4)
A, B, C = Var("a", 4), Var("b", 6), Var("c", N.index)
LEAVES = {"a": A, "b": B, "c": C, "n": N}

trees = st.recursive(
    st.sampled_from(list(LEAVES)) | st.integers(-9, 24),
    lambda tree: (
        st.tuples(st.sampled_from([operator.add, operator.add, operator.sub]), tree, tree)
        | st.tuples(st.just(operator.mul), tree, st.sampled_from([-2, 2, 3, 4, 6, 8, 24, "n"]))
        | st.tuples(st.sampled_from([operator.floordiv, operator.mod]), tree, st.sampled_from([1, 2, 3, 4, 6, 8, 12]))
    ),
    max_leaves=10,
)


def fold(tree, leaves):
    if isinstance(tree, tuple):
        return tree[0](fold(tree[1], leaves), fold(tree[2], leaves))
    return leaves[tree] if isinstance(tree, str) else tree


def symbolic(tree):
    return Index.of(fold(tree, {name: atom.index for name, atom in LEAVES.items()}))


def points():
    for n in (1, 3, 8):
        yield dict(zip("abc", np.indices((4, 6, n))), n=n)


def at(index, point):
    return index.evaluate(lambda atom: point[atom.name])


@settings(max_examples=400)
@given(trees)
def test_value_range_and_divisibility(tree):
    index = symbolic(tree)
    for point in points():
        expected = fold(tree, point)
        assert np.all(at(index, point) == expected) and np.all(at(index.recombined(), point) == expected)
        assert index.lo <= np.min(expected) and np.max(expected) <= index.hi
        assert not np.any(expected % index.multiple_of if index.multiple_of else expected)
        for atom in index.atoms():
            if isinstance(atom, Division):  # kernels divide without a sign
                assert np.min(at(atom.numerator, point)) >= 0


@settings(max_examples=150)
@given(trees, trees)
def test_substitution(tree, inner):
    replacement = symbolic(inner) % 6
    for point in points():
        expected = fold(tree, {**point, "b": fold(inner, point) % 6})
        assert np.all(at(symbolic(tree).substitute({B: replacement}), point) == expected)


@settings(max_examples=150)
@given(trees)
def test_a_stride_is_every_step(tree):
    if (stride := symbolic(tree).stride(B)) is not None:
        for point in points():
            assert np.all(np.diff(fold(tree, point) + 0 * point["b"], axis=1) == at(stride, point))


@settings(max_examples=150)
@given(st.lists(trees, max_size=3))
def test_a_guard_holds_where_its_conditions_do(conditions):
    normal = guard(map(symbolic, conditions))
    for point in points():
        zero = 0 * point["a"]
        expected = np.all([zero >= 0, *(fold(tree, point) + zero >= 0 for tree in conditions)], 0)
        assert np.all(np.all([zero >= 0, *(at(index, point) + zero >= 0 for index in normal)], 0) == expected)


@settings(max_examples=150)
@given(trees, st.permutations("abc"), st.sampled_from([1, 2, 4, 8]))
def test_a_binding_takes_the_digits_of_its_position(tree, order, lanes):
    axes = tuple(LEAVES[name] for name in order)
    position = Var("p", N.index * (24 // lanes)).index * lanes + Var("l", lanes).index
    bound = Binding(axes, position, exact=True).apply(symbolic(tree))
    for point in points():
        flat = np.arange(24 * point["n"])
        digits = np.unravel_index(flat, [at(axis.extent, point) for axis in axes])
        expected = fold(tree, {**dict(zip(order, digits)), "n": point["n"]})
        assert np.all(at(bound, {"p": flat // lanes, "l": flat % lanes, "n": point["n"]}) == expected)


def test_packed_offsets_need_no_division():
    offset = (C.index * 4 + A.index) * 6 + B.index
    position = Var("p", N.index * 24).index
    assert runs([C, A, B], [offset]) == [(C, A, B)]
    assert Binding((C, A, B), position).apply(offset) == position
    assert (position // 6 * 6 + position % 6).recombined() == position
    assert (position // 12 * 6 + position % 12 // 2).recombined() == position // 2
    assert (offset // 6, offset % 6) == (C.index * 4 + A.index, B.index)
    assert guard([A.index, below(A.index, 4)]) == ()


def test_division_by_multiplying():
    numbers = np.array([0, 1, 2, 1000, 65535, 2**30, 2**31 - 2, 2**31 - 1], np.uint64)
    for divisor in itertools.chain(range(1, 300), (65535, 65537, 2**30, 2**31 - 1)):
        quotient = ((numbers * derive("magic", divisor) >> 32) + numbers) >> derive("shift", divisor)
        assert np.all(quotient == numbers // divisor)
