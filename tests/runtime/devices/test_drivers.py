"""The hip and cuda devices, through the vendors' real bindings."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from dnnjit import DeviceError
from dnnjit.runtime.devices import cuda, hip
from tests.sweeps import slow
from tests.toolchain.toolchains import needs_hiprtc, needs_nvrtc


@pytest.mark.parametrize("chosen", ["not slow", slow("slow")])
@pytest.mark.parametrize(
    "architecture", [pytest.param("gfx942", marks=needs_hiprtc), pytest.param("sm_90", marks=needs_nvrtc)]
)
def test_against_a_stand_in_driver(architecture, chosen):
    # Bindings keep the first driver that they load, so each stand-in needs a process of its own.
    tests = Path(__file__).with_name("on_stand_in.py")
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-m", chosen, tests],
        env={**os.environ, "STAND_IN_ARCHITECTURE": architecture},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize(("module", "device"), [(hip, hip.HipDevice), (cuda, cuda.CudaDevice)], ids=["hip", "cuda"])
def test_a_missing_card_is_an_error(module, device):
    with pytest.raises(DeviceError, match=r"hip|cuda"):
        device(module.device_count())
