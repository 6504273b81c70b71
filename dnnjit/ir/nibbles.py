"""Recognising 4-bit codes that lie side by side in words along a product's K, however they were written."""

from __future__ import annotations

from typing import NamedTuple

from dnnjit._dtypes import DataType
from dnnjit.ir import scalar
from dnnjit.ir.index import Var
from dnnjit.ir.quantised import is_op
from dnnjit.ir.ranges import Ranges
from dnnjit.ir.scalar import Const, Expr, Load


class Nibbles(NamedTuple):
    dtype: DataType  # INT4, UINT4 or FP4_E2M1
    word: Load  # over `words`
    words: Var
    is_high_first: bool  # in each byte

    @property
    def per_word(self) -> int:
        return self.word.dtype.bits // 4


def nibbles(code: Expr, depth: Var) -> Nibbles | None:
    if len({load.value for load in scalar.loads([code])}) != 1:
        return None
    count = scalar.loads([code])[0].dtype.bits // 4
    if count not in (2, 8) or depth.extent.multiple_of % count:
        return None
    words = Var(depth.name, depth.extent // count)
    found = [_field(scalar.substitute([code], {depth: words.index * count + at})[0]) for at in range(count)]
    if len(kinds := {each and each[:2] for each in found}) > 1 or not (kind := kinds.pop()):
        return None
    places = [each and each[2] // 4 for each in found]
    is_high_first = places == [at ^ 1 for at in range(count)]
    is_in_line = kind[1].offset.stride(words) == 1 and not kind[1].guard
    return Nibbles(*kind, words, is_high_first) if is_in_line and (is_high_first or places == [*range(count)]) else None


def _field(expr: Expr) -> tuple[DataType, Load, int] | None:
    """Its type, its word, and how far up that it lies."""
    ranges, dtype = Ranges(), DataType.UINT4

    def bare(x: Expr) -> Expr:
        while is_op(x, "convert") and (
            x.dtype.holds(x.args[0].dtype)
            or ranges.fits(x.args[0], max(x.dtype.least, -256), min(x.dtype.greatest, 256))
        ):
            x = x.args[0]
        return x

    def without(x: Expr, name: str, number: int) -> Expr | None:
        is_match = is_op(x, name) and isinstance(x.args[1], Const) and x.args[1].number == number
        return bare(x.args[0]) if is_match else None

    code = bare(expr)
    if code.dtype is DataType.FP4_E2M1 and is_op(code, "bit_cast"):
        dtype, code = code.dtype, bare(code.args[0])
    elif (flipped := without(code, "sub", 8)) and (unsigned := without(flipped, "xor", 8)):
        dtype, code = DataType.INT4, unsigned
    if not ranges.fits(code, 0, 15):
        return None
    code = without(code, "and", 15) or code
    for shift in range(0, 32, 4):
        word = without(code, "shift_right", shift) or (None if shift else code)
        if isinstance(word, Load) and shift < word.dtype.bits and not word.dtype.is_float:
            return dtype, word, shift
    return None
