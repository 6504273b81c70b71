"""What commit c222a72 wrote still opens whole, is still found, and still gives right results."""

import json
import lzma
import platform
import shutil

import pytest

import dnnjit
from dnnjit import cache
from dnnjit.cli import main
from dnnjit.compiler.recipe import Recipe
from tests.cache.compilers import Stub, code
from tests.compatibility.record import KEYED_FOR, SAMPLES, block, on, programs
from tests.runtime.helpers import compiles, in_new_process
from tests.support import check, handle
from tests.toolchain.toolchains import needs_hiprtc

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

BUNDLE = SAMPLES / "block.bundle"
RUNS_THEIR_CODE = platform.machine() == "x86_64" and platform.libc_ver() >= ("glibc", "2.34")
needs_their_machine = pytest.mark.skipif(not RUNS_THEIR_CODE, reason="the samples hold code for x86-64 and glibc 2.34")


def unpacked(name):
    return lzma.decompress((SAMPLES / name).read_bytes())


@pytest.fixture(scope="module")
def graphs():
    return json.loads(unpacked("graphs.json.xz"))


@pytest.fixture
def use(monkeypatch, tmp_path):
    """Makes these entries the only bundle."""

    def bundle(entries):
        cache.write_bundle(path := tmp_path / "made.bundle", entries)
        monkeypatch.setenv("DNNJIT_BUNDLE", str(path))

    return bundle


@pytest.fixture
def bundled(monkeypatch):
    monkeypatch.setenv("DNNJIT_BUNDLE", str(BUNDLE))


def stored(prefix=""):
    bundle = cache.read_bundle(str(BUNDLE))
    return {key: bundle.get(key) for key in bundle.keys if key.startswith(prefix)}


def stored_sources(prefix, platform_name):
    return [json.loads(plan)[1] for key, plan in stored(prefix).items() if key.split("/")[2] == platform_name]


def sources(g):
    return list(dict.fromkeys(kernel.source for kernel in g.kernels))


def test_json_gives_the_same_graphs_with_the_same_hashes(graphs):
    for name, sample in graphs.items():
        g = dnnjit.Graph.from_json(sample["json"])
        assert g.key() == sample["key"], name
        assert json.loads(g.to_json()) == json.loads(sample["json"]), name


def test_programs_give_the_same_hashes(graphs):
    # These entries of the catalogue take in each new mode or view.
    fixed = {name for name in graphs if name.split()[0] not in ("random", "pointwise", "views", "conversions")}
    assert {name: g.key() for name, g in programs() if name in fixed} == {name: graphs[name]["key"] for name in fixed}


@pytest.mark.parametrize("kind", KEYED_FOR)
def test_dynamic_graphs_find_their_plans_and_give_them_the_same_sizes(graphs, use, kind):
    """Each bundled plan has no launch, and asks for one temporary of each run-time size."""
    name = f"{platform.machine()}-baseline" if kind == "cpu" else "sim-gfx942"
    plans = [sample["dynamic"][kind] for sample in graphs.values()]
    use({p["key"].replace("PLATFORM", name): json.dumps([1, [], [], [], [*p["sizes"]], [], 1]).encode() for p in plans})
    lost = []
    for (title, sample), expected in zip(graphs.items(), plans):
        plan = dnnjit.Graph.from_json(sample["json"], handle(kind), is_dynamic_shape_enabled=True)._plan()
        if plan.steps or list(plan.temporaries.values()) != list(expected["sizes"].values()):
            lost.append(title)
    assert not lost


def test_every_entry_of_the_bundle_is_sound_and_its_plans_are_read_whole():
    assert not cache.read_bundle(str(BUNDLE)).damaged_keys()
    plans = stored(("plan/", "tuning/")).values()
    assert len(plans) == 9
    for plan in plans:
        read = json.loads(Recipe.from_bytes(plan).to_bytes())
        assert read == json.loads(plan)


