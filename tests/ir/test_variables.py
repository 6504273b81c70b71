"""A loop variable is equal only to itself, and yet source does not depend on which variables were made before."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from dnnjit._dtypes import DataType
from dnnjit.backends.choice import Choice
from dnnjit.compiler.families import Family
from dnnjit.compiler.planning import make_recipe
from dnnjit.ir import scalar
from dnnjit.ir.index import Index, Var
from tests import catalogue
from tests.support import HALF, handle, new_graph


def test_namesakes_are_different_variables():
    a, b = Var("i", 8), Var("i", 8)
    assert a != b and a.index // 2 != b.index // 2
    both = a.index * 8 + b.index
    assert both == b.index + a.index * 8 and both != b.index * 8 + a.index
    assert (both.stride(a), both.stride(b)) == (8, 1)
    assert both.substitute({a: Index.of(2)}) == b.index + 16


def test_an_interned_expression_keeps_its_own_variables_depth():
    exprs = [scalar.index_value(Var("row", 8, depth).index, DataType.INT32) for depth in (2, 4)]
    assert [expr.index.as_var.depth for expr in exprs] == [2, 4]


@pytest.mark.parametrize("where", ["cpu", "sim:gfx942"])
@pytest.mark.parametrize("name", ["conv_2d_with_prologue_and_residual", "wgrad_strided", "batchnorm_backward"])
def test_source_is_the_same_whatever_was_compiled_before_or_meanwhile(where, name):
    family = Family(catalogue.fill(new_graph(where, HALF), name, "last")._resolved().spec, False)

    def sources(_=None):
        return make_recipe(family, family.variant(where != "cpu"), handle(where).device.target, Choice()).sources

    first = sources()
    with ThreadPoolExecutor(2) as threads:
        assert list(threads.map(sources, range(2))) == [first, first]
