"""Elements as fields of wider words. The first lies in the lowest bits."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence

from dnnjit._dtypes import DataType
from dnnjit.ir import scalar
from dnnjit.ir.index import Index
from dnnjit.ir.scalar import Expr, Op

INT32 = DataType.INT32
_CODES = {4: DataType.UINT4, 8: DataType.UINT8, 32: INT32}  # the integers that hold a float's bits


def _bits_of(x: Expr) -> Expr:
    """An int32 whose low bits are the element's."""
    return scalar.cast(scalar.bit_cast(x, _CODES[x.dtype.bits]) if x.dtype.is_float else x, INT32)


def _from_bits(code: Expr, dtype: DataType) -> Expr:
    """`code` has no other bits set."""
    if dtype is DataType.INT4:
        code = (code ^ 8) - 8
    whole = _CODES[dtype.bits] if dtype.is_float else dtype
    return scalar.bit_cast(code if whole is INT32 else Op(whole, (code,), "convert"), dtype)


def field(word: Expr, place: Index, dtype: DataType) -> Expr:
    code = _bits_of(word) >> scalar.index_value(place * dtype.bits, INT32)
    return _from_bits(code & (2**dtype.bits - 1) if dtype.bits < 32 else code, dtype)


def joined(fields: Sequence[Expr], dtype: DataType) -> Expr:
    width = fields[0].dtype.bits
    placed = ((_bits_of(x) & (2**width - 1)) << (at * width) for at, x in enumerate(fields))
    return _from_bits(functools.reduce(operator.or_, placed), dtype)
