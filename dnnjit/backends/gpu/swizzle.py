"""Permuting the packets of a tile in LDS so that no two lanes want one bank at once."""

from __future__ import annotations

import functools
import operator
from dataclasses import dataclass, replace

from dnnjit.backends.gpu.instructions import PACKET

BANKS = 128  # bytes that LDS serves in a clock, unless an access says otherwise


@dataclass(frozen=True)
class Access:
    """Lanes that LDS serves together. Their addresses are all the exclusive-ors of some of `steps`."""

    steps: tuple[int, ...]
    nbytes: int
    banks: int = BANKS


@dataclass(frozen=True)
class Swizzle:
    """For each bit of an address, the bits of its bank that it flips. Packets stay whole."""

    flips: tuple[tuple[int, int], ...]
    span: int = BANKS  # bytes, within which packets move

    def __call__(self, address: int) -> int:
        return functools.reduce(operator.xor, (flip for bit, flip in self.flips if address & bit), address)

    def conflicts(self, access: Access) -> int:
        """The clocks that an access takes; 1 is free of conflicts."""
        addresses = {0}
        for step in map(self, access.steps):
            addresses |= {address ^ step for address in addresses}
        unit = max(access.nbytes, 4)
        return len({address // unit for address in addresses}) // len({a % access.banks // unit for a in addresses})

    @property
    def shifts(self) -> dict[int, int]:
        """The same as masks: each `address >> shift & mask` is flipped."""
        masks: dict[int, int] = {}
        for bit, flip in self.flips:
            for bank in (PACKET, 2 * PACKET, 4 * PACKET, 8 * PACKET):
                if flip & bank:
                    shift = bit.bit_length() - bank.bit_length()
                    masks[shift] = masks.get(shift, 0) | bank
        return masks


@functools.cache
def best_swizzle(accesses: tuple[Access, ...], span: int = BANKS) -> Swizzle:
    """A depth-first search for no conflicts, over the bits that lanes differ in; failing that, for the fewest."""
    used = functools.reduce(operator.or_, (step for access in accesses for step in access.steps), 0)
    bits = [1 << at for at in range(used.bit_length()) if used >> at & 1 and 1 << at >= span]

    def search(flips: tuple[tuple[int, int], ...], allowed: int) -> Swizzle | None:
        rest = bits[len(flips) :]
        settled = (replace(a, steps=tuple(s for s in a.steps if not rest or s < rest[0])) for a in accesses)
        if any(Swizzle(flips).conflicts(access) > allowed for access in settled):
            return None
        if not rest:
            return Swizzle(flips, span)
        tries = (search((*flips, (rest[0], flip)), allowed) for flip in range(0, span, PACKET))
        return next(filter(None, tries), None)

    return next(filter(None, (search((), 1 << doublings) for doublings in range(6))))
