"""Types, constants and operations in C++, in terms of templates/hip/prelude.j2."""

from __future__ import annotations

import math
from collections.abc import Sequence

from dnnjit._dtypes import DataType
from dnnjit.ir.scalar import SIXTEEN_BIT, Const, Op

TYPES = {
    DataType.FLOAT: "float",
    DataType.DOUBLE: "double",
    DataType.HALF: "u16",
    DataType.BFLOAT16: "u16",
    DataType.INT8: "i8",
    DataType.UINT8: "u8",
    DataType.INT32: "int",
    DataType.INT64: "i64",
    DataType.BOOLEAN: "bool",
}
WORDS = {1: "u8", 2: "u16", 4: "u32", 8: "Vec<u32, 2>", 16: "Cell"}  # by size in bytes

_WRAPPING = {"add": "+", "sub": "-", "mul": "*"}
_INFIX = _WRAPPING | {"div": "/", "lt": "<", "le": "<=", "eq": "==", "ne": "!=", "and": "&&", "or": "||"}
_FUNCTIONS = {"abs": "fabs", "mod": "fmod"}


def vector(dtype: DataType, width: int) -> str:
    return TYPES[dtype] if width == 1 else f"Vec<{TYPES[dtype]}, {width}>"


def packed(dtype: DataType, elements: Sequence[str]) -> str:
    return elements[0] if len(elements) == 1 else f"{vector(dtype, len(elements))}{{{', '.join(elements)}}}"


def constant(x: Const) -> str:
    number, name = x.number, TYPES[x.dtype]
    if x.dtype is DataType.BOOLEAN:
        return "true" if number else "false"
    if x.dtype in SIXTEEN_BIT:
        assert x.text == "0.0"
        return "u16(0)"
    if not x.dtype.is_float:
        if x.dtype.itemsize >= 4 and number == -(1 << (8 * x.dtype.itemsize - 1)):  # C++ has no literal for it
            return f"{name}({number + 1} - 1)"
        return str(number) if x.dtype is DataType.INT32 else f"{name}({number})"
    if math.isfinite(number):
        text = f"{x.dtype.numpy.type(number)!s}{'f' if x.dtype is DataType.FLOAT else ''}"
    else:
        text = f"{'-' if number < 0 else ''}{'not_a_number' if math.isnan(number) else 'infinity'}<{name}>()"
    return f"({text})" if text.startswith("-") else text


def is_infix(op: Op) -> bool:
    """Whether its text needs parentheses as an operand."""
    return (
        op.name in ("select", "neg")
        or (op.name in _INFIX and op.args[0].dtype.is_float)
        or op.dtype is DataType.BOOLEAN
    )


def operation(op: Op, args: Sequence[str]) -> str:
    name, source, result = op.name, op.args[0].dtype, TYPES[op.dtype]
    if name == "select":
        return f"{args[0]} ? {args[1]} : {args[2]}"
    if name == "not":
        return f"!{args[0]}"
    if name == "round_to_odd":
        return f"round_to_odd({args[0]})"
    if name == "convert":
        if source in SIXTEEN_BIT:
            return f"from_{source.value}({args[0]})"
        return f"to_{op.dtype.value}({args[0]})" if op.dtype in SIXTEEN_BIT else f"{result}({args[0]})"
    if name in _INFIX and (source.is_float or op.dtype is DataType.BOOLEAN):
        return f"{args[0]} {_INFIX[name]} {args[1]}"
    if source.is_float:
        suffix = "f" if source is DataType.FLOAT else ""
        return f"-{args[0]}" if name == "neg" else f"{_FUNCTIONS.get(name, name)}{suffix}({', '.join(args)})"
    # Integers wrap, which C++ promises only for unsigned ones.
    unsigned = "u64" if source.itemsize == 8 else "u32"
    if name in _WRAPPING:
        return f"{result}({unsigned}({args[0]}) {_WRAPPING[name]} {unsigned}({args[1]}))"
    negated = f"{result}(-{unsigned}({args[0]}))"
    if name in ("neg", "abs"):
        return negated if name == "neg" else f"({args[0]} < 0 ? {negated} : {args[0]})"
    return f"{result}({args[0]} {({'div': '/', 'mod': '%'})[name]} {args[1]})"
