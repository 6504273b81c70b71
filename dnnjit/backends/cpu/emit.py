"""Which emitter writes a CPU kernel."""

from dnnjit.backends.choice import Choice
from dnnjit.backends.cpu.maps import emit_map
from dnnjit.backends.cpu.products import emit_contract
from dnnjit.backends.cpu.reductions import emit_reduce
from dnnjit.backends.cpu.targets import CpuTarget
from dnnjit.backends.launch import Launch
from dnnjit.ir.anchors import Kernel, Map, Reduce


def emit_for_cpu(kernel: Kernel, target: CpuTarget, choice: Choice) -> list[Launch]:
    if isinstance(kernel.anchor, Map):
        return [emit_map(kernel, target)]
    if isinstance(kernel.anchor, Reduce):
        return emit_reduce(kernel, target)
    return emit_contract(kernel, target, choice)
