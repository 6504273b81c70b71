"""The code that turns products into weights: for a step's tile, and for one pair of a row and a key."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from dnnjit.backends.gpu import spelling
from dnnjit.backends.gpu.attention.operands import Places
from dnnjit.backends.gpu.scope import Scope
from dnnjit.backends.gpu.tiles import Accumulators
from dnnjit.ir import scalar
from dnnjit.ir.anchors import extent
from dnnjit.ir.binding import Binding, bind, flat
from dnnjit.ir.index import ZERO, Index, Var, guard
from dnnjit.ir.masks import TRUE, Keys, Mask, without_scale
from dnnjit.ir.scalar import Expr


class KeyRange(NamedTuple):
    """As C++."""

    begin: str
    end: str


def key_range(scope: Scope, keys: Keys, bindings: Sequence[Binding]) -> KeyRange:
    def bound(indices: Sequence[Index]) -> list[Index]:
        return [functools.reduce(lambda index, each: each.apply(index), bindings, index) for index in indices]

    def extreme(function: str, indices: Sequence[Index]) -> str:
        return functools.reduce(lambda a, b: f"{function}({a}, {b})", map(scope.index, dict.fromkeys(bound(indices))))

    end, conditions = extreme("lesser", keys.ends), guard(bound(keys.conditions))
    return KeyRange(extreme("greater", keys.begins), f"({scope.guard(conditions)} ? {end} : 0)" if conditions else end)


class TileWeights:
    """The parts of a step, in their order. A step at an edge tests the mask's bounds, and any other does not."""

    def __init__(self, places: Places, setup: Scope, products: Sequence[str], is_edge: bool) -> None:
        anchor, schedule, mask = places.anchor, places.schedule, Mask(places.anchor)
        tile = Accumulators(schedule.key_tile, schedule.row_tile, places.lane)
        self._scope = scope = setup.inner(places.step)
        self._lines, self._keys = tile.lines, (tile.run, *tile.elements)
        key = places.key(places.step, tile.m_row)
        key = replace(key, exact=key.exact or not is_edge)
        bindings = [*places.outer, places.row(places.first_row + tile.n_row), key]
        scope.title(bindings[-2], "row")
        for result, name in zip(anchor.product_results, products):
            scope.hold(result, name, tile.place)

        scores = [without_scale(anchor.score)[0]] if anchor.is_softmax else []
        keep, *terms = scope.load(
            bind([mask.rest or TRUE, *scores, *anchor.weights], bindings), self._lines + self._keys
        )
        if is_edge:
            inside = self._inside(mask.reached(anchor.rows[-1].index, anchor.rows[-1].index), bindings, key.position)
            keep = inside & keep if mask.rest else inside
        self.loads = self._taken()

        self.kept = self.scores = ""
        if mask.rest:  # as bits, which take one register and tell whether the wave has anything to do
            with scope.unrolled(*self._lines, *self._keys) as body:
                (text,), line = body.values([keep]), body.index(flat(self._lines))
                body.lines.append(f"kept[{line}] |= u32({text}) << {body.named(flat(self._keys), 'bit')};")
            self.kept, keep = self._taken(), scalar.register("kept", scalar.BOOLEAN)
            scope.hold_as(
                keep, self._place, lambda at: f"(kept[{at.index(self._place[0])}] >> ({at.index(self._place[1])}) & 1)"
            )
        if anchor.is_softmax:
            self.scores = self._fill(["scores"], [terms.pop(0)], keep, -math.inf)
            scope.hold(anchor.exponential, "scores", self._place)
            keep = TRUE
        self.weights = self._fill([f"weights[{at}]" for at in range(len(terms))], terms, keep, 0)

    def _inside(self, keys: Keys, bindings: Sequence[Binding], key: Index) -> Expr:
        """Each line's range of keys is counted from the lane's first, so that a score's test is against a constant."""
        scope, first = self._scope, key.substitute(dict.fromkeys(self._keys, ZERO))
        sides = {"begins": ">=", "ends": "<"} if len(keys.begins) > 1 else {"ends": "<"}
        scope.lines.append(f"int {', '.join(f'{name}[{extent(self._lines).const}]' for name in sides)};")
        with scope.unrolled(*self._lines) as body:
            texts, own = dict(zip(("begins", "ends"), key_range(body, keys, bindings))), body.named(first, "first_key")
            body.lines += [f"{name}[{body.index(self._place[0])}] = {texts[name]} - {own};" for name in sides]

        def spelled(at: Scope) -> str:
            offset, line = at.index(key - first), at.index(self._place[0])
            return f"({' && '.join(f'{offset} {sign} {name}[{line}]' for name, sign in sides.items())})"

        scope.hold_as(inside := scalar.register("inside", scalar.BOOLEAN), self._place, spelled)
        return inside

    @property
    def _place(self) -> list[Index]:
        return [flat(self._lines), flat(self._keys)]

    def _fill(self, arrays: Sequence[str], exprs: Sequence[Expr], keep: Expr, otherwise: float) -> str:
        with self._scope.unrolled(*self._lines, *self._keys) as body:
            (kept, *texts), place = body.values([keep, *exprs]), body.subscripts(self._place)
            if keep is not TRUE:  # computed first, or the compiler would branch around each
                instead = spelling.constant(scalar.Const(scalar.FLOAT, (), str(float(otherwise))))
                kept = body.declare("bool", "is_kept", kept)
                texts = [f"{kept} ? {body.declare('float', 'unmasked', text)} : {instead}" for text in texts]
            body.lines += [f"{array}{place} = {text};" for array, text in zip(arrays, texts)]
        return self._taken()

    def _taken(self) -> str:
        text, self._scope.lines = str(self._scope), []
        return text


