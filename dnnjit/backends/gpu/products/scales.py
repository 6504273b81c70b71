"""Scales that change along K. They wait in registers beside the next tiles, and multiply each block's sums."""

from __future__ import annotations

from collections.abc import Callable

from dnnjit._dtypes import DataType
from dnnjit.backends.gpu import access
from dnnjit.backends.gpu.copies import Steps
from dnnjit.backends.gpu.products.tilings import Tiling
from dnnjit.backends.gpu.scope import Scope, array_sizes
from dnnjit.backends.gpu.tiles import Accumulators
from dnnjit.ir import scalar
from dnnjit.ir.anchors import Axes
from dnnjit.ir.binding import Binding, bind
from dnnjit.ir.index import Index, Var
from dnnjit.ir.scalar import Expr


class ScaleCopy:
    """It has a `TileCopy`'s functions of the step, but fills an array with a scale for each point of `axes`."""

    is_partial = False

    def __init__(self, name: str, expr: Expr, axes: Axes, steps: Steps, setup: Scope) -> None:
        source, self.steps = setup.source, steps
        self.name, self.axes = source.global_name(name), access.moving(scalar.indices([expr]), axes)
        self.fetch, self.write, self.copy = (Scope(source, steps.step) for _ in range(3))
        places = [axis.index for axis in self.axes]
        arrays = {load: source.global_name(f"{name}_next") for load in scalar.loads([expr])}
        is_power = expr.dtype is DataType.FP8_E8M0  # which only the scaled instruction takes as it is
        kinds = {array: load.dtype.gpu for load, array in arrays.items()} | {self.name: "int" if is_power else "float"}
        setup.lines += [f"{kind} {array}{array_sizes(self.axes)} = {{}};" for array, kind in kinds.items()]
        with self.fetch.unrolled(*self.axes) as body:
            for array, text in zip(arrays.values(), body.values(list(arrays))):
                body.lines.append(f"{array}{body.subscripts(places)} = {text};")
        for load, array in arrays.items():
            self.write.hold(load, array, places)
        with self.write.unrolled(*self.axes) as body:
            (text,) = body.values([expr])
            body.lines.append(f"{self.element(body)} = {f'in_every_lane<int>({text})' if is_power else text};")

    def element(self, scope: Scope) -> str:
        return self.name + scope.subscripts(axis.index for axis in self.axes)


class Scaling:
    def __init__(
        self,
        tiling: Tiling,
        sums: Accumulators,
        steps: Steps,
        rows: Callable[[int, Index], list[Binding]],
        setup: Scope,
    ) -> None:
        """`rows` binds an operand's row in the wave's tile, and the batch."""
        assert tiling.scales
        instruction, depth = tiling.instruction, tiling.k_tile.depth
        self._sums, self._m, self.is_in_hardware = sums, tiling.m_operand, instruction.takes_scales
        length = instruction.depth if self.is_in_hardware else min(tiling.scales.block, depth)
        self._slices, self._block = length // instruction.depth, Var("block", depth // length)
        k = steps.step.index * depth + self._block.index * length
        self._fragments = Var("i", sums.m.count), Var("j", sums.n.count)
        sides: list[tuple[Index, Axes]]
        if self.is_in_hardware:  # A lane has the scale of the row that it feeds, for its quarter of K.
            k += sums.lane // 16 * (length // 4)
            sides = [(x.packets(sums.lane, at.index)[0][0], (at,)) for x, at in zip((sums.m, sums.n), self._fragments)]
        else:
            sides = [(sums.m_row, (sums.run, *sums.elements)), (sums.n_row, sums.lines)]
        self._copies: list[ScaleCopy | None] = []
        for operand, (row, axes) in zip((self._m, 1 - self._m), sides):
            expr, copy = tiling.scales.exprs[operand], None
            if expr:
                (expr,) = bind([expr], [*rows(operand, row), Binding(tiling.anchor.over, k)])
                copy = ScaleCopy(f"{'ab'[operand]}_scales", expr, (self._block, *axes), steps, setup)
            self._copies.append(copy)
        self.copies = list(filter(None, self._copies))

    def add_work(self, scope: Scope, slice_: Index) -> None:
        """It follows the reads of a slice, in the place of a plain product."""
        m, n = (f"{'ab'[operand]}_fragments" for operand in (self._m, 1 - self._m))
        inner = scope.inner()
        inner.let(self._block, slice_ // self._slices)
        if self.is_in_hardware:
            with inner.unrolled(*self._fragments) as body:
                i, j = (body.index(x.index) for x in self._fragments)
                powers = ", ".join(x.element(body) if x else "unit_power" for x in self._copies)
                body.lines.append(f"multiply_fragments(sums[{i}][{j}], {m}[{i}], {n}[{j}], {powers});")
            scope.lines += inner.lines
            return
        with inner.unrolled(self._sums.run, *self._sums.lines, *self._sums.elements) as body:
            place, factor = body.subscripts(self._sums.place), " * ".join(x.element(body) for x in self.copies)
            body.lines += [f"sums{place} += block_sums{place} * ({factor});", f"block_sums{place} = 0;"]
        scope.lines.append(f"multiply(block_sums, {m}, {n});")
        is_last = f"{scope.index(slice_ % self._slices)} == {self._slices - 1}"
        scope.nest(f"if ({is_last})", inner.lines)
