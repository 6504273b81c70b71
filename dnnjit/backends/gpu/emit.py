"""Which emitter writes a GPU kernel."""

from dnnjit.backends.choice import Choice
from dnnjit.backends.gpu.contract import emit_contract
from dnnjit.backends.gpu.sweep import emit_map, emit_reduce
from dnnjit.backends.gpu.targets import GpuTarget
from dnnjit.backends.launch import Launch
from dnnjit.ir.anchors import Contract, Kernel, Reduce


def emit_for_gpu(kernel: Kernel, target: GpuTarget, choice: Choice) -> list[Launch]:
    if isinstance(kernel.anchor, Contract):
        return emit_contract(kernel, target, choice)
    if isinstance(kernel.anchor, Reduce):
        return emit_reduce(kernel, target, choice)
    return [emit_map(kernel, target, choice)]
