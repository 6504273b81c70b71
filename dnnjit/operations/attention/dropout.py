"""Dropout's random numbers: a hash of the seed and of each score's place, so that they are recomputed, not stored."""

from __future__ import annotations

from dnnjit._dtypes import DataType
from dnnjit.ir import scalar
from dnnjit.ir.scalar import Expr

_WORD = DataType.INT32
_FIRST, _SECOND = 0x7FEB352D, 0x846CA68B - 2**32  # multipliers from Chris Wellons' search for low bias
_GOLDEN = 0x9E3779B9 - 2**32


def _folded(x: Expr, count: int) -> Expr:
    return x ^ ((x >> count) & (1 << 32 - count) - 1)


def _mixed(x: Expr, key: Expr | int = 0) -> Expr:
    return _folded(_folded(x, 16) * _FIRST ^ key, 15) * _SECOND


def _words(x: Expr) -> list[Expr]:
    """The low and high halves of a 64-bit integer."""
    return [scalar.Op(_WORD, (half,), "convert") for half in (x << 32 >> 32, x >> 32)]


def is_kept(probability: float, seed: Expr, offset: Expr, head: Expr, query: Expr, key: Expr) -> Expr:
    """`head` counts through the batch too. docs/attention.md has the formula."""
    state = scalar.const(0, _WORD)
    for word in (*_words(seed), *_words(offset), head):
        state = _mixed(state + word + _GOLDEN)
    return _mixed(_mixed(state + query) + key, state) >= min(round(probability * 2**32), 2**32 - 1) - 2**31
