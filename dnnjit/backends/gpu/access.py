"""How a thread's accesses to memory merge into wide ones, and what that says about a choice of axes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from dnnjit.ir import scalar
from dnnjit.ir.anchors import Axes, Store, extent
from dnnjit.ir.binding import Binding, bind, points
from dnnjit.ir.index import Guard, Index, Size, Var
from dnnjit.ir.scalar import Expr, Load
from dnnjit.ir.value import Value

WIDEST = 16  # bytes


@dataclass(frozen=True)
class Chunk:
    """One aligned access. Each member is an element that is wanted, with its place in the chunk."""

    value: Value
    offset: Index
    guard: Guard
    width: int
    members: tuple[tuple[int, Load], ...]

    @property
    def nbytes(self) -> int:
        return self.width * self.value.dtype.itemsize


def coalesce(elements: Iterable[Load], may_skip: bool = True) -> list[Chunk]:
    """The widest aligned accesses that cover the elements. With `may_skip` they can take in unwanted ones."""
    groups: dict[tuple[Value, Index, Guard], dict[int, Load]] = {}
    for element in elements:
        key = (element.value, element.offset - element.offset.const, element.guard)
        groups.setdefault(key, {})[element.offset.const] = element
    return [chunk for key, wanted in groups.items() for chunk in _cover(*key, wanted, may_skip)]


def _cover(value: Value, base: Index, guard: Guard, wanted: dict[int, Load], may_skip: bool) -> Iterator[Chunk]:
    def halve(start: int, width: int) -> Iterator[Chunk]:
        members = tuple((at, wanted[start + at]) for at in range(width) if start + at in wanted)
        if not members:
            return
        # An aligned chunk that holds one element of the tensor cannot cross its end, if the end is aligned too.
        is_safe = may_skip and value.span.multiple_of % width == 0
        if len(members) == width or (is_safe and members[0][0] < width // 2 <= members[-1][0]):
            yield Chunk(value, base + start, guard, width, members)
        else:
            yield from halve(start, width // 2)
            yield from halve(start + width // 2, width // 2)

    widest = math.gcd(max(1, min(WIDEST, value.alignment) // value.dtype.itemsize), base.multiple_of)
    for window in sorted({at // widest for at in wanted}):
        yield from halve(window * widest, widest)


def place(store: Store) -> Load:
    """Where a store goes, in the form that loads have."""
    return Load(store.value.storage, (), store.value, store.offset, store.guard)


def unroll(exprs: Sequence[Expr], axes: Sequence[Var]) -> list[list[Expr]]:
    return [scalar.substitute(exprs, point) for point in points(axes)]


def chunks_over(accesses: Sequence[Load], axes: Axes, may_skip: bool = True) -> list[Chunk]:
    return coalesce(scalar.loads(itertools.chain(*unroll(accesses, axes))), may_skip)


def as_one_chunk(expr: Expr, axes: Axes) -> Chunk | None:
    """The one access that holds an expression's values at the points of `axes`, in their order, if there is one."""
    if not isinstance(expr, Load):
        return None
    wanted, chunks = [element for (element,) in unroll([expr], axes)], chunks_over([expr], axes)
    is_whole = len(chunks) == 1 and chunks[0].width == len(wanted) and [x for _, x in chunks[0].members] == wanted
    return chunks[0] if is_whole else None


def spanned(accesses: Sequence[Load], axes: Axes, may_skip: bool = True) -> Axes:
    """The axes along which accesses merge or repeat. A loop over any other costs no further access."""
    inner = used = moving(scalar.indices(accesses), axes)
    fewest = len(chunks_over(accesses, used, may_skip))
    for axis in used:
        rest = without(inner, (axis,))
        if len(chunks_over(accesses, rest, may_skip)) * extent(without(used, rest)).const <= fewest:
            inner = rest
    return inner


def moving(indices: Sequence[Index], axes: Axes) -> Axes:
    return tuple(axis for axis in axes if any(axis in index.vars for index in indices))


def without(axes: Axes, others: Axes) -> Axes:
    return tuple(axis for axis in axes if axis not in others)


def largest(accesses: Iterable[Load]) -> Load | None:
    """The access whose tensor has the most bytes, which is the one to lay threads out for."""
    return max(accesses, key=lambda access: access.value.nbytes.hint, default=None)


def pace(access: Load | None, axis: Var) -> float:
    """The elements that a step along `axis` moves, on average, at typical sizes."""
    return access.offset.mean_stride(axis) if access else 0


def in_memory_order(axes: Iterable[Var], *accesses: Load | None) -> Axes:
    """Those of more than one element, the outermost first. The first access that moves along an axis places it."""

    def first_pace(axis: Var) -> float:
        return next(filter(None, (pace(access, axis) for access in accesses)), 0)

    return tuple(sorted((axis for axis in axes if axis.extent != 1), key=first_pace, reverse=True))


def accesses_per_point(accesses: Sequence[Load], axes: Axes, count: int, unrolled: Axes = ()) -> float:
    """If a thread takes `count` neighbouring points of `axes`, and all of `unrolled`."""
    element = Var("probe_element", count)
    position = Var("probe", Size("probes", 1).index).index * count + element.index
    bound = bind(accesses, [Binding(axes, position, exact=True)])
    return len(chunks_over(scalar.loads(bound), (element, *unrolled))) / (count * extent(unrolled).const)


def best_count(accesses: Sequence[Load], axes: Axes, counts: Iterable[int], unrolled: Axes = ()) -> tuple[int, float]:
    """Of `counts`, the least that needs about the fewest accesses for a point, and that number."""
    costs = {count: accesses_per_point(accesses, axes, count, unrolled) for count in sorted({1, *counts})}
    return next((count, cost) for count, cost in costs.items() if cost <= 1.15 * min(costs.values()))


def powers_of_two(limit: int) -> list[int]:
    return [1 << bit for bit in range(limit.bit_length())]


def round_up_to_power(number: int) -> int:
    return 1 << (number - 1).bit_length()
