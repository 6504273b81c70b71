"""dnnjit against oneDNN, ONNX Runtime, TorchInductor and eager PyTorch, on all of this machine's cores.

python -m benchmarks.cpu [SET...] [--write-docs]
"""

import argparse
import statistics
from pathlib import Path

import onnxruntime
import torch

import dnnjit
from benchmarks.cpu_cases import SETS, THREE_BY_THREE
from benchmarks.timing import THREADS, details, keep_freed_memory, lead, race

PAGE = Path(__file__).parents[1] / "docs" / "cpu-results.md"


def summary(results):
    lines = ["| Work | Cases | Geometric mean | Worst | Best |", "|---|--:|--:|--:|--:|"]
    for key, cases in results.items():
        leads = [lead(seconds) for seconds in cases.values()]
        figures = (statistics.geometric_mean(leads), min(leads), max(leads))
        lines.append(f"| {SETS[key][0]} | {len(leads)} | " + " | ".join(f"{each:.2f}" for each in figures) + " |")
    return lines


def draw(results, path):
    from matplotlib.figure import Figure

    figure = Figure((9, 0.36 * len(results) + 1), layout="constrained")
    axes = figure.subplots()
    for at, cases in enumerate(results.values()):
        leads = [lead(seconds) for seconds in cases.values()]
        axes.barh(at, statistics.geometric_mean(leads) - 1, left=1, color="#9ecae1")
        axes.plot(leads, [at] * len(leads), ".", color="#08519c")
    axes.axvline(1, color="black", linewidth=1)
    axes.set_yticks(range(len(results)), [SETS[key][0] for key in results])
    axes.set_xscale("log")
    axes.set_xticks(ticks := [0.5, 0.7, 1, 1.5, 2, 3, 5], map(str, ticks))
    axes.minorticks_off()
    axes.invert_yaxis()
    axes.set_xlabel("Speed over the fastest peer: each case, and the geometric mean")
    figure.savefig(path, dpi=100)


def read_docs(heading):
    """The times on the page, if they come from a machine like this one."""
    text, results = PAGE.read_text(), {}
    for key, (title, _) in SETS.items() if heading in text else ():
        rows = text.partition(f"\n## {title}\n")[2].partition("\n## ")[0].strip().splitlines()
        table = [[cell.strip() for cell in row.strip("|").split("|")] for row in rows]
        for case, *times, _ in table[2:]:
            pairs = zip(table[0][1:], times)
            results.setdefault(key, {})[case] = {name.removesuffix(", ms"): float(ms) / 1e3 for name, ms in pairs if ms}
    return results


def write_docs(measured):
    device = dnnjit.create_handle("cpu").device
    heading = (
        f"Written by `python -m benchmarks.cpu --write-docs` on {device.model} ({device.architecture}), "
        f"PyTorch {torch.__version__}, ONNX Runtime {onnxruntime.__version__}."
    )
    known = read_docs(heading) | measured
    known["3x3"] = {name: x for name, x in known.get("forward", {}).items() if name in THREE_BY_THREE}
    results = {key: known[key] for key in SETS if known.get(key)}
    lines = [
        "# CPU results",
        "",
        f"{heading} "
        "A ratio is the fastest peer's time over dnnjit's. [The CPU page](cpu.md#how-it-is-measured) gives the method.",
        "",
        *summary(results),
        "",
        f"![The ratios of each set]({PAGE.with_suffix('.png').name})",
    ]
    for key, cases in results.items():
        if SETS[key][1]:
            lines += ["", f"## {SETS[key][0]}", "", *details(cases)]
    PAGE.write_text("\n".join(lines) + "\n")
    draw(results, PAGE.with_suffix(".png"))


def main():
    runnable = [key for key, (_, cases) in SETS.items() if cases]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", nargs="*", metavar="SET", help=f"of {', '.join(runnable)}; all by default")
    parser.add_argument("--write-docs", action="store_true", help=f"rewrite these sets in docs/{PAGE.name}")
    options = parser.parse_args()
    if unknown := set(options.sets) - set(runnable):
        parser.error(f"no set is called {min(unknown)}")
    keep_freed_memory()
    torch.set_num_threads(THREADS)
    results = {}
    for key in options.sets or runnable:
        for case in SETS[key][1]():
            seconds = race(case.runners)
            for counted in [key] + ["3x3"] * (key == "forward" and case.name in THREE_BY_THREE):
                results.setdefault(counted, {})[case.name] = seconds
            times = "  ".join(f"{name} {taken * 1e3:.3f} ms" for name, taken in seconds.items())
            print(f"{lead(seconds):5.2f}  {key}: {case.name}  {times}  [{case.schedule}]", flush=True)
    print("\n".join(summary(results)))
    if options.write_docs:
        write_docs(results)


if __name__ == "__main__":
    main()
