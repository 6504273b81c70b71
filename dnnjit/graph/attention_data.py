"""Test data for those inputs of attention that cannot be just any numbers. Tensors are named by position."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from dnnjit._spec import GraphSpec, NodeSpec, Role, TensorSpec
from dnnjit.operations import OPERATIONS
from dnnjit.operations.attention.ports import RaggedTensor, ragged_tensors

_MOST_PADDING = 8  # tokens: enough to check the mask, and too few to change a timing


def _attentions(spec: GraphSpec) -> Iterator[tuple[NodeSpec, dict[str, int]]]:
    """Each with the tensors at its ports."""
    for node in spec.nodes:
        if node.op.startswith("sdpa"):
            ports = OPERATIONS[node.op].by_name(node.inputs, node.outputs)
            yield node, {name: at for name, at in ports.items() if at is not None}


def _ragged(spec: GraphSpec) -> Iterator[RaggedTensor]:
    return (x for node in spec.nodes for x in ragged_tensors(spec, node))


def _room(tensor: TensorSpec, lengths: Any) -> Any:
    """The elements from each sample's start to the next one's. Samples close up only where tokens are outermost."""
    _, heads, _, features = tensor.dims
    per_sample, per_head, per_token, per_feature = tensor.strides
    if per_token > (heads - 1) * per_head + (features - 1) * per_feature:
        return lengths * per_token
    return np.full(len(lengths), per_sample)


def drawn(spec: GraphSpec, given: Mapping[int, ArrayLike], rng: np.random.Generator) -> dict[int, ArrayLike]:
    found: dict[int, Any] = {}
    for node, ports in _attentions(spec):
        dims = {name: spec.tensors[at].dims for name, at in ports.items()}
        keys, own = node.attrs["max_seq_len_kv"] or dims["k"][2], dict[str, Any]()
        own["scale"] = rng.uniform(1, 3) / math.sqrt(dims["q"][3])
        own["seed"], own["offset"] = rng.integers(0, 2**31, 2)
        if "dropout_mask" in ports:
            own["dropout_mask"] = rng.integers(0, 4, dims["dropout_mask"], np.int8) > 0
        if node.op == "sdpa_backward":  # about right, for those who cannot wait for the forward pass
            own["stats"] = math.log(keys) + rng.random(dims["stats"])
        for name, longest in (("seq_len_q", dims["q"][2]), ("seq_len_kv", keys)):
            if name in ports:
                lengths = longest - rng.integers(0, min(_MOST_PADDING, longest // 2), dims[name], endpoint=True)
                found[ports[name]] = np.minimum(found.get(ports[name], longest), lengths)
        for side in "kv":
            if (name := f"page_table_{side}") in ports:
                pages = np.resize(rng.permutation(dims[side][0]), dims[name])
                found[ports[name]] = found.get(ports[name], pages) % dims[side][0]
        found |= {ports[name]: value for name, value in own.items() if name in ports}
    rooms: dict[int, Any] = {}
    for x in _ragged(spec):
        room = _room(spec.tensors[x.tensor], x.rows(_flat(spec, {**found, **given}, x.lengths)))
        rooms[x.offsets] = np.maximum(rooms.get(x.offsets, 0), room)
    return found | {at: np.cumsum([0, *room]).reshape(spec.tensors[at].dims) for at, room in rooms.items()}


def _flat(spec: GraphSpec, values: Mapping[int, ArrayLike], at: int) -> Any:
    return np.broadcast_to(values[at], spec.tensors[at].dims).ravel().astype(np.int64)


def samples(spec: GraphSpec, values: Mapping[int, ArrayLike]) -> dict[int, list[tuple[int, int]]]:
    """For each ragged tensor, where each sample starts and its length."""
    return {
        x.tensor: list(zip(_flat(spec, values, x.offsets).tolist(), x.rows(_flat(spec, values, x.lengths)).tolist()))
        for x in _ragged(spec)
    }


def padding(spec: GraphSpec, output: int) -> float:
    """What a row past its sample's end would hold."""
    return -math.inf if any(output in (ports.get("stats"), ports.get("max")) for _, ports in _attentions(spec)) else 0


def forward_passes(spec: GraphSpec, is_open: Collection[int]) -> Iterator[GraphSpec]:
    """Graphs whose outputs are the o and stats that this one takes as inputs, where their values are open."""
    waiting, forward = {at for at in is_open if spec.tensors[at].role is Role.INPUT}, OPERATIONS["sdpa"]
    for node, ports in _attentions(spec):
        results = tuple(ports.get(port.name) if ports.get(port.name) in waiting else None for port in forward.outputs)
        if node.op != "sdpa_backward" or results[:2] == (None, None):
            continue
        waiting.difference_update(results)
        nodes = [replace(node, op="sdpa", inputs=node.inputs[: len(forward.inputs)], outputs=results)]
        for earlier in reversed(spec.nodes):
            if any(at is not None and at in later.inputs for later in nodes for at in earlier.outputs):
                nodes.insert(0, earlier)
        roles = [Role.VIRTUAL if x.role is Role.OUTPUT else x.role for x in spec.tensors]
        tensors = (replace(x, role=Role.OUTPUT if at in results else roles[at]) for at, x in enumerate(spec.tensors))
        yield GraphSpec(tuple(tensors), tuple(nodes))
