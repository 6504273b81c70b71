"""A product's operands that are made from small codes: taking them apart, and finding the types that hold the parts."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from dnnjit._dtypes import DataType
from dnnjit.ir import scalar
from dnnjit.ir.anchors import Axes, Contract, Kernel, extent, with_results
from dnnjit.ir.index import Guard, Var
from dnnjit.ir.ranges import Ranges
from dnnjit.ir.scalar import FLOAT, Const, Expr, Op

_LONGEST_BLOCK = 256  # that any schedule could make use of
_LONGEST_INT8_SUM = 2**17 - 1  # which cannot overflow


def is_op(expr: Expr, name: str) -> bool:
    return isinstance(expr, Op) and expr.name == name


def varies(expr: Expr, axes: Axes) -> bool:
    return any(not index.vars.isdisjoint(axes) for index in scalar.indices([expr]))


def is_code(dtype: DataType) -> bool:
    return dtype.is_tiny or not (dtype.is_float or dtype is DataType.BOOLEAN)


def is_quantised(operand: Expr) -> bool:
    """Whether it is a float that is made from codes: they are dequantised, or are most of its bytes in memory."""
    codes = [expr.args[0] for expr in scalar.walk([operand]) if is_op(expr, "dequantise")] or [operand]
    main = max(scalar.loads(codes), key=lambda load: load.value.nbytes.hint, default=None)
    return operand.dtype.is_float and main is not None and is_code(main.value.dtype)


def block_of(exprs: Sequence[Expr], depth: Var) -> int:
    """The greatest power of two of neighbours along `depth` that have the same values."""
    indices, size = [index for index in scalar.indices(exprs) if depth in index.vars], _LONGEST_BLOCK
    while size > 1:
        block, within = Var("block", depth.extent.ceil_div(size)), Var("within", size)
        if all(within not in index.substitute({depth: block.index * size + within.index}).vars for index in indices):
            break
        size //= 2
    return size


class Parts(NamedTuple):
    """`(code - zero) * scale + offset` where the guard holds, and elsewhere 0. Each is float32."""

    code: Expr
    zero: Expr | None = None
    scale: Expr | None = None
    offset: Expr | None = None
    guard: Guard = ()

    @staticmethod
    def of(operand: Expr) -> Parts:
        """It leaves out a rounding to 16 bits where that is allowed."""
        inner: Expr = operand
        guard: Guard = ()
        while (found := _masked(inner)) or (is_op(inner, "convert") and _is_usual(inner.args[0].dtype)):
            inner, guard = inner.args[0], guard + (found or ())
        if is_op(inner, "dequantise"):
            code, zero, scale, offset = inner.args
            if not _unless_zero(zero) and is_op(code, "sub") and is_quantised(code.args[0]):
                code, zero = code.args
            return Parts(code, _unless_zero(zero), scale, _unless_zero(offset), guard)
        inner, guard = (operand.args[0], found) if (found := _masked(operand)) else (operand, ())
        if is_op(inner, "upper_half"):
            return Parts(inner.args[0], guard=guard)
        if is_op(inner, "convert") and inner.dtype.is_half and _grid(inner.args[0]).fits(inner.dtype):
            return Parts(inner.args[0], guard=guard)
        if is_op(inner, "mul") and sum(coded := [is_quantised(arg) for arg in inner.args]) == 1:
            return Parts(inner.args[coded.index(True)], None, inner.args[coded.index(False)], None, guard)
        return Parts(scalar.cast(inner, FLOAT), guard=guard)

    def masked(self, expr: Expr) -> Expr:
        return scalar.where(self.guard, expr, scalar.zero(expr.dtype))

    @property
    def unscaled(self) -> Expr:
        return self.code - self.zero if self.zero else self.code

    @property
    def whole(self) -> Expr:
        if not self.scale:
            return self.masked(self.unscaled)
        return self.masked(scalar.apply("dequantise", self.code, self.zero or 0.0, self.scale, self.offset or -0.0))

    def block(self, depth: Var) -> int:
        return block_of([part for part in (self.zero, self.scale, self.offset) if part], depth)

    def held_as(self, dtype: DataType) -> Expr | None:
        """The unscaled numbers in a type that holds them exactly, if this one does."""
        if self.offset or not _grid(self.unscaled).fits(dtype):
            return None
        source = self.unscaled
        while is_op(source, "convert") and source.dtype is not dtype and source.dtype.holds(source.args[0].dtype):
            source = source.args[0]
        if source.dtype is not dtype and (dtype.is_tiny or (source.dtype.is_float and not dtype.is_float)):
            return None  # converting to it would cost more than it saves
        return self.masked(_exactly(source, dtype))

    def scaled_as(self, dtype: DataType) -> Expr | None:
        """The scaled numbers in such a type."""
        if not self.scale:
            return self.held_as(dtype)
        is_exact = not self.offset and (_grid(self.unscaled) * _grid(self.scale)).fits(dtype)
        return self.masked(_exactly(self.unscaled * self.scale, dtype)) if is_exact else None


def _exactly(x: Expr, dtype: DataType) -> Expr:
    """A conversion that has nothing to round or to saturate."""
    if x.dtype is not dtype and dtype is DataType.BFLOAT16:
        return Op(dtype, (scalar.cast(x, FLOAT),), "upper_half")
    return scalar.rewrite([scalar.cast(x, dtype)], Ranges().simplified)[0]


def _is_usual(dtype: DataType) -> bool:
    return dtype is FLOAT or dtype.is_half


def _masked(expr: Expr) -> Guard:
    is_mask = isinstance(expr, scalar.Where) and expr.args[1] is scalar.zero(expr.dtype)
    return expr.guard if isinstance(expr, scalar.Where) and is_mask else ()


def _unless_zero(expr: Expr) -> Expr | None:
    return None if isinstance(expr, Const) and expr.number == 0 else expr


class _Grid(NamedTuple):
    """Numbers of `precision` significant bits that are multiples of `tiny`."""

    precision: int
    tiny: float
    least: float
    greatest: float

    @staticmethod
    def of_integers(least: float, greatest: float) -> _Grid:
        return _Grid((int(max(-least, greatest, 2)) - 1).bit_length(), 1, least, greatest)

    def __mul__(self, other: _Grid) -> _Grid:  # type: ignore[override]
        digits = self.precision + other.precision - (1 in (self.precision, other.precision))
        size = max(-self.least, self.greatest) * max(-other.least, other.greatest)
        return _Grid(digits, self.tiny * other.tiny, -size, size)

    def fits(self, dtype: DataType) -> bool:
        is_in_range = dtype.tiny <= self.tiny and dtype.least <= self.least and self.greatest <= dtype.greatest
        # A number leaves bfloat16's range only where it leaves float32's normal one.
        return self.precision <= dtype.precision and (is_in_range or dtype is DataType.BFLOAT16)


def _grid(expr: Expr) -> _Grid:
    dtype = expr.dtype
    whole = _Grid(dtype.precision, dtype.tiny, dtype.least, dtype.greatest)
    if not dtype.is_float:
        return _Grid.of_integers(*Ranges()(expr))
    if isinstance(expr, Const) and float(expr.number).is_integer():
        return _Grid.of_integers(expr.number, expr.number)
    if is_op(expr, "convert") and (source := _grid(expr.args[0])).fits(dtype):
        return source
    if is_op(expr, "sub") and (a := _grid(expr.args[0])).tiny == (b := _grid(expr.args[1])).tiny == 1:
        return min(_Grid.of_integers(a.least - b.greatest, a.greatest - b.least), whole)
    return whole


def _without_idle_rounding(expr: Expr) -> Expr:
    """Codes, less their zero points, are often exact in the 16 bits that eager code computes them in."""
    is_widened = is_op(expr, "convert") and expr.dtype is FLOAT and is_op(narrow := expr.args[0], "convert")
    if is_widened and narrow.dtype.is_half and _grid(narrow.args[0]).fits(narrow.dtype):
        return narrow.args[0]
    return expr


def with_scales_outside(kernel: Kernel) -> Kernel:
    """Scales that stay the same along the sum go to the epilogue. If only int8 is left, it is summed as integers."""
    anchor = kernel.anchor
    assert isinstance(anchor, Contract)
    if anchor.accumulator is not FLOAT or not any(map(is_quantised, anchor.operands)):
        return kernel
    anchor = replace(anchor, operands=tuple(scalar.rewrite(anchor.operands, _without_idle_rounding)))
    if len(anchor.over) == 1 and is_quantised(anchor.operands[1]):  # or they would be prepared as floats
        anchor = replace(anchor, b_is_weights=False, b_is_coded=anchor.b_is_weights)
    if len(anchor.operands) > 2:
        return replace(kernel, anchor=anchor)
    operands, factors = list(anchor.operands), []
    for at, parts in enumerate(map(Parts.of, operands)):
        if is_quantised(operands[at]) and parts.scale and not varies(parts.scale, anchor.over):
            dtype = operands[at].dtype
            if codes := parts.held_as(dtype):
                operands[at] = codes
                factors.append(parts.scale)
    result, anchor = anchor.results[0], replace(anchor, operands=tuple(operands))
    integers = [None if x.scale else x.held_as(DataType.INT8) for x in map(Parts.of, operands)]
    if all(integers) and extent(anchor.over).hi <= _LONGEST_INT8_SUM:
        anchor = replace(anchor, operands=tuple(filter(None, integers)), accumulator=DataType.INT32)
    scaled = functools.reduce(operator.mul, factors, scalar.cast(anchor.results[0], FLOAT))
    return replace(kernel, anchor=anchor, stores=tuple(with_results(kernel.stores, {result: scaled})))


def bytes_an_element(load: scalar.Load, axes: Axes) -> float:
    """What it fetches for each point, where neighbours share a word or a scale."""
    share = math.prod(min(1, load.offset.mean_stride(axis)) for axis in axes if axis.extent != 1)
    return load.dtype.itemsize * 2.0 ** round(math.log2(share)) if share else 0
