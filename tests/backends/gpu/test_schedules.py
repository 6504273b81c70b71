"""Properties of the schedules, with no compiler."""

import math
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.code_objects import LAYERS, Case, layer_graph
from benchmarks.layers import square
from dnnjit.backends import emit
from dnnjit.backends.choice import Choice
from dnnjit.backends.gpu.access import coalesce
from dnnjit.backends.gpu.products.ranking import ranked
from dnnjit.backends.gpu.swizzle import BANKS, Swizzle
from dnnjit.backends.gpu.targets import gpu_target
from dnnjit.compiler.families import Family, Variant
from dnnjit.compiler.lowering import fused_kernels
from dnnjit.ir import scalar
from dnnjit.ir.index import Index, Var
from dnnjit.ir.value import Value
from tests.support import HALF, LAYOUTS
from tests.sweeps import spread


def kernel_of(case):
    spec = layer_graph(case)._resolved().spec
    return fused_kernels(spec, Family(spec, False).values(Variant()), is_gpu=True)[0].kernel


@given(
    wanted=st.sets(st.integers(-9, 40), min_size=1),
    stride=st.sampled_from([1, 2, 4, 6, 8, 24]),
    count=st.integers(1000, 1008),
    alignment=st.sampled_from([2, 4, 16]),
    may_skip=st.booleans(),
)
def test_chunks_are_aligned_and_cover_each_element_once(wanted, stride, count, alignment, may_skip):
    value = Value(HALF, (Index.of(count),), (Index.of(1),), alignment=alignment)
    chunks = coalesce([scalar.load(value, Var("i", 9).index * stride + at) for at in wanted], may_skip)
    assert sorted(chunk.offset.const + at for chunk in chunks for at, _ in chunk.members) == sorted(wanted)
    for chunk in chunks:
        assert chunk.nbytes <= alignment
        assert chunk.offset.multiple_of % chunk.width == 0
        assert len(chunk.members) == chunk.width or (may_skip and count % chunk.width == 0)


def clocks(addresses, nbytes):
    """The most different words that any bank must serve."""
    words = {word for address in addresses for word in range(address // 4, (address + nbytes + 3) // 4)}
    return max(sum(word % (BANKS // 4) == bank for word in words) for bank in range(BANKS // 4))


def worst_conflict(layout, swizzle):
    """Counted lane by lane over a whole block, apart from the algebra that chose the swizzle."""
    itemsize, wave = layout.itemsize, layout.target.wave
    nbytes = layout.patch[1] * itemsize
    corners = [layout.corner(Index.of(thread)) for thread in range(min(layout.threads, layout.patches))]
    writes = [swizzle((row * layout.row_bytes + k * itemsize).const) for row, k in corners]
    together = min(32, BANKS // nbytes)
    found = [clocks(writes[at : at + together], nbytes) for at in range(0, len(writes), together)]
    groups = [range(at, at + 8) for at in range(0, wave, 8)]
    if layout.target.vendor == "amd":
        groups += [[lane ^ other for lane in range(at, at + 4) for other in (0, 20)] for at in range(0, wave, 4)]
    for block in {0, layout.reader.count - 1}:
        reads = [[swizzle(at.const) for at in layout.reads(Index.of(lane), Index.of(block))] for lane in range(wave)]
        found += [clocks(read, 16) for lanes in groups for read in zip(*(reads[lane] for lane in lanes))]
    return max(found)


@pytest.mark.parametrize(
    ("form", "architecture"),
    spread(["last forward", "first forward", "last weights"], ["gfx942", "gfx1201", "gfx1100", "sm_90"], among=2),
)
def test_lds_has_no_bank_conflicts(form, architecture):
    layout, direction = form.split()
    target, unswizzled = gpu_target(architecture), 1
    for layer in (
        square(256, *sizes) for sizes in ((64, 56, 64, 1), (64, 56, 64, 3), (64, 56, 256, 1), (512, 7, 512, 3))
    ):
        tiling = ranked(kernel_of(Case(architecture, layout, direction, layer)), target, Choice())[0]
        for operand in (tiling.lds_tile(0, target), tiling.lds_tile(1, target)):
            assert worst_conflict(operand, operand.swizzle) == 1, (layer, str(tiling))
            unswizzled = max(unswizzled, worst_conflict(operand, Swizzle(())))
    assert unswizzled > 1


@pytest.mark.parametrize("batch", [1, 256])
@pytest.mark.parametrize("direction", ["forward", "weights"])
def test_long_products_fill_the_device(batch, direction):
    target = gpu_target("gfx942")
    for layer in (replace(each, x=(batch, *each.x[1:])) for each in LAYERS if each.w[2] > 1 and each.x[1] >= 64):
        tiling = ranked(kernel_of(Case("gfx942", "last", direction, layer)), target, Choice())[0]
        blocks = math.prod(count.const for count in tiling.counts) * tiling.splits
        is_short = tiling.k_tile.steps.const <= 16  # it ends before a finish kernel could start
        assert is_short or blocks >= target.compute_units / 3, layer


@pytest.mark.parametrize("layout", LAYOUTS)
def test_ranks_give_different_kernels_and_stop_at_the_last(layout):
    kernel, target = kernel_of(Case("gfx942", layout, "forward", square(256, 2048, 7, 512, 1))), gpu_target("gfx942")

    def main(rank):
        return next(launch for launch in emit(kernel, target, Choice(tile=rank)) if launch.schedule.startswith("tile"))

    count = main(0).alternatives
    assert count > 1
    assert len({main(rank).source for rank in range(count + 1)}) == count
