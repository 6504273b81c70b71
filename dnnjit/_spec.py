"""A validated graph as frozen data: the input of both the compiler and the reference.

Every type, dimension and stride is resolved. Nodes are in topological order and name tensors by position.
An optional input or output that is absent is None. Each operation's entry names its ports.

A node's attributes are its method's arguments by the same names, except for these:

    pointwise       mode (a pointwise_mode's name), and where they apply lower_clip, upper_clip and slope (ReLU),
                    beta (swish, softplus), alpha (ELU), axis (GEN_INDEX). An absent one has its default.
    conv_*          pre_padding, post_padding, stride, dilation, and flip (true convolution)
    resample*       mode (a resample_mode's name), window, stride, pre_padding, post_padding, and only where true
                    pads_with_zeros (padding competes for the maximum), generate_index and last_nan_wins
    *norm*          axes, those that the statistics are taken over; absent for the inference batchnorms
    sdpa*           left and right (the band's bounds, or None), bottom_right, alibi, dropout (a probability), and
                    max_seq_len_kv (None unless keys or values are paged). The scale is always an input
    view            orders, the axes of x and those of y, each from the outermost in memory
    slice           start and step, for each axis
    *_dequantize    block_size, for each axis, and is_shift
    reinterpret     source and target, the names of the two types
    moe_*           mode (a moe_grouped_matmul_mode's name) and top_k

Operands broadcast as in NumPy, aligned at their last axis, but PReLU's weight runs along axis 1.
"""

from __future__ import annotations

import enum
import functools
import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from dnnjit._dtypes import DataType


class Role(enum.Enum):
    INPUT = "input"
    OUTPUT = "output"
    VIRTUAL = "virtual"
    BY_VALUE = "by_value"  # one number, given at each execution as a kernel argument
    CONSTANT = "constant"  # one number, known now


@dataclass(frozen=True)
class TensorSpec:
    role: Role
    dtype: DataType
    dims: tuple[int, ...]
    strides: tuple[int, ...]
    alignment: int = 16
    value: float | None = None  # of a constant
    ragged_offset: int | None = None  # the position of the tensor that says where each sample starts

    @functools.cached_property
    def span(self) -> int:
        """Elements from the first to the last, gaps included."""
        return 1 + sum((dim - 1) * stride for dim, stride in zip(self.dims, self.strides))

    @functools.cached_property
    def nbytes(self) -> int:
        return self.dtype.nbytes(self.span)

    @property
    def as_bound(self) -> TensorSpec:
        """What its array must be: for 4-bit elements, their bytes."""
        return replace(self, dtype=DataType.UINT8, dims=(self.nbytes,), strides=(1,)) if self.dtype.is_packed else self


@dataclass(frozen=True)
class NodeSpec:
    op: str
    inputs: tuple[int | None, ...]
    outputs: tuple[int | None, ...]
    attrs: Mapping[str, Any]
    compute: DataType  # FLOAT, DOUBLE, INT32 or INT64. Inputs are converted to it, and results from it.


@dataclass(frozen=True)
class GraphSpec:
    tensors: tuple[TensorSpec, ...]
    nodes: tuple[NodeSpec, ...]
    # The position of each tensor whose sizes have names, with a number for each name and None for each constant.
    named: tuple[tuple[int, tuple[int | None, ...]], ...] = ()

    @functools.cached_property
    def key(self) -> str:
        """The graph hash."""
        tensors = [(t.role.value, t.dtype.value, t.dims, t.strides, t.alignment, t.value) for t in self.tensors]
        nodes = [(n.op, n.inputs, n.outputs, sorted(n.attrs.items()), n.compute.value) for n in self.nodes]
        return hashlib.sha256(repr((tensors, nodes, *self.ragged, *self.named)).encode()).hexdigest()

    @property
    def ragged(self) -> list[tuple[int, int]]:
        """The position of each ragged tensor, with that of its offsets."""
        return [(at, x.ragged_offset) for at, x in enumerate(self.tensors) if x.ragged_offset is not None]
