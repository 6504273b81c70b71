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
            for load, array in arrays.items():  # A masked load would be a branch, so the mask comes after it.
                offset = body.offset(load.offset, f"{name}_offset")
                offset = f"{body.inside(load.guard)} ? {offset} : 0" if load.guard else offset
                body.lines.append(f"{array}{body.subscripts(places)} = {source.pointer(load.value)}[{offset}];")
        held = {load: scalar.register(array, load.dtype) for load, array in arrays.items()}
        for load, array in arrays.items():
            self.write.hold(held[load], array, places)
        masked: dict[Expr, Expr] = {
            load: scalar.where(load.guard, held[load], scalar.zero(load.dtype)) for load in arrays
        }
        with self.write.unrolled(*self.axes) as body:
            (text,) = body.values(scalar.rewrite([expr], lambda each: masked.get(each, each)))
            body.lines.append(f"{self.element(body)} = {f'in_every_lane<int>({text})' if is_power else text};")

    def element(self, scope: Scope) -> str:
        return self.name + scope.subscripts(axis.index for axis in self.axes)


class Scaling:
    """`work` is the body of a function of the fragments `i` and `j`, and a slice.

    Where the instruction takes the scales, it multiplies those fragments. Otherwise it follows their product, and at
    the end of a block adds `block_sums` to the sums.
    """

    def __init__(
        self,
        tiling: Tiling,
        sums: Accumulators,
        steps: Steps,
        slice_: Var,
        rows: Callable[[int, Index], list[Binding]],
        setup: Scope,
    ) -> None:
        """`rows` binds an operand's row in the wave's tile, and the batch."""
        assert tiling.scales
        instruction, depth, source = tiling.instruction, tiling.k_tile.depth, setup.source
        self.is_in_hardware = tiling.scales.are_in_hardware
        length = instruction.depth if self.is_in_hardware else min(tiling.scales.block, depth)
        slices, block = length // instruction.depth, Var("block", depth // length)
        k = steps.step.index * depth + block.index * length
        fragments = Var("i", sums.m.count), Var("j", sums.n.count)
        sides: list[tuple[Index, Axes]]
        if self.is_in_hardware:  # A lane has the scale of the row that it feeds, for its quarter of K.
            k += sums.lane // 16 * (length // 4)
            sides = [(x.packets(sums.lane, at.index)[0][0], (at,)) for x, at in zip((sums.m, sums.n), fragments)]
        else:
            sides = [(sums.m_row, (sums.run, *sums.elements)), (sums.n_row, sums.lines)]
        copies: list[ScaleCopy | None] = []
        for operand, (row, axes) in zip((tiling.m_operand, 1 - tiling.m_operand), sides):
            expr, copy = tiling.scales.exprs[operand], None
            if expr:
                (expr,) = bind([expr], [*rows(operand, row), Binding(tiling.anchor.over, k)])
                copy = ScaleCopy(f"{'ab'[operand]}_scales", expr, (block, *axes), steps, setup)
            copies.append(copy)
        self.copies = list(filter(None, copies))

        self.work = work = Scope(source, *fragments, slice_)
        work.let(block, slice_.index // slices)
        if self.is_in_hardware:
            powers = ", ".join(x.element(work) if x else "unit_power" for x in copies)
            work.lines.append(f"multiply_fragments(sums[i][j], m, n, {powers});")
            return
        if slices > 1:
            work.lines.append(f"if (slice % {slices} < {slices - 1}) return;")
        (i, j), count, element = fragments, sums.m.interleaved, Var("result", sums.lanes.elements)
        work.let(sums.run, i.index // count), work.let(sums.lines[0], j.index)
        with work.unrolled(sums.lines[1], element) as body:
            body.let_digits(sums.elements, i.index % count * sums.lanes.elements + element.index)
            place = "[i][j]" + body.subscripts([sums.lanes.register(element.index, sums.lines[1].index)])
            factor = " * ".join(x.element(body) for x in self.copies)
            body.lines += [f"sums{place} += block_sums{place} * ({factor});", f"block_sums{place} = 0;"]
