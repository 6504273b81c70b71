"""What hiprtc makes of ResNet-50's convolutions, read from the code objects. Needs no GPU, and times nothing.

python -m benchmarks.code_objects [--arch gfx942] [--layout last] [--direction forward] [--each]
"""

import argparse
import itertools
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import dnnjit
from dnnjit._settings import cores
from dnnjit.graph import layouts
from dnnjit.runtime import code_objects

ARCHITECTURES = ("gfx90a", "gfx942", "gfx1100", "gfx1201")
LAYOUTS = ("last", "first")  # where the channels are
DIRECTIONS = ("forward", "data", "weights")
BATCH = 256
# On gfx942, for layers of 64 channels or more: other vector ALU instructions for every 8,192 multiply-adds.
ALU_LIMITS = {("forward", "last"): 1.3, ("forward", "first"): 3, ("data", "last"): 1.3, ("weights", "last"): 2.3}


class Layer(NamedTuple):
    channels: int
    size: int
    filters: int
    taps: int = 1
    stride: int = 1
    padding: int = 0

    def __str__(self):
        stride, padding = f" s{self.stride}" * (self.stride > 1), f" p{self.padding}" * (self.padding > 0)
        return f"{self.channels} to {self.filters}, {self.size} px, {self.taps}x{self.taps}{stride}{padding}"


def _resnet50():
    """Version 1.5. Each strided window comes twice, since some frameworks pad its input beforehand."""
    yield from (Layer(3, 224, 64, 7, 2, 3), Layer(3, 230, 64, 7, 2), Layer(64, 56, 64))
    for width, size in ((64, 56), (128, 28), (256, 14), (512, 7)):
        if width > 64:
            yield from (Layer(2 * width, 2 * size, width), Layer(2 * width, 2 * size, 4 * width, 1, 2))
            yield from (Layer(width, 2 * size, width, 3, 2, 1), Layer(width, 2 * size + 1, width, 3, 2))
            yield Layer(width, 2 * size, 2 * width)
        yield from (Layer(width, size, width, 3, 1, 1), Layer(width, size, 4 * width), Layer(4 * width, size, width))


LAYERS = tuple(_resnet50())


class Case(NamedTuple):
    architecture: str
    layout: str
    direction: str
    layer: Layer
    dtype: str = "float16"


def layer_graph(case, batch=BATCH):
    """The forward direction has a bias and ReLU."""
    layer, g = case.layer, dnnjit.Graph(io_data_type=dnnjit.data_type(case.dtype), handle=dnnjit.create_handle(case[0]))
    out = (layer.size + 2 * layer.padding - layer.taps) // layer.stride + 1
    x, y = (batch, layer.channels, layer.size, layer.size), (batch, layer.filters, out, out)
    w = (layer.filters, layer.channels, layer.taps, layer.taps)

    def strides(dims):
        return layouts.packed(dims, (0, 2, 3, 1) if case.layout == "last" else range(4))

    def given(*shapes):
        return [g.tensor(dims, strides(dims)) for dims in shapes]

    geometry = {"padding": layer.padding, "stride": layer.stride}
    if case.direction == "forward":
        result, dims = g.relu(g.bias(g.conv_fprop(*given(x, w), **geometry), *given((1, layer.filters, 1, 1)))), y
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
    return [(k.schedule, code_objects.read(k.binary, k.name)) for k in g.kernels if k.name == "dnnjit_contract"]


def faults(case, code):
    """The ways in which a kernel misses its targets."""
    checks = {
        "no matrix instruction": not code.hot.matrix_instructions,
        "a main loop without loads": code.hot_is_loop and not code.hot.global_loads,
        "spills or scratch": code.spills or code.scratch_bytes,
        "room for one wave only": code.waves_per_simd < 2,
    }
    limit = ALU_LIMITS.get((case.direction, case.layout))
    if limit and case.architecture == "gfx942" and case.layer.channels >= 64:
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


def _span(numbers):
    return f"{min(numbers):g}" + f" to {max(numbers):g}" * (max(numbers) > min(numbers))


def _row(labels, codes):
    return f"| {' | '.join([*labels, *(_span([column(code) for code in codes]) for column in COLUMNS.values())])} |"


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
            layers = [layer for layer in LAYERS if layer.channels > 3 or direction != "data"]  # images need no gradient
            cases = [Case(architecture, layout, direction, layer, options.dtype) for layer in layers]
            kernels = [(case, *kernel) for case, g in zip(cases, pool.map(built, cases)) for kernel in products(g)]
            missed += [
                f"{', '.join(map(str, case))}: {fault}" for case, _, code in kernels for fault in faults(case, code)
            ]
            if options.each:
                rows = [((str(case.layer), schedule), [code]) for case, schedule, code in kernels]
            else:
                groups = itertools.groupby(
                    kernels, lambda kernel: "first" if kernel[0].layer.channels == 3 else "others"
                )
                rows = [((name,), [code for *_, code in group]) for name, group in groups]
            for names, codes in rows:
                print(_row((direction, layout, architecture, *names), codes), flush=True)
    sys.exit("\n".join(missed) or 0)


if __name__ == "__main__":
    main()
