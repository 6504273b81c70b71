"""The CPU's kernels are right with narrower vectors than this processor's, and with other numbers of threads."""

import itertools

import pytest

from tests import catalogue
from tests.operations.test_operations import form_for
from tests.operations.test_random_graphs import random_graph
from tests.operations.test_random_layers import random_layer
from tests.support import check, new_graph
from tests.sweeps import sampled, spread

CPUS = ["cpu/avx2/3", "cpu/baseline/1", "cpu/avx512/16"]
QUICK = [("pointwise", CPUS[1]), ("dgrad_strided", CPUS[1]), ("batchnorm_spatial", CPUS[0])]


@pytest.mark.parametrize(("name", "cpu"), sampled(itertools.product(catalogue.GRAPHS, CPUS), QUICK))
def test_operation(name, cpu):
    dtype, layout = form_for(name, cpu)
    check(catalogue.fill(new_graph(cpu, dtype), name, layout))


@pytest.mark.parametrize("cpu", sampled(CPUS, CPUS[:2]))
def test_every_conversion(cpu):
    g = new_graph(cpu)
    check(g, given=catalogue.conversions(g))


@pytest.mark.parametrize("seed", sampled(range(40), [0]))
@pytest.mark.parametrize(("make", "cpu"), spread([random_graph, random_layer], CPUS))
def test_random(make, seed, cpu):
    check(make(cpu, 1000 * len(cpu) + seed), may_be_inconclusive=True)  # some draws cancel to almost nothing
