"""Short ways to make a graph and to check it against the reference."""

import functools
import os
from unittest import mock

import dnnjit
from dnnjit import data_type
from dnnjit.graph.verification import Trial
from dnnjit.ir import layouts

FLOAT, HALF, BFLOAT16 = data_type.FLOAT, data_type.HALF, data_type.BFLOAT16
FLOATS = (FLOAT, HALF, BFLOAT16)
LAYOUTS = ("first", "last")  # where the channels are


@functools.cache
def handle(device):
    """`cpu/avx2` is the processor held to that instruction set, and `cpu/avx2/5` also has 5 threads."""
    name, *settings = device.split("/")
    with mock.patch.dict(os.environ, zip(("DNNJIT_CPU_ISA", "DNNJIT_NUM_THREADS"), settings)):
        return dnnjit.create_handle(name)


def new_graph(device, dtype=FLOAT, **keywords):
    return dnnjit.Graph(io_data_type=dtype, handle=handle(device), **keywords)


def strides(dims, layout="first"):
    rank = len(dims)
    return layouts.packed(dims, [0, *range(2, rank), 1] if layout == "last" and rank > 2 else range(rank))


def tensor(g, dims, layout="first", dtype=None, **keywords):
    return g.tensor(dims, strides(dims, layout), dtype, **keywords)


def output(*tensors, dtype=None):
    """Make outputs of those tensors that are not None, and give the first."""
    for each in filter(None, tensors):
        each.set_output(True).set_data_type(dtype or each._declared.dtype)
    return tensors[0]


def judge(trial, may_be_inconclusive=False):
    """Only a test that makes its own assertions, or whose data leaves some results open, may accept "inconclusive"."""
    verdict = trial.check()
    assert verdict.ok or (may_be_inconclusive and verdict.is_inconclusive), str(verdict)


def check(g, may_be_inconclusive=False, **keywords):
    """Run on a Trial's data (seed=, integers=, given=), assert that every element is right, and give the Trial."""
    trial = Trial(g, **keywords)
    g.build()
    g.execute(trial.pack)
    try:
        judge(trial, may_be_inconclusive)
    except AssertionError as error:
        error.add_note(g.explain())
        raise
    return trial


def main_kernels(g):
    """The built kernels, without those that prepare weights or finish a split reduction."""
    return [kernel for kernel in g.kernels if kernel.purpose == "main"]
