import pytest

import dnnjit
from tests.backends.cpu.levels import LEVELS, OFFERED, imitate_vnni


@pytest.fixture(params=LEVELS)
def processor(request, monkeypatch):
    """A handle for each instruction set that this processor can run."""
    if request.param == "avx512vnni" and OFFERED[0] == "avx512":
        imitate_vnni(monkeypatch)
    elif request.param not in OFFERED:
        pytest.skip(f"this processor lacks {request.param}")
    monkeypatch.setenv("DNNJIT_CPU_ISA", request.param)
    return dnnjit.create_handle("cpu")
