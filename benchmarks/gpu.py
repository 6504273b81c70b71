"""Verifies dnnjit on a GPU of either vendor, then times it against the vendor's library through PyTorch.

    python -m benchmarks.gpu [--device cuda] [--out DIR]
    python -m benchmarks.gpu --device cpu --small       # a rehearsal, whose figures mean nothing

Results go to gpu.md and gpu.json as they come. The exit status is 1 if any result was wrong or failed to build.
"""

import argparse
import itertools
import json
import math
import statistics
import sys
import time
from pathlib import Path

import dnnjit
from dnnjit.selftest import Session, check_names

ROUNDS = 5
COLUMNS = ("Problem", "dnnjit, us", "Peer, us", "Peer", "Speed ratio", "TFLOP/s", "Share of copy bandwidth")


class Report:
    """Writes after every result, so that a run that is cut short loses nothing."""

    def __init__(self, folder, machine):
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self.lines = folder, []
        self.data = {"version": 1, "machine": machine, "checks": [], "timings": [], "not_reached": [], "summary": {}}

    def say(self, line):
        print(line, flush=True)
        self.lines.append(line)
        (self.folder / "gpu.md").write_text("\n".join(self.lines) + "\n")
        (self.folder / "gpu.json").write_text(json.dumps(self.data, indent=1))


def run_checks(device, is_small, report, deadline):
    """The self-test. Unless this is a rehearsal, its samples come in every type and layout."""
    with Session(device, every_variant=not is_small) as session:
        names = [name for name in check_names() if name not in session.not_applicable]
        for name in names[:1] if is_small else names:
            if time.monotonic() > deadline:
                report.data["not_reached"].append(name)
                continue
            for case in session.run(name).cases:
                failure = None if case.passed else case.detail
                report.data["checks"].append({"name": f"{name}: {case.name}", "failure": failure})
                if failure:
                    report.say(f"- FAILED {name}: {case.name}: {failure}")
    done = report.data["checks"]
    report.say(f"{sum(not check['failure'] for check in done)} of {len(done)} cases of the self-test passed.\n")


class Timer:
    def __init__(self, handle, place, is_small):
        import torch

        self.device, self.is_gpu = handle.device, place.type == "cuda"
        self.source = torch.ones(1 << (20 if is_small else 30), dtype=torch.uint8, device=place)
        self.destination = torch.empty_like(self.source)
        self.least_seconds = 0 if is_small else 0.005

    def copy(self):
        self.destination.copy_(self.source)

    def _once(self, run, count):
        # The card is still busy while Python queues the launches, so the events see no gaps between short kernels.
        for _ in range(8 * self.is_gpu):
            self.copy()
        return self.device.time(lambda: [run() for _ in range(count)], 0) / count

    def medians(self, runs):
        """Seconds a call, taken in turns."""
        counts = {name: min(40, math.ceil(self.least_seconds / self._once(run, 1)) or 1) for name, run in runs.items()}
        rounds = [{name: self._once(run, counts[name]) for name, run in runs.items()} for _ in range(ROUNDS)]
        return {name: statistics.median(times[name] for times in rounds) for name in runs}

    def peaks(self, dtype):
        import torch

        size = 8192 if self.least_seconds else 64
        matrix = torch.randn(size, size, dtype=dtype, device=self.source.device)
        runs = {"copy": self.copy, "matmul": lambda: matrix @ matrix}
        runs["matmul"]()
        seconds = self.medians(runs)
        return {
            "copy_bytes_per_s": 2 * len(self.source) / seconds["copy"],
            "flop_per_s": 2 * size**3 / seconds["matmul"],
        }


def in_turn(function, data_sets):
    sets = itertools.cycle(data_sets)
    return lambda: function(*next(sets))


