"""The tiled matrix product."""

from __future__ import annotations

import math
from collections.abc import Container
from dataclasses import replace

from dnnjit.backends.choice import Choice
from dnnjit.backends.gpu import access
from dnnjit.backends.gpu.copies import Steps, TileCopy
from dnnjit.backends.gpu.products import groups
from dnnjit.backends.gpu.products.interleaving import Interleaving
from dnnjit.backends.gpu.products.ranking import for_many_rows, most_splits_in_rows, ranked, waves_per_simd
from dnnjit.backends.gpu.products.scales import Scaling
from dnnjit.backends.gpu.products.tilings import Tiling
from dnnjit.backends.gpu.rows.writer import emit_rows
from dnnjit.backends.gpu.scope import Scope
from dnnjit.backends.gpu.source import Source
from dnnjit.backends.gpu.states import States, guarded
from dnnjit.backends.gpu.sweeps.kernel import emit_finish, emit_map, emit_reduce
from dnnjit.backends.gpu.targets import GpuTarget
from dnnjit.backends.gpu.tiles import Accumulators
from dnnjit.backends.launch import Launch, Purpose
from dnnjit.ir import rewrites, scalar
from dnnjit.ir.anchors import Axes, Contract, Kernel, Reduce, extent
from dnnjit.ir.binding import Binding, bind, bind_stores, in_range, tiled, unflat
from dnnjit.ir.index import Index, Var, below, guard
from dnnjit.ir.scalar import Expr

_SUMS = ("sums", "twin_sums")
_LONG_EPILOGUE = 1500  # operations of a lane
_SMALL_GROUP = 4  # channels, up to which a tile would be mostly padding and its loads short


def emit_contract(kernel: Kernel, target: GpuTarget, choice: Choice) -> dict[int, list[Launch]]:
    """Each list of launches serves the counts of rows above its key, up to the next."""
    anchor = kernel.anchor
    assert isinstance(anchor, Contract)
    if min(extent(anchor.rows).hi, extent(anchor.cols).hi) <= (1 if extent(anchor.batch) == 1 else _SMALL_GROUP):
        return {0: _emit_direct(kernel, anchor, target, choice) + _separately(kernel.statistics, target, choice)}
    tilings = ranked(kernel, target, choice)
    cases = {0: tilings[min(choice.tile, len(tilings) - 1)]}
    cases.update(filter(None, [for_many_rows(kernel, target, choice, cases[0])]))
    return {
        rows: [replace(launch, alternatives=len(tilings)) for launch in _emit_tiled(kernel, tiling, target, choice)]
        for rows, tiling in cases.items()
    }


def _emit_tiled(kernel: Kernel, tiling: Tiling, target: GpuTarget, choice: Choice) -> list[Launch]:
    anchor, separate = tiling.anchor, kernel.statistics
    (steps, operands), before, after = _in_steps(tiling), [], list[Launch]()
    split, share = Var("split", tiling.splits), Var("share", tiling.counts[0] * tiling.waves[0])
    if tiling.packs:
        axes = (*tiling.anchor.batch, *steps.digits, steps.phase, *tiling.anchor.cols, *steps.depth)
        for at in range(1, len(operands)):
            packing, operands[at] = rewrites.pack(operands[at], axes)
            before.append(emit_map(packing, target, choice, Purpose.PREPARE))
    kernel = replace(kernel, anchor=replace(tiling.anchor, operands=tuple(operands)), statistics=None)
    if tiling.splits > 1:
        axes = anchor.batch + tiling.sides[1 - tiling.m_operand] + tiling.sides[tiling.m_operand]
        kernel, after = split_in_k(kernel, axes, split, target, choice)
    elif separate and tiling.m_operand == 1:  # each wave stores the statistics of its share of the rows
        partials, finish = rewrites.split_reduction(separate, separate.anchor.axes, share)
        kernel, separate = replace(kernel, statistics=replace(separate, stores=partials)), None
        after = emit_reduce(finish, target, choice, Purpose.FINISH)
    main = _Writer(kernel, tiling, split, target, choice).launch(steps, share)
    return [*before, replace(main, notes=tiling.instruction.notes), *after, *_separately(separate, target, choice)]


