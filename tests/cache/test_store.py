"""Keys, eviction, logging and sharing."""

import logging
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import dnnjit
from dnnjit import _settings, cache
from tests.cache.compilers import Stub, code
from tests.runtime.helpers import finish, in_new_process, start
from tests.sweeps import slow

pytestmark = [pytest.mark.usefixtures("cold"), pytest.mark.filterwarnings("error::RuntimeWarning")]


def test_a_source_is_compiled_once_and_counted():
    compiler, before = Stub(), dnnjit.cache_info()
    assert cache.binaries_for(compiler, ["a", "b", "a"]) == [code("a"), code("b"), code("a")]
    assert cache.binary_for(compiler, "b") == code("b")
    assert [now - then for now, then in zip(dnnjit.cache_info(), before)] == [1, 2, 2]


@pytest.mark.parametrize(
    ("changed", "named"),
    [({"identity": "stub 2"}, "differs in the compiler"), ({"options": ("-O3",)}, "differs in the compiler's options")],
)
def test_a_changed_compiler_or_option_is_a_miss_that_says_so(caplog, changed, named):
    caplog.set_level(logging.INFO, "dnnjit")
    cache.binary_for(Stub(), "a")
    assert "no entry for this source" in caplog.messages[0]
    caplog.clear()
    cache.binary_for(other := Stub(**changed), "a")
    assert other.runs == 1 and caplog.messages[0].endswith(named)


def test_the_log_level_variable(monkeypatch):
    script = """
        import contextlib, io
        from tests.cache.compilers import Stub
        with contextlib.redirect_stderr(sys.stdout):
            dnnjit.cache.binary_for(Stub(), 'extern "C" void scale(int n) {}')
    """
    assert "dnnjit: miss: kernel scale" in in_new_process(script, DNNJIT_LOG_LEVEL="info")
    monkeypatch.setenv("DNNJIT_LOG_LEVEL", "loud")
    with pytest.raises(dnnjit.Error, match="DNNJIT_LOG_LEVEL is 'loud'"):
        _settings.log()


def test_no_compile_serves_hits_and_names_what_is_missing(monkeypatch):
    cache.binary_for(compiler := Stub(), "a")
    monkeypatch.setenv("DNNJIT_NO_COMPILE", "1")
    assert cache.binary_for(compiler, "a") == code("a")
    with pytest.raises(dnnjit.CompileError, match="DNNJIT_NO_COMPILE is set, and the kernel scale is missing"):
        cache.binary_for(compiler, 'extern "C" __global__ void __launch_bounds__(256) scale(float* x) {}')
    assert compiler.runs == 1


def test_the_least_recently_used_are_evicted(monkeypatch):
    monkeypatch.setenv("DNNJIT_CACHE_LIMIT_MB", "1")
    compiler = Stub(nbytes=50_000)
    for at in range(60):
        cache.binary_for(compiler, "favourite")
        cache.binary_for(compiler, f"passing {at}")
    assert compiler.runs == 61
    store = cache.current_store()
    assert sum(path.stat().st_size for path in store.directory.rglob("*")) < 1.2 * store.limit
    cache.binaries_for(compiler, ["passing 59", "passing 0"])
    assert compiler.runs == 62


def test_listing_and_clearing(cold):
    cache.binary_for(compiler := Stub(), 'extern "C" void scale(int n) {}')
    (bystander := cold / "README.md").write_text("mine")
    store = cache.current_store()
    (entry,) = store.entries()
    assert (entry.kind, entry.label) == ("kernel", "kernel scale") and entry.nbytes >= compiler.nbytes
    assert store.verify() == [] and store.entries() == [entry]
    assert store.clear() == 1 and store.entries() == [] and bystander.read_text() == "mine"


def test_kernels_compile_in_parallel(monkeypatch):
    monkeypatch.setattr(_settings, "cores", lambda: 3)
    barrier = threading.Barrier(3, timeout=30)

    class Meeting(Stub):
        def compile(self, source):
            barrier.wait()
            return code(source)

    assert cache.binaries_for(Meeting(), "abc") == list(map(code, "abc"))


def test_a_failed_compile_keeps_the_others():
    class Picky(Stub):
        def compile(self, source):
            if source == "x":
                raise dnnjit.CompileError("refused")
            return super().compile(source)

    with pytest.raises(dnnjit.CompileError, match="refused"):
        cache.binaries_for(compiler := Picky(), ["longer", "x"])
    assert cache.binary_for(compiler, "longer") == code("longer") and compiler.runs == 1


@pytest.mark.parametrize("processes", [3, slow(8)])
def test_processes_of_eight_threads_compile_each_source_once(processes, tmp_path):
    script = f"""
        from concurrent.futures import ThreadPoolExecutor
        from tests.cache.compilers import Stub, code
        import time
        Path({str(tmp_path)!r}, f"ready{{os.getpid()}}").touch()
        while len(list(Path({str(tmp_path)!r}).glob("ready*"))) < {processes}:
            time.sleep(0.01)
        compiler = Stub(seconds=0.05, journal={str(tmp_path / "journal")!r})
        def work(thread):
            for source in "abcdef"[thread % 6 :] + "abcdef":
                assert dnnjit.cache.binary_for(compiler, source) == code(source)
        list(ThreadPoolExecutor(8).map(work, range(8)))
    """
    for process in [start(script) for _ in range(processes)]:
        finish(process)
    assert sorted((tmp_path / "journal").read_text().split()) == list("abcdef")


def test_waiters_go_on_when_the_compiling_process_is_killed(tmp_path):
    journal = tmp_path / "journal"
    script = f"""
        from tests.cache.compilers import Stub
        dnnjit.cache.binary_for(Stub(seconds=600, journal={str(journal)!r}), "a")
    """
    with start(script) as holder, ThreadPoolExecutor(3) as waiters:
        try:
            while not journal.exists():
                assert holder.poll() is None
                time.sleep(0.02)
            compiler = Stub()
            results = [waiters.submit(cache.binary_for, compiler, "a") for _ in range(3)]
            time.sleep(0.2)
            assert compiler.runs == 0
        finally:
            holder.send_signal(signal.SIGKILL)
        assert [result.result(60) for result in results] == [code("a")] * 3 and compiler.runs == 1


def test_forking_while_other_threads_use_the_store():
    script = """
        import itertools, threading
        from tests.cache.compilers import Stub, code
        dnnjit.cache.binary_for(Stub(), "first")
        def churn(name):
            for at in itertools.takewhile(lambda _: not done, itertools.count()):
                dnnjit.cache.binary_for(Stub(), f"{name} {at}")
        done = False
        threads = [threading.Thread(target=churn, args=(name,)) for name in "ab"]
        for thread in threads:
            thread.start()
        for at in range(6):
            if (child := os.fork()) == 0:
                compiler = Stub()
                found = [dnnjit.cache.binary_for(compiler, source) for source in ("first", f"child {at}")]
                os._exit(0 if found == [code("first"), code(f"child {at}")] and compiler.runs == 1 else 1)
            assert os.waitpid(child, 0)[1] == 0
        done = True
        for thread in threads:
            thread.join()
    """
    in_new_process(script)
    cache.binaries_for(compiler := Stub(), [f"child {at}" for at in range(6)])
    assert compiler.runs == 0 and cache.current_store().verify() == []


def test_the_folder_is_private(cold):
    cache.binary_for(Stub(), "a")
    assert all(os.stat(folder).st_mode & 0o077 == 0 for folder in cold.iterdir())
