"""The cpu device's threads, on kernels written by hand."""

import ctypes
import dataclasses
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import dnnjit
from dnnjit import _settings, cache
from dnnjit.runtime.devices.base import Call
from dnnjit.runtime.devices.cpu import CpuDevice
from dnnjit.runtime.handle import open_device
from dnnjit.toolchain.cxx import CxxCompiler, load_library
from tests.runtime.helpers import in_new_process

SOURCE = """
typedef unsigned long word;
// Adds an element from the far end of the last launch's result, by way of scratch.
extern "C" void step(const word* a, long task, char* scratch) {
    volatile long* own = (long*)(scratch + a[3] - 8);
    *own = ((long*)a[0])[a[2] - 1 - task];
    for (int i = 0; i < task % 7 * 50; ++i) asm volatile("");
    __atomic_fetch_add((long*)a[1] + task, *own + 1 + (word)scratch % 64, __ATOMIC_RELAXED);
}
// Ends only when every task has begun, which takes as many threads as tasks.
extern "C" int usleep(unsigned);
extern "C" void meet(const word* a, long, char*) {
    long* state = (long*)a[0];
    __atomic_add_fetch(state, 1, __ATOMIC_SEQ_CST);
    for (int i = 0; i < 20000 && __atomic_load_n(state, __ATOMIC_SEQ_CST) < (long)a[1]; ++i) usleep(1000);
    if (__atomic_load_n(state, __ATOMIC_SEQ_CST) == (long)a[1]) __atomic_add_fetch(state + 1, 1, __ATOMIC_SEQ_CST);
}
"""


def kernel(name, threads):
    device = CpuDevice([dataclasses.replace(open_device("cpu").target, threads=threads)])
    return device, device.load(cache.binary_for(device.compiler, SOURCE), name)


def chain(threads, tasks, launches=12, scratch=64, repeats=1):
    device, function = kernel("step", threads)
    rows = np.zeros((launches + 1, tasks), np.int64)
    fields = [x for at in range(launches) for x in (rows[at].ctypes.data, rows[at + 1].ctypes.data, tasks, scratch)]
    calls = [Call(function, (tasks, 1, 1), (1, 1, 1), scratch, 4 * at, ()) for at in range(launches)]
    run = device.prepare(calls, (ctypes.c_uint64 * len(fields))(*fields))
    for _ in range(repeats):
        rows[0], rows[1:] = np.arange(tasks), 0
        run(0)
        np.testing.assert_array_equal(rows[-1], np.arange(tasks) + launches)


def meet(threads):
    device, function = kernel("meet", threads)
    state = np.zeros(2, np.int64)
    slots = (ctypes.c_uint64 * 2)(state.ctypes.data, threads)
    device.prepare([Call(function, (threads, 1, 1), (1, 1, 1), 0, 0, ())], slots)(0)
    return state[1] == threads


@pytest.mark.parametrize("threads", [1, 2, 3, 8])
@pytest.mark.parametrize("tasks", [1, 2, 7, 100, 20_001])
def test_each_task_runs_once_and_launches_run_in_order(threads, tasks):
    chain(threads, tasks, repeats=1 if tasks > 100 else 30)


def test_scratch_grows_and_is_each_threads_own():
    for scratch in (64, 4 << 20, 128):
        chain(4, 500, scratch=scratch)


def test_tasks_run_at_the_same_time():
    assert meet(4)


def test_concurrent_callers():
    with ThreadPoolExecutor(4) as callers:
        list(callers.map(lambda tasks: chain(3, tasks, repeats=20), [5, 64, 300, 1000] * 2))


def test_a_forked_child_starts_threads_of_its_own():
    script = """
        from tests.runtime.test_pool import chain, meet
        assert meet(3)
        if (child := os.fork()) == 0:
            chain(3, 100)
            os._exit(0 if meet(3) else 1)
        print(os.waitpid(child, 0)[1], meet(3))
    """
    assert in_new_process(script) == "0 True"


def test_the_thread_count_follows_the_variable_then_affinity(monkeypatch):
    monkeypatch.setenv("DNNJIT_NUM_THREADS", "5")
    assert open_device("cpu").target.threads == 5
    monkeypatch.delenv("DNNJIT_NUM_THREADS")
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {3})
    assert open_device("cpu").target.threads == 1


@pytest.mark.parametrize("text", ["0", "-1", "two", "1.5", "100000"])
def test_a_bad_thread_count_is_named(monkeypatch, text):
    monkeypatch.setenv("DNNJIT_NUM_THREADS", text)
    with pytest.raises(dnnjit.Error, match="DNNJIT_NUM_THREADS"):
        dnnjit.create_handle("cpu")


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/", {"cpu.max": "250000 100000"}, 3),
        ("0::/a/b", {"a/cpu.max": "200000 100000", "a/b/cpu.max": "max 100000"}, 2),
        ("4:cpu,cpuacct:/job", {"cpu/job/cpu.cfs_quota_us": "50000", "cpu/job/cpu.cfs_period_us": "100000"}, 1),
        ("4:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, _settings.MAX_THREADS),
    ],
)
def test_control_group_quotas(tmp_path, membership, files, cores):
    for name, text in {"membership": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert _settings._cgroup_cores(tmp_path, tmp_path / "membership") == cores


def test_libraries_loaded_in_turn_stay_distinct():
    binaries = cache.binaries_for(CxxCompiler([]), [f'extern "C" int f() {{ return {n}; }}' for n in range(2)])
    libraries = [load_library(binaries[at % 2]) for at in range(6)]
    assert [library.f() for library in libraries] == [0, 1] * 3
    with pytest.raises(dnnjit.DeviceError, match="could not be loaded"):
        load_library(b"not a library")


def test_a_compile_error_keeps_source_options_and_log():
    with pytest.raises(dnnjit.CompileError, match="undeclared_name") as caught:
        CxxCompiler(["-O1"]).compile("int x = undeclared_name;")
    error = caught.value
    assert error.source == "int x = undeclared_name;" and "-O1" in error.options and "undeclared_name" in error.log


def test_a_missing_or_crashing_compiler_is_named(monkeypatch, tmp_path):
    monkeypatch.setenv("CXX", str(crashing := tmp_path / "crashing"))
    with pytest.raises(dnnjit.CompileError, match=r"CXX names .* not found"):
        cache.binary_for(CxxCompiler([]), "")
    crashing.write_text('#!/bin/sh\n[ "$1" = --version ] || kill -SEGV $$\n')
    crashing.chmod(0o755)
    with pytest.raises(dnnjit.CompileError, match="signal 11"):
        cache.binary_for(CxxCompiler([]), "")
    monkeypatch.delenv("CXX")
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(dnnjit.CompileError, match=r"install g\+\+"):
        cache.binary_for(CxxCompiler([]), "")
