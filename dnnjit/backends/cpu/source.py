"""One CPU kernel's source while it is being written: its arguments, functions and scratch memory."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from types import MappingProxyType

from dnnjit._dtypes import DataType
from dnnjit._spec import Role
from dnnjit.backends.cpu.targets import CpuTarget
from dnnjit.backends.joining import Kinds, Table
from dnnjit.backends.launch import UNNAMED, Argument, ByValue, Launch, Number, Part, Pointer, Purpose
from dnnjit.backends.templates import render
from dnnjit.ir.index import ONE, Atom, Division, Index, IndexLike, Lookup, Size, Var, below, guard
from dnnjit.ir.value import FLAG, Value

_NOTHING: Mapping[Atom, str] = MappingProxyType({})


def round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


def tile(dtype: DataType) -> Value:
    """Stands, in loads and stores, for memory that a function is handed by its caller."""
    return Value(dtype, (), ())


class Source:
    def __init__(self, target: CpuTarget, written: Iterable[Value]) -> None:
        self.target, self.lanes = target, target.vector_bytes // 4
        self.headers: set[str] = set()
        self._converted: set[str] = set()
        self.functions: list[str] = []
        self.written = {*written, FLAG}
        self.summed: set[Value] = set()  # those that a store adds to
        self._names: dict[Value | Size, str] = {}
        self._scratch = 0

    def name(self, given: Value | Size) -> str:
        """The C++ name of an argument."""
        kind = "size" if isinstance(given, Size) else "out" if given in self.written else "in"
        return self._names.setdefault(given, f"{kind}{len(self._names)}")

    def converts(self, dtype: DataType) -> None:
        """Define from_<type> and to_<type>, if it is a narrow float."""
        if dtype.is_narrow_float:
            self.headers.add("halves.h")
            self._converted.add(dtype.value)

    def index(self, index: IndexLike, known: Mapping[Atom, str] = _NOTHING) -> str:
        """C++ for an index. It needs no parentheses around it. `known` has the lookups that have been made."""
        index = Index.of(index)
        terms = [
            " * ".join([*(self._atom(x, known) for x in atoms), *([str(abs(factor))] if abs(factor) != 1 else [])])
            for atoms, factor in index.terms.items()
        ]
        signs = [" - " if factor < 0 else " + " for factor in (*index.terms.values(), index.const)]
        if index.const or not terms:
            terms.append(str(abs(index.const)))
        text = "".join(sign + term for sign, term in zip(signs, terms)).removeprefix(" + ")
        return text if text.isidentifier() or text.isdigit() else f"({text.strip()})"

    def _atom(self, atom: Atom, known: Mapping[Atom, str]) -> str:
        if isinstance(atom, Division):
            function = "modulo" if atom.is_remainder else "quotient"
            return f"{function}({self.index(atom.numerator, known)}, {self.index(atom.divisor)})"
        if isinstance(atom, Lookup):
            return known.get(atom) or self.lookup(atom, known)
        assert isinstance(atom, Var | Size)
        return atom.name if isinstance(atom, Var) else self.name(atom)

    def lookup(self, atom: Lookup, known: Mapping[Atom, str]) -> str:
        if atom.source.role is Role.BY_VALUE:
            return self.name(atom.source)
        conditions = guard([*atom.conditions, below(atom.offset, atom.source.span)])
        wanted = " && ".join(f"{self.index(condition, known)} >= 0" for condition in conditions) or "true"
        arguments = f"{self.name(atom.source)}, {self.index(atom.offset, known)}, {wanted}, {self.index(atom.count)}"
        return f"look_up<{atom.unit}{', true' * atom.from_end}>({arguments}, {self.name(FLAG)})"

    def scratch(self, dtype: DataType, count: int) -> str:
        """C++ for a pointer to that many elements of the thread's own memory."""
        start, self._scratch = self._scratch, self._scratch + round_up(count * dtype.itemsize, 64)
        return f"({dtype.cpu}*)(scratch + {start})"

    def declarations(self, text: str) -> list[str]:
        """Those of the arguments that `text` mentions."""
        used, lines = set(re.findall(r"\b(?:size|in|out)\d+\b", text)), []
        for slot, (given, name) in enumerate(self._names.items()):
            if name in used:
                c_type = "i64" if isinstance(given, Size) else given.storage.cpu
                if isinstance(given, Value) and given.role is not Role.BY_VALUE:
                    c_type = f"{c_type}*" if given in self.written else f"const {c_type}*"
                lines.append(f"const auto {name} = argument<{c_type}>(arguments[{slot}]);")
        return lines

    def add_function(self, head: str, lines: Sequence[str]) -> None:
        text, depth = [f"{head} {{"], 1
        for line in [*self.declarations("\n".join(lines)), *lines, "}"]:
            depth -= line == "}"
            text.append("    " * depth + line)
            depth += line.endswith("{")
        self.functions.append("\n".join(text) + "\n")

    def launch(
        self,
        template: str,
        tasks: Index,
        schedule: str,
        purpose: Purpose = Purpose.MAIN,
        notes: Iterable[str] = (),
        **variables: object,
    ) -> Launch:
        """Render a template, which may call `index`, `scratch` and `name_of`."""
        text = render(
            f"cpu/{template}.cpp",
            name=UNNAMED,
            schedule=schedule,
            target=self.target,
            lanes=self.lanes,
            headers=sorted(self.headers),
            converted=self._converted,
            functions=self.functions,
            index=self.index,
            scratch=self.scratch,
            name_of=self.name,
            **variables,
        )
        head, entry, body = re.split(r'(extern "C" .*\n)', text)
        body = "".join(f"    {line}\n" for line in self.declarations(body)) + body
        arguments = tuple(map(self._argument, self._names))
        grid, block = (tasks, ONE, ONE), (1, 1, 1)
        text = head + entry + body

        def as_function() -> str:
            own = head.replace(render("cpu/vectors.h", target=self.target, lanes=self.lanes), "")
            return own + entry.replace(f'extern "C" void {UNNAMED}', "static void run") + body

        launch = Launch(UNNAMED, text, arguments, grid, block, schedule, purpose, frozenset(notes), self._scratch)
        return replace(launch, part=Part(as_function, tasks))

    def _argument(self, given: Value | Size) -> Argument:
        if isinstance(given, Size):
            return Number(given.index, DataType.INT64)
        return ByValue(given) if given.role is Role.BY_VALUE else Pointer(given, given in self.written)


def joined(kinds: Kinds, target: CpuTarget) -> Launch:
    table = Table.of(kinds, DataType.INT64)
    starts = [0, *itertools.accumulate(len(kind) * (1 + len(kind[0].arguments)) for kind in kinds)]
    frame = Source(target, ()).launch("joined", table.blocks, table.schedule, kinds=kinds, starts=starts)
    return table.launch(frame.source, frame.grid)
