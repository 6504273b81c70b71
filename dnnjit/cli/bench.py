"""`dnnjit bench`: verify each problem, then time it beside the device's measured limits."""

from __future__ import annotations

import html
import statistics
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from dnnjit._errors import Error
from dnnjit._files import check_replaceable, write_whole
from dnnjit._text import printable
from dnnjit.cli.console import Status, complain, counted, message_and_log, note, say, say_json, size
from dnnjit.cli.inputs import Inputs, Job
from dnnjit.cli.limits import Limits
from dnnjit.cli.running import Run, traffic
from dnnjit.cli.sampling import operations
from dnnjit.profiling.table import KernelRow, table
from dnnjit.runtime.handle import Handle

VERSION = 1  # of the JSON
_CHART_TITLE = "Share of the measured limit"
_PROFILED_RUNS = 10
_BAR = 20  # characters for a share of 100%


@dataclass
class Result:
    name: str
    origin: str
    count: int
    key: str
    operations: int
    bytes: int
    verified: bool = False
    sampled: str | None = None
    error: str | None = None
    inconclusive: str | None = None  # why a result with no fault found is not verified
    plan: str | None = None
    kernels: int | None = None
    seconds: float | None = None
    gflops: float | None = None
    gb_per_second: float | None = None
    limited_by: str | None = None
    share_of_limit: float | None = None
    profile: list[KernelRow] | None = None


@dataclass(frozen=True)
class Settings:
    tune: bool
    checks_all: bool
    duration: float  # seconds of timing for each problem
    profiles: bool = False


def _measure(job: Job, settings: Settings, limits: Limits | None) -> Result:
    graph, spec = job.graph, job.graph._resolved().spec
    result = Result(job.name, job.origin, job.count, graph.key(), operations(spec), traffic(spec))
    try:
        run = Run(graph, binds_weights=True, checks_all=settings.checks_all, tunes=settings.tune)
        result.plan, result.kernels = graph.get_plan_name(), len(graph.kernels)
        verdict = run.check()
        result.verified, result.sampled = verdict.ok, run.trial.coverage or None
        result.inconclusive = str(verdict) if verdict.is_inconclusive else None
        if verdict.is_wrong:
            raise Error(f"wrong result: {verdict}")
        if settings.profiles:
            result.profile = run.profile(_PROFILED_RUNS if limits else 1)
        if limits and settings.duration:
            seconds = result.seconds = statistics.median(run.timings(settings.duration))
            del run  # the limits need the memory
            result.gflops, result.gb_per_second = result.operations / seconds / 1e9, result.bytes / seconds / 1e9
            if least := limits.least_seconds(spec):
                result.limited_by = max(least, key=least.__getitem__)
                result.share_of_limit = least[result.limited_by] / seconds
    except (Error, MemoryError) as error:
        result.error, log = message_and_log(error if str(error) else "out of memory")
        complain(result.error, job.origin, log)
    if result.inconclusive:
        note(f"{job.origin}: not verified: {result.inconclusive}")
    return result


def _row(result: Result, width: int) -> str:
    check = (
        "FAILED" if result.error else "inconclusive" if result.inconclusive else "sampled" if result.sampled else "ok"
    )
    row = f"{printable(result.name):<{width}}  {check:<7}"
    if result.seconds is None:
        return row.rstrip()
    rate = f"{result.gflops:,.1f}" if result.operations else "-"
    row += f" {result.seconds * 1e3:10.4f} {rate:>10} {result.gb_per_second:8.1f}"
    if result.share_of_limit is None:
        return row
    bar = "#" * round(_BAR * min(result.share_of_limit, 1))
    return f"{row} {result.share_of_limit:6.0%} {result.limited_by:<7} |{bar:<{_BAR}}|"


