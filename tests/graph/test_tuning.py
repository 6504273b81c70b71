"""Tuning by kernel. The clock is replaced, so that it is known which schedule wins."""

import json

import pytest

from dnnjit import cache
from dnnjit.backends.choice import Choice
from dnnjit.compiler import winners
from dnnjit.graph import tuning
from dnnjit.runtime.devices import cpu
from tests.runtime.helpers import compiles, in_new_process
from tests.support import HALF, check, new_graph, output
from tests.sweeps import slow

DEVICE = "sim:gfx942"


def layer(g, x, width):
    depth = x.get_dim()[1]
    return g.relu(g.matmul(x, g.tensor([depth, width], [1, depth]))).set_data_type(x.get_data_type() or HALF)


def chain(*widths, device=DEVICE, rows=40, **keywords):
    g = new_graph(device, HALF, intermediate_data_type=HALF, **keywords)
    x = g.tensor([rows, widths[0]])
    for width in widths[1:]:
        x = layer(g, x, width)
    output(x)
    return g


def schedules(g):
    return [step.schedule for step in g._plan().steps]


def ranked(rank, *widths):
    (g := chain(*widths)).create_execution_plan(0, {"tile": rank})
    return schedules(g)[0]


def keys(g):
    return [unit.key for unit in g._planner()[0].planner().units]


