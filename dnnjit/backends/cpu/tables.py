"""A function of a 4-bit code, as a table of its 16 values and one permutation."""

from __future__ import annotations

from dnnjit._dtypes import DataType
from dnnjit.backends.cpu.source import Source
from dnnjit.ir import scalar
from dnnjit.ir.index import Var
from dnnjit.ir.quantised import is_op, varies
from dnnjit.ir.ranges import Ranges
from dnnjit.ir.scalar import FLOAT, Expr, Op

_ENTRIES = 16


def tabulated(expr: Expr, lane: Var, source: Source) -> Expr:
    """If the lanes differ only in such a code. With shorter vectors it takes two tables, which only a lookup repays."""
    terms, ranges = scalar.walk([expr]), Ranges()
    is_costly = any(is_op(x, "entry") or x.dtype is DataType.FP4_E2M1 for x in terms)
    if expr.dtype is not FLOAT or not (source.lanes == _ENTRIES or (source.lanes == _ENTRIES // 2 and is_costly)):
        return expr
    marker = scalar.register("code", DataType.INT32)
    for code in (x for x in terms if x.dtype is DataType.INT32 and ranges.fits(x, 0, _ENTRIES - 1)):
        if (
            scalar.loads([code])
            and varies(code, (lane,))
            and not varies(scalar.replaced(expr, {code: marker}), (lane,))
        ):
            break
    else:
        return expr
    tables, (least, most) = [], ranges(code)
    for first in range(0, _ENTRIES, source.lanes):
        each = scalar.index_value(lane.index + first, DataType.INT32)
        each = (
            each if (least, most) == (0, _ENTRIES - 1) else scalar.select((each < least) | (each > most), least, each)
        )
        tables.append(scalar.replaced(expr, {code: each}))
    if is_op(code, "and") and code.args[1] is scalar.const(
        _ENTRIES - 1, code.dtype
    ):  # the permutation ignores the rest
        code = code.args[0]
    source.headers.add("tables.h")
    return Op(FLOAT, (tables[0], tables[-1], code), "permute")
