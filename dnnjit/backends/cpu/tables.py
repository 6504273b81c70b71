"""A function of a 4-bit code, as a table of its 16 values and one permutation."""

from __future__ import annotations

import itertools

from dnnjit._dtypes import DataType
from dnnjit.backends.cpu.source import Source
from dnnjit.ir import scalar
from dnnjit.ir.index import Var
from dnnjit.ir.quantised import is_op, varies
from dnnjit.ir.ranges import Ranges
from dnnjit.ir.scalar import FLOAT, Expr, Op

INT32 = DataType.INT32
_ENTRIES = 16


def tabulated(root: Expr, lane: Var, source: Source) -> Expr:
    """With a table for the largest part in which lanes differ only by such a code.

    Shorter vectors need two tables, which only a lookup repays.
    """
    terms, ranges = scalar.walk([root]), Ranges()
    is_costly = any(is_op(x, "entry") or x.dtype is DataType.FP4_E2M1 for x in terms)
    if not (source.lanes == _ENTRIES or (source.lanes == _ENTRIES // 2 and is_costly)):
        return root
    marker = scalar.register("code", INT32)
    codes = [x for x in terms if x.dtype is INT32 and ranges.fits(x, 0, _ENTRIES - 1) and scalar.loads([x])]
    for expr, code in itertools.product(reversed(terms), codes):
        if expr.dtype is FLOAT and varies(expr, (lane,)) and not varies(scalar.replaced(expr, {code: marker}), (lane,)):
            tables, (least, most) = [], ranges(code)
            for first in range(0, _ENTRIES, source.lanes):
                each = scalar.index_value(lane.index + first, INT32)
                if (least, most) != (0, _ENTRIES - 1):  # no lookup may pass its table
                    each = scalar.select((each < least) | (each > most), least, each)
                tables.append(scalar.replaced(expr, {code: each}))
            source.headers.add("tables.h")
            is_masked = is_op(code, "and") and code.args[1] is scalar.const(_ENTRIES - 1, INT32)
            at = code.args[0] if is_masked else code  # a permutation ignores the other bits
            return scalar.replaced(root, {expr: Op(FLOAT, (tables[0], tables[-1], at), "permute")})
    return root
