"""Several launches as one. Its blocks or tasks are those of each in turn, and its arguments are a table.

The table has an entry for each launch: its first block, and then its own arguments. Launches with the same source are
of one *kind*, and share a function.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from dnnjit._dtypes import DataType
from dnnjit.backends.launch import Argument, Launch, Number
from dnnjit.ir.index import ZERO, Index

_MOST_SLOTS = 480  # of 8 bytes. A GPU's kernel takes 4 KB of arguments, of which AMD's runtime may need 256 bytes
_MOST_KINDS = 4  # since they are compiled one after another, and the most demanding sets the registers of all

Kinds: TypeAlias = list[list[Launch]]


def tables(launches: Sequence[Launch]) -> Iterator[Kinds]:
    """The launches, in as few tables as hold them."""
    classes: dict[object, dict[str, list[Launch]]] = {}
    for at, launch in enumerate(launches):
        alike = classes.setdefault((launch.block, launch.purpose) if launch.part else at, {})
        alike.setdefault(launch.source, []).append(launch)
    for alike in classes.values():
        table: dict[str, list[Launch]] = {}
        slots = 0
        for launch in (launch for kind in alike.values() for launch in kind):
            needed = 1 + len(launch.arguments)
            if table and (slots + needed > _MOST_SLOTS or len({*table, launch.source}) > _MOST_KINDS):
                yield list(table.values())
                table, slots = {}, 0
            table.setdefault(launch.source, []).append(launch)
            slots += needed
        yield list(table.values())


@dataclass(frozen=True)
class Table:
    kinds: Kinds
    arguments: tuple[Argument, ...]
    blocks: Index

    @staticmethod
    def of(kinds: Kinds, counter: DataType) -> Table:
        arguments: list[Argument] = []
        blocks = ZERO
        for launch in (launch for kind in kinds for launch in kind):
            assert launch.part
            arguments += Number(blocks, counter), *launch.arguments
            blocks += launch.part.blocks
        return Table(kinds, tuple(arguments), blocks)

    @property
    def schedule(self) -> str:
        return "together: " + "; ".join(f"{len(kind)} of {kind[0].schedule}" for kind in self.kinds)

    def launch(self, source: str, grid: tuple[Index, Index, Index]) -> Launch:
        firsts = [kind[0] for kind in self.kinds]
        return replace(
            firsts[0],
            source=source,
            arguments=self.arguments,
            grid=grid,
            schedule=self.schedule,
            notes=frozenset(note for each in firsts for note in each.notes),
            scratch=max(each.scratch for each in firsts),
            alternatives=max(each.alternatives for each in firsts),
            part=None,
        )
