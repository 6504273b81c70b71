"""C++ for CPUs."""

from dnnjit.codegen.cpu.maps import emit_map
from dnnjit.codegen.cpu.products import emit_contract
from dnnjit.codegen.cpu.reductions import emit_reduce
from dnnjit.codegen.launch import Launch
from dnnjit.ir.anchors import Kernel, Map, Reduce
from dnnjit.schedule.choice import Choice
from dnnjit.schedule.processors import CpuTarget


def emit(kernel: Kernel, target: CpuTarget, choice: Choice) -> list[Launch]:
    if isinstance(kernel.anchor, Map):
        return [emit_map(kernel, target)]
    if isinstance(kernel.anchor, Reduce):
        return emit_reduce(kernel, target)
    return emit_contract(kernel, target, choice)
