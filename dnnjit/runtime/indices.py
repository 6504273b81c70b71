"""The tensors in which kernels look indices up, and finding the index that made a kernel raise its flag."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dnnjit._spec import GraphSpec, NodeSpec
from dnnjit.operations import OPERATIONS
from dnnjit.operations.attention.ports import ragged_tensors
from dnnjit.operations.indexing.selections import indexed_axes

_INDEX_PORTS = ("seq_len_q", "seq_len_kv", "page_table_k", "page_table_v")
_GROUPED = "moe_grouped_matmul"


def _ports(node: NodeSpec) -> dict[str, int]:
    return {name: at for name, at in OPERATIONS[node.op].by_name(node.inputs, node.outputs).items() if at is not None}


def _looked_up(spec: GraphSpec) -> set[int]:
    """The positions of lengths, page tables and ragged offsets."""
    found = {at for node in spec.nodes for name, at in _ports(node).items() if name in _INDEX_PORTS}
    return found | {offsets for _, offsets in spec.ragged}


def only_looked_up(spec: GraphSpec) -> set[int]:
    """The tensors that are read an element at a time, and so need no more alignment than an element has."""
    return _looked_up(spec) - {at for x in spec.nodes for name, at in _ports(x).items() if name not in _INDEX_PORTS}


def suspicion(spec: GraphSpec, labels: Sequence[str]) -> str:
    """What can be said without the tensors' contents."""
    indexed = dict.fromkeys(labels[at] for node in spec.nodes for at, _ in indexed_axes(spec, node))
    causes = [f"an index in {' or '.join(list(indexed)[:8])}{' or another' * (len(indexed) > 8)}"] * bool(indexed)
    routed = [at for node in spec.nodes if node.op == _GROUPED for at in node.inputs[2:] if at is not None]
    causes += [f"a group's start or a token's index in {' or '.join(labels[at] for at in routed[:8])}"] * bool(routed)
    if names := " or ".join(labels[at] for at in sorted(_looked_up(spec))):
        causes.append(f"a length, page number or ragged offset in {names}")
    whose = "the graph's" if indexed or routed else "attention's"
    return f"{', or '.join(causes)} was out of range, so {whose} results are wrong"


class Inquiry(NamedTuple):
    """A call's indices, checked on the host by the kernels' rules."""

    spec: GraphSpec
    labels: Sequence[str]
    read: Callable[[int], NDArray[Any] | None]  # an input's contents if they can be had, and flat if it is ragged
    capacities: Mapping[int, int]

    def first_problem(self) -> str | None:
        """Each check trusts those before it. Alignment is last, since kernels with run-time sizes may ask for less."""
        checks = (self._indices, self._routes, self._lengths, self._starts, self._pages, self._alignments)
        return next((problem for check in checks for node in self.spec.nodes for problem in check(node)), None)

    def _numbers(self, position: int | None) -> list[int]:
        found = None if position is None else self.read(position)
        return [] if found is None else found.ravel().tolist()

    def _indices(self, node: NodeSpec) -> Iterator[str]:
        for at, size in indexed_axes(self.spec, node):
            least = -size * node.attrs["from_end"]
            if (found := self.read(at)) is not None:
                for place in np.argwhere((found < least) | (found >= size))[:1].tolist():
                    said = f"{self.labels[at]} has {found[tuple(place)]} at {place}"
                    yield f"{said}, which is out of range: {node.op} takes {least} to {size - 1} there"

    def _routes(self, node: NodeSpec) -> Iterator[str]:
        if node.op != _GROUPED:
            return
        ports, mode, top_k = _ports(node), node.attrs["mode"], node.attrs["top_k"]
        tokens, rows = (self.spec.tensors[ports[name]].dims[1] for name in ("token", "output"))
        starts, label = self._numbers(at := ports["first_token_offset"]), self.labels[at]
        for group, (before, start) in enumerate(itertools.pairwise([0, *starts])):
            if not before <= start <= rows:
                yield f"{label} has {start} for group {group}, but starts must not fall below {before} or pass {rows}"
        counts = {"GATHER": (tokens,), "SCATTER": (rows // max(top_k, 1), top_k)}.get(mode, ())
        for name, count in zip(("token_index", "token_ks"), counts):
            for row, found in enumerate(self._numbers(ports[name])):
                if not 0 <= found < count:
                    yield f"{self.labels[ports[name]]} has {found} for row {row}, which may have 0 to {count - 1}"

    def _lengths(self, node: NodeSpec) -> Iterator[str]:
        ports = _ports(node)
        for name, port, what in (("seq_len_q", "q", "queries"), ("seq_len_kv", "k", "keys")):
            for sample, length in enumerate(self._numbers(ports.get(name))):
                longest = (port == "k" and node.attrs["max_seq_len_kv"]) or self.spec.tensors[ports[port]].dims[2]
                if not 0 <= length <= longest:
                    label = self.labels[ports[name]]
                    yield f"{label} has {length} for sample {sample}, which may have 0 to {longest} {what}"

    def _samples(self, node: NodeSpec) -> Iterator[tuple[int, int, int, str]]:
        """For each sample that is not empty: its ragged tensor, its start, its rows, and how to speak of it."""
        for x in ragged_tensors(self.spec, node):
            for sample, (start, length) in enumerate(zip(self._numbers(x.offsets), self._numbers(x.lengths))):
                if length and x.tensor in self.capacities:
                    said = f"{self.labels[x.offsets]} starts sample {sample} of {self.labels[x.tensor]}"
                    yield x.tensor, start, x.rows(length), f"{said} at element {start}"

    def _starts(self, node: NodeSpec) -> Iterator[str]:
        for at, start, rows, said in self._samples(node):
            x, capacity = self.spec.tensors[at], self.capacities[at]
            span = 1 + sum((dim - 1) * step for dim, step in zip((x.dims[1], rows, x.dims[3]), x.strides[1:]))
            if not 0 <= start <= capacity - span:
                yield f"{said}, but the sample spans {span} elements and the tensor has {capacity}"

    def _alignments(self, node: NodeSpec) -> Iterator[str]:
        for at, start, _, said in self._samples(node):
            x = self.spec.tensors[at]
            steps = (stride for dim, stride in zip(x.dims[1:3], x.strides[1:3]) if dim > 1)
            if start % (unit := math.gcd(max(1, x.alignment // x.dtype.itemsize), x.dims[3], *steps)):
                yield f"{said}, which is no multiple of {unit}: offsets count elements, not tokens"

    def _pages(self, node: NodeSpec) -> Iterator[str]:
        ports = _ports(node)
        for paged in "kv":
            if (at := ports.get(f"page_table_{paged}")) is None or (table := self.read(at)) is None:
                continue
            own, (count, _, size, _) = self.spec.tensors[at], self.spec.tensors[ports[paged]].dims
            starts = self._numbers(own.ragged_offset)
            for sample, length in enumerate(self._numbers(ports["seq_len_kv"])):
                row = table[starts[sample] :: own.strides[2] or 1] if starts else table[sample].ravel()
                for place, page in enumerate(row[: -(-length // size)].tolist()):
                    if not 0 <= page < count:
                        yield (
                            f"{self.labels[at]} has {page} for page {place} of sample {sample}, "
                            f"but {self.labels[ports[paged]]} has the pages 0 to {count - 1}"
                        )
