"""Marks for tests that need a vendor's compiler."""

import importlib.util
import os
import platform
import sys
from pathlib import Path

import pytest

needs_hiprtc = pytest.mark.skipif(
    (sys.platform, platform.machine()) != ("linux", "x86_64"), reason="hiprtc is built for x86-64 Linux only"
)
needs_nvrtc = pytest.mark.skipif(not importlib.util.find_spec("cuda"), reason="the cuda extra is not installed")

ROCM7_PYTHON, _LOG = Path(sys.prefix, "bin", "python-rocm7"), Path(sys.prefix, "rocm7.log")
needs_rocm7 = pytest.mark.skipif(
    not ROCM7_PYTHON.exists() and "DNNJIT_TEST_NEEDS_ROCM7" not in os.environ,
    reason=f"ROCm 7's compiler is missing: {_LOG.read_text().strip() if _LOG.exists() else '`make test` fetches it'}",
)
