"""What hiprtc makes of the row kernels, read from the code objects. Needs no GPU, and times nothing.

python -m benchmarks.row_code_objects [--arch gfx942]
"""

import argparse
import itertools
import sys

import dnnjit
from benchmarks.row_cases import OPERATIONS
from dnnjit.toolchain import code_objects

ARCHITECTURES = ("gfx90a", "gfx942", "gfx1100", "gfx1201")
SHAPES = ((2**20, 64), (16384, 768), (8192, 4096), (4096, 8192), (1024, 65536))
COLUMNS = ("Rows", "Target", "Launches", "Registers", "Spills", "Waves a SIMD", "Widest load", "Widest store")


def built(name, shape, architecture, dtype="bfloat16"):
    g = dnnjit.Graph(io_data_type=dtype, handle=dnnjit.create_handle(architecture))
    OPERATIONS[name].fill(g, *shape)
    g.build()
    return g


def faults(name, g, code):
    """The ways in which an operation misses its targets. `code` is its row kernel's."""
    kinds, whole = OPERATIONS[name].operands.split(), code.whole
    has_gradients = "norm backward" in name
    checks = {
        "too many launches": len(g.kernels) > 1 + has_gradients,
        "spills or scratch": code.spills or code.scratch_bytes,
        "room for one wave only": code.waves_per_simd < 2,
        # Only a row's statistics are single numbers.
        "narrow loads": sum(n for size, n in whole.global_loads.items() if size < 16) > 2 * kinds.count("statistic"),
        "narrow stores": sum(n for size, n in whole.global_stores.items() if size < 16) > 2 * ("norm" in name),
    }
    return [fault for fault, is_found in checks.items() if is_found]


def span(numbers):
    return f"{min(numbers):g}" + f" to {max(numbers):g}" * (max(numbers) > min(numbers))


def report(architectures=ARCHITECTURES, dtype="bfloat16"):
    """Prints a table, with a line for all the operations at each shape, and gives what misses its targets."""
    print(f"| {' | '.join(COLUMNS)} |\n{'|---' * len(COLUMNS)}|")
    missed = []
    for shape, architecture in itertools.product(SHAPES, architectures):
        figures = []
        for name in OPERATIONS:
            g = built(name, shape, architecture, dtype)
            code = code_objects.read(g.kernels[0].binary, g.kernels[0].name)
            missed += [f"{name}, {list(shape)}, {architecture}: {fault}" for fault in faults(name, g, code)]
            widest = (max(code.whole.global_loads), max(code.whole.global_stores))
            figures.append((len(g.kernels), code.vector_registers, code.spills, code.waves_per_simd, *widest))
        print(f"| {shape[0]} x {shape[1]} | {architecture} | {' | '.join(map(span, zip(*figures)))} |", flush=True)
    return missed


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--arch", action="append")
    parser.add_argument("--dtype", default="bfloat16", choices=("float16", "bfloat16", "float32"))
    options = parser.parse_args()
    sys.exit("\n".join(report(options.arch or ARCHITECTURES, options.dtype)) or 0)


if __name__ == "__main__":
    main()
