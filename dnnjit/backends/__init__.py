"""From a fused kernel to source text. Each back end keeps its targets, schedules and emitters side by side."""

from __future__ import annotations

from typing import TYPE_CHECKING, TypeAlias

from dnnjit.backends.cpu.targets import CpuTarget

if TYPE_CHECKING:
    from dnnjit.backends.choice import Choice
    from dnnjit.backends.gpu.targets import GpuTarget
    from dnnjit.backends.launch import Launch
    from dnnjit.ir.anchors import Kernel

Target: TypeAlias = "CpuTarget | GpuTarget"


def emit(kernel: Kernel, target: Target, choice: Choice) -> list[Launch]:
    """The launches that do a kernel's work, in order."""
    # Imported here so that a process loads only the emitters that it uses.
    if isinstance(target, CpuTarget):
        from dnnjit.backends.cpu.emit import emit_for_cpu

        return emit_for_cpu(kernel, target, choice)
    from dnnjit.backends.gpu.emit import emit_for_gpu

    return emit_for_gpu(kernel, target, choice)
