"""A model's first call through torch.compile on the CPU: from a cold cache, and then in a second process.

python -m benchmarks.first_call [resnet | bert]

The backend `aot_eager` traces as the others do and compiles nothing, so its time is torch's own.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time

import torch

import dnnjit


def resnet():
    from benchmarks import models

    return models.resnet50().eval(), (torch.randn(1, 3, 224, 224),)


def bert():
    from benchmarks.transformer_models import ENCODERS

    return ENCODERS["BERT-base"].model(), ENCODERS["BERT-base"].inputs(1)


MODELS = {"resnet": resnet, "bert": bert}


def first_call(name, backend):
    model, inputs = MODELS[name]()
    began = time.perf_counter()
    with torch.no_grad():
        torch.compile(model, backend=backend)(*inputs)
    compiles = f", {dnnjit.cache_info().compiles} compiles" * (backend == "dnnjit")
    print(f"{time.perf_counter() - began:.1f} s{compiles}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", choices=MODELS, help="both by default")
    for name in [chosen] if (chosen := parser.parse_args().model) else MODELS:
        for backend in ("dnnjit", "inductor", "aot_eager"):
            with tempfile.TemporaryDirectory() as folder:
                # Inductor keeps its precompiled headers under TMPDIR.
                caches = dict.fromkeys(("DNNJIT_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TMPDIR"), folder)
                script = f"from benchmarks.first_call import first_call; first_call({name!r}, {backend!r})"
                for state in ("cold cache", "second process"):
                    print(f"{name}, {backend}, {state}: ", end="", flush=True)
                    subprocess.run([sys.executable, "-c", script], env=os.environ | caches, check=True)


if __name__ == "__main__":
    main()
