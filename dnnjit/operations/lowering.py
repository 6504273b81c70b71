"""What an operation's lowering is given to work with."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from dnnjit._dtypes import DataType
from dnnjit._spec import GraphSpec, Role
from dnnjit.ir import scalar
from dnnjit.ir.anchors import Anchor, Define, Part, Reduce, Stage
from dnnjit.ir.combiners import Combiner
from dnnjit.ir.index import ONE, ZERO, Index
from dnnjit.ir.scalar import Expr
from dnnjit.ir.value import Value


class Lowering:
    """A node as its lowering sees it. What the lowering makes is added to `program`."""

    def __init__(self, spec: GraphSpec, node: int, values: Sequence[Value], program: list[Define | Stage]) -> None:
        self._spec, self._node, self._values, self._program = spec, node, values, program
        self.op, self.attrs, self.compute = spec.nodes[node].op, spec.nodes[node].attrs, spec.nodes[node].compute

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

    def definition(self, value: Value) -> Expr | None:
        """Over the value's own axes, if an earlier node gave it one."""
        return next((x.expr for x in reversed(self._program) if isinstance(x, Define) and x.value is value), None)

    def define(self, value: Value | None, expr: Callable[[tuple[Index, ...]], Expr]) -> None:
        if value is not None:
            self._program.append(Define(self._node, value, scalar.cast(expr(value.coords), value.dtype)))

    def copy(self, value: Value | None, source: Value) -> None:
        self.define(value, lambda at: self.read(source, at))

    def temporary(self, like: Value, expr: Callable[[tuple[Index, ...]], Expr]) -> Value:
        value = Value.temporary(self.compute, like.dims, like.order)
        self.define(value, expr)
        return value

    def add_stage(self, results: Sequence[Value], *parts: Part, reason: str = "", is_closed: bool = False) -> None:
        self._program.append(Stage(self._node, tuple(results), parts, reason, is_closed=is_closed))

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
