"""Bundles: entries in one read-only ZIP file, under keys that depend on neither the compiler nor dnnjit's release."""

from __future__ import annotations

import functools
import io
import os
import threading
import warnings
from collections.abc import Mapping
from pathlib import Path

from dnnjit._errors import Error
from dnnjit.cache.entries import seal, unseal

_FORMAT = b"dnnjit bundle 1"
MAX_ENTRY_BYTES = 2**28

_lock = threading.RLock()
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


class Bundle:
    """Raises Error unless `data` is a bundle. A damaged entry is a miss, with one warning for the whole bundle."""

    def __init__(self, data: bytes, name: str) -> None:
        import zipfile

        self.name, self._has_warned = name, False
        try:
            self._archive = zipfile.ZipFile(io.BytesIO(data))
        except (zipfile.BadZipFile, ValueError, NotImplementedError) as error:
            raise Error(f"{name} is not in dnnjit's format, or is cut short ({error})") from error
        if self._archive.comment != _FORMAT:
            raise Error(f"{name} has the format {self._archive.comment[:40]!r}, and this dnnjit reads {_FORMAT!r}")
        self.keys = frozenset(self._archive.namelist())

    def get(self, key: str) -> bytes | None:
        if key not in self.keys:
            return None
        with _lock:
            try:
                with self._archive.open(key) as file:
                    payload = unseal(key, file.read(MAX_ENTRY_BYTES))
            except Exception:  # zipfile and zlib answer damage with many kinds
                payload = None
            if payload is None:
                self.warn(f"has a damaged entry, {key}")
        return payload

    def warn(self, what: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(f"{self.name} {what}", RuntimeWarning, stacklevel=2)


def pack_bundle(entries: Mapping[str, bytes]) -> bytes:
    """The same entries always give the same bytes."""
    import zipfile

    with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
        archive.comment = _FORMAT
        for key in sorted(entries):
            archive.writestr(zipfile.ZipInfo(key), seal(key, entries[key]), zipfile.ZIP_DEFLATED)
    return packed.getvalue()


def write_whole(path: Path, data: bytes) -> None:
    """Readers see the old file or the new one, never a part."""
    partial = path.with_name(f".{path.name}.{os.urandom(6).hex()}")
    try:
        partial.write_bytes(data)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_bundle(path: str | os.PathLike[str], entries: Mapping[str, bytes]) -> None:
    try:
        write_whole(Path(path), pack_bundle(entries))
    except (OSError, ValueError) as error:
        raise Error(f"the bundle {path} cannot be written: {error}") from error


@functools.lru_cache(64)
def _opened(path: str) -> Bundle | None:
    # Read whole, so that it holds no descriptor to share with a fork, and outlives the file's replacement.
    try:
        if not Path(path).is_file():
            raise FileNotFoundError(f"there is no file {path}")
        return Bundle(Path(path).read_bytes(), f"the bundle {path}")
    except (OSError, Error) as error:
        warnings.warn(f"a bundle in DNNJIT_BUNDLE is left out: {error}", RuntimeWarning, stacklevel=2)
        return None


def current_bundles() -> list[Bundle]:
    """The usable ones in DNNJIT_BUNDLE, in order."""
    paths = filter(None, os.environ.get("DNNJIT_BUNDLE", "").split(os.pathsep))
    with _lock:
        return [bundle for path in paths if (bundle := _opened(path))]
