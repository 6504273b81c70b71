"""nn.Linear on [batch, length, features], which torch traces as a matmul between two reshapes."""

import pytest

from tests.frontends.torch.helpers import assert_close, compiled, compiles, fresh_start, in_double, recorded, torch
from tests.support import main_kernels

SHAPES = [(2, 5), (3, 3), (7, 2), (4, 33)]


@torch.no_grad()
def test_with_gelu_it_is_one_kernel_for_every_batch_and_length(tmp_path):
    fresh_start()
    model = torch.nn.Sequential(torch.nn.Linear(24, 40), torch.nn.GELU())
    fast, counts = compiled(model, dynamic=True, record=tmp_path), set()
    for batch, length in SHAPES:
        x = torch.randn(batch, length, 24)
        assert_close(fast(x), in_double(model)(x.double()))
        counts.add(compiles())
    assert len(counts) == 1
    graphs = recorded(tmp_path, "inference")
    assert len(graphs) == 1
    for g in graphs:
        g.build()
        assert len(main_kernels(g)) == 1


@pytest.mark.slow
def test_its_gradients_compile_nothing_at_a_new_batch_or_length():
    fresh_start()
    model = torch.nn.Sequential(torch.nn.Linear(24, 40), torch.nn.GELU())
    fast, exact, counts = compiled(model, dynamic=True), in_double(model), set()
    for batch, length in SHAPES:
        x, loss = torch.randn(batch, length, 24, requires_grad=True), torch.randn(batch, length, 40)
        ours = torch.autograd.grad(fast(x), [x, *model.parameters()], loss)
        theirs = torch.autograd.grad(exact(x.double()), [x, *exact.parameters()], loss.double())
        for gradient, expected in zip(ours, theirs, strict=True):
            assert_close(gradient, expected)
        counts.add(compiles())
    assert len(counts) == 1
