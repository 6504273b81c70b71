"""What a row of the operation table holds, and what its functions are given to work with."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn, Protocol, TypeAlias

from dnnjit._dtypes import DataType
from dnnjit._errors import GraphError
from dnnjit._spec import GraphSpec, Role, TensorSpec
from dnnjit.ir import scalar
from dnnjit.ir.anchors import Anchor, Define, Part, Reduce, Stage
from dnnjit.ir.combiners import Combiner
from dnnjit.ir.index import ONE, ZERO, Index
from dnnjit.ir.scalar import Expr
from dnnjit.ir.value import Value

Dims: TypeAlias = tuple[int, ...]


@dataclass
class Shapes:
    """A node as its shape rule sees it. The rule completes `attrs`."""

    label: str
    inputs: list[Dims]  # () where an optional input is absent
    names: list[str]
    given: Dims | None  # the first output's dimensions, if the user set them
    attrs: dict[str, Any]

    def fail(self, message: str) -> NoReturn:
        raise GraphError(f"{self.label}: {message}")

    def show(self, at: int) -> str:
        return f"{self.names[at]} {list(self.inputs[at])}"

    def require_same(self, a: int, b: int) -> None:
        if self.inputs[a] != self.inputs[b]:
            self.fail(f"{self.show(a)} and {self.show(b)} must have the same dimensions")

    def require_scalar(self, at: int) -> None:
        if math.prod(self.inputs[at]) != 1:
            self.fail(f"{self.show(at)} must have one element")

    def require_parameter(self, at: int, of: int) -> None:
        """It has the data's rank or one element: a bare [K] would silently run along the width."""
        dims, data = self.inputs[at], self.inputs[of]
        fits = len(dims) == len(data) and all(dim in (1, size) for dim, size in zip(dims, data))
        if not fits and (math.prod(dims) != 1 or len(dims) > len(data)):
            self.fail(
                f"{self.show(at)} must have one element, or the rank of {self.show(of)} with each size equal or 1"
            )

    def axis(self, rank: int) -> int:
        axis = self.attrs.get("axis")
        if not isinstance(axis, int) or not -rank <= axis < rank:
            self.fail(f"axis {axis!r} does not exist in {rank} dimensions")
        self.attrs["axis"] = axis % rank
        return axis % rank

    def per_axis(self, key: str, count: int, least: int) -> Dims:
        """An attribute that is one number for every axis, or one for each."""
        given = self.attrs[key]
        numbers = (given,) * count if isinstance(given, int) else tuple(given)
        if len(numbers) != count or not all(least <= number < 2**31 for number in numbers):
            self.fail(f"{key} must be {count} numbers from {least} to 2^31, not {list(numbers)}")
        self.attrs[key] = numbers
        return numbers


def aligned(dims: Dims, rank: int) -> Dims:
    return (1,) * (rank - len(dims)) + dims


def broadcast(*shapes: Dims) -> Dims | None:
    """NumPy's rule, or None if the shapes disagree."""
    rank = max(map(len, shapes))
    sizes = [set(axis) - {1} for axis in zip(*(aligned(dims, rank) for dims in shapes))]
    return None if any(len(axis) > 1 for axis in sizes) else tuple(max(axis, default=1) for axis in sizes)


class Links(Protocol):
    """Says which sizes of a node's tensors must be equal, and which cannot be left to run time."""

    inputs: Sequence[int | None]
    outputs: Sequence[int | None]
    attrs: Mapping[str, Any]

    def dims(self, tensor: int | None) -> Dims: ...
    def same(self, *places: tuple[int | None, int]) -> None: ...
    def broadcast(self, tensors: Iterable[int | None], skip_last: int = 0) -> None: ...
    def fix(self, tensor: int | None, axes: Iterable[int] | None = None) -> None: ...
    def free(self, tensor: int | None, axis: int) -> None: ...


def link_broadcast(links: Links) -> None:
    links.broadcast([*links.inputs, *links.outputs])


