"""Large linear layers with prepared weights, by Strassen's method."""

import numpy as np
import pytest
from hypothesis import strategies as st

import dnnjit
from dnnjit import numerical_note
from dnnjit.graph.verification import Trial
from tests.backends.cpu.levels import at_every_level
from tests.backends.cpu.test_products import check_between_fences
from tests.support import handle, output
from tests.sweeps import drawn


def layer(on, rows=101, depth=288, cols=523, is_linear=True):
    g = dnnjit.Graph(handle=on)
    x, w = g.tensor([rows, depth]), g.tensor([depth, cols], [1, depth] if is_linear else [cols, 1])
    return g, x, w, output(g.matmul(x, w))


def chosen(g):
    """The graph, with Strassen's method even where another is faster."""
    for rank in range(8):
        probe = dnnjit.Graph.from_json(g.to_json(), g._handle)
        probe.create_execution_plan(0, {dnnjit.knob_type.TILE: rank})
        if "Strassen" in probe._plan().steps[-1].schedule:
            g.create_execution_plan(0, {dnnjit.knob_type.TILE: rank})
            assert g.get_numerical_notes() == [numerical_note.WINOGRAD]
            return g
    raise AssertionError("no schedule uses Strassen's method")


@pytest.mark.parametrize(("processor", "is_linear"), at_every_level(("avx512", True)), indirect=["processor"])
def test_each_instruction_set_stays_inside_its_tensors(processor, is_linear):
    check_between_fences(chosen(layer(processor, is_linear=is_linear)[0]), integers=True)


@drawn(1, 25, st.integers(96, 450), st.integers(8, 70), st.integers(256, 600), st.booleans())
def test_random_layers_with_an_epilogue(rows, depth, cols, is_linear):
    g, _, _, y = layer(handle("cpu/avx512/3"), rows, 32 * depth, cols, is_linear)
    output(g.add(g.relu(g.add(y, g.tensor([1, cols]))), g.tensor([rows, cols])))
    check_between_fences(chosen(g))


def results(g, x, w, y, data):
    trial = Trial(g, given=dict(zip((x, w), data)))
    g.execute(trial.pack)
    return trial.outputs[y], *(trial.inputs[each].astype(np.float64) for each in (x, w))


def test_each_result_keeps_the_stated_bound_whatever_the_sizes_of_other_rows_and_columns():
    g, x, w, y = layer(handle("cpu"))
    rng, (rows, depth), cols = np.random.default_rng(0), x.get_dim(), w.get_dim()[1]
    a = rng.standard_normal((rows, depth)) * 10.0 ** rng.integers(-15, 15, (rows, 1)) * (rng.random((rows, 1)) > 0.1)
    b = rng.standard_normal((depth, cols)) * 10.0 ** rng.integers(-15, 15, (1, cols)) * (rng.random((1, cols)) > 0.1)
    found, a, b = results(chosen(g), x, w, y, (a, b))
    unit = 2.0**-24 * np.abs(a).max(1, keepdims=True) * np.abs(b).max(0, keepdims=True)
    assert (np.abs(found - a @ b) <= 64 * depth * (depth + 16) * unit).all()
    assert (np.abs(found - a @ b) <= 2 * depth * unit).all()  # roundings are independent, so the worst case is far off


def test_what_is_not_finite_keeps_to_its_row_or_column():
    g, x, w, y = layer(handle("cpu"))
    a, b = (np.random.default_rng(0).choice([-1, -0.5, 0, 1], each.get_dim()) for each in (x, w))
    a[3, 200], a[70, 5], a[100, 287], a[9], b[7, 20], b[150, 522] = np.inf, np.nan, -np.inf, 0, np.inf, np.nan
    found, a, b = results(chosen(g), x, w, y, (a, b))
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(found, np.einsum("mk,kn->mn", a, b))


def test_it_serves_only_weights_that_are_prepared_and_can_be_deselected():
    def is_used(change):
        g = layer(handle("cpu/avx512/2"), 1024, 768, 3072)[0]
        change(g)
        return "Strassen" in g._plan().steps[-1].schedule

    assert is_used(lambda g: None)
    assert not is_used(lambda g: g.set_weights_vary(True))
    assert not is_used(lambda g: g.deselect_numeric_notes([numerical_note.WINOGRAD]))
