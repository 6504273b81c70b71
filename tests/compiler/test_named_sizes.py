"""Graphs that name their run-time sizes, and kernels that a graph repeats."""

from unittest import mock

import pytest

import dnnjit
from dnnjit import GraphError, backends
from dnnjit.compiler.families import Family
from tests.compiler.interpreter import builder
from tests.support import FLOAT, check, new_graph, output


def heads(g, batch, length, names=("batch", "length")):
    x = g.tensor([batch, length, 24]).set_dim_names([*names, None])
    rows = g.reshape(g.relu(x)).set_dim([batch * length * 3, 8])
    return output(g.matmul(rows, g.tensor([8, 5])))


def family(*arguments):
    heads(g := builder(FLOAT), *arguments)
    return Family(g._resolved().spec, False)


def test_a_family_is_the_same_whatever_the_sizes_and_their_names():
    assert len({family(*sizes).key for sizes in [(2, 7), (3, 3), (8, 24), (5, 2, ("n", "t"))]}) == 1
    assert family(2, 7, (None, "length")).key != family(3, 7, (None, "length")).key


def test_a_family_gives_its_tensors_at_other_sizes():
    small, large = family(2, 7), family(5, 9)
    sizes = small.resized([5, 9], {0: (216, 24, 1)})
    assert [small.tensor(at, sizes) for at in range(len(small.spec.tensors))] == list(large.spec.tensors)
    assert small.resized([5, 9], {0: (240, 24, 1)}) is None
    assert small.resized([5, 0], {}) is None


def test_a_size_that_must_be_constant_serves_no_other():
    g = builder(FLOAT)
    output(g.conv_fprop(g.tensor([2, 4, 9]).set_dim_names(["n", "c", "w"]), g.tensor([3, 4, 1])))
    found = Family(g._resolved().spec, False)
    assert found.resized([3, 5, 9], {}) is None


@pytest.mark.devices("cpu", "sim:gfx942")
def test_names_survive_json_and_a_new_size_compiles_nothing(device):
    heads(g := new_graph(device), 2, 7)
    check(g, integers=True)
    before = dnnjit.cache_info().compiles
    heads(g := new_graph(device), 4, 3)
    loaded = dnnjit.Graph.from_json(g.to_json(), dnnjit.create_handle(device))
    check(loaded, integers=True)
    assert loaded.key() == g.key() and dnnjit.cache_info().compiles == before


@pytest.mark.parametrize(
    ("names", "message"),
    [(["a", "a", None], "'a' is 2 in .* but 7"), (["a"], "but 1 names"), ("abc", "list of strings"), ([1], "strings")],
)
def test_bad_names_are_refused(names, message):
    g = dnnjit.Graph()
    with pytest.raises(GraphError, match=message):
        output(g.relu(g.tensor([2, 7, 24]).set_dim_names(names)))
        g.validate()


@pytest.mark.devices("cpu", "sim:gfx942")
def test_repeated_layers_are_emitted_once_and_keep_their_own_tensors(device, monkeypatch):
    g = new_graph(device)
    x = g.tensor([20, 20])
    for _ in range(5):
        x = g.relu(g.matmul(x, g.tensor([20, 20])))
    output(x)
    monkeypatch.setattr("dnnjit.cache.find", lambda key: None)  # as if no plan were cached
    with mock.patch.object(backends, "emit", wraps=backends.emit) as emit:
        check(g, integers=True)
    assert 1 <= emit.call_count <= 3  # the first reads an input, and the last writes an output
