"""Listing the memory that a task will soon want, for its products to prefetch as they go."""

from __future__ import annotations

from collections.abc import Sequence

from dnnjit.backends.cpu.source import Source
from dnnjit.backends.cpu.sweeps import Domain
from dnnjit.ir import scalar
from dnnjit.ir.anchors import Store, extent
from dnnjit.ir.binding import Binding
from dnnjit.ir.index import MEMORY, Var

_CACHED_BYTES = 2**18  # a smaller tensor is likely to be near already


class Prefetching:
    def __init__(self, source: Source, may_look_up: bool) -> None:
        """Without `may_look_up`, no table is read ahead, since an entry that is never used need not be valid."""
        self._source, self._may_look_up = source, may_look_up
        self.spans = 0  # the most that are listed at once

    def add(self, name: str, domain: Domain, places: Sequence[scalar.Load | Store], shape: tuple[int, int]) -> None:
        """Add `want_NAME`, for up to `shape` of the domain's rows and columns. It lists the last first."""
        sides, lines = [("rows", domain.rows, shape[0]), ("cols", domain.cols, shape[1])], []
        for place in places:
            if place.value.nbytes.hint < _CACHED_BYTES or (MEMORY in place.offset.vars and not self._may_look_up):
                continue
            for (across, outer, count), (along, inner, _) in (sides, sides[::-1]):
                line, start = Var("line", extent(outer)), Var(f"{along}.begin", extent(inner))
                offset = place.offset
                for axes, var in ((domain.batch, Var("batch", extent(domain.batch))), (outer, line), (inner, start)):
                    offset = Binding(axes, var.index, True).apply(offset)
                if offset.stride(start) == 1 and line in offset.vars:
                    loop = f"for (i64 line = {across}.end - 1; line >= {across}.begin; --line)"
                    address = f"{self._source.name(place.value)} + {self._source.index(offset)}"
                    lines.append(f"{loop} wanted.add({address}, {along}.size());")
                    self.spans += count
                    break
        parameters = "const u64* arguments, i64 batch, Range rows, Range cols, Wanted& wanted"
        self._source.add_function(f"INLINE void want_{name}({parameters})", lines)
