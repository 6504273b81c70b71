"""Linear layers of 1 to 16 rows on all of this machine's cores, against a read of their weights and eager PyTorch.

python -m benchmarks.few_rows [--rows 1 --rows 4] [--dtype bfloat16] [--prepared] [--dynamic]
"""

import argparse
import functools
import itertools
import math
import statistics

import torch

import dnnjit
from benchmarks.timing import THREADS, keep_freed_memory, race

ROWS = (1, 2, 4, 8, 16)
LAYERS = ((768, 3072), (3072, 768), (4096, 4096), (768, 50257))  # inputs and outputs
COLD_BYTES = 2**29  # of weights that take turns, as a model's do, so that none is found in a cache


def in_turn(calls):
    turns = itertools.cycle(calls)
    return lambda: next(turns)()


def runners(rows, weights, options):
    """Verified against float64, within the worst case of a float32 sum and one rounding."""
    (depth, cols), dtype = weights[0].shape, weights[0].dtype
    g = dnnjit.Graph(io_data_type=dtype, handle=dnnjit.create_handle("cpu"), is_dynamic_shape_enabled=options.dynamic)
    g.set_weights_vary(not options.prepared)
    X, W = g.tensor([rows, depth]), g.tensor([depth, cols], weights[0].stride())
    Y = g.matmul(X, W).set_output(True)
    x, y = torch.randn(rows, depth).to(dtype), torch.full((rows, cols), math.nan, dtype=dtype)
    if options.prepared:
        ours = [functools.partial(g.bind({W: w}), {X: x, Y: y}) for w in weights]
    else:
        ours = [functools.partial(g.execute, {X: x, W: w, Y: y}) for w in weights]
    ours[0]()
    exact, sizes = x.double() @ weights[0].double(), x.double().abs() @ weights[0].double().abs()
    if not ((y - exact).abs() <= depth * 2**-24 * sizes + torch.finfo(dtype).eps * exact.abs()).all():
        raise SystemExit(f"wrong at {rows} x {depth} x {cols}")
    words = [w.as_strided([w.numel()], [1]).view(torch.float32) for w in weights]
    return {
        "dnnjit": in_turn(ours),
        "read": in_turn([each.sum for each in words]),
        "eager": in_turn([functools.partial(torch.mm, x, w) for w in weights]),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, action="append", help=f"by default {ROWS}")
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16", "float16"])
    parser.add_argument("--prepared", action="store_true", help="bind the weights first")
    parser.add_argument("--dynamic", action="store_true", help="leave the number of rows to run time")
    parser.add_argument("--layers", type=int, default=len(LAYERS), help=f"only the first few of {LAYERS}")
    options = parser.parse_args()
    keep_freed_memory()
    torch.set_num_threads(THREADS)
    torch.manual_seed(0)
    print("| Weights | Stored | Rows | GB/s | Read, GB/s | Of the read | Times eager |\n|---|---|" + "--:|" * 5)
    ratios = []
    for (depth, cols), stored in itertools.product(LAYERS[: options.layers], ("[N, K]", "[K, N]")):
        first = torch.randn(cols, depth).T if stored == "[N, K]" else torch.randn(depth, cols)
        first = first.to(getattr(torch, options.dtype))
        weights = [first.clone() for _ in range(max(2, COLD_BYTES // first.nbytes))]
        for rows in options.rows or ROWS:
            ours, read, peer = race(runners(rows, weights, options)).values()
            ratios.append((read / ours, peer / ours))
            rates = f"{first.nbytes / ours / 1e9:.1f} | {first.nbytes / read / 1e9:.1f}"
            print(
                f"| {depth} to {cols} | {stored} | {rows} | {rates} | {read / ours:.2f} | {peer / ours:.2f} |",
                flush=True,
            )
    print()
    for label, each in zip(("Of the read", "Times eager"), zip(*ratios)):
        print(f"{label}: geometric mean {statistics.geometric_mean(each):.2f}, worst {min(each):.2f}")


if __name__ == "__main__":
    main()
