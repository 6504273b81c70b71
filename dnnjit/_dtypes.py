"""The table of element types. A new one is a row."""

from __future__ import annotations

import enum
import functools
import sys
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from dnnjit._errors import GraphError

_F64, _F32, _BF16, _E8M0 = sys.float_info.max, 2.0**128 - 2.0**104, 2.0**128 - 2.0**120, 2.0**-127


class DataType(enum.Enum):
    """An element type. Each value is NumPy's name for it.

    A conversion rounds to `precision` significant bits, ties to even. Beyond `least` and `greatest` a float of 16 bits
    or more becomes infinite, and any other type saturates. `tiny` is the least positive number. `cpu` and `gpu` are the
    C++ types that hold an element in a register.
    """

    # fmt: off
    #               value              bits  precision  tiny        least    greatest   cpu       gpu
    NOT_SET       = "unset",           0,    0,         1,          0,       0,         "",       ""
    FLOAT         = "float32",         32,   24,        2.0**-149,  -_F32,   _F32,      "float",  "float"
    HALF          = "float16",         16,   11,        2.0**-24,   -65504., 65504.,    "u16",    "u16"
    BFLOAT16      = "bfloat16",        16,   8,         2.0**-133,  -_BF16,  _BF16,     "u16",    "u16"
    DOUBLE        = "float64",         64,   53,        2.0**-1074, -_F64,   _F64,      "double", "double"
    INT8          = "int8",            8,    7,         1,          -128,    127,       "i8",     "i8"
    UINT8         = "uint8",           8,    8,         1,          0,       255,       "u8",     "u8"
    INT32         = "int32",           32,   31,        1,          -2**31,  2**31 - 1, "i32",    "int"
    INT64         = "int64",           64,   63,        1,          -2**63,  2**63 - 1, "i64",    "i64"
    BOOLEAN       = "bool",            8,    1,         1,          0,       1,         "i32",    "bool"
    FP8_E4M3      = "float8_e4m3fn",   8,    4,         2.0**-9,    -448.,   448.,      "u8",     "u8"
    FP8_E5M2      = "float8_e5m2",     8,    3,         2.0**-16,   -57344., 57344.,    "u8",     "u8"
    FP8_E4M3_FNUZ = "float8_e4m3fnuz", 8,    4,         2.0**-10,   -240.,   240.,      "u8",     "u8"
    FP8_E5M2_FNUZ = "float8_e5m2fnuz", 8,    3,         2.0**-17,   -57344., 57344.,    "u8",     "u8"
    FP8_E8M0      = "float8_e8m0fnu",  8,    1,         _E8M0,      _E8M0,   2.0**127,  "u8",     "u8"
    FP4_E2M1      = "float4_e2m1fn",   4,    2,         0.5,        -6.,     6.,        "u8",     "u8"
    INT4          = "int4",            4,    3,         1,          -8,      7,         "i8",     "i8"
    UINT4         = "uint4",           4,    4,         1,          0,       15,        "u8",     "u8"
    # fmt: on

    bits: int
    precision: int
    tiny: float
    least: float
    greatest: float
    cpu: str
    gpu: str

    def __new__(cls, value: str, *row: Any) -> Self:
        member = object.__new__(cls)
        member._value_ = value
        return member

    def __init__(self, value: str, *row: Any) -> None:
        self.bits, self.precision, self.tiny, self.least, self.greatest, self.cpu, self.gpu = row
        self.is_float = isinstance(self.greatest, float)
        # Only a graph's inputs and outputs pack two to a byte. In a register or the workspace, each has its own.
        self.is_packed: bool = self.bits == 4
        self.itemsize: int = -(-self.bits // 8)
        # Held as its bits, and computed on in float32: each back end defines from_<value> and to_<value>.
        self.is_narrow_float: bool = self.is_float and self.bits < 32
        self.has_infinity: bool = self.is_float and (self.bits >= 16 or value == "float8_e5m2")
        self.is_half: bool = self.is_float and self.bits == 16
        # Too coarse to be any result's type unless that is asked for.
        self.is_tiny: bool = self.is_packed or (self.is_float and self.bits == 8)

    if TYPE_CHECKING:

        @property
        def value(self) -> str: ...

    @functools.cached_property
    def numpy(self) -> np.dtype[Any]:
        if self.value not in np.sctypeDict:
            import ml_dtypes  # noqa: F401  (it teaches NumPy the name; slow to import, and most programs never need it)
        dtype: np.dtype[Any] = np.dtype(self.value)
        return dtype

    def nbytes(self, count: int) -> int:
        """Of so many elements of a graph's input or output."""
        return -(-count * self.bits // 8)

    def holds(self, other: DataType) -> bool:
        """Whether every number of the other type is one of this type too."""
        is_in_range = self.least <= other.least and other.greatest <= self.greatest and self.tiny <= other.tiny
        return is_in_range and other.precision <= self.precision and (self.is_float or not other.is_float)


_NOT_IN_NUMPY = frozenset(x.value for x in DataType if x.is_tiny or x is DataType.BFLOAT16)


def to_data_type(given: object) -> DataType:
    """Convert a DataType, or a NumPy, ml_dtypes or torch dtype. None means not set."""
    if isinstance(given, DataType):
        return given
    if given is None:
        return DataType.NOT_SET
    try:
        if type(given).__module__ == "torch" or (isinstance(given, str) and given in _NOT_IN_NUMPY):
            return DataType(str(given).removeprefix("torch.").removesuffix("_x2"))
        dtype = np.dtype(given)  # type: ignore[call-overload]
        return DataType(dtype.name if dtype.isnative else dtype.str)
    except (TypeError, ValueError):
        known = ", ".join(member.name for member in DataType)
        raise GraphError(f"{given!r} is not one of dnnjit's data types ({known})") from None
