"""Workspaces for callers who bring none."""

from __future__ import annotations

import os
import threading
import weakref

from dnnjit.runtime.arrays import HOST
from dnnjit.runtime.devices.base import Device, Memory


class Arena:
    """A workspace. Whoever holds the lock may queue work that uses it."""

    def __init__(self, memory: Memory, nbytes: int) -> None:
        self.nbytes, self._memory = nbytes, memory
        self.address, self.lock = self._memory.address, threading.Lock()


_largest: weakref.WeakValueDictionary[tuple[Device, int], Arena] = weakref.WeakValueDictionary()
os.register_at_fork(after_in_child=_largest.clear)


class Arenas:
    """One plan's workspaces: one for each stream of a GPU, or for each thread on the host.

    Plans on one stream run in turn, so they share. A plan keeps what it has used: a captured graph may point there.
    """

    def __init__(self, device: Device, nbytes: int, is_shared: bool = True) -> None:
        self._device, self._nbytes, self._is_shared = device, nbytes, is_shared
        self._by_thread = threading.local() if device.dlpack == HOST else None
        self._by_stream: dict[int, Arena] = {}

    def get(self, stream: int) -> Arena:
        if self._by_thread is None:
            return self._by_stream.get(stream) or self._by_stream.setdefault(stream, self._shared(stream, stream))
        held = vars(self._by_thread)
        arena: Arena = held.get("arena") or held.setdefault("arena", self._shared(threading.get_ident(), stream))
        return arena

    def _shared(self, lane: int, stream: int) -> Arena:
        if not self._is_shared:
            return Arena(self._device.allocate_for(self._nbytes, stream), self._nbytes)
        arena = _largest.get((self._device, lane))
        if arena is None or arena.nbytes < self._nbytes:
            # Growing by half bounds the total that plans of rising sizes keep.
            nbytes = max(self._nbytes, min(arena.nbytes * 3 // 2, self._nbytes + 2**26) if arena else 0)
            arena = _largest[self._device, lane] = Arena(self._device.allocate_for(nbytes, stream), nbytes)
        return arena