def _say_summary(results: Sequence[Result], limits: Limits | None) -> None:
    failed, sampled = sum(bool(r.error) for r in results), sum(bool(r.sampled and r.verified) for r in results)
    unsure = sum(bool(r.inconclusive and not r.error) for r in results)
    rest = [f"and {count:,} {what}" for count, what in ((unsure, "inconclusive"), (failed, "FAILED")) if count]
    say()
    say(f"{len(results) - failed - unsure:,} of {counted(len(results), 'problem')} verified", *rest)
    if sampled:
        say(f"{sampled:,} were too large for the reference, and compared on sampled slices; --check-all compares all")
    if limits is None:
        say("The simulator checks kernels and does not time them")
        return
    if seconds := sum(r.seconds * r.count for r in results if r.seconds):
        say(f"Time of every occurrence together: {seconds * 1e3:,.3f} ms")
    if shares := [(r.share_of_limit, r.name) for r in results if r.share_of_limit]:
        mean = statistics.geometric_mean(share for share, _ in shares)
        say(f"Share of the limit: {mean:.0%} (geometric mean), least for {min(shares)[1]}")
        rates = [f"{rate / 1e9:,.0f} GFLOP/s in {dtype.value}" for dtype, rate in limits.rates.items()]
        copies = [f"{rate / 1e9:,.1f} GB/s over {size(nbytes)}" for nbytes, rate in sorted(limits.bandwidths.items())]
        say("Measured limits:", "; ".join(rates + copies))


def check_chart_path(path: Path) -> None:
    if path.suffix.lower() != ".svg" or not path.parent.is_dir():
        raise Error(f"the chart {path} must be a .svg file in a folder that exists")
    check_replaceable(
        path, "a chart of dnnjit's", lambda head: head.startswith(b"<svg") and _CHART_TITLE.encode() in head
    )


def chart(results: Sequence[Result], title: str) -> str:
    """An SVG bar for each problem's share of the limit."""
    left, full, pitch = 20 + 7 * max(len(result.name) for result in results), 400, 20
    bottom = 40 + pitch * len(results)
    colours = {"compute": "#2f6db5", "memory": "#d9822b"}

    def text(x: float, y: float, words: str, anchor: str = "start") -> str:
        return f'<text x="{x:.0f}" y="{y}" text-anchor="{anchor}">{html.escape(printable(words))}</text>'

    parts = [text(10, 20, f"{_CHART_TITLE} on {title} (blue: compute, orange: memory)")]
    for quarter in range(5):
        x = left + full * quarter / 4
        parts += [
            f'<path d="M{x:.0f} 35V{bottom}" stroke="#ccc"/>',
            text(x, bottom + 16, f"{quarter / 4:.0%}", "middle"),
        ]
    for at, result in enumerate(results):
        y, length = 40 + pitch * at, full * min(result.share_of_limit or 0, 1)
        label = "FAILED" if result.error else f"{result.seconds * 1e3:.4g} ms" if result.seconds else "not timed"
        label += ", not verified" * bool(result.inconclusive)
        colour = colours[result.limited_by or "memory"]
        bar = f'<rect x="{left}" y="{y}" width="{length:.1f}" height="14" fill="{colour}"/>'
        parts += [text(left - 8, y + 11, result.name, "end"), bar, text(left + length + 6, y + 11, label)]
    frame = f'width="{max(left + full + 110, 900)}" height="{bottom + 30}" font-family="monospace" font-size="11"'
    background = '<rect width="100%" height="100%" fill="white"/>'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {frame}>', background, *parts, "</svg>\n"])


def bench(inputs: Inputs, handle: Handle, settings: Settings, as_json: bool, chart_path: Path | None) -> Status:
    device = handle.device
    limits = None if device.name.startswith("sim:") else Limits(handle)
    width = min(80, max(len("problem"), *(len(printable(job.name)) for job in inputs.jobs)))
    if not as_json:
        say(f"{device.name}: {device.model}")
        figures = f"   {'ms':>10} {'GFLOP/s':>10} {'GB/s':>8} {'share':>6} of limit"
        say(f"{'problem':<{width}}  check{figures if limits and settings.duration else ''}")
    results = []
    for job in inputs.jobs:
        results.append(result := _measure(job, settings, limits))
        if not as_json:
            say(_row(result, width))
            for line in table(result.profile, lambda _: limits) if result.profile else ():
                say(f"    {line}")
    if as_json:
        measured = {
            "gflops": {dtype.value: rate / 1e9 for dtype, rate in (limits.rates if limits else {}).items()},
            "gb_per_second": {str(n): rate / 1e9 for n, rate in sorted((limits.bandwidths if limits else {}).items())},
        }
        about = {"version": VERSION, "device": device.name, "model": device.model, "limits": measured}
        say_json(about | {"problems": list(map(asdict, results))})
    else:
        _say_summary(results, limits)
    if chart_path:
        check_chart_path(chart_path)
        write_whole(chart_path, chart(results, device.model).encode())
    return Status.of(failed=any(result.error or result.inconclusive for result in results), bad_input=inputs.errors)
