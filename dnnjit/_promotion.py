"""The type that operands of different types meet in, and the type in which that is computed."""

import functools
from collections.abc import Iterable

from dnnjit._dtypes import DataType


def _kind(dtype: DataType) -> int:
    return 2 if dtype.is_float else int(dtype is not DataType.BOOLEAN)


@functools.cache
def _joined(a: DataType, b: DataType) -> DataType:
    if a is b or _kind(a) != _kind(b):
        return max(a, b, key=_kind)
    usual = (x for x in DataType if _kind(x) == _kind(a) and not x.is_tiny)
    return min((x for x in usual if x.holds(a) and x.holds(b)), key=lambda x: x.bits)


def promoted(*groups: Iterable[DataType]) -> DataType:
    """Floats outrank integers, and integers booleans. Within a kind, it is the narrowest type that holds them all.

    Each group is weaker than those before it, as numbers are than arrays: it counts only if it outranks them.
    """
    return max((functools.reduce(_joined, group, DataType.BOOLEAN) for group in groups), key=_kind)


def compute_type(dtype: DataType, least_integer: DataType = DataType.INT32) -> DataType:
    return _joined(dtype, DataType.FLOAT if dtype.is_float else least_integer)
