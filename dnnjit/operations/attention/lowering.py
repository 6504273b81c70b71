"""Attention as attend anchors. Their weights read plain products, which fusion then takes in."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence

from dnnjit._dtypes import DataType
from dnnjit._spec import Role
from dnnjit.ir import combiners, scalar
from dnnjit.ir.anchors import Attend, Contract, Map, Part, Reduce
from dnnjit.ir.index import ONE, ZERO, Index, Lookup, Var, below, guard
from dnnjit.ir.masks import FALSE, TRUE
from dnnjit.ir.scalar import Expr, apply, select
from dnnjit.ir.value import SEED, Value, length_of
from dnnjit.operations.attention import dropout
from dnnjit.operations.attention.ports import Ports
from dnnjit.operations.attention.shapes import MASK_TILE
from dnnjit.operations.lowering import Lowering

Coords = Sequence[Index]  # of a score: sample, head, query and key
INT32, INT64 = DataType.INT32, DataType.INT64


class _Attention:
    def __init__(self, node: Lowering) -> None:
        self.node, self.attrs = node, node.attrs
        self.ports = ports = Ports(node.op, node.inputs, node.outputs)
        keys = Index.of(node.attrs["max_seq_len_kv"] or ports.k.dims[2])
        self.dims: tuple[Index, ...] = (*ports.q.dims[:3], keys)
        self.heads = self.dims[1].const
        dtype, *others = {x.dtype for x in (ports.q, ports.k, ports.v, ports.do) if x}
        self.dtype = dtype if dtype.is_half and node.compute is DataType.FLOAT and not others else node.compute
        self.lengths = [self._in_memory(x) for x in (ports.seq_len_q, ports.seq_len_kv)]
        self.tables = {"k": self._in_memory(ports.page_table_k), "v": self._in_memory(ports.page_table_v)}

    def _in_memory(self, x: Value | None) -> Value | None:
        if x is None or x.role is Role.INPUT:
            return x
        copy = Value.temporary(x.dtype, x.dims)
        anchor = Map(copy.axes, (self.node.read(x, copy.coords, x.dtype),))
        self.node.add_stage([copy], Part(anchor, copy.coords), reason="indices are looked up in it")
        return copy

    def length(self, side: int, sample: Index) -> Index:
        """Of a sample's queries (side 0) or keys."""
        lengths = self.lengths[side]
        return length_of(lengths, sample, self.dims[2 + side]) if lengths else self.dims[2 + side]

    def inside(self, side: int, at: Coords) -> list[Index]:
        return [below(at[2 + side], self.length(side, at[0]))] if self.lengths[side] else []

    def token(self, port: str, at: Coords, feature: Index) -> Expr:
        """An element of the query or key that meets at a score. Past the sample's end it is zero."""
        x, side = getattr(self.ports, port), int(port in "kv")
        sample, place, conditions = at[0], at[2 + side], self.inside(side, at)
        if table := self.tables.get(port):
            entry = [sample, ZERO, place // x.dims[2], ZERO]
            is_used = below(place // x.dims[2] * x.dims[2], self.length(1, sample))
            page = Lookup("page", table, table.offset(entry), x.dims[0], guard([is_used, *table.guard(entry)]))
            sample, place, conditions = page.index, place % x.dims[2], [*conditions, page.is_valid]
        coords = [sample, at[1] // (self.heads // x.dims[1].const), place, feature]
        return scalar.where(conditions, self.node.read(x, coords, self.dtype), scalar.zero(self.dtype))

    def product(self, of_query: str, of_key: str) -> Value:
        result = Value.temporary(self.node.compute, self.dims)
        depth, (*batch, query, key) = Var("k", getattr(self.ports, of_key).dims[3]), result.axes
        operands = tuple(self.token(port, result.coords, depth.index) for port in (of_query, of_key))
        anchor = Contract(tuple(batch), (query,), (key,), (depth,), operands, self.node.compute)
        self.node.add_stage([result], Part(anchor, result.coords))
        return result

    @functools.cached_property
    def _products(self) -> Value:
        return self.product("q", "k")

    def raw_score(self, at: Coords) -> Expr:
        return self.node.read(self._products, at) * self.node.read(self.ports.scale)

    def score(self, at: Coords) -> Expr:
        node, ports = self.node, self.ports
        score = node.read(ports.score, at) if ports.score else self.raw_score(at)
        if ports.bias:
            score += node.read(ports.bias, at)
        if self.attrs["alibi"]:
            whole = 1 << self.heads.bit_length() - 1
            head = scalar.index_value(at[1], node.compute)
            slope = apply("exp2", select(head < whole, head + 1, head - whole + 0.5) * (-8 / whole))
            score += slope * scalar.index_value(at[3] - at[2], node.compute)
        return score

    def mask(self, at: Coords) -> Expr:
        node, ports, (sample, head, query, key) = self.node, self.ports, at
        bounds = [*self.inside(0, at), *self.inside(1, at)]
        diagonal = query + (self.length(1, sample) - self.length(0, sample) if self.attrs["bottom_right"] else 0)
        if self.attrs["left"] is not None:
            bounds.append(below(diagonal - self.attrs["left"], key))
        if self.attrs["right"] is not None:
            bounds.append(diagonal + self.attrs["right"] - key)
        conditions = [scalar.where(bounds, TRUE, FALSE), apply("ne", self.score(at), -math.inf)]
        # A term of minus infinity masks even where another is NaN.
        conditions += [apply("ne", node.read(x, at), -math.inf) for x in (ports.score, ports.bias) if x]
        if ports.mask:
            conditions.append(node.read(ports.mask, at, DataType.BOOLEAN))
        if ports.block_mask:
            byte = node.read(ports.block_mask, [sample, head, query // MASK_TILE, key // (8 * MASK_TILE)], INT32)
            conditions.append(apply("ne", byte >> scalar.index_value(key // MASK_TILE % 8, INT32) & 1, 0))
        return functools.reduce(operator.and_, conditions)

    def is_kept(self, at: Coords) -> Expr:
        node, ports = self.node, self.ports
        if ports.dropout_mask:
            return node.read(ports.dropout_mask, at, DataType.BOOLEAN)
        if not self.attrs["dropout"]:
            return TRUE
        seed = node.read(ports.seed or SEED, dtype=INT64)
        offset = node.read(ports.offset, dtype=INT64) if ports.offset else scalar.zero(INT64)
        places = (scalar.IndexValue(INT32, (), index) for index in (at[0] * self.heads + at[1], *at[2:]))
        return dropout.is_kept(self.attrs["dropout"], seed, offset, *places)

    def dropped(self, x: Expr, at: Coords) -> Expr:
        """Without dropout's scale, which can wait."""
        mask = self.ports.dropout_mask
        return select(self.is_kept(at), x * self.node.read(mask, at) if mask else x, 0)

    @property
    def dropout_scale(self) -> Expr:
        given = self.ports.dropout_scale
        return self.node.read(given) if given else scalar.const(1 / (1 - self.attrs["dropout"]), self.node.compute)

    def attend(
        self, like: Value, side: int, group: int, terms: Callable[[Coords, Index], Sequence[Expr]], is_softmax: bool
    ) -> list[Value]:
        """Sums whose rows are queries (side 0) or keys. `group` heads of the queries share their keys.

        `terms` gives any score, then the weights, then the values, from a score's place and a column.
        """
        sample, shared, member = Var("sample", self.dims[0]), Var("head", self.heads // group), Var("member", group)
        row, key, col = Var("row", self.dims[2 + side]), Var("key", self.dims[3 - side]), Var("col", like.dims[3])
        head, members = shared.index * group + member.index, (member,) * (group > 1)
        at = (sample.index, head, *((key.index, row.index) if side else (row.index, key.index)))
        rows, over = ((row,), (*members, key)) if side else ((*members, row), (key,))
        operands = (self.mask(at), *terms(at, col.index))
        anchor = Attend((sample, shared), rows, over, col, (), operands, self.node.compute, is_softmax)
        shapes = [like.dims] * len(anchor.values) + [(*like.dims[:3], ONE)] * 2 * is_softmax
        results = [Value.temporary(self.node.compute, dims, like.order) for dims in shapes]
        self.node.add_stage(results, Part(anchor, (sample.index, shared.index if side else head, row.index, col.index)))
        return results

    def summed(self, weight: Callable[[Coords], Expr], axis: int) -> Value:
        """Over the queries (axis 2) or the keys. As a product with ones, it needs no score in memory."""
        side, one = int(axis == 2), scalar.const(1, self.dtype)
        like = Value.temporary(self.node.compute, (*self.dims[:2], self.dims[2 + side], ONE))
        (sums,) = self.attend(like, side, 1, lambda at, _: [weight(at), one], False)
        result = Value.temporary(self.node.compute, (*self.dims[:axis], ONE, *self.dims[axis + 1 :]))
        self.node.define(result, lambda at: self.node.read(sums, (*at[:2], at[2 + side], ZERO)))
        return result

    def merged_heads(self, sums: Value, like: Value) -> Value:
        """Where keys and values have different heads, a kernel sums only over those that share both."""
        if sums.dims == like.dims:
            return sums
        member, at = Var("member", sums.dims[1] // like.dims[1]), like.coords
        term = self.node.read(sums, (at[0], at[1] * member.extent + member.index, *at[2:]))
        return self.node.anchor(like, Reduce(like.axes, (member,), combiners.sums(self.node.compute), (term,)), at)[0]

    def group(self, *ports: str) -> int:
        return math.gcd(*(self.heads // getattr(self.ports, port).dims[1].const for port in ports))


def lower_scores(node: Lowering) -> None:
    node.define(node.outputs[0], _Attention(node).raw_score)


def lower_forward(node: Lowering) -> None:
    attention = _Attention(node)
    ports, exponential = attention.ports, scalar.register("exponential", node.compute)

    def terms(at: Coords, col: Index) -> list[Expr]:
        return [attention.score(at), attention.dropped(exponential, at), attention.token("v", at, col)]

    results = attention.attend(ports.o, 0, attention.group("k", "v"), terms, True)

    def merged(at: Coords) -> tuple[Expr, ...]:
        state = tuple(node.read(result, at) for result in results)
        if not ports.sink_token:
            return state
        # A sink is one more score, whose value is zero. A row past its sample's end has none.
        nothing = scalar.const(-math.inf, node.compute)
        score = scalar.where(attention.inside(0, at), node.read(ports.sink_token, at), nothing)
        sink = (scalar.zero(node.compute), score, scalar.const(1, node.compute))
        return combiners.running_softmax(node.compute).merge(state, sink)

    def unless_empty(at: Coords, of_state: Callable[[Expr, Expr], Expr], otherwise: float) -> Expr:
        _, greatest, total = merged(at)
        return select(apply("eq", total, 0), otherwise, of_state(greatest, total))

    node.define(
        ports.o, lambda at: merged(at)[0] * unless_empty(at, lambda _, total: attention.dropout_scale / total, 0)
    )
    node.define(ports.stats, lambda at: unless_empty(at, lambda top, total: top + apply("log", total), -math.inf))
    node.define(ports.max, lambda at: unless_empty(at, lambda top, _: top, -math.inf))
    node.define(ports.sum_exp, lambda at: merged(at)[2])
    node.define(ports.rng_dump, attention.is_kept)


def lower_backward(node: Lowering) -> None:
    attention = _Attention(node)
    ports, o = attention.ports, attention.ports.o
    # The mean of a row's gradients under its softmax is the product of its result with that result's gradient.
    terms = [node.read(ports.do, o.coords) * node.read(o, o.coords)]
    (dots,) = node.reduce(o, [3], combiners.sums(node.compute), terms)
    means = Value.temporary(node.compute, dots.dims)
    node.define(means, lambda at: node.read(dots, at) - (node.read(ports.dstats, at) if ports.dstats else 0))
    gradients = attention.product("do", "v")

    def share(score: Expr, at: Coords) -> Expr:
        """Never above 1, however the statistics of large scores were rounded."""
        stats = node.read(ports.stats, at)
        stats = select(apply("eq", stats, -math.inf), math.inf, stats)
        return apply("fast_exp", select(score >= stats, 0, score - stats))

    def dscore(at: Coords) -> Expr:
        gradient = attention.dropped(node.read(gradients, at), at) * attention.dropout_scale
        return share(attention.score(at), at) * (gradient - node.read(means, at))

    def weight(port: str, at: Coords) -> Expr:
        if port == "dv":
            return attention.dropped(share(attention.score(at), at), at)
        return node.read(ports.raw_dscore, at) if ports.raw_dscore else dscore(at)

    def lower_sums(*names: str) -> None:
        def terms(at: Coords, col: Index) -> list[Expr]:
            values = (attention.token({"dq": "k", "dk": "q", "dv": "do"}[name], at, col) for name in names)
            return [*(weight(name, at) for name in names), *values]

        side, like, group = int(names[0] != "dq"), getattr(ports, names[0]), attention.group("k", "v")
        heads = Index.of(attention.heads // group if side else attention.heads)
        each = Value.temporary(node.compute, (like.dims[0], heads, *like.dims[2:]), like.order)
        for name, sums in zip(names, attention.attend(each, side, group, terms, False)):
            sums = attention.merged_heads(sums, like)
            factor = attention.dropout_scale if name == "dv" else node.read(ports.scale)
            node.define(getattr(ports, name), lambda at, sums=sums, factor=factor: node.read(sums, at) * factor)  # type: ignore[misc]

    is_alike = ports.dk and ports.dv and ports.dk.dims == ports.dv.dims
    for names in (["dq"], *([["dk", "dv"]] if is_alike else [["dk"], ["dv"]])):
        if getattr(ports, names[0]):
            lower_sums(*names)

    whole = Value.temporary(node.compute, attention.dims)
    node.define(whole, lambda at: select(attention.mask(at), dscore(at), 0))
    node.copy(ports.dscore, whole)
    node.define(ports.rng_dump, attention.is_kept)
    if ports.dbias:
        shared = [axis for axis, dim in enumerate((ONE,) * (4 - len(ports.dbias.dims)) + ports.dbias.dims) if dim == 1]
        if along := [axis for axis in shared if axis >= 2 and whole.dims[axis] != 1]:
            whole = attention.summed(dscore, along[0])
        if any(whole.dims[axis] != 1 for axis in shared):
            (whole,) = node.reduce(whole, shared, combiners.sums(node.compute), [node.read(whole, whole.coords)])
        node.copy(ports.dbias, whole)
    if ports.dsink_token:
        at = means.coords
        term = -share(node.read(ports.sink_token, at), at) * node.read(means, at)
        term = scalar.where(attention.inside(0, at), term, scalar.zero(node.compute))
        node.copy(ports.dsink_token, *node.reduce(means, [0, 2], combiners.sums(node.compute), [term]))
