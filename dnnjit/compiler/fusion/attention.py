"""Forming the attend anchor: from a softmax between two products, and by taking products into its weights."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

from dnnjit._dtypes import DataType
from dnnjit._spec import Role
from dnnjit.compiler.fusion.attention_masks import conjuncts, with_plain_mask
from dnnjit.compiler.fusion.groups import reads, sources
from dnnjit.ir import combiners, scalar
from dnnjit.ir.anchors import Attend, Contract, Define, Part, Product, Reduce, Stage, extent
from dnnjit.ir.index import ONE, ZERO, Index, Var, subscripts
from dnnjit.ir.masks import TRUE
from dnnjit.ir.rewrites import attention_as_reduction
from dnnjit.ir.scalar import Expr, Op, Read
from dnnjit.ir.value import Value

_MAX_PRODUCTS = 3
_MAX_TERMS = 1500  # of the weights, which bounds the time to compile them

Step = Define | Stage


class _Refusal(Exception):
    """Why something that looks like attention is not fused."""


def with_attention(program: Sequence[Step]) -> Sequence[Step]:
    """What attention has taken in stays in the program, where it is dead unless it has other readers."""
    kinds = {type(step.parts[0].anchor) for step in program if isinstance(step, Stage)}
    if Attend not in kinds and not {Contract, Reduce} <= kinds:
        return program
    former = _Former(program)
    return [new for step in program for new in former.replace(step)]


def _made(step: Step) -> tuple[Value, ...]:
    return (step.value,) if isinstance(step, Define) else step.results


def _variables(exprs: Iterable[Expr]) -> set[Var]:
    return {var for index in scalar.indices(exprs) for var in index.vars}


def _is(expr: Expr, *names: str) -> bool:
    return isinstance(expr, Op) and expr.name in names


def _unrounded(expr: Expr) -> Expr:
    while _is(expr, "convert") and expr.dtype.is_float and expr.args[0].dtype.is_float:
        expr = expr.args[0]
    return expr


class _Former:
    def __init__(self, program: Sequence[Step]) -> None:
        self._maker = {value: step for step in program for value in _made(step)}
        formulas = scalar.walk(step.expr for step in program if isinstance(step, Define))
        self._has_exponentials = any(_is(expr, "exp", "fast_exp") for expr in formulas)
        self._taken: set[int] = set()  # the nodes that the step at hand takes in
        self._readers: dict[Value, list[Step]] = defaultdict(list)
        for step in program:
            for value in sources(step):
                self._readers[value].append(step)

    def replace(self, step: Step) -> list[Step]:
        if isinstance(step, Define) or len(step.parts) > 1:
            return [step]
        (part,), self._taken = step.parts, set()
        if isinstance(part.anchor, Attend):
            anchor = self._with_products(part.anchor) or attention_as_reduction(part.anchor)
            return [step._replace(parts=(part._replace(anchor=anchor),), taken=frozenset(self._taken))]
        if isinstance(part.anchor, Contract) and not part.guard and self._has_exponentials:
            try:
                product = part.anchor
                turned = replace(product, rows=product.cols, cols=product.rows, operands=product.operands[::-1])
                return self._written_out(step, part, product) or self._written_out(step, part, turned) or [step]
            except _Refusal as refusal:
                return [step._replace(reason=f"it does not fuse with its softmax as attention: {refusal}")]
        return [step]

    # Looking back through the program

    def _take(self, read: Expr) -> None:
        assert isinstance(read, Read)
        self._taken.add(self._maker[read.value].node)

    def _definition(self, expr: Expr) -> Expr | None:
        if isinstance(expr, Read) and isinstance(step := self._maker.get(expr.value), Define):
            return scalar.substitute([step.expr], dict(zip(expr.value.axes, expr.coords)))[0]
        return None

    def _followed(self, expr: Expr) -> Expr:
        """The operation that gives a value, past copies, views and roundings."""
        while (earlier := self._definition(expr := _unrounded(expr))) is not None:
            self._take(expr)
            expr = earlier
        return expr

    def _anchor_at(self, expr: Expr) -> tuple[Reduce | Contract, dict[Var, Index]] | None:
        """The anchor whose result an expression reads, and where on its axes."""
        if not isinstance(expr, Read) or not isinstance(step := self._maker.get(expr.value), Stage):
            return None
        part, *others = step.parts
        if others or part.guard or len(step.results) > 1 or not isinstance(part.anchor, Reduce | Contract):
            return None
        place = {var: at for own, at in zip(part.coords, expr.coords) if (var := own.as_var)}
        return (part.anchor, place) if all(axis in place or axis.extent == 1 for axis in part.anchor.axes) else None

    def _expanded(self, roots: Sequence[Expr], size: int) -> list[Expr]:
        """With definitions written in. One that is smaller than `size` and costly is left for its reader to judge."""
        done: dict[Expr, Expr] = {}
        waiting = reads(roots)
        while waiting:
            if (read := waiting[-1]) in done or (expr := self._definition(read)) is None:
                done.setdefault(waiting.pop(), read)
            elif inner := [each for each in reads([expr]) if each not in done]:
                waiting += inner
            else:
                (expr,) = scalar.rewrite([expr], lambda x: done.get(x, x) if isinstance(x, Read) else x)
                is_small = read.value.count.hint < size
                is_derived = any(each.value in self._maker for each in reads([expr]))
                is_left = is_small and (is_derived or scalar.is_costly([expr]))
                is_left |= bool(subscripts(scalar.indices([expr])))
                done[waiting.pop()] = read if is_left or len(scalar.walk([expr])) > _MAX_TERMS else expr
                if done[read] is expr:
                    self._take(read)
        return scalar.rewrite(roots, lambda x: done.get(x, x) if isinstance(x, Read) else x)

    # Products

    def _product(self, read: Read, anchor: Attend, depths: dict[Index, Var]) -> Product | None:
        """The product that a weight reads, if one side goes with the rows and the other with the keys."""
        found = self._anchor_at(read)
        if not found or not isinstance(source := found[0], Contract) or len(source.over) > 1:
            return None
        if source.accumulator is not anchor.accumulator or source.over[0].extent.value is None:
            return None
        if read.value.count.hint < extent(anchor.rows[-1:] + anchor.over[-1:]).hint:
            return None
        depth = depths.setdefault(source.over[0].extent, Var("depth", source.over[0].extent))
        sides = scalar.substitute(source.operands, found[1] | {source.over[0]: depth.index})
        for a, b in (sides, sides[::-1]):
            if _variables([a]).isdisjoint(anchor.over) and _variables([b]).isdisjoint(anchor.rows):
                self._take(read)
                return Product(depth, a, b)
        return None

    def _with_products(self, anchor: Attend) -> Attend | None:
        """None if tiles cannot serve it."""
        if anchor.accumulator is not DataType.FLOAT:
            return None
        count, size = len(anchor.operands) - len(anchor.values), extent(anchor.batch + anchor.rows + anchor.over).hint
        exprs, depths = self._expanded(anchor.operands[:count], size), dict[Index, Var]()
        found = {read: product for read in reads(exprs) if (product := self._product(read, anchor, depths))}
        if not (products := list(dict.fromkeys(found.values()))[:_MAX_PRODUCTS]):
            return None
        sides = [*anchor.values, *(side for product in products for side in product[1:])]
        if len({side.dtype for side in sides}) > 1:
            sides = [scalar.cast(side, anchor.accumulator) for side in sides]
        anchor = replace(anchor, depths=tuple(product.depth for product in products))
        held = dict(zip(products, anchor.product_results))
        results: dict[Expr, Expr] = {read: held[product] for read, product in found.items() if product in held}
        return with_plain_mask(replace(anchor, operands=(*scalar.rewrite(exprs, lambda x: results.get(x, x)), *sides)))

    # Attention that is written out

    def _along(self, expr: Expr, key: Var, kind: combiners.Combiner) -> Expr | None:
        """What a reduction of this kind takes in at `key`, if it merges all the keys and nothing else."""
        found = self._anchor_at(self._followed(expr))
        if not found or not isinstance(source := found[0], Reduce) or key in _variables([self._followed(expr)]):
            return None
        over, samples = [axis for axis in source.over if axis.extent != 1], source.results + source.operands
        if [axis.extent for axis in over] != [key.extent] or source.combiner.identity != kind.identity:
            return None
        if source.combiner.merge(samples[:1], samples[1:]) != kind.merge(samples[:1], samples[1:]):
            return None
        return scalar.substitute(source.operands, found[1] | {over[0]: key.index})[0]

    def _score(self, weight: Expr, key: Var) -> Expr | None:
        """x, if the weight is exp(x - max x) / sum exp(x - max x)."""
        ratio = self._followed(weight)
        if _is(ratio, "mul"):
            for term, factor in (ratio.args, ratio.args[::-1]):
                if _is(inverse := self._followed(factor), "div") and inverse.args[0] is scalar.const(1, inverse.dtype):
                    ratio = term / scalar.cast(inverse.args[1], term.dtype)
        if not _is(ratio, "div") or not _is(power := self._followed(ratio.args[0]), "exp", "fast_exp"):
            return None
        summed = self._along(ratio.args[1], key, combiners.sums(ratio.dtype))
        if summed is None:
            return None
        if not _is(shifted := self._followed(power.args[0]), "sub"):
            raise _Refusal("the row's maximum is not taken from its scores")
        compared = self._along(shifted.args[1], key, combiners.greatest(ratio.dtype))
        if compared is None:
            raise _Refusal("what is taken from the scores is not their row's maximum")
        terms = self._expanded([self._followed(summed), power, compared, shifted.args[0]], 0)
        if terms[0] is not terms[1] or terms[2] is not terms[3]:
            raise _Refusal("its sum and its maximum are not those of the scores that it weights")
        return shifted.args[0]

    def _safe_score(self, weight: Expr, key: Var) -> Expr | None:
        """x, if the weight is its softmax, but 0 in a row whose maximum is minus infinity."""
        choice = self._followed(weight)
        if not _is(choice, "select") or choice.args[1] is not scalar.zero(choice.dtype):
            return None
        if (score := self._score(choice.args[2], key)) is None:
            return None
        match list(conjuncts(*self._expanded(choice.args[:1], 0))):
            case [Op(name="eq", args=(peak, scalar.Const(number=least)))] if least == -math.inf:
                compared = self._along(peak, key, combiners.greatest(score.dtype))
                if compared is not None and len(set(self._expanded([compared, score], 0))) == 1:
                    return score
        raise _Refusal("its weights are masked after the softmax")

    def _check_readers(self, stage: Stage, weight: Expr, size: int) -> None:
        """Nothing else may need a tensor as large as the scores that comes from their product."""
        inside: dict[Value, Step] = {}
        waiting = [read.value for read in reads([weight])]
        products: list[Value] = []
        while waiting:
            if (value := waiting.pop()) not in inside and (step := self._maker.get(value)):
                inside[value] = step
                if isinstance(step, Stage) and not isinstance(step.parts[0].anchor, Reduce):
                    products += [value] * (value.count.hint >= size)
                else:
                    waiting += sources(step)
        seen: set[Value] = set()
        while products:
            if (value := products.pop()) in seen:
                continue
            seen.add(value)
            later = [made for step in self._readers[value] if step is not stage for made in _made(step)]
            if value.role is Role.OUTPUT or any(made not in inside for made in later):
                raise _Refusal("the scores or their softmax are needed elsewhere too")
            products += later

    def _written_out(self, stage: Stage, part: Part, product: Contract) -> list[Step]:
        """In place of a product whose first operand is a softmax: attention, and a division by its sum."""
        if len(product.over) > 1 or not product.accumulator.is_float:
            return []
        (key,), (weight, value), (result,) = product.over, product.operands, stage.results
        safe = self._safe_score(weight, key)
        if (score := safe or self._score(weight, key)) is None:
            return []
        if product.accumulator is not DataType.FLOAT or score.dtype is not DataType.FLOAT:
            raise _Refusal("it is not computed in float32")
        if product.cols[-1].extent.value is None:
            raise _Refusal("its head size is left to run time")
        batch = (*product.batch, *product.rows[:-1], *product.cols[:-1])
        self._check_readers(stage, weight, extent(product.rows[-1:] + product.over).hint)
        anchor = Attend(batch, product.rows[-1:], (key,), product.cols[-1], (), (), product.accumulator, True)
        fused = self._with_products(replace(anchor, operands=(TRUE, score, anchor.exponential, value)))
        if fused is None:
            raise _Refusal("the scores do not come from a product of queries and keys, element by element")
        dims = [ONE if anchor.col in at.vars else dim for at, dim in zip(part.coords, result.dims)]
        sums, greatest, total = (Value.temporary(result.dtype, d, result.order) for d in (result.dims, dims, dims))
        row = [ZERO if dim == 1 else at for at, dim in zip(result.coords, dims)]
        divisor = scalar.read(total, row)
        factor = scalar.select(scalar.apply("eq", divisor, 0), 0, 1 / divisor) if safe else 1 / divisor
        return [
            Stage(stage.node, (sums, greatest, total), (Part(fused, part.coords),), taken=frozenset(self._taken)),
            Define(stage.node, result, scalar.read(sums, result.coords) * factor),
        ]
