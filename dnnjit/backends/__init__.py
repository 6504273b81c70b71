"""From a fused kernel to source text. Each back end keeps its targets, schedules and emitters side by side."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, TypeAlias

from dnnjit.backends.cpu.targets import CpuTarget
from dnnjit.ir.anchors import Attend, Contract, Kernel, Reduce, Rows, Scan, Scatter, Sort
from dnnjit.ir.quantised import with_scales_outside
from dnnjit.ir.ranges import with_plain_codes
from dnnjit.ir.sorting import in_sorted_order

if TYPE_CHECKING:
    from dnnjit.backends.choice import Choice
    from dnnjit.backends.gpu.targets import GpuTarget
    from dnnjit.backends.launch import Launch

Target: TypeAlias = "CpuTarget | GpuTarget"


def emit(kernel: Kernel, target: Target, choice: Choice) -> list[Launch]:
    """The launches that do a kernel's work, in order."""
    kernel = with_plain_codes(kernel)
    if isinstance(kernel.anchor, Contract):
        kernel = with_scales_outside(kernel)
    # Imported here so that a process loads only the emitters that it uses.
    if isinstance(kernel.anchor, Scatter):
        if isinstance(target, CpuTarget):
            from dnnjit.backends.cpu.scatters import emit_scatter

            if launch := emit_scatter(kernel, target):
                return [launch]
        return [launch for each in in_sorted_order(kernel) for launch in emit(each, target, choice)]
    if isinstance(target, CpuTarget):
        if isinstance(kernel.anchor, Attend):
            from dnnjit.backends.cpu.attention import attend as cpu_attention

            return cpu_attention.emit_attend(kernel, target, choice)
        if isinstance(kernel.anchor, Scan | Sort):
            from dnnjit.backends.cpu import sequences as cpu_sequences

            return [cpu_sequences.emit(kernel, target)]
        from dnnjit.backends.cpu import maps, products, reductions

        if isinstance(kernel.anchor, Rows):
            from dnnjit.backends.cpu.rows import blocks

            return blocks.emit_rows(kernel, target)
        if isinstance(kernel.anchor, Contract):
            return products.emit_contract(kernel, target, choice)
        is_reduction = isinstance(kernel.anchor, Reduce)
        return reductions.emit_reduce(kernel, target) if is_reduction else [maps.emit_map(kernel, target)]
    if not choice.has_exact_functions:
        from dnnjit.ir.approximations import with_fast_functions

        kernel = with_fast_functions(kernel)
    if isinstance(kernel.anchor, Attend):
        from dnnjit.backends.gpu.attention import kernel as gpu_attention

        return gpu_attention.emit_attend(kernel, target, choice)
    if isinstance(kernel.anchor, Scan | Sort):
        from dnnjit.backends.gpu.sweeps import sequences as gpu_sequences

        return gpu_sequences.emit(kernel, target, choice)
    from dnnjit.backends.gpu.sweeps import kernel as sweep

    if isinstance(kernel.anchor, Rows):
        from dnnjit.backends.gpu.rows import writer

        return writer.emit_rows(kernel, target, choice)
    if isinstance(kernel.anchor, Contract):
        from dnnjit.backends.gpu.streams.kernel import emit_product

        return emit_product(kernel, target, choice)
    is_reduction = isinstance(kernel.anchor, Reduce)
    return sweep.emit_reduce(kernel, target, choice) if is_reduction else [sweep.emit_map(kernel, target, choice)]


def joined(launches: Sequence[Launch], target: Target) -> list[Launch]:
    """As few launches as do the work of these, which need nothing of each other."""
    from dnnjit.backends.joining import tables

    def join(kinds: list[list[Launch]]) -> Launch:
        if isinstance(target, CpuTarget):
            from dnnjit.backends.cpu import source as cpu_source

            return cpu_source.joined(kinds, target)
        from dnnjit.backends.gpu import source

        return source.joined(kinds, target)

    return [join(kinds) if sum(map(len, kinds)) > 1 else kinds[0][0] for kinds in tables(launches)]
