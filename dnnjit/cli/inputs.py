"""Reading the FILE arguments: JSON graphs, ONNX models, files and logs of MIOpenDriver lines, and folders of these."""

from __future__ import annotations

import io
import json
import os
import re
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from dnnjit._errors import DeviceError, Error, GraphError
from dnnjit.cli.console import complain, counted, note
from dnnjit.frontends.miopen import command_problems, find_commands
from dnnjit.frontends.miopen.builders import FORWARD
from dnnjit.frontends.miopen.flags import Command, OtherCommandError
from dnnjit.frontends.miopen.layers import Changes
from dnnjit.graph.graph import Graph
from dnnjit.graph.json.format import MAX_BYTES
from dnnjit.runtime.handle import Handle, create_handle

_HEAD = 4096  # bytes that tell JSON from a log
_LONGEST_LINE = 2**20  # characters; a longer one is read in pieces, so that no file need fit in memory
_OBJECT = re.compile(r'\s*\{\s*("|$)')
_GRAPH_KEY = re.compile(r'"(nodes|tensors)"\s*:\s*\[')


@dataclass
class Job:
    origin: str  # FILE, or FILE:LINE
    graph: Graph
    count: int = 1  # how often the input holds it
    part: str = ""  # of a model that is several graphs

    @property
    def name(self) -> str:
        return self.graph.get_name() or Path(self.origin).stem + self.part


def open_handle(device: str | None) -> Handle:
    """A device that is named and missing is bad input, not a failed check."""
    try:
        return create_handle(device)
    except DeviceError as error:
        raise Error(str(error)) from error


def _shape(text: str) -> tuple[str, list[int]]:
    name, _, sizes = text.rpartition("=")
    if not name or not re.fullmatch(r"([0-9]{1,18}([,x][0-9]{1,18})*)?", sizes := sizes.replace(" ", "")):
        raise GraphError(f"--shape takes an input's name and sizes, such as pixels=1,3,224,224, not {text!r}")
    return name, list(map(int, re.findall("[0-9]+", sizes)))


def _files_in(folder: Path) -> Iterator[Path]:
    def fail(error: OSError) -> None:
        raise error

    for parent, folders, names in os.walk(folder, onerror=fail):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        paths = (Path(parent, name) for name in sorted(names) if not name.startswith("."))
        yield from filter(Path.is_file, paths)


def _is_graph(text: str) -> bool:
    """One object with a graph's keys, whole or damaged. In a log, more follows the first object."""
    if not (_OBJECT.match(text) and _GRAPH_KEY.search(text)):
        return False
    try:
        return json.JSONDecoder().raw_decode(text := text.strip())[1] == len(text)
    except (ValueError, RecursionError):
        return True


class _Rewound(io.RawIOBase):
    """What has been read of a file, then the rest: standard input cannot seek."""

    def __init__(self, start: bytes, rest: BinaryIO) -> None:
        self._parts: tuple[Any, Any] = io.BytesIO(start), rest

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        return int(self._parts[0].readinto(buffer) or self._parts[1].readinto(buffer))


