"""Engines, knobs, deselection and tuning."""

import dataclasses

import pytest

import dnnjit
from dnnjit import backends, cache, data_type, knob_type, numerical_note
from dnnjit.graph import tuning
from dnnjit.graph.verification import Trial
from dnnjit.runtime.devices import cpu
from tests.runtime.helpers import compiles, in_new_process, product, run_two_products, two_products
from tests.support import check

ONE_OF_EACH = pytest.mark.devices("cpu", "sim:gfx942")


@pytest.mark.devices("sim:gfx942")
def test_every_listed_plan_is_right_and_different(device):
    g = product(device)
    g.build_plans(dnnjit.build_plan_policy.ALL)
    count, trial, before, launches = g.get_execution_plan_count(), Trial(g), compiles(), set()
    for index in range(count):
        trial.reset()
        workspace = dnnjit.Buffer([g.get_workspace_size_plan_at_index(index)], data_type.UINT8, handle=g._handle)
        g.execute_plan_at_index(trial.pack, workspace, index)
        assert trial.check(), g.get_plan_name_at_index(index)
        g.build_plan_at_index(index)
        assert g.get_plan_name() == g.get_plan_name_at_index(index)
        launches.add(tuple(g.kernels))
    assert len(launches) == len(set(map(g.get_plan_name_at_index, range(count)))) == count > 1
    assert compiles() == before


def test_knobs_choose_the_tile_and_the_split():
    default, g = product("sim:gfx942", depth=512), product("sim:gfx942", depth=512)
    knobs = {knob.type: knob for knob in g.get_knobs_for_engine(0)}
    assert g.get_engine_count() == 2 and knobs[knob_type.TILE].max_value > 0
    g.create_execution_plan(0, {knob_type.TILE: 1, knob_type.SPLIT_K: 2})
    check(g)
    assert g.get_execution_plan_count() == 1 and g.get_plan_name() == "eng0_tile=1_split_k=2"
    assert [kernel.purpose for kernel in g.kernels][-2:] == ["main", "finish"] and g.explain() != default.explain()


def test_a_plan_added_later_goes_to_the_end():
    g = product("sim:gfx942")
    names = list(map(g.get_plan_name_at_index, range(g.get_execution_plan_count())))
    g.create_execution_plan(1, {"split_k": 3})
    assert list(map(g.get_plan_name_at_index, range(g.get_execution_plan_count()))) == [*names, "eng1_split_k=3"]
    assert g.get_plan_name() == "eng0"


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda g: g.create_execution_plan(2, {}), "engine's id must be an integer from 0 to 1"),
        (lambda g: g.create_execution_plan(0, {knob_type.TILE: 1000}), "knob TILE"),
        (lambda g: g.create_execution_plan(0, {knob_type.SPLIT_K: -1}), "knob SPLIT_K"),
        (lambda g: g.create_execution_plan(0, {"colour": 1}), "TILE, SPLIT_K"),
        (lambda g: g.create_execution_plan(0, [1]), "a map"),
        (lambda g: g.get_plan_name_at_index(99), "plan's index"),
        (lambda g: g.build_plan_at_index(-1), "plan's index"),
        (lambda g: g.create_execution_plans(["C"]), "A, B, FALLBACK"),
        (lambda g: g.deselect_numeric_notes(["fast"]), "TENSOR_CORE"),
        (lambda g: g.deselect_workspace_greater_than(-1), "workspace"),
    ],
)
def test_bad_requests_are_named(use, message):
    with pytest.raises(dnnjit.GraphError, match=message):
        use(product("cpu"))


def test_deselecting_a_note_builds_without_it():
    g = product("sim:gfx90a")
    assert g.get_numerical_notes() == [numerical_note.TENSOR_CORE, numerical_note.FLUSHES_SUBNORMALS]
    g.deselect_numeric_notes([numerical_note.FLUSHES_SUBNORMALS])
    check(g)
    assert numerical_note.FLUSHES_SUBNORMALS not in g.get_numerical_notes()
    assert g.get_behavior_notes() == [dnnjit.behavior_note.RUNTIME_COMPILATION]


