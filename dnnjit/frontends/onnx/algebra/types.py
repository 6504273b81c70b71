"""ONNX's element types, as NumPy's, and the types of dnnjit's that hold them."""

from __future__ import annotations

import functools
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
import onnx

from dnnjit._dtypes import DataType
from dnnjit._errors import NotSupportedError
from dnnjit._promotion import compute_type

Type: TypeAlias = np.dtype[Any]

BOOL, INT8, UINT8, INT32, INT64, FLOAT, DOUBLE = map(np.dtype, ("?", "i1", "u1", "i4", "i8", "f4", "f8"))

_HELD_AS = {dtype.value: dtype for dtype in DataType if dtype.bits and not dtype.is_tiny} | {
    **dict.fromkeys(("int2", "uint2", "int4", "uint4"), DataType.INT8),
    **dict.fromkeys(("int16", "uint16"), DataType.INT32),
    "uint32": DataType.INT64,
}


def type_name(code: int) -> str:
    """As ONNX Runtime spells it."""
    is_known = code in onnx.TensorProto.DataType.values()
    return str(onnx.TensorProto.DataType.Name(code)).lower() if is_known else f"number {code}"


@functools.cache
def is_supported(code: int) -> bool:
    return code in onnx.helper.get_all_tensor_dtypes() and onnx.helper.tensor_dtype_to_np_dtype(code).name in _HELD_AS


@functools.cache
def from_code(code: int) -> Type:
    if not is_supported(code):
        raise NotSupportedError(f"dnnjit lacks the type {type_name(code)}")
    return np.dtype(onnx.helper.tensor_dtype_to_np_dtype(code))


@functools.cache
def held_as(dtype: Type) -> DataType:
    return _HELD_AS[dtype.name]


@functools.cache
def computed_as(dtype: Type) -> DataType:
    return compute_type(held_as(dtype))


def is_float(dtype: Type) -> bool:
    return held_as(dtype).is_float


def limits(dtype: Type) -> tuple[Any, Any]:
    """What no element is below, and what none is above."""
    if is_float(dtype) or dtype == BOOL:
        return (0, 1) if dtype == BOOL else (-np.inf, np.inf)
    return int(ml_dtypes.iinfo(dtype).min), int(ml_dtypes.iinfo(dtype).max)