@pytest.fixture
def timed(monkeypatch, tmp_path):
    """The plans of each timing. Distinct kernels are fastest in the second plan and in the first, by turns."""
    cpu.pool()
    monkeypatch.setenv("DNNJIT_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(tuning, "MAX_CANDIDATES", 2)
    timings, seen = [], {}

    def time(runs, pack, units):
        timings.append([[step.schedule for step in run._plan.steps] for run in runs])
        places = {unit.key: seen.setdefault(unit.key, len(seen)) for unit in units}
        return [{key: 2.0 - (at != place % 2) for key, place in places.items()} for at in range(len(runs))]

    monkeypatch.setattr(tuning, "_time", time)
    return timings


def test_each_kernel_gets_its_own_winner_and_other_graphs_get_it_untimed(timed, tmp_path):
    first, second = ranked(1, 64, 96), ranked(0, 96, 64)
    assert first != ranked(0, 64, 96)
    timings = (g := chain(64, 96, 64)).autotune()
    assert timings == [("tuned", 2, ""), ("eng0", 3, ""), ("eng0_tile=1", 3, "")]
    assert schedules(g) == [first, second] and g.get_plan_name() == "tuned"
    check(g, integers=True)

    before = compiles()
    check(other := chain(96, 64, 96, 64), integers=True)
    assert schedules(other) == [second, first, second] and other.get_plan_name() == "tuned"
    assert other.autotune() == [("tuned", 3, "")] and len(timed) == 1 and compiles() == before

    # Only its new kernel is tried in two ways.
    partly = chain(64, 96, 32)
    assert partly.get_plan_name() == "partly_tuned" and schedules(partly)[0] == first
    cache.write_bundle(bundle := tmp_path / "bundle", partly._warm() | chain(96, 64, 96)._warm())
    assert partly.autotune()[0].name == "eng0_tile=1"
    assert timed[1] == [[first, ranked(0, 96, 32)], [first, ranked(1, 96, 32)]]
    assert chain(64, 96, 32).get_plan_name() == "tuned"

    script = """
        from tests.graph.test_tuning import chain, schedules
        print(*((g.get_plan_name(), schedules(g)[at]) for g, at in ((chain(*WIDTHS), AT), (chain(96, 64, 96), 1))))
    """
    found = in_new_process(script.replace("WIDTHS", "(64, 96, 64, 96)").replace("AT", "2"))
    assert found == f"{('tuned', first)} {('tuned', first)}"
    elsewhere = {"DNNJIT_BUNDLE": bundle, "DNNJIT_NO_COMPILE": 1, "DNNJIT_CACHE_DIR": tmp_path / "empty"}
    found = in_new_process(script.replace("WIDTHS", "(64, 96, 32)").replace("AT", "0"), **elsewhere)
    assert found == f"{('partly_tuned', first)} {('tuned', first)}"


@pytest.mark.parametrize("device", ["cpu", "gfx942"])
@pytest.mark.parametrize("is_dynamic", [False, True])
def test_a_key_is_of_the_work_and_not_of_its_place(device, is_dynamic):
    def found(*widths, **keywords):
        return keys(chain(*widths, device=device, is_dynamic_shape_enabled=is_dynamic, **keywords))

    a, b, c, d = found(64, 96, 64, 96, 32)
    assert a == c == found(64, 96)[0] and len({a, b, d}) == 3
    assert (found(64, 96, rows=48) == [a]) == is_dynamic
    plain = new_graph(device, HALF, is_dynamic_shape_enabled=is_dynamic)
    output(plain.matmul(plain.tensor([40, 64]), plain.tensor([64, 96], [1, 64])))
    assert keys(plain) != [a]


def test_a_product_and_the_norm_that_may_finish_it_are_one_unit():
    g = new_graph("gfx942", HALF)
    output(g.rmsnorm("inference", g.matmul(g.tensor([4, 4096]), g.tensor([4096, 512])), g.tensor([1, 512]))[0])
    (unit,) = g._planner()[0].planner().units
    assert unit.has_choices and unit.groups == {step.group for step in g._plan().steps} == {0, 1}


def test_a_hit_reads_no_more_for_all_that_was_tuned(timed, monkeypatch):
    chain(64, 32).check_support()
    winner = winners.Winner(Choice(tile=1), 1.0)
    chain(64, 96)._planner()[0].remember_winners({keys(chain(64, 96))[0]: winner})
    assert chain(64, 96).get_plan_name() == "tuned"
    read, get = [], cache.Store.get
    monkeypatch.setattr(cache.Store, "get", lambda self, key: read.append(key.split("/")[0]) or get(self, key))
    assert [chain(64, width).get_plan_name() for width in (32, 96)] == ["eng0", "tuned"]
    assert read == ["tuning", "plan", "tuning"]


def test_winners_of_another_version_or_model_are_left_alone(timed):
    provider = chain(64, 96)._planner()[0]
    found = {keys(chain(64, 96))[0]: winners.Winner(Choice(1, 2, frozenset("A"), True), 0.5)}
    data = winners.to_bytes({provider.device.model: found})
    assert winners.from_bytes(data) == {provider.device.model: found}
    later = json.dumps([winners.VERSION + 1, *json.loads(data)[1:], "more"]).encode()
    for stored, widths in ((later, (64, 96)), (winners.to_bytes({"another card": found}), (64, 96, 32))):
        cache.current_store().put(provider._winners_key().text, stored)
        assert chain(*widths).get_plan_name() == "eng0"


@pytest.mark.parametrize(
    "restrict", [lambda g: g.deselect_numeric_notes(["TENSOR_CORE"]), slow(lambda g: g.create_execution_plan(1))]
)
def test_what_wins_under_a_restriction_stays_with_its_graph(timed, restrict):
    restrict(g := chain(64, 96))
    g.autotune()
    assert not g.get_numerical_notes() and not g._planner()[0].known_winners()


@pytest.mark.slow
def test_a_winner_that_fails_in_another_graph_is_tuned_again(timed, monkeypatch):
    chain(64, 96).autotune()
    problems, judge = ["wrong here"], tuning._problem
    monkeypatch.setattr(tuning, "_problem", lambda *given: problems.pop() if problems else judge(*given))
    assert len(chain(64, 96).autotune()) == 2 and len(timed) == 2


@pytest.mark.devices("cpu")
def test_real_times_go_to_the_kernels_that_took_them(device, monkeypatch, tmp_path):
    cpu.pool()
    monkeypatch.setenv("DNNJIT_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(tuning, "MAX_CANDIDATES", 2)
    monkeypatch.setattr(tuning, "_ROUNDS", 2)
    first, *_ = (g := chain(32, 32, 32, 48, device=device)).autotune()
    known = g._planner()[0].known_winners()
    assert len(known) == 2 and all(winner.seconds > 0 for winner in known.values())
    assert chain(32, 32, 32, 48, device=device).autotune()[0].seconds == sum(known[key].seconds for key in keys(g))
    assert first.seconds > 0
    check(g, integers=True)
