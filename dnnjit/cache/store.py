"""The store on disk. No failure of it fails a computation: it warns once, and memory stands in."""

from __future__ import annotations

import contextlib
import fcntl
import functools
import importlib
import io
import os
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from dnnjit import _settings
from dnnjit._errors import Error
from dnnjit._forking import NO_FORK
from dnnjit.cache.entries import VERSION, digest, seal, unseal

_T = TypeVar("_T")

DEFAULT_LIMIT_MB = 2048
_STAND_IN_ENTRIES = 1024
_REST = 60.0  # seconds for which a store that kept us waiting is left alone
_COMPILE_WAIT = 300.0  # seconds, after which another's compile is taken to hang

_claims: set[io.FileIO] = set()


def _drop_claims() -> None:
    """A child's copy of a descriptor would keep the claim after its holder was killed."""
    while _claims:
        _claims.pop().close()


os.register_at_fork(after_in_child=_drop_claims)


def _wait_for_claim(file: io.FileIO) -> None:
    deadline = time.monotonic() + _COMPILE_WAIT
    while time.monotonic() < deadline:
        with contextlib.suppress(BlockingIOError):
            return fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        time.sleep(0.01)
    raise TimeoutError("another's compile seems to hang")


def _database() -> Any:
    return importlib.import_module("dnnjit.cache.database")


class Entry(NamedTuple):
    key: str
    label: str  # for people
    nbytes: int
    last_used: float  # seconds since the epoch

    @property
    def kind(self) -> str:
        """plan, kernel, tuning or probe"""
        return self.key.partition("/")[0]


class Store:
    """One call at a time, and none across a fork: SQLite's record of its locks must not be copied into a child."""

    def __init__(self, directory: Path, limit: int) -> None:
        self.directory, self.limit = directory, limit
        self._folder = directory / f"v{VERSION}"
        self._cache: Any = None
        self._stand_in: dict[str, bytes] = {}
        self._has_warned = False
        self._resting_until = 0.0

    def get(self, key: str) -> bytes | None:
        if (payload := self._stand_in.get(key)) is not None:
            return payload
        if (entry := self._tolerant(lambda cache: _database().read(cache, key))) is None:
            return None
        if (payload := unseal(key, entry)) is None:
            self._warn("held a damaged entry, which will be made again")
            self._tolerant(lambda cache: cache.delete(key))
        return payload

    def put(self, key: str, payload: bytes, label: str = "") -> None:
        with NO_FORK:
            self._stand_in.pop(key, None)
            if not self._tolerant(lambda cache: cache.set(key, seal(key, payload), tag=label)):
                self._stand_in[key] = payload
                if len(self._stand_in) > _STAND_IN_ENTRIES:
                    del self._stand_in[next(iter(self._stand_in))]

    def keys(self, prefix: str) -> list[str]:
        query = "SELECT key FROM Cache WHERE key >= ? AND key < ?"
        rows = self._tolerant(lambda cache: cache._sql(query, (prefix, prefix + "\x7f")).fetchall())
        return [key for (key,) in rows or ()]

    @contextlib.contextmanager
    def claim(self, key: str) -> Iterator[None]:
        """Keep other threads and processes from making the same entry. The system frees a killed holder's claim."""
        with contextlib.ExitStack() as stack:
            try:
                self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
                path = self._folder / "locks" / digest(key, 3)  # so few names that they need no clearing away
                path.parent.mkdir(exist_ok=True)
                with NO_FORK:
                    _claims.add(file := io.FileIO(path, "a"))
                stack.callback(_claims.discard, file)
                _wait_for_claim(stack.enter_context(file))
            except OSError as error:
                _settings.log().debug("compiling without a lock: %s", error)
            yield

    # The rest is for looking after the store, and so reports failure.

    def entries(self) -> list[Entry]:
        """The most recently used first. Listing does not count as use."""
        query = "SELECT key, tag, length(value), access_time FROM Cache ORDER BY access_time DESC"
        rows = self._strict(lambda cache: cache._sql(query).fetchall())
        return [Entry(str(key), str(tag or ""), nbytes or 0, used or 0.0) for key, tag, nbytes, used in rows]

    def volume(self) -> int:
        """Bytes on disk."""
        return int(self._strict(lambda cache: cache.volume()))

    def verify(self) -> list[str]:
        """Remove the damaged entries, and give their keys."""

        def sweep(cache: Any) -> list[str]:
            if (verdict := cache._sql("PRAGMA integrity_check").fetchone()[0]) != "ok":
                raise ValueError(verdict)
            rows = cache._sql("SELECT rowid, key, value FROM Cache")
            damaged = [(row, str(key)) for row, key, value in rows if unseal(str(key), value) is None]
            for row, _ in damaged:
                cache._sql("DELETE FROM Cache WHERE rowid = ?", (row,))
            return [key for _, key in damaged]

        return self._strict(sweep)

    def clear(self) -> int:
        """Remove every entry, and say how many there were. Nothing else in the directory is touched."""
        with NO_FORK:
            self._stand_in.clear()
            try:
                return int(self._attempt(lambda cache: cache.clear()))
            except Exception as error:
                raise Error(f"the cache in {self.directory} cannot be cleared: {error}") from error

    def _call(self, action: Callable[[Any], _T]) -> _T:
        try:
            if self._cache is None:
                self._cache = _database().connect(self._folder, self.limit)
            return action(self._cache)
        except BaseException:
            cache, self._cache = self._cache, None
            if cache is not None:
                cache.close()
            raise

    def _attempt(self, action: Callable[[Any], _T]) -> _T:
        """A second try, on a new connection, gets past a folder that was deleted and a database that is damaged."""
        database = _database()
        try:
            return self._call(action)
        except Exception as error:
            if database.is_busy(error):
                self._resting_until = time.monotonic() + _REST
                raise TimeoutError("another process keeps it locked") from error
            if database.is_damage(error):
                database.discard(self._folder)
                self._warn(f"was damaged ({error}), and has been started afresh")
        return self._call(action)

    def _tolerant(self, action: Callable[[Any], _T]) -> _T | None:
        with NO_FORK:
            if time.monotonic() < self._resting_until:
                return None
            try:
                return self._attempt(action)
            except Exception as error:
                self._warn(f"cannot be used ({error}), so kernels will not be kept; set DNNJIT_CACHE_DIR to move it")
                return None

    def _strict(self, action: Callable[[Any], _T]) -> _T:
        with NO_FORK:
            try:
                return self._call(action)
            except Exception as error:
                raise Error(f"the cache in {self.directory} cannot be read: {error}") from error

    def _warn(self, what: str) -> None:
        message = f"dnnjit's cache in {self.directory} {what}"
        with NO_FORK:
            has_warned, self._has_warned = self._has_warned, True
        if has_warned:
            _settings.log().debug("%s", message)
        else:
            warnings.warn(message, RuntimeWarning, stacklevel=2)


@functools.lru_cache(4)
def _store(directory: str, limit_mb: int) -> Store:
    if not directory:
        import platformdirs

        directory = platformdirs.user_cache_dir("dnnjit")
    return Store(Path(os.path.abspath(os.path.expandvars(os.path.expanduser(directory)))), limit_mb << 20)


def current_store() -> Store:
    """The one that DNNJIT_CACHE_DIR and DNNJIT_CACHE_LIMIT_MB describe now."""
    limit_mb = _settings.number("DNNJIT_CACHE_LIMIT_MB", 2**30) or DEFAULT_LIMIT_MB
    with NO_FORK:
        return _store(os.environ.get("DNNJIT_CACHE_DIR", ""), limit_mb)
