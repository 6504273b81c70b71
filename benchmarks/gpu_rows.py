"""The row operations for `benchmarks.gpu`, against PyTorch's own kernels and torch.compile's."""

import functools
import math
from dataclasses import dataclass

import torch

import dnnjit
from benchmarks.row_cases import OPERATIONS


@dataclass(frozen=True)
class Rows:
    operation: str
    shape: tuple
    dtype: torch.dtype = torch.bfloat16

    set, flop = "rows", 0

    @property
    def name(self):
        return f"{self.operation} {list(self.shape)}"

    def graph(self, g):
        return OPERATIONS[self.operation].fill(g, *self.shape)


def problems(is_small):
    if is_small:
        return [Rows(name, (9, 40), torch.float32) for name in ("softmax", "layer norm backward")]
    vocabulary = Rows("log-softmax", (2048, 50257))
    return [*(Rows(name, shape) for shape in ((8192, 4096), (65536, 768)) for name in OPERATIONS), vocabulary]


class Prepared:
    """A problem built for a device, with enough sets of data to fill `footprint` bytes and so defeat the caches."""

    def __init__(self, problem, handle, place, footprint):
        self.problem, self._operation = problem, OPERATIONS[problem.operation]
        g, generator = dnnjit.Graph(io_data_type=problem.dtype, handle=handle), torch.Generator(place).manual_seed(0)
        inputs, outputs = problem.graph(g)
        g.build()

        def empty(tensor):
            dtype = torch.float32 if tensor.get_data_type() is dnnjit.data_type.FLOAT else problem.dtype
            return torch.empty(tensor.get_dim(), dtype=dtype, device=place)

        first = {x: empty(x).uniform_(-2, 2, generator=generator) for x in inputs}
        first |= {y: empty(y).fill_(math.nan) for y in outputs}
        self.nbytes = sum(each.nbytes for each in first.values())
        copies = min(40, footprint // self.nbytes)
        self.packs = [first, *({tensor: each.clone() for tensor, each in first.items()} for _ in range(copies))]
        self.inputs, self.results = [[pack[x] for x in inputs] for pack in self.packs], [first[y] for y in outputs]
        self.run, self.schedules = g.execute, [kernel.schedule for kernel in g.kernels]

    def verify(self):
        """What is wrong, if anything. The judge is PyTorch in float32.

        An element may be off by its own type's rounding, and by 2^-14 of the largest for the two orders of summation.
        """
        self.run(self.packs[0])
        wrong, judged = 0, self._operation.run_eager(torch, *(x.float() for x in self.inputs[0]))
        for result, expected in zip(self.results, judged, strict=True):
            allowed = torch.finfo(result.dtype).eps * expected.abs() + 2**-14 * expected.abs().max()
            wrong += int((~((result - expected).abs() <= allowed)).sum())
        return f"{wrong} elements differ from PyTorch's in float32" if wrong else None

    def peers(self, may_compile):
        peers = {"eager": functools.partial(self._operation.run_eager, torch)}
        if may_compile:
            torch.compiler.reset()
            peers["torch.compile"] = torch.compile(peers["eager"], dynamic=False)
        return peers
