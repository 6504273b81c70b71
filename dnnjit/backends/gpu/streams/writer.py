"""The text of a product that streams its matrix."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence

from dnnjit.backends.choice import Choice
from dnnjit.backends.gpu import access
from dnnjit.backends.gpu.instructions import PACKET, Instruction
from dnnjit.backends.gpu.scope import Scope
from dnnjit.backends.gpu.source import Source
from dnnjit.backends.gpu.states import States
from dnnjit.backends.gpu.streams.schedule import THREADS, Stream, slots
from dnnjit.backends.gpu.targets import GpuTarget
from dnnjit.backends.launch import Launch
from dnnjit.backends.readability import used_by
from dnnjit.ir import scalar
from dnnjit.ir.anchors import Axes, Kernel, extent
from dnnjit.ir.binding import Binding, bind, bind_stores, flat, tiled
from dnnjit.ir.index import Index, Var
from dnnjit.ir.scalar import Expr

_PREFIXES = ("", "twin_")


class Writer:
    """Lanes add up runs of K, each wave leaves its part of the sums in LDS, and threads take one result each."""

    def __init__(self, kernel: Kernel, stream: Stream, split: Var, target: GpuTarget, choice: Choice) -> None:
        self.kernel, self.stream, self.anchor, self.split = kernel, stream, stream.anchor, split
        self.source = source = Source(target, choice, kernel.exprs, kernel.writes)
        for name, operand in zip("abc", self.anchor.operands):
            if main := access.largest(scalar.loads([operand])):
                source.roles[main.value] = name
        self.prefixes = _PREFIXES[: len(self.anchor.results)]
        source.global_names.update(prefix + stem for prefix in _PREFIXES for stem in ("sums", "parts", "total"))
        self.thread = source.variable("thread", THREADS, is_counter=True).index
        self.lane = source.variable("lane", target.wave, is_counter=True).index
        self.wave = source.variable("wave", THREADS // target.wave, is_counter=True).index
        self.tile = source.variable("tile", extent(self.anchor.batch) * stream.splits * stream.tiles)
        self.run = source.variable("run", stream.runs)
        product, strip = Var("batch", extent(self.anchor.batch)), Var("strip", stream.tiles)
        self.batch, self.first_column = Binding(self.anchor.batch, product.index, True), strip.index * stream.columns
        # Neighbouring blocks take neighbouring columns, which may share lines of the cache.
        self.setup = Scope(source)
        self.setup.let_digits((product, split, strip), self.tile.index)
        if self.anchor.groups:
            start, end = (self.setup.index(self.batch.apply(x)) for x in self.anchor.groups)
            self.setup.lines.append(f"if ({start} >= {end}) return;  // the group is empty")
        self.body, self.leaving = self.setup.inner(self.run), self.setup.inner()

    def _operand(self, at: int, position: Index, k: Index, part: Expr | None = None) -> Expr:
        """Positions past the end start again from 0. No load then needs a mask, which would make the next one wait."""
        axes = self.anchor.cols if at else self.anchor.rows
        position = (position + self.first_column if at else position) % extent(axes)
        bindings = [self.batch, Binding(axes, position, True)]
        bindings.append(Binding(self.anchor.over, self.run.index * self.stream.run + k, True))
        return bind([part or self.anchor.operands[at]], bindings)[0]

    def _loaded(self, exprs: Sequence[Expr], axes: Axes) -> list[Expr]:
        exprs = self.body.load(exprs, axes)
        if self.source.target.vendor == "amd":
            self.body.lines.append("__builtin_amdgcn_sched_barrier(0);  // all loads start before any is waited for")
        return exprs

    def _place(self, share: Index, row: Index, column: Index) -> Index:
        return (share * self.stream.held_rows + row) * self.stream.columns + column

    def _by_lanes(self) -> tuple[States, Index]:
        """Gives the lanes' sums, and a thread's place in its team."""
        stream, wave, leaving = self.stream, self.source.target.wave, self.leaving
        if stream.is_along_k:
            member, group, nearest = self.thread % stream.team, self.thread // stream.team, 1
        else:
            member, group, nearest = self.thread // stream.across, self.thread % stream.across, stream.across
        column, row, k = Var("column", stream.count), Var("row", stream.rows), Var("k", stream.run)
        positions = (row.index, *[group * stream.count + column.index] * len(self.prefixes))
        states = States(self.source, self.anchor.combiner, (column, row))
        if stream.coded:
            stream.coded.add_run(
                self.body,
                states,
                stream.run,
                lambda at, k, part: self._operand(at, positions[at], k, part),
                self._loaded,
            )
        else:
            operands = [self._operand(at, position, k.index) for at, position in enumerate(positions)]
            a, *others = (scalar.cast(x, self.anchor.accumulator) for x in self._loaded(operands, (row, k, column)))
            states.take_in(self.body, [a * b for b in others], (k,), "chain")

        # While their number is even, a lane gives half of its sums away. After that, lanes end with the same ones.
        count, first, distance, end = states.count, Index.of(0), nearest, min(wave, nearest * stream.team)
        while count % 2 == 0 and distance < end:
            leaving.lines.append(f"exchange<{count}>(states, {distance});")
            count, first, distance = count // 2, first + self.lane // distance % 2 * (count // 2), distance * 2
        with leaving.unrolled(at := Var("at", count)) as body:
            own, state, condition = first + at.index, f"states[{body.index(at.index)}]", ""
            if distance < end:
                body.lines.append("#pragma unroll")
                merging = f"{state} = merge({state}, shuffle_state({state}, distance));"
                body.nest(f"for (int distance = {distance}; distance < {end}; distance *= 2)", [merging])
                condition = f"if (!(lane & {end - distance})) "
            place = self._place(member * nearest // wave, own % stream.rows, group * stream.count + own // stream.rows)
            for prefix, field in zip(self.prefixes, states.fields):
                body.lines.append(f"{condition}{prefix}parts[{body.index(place)}] = {state}.{field};")
        return states, member

    def _feeds(self, instruction: Instruction, is_m: bool, reader: Index) -> list[tuple[Index, Index]]:
        lanes = instruction.lanes
        if is_m:
            return [(group * lanes.elements + element, packet) for group, element, packet in lanes.feeds_m(reader)]
        return lanes.feeds_n(reader)

    def _column(self, fragment: Index, row: Index) -> Index:
        """A lane's columns are neighbours where that makes its loads wide."""
        stream = self.stream
        return fragment * stream.across + row if stream.is_along_k else row * stream.count + fragment

    def _by_matrices(self, instruction: Instruction) -> None:
        """A lane loads what the instruction wants of it. Which k that is never matters, if both operands agree."""
        stream, lanes, packet = self.stream, instruction.lanes, PACKET // instruction.operand.itemsize
        within: Axes = (Var("element", packet),)
        reader, element, taken = self.lane, within[0].index, packet
        if (
            instruction.kind == "mma"
        ):  # as if by ldmatrix, which gives word i from the row that lane 8i + lane / 4 names
            pair, half, part = within = Var("pair", 2), Var("half", 2), Var("element", packet // 4)
            reader, element, taken = flat((pair, half)) * 8 + self.lane // 4, part.index, packet // 2
        repeat = Var("repeat", stream.run // (slots(instruction) * stream.width))
        piece, fragment = Var("piece", stream.width // taken), Var("fragment", stream.count)

        operands = []
        for at in range(len(self.anchor.operands)):
            for row, slot in self._feeds(instruction, not at, reader):
                k = piece.index * taken + element
                if instruction.kind == "mma":
                    slot, k = self.lane % 4, k + slot * (packet // 4)
                k += (repeat.index * slots(instruction) + slot) * stream.width
                operands.append(self._operand(at, self._column(fragment.index, row) if at else row, k))
        reads = len(operands) // len(self.anchor.operands)
        line, result = Var("line", lanes.columns), Var("element", lanes.elements)
        group, first_line = lanes.receives(self.lane)
        result_row = group * lanes.elements + result.index
        column = self._column(fragment.index, line.index * (instruction.n // lanes.columns) + first_line)
        start, scales = repeat.index * slots(instruction) * stream.width, stream.scales.exprs if stream.scales else ()
        factors = [self._operand(at, column if at else result_row, start, x) for at, x in enumerate(scales) if x]
        operands = self._loaded([*factors, *operands], (fragment, repeat, piece, *within, line, result))
        factors, operands = operands[: len(factors)], operands[len(factors) :]

        def packets(scope: Scope, at: int) -> str:
            vectors = [scope.vector(x, within) for x in operands[at * reads : (at + 1) * reads]]
            name = scope.fresh(f"{'abc'[at]}_packets")
            scope.lines.append(f"const Packet {name}[] = {{{', '.join(f'bit_cast<Packet>({x})' for x in vectors)}}};")
            return name

        held, own = [fragment.index, lanes.register(result.index, line.index)], "block_" * bool(factors)
        with self.body.unrolled(repeat) as outer:
            outer.lines += [f"Sums block_sums[{stream.count}] = {{}};"] * bool(factors)
            with outer.unrolled(piece) as inner:
                rows = packets(inner, 0)
                with inner.unrolled(fragment) as body:
                    for at, prefix in enumerate(self.prefixes, 1):
                        columns, sums = packets(body, at), f"{own}{prefix}sums[{body.index(fragment.index)}]"
                        body.lines.append(f"multiply_fragments({sums}, {rows}, {columns});")
            if factors:
                with outer.unrolled(fragment, line, result) as body:
                    (factor,), place = body.values([functools.reduce(operator.mul, factors)]), body.subscripts(held)
                    body.lines.append(f"sums{place} += block_sums{place} * ({factor});")

        share = self._place(self.wave, result_row, column)
        with self.leaving.unrolled(fragment, line, result) as body:
            body.lines += [
                f"{x}parts[{body.offset(share, 'own_part')}] = {x}sums{body.subscripts(held)};" for x in self.prefixes
            ]

    def _epilogue(self, point: Var) -> Scope:
        scope, columns = self.setup.inner(point), self.stream.columns
        for result, prefix in zip(self.anchor.results, self.prefixes):
            scope.hold(result, f"{prefix}total")
        rows = Binding(self.anchor.rows, point.index // columns)
        cols = tiled(self.anchor.cols, self.first_column + point.index % columns, columns)
        scope.store(bind_stores(self.kernel.stores, [self.batch, rows, cols]))
        return scope

    def launch(self) -> Launch:
        stream, source, instruction = self.stream, self.source, self.stream.instruction
        states, member = None, self.wave
        with self.setup.before_loop(self.run):
            if instruction:
                self._by_matrices(instruction)
            else:
                states, member = self._by_lanes()
        point, tiles, chiplets = (
            source.variable("point", stream.rows * stream.columns),
            self.tile.extent,
            source.target.chiplets,
        )
        return source.launch(
            "stream",
            tiles.ceil_div(chiplets) * chiplets,
            THREADS,
            str(stream),
            stream=stream,
            lds_bytes=stream.lds_bytes(source.target.wave),
            used_by=used_by,
            sum=self.anchor.accumulator.gpu,
            prefixes=self.prefixes,
            index=source.type_of(tiles * 2),
            tile_count=self.setup.index(tiles),
            tiles_a_chiplet=self.setup.index(tiles.ceil_div(chiplets)),
            first_run=self.setup.index(self.split.index * stream.team + member),
            states=states,
            setup=self.setup,
            body=self.body,
            leaving=self.leaving,
            epilogue=self._epilogue(point),
        )
