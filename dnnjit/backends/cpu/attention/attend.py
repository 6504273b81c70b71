"""The attend kernel for CPUs."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from dnnjit.backends.choice import Choice
from dnnjit.backends.cpu.attention.matrices import Matrix, add_matrix_reader, odd_pitch
from dnnjit.backends.cpu.attention.pairs import Pairs, add_key_ranges
from dnnjit.backends.cpu.attention.schedule import Schedule, panel_vectors, schedule
from dnnjit.backends.cpu.reductions import emit_reduce
from dnnjit.backends.cpu.source import Source, round_up, tile
from dnnjit.backends.cpu.sweeps import Domain, add_sweep
from dnnjit.backends.cpu.targets import CpuTarget
from dnnjit.backends.launch import Launch, Purpose
from dnnjit.ir import rewrites, scalar
from dnnjit.ir.anchors import Attend, Kernel, Store, extent, with_results
from dnnjit.ir.binding import Binding, bind_stores, flat
from dnnjit.ir.index import ZERO, Var
from dnnjit.ir.masks import Mask
from dnnjit.ir.scalar import FLOAT, Expr


@dataclass(frozen=True)
class _Block:
    """An operand's features at a block of keys: copied by `matrix`, or used where it lies."""

    matrix: Matrix
    address: str = ""  # C++ for the first key's, if it is not copied


class _Blocks:
    """An operand that serves both a product and a sum, as most do in the backward pass, is read once."""

    def __init__(self, source: Source, anchor: Attend, plan: Schedule) -> None:
        self._source, self._plan, self._key = source, plan, anchor.over[-1]
        self._batch = plan.batch + anchor.over[:-1]
        # No block is read outside the bounds that are the same for every row.
        self._known = tuple(bound for bound in Mask(anchor).bounds if anchor.rows[-1] not in bound.vars)
        self._features: dict[int, Var] = {}
        self._found: dict[tuple[Expr, Var], _Block] = {}

    def of(self, operand: Expr, own: Var) -> _Block:
        feature = self._features.setdefault(own.extent.const, own)
        operands = scalar.substitute([scalar.cast(operand, FLOAT)], {own: feature.index})
        (expr,) = scalar.assuming(operands, self._known)
        if (expr, feature) not in self._found:
            self._found[expr, feature] = self._block(expr, feature)
        return self._found[expr, feature]

    def _block(self, expr: Expr, feature: Var) -> _Block:
        source, width = self._source, feature.extent.const
        pitch, address = odd_pitch(width, source.lanes), ""
        if self._plan.tiles == 1 and isinstance(expr, scalar.Load) and not expr.guard and width % source.lanes == 0:
            step = expr.offset.stride(self._key)
            if expr.offset.stride(feature) == 1 and step is not None and step.value is not None:
                first = expr.offset.substitute({feature: ZERO, self._key: Var("block.begin", self._key.extent).index})
                first = Binding(self._batch, Var("head", extent(self._batch)).index, True).apply(first)
                pitch, address = step.value, f"{source.name(expr.value)} + {source.index(first)}"
        domain = Domain(self._batch, (self._key,), (feature,))
        return _Block(Matrix(f"block{len(self._found)}", domain, expr, self._plan.keys, width, pitch), address)


def emit_attend(kernel: Kernel, target: CpuTarget, choice: Choice) -> list[Launch]:
    anchor = kernel.anchor
    assert isinstance(anchor, Attend)
    plan = schedule(anchor, target, choice.split_k)
    stores, split, after = kernel.stores, Var("split", plan.splits), []
    if plan.splits > 1:
        stores, finishing = rewrites.split_reduction(kernel, anchor.axes, split)
        after = emit_reduce(finishing, target, Purpose.FINISH)
    source = Source(target, [store.value for store in stores])
    source.headers |= {"functions.h", "transpose.h", "weighted_sums.h"}

    pairs, blocks = Pairs(source, anchor, plan), _Blocks(source, anchor, plan)
    own = [_own(f"own{at}", a, depth, plan, source.lanes) for at, (depth, a, _) in enumerate(anchor.products)]
    others = [blocks.of(b, depth) for depth, _, b in anchor.products]
    values = [blocks.of(value, anchor.col) for value in anchor.values]
    distinct = list({block.matrix.name: block for block in others + values}.values())
    copied = [block.matrix for block in distinct if not block.address]
    staging = [add_matrix_reader(source, matrix) for matrix in (*own, *copied, *pairs.staged.values())]
    add_key_ranges(source, anchor, plan)
    cols = round_up(anchor.col.extent.const, source.lanes)
    _add_writers(source, anchor, stores, Domain((split, *plan.batch), plan.rows, (anchor.col,)), plan.tile * cols)
    launch = source.launch(
        "attend",
        extent(plan.batch) * plan.row_blocks * plan.splits,
        str(plan),
        anchor=anchor,
        plan=plan,
        pairs=pairs,
        own=own,
        others=others,
        values=values,
        blocks=distinct,
        staging=max(*staging, plan.tile * cols * len(values)),
        batches=extent(plan.batch),
        rows=extent(plan.rows),
        heads=extent(anchor.over[:-1]),
        cols=cols,
        vectors=panel_vectors(target),
        log2e=math.log2(math.e),
        float32=FLOAT,
    )
    return [launch, *after]


def _own(name: str, operand: Expr, depth: Var, plan: Schedule, lanes: int) -> Matrix:
    """A product's operand at a tile of rows."""
    expr, width = scalar.cast(operand, FLOAT), depth.extent.const
    if plan.is_wide:
        return Matrix(name, Domain(plan.batch, (depth,), plan.rows), expr, width, plan.tile, plan.tile)
    return Matrix(name, Domain(plan.batch, plan.rows, (depth,)), expr, plan.tile, width, round_up(width, lanes))


def _add_writers(source: Source, anchor: Attend, stores: Sequence[Store], domain: Domain, plane: int) -> None:
    """Add `write`, and `write_rows` for the stores that have no column. They take sums, greatest scores and totals."""
    tiles, pitch = [tile(FLOAT) for _ in range(3)], round_up(anchor.col.extent.const, source.lanes)
    results = [scalar.load(tiles[0], domain.position(pitch) + at * plane) for at in range(len(anchor.values))]
    results += [scalar.load(each, flat(domain.rows)) for each in tiles[1:]]
    stores = with_results(stores, dict(zip(anchor.results, results)))
    once = [store for store in stores if -anchor.col.index in store.guard]
    add_sweep(source, "write", domain, [store for store in stores if store not in once], tiles)
    by_row = bind_stores(once, [Binding((anchor.col,), ZERO, True)])
    add_sweep(source, "write_rows", Domain(domain.batch, (), domain.rows), by_row, tiles)
