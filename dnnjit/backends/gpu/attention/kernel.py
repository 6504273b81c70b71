"""The attention kernel, forward and backward."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from dnnjit.backends.choice import Choice
from dnnjit.backends.gpu import access
from dnnjit.backends.gpu.attention.operands import Operands, Places
from dnnjit.backends.gpu.attention.schedules import Schedule, schedules
from dnnjit.backends.gpu.attention.weights import TileWeights, key_range, one_by_one
from dnnjit.backends.gpu.scope import Scope
from dnnjit.backends.gpu.source import Source
from dnnjit.backends.gpu.sweeps.kernel import emit_finish
from dnnjit.backends.gpu.targets import GpuTarget
from dnnjit.backends.gpu.tiles import Accumulators
from dnnjit.backends.launch import Launch
from dnnjit.ir import rewrites
from dnnjit.ir.anchors import Attend, Kernel, extent
from dnnjit.ir.binding import bind_stores, flat, unflat
from dnnjit.ir.index import ZERO, Index, Var
from dnnjit.ir.masks import Mask, without_scale

# How far, in powers of two, a score may rise above the one that its row's sums are relative to. float16 holds that.
_SLACK = 8
_TEMPLATE_NAMES = """begins count ends factor greatest has_risen highest is_whole kept key_begin key_end lds next
    probe rescale row_fragments scores share shared shares shift step_of stretch taken totals weight_fragments weights
    packets splits held ring vacant whole whole_end whole_first"""


def emit_attend(kernel: Kernel, target: GpuTarget, choice: Choice) -> list[Launch]:
    assert isinstance(kernel.anchor, Attend)
    ranked = schedules(kernel.anchor, target, choice)
    schedule = ranked[min(choice.tile, len(ranked) - 1)]
    kernel, split, after = replace(kernel, anchor=schedule.anchor), Var("split", schedule.splits), []
    if schedule.splits != 1:
        partials, finish = rewrites.split_reduction(kernel, schedule.anchor.axes, split)
        kernel, after = replace(kernel, stores=partials), emit_finish(finish, target, choice)
    main = _Writer(kernel, schedule, split, choice).launch()
    return [replace(main, notes=schedule.instruction.notes, alternatives=len(ranked)), *after]


class _Writer:
    def __init__(self, kernel: Kernel, schedule: Schedule, split: Var, choice: Choice) -> None:
        self.kernel, self.schedule, self.anchor, self.split = kernel, schedule, schedule.anchor, split
        self.source = source = Source(schedule.target, choice, kernel.exprs, kernel.writes)
        source.global_names.update(_TEMPLATE_NAMES.split())
        self.places, self.mask = Places(source, schedule), Mask(self.anchor)
        self.head = Scope(source)
        self.head.keep_lookups(self.places.product)
        self.sums = Accumulators(schedule.col_tile, schedule.row_tile, self.places.lane)
        self.scale = without_scale(self.anchor.score)[1] if self.anchor.is_softmax else 1

    def _own_tile(self) -> tuple[Index, list[str]]:
        """The number of tiles, and the lines that place this block's. The rows with the most keys start first."""
        places, scope = self.places, Scope(self.source)
        digits = (places.product, self.split, places.row_block, places.col_block)
        reached, lines = self.mask.reached(places.row_block.index, places.row_block.index), []
        for digit, index in unflat(digits, self.source.variable("tile", extent(digits)).index):
            if digit is places.row_block and any(digit in end.vars for end in reached.ends):
                index = digit.extent - 1 - index
            if digit.extent != 1:
                lines.append(f"const {self.source.type_of(digit.index)} {digit.name} = {scope.uncast(index)};")
        return extent(digits), [*scope.lines, *lines]

    def _epilogue(self, names: Sequence[str]) -> Scope:
        places, sums, scope, col = self.places, self.sums, Scope(self.source), self.anchor.col
        for result, name in zip(self.anchor.results, names):
            scope.hold(result, name, sums.place)
        for result, name in zip(self.anchor.results[len(names) :], ("greatest", "totals")):
            scope.hold(result, name, [flat(sums.lines)])
        row = places.row(places.first_row + sums.n_row)
        scope.title(row, "row")
        by_row = [store for store in self.kernel.stores if col not in store.offset.vars and col.extent != 1]
        by_element = [store for store in self.kernel.stores if store not in by_row]
        first_col = sums.m_row.substitute(dict.fromkeys((sums.run, *sums.elements), ZERO))
        with scope.unrolled(*sums.lines) as line:
            with line.unrolled(sums.run) as body:
                body.store(bind_stores(by_element, [places.batch, row, places.col(sums.m_row)]), sums.elements)
            if by_row:
                line.store(bind_stores(by_row, [places.batch, row, places.col(first_col)]))
        return scope

    def launch(self) -> Launch:
        schedule, anchor, source, places, mask = self.schedule, self.anchor, self.source, self.places, self.mask
        start, setup, careful = Scope(source), Scope(source), Scope(source)
        tiles, own_tile = self._own_tile()
        operands = Operands(places, start, setup)
        products, sums = ([each.name for each in group] for group in (operands.products, operands.sums))

        ends = places.position(0), places.position(schedule.rows - 1)
        has_edges = bool(mask.bounds) or anchor.over[-1].extent.multiple_of % schedule.keys != 0
        # A short loop is not worth a second copy.
        kinds = [False, True] if has_edges and places.step.extent.hi > 3 else [has_edges]
        may_hide_values = bool(mask.bounds or mask.rest)
        lanes, target = schedule.instruction.lanes, source.target
        has_two_waves = target.vendor == "amd" and target.family not in ("gcn", "cdna1") and not schedule.is_alone
        return source.launch(
            "attend",
            tiles.ceil_div(source.target.chiplets) * source.target.chiplets,
            schedule.threads,
            str(schedule),
            plan=schedule,
            lds_bytes=schedule.lds_bytes,
            bounds=f"{schedule.threads}, 2" if has_two_waves else str(schedule.threads),
            anchor=anchor,
            instruction=schedule.instruction,
            index=source.type_of(tiles * 2),
            tile_count=self.head.index(tiles),
            tiles_a_chiplet=self.head.index(tiles.ceil_div(source.target.chiplets)),
            own_tile=own_tile,
            head=self.head,
            start=start,
            setup=setup,
            operands=operands,
            splits=self.head.index(schedule.splits),
            repeats=self.head.index(places.repeat.extent),
            reached=key_range(self.head, mask.reached(*ends), [places.batch]),
            whole=key_range(self.head, mask.whole(*ends), [places.batch]) if len(kinds) > 1 else None,
            steps=[TileWeights(places, setup, products, is_edge) for is_edge in kinds],
            line_count=extent(self.sums.lines).const,
            neighbours=[
                d for d in access.powers_of_two(source.target.wave // 2) if lanes.receives(Index.of(d))[1] == 0
            ],
            scale=self.scale,
            rate=self.scale * math.log2(math.e),
            slack=_SLACK / (self.scale * math.log2(math.e)),
            careful=careful,
            one_by_one=one_by_one(places, careful, self.sums, sums, self.scale) if may_hide_values else None,
            sums=self.sums,
            epilogue=self._epilogue(sums),
        )
