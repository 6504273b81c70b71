"""Keys, counted lookups, and compiling through the store."""

from __future__ import annotations

import collections
import functools
import hashlib
import logging
import os
import re
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor  # not lazily: a fork under way would run half of its fork handlers
from pathlib import Path
from typing import NamedTuple, Protocol

from dnnjit import _settings
from dnnjit._errors import CompileError
from dnnjit._forking import Lock
from dnnjit.cache.entries import digest
from dnnjit.cache.progress import with_progress
from dnnjit.cache.store import Store, current_store

# No code that makes a plan imports from these.
UNHASHED_FOLDERS = frozenset({"__pycache__", "cli", "frontends", "interop", "profiling", "reference", "selftest"})


class Compiler(Protocol):
    @property
    def identity(self) -> str:
        """Differs whenever the same source and options could give other code. Quick, and compiles nothing.

        Raises CompileError, saying how to get the compiler, if there is none.
        """

    @property
    def options(self) -> tuple[str, ...]: ...

    def compile(self, source: str) -> bytes:
        """Calls from several threads run in parallel. Any failure, a crash included, is a CompileError."""


class CacheInfo(NamedTuple):
    hits: int  # plans and kernels that were found, in the store or in a bundle
    misses: int  # those that were not
    compiles: int


_counts: collections.Counter[str] = collections.Counter()
_counting = Lock()


def count(event: str, times: int = 1) -> None:
    with _counting:
        _counts[event] += times


def cache_info() -> CacheInfo:
    """What this process has found, missed and compiled so far."""
    return CacheInfo(*(_counts[event] for event in CacheInfo._fields))


@functools.cache
def fingerprint() -> str:
    """A hash of all the code and templates that could shape a plan."""
    hashed = hashlib.sha256()
    for root in (str(Path(__file__).parents[1]), str(_settings.template_folder())):
        for folder, inner, names in os.walk(root):
            inner[:] = sorted(set(inner) - UNHASHED_FOLDERS)
            for name in sorted(names):
                with open(os.path.join(folder, name), "rb", buffering=0) as file:
                    hashed.update(f"\0{folder[len(root) :]}/{name}\0".encode() + file.read())
    return hashed.hexdigest()[:16]


class Key:
    """What an entry is of, and the named circumstances under which it holds."""

    def __init__(self, kind: str, subject: str, circumstances: Mapping[str, str], label: str) -> None:
        self.label, self._kind, self._names = label, kind, list(circumstances)
        self._prefix = f"{kind}/{subject}/"
        self._parts = [digest(text, 16) for text in circumstances.values()]
        self.text = self._prefix + "/".join(self._parts)

    def why_missing(self, store: Store) -> str:
        others = (other.removeprefix(self._prefix).split("/") for other in store.keys(self._prefix))
        differences = [[name for name, a, b in zip(self._names, self._parts, other) if a != b] for other in others]
        if nearest := min(differences, key=len, default=None):
            return f"the nearest entry differs in {' and '.join(nearest)}"
        return f"the cache has no entry for this {'source' if self._kind == 'kernel' else 'graph'}"


def find(key: Key) -> bytes | None:
    store = current_store()
    payload = store.get(key.text)
    count("misses" if payload is None else "hits")
    log = _settings.log()
    if payload is not None:
        log.debug("hit: %s", key.label)
    elif log.isEnabledFor(logging.INFO):
        log.info("miss: %s: %s", key.label, key.why_missing(store))
    return payload


def _kernel_key(identity: str, options: Sequence[str], source: str) -> Key:
    named = re.search(r'extern "C"[^;{]*?(\w+)\s*\([^()]*\)\s*\{', source)
    circumstances = {"the compiler": identity, "the compiler's options": repr(tuple(options))}
    return Key("kernel", digest(source), circumstances, f"kernel {named[1] if named else digest(source, 8)}")


def _compile(compiler: Compiler, key: Key, source: str) -> bytes:
    store = current_store()
    if _settings.flag("DNNJIT_NO_COMPILE"):
        message = f"DNNJIT_NO_COMPILE is set, and the {key.label} is missing from {store.directory}"
        raise CompileError(f"{message}: {key.why_missing(store)}", source, compiler.options)
    with store.claim(key.text):
        if (binary := store.get(key.text)) is None:  # or another made it while we waited
            start = time.perf_counter()
            binary = compiler.compile(source)
            count("compiles")
            store.put(key.text, binary, key.label)
            _settings.log().info("compiled the %s in %.2f s", key.label, time.perf_counter() - start)
    return binary


def binaries_for(compiler: Compiler, sources: Sequence[str]) -> list[bytes]:
    """The code for each source. What the store lacks is compiled in parallel, and once among all who share it."""
    identity, options = compiler.identity, compiler.options
    keys = {source: _kernel_key(identity, options, source) for source in sources}
    found = {source: binary for source, key in keys.items() if (binary := find(key)) is not None}
    missing = sorted(keys.keys() - found.keys(), key=len, reverse=True)  # the longest jobs start first
    if len(missing) == 1:
        found[missing[0]] = _compile(compiler, keys[missing[0]], missing[0])
    elif missing:
        with ThreadPoolExecutor(_settings.cores(), "dnnjit-compile") as pool:
            binaries = pool.map(lambda source: _compile(compiler, keys[source], source), missing)
            found.update(zip(missing, with_progress(binaries, len(missing)), strict=True))
    return [found[source] for source in sources]


def binary_for(compiler: Compiler, source: str) -> bytes:
    return binaries_for(compiler, [source])[0]
