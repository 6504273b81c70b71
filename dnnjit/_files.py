"""Writing files at paths that users give."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path

from dnnjit._errors import Error


def check_replaceable(path: Path, kind: str, is_of_kind: Callable[[bytes], object]) -> None:
    """An output may replace only an empty file or one of its own kind, which is told by its first bytes."""
    if not path.exists():
        return
    if path.is_file():
        with path.open("rb") as file:
            if not (head := file.read(4096)) or is_of_kind(head):
                return
    raise Error(f"{path} exists and is not {kind}, so it is left alone; give another name, or remove it first")


def write_whole(path: Path, data: bytes) -> None:
    """Readers see the old file or the new one, never a part."""
    partial = path.with_name(f".{path.name}.{os.urandom(6).hex()}")
    try:
        partial.write_bytes(data)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