def one_by_one(places: Places, outer: Scope, sums: Accumulators, names: Sequence[str], scale: float) -> Scope:
    """The body of a loop over `key`, which adds to a lane's sums only the values that have a weight."""
    anchor, source = places.anchor, outer.source
    key = source.variable("key", anchor.over[-1].extent)
    scope = outer.inner(key, places.repeat)
    row = places.row(places.first_row + sums.n_row)
    bindings = [*places.outer, row, Binding(anchor.over[-1:], key.index, exact=True)]
    with scope.unrolled(*sums.lines) as line:
        (keep,) = line.values(bind([anchor.mask], bindings))
        pair = line.inner()
        for result, product in zip(anchor.product_results, anchor.products):
            k = Var(pair.fresh("k"), product.depth.extent)
            term = scalar.cast(product.a, result.dtype) * scalar.cast(product.b, result.dtype)
            body, name = pair.inner(k), pair.fresh("product")
            (text,) = body.values(bind([term], [*bindings, Binding((product.depth,), k.index, exact=True)]))
            pair.lines += [f"float {name} = 0;", "#pragma unroll 1"]
            pair.nest(
                f"for (int {k.name} = 0; {k.name} < {k.extent.const}; ++{k.name})", [*body.lines, f"{name} += {text};"]
            )
            pair.hold(result, name)
        weights = list(anchor.weights)
        if anchor.is_softmax:
            pair.hold(shift := scalar.register("shift", scalar.FLOAT), "shift", [flat(sums.lines)])
            # Summed in another order, a large score may come out above its row's greatest.
            gap = (without_scale(anchor.score)[0] - shift) * scale
            exponential = scalar.apply("fast_exp", scalar.select(gap > 0, 0, gap))
            weights = scalar.rewrite(weights, lambda expr: exponential if expr is anchor.exponential else expr)
        texts = pair.values(bind(weights, bindings))
        for name, text, value in zip(names, texts, anchor.values):
            weight, added = pair.declare("float", "weight", text), pair.inner()
            (value,) = bind([scalar.cast(value, scalar.FLOAT)], [*bindings, places.col(sums.m_row)])
            with added.unrolled(sums.run) as run:
                (value,) = run.load([value], sums.elements)
                with run.unrolled(*sums.elements) as element:
                    (number,) = element.values([value])
                    element.lines.append(f"{name}{element.subscripts(sums.place)} += {weight} * ({number});")
            pair.nest(f"if ({weight} != 0)", added.lines)
        line.nest(f"if ({keep})", pair.lines)
    return scope
