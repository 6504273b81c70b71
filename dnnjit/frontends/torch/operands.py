"""Whether a tensor's memory holds its values, since kernels are given only an address."""

from __future__ import annotations

from typing import Any

import torch
from torch.autograd import forward_ad

_ORDINARY = torch.Tensor.__torch_dispatch__


def may_be_dual() -> bool:
    return bool(forward_ad._current_level >= 0)


def is_plain(tensor: Any, dtype: torch.dtype) -> bool:
    """Zero tensors and wrappers have no address. A torch operator's result may not have the type that was traced."""
    try:
        if tensor.is_neg() or tensor.dtype is not dtype or type(tensor).__torch_dispatch__ is not _ORDINARY:
            return False
        if may_be_dual() and forward_ad.unpack_dual(tensor).tangent is not None:
            return False
        return bool(tensor.data_ptr() or not (tensor.numel() or tensor._is_zerotensor()))
    except RuntimeError:  # it has no storage: it is sparse, or one of torch.func's
        return False