@needs_their_machine
def test_the_bundle_and_the_serialized_graph_run_with_no_compiler(tmp_path):
    """In a process of its own, so that the thread pool is the bundle's too."""
    script = f"""
        from tests.compatibility.record import block, on
        from tests.support import check
        check(block(on("cpu")))
        check(block(on("cpu", is_dynamic_shape_enabled=True), 3, 13))
        (g := on("cpu")).deserialize(open({str(SAMPLES / "block.serialized")!r}, "rb").read())
        check(g)
    """
    in_new_process(script, DNNJIT_BUNDLE=BUNDLE, DNNJIT_NO_COMPILE=1, DNNJIT_CACHE_DIR=tmp_path, PATH=tmp_path, CXX="")


@pytest.mark.filterwarnings("ignore:.*does not load here")
def test_the_serialized_graph_keeps_its_names_and_its_plan():
    (g := dnnjit.Graph()).deserialize(handle("cpu"), data := (SAMPLES / "block.serialized").read_bytes())
    assert g.to_json() == block(on("cpu")).to_json()
    check(g)
    if platform.machine() == "x86_64":
        carried = cache.Bundle(data, "the sample")
        assert [sources(g)] == [json.loads(carried.get(key))[1] for key in carried.keys if key.startswith("plan/")]


@pytest.mark.parametrize("sizes", [(3, 7), (2, 8)])
@pytest.mark.usefixtures("bundled")
def test_bundled_gpu_plans_give_right_results_at_other_sizes(sizes):
    """The bundle has no code for the simulator, so its sources must still compile."""
    g = block(on("sim:gfx942", is_dynamic_shape_enabled=True), *sizes)
    check(g)
    assert sources(g) in stored_sources("plan/", "sim-gfx942")


@pytest.mark.usefixtures("bundled")
def test_the_tuning_record_is_preferred_and_right():
    check(g := block(on("sim:gfx942")))
    assert [sources(g)] == stored_sources("tuning/", "sim-gfx942")
    assert sources(g) not in stored_sources("plan/", "sim-gfx942")


@pytest.mark.usefixtures("bundled")
def test_amd_code_is_found_with_no_compile(monkeypatch):
    monkeypatch.setenv("DNNJIT_NO_COMPILE", "1")
    g = block(on("gfx942"))
    assert sources(g) in stored_sources("plan/", "gfx942")
    assert {kernel.binary for kernel in g.kernels} <= set(stored("code/gfx942/").values())


def test_the_cache_opens_whole_and_serves_its_kernels_but_not_its_plans(monkeypatch, tmp_path):
    (tmp_path / "v1").mkdir()
    (tmp_path / "v1/cache.db").write_bytes(unpacked("cache.db.xz"))
    monkeypatch.setenv("DNNJIT_CACHE_DIR", str(tmp_path))
    store, before = cache.current_store(), compiles()
    entries = store.entries()
    assert not store.verify() and {entry.kind for entry in entries} == {"kernel", "plan", "tuning"}
    assert cache.binary_for(Stub(), "a kernel") == code("a kernel", 64) and compiles() == before
    (records,) = (json.loads(store.get(entry.key)) for entry in entries if entry.kind == "tuning")
    assert [len(Recipe.from_bytes(record.encode()).steps) for record in records.values()] == [3]

    hits = dnnjit.cache_info().hits
    block(on("cpu")).explain()
    assert dnnjit.cache_info().hits == hits


def fields(data, path=""):
    """The place and type of every value."""
    if isinstance(data, dict):
        return {field for key, value in data.items() for field in fields(value, f"{path}/{key}")}
    return {field for item in data for field in fields(item, path)} if isinstance(data, list) else {(path, type(data))}


@needs_hiprtc
def test_a_dump_replaces_launches_json_with_one_that_has_all_its_fields(tmp_path):
    shutil.copy(SAMPLES / "launches.json", tmp_path)
    (graph := tmp_path / "block.json").write_text(block(on("cpu")).to_json())
    assert main(["inspect", str(graph), "--arch", "gfx942", "--dump", str(tmp_path)]) == 0
    before, now = (json.loads((folder / "launches.json").read_text()) for folder in (SAMPLES, tmp_path))
    assert now["graphs"][0]["origin"] != before["graphs"][0]["origin"]
    assert fields(before) <= fields(now)
    assert (now["version"], now["graphs"][0]["tensors"]) == (before["version"], before["graphs"][0]["tensors"])
