"""Tiles in registers and in LDS: which lane holds, writes and reads what. templates/hip/tiles.j2 spells them."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from dnnjit.backends.gpu.instructions import PACKET, Instruction
from dnnjit.backends.gpu.k_tiles import Direction
from dnnjit.backends.gpu.scope import Scope
from dnnjit.backends.gpu.swizzle import BANKS, Access, Swizzle, best_swizzle
from dnnjit.backends.gpu.targets import GpuTarget
from dnnjit.ir.binding import flat
from dnnjit.ir.index import ZERO, Index, Var


@dataclass(frozen=True)
class RegisterTile:
    """A wave's rows of an operand, as `count` fragments that each feed the instruction's M or its N."""

    instruction: Instruction
    is_m: bool
    count: int
    interleaved: int = 1  # so many fragments share their rows out, to give a lane the neighbours for a wide store

    @property
    def rows(self) -> int:
        return self.count * (self.instruction.m if self.is_m else self.instruction.n)

    def m_row(self, fragment: Index, group: Index, element: Index) -> Index:
        run, instruction = self.interleaved, self.instruction
        within = (group * run + fragment % run) * instruction.lanes.elements + element
        return fragment // run * run * instruction.m + within

    def packets(self, lane: Index, fragment: Index) -> list[tuple[Index, Index]]:
        """The row, and the packet in it, of each read by which a lane feeds the instruction."""
        lanes = self.instruction.lanes
        if self.is_m:
            return [(self.m_row(fragment, group, element), packet) for group, element, packet in lanes.feeds_m(lane)]
        return [(fragment * self.instruction.n + row, packet) for row, packet in lanes.feeds_n(lane)]


class Accumulators:
    """The product of two register tiles. A lane holds runs of neighbours along M, in several lines along N."""

    def __init__(self, m: RegisterTile, n: RegisterTile, lane: Index, period: int = 0) -> None:
        """If the output's rows break only at multiples of `period`, a run's `elements` show that to its indices."""
        self.m, self.n, self.lane, self.lanes = m, n, lane, m.instruction.lanes
        length = m.interleaved * self.lanes.elements
        unbroken = math.gcd(length, period)
        self.run = Var("run", m.count // m.interleaved)
        self.elements = (Var("piece", length // unbroken), Var("element", unbroken))
        self.lines = (Var("fragment", n.count), Var("line", self.lanes.columns))
        # Where a result lies in the wave's tile.
        self.m_row = self.m_row_of(flat(self.elements))
        self.n_row = flat(self.lines) * (n.instruction.n // self.lanes.columns) + self.lanes.receives(lane)[1]

    def _m_fragment(self, element: Index) -> Index:
        return self.run.index * self.m.interleaved + element // self.lanes.elements

    def m_row_of(self, element: Index) -> Index:
        group = self.lanes.receives(self.lane)[0]
        return self.m.m_row(self._m_fragment(ZERO), group, ZERO) + element

    @property
    def place(self) -> list[Index]:
        """A result's subscripts in an array of `Sums`."""
        element, (fragment, line) = flat(self.elements), self.lines
        register = self.lanes.register(element % self.lanes.elements, line.index)
        return [self._m_fragment(element), fragment.index, register]


