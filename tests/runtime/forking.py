"""Scenes in which the main thread forks while another is inside dnnjit. Run it with the scenes' names."""

import importlib.machinery
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np

import dnnjit
from dnnjit import cache
from dnnjit._spec import GraphSpec
from dnnjit.toolchain import cxx

X = np.arange(6, dtype=np.float32).reshape(2, 3)
PATIENCE = 60  # seconds
PARENT = os.getpid()
reached, forked = threading.Event(), threading.Event()


def pause(seconds=PATIENCE):
    """In the parent's other thread, wait here for the fork."""
    if os.getpid() == PARENT and not reached.is_set():
        reached.set()
        forked.wait(seconds)


def fork(work):
    if (child := os.fork()) == 0:
        signal.alarm(PATIENCE)
        try:
            os._exit(0 if work() else 1)
        finally:
            os._exit(2)
    return child


def both_finish(work):
    """The other thread does the work and pauses in it. The child then does the same work."""
    with ThreadPoolExecutor(1) as thread:
        other = thread.submit(work)
        assert reached.wait(PATIENCE)
        child = fork(work)
        forked.set()
        assert other.result()
    assert os.waitpid(child, 0)[1] == 0


def first_call():
    double = dnnjit.jit(lambda x: pause() or x * 2)
    both_finish(lambda: np.array_equal(double(X), 2 * X))


def lazy_import():
    run = importlib.machinery.SourceFileLoader.exec_module

    def slowly(loader, module):
        if module.__name__ == "dnnjit.frontends.jit.function":
            pause(0.3)
        run(loader, module)

    with mock.patch.object(importlib.machinery.SourceFileLoader, "exec_module", slowly):
        both_finish(lambda: callable(dnnjit.jit))


def cached_property():
    class Nodes(tuple):
        def __iter__(self):
            return pause() or super().__iter__()

    both_finish(lambda: GraphSpec((), Nodes()).key)


def compiler():
    """The children come once every descriptor for the compiler is open, and stay until it has finished."""
    start = subprocess._fork_exec
    with (
        mock.patch.object(subprocess, "_fork_exec", lambda *given: pause(0.3) or start(*given)),
        ThreadPoolExecutor(1) as thread,
    ):
        binary = thread.submit(cxx.CxxCompiler(()).compile, "int answer = 42;")
        assert reached.wait(PATIENCE)
        with multiprocessing.get_context("fork").Pool(8):
            forked.set()
            assert binary.result(PATIENCE).startswith(b"\x7fELF")


def claim():
    """A child does not keep the claim that another thread had."""

    def hold():
        with cache.current_store().claim(f"{PARENT}"):
            pause()
        return True

    both_finish(hold)


if __name__ == "__main__":
    for scene in sys.argv[1:]:
        print(scene, flush=True)
        reached.clear()
        forked.clear()
        globals()[scene]()
