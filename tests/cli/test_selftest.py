"""`dnnjit selftest`. The checks that need streams run against the stand-in drivers, in tests/runtime/devices."""

import getpass
import platform
from pathlib import Path

import pytest

from dnnjit.selftest import check_names
from dnnjit.selftest.privacy import anonymous


@pytest.fixture
def plant(tmp_path, monkeypatch):
    """Replaces a method of Graph in the processes that run checks."""

    def replace(method, body):
        (tmp_path / "sitecustomize.py").write_text(
            "import os, sys, time\n"
            "if 'check' in sys.orig_argv:\n"
            "    from dnnjit.graph.graph import Graph\n"
            f"    Graph.{method} = lambda *arguments, **keywords: {body}\n"
        )
        monkeypatch.syspath_prepend(tmp_path)

    return replace


def test_the_report_has_checks_and_versions_and_leaves_the_users_cache_alone(cli, cold_cache):
    done = cli("selftest --device cpu --only cache,capture --json")
    report = done.json()
    assert [(check["name"], check["passed"], len(check["cases"])) for check in report["checks"]] == [("cache", True, 3)]
    assert list(report["skipped"]) == ["capture"] and report["versions"]["python"] == platform.python_version()
    assert str(Path.home()) + "/" not in done.out + done.err and not cold_cache.exists()


@pytest.mark.parametrize(
    ("method", "body", "options", "said"),
    [
        ("execute", "None", "", "out of bounds"),
        ("build", "os.abort()", "", "the process died: Aborted"),
        pytest.param("build", "time.sleep(600)", "--time-limit 5", "time limit of 5 s", marks=pytest.mark.slow),
    ],
    ids=["nothing written", "crash", "hang"],
)
def test_a_fault_fails_its_check(cli, plant, method, body, options, said):
    plant(method, body)
    out = cli("selftest --device cpu --only split-k", options, status=1).out
    assert "FAILED" in out and said in out and "0 of 1 check passed" in out and "\\n" not in out


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ("--only kernels", "there is no check 'kernels'"),
        ("--time-limit 0", "positive number"),
        ("--device gfx942", "builds but cannot execute"),
    ],
)
def test_bad_input(cli, options, said):
    assert said in cli("selftest", options, status=2).err


def test_nothing_personal_is_left():
    text = f"{Path.home()}/my files/a.so on {platform.node()} by {getpass.getuser()}, -I/srv/team/include, 1/2"
    assert anonymous(text) == ".../my files/a.so on HOST by USER, -I.../include, 1/2"


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", "sim:gfx942", "sim:gfx1010", "sim:gfx1201", "sim:gfx1250", "sim:sm_75"])
def test_every_check_passes(cli, device):
    report = cli("selftest --json --device", device).json()
    assert [check["name"] for check in report["checks"]] == [x for x in check_names() if x not in report["skipped"]]
    assert report["passed"] and list(report["skipped"]) == ["streams", "capture"]
