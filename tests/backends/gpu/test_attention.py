"""Attention's schedules, of which small problems would meet only the smallest, and what the compilers make of them."""

import itertools
import random
from dataclasses import replace

import pytest

from benchmarks.attention_code_objects import ARCHITECTURES, HEAD_SIZES, SHAPES, built, faults, passes
from dnnjit.backends.gpu.attention import kernel
from dnnjit.backends.gpu.attention.schedules import Home, fitting_schedules
from dnnjit.ir.index import Index
from dnnjit.toolchain import code_objects
from tests.operations.attention_cases import Case, random_case, run
from tests.sweeps import sampled, slow, spread
from tests.toolchain.toolchains import needs_hiprtc, needs_nvrtc

DEVICES = ("sim:gfx942", "sim:gfx1100", "sim:gfx1201", "sim:sm_90")
# Steps that the mask leaves whole, others at both of its edges, and a last tile of rows and of keys that is not full.
BANDED = Case("bfloat16", 1, (2, 1, 1), 140, 430, (40, 40), left=400, right=0, bottom_right=True, has_nans=True)


@pytest.fixture
def choose(monkeypatch, tmp_path):
    """Have each kernel take whichever schedule a function picks from those that fit."""
    monkeypatch.setenv("DNNJIT_CACHE_DIR", str(tmp_path))
    return lambda pick: monkeypatch.setattr(kernel, "schedules", lambda *given: [pick(fitting_schedules(*given))])


def largest(home):
    def pick(found):
        return max((x for x in found if x.homes[-1] is home), key=lambda x: (x.cols, x.rows, x.keys))

    return pick


@pytest.mark.devices(*DEVICES, in_turn=True)
@pytest.mark.parametrize(("home", "passes"), spread(list(Home), ["forward", "backward"]))
def test_the_largest_tiles(device, home, passes, choose):
    if device == "cpu" or (home is Home.REGISTERS and device == "sim:gfx1030"):
        pytest.skip("only matrix instructions take the rows from registers, and only a GPU has these schedules")
    choose(largest(home))
    made, _ = run(device, replace(BANDED, passes=passes, sizes=(72 if home is Home.MEMORY else 40, 40)))
    assert all(k.block[0] >= 128 for k in made.g.kernels if k.schedule.startswith("attention"))


@pytest.mark.devices(*DEVICES, in_turn=True)
@pytest.mark.parametrize("seed", sampled(range(40), range(4)))
def test_any_schedule_serves_any_problem(device, seed, choose):
    rng = random.Random(f"{seed} {device}")
    choose(lambda found: replace(rng.choice(found), splits=Index.of(rng.choice([1, 1, 1, 3]))))
    run(device, replace(random_case(rng, 4e6), engine=0, tile=0, split=0), may_be_inconclusive=True)


@pytest.mark.devices("sim:gfx942")
@pytest.mark.parametrize("size", [256, slow(520)])
def test_large_heads_in_float32(device, size):
    run(device, Case(queries=20, keys=40, sizes=(size, size), passes="backward", right=0))


QUICK = [("gfx942", 128, SHAPES[4]), ("gfx1100", 128, SHAPES[1]), ("gfx1201", 64, SHAPES[0])]


@needs_hiprtc
@pytest.mark.parametrize(
    ("architecture", "size", "shape"),
    sampled(list(itertools.product(ARCHITECTURES, HEAD_SIZES, SHAPES)), QUICK),
    ids=str,
)
def test_code_objects_meet_their_targets(architecture, size, shape):
    found = passes(built(architecture, size, shape))
    assert [(name, x) for name, (_, code) in found.items() for x in faults(architecture, size, name, code)] == []


@needs_nvrtc
@pytest.mark.parametrize(("architecture", "dtype"), [("sm_90", "bfloat16"), slow("sm_75", "float16")])
def test_nvrtc_spills_nothing(architecture, dtype):
    kernels = built(architecture, 128, SHAPES[1], dtype).kernels
    assert [code_objects.read(k.binary, k.name).scratch_bytes for k in kernels] == [0] * len(kernels)


@pytest.mark.devices("sim:gfx1201")
def test_a_mask_reaches_every_key_of_the_longest_step(device, choose):
    choose(lambda found: max(found, key=lambda schedule: schedule.keys))
    run(device, Case("float16", keys=200, is_torch=True, mask="ij"))
