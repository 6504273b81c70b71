"""What hiprtc makes of quantised and grouped products."""

import pytest

from benchmarks.quantised_code_objects import faults, graph
from tests.sweeps import sampled
from tests.toolchain.toolchains import needs_hiprtc

CASES = [("fp8 by 128", 4000, 8), ("int4 weights by 32", 1, 0), ("fp8 by row", 4096, 0), ("fp8 by row", 4000, 8)]


@needs_hiprtc
@pytest.mark.parametrize(("name", "rows", "experts"), sampled(CASES, CASES[:2]))
def test_the_loops_meet_their_targets(name, rows, experts):
    assert faults(graph("gfx942", name, rows, 4096, 11008, experts), "gfx942", name, rows) == []
