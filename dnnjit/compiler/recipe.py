"""All that is needed to compile, launch and explain a graph at any of its run-time sizes, as plain data."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

from dnnjit.ir.index import Atom, Division, Index

VERSION = 2  # the steps of version 1 have no `work`

Formula: TypeAlias = Any
"""An integer, a size's name, or [operator, operand, ...] with one of the operators + * / %."""


def formula(index: Index) -> Formula:
    def factor(atom: Atom) -> Formula:
        if isinstance(atom, Division):
            return ["%" if atom.is_remainder else "/", formula(atom.numerator), formula(atom.divisor)]
        return atom.key

    terms = [["*", coefficient, *map(factor, atoms)] for atoms, coefficient in index.terms.items()]
    return ["+", index.const, *terms] if terms else index.const


def evaluate(given: Formula, sizes: Mapping[str, int]) -> int:
    if isinstance(given, int):
        return given
    if isinstance(given, str):
        return sizes[given]
    operator, operands = given[0], [evaluate(operand, sizes) for operand in given[1:]]
    if operator in "+*":
        return sum(operands) if operator == "+" else math.prod(operands)
    # A divisor is 0 only in a launch that has nothing to do at these sizes.
    return divmod(operands[0], operands[1] or 1)[operator == "%"]


class Argument(NamedTuple):
    """Its kind is one of these:

    tensor, workspace   a pointer to a tensor, or to a temporary
    value               a pass-by-value tensor's number
    number              an integer that follows from the run-time sizes
    flag                a pointer to an int32, which a kernel sets when an index that it looks up is out of range
    capacity            the number of elements in a ragged tensor's array
    seed                a random number, which is another at each execution
    """

    kind: str
    dtype: str
    of: Formula  # the tensor's position, the temporary's, or the number
    is_written: bool = False
    form: str = "value"  # of a number


class Work(NamedTuple):
    """What a profile says of a step."""

    dtype: str  # of the arithmetic's operands
    flops: Formula
    touched: list[list[Formula]]  # [an argument's place, the most bytes], for arrays that it may reach only a part of


class Step(NamedTuple):
    name: str
    source: int
    group: int
    arguments: list[Argument]
    grid: list[Formula]
    block: list[int]
    scratch: int
    schedule: str
    purpose: str
    notes: list[str]
    work: Work | None = None


class FusedNodes(NamedTuple):
    """Nodes that were fused, and why they are not part of an earlier group."""

    nodes: list[int]
    reason: str


class Recipe(NamedTuple):
    sources: list[str]  # each once
    steps: list[Step]
    groups: list[FusedNodes]
    temporaries: list[Formula]  # bytes
    in_place: list[list[int]]  # the [input, output] pairs that may be one array
    alternatives: int  # the ranks that the TILE knob tells apart

    @property
    def notes(self) -> frozenset[str]:
        return frozenset(note for step in self.steps for note in step.notes)

    def to_bytes(self) -> bytes:
        is_old = not any(step.work for step in self.steps)
        fields = [1, self.sources, [step[:-1] for step in self.steps], *self[2:]] if is_old else [VERSION, *self]
        return json.dumps(fields, separators=(",", ":")).encode()

    @staticmethod
    def from_bytes(data: bytes) -> Recipe | None:
        """None for another version's."""
        version, *fields = json.loads(data)
        if version not in (1, VERSION):
            return None
        read = Recipe(*fields)
        steps = [Step(*step) for step in read.steps]
        steps = [step._replace(work=Work(*step.work)) if step.work else step for step in steps]
        for step in steps:
            step.arguments[:] = [Argument(*argument) for argument in step.arguments]
        return read._replace(steps=steps, groups=[FusedNodes(*group) for group in read.groups])


def derive(form: str, number: int) -> int:
    """A number itself, or a constant for dividing by it: `n / d == (mulhi(n, magic) + n) >> shift` for n < 2^31."""
    if form == "value":
        return number
    shift = (number - 1).bit_length()
    return shift if form == "shift" else (((1 << shift) - number) << 32) // number + 1
