"""Values: what a model computes, as a graph that is not yet dnnjit's, and arithmetic on them.

Small values that follow from constants and sizes are *known*, and are worked out here, so shapes cost no kernel.
"""

from __future__ import annotations

import functools
import hashlib
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from dnnjit._errors import GraphError
from dnnjit.frontends.onnx.algebra.sizes import Dim, Size, agreed, applied, fixed, hint, is_same, least, most
from dnnjit.frontends.onnx.algebra.types import BOOL, FLOAT, INT32, INT64, Type, held_as, is_float, limits

Dims: TypeAlias = Sequence[Dim]
Operand: TypeAlias = Any  # a Value, or a number or Size, which takes the type of the Value that it meets

MOST_KNOWN = 256  # elements
_serials = itertools.count()


def _binary(op: str, is_reflected: bool = False) -> Callable[[Value, Operand], Value]:
    return lambda a, b: pointwise(op, b, a) if is_reflected else pointwise(op, a, b)


class Value:
    """`op` is a method of a graph, or else "known", "weight" or "input". Values that compute the same have one key."""

    __slots__ = ("array", "attrs", "dims", "dtype", "is_image", "key", "op", "operands", "reads_data", "serial")

    def __init__(self, op: str, operands: Sequence[Value], dims: Dims, dtype: Type, /, **attrs: Any) -> None:
        self.op, self.operands, self.dims, self.dtype, self.attrs = op, tuple(operands), tuple(dims), dtype, attrs
        self.array: Any = None  # of a known value or a weight. With sizes among its elements, they are objects
        self.reads_data: bool = op == "input" or any(x.reads_data for x in operands)
        self.is_image: bool = attrs.pop("is_image", False)  # it lies channels last if it reaches memory
        self.serial = next(_serials)
        described = repr((op, [x.key for x in operands], self.dims, held_as(dtype).value, dtype.num, attrs))
        self.key: str = hashlib.blake2b(described.encode(), digest_size=16).hexdigest()

    @property
    def rank(self) -> int:
        return len(self.dims)

    @property
    def count(self) -> Dim:
        return math.prod(self.dims)

    @property
    def is_known(self) -> bool:
        return self.op == "known"

    @property
    def is_empty(self) -> bool:
        return self.is_known and not self.array.size

    @property
    def number(self) -> Any:
        """What every element is, if that is a constant."""
        if self.op == "expand":
            return self.operands[0].number
        is_number = self.is_known and self.array.size == 1 and self.array.dtype != object
        return self.array.item() if is_number else None

    @property
    def shown(self) -> list[int]:
        return list(map(hint, self.dims))

    __add__, __sub__, __mul__, __truediv__ = map(_binary, ("add", "sub", "mul", "div"))
    __radd__, __rsub__, __rmul__, __rtruediv__ = (_binary(op, True) for op in ("add", "sub", "mul", "div"))
    __lt__, __le__, __gt__, __ge__ = map(_binary, ("cmp_lt", "cmp_le", "cmp_gt", "cmp_ge"))
    __and__, __or__ = map(_binary, ("logical_and", "logical_or"))

    def __neg__(self) -> Value:
        return pointwise("neg", self)

    def __invert__(self) -> Value:
        return pointwise("logical_not", self)


def known(given: Any, dtype: Type) -> Value:
    """From an array, or from lists of numbers and sizes."""
    array = given if isinstance(given, np.ndarray) else np.array(given, object)
    if array.dtype != object or not any(type(x) is Size for x in array.flat):
        with np.errstate(all="ignore"):
            array = array.astype(held_as(dtype).numpy, order="C")
    contents = array.tolist() if array.dtype == object else array.tobytes()
    value = Value("known" if array.size <= MOST_KNOWN else "weight", (), array.shape, dtype, contents=contents)
    value.array, value.attrs = array, {}
    return value


def weight(array: NDArray[Any], dtype: Type, identity: object) -> Value:
    """Nothing of a large array is read."""
    if array.size <= MOST_KNOWN:
        return known(array, dtype)
    value = Value("weight", (), array.shape, dtype, identity=identity)
    value.array = array.astype(held_as(dtype).numpy, copy=False)
    return value


def unknown(x: Value) -> Value:
    """A constant that kernels read from memory, where they would have a single number compiled in."""
    if not x.is_known or x.is_empty or x.array.dtype == object:
        return x
    value = Value("weight", (), x.dims, x.dtype, identity=x.key)
    value.array = x.array
    return value


