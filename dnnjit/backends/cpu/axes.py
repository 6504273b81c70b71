"""Which of a kernel's axes a CPU's vectors should run along, judged from how memory is walked."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from dnnjit.ir import scalar
from dnnjit.ir.anchors import Axes, Store, extent
from dnnjit.ir.binding import runs
from dnnjit.ir.index import Index, Var, subscripts
from dnnjit.ir.scalar import Expr


@dataclass(frozen=True)
class Accesses:
    """The offsets that some work touches, those that cover the most memory first, and all of its indices."""

    offsets: tuple[Index, ...]
    indices: tuple[Index, ...]
    _runs: dict[Axes, list[Axes]] = field(default_factory=dict, compare=False)

    @staticmethod
    def of(exprs: Sequence[Expr] = (), stores: Sequence[Store] = ()) -> Accesses:
        exprs = [*exprs, *(store.expr for store in stores)]
        offsets = [*(store.offset for store in stores), *(load.offset for load in scalar.loads(exprs))]
        guards = [condition for store in stores for condition in store.guard]
        by_size = sorted(offsets, key=lambda offset: -extent(list(offset.vars)).hint)
        return Accesses(tuple(by_size), tuple(dict.fromkeys([*offsets, *guards, *scalar.indices(exprs)])))

    def ordered(self, axes: Iterable[Var]) -> Axes:
        """The axes that have more than one element, from the outermost in memory to the innermost."""

        def stride(axis: Var) -> float:
            return next((offset.mean_stride(axis) for offset in self.offsets if axis in offset.vars), 2.0**62)

        return tuple(sorted((axis for axis in axes if axis.extent != 1), key=lambda axis: -stride(axis)))

    def runs(self, axes: Axes) -> list[Axes]:
        if axes not in self._runs:
            self._runs[axes] = runs(axes, self.indices)
        return self._runs[axes]

    def innermost(self, axes: Axes) -> Axes:
        return (self.runs(axes) or [()])[-1]

    def cost(self, axes: Axes, lanes: int) -> float:
        """Roughly the cycles for each point, if vectors run along the last of `axes`."""
        if not (found := self.runs(axes)):
            return float(lanes)
        length, axis = extent(found[-1]).hint, found[-1][-1]
        vectors, per_vector, per_point = -(-length // lanes), 1.0, 0.0
        for offset in self.offsets:
            step = offset.stride(axis)
            if step is not None and step.value in (0, 1, 2):
                per_vector += (0.2, 1, 4)[step.const]
            elif (rounding := offset.rounding(axis)) and lanes % rounding[1] == 0:
                per_vector += 2
            elif step is None and any(axis in each.vars for each in subscripts([offset])):
                per_point += 1
            else:
                per_point += 2 if step is not None else 4
        return (vectors * per_vector + 2) / length + per_point

    def sweep_cost(self, rows: Axes, cols: Axes, lanes: int) -> float:
        """`cost`, with that of starting each run of the rows."""
        points = extent(self.innermost(rows)).hint * min(extent(self.innermost(cols)).hint, lanes)
        return self.cost(cols, lanes) + 10 / points

    def vectorized(self, axes: Iterable[Var], lanes: int) -> Axes:
        """The axes in memory order, but for the run that suits vectors best, which comes last."""
        ordered = self.ordered(axes)
        orders = [(*(axis for axis in ordered if axis not in run), *run) for run in self.runs(ordered)[::-1]]
        return min(orders, key=lambda order: self.cost(order, lanes), default=())
