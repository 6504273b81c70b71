"""`cache`, `doctor` and `toolchain`."""

import contextlib
import re
import sqlite3

import pytest

from dnnjit import Error, cache
from dnnjit.toolchain import libraries


def test_the_cache_is_listed_verified_and_cleared(cli, cold_cache):
    for name in "ab":
        cache.current_store().put(f"kernel/{name}", b"code" * 100, f"kernel {name}")
    (cold_cache / "README").write_text("mine")
    assert "0 plans, 2 kernels" in cli("cache info").out
    assert sorted(re.findall(r"kernel \w", cli("cache list").out)) == ["kernel a", "kernel b"]
    assert "2 sound entries, 0 damaged" in cli("cache verify").out

    with contextlib.closing(sqlite3.connect(next(cold_cache.rglob("cache.db")))) as database, database:
        database.execute("UPDATE Cache SET value = substr(value, 1, 50) WHERE key = 'kernel/a'")
    assert "Removed the damaged entry kernel/a" in cli("cache verify", status=1).out
    assert "Removed 1 entry" in cli("cache clear").out
    assert cli("cache list").out == ""
    assert (cold_cache / "README").read_text() == "mine"


@pytest.mark.filterwarnings("ignore:.*damaged entry")
def test_any_damage_to_a_bundle_fails_verification(cli, cold_cache, tmp_path, monkeypatch):
    entries = {"code/a": b"code" * 9, "plan/b": b"plan" * 9}
    monkeypatch.setenv("DNNJIT_BUNDLE", str(path := tmp_path / "bundle"))
    assert "there is no file" in cli("cache verify", status=1).err
    for damaged in (b"", (whole := cache.pack_bundle(entries))[:100], whole[:-1], b"{}"):
        path.write_bytes(damaged)
        for command in ("verify", "info"):
            assert str(path) in cli("cache", command, status=1).err
    path.write_bytes(cache.pack_bundle({}))
    cli("cache verify", status=1)
    path.write_bytes(whole[:50] + b"?" + whole[51:])
    assert "1 sound entry, 1 damaged" in cli("cache verify", status=1).out
    path.write_bytes(whole)
    cli("cache verify")
    for at in range(len(whole)):  # what passes has lost nothing
        with contextlib.suppress(Error):
            bundle = cache.Bundle(whole[:at] + bytes([whole[at] ^ 0xFF]) + whole[at + 1 :], "")
            assert bundle.damaged_keys() or {key: bundle.get(key) for key in bundle.keys} == entries


def test_doctor_runs_a_graph(cli):
    assert re.search(r"^default +ok +\S+ built, ran and verified", cli("doctor").out, re.MULTILINE)


def test_doctor_says_how_to_mend_what_is_missing(cli, monkeypatch, tmp_path):
    monkeypatch.setenv("DNNJIT_DEVICE", "cpu")
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setenv("DNNJIT_BUNDLE", str(tmp_path / "absent"))
    out = cli("doctor", status=1).out
    for pattern in (r"C\+\+ +missing +CXX names", "bundles +FAILED +0 of the 1", "default +FAILED"):
        assert re.search(pattern, out), out


def test_toolchain_install_reports_its_outcome(cli, monkeypatch, tmp_path):
    def fail(show_progress):
        raise Error("there is no network")

    monkeypatch.setattr(libraries, "install", lambda show_progress: tmp_path)
    assert f"hiprtc is in {tmp_path}" in cli("toolchain install").out
    monkeypatch.setattr(libraries, "install", fail)
    assert "there is no network" in cli("toolchain install", status=1).err
