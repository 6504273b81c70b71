"""Whole networks under torch.compile, with nothing left to torch."""

import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.frontends.torch.helpers import (
    assert_close,
    batchnorm_by,
    compiled,
    compiles,
    fresh_start,
    in_double,
    recorded,
    torch,
)

# isort: split
import dnnjit
from benchmarks import models
from tests.frontends.torch.training import follow_eager
from tests.sweeps import slow

ROOT = Path(__file__).parents[3]
NETWORKS = {
    "mobilenet": lambda: models.mobilenet([(16, 8, 3, 1), (16, 8, 5, 2)], width=8, classes=10),
    "one block": lambda: models.InvertedResidual(3, 16, 3, 3, 1),
    "unet": lambda: models.UNet(width=8),
}
FIRST, LAST = torch.contiguous_format, torch.channels_last
EVERY_BUILD = pytest.mark.parametrize(
    "batchnorm", [torch.miopen_batch_norm, slow(torch.cudnn_batch_norm), slow(None)], ids=["ROCm", "CUDA", "CPU"]
)


@pytest.fixture(autouse=True)
def _fresh():
    fresh_start()


def python(*arguments, **variables):
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    done = subprocess.run(
        [sys.executable, *map(str, arguments)], cwd=ROOT, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize(
    ("name", "layout"),
    [("one block", FIRST), *(slow(name, layout) for name in ("mobilenet", "unet") for layout in (FIRST, LAST))],
    ids=str,
)
@torch.no_grad()
def test_changing_sizes_compile_only_twice(name, layout, tmp_path):
    model = models.with_random_statistics(NETWORKS[name]()).eval().to(memory_format=layout)
    fast, exact, counts = compiled(model, record=tmp_path), in_double(model), []
    for shape in [(2, 3, 16, 16), (3, 3, 24, 20), (5, 3, 12, 36), (2, 3, 40, 40), (3, 3, 24, 20)]:
        x = torch.randn(shape).contiguous(memory_format=layout)
        assert_close(fast(x), exact(x.double()), 1e-4)
        counts.append(compiles())
    assert counts[1] == counts[-1]
    assert len(recorded(tmp_path, "inference")) <= 4  # one graph for each shape


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mobilenet", "unet"])
def test_gradients_at_changing_sizes(name):
    model = models.with_random_statistics(NETWORKS[name]())
    fast, exact, counts = compiled(model), in_double(model), []
    for shape in [(2, 3, 16, 16), (3, 3, 24, 20), (5, 3, 12, 36)]:
        x = torch.randn(shape)
        y, expected = fast(x), exact(x.double())
        loss = torch.randn_like(y)
        ours = torch.autograd.grad(y, list(model.parameters()), loss)
        theirs = torch.autograd.grad(expected, list(exact.parameters()), loss.double())
        # Together, since a bias in front of a normalisation has a gradient of zero, which has no scale of its own.
        assert_close(torch.cat([g.flatten() for g in ours]), torch.cat([g.flatten() for g in theirs]), 1e-3)
        counts.append(compiles())
    assert counts[1] == counts[-1]


@EVERY_BUILD
@pytest.mark.parametrize("stages", [1, slow(2)])
def test_twenty_training_steps_follow_eager(batchnorm, stages, tmp_path):
    follow_eager(batchnorm=batchnorm, depths=(1,) * stages, record=tmp_path)
    (forward,), (_,) = recorded(tmp_path, "forward"), recorded(tmp_path, "backward")
    saved = [x for x in forward._resolved().tensors if x.get_name().startswith("relu") and not x.get_is_virtual()]
    assert saved and all(x.get_stride()[1] == 1 for x in saved)  # channels last, though the model is not


@pytest.mark.slow
def test_two_ranks_train_from_one_cold_cache(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launch = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    loopback = socket.if_nameindex()[0][1]
    output = python(
        *launch, "-m", "tests.frontends.torch.training", DNNJIT_CACHE_DIR=tmp_path, GLOO_SOCKET_IFNAME=loopback
    )
    assert "rank 0 followed eager" in output and "rank 1 followed eager" in output


@EVERY_BUILD
@torch.no_grad()
def test_resnet50_is_one_graph_of_at_most_60_kernels(batchnorm, tmp_path, monkeypatch):
    """The model is only captured: nothing compiles or runs."""
    with monkeypatch.context() as patch, batchnorm_by(batchnorm):
        patch.setenv("DNNJIT_NO_COMPILE", "1")
        for step in ("build", "execute", "bind", "_bind_sharing"):
            patch.setattr(dnnjit.Graph, step, lambda *_, **__: lambda *_, **__: None)
        compiled(models.resnet50().eval(), record=tmp_path)(torch.randn(1, 3, 224, 224))
    (graph,) = recorded(tmp_path, "inference", "gfx942")
    assert 54 <= graph.explain().count("\n  kernel ") <= 60


@pytest.mark.slow
def test_the_photograph_is_classified_and_the_model_is_warmed_for_gfx942(tmp_path):
    for package in ("transformers", "skimage"):
        pytest.importorskip(package, reason=f"the example needs {package}")
    example, graphs, cache = ROOT / "examples" / "classify_photograph.py", tmp_path / "graphs", tmp_path / "cache"
    first = python(example, "--record", graphs, DNNJIT_CACHE_DIR=cache)
    assert "cat" in first.splitlines()[0]
    assert float(re.search(r"largest difference from eager: (\S+)", first)[1]) < 1e-3
    assert "kernels compiled: 0\n" not in first
    assert "kernels compiled: 0\n" in python(example, DNNJIT_CACHE_DIR=cache, DNNJIT_NO_COMPILE=1)

    bundle = tmp_path / "resnet50.bundle"
    python("-m", "dnnjit", "warm", graphs, "--arch", "gfx942", "--bundle", bundle)
    assert bundle.stat().st_size
    (graph,) = recorded(graphs, "inference", "gfx942")
    graph.build()
    assert 54 <= sum(kernel.purpose == "main" for kernel in graph.kernels) <= 60
