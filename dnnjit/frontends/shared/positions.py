"""Indexing a table by a score's position. Views do it, so the kernel computes an address and nothing is gathered."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple, NoReturn

from dnnjit._errors import GraphError, NotSupportedError
from dnnjit.frontends.shared import layers
from dnnjit.frontends.shared.composer import Composer
from dnnjit.graph.tensor import Node, Tensor


class _Place(NamedTuple):
    """The position along one axis of the scores, divided by a constant."""

    axis: int
    length: int
    divisor: int = 1

    @property
    def extent(self) -> int:
        return -(-self.length // self.divisor)


class _Affine(NamedTuple):
    constant: int
    steps: dict[_Place, int]

    def plus(self, other: _Affine, factor: int = 1) -> _Affine:
        steps = {x: self.steps.get(x, 0) + other.steps.get(x, 0) * factor for x in self.steps | other.steps}
        return _Affine(self.constant + other.constant * factor, {x: n for x, n in steps.items() if n and x.extent > 1})

    @property
    def ends(self) -> tuple[int, int]:
        moves = [step * (place.extent - 1) for place, step in self.steps.items()]
        return self.constant + sum(min(0, x) for x in moves), self.constant + sum(max(0, x) for x in moves)


_ZERO = _Affine(0, {})


def _refuse() -> NoReturn:
    raise NotSupportedError(
        "an index that is not a number must be a sum of whole multiples of a score function's positions, "
        "such as `i - j + 7` or `head // 2`"
    )


def _producer(g: Composer, x: Tensor | None) -> Node | None:
    return next((node for node in reversed(g.graph._nodes) if x in node.outputs), None)


def _affine(g: Composer, x: Tensor | int | None) -> _Affine | None:
    number = g.numbers.get(x, x._declared.value) if isinstance(x, Tensor) else x
    if isinstance(number, int):
        return _Affine(number, {})
    if not isinstance(x, Tensor) or x.get_data_type().is_float or x.get_data_type().bits < 32:
        return None
    if (node := _producer(g, x)) is None or node.op != "pointwise":
        return None
    if node.attrs["mode"] == "GEN_INDEX":
        source, axis = _producer(g, node.inputs[0]), node.attrs["axis"] % len(x.get_dim())
        is_position = source is not None and source.op == "sdpa_scores"
        return _ZERO.plus(_Affine(0, {_Place(axis, x.get_dim()[axis]): 1})) if is_position else None
    if node.attrs["mode"] not in ("IDENTITY", "NEG", "ADD", "SUB", "MUL", "DIV"):
        return None
    match node.attrs["mode"], *itertools.takewhile(bool, (_affine(g, operand) for operand in node.inputs)):
        case "IDENTITY" | "NEG" as mode, _Affine() as a:
            return _ZERO.plus(a, -1 if mode == "NEG" else 1)
        case "ADD" | "SUB" as mode, _Affine() as a, _Affine() as b:
            return a.plus(b, -1 if mode == "SUB" else 1)
        case "MUL", _Affine() as a, _Affine() as b if not (a.steps and b.steps):
            return _ZERO.plus(a, b.constant) if a.steps else _ZERO.plus(b, a.constant)
        case "DIV", _Affine() as a, _Affine(constant=divisor) as b if divisor > 0 and not b.steps:
            if a.constant == 0 and list(a.steps.values()) in ([], [1]):
                return _ZERO.plus(_Affine(0, {x._replace(divisor=x.divisor * divisor): 1 for x in a.steps}))
    return None


def floor_quotient(g: Composer, a: Tensor | float, b: Tensor | float) -> Tensor:
    """Python's `//`, where the graph's own quotient of integers rounds towards zero."""
    if _are_positive(g, a, b):
        quotient: Tensor = g.div(a, b)
    elif any(x.get_data_type().is_float if isinstance(x, Tensor) else isinstance(x, float) for x in (a, b)):
        rest = g.mod(a, b)
        quotient = g.where(b, g.sub(g.round(g.div(g.sub(a, rest), b)), _is_crossed(g, rest, b)), g.div(a, b))
    else:
        quotient = g.sub(g.div(a, b), _is_crossed(g, g.mod(a, b), b))
    return quotient


def remainder(g: Composer, a: Tensor | float, b: Tensor | float) -> Tensor:
    """Python's `%`, which has the divisor's sign."""
    rest: Tensor = g.mod(a, b)
    return rest if _are_positive(g, a, b) else g.binary_select(g.add(rest, b), rest, _is_crossed(g, rest, b))


def _is_crossed(g: Composer, rest: Tensor, divisor: Tensor | float) -> Tensor:
    if isinstance(divisor, Tensor):
        crossed: Tensor = g.logical_and(g.cmp_neq(rest, 0), g.cmp_neq(g.cmp_lt(rest, 0), g.cmp_lt(divisor, 0)))
    else:
        crossed = (g.cmp_lt if divisor > 0 else g.cmp_gt)(rest, 0)
    return crossed


def _are_positive(g: Composer, *operands: Tensor | float) -> bool:
    sums = [None if isinstance(x, float) else _affine(g, x) for x in operands]
    return all(x is not None and min([x.constant, *x.steps.values()]) >= 0 for x in sums)


def windows(g: Composer, x: Tensor, axis: int, count: int, step: int) -> Tensor:
    """Two axes for one, where [p, r] is x[step * p + r]: copies of x end to end, cut into rows a step longer."""
    dims = x.get_dim()
    before, length, after = dims[:axis], dims[axis], dims[axis + 1 :]
    copies = -(-count * (length + step) // length)
    x = g.broadcast(g.reshaped(x, [*before, 1, length, *after]), [*before, copies, length, *after])
    x = g.sliced(g.reshaped(x, [*before, copies * length, *after]), axis, 0, count * (length + step))
    return g.sliced(g.reshaped(x, [*before, count, length + step, *after]), axis + 1, 0, length - step * (count - 1))


def _spread(g: Composer, x: Tensor, axis: int, index: _Affine) -> Tensor:
    """In place of the axis, one for each position that the index has."""
    x = g.sliced(x, axis, index.ends[0], index.ends[1] + 1)
    for at, (place, step) in enumerate(index.steps.items(), axis):
        is_last = at == axis + len(index.steps) - 1
        x = g.sliced(x, at, None, None, abs(step)) if is_last else windows(g, x, at, place.extent, abs(step))
        if step < 0:
            x = g.slice(x, [*[slice(None)] * at, slice(None, None, -1)])
        if place.divisor > 1:
            factors = [place.divisor if each == at else 1 for each in range(len(x.get_dim()))]
            x = g.sliced(g.upsample(x, factors), at, 0, place.length)
    return x


def looked_up(g: Composer, table: Tensor, given: Sequence[Tensor | int]) -> Tensor:
    """table[given], in dimensions that broadcast to the scores. A negative index counts from the end."""
    indices, dims = [_affine(g, x) or _refuse() for x in given], table.get_dim()
    if len(indices) != len(dims):
        raise GraphError(f"a table of the shape {dims} needs {len(dims)} indices to give a number, not {len(indices)}")
    for axis, (index, size) in enumerate(zip(indices, dims)):
        least, most = index.ends
        if least < -size or most >= size:
            raise GraphError(
                f"an index runs from {least} to {most}, outside axis {axis} of a table of the shape {dims}"
            )
        if least < 0:
            table = layers.repeated(g, table, [2 if each == axis else 1 for each in range(len(dims))])
            indices[axis] = index.plus(_Affine(size, {}))
    if max(Counter(place for index in indices for place in index.steps).values(), default=0) > 1:  # a diagonal
        dims, flat = table.get_dim(), _ZERO
        for axis, index in enumerate(indices):
            flat = flat.plus(index, math.prod(dims[axis + 1 :]))
        table, indices = g.reshaped(table, [math.prod(dims)]), [flat]
    places = [place for index in indices for place in index.steps]
    if len({place.axis for place in places}) < len(places):
        raise NotSupportedError("the indices of one table cannot divide a position by different numbers")
    for axis, index in reversed(list(enumerate(indices))):
        table = _spread(g, table, axis, index)
    table = g.reshaped(table, [place.length for place in places])
    if places != sorted(places):
        table = g.transpose(table, [places.index(place) for place in sorted(places)])
    lengths = {place.axis: place.length for place in places}
    return g.reshaped(table, [lengths.get(axis, 1) for axis in range(4)])
