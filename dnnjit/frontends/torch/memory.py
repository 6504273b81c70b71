"""Host memory that one training step hands on to the next.

malloc maps large blocks afresh, so each page of a new tensor would fault when it is first written.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence
from typing import Any

import torch

_LEAST_BYTES = 1 << 17


class Spare:
    """Allocates one of a graph's results, in the last one's memory if nothing refers to that any more."""

    def __init__(self) -> None:
        self._storage: Any = None
        self._idle: object = None

    def _state(self) -> object:
        storage = self._storage
        return torch._C._storage_Use_Count(storage._cdata), sys.getrefcount(storage), storage.data_ptr()

    def __call__(self, dims: Sequence[int], strides: Sequence[int], *, dtype: torch.dtype, device: Any) -> Any:
        """The strides are packed."""
        nbytes = math.prod(dims) * dtype.itemsize
        if nbytes < _LEAST_BYTES:
            return torch.empty_strided(dims, strides, dtype=dtype, device=device)
        # Sharing a storage with another process moves it, so the address tells of that too.
        if self._storage is None or self._storage.nbytes() != nbytes or self._state() != self._idle:
            self._storage = torch.UntypedStorage(nbytes, device=device)
            self._idle = self._state()
        return torch.empty(0, dtype=dtype, device=device).set_(self._storage, 0, dims, strides)
