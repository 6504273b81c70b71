"""What hiprtc makes of ResNet-50's convolutions, read from the code objects. Needs no GPU, and times nothing.

python -m benchmarks.code_objects [--arch gfx942] [--layout last] [--direction forward] [--each]
"""

import argparse
import itertools
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import NamedTuple

import dnnjit
from benchmarks import attention_code_objects, row_code_objects
from benchmarks.layers import Layer, resnet50, square
from benchmarks.row_code_objects import span
from dnnjit._settings import cores
from dnnjit.toolchain import code_objects

ARCHITECTURES = ("gfx90a", "gfx942", "gfx1100", "gfx1201")
LAYOUTS = ("last", "first")  # where the channels are
DIRECTIONS = ("forward", "data", "weights")
BATCH = 256
# On gfx942, for layers of 64 channels or more: other vector ALU instructions for every 8,192 multiply-adds.
ALU_LIMITS = {("forward", "last"): 1.3, ("forward", "first"): 3, ("data", "last"): 1.3, ("weights", "last"): 2.3}


def _resnet50():
    """Each strided window comes twice, since some frameworks pad its input beforehand."""
    for layer in resnet50(BATCH):
        yield layer
        if layer.stride > 1 and layer.padding:
            size = layer.x[2] + (6 if layer.x[1] == 3 else 1)
            yield replace(layer, x=(*layer.x[:2], size, size), padding=0)
    for width, size in ((128, 56), (256, 28), (512, 14)):
        yield square(BATCH, width, size, 2 * width, 1)


LAYERS = tuple(_resnet50())


class Case(NamedTuple):
    architecture: str
    layout: str
    direction: str
    layer: Layer
    dtype: str = "float16"


def layer_graph(case):
    """The forward direction has a bias and ReLU."""
    g = dnnjit.Graph(io_data_type=dnnjit.data_type(case.dtype), handle=dnnjit.create_handle(case.architecture))
    layer = replace(case.layer, channels_last=case.layout == "last")
    x, w, y, strides, geometry = layer.x, layer.w, layer.y, layer.strides, layer.geometry

    def given(*shapes):
        return [g.tensor(dims, strides(dims)) for dims in shapes]

    if case.direction == "forward":
        result, dims = g.relu(g.bias(g.conv_fprop(*given(x, w), **geometry), *given((1, w[0], 1, 1)))), y
    elif case.direction == "data":
        result, dims = g.conv_dgrad(*given(y, w), **geometry), x
    else:
        result, dims = g.conv_wgrad(*given(x, y), **geometry), w
    result.set_output(True).set_dim(dims).set_stride(strides(dims))
    return g


def built(case):
    g = layer_graph(case)
    g.build()
    return g


def products(g):
    """The schedule and code object of each kernel that multiplies. A strided data gradient has several."""
    return [(k.schedule, code_objects.read(k.binary, k.name)) for k in g.kernels if k.schedule.startswith("tile")]


def stalls(loop):
    """The ways in which a main loop leaves a lone wave's matrix cores idle."""
    checks = {
        "a long run of matrix instructions": loop.longest_matrix_run > loop.matrix_instructions / 4,
        "a wait for a load of the same step": loop.waits_for_own_loads,
    }
    return [name for name, is_found in checks.items() if is_found]


def faults(case, code):
    """The ways in which a kernel misses its targets."""
    checks = {
        "no matrix instruction": not code.hot.matrix_instructions,
        "a main loop without loads": code.hot_is_loop and not code.hot.global_loads,
        "spills or scratch": code.spills or code.scratch_bytes,
        # One wave can keep a SIMD busy only if its loop hides its own accesses.
        "room for one wave only": code.waves_per_simd < 2 and bool(code.hot_is_loop and stalls(code.hot)),
    }
    limit = ALU_LIMITS.get((case.direction, case.layout))
    if limit and case.architecture == "gfx942" and case.layer.x[1] >= 64:
        checks[f"ALU above {limit}"] = code.hot.alu_per_8192 > limit
        if (case.direction, case.layout) == ("forward", "last"):
            checks["narrow loads"] = set((code.hot if code.hot_is_loop else code.whole).global_loads) != {16}
            checks["more than two barriers"] = code.hot_is_loop and code.hot.barriers > 2
    return [name for name, is_found in checks.items() if is_found]


def _bytes_per_load(code):
    return code.hot.bytes_per_load or code.whole.bytes_per_load  # an unrolled kernel loads before it multiplies


COLUMNS = {
    "Registers": lambda code: code.vector_registers,
    "Spills": lambda code: code.spills,
    "Waves a SIMD": lambda code: code.waves_per_simd,
    "Barriers": lambda code: code.hot.barriers,
    "Bytes a load": lambda code: round(_bytes_per_load(code), 1),
    "ALU": lambda code: round(code.hot.alu_per_8192, 2),
    "Whole-kernel ALU": lambda code: code.whole.alu,
}


def _row(labels, codes):
    return f"| {' | '.join([*labels, *(span([column(code) for code in codes]) for column in COLUMNS.values())])} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--arch", action="append")
    parser.add_argument("--layout", action="append", choices=LAYOUTS)
    parser.add_argument("--direction", action="append", choices=DIRECTIONS)
    parser.add_argument("--dtype", default="float16", choices=("float16", "bfloat16"))
    parser.add_argument("--each", action="store_true", help="a row for each kernel, not for each set of layers")
    options = parser.parse_args()

    labels = ["Direction", "Channels", "Target", *(["Layer", "Schedule"] if options.each else ["Layers"]), *COLUMNS]
    print(f"| {' | '.join(labels)} |\n{'|---' * len(labels)}|")
    missed = []
    sets = itertools.product(options.direction or DIRECTIONS, options.layout or LAYOUTS, options.arch or ARCHITECTURES)
    with ThreadPoolExecutor(cores()) as pool:
        for direction, layout, architecture in sets:
            layers = [layer for layer in LAYERS if layer.x[1] > 3 or direction != "data"]  # images need no gradient
            cases = [Case(architecture, layout, direction, layer, options.dtype) for layer in layers]
            kernels = [(case, *kernel) for case, g in zip(cases, pool.map(built, cases)) for kernel in products(g)]
            missed += [
                f"{', '.join(map(str, case))}: {fault}" for case, _, code in kernels for fault in faults(case, code)
            ]
            if options.each:
                rows = [((str(case.layer), schedule), [code]) for case, schedule, code in kernels]
            else:
                groups = itertools.groupby(kernels, lambda kernel: "first" if kernel[0].layer.x[1] == 3 else "others")
                rows = [((name,), [code for *_, code in group]) for name, group in groups]
            for names, codes in rows:
                print(_row((direction, layout, architecture, *names), codes), flush=True)
    if not (options.direction or options.layout):
        for others in (row_code_objects, attention_code_objects):
            print()
            missed += others.report(options.arch or ARCHITECTURES, options.dtype)
    sys.exit("\n".join(missed) or 0)


if __name__ == "__main__":
    main()
