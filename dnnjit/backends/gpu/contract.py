"""The tiled matrix product."""

from __future__ import annotations

import math
from collections.abc import Container
from dataclasses import replace

from dnnjit.backends.choice import Choice
from dnnjit.backends.gpu import access
from dnnjit.backends.gpu.instructions import BLOCK, CELL
from dnnjit.backends.gpu.lds import Layout
from dnnjit.backends.gpu.loader import Loader, StepScope
from dnnjit.backends.gpu.scope import Scope
from dnnjit.backends.gpu.signature import Signature
from dnnjit.backends.gpu.spelling import TYPES
from dnnjit.backends.gpu.statistics import Gathering
from dnnjit.backends.gpu.sweep import emit_finish, emit_map, emit_reduce, split_in_two, stores_at
from dnnjit.backends.gpu.targets import GpuTarget
from dnnjit.backends.gpu.tiles import Tiling, tilings
from dnnjit.backends.launch import Launch, Purpose
from dnnjit.ir import combiners, scalar
from dnnjit.ir.anchors import Axes, Contract, Kernel, Map, Reduce, Store, extent
from dnnjit.ir.binding import Binding, bind, bind_stores, overrun, tiled
from dnnjit.ir.combiners import State
from dnnjit.ir.index import ZERO, Index, Var, below, guard
from dnnjit.ir.scalar import Expr
from dnnjit.ir.value import Value

_SMALL_GROUP = 4  # channels, up to which a tile would be mostly padding and its loads short


def emit_contract(kernel: Kernel, target: GpuTarget, choice: Choice) -> list[Launch]:
    anchor = kernel.anchor
    assert isinstance(anchor, Contract)
    if min(extent(anchor.rows).hi, extent(anchor.cols).hi) <= (1 if extent(anchor.batch) == 1 else _SMALL_GROUP):
        return _emit_direct(kernel, anchor, target, choice) + _separately(kernel.statistics, target, choice)

    ranked = tilings(kernel, target, choice)
    tiling = ranked[min(choice.tile, len(ranked) - 1)]
    walk, before, after, stores = _Walk(tiling), [], [], kernel.stores
    if tiling.packs:
        before.append(emit_map(walk.pack(), target, choice, Purpose.PREPARE))
    if tiling.splits > 1:
        axes = anchor.batch + tiling.sides[1 - tiling.near] + tiling.sides[tiling.near]
        stores, finish = split_in_two(kernel, axes, combiners.sums(anchor.accumulator), walk.split)
        after = emit_finish(finish, target, choice)
    gathering = None
    if kernel.statistics and tiling.splits == 1 and tiling.near == 1:
        gathering = Gathering(kernel, tiling.counts[0] * tiling.waves[0])
        after = emit_reduce(gathering.finish, target, choice, Purpose.FINISH)
    else:
        after += _separately(kernel.statistics, target, choice)
    written = [store.value for store in (*stores, *(gathering.partials if gathering else ()))]
    main = _Writer(tiling, walk, Signature(target, choice, written)).launch(stores, gathering)
    return [*before, replace(main, notes=tiling.instruction.notes, alternatives=len(ranked)), *after]


def _separately(statistics: Kernel | None, target: GpuTarget, choice: Choice) -> list[Launch]:
    return emit_reduce(statistics, target, choice) if statistics else []


