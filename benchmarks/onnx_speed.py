"""ONNX models in float32 against ONNX Runtime with all its optimisations, on all of this machine's cores.

python -m benchmarks.onnx_speed [MODEL...] [--folder DIR] [--opening]
"""

import argparse
import functools
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnxruntime

from benchmarks import onnx_models as models
from benchmarks.timing import THREADS, details, keep_freed_memory, lead, race
from dnnjit.onnx import InferenceSession

# The arguments of each model's feed.
SIZES = {
    "minilm": [(1, 16), (8, 128)],
    "piper": [(40,), (160,)],
    "resnet": [(1,), (8,)],
    "vit": [(1,), (4,)],
    "detr": [(1, 480, 640)],
    "whisper": [(1, 16)],
    "gpt2": [(1, 128, 0), (1, 1, 128)],
}

_OPENING = """
import sys, time
import numpy as np

if sys.argv[1] == "dnnjit":
    from dnnjit.onnx import InferenceSession
else:
    from onnxruntime import InferenceSession

def resident():
    return int(open("/proc/self/statm").read().split()[1]) * 4096

feed, before, start = dict(np.load(sys.argv[3])), resident(), time.perf_counter()
session = InferenceSession(sys.argv[2], device="cpu")
opened = time.perf_counter()
session.run(None, feed)
print(opened - start, time.perf_counter() - start, resident() - before)
"""


def files(names, folder):
    for name in names:
        if name in models.PUBLISHED:
            yield name, name, *models.published(name)
        else:
            for exporter in models.EXPORTERS:
                yield name, f"{name}, {exporter}", *models.exported(name, exporter, folder, is_small=False)


def speeds(label, path, feeds):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = THREADS, 3
    sessions = {
        "dnnjit": InferenceSession(path, device="cpu"),
        "ONNX Runtime": onnxruntime.InferenceSession(path, options),
    }
    for sizes, feed in feeds.items():
        runners = {name: functools.partial(session.run, None, feed) for name, session in sessions.items()}
        for ours, theirs in zip(*(run() for run in runners.values()), strict=True):
            if ours.shape != theirs.shape or not np.abs(ours - theirs).max() <= 2e-3 * np.abs(theirs).max():
                raise SystemExit(f"{label} differs from ONNX Runtime at {sizes}")
        yield f"{label}, {'x'.join(map(str, sizes))}", race(runners, turns=5)


def opening(label, path, feed, folder):
    """In fresh processes, with the cache warm: the medians of five."""
    np.savez(saved := folder / "feed.npz", **feed)
    parts = (Path(f"{path}{suffix}") for suffix in ("", ".data"))
    cells = [f"{sum(part.stat().st_size for part in parts if part.exists()) / 2**20:.0f}"]
    for library in ("dnnjit", "onnxruntime"):
        command = [sys.executable, "-c", _OPENING, library, path, saved]
        runs = [list(map(float, subprocess.check_output(command).split())) for _ in range(6)][1:]
        opened, first, nbytes = map(statistics.median, zip(*runs))
        cells += [f"{opened:.2f}", f"{first:.2f}", f"{nbytes / 2**20:.0f}"]
    return f"| {label} | {' | '.join(cells)} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", metavar="MODEL", help=", ".join(SIZES))
    parser.add_argument("--folder", type=Path, help="keep the exported files here")
    parser.add_argument("--opening", action="store_true", help="time opening a session, and weigh its memory")
    given, cases = parser.parse_args(), {}
    keep_freed_memory()
    if given.opening:
        columns = [f"{name}: {x}" for name in ("dnnjit", "ONNX Runtime") for x in ("open, s", "first result, s", "MiB")]
        print(f"| Model | File, MiB | {' | '.join(columns)} |\n|---|{'--:|' * 7}")
    with tempfile.TemporaryDirectory() as temporary:
        for name, label, path, feed in files(given.models or SIZES, given.folder or Path(temporary)):
            feeds = {sizes: feed(*sizes) for sizes in SIZES[name.partition("-")[0]]}
            if given.opening:
                print(opening(label, path, next(iter(feeds.values())), Path(temporary)), flush=True)
            else:
                cases.update(speeds(label, str(path), feeds))
    if cases:
        leads = list(map(lead, cases.values()))
        print(
            *details(cases),
            f"\nGeometric mean {statistics.geometric_mean(leads):.2f}, least {min(leads):.2f}",
            sep="\n",
        )


if __name__ == "__main__":
    main()
