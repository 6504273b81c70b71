"""The work at each pair of a row and a key: masks, scores and weights, as sweeps over planes of a task's memory."""

from __future__ import annotations

import math
from collections.abc import Sequence

from dnnjit._dtypes import DataType
from dnnjit.backends.cpu.attention.matrices import Matrix, is_transposed
from dnnjit.backends.cpu.attention.schedule import Schedule
from dnnjit.backends.cpu.source import Source, round_up, tile
from dnnjit.backends.cpu.sweeps import Domain, add_sweep
from dnnjit.ir import scalar
from dnnjit.ir.anchors import Attend, Store, extent
from dnnjit.ir.binding import Binding, flat
from dnnjit.ir.index import Index, Var
from dnnjit.ir.masks import Mask, without_scale
from dnnjit.ir.scalar import FLOAT, Expr


class Pairs:
    """Each plane has a float for every pair of a tile and a block. The first hold the products, and then the weights.

    A sweep's `batch` counts through the heads of `over` too.
    """

    def __init__(self, source: Source, anchor: Attend, schedule: Schedule) -> None:
        self._source, self._anchor, self.mask = source, anchor, Mask(anchor)
        batch, key = schedule.batch + anchor.over[:-1], anchor.over[-1:]
        if schedule.is_wide:
            self._domain, self._shape = Domain(batch, key, schedule.rows), (schedule.keys, schedule.tile)
        else:
            self._domain, self._shape = Domain(batch, schedule.rows, key), (schedule.tile, schedule.keys)
        self.pitch = self._shape[1]
        self.plane = round_up(self._shape[0], source.lanes) * self.pitch
        self.planes = max(len(anchor.depths), len(anchor.weights))
        self.staged: dict[int, Matrix] = {}  # by plane: operands that are better read across the lanes and transposed
        self.passes: list[str] = []
        self._memory = tile(FLOAT)
        self._held = {result: self._load(at) for at, result in enumerate(anchor.product_results)}
        self._narrowed: dict[Expr, Expr] = {}
        self.scale, self.exponentials = 1.0, 0  # the last is the plane in which scores become their exponentials
        if anchor.is_softmax:
            self._add_scores()
        if anchor.weights != (anchor.exponential,):
            self._add_pass("weigh", dict(enumerate(anchor.weights)), 0)
        if self.mask.rest is not None:
            self._add_mask_test(self.mask.rest)

    def has(self, name: str) -> bool:
        return name in self.passes

    def _position(self, plane: int) -> Index:
        return self._domain.position(self.pitch) + plane * self.plane

    def _load(self, plane: int) -> Expr:
        return scalar.load(self._memory, self._position(plane))

    def _new_plane(self) -> int:
        self.planes += 1
        return self.planes - 1

    def _add_scores(self) -> None:
        anchor = self._anchor
        if not self._held.keys().isdisjoint(scalar.walk(anchor.weights)):
            self.exponentials = self._new_plane()
        self._held[anchor.exponential] = self._load(self.exponentials)
        score, self.scale = without_scale(anchor.score)
        self._add_pass("score", {self.exponentials: score}, -math.inf)

    def _add_pass(self, name: str, results: dict[int, Expr], masked: float) -> None:
        """Add NAME for blocks within the bounds and NAME_at_edge for the others, unless they have nothing to do."""
        exprs = [scalar.select(self._anchor.mask, expr, masked) for expr in results.values()]
        versions = {name: _folded(scalar.assuming(exprs, self.mask.bounds))}
        if self.mask.bounds:
            versions[f"{name}_at_edge"] = exprs
        for label, version in versions.items():
            changed = zip(results, scalar.rewrite(version, self._from_planes))
            stores = [(plane, expr) for plane, expr in changed if expr is not self._load(plane)]
            if stores:
                self._add_sweep(label, self._domain, [Store(self._memory, self._position(p), x) for p, x in stores])

    def _from_planes(self, expr: Expr) -> Expr:
        if isinstance(expr, scalar.Load) and expr not in self._held and self._is_staged(expr):
            self._held[expr] = self._stage(expr)
        if isinstance(expr, scalar.Op) and expr.name == "convert":
            word = self._narrowed.get(expr.args[0])
            if word is not None and word.dtype is expr.dtype:
                return word
        return self._held.get(expr, expr)

    def _is_staged(self, load: scalar.Load) -> bool:
        sides = (self._domain.rows, self._domain.cols)
        varies = not any(load.offset.vars.isdisjoint(side) for side in sides)
        return varies and load.dtype.bits <= 32 and is_transposed(self._domain, load, self._source.lanes)

    def _stage(self, load: scalar.Load) -> Expr:
        plane, wide = self._new_plane(), FLOAT if load.dtype.is_float else DataType.INT32
        bits = scalar.bit_cast(scalar.cast(load, wide), FLOAT)
        self.staged[plane] = Matrix(f"plane{plane}", self._domain, bits, *self._shape, self.pitch)
        word = scalar.bit_cast(self._load(plane), wide)
        if load.dtype is wide:
            return word
        self._narrowed[narrow := scalar.Op(load.dtype, (word,), "convert")] = word
        return narrow

    def _add_mask_test(self, rest: Expr) -> None:
        """`see` marks each column in which it holds. It goes whichever way round suits the mask's memory."""
        domain = self._domain
        self.sees_across = is_transposed(domain, rest, self._source.lanes)
        if self.sees_across:
            domain = Domain(domain.batch, domain.cols, domain.rows)
        seen = scalar.load(self._memory, flat(domain.cols))
        self._add_sweep("see", domain, [Store(self._memory, flat(domain.cols), scalar.select(rest, 1, seen))])

    def _add_sweep(self, name: str, domain: Domain, stores: Sequence[Store]) -> None:
        lanes, (*heads, position) = self._source.lanes, domain.cols
        if extent(heads) == 1 and position.extent.hi > lanes:
            # In whole vectors, an index such as that of a block mask's tile is seen to be the same in every lane.
            cols = Var("vector", position.extent.ceil_div(lanes)), Var("place", lanes)
            split = {position: flat(cols)}
            exprs = scalar.substitute([store.expr for store in stores], split)
            stores = [Store(store.value, store.offset.substitute(split), x) for store, x in zip(stores, exprs)]
            domain = Domain(domain.batch, domain.rows, cols)
        add_sweep(self._source, name, domain, stores, [self._memory])
        self.passes.append(name)


