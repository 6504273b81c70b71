"""The loop structures, what lowering builds from them, and the kernels that fusion makes of those.

An *anchor* is a kernel's loop structure, such as a map, a reduction or a contraction. The expressions that give its
operands are its *prologues*, and those that take its results to memory are its *epilogue*.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias

from dnnjit._dtypes import DataType
from dnnjit._spec import Role
from dnnjit.ir import scalar
from dnnjit.ir.combiners import Combiner, running_softmax, sums
from dnnjit.ir.index import Guard, Index, Var, lookups, product
from dnnjit.ir.scalar import Expr
from dnnjit.ir.value import Value

Axes: TypeAlias = tuple[Var, ...]
_OF_VALUES = scalar.Load, scalar.Argument, scalar.Table


def extent(axes: Sequence[Var]) -> Index:
    return product(axis.extent for axis in axes)


@dataclass(frozen=True)
class Map:
    """At each point of `axes`, the results are the operands."""

    axes: Axes
    operands: tuple[Expr, ...] = ()

    @property
    def results(self) -> tuple[Expr, ...]:
        return self.operands


@dataclass(frozen=True)
class Reduce:
    """At each point of `axes`, the results are the operands, merged along `over`."""

    axes: Axes
    over: Axes
    combiner: Combiner
    operands: tuple[Expr, ...]

    @property
    def results(self) -> tuple[Expr, ...]:
        return tuple(scalar.register(f"state{at}", x.dtype) for at, x in enumerate(self.combiner.identity))


class Groups(NamedTuple):
    """A product's rows are shared out along its one batch axis: each has those from `start` to `end`, counted from 0.

    Guards already keep the other rows out. This tells a schedule which work it can skip.
    """

    start: Index
    end: Index


@dataclass(frozen=True)
class Contract:
    """A matrix product: the sum along `over` of a(batch, rows, over) * b(batch, cols, over).

    Fusion may add a *twin*: a further b, which is read as the first is, and gives a further result.
    """

    batch: Axes
    rows: Axes
    cols: Axes
    over: Axes
    operands: tuple[Expr, ...]  # a, b and any twin, of one type
    accumulator: DataType
    b_is_weights: bool = False  # small and much reused, so worth rearranging in a step of its own
    b_is_coded: bool = False  # weights too, but quantised, and so read as they are
    groups: Groups | None = None

    @property
    def axes(self) -> Axes:
        return self.batch + self.rows + self.cols

    @property
    def is_linear(self) -> bool:
        """Whether it is a layer's weights times some tokens."""
        return (self.b_is_weights or self.b_is_coded or bool(self.groups)) and len(self.over) == 1

    @property
    def typical(self) -> tuple[int, int]:
        """How many of the batch have work, and their rows."""
        batch, rows = extent(self.batch).hint, extent(self.rows).hint
        return (min(batch, rows), -(-rows // batch)) if self.groups else (batch, rows)

    @property
    def combiner(self) -> Combiner:
        return sums(self.accumulator, len(self.operands) - 1)

    @property
    def results(self) -> tuple[Expr, ...]:
        return tuple(scalar.register(f"state{at}", self.accumulator) for at in range(len(self.operands) - 1))


class Product(NamedTuple):
    """The sum along `depth` of a(batch, rows, depth) * b(batch, over, depth)."""

    depth: Var
    a: Expr
    b: Expr


@dataclass(frozen=True)
class Attend:
    """Sums along `over` of weight(batch, rows, over) * value(batch, over, col), whose weights never reach memory.

    The last of `rows` and of `over` are positions in a sequence, and any before them are heads. Weights are written in
    terms of `product_results`. They are rounded to the type of the values, which is that of the products' operands too.
    A pair of a row and a key adds nothing where `mask` fails or its weight is zero, whatever its value holds.

    With `is_softmax` there is one weight, written in terms of `exponential`: exp(score - the row's greatest score).
    That greatest score and the sum of the exponentials are then results too. In a row with no finite score the sum is
    0, and the greatest is no more than the least finite number.
    """

    batch: Axes
    rows: Axes
    over: Axes
    col: Var
    depths: Axes
    operands: tuple[Expr, ...]  # the mask, any score, the weights, the values, and each product's a and b
    accumulator: DataType
    is_softmax: bool

    @property
    def axes(self) -> Axes:
        return (*self.batch, *self.rows, self.col)

    @property
    def mask(self) -> Expr:
        """It reads no product."""
        return self.operands[0]

    @property
    def score(self) -> Expr:
        assert self.is_softmax
        return self.operands[1]

    @property
    def _terms(self) -> tuple[Expr, ...]:
        return self.operands[1 + self.is_softmax : len(self.operands) - 2 * len(self.depths)]

    @property
    def weights(self) -> tuple[Expr, ...]:
        return self._terms[: len(self._terms) // 2]

    @property
    def values(self) -> tuple[Expr, ...]:
        return self._terms[len(self._terms) // 2 :]

    @property
    def products(self) -> tuple[Product, ...]:
        sides = self.operands[len(self.operands) - 2 * len(self.depths) :]
        return tuple(map(Product, self.depths, sides[::2], sides[1::2]))

    @property
    def product_results(self) -> tuple[Expr, ...]:
        return tuple(scalar.register(f"product{at}", self.accumulator) for at in range(len(self.depths)))

    @property
    def exponential(self) -> Expr:
        return scalar.register("exponential", self.accumulator)

    @property
    def combiner(self) -> Combiner:
        return running_softmax(self.accumulator) if self.is_softmax else sums(self.accumulator, len(self.values))

    @property
    def results(self) -> tuple[Expr, ...]:
        return tuple(scalar.register(f"state{at}", self.accumulator) for at in range(len(self.combiner.identity)))


@dataclass(frozen=True)
class Scan:
    """At each point of `axes`, the result is a start plus the terms along `step`, rounded to `dtype`.

    If `step` is one of the axes, those are the terms up to that point. Otherwise they are the first `length`, added in
    order, and the length may be looked up. Where it is 0, nothing is stored.
    """

    axes: Axes
    step: Var
    length: Index
    operands: tuple[Expr, ...]  # the term and the start
    dtype: DataType

    @property
    def is_running(self) -> bool:
        return self.step in self.axes

    @property
    def total(self) -> Expr:
        return scalar.register("total", self.operands[0].dtype)

    @property
    def results(self) -> tuple[Expr, ...]:
        return (scalar.cast(self.total, self.dtype),)


@dataclass(frozen=True)
class Sort:
    """Puts the integers of each row in rising order, equal ones staying as they were, as far as `place` runs.

    The results are where along `over` each came from, and for the last of each run of equal ones the run's length, or
    else 0. It has no prologue and no epilogue: its operand and its results are packed tensors.
    """

    rows: Axes
    place: Var
    over: Axes
    operands: tuple[Expr, ...]

    @property
    def axes(self) -> Axes:
        return (*self.rows, self.place)

    @property
    def results(self) -> tuple[Expr, ...]:
        return scalar.register("origin", DataType.INT32), scalar.register("ties", DataType.INT32)


@dataclass(frozen=True)
class Scatter:
    """A map whose points meet if they differ only `along` some axes and have the same `key`.

    The result of those that meet is the last one's first operand. With a second operand, which is the old value, it is
    that plus all their first ones, in order. It is rounded to `dtype`.
    """

    axes: Axes
    along: Axes
    key: Index
    operands: tuple[Expr, ...]
    dtype: DataType

    @property
    def total(self) -> Expr:
        return scalar.register("total", self.operands[0].dtype)

    @property
    def results(self) -> tuple[Expr, ...]:
        return (scalar.cast(self.total, self.dtype),)


Anchor: TypeAlias = Map | Reduce | Contract | Attend | Scan | Sort | Scatter


class Reduction(NamedTuple):
    """The registers `results` are the operands, merged along a row.

    With a `segment`, each run of so many columns has results of its own, which only stores at each point may use.
    """

    combiner: Combiner
    operands: tuple[Expr, ...]
    results: tuple[Expr, ...]
    segment: int = 0


@dataclass(frozen=True)
class Rows:
    """Reductions of each `row` along `column`, of which each may use the results of those before it.

    Only fusion makes it, from maps and reductions. All of its kernel's stores and statistics may use its results.
    """

    row: Var
    column: Var
    reductions: tuple[Reduction, ...]

    @property
    def axes(self) -> Axes:
        return (self.row,)

    @property
    def operands(self) -> tuple[Expr, ...]:
        return tuple(operand for each in self.reductions for operand in each.operands)

    @property
    def results(self) -> tuple[Expr, ...]:
        return tuple(result for each in self.reductions for result in each.results)


class Define(NamedTuple):
    """A value, given by an expression over its own axes."""

    node: int
    value: Value
    expr: Expr


class Part(NamedTuple):
    """An anchor, and where among its stage's results each of its points lands."""

    anchor: Anchor
    coords: tuple[Index, ...]
    guard: Guard = ()


class Stage(NamedTuple):
    """Values that are an anchor's results. Each element comes from one part, or from a later one that overwrites it.

    The first has the stage's shape. Another that is the same all along an axis may have a size of 1 there.

    Most have one part. A strided data gradient has one for each kind of phase, and a long concatenation has several.
    A scatter has a copy, and then the elements that change.
    """

    node: int
    results: tuple[Value, ...]
    parts: tuple[Part, ...]
    reason: str = ""  # why it starts a kernel, if there is more to say than what it is
    taken: frozenset[int] = frozenset()  # other nodes whose work its anchor has taken in
    is_closed: bool = False  # no other work may join it

    @property
    def places(self) -> list[Index]:
        return [index for part in self.parts for index in (*part.coords, *part.guard)]


@dataclass(frozen=True)
class Store:
    value: Value
    offset: Index
    expr: Expr
    guard: Guard = ()


def with_exprs(stores: Sequence[Store], change: Callable[[list[Expr]], list[Expr]]) -> list[Store]:
    """`change` takes all the expressions at once, so that it visits what they share only once."""
    return [replace(store, expr=expr) for store, expr in zip(stores, change([store.expr for store in stores]))]


def with_results(stores: Sequence[Store], results: Mapping[Expr, Expr]) -> list[Store]:
    return with_exprs(stores, lambda exprs: scalar.rewrite(exprs, lambda expr: results.get(expr, expr)))


@dataclass(frozen=True)
class Kernel:
    """One anchor with its prologues and epilogue, all in terms of loads and stores."""

    anchor: Anchor | Rows
    stores: tuple[Store, ...]  # at each point of the anchor's axes, in terms of its results
    input_stores: tuple[Store, ...] = ()  # at each point that a reduction visits
    # A reduction of a product's stores along its rows. It runs next, or better, on each tile as that is stored.
    # In a row kernel, a reduction down the columns, which is always part of the last pass.
    # In attention, sums of the first weight the other way: along the rows, for each point of `over`.
    statistics: Kernel | None = None
    share: float = 1  # of the work of a launch that it has in common with its siblings
    widths: tuple[int, ...] = ()  # the typical columns of each of those, its own too, if they are products
    follower: Kernel | None = None  # a row kernel that a split product may emit in place of its finish kernel

    @property
    def in_turn(self) -> list[Kernel]:
        """The same work with the statistics as a kernel of their own."""
        return [replace(self, statistics=None), self.statistics] if self.statistics else [self]

    def rewritten(self, change: Callable[[Expr], Expr]) -> Kernel:
        """With `change` applied to every subexpression, from the leaves up."""
        apply, anchor = functools.partial(scalar.rewrite, change=change), self.anchor
        if isinstance(anchor, Rows):
            reductions = tuple(each._replace(operands=tuple(apply(each.operands))) for each in anchor.reductions)
            anchor = replace(anchor, reductions=reductions)
        else:
            anchor = replace(anchor, operands=tuple(apply(anchor.operands)))
        stores, input_stores = (tuple(with_exprs(each, apply)) for each in (self.stores, self.input_stores))
        statistics = self.statistics and self.statistics.rewritten(change)
        return replace(self, anchor=anchor, stores=stores, input_stores=input_stores, statistics=statistics)

    @property
    def exprs(self) -> list[Expr]:
        return [*self.anchor.operands, *(store.expr for store in self.input_stores + self.stores)]

    @functools.cached_property
    def indices(self) -> list[Index]:
        stores = self.input_stores + self.stores
        return [*(index for store in stores for index in (store.offset, *store.guard)), *scalar.indices(self.exprs)]

    @functools.cached_property
    def reads(self) -> tuple[Value, ...]:
        found = (expr.value for expr in scalar.walk(self.exprs) if isinstance(expr, _OF_VALUES))
        return tuple(dict.fromkeys([*found, *(lookup.source for lookup in lookups(self.indices))]))

    @property
    def copied(self) -> Value | None:
        """An input that it only copies to an output. If the two are one array, it has nothing to do."""
        match self.anchor, self.stores:
            case Map(), [Store(expr=scalar.Load(guard=()) as load) as store] if load.offset == store.offset:
                return load.value if (load.value.role, store.value.role) == (Role.INPUT, Role.OUTPUT) else None
        return None

    @property
    def writes(self) -> tuple[Value, ...]:
        return tuple(dict.fromkeys(store.value for store in self.input_stores + self.stores))
