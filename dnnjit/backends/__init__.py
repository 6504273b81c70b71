"""From a fused kernel to source text. Each back end keeps its targets, schedules and emitters side by side."""

from __future__ import annotations

from typing import TYPE_CHECKING, TypeAlias

from dnnjit.backends.cpu.targets import CpuTarget
from dnnjit.ir.anchors import Attend, Contract, Kernel, Reduce

if TYPE_CHECKING:
    from dnnjit.backends.choice import Choice
    from dnnjit.backends.gpu.targets import GpuTarget
    from dnnjit.backends.launch import Launch

Target: TypeAlias = "CpuTarget | GpuTarget"


def emit(kernel: Kernel, target: Target, choice: Choice) -> list[Launch]:
    """The launches that do a kernel's work, in order."""
    if isinstance(kernel.anchor, Attend) and isinstance(target, CpuTarget):
        from dnnjit.backends.cpu.attention.attend import emit_attend

        return emit_attend(kernel, target, choice)
    if isinstance(kernel.anchor, Attend):
        kernel = _unrolled(kernel, kernel.anchor)
    # Imported here so that a process loads only the emitters that it uses.
    if isinstance(target, CpuTarget):
        from dnnjit.backends.cpu import maps, products, reductions

        if isinstance(kernel.anchor, Contract):
            return products.emit_contract(kernel, target, choice)
        is_reduction = isinstance(kernel.anchor, Reduce)
        return reductions.emit_reduce(kernel, target) if is_reduction else [maps.emit_map(kernel, target)]
    from dnnjit.backends.gpu import contract, sweep

    if isinstance(kernel.anchor, Contract):
        return contract.emit_contract(kernel, target, choice)
    is_reduction = isinstance(kernel.anchor, Reduce)
    return sweep.emit_reduce(kernel, target, choice) if is_reduction else [sweep.emit_map(kernel, target, choice)]


def _unrolled(kernel: Kernel, anchor: Attend) -> Kernel:
    """Attention with its products written out, for a back end that has no tiles for it."""
    from dataclasses import replace

    from dnnjit.ir import binding, rewrites, scalar

    sums = {}
    for result, (depth, a, b) in zip(anchor.product_results, anchor.products):
        term = scalar.cast(a, anchor.accumulator) * scalar.cast(b, anchor.accumulator)
        terms = (scalar.substitute([term], point)[0] for point in binding.points([depth]))
        sums[result] = sum(terms, scalar.zero(anchor.accumulator))
    operands = scalar.rewrite(anchor.operands[: -2 * len(anchor.depths)], lambda x: sums.get(x, x))
    return Kernel(rewrites.attention_as_reduction(replace(anchor, depths=(), operands=tuple(operands))), kernel.stores)
