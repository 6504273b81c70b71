"""A profile's rows, and their table."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from dnnjit._dtypes import DataType
from dnnjit._errors import Error
from dnnjit.profiling.peaks import Peaks

_HEADINGS = ("kernel", "calls", "ms", "time", "GFLOP/s", "peak", "GB/s", "peak", "of peak", "schedule")


@dataclass
class KernelRow:
    """All the launches of one kernel's code on one device. The figures are their totals."""

    name: str
    device: str
    dtype: str  # of the arithmetic's operands
    schedule: str
    calls: int = 0
    seconds: float = 0
    flops: int = 0
    bytes: int = 0


def _figure(rate: float | None) -> str:
    return f"{rate / 1e9:,.1f}" if rate else "-"


def table(rows: Sequence[KernelRow], peaks_of: Callable[[str], Peaks | None]) -> list[str]:
    """`peaks_of` takes a device's name."""
    whole, failures = sum(row.seconds for row in rows), dict[str, str]()
    lines: list[Sequence[str]] = [_HEADINGS]
    for row in rows:
        rates = [amount / row.seconds if row.seconds else 0 for amount in (row.flops, row.bytes)]
        best: list[float | None] = [None, None]
        if row.device not in failures and (peaks := peaks_of(row.device)):
            try:
                best = [peaks.rate(DataType(row.dtype)) if row.flops else None, peaks.bandwidth(row.bytes // row.calls)]
            except (Error, MemoryError) as error:  # measuring compiles, which a model from a bundle does not
                failures[row.device] = str(error).partition("\n")[0] or "out of memory"
        shares = [rate / peak for rate, peak in zip(rates, best) if peak]
        times = (f"{row.calls:,}", f"{row.seconds * 1e3:,.3f}", f"{row.seconds / (whole or 1):.1%}")
        figures = (_figure(x) for pair in zip(rates, best) for x in pair)
        lines.append((row.name, *times, *figures, f"{max(shares):.0%}" if shares else "-", row.schedule))
    widths = [max(map(len, column)) for column in zip(*lines)]
    return [
        *(
            "  ".join([name.ljust(widths[0]), *map(str.rjust, numbers, widths[1:]), schedule]).rstrip()
            for name, *numbers, schedule in lines
        ),
        *(f"The peaks of {device} cannot be measured: {why}" for device, why in failures.items()),
    ]
