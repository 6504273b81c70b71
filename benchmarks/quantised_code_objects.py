"""What hiprtc makes of a 7B model's quantised layers. Needs no GPU, and times nothing.

python -m benchmarks.quantised_code_objects [--arch gfx942] [--rows 1] [--format "fp8 by row"] [--each]
"""

import argparse
import itertools
import re
import sys

import dnnjit
from benchmarks.code_objects import stalls
from benchmarks.product_code_objects import MOST_LDS_BYTES
from benchmarks.row_code_objects import span
from dnnjit.backends.gpu.targets import gpu_target
from dnnjit.toolchain import code_objects

LAYERS = ((4096, 4096), (4096, 11008), (11008, 4096))  # inputs and outputs
MOST_A_WEIGHT = 2
# The codes, their block along K (0 for all of it), the scales, the zero points, and whether the tokens are coded too.
FORMATS = {
    "bfloat16": (None, 0, None, None, False),
    "fp8 by row": ("fp8", 0, "float32", None, True),
    "OCP fp8 by row": ("float8_e4m3fn", 0, "float32", None, True),
    "fp8 by 128": ("fp8", 128, "float32", None, True),
    "MXFP8": ("float8_e4m3fn", 32, "float8_e8m0fnu", None, True),
    "MXFP4": ("float4_e2m1fn", 32, "float8_e8m0fnu", None, True),
    "int8 weights": ("int8", 0, "bfloat16", None, False),
    "int4 weights by 32": ("int4", 32, "bfloat16", None, False),
    "uint4 weights by 128, zero points": ("uint4", 128, "bfloat16", "uint8", False),
    "fp4 weights by 32": ("float4_e2m1fn", 32, "float8_e8m0fnu", None, False),
}


def graph(architecture, name, rows, depth, cols, experts=0):
    codes, block, scale, zero, are_both_coded = FORMATS[name]
    codes = (*gpu_target(architecture).fp8, "float8_e4m3fn")[0] if codes == "fp8" else codes
    g, block = dnnjit.Graph(io_data_type="bfloat16", handle=dnnjit.create_handle(architecture)), block or depth

    def operand(batch, count, is_coded, together=1):
        if not is_coded:
            return g.tensor([batch, count, depth])
        blocks = [batch, count // together, depth // block]
        given = g.tensor([batch, count, depth], data_type=codes), g.tensor(blocks, data_type=scale)
        return g.block_scale_dequantize(*given, [together, block], zero_point=zero and g.tensor(blocks, data_type=zero))

    x = operand(1, rows, are_both_coded)
    w = g.transpose(operand(experts or 1, cols, codes, 128 if name == "fp8 by 128" else 1), [0, 2, 1])
    routing = [g.tensor([experts, 1, 1]), g.tensor([1, rows, 1])] if experts else []
    (g.moe_grouped_matmul(x, w, *routing, mode="gather") if experts else g.matmul(x, w)).set_output(True)
    return g


def vector_instructions(code):
    """Of a stream's loop over K, or where that takes one turn, of all before the first exchange between lanes."""
    texts = [line.split(maxsplit=1)[1] for line in code.disassembly.splitlines()]
    first_exchange = next(at for at, text in enumerate(texts) if re.match(r"ds_|\S*_dpp|v_permlane", text))
    last = max(
        at for at, text in enumerate(texts) if re.match(r"global_load_(dword|b[136])", text) and at < first_exchange
    )
    loop = code.hot.instructions if code.hot_is_loop else len(texts)
    end = next((at for at in range(last, first_exchange) if texts[at].startswith("s_cbranch")), first_exchange)
    return sum(text.startswith("v_") for text in texts[max(0, end + 1 - loop) : end])


def measured(g):
    """The main kernel's schedule, its code object, and its figures: for a weight if it streams, else as for tiles."""
    kernel = g.kernels[0]
    code = code_objects.read(kernel.binary, kernel.name)
    if found := re.match(r"stream \d+x(\d+)x(\d+)", kernel.schedule):
        vector = vector_instructions(code)
        return kernel.schedule, code, [round(vector * 256 / int(found[1]) / int(found[2]), 2)]
    loop = code.hot
    counts = loop.lds_bytes_per_8192, 100 * loop.longest_matrix_run / loop.matrix_instructions, loop.waits_for_own_loads
    return kernel.schedule, code, [round(loop.alu_per_8192, 2), *map(round, counts)]


def faults(g, architecture, name, rows):
    schedule, code, figures = measured(g)
    checks = {"spills or scratch": code.spills or code.scratch_bytes}
    checks["launches"] = len(g.kernels) != 1 + ("split" in schedule)
    if architecture == "gfx942" and name.startswith("fp8") and "tile" in schedule:
        checks |= dict.fromkeys(stalls(code.hot), True)
        checks["too many reads of LDS"] = code.hot.lds_bytes_per_8192 > MOST_LDS_BYTES
    if architecture == "gfx942" and "int4" in name and rows == 1:
        checks["too many instructions for a weight"] = figures[0] > MOST_A_WEIGHT
    return [fault for fault, is_found in checks.items() if is_found]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--arch", action="append")
    parser.add_argument("--rows", action="append", type=int, help="by default 1, 16 and 4096")
    parser.add_argument("--format", action="append", choices=FORMATS)
    parser.add_argument("--experts", type=int, default=0, help="gather the rows for so many matrices")
    parser.add_argument("--each", action="store_true", help="also print every layer")
    given, missed = parser.parse_args(), []
    for architecture, rows in itertools.product(given.arch or ["gfx942"], given.rows or (1, 16, 4096)):
        own = ["Vector instructions a weight"] if rows <= 16 else ["ALU", "LDS bytes", "Longest run, %", "Waits"]
        columns = [f"{architecture}, rows: {rows}", "Instruction", "Registers", "Spills", *own]
        print(f"\n| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
        for name in given.format or FORMATS:
            table, kinds = [], {}
            for depth, cols in LAYERS:
                g = graph(architecture, name, rows, depth, cols, given.experts)
                schedule, code, figures = measured(g)
                table.append((code.vector_registers, code.spills, *figures))
                kinds[schedule.split(", ")[1]] = None
                missed += [
                    f"{architecture}, {name}, {rows} rows, {depth} to {cols}: {x}"
                    for x in faults(g, architecture, name, rows)
                ]
                if given.each:
                    print(schedule, *table[-1], sep="; ", flush=True)
            print(f"| {name} | {', '.join(kinds)} | {' | '.join(map(span, zip(*table)))} |", flush=True)
    sys.exit("\n".join(missed) or 0)


if __name__ == "__main__":
    main()
