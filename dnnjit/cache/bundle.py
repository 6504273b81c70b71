"""Bundles: entries in one read-only ZIP file, under keys that depend on neither the compiler nor dnnjit's release."""

from __future__ import annotations

import functools
import io
import os
import re
import warnings
from collections.abc import Mapping
from pathlib import Path

from dnnjit._errors import Error
from dnnjit._files import check_replaceable
from dnnjit._files import write_whole as write_whole
from dnnjit._forking import NO_FORK
from dnnjit.cache.entries import seal, unseal

_FORMAT = b"dnnjit bundle 1"
MAX_ENTRY_BYTES = 2**28
SERIALIZED_GRAPH = "graph.json"
_START = re.compile(rb"PK\x03\x04.{26}code/[\w-]+/[0-9a-f]{32}", re.DOTALL)  # the first entry's header and key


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
        # zipfile stops early at some damage to its list of entries. The count is in the record before the comment.
        stated = int.from_bytes(data[-len(_FORMAT) - 12 :][:2], "little")
        if data.endswith(_FORMAT) and stated != min(len(self.keys), 0xFFFF):
            raise Error(f"{name} is damaged: it lists {len(self.keys):,} of its {stated:,} entries")

    def get(self, key: str) -> bytes | None:
        if key not in self.keys:
            return None
        with NO_FORK:  # the archive has a lock of its own
            try:
                with self._archive.open(key) as file:
                    payload = unseal(key, file.read(MAX_ENTRY_BYTES))
            except Exception:  # zipfile and zlib answer damage with many kinds
                payload = None
            if payload is None:
                self.warn(f"has a damaged entry, {key}")
        return payload

    def damaged_keys(self) -> list[str]:
        return [key for key in sorted(self.keys) if self.get(key) is None]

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


def check_bundle_path(path: Path) -> None:
    """A bundle may replace a bundle, even a damaged one, but not a serialized graph."""

    def is_bundle(head: bytes) -> bool:
        try:
            return head.startswith(b"PK") and SERIALIZED_GRAPH not in Bundle(path.read_bytes(), "").keys
        except Error:
            return bool(_START.match(head))

    check_replaceable(path, "a bundle", is_bundle)


def write_bundle(path: str | os.PathLike[str], entries: Mapping[str, bytes]) -> None:
    try:
        check_bundle_path(Path(path))
        write_whole(Path(path), pack_bundle(entries))
    except (OSError, ValueError, Error) as error:
        raise Error(f"the bundle {path} cannot be written: {error}") from error


def read_bundle(path: str) -> Bundle:
    """Read whole, so that it holds no descriptor to share with a fork, and outlives the file's replacement."""
    try:
        if not Path(path).is_file():
            raise FileNotFoundError(f"there is no file {path}")
        return Bundle(Path(path).read_bytes(), f"the bundle {path}")
    except OSError as error:
        raise Error(str(error)) from error


@functools.lru_cache(64)
def _opened(path: str) -> Bundle | None:
    try:
        return read_bundle(path)
    except Error as error:
        warnings.warn(f"a bundle in DNNJIT_BUNDLE is left out: {error}", RuntimeWarning, stacklevel=2)
        return None


def bundle_paths() -> list[str]:
    return list(filter(None, os.environ.get("DNNJIT_BUNDLE", "").split(os.pathsep)))


def current_bundles() -> list[Bundle]:
    """The usable ones in DNNJIT_BUNDLE, in order."""
    with NO_FORK:
        return [bundle for path in bundle_paths() if (bundle := _opened(path))]
