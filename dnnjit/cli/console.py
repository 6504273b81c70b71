"""Exit statuses and messages. Results go to standard output, and everything else to standard error."""

from __future__ import annotations

import enum
import json
import sys
from collections.abc import Iterable

from dnnjit._errors import CompileError
from dnnjit._text import printable


class Status(enum.IntEnum):
    DONE = 0
    FAILED = 1  # a check or a build
    BAD_INPUT = 2
    INTERRUPTED = 130

    @classmethod
    def of(cls, *, failed: object, bad_input: object = False) -> Status:
        return cls.FAILED if failed else cls.BAD_INPUT if bad_input else cls.DONE


def say(*parts: object) -> None:
    """One line, whatever the names in it hold."""
    print(*map(printable, parts), flush=True)


def say_json(document: object) -> None:
    print(json.dumps(document, indent=1, allow_nan=False), flush=True)


def note(message: object) -> None:
    print(printable(message), file=sys.stderr, flush=True)


def message_and_log(error: object) -> tuple[str, str]:
    """A compiler's log is the only part of an error whose line breaks are its own."""
    log = error.log.strip()[:2000].rstrip() if isinstance(error, CompileError) else ""
    return str(error).removesuffix(f"\n{log}" if log else ""), log


def complain(error: object, origin: str = "dnnjit", log: str = "") -> None:
    if isinstance(error, OSError) and error.strerror:
        error = f"{error.filename}: {error.strerror}" if error.filename not in (None, origin) else error.strerror
    message, own_log = message_and_log(error)
    for line in (f"{origin}: error: {message}", *(log or own_log).expandtabs().splitlines()):
        note(line)


def show_warning(message: Warning | str, *where: object, **more: object) -> None:
    note(f"dnnjit: warning: {message}")


def counted(number: int, noun: str, plural: str = "") -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def size(nbytes: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if nbytes < 1024:
            return f"{nbytes:.4g} {unit}"
        nbytes /= 1024
    return f"{nbytes:.4g} GiB"


def say_fields(fields: Iterable[tuple[str, object]], indent: str = "") -> None:
    for label, value in fields:
        say(f"{indent}{label:<12}{value}")
