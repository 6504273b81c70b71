"""What hiprtc makes of a decoder's linear layers at a few rows. Needs no GPU, and times nothing.

python -m benchmarks.stream_code_objects [--arch gfx942] [--dtype bfloat16] [--each]
"""

import argparse
import itertools
import re
import sys
from typing import NamedTuple

import dnnjit
from dnnjit.backends.gpu.targets import gpu_target
from dnnjit.toolchain import code_objects, disassembly


class Model(NamedTuple):
    hidden: int
    keys: int  # the width of K and of V; 0 where one product gives them with Q
    inner: int
    words: int


MODELS = {
    "GPT-2": Model(768, 0, 3072, 50257),
    "7B": Model(4096, 4096, 11008, 32000),
    "8B": Model(4096, 1024, 14336, 128256),
    "13B": Model(5120, 5120, 13824, 32000),
    "70B": Model(8192, 1024, 28672, 128256),
}
LAYERS = ("projections", "attention's output", "widening", "narrowing", "logits")
LAYOUTS = ("[N, K]", "[K, N]")
COLUMNS = ("Target", "Type", "Rows", "Weights", "Blocks a unit", "Instructions", "Registers", "Spills")


def fill(g, model, layer, rows, layout):
    def product(x, width, layout=layout):
        depth = x.get_dim()[1]
        return g.matmul(x, g.tensor([depth, width], [1, depth] if layout == LAYOUTS[0] else [width, 1]))

    x = g.tensor([rows, model.inner if layer == "narrowing" else model.hidden])
    if layer == "projections":
        results = [
            product(x, n) for n in ((model.hidden, model.keys, model.keys) if model.keys else [3 * model.hidden])
        ]
    elif layer == "widening":
        y = product(x, model.inner)
        results = [g.mul(g.swish(y), product(x, model.inner)) if model.keys else g.gelu(y)]
    elif layer == "logits":  # GPT-2's are its embedding's table
        results = [product(x, model.words, layout if model.keys else LAYOUTS[0])]
    else:
        y = g.add(product(x, model.hidden), g.tensor([rows, model.hidden]))
        results = [y, g.rmsnorm("inference", y, g.tensor([1, model.hidden]))[0]]
    for result in results:
        result.set_output(True)


def graph(architecture, dtype, name, layer, rows, layout):
    g = dnnjit.Graph(io_data_type=dtype, handle=dnnjit.create_handle(architecture))
    fill(g, MODELS[name], layer, rows, layout)
    return g


def blocks_a_unit(g, architecture):
    plan = g._plan()
    return plan.grid(plan.steps[0])[0] / gpu_target(architecture).compute_units


def weights_a_turn(schedule, dtype):
    """The bytes that one lane takes in a turn of the main loop."""
    columns, depth, twin = re.search(r"stream \d+x(\d+)x(\d+)( with a twin)?", schedule).groups()
    return int(columns) * int(depth) * (1 + bool(twin)) * (4 if dtype == "float32" else 2) / 256


def main_loop(code):
    """Where K takes one turn there is no loop, and this counts all before the first exchange between lanes."""
    if code.hot_is_loop:
        return code.hot
    texts = (line.split(maxsplit=1)[1] for line in code.disassembly.splitlines())
    before = itertools.takewhile(lambda text: not re.match(r"ds_|\S*_dpp|v_permlane", text), texts)
    return disassembly.count([disassembly.Instruction(0, text) for text in before], 64, is_matrix_kernel=False)


def faults(g, code, architecture, dtype, layer, rows, layout):
    """The ways in which a layer misses its targets."""
    is_few, loop = rows <= 4, main_loop(code)
    # With 16 bytes of each row of weights, a block can be no narrower.
    is_narrowest = "x8x" in g.kernels[0].schedule and layout == LAYOUTS[1] and dtype != "float32"
    # Only the first operand, at one load a row, may be read in less than 16 bytes.
    wide = loop.global_loads.get(16, 0)
    has_wide_loads = (
        16 * wide >= weights_a_turn(g.kernels[0].schedule, dtype) and sum(loop.global_loads.values()) - wide <= rows
    )
    checks = {
        "too many launches": len(g.kernels) > 1 + (layer in ("attention's output", "narrowing")),
        "spills or scratch": code.spills or code.scratch_bytes,
        "weights in LDS": loop.lds_writes or loop.barriers or "tile" in g.kernels[0].schedule,
        "room for one wave only": code.waves_per_simd < 2,
        "narrow loads of weights": is_few and not has_wide_loads,
        "idle compute units": is_few and blocks_a_unit(g, architecture) < (0.9 if is_narrowest else 1),
    }
    return [fault for fault, is_found in checks.items() if is_found]


def _span(numbers):
    least, most = min(filter(None, numbers), default=0), max(numbers)
    return f"{least:.3g}" + f" to {most:.3g}" * (most > least)


def report(architectures, dtypes, counts, shows_each):
    """Prints a table, with a line for all the layers at each number of rows, and gives what misses its targets."""
    print(f"| {' | '.join(COLUMNS)} |\n{'|---' * len(COLUMNS)}|")
    missed = []
    for architecture, dtype, rows, layout in itertools.product(architectures, dtypes, counts, LAYOUTS):
        figures = []
        for name, layer in itertools.product(MODELS, LAYERS):
            kernel = (g := graph(architecture, dtype, name, layer, rows, layout)).kernels[0]
            code, case = code_objects.read(kernel.binary, kernel.name), f"{name}, {layer}, {rows} by {layout}"
            missed += [
                f"{architecture}, {dtype}, {case}: {x}"
                for x in faults(g, code, architecture, dtype, layer, rows, layout)
            ]
            is_alone = kernel.schedule.count("stream") == 1 and code.hot_is_loop
            alu = code.hot.instructions * 16 / weights_a_turn(kernel.schedule, dtype) if is_alone else 0
            blocks = blocks_a_unit(g, architecture)
            figures.append((blocks, round(alu), code.vector_registers, code.spills))
            if shows_each:
                print(case, kernel.schedule, *(f"{x:.3g}" for x in figures[-1]), sep="; ", flush=True)
        spans = " | ".join(map(_span, zip(*figures)))
        print(f"| {architecture} | {dtype} | {rows} | {layout} | {spans} |", flush=True)
    return missed


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--arch", action="append")
    parser.add_argument("--dtype", action="append", choices=("float16", "bfloat16", "float32"))
    parser.add_argument("--rows", action="append", type=int)
    parser.add_argument("--each", action="store_true", help="also print every layer")
    given = parser.parse_args()
    architectures, dtypes = given.arch or ("gfx942", "gfx1201"), given.dtype or ("bfloat16", "float32")
    sys.exit("\n".join(report(architectures, dtypes, given.rows or (1, 4, 16), given.each)) or 0)


if __name__ == "__main__":
    main()
