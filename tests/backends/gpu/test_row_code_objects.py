"""What the real compilers make of the row kernels."""

import itertools

import pytest

from benchmarks.row_cases import OPERATIONS
from benchmarks.row_code_objects import ARCHITECTURES, SHAPES, built, faults
from dnnjit.toolchain import code_objects
from tests.sweeps import sampled
from tests.toolchain.toolchains import needs_hiprtc, needs_nvrtc

QUICK = [("softmax", SHAPES[2], "gfx942"), ("layer norm backward", SHAPES[3], "gfx1201")]


def code_of(g):
    return code_objects.read(g.kernels[0].binary, g.kernels[0].name)


@needs_hiprtc
@pytest.mark.parametrize(
    ("name", "shape", "architecture"), sampled(itertools.product(OPERATIONS, SHAPES, ARCHITECTURES), QUICK), ids=str
)
def test_wide_accesses_and_no_spills(name, shape, architecture):
    g = built(name, shape, architecture)
    assert not faults(name, g, code_of(g))


@needs_hiprtc
def test_a_long_row_of_odd_length_is_wide_but_for_its_ends():
    g = built("softmax", (512, 50257), "gfx1100")
    code = code_of(g)
    assert code.whole.global_loads[16] > code.whole.global_loads[2] and 16 in code.whole.global_stores
    assert "narrow loads" in faults("softmax", g, code)


@needs_nvrtc
@pytest.mark.slow
@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("name", OPERATIONS)
def test_nvidia_needs_no_local_memory(name, shape):
    assert not code_of(built(name, shape, "sm_90")).scratch_bytes
