"""The ports of attention's three operations, which all begin with the same inputs."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from dnnjit._spec import GraphSpec, NodeSpec
from dnnjit.operations.entry import OPERATIONS

# A score function is ordinary nodes: from sdpa_scores' result, which is raw_score, to the tensor that is score.
_INPUTS = (
    "q k v scale:float32 bias? mask?:bool seq_len_q?:int32 seq_len_kv?:int32 seed?:int64 offset?:int64 dropout_mask?"
    " dropout_scale?:float32 page_table_k?:int32 page_table_v?:int32 block_mask?:uint8 sink_token?:float32"
    " raw_score?:float32 score?:float32"
)
SCORES = f"{_INPUTS} -> scores:float32"
FORWARD = f"{_INPUTS} -> o stats?:float32 max?:float32 sum_exp?:float32 rng_dump?:float32"
# One such node gives dscore. The score function's own gradient makes raw_dscore of it, which a second one takes.
BACKWARD = (
    f"{_INPUTS} o do stats:float32 dstats?:float32 raw_dscore?:float32"
    " -> dq? dk? dv? dbias? dsink_token?:float32 rng_dump?:float32 dscore?:float32"
)
PACKED = ("scores", "stats", "max", "sum_exp", "rng_dump", "dbias", "dsink_token", "dscore")
RAGGED = dict.fromkeys(("q", "o", "do", "dq", "stats", "dstats", "max", "sum_exp"), "seq_len_q")
RAGGED |= dict.fromkeys(("k", "v", "dk", "dv", "page_table_k", "page_table_v"), "seq_len_kv")


class RaggedTensor(NamedTuple):
    """The tensors are positions."""

    port: str
    tensor: int
    offsets: int
    lengths: int
    tokens_a_row: int  # 1, but for a page table

    def rows(self, lengths: Any) -> Any:
        return -(-lengths // self.tokens_a_row)


def ragged_tensors(spec: GraphSpec, node: NodeSpec) -> Iterator[RaggedTensor]:
    ports = OPERATIONS[node.op].by_name(node.inputs, node.outputs)
    for name, lengths in OPERATIONS[node.op].ragged_ports.items():
        if (at := ports.get(name)) is not None and (offsets := spec.tensors[at].ragged_offset) is not None:
            page = spec.tensors[ports[name[-1]]].dims[2] if name.startswith("page_table") else 1
            yield RaggedTensor(name, at, offsets, ports[lengths], page)


class Ports:
    """Whatever stands at each port, as an attribute. A port that the operation lacks is None."""

    def __init__(self, op: str, inputs: Sequence[Any], outputs: Sequence[Any] = ()) -> None:
        vars(self).update(OPERATIONS[op].by_name(inputs, outputs))

    def __getattr__(self, name: str) -> Any:
        return None
