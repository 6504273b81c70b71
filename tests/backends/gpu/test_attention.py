"""Attention's schedules, of which small problems would meet only the smallest, and what the compilers make of them."""

import functools
import itertools
import random
import subprocess
from dataclasses import replace

import pytest

from benchmarks.attention_code_objects import ARCHITECTURES, HEAD_SIZES, SHAPES, built, faults, passes
from dnnjit._dtypes import DataType
from dnnjit.backends.gpu.attention import kernel
from dnnjit.backends.gpu.attention.direct import KeyTile
from dnnjit.backends.gpu.attention.schedules import Home, fitting_schedules
from dnnjit.backends.gpu.instructions import instruction_for
from dnnjit.backends.gpu.targets import gpu_target
from dnnjit.backends.gpu.tiles import RegisterTile
from dnnjit.ir.index import ZERO, Index
from dnnjit.toolchain import code_objects
from tests.operations.attention_cases import Case, random_case, run
from tests.runtime.helpers import ROOT
from tests.sweeps import sampled, slow, spread
from tests.toolchain.toolchains import ROCM7_PYTHON, needs_hiprtc, needs_nvrtc, needs_rocm7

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


def directly(pick):
    return lambda found: pick([each for each in found if each.is_direct] or found)


@pytest.mark.devices("sim:gfx950")
@pytest.mark.parametrize(
    ("home", "passes", "size"),
    sampled(
        list(itertools.product([Home.REGISTERS, Home.LDS], ["forward", "backward"], [40, 96, 128])),
        [(Home.REGISTERS, "forward", 40), (Home.LDS, "backward", 96)],
    ),
)
def test_direct_loads_and_transposing_reads(device, home, passes, size, choose):
    if device.startswith(("cpu", "sim")) and device != "sim:gfx950":
        pytest.skip("only gfx950 has them")
    choose(directly(largest(home)))
    made, _ = run(device, replace(BANDED, passes=passes, sizes=(size, size)))
    if "gfx950" in made.g.kernels[0].source:
        assert all("direct loads" in k.schedule for k in made.g.kernels if k.schedule.startswith("attention"))


@pytest.mark.parametrize("seed", sampled(range(60), range(2)))
def test_any_direct_schedule_serves_any_problem(seed, choose):
    rng = random.Random(seed)
    choose(directly(lambda found: replace(rng.choice(found), splits=Index.of(rng.choice([1, 1, 1, 3])))))
    sizes = [rng.choice([8, 32, 40, 64, 96])] * 2 if seed % 3 else [rng.choice([24, 64, 80]) for _ in range(2)]
    case = replace(random_case(rng, 3e6), dtype=rng.choice(["float16", "bfloat16"]), sizes=tuple(sizes))
    run("sim:gfx950", replace(case, engine=0, tile=0, split=0), may_be_inconclusive=True)


# The lanes that gfx950's LDS serves together, as measured in the HipKittens paper. The upper 32 are alike.
READ_TOGETHER = {16: [[*range(4), *range(12, 16), *range(20, 28)], [*range(4, 12), *range(16, 20), *range(28, 32)]]}
READ_TOGETHER[8] = [range(32)]


@pytest.mark.parametrize(("width", "nbytes"), list(itertools.product([96, 128], READ_TOGETHER)))
def test_both_ways_of_reading_keys_meet_in_no_bank(width, nbytes):
    tile, target = KeyTile("keys", 64, width, 256, 0), gpu_target("gfx950")
    reader = RegisterTile(instruction_for(target, DataType.HALF, DataType.FLOAT, frozenset()), True, 4, 2)
    read = tile.transposing_read if nbytes == 8 else functools.partial(tile.plain_read, reader)
    for lanes in READ_TOGETHER[nbytes]:
        places = [read(Index.of(lane), ZERO, ZERO) for lane in lanes]
        addresses = [(key * tile.panel_bytes + byte).const ^ tile.flips(key).const for key, byte in places]
        assert sorted(address % target.bank_bytes for address in addresses) == [*range(0, 256, nbytes)]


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


@needs_rocm7
@pytest.mark.parametrize("options", ["--quick", slow("--dtype=bfloat16"), slow("--dtype=float16")])
def test_gfx950s_code_objects_meet_their_targets(options):
    command = [ROCM7_PYTHON, "-m", "benchmarks.attention_code_objects", "--arch", "gfx950", options]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@needs_nvrtc
@pytest.mark.parametrize(("architecture", "dtype"), [("sm_90", "bfloat16"), slow("sm_75", "float16")])
def test_nvrtc_spills_nothing(architecture, dtype):
    kernels = built(architecture, 128, SHAPES[1], dtype).kernels
    assert [code_objects.read(k.binary, k.name).scratch_bytes for k in kernels] == [0] * len(kernels)


@pytest.mark.devices("sim:gfx1201")
def test_a_mask_reaches_every_key_of_the_longest_step(device, choose):
    choose(lambda found: max(found, key=lambda schedule: schedule.keys))
    run(device, Case("float16", keys=200, is_torch=True, mask="ij"))