def _folded(exprs: Sequence[Expr]) -> list[Expr]:
    """Without the choices whose conditions have become constants."""

    def folded(expr: Expr) -> Expr:
        return scalar.select(*expr.args) if isinstance(expr, scalar.Op) and expr.name == "select" else expr

    return scalar.rewrite(exprs, folded)


def add_key_ranges(source: Source, anchor: Attend, schedule: Schedule) -> None:
    """Add `keys_reached` and `keys_whole`, of the rows from a first to a last position."""
    mask, binding = Mask(anchor), Binding(schedule.batch, Var("batch", extent(schedule.batch)).index, True)
    ends = [Var(name, anchor.rows[-1].extent).index for name in ("first_row", "last_row")]

    def folded(function: str, indices: Sequence[Index]) -> str:
        first, *others = (source.index(binding.apply(index)) for index in indices)
        return f"{function}({first}, {folded(function, indices[1:])})" if others else first

    for name, keys in (("reached", mask.reached(*ends)), ("whole", mask.whole(*ends))):
        lines = [f"if ({source.index(binding.apply(condition))} < 0) return {{}};" for condition in keys.conditions]
        lines.append(f"return {{{folded('max', keys.begins)}, {folded('min', keys.ends)}}};")
        source.add_function(
            f"INLINE Range keys_{name}(const u64* arguments, i64 batch, i64 first_row, i64 last_row)", lines
        )
