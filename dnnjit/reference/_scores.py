"""What attention's three operations share: the tokens, the scores, the masks and dropout."""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace

import numpy as np

from dnnjit.reference._call import Call
from dnnjit.reference._contraction import contract
from dnnjit.reference._interval import Array, Interval
from dnnjit.reference._pointwise import apply
from dnnjit.reference._rounding import allow_ulps

COMMON_INPUTS = 18
INTEGER_PORTS = (6, 7, 8, 9, 12, 13)
_MASK_TILE = 128


def only(where: Array, x: Interval, otherwise: float = 0.0) -> Interval:
    return x.map(lambda end: np.where(where, end, otherwise))


def transposed(x: Interval) -> Interval:
    return x.map(lambda end: end.swapaxes(-1, -2))


def _mixed(x: Array, key: Array) -> Array:
    x = (x ^ x >> 16) * np.uint32(0x7FEB352D) ^ key
    return (x ^ x >> 15) * np.uint32(0x846CA68B)


def random_words(seed: int, offset: int, head: Array, query: Array, key: Array) -> Array:
    """Dropout's number for each score, from 0 to 2^32 - 1. `head` counts through the batch too."""
    state = zero = np.zeros(1, np.uint32)
    for word in (seed, seed >> 32, offset, offset >> 32, head):
        state = _mixed(state + np.asarray(word & 0xFFFFFFFF, np.uint32) + np.uint32(0x9E3779B9), zero)
    row = _mixed(state + query.astype(np.uint32), zero)
    return _mixed(row + key.astype(np.uint32), state) ^ np.uint32(2**31)


