"""What dnnjit costs besides its kernels: importing, building from the cache, launching, and planning long graphs.

python benchmarks/startup.py [--device cpu] [--quick] [PART...]

It uses a cache of its own. `--quick` runs every part on tiny sizes, to show that the script works.
"""

import argparse
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import dnnjit
from dnnjit.graph.verification import Trial, verify


def seconds(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def report(what, value, unit):
    print(f"{what:<72}{value:>10.2f} {unit}", flush=True)


def channels_last(g, dims):
    return g.tensor(
        dims, [math.prod(dims[1:]), 1, *(dims[1] * math.prod(dims[at + 1 :]) for at in range(2, len(dims)))]
    )


def audio_block(handle, length, is_dynamic=True):
    g = dnnjit.Graph(handle=handle, is_dynamic_shape_enabled=is_dynamic)
    x = g.conv_fprop(g.tensor([4, 64, length]), g.tensor([64, 64, 3]), padding=1)
    y, _, _ = g.instancenorm("inference", x, g.tensor([1, 64, 1]), g.tensor([1, 64, 1]), 1e-5)
    g.swish(y).set_output(True)
    return g


def image_block(handle, side, is_dynamic=True):
    g = dnnjit.Graph(handle=handle, is_dynamic_shape_enabled=is_dynamic)
    x = channels_last(g, [2, 64, side, side])
    y = g.bias(g.conv_fprop(x, channels_last(g, [64, 64, 3, 3]), padding=1), g.tensor([1, 64, 1, 1]))
    g.relu(g.add(y, x)).set_output(True)
    return g


def in_new_process(script):
    """The seconds that the script prints."""
    prelude = f"import sys, time\nsys.path.insert(0, {str(Path(__file__).parent)!r})\n"
    # Without bytecode files, every import would be timed compiling its source.
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    environment["PYTHONPYCACHEPREFIX"] = os.path.join(os.environ["DNNJIT_CACHE_DIR"], "bytecode")
    return float(subprocess.check_output([sys.executable, "-c", prelude + script], env=environment))


def importing(handle, quick):
    script = "import numpy\nstart = time.perf_counter()\nimport dnnjit\nprint(time.perf_counter() - start)"
    samples = [in_new_process(script) for _ in range(2 if quick else 12)][1:]
    report("import dnnjit, after NumPy", 1e3 * statistics.median(samples), "ms")


def disk_hit(handle, quick):
    def build():
        image_block(handle, 56, is_dynamic=False).build()

    report("a fused convolution, planned and compiled", 1e3 * seconds(build), "ms")
    before, samples = dnnjit.cache_info(), []
    for _ in range(3 if quick else 100):
        dnnjit.runtime.plan._loaded.cache_clear()  # or only the first would load its code
        samples.append(seconds(build))
    assert dnnjit.cache_info().misses == before.misses
    report("the same from the disk cache", 1e3 * statistics.median(samples), "ms")
    script = (
        f"from startup import *\nhandle = dnnjit.create_handle({handle.device.name!r})\n"
        "print(seconds(lambda: image_block(handle, 56, False).build()))\nassert dnnjit.cache_info().compiles == 0"
    )
    in_new_process(script)
    samples = [in_new_process(script) for _ in range(1 if quick else 7)]
    report("the same as a process's first build, which also opens the cache", 1e3 * statistics.median(samples), "ms")


def bound(g, handle, host_arrays=False):
    """Verified, with the weights bound. Gives the callable and its pack."""
    trial = Trial(g)
    g.execute(trial.pack)
    assert trial.check(), trial.check()
    pack = trial.pack
    if not host_arrays:
        for tensor, array in trial.pack.items():
            pack[tensor] = dnnjit.Buffer.like(tensor, handle)
            pack[tensor].host()[...] = array
    _, *weights = trial.inputs
    run = g.bind({tensor: pack.pop(tensor) for tensor in weights})
    run(pack)
    return run, pack


def launch(handle, quick):
    g = dnnjit.Graph(handle=handle)
    x = g.conv_fprop(channels_last(g, [1, 4, 4, 4]), channels_last(g, [4, 4, 1, 1]))
    g.relu(g.bias(x, g.tensor([1, 4, 1, 1]))).set_output(True)
    is_cpu, count = handle.device.name == "cpu", 2 if quick else 2000
    run, pack = bound(g, handle, host_arrays=is_cpu)
    cases = {"the same arrays": (pack, pack)}
    if is_cpu:
        cases["other arrays each time"] = (pack, {tensor: array.copy("K") for tensor, array in pack.items()})
    for name, packs in cases.items():

        def repeat(packs=packs * count):
            for each in packs:
                run(each)

        median = statistics.median(seconds(repeat) for _ in range(15))
        report(f"executing a tiny bound graph, {name}", 1e6 * median / (2 * count), "us")


def dynamic_builds(handle, quick):
    for name, block, sizes in (
        ("lengths of conv + instancenorm + SiLU", audio_block, range(100, 7500, 37)),
        ("image sizes of conv + bias + add + ReLU", image_block, range(15, 165, 3)),
    ):
        sizes = sizes[: 3 if quick else None]
        block(handle, 50)._warm()  # what `dnnjit warm --dynamic` does
        assert verify(block(handle, sizes[0]))
        before = dnnjit.cache_info().compiles
        median = statistics.median(seconds(lambda b=block, n=size: b(handle, n).build()) for size in sizes)
        report(f"building {len(sizes)} {name}, {dnnjit.cache_info().compiles - before} compiles", 1e3 * median, "ms")


def dynamic_speed(handle, quick):
    ratios = []
    cases = [(audio_block, length) for length in (500, 2001, 8000)] + [
        (image_block, side) for side in (14, 28, 57, 112)
    ]
    for block, size in [(image_block, 6)] if quick else cases:
        timers = []
        for is_dynamic in (False, True):
            run, pack = bound(block(handle, size, is_dynamic), handle)
            timers.append(lambda run=run, pack=pack: handle.device.time(lambda: [run(pack) for _ in range(5)], 0))
        turns = [[timer() for timer in timers] for _ in range(2 if quick else 31)]
        static, dynamic = map(statistics.median, zip(*turns))
        ratios.append(static / dynamic)
        report(f"speed of dynamic over static kernels, {block.__name__} {size}", ratios[-1], "x")
    report("  geometric mean", statistics.geometric_mean(ratios), "x")


def long_graphs(handle, quick):
    def plan(nodes, width):
        g = dnnjit.Graph(handle=handle)
        x, w = g.tensor([8, width]), g.tensor([width, width])
        for at in range(nodes):
            x = g.matmul(x, w) if at % 10 == 0 else g.add(x, 1.0) if at % 2 else g.relu(x)
        x.set_output(True)
        g.check_support()  # all of a build but the compiler

    plan(20, 8)
    counts, widths = ((10, 100), [16]) if quick else ((500, 5000), [16, 32, 48])  # each width is a miss
    times = [statistics.median(seconds(lambda n=nodes, w=width: plan(n, w)) for width in widths) for nodes in counts]
    for nodes, taken in zip(counts, times):
        report(f"planning {nodes} nodes", 1e3 * taken, "ms")
    report("  ratio", times[1] / times[0], "x")


PARTS = {part.__name__: part for part in (importing, disk_hit, launch, dynamic_builds, dynamic_speed, long_graphs)}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"some of: {', '.join(PARTS)}")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--quick", action="store_true")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - PARTS.keys():
        parser.error(f"no part is called {min(unknown)}")
    with tempfile.TemporaryDirectory() as folder:
        os.environ["DNNJIT_CACHE_DIR"] = folder
        handle = dnnjit.create_handle(arguments.device)
        print(f"{handle.device.name}: {handle.device.model}; medians")
        for name in arguments.parts or PARTS:
            PARTS[name](handle, arguments.quick)


if __name__ == "__main__":
    main()
