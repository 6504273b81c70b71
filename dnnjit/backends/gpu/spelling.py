"""Types, constants and operations in C++, in terms of templates/hip/prelude.j2."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence

from dnnjit._dtypes import DataType
from dnnjit.ir.primitives import PRIMITIVES, spell
from dnnjit.ir.scalar import Const, Op

WORDS = {1: "u8", 2: "u16", 4: "u32", 8: "Vec<u32, 2>", 16: "Packet"}  # by size in bytes


def vector(dtype: DataType, width: int) -> str:
    return dtype.gpu if width == 1 else f"Vec<{dtype.gpu}, {width}>"


def packed(dtype: DataType, elements: Sequence[str]) -> str:
    """A vector of the elements, which may be a stretch of an array."""
    if len(elements) > 1 and (found := re.fullmatch(r"(\w+)\[(\d+)\]", elements[0])):
        array, first = found[1], int(found[2])
        if list(elements) == [f"{array}[{first + at}]" for at in range(len(elements))]:
            return f"pack<{len(elements)}>({array}{f' + {first}' if first else ''})"
    return elements[0] if len(elements) == 1 else f"{vector(dtype, len(elements))}{{{', '.join(elements)}}}"


def constant(x: Const) -> str:
    number, name = x.number, x.dtype.gpu
    if x.dtype is DataType.BOOLEAN:
        return "true" if number else "false"
    if x.dtype.is_narrow_float:
        assert x.text == "0.0"
        return f"{name}(0)"
    if not x.dtype.is_float:
        if x.dtype.bits >= 32 and number == x.dtype.least:  # C++ has no literal for it
            return f"{name}({number + 1} - 1)"
        return str(number) if x.dtype is DataType.INT32 else f"{name}({number})"
    if math.isfinite(number):
        text = f"{x.dtype.numpy.type(number)!s}{'f' if x.dtype is DataType.FLOAT else ''}"
    else:
        text = f"{'-' if number < 0 else ''}{'not_a_number' if math.isnan(number) else 'infinity'}<{name}>()"
    return f"({text})" if text.startswith("-") else text


def _spelling(op: Op) -> str:
    primitive, source = PRIMITIVES[op.name], op.args[0].dtype
    if op.name == "convert" and (source.is_narrow_float or op.dtype.is_narrow_float):
        return (f"from_{source.value}" if source.is_narrow_float else f"to_{op.dtype.value}") + "({0})"
    is_integer = not op.dtype.is_float and op.dtype is not DataType.BOOLEAN
    return primitive.gpu_integer if is_integer and primitive.gpu_integer else primitive.gpu


def is_infix(op: Op) -> bool:
    """Whether its text needs parentheses as an operand."""
    return not _spelling(op).endswith(")")


def operation(op: Op, args: Sequence[str]) -> str:
    operand = op.args[-1].dtype
    return spell(_spelling(op), args, operand, op.dtype.gpu, operand.gpu)
