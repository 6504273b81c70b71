"""From a fused kernel to source text."""

from typing import TypeAlias

from dnnjit.codegen.launch import Launch
from dnnjit.ir.anchors import Kernel
from dnnjit.schedule.choice import Choice
from dnnjit.schedule.processors import CpuTarget
from dnnjit.schedule.targets import GpuTarget

Target: TypeAlias = CpuTarget | GpuTarget


def emit(kernel: Kernel, target: Target, choice: Choice) -> list[Launch]:
    """The launches that do a kernel's work, in order."""
    # Imported here so that a process that finds its plans in the cache never loads the emitters.
    if isinstance(target, CpuTarget):
        from dnnjit.codegen import cpu

        return cpu.emit(kernel, target, choice)
    from dnnjit.codegen import gpu

    return gpu.emit(kernel, target, choice)
