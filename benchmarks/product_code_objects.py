"""What hiprtc makes of the linear layers of 7B to 70B models at many tokens. Needs no GPU, and times nothing.

python -m benchmarks.product_code_objects [--arch gfx942] [--tokens 2048] [--dynamic] [--each]
"""

import argparse
import itertools
import math
import sys

import dnnjit
from benchmarks.code_objects import stalls
from benchmarks.row_code_objects import span
from benchmarks.stream_code_objects import LAYERS, LAYOUTS, MODELS, fill
from dnnjit.backends.choice import Choice
from dnnjit.backends.gpu.products import ranking, tilings
from dnnjit.backends.gpu.targets import gpu_target
from dnnjit.compiler.families import Family, Variant
from dnnjit.compiler.lowering import fused_kernels
from dnnjit.toolchain import code_objects

TOKENS = (2048, 3000, 4096, 8192, 16384)
MOST_LDS_BYTES, LEAST_FILL = 300, 0.9
COLUMNS = ("Target", "Tokens", "Registers", "Spills", "ALU", "LDS bytes", "Longest run, %", "Waits", "Rounds, % full")


def graph(architecture, name, layer, tokens, dtype="bfloat16", is_dynamic=False):
    wide = {"intermediate_data_type": "int32", "compute_data_type": "int32"} if dtype == "int8" else {}
    g = dnnjit.Graph(io_data_type=dtype, handle=dnnjit.create_handle(architecture), **wide)
    g.set_dynamic_shape_enabled(is_dynamic)
    fill(g, MODELS[name], layer, tokens, LAYOUTS[0])
    return g


def product(g, architecture):
    """The schedule and code object of the kernel that multiplies at this size, and how full its rounds are."""
    (kernel,) = (each for each in g.kernels if "tile " in each.schedule and min(each.grid) > 0)
    full = ranking.fill(math.prod(kernel.grid), gpu_target(architecture))
    return kernel.schedule, code_objects.read(kernel.binary, kernel.name), full


def best_fill(g, architecture):
    """With any one tile that reads little enough of LDS."""
    spec, target, blocks = g._resolved().spec, gpu_target(architecture), {}
    fused = fused_kernels(spec, Family(spec, False).values(Variant()), is_gpu=True)
    for kernel in (each.kernel for each in fused if each.is_sibling or each is fused[0]):
        own = {
            each.tile: math.prod(count.const for count in each.counts)
            for each in tilings.candidates(kernel, target, Choice())
            if sum(each.share) * each.instruction.operand.itemsize * 8192 <= MOST_LDS_BYTES * math.prod(each.share)
        }
        blocks = {tile: blocks.get(tile, 0) + count for tile, count in own.items()}
    return max(ranking.fill(count, target) for count in blocks.values())


def faults(g, architecture):
    """The ways in which a layer misses its targets. With run-time sizes, no tile can be chosen to fill the rounds."""
    _, code, full = product(g, architecture)
    checks = {"spills or scratch": code.spills or code.scratch_bytes}
    if architecture in ("gfx942", "gfx950"):
        checks |= dict.fromkeys(stalls(code.hot), True)
    if architecture == "gfx942":
        checks["too many reads of LDS"] = code.hot.lds_bytes_per_8192 > MOST_LDS_BYTES
        checks["idle compute units"] = not g._is_dynamic and full < LEAST_FILL <= best_fill(g, architecture)
    if architecture == "gfx950":
        checks["a matrix instruction at half the rate"] = any(
            x in code.disassembly for x in ("x16_f", "x16_b", "x32_i8")
        )
        checks["operands pass through registers"] = code.hot.lds_writes
    return [fault for fault, is_found in checks.items() if is_found]


def _figures(code, full):
    loop = code.hot
    run = 100 * loop.longest_matrix_run / loop.matrix_instructions
    counts = loop.lds_bytes_per_8192, run, loop.waits_for_own_loads, 100 * full
    return code.vector_registers, code.spills, round(loop.alu_per_8192, 2), *map(round, counts)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--arch", action="append")
    parser.add_argument("--tokens", action="append", type=int)
    parser.add_argument("--model", action="append", choices=MODELS)
    parser.add_argument("--layer", action="append", choices=LAYERS)
    parser.add_argument("--dtype", default="bfloat16", choices=("bfloat16", "float16", "int8"), help="int8: logits")
    parser.add_argument("--dynamic", action="store_true", help="the number of tokens is a run-time size")
    parser.add_argument("--each", action="store_true", help="also print every layer")
    given, missed = parser.parse_args(), []
    models = given.model or [name for name in MODELS if name.endswith("B")]
    print(f"| {' | '.join(COLUMNS)} |\n{'|---' * len(COLUMNS)}|")
    for architecture, tokens in itertools.product(given.arch or ["gfx942"], given.tokens or TOKENS):
        figures = []
        for name, layer in itertools.product(models, given.layer or LAYERS):
            g = graph(architecture, name, layer, tokens, given.dtype, given.dynamic)
            schedule, code, full = product(g, architecture)
            figures.append(_figures(code, full))
            missed += [f"{architecture}, {name}, {layer}, {tokens} tokens: {x}" for x in faults(g, architecture)]
            if given.each:
                print(name, layer, schedule, *figures[-1], sep="; ", flush=True)
        print(f"| {architecture} | {tokens} | {' | '.join(map(span, zip(*figures)))} |", flush=True)
    sys.exit("\n".join(missed) or 0)


if __name__ == "__main__":
    main()
