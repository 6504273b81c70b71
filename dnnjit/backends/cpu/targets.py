"""CPU instruction sets, as data."""

from __future__ import annotations

import functools
import os
import platform
from dataclasses import dataclass
from pathlib import Path

from dnnjit._errors import NotSupportedError


@dataclass(frozen=True)
class CpuTarget:
    name: str  # code built for a name runs on every processor that offers it
    features: frozenset[str]  # as /proc/cpuinfo spells them
    vector_bytes: int
    registers: int
    threads: int = 1  # steers the size and number of tasks

    @property
    def options(self) -> tuple[str, ...]:
        """What the C++ compiler must be told."""
        features = (f"-m{feature.replace('_', '')}" for feature in sorted(self.features))
        # Without trapping math, selects stay free of branches. Neither option changes a result.
        return (
            "-O2",
            "-std=c++17",
            "-fno-math-errno",
            "-fno-trapping-math",
            "-ffp-contract=fast",
            "-fwrapv",
            "-fno-strict-aliasing",
            *features,
        )


_AVX2 = frozenset({"avx2", "fma", "f16c"})
_AVX512 = _AVX2 | {"avx512f", "avx512bw", "avx512dq", "avx512vl"}
_LEVELS = {
    "avx512bf16": (_AVX512 | {"avx512_vnni", "avx512_bf16"}, 64, 32),
    "avx512vnni": (_AVX512 | {"avx512_vnni"}, 64, 32),
    "avx512": (_AVX512, 64, 32),
    "avx2": (_AVX2, 32, 16),
    "baseline": (frozenset[str](), 16, 32 if platform.machine() == "aarch64" else 16),  # NEON or SSE2
}


@functools.cache
def _host_features() -> frozenset[str]:
    with Path("/proc/cpuinfo").open() as lines:
        return frozenset(next((line for line in lines if line.startswith("flags")), "").split())


def host_targets(threads: int = 1) -> list[CpuTarget]:
    """Those that this processor can run, the best first. DNNJIT_CPU_ISA names the best that may be used."""
    names = list(_LEVELS)
    if (cap := os.environ.get("DNNJIT_CPU_ISA") or names[0]) not in names:
        raise NotSupportedError(f"DNNJIT_CPU_ISA is {cap!r}; it must be one of {', '.join(names)}")
    usable = [name for name in names[names.index(cap) :] if _LEVELS[name][0] <= _host_features()]
    return [CpuTarget(f"{platform.machine()}-{name}", *_LEVELS[name], threads) for name in usable]