def _emit_direct(kernel: Kernel, anchor: Contract, target: GpuTarget, choice: Choice) -> list[Launch]:
    """Depthwise and small groups, and products with a vector: a reduction, with no tiles."""
    (a, b), before = anchor.operands, []
    output = access.largest(map(access.place, kernel.stores))
    channels = access.in_memory_order(anchor.batch + anchor.cols, output)
    if anchor.b_is_weights and channels and access.pace(output, channels[-1]) == 1 and extent(anchor.rows).hint >= 64:
        packing, b = _packed(b, anchor.over + channels)  # lanes differ in their channels
        before.append(emit_map(packing, target, choice, Purpose.PREPARE))
    term = scalar.cast(a, anchor.accumulator) * scalar.cast(b, anchor.accumulator)
    kernel = replace(kernel, anchor=Reduce(anchor.axes, anchor.over, combiners.sums(anchor.accumulator), (term,)))
    long = max(anchor.rows, anchor.cols, key=lambda axes: extent(axes).hi)
    reused = next((axis for axis in reversed(long) if axis.extent != 1), None)
    return [*before, *emit_reduce(kernel, target, choice, splits=choice.split_k, reused=reused)]


def _packed(operand: Expr, axes: Axes) -> tuple[Kernel, Expr]:
    """A kernel that copies an operand in the order of `axes`, and the load that reads the copy."""
    copy = Value.temporary(operand.dtype, [axis.extent for axis in axes])
    offset = copy.offset([axis.index for axis in axes])
    return Kernel(Map(axes), (Store(copy, offset, operand),)), scalar.load(copy, offset)


class _Walk:
    """The operands in terms of a step's digits, its phase, and the axes of a tile's K. Past the end they are zero."""

    def __init__(self, tiling: Tiling) -> None:
        self._anchor, box = tiling.anchor, tiling.box
        sides = dict(box.sides)
        digits = {axis: Var(f"{axis.name}_step", axis.extent.ceil_div(sides[axis])) for axis in box.order}
        self.digits: Axes = tuple(digits.values())
        self.depth: Axes = tuple(Var(f"{axis.name}_within", side) for axis, side in box.sides)
        self.split = Var("split", tiling.splits)
        self.phase = box.unrolled or Var("phase", 1)
        bindings = [
            tiled([axis], digits[axis].index * side + within.index, side)
            for (axis, side), within in zip(box.sides, self.depth)
        ]
        bound = bind(self._anchor.operands, bindings)
        self.operands = [scalar.where(overrun(bindings), operand, scalar.zero(operand.dtype)) for operand in bound]

    def pack(self) -> Kernel:
        """Read the second operand from a copy that is laid out in tiles, and give the kernel that makes the copy."""
        axes = (*self._anchor.batch, *self.digits, self.phase, *self._anchor.cols, *self.depth)
        kernel, self.operands[1] = _packed(self.operands[1], axes)
        return kernel


