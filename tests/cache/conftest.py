import pytest

from dnnjit.runtime.devices import cpu


@pytest.fixture
def cold(tmp_path, monkeypatch):
    """An empty cache. The thread pool is already loaded, so that only kernels count as compiles."""
    cpu.pool()
    monkeypatch.setenv("DNNJIT_CACHE_DIR", str(folder := tmp_path / "cache"))
    return folder