def settled(dims: Dims) -> tuple[Dim, ...]:
    """A size of 0 or 1 changes what is computed, so it becomes a constant."""
    dims = tuple([dim if type(dim) is int or (hint(dim) > 1 and dim > 0) else int(fixed(dim)) for dim in dims])
    if any(type(dim) is int and dim < 0 for dim in dims):
        raise GraphError(f"it would give the dimensions {list(map(hint, dims))}")
    return dims


def _is_zero(dim: Dim) -> bool:
    return type(dim) is int and dim == 0


def empty(dims: Dims, dtype: Type) -> Value:
    """With no elements, but perhaps with sizes that vary."""
    value = Value("known", (), dims, dtype)
    value.array = np.empty([0], held_as(dtype).numpy)
    return value


def placeholder(slot: str, dims: Dims, dtype: Type, is_image: bool = False) -> Value:
    """For an array that is given at each run."""
    if any(map(_is_zero, dims := settled(dims))):
        return empty(dims, dtype)
    return Value("input", (), dims, dtype, slot=slot, is_image=is_image, lies_channels_last=is_image)


def made(
    op: str, operands: Sequence[Value], dims: Dims, dtype: Type, fold: Callable[..., Any] | None = None, /, **attrs: Any
) -> Value:
    """An operation's result. `fold` gives the same from arrays."""
    if any(map(_is_zero, dims := settled(dims))):
        return empty(dims, dtype)
    if any(x.is_empty for x in operands):
        raise GraphError(f"an operand has no elements, but the result would be {list(map(hint, dims))}")
    is_small = all(type(dim) is int for dim in dims) and math.prod(dims) <= MOST_KNOWN
    if fold and is_small and all(x.is_known for x in operands):
        with np.errstate(all="ignore"):
            result = fold(*(x.array for x in operands))
        return known((result if isinstance(result, np.ndarray) else np.array(result)).reshape(dims), dtype)
    return Value(op, operands, dims, dtype, **attrs)


def follows_image(dims: Dims, *operands: Value) -> bool:
    return any(x.is_image and x.rank == len(dims) for x in operands)


def broadcast_dims(*shapes: Dims) -> list[Dim]:
    dims: list[Dim] = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis, dim in enumerate(shape, len(dims) - len(shape)):
            if not is_same(dim, 1):
                dims[axis] = dim if is_same(dims[axis], 1) else agreed(dims[axis], dim, "sizes that broadcast")
    return dims


def expanded(x: Value, dims: Dims) -> Value:
    dims = broadcast_dims(x.dims, settled(dims))
    if len(dims) == x.rank and all(map(is_same, dims, x.dims)):
        return x
    return made("expand", [x], dims, x.dtype, lambda a: np.broadcast_to(a, dims))


def full(dims: Dims, number: Any, dtype: Type) -> Value:
    return expanded(known(number, dtype), dims)


def positions(count: Dim, trailing: int = 0) -> Value:
    """0, 1, 2 and so on, with so many axes of 1 after them."""
    (count,) = settled([count])
    return made("positions", [], [count, *[1] * trailing], INT64, lambda: np.arange(count))


def _truncated_quotient(a: Dim, b: Dim) -> Dim:
    if b == 0:
        return 0
    return a // b if (a >= 0) == (b > 0) else -(-a // b)


_COMPARISONS = {f"cmp_{name}": getattr(operator, name) for name in ("eq", "lt", "le", "gt", "ge")}
_COMPARISONS["cmp_neq"] = operator.ne
_ON_INTEGERS: dict[str, Callable[..., Any]] = {
    **_COMPARISONS,
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg")},
    "div": _truncated_quotient,
    "mod": lambda a, b: 0 if b == 0 else a - _truncated_quotient(a, b) * b,
    "abs": lambda a: most(a, -a),
    "min": least,
    "max": most,
    "logical_and": lambda a, b: bool(a and b),
    "logical_or": lambda a, b: bool(a or b),
    "logical_not": operator.not_,
}
# Only those that every machine rounds alike, since a constant is part of a plan's key.
_ON_FLOATS: dict[str, Callable[..., Any]] = {
    **_COMPARISONS,
    **{name: getattr(np, name) for name in ("sqrt", "floor", "ceil", "abs", "reciprocal", "add")},
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "neg": np.negative,
    "round": np.rint,
    "min": np.minimum,
    "max": np.maximum,
}
_MAY_OVERFLOW = {"add", "sub", "mul", "div", "neg", "abs", "left_shift"}


def _each(function: Callable[..., Any], *arrays: NDArray[Any]) -> NDArray[Any]:
    return np.array(np.frompyfunc(function, len(arrays), 1)(*(x.astype(object) for x in arrays)), object)


def _low_bits(number: Dim, dtype: Type) -> Dim:
    lowest, highest = limits(dtype)
    return number if lowest <= number <= highest else (number - lowest) % (highest - lowest + 1) + lowest


