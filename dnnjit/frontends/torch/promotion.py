"""The types that eager code converts an operator's arguments to, before it computes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from dnnjit._dtypes import to_data_type
from dnnjit._errors import NotSupportedError
from dnnjit.frontends.torch.sizes import Shaped

aten = torch.ops.aten
_SUMS, _PRODUCTS = (aten.add, aten.sub, aten.rsub), (aten.mul, aten.div, aten.true_divide)
_MASKS = ("condition", "mask")
_PEERS = ("other", "exponent")  # numbers that stand in for a tensor. The rest are parameters, such as a slope


def arithmetic_type(dtype: torch.dtype) -> torch.dtype:
    """The type in which values of `dtype` are computed."""
    return torch.promote_types(dtype, torch.float32 if dtype.is_floating_point else torch.int64)


def _holds_tensors(parameter: Any) -> bool:
    return "Tensor" in str(parameter.type) and parameter.name not in _MASKS


def _is_operand(parameter: Any) -> bool:
    return _holds_tensors(parameter) or parameter.name in _PEERS


def common_type(target: Any, arguments: Sequence[Any], result: Shaped) -> Any:
    """It is the result's type, except that a truth value does not show what was compared."""
    if result.dtype is not torch.bool:
        return result.dtype
    operands = [x for parameter, x in zip(target._schema.arguments, arguments) if _is_operand(parameter)]
    like = [
        torch.empty([1] * len(x.dims), dtype=x.dtype, device="meta") if isinstance(x, Shaped) else x
        for x in operands
        if isinstance(x, Shaped | int | float)
    ]
    return torch.result_type(like[0], like[-1]) if like else torch.bool


def argument_types(target: Any, arguments: Sequence[Any], result: Shaped, *, is_gpu: bool) -> list[Any]:
    """For each argument, the type that it is converted to, or None if it is no value."""
    common, packet = common_type(target, arguments, result), target.overloadpacket
    wide = arithmetic_type(common) if common.is_floating_point else common

    def converted(parameter: Any, given: Any) -> Any:
        if not _is_operand(parameter):
            if "number" not in str(parameter.type):
                return None
            return common if packet in _SUMS and not is_gpu else wide
        # Eager's arithmetic passes some single values as kernel arguments, and does not round those to 16 bits.
        if is_gpu:
            is_argument = packet in _SUMS + _PRODUCTS and not (
                isinstance(given, Shaped) and given.device == result.device
            )
        else:
            is_argument = packet in _PRODUCTS and parameter.name == "other" and set(getattr(given, "dims", ())) <= {1}
        return wide if is_argument else common

    return list(map(converted, target._schema.arguments, arguments))


def converted_number(number: float, dtype: torch.dtype) -> float:
    """As C++ converts it: toward zero to an integer, and by way of float32 to 16 bits."""
    if dtype is torch.bool:
        return number != 0
    if (isinstance(number, int) or not dtype.is_floating_point) and not -(2**63) <= number < 2**63:
        raise NotSupportedError(f"int64 cannot hold its argument {number}")
    if not dtype.is_floating_point:
        return int(number)
    with np.errstate(over="ignore"):
        steps = [to_data_type(step).numpy for step in (arithmetic_type(dtype), dtype)]
        rounded = float(np.array(number).astype(steps[0]).astype(steps[1]))
    # The graph rounds a float to 32 bits in the same way, but a rule must see that a factor has become 0.
    is_left = dtype.itemsize > 2 and isinstance(number, float) and rounded != 0
    return number if is_left or rounded == number else rounded
