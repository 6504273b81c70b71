"""Every family of kernels, under each release of the compilers that users have."""

import subprocess

import pytest

from dnnjit.toolchain import rtc
from tests.backends.gpu.families import faults
from tests.runtime.helpers import ROOT
from tests.toolchain.toolchains import ROCM7_PYTHON, needs_hiprtc, needs_nvrtc, needs_rocm7

FAMILIES = ["gfx906", "gfx908", "gfx90a", "gfx942", "gfx1010", "gfx1030", "gfx1100", "gfx1201"]


def sample_or_all(some, every):
    return [pytest.param(some, False, id="some"), pytest.param(every, True, id="all", marks=pytest.mark.slow)]


@needs_hiprtc
@pytest.mark.parametrize(("architectures", "is_exhaustive"), sample_or_all(["gfx1201"], FAMILIES))
def test_rocm_6(architectures, is_exhaustive):
    assert list(faults(architectures, is_exhaustive)) == []


@needs_rocm7
@pytest.mark.parametrize(
    ("architectures", "is_exhaustive"),
    sample_or_all(["gfx950"], [*FAMILIES, "gfx950", "gfx90c", "gfx1152", "gfx1153"]),
)
def test_rocm_7(architectures, is_exhaustive):
    command = [ROCM7_PYTHON, "-m", "tests.backends.gpu.families", "all" if is_exhaustive else "some", *architectures]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@needs_hiprtc
@pytest.mark.slow
def test_with_hiprtcs_own_header_and_no_buffer_loads_as_before_rocm_6_3(monkeypatch):
    monkeypatch.setattr(rtc.HiprtcCompiler, "_abilities", lambda _: rtc._Abilities(False, False))
    monkeypatch.setenv("HIPRTC_COMPILE_OPTIONS_APPEND", "-DOLD")  # so that no cached kernel serves
    assert list(faults(["gfx90a", "gfx1100"], is_exhaustive=True)) == []


@needs_nvrtc
@pytest.mark.slow
def test_nvrtc():
    assert list(faults(["sm_75", "sm_80", "sm_90"], is_exhaustive=True)) == []
