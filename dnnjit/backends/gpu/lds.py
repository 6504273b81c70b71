"""Where a tile lies in LDS, and which lane moves which part of it."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass

from dnnjit.backends.gpu.instructions import BLOCK, CELL
from dnnjit.backends.gpu.targets import GpuTarget
from dnnjit.backends.gpu.tiles import Tiling
from dnnjit.ir.index import Index, Var

BANKS = 128  # bytes that LDS serves in a clock


@dataclass(frozen=True)
class Access:
    """Lanes that LDS serves together. Their addresses are all the exclusive-ors of some of `steps`."""

    steps: tuple[int, ...]
    nbytes: int


@dataclass(frozen=True)
class Swizzle:
    """For each bit of an address, the bits of its bank that it flips. Cells stay whole."""

    flips: tuple[tuple[int, int], ...]

    def __call__(self, address: int) -> int:
        return functools.reduce(operator.xor, (flip for bit, flip in self.flips if address & bit), address)

    def conflicts(self, access: Access) -> int:
        """The clocks that an access takes; 1 is free of conflicts."""
        addresses = {0}
        for step in map(self, access.steps):
            addresses |= {address ^ step for address in addresses}
        unit = max(access.nbytes, 4)
        return len({address // unit for address in addresses}) // len({a % BANKS // unit for a in addresses})

    @property
    def shifts(self) -> dict[int, int]:
        """The same as masks: each `address >> shift & mask` is flipped."""
        masks: dict[int, int] = {}
        for bit, flip in self.flips:
            for bank in (CELL, 2 * CELL, 4 * CELL):
                if flip & bank:
                    shift = bit.bit_length() - bank.bit_length()
                    masks[shift] = masks.get(shift, 0) | bank
        return masks


@functools.cache
def best_swizzle(accesses: tuple[Access, ...]) -> Swizzle:
    """A depth-first search for no conflicts, over the bits that lanes differ in; failing that, for the fewest."""
    used = functools.reduce(operator.or_, (step for access in accesses for step in access.steps), 0)
    bits = [1 << at for at in range(used.bit_length()) if used >> at & 1 and 1 << at >= BANKS]

    def search(flips: tuple[tuple[int, int], ...], allowed: int) -> Swizzle | None:
        rest = bits[len(flips) :]
        settled = (Access(tuple(s for s in a.steps if not rest or s < rest[0]), a.nbytes) for a in accesses)
        if any(Swizzle(flips).conflicts(access) > allowed for access in settled):
            return None
        if not rest:
            return Swizzle(flips)
        tries = (search((*flips, (rest[0], flip)), allowed) for flip in range(0, BANKS, CELL))
        return next(filter(None, tries), None)

    return next(filter(None, (search((), 1 << doublings) for doublings in range(6))))


@dataclass(frozen=True)
class Layout:
    """One operand's tile. A thread stages `units` patches of `rows` by `depth` elements."""

    tiling: Tiling
    target: GpuTarget
    operand: int

    @property
    def threads(self) -> int:
        return math.prod(self.tiling.waves) * self.target.wave

    @property
    def size(self) -> int:
        return self.tiling.tile[self.operand]

    @property
    def blocks(self) -> int:
        """In a wave's share."""
        return self.size // self.tiling.waves[self.operand] // BLOCK

    @functools.cached_property
    def patch(self) -> tuple[int, int]:
        direction, itemsize = self.tiling.box.directions[self.operand], self.tiling.instruction.operand.itemsize
        share = max(self.size * self.tiling.box.depth // self.threads, 1)
        if direction.contiguous:
            return 1, CELL // itemsize
        least = max(1, 4 // itemsize) * (2 if self.tiling.box.phases > 1 and self._has_short_side else 1)
        rows = min(direction.width, max(1, share // least))
        return rows, min(CELL // itemsize, max(least, share // rows))

    @property
    def _has_short_side(self) -> bool:
        return self.tiling.box.sides[-1][0].extent.hi <= 4 and self.tiling.instruction.operand.itemsize <= 2

    @property
    def patches(self) -> int:
        return self.size * self.tiling.box.depth // math.prod(self.patch)

    @property
    def units(self) -> int:
        return max(1, self.patches // self.threads)

    def staged(self, unit: Index) -> tuple[Index, Index]:
        """The first row and k of a patch. Patches are numbered across threads first."""
        (rows, depth), itemsize = self.patch, self.tiling.instruction.operand.itemsize
        across, along = self.size // rows, self.tiling.box.depth // depth
        if self.tiling.box.directions[self.operand].contiguous:
            lead = 1
        else:  # short writes leave the banks of a cell to lanes that differ in k
            lead = across if depth * itemsize == CELL else min(across, BANKS // CELL)
        unit %= across * along
        return (unit // (lead * along) * lead + unit % lead) * rows, unit // lead % along * depth

    @property
    def blocks_in_run(self) -> int:
        """The rows of so many blocks are interleaved, to give a lane the neighbours for a wide store."""
        is_near = self.operand == self.tiling.near
        return max(1, min(self.blocks, self.tiling.run // self.tiling.instruction.lanes.elements)) if is_near else 1

    def near_row(self, block: Index, group: Index, element: Index) -> Index:
        run, elements = self.blocks_in_run, self.tiling.instruction.lanes.elements
        return block // run * run * BLOCK + (group * run + block % run) * elements + element

    def reads(self, lane: Index, block: Index) -> list[Index]:
        """The byte addresses, within a wave's share, from which a lane feeds the instruction."""
        lanes = self.tiling.instruction.lanes
        if self.operand == self.tiling.near:
            cells = [(self.near_row(block, group, element), cell) for group, element, cell in lanes.near(lane)]
        else:
            cells = [(block * BLOCK + row, cell) for row, cell in lanes.far(lane)]
        return [row * self.tiling.row_bytes + cell * CELL for row, cell in cells]

    @functools.cached_property
    def accesses(self) -> tuple[Access, ...]:
        itemsize, lane = self.tiling.instruction.operand.itemsize, Var("lane", self.target.wave)
        row, k = self.staged(lane.index)
        write, read = row * self.tiling.row_bytes + k * itemsize, self.reads(lane.index, Index.of(0))[0]

        def access(address: Index, lanes: Sequence[int], nbytes: int) -> Access:
            return Access(tuple(address.substitute({lane: Index.of(each)}).const for each in lanes), nbytes)

        nbytes = self.patch[1] * itemsize
        together = [1 << bit for bit in range(5) if nbytes << bit < BANKS]
        found = [access(write, together, nbytes), access(read, (1, 2, 4), CELL)]
        if self.target.vendor == "amd":  # its 16-byte reads pair lanes 0 to 3 with lanes 20 to 23
            found.append(access(read, (1, 2, 20), CELL))
        return tuple(found)

    @property
    def swizzle(self) -> Swizzle:
        return best_swizzle(self.accesses)
