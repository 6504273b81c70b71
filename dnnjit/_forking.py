"""What lets a process fork while its other threads, which the child will lack, are inside dnnjit.

Long work takes a `Lock`, which a child finds free. Short work that must not be copied half done takes `NO_FORK`,
which a fork waits for. A fork also waits for dnnjit's lazy imports, which a child could never finish.
"""

from __future__ import annotations

import _imp
import contextlib
import functools
import logging  # noqa: F401 (so that a fork takes its lock after ours, whose holders log)
import os
import sys
import threading
import time
import weakref
from types import FrameType

_IMPORT_WAIT = 10.0  # seconds, after which an import is taken to be waiting for the thread that forks

NO_FORK = threading.RLock()
_locks: set[weakref.ref[Lock]] = set()
_held_for_forks: list[contextlib.ExitStack] = []


class Lock:
    """A reentrant lock. In a forked child it is free, unless the thread that forked holds it."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        _locks.add(weakref.ref(self, _locks.discard))

    def acquire(self, blocking: bool = True) -> bool:
        return self._lock.acquire(blocking)

    def release(self) -> None:
        self._lock.release()

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *_: object) -> None:
        self._lock.release()

    def _free_if_abandoned(self) -> None:
        if self._lock.acquire(blocking=False):
            self._lock.release()
        else:
            self._lock = threading.RLock()


def _is_ours(module: object) -> bool:
    return str(module).partition(".")[0] == "dnnjit"


def _is_importing(frame: FrameType | None) -> bool | None:
    """Whether this stack is in an import of dnnjit's. None if it is not in dnnjit at all."""
    found, is_in_import = None, False
    while frame:
        is_in_import = is_in_import or frame.f_code.co_filename == "<frozen importlib._bootstrap>"
        if _is_ours(frame.f_globals.get("__name__")):
            found = found or is_in_import or frame.f_code.co_name == "<module>"
        frame = frame.f_back
    return found


def _other_threads() -> list[bool | None]:
    return [_is_importing(frame) for thread, frame in sys._current_frames().items() if thread != threading.get_ident()]


def _before() -> None:
    deadline = time.monotonic() + _IMPORT_WAIT
    while True:
        with contextlib.ExitStack() as held:
            held.enter_context(NO_FORK)
            if any(state is not None for state in _other_threads()):
                _imp.acquire_lock()  # so that no import starts between the next look and the fork
                held.callback(_imp.release_lock)
            if not any(_other_threads()) or time.monotonic() > deadline:
                _held_for_forks.append(held.pop_all())
                return
        time.sleep(0.002)


def _after() -> None:
    if _held_for_forks:  # not if this module was imported, or Ctrl-C pressed, while the fork was under way
        _held_for_forks.pop().close()


def _after_in_child() -> None:
    _after()
    for reference in list(_locks):
        if lock := reference():
            lock._free_if_abandoned()
    if sys.version_info < (3, 12):  # each cached_property has a lock, which all its objects share
        modules = [module for name, module in list(sys.modules.items()) if module and _is_ours(name)]
        for owner in {x for module in modules for x in vars(module).values() if isinstance(x, type)}:
            for member in vars(owner).values() if _is_ours(owner.__module__) else ():
                if isinstance(member, functools.cached_property):
                    vars(member)["lock"] = threading.RLock()


os.register_at_fork(before=_before, after_in_parent=_after, after_in_child=_after_in_child)