class Inputs:
    """The distinct graphs in some files. What is wrong is reported at once, and reading goes on."""

    def __init__(
        self,
        paths: Sequence[Path],
        changes: Changes,
        forward_only: bool,
        handle: Handle | None,
        shapes: Sequence[str] = (),
    ) -> None:
        """With no handle the graphs are for any device, and a model's are for all shapes."""
        self._shapes, self._models, self._shaped = dict(map(_shape, shapes)), 0, set[str]()
        self._changes, self._forward_only, self._handle = changes, forward_only, handle
        self._jobs: dict[tuple[str, bool], Job] = {}
        self._seen: dict[str, list[Job]] = {}  # a training log repeats each command at every step
        self._skipped: Counter[str] = Counter()
        self._commands = self._graph_files = self.errors = 0
        for path in paths:
            found = self._found()
            try:
                for file in _files_in(path) if path.is_dir() else [path]:
                    (self._read_model if file.suffix.lower() == ".onnx" else self._read)(file)
            except OSError as error:
                self._reject(str(path), error)
            if self._found() == found:
                self._reject(str(path), "it holds no MIOpenDriver line and no JSON graph")
        if not self.errors and (unknown := self._shapes.keys() - self._shaped):
            raise GraphError(f"--shape names {', '.join(map(repr, sorted(unknown)))}, which no model has as an input")
        self.jobs = list(self._jobs.values())
        self._report()

    def _found(self) -> int:
        return self._commands + self._graph_files + self._models + self.errors

    def _reject(self, origin: str, error: object) -> None:
        self.errors += 1
        complain(error, origin)

    def _report(self) -> None:
        if self._skipped:
            names = ", ".join(f"{name} ({count:,})" for name, count in self._skipped.most_common())
            note(f"Skipped {counted(self._skipped.total(), 'line')} with commands that dnnjit lacks: {names}")
        if self._graph_files and self._changes != Changes():
            note("--batch, --layout and --fuse change MIOpenDriver lines only; JSON graphs stay as they are")
        if not self.jobs:
            reason = "--forward leaves nothing to do" if self._forward_only and not self.errors else "nothing to do"
            raise GraphError(reason)
        sources = [(self._commands, "line"), (self._graph_files, "JSON file"), (self._models, "ONNX model")]
        read = " and ".join(counted(count, noun) for count, noun in sources if count)
        note(f"Read {read}: {counted(len(self.jobs), 'distinct graph')}")

    def _add(self, origin: str, graph: Graph) -> Job:
        return self._jobs.setdefault((graph.key(), graph._is_dynamic), Job(origin, graph, 0))

    def _read_model(self, path: Path) -> None:
        try:
            import dnnjit.onnx  # noqa: F401 (it says what to install)
            from dnnjit.frontends.onnx.survey import Survey

            survey = Survey(path, self._shapes, self._handle or create_handle("cpu"), lambda x: note(f"{path}: {x}"))
            graphs = survey.at_one_shape() if self._handle else survey.for_all_shapes()
        except (Error, ImportError) as error:
            self._reject(str(path), error)
            return
        self._models += 1
        self._shaped |= survey.shapes.keys()
        for number, graph in enumerate(graphs, 1):
            job = self._add(str(path), graph)
            job.part, job.count = job.part or f" part {number}" * (len(graphs) > 1), job.count + 1

    def _read(self, path: Path) -> None:
        origin = "<stdin>" if str(path) == "-" else str(path)
        try:
            with open(sys.stdin.fileno() if str(path) == "-" else path, "rb", closefd=str(path) != "-") as file:
                encoding = json.detect_encoding(head := file.peek(_HEAD)[:_HEAD])
                is_named = path.suffix.lower() == ".json"
                may_be_graph = is_named or _OBJECT.match(head.decode(encoding, "replace"))
                data = file.read(MAX_BYTES + 1) if may_be_graph else b""
                decoded, commands = data.decode(encoding, "replace"), self._commands
                if not _is_graph(decoded):
                    text = io.TextIOWrapper(io.BufferedReader(_Rewound(data, file)), encoding, "replace")
                    self._read_lines(origin, iter(lambda: text.readline(_LONGEST_LINE), ""))
                    if self._commands > commands or not (is_named or _GRAPH_KEY.search(decoded)):
                        return
                self._add(origin, Graph.from_json(data, self._handle)).count += 1
                self._graph_files += 1
        except (Error, OSError) as error:
            self._reject(origin, error)

    def _read_lines(self, file: str, lines: Iterable[str]) -> None:
        for number, text in find_commands(lines):
            self._commands += 1
            origin = f"{file}:{number}"
            try:
                if text not in self._seen:
                    problems = command_problems(Command(text.split()), self._changes, self._handle)
                    wanted = (p for p in problems if p.direction == FORWARD or not self._forward_only)
                    self._seen[text] = [self._add(origin, problem.graph) for problem in wanted]
            except OtherCommandError:
                self._skipped[text.split()[0]] += 1
            except Error as error:
                self._seen[text] = []  # once is enough
                self._reject(origin, error)
            for job in self._seen.get(text, ()):
                job.count += 1
