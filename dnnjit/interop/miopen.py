"""MIOpenDriver command lines as graphs.

for problem in problems("convfp16 -n 8 -c 64 -H 56 -W 56 -k 64 -y 3 -x 3 -p 1 -q 1 -F 1", fuse=["bias", "relu"]):
    problem.graph.build()
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence

from dnnjit._errors import GraphError
from dnnjit.interop.miopen_flags import Command, is_command
from dnnjit.interop.miopen_layers import Changes
from dnnjit.interop.miopen_problems import BUILDERS, Problem, Reading
from dnnjit.runtime.handle import Handle

__all__ = ["Problem", "find_commands", "problems"]

_COLOUR = re.compile(r"\x1b\[[0-9;]*[mK]")
_PROGRAM = re.compile(r"MIOpenDriver(?:\.exe)?[\"']?:?(?=\s)", re.IGNORECASE)
# Where a command ends within a line: at a shell operator, a comment, or the quote of a string that it stands in.
_END = re.compile(r"\s\d?>|[|;&<>`]|\s#|(?<=\S)[\"'](?:[,}\])]|\s*$)")
_QUOTED = re.compile(r"(?<=\s)([\"'])(\S+)\1")


def _joined(lines: Iterable[str]) -> Iterator[tuple[int, str]]:
    """Each line's number and text, with the lines that a backslash continues it on."""
    parts: list[str] = []
    number = 0
    for number, line in enumerate(lines, 1):
        line = line.strip().lstrip("\ufeff")
        parts.append(line.removesuffix("\\"))
        if not line.endswith("\\"):
            yield number + 1 - len(parts), " ".join(parts)
            parts = []
    if parts:
        yield number + 1 - len(parts), " ".join(parts)


def find_commands(lines: Iterable[str]) -> Iterator[tuple[int, str]]:
    """The commands among the lines of a file or a raw log, each with its line number and without the program's name."""
    for number, line in _joined(lines):
        if line.startswith(("#", "//")):
            continue
        bare, *named = _PROGRAM.split(_COLOUR.sub("", line))
        for text in named or [bare]:
            words = _END.split(_QUOTED.sub(r"\2", text.replace("-\\", "-")), maxsplit=1)[0].split()
            if not words or words[0].startswith("-"):
                continue
            is_known, starts_with_flag = is_command(words[0]), bool(re.match(r"--?[^\s\d-]", " ".join(words[1:2])))
            # Prose may mention the program or a command. It has no flags, and no numbers.
            has_values = len(words) == 1 or any(word.isdecimal() for word in words)
            if (named and (starts_with_flag or (is_known and has_values))) or (is_known and starts_with_flag):
                yield number, " ".join(words)


def problems(
    line: str,
    handle: Handle | None = None,
    *,
    batch: int | None = None,
    layout: str | None = None,
    fuse: Sequence[str] = (),
) -> list[Problem]:
    """One validated graph for each direction that a command asks for.

    `batch` and `layout` replace the line's own. The steps in `fuse`, such as "bias" and "relu", follow a forward pass.
    """
    words = next((text for _, text in find_commands(line.splitlines())), line).split()
    if not words:
        raise GraphError("the MIOpenDriver command is empty")
    return command_problems(Command(words), Changes(batch, layout, tuple(fuse)), handle)


def command_problems(command: Command, changes: Changes, handle: Handle | None) -> list[Problem]:
    return list(BUILDERS[command.base](Reading(command, changes, handle)))
