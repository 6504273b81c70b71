"""Checking the tensors whose samples each have their own start and length."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from dnnjit._dtypes import DataType
from dnnjit._errors import GraphError
from dnnjit._spec import Role, TensorSpec
from dnnjit.graph.tensor import Node, Tensor
from dnnjit.operations import OPERATIONS


def check_ragged(nodes: Sequence[Node], ragged: Mapping[Tensor, Tensor], specs: Mapping[Tensor, TensorSpec]) -> None:
    """`ragged` gives each its offsets."""
    lengths: dict[Tensor, Tensor] = {}
    pages: dict[Tensor, int] = {}
    for node in nodes:
        operation = OPERATIONS[node.op]
        ports = operation.by_name(node.inputs, node.outputs)
        names = [(name, x) for name, x in ports.items() if x in ragged]
        for name, x in names or [("", x) for x in node.inputs if x and x in ragged]:
            if name not in operation.ragged_ports:
                raise GraphError(
                    f"node {node.name!r}: {x} is ragged, which only attention's tokens and page tables may be"
                )
            own = ports[operation.ragged_ports[name]]
            if own is None or specs[own].role is not Role.INPUT:
                raise GraphError(
                    f"node {node.name!r}: {x} is ragged, so it needs the padding mask, with lengths that are inputs"
                )
            if name in ("k", "v") and ports[f"page_table_{name}"]:
                raise GraphError(f"node {node.name!r}: {x} is paged, so it cannot be ragged, though its table can")
            if name.startswith("page_table") and pages.setdefault(x, size := specs[ports[name[-1]]].dims[2]) != size:
                raise GraphError(f"node {node.name!r}: {x} is ragged, and serves pages of {pages[x]} and {size} keys")
            if lengths.setdefault(x, own) is not own:
                raise GraphError(f"node {node.name!r}: {x} is ragged, and has the lengths {lengths[x]} and {own}")
    for x, offsets in ragged.items():
        spec, starts = specs[x], specs[offsets]
        if spec.role not in (Role.INPUT, Role.OUTPUT):
            raise GraphError(f"{x} is ragged, so it must be an input or an output")
        wanted = [spec.dims[0] + 1, *[1] * (len(starts.dims) - 1)]
        if specs[x].dtype.is_packed:
            raise GraphError(f"{x} is ragged, so it cannot be {specs[x].dtype.name}")
        is_integer = starts.dtype in (DataType.INT32, DataType.INT64)
        if starts.role is not Role.INPUT or not is_integer or list(starts.dims) != wanted:
            raise GraphError(
                f"the ragged offsets of {x} must be an INT32 or INT64 input {wanted}, "
                f"not {offsets}, {starts.dtype.name} {list(starts.dims)}"
            )
