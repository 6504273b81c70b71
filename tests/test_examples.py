"""The programs in examples/ run, and are right."""

import itertools
import os
import platform
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

FOLDER = Path(__file__).parents[1] / "examples"
SAMPLES = sorted(path.stem for path in FOLDER.glob("*.py") if "from _sample import" in path.read_text())
FORMS = list(itertools.product(["float32", "float16", "bfloat16"], ["NCHW", "NHWC"]))
HAS_GPU_COMPILERS = (sys.platform, platform.machine()) == ("linux", "x86_64")


@pytest.fixture
def run(monkeypatch, capsys):
    def run(name, device, dtype, layout):
        monkeypatch.syspath_prepend(FOLDER)
        monkeypatch.setattr(sys, "argv", [name, "--device", device, "--type", dtype, "--layout", layout])
        runpy.run_path(str(FOLDER / f"{name}.py"), run_name="__main__")
        return capsys.readouterr().out

    return run


def cases(devices, step=1):
    """Every sample in every form on every device. Each `step`th runs in one form on one device without `slow`."""
    for (at, name), device, form in itertools.product(enumerate(SAMPLES), devices, FORMS):
        is_sampled = (device, form) == (devices[at % len(devices)], FORMS[(at // len(devices) + at) % len(FORMS)])
        if name != "int8_conv" or is_sampled or form == FORMS[0]:
            yield pytest.param(name, device, *form, marks=() if is_sampled and at % step == 0 else pytest.mark.slow)


def test_no_sample_is_missing():
    assert len(SAMPLES) == 15 + 2


@pytest.mark.parametrize(("name", "where", "dtype", "layout"), list(cases(["cpu", "sim:gfx942", "sim:gfx1100"])))
def test_sample_verifies(name, where, dtype, layout, run, pytestconfig):
    assert ": ok (" in run(name, pytestconfig.getoption("--device") or where, dtype, layout)


@pytest.mark.skipif(not HAS_GPU_COMPILERS, reason="hiprtc and NVRTC are installed only on x86-64 Linux")
@pytest.mark.parametrize(
    ("name", "architecture", "dtype", "layout"), list(cases(["gfx942", "sm_90", "gfx1100"], step=4))
)
def test_sample_compiles(name, architecture, dtype, layout, run):
    assert re.search(r"compiled [1-9][\d,]+ bytes", run(name, architecture, dtype, layout))


@pytest.mark.parametrize("where", ["cpu", pytest.param("sim:gfx942", marks=pytest.mark.slow)])
def test_an_attention_variant_is_one_kernel(where, monkeypatch, capsys, pytestconfig):
    monkeypatch.setattr(sys, "argv", ["attention_variant", "--device", pytestconfig.getoption("--device") or where])
    runpy.run_path(str(FOLDER / "attention_variant.py"), run_name="__main__")
    assert re.search(r"in 1 launch.*: attention.*: ok \(", capsys.readouterr().out, re.DOTALL)


@pytest.mark.parametrize("where", ["cpu", pytest.param("sim:gfx942", marks=pytest.mark.slow)])
def test_nf4_is_one_kernel(where, monkeypatch, capsys, pytestconfig):
    monkeypatch.setattr(sys, "argv", ["nf4", "--device", pytestconfig.getoption("--device") or where])
    runpy.run_path(str(FOLDER / "nf4.py"), run_name="__main__")
    assert re.search(r"in 1 launch, 0 bytes.*matmul.*: ok \(", capsys.readouterr().out, re.DOTALL)


@pytest.mark.slow
def test_a_custom_kernel_trains(capsys):
    pytest.importorskip("torch", reason="the example needs PyTorch")
    runpy.run_path(str(FOLDER / "custom_kernel.py"), run_name="__main__")
    assert "has learnt" in capsys.readouterr().out


def test_demo(tmp_path):
    environment = {**os.environ, "DNNJIT_CACHE_DIR": str(tmp_path)}
    text = subprocess.check_output([sys.executable, FOLDER / "demo.py"], env=environment, text=True)
    assert "conv, bias, relu" in text and "'y': ok" in text
    assert ("gave a code object" if HAS_GPU_COMPILERS else "hiprtc is not available") in text
    assert re.search(r"again\nbuilt in .* hits: [1-9]\d*, compiles: 0\n$", text)
