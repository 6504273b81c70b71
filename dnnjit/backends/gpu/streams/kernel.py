"""A product's launches: by streaming if it has few rows, by tiles if it has many, and both if only run time tells."""

from __future__ import annotations

import functools
from dataclasses import replace

from dnnjit.backends.choice import Choice
from dnnjit.backends.gpu import contract
from dnnjit.backends.gpu.rows.writer import emit_rows
from dnnjit.backends.gpu.streams.schedule import Stream, streams
from dnnjit.backends.gpu.streams.writer import Writer
from dnnjit.backends.gpu.sweeps.kernel import emit_finish
from dnnjit.backends.gpu.targets import GpuTarget
from dnnjit.backends.gpu.ranking import most_splits_in_rows
from dnnjit.backends.launch import Argument, Launch, Pointer, Purpose
from dnnjit.ir import rewrites
from dnnjit.ir.anchors import Contract, Kernel, extent
from dnnjit.ir.index import ONE, Index, Var
from dnnjit.ir.value import Value

_MOST_SPLITS = 64


def emit_product(kernel: Kernel, target: GpuTarget, choice: Choice) -> list[Launch]:
    assert isinstance(kernel.anchor, Contract)
    if not (ranked := streams(kernel, target, choice, _most_splits(kernel, kernel.anchor))):
        return contract.emit_contract(kernel, target, choice)
    rows, stream = extent(kernel.anchor.rows), ranked[min(choice.tile, len(ranked) - 1)]
    if rows.hi <= stream.rows:  # the last rank is the best of the tiles, for tuning to try
        if choice.tile < len(ranked):
            launches = _emit(kernel, stream, target, choice)
        else:
            launches = contract.emit_contract(kernel, target, replace(choice, tile=0))
        return [replace(launch, alternatives=len(ranked) + 1) for launch in launches]

    cases = [contract.emit_contract(kernel, target, choice), _emit(kernel, stream, target, choice)]
    is_merged = [sum(launch.purpose is Purpose.MAIN for launch in launches) > 1 for launches in cases]
    if kernel.follower and any(is_merged) and not all(is_merged):
        cases[is_merged.index(False)] += emit_rows(kernel.follower, target, choice)
    are_few = ONE // rows.ceil_div(stream.rows)
    return [*_only_if(are_few, cases[1], 1), *_only_if(1 - are_few, cases[0], 0)]


def _most_splits(kernel: Kernel, anchor: Contract) -> int:
    """A linear layer is one of a long chain of short launches, where one more costs more than its clocks."""
    if kernel.follower:
        return most_splits_in_rows(kernel.follower)
    widens = (extent(anchor.cols) * len(anchor.results)).hint > extent(anchor.over).hint
    return 1 if kernel.share < 1 or (anchor.b_is_weights and widens) else _MOST_SPLITS


def _emit(kernel: Kernel, stream: Stream, target: GpuTarget, choice: Choice) -> list[Launch]:
    split, follower, after = Var("split", stream.splits), kernel.follower, []
    if stream.splits > 1:
        partials, finish = rewrites.split_reduction(kernel, stream.anchor.axes, split)
        merged = (
            follower and stream.splits <= most_splits_in_rows(follower) and rewrites.ahead_of_rows(finish, follower)
        )
        after = emit_rows(merged, target, choice) if merged else emit_finish(finish, target, choice)
        kernel = replace(kernel, stores=partials)
    main = Writer(kernel, stream, split, target, choice).launch()
    return [replace(main, notes=stream.instruction.notes if stream.instruction else frozenset()), *after]


def _only_if(is_used: Index, launches: list[Launch], case: int) -> list[Launch]:
    """Where `is_used` is 0 they have no blocks, and their partial results take no room."""

    @functools.cache
    def sized(value: Value) -> Value:
        return replace(value, dims=(value.span * is_used,), strides=(ONE,))

    def argument(given: Argument) -> Argument:
        is_partial = isinstance(given, Pointer) and isinstance(given.value, rewrites.Partials)
        return replace(given, value=sized(given.value)) if isinstance(given, Pointer) and is_partial else given

    return [
        replace(
            launch,
            arguments=tuple(map(argument, launch.arguments)),
            grid=(launch.grid[0] * is_used, *launch.grid[1:]),
            case=case,
            part=launch.part and replace(launch.part, blocks=launch.part.blocks * is_used),
        )
        for launch in launches
    ]
