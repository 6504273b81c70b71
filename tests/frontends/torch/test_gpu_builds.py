"""What ROCm and CUDA builds of torch trace, checked with no GPU."""

import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.frontends.torch.helpers import (
    assert_close,
    batchnorm_by,
    compiled,
    fresh_start,
    in_double,
    recorded,
    torch,
    translated,
)

# isort: split
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

from benchmarks import models
from dnnjit import NotSupportedError
from dnnjit.frontends.torch import rewrites

nn, F = torch.nn, torch.nn.functional
VENDORS = [torch.miopen_batch_norm, torch.cudnn_batch_norm]


@pytest.fixture(autouse=True)
def _fresh():
    fresh_start()


def check_training_step(model, x, operator, rounding):
    exact = in_double(model)
    with batchnorm_by(operator):
        y = compiled(model)(x)
    expected, loss = exact(x.double()), torch.randn_like(y)
    assert_close(y, expected, rounding)
    ours = torch.autograd.grad(y, list(model.parameters()), loss)
    for actual, gradient in zip(ours, torch.autograd.grad(expected, list(exact.parameters()), loss.double())):
        assert_close(actual, gradient, rounding)
    for actual, statistic in zip(model.buffers(), exact.buffers(), strict=True):
        assert_close(actual, statistic, rounding)


@pytest.mark.parametrize("operator", VENDORS)
def test_a_vendors_batchnorm_trains_and_updates_its_statistics(operator):
    model = models.with_random_statistics(nn.BatchNorm2d(4))
    check_training_step(model, torch.randn(2, 4, 3, 3), operator, 2e-5)


@pytest.mark.slow
@pytest.mark.parametrize("operator", VENDORS)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("is_training", [False, True])
def test_a_vendors_batchnorm_without_gradients(operator, mode, is_training):
    model, x = models.with_random_statistics(nn.BatchNorm2d(4)).train(is_training), torch.randn(2, 4, 3, 3)
    exact = in_double(model)
    with mode(), batchnorm_by(operator):
        y = compiled(model)(x)
    assert_close(y, exact(x.double()))
    assert_close(model.running_var, exact.running_var)


@pytest.mark.slow
@pytest.mark.parametrize("operator", VENDORS)
def test_resnet50_with_a_vendors_batchnorm_leaves_nothing_to_torch(operator):
    """It is narrow, to compile soon, and in float64, where no ReLU of its 49 layers falls the other way."""
    model = models.with_random_statistics(models.resnet50(width=4, classes=5)).double()
    x = torch.randn(4, 3, 32, 32, dtype=torch.float64)
    check_training_step(model, x, operator, 1e-6)
    with torch.no_grad():
        expected = model.eval()(x)
        with batchnorm_by(operator):
            assert_close(compiled(model)(x), expected, 1e-9)


@pytest.mark.slow
@pytest.mark.skipif(not torch.version.cuda, reason="only a CUDA build of torch can train on fake GPU tensors")
@pytest.mark.skipif(torch.__version__ < "2.9", reason="torch 2.8 cannot compile a model of fake tensors this way")
def test_graphs_recorded_on_the_cpu_are_those_of_a_gpu():
    command = [sys.executable, "-m", "tests.frontends.torch.fake_gpu"]
    done = subprocess.run(command, cwd=Path(__file__).parents[3], capture_output=True, text=True)
    assert "the graphs agree" in done.stdout, done.stderr


def test_recording_for_a_gpu_follows_its_autocast(tmp_path):
    def function(x):
        return F.layer_norm(x, [8]), x.softmax(-1), x.softmax(-1, torch.bfloat16)

    x = torch.randn(2, 8).bfloat16()
    with torch.autocast("cpu", torch.bfloat16):
        results = compiled(function, device="gfx942", record=tmp_path)(x)
        assert [y.dtype for y in function(x)] == [torch.bfloat16] * 3  # eager code is left as it was
    assert [y.dtype for y in results] == [torch.float32, torch.float32, torch.bfloat16]
    for actual, expected, rounding in zip(results, function(x.double()), (2e-5, 2e-5, 2**-7)):
        assert_close(actual, expected, rounding)
    assert len(recorded(tmp_path, "inference")) == 1


def test_a_cpu_scalar_is_passed_to_a_gpu_by_value():
    def function(x, scale, count):
        return torch.ops.aten.add(torch.ops.aten.mul(scale, x), torch.ops.aten.add(count, 1))

    with FakeTensorMode():
        x, scale = torch.empty(2, dtype=torch.bfloat16, device="cuda"), torch.empty((), dtype=torch.float64)
        module = make_fx(function)(x, scale, torch.empty((), dtype=torch.int64))
    partition, (translation,) = translated(module)
    assert not partition.left_to_torch()
    (piece,) = partition.steps()[1:]  # torch adds 1 on the host first
    ports = [translation.values[node] for node in [*piece.inputs, *piece.outputs]]
    assert [port.get_is_pass_by_value() for port in ports] == [False, True, True, False]
    x, y = torch.tensor([3, 0], dtype=torch.bfloat16), torch.full([2], np.nan, dtype=torch.bfloat16)
    translation.graph.build()
    translation.graph.execute(dict(zip(ports, (x, 1 / 3, 257, y))))
    assert y.tolist() == [258, 256]  # a GPU rounds neither scalar: from 256 in place of 257, the first would be 256


@pytest.mark.slow
def test_rms_norm_as_a_gpu_traces_it(tmp_path):
    model, x = nn.RMSNorm(8), torch.randn(3, 8, requires_grad=True)
    nn.init.normal_(model.weight)
    y, exact, loss = compiled(model, device="gfx942", record=tmp_path)(x), in_double(model), torch.randn(3, 8)
    assert_close(y, expected := exact(x.double()))
    theirs = torch.autograd.grad(expected, [x, exact.weight], loss.double())
    for actual, gradient in zip(torch.autograd.grad(y, [x, model.weight], loss), theirs):
        assert_close(actual, gradient)


@pytest.mark.slow
def test_statistics_beside_a_float32_weight_are_not_rounded():
    model, x = nn.BatchNorm1d(4), (torch.randn(64, 4) + 100).bfloat16()
    exact, loss = in_double(model), torch.randn(64, 4).bfloat16()
    compiled(model)(x).backward(loss)
    exact(x.double()).backward(loss.double())
    assert_close(model.weight.grad, exact.weight.grad, 1e-3)


def test_an_old_torch_is_named(monkeypatch):
    monkeypatch.setattr(torch, "__version__", "2.7.1+rocm6.3")
    with pytest.raises(NotSupportedError, match=r"needs torch 2.8 or later, and this is torch 2.7.1\+rocm6.3"):
        runpy.run_path(rewrites.__file__)