class _Writer:
    def __init__(self, tiling: Tiling, walk: _Walk, signature: Signature) -> None:
        self.tiling, self.walk, self.signature = tiling, walk, signature
        self.layouts = [Layout(tiling, signature.target, operand) for operand in (0, 1)]
        self.tiles = [Var(f"{name}_tile", count) for name, count in zip("ab", tiling.counts)]
        self.product, self.split = Var("product", extent(tiling.anchor.batch)), walk.split
        # Neighbouring blocks share a tile of the larger operand.
        self.digits = (self.product, self.split, *sorted(self.tiles, key=lambda tile: -tile.extent.hint))
        self.lane, self.thread = Var("lane", signature.target.wave).index, Var("thread", self.layouts[0].threads).index
        self.waves = [Var(f"{name}_wave", count).index for name, count in zip("ab", tiling.waves)]

    def _scope(self) -> Scope:
        scope = Scope(self.signature)
        scope.let_digits(self.digits, Var("tile", extent(self.digits)).index)
        return scope

    def _rows(self, operand: int, row: Index) -> Binding:
        size = self.tiling.tile[operand]
        return tiled(self.tiling.sides[operand], self.tiles[operand].index * size + row, size)

    @property
    def _batch(self) -> Binding:
        return Binding(self.tiling.anchor.batch, self.product.index, exact=True)

    def _share(self, operand: int) -> Index:
        """The first row of this wave's share."""
        return self.waves[operand] * (self.layouts[operand].blocks * BLOCK)

    def _operand(self, loader: Loader, setup: Scope) -> dict[str, object]:
        layout = loader.layout
        first, *_ = reads = layout.reads(self.lane, ZERO)
        block = Var("i", layout.blocks)
        across = layout.reads(ZERO, block.index)[0]
        return {
            "name": loader.name,
            "start": layout.operand * self.tiling.tile[0] * self.tiling.row_bytes,
            "shifts": layout.swizzle.shifts,
            "blocks": layout.blocks,
            "write": setup.index(loader.address),
            "read": setup.index(self._share(layout.operand) * self.tiling.row_bytes + first),
            "distances": [(read - first).const for read in reads],
            "run": layout.blocks_in_run,
            "step_in_run": across.substitute({block: Index.of(1)}).const,
            "registers": loader.registers,
        }

    def _whole(self, stores: tuple[Store, ...]) -> dict[str, object] | None:
        """A second epilogue for tiles inside the edges, if masks would make its loads wait for each other."""
        used = {var for load in scalar.loads(store.expr for store in stores) for var in load.offset.vars}
        ragged = {
            operand: below(self.tiles[operand].index * size + size - 1, extent(axes))
            for operand, (axes, size) in enumerate(zip(self.tiling.sides, self.tiling.tile))
            if extent(axes).hi > size and extent(axes).multiple_of % size and not used.isdisjoint(axes)
        }
        if not ragged:
            return None
        scope = self._scope()
        return {
            "scope": scope,
            "condition": scope.guard(guard(ragged.values())),
            "epilogue": self._epilogue(stores, ragged),
        }

    def _results(self, run: Var, row: Index, column: Index, element: Index) -> tuple[list[Binding], Index]:
        """Where one of a lane's results lies, and which near block holds it."""
        near, far, lanes = self.tiling.near, 1 - self.tiling.near, self.tiling.instruction.lanes
        layout = self.layouts[near]
        block = run.index * layout.blocks_in_run + element // lanes.elements
        group, first_row = lanes.receives(self.lane)
        return [
            self._batch,
            self._rows(near, self._share(near) + layout.near_row(block, group, element % lanes.elements)),
            self._rows(far, self._share(far) + row * BLOCK + column * (BLOCK // lanes.columns) + first_row),
        ], block

    def _digits(self) -> tuple[Var, Var, Var, Var]:
        """Of a lane's results: the run of neighbours, the far block, the row in that block, and the neighbour."""
        near, far = self.layouts[self.tiling.near], self.layouts[1 - self.tiling.near]
        lanes = self.tiling.instruction.lanes
        run, row = Var("run", near.blocks // near.blocks_in_run), Var("j", far.blocks)
        return run, row, Var("column", lanes.columns), Var("element", near.blocks_in_run * lanes.elements)

    def _sum(self, scope: Scope, block: Index, row: Index, column: Index, element: Index) -> dict[Expr, Expr]:
        """The register that stands for the product's result."""
        lanes, (result,) = self.tiling.instruction.lanes, self.tiling.anchor.results
        register = lanes.register(element % lanes.elements, column).const
        name = f"sums[{scope.index(block)}][{scope.index(row)}][{register}]"
        scope.know({scalar.register(name, result.dtype): name})
        return {result: scalar.register(name, result.dtype)}

    def _epilogue(self, stores: tuple[Store, ...], whole_sides: Container[int] = ()) -> dict[str, object]:
        """For each run of neighbours that a lane holds, and for each far row, the stores."""
        run, row, column, element = self._digits()
        bindings, block = self._results(run, row.index, column.index, element.index)
        for at, operand in ((1, self.tiling.near), (2, 1 - self.tiling.near)):
            bindings[at] = replace(bindings[at], exact=bindings[at].exact or operand in whole_sides)
        setup = self._scope()
        outer = setup.inner(run)
        inner = outer.inner(row)
        bound, every = bind_stores(stores, bindings), []
        for point in access.points((column, element)):
            result = self._sum(inner, block.substitute(point), row.index, point[column], point[element])
            every += stores_at(bound, point, result)
        inner.store(every)
        return {"setup": setup, "runs": run.extent.const, "outer": outer, "inner": inner}

    def _statistics(self, gathering: Gathering) -> dict[str, object]:
        """For each run, a lane merges its own rows, and then the wave merges its lanes'."""
        run, row, column, element = self._digits()
        bindings, block = self._results(run, row.index, column.index, element.index)
        setup = self._scope()
        scope, operands = setup.inner(run), gathering.operands(bindings)
        seen: list[list[State]] = [[] for _ in range(element.extent.const)]
        for point in access.points((row, column, element)):
            result = self._sum(scope, block.substitute(point), point[row], point[column], point[element])
            state = scalar.rewrite(scalar.substitute(operands, point), lambda x, known=result: known.get(x, x))  # type: ignore[misc]
            seen[point[element].const].append(tuple(state))
        receives = self.tiling.instruction.lanes.receives
        apart = [
            bit for bit in access.powers_of_two(self.signature.target.wave // 2) if receives(Index.of(bit))[1] != 0
        ]
        part = self.tiles[0].index * self.tiling.waves[0] + self.waves[0]
        gathering.store(scope, seen, self.lane, apart, part, lambda held: self._results(run, ZERO, ZERO, held)[0][:2])
        return {"setup": setup, "runs": run.extent.const, "scope": scope}

    def launch(self, stores: tuple[Store, ...], gathering: Gathering | None) -> Launch:
        tiling, walk, signature = self.tiling, self.walk, self.signature
        setup, step = self._scope(), Var("step", tiling.box.steps)
        operands = bind(walk.operands, [self._batch])
        loaders = [
            Loader(layout, operand, self._rows(layout.operand, ZERO), walk.depth, walk.phase, self.thread)
            for layout, operand in zip(self.layouts, operands)
        ]
        copy = StepScope(setup, step, walk.digits)
        fetches, stagings = ([StepScope(setup, step, walk.digits) for _ in range(tiling.box.phases)] for _ in range(2))
        for loader in loaders:
            loader.copy(copy)
            for phase, (fetch, stage) in enumerate(zip(fetches, stagings)):
                loader.fetch(fetch, phase)
                loader.stage(stage, phase)
        if copy.lines:
            signature.helpers.add("copy_async")
        if tiling.instruction.kind == "wmma" or gathering:
            signature.helpers.add("shuffle")

        described = [self._operand(loader, setup) for loader in loaders]
        tiles, chiplets = extent(self.digits), signature.target.chiplets
        share = tiling.box.steps.ceil_div(tiling.splits)
        return signature.launch(
            "contract",
            tiles.ceil_div(chiplets) * chiplets,
            math.prod(tiling.waves) * signature.target.wave,
            str(tiling) + ", gathering statistics" * bool(gathering),
            tiling=tiling,
            instruction=tiling.instruction,
            element=TYPES[tiling.instruction.operand],
            sum=TYPES[tiling.anchor.accumulator],
            slice_bytes=tiling.instruction.lanes.cells * CELL,
            index=signature.type_of(tiles * 2),
            tiles=setup.index(tiles),
            tiles_a_chiplet=setup.index(tiles.ceil_div(chiplets)),
            step_type=signature.type_of(tiling.box.steps * 2),
            divides_step=sum(digit.extent != 1 for digit in walk.digits) > 1,
            steps=setup.index(tiling.box.steps),
            first=setup.index(self.split.index * share),
            share=setup.index(share),
            operands=described,
            near=described[tiling.near],
            far=described[1 - tiling.near],
            setup=setup,
            copy=copy,
            phases=list(zip(fetches, stagings)),
            statistics=gathering and self._statistics(gathering),
            whole=self._whole(stores),
            epilogue=self._epilogue(stores),
        )
