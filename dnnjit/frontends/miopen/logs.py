"""Finding MIOpenDriver commands in scripts, notes and raw logs."""

from __future__ import annotations

import ast
import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from dnnjit.frontends.miopen.flags import CUT_SHORT, is_command

_COLOUR = re.compile(r"\x1b\[[0-9;]*[mK]")
_PROGRAM = re.compile(r"MIOpenDriver(?:\.exe)?[\"']?:?(?=\s)", re.IGNORECASE)
# Word processors turn hyphens into dashes. Those are found as flags, so that they are refused and not lost.
_FLAG = r"(?:[-\u2010-\u2015\u2212]\\?[^\s\d>-]|(?:--|[\u2010-\u2015])[A-Za-z]\w+)(?=[\s=]|$)"
_FIRST_FLAG = re.compile(rf"(?<![^\s\"'>]){_FLAG}")
_ONLY_FLAGS = re.compile(rf"(?:{_FLAG}[\s=]+\S+\s*)+")
_REDIRECTION = re.compile(rf"(?:\s[\d&]?[<>]++&?\s*[^\s;|&]++)+(?=\s+{_FLAG})")
# Where a command ends within a line: at a shell operator, or the quote of a string that it stands in.
_END = re.compile(r"\s\d?>|[|;&<>]|(?<=\S)[\"'](?:[,}\])]|\s*$)")
_QUOTED = re.compile(r"(?<=\s)([\"'])(\S+)\1")
_COMMENT = re.compile(r"\s#.*")
_FIELD = re.compile(r"[\"']\s*:\s*[\"']")
_STRING = re.compile(r""""(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+'""")


def _decoded(string: str) -> str:
    try:
        return str(json.loads(string) if string[0] == '"' else ast.literal_eval(string))
    except (ValueError, SyntaxError):
        return string[1:-1]


def _messages(line: str) -> Iterator[str]:
    """The line itself, or if it is a record in JSON's or Python's notation, the lines in its strings that matter."""
    if not _FIELD.search(line) or _PROGRAM.search(_STRING.sub("", line)) or line.lstrip().startswith(("#", "//")):
        yield _COLOUR.sub("", line).strip().lstrip("\ufeff")
        return
    texts = [_decoded(string) for string in _STRING.findall(line) if "-" in string or _PROGRAM.search(string)]
    if wanted := [text for text in texts if _PROGRAM.search(text) or _FIRST_FLAG.search(text)]:
        yield from (message for text in wanted for part in text.splitlines() for message in _messages(part))
    else:
        yield "{}"


def _without_mark(line: str) -> tuple[str, bool]:
    """A line's words, and whether it ends in the mark by which sh, PowerShell or cmd would continue it."""
    program = _PROGRAM.search(line)
    start = program.end() if program else 0  # a log's prefix may hold a #
    line = line[:start] + _COMMENT.sub("", line[start:]).rstrip()
    is_caret = line.endswith("^") and not line.endswith(("-^", "-\\^"))  # -^ is a flag
    if line.endswith("\\") or is_caret or (line.endswith("`") and line.count("`") % 2 and "``" not in line):
        return line[:-1], True
    return line, False


def _outline(text: str) -> list[str]:
    """What one line's log prefix has in common with the next's."""
    return re.sub(r"\d+", "0", text).split()


def _starts_with_command(line: str) -> bool:
    return any(map(is_command, line.split(maxsplit=1)[:1]))


@dataclass
class _Statement:
    """A line that may hold commands, with the lines that have continued it so far."""

    number: int
    text: str
    expects_more: bool

    def continuation(self, line: str) -> str | None:
        """What the line adds, without its prompt or log prefix. Flags continue a command with or without a mark."""
        if _PROGRAM.search(line) or _starts_with_command(line):
            return line if self.expects_more and line.startswith(("&", "|", ";")) else None
        if flag := _FIRST_FLAG.search(line):
            prefix, flags = line[: flag.start()].strip(), line[flag.start() :]
            if prefix == "More?" or not re.search(r"\w", prefix):
                return flags
            if _ONLY_FLAGS.fullmatch(flags) and _outline(self.text)[: len(prefix.split())] == _outline(prefix):
                return flags
            if prefix.isdecimal():  # it was wrapped before a value, or within one
                return line
        lacks_value = _FIRST_FLAG.fullmatch(self.text.rsplit(maxsplit=1)[-1])
        return line if self.expects_more or lacks_value else None

    def commands(self) -> Iterator[tuple[int, str]]:
        whole = f"{self.text} {CUT_SHORT}" if self.expects_more else self.text
        bare, *named = _PROGRAM.split(whole)
        for text in named or [bare]:
            if named and "`" in bare:  # it is in Markdown's code span, or a shell's substitution
                text = text.partition("`")[0]
            text = _REDIRECTION.sub("", _QUOTED.sub(r"\2", text.replace("-\\", "-")))
            words = _END.split(text, maxsplit=1)[0].split()
            if not words or words[0].startswith("-"):
                continue
            is_known, starts_with_flag = is_command(words[0]), bool(re.match(r"--?[^\s\d-]", " ".join(words[1:2])))
            # Prose may mention the program or a command. It has no flags, and no numbers.
            has_values = len(words) == 1 or any(word.isdecimal() for word in words)
            if (named and (starts_with_flag or (is_known and has_values))) or (is_known and starts_with_flag):
                yield self.number, " ".join(words)


def find_commands(lines: Iterable[str]) -> Iterator[tuple[int, str]]:
    """The commands among the lines of a file or a raw log, each with its line number and without the program's name."""
    statement: _Statement | None = None
    for number, raw in enumerate(lines, 1):
        for message in _messages(raw):
            if not message or message.startswith(("#", "//")):
                if statement and not message:
                    statement.expects_more = False  # as in a shell; but flags may still follow
                continue
            line, is_marked = _without_mark(message)
            if statement and (more := statement.continuation(line)) is not None:
                statement.text, statement.expects_more = f"{statement.text} {more}", is_marked
                continue
            yield from statement.commands() if statement else ()
            statement = (
                _Statement(number, line, is_marked) if _PROGRAM.search(line) or _starts_with_command(line) else None
            )
    yield from statement.commands() if statement else ()
