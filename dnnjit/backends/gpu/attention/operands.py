"""How attention's operands reach the matrix instructions: through LDS, or once and for all into registers."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from dnnjit.backends.gpu import access
from dnnjit.backends.gpu.attention.direct import ELEMENT, DirectCopy, KeyTile
from dnnjit.backends.gpu.attention.schedules import Home, Schedule, directions
from dnnjit.backends.gpu.copies import Steps, TileCopy
from dnnjit.backends.gpu.instructions import PACKET
from dnnjit.backends.gpu.scope import Scope
from dnnjit.backends.gpu.source import Source
from dnnjit.backends.gpu.tiles import LdsTile
from dnnjit.backends.readability import fresh
from dnnjit.ir import scalar
from dnnjit.ir.anchors import Axes, extent
from dnnjit.ir.binding import Binding, bind, flat, in_range, tiled
from dnnjit.ir.index import ZERO, Index, Var
from dnnjit.ir.masks import Mask
from dnnjit.ir.scalar import Expr


class Places:
    """Where a block's tiles lie, in terms of the variables that the template declares."""

    def __init__(self, source: Source, schedule: Schedule) -> None:
        self.schedule, self.anchor = schedule, schedule.anchor
        self.thread = source.variable("thread", schedule.threads, is_counter=True)
        self.lane = source.variable("lane", source.target.wave, is_counter=True).index
        self.first_row = source.variable("wave", schedule.waves, is_counter=True).index * schedule.row_tile.rows
        self.product = source.variable("batch", extent(self.anchor.batch))
        self.row_block = source.variable("row_block", schedule.row_blocks)
        self.col_block = source.variable("col_block", schedule.col_blocks)
        self.repeat = source.variable("repeat", extent(self.anchor.over[:-1]))
        self.step = source.variable("step", schedule.steps)
        self.batch = Binding(self.anchor.batch, self.product.index, exact=True)
        self.outer = [self.batch, Binding(self.anchor.over[:-1], self.repeat.index, exact=True)]

    def row(self, within: Index) -> Binding:
        """Heads that share their keys take turns, so that a tile spans few positions."""
        *heads, position = self.anchor.rows
        return tiled([position, *heads], self.row_block.index * self.schedule.rows + within, self.schedule.rows)

    def position(self, within: int) -> Index:
        return (self.row_block.index * self.schedule.rows + within) // extent(self.anchor.rows[:-1])

    def key(self, step: Var, within: Index) -> Binding:
        return tiled(self.anchor.over[-1:], step.index * self.schedule.keys + within, self.schedule.keys)

    def col(self, within: Index) -> Binding:
        position = self.col_block.index * self.schedule.cols + within
        return Binding((self.anchor.col,), position, position.hi < self.anchor.col.extent.const)


def _padded(operand: Expr, bindings: Sequence[Binding], summed: Binding) -> Expr:
    """Bound, and zero past the end of the axis that a product sums over."""
    (bound,) = bind([operand], [*bindings, summed])
    return scalar.where(in_range([summed]), bound, scalar.zero(bound.dtype))


@dataclass(frozen=True)
class Multiplication:
    """`body` adds one of `slices` of a product to the array `name`. The copies feed it."""

    name: str
    body: Scope
    slices: int
    copies: list[TileCopy]
    stretches: int = 0  # of its depth, if both sides go through LDS in turn


