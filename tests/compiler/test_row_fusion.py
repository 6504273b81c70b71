"""Which kernels merge into a row kernel, why others do not, and that whatever merges is right."""

import pytest
from hypothesis import strategies as st

import dnnjit
from dnnjit.backends.choice import Choice
from dnnjit.compiler.families import Family, Variant
from dnnjit.compiler.planning import make_recipe
from dnnjit.ir import rows, scalar
from dnnjit.ir.anchors import Rows
from tests import row_graphs
from tests.compiler.interpreter import builder, interpret, kernels
from tests.support import BFLOAT16, FLOAT, check, new_graph, output
from tests.sweeps import drawn, spread


@pytest.mark.parametrize("is_gpu", [False, True])
@pytest.mark.parametrize("name", row_graphs.GRAPHS)
def test_a_row_operation_is_one_kernel(name, is_gpu):
    g = row_graphs.fill(builder(BFLOAT16), name, [3, 5, 37])
    (fused,) = kernels(g, is_gpu)
    assert isinstance(fused.kernel.anchor, Rows)
    interpret(g, is_gpu=is_gpu, is_dynamic=is_gpu)


@pytest.mark.parametrize(("name", "device"), spread(list(row_graphs.GRAPHS)[:8], ["cpu", "gfx942", "gfx1201", "sm_90"]))
def test_launches_at_a_real_size(name, device):
    family = Family(row_graphs.fill(builder(BFLOAT16), name, [8192, 4096])._resolved().spec, False)
    recipe = make_recipe(family, Variant(), dnnjit.create_handle(device).device.target, Choice())
    assert len(recipe.steps) == row_graphs.GRAPHS[name][0]


def test_an_exponential_is_computed_once():
    (fused,) = kernels(row_graphs.fill(builder(FLOAT), "softmax_written_out", [4, 40]))
    work = rows.carrying(rows.work_of(fused.kernel, True), fused.kernel.anchor)
    in_each = [*(each.operands for each in work.passes), work.last_exprs]
    found = [sum(getattr(x, "name", "") == "exp" for x in scalar.walk(exprs)) for exprs in in_each]
    assert found == [0, 1, 0]


def test_reductions_share_passes_and_unwanted_sums_go():
    g = builder(FLOAT)
    x = g.tensor([4, 40])
    output(g.softmax(x), g.log_softmax(x))
    assert [len(each.kernel.anchor.reductions) for each in kernels(g)] == [2]
    (ranged,) = kernels(row_graphs.fill(builder(FLOAT), "rescaled_to_a_range", [4, 40]))
    assert len(rows.work_of(ranged.kernel, True).passes) == 1
    (backward,) = kernels(row_graphs.fill(builder(FLOAT), "rmsnorm_backward", [4, 40]))
    assert len(backward.kernel.anchor.results) == len(backward.kernel.statistics.anchor.results) == 1


@pytest.mark.parametrize(("is_gpu", "is_summed", "count"), [(True, False, 1), (True, True, 2), (False, False, 2)])
def test_segments_of_a_row_are_reduced_last(is_gpu, is_summed, count):
    g = builder(FLOAT)
    y = g.reshape(g.softmax(g.tensor([6, 48]))).set_dim([6, 3, 16])
    output(y := g.sub(y, output(g.reduction(y, "MAX").set_dim([6, 3, 1]))))
    if is_summed:
        output(g.reduction(y, "ADD").set_dim([6, 1, 1]))
    assert len(kernels(g, is_gpu)) == count
    interpret(g, is_gpu=is_gpu)


def test_rows_are_followed_through_reshapes_and_transpositions():
    g = builder(FLOAT)
    y = g.softmax(g.reshape(g.tensor([6, 40])).set_dim([2, 3, 40]))
    output(g.neg(g.transpose(y, [1, 0, 2])).set_stride([80, 40, 1]), g.exp(g.reshape(y).set_dim([240])))
    assert len(kernels(g)) == 1
    interpret(g)


def by_the_other_axis(g):
    means = g.reduction(x := g.tensor([16, 16]), "avg").set_dim([16, 1])
    return g.sub(x, g.transpose(means, [1, 0]))


def by_a_product(g):
    means = g.reduction(x := g.tensor([16, 16]), "avg").set_dim([16, 1])
    return g.mul(g.sub(x, means), g.matmul(g.tensor([16, 16]), means))


REFUSALS = {
    "not contiguous": lambda g: g.softmax(g.tensor([40, 16]), 0),
    "few and long": lambda g: g.softmax(g.tensor([4, 2**17])),
    "too short": lambda g: g.softmax(g.tensor([4000, 3])),
    "does not follow the rows": by_the_other_axis,
    "must come between": by_a_product,
}


@pytest.mark.parametrize("reason", REFUSALS)
def test_a_split_says_why(reason):
    output(REFUSALS[reason](g := builder(FLOAT)))
    assert reason in kernels(g, is_gpu=False)[-1].reason


def test_a_long_chain_of_row_operations_is_cut_up():
    x = (g := builder(FLOAT)).tensor([3, 20])
    for _ in range(16):
        x = g.log_softmax(x)
    output(x)
    assert 3 < len(kernels(g)) <= 16
    interpret(g, may_be_inconclusive=True)


SIDE = 8  # square, so that rows and columns can be mistaken for each other
STEPS = (
    *(lambda g, a, b, mode=mode: g.pointwise(a, b, mode=mode) for mode in ("add", "sub", "mul", "max")),
    *(
        lambda g, a, b, mode=mode, dims=dims: g.reduction(g.add(a, b), mode).set_dim(dims)
        for mode in ("avg", "max")
        for dims in ([SIDE, 1], [SIDE, 1], [1, SIDE])
    ),
    lambda g, a, b: g.tanh(a).set_data_type(BFLOAT16),
    lambda g, a, b: g.transpose(a, [1, 0]),
    lambda g, a, b: g.slice(a, [slice(None), slice(None, None, -1)]),
    lambda g, a, b: g.softmax(g.add(a, b)),
    lambda g, a, b: g.matmul(b, g.add(a, b)),
)
PROGRAMS = st.lists(
    st.tuples(st.sampled_from(STEPS), st.integers(1, 3), st.integers(1, 9), st.booleans()), min_size=4, max_size=10
)


def random_program(g, program):
    """Each step reads a recent value and a whole one."""
    values = [g.tensor([SIDE, SIDE]), g.tensor([1, SIDE]), g.tensor([SIDE, SIDE])]
    for step, recent, other, is_output in program:
        whole = [x for x in values if x.get_dim() == [SIDE, SIDE]]
        values.append(step(g, values[-recent], whole[-other % len(whole)]).set_output(is_output))
    output(g.sub(values[2], values[-1]))
    return g


@drawn(40, 1500, PROGRAMS, st.booleans())
def test_random_programs_are_right(program, is_gpu):
    interpret(random_program(builder(FLOAT), program), is_gpu=is_gpu, may_be_inconclusive=True)


@drawn(2, 100, PROGRAMS, st.sampled_from(["sim:gfx942", "cpu"]))
def test_random_programs_run(program, device):
    check(random_program(new_graph(device), program), may_be_inconclusive=True)
