"""Small problems that the tests share, so that few kernels are compiled."""

import platform
import subprocess
import sys

import pytest

CONV = "conv -n 2 -c 4 -H 6 -W 6 -k 8 -p 1 -q 1"
MATRIX = "convfp16 -n 2 -c 32 -H 8 -W 8 -k 64 -p 1 -q 1 -F 1"
RELU = "activ -n 2 -H 4 -W 4 -F 1"

needs_hiprtc = pytest.mark.skipif(platform.machine() != "x86_64", reason="hiprtc is built for x86-64 only")


def start(*words, **keywords):
    command = [sys.executable, "-m", "dnnjit", *map(str, words)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **keywords)
