"""Making generated C++ fit to read: names without numbers, no idle definitions, and lines that fit."""

import itertools
import re
from collections.abc import Container, Iterator

COLUMNS = 120
_GAPS = ("; ", "), ", ", ", " ? ", " && ", ") ^ ", " + ", " = ", " * ")
_DEFINITION = re.compile(r"(?://.*\n)*\S.*\n(?:[ }].*\n)*\n?")  # with the comment above it
_DEFINED = re.compile(r"(?:using|^constexpr \w+) (\w+)|(\w+) \{$|__forceinline__ [^(]*?(\w+)\(", re.MULTILINE)


def _letters(number: int) -> str:
    return (_letters(number // 26 - 1) if number >= 26 else "") + chr(ord("a") + number % 26)


def fresh(stem: str, *taken: Container[str]) -> str:
    """Things of one meaning are told apart by a letter: `scale`, `scale_b`."""
    stem = re.sub(r"\d+", lambda digits: f"_{_letters(int(digits[0]))}", stem)
    names = (f"{stem}_{_letters(at)}" if at else stem for at in itertools.count())
    return next(name for name in names if not any(name in each for each in taken))


def used_by(body: str, prelude: str) -> str:
    """The definitions that the body needs. Each may use only those above it."""
    kept, code = "", re.sub("//.*", "", body)
    for text in reversed(_DEFINITION.findall(prelude)):
        defined = _DEFINED.search(own := re.sub("//.*", "", text))
        assert defined, text
        if re.search(rf"\b{defined[defined.lastindex or 0]}\b", code):
            kept, code = text + kept, code + own
        elif text.endswith("\n\n") and not kept.startswith("\n"):
            kept = "\n" + kept
    return re.sub(r"\n{3,}", "\n\n", kept).strip()


def wrapped(line: str) -> Iterator[str]:
    """Long lines break after the weakest operator that leaves a fair piece."""
    indent = " " * (len(line) - len(line.lstrip()) + 4)
    while len(line) > COLUMNS and "//" not in line and '"' not in line:
        outside = re.sub(r"\[[^][]*\]", lambda subscript: "_" * len(subscript[0]), line)
        ends = (outside.rfind(gap, COLUMNS // 2, COLUMNS + 1) + len(gap) for gap in _GAPS)
        if not (end := next((end for end in ends if end > COLUMNS // 2), 0)):
            break
        yield line[:end].rstrip()
        line = indent + line[end:]
    yield line
