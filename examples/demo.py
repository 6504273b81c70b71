"""From a graph to a result: fuse conv + bias + ReLU, compile it for an AMD GPU, run it, and build again."""

import sys
import time

import dnnjit
from dnnjit.graph.verification import verify


def layer(handle):
    """A layer of ResNet-50 in float16, channels last."""
    g = dnnjit.Graph("layer", io_data_type=dnnjit.data_type.HALF, handle=handle)
    x = g.tensor([4, 128, 28, 28], [28 * 28 * 128, 1, 28 * 128, 128], name="x")
    w = g.tensor([128, 128, 3, 3], [3 * 3 * 128, 1, 3 * 128, 128], name="w")
    b = g.tensor([1, 128, 1, 1], name="b")
    y = g.relu(g.bias(g.conv_fprop(x, w, padding=1, name="conv"), b, name="bias"), name="relu")
    y.set_name("y").set_output(True)
    return g


def build(handle):
    before, start = dnnjit.cache_info(), time.perf_counter()
    g = layer(handle)
    g.build()
    elapsed, after = time.perf_counter() - start, dnnjit.cache_info()
    hits, compiles = after.hits - before.hits, after.compiles - before.compiles
    print(f"built in {1000 * elapsed:,.1f} ms; cache hits: {hits}, compiles: {compiles}")
    return g


def main():
    gfx942, here = dnnjit.create_handle("gfx942"), dnnjit.create_handle()

    print("1. Fuse conv + bias + ReLU for gfx942 (MI300)")
    try:
        print(layer(gfx942).explain())
        print("\n2. Compile it with hiprtc, which needs no GPU")
        for kernel in build(gfx942).kernels:
            lines = len(kernel.source.splitlines())
            print(f"{kernel.name}: {lines} lines of HIP gave a code object of {len(kernel.binary):,} bytes")
    except dnnjit.CompileError as error:
        if error.source:  # there is a compiler, and it failed
            raise
        print(f"hiprtc is not available, so nothing is compiled for gfx942: {error}")

    print(f"\n3. Run it on {here.device.name}, and compare every element with a float64 reference")
    g = build(here)
    print(g.explain())
    print(verdict := verify(g))

    print("\n4. Build the same graph again")
    build(here)
    return 0 if verdict.ok else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except dnnjit.Error as error:
        sys.exit(f"error: {error}")
