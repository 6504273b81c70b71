"""Faults planted in dnnjit's own convolution kernel, which the simulator must catch."""

import re

import pytest

import dnnjit
from dnnjit.runtime.devices.sim import SimDevice
from dnnjit.runtime.handle import Handle
from tests.support import HALF, check, output, tensor


class Saboteur:
    """A simulator's compiler that edits each source first."""

    def __init__(self, compiler, pattern, replacement):
        self.compiler, self.pattern, self.replacement = compiler, pattern, replacement
        self.identity, self.options = f"{compiler.identity} {pattern} {replacement}", compiler.options

    def compile(self, source):
        return self.compiler.compile(re.sub(self.pattern, self.replacement, source, flags=re.DOTALL))


def convolve(architecture, pattern, replacement):
    device = SimDevice(architecture)
    device.compiler = Saboteur(device.compiler, pattern, replacement)
    g = dnnjit.Graph(io_data_type=HALF, handle=Handle(device))
    output(g.conv_fprop(tensor(g, [1, 32, 6, 6], "last"), tensor(g, [32, 32, 3, 3], "last"), padding=1))
    check(g)


@pytest.mark.parametrize("architecture", ["gfx942", "sm_90"])
@pytest.mark.parametrize(
    ("pattern", "replacement", "fault"),
    [
        (r"(__syncthreads|lds_barrier)\(\);", ";", "LDS race"),
        (r"(__global__.*?\) \{)", r"\1 a += 8;", "out of bounds: a read"),
        (r"(__global__.*?\) \{)", r"\1 output -= 8;", "(out of bounds|read-only memory): a write"),
    ],
    ids=["barrier", "read", "write"],
)
def test_a_planted_fault_is_caught(architecture, pattern, replacement, fault):
    with pytest.raises(dnnjit.DeviceError, match=fault):
        convolve(architecture, pattern, replacement)


def test_the_kernel_is_right_without_one():
    convolve("gfx942", "matches nothing", "")
