"""The operands that go with the keys, a block at a time."""

from __future__ import annotations

from dataclasses import dataclass

from dnnjit.backends.cpu.attention.matrices import Matrix, odd_pitch
from dnnjit.backends.cpu.attention.schedule import Schedule
from dnnjit.backends.cpu.source import Source
from dnnjit.backends.cpu.sweeps import Domain
from dnnjit.ir import scalar
from dnnjit.ir.anchors import Attend, extent
from dnnjit.ir.binding import Binding
from dnnjit.ir.index import ZERO, Index, Var
from dnnjit.ir.masks import Mask
from dnnjit.ir.scalar import FLOAT, Expr


@dataclass(frozen=True)
class Block:
    """An operand's features at a block of keys: copied as `matrix` says, or used where they lie."""

    matrix: Matrix
    pitch: Index
    address: str = ""  # C++ for the first key's, if they are not copied


class Blocks:
    """An operand that serves both a product and a sum, as most do in the backward pass, is read once."""

    def __init__(self, source: Source, anchor: Attend, plan: Schedule) -> None:
        self._source, self._plan, self._key = source, plan, anchor.over[-1]
        self._batch = plan.batch + anchor.over[:-1]
        # No block is read outside the bounds that are the same for every row.
        self._known = tuple(bound for bound in Mask(anchor).bounds if anchor.rows[-1] not in bound.vars)
        self._features: dict[Index, Var] = {}
        self._found: dict[tuple[Expr, Var], Block] = {}
        self.of_products = [self._of(b, depth) for depth, _, b in anchor.products]
        self.of_values = [self._of(value, anchor.col) for value in anchor.values]
        self.distinct = list(self._found.values())

    def _of(self, operand: Expr, own: Var) -> Block:
        feature = self._features.setdefault(own.extent, own)
        (expr,) = scalar.assuming(scalar.substitute([operand], {own: feature.index}), self._known)
        if (expr, feature) not in self._found:
            domain, width = Domain(self._batch, (self._key,), (feature,)), feature.extent.const
            pitch, name = odd_pitch(width, self._source.lanes), f"block{len(self._found)}"
            matrix = Matrix(name, domain, scalar.cast(expr, FLOAT), self._plan.keys, width, pitch)
            self._found[expr, feature] = self._in_place(matrix, expr, feature) or Block(matrix, Index.of(pitch))
        return self._found[expr, feature]

    def _in_place(self, matrix: Matrix, load: Expr, feature: Var) -> Block | None:
        """A copy pays only if several tiles use it."""
        source, plan = self._source, self._plan
        if plan.tiles > 1 or not isinstance(load, scalar.Load) or load.guard or matrix.width % source.lanes:
            return None
        if load.dtype.is_tiny or load.offset.stride(feature) != 1 or (pitch := load.offset.stride(self._key)) is None:
            return None
        # Elements that are broadcast can neither be widened nor spare a register for their pitch.
        if plan.is_wide and (load.dtype is not FLOAT or pitch.value is None):
            return None
        source.converts(load.dtype)
        first = load.offset.substitute({feature: ZERO, self._key: Var("block.begin", self._key.extent).index})
        first = Binding(self._batch, Var("head", extent(self._batch)).index, True).apply(first)
        element = load.dtype.value if load.dtype.is_narrow_float else load.dtype.cpu
        return Block(matrix, pitch, f"(const {element}*){source.name(load.value)} + {source.index(first)}")
