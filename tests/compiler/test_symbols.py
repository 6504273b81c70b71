"""Run-time sizes that reshapes multiply, and fusion through those reshapes."""

import pytest

import dnnjit
from dnnjit.compiler.families import Family, Variant
from tests.compiler.interpreter import builder, interpret, kernels
from tests.support import FLOAT, check, main_kernels, new_graph

SIZES = ((2, 5), (3, 3), (7, 2), (4, 16))


def linear(g, x, features):
    """As torch traces nn.Linear."""
    batch, length, depth = x.get_dim()
    rows = g.reshape(x).set_dim([batch * length, depth])
    y = g.add(g.matmul(rows, g.tensor([depth, features])), g.tensor([features]))
    return g.reshape(y).set_dim([batch, length, features])


def linear_gelu(g, batch, length):
    return g.gelu(linear(g, g.tensor([batch, length, 6]), 20))


def with_positions_and_transposed(g, batch, length):
    """The epilogue needs each row's batch and token."""
    y = g.add(linear(g, g.tensor([batch, length, 6]), 20), g.tensor([1, length, 20]))
    return g.transpose(y, [1, 0, 2]).set_stride([batch * 20, 20, 1])


def mlp_block(g, batch, length):
    x = g.tensor([batch, length, 6])
    normed = g.layernorm("inference", x, g.tensor([1, 1, 6]), g.tensor([1, 1, 6]))[0]
    return g.add(x, linear(g, g.relu(linear(g, normed, 8)), 6))


def merged_twice(g, batch, length):
    heads = g.reshape(g.tensor([batch, length, 12])).set_dim([batch, length, 3, 4])
    rows = g.reshape(g.reshape(heads).set_dim([batch * length, 3, 4])).set_dim([batch * length * 3, 4])
    return g.neg(g.reshape(g.matmul(rows, g.tensor([4, 5]))).set_dim([batch, length, 3, 5]))


BLOCKS = {linear_gelu: 1, with_positions_and_transposed: 1, mlp_block: 3, merged_twice: 1}


def graph(block, *sizes, g=None):
    g = g or builder(FLOAT)
    block(g, *sizes).set_output(True)
    return g


def family(g, **keywords):
    return Family(g._resolved().spec, True, **keywords)


@pytest.mark.parametrize("block", BLOCKS)
def test_kernels_made_for_one_batch_and_length_serve_any(block, monkeypatch):
    assert len(kernels(graph(block, 2, 5))) == BLOCKS[block]
    interpret(graph(block, 2, 5))
    first = family(graph(block, 3, 3))
    values = first.values
    monkeypatch.setattr(Family, "values", lambda self, variant: values(variant))
    for sizes in SIZES:
        assert family(graph(block, *sizes)).key == first.key
        interpret(graph(block, *sizes), is_dynamic=True)


@pytest.mark.devices("cpu", "sim:gfx942")
@pytest.mark.parametrize("block", [linear_gelu, with_positions_and_transposed])
def test_a_new_batch_or_length_compiles_nothing(block, device):
    compiles = set()
    for sizes in SIZES:
        check(g := graph(block, *sizes, g=new_graph(device, is_dynamic_shape_enabled=True)))
        compiles.add(dnnjit.cache_info().compiles)
        assert len(main_kernels(g)) == 1
    assert len(compiles) == 1


@pytest.mark.parametrize(
    "block",
    [
        lambda g, a, b: g.matmul(g.reshape(g.tensor([2, 3, a, b])).set_dim([2, 3, a * b]), g.tensor([a * b, 2])),
        lambda g, a, b: g.reshape(g.reshape(g.tensor([2, 3, a, b])).set_dim([2, 3, a * b])).set_dim([2, 3, b, a]),
        lambda g, a, b: g.reshape(g.tensor([2, 3, a, b])).set_dim([2, 3, b, a]),
    ],
    ids=["a product's depth", "other factors", "neither side is one axis"],
)
def test_sizes_that_cannot_be_products_are_compiled_in(block):
    assert family(graph(block, 4, 6)).key != family(graph(block, 6, 4)).key
    assert {2} <= set(family(graph(block, 4, 6)).sizes(Variant()).values()) <= {2, 3}
    interpret(graph(block, 4, 6), is_dynamic=True)