@dataclass(frozen=True)
class Scores:
    """A node's first inputs, in their order. A ragged tensor is here as if it were padded."""

    call: Call
    q: Interval
    k: Interval
    v: Interval
    scale: Interval
    bias: Interval | None
    mask: Interval | None
    seq_len_q: Interval | None
    seq_len_kv: Interval | None
    seed: Interval | None
    offset: Interval | None
    dropout_mask: Interval | None
    dropout_scale: Interval | None
    page_table_k: Interval | None
    page_table_v: Interval | None
    block_mask: Interval | None
    sink: Interval | None
    raw_score: Interval | None
    score: Interval | None

    @functools.cached_property
    def dims(self) -> tuple[int, ...]:
        return (*self.q.value.shape[:3], self.call.attrs["max_seq_len_kv"] or self.k.value.shape[2])

    @functools.cached_property
    def places(self) -> tuple[Array, ...]:
        """Each score's sample, head, query and key."""
        return (*self.call.places(self.q.value.shape)[:3], np.arange(self.dims[3]).reshape(1, 1, 1, -1))

    @property
    def _whole(self) -> tuple[int, ...]:
        """The dimensions of the scores that these may be a sample of."""
        return (*self.call.attrs.get("whole", self.dims)[:3], self.dims[3])

    @functools.cached_property
    def lengths(self) -> list[Array]:
        found = []
        for given, longest in zip((self.seq_len_q, self.seq_len_kv), self._whole[2:]):
            found.append(np.reshape(given.value if given else longest, (-1, 1, 1, 1)))
            if np.any((found[-1] < 0) | (found[-1] > longest)):
                raise ValueError(f"the lengths {found[-1].ravel().tolist()} are not all from 0 to {longest}")
        return found

    @property
    def has_query(self) -> Array:
        return self.places[2] < self.lengths[0]

    @property
    def products(self) -> Call:
        """For a product of two of the operands."""
        return replace(self.call, input_types=self.call.input_types[:3])

    def tokens(self, x: Interval, table: Interval | None) -> Interval:
        """Keys or values for each head of the queries, with zeros past each sample's end."""
        key = np.arange(self.dims[3])
        is_there = key < self.lengths[1][:, 0, 0]
        if table:
            count, _, size, _ = x.value.shape
            page = np.where(is_there, table.value[:, 0, key // size, 0], 0)
            if np.any((page < 0) | (page >= count)):
                raise ValueError(f"a page number is not from 0 to {count - 1}")
            x = x.map(lambda end: end[page, :, key % size].swapaxes(1, 2))
        x = only(is_there[:, None, :, None], x.map(lambda end: end[:, :, : len(key)]))
        return x.map(lambda end: np.repeat(end, self.dims[1] // end.shape[1], 1))

    @functools.cached_property
    def keys(self) -> Interval:
        return self.tokens(self.k, self.page_table_k)

    @functools.cached_property
    def values(self) -> Interval:
        return self.tokens(self.v, self.page_table_v)

    def dots(self, of_queries: Interval, of_keys: Interval) -> Interval:
        a, b = only(self.has_query, of_queries), transposed(of_keys)
        return contract(self.products, np.matmul, a.value.shape[3], a, b)

    def scaled(self, x: Interval) -> Interval:
        return apply(self.call, "MUL", x, self.scale.map(np.ravel))

    def raw(self) -> Interval:
        return self.scaled(self.dots(self.q, self.keys))

    def _alibi(self) -> Interval:
        _, head, query, key = self.places
        whole = 2 ** int(np.log2(self._whole[1]))
        slope = 2.0 ** (-8 * np.where(head < whole, head + 1, head - whole + 0.5) / whole)
        return allow_ulps(Interval.exactly(slope * (key - query)), 6, self.call.compute)

    def _is_allowed(self) -> Array:
        attrs, (_, _, query, key), (queries, keys) = self.call.attrs, self.places, self.lengths
        allowed = (query < queries) & (key < keys)
        diagonal = query + (keys - queries) * attrs["bottom_right"]
        if attrs["left"] is not None:
            allowed = allowed & (key > diagonal - attrs["left"])
        if attrs["right"] is not None:
            allowed = allowed & (key <= diagonal + attrs["right"])
        if self.block_mask:
            bits = np.unpackbits(self.block_mask.value.astype(np.uint8), -1, bitorder="little")
            allowed = allowed & (bits[:, :, query[0, 0] // _MASK_TILE, key[0, 0] // _MASK_TILE] == 1)
        return allowed

    @functools.cached_property
    def is_live(self) -> Array:
        """False for a pair that is masked in any way. It counts for nothing, whatever its tokens hold."""
        is_live = self._is_allowed() & (self.mask.magnitude != 0 if self.mask else True)
        for term in filter(None, (self.score, self.bias)):
            is_live = is_live & (term.hi != -np.inf)
        return np.broadcast_to(is_live, self.dims)

    def masked(self) -> Interval:
        """What the softmax takes."""
        scores = self.score or self.raw()
        for term in filter(None, (self.bias, self.call.attrs["alibi"] and self._alibi())):
            scores = apply(self.call, "ADD", scores, term)
        scores = only(self.is_live, scores, -np.inf)
        if not self.mask or self.mask.is_exact:
            return scores
        value = np.where(self.mask.value != 0, scores.value, -np.inf)
        return Interval(value, np.where(self.mask.straddles(0), -np.inf, scores.lo), scores.hi)

    @functools.cached_property
    def kept(self) -> Interval:
        """Dropout's factor for each weight, without its scale."""
        probability, (sample, head, query, key) = self.call.attrs["dropout"], self.places
        if self.dropout_mask or not probability:
            return self.dropout_mask or Interval.exactly(np.ones(1))
        if not self.seed:
            return Interval(np.ones(1), np.zeros(1), np.ones(1))
        seed, offset = (int(x.value.item()) if x else 0 for x in (self.seed, self.offset))
        words = random_words(seed, offset, sample * self._whole[1] + head, query, key)
        return Interval.exactly(1.0 * (words >= min(round(probability * 2**32), 2**32 - 1)))

    @property
    def has_dropout(self) -> bool:
        return bool(self.dropout_mask or self.call.attrs["dropout"])

    def dropped(self, x: Interval) -> Interval:
        return only(self.kept.magnitude != 0, apply(self.call, "MUL", x, self.kept)) if self.has_dropout else x

    def rescaled(self, x: Interval) -> Interval:
        """By dropout's scale."""
        if not self.has_dropout:
            return x
        usual = allow_ulps(Interval.exactly(np.ones(1) / (1 - self.call.attrs["dropout"])), 1, self.call.compute)
        return apply(self.call, "MUL", x, self.dropout_scale.map(np.ravel) if self.dropout_scale else usual)

    def rng_dump(self) -> Interval:
        return self.kept.map(lambda end: np.broadcast_to(1.0 * (end != 0), self.dims))
