"""What the integers of an expression can be, and the checks and conversions that this makes idle."""

from __future__ import annotations

from typing import TypeAlias

from dnnjit._dtypes import DataType
from dnnjit.ir import scalar
from dnnjit.ir.anchors import Kernel
from dnnjit.ir.scalar import Expr, Op

Range: TypeAlias = tuple[int, int]  # the least and the greatest


class Ranges:
    def __init__(self) -> None:
        self._known: dict[Expr, Range] = {}

    def __call__(self, root: Expr) -> Range:
        """Of an integer."""
        for expr in () if root in self._known else scalar.walk([root]):
            if not expr.dtype.is_float and expr not in self._known:
                whole, own = (int(expr.dtype.least), int(expr.dtype.greatest)), self._unwrapped(expr)
                self._known[expr] = own if own and whole[0] <= own[0] and own[1] <= whole[1] else whole
        return self._known[root]

    def fits(self, expr: Expr, least: float, greatest: float) -> bool:
        return not expr.dtype.is_float and least <= self(expr)[0] and self(expr)[1] <= greatest

    def _unwrapped(self, expr: Expr) -> Range | None:
        if isinstance(expr, scalar.Const):
            return int(expr.number), int(expr.number)
        if isinstance(expr, scalar.IndexValue):
            return (int(expr.index.lo), int(expr.index.hi)) if expr.index.hi - expr.index.lo < 2**63 else None
        if not expr.args or any(arg.dtype.is_float for arg in expr.args):
            return None
        if not isinstance(expr, Op) or expr.name == "select":
            (a, b), (c, d) = (self._known[arg] for arg in expr.args[-2:])
            return min(a, c), max(b, d)
        (a, b), (c, d) = self._known[expr.args[0]], self._known[expr.args[-1]]
        match expr.name:
            case "convert":
                return a, b
            case "add":
                return a + c, b + d
            case "sub":
                return a - d, b - c
            case "mul":
                return min(corners := (a * c, a * d, b * c, b * d)), max(corners)
            case "and" if max(a, c) >= 0:
                return 0, min(most for least, most in ((a, b), (c, d)) if least >= 0)
            case "or" | "xor" if min(a, c) >= 0:
                return 0, 2 ** max(b, d).bit_length() - 1
            case "shift_right":  # any count leaves it between itself and 0 or -1
                return min(a, 0) >> max(c, 0) % 64, max(b, 0) >> max(c, 0) % 64
            case "lt" | "le":
                is_strict = expr.name == "lt"
                return int(b + is_strict <= c), int(a + is_strict <= d)
        return None

    def simplified(self, expr: Expr) -> Expr:
        """For `scalar.rewrite`."""
        if not isinstance(expr, Op):
            return expr
        first = expr.args[0]
        if expr.name == "select" and len(set(self(first))) == 1:
            return expr.args[1 if self(first)[0] else 2]
        if (
            expr.name == "and"
            and isinstance(mask := expr.args[1], scalar.Const)
            and not int(mask.number) + 1 & int(mask.number)
        ):
            return first if self.fits(first, 0, mask.number) else expr
        if expr.name == "convert" and _is_integer_conversion(first) and not expr.dtype.is_narrow_float:
            source = first.args[0]
            if source.dtype.bits >= 32 and self.fits(source, first.dtype.least, first.dtype.greatest):
                return source if source.dtype is expr.dtype else Op(expr.dtype, (source,), "convert")
        return expr


def _is_integer_conversion(expr: Expr) -> bool:
    types = (expr.dtype, *(arg.dtype for arg in expr.args))
    is_integer = not any(dtype.is_float or dtype is DataType.BOOLEAN for dtype in types)
    return isinstance(expr, Op) and expr.name == "convert" and is_integer


def with_plain_codes(kernel: Kernel) -> Kernel:
    """Codes that are cut from words go through bytes and back, with a check for overflow each time."""
    args = (arg for expr in scalar.walk(kernel.exprs) for arg in expr.args)
    has_codes = any(_is_integer_conversion(arg) and arg.dtype.bits <= 8 for arg in args)
    return kernel.rewritten(Ranges().simplified) if has_codes else kernel