def _folded(op: str, dtype: Type, *arrays: NDArray[Any]) -> Any:
    if op == "where":
        return np.where(*arrays)
    if not is_float(dtype):
        result = _each(_ON_INTEGERS[op], *arrays)
        return _each(lambda x: _low_bits(x, dtype), result) if op in _MAY_OVERFLOW else result
    if all(x.dtype != object for x in arrays):
        return _ON_FLOATS[op](*arrays)

    def on_numbers(*numbers: float) -> Any:
        with np.errstate(all="ignore"):
            return _ON_FLOATS[op](*map(dtype.type, numbers)).item()

    result = _each(functools.partial(applied, f"{op}_{dtype}", on_numbers), *arrays)
    return _each(bool, result) if op in _COMPARISONS else result


def pointwise(op: str, *given: Operand, **attrs: Any) -> Value:
    """`op` is a pointwise method of a graph."""
    data = given[op == "where" :]
    dtype = next(x.dtype for x in data if isinstance(x, Value))
    if others := [x.dtype for x in data if isinstance(x, Value) and x.dtype != dtype]:
        raise GraphError(f"its operands must have one type, not {dtype} and {others[0]}")
    if op in _MAY_OVERFLOW and not is_float(dtype) and dtype not in (INT32, INT64):
        return cast(pointwise(op, *(cast(x, INT64) if isinstance(x, Value) else x for x in given)), dtype)
    operands = [x if isinstance(x, Value) else known(x, dtype) for x in given]
    dims = broadcast_dims(*(x.dims for x in operands))
    neutral = {"add": 0, "sub": 0, "mul": 1, "div": 1}.get(op)
    if neutral is not None and operands[1].number == neutral:
        return expanded(operands[0], dims)
    if op == "where" and (condition := operands[0].number) is not None:
        return expanded(operands[1 if condition else 2], dims)
    can_fold = op == "where" or op in (_ON_FLOATS if is_float(dtype) else _ON_INTEGERS)
    fold = functools.partial(_folded, op, dtype) if can_fold else None
    result = BOOL if op in _COMPARISONS else dtype
    return made(op, operands, dims, result, fold, is_image=follows_image(dims, *operands), **attrs)


def where(condition: Value, a: Operand, b: Operand) -> Value:
    return pointwise("where", condition, a, b)


def equal(a: Operand, b: Operand) -> Value:
    return pointwise("cmp_eq", a, b)


def clamped(x: Value, lowest: Operand, highest: Operand) -> Value:
    x = x if lowest is None else pointwise("max", x, lowest)
    return x if highest is None else pointwise("min", x, highest)


def _converted(source: Type, dtype: Type, array: NDArray[Any]) -> Any:
    def to_float(x: float) -> float:
        return float(dtype.type(x))

    def to_integer(x: float) -> int:
        return 0 if x != x else int(min(max(x, -(2**63)), 2**63 - 1))

    if is_float(dtype):
        return _each(functools.partial(applied, f"to_{dtype}", to_float), array) if array.dtype == object else array
    whole = _each(functools.partial(applied, "to_integer", to_integer), array) if is_float(source) else array
    return _each(lambda x: _low_bits(x, dtype), whole)


def saturated(x: Value, dtype: Type) -> Value:
    """As a graph converts: to the nearest number that the type holds."""
    return made("convert", [x], x.dims, dtype, is_image=x.is_image)


def cast(x: Value, dtype: Type) -> Value:
    """As C converts: a float to an integer toward zero, and an integer to a narrower one by its low bits."""
    if x.dtype == dtype:
        return x
    if dtype == BOOL:
        return pointwise("cmp_neq", x, 0)
    if x.is_known:
        return made("convert", [x], x.dims, dtype, functools.partial(_converted, x.dtype, dtype))
    (lowest, highest), own = limits(dtype), limits(x.dtype)
    if is_float(dtype) or (lowest <= own[0] and own[1] <= highest):
        return saturated(x, dtype)
    if is_float(x.dtype):
        whole = saturated(where(x < 0, pointwise("ceil", x), pointwise("floor", x)), INT64)
        # What is out of range is left open. For types of under a byte, ONNX's own examples have 0.
        return cast(where((whole < lowest) | (whole > highest), 0, whole) if highest - lowest < 255 else whole, dtype)
    return saturated(pointwise("bitwise_and", cast(x, INT64) - lowest, highest - lowest) + lowest, dtype)


def widened(x: Value) -> Value:
    """A formula of several steps rounds a 16-bit result only once."""
    return cast(x, FLOAT) if held_as(x.dtype).is_narrow_float else x