def measure(problem, handle, timer, may_compile):
    from benchmarks.gpu_problems import prepare

    prepared = prepare(problem, handle, timer.source.device, footprint=len(timer.source) // 2)
    result = {"name": problem.name, "set": problem.set, "schedules": prepared.schedules, "failure": prepared.verify()}
    if result["failure"]:
        return result
    runs, refusals = {"dnnjit": in_turn(prepared.run, [[pack] for pack in prepared.packs])}, {}
    for name, peer in prepared.peers(may_compile).items():
        try:
            for _ in range(2):  # The first call searches or compiles.
                peer(*prepared.inputs[0])
            runs[name] = in_turn(peer, prepared.inputs)
        except Exception as error:  # The fused forms refuse some types and ranks, with errors of many classes.
            refusals[name] = str(error)[:200]
    seconds = timer.medians(runs)
    own = seconds.pop("dnnjit")
    return result | {
        "seconds": own,
        "peers": seconds,
        "refusals": refusals,
        "flop": problem.flop,
        "bytes": prepared.nbytes,
    }


def ratio(result):
    return min(result["peers"].values()) / result["seconds"]


def row(result, bandwidth):
    if result["failure"] or not result["peers"]:
        return [
            result["name"],
            f"FAILED: {' '.join(result['failure'].split())}" if result["failure"] else "no peer ran",
        ]
    seconds, peer = result["seconds"], min(result["peers"], key=result["peers"].get)
    times = [f"{seconds * 1e6:.1f}", f"{result['peers'][peer] * 1e6:.1f}", peer, f"{ratio(result):.2f}"]
    rate = f"{result['flop'] / seconds / 1e12:.3g}" if result["flop"] else ""
    return [result["name"], *times, rate, f"{result['bytes'] / seconds / bandwidth:.0%}"]


def run_timings(handle, is_small, report, deadline):
    import torch

    from benchmarks.gpu_problems import problems

    is_gpu = handle.device.dlpack[0] != 1
    if is_gpu and not torch.cuda.is_available():
        sys.exit(f"timing needs a PyTorch that can use {handle.device.name}; this one is {torch.__version__}")
    place = torch.device("cuda", handle.device.dlpack[1]) if is_gpu else torch.device("cpu")
    if is_gpu:
        torch.cuda.set_device(place)
    torch.set_grad_enabled(False)
    torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32 = True, False
    dtype = torch.float16 if is_gpu else torch.float32
    timer = Timer(handle, place, is_small)
    machine = report.data["machine"]
    machine |= {"torch": torch.__version__, "peer_library": torch.backends.cudnn.version(), **timer.peaks(dtype)}
    report.say(
        f"PyTorch {torch.__version__} copies {machine['copy_bytes_per_s'] / 1e9:.0f} GB/s and multiplies "
        f"{machine['flop_per_s'] / 1e12:.3g} TFLOP/s in {dtype}. A ratio above 1 means that dnnjit is faster.\n"
    )
    report.say(f"| {' | '.join(COLUMNS)} |\n{'|---' * len(COLUMNS)}|")
    todo, start = problems(dtype, is_small), time.monotonic()
    for position, problem in enumerate(todo):
        now = time.monotonic()
        if now > deadline:
            report.data["not_reached"] += [problem.name for problem in todo[position:]]
            break
        # torch.compile takes seconds a problem, so it takes part only while the run is ahead of its schedule.
        may_compile = is_gpu and now - start <= (deadline - start) * position / len(todo) + 1
        try:
            result = measure(problem, handle, timer, may_compile)
        except RuntimeError as error:  # dnnjit's errors, and PyTorch's
            result = {"name": problem.name, "set": problem.set, "failure": str(error)}
        report.data["timings"].append(result)
        report.say(f"| {' | '.join(row(result, machine['copy_bytes_per_s']))} |")


def summarise(report):
    report.say("")
    timed = [result for result in report.data["timings"] if result.get("peers")]
    for name in dict.fromkeys(result["set"] for result in timed):
        results = [result for result in timed if result["set"] == name]
        mean, worst = statistics.geometric_mean(map(ratio, results)), min(results, key=ratio)
        report.data["summary"][name] = {"geometric_mean": mean, "worst": worst["name"], "worst_ratio": ratio(worst)}
        report.say(f"- {name}: geometric mean {mean:.2f} of {len(results)}; worst {ratio(worst):.2f} ({worst['name']})")
    if missed := report.data["not_reached"]:
        report.say(f"- Not reached in time: {'; '.join(missed)}")


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", help="the default is dnnjit's: DNNJIT_DEVICE, else the first GPU")
    parser.add_argument("--out", type=Path, default=Path("build"), help="the folder for gpu.md and gpu.json")
    parser.add_argument("--small", action="store_true", help="a few tiny problems, to rehearse the command")
    parser.add_argument("--checks-only", action="store_true", help="time nothing; for use under compute-sanitizer")
    parser.add_argument("--minutes", type=float, default=7, help="start nothing new after this long")
    options = parser.parse_args(arguments)
    start, seconds = time.monotonic(), options.minutes * 60
    try:
        handle = dnnjit.create_handle(options.device)
    except dnnjit.Error as error:
        parser.error(str(error))
    device = handle.device
    if device.dlpack[0] == 1 and not (options.small or options.checks_only):
        parser.error(f"{device.name} is not a GPU; rehearse on it with --small")

    machine = {"device": device.name, "model": device.model, "architecture": device.architecture}
    report = Report(options.out, machine | {"is_rehearsal": options.small})
    report.say(f"# {device.model} ({device.architecture}){', a rehearsal' * options.small}\n")
    run_checks(device.name, options.small, report, start + seconds / (1 if options.checks_only else 3))
    if not options.checks_only:
        run_timings(handle, options.small, report, start + seconds)
    summarise(report)
    return int(any(result["failure"] for result in report.data["checks"] + report.data["timings"]))


if __name__ == "__main__":
    sys.exit(main())
