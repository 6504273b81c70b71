"""Softmax and the normalisations on all of this machine's cores, against a copy of as many bytes and eager PyTorch.

python -m benchmarks.rows [--length 64 --length 4096] [--megabytes 128]
"""

import argparse
import functools
import math
import statistics

import torch

import dnnjit
from benchmarks.row_cases import OPERATIONS
from benchmarks.timing import THREADS, keep_freed_memory, race

LENGTHS = (64, 256, 1024, 4096)
CHECKED_TOGETHER = 2**20  # elements, so that float64 takes little memory


def verify(name, operands, results):
    """Every element against PyTorch in float64. It may be off by 2^-18 of itself and of the largest in its row."""
    operation, (rows, length) = OPERATIONS[name], operands[0].shape
    totals, step = [0] * len(results), max(1, CHECKED_TOGETHER // length)

    def compare(actual, expected):
        allowed = 2**-18 * (expected.abs() + expected.abs().amax(-1, keepdim=True).clamp(min=expected.abs().mean()))
        if not ((actual - expected).abs() <= allowed).all():
            raise SystemExit(f"{name} is wrong at {rows} x {length}: off by {(actual - expected).abs().max():.3g}")

    for start in range(0, rows, step):
        part = [(x[start : start + step] if len(x) == rows else x).double() for x in operands]
        for at, (actual, expected) in enumerate(zip(results, operation.run_eager(torch, *part))):
            if expected.dim() == 1:  # a parameter's gradient
                totals[at] += expected
            else:
                compare(actual[start : start + step], expected)
    for actual, total in zip(results, totals):
        if torch.is_tensor(total):
            compare(actual, total)


def runners(name, rows, length):
    """Verified, with the bytes that each moves."""
    g = dnnjit.Graph(io_data_type="float32", handle=dnnjit.create_handle("cpu"))
    inputs, outputs = OPERATIONS[name].fill(g, rows, length)
    operands = [torch.empty(tensor.get_dim()).uniform_(-2, 2) for tensor in inputs]
    results = [torch.full(tensor.get_dim(), math.nan) for tensor in outputs]
    run = functools.partial(g.execute, dict(zip(inputs + outputs, operands + results)))
    run()
    verify(name, operands, results)
    nbytes = sum(x.nbytes for x in operands + results)
    source, destination = torch.ones(nbytes // 8), torch.zeros(nbytes // 8)
    peers = {"copy": lambda: destination.copy_(source), "eager": lambda: OPERATIONS[name].run_eager(torch, *operands)}
    return {"dnnjit": run, **peers}, nbytes, len(g.kernels)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--length", type=int, action="append", help=f"of a row; by default {LENGTHS}")
    parser.add_argument("--megabytes", type=int, default=128, help="of each large tensor, which is float32")
    options = parser.parse_args()
    keep_freed_memory()
    torch.set_num_threads(THREADS)
    torch.manual_seed(0)
    print("| Operation | Rows | Launches | GB/s | Copy, GB/s | Of the copy | Times eager |\n|---|---|" + "--:|" * 5)
    ratios = []
    for name in OPERATIONS:
        for length in options.length or LENGTHS:
            rows = max(2, (options.megabytes << 20) // (4 * length))
            calls, nbytes, launches = runners(name, rows, length)
            ours, copy, peer = race(calls).values()
            ratios.append((copy / ours, peer / ours))
            figures = f"{nbytes / ours / 1e9:.1f} | {nbytes / copy / 1e9:.1f} | {copy / ours:.2f} | {peer / ours:.2f}"
            print(f"| {name} | {rows} x {length} | {launches} | {figures} |", flush=True)
    print()
    for label, each in zip(("Of the copy", "Times eager"), zip(*ratios)):
        print(f"{label}: geometric mean {statistics.geometric_mean(each):.2f}, worst {min(each):.2f}")


if __name__ == "__main__":
    main()
