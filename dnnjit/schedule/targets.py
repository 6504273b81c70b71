"""GPU architectures, as data."""

from __future__ import annotations

from dataclasses import dataclass

from dnnjit._errors import NotSupportedError


@dataclass(frozen=True)
class GpuTarget:
    name: str
    vendor: str  # "amd" or "nvidia"
    wave: int
    has_buffer_builtins: bool = True  # of the compiler; older releases of hiprtc lack them
    family: str = ""  # those of one family have the same matrix instructions
    # Of the architecture's largest product (workgroup processors on RDNA). It is not the card's own number, so that
    # every card of an architecture gets the same kernels and the same bits.
    compute_units: int = 64
    chiplets: int = 1  # blocks go to them in turn, and each has its own cache
    buffer_flags: int = 0  # the last word of a descriptor for raw, range-checked access


def _amd(family: str, wave: int, flags: int, units: dict[str, int], chiplets: int = 1) -> list[GpuTarget]:
    return [GpuTarget(f"gfx{name}", "amd", wave, True, family, count, chiplets, flags) for name, count in units.items()]


_GFX9, _GFX10, _GFX11 = 0x00020000, 0x31014000, 0x31004000
_MULTIPROCESSORS = {80: 108, 86: 84, 87: 16, 89: 142, 90: 132, 100: 148, 103: 148, 110: 20, 120: 170, 121: 48}

TARGETS = {
    target.name: target
    for target in (
        *_amd("gcn", 64, _GFX9, {"900": 64, "906": 60}),
        *_amd("cdna1", 64, _GFX9, {"908": 120}),
        *_amd("cdna2", 64, _GFX9, {"90a": 110}),
        *_amd("cdna3", 64, _GFX9, {"942": 304, "950": 256}, chiplets=8),
        *_amd("rdna2", 32, _GFX10, {"1030": 40, "1031": 20, "1032": 16, "1033": 4, "1034": 8, "1035": 6, "1036": 1}),
        *_amd("rdna3", 32, _GFX11, {"1100": 48, "1101": 30, "1102": 16, "1103": 6, "1150": 8, "1151": 20}),
        *_amd("rdna4", 32, _GFX11, {"1200": 16, "1201": 32}),
        *(GpuTarget(f"sm_{n}", "nvidia", 32, True, "sm_80", count) for n, count in _MULTIPROCESSORS.items()),
    )
}


def gpu_target(architecture: str) -> GpuTarget:
    """The target for a name such as `gfx942`, `gfx90a:sramecc+:xnack-` or `sm_90`."""
    if target := TARGETS.get(architecture.partition(":")[0]):
        return target
    raise NotSupportedError(f"unknown architecture {architecture!r}; dnnjit knows {', '.join(TARGETS)}")
