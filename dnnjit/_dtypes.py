"""The table of element types. A new one is a row."""

from __future__ import annotations

import enum
import functools
import sys
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from dnnjit._errors import GraphError


class DataType(enum.Enum):
    """An element type. Each value is NumPy's name for it.

    A conversion rounds to `precision` significant bits, ties to even. Beyond `least` and `greatest` a float becomes
    infinite and an integer saturates. `cpu` and `gpu` are the C++ types that hold an element in a register.
    """

    # fmt: off
    #          value       bits  precision  least                 greatest             cpu       gpu
    NOT_SET  = "unset",    0,    0,         0,                    0,                   "",       ""
    FLOAT    = "float32",  32,   24,        -2.0**128 + 2.0**104, 2.0**128 - 2.0**104, "float",  "float"
    HALF     = "float16",  16,   11,        -65504.0,             65504.0,             "u16",    "u16"
    BFLOAT16 = "bfloat16", 16,   8,         -2.0**128 + 2.0**120, 2.0**128 - 2.0**120, "u16",    "u16"
    DOUBLE   = "float64",  64,   53,        -sys.float_info.max,  sys.float_info.max,  "double", "double"
    INT8     = "int8",     8,    7,         -128,                 127,                 "i8",     "i8"
    UINT8    = "uint8",    8,    8,         0,                    255,                 "u8",     "u8"
    INT32    = "int32",    32,   31,        -2**31,               2**31 - 1,           "i32",    "int"
    INT64    = "int64",    64,   63,        -2**63,               2**63 - 1,           "i64",    "i64"
    BOOLEAN  = "bool",     8,    1,         0,                    1,                   "i32",    "bool"
    # fmt: on

    bits: int
    precision: int
    least: float
    greatest: float
    cpu: str
    gpu: str

    def __new__(cls, value: str, *row: Any) -> Self:
        member = object.__new__(cls)
        member._value_ = value
        return member

    def __init__(self, value: str, *row: Any) -> None:
        self.bits, self.precision, self.least, self.greatest, self.cpu, self.gpu = row
        self.itemsize: int = self.bits // 8
        self.is_float = isinstance(self.greatest, float)
        # Held as its bits, and computed on in float32: each back end defines from_<value> and to_<value>.
        self.is_narrow_float: bool = self.is_float and self.bits < 32

    if TYPE_CHECKING:

        @property
        def value(self) -> str: ...

    @functools.cached_property
    def numpy(self) -> np.dtype[Any]:
        if self.value not in np.sctypeDict:
            import ml_dtypes  # noqa: F401  (it teaches NumPy the name; slow to import, and most programs never need it)
        dtype: np.dtype[Any] = np.dtype(self.value)
        return dtype

    def holds(self, other: DataType) -> bool:
        """Whether every number of the other type is one of this type too."""
        is_in_range = self.least <= other.least and other.greatest <= self.greatest
        return is_in_range and other.precision <= self.precision and (self.is_float or not other.is_float)


def to_data_type(given: object) -> DataType:
    """Convert a DataType, or a NumPy, ml_dtypes or torch dtype. None means not set."""
    if isinstance(given, DataType):
        return given
    if given is None:
        return DataType.NOT_SET
    try:
        if type(given).__module__ == "torch" or (isinstance(given, str) and given == "bfloat16"):  # NumPy lacks it
            return DataType(str(given).removeprefix("torch."))
        dtype = np.dtype(given)  # type: ignore[call-overload]
        return DataType(dtype.name if dtype.isnative else dtype.str)
    except (TypeError, ValueError):
        known = ", ".join(member.name for member in DataType)
        raise GraphError(f"{given!r} is not one of dnnjit's data types ({known})") from None
