"""GPU architectures, as data."""

from __future__ import annotations

import functools
import re
import warnings
from dataclasses import dataclass, replace
from typing import Any

from dnnjit._dtypes import DataType
from dnnjit._errors import NotSupportedError

_DECLARED_ON_NVIDIA = 48 << 10  # the most shared memory that a kernel may declare there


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
    lds_bytes: int = _DECLARED_ON_NVIDIA  # that a block may have
    bank_bytes: int = 128  # that LDS serves in a clock
    fp8: tuple[DataType, ...] = ()  # its kinds of E4M3 and E5M2, if it has instructions for them

    @property
    def has_scaled_products(self) -> bool:
        return self.family == "cdna4" and bool(self.fp8)

    def dynamic_lds(self, nbytes: int) -> int:
        """How much of a block's LDS its launch has to ask for: all of it, or none."""
        return nbytes if self.vendor == "nvidia" and nbytes > _DECLARED_ON_NVIDIA else 0


def _amd(family: str, wave: int, flags: int, units: dict[str, int], **others: Any) -> list[GpuTarget]:
    common = replace(GpuTarget("", "amd", wave, True, family, buffer_flags=flags, lds_bytes=64 << 10), **others)
    return [replace(common, name=f"gfx{name}", compute_units=count) for name, count in units.items()]


_GFX9, _GFX10, _GFX11 = 0x00020000, 0x31014000, 0x31004000
_OCP, _FNUZ = (DataType.FP8_E4M3, DataType.FP8_E5M2), (DataType.FP8_E4M3_FNUZ, DataType.FP8_E5M2_FNUZ)
_MULTIPROCESSORS = {80: 108, 86: 84, 87: 16, 89: 142, 90: 132, 100: 148, 103: 148, 110: 20, 120: 170, 121: 48}
_SHARED_KIB = {80: 163, 87: 163, 90: 227, 100: 227, 103: 227}  # a block's. The others have 99 or more


def _nvidia(number: int, units: int) -> GpuTarget:
    lds_bytes, fp8 = _SHARED_KIB.get(number, 99) << 10, _OCP if number >= 89 else ()
    return GpuTarget(f"sm_{number}", "nvidia", 32, True, "sm_80", units, lds_bytes=lds_bytes, fp8=fp8)


TARGETS = {
    target.name: target
    for target in (
        *_amd("gcn", 64, _GFX9, {"900": 64, "902": 11, "906": 60, "909": 3, "90c": 8}),
        *_amd("cdna1", 64, _GFX9, {"908": 120}),
        *_amd("cdna2", 64, _GFX9, {"90a": 110}),
        *_amd("cdna3", 64, _GFX9, {"942": 304}, chiplets=8, fp8=_FNUZ),
        *_amd("cdna4", 64, _GFX9, {"950": 256}, chiplets=8, lds_bytes=160 << 10, bank_bytes=256, fp8=_OCP),
        *_amd("rdna1", 32, _GFX10, {"1010": 20, "1011": 20, "1012": 12}),
        *_amd("rdna2", 32, _GFX10, {"1030": 40, "1031": 20, "1032": 16, "1033": 4, "1034": 8, "1035": 6, "1036": 1}),
        *_amd("rdna3", 32, _GFX11, {"1100": 48, "1101": 30, "1102": 16, "1103": 6}),
        *_amd("rdna3", 32, _GFX11, {"1150": 8, "1151": 20, "1152": 4, "1153": 2}),
        *_amd("rdna4", 32, _GFX11, {"1200": 16, "1201": 32}, fp8=_OCP),
        *_amd("gfx125", 32, 0, {"1250": 256}),  # Its buffer descriptors are not RDNA 4's.
        GpuTarget("sm_75", "nvidia", 32, True, "sm_75", 72, lds_bytes=64 << 10),
        *(_nvidia(number, count) for number, count in _MULTIPROCESSORS.items()),
    )
}


# The names that a family's later members will have, and the member to treat them as.
_LATER = {
    "gfx9[45][0-9a-f]": "gfx942",
    "gfx101[0-9a-f]": "gfx1010",
    "gfx103[0-9a-f]": "gfx1030",
    "gfx110[0-9a-f]": "gfx1100",
    "gfx115[0-9a-f]": "gfx1150",
    "gfx120[0-9a-f]": "gfx1201",
    "gfx125[0-9a-f]": "gfx1250",
    "sm_([89]|[1-9][0-9])[0-9]": "sm_90",
}


@functools.cache
def _later_target(name: str) -> GpuTarget | None:
    """Cached, so that it warns once."""
    for pattern, known in _LATER.items():
        if re.fullmatch(pattern, name):
            message = f"dnnjit does not know {name}, and treats it as it does {known}. `dnnjit selftest` checks a card"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
            like = TARGETS[known]
            # Relatives read the same fp8 instructions as different types, so none is risked.
            return replace(like, name=name, lds_bytes=min(like.lds_bytes, 99 << 10), fp8=())
    return None


def gpu_target(architecture: str) -> GpuTarget:
    """The target for a name such as `gfx942`, `gfx90a:sramecc+:xnack-` or `sm_90`."""
    name = architecture.partition(":")[0]
    if target := TARGETS.get(name) or _later_target(name):
        return target
    raise NotSupportedError(f"unknown architecture {architecture!r}; dnnjit knows {', '.join(TARGETS)}")
