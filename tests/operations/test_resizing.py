"""Resizing and padding by edges: the kernels against the reference, and the reference against torch."""

import numpy as np
import pytest
from hypothesis import strategies as st

import dnnjit
from tests.compiler.interpreter import builder, interpret
from tests.support import FLOAT, LAYOUTS, check, new_graph, output, tensor
from tests.sweeps import drawn

torch = pytest.importorskip("torch", reason="resizing is defined as PyTorch's")
F = torch.nn.functional
PAIRS = st.tuples(st.integers(1, 12), st.integers(1, 12))


def against_torch(g, x, y, add_gradient, function, layout, is_dynamic):
    dy = tensor(g, y.get_dim(), layout)
    dx = add_gradient(dy)
    output(y, dx)
    trial = interpret(g, is_dynamic=is_dynamic)
    given = torch.tensor(trial.inputs[x], requires_grad=True)
    (expected := function(given)).backward(torch.tensor(trial.inputs[dy]))
    np.testing.assert_allclose(trial.outputs[y], expected.detach(), atol=2e-5)
    np.testing.assert_allclose(trial.outputs[dx], given.grad, atol=2e-5)


@drawn(
    5,
    300,
    PAIRS,
    PAIRS,
    st.sampled_from(["nearest", "nearest-exact", "bilinear", "bicubic"]),
    st.sampled_from(LAYOUTS),
    *[st.booleans()] * 2,
)
def test_resizing_is_torchs(before, after, mode, layout, aligns, is_dynamic):
    g, aligns = builder(FLOAT), aligns if mode.startswith("bi") else None
    x = tensor(g, [2, 3, *before], layout)
    against_torch(
        g,
        x,
        g.resize(x, after, mode, aligns),
        lambda dy: g.resize_backward(dy, before, mode, aligns),
        lambda x: F.interpolate(x, after, mode=mode, align_corners=aligns),
        layout,
        is_dynamic,
    )


@drawn(
    5,
    300,
    PAIRS,
    st.lists(st.integers(0, 12), min_size=4, max_size=4),
    st.sampled_from(["reflect", "replicate", "circular"]),
    st.sampled_from(LAYOUTS),
    st.booleans(),
)
def test_padding_is_torchs(sizes, widths, mode, layout, is_dynamic):
    g, limits = builder(FLOAT), [{"reflect": n, "circular": n + 1}.get(mode, 99) for n in sizes[::-1] for _ in "ab"]
    left, right, top, bottom = widths = [width % limit for width, limit in zip(widths, limits)]
    x, sides = (
        tensor(g, [2, 3, *sizes], layout),
        {"pre_padding": [0, 0, top, left], "post_padding": [0, 0, bottom, right]},
    )
    against_torch(
        g,
        x,
        g.pad_edges(x, mode=mode, **sides),
        lambda dy: g.pad_edges_backward(dy, mode=mode, **sides),
        lambda x: F.pad(x, widths, mode),
        layout,
        is_dynamic,
    )


@pytest.mark.slow
def test_other_sizes_compile_nothing(device):
    counts = []
    for before, after in (([5, 7], [9, 4]), ([11, 3], [6, 13])):
        g = new_graph(device, is_dynamic_shape_enabled=True)
        x = g.pad_edges(tensor(g, [2, 4, *before], "last"), [0, 0, 1, 2])
        output(g.resize(x, after, "linear"), g.resize_backward(x, after, "cubic"))
        check(g)
        counts.append(dnnjit.cache_info().compiles)
    assert counts[0] == counts[1]


@pytest.mark.parametrize(
    ("add", "message"),
    [
        (lambda g, x: g.resize(x), "give a size, a scale or both"),
        (lambda g, x: g.resize(x, [2, 2, 2]), "has no 3 axes"),
        (lambda g, x: g.resize(x, scale=[0.1]), r"cannot be resized to \[0\]"),
        (lambda g, x: g.resize(x, scale=2), "scale must be a list"),
        (lambda g, x: g.resize(x, [2], "area"), "is not one of"),
        (lambda g, x: g.resize(x, [2], align_corners=True), "for the linear and cubic"),
        (lambda g, x: g.pad_edges(x, 3), "needs an axis of 4 or more, not 3"),
    ],
)
def test_a_mistake_is_named(add, message):
    g = new_graph("cpu")
    with pytest.raises(dnnjit.GraphError, match=message):
        output(add(g, g.tensor([3, 4])))
        g.validate()
