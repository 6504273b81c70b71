"""From a frozen graph to fused kernels."""

from collections.abc import Sequence

from dnnjit._spec import GraphSpec
from dnnjit.fusion import Fused, fuse
from dnnjit.graph.operations import OPERATIONS
from dnnjit.graph.operations.base import Lowering
from dnnjit.ir.anchors import Define, Stage
from dnnjit.ir.value import Value


def fused_kernels(spec: GraphSpec, values: Sequence[Value], *, is_gpu: bool) -> list[Fused]:
    program: list[Define | Stage] = []
    for at, node in enumerate(spec.nodes):
        OPERATIONS[node.op].lower(Lowering(spec, at, values, program))
    return fuse(program, launches_are_cheap=not is_gpu)