class Operands:
    """`start` comes before everything else, and `setup` before each pipeline."""

    def __init__(self, places: Places, start: Scope, setup: Scope) -> None:
        self._places, self._start, self._setup, self._source = places, start, setup, start.source
        self._schedule, self._instruction, self._names = places.schedule, places.schedule.instruction, list[str]()
        self.resident: list[TileCopy] = []  # filled once
        self.held: list[str] = []  # the arrays of packets that `start` fills
        self.direct: list[DirectCopy] = []  # those that fill a stage, the products' first
        self._directions = directions(places.anchor)
        self.products = [self._product(at) for at in range(len(places.anchor.depths))]
        self.sums = [self._sum(at) for at in range(len(places.anchor.values))]
        self.copies = [copy for each in self.products + self.sums for copy in each.copies]

    def _name(self, stem: str, operand: Expr) -> str:
        self._names.append(name := fresh(stem, self._names))
        if main := access.largest(scalar.loads([operand])):
            self._source.roles[main.value] = stem
        return name

    def _copy(
        self, tile: LdsTile, operand: Expr, row: Var, digits: Axes, depth: Axes, may_be_whole: bool = False
    ) -> TileCopy:
        steps = Steps(Var("step", extent(digits)), digits, Var("phase", 1), depth, False, may_be_whole)
        return TileCopy(tile, operand, Binding((row,), ZERO, True), steps, self._places.thread, self._setup, False)

    def _may_be_whole(self, operand: Expr) -> bool:
        """Whether its loads need a test of their keys, but not in a step that the mask leaves whole."""
        anchor = self._places.anchor
        own = {c for load in scalar.loads([operand]) for c in load.guard if anchor.over[-1] in c.vars}
        has_tail = anchor.over[-1].extent.multiple_of % self._schedule.keys != 0
        return (has_tail or bool(own)) and own <= set(Mask(anchor).bounds)

    def _multiply(self, scope: Scope, tile: LdsTile, k: Index, sums: str, other: str) -> None:
        """One fragment at a time, which is all that registers have room for."""
        fragment = Var("fragment", tile.reader.count)
        with scope.unrolled(fragment) as body:
            packets = tile.packets(body, self._setup, ZERO, self._places.lane, k, fragment.index)
            body.lines.append(f"const Packet packets[] = {{{', '.join(packets)}}};")
            body.lines.append(f"multiply_row({sums}[{body.index(fragment.index)}], packets, {other});")

    def _key_tile(self, stem: str, operand: Expr, width: int, along: Callable[[Index], Binding]) -> KeyTile:
        places, start = self._places, sum(copy.tile.nbytes for copy in self.direct)
        tile = KeyTile(self._name(stem, operand), self._schedule.keys, width, self._schedule.threads, start)
        copy = DirectCopy(tile, self._setup, places.thread, places.step, self._may_be_whole(operand))
        operand = _padded(operand, [*places.outer, along(copy.position)], places.key(places.step, copy.key))
        chunk = access.as_one_chunk(operand, (ELEMENT,))
        assert chunk
        copy.load(chunk)
        self.direct.append(copy)
        return tile

    def _multiply_directly(self, scope: Scope, tile: KeyTile, k: Index, sums: str, other: str, is_sum: bool) -> None:
        reader, lane = self._schedule.col_tile if is_sum else self._schedule.key_tile, self._places.lane
        fragment = Var("fragment", reader.count)
        read = tile.transposing_read if is_sum else functools.partial(tile.plain_read, reader)
        with scope.unrolled(fragment) as body:
            address = tile.address(body, self._setup, read(lane, ZERO, ZERO), read(ZERO, fragment.index, k))
            packet = f"read_columns({address}, {tile.panel_bytes})" if is_sum else f"read_packet({address})"
            body.lines.append(f"const Packet packets[] = {{{packet}}};")
            body.lines.append(f"multiply_row({sums}[{body.index(fragment.index)}], packets, {other});")

    def _product(self, at: int) -> Multiplication:
        places, schedule, product = self._places, self._schedule, self._places.anchor.products[at]
        home, depth, body = schedule.homes[at], schedule.depth(at), Scope(self._source)
        stretch = Var("stretch", product.depth.extent.ceil_div(depth))
        step, within = Var("key_step", places.step.extent), Var("within", depth)
        summed = tiled([product.depth], stretch.index * depth + within.index, depth)
        slice_ = self._source.variable("slice", schedule.slices(at))
        k, name = slice_.index * self._instruction.depth, self._name("rows", product.a)

        copies: list[TileCopy] = []
        if home is Home.REGISTERS:
            other = f"{self._in_registers(at, name)}[{body.index(slice_.index)}]"
        else:
            row, other = Var("tile_row", schedule.rows), "row_fragments"
            tile = schedule.lds_tile(name, schedule.rows, depth, schedule.row_tile, self._directions[0][at])
            operand = _padded(product.a, [places.batch, places.row(row.index)], summed)
            (self.resident if home is Home.LDS else copies).append(
                self._copy(tile, operand, row, (stretch,), (within,))
            )
            tile.read(body, self._setup, places.first_row, places.lane, k, other)
        sums = self._source.global_name("products")
        if schedule.is_direct:
            width = slice_.extent.const * self._instruction.depth
            keys = self._key_tile("keys", product.b, width, lambda position: tiled([product.depth], position, width))
            self._multiply_directly(body, keys, k, sums, other, is_sum=False)
            return Multiplication(sums, body, slice_.extent.const, copies)
        key = Var("tile_key", schedule.keys)
        tile = schedule.lds_tile(
            self._name("keys", product.b), schedule.keys, depth, schedule.key_tile, self._directions[1][at]
        )
        operand = _padded(product.b, [*places.outer, places.key(step, key.index)], summed)
        copies.append(
            self._copy(
                tile,
                operand,
                key,
                (step, stretch),
                (within,),
                home is not Home.MEMORY and self._may_be_whole(product.b),
            )
        )
        self._multiply(body, tile, k, sums, other)
        return Multiplication(sums, body, slice_.extent.const, copies, stretch.extent.const * (home is Home.MEMORY))

    def _in_registers(self, at: int, stem: str) -> str:
        places, instruction, product = self._places, self._instruction, self._places.anchor.products[at]
        count, feeds = PACKET // instruction.operand.itemsize, instruction.lanes.feeds_n(places.lane)
        outer = (
            Var("slice", self._schedule.slices(at)),
            Var("fragment", self._schedule.fragments),
            Var("packet", len(feeds)),
        )
        inner: Axes = (Var("element", count),)
        row, k = feeds[0][0], (feeds[0][1] + outer[2].index) * count + inner[0].index
        if instruction.kind == "mma":  # what ldmatrix would have dealt to this lane
            half, line, pair = inner = Var("half", 2), Var("line", 2), Var("pair", 2)
            row, k = places.lane // 4 + line.index * 8, half.index * 8 + places.lane % 4 * 2 + pair.index
        rows = places.row(places.first_row + outer[1].index * instruction.n + row)
        summed = tiled([product.depth], outer[0].index * instruction.depth + k, instruction.depth)
        name, scope = self._source.global_name(f"{stem}_fragments"), self._start
        self.held.append(name + "".join(f"[{axis.extent.const}]" for axis in outer))
        operand = _padded(product.a, [places.batch, rows], summed)
        whole = access.as_one_chunk(operand, inner)
        (operand,) = [operand] if whole else scope.load([operand], outer + inner)
        with scope.unrolled(*outer) as body:
            packet = body.masked_load("Packet", whole) if whole else f"bit_cast<Packet>({body.vector(operand, inner)})"
            body.lines.append(f"{name}{body.subscripts(axis.index for axis in outer)} = {packet};")
        return name

    def _sum(self, at: int) -> Multiplication:
        places, schedule, instruction = self._places, self._schedule, self._instruction
        value, step = places.anchor.values[at], Var("key_step", places.step.extent)
        slice_ = self._source.variable("slice", schedule.keys // instruction.depth)
        k, name, body = slice_.index * instruction.depth, self._source.global_name("sums"), Scope(self._source)
        if schedule.is_direct:
            shared = schedule.product_with(value)
            values = (
                self._key_tile("values", value, schedule.width, places.col)
                if shared is None
                else self.direct[shared].tile
            )
            self._multiply_directly(body, values, k, name, "weight_fragments", is_sum=True)
            return Multiplication(name, body, slice_.extent.const, [])
        depth: Axes = (Var("within", schedule.keys),)
        key = depth[0].index
        if instruction.kind == "mma":  # in the order of a lane's scores
            whole, half, group, pair = depth = (
                Var("whole", schedule.keys // 16),
                Var("half", 2),
                Var("group", 4),
                Var("pair", 2),
            )
            key = flat([whole, group, half, pair])
        col = Var("tile_col", schedule.width)
        tile = schedule.lds_tile(
            self._name("values", value), col.extent.const, schedule.keys, schedule.col_tile, self._directions[2][at]
        )
        operand = _padded(value, [*places.outer, places.col(col.index)], places.key(step, key))
        copy = self._copy(tile, operand, col, (step,), depth, self._may_be_whole(value))
        self._multiply(body, tile, k, name, "weight_fragments")
        return Multiplication(name, body, slice_.extent.const, [copy])
