"""What hiprtc makes of attention, read from the code objects. Needs no GPU, and times nothing.

python -m benchmarks.attention_code_objects [--arch gfx942] [--each]

gfx950 needs ROCm 7's compiler, and so is left out unless it is asked for.
"""

import argparse
import itertools
import sys
from typing import NamedTuple

import dnnjit
from dnnjit.toolchain import code_objects

ARCHITECTURES = ("gfx90a", "gfx942", "gfx1100", "gfx1201")
HEAD_SIZES = (64, 128)
PASSES = ("forward", "dQ", "dK and dV")
# In the forward loop at head size 128: other vector ALU instructions for every 8,192 multiply-adds.
ALU_LIMITS = {"gfx942": 3.5, "gfx950": 3.2, "gfx1100": 13.6, "gfx1201": 12.2}
COLUMNS = ("Registers", "Spills", "Waves a SIMD", "ALU")


class Shape(NamedTuple):
    length: int
    is_causal: bool = False
    shared_heads: int = 32  # of 32
    is_dynamic: bool = False
    is_padded: bool = False


SHAPES = (
    Shape(4096),
    Shape(4096, is_causal=True),
    Shape(3000, is_causal=True, shared_heads=8),
    Shape(4096, is_dynamic=True),
    Shape(4096, is_causal=True, shared_heads=8, is_dynamic=True),
    Shape(4096, is_padded=True),
)


def built(architecture, size, shape, dtype="bfloat16", batch=4):
    """Forward and backward, with the tokens of each sample together as a projection leaves them."""
    handle = dnnjit.create_handle(architecture)
    g = dnnjit.Graph(io_data_type=dtype, handle=handle, is_dynamic_shape_enabled=shape.is_dynamic)
    q, k, v, do = (
        g.tensor([batch, heads, shape.length, size], [shape.length * heads * size, size, heads * size, 1])
        for heads in (32, shape.shared_heads, shape.shared_heads, 32)
    )
    options = {"attn_scale": size**-0.5, "use_causal_mask": shape.is_causal, "use_padding_mask": shape.is_padded}
    options |= {name: g.tensor([batch, 1, 1, 1]) for name in ("seq_len_q", "seq_len_kv") if shape.is_padded}
    o, stats = g.sdpa(q, k, v, generate_stats=True, **options)
    for result in (o, stats, *g.sdpa_backward(q, k, v, o, do, stats, **options)):
        result.set_output(True)
    g.build()
    return g


def passes(g):
    """The schedule and code object of each of PASSES."""
    kernels = [kernel for kernel in g.kernels if kernel.schedule.startswith("attention")]
    return {name: (k.schedule, code_objects.read(k.binary, k.name)) for name, k in zip(PASSES, kernels, strict=True)}


def faults(architecture, size, name, code):
    """The ways in which a kernel misses its targets."""
    checks = {"no matrix instruction": not code.hot.matrix_instructions, "spills": code.spills or code.scratch_bytes}
    if architecture == "gfx950":
        checks |= {
            # The masks of a gradient's edges push a few scalar registers into one vector register, which costs little.
            "spills": code.scratch_bytes or code.spills > 16 * (name != "forward"),
            "a matrix instruction at half the rate": "16x16x16" in code.disassembly,
            "keys or values pass through registers": code.hot.lds_writes
            or "ds_read_b64_tr_b16" not in code.disassembly,
        }
    if (name, size) == ("forward", 128) and (limit := ALU_LIMITS.get(architecture)):
        checks |= {f"ALU above {limit}": code.hot.alu_per_8192 > limit, "room for one wave": code.waves_per_simd < 2}
    return [fault for fault, is_found in checks.items() if is_found]


def _row(labels, codes):
    figures = ((c.vector_registers, c.spills, c.waves_per_simd, round(c.hot.alu_per_8192, 2)) for c in codes)
    spans = (f"{min(each):g}" + f" to {max(each):g}" * (max(each) > min(each)) for each in zip(*figures))
    return f"| {' | '.join(map(str, [*labels, *spans]))} |"


def report(architectures=ARCHITECTURES, dtype="bfloat16", each=False, sizes=HEAD_SIZES, shapes=SHAPES):
    """Prints a table, with a line for all the shapes of each pass, and gives what misses its targets."""
    labels = ["Target", "Head size", "Pass", *["Shape", "Schedule"] * each, *COLUMNS]
    print(f"| {' | '.join(labels)} |\n{'|---' * len(labels)}|")
    missed = []
    for architecture, size in itertools.product(architectures, sizes):
        found = {shape: passes(built(architecture, size, shape, dtype)) for shape in shapes}
        for name in PASSES:
            for shape, kernels in found.items():
                schedule, code = kernels[name]
                missed += [
                    f"{architecture}, {size}, {name}, {shape}: {x}" for x in faults(architecture, size, name, code)
                ]
                if each:
                    print(_row((architecture, size, name, shape, schedule), [code]))
            if not each:
                print(_row((architecture, size, name), [kernels[name][1] for kernels in found.values()]), flush=True)
    return missed


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--arch", action="append")
    parser.add_argument("--dtype", default="bfloat16", choices=("float16", "bfloat16"))
    parser.add_argument("--each", action="store_true", help="a row for each kernel, not for each set of shapes")
    parser.add_argument("--quick", action="store_true", help="one shape, at head size 128")
    options = parser.parse_args()
    problems = ((128,), SHAPES[4:5]) if options.quick else (HEAD_SIZES, SHAPES)
    sys.exit("\n".join(report(options.arch or ARCHITECTURES, options.dtype, options.each, *problems)) or 0)


if __name__ == "__main__":
    main()
