"""How often dnnjit's model of a product agrees with the tiles that won hipBLASLt's tuning on MI300X. Needs no GPU.

python -m benchmarks.winners TABLE.json [--fit]

The table has `problems`, each with Tensile's `m`, `n`, `k` and `batch`, a `dtype` and the winner's `tile`. Those with
every size of 256 or more are cut in two halves by a hash of their sizes. `--fit` searches for the model's constants on
the first half, and never sees the second.
"""

import argparse
import json
import zlib
from pathlib import Path

import numpy as np

import dnnjit
from dnnjit.backends.choice import Choice
from dnnjit.backends.gpu.products import ranking, tilings
from dnnjit.backends.gpu.targets import gpu_target
from dnnjit.compiler.families import Family, Variant
from dnnjit.compiler.lowering import fused_kernels

TARGET = gpu_target("gfx942")
# From the hardware's rates and latencies. The search pays for leaving them, since other cards use the result too.
FIRST_GUESS = ranking.Costs(1, 0.004, 0.03, 0.06, 0.06, 1000, 500, 100, 0.02, 4000, 0.25)


def halves(path):
    problems = json.loads(Path(path).read_text(encoding="utf-8-sig"))["problems"]
    large = [each for each in problems if min(each["m"], each["n"], each["k"]) >= 256]
    sides = [zlib.crc32(repr([each[size] for size in "mnk"]).encode()) % 2 for each in large]
    return [[each for each, side in zip(large, sides) if side == wanted] for wanted in (0, 1)]


def winner(problem):
    """Rows, columns and K step. Tensile's m is the columns."""
    cols, rows, depth = problem["tile"]
    return rows, cols, depth


def kernel_of(problem):
    batch, rows, cols, k = (problem[size] for size in ("batch", "n", "m", "k"))
    g = dnnjit.Graph(io_data_type=problem["dtype"], handle=dnnjit.create_handle(TARGET.name))
    g.matmul(g.tensor([batch, rows, k]), g.tensor([batch, k, cols], [k * cols, 1, k])).set_output(True)
    spec = g._resolved().spec
    return fused_kernels(spec, Family(spec, False).values(Variant()), is_gpu=True)[0].kernel


def shares(problems):
    """Of the winners, how many dnnjit can make, with their K step too, and has among its best eight and as its best."""
    found = []
    for problem in problems:
        kernel, wanted = kernel_of(problem), winner(problem)
        possible = {(*each.tile, each.k_tile.depth) for each in tilings.candidates(kernel, TARGET, Choice())}
        best = [each.tile for each in ranking.ranked(kernel, TARGET, Choice())]
        tile = wanted[:2]
        found.append([tile in {each[:2] for each in possible}, wanted in possible, tile in best[:8], tile == best[0]])
    return np.mean(found, axis=0)


def _options(problem):
    """The costs of every way to do it, sorted by tile; where each tile's start; and the winner's number among them."""
    kernel = kernel_of(problem)
    sizes, most = ranking.sizes_of(kernel), ranking.most_splits(kernel, kernel.anchor)
    ways = sorted(
        (tiling.tile, costs)
        for tiling in tilings.candidates(kernel, TARGET, Choice())
        for costs in ranking.options(tiling, TARGET, sizes, 0, most).values()
    )
    tiles = [tile for tile, _ in ways]
    distinct = list(dict.fromkeys(tiles))
    if winner(problem)[:2] in distinct:
        yield (
            np.array([costs for _, costs in ways]),
            list(map(tiles.index, distinct)),
            distinct.index(winner(problem)[:2]),
        )


def fit(problems, tries=1200):
    found, random = [each for problem in problems for each in _options(problem)], np.random.default_rng(0)

    def loss(change):
        clocks = [np.minimum.reduceat(costs @ (FIRST_GUESS * np.exp(change)), starts) for costs, starts, _ in found]
        ranks = np.array([np.sum(each < each[won]) for each, (*_, won) in zip(clocks, found)])
        return np.mean(np.log1p(np.minimum(ranks, 24))) + 0.01 * np.sum(change**2)

    best = np.zeros(len(FIRST_GUESS))
    least = loss(best)
    for _ in range(tries):
        tried = best + random.normal(0, 0.4, best.size) * (random.random(best.size) < 0.3) * (np.arange(best.size) > 0)
        if (value := loss(tried)) < least:
            best, least = tried, value
    return ranking.Costs(*(float(f"{x:.2g}") for x in FIRST_GUESS * np.exp(best)))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("table")
    parser.add_argument("--fit", action="store_true", help="search for the constants, and report with what it finds")
    options = parser.parse_args()
    first, second = halves(options.table)
    if options.fit:
        ranking.CLOCKS = fit(first)
        print(ranking.CLOCKS, end="\n\n")
    print("| Half | Winners | Can be made | With their K step | Among the best eight | The best |\n" + "|---" * 6 + "|")
    for name, problems in (("fitted on", first), ("held out", second)):
        print(f"| {name} | {len(problems)} | {' | '.join(f'{share:.0%}' for share in shares(problems))} |", flush=True)


if __name__ == "__main__":
    main()
