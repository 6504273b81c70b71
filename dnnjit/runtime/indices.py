"""The tensors in which kernels look indices up, and finding the index that made a kernel raise its flag."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from numpy.typing import NDArray

from dnnjit._spec import GraphSpec, NodeSpec, Role
from dnnjit.operations import OPERATIONS

_SIDES = {"seq_len_q": "queries", "seq_len_kv": "keys"}
_TABLES = {"page_table_k": "k", "page_table_v": "v"}


def _ports(node: NodeSpec) -> dict[str, int]:
    return {name: at for name, at in OPERATIONS[node.op].by_name(node.inputs, node.outputs).items() if at is not None}


def looked_up(spec: GraphSpec) -> set[int]:
    """The positions of lengths, page tables and ragged offsets."""
    found = {at for node in spec.nodes for name, at in _ports(node).items() if name in _SIDES or name in _TABLES}
    return found | {offsets for _, offsets in spec.ragged}


def only_looked_up(spec: GraphSpec) -> set[int]:
    """Those of them that are read an element at a time, and so need no more alignment than an element has."""
    ports = (port for node in spec.nodes for port in _ports(node).items())
    return looked_up(spec) - {at for name, at in ports if name not in _SIDES and name not in _TABLES}


def suspicion(spec: GraphSpec, labels: Sequence[str]) -> str:
    """What can be said without the tensors' contents."""
    names = " or ".join(labels[at] for at in sorted(looked_up(spec)))
    return f"a length, page number or ragged offset in {names} was out of range, so attention's results are wrong"


def problems(
    spec: GraphSpec, labels: Sequence[str], read: Callable[[int], NDArray[Any] | None], capacities: Mapping[int, int]
) -> Iterator[str]:
    """The bad elements. `read` gives an input's contents, if they can be had."""
    misaligned = []
    for node in spec.nodes:
        ports, lengths = _ports(node), {}
        for name, side in _SIDES.items():
            if name not in ports or spec.tensors[ports[name]].role is not Role.INPUT:
                continue
            if (found := read(ports[name])) is None:
                continue
            longest = spec.tensors[ports["q" if side == "queries" else "k"]].dims[2]
            longest = (side == "keys" and node.attrs["max_seq_len_kv"]) or longest
            lengths[name] = found.ravel().tolist()
            for sample, length in enumerate(lengths[name]):
                if not 0 <= length <= longest:
                    yield f"{labels[ports[name]]} gives sample {sample} {length} {side}, where 0 to {longest} fit"

        for name, paged in _TABLES.items():
            if name in ports and "seq_len_kv" in lengths and (table := read(ports[name])) is not None:
                count, _, size, _ = spec.tensors[ports[paged]].dims
                for sample, length in enumerate(lengths["seq_len_kv"]):
                    for place, page in enumerate(table[sample].ravel()[: -(-length // size)].tolist()):
                        if not 0 <= page < count:
                            yield (
                                f"{labels[ports[name]]} has the page number {page} at place {place} of sample "
                                f"{sample}, but {labels[ports[paged]]} has the pages 0 to {count - 1}"
                            )

        for name, own in OPERATIONS[node.op].ragged_ports.items():
            if (at := ports.get(name)) not in capacities or at is None or own not in lengths:
                continue
            x = spec.tensors[at]
            if x.ragged_offset is None or (starts := read(x.ragged_offset)) is None:
                continue
            steps = (stride for dim, stride in zip(x.dims[1:3], x.strides[1:3]) if dim > 1)
            unit = math.gcd(max(1, x.alignment // x.dtype.itemsize), x.dims[3], *steps)
            for sample, (start, length) in enumerate(zip(starts.ravel().tolist(), lengths[own])):
                span = 1 + sum((dim - 1) * step for dim, step in zip((x.dims[1], length, x.dims[3]), x.strides[1:]))
                said = f"{labels[x.ragged_offset]} starts sample {sample} of {labels[at]} at element {start}"
                if length and not 0 <= start <= capacities[at] - span:
                    yield f"{said}, but its {length} tokens span {span} elements, and there are {capacities[at]}"
                elif length and start % unit:
                    misaligned.append(f"{said}, which is no multiple of {unit}: offsets count elements, not tokens")
    yield from misaligned  # last, since a kernel with run-time sizes may ask for less
