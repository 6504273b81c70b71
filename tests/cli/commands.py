"""Small problems that the tests share, so that few kernels are compiled."""

import subprocess
import sys

CONV = "conv -n 2 -c 4 -H 6 -W 6 -k 8 -p 1 -q 1"
MATRIX = "convfp16 -n 2 -c 32 -H 8 -W 8 -k 64 -p 1 -q 1 -F 1"
RELU = "activ -n 2 -H 4 -W 4 -F 1"


def start(*words, **keywords):
    command = [sys.executable, "-m", "dnnjit", *map(str, words)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **keywords)
