"""What the tests of the torch.compile backend share."""

import copy

import pytest

import dnnjit

torch = pytest.importorskip("torch", reason="the torch.compile backend needs PyTorch")


def compiled(model, dynamic=None, **options):
    """Nothing may be left to torch unless the options allow it."""
    return torch.compile(model, backend="dnnjit", dynamic=dynamic, options={"fallback": False} | options)


def fresh_start():
    torch.compiler.reset()
    torch.manual_seed(0)


def assert_close(actual, exact, rounding=2e-5):
    """Element by element against a float64 result, allowing `rounding` of its root mean square and of the element."""
    assert actual.shape == exact.shape
    scale = exact.double().square().mean().sqrt().item()
    torch.testing.assert_close(actual.double(), exact.double(), rtol=rounding, atol=rounding * scale)


def in_double(model):
    return copy.deepcopy(model).double()


def recorded(folder, name, device="cpu"):
    handle = dnnjit.create_handle(device)
    return [dnnjit.Graph.from_json(path.read_text(), handle) for path in sorted(folder.glob(f"{name}-*.json"))]


def compiles():
    return dnnjit.cache_info().compiles
