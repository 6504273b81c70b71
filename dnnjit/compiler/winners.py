"""What tuning found for each distinct kernel on each model of device, as plain data."""

from __future__ import annotations

import json
from typing import NamedTuple, TypeAlias

from dnnjit.backends.choice import Choice

VERSION = 1


class Winner(NamedTuple):
    choice: Choice
    seconds: float


Winners: TypeAlias = dict[str, Winner]  # by the key of a unit


def to_bytes(by_model: dict[str, Winners]) -> bytes:
    def row(choice: Choice, seconds: float) -> list[object]:
        return [choice.tile, choice.split_k, sorted(choice.avoid), choice.has_exact_functions, seconds]

    rows = {model: {key: row(*each) for key, each in winners.items()} for model, winners in by_model.items()}
    return json.dumps([VERSION, rows], separators=(",", ":")).encode()


def from_bytes(data: bytes | None) -> dict[str, Winners]:
    """Empty for another version's."""
    version, *fields = json.loads(data or "[null]")
    if version != VERSION:
        return {}
    return {
        model: {
            key: Winner(Choice(tile, split, frozenset(avoid), is_exact), seconds)
            for key, (tile, split, avoid, is_exact, seconds) in rows.items()
        }
        for model, rows in fields[0].items()
    }
