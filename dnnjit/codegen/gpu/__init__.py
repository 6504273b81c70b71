"""GPU source, for both vendors, from the templates in templates/hip."""

from dnnjit.codegen.gpu.contract import emit_contract
from dnnjit.codegen.gpu.sweep import emit_map, emit_reduce
from dnnjit.codegen.launch import Launch
from dnnjit.ir.anchors import Contract, Kernel, Reduce
from dnnjit.schedule.choice import Choice
from dnnjit.schedule.targets import GpuTarget

__all__ = ["emit"]


def emit(kernel: Kernel, target: GpuTarget, choice: Choice) -> list[Launch]:
    if isinstance(kernel.anchor, Contract):
        return emit_contract(kernel, target, choice)
    if isinstance(kernel.anchor, Reduce):
        return emit_reduce(kernel, target, choice)
    return [emit_map(kernel, target, choice)]
