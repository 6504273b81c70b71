"""4-bit elements on the host: two to a byte, the even one in the low half."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dnnjit._dtypes import DataType, to_data_type
from dnnjit._errors import GraphError


def pack_nibbles(array: ArrayLike) -> NDArray[np.uint8]:
    """The bytes of integers from -8 to 7 or 0 to 15, or of one of ml_dtypes' 4-bit types, in row-major order.

    The last axis is halved. If it is odd, rows share bytes, and the result is flat.
    """
    given = np.atleast_1d(array)
    if given.dtype.kind not in "iu":
        if not any(given.dtype.name == dtype.value for dtype in DataType if dtype.is_packed):
            raise GraphError(f"pack_nibbles takes integers or a 4-bit type, not {given.dtype}")
        given = given.view(np.uint8)
    elif given.size and not -8 <= (least := given.min()) <= given.max() <= (7 if least < 0 else 15):
        raise GraphError(f"4 bits hold -8 to 7 or 0 to 15, not {least} to {given.max()}")
    codes = given.astype(np.uint8) & 15
    if codes.shape[-1] % 2:
        codes = np.pad(codes.ravel(), (0, codes.size % 2))
    packed: NDArray[np.uint8] = np.bitwise_or(codes[..., ::2], codes[..., 1::2] << 4)
    return packed


def unpack_nibbles(array: ArrayLike, data_type: object) -> NDArray[Any]:
    """Bytes as an array of one of ml_dtypes' 4-bit types, with a last axis twice as long."""
    given, dtype = np.atleast_1d(array), to_data_type(data_type)
    if given.dtype != np.uint8 or not dtype.is_packed:
        raise GraphError(f"unpack_nibbles makes a 4-bit type of uint8, not {dtype.value} of {given.dtype}")
    return np.stack([given & 15, given >> 4], -1).reshape(*given.shape[:-1], 2 * given.shape[-1]).view(dtype.numpy)
