"""Timing on a GPU. test_bench.py runs this in a process of its own, with a stand-in for AMD's driver."""

from dnnjit.profiling import peaks
from dnnjit.runtime.plan import Plan
from tests.cli.commands import RELU
from tests.runtime.devices.stand_in import StandIn, build


def test_times_come_from_events_around_launches_alone(cli, lines, tmp_path, monkeypatch):
    driver, load = StandIn(build("hip", tmp_path), "gfx942"), Plan.load

    def remember_sources(plan, binaries):
        driver.sources.update(zip(binaries, plan.recipe.sources))
        load(plan, binaries)

    monkeypatch.setattr(Plan, "load", remember_sources)
    monkeypatch.setattr(peaks, "_MOST_COPIES", 2)
    # The stand-in's events count a quarter of a second for each launch.
    (result,) = cli("bench --json --device hip", lines(RELU)).json()["problems"]
    assert (result["verified"], result["seconds"]) == (True, 0.25)
    assert result["share_of_limit"] == result["bytes"] / 2**20
    out = cli("driver --device hip:1", RELU, "-t 1").out
    assert "GPU Kernel Time Forward Activation Elapsed: 250.000000 ms\nForward Activation Verifies" in out
    assert not driver.problems, "\n".join(driver.problems)
