import platform

import pytest

import dnnjit
from dnnjit.backends.cpu.targets import host_targets

LEVELS = ("avx512bf16", "avx512vnni", "avx512", "avx2", "baseline")


@pytest.fixture(params=LEVELS)
def processor(request, monkeypatch):
    """A handle for each instruction set that this processor can run."""
    if f"{platform.machine()}-{request.param}" not in [target.name for target in host_targets()]:
        pytest.skip(f"this processor lacks {request.param}")
    monkeypatch.setenv("DNNJIT_CPU_ISA", request.param)
    return dnnjit.create_handle("cpu")