def test_the_fallback_engine_has_no_notes():
    g = product("sim:gfx942")
    g.create_execution_plans([dnnjit.heur_mode.FALLBACK])
    assert g.get_plan_name() == "eng1" and g.get_numerical_notes() == []


def test_a_workspace_limit_picks_a_plan_or_says_why_none_fits():
    g = product("sim:gfx942", depth=2**15)
    assert g.get_workspace_size() > 0
    assert g.deselect_workspace_greater_than(0).get_workspace_size() == 0
    with pytest.raises(dnnjit.NotSupportedError, match="eng0 needs"):
        g.build_plan_at_index(0)
    with pytest.raises(dnnjit.NotSupportedError, match="every plan has been deselected"):
        two_products().deselect_workspace_greater_than(0).check_support()


@pytest.fixture
def rigged(monkeypatch, tmp_path):
    """The first tile is slow, the second wrong, the third does not compile, and the fourth is as it should be."""
    cpu.pool()
    monkeypatch.setenv("DNNJIT_CACHE_DIR", str(tmp_path))

    def emit(kernel, target, choice, real=backends.emit):
        *others, last = real(kernel, target, dataclasses.replace(choice, tile=0, split_k=0))
        body = ["usleep(20000); real(a, task, scratch);", "", "nonsense", "real(a, task, scratch);"][choice.tile]
        source = f"""{last.source}
            extern "C" int usleep(unsigned);
            extern "C" void rigged(const unsigned long* a, long task, char* scratch) {{
                auto real = (void (*)(const unsigned long*, long, char*)){last.name};
                {body}
            }}"""
        launches = [*others, dataclasses.replace(last, name="rigged", source=source)]
        return [dataclasses.replace(launch, alternatives=4) for launch in launches]

    monkeypatch.setattr(backends, "emit", emit)
    monkeypatch.setattr(tuning, "_ROUNDS", 3)


def test_tuning_rejects_what_is_wrong_and_remembers_the_winner(rigged, tmp_path):
    g = product("cpu", data_type.FLOAT)
    timings = g.autotune()
    assert [timing.name for timing in timings] == ["eng0_tile=3", "eng0", "eng0_tile=1", "eng0_tile=2"]
    assert timings[2].seconds is None and "out of bounds" in timings[2].problem and "nonsense" in timings[3].problem
    assert g.get_plan_name() == "eng0_tile=3"
    check(g)

    script = """
        from tests.support import check
        check(g := product("cpu", dnnjit.data_type.FLOAT))
        print(g.get_plan_name(), g.kernels[-1].name, "usleep(20000)" in g.kernels[-1].source)
    """
    assert in_new_process(script) == "tuned rigged False"
    cache.write_bundle(bundle := tmp_path / "bundle", g._warm())
    elsewhere = {"DNNJIT_BUNDLE": bundle, "DNNJIT_NO_COMPILE": 1, "DNNJIT_CACHE_DIR": tmp_path / "empty"}
    assert in_new_process(script, **elsewhere) == "tuned rigged False"
    # The record is for one model of device.
    other_model = {"DNNJIT_NUM_THREADS": g._handle.device.target.threads + 1}
    assert in_new_process(script, **elsewhere, **other_model) == "eng0 rigged True"


def test_tuning_a_real_graph(monkeypatch, tmp_path):
    cpu.pool()
    monkeypatch.setenv("DNNJIT_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(tuning, "MAX_CANDIDATES", 2)
    timings = (g := two_products()).autotune()
    assert all(timing.seconds > 0 and not timing.problem for timing in timings)
    again = two_products()
    run_two_products(again)
    assert again.get_plan_name() == "tuned" and again.kernels == g.kernels


@pytest.mark.parametrize("note", ["WINOGRAD_TILE_4x4", "WINOGRAD_TILE_6x6"])
def test_deselecting_a_winograd_tile_turns_winograd_off(note):
    g = dnnjit.Graph(handle=dnnjit.create_handle("cpu"))
    g.conv_fprop(g.tensor([8, 64, 28, 28], [50176, 1, 1792, 64]), g.tensor([64, 64, 3, 3]), 1).set_output(True)
    assert g.get_numerical_notes() == [numerical_note.WINOGRAD]
    assert g.deselect_numeric_notes(numerical_note[note]).get_numerical_notes() == []
