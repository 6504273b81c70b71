"""The main loop for matrix cores that one large wave keeps busy. `interleaved_pipeline` in tiles.j2 spells it.

A step's fragments are all in registers, so one tile in LDS is enough. Its matrix instructions, or *turns*, come in
two halves: the `early` fragments with each of the `inner` ones, and then the `late` fragments with each. Between them
lie, in this order and with a barrier after the first two:

1. reads of this step's late fragments, which are the last from this tile;
2. writes of the next step's tile, each followed by a load for the step after that into the registers that it frees;
3. reads of the next step's early and inner fragments, each after the last turn that needs the old one.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from dnnjit.backends.gpu.products.tilings import Tiling
from dnnjit.backends.gpu.scope import Scope
from dnnjit.backends.gpu.tiles import LdsTile
from dnnjit.ir.index import ZERO, Index, Var


@dataclass(frozen=True)
class Fragments:
    """Some of a tile's, for every slice of a step."""

    name: str
    count: int
    read: Scope  # the body of a function of `at`, which counts slices and then fragments
    sums: str = ""  # the array that their products go to
    first: int = 0  # and their place in it


class Interleaving:
    def __init__(self, tiling: Tiling, lds: Sequence[LdsTile], setup: Scope, waves: Sequence[Index], lane: Index):
        source, self.slices = setup.source, tiling.slices
        self.reads, self.takes_scales = tiling.instruction.lanes.reads, tiling.instruction.takes_scales
        longer = max(range(2), key=lambda at: lds[at].reader.count)
        self.outer = outer = 1 if len(lds) > 2 else longer if tiling.paired is None else tiling.paired
        first_k = ZERO if tiling.paired is None else waves[outer] % 2 * (self.slices * tiling.instruction.depth)

        def fragments(name: str, tile: LdsTile, wave: Index, count: int, sums: str = "", first: int = 0) -> Fragments:
            at = Var("at", count * self.slices)
            source.counters.add(at)
            fragment, k = at.index // self.slices, at.index % self.slices
            read, depth = Scope(source, at), tiling.instruction.depth
            packets = tile.packets(read, setup, wave * tile.reader.rows, lane, k * depth, fragment + first, first_k)
            read.lines += [f"{name}{read.subscripts([fragment, k])}[{n}] = {text};" for n, text in enumerate(packets)]
            return Fragments(name, count, read, sums, first)

        count, wave = lds[outer].reader.count, waves[outer]
        self.inner = fragments("inner", lds[1 - outer], waves[1 - outer], lds[1 - outer].reader.count)
        self.early = fragments("early", lds[outer], wave, count if len(lds) > 2 or first_k != 0 else count // 2, "sums")
        if len(lds) > 2:
            self.late = fragments("late", lds[2], wave, count, "twin_sums")
        elif tiling.paired is not None:
            self.late = fragments("late", lds[outer], wave // 2 * 2 + (wave + 1) % 2, count, "partner_sums")
        else:
            self.late = fragments("late", lds[outer], wave, count - count // 2, "sums", count // 2)

        self.early_turns = self.inner.count * self.slices * self.early.count
        self.turns = self.early_turns + self.inner.count * self.slices * self.late.count
        # A barrier comes a little after the accesses that it waits for, so that they are done.
        self.gap = max(1, self.turns // 24) * (self.turns >= 8)
        self.first_write = min(self.early_turns, max(self.turns // 6, 1 + self.gap))
        self.first_read = max(self.early_turns, self.turns - max(1, self.turns // 4))
        # The copies share the turns between the barriers by their patches.
        span = self.first_read - self.first_write
        ends = [0, *itertools.accumulate(max(1, tile.patches // tile.threads) for tile in lds)]
        self.turns_of_copies = list(itertools.pairwise(self.first_write + span * end // ends[-1] for end in ends))
