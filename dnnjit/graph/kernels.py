"""A built plan's launches, as `Graph.kernels` shows them."""

from collections.abc import Sequence
from dataclasses import dataclass

from dnnjit.compiler.recipe import Argument
from dnnjit.runtime.plan import Plan


@dataclass(frozen=True)
class KernelArgument:
    kind: str  # "tensor", "workspace", "value" (a pass-by-value tensor), "number", "flag", "capacity" or "seed"
    dtype: str  # NumPy's name for the number's type, or for the elements'
    tensor: str | None = None
    uid: int | None = None
    offset: int | None = None  # into the workspace
    nbytes: int | None = None
    is_written: bool = False
    number: int | None = None


@dataclass(frozen=True, repr=False)
class Kernel:
    """One launch of a built graph. On `cpu` its grid counts tasks."""

    name: str
    source: str
    binary: bytes
    grid: tuple[int, int, int]  # in blocks
    block: tuple[int, int, int]
    scratch: int  # bytes of dynamic shared memory, or of a CPU thread's own
    purpose: str  # "main", "prepare" (weights) or "finish" (a split reduction)
    schedule: str
    notes: frozenset[str]
    nodes: tuple[str, ...]
    reason: str
    arguments: tuple[KernelArgument, ...]

    def __repr__(self) -> str:
        return f"<kernel {self.name}, grid {self.grid}, block {self.block}>"


def kernels_of(plan: Plan, names: Sequence[str], uids: Sequence[int], node_names: Sequence[str]) -> list[Kernel]:
    assert plan.binaries is not None

    def described(x: Argument) -> KernelArgument:
        if x.kind == "number":
            return KernelArgument(x.kind, x.dtype, number=plan.number(x))
        if x.kind == "workspace":
            return KernelArgument(x.kind, x.dtype, None, None, plan.offsets[x.of], plan.temporaries[x.of], x.is_written)
        if x.kind == "flag":
            return KernelArgument(x.kind, x.dtype, nbytes=4, is_written=True)
        if x.kind == "seed":
            return KernelArgument(x.kind, x.dtype)
        if x.kind == "capacity":
            return KernelArgument(x.kind, x.dtype, names[x.of], uids[x.of])
        return KernelArgument(x.kind, x.dtype, names[x.of], uids[x.of], None, plan.tensors[x.of].nbytes, x.is_written)

    return [
        Kernel(
            step.name,
            plan.recipe.sources[step.source],
            plan.binaries[step.source],
            plan.grid(step),
            (step.block[0], step.block[1], step.block[2]),
            step.scratch,
            step.purpose,
            step.schedule,
            frozenset(step.notes),
            tuple(node_names[at] for at in plan.recipe.groups[step.group].nodes),
            plan.recipe.groups[step.group].reason,
            tuple(map(described, step.arguments)),
        )
        for step in plan.steps
    ]
