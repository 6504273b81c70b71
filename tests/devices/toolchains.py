"""Marks for tests that need a vendor's compiler."""

import importlib.util
import platform
import sys

import pytest

needs_hiprtc = pytest.mark.skipif(
    (sys.platform, platform.machine()) != ("linux", "x86_64"), reason="hiprtc is built for x86-64 Linux only"
)
needs_nvrtc = pytest.mark.skipif(not importlib.util.find_spec("cuda"), reason="the cuda extra is not installed")
