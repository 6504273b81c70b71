"""Whatever befalls the cache, a graph gives the right result with at most one warning."""

import contextlib
import os
import pickle
import random
import shutil
import sqlite3
import warnings

import pytest

import dnnjit
from dnnjit import cache
from dnnjit.cache import database, store
from tests.cache.compilers import Stub, code
from tests.runtime.helpers import add_relu, compiles, in_new_process, run_add_relu

pytestmark = pytest.mark.usefixtures("cold")


def database_file():
    return cache.current_store().directory / "v1" / "cache.db"


def sql(statement, *parameters):
    with contextlib.closing(sqlite3.connect(database_file())) as connection, connection:
        return connection.execute(statement, parameters).fetchall()


def forget():
    """As a new process would find it."""
    store._store.cache_clear()


@contextlib.contextmanager
def warning_count(*allowed):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    said = [str(x.message) for x in caught if x.category is RuntimeWarning]
    assert len(said) in allowed and all("DNNJIT_CACHE_DIR" in x or "damaged" in x for x in said), said


def altered(value):
    return value[:-20] + bytes([value[-20] ^ 1]) + value[-19:]


@pytest.mark.parametrize("damage", [lambda value: value[: len(value) // 2], altered, lambda value: None])
def test_damaged_entries_are_made_again(damage):
    run_add_relu(add_relu())
    for key, value in sql("SELECT key, value FROM Cache"):
        sql("UPDATE Cache SET value = ? WHERE key = ?", damage(value), key)
    before = compiles()
    with warning_count(1):
        run_add_relu(add_relu())
        run_add_relu(add_relu())
    assert compiles() == before + 1


def test_an_entry_under_another_key_is_not_served():
    cache.binaries_for(Stub(), ["a", "b"])
    (first, _), (_, value) = sql("SELECT key, value FROM Cache")
    sql("UPDATE Cache SET value = ? WHERE key = ?", value, first)
    assert cache.current_store().verify() == [first]
    assert cache.binaries_for(compiler := Stub(), ["a", "b"]) == [code("a"), code("b")] and compiler.runs == 1


DAMAGE = {
    "garbage": lambda data: b"no database" * 1000,
    "cut short": lambda data: data[: len(data) // 2],
    "empty": lambda data: b"",
    "zeroed after its first page": lambda data: data[:4096].ljust(len(data), b"\0"),
}


@pytest.mark.parametrize("is_open", [False, True])
@pytest.mark.parametrize("kind", DAMAGE)
def test_a_damaged_database_is_started_afresh(kind, is_open):
    cache.binary_for(compiler := Stub(), "a")
    database_file().write_bytes(DAMAGE[kind](database_file().read_bytes()))
    if not is_open:
        forget()
    with warning_count(0, 1):
        assert [cache.binary_for(compiler, source) for source in "abab"] == list(map(code, "abab"))
    forget()
    with warning_count(0, 1):
        cache.binaries_for(compiler, "ab")
    forget()
    with warning_count(0):
        before = compiler.runs
        assert cache.binaries_for(compiler, "ab") == list(map(code, "ab")) and compiler.runs == before


def test_a_graph_runs_on_a_damaged_database():
    database_file().parent.mkdir(parents=True)
    database_file().write_bytes(b"no database" * 1000)
    with pytest.raises(dnnjit.Error, match="cannot be read"):
        cache.current_store().verify()
    with warning_count(1):
        run_add_relu(add_relu())
    assert {entry.kind for entry in cache.current_store().entries()} == {"plan", "kernel"}


def test_random_damage_never_gives_a_wrong_kernel(monkeypatch):
    monkeypatch.setattr(database, "TIMEOUT", 0.2)
    cache.binaries_for(Stub(), "abcd")
    sound, rng = database_file().read_bytes(), random.Random(0)
    for _ in range(40):
        data = bytearray(sound)
        for _ in range(rng.choice([3, 30, 300])):
            data[rng.randrange(len(data))] = rng.randrange(256)
        forget()
        database.discard(database_file().parent)
        database_file().write_bytes(data)
        with warning_count(0, 1):
            assert [cache.binary_for(Stub(), source) for source in "abcde"] == list(map(code, "abcde"))


class Planted:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_a_planted_pickle_is_never_loaded(tmp_path):
    run_add_relu(add_relu())
    planted = pickle.dumps(Planted(marker := tmp_path / "loaded"))
    sql("UPDATE Cache SET mode = 4, value = ?", planted)
    sql("INSERT INTO Cache (key, raw, mode, value, access_time) VALUES (?, 0, 4, ?, 0)", planted, planted)
    with warning_count(1):
        run_add_relu(add_relu())
    kept = cache.current_store()
    assert len(kept.entries()) == 3 and len(kept.verify()) == 1 and kept.clear() == 2
    assert not marker.exists()


def test_the_folder_is_deleted_mid_run(cold):
    run_add_relu(built := add_relu())
    shutil.rmtree(cold)
    with warning_count(0):
        run_add_relu(built)
        run_add_relu(add_relu(dims=(3, 5)))
    forget()
    assert {entry.kind for entry in cache.current_store().entries()} == {"plan", "kernel"}


def test_a_path_that_cannot_be_a_folder(cold):
    cold.write_text("a file")
    before = compiles()
    with warning_count(1):
        run_add_relu(add_relu())
        run_add_relu(add_relu())
    assert compiles() == before + 1  # memory stands in


# Gives up the capabilities with which root would write to a read-only folder.
UNPRIVILEGED = "assert ctypes.CDLL(None).capset((ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()) == 0"


@pytest.mark.parametrize("is_filled", [False, True])
def test_a_read_only_folder(cold, is_filled):
    cold.mkdir()
    if is_filled:
        cache.binary_for(Stub(), "a")
    paths = [cold, *cold.rglob("*")]
    for path in paths:
        path.chmod(0o555)
    try:
        in_new_process(f"{UNPRIVILEGED}\nrun_add_relu(add_relu())\nrun_add_relu(add_relu())", warnings=1)
    finally:
        for path in paths:
            path.chmod(0o755)


def test_a_full_disk(monkeypatch):
    def cramped(folder, limit, connect=database.connect):
        opened = connect(folder, limit)
        opened._sql("PRAGMA max_page_count = 1")  # SQLite then answers any growth as it does a full disk
        return opened

    monkeypatch.setattr(database, "connect", cramped)
    with pytest.warns(RuntimeWarning, match="disk is full") as caught:
        run_add_relu(add_relu())
        run_add_relu(add_relu())
    assert len(caught) == 1


def test_writes_that_the_system_refuses_leave_the_store_sound():
    script = """
        import resource
        from tests.cache.compilers import Stub, code
        resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000))
        for at in range(12):
            assert dnnjit.cache.binary_for(Stub(nbytes=40_000), str(at)) == code(str(at), 40_000)
    """
    in_new_process(script, warnings=1)
    assert cache.current_store().verify() == [] and 0 < len(cache.current_store().entries()) < 12


@pytest.mark.parametrize("is_open", [False, True])
def test_a_stopped_writer_is_waited_for_only_once(monkeypatch, is_open):
    monkeypatch.setattr(database, "TIMEOUT", 0.05)
    cache.binary_for(Stub(), "a")
    if not is_open:
        forget()
    attempts = []
    monkeypatch.setattr(database, "is_busy", lambda error, real=database.is_busy: attempts.append(1) or real(error))
    with contextlib.closing(sqlite3.connect(database_file())) as writer, warning_count(1):
        writer.execute("BEGIN EXCLUSIVE")
        assert [cache.binary_for(Stub(), source) for source in "abc"] == list(map(code, "abc"))
    assert len(attempts) == 1
