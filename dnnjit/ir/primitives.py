"""The table of scalar primitives. A new one is a row.

A spelling is a format string over the operands. `T` is the result's C++ type and `S` the last operand's, `U` is an
unsigned type that holds `S`, `last` is the number of its highest bit, and `f` is the suffix of C's float functions.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

from dnnjit._dtypes import DataType


class Primitive(NamedTuple):
    arity: int
    cpu: str  # on vectors, in which true has every bit set
    gpu: str
    gpu_integer: str = ""  # where the result is an integer, if that differs
    cpu_header: str = ""  # the file of templates/cpu that `cpu` needs
    by_lane: str = ""  # the CPU's spelling for floats, unless `cpu_header` serves float32
    result: DataType | None = None  # if it is not the type of the operands
    is_costly: bool = False  # worth storing rather than repeating
    fold: Callable[[float, float], float] | None = None  # on constant floats
    neutral: tuple[int | None, int | None] = (None, None)  # the left and right operand that gives back the other


def spell(spelling: str, operands: Sequence[str], dtype: DataType, result_type: str, operand_type: str) -> str:
    """`dtype` is that of the last operand."""
    unsigned, suffix = f"u{max(dtype.bits, 32)}", "f" if dtype is DataType.FLOAT else ""
    return spelling.format(*operands, T=result_type, S=operand_type, U=unsigned, last=dtype.bits - 1, f=suffix)


def _arithmetic(sign: str, fold: Callable[[float, float], float], left: int | None, right: int) -> Primitive:
    """Integers wrap, which a GPU's compiler promises only for unsigned ones."""
    infix, wrapping = "{0} ? {1}".replace("?", sign), "{T}({U}({0}) ? {U}({1}))".replace("?", sign)
    return Primitive(2, infix, infix, wrapping, fold=fold, neutral=(left, right))


def _comparison(sign: str, fold: Callable[[float, float], bool]) -> Primitive:
    infix = "{0} ? {1}".replace("?", sign)
    return Primitive(2, infix, infix, result=DataType.BOOLEAN, fold=fold)


def _shift(sign: str, gpu_operand: str) -> Primitive:
    """A count that is negative or beyond the last bit shifts every bit out, as in NumPy."""
    text = "({1} & {last}) == {1} ? X BY ({1} & {last}) : X BY {last} BY 1".replace("BY", sign)
    return Primitive(2, text.replace("X", "{0}"), "{T}(" + text.replace("X", gpu_operand) + ")", neutral=(None, 0))


def _function(name: str, cpu: str = "", arity: int = 1, is_costly: bool = True) -> Primitive:
    """One of C's, with its counterpart for vectors of float32 if there is one."""
    operands = "({0})" if arity == 1 else "({0}, {1})"
    call, vectorised, header = name + "{f}" + operands, cpu and cpu + operands, cpu and "functions.h"
    element = "__builtin_" + name + "{f}" + operands.replace("}", "}[lane]")
    by_lane = "by_lane<{T}>([&](i64 lane) {{ return " + element + "; }})"
    return Primitive(arity, vectorised, call, cpu_header=header, by_lane=by_lane, is_costly=is_costly)


PRIMITIVES = {
    "add": _arithmetic("+", operator.add, 0, 0),
    "sub": _arithmetic("-", operator.sub, None, 0),
    "mul": _arithmetic("*", operator.mul, 1, 1),
    # On integers these two round towards zero, and the divisor must be neither 0 nor -1.
    "div": _arithmetic("/", operator.truediv, None, 1)._replace(gpu_integer="{T}({0} / {1})", is_costly=True),
    "mod": _function("fmod", arity=2)._replace(cpu="{0} % {1}", gpu_integer="{T}({0} % {1})"),
    "neg": Primitive(1, "-{0}", "-{0}", "{T}(-{U}({0}))"),
    "lt": _comparison("<", operator.lt),
    "le": _comparison("<=", operator.le),
    "eq": _comparison("==", operator.eq),
    "ne": _comparison("!=", operator.ne),
    # On truth values, or on each bit of integers.
    "and": Primitive(2, "{0} & {1}", "{0} && {1}", "{T}({0} & {1})"),
    "or": Primitive(2, "{0} | {1}", "{0} || {1}", "{T}({0} | {1})"),
    "xor": Primitive(2, "{0} ^ {1}", "{0} != {1}", "{T}({0} ^ {1})", neutral=(0, 0)),
    "not": Primitive(1, "~{0}", "!{0}", "{T}(~{0})"),
    "shift_left": _shift("<<", "{U}({0})"),
    "shift_right": _shift(">>", "{0}"),  # a signed integer keeps its sign
    # On floats.
    "abs": _function("fabs", "abs", is_costly=False),
    **{name: _function(name, name, is_costly=False) for name in ("floor", "ceil", "rint")},
    **{name: _function(name, name) for name in ("sqrt", "exp", "exp2", "expm1", "log", "log1p", "tanh", "erf")},
    **{name: _function(name) for name in ("sin", "cos", "tan", "log2", "log10", "erfc")},
    "atan2": _function("atan2", arity=2),
    "rsqrt": _function("rsqrt", "1 / sqrt")._replace(by_lane="1 / " + _function("sqrt").by_lane),
    # Of x <= 0, for attention's weights. It may err by |x| units in the last place, and flush subnormal results.
    "fast_exp": _function("exp", "fast_exp")._replace(gpu="fast_exp({0})"),
    # Of float32, on a GPU: see approximations.py.
    **{f"fast_{name}": Primitive(1, "", f"fast_{name}({{0}})", is_costly=True) for name in ("sigmoid", "tanh", "erf")},
    "pow": _function("pow", arity=2),
    # (code - zero) * scale + offset. A product may take it apart, and need not round it to 16 bits: see quantised.py.
    "dequantise": Primitive(4, "({0} - {1}) * {2} + {3}", "({0} - {1}) * {2} + {3}"),
    # Of a Table, at an int32 that cannot be out of range.
    "entry": Primitive(2, "by_lane<{T}>([&](i64 lane) {{ return {0}[{1}[lane]]; }})", "{0}[{1}]"),
    "permute": Primitive(3, "permute({0}, {1}, {2})", ""),  # see backends/cpu/tables.py
    # Made by the functions `select`, `cast` and `bit_cast` of `scalar`, which give the result's type.
    "select": Primitive(3, "select({0}, {1}, {2})", "{0} ? {1} : {2}"),
    "convert": Primitive(1, "convert<{T}, {S}>({0})", "{T}({0})"),
    "saturated": Primitive(1, "saturated<{T}>({0})", "saturated<{T}>({0})"),  # a float32 as a byte
    "round_to_odd": Primitive(1, "round_to_odd({0})", "round_to_odd({0})", cpu_header="halves.h"),
    # The bfloat16 that a float32 is known to equal.
    "upper_half": Primitive(1, "convert<u16, u32>(Vec<u32>({0}) >> 16)", "u16(bit_cast<u32>({0}) >> 16)"),
    "as_fnuz": Primitive(1, "", "u8(as_fnuz({0}))"),  # half of an E4M3, as E4M3_FNUZ
    "bit_cast": Primitive(1, "Vec<{T}>({0})", "bit_cast<{T}, {S}>({0})"),
}