def split_in_k(
    kernel: Kernel, axes: Axes, split: Var, target: GpuTarget, choice: Choice
) -> tuple[Kernel, list[Launch]]:
    """The kernel that stores partial results, and the launches that add them up: its follower's, if that can."""
    (partials, finish), follower = rewrites.split_reduction(kernel, axes, split), kernel.follower
    is_few = follower and split.extent.const <= most_splits_in_rows(follower)
    merged = follower and is_few and rewrites.ahead_of_rows(finish, follower)
    after = emit_rows(merged, target, choice) if merged else emit_finish(finish, target, choice)
    return replace(kernel, stores=partials), after


def _separately(statistics: Kernel | None, target: GpuTarget, choice: Choice) -> list[Launch]:
    return emit_reduce(statistics, target, choice) if statistics else []


def _emit_direct(kernel: Kernel, anchor: Contract, target: GpuTarget, choice: Choice) -> list[Launch]:
    """Depthwise and small groups, and products with a vector: a reduction, with no tiles."""
    operands, before = list(anchor.operands), []
    output = access.largest(map(access.place, kernel.stores))
    channels = access.in_memory_order(anchor.batch + anchor.cols, output)
    if anchor.b_is_weights and channels and access.pace(output, channels[-1]) == 1 and extent(anchor.rows).hint >= 64:
        for at in range(1, len(operands)):  # lanes differ in their channels
            packing, operands[at] = rewrites.pack(operands[at], anchor.over + channels)
            before.append(emit_map(packing, target, choice, Purpose.PREPARE))
    kernel = rewrites.as_reduction(anchor, operands, kernel.stores)
    long = max(anchor.rows, anchor.cols, key=lambda axes: extent(axes).hi)
    reused = next((axis for axis in reversed(long) if axis.extent != 1), None)
    return [*before, *emit_reduce(kernel, target, choice, splits=choice.split_k, reused=reused)]


def _in_steps(tiling: Tiling) -> tuple[Steps, list[Expr]]:
    """The operands in terms of a step's digits, its phase, and the axes of a tile's K. Past the end they are zero."""
    k_tile, sides = tiling.k_tile, dict(tiling.k_tile.sides)
    digits = {x: Var(x.name + "_step" * (sides[x] > 1), x.extent.ceil_div(sides[x])) for x in k_tile.order}
    depth = {axis: Var(f"{axis.name}_within", side) for axis, side in k_tile.sides}
    phase = Var("phase", k_tile.phases)
    bindings = [tiled([axis], digits[axis].index * side + depth[axis].index, side) for axis, side in k_tile.sides]
    bindings += [Binding((k_tile.unrolled,), phase.index, exact=True)] if k_tile.unrolled else []
    operands = [
        scalar.where(in_range(bindings), x, scalar.zero(x.dtype)) for x in bind(tiling.anchor.operands, bindings)
    ]
    axes = Var("step", k_tile.steps), tuple(digits.values()), phase, tuple(depth.values())
    return Steps(*axes, by_patch=tiling.is_interleaved), operands


