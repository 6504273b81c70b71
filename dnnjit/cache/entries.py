"""The form of an entry, in the store and in a bundle: bytes under a string key, with a checksum over both."""

from __future__ import annotations

import hashlib

VERSION = 1
_MAGIC = b"dnnjit%d\n" % VERSION
_HEADER = len(_MAGIC) + hashlib.sha256().digest_size


def digest(text: str, length: int = 32) -> str:
    return hashlib.sha256(text.encode(errors="surrogateescape")).hexdigest()[:length]


def seal(key: str, payload: bytes) -> bytes:
    return _MAGIC + hashlib.sha256(key.encode() + b"\0" + payload).digest() + payload


def unseal(key: str, entry: object) -> bytes | None:
    """The payload, or None if the entry is damaged or belongs under another key."""
    if not isinstance(entry, bytes):
        return None
    payload = entry[_HEADER:]
    return payload if seal(key, payload) == entry else None
