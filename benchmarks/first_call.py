"""ResNet-50's first call through torch.compile on the CPU: from a cold cache, and then in a second process.

python -m benchmarks.first_call
"""

import os
import subprocess
import sys
import tempfile
import time

import torch

import dnnjit
from benchmarks import models


def first_call(backend):
    model, x = models.resnet50().eval(), torch.randn(1, 3, 224, 224)
    began = time.perf_counter()
    with torch.no_grad():
        torch.compile(model, backend=backend)(x)
    compiles = f", {dnnjit.cache_info().compiles} compiles" * (backend == "dnnjit")
    print(f"{time.perf_counter() - began:.1f} s{compiles}")


def main():
    for backend in ("dnnjit", "inductor"):
        with tempfile.TemporaryDirectory() as folder:
            # Inductor keeps its precompiled headers under TMPDIR.
            caches = dict.fromkeys(("DNNJIT_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TMPDIR"), folder)
            script = f"from benchmarks.first_call import first_call; first_call({backend!r})"
            for state in ("cold cache", "second process"):
                print(f"{backend}, {state}: ", end="", flush=True)
                subprocess.run([sys.executable, "-c", script], env=os.environ | caches, check=True)


if __name__ == "__main__":
    main()
