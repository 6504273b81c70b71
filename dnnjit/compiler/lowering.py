"""From a frozen graph to fused kernels."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import fields, replace

from dnnjit._dtypes import DataType
from dnnjit._spec import GraphSpec, Role
from dnnjit.compiler import packing
from dnnjit.compiler.fusion import Fused, fuse
from dnnjit.ir.anchors import Define, Stage
from dnnjit.ir.index import Index
from dnnjit.ir.value import Ragged, Value
from dnnjit.operations import OPERATIONS
from dnnjit.operations.attention.ports import ragged_tensors
from dnnjit.operations.lowering import Lowering


def fused_kernels(spec: GraphSpec, values: Sequence[Value], *, is_gpu: bool) -> list[Fused]:
    given = _ragged(spec, _narrowed(spec, values))
    packed = {at: x for at, x in enumerate(given) if x.dtype.is_packed and x.role in (Role.INPUT, Role.OUTPUT)}
    values = [packing.as_virtual(x) if at in packed else x for at, x in enumerate(given)]
    program: list[Define | Stage] = []
    for at, node in enumerate(spec.nodes):
        program += [packing.unpacking(at, packed.pop(x), values[x]) for x in node.inputs if x in packed]
        OPERATIONS[node.op].lower(Lowering(spec, at, values, program))
        program += [packing.packing(at, values[x], packed.pop(x)) for x in node.outputs if x in packed]
    return fuse(program, launches_are_cheap=not is_gpu)


def _ragged(spec: GraphSpec, values: list[Value]) -> list[Value]:
    for node in spec.nodes if spec.ragged else ():
        for port, at, starts, lengths, page in ragged_tensors(spec, node):
            own = {field.name: getattr(values[at], field.name) for field in fields(Value)}
            longest = Index.of(node.attrs["max_seq_len_kv"]) if port.startswith("page") else values[at].dims[2]
            values[at] = Ragged(
                **own, starts=values[starts], lengths=values[lengths], longest=longest, tokens_a_row=page
            )
    return values


def _narrowed(spec: GraphSpec, given: Sequence[Value]) -> list[Value]:
    """Round early a virtual float32 whose readers only pick elements and round them. It halves the bytes stored."""
    values = list(given)
    wanted: defaultdict[int | None, set[DataType]] = defaultdict(set)
    for node in reversed(spec.nodes):
        results = [at for at in node.outputs if at is not None]
        picks = OPERATIONS[node.op].only_picks(node.attrs)
        # From anything wider than float32, one rounding would differ from two.
        held = {values[at].dtype for at in node.inputs if at is not None} if picks else set()
        is_float = node.compute is DataType.FLOAT and all(x.is_float and DataType.FLOAT.holds(x) for x in held)
        for at in results:
            value, (dtype, *others) = values[at], wanted[at] or [DataType.FLOAT]
            is_spare = value.role is Role.VIRTUAL and value.dtype is DataType.FLOAT
            if is_float and is_spare and not others and dtype.is_narrow_float:
                values[at] = replace(value, dtype=dtype)
        for source in node.inputs:
            wanted[source].add(values[results[0]].dtype if picks and is_float else DataType.FLOAT)
    return values
