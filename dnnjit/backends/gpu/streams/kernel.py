"""A product's launches: streaming for few rows and tiles for many, or each of them if only run time tells."""

from __future__ import annotations

import functools
from dataclasses import replace

from dnnjit.backends.choice import Choice
from dnnjit.backends.gpu.products.kernel import emit_contract, split_in_k
from dnnjit.backends.gpu.products.operands import in_own_fp8
from dnnjit.backends.gpu.products.ranking import may_split, most_splits_in_rows
from dnnjit.backends.gpu.rows.writer import emit_rows
from dnnjit.backends.gpu.streams.schedule import Stream, streams
from dnnjit.backends.gpu.streams.writer import Writer
from dnnjit.backends.gpu.targets import GpuTarget
from dnnjit.backends.launch import Argument, Launch, Pointer, Purpose
from dnnjit.ir import rewrites
from dnnjit.ir.anchors import Contract, Kernel, extent
from dnnjit.ir.index import ONE, ZERO, Index, Var
from dnnjit.ir.value import Value

_MOST_SPLITS = 64


def emit_product(kernel: Kernel, target: GpuTarget, choice: Choice) -> list[Launch]:
    kernel = in_own_fp8(kernel, target)
    assert isinstance(kernel.anchor, Contract)
    if kernel.anchor.groups:  # each group would need room for partial sums of all the rows
        choice = replace(choice, split_k=1)
    ranked = streams(kernel, target, choice, _most_splits(kernel, kernel.anchor))
    rows, stream = extent(kernel.anchor.rows), ranked[min(choice.tile, len(ranked) - 1)] if ranked else None
    if stream and rows.hi <= stream.rows:  # the last rank is the best of the tiles, for tuning to try
        if choice.tile < len(ranked):
            launches = _emit(kernel, stream, target, choice)
        else:
            launches = emit_contract(kernel, target, replace(choice, tile=0))[0]
        return [replace(launch, alternatives=len(ranked) + 1) for launch in launches]

    tiled = emit_contract(kernel, target, choice)
    # By the most rows that the case before serves. Siblings share launches by a case's number, so tiles keep theirs.
    cases = {above: (number, launches) for number, (above, launches) in enumerate(tiled.items())}
    if stream:
        cases |= {0: (-1, _emit(kernel, stream, target, choice)), stream.rows: cases[0]}
    if len(cases) == 1:
        return tiled[0]
    unmerged = [each for _, each in cases.values() if sum(launch.purpose is Purpose.MAIN for launch in each) == 1]
    if kernel.follower and len(unmerged) < len(cases):
        for launches in unmerged:
            launches += emit_rows(kernel.follower, target, choice)
    starts = sorted(cases)
    has_at_most = [ZERO, *(ONE // rows.ceil_div(most) for most in starts[1:]), ONE]
    return [
        launch
        for at, start in enumerate(starts)
        for launch in _only_if(has_at_most[at + 1] - has_at_most[at], *cases[start])
    ]


def _most_splits(kernel: Kernel, anchor: Contract) -> int:
    if kernel.follower:
        return most_splits_in_rows(kernel.follower)
    return _MOST_SPLITS if may_split(kernel, anchor, anchor.b_is_weights or anchor.b_is_coded) else 1


def _emit(kernel: Kernel, stream: Stream, target: GpuTarget, choice: Choice) -> list[Launch]:
    split, after = Var("split", stream.splits), list[Launch]()
    if stream.splits > 1:
        kernel, after = split_in_k(kernel, stream.anchor.axes, split, target, choice)
    main = Writer(kernel, stream, split, target, choice).launch()
    return [replace(main, notes=stream.instruction.notes if stream.instruction else frozenset()), *after]


def _only_if(is_used: Index, case: int, launches: list[Launch]) -> list[Launch]:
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
