"""The element types of tensors."""

from __future__ import annotations

import enum
import functools
from typing import Any

import numpy as np

from dnnjit._errors import GraphError


class DataType(enum.Enum):
    """An element type. Each value is NumPy's name for it."""

    NOT_SET = "unset"
    FLOAT = "float32"
    HALF = "float16"
    BFLOAT16 = "bfloat16"
    DOUBLE = "float64"
    INT8 = "int8"
    UINT8 = "uint8"
    INT32 = "int32"
    INT64 = "int64"
    BOOLEAN = "bool"

    @functools.cached_property
    def numpy(self) -> np.dtype[Any]:
        if self is DataType.BFLOAT16:
            import ml_dtypes  # noqa: F401  (it teaches NumPy the name; slow to import, and most programs never need it)
        dtype: np.dtype[Any] = np.dtype(self.value)
        return dtype

    @functools.cached_property
    def itemsize(self) -> int:
        return 2 if self is DataType.BFLOAT16 else self.numpy.itemsize

    @functools.cached_property
    def is_float(self) -> bool:
        return "float" in self.value


def to_data_type(given: object) -> DataType:
    """Convert a DataType, or a NumPy, ml_dtypes or torch dtype. None means not set."""
    if isinstance(given, DataType):
        return given
    if given is None:
        return DataType.NOT_SET
    try:
        if type(given).__module__ == "torch":
            return DataType(str(given).removeprefix("torch."))
        dtype = np.dtype(given)  # type: ignore[call-overload]
        return DataType(dtype.name if dtype.isnative else dtype.str)
    except (TypeError, ValueError):
        known = ", ".join(member.name for member in DataType)
        raise GraphError(f"{given!r} is not one of dnnjit's data types ({known})") from None