class _Writer:
    def __init__(self, kernel: Kernel, tiling: Tiling, split: Var, target: GpuTarget, choice: Choice) -> None:
        self.kernel, self.tiling, self.split = kernel, tiling, split
        exprs = [expr for each in kernel.in_turn for expr in each.exprs]
        exprs += filter(None, tiling.scales.exprs if tiling.scales else ())
        self.source = source = Source(
            target, choice, exprs, [value for each in kernel.in_turn for value in each.writes]
        )
        self.lds = [tiling.lds_tile(operand, target) for operand in range(len(kernel.anchor.operands))]
        for tile, operand in zip(self.lds, kernel.anchor.operands):
            if main := access.largest(scalar.loads([operand])):
                source.roles[main.value] = tile.name
        self.thread = source.variable("thread", self.lds[0].threads, is_counter=True)
        self.lane = source.variable("lane", target.wave, is_counter=True).index
        self.waves = [source.variable(f"{name}_wave", count, True).index for name, count in zip("ab", tiling.waves)]
        self.tiles = [source.variable(f"{name}_tile", count) for name, count in zip("ab", tiling.counts)]
        product = source.variable("batch", extent(tiling.anchor.batch))
        self.batch = Binding(tiling.anchor.batch, product.index, exact=True)
        # Neighbouring blocks share a tile of the larger operand.
        self._walked, outer = list(self.tiles), [product, split]
        if tiling.anchor.groups:
            self._walked[0], outer = source.variable("slot", groups.slots(tiling.anchor, tiling.tile[0])), []
        self.digits = (*outer, *sorted(self._walked, key=lambda tile: -tile.extent.hint))
        self.m, self.n = tiling.m_operand, 1 - tiling.m_operand
        period = extent(tiling.sides[self.m][-1:]).multiple_of
        self.sums = Accumulators(self.lds[self.m].reader, self.lds[self.n].reader, self.lane, period)

    def _rows(self, operand: int, row: Index) -> Binding:
        size = self.tiling.tile[operand]
        return tiled(self.tiling.sides[operand], self.tiles[operand].index * size + row, size)

    def _first_row(self, operand: int) -> Index:
        """Of this wave, in the block's tile."""
        return self.waves[operand] * self.lds[operand].reader.rows

    def _wave_rows(self, operand: int, row: Index) -> list[Binding]:
        return [self.batch, self._rows(operand, self._first_row(operand) + row)]

    def _results(self, whole_sides: Container[int] = ()) -> tuple[Scope, list[Binding]]:
        """A scope that holds the product, and where its elements lie: in the batch, along M and along N."""
        scope, bindings = Scope(self.source), [self.batch]
        for result, name in zip(self.tiling.anchor.results, _SUMS):
            scope.hold(result, name, self.sums.place)
        for operand, row in ((self.m, self.sums.m_row), (self.n, self.sums.n_row)):
            binding = self._rows(operand, self._first_row(operand) + row)
            scope.title(binding, ("row", "column")[operand])
            bindings.append(replace(binding, exact=binding.exact or operand in whole_sides))
        return scope, bindings

    def _epilogue(self, whole_sides: Container[int] = ()) -> Scope:
        (scope, bindings), sums = self._results(whole_sides), self.sums
        with scope.unrolled(sums.run, sums.lines[0]) as body:
            body.store(bind_stores(self.kernel.stores, bindings), sums.lines[1:] + sums.elements)
        return scope

    def _whole_tiles(self) -> tuple[str, Scope] | None:
        """A second epilogue for tiles inside the edges, if masks would make its loads wait for each other."""
        exprs, sides = [store.expr for store in self.kernel.stores], self.tiling.sides
        loads = [load.offset.vars for load in scalar.loads(exprs)]
        if self.tiling.sums * len(scalar.walk(exprs)) > _LONG_EPILOGUE:  # a bias's few waits are not worth a copy
            loads = [each for each in loads if not any(map(each.isdisjoint, sides))]
        used = frozenset[Var]().union(*loads)
        ragged = {
            operand: below(self.tiles[operand].index * size + size - 1, extent(axes))
            for operand, (axes, size) in enumerate(zip(self.tiling.sides, self.tiling.tile))
            if extent(axes).hi > size and extent(axes).multiple_of % size and not used.isdisjoint(axes)
        }
        return (Scope(self.source).guard(guard(ragged.values())), self._epilogue(ragged)) if ragged else None

    def _statistics(self, statistics: Kernel, share: Var) -> tuple[States, Scope]:
        """From the registers that hold the results. Rows past the end count for nothing."""
        (scope, bindings), sums, anchor = self._results(), self.sums, statistics.anchor
        assert isinstance(anchor, Reduce)
        stored = {store.value: store.expr for store in self.kernel.stores}

        def from_registers(expr: Expr) -> Expr:
            if isinstance(expr, scalar.Load) and expr.value in stored:
                return scalar.where(expr.guard, stored[expr.value], scalar.zero(expr.dtype))
            return expr

        pairs = zip(bind(scalar.rewrite(anchor.operands, from_registers), bindings), anchor.combiner.identity)
        operands = [scalar.where(in_range(bindings[-1:]), operand, identity) for operand, identity in pairs]
        states = States(self.source, anchor.combiner, sums.elements)
        with scope.unrolled(sums.run) as body:
            count, first, conditions = states.reduce_tile(body, sums, operands)
            kept = Var("kept", count)
            row = sums.m_row_of(first + kept.index)
            own = Binding((share,), self.tiles[0].index * self.tiling.waves[0] + self.waves[0], exact=True)
            stores = bind_stores(statistics.stores, [own, self.batch, self._rows(1, self._first_row(1) + row)])
            states.store(body, guarded(stores, conditions), anchor.results, (kept,))
        return states, scope

    def _walk(self, head: Scope, tile: Index) -> None:
        """Declare the block's digits. Those that share a cache take a squarish patch of tiles, by going down a band."""
        source, target = self.source, self.source.target

        def declare(var: Var, text: str) -> None:
            if var.extent != 1:
                head.lines.append(f"const {source.type_of(var.index)} {var.name} = {text};")

        *digits, down, across = self.digits
        if across.extent.value is None:
            down, across = across, down
        rows, cols = (self.tiling.tile[self._walked.index(each)] for each in (down, across))
        width = max(1, round(math.sqrt(target.compute_units / target.chiplets * rows / cols)))
        if (count := across.extent.value) is None or count < 2 * width or down.extent == 1:
            for digit, index in unflat(self.digits, tile):
                declare(digit, head.uncast(index) if digit.extent != 1 else "")
            return
        width = -(-count // round(count / width))
        place, within = source.variable("place", extent((down, across))), source.variable("within", down.extent * width)
        band = source.variable("band", -(-count // width))
        for digit, index in (*unflat((*digits, place), tile), *unflat((band, within), place.index)):
            declare(digit, head.uncast(index) if digit.extent != 1 else "")
        for var, start, sign in ((down, "", "/"), (across, f"band * {width} + ", "%")):
            last = f"(band < {count // width} ? within {sign} {width} : within {sign} {count % width})"
            declare(var, start + (last if count % width else f"within {sign} {width}"))

    def launch(self, steps: Steps, share: Var) -> Launch:
        tiling, source, statistics = self.tiling, self.source, self.kernel.statistics
        tiles, chiplets, instruction = extent(self.digits), source.target.chiplets, tiling.instruction
        head, setup, reads = Scope(source), Scope(source), Scope(source)
        self._walk(head, source.variable("tile", tiles).index)
        if tiling.anchor.groups:
            groups.find_tile(head, tiling.anchor, tiling.tile[0], self._walked[0], self.batch, self.tiles[0])
        k = source.variable("slice", tiling.k_tile.depth // instruction.depth)
        copies = []
        with setup.before_loop(steps.step, *steps.digits, steps.phase):
            for at, (lds, operand) in enumerate(zip(self.lds, bind(self.kernel.anchor.operands, [self.batch]))):
                side = min(at, 1)
                rows = self._rows(side, Index.of(0))
                if lds.rows > tiling.tile[side]:
                    rows = replace(rows, exact=False)
                copies.append(TileCopy(lds, operand, rows, steps, self.thread, setup, may_copy=tiling.stages > 1))
                if not tiling.is_interleaved:
                    name = f"{lds.name}_fragments"
                    lds.read(reads, setup, self._first_row(side), self.lane, k.index * instruction.depth, name)
            scaling = tiling.scales and Scaling(tiling, self.sums, steps, k, self._wave_rows, setup)
        interleaving = tiling.is_interleaved and Interleaving(tiling, self.lds, setup, self.waves, self.lane)
        is_amd = source.target.vendor == "amd"
        steps_a_split = tiling.k_tile.steps.ceil_div(tiling.splits)
        return source.launch(
            "contract",
            tiles.ceil_div(chiplets) * chiplets,
            self.lds[0].threads,
            str(tiling) + ", gathering statistics" * bool(statistics),
            tiling=tiling,
            bounds=f"{tiling.threads}, {waves_per_simd(tiling, source.target)}" if is_amd else str(tiling.threads),
            interleaving=interleaving,
            scaling=scaling,
            lds_bytes=tiling.stages * tiling.nbytes,
            instruction=instruction,
            sum=tiling.anchor.accumulator.gpu,
            index=source.type_of(tiles * 2),
            tile_count=head.index(tiles),
            tiles_a_chiplet=head.index(tiles.ceil_div(chiplets)),
            head=head,
            steps=steps,
            step_type=source.type_of(tiling.k_tile.steps * 2),
            step_count=head.index(tiling.k_tile.steps),
            first_step=head.index(self.split.index * steps_a_split),
            steps_a_split=head.index(steps_a_split),
            setup=setup,
            copies=copies,
            reads=reads,
            sums=self.sums,
            results=dict(zip("bc", _SUMS[: len(copies) - 1])),
            statistics=statistics and self._statistics(statistics, share),
            whole_tiles=self._whole_tiles(),
            epilogue=self._epilogue(),
        )
