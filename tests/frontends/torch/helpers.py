"""What the tests of the torch.compile backend share."""

import contextlib
import copy
from unittest import mock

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


def assert_same(actual, expected, label=""):
    """The same type and values, with NaN in the same places."""
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True, msg=lambda text: f"{label}: {text}")


def in_double(model):
    return copy.deepcopy(model).double()


def recorded(folder, name, device="cpu"):
    handle = dnnjit.create_handle(device)
    return [dnnjit.Graph.from_json(path.read_text(), handle) for path in sorted(folder.glob(f"{name}-*.json"))]


def batchnorm_by(operator):
    """A GPU build of torch hands batchnorm to MIOpen's operator or cuDNN's. In this context, any build does.

    None stands for torch's own operator.
    """

    def batch_norm(x, mean, variance, weight, bias, training, momentum, epsilon):
        return operator(x, weight, bias, mean, variance, training, momentum, epsilon)[0]

    return mock.patch.object(torch.nn.functional, "batch_norm", batch_norm) if operator else contextlib.nullcontext()


def translated(module):
    """An ATen graph's partition and each piece's translation, which need no real tensor."""
    from dnnjit.frontends.torch.partition import Partition, Piece
    from dnnjit.frontends.torch.sizes import Formulas
    from dnnjit.frontends.torch.translation import Translation

    nodes = list(module.graph.nodes)
    formulas, translations = Formulas(nodes), []
    partition = Partition(nodes, formulas, (), ())
    for piece in (step for step in partition.steps() if isinstance(step, Piece)):
        translations.append(translation := Translation(dnnjit.Graph("", torch.float32), formulas.example))
        for node in piece.inputs:
            translation.add_input(node, formulas.example[node].strides)
        for node in piece.nodes:
            translation.add_node(node)
        for node in piece.outputs:
            translation.add_output(node, any_layout=node in piece.any_layout)
    return partition, translations


def compiles():
    return dnnjit.cache_info().compiles
