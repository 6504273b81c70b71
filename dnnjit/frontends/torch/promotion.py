"""The types that eager code converts an operator's arguments to, before it computes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from dnnjit._dtypes import DataType, to_data_type
from dnnjit._errors import NotSupportedError
from dnnjit._promotion import compute_type, promoted
from dnnjit.frontends.torch.sizes import Shaped

aten = torch.ops.aten
_SUMS, _PRODUCTS = (aten.add, aten.sub, aten.rsub), (aten.mul, aten.div, aten.true_divide)
_MASKS = ("condition", "mask")
_PEERS = ("other", "exponent")  # numbers that stand in for a tensor. The rest are parameters, such as a slope


def arithmetic_type(dtype: DataType) -> DataType:
    return compute_type(dtype, least_integer=DataType.INT64)


def _is_operand(parameter: Any) -> bool:
    return ("Tensor" in str(parameter.type) and parameter.name not in _MASKS) or parameter.name in _PEERS


def common_type(target: Any, arguments: Sequence[Any], result: Shaped) -> DataType:
    """It is the result's type, except that a truth value does not show what was compared."""
    if result.dtype is not torch.bool:
        return to_data_type(result.dtype)
    operands = [x for parameter, x in zip(target._schema.arguments, arguments) if _is_operand(parameter)]
    tensors = [x for x in operands if isinstance(x, Shaped)]
    defaults = {int: torch.int64, float: torch.get_default_dtype()}
    numbers = [defaults[type(x)] for x in operands if type(x) in defaults]
    groups = [x.dtype for x in tensors if x.dims], [x.dtype for x in tensors if not x.dims], numbers
    return promoted(*(map(to_data_type, group) for group in groups))


def argument_types(target: Any, arguments: Sequence[Any], common: DataType, device: Any, *, is_gpu: bool) -> list[Any]:
    """For each argument, the type that it is converted to, or None if it is no value."""
    packet, wide = target.overloadpacket, arithmetic_type(common) if common.is_float else common

    def converted(parameter: Any, given: Any) -> Any:
        if not _is_operand(parameter):
            if "number" not in str(parameter.type):
                return None
            return common if packet in _SUMS and not is_gpu else wide
        # Eager's arithmetic passes some single values as kernel arguments, and does not round those to 16 bits.
        if is_gpu:
            is_argument = packet in _SUMS + _PRODUCTS and getattr(given, "device", None) != device
        else:
            is_argument = packet in _PRODUCTS and parameter.name == "other" and set(getattr(given, "dims", ())) <= {1}
        return wide if is_argument else common

    return list(map(converted, target._schema.arguments, arguments))


def converted_number(number: float, dtype: DataType) -> float:
    """As C++ converts it: toward zero to an integer, which wraps, and by way of float32 to 16 bits."""
    if dtype is DataType.BOOLEAN:
        return number != 0
    if (isinstance(number, int) or not dtype.is_float) and not -(2**63) <= number < 2**63:
        raise NotSupportedError(f"int64 cannot hold its argument {number}")
    if not dtype.is_float:
        return int((int(number) - dtype.least) % 2**dtype.bits + dtype.least)
    with np.errstate(over="ignore"):
        rounded = float(np.array(number).astype(compute_type(dtype).numpy).astype(dtype.numpy))
    # The graph rounds a float to 32 bits in the same way, but a rule must see that a factor has become 0.
    is_left = dtype.itemsize > 2 and isinstance(number, float) and rounded != 0
    return number if is_left or rounded == number else rounded
