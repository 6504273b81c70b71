"""A kernel's parameters, which gather while its body is written."""

from __future__ import annotations

import collections
import math
from collections.abc import Iterable

from dnnjit._dtypes import DataType
from dnnjit.backends.choice import Choice
from dnnjit.backends.gpu.spelling import TYPES
from dnnjit.backends.gpu.targets import GpuTarget
from dnnjit.backends.launch import Argument, ByValue, Launch, Number, Pointer, Purpose
from dnnjit.backends.templates import render
from dnnjit.ir.index import ONE, Index, Size
from dnnjit.ir.value import Value

_MOST_BLOCKS = 2**22  # along x, so that blocks times threads stay under 2^32


class Signature:
    def __init__(self, target: GpuTarget, choice: Choice, written: Iterable[Value]) -> None:
        self.target, self.choice = target, choice
        self.helpers: set[str] = set()  # the optional parts of the prelude that are in use
        self._written = set(written)
        self._names: dict[Argument, str] = {}
        self._counts: collections.Counter[str] = collections.Counter()

    def fresh(self, stem: str) -> str:
        self._counts[stem] += 1
        return f"{stem}{self._counts[stem] - 1}"

    def _named(self, argument: Argument, stem: str) -> str:
        if argument not in self._names:
            self._names[argument] = self.fresh(stem)
        return self._names[argument]

    def pointer(self, value: Value) -> str:
        is_written = value in self._written
        return self._named(Pointer(value, is_written), "out" if is_written else "in")

    def by_value(self, value: Value) -> str:
        return self._named(ByValue(value), "number")

    def size(self, index: Index, form: str = "value") -> str:
        """Something that follows from the run-time sizes."""
        dtype = DataType.INT64 if form == "value" and self.choice.is_wide else DataType.INT32
        is_given = all(isinstance(atom, Size) for atom in index.atoms())
        return self._named(Number(index, dtype, form), form if form != "value" else "size" if is_given else "extent")

    def is_wide(self, index: Index) -> bool:
        """Whether it, or a sum on the way to it, can pass 32 bits."""
        reach = abs(index.const) + sum(abs(c) * math.prod(a.hi for a in atoms) for atoms, c in index.terms.items())
        return self.choice.is_wide if reach == math.inf else reach >= 2**31

    def type_of(self, index: Index) -> str:
        return "i64" if self.is_wide(index) else "int"

    def _declaration(self, argument: Argument) -> str:
        if isinstance(argument, Number):
            return "u32" if argument.form == "magic" else TYPES[argument.dtype]
        element = TYPES[argument.value.storage]
        if isinstance(argument, ByValue):
            return element
        # An output may be the array of an input. With one output that is harmless, for its store needs that load.
        restrict = " __restrict__" if len(self._written) == 1 else ""
        return f"{'' if argument.is_written else 'const '}{element}*{restrict}"

    def launch(
        self,
        template: str,
        blocks: Index,
        threads: int,
        schedule: str,
        purpose: Purpose = Purpose.MAIN,
        **variables: object,
    ) -> Launch:
        """Render a template, whose texts must all be written by now."""
        grid, block = (blocks, ONE, ONE), "blockIdx.x"
        if blocks.hi > _MOST_BLOCKS:
            layers = blocks // _MOST_BLOCKS + 1
            grid = ((blocks + layers - 1) // layers, layers, ONE)
            block = f"{self.type_of(blocks)}(blockIdx.y) * gridDim.x + blockIdx.x"
        arguments = sorted(self._names, key=lambda each: (not isinstance(each, Pointer), self._names[each]))
        name = f"dnnjit_{template}"
        source = render(
            f"hip/{template}.j2",
            name=name,
            schedule=schedule,
            target=self.target,
            helpers=self.helpers,
            parameters=[f"{self._declaration(each)} {self._names[each]}" for each in arguments],
            threads=threads,
            block=block,
            **variables,
        )
        return Launch(name, source, tuple(arguments), grid, (threads, 1, 1), schedule, purpose)
