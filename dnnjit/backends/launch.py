"""What code generation gives: source text, and how to call it."""

from __future__ import annotations

import enum
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

from dnnjit._dtypes import DataType
from dnnjit.ir.index import Index
from dnnjit.ir.value import Value

UNNAMED = "dnnjit_kernel"  # what emitters call a kernel, until planning names it after its operations


class Purpose(enum.Enum):
    MAIN = "main"
    PREPARE = "prepare"  # rearranges weights
    FINISH = "finish"  # merges the partial results of a split


@dataclass(frozen=True)
class Pointer:
    """The address of a value's first element. A virtual value lives in the workspace."""

    value: Value
    is_written: bool


@dataclass(frozen=True)
class ByValue:
    """A pass-by-value tensor's number, in its storage type."""

    value: Value


@dataclass(frozen=True)
class Number:
    """An integer that follows from the run-time sizes: `recipe.derive(form, index)`."""

    index: Index
    dtype: DataType  # INT32 or INT64
    form: str = "value"


Argument: TypeAlias = Pointer | ByValue | Number


@dataclass(frozen=True)
class Part:
    """A kernel as a function `run`, which a launch that serves several can call with one of its blocks or tasks."""

    text: Callable[[], str]  # without the definitions that all kernels share
    blocks: Index
    parameters: tuple[str, ...] = ()  # on a GPU, the declarations of its arguments
    lds_bytes: int = 0  # that the caller provides
    bounds: str = ""  # on a GPU, the launch bounds that it wants: its threads, and perhaps the least waves a SIMD


@dataclass(frozen=True)
class Launch:
    """One kernel. On a CPU its grid counts tasks, and its function is

    extern "C" void NAME(const uint64_t* arguments, int64_t task, char* scratch)

    with each argument in the low bytes of its own slot.
    """

    name: str  # the function's, with C linkage
    source: str
    arguments: tuple[Argument, ...]
    grid: tuple[Index, Index, Index]
    block: tuple[int, int, int]
    schedule: str  # a line for people: tile, instruction, split
    purpose: Purpose = Purpose.MAIN
    notes: frozenset[str] = frozenset()  # numerical notes, by name
    scratch: int = 0  # bytes: dynamic shared memory for a GPU block, or a CPU thread's own, aligned to 64
    alternatives: int = 1  # how many ranks `Choice.tile` can tell apart
    case: int = 0  # a kernel's launches of another case do the same work, at other run-time sizes
    part: Part | None = None
