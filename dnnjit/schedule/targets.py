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


TARGETS = {
    **{name: GpuTarget(name, "amd", 64) for name in ("gfx900", "gfx906", "gfx908", "gfx90a", "gfx942", "gfx950")},
    **{
        f"gfx{n}": GpuTarget(f"gfx{n}", "amd", 32)
        for n in (*range(1030, 1037), *range(1100, 1104), 1150, 1151, 1200, 1201)
    },
    **{f"sm_{n}": GpuTarget(f"sm_{n}", "nvidia", 32) for n in (80, 86, 87, 89, 90, 100, 103, 110, 120, 121)},
}


def gpu_target(architecture: str) -> GpuTarget:
    """The target for a name such as `gfx942`, `gfx90a:sramecc+:xnack-` or `sm_90`."""
    if target := TARGETS.get(architecture.partition(":")[0]):
        return target
    raise NotSupportedError(f"unknown architecture {architecture!r}; dnnjit knows {', '.join(TARGETS)}")
