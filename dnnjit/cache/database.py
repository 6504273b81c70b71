"""diskcache, held to raw bytes under string keys. Importing this is slow, so it waits for the first lookup."""

from __future__ import annotations

import contextlib
import sqlite3
import time
from pathlib import Path
from typing import Any

import diskcache

TIMEOUT = 10.0  # seconds behind another writer


class _RawDisk(diskcache.Disk):  # type: ignore[misc]
    """Never pickles or unpickles, and never follows a row to a file."""

    def get(self, key: object, raw: bool) -> object:
        return key

    def store(self, value: bytes, read: bool, key: object = None) -> tuple[int, int, None, bytes]:
        return 0, diskcache.core.MODE_RAW, None, value

    def fetch(self, mode: int, filename: str | None, value: object, read: bool) -> object:
        return value if mode == diskcache.core.MODE_RAW else None

    def remove(self, file_path: str) -> None:
        pass


class _Cache(diskcache.Cache):  # type: ignore[misc]
    def drop_tag_index(self) -> None:
        """There is none. The constructor would try this just once, and fail if another process was writing."""


def connect(folder: Path, limit: int) -> Any:
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    # diskcache's constructor would wait behind a stopped writer for a minute, whatever its timeout.
    with contextlib.closing(sqlite3.connect(folder / diskcache.core.DBNAME, timeout=TIMEOUT)) as probe:
        probe.execute("BEGIN IMMEDIATE")
    return _Cache(
        folder,
        timeout=TIMEOUT,
        disk=_RawDisk,
        size_limit=limit,
        eviction_policy="least-recently-used",
        cull_limit=4,
        # Unlike a write-ahead log, a journal holds no lock and no mapping between calls. So a fork is safe, and a
        # file that is cut short gives an error rather than SIGBUS.
        sqlite_journal_mode="truncate",
        sqlite_mmap_size=0,
        sqlite_synchronous=0,  # what a power cut damages is found by the checksums, and made again
        sqlite_cache_size=256,
    )


def read(cache: Any, key: str) -> object:
    """As `cache.get`, which would hold the write lock from before the lookup, even for a miss, until after it."""
    rows = cache._sql("SELECT rowid, value FROM Cache WHERE key = ? AND raw = 1", (key,)).fetchall()
    if not rows:
        return None
    try:
        cache._sql("UPDATE Cache SET access_time = ? WHERE rowid = ?", (time.time(), rows[0][0]))
    except sqlite3.OperationalError as error:  # a full disk need not cost a hit
        if is_busy(error):
            raise
    return rows[0][1] or b""


def is_busy(error: Exception) -> bool:
    return isinstance(error, diskcache.Timeout) or _code(error) == sqlite3.SQLITE_BUSY


def is_damage(error: Exception) -> bool:
    """Whether the file's contents are at fault, rather than the place where it lies."""
    if isinstance(error, sqlite3.OperationalError):
        return _code(error) in (sqlite3.SQLITE_ERROR, 0)  # a table is missing, or its text cannot be decoded
    return isinstance(error, sqlite3.DatabaseError | TypeError | ValueError | KeyError)


def _code(error: Exception) -> int:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


def discard(folder: Path) -> None:
    for suffix in ("", "-journal", "-wal", "-shm"):
        (folder / (diskcache.core.DBNAME + suffix)).unlink(missing_ok=True)