def patch_for(direction: Direction, share: int, itemsize: int, words: int = 1) -> tuple[int, int]:
    """The rows and depth that a thread with this share of a tile copies at once. It writes at least `words`."""
    if direction.contiguous:
        return 1, PACKET // itemsize
    least = max(1, 4 // itemsize) * words
    height = min(direction.width, max(1, share // least))
    return height, min(PACKET // itemsize, max(least, share // height))


@dataclass(frozen=True)
class LdsTile:
    """`rows` by `depth` elements. A block's threads write it in patches, and its waves read it as `reader` says."""

    name: str
    rows: int
    depth: int
    threads: int
    patch: tuple[int, int]  # rows and depth
    is_along_k: bool  # so its elements lie in memory, and so neighbouring threads take their patches
    reader: RegisterTile
    target: GpuTarget

    @property
    def itemsize(self) -> int:
        return self.reader.instruction.operand.itemsize

    @property
    def row_bytes(self) -> int:
        return self.depth * self.itemsize

    @property
    def patches(self) -> int:
        return self.rows * self.depth // math.prod(self.patch)

    def corner(self, patch: Index) -> tuple[Index, Index]:
        """A patch's first row and k. Patches are numbered across threads first."""
        rows, depth = self.patch
        across, along = self.rows // rows, self.depth // depth
        lead = 1
        if not self.is_along_k:  # short writes leave the banks of a packet to lanes that differ in k
            lead = across if depth * self.itemsize == PACKET else min(across, BANKS // PACKET)
        patch %= across * along
        return (patch // (lead * along) * lead + patch % lead) * rows, patch // lead % along * depth

    def address(self, row: Index, k: Index) -> Index:
        """In bytes, before the swizzle."""
        return row * self.row_bytes + k * self.itemsize

    def reads(self, lane: Index, fragment: Index) -> list[Index]:
        """Addresses, from a wave's first row."""
        return [row * self.row_bytes + packet * PACKET for row, packet in self.reader.packets(lane, fragment)]

    @functools.cached_property
    def swizzle(self) -> Swizzle:
        lane = Var("lane", self.target.wave)
        write, read = self.address(*self.corner(lane.index)), self.reads(lane.index, ZERO)[0]

        def access(address: Index, lanes: Sequence[int], nbytes: int, banks: int = BANKS) -> Access:
            return Access(tuple(address.substitute({lane: Index.of(each)}).const for each in lanes), nbytes, banks)

        nbytes = self.patch[1] * self.itemsize
        together = [1 << bit for bit in range(5) if nbytes << bit < BANKS]
        found, banks = [access(write, together, nbytes)], self.target.bank_bytes
        if banks > BANKS:  # gfx950 serves lanes 0 to 3, 12 to 15 and 20 to 27 together
            span = banks if self.row_bytes % banks == 0 else BANKS
            return best_swizzle((*found, access(read, (1, 2, 12, 20), PACKET, banks)), span)
        found.append(access(read, (1, 2, 4), PACKET))
        if self.target.vendor == "amd":  # its 16-byte reads pair lanes 0 to 3 with lanes 20 to 23
            found.append(access(read, (1, 2, 20), PACKET))
        return best_swizzle(tuple(found))

    @property
    def swizzles_patches_alike(self) -> bool:
        """Whether all of a thread's patches move within their rows as its first does."""
        starts = range(0, self.rows * self.row_bytes, self.threads * PACKET)
        return self.swizzle.span <= self.row_bytes and all(self.swizzle(start) == start for start in starts)

    def packets(
        self,
        scope: Scope,
        setup: Scope,
        first_row: Index,
        lane: Index,
        k: Index,
        fragment: Index,
        first_k: Index = ZERO,
    ) -> list[str]:
        """A lane's reads of one fragment, at `k` from the wave's first row and k. They need the address `lds`."""
        own = self.address(first_row, first_k) + self.reads(lane, ZERO)[0]
        start = setup.shared("int", f"{self.name}_read", f"{self.name}_swizzle({setup.index(own)})")
        step = k * self.itemsize
        if self.reader.instruction.kind == "fma":  # its loop over k is not unrolled, so k is no constant
            start, step = f"{start} ^ {scope.index(step)}", ZERO
        distances = (scope.index(distance + step) for distance in self.reads(ZERO, fragment))
        return [f"read_packet({self.name}_address(lds, {start}, {distance}))" for distance in distances]

    def read(self, scope: Scope, setup: Scope, first_row: Index, lane: Index, k: Index, name: str) -> None:
        """Declare and fill the whole register tile."""
        fragment = Var("fragment", self.reader.count)
        scope.lines.append(f"Packet {name}[{self.reader.count}][{len(self.reads(ZERO, ZERO))}];")
        with scope.unrolled(fragment) as body:
            for at, packet in enumerate(self.packets(body, setup, first_row, lane, k, fragment.index)):
                body.lines.append(f"{name}[{body.index(fragment.index)}][{at}] = {packet};")