class Lowering:
    """A node as its lowering sees it. What the lowering makes is added to `program`."""

    def __init__(self, spec: GraphSpec, node: int, values: Sequence[Value], program: list[Define | Stage]) -> None:
        self._spec, self._node, self._values, self._program = spec, node, values, program
        self.attrs, self.compute = spec.nodes[node].attrs, spec.nodes[node].compute

    @property
    def inputs(self) -> list[Any]:
        """Values, and None for those that are absent."""
        return [None if at is None else self._values[at] for at in self._spec.nodes[self._node].inputs]

    @property
    def outputs(self) -> list[Any]:
        return [None if at is None else self._values[at] for at in self._spec.nodes[self._node].outputs]

    def read(self, value: Value, coords: Sequence[Index] = (), dtype: DataType | None = None) -> Expr:
        """An element in the compute type. The coordinates broadcast, aligned at the last axis."""
        if value.position is not None and (number := self._spec.tensors[value.position].value) is not None:
            element = scalar.const(number, value.dtype)
        elif value.role is Role.BY_VALUE:
            element = scalar.cast(scalar.Argument(value.storage, (), value), value.dtype)
        else:
            padded = [ZERO] * len(value.dims) + list(coords)
            element = scalar.read(value, [ZERO if d == 1 else c for c, d in zip(padded[len(coords) :], value.dims)])
        return scalar.cast(element, dtype or self.compute)

    def define(self, value: Value | None, expr: Callable[[tuple[Index, ...]], Expr]) -> None:
        if value is not None:
            self._program.append(Define(self._node, value, scalar.cast(expr(value.coords), value.dtype)))

    def copy(self, value: Value | None, source: Value) -> None:
        self.define(value, lambda at: self.read(source, at))

    def temporary(self, like: Value, expr: Callable[[tuple[Index, ...]], Expr]) -> Value:
        value = Value.temporary(self.compute, like.dims, like.order)
        self.define(value, expr)
        return value

    def stage(self, dims: Sequence[Index], order: Sequence[int], parts: Sequence[Part]) -> tuple[Value, ...]:
        results = tuple(Value.temporary(result.dtype, dims, order) for result in parts[0].anchor.results)
        self._program.append(Stage(self._node, results, tuple(parts)))
        return results

    def anchor(self, like: Value, anchor: Anchor, coords: Sequence[Index]) -> tuple[Value, ...]:
        return self.stage(like.dims, like.order, [Part(anchor, tuple(coords))])

    def reduce(self, of: Value, axes: Sequence[int], combiner: Combiner, state: Sequence[Expr]) -> tuple[Value, ...]:
        """Merge `state`, which is written over the axes of `of`, along `axes`. Those keep a size of 1."""
        kept = tuple(var for axis, var in enumerate(of.axes) if axis not in axes)
        anchor = Reduce(kept, tuple(of.axes[axis] for axis in axes), combiner, tuple(state))
        coords = tuple(ZERO if axis in axes else coord for axis, coord in enumerate(of.coords))
        dims = [ONE if axis in axes else dim for axis, dim in enumerate(of.dims)]
        return self.stage(dims, of.order, [Part(anchor, coords)])


def always(attrs: Mapping[str, Any]) -> bool:
    return True


def never(attrs: Mapping[str, Any]) -> bool:
    return False


@dataclass(frozen=True)
class Operation:
    shape: Callable[[Shapes], Sequence[Dims]]  # the outputs' dimensions
    lower: Callable[[Lowering], None]
    link: Callable[[Links], None] = link_broadcast
    layout_from: int | None = 0  # the data operand; None for the first of full size
    is_exact_on_integers: Callable[[Mapping[str, Any]], bool] = always
    is_matrix_product: bool = False
    only_picks: Callable[[Mapping[str, Any]], bool] = never  # of its inputs' elements, so rounding may come first
    settle: Callable[[Shapes, Sequence[TensorSpec]], None] | None = None  # given the ports' types and strides
    index_port: int | None = None  # among the inputs and then the outputs: it holds positions, not data
