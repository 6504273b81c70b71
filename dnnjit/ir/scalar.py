"""Scalar expressions. They are interned, so equal subexpressions are one object and are computed once.

None is ever changed. They are not frozen only because that slows both importing and making them.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from dnnjit._dtypes import DataType
from dnnjit.ir.index import NEVER, Guard, Index, Var, guard
from dnnjit.ir.primitives import PRIMITIVES
from dnnjit.ir.value import Value

FLOAT, BOOLEAN = DataType.FLOAT, DataType.BOOLEAN
_COSTLY = frozenset(name for name, primitive in PRIMITIVES.items() if primitive.is_costly)

_interned: weakref.WeakValueDictionary[tuple[Any, ...], Any] = weakref.WeakValueDictionary()


class _Interned(type):
    def __call__(cls, *fields: Any) -> Any:
        key = (cls, *fields)
        found = _interned.get(key)
        return _interned.setdefault(key, super().__call__(*fields)) if found is None else found


@dataclass(eq=False, repr=False)
class Expr(metaclass=_Interned):
    dtype: DataType
    args: tuple[Expr, ...]

    def __add__(self, other: Operand) -> Expr:
        return apply("add", self, other)

    def __radd__(self, other: float) -> Expr:
        return apply("add", other, self)

    def __sub__(self, other: Operand) -> Expr:
        return apply("sub", self, other)

    def __rsub__(self, other: float) -> Expr:
        return apply("sub", other, self)

    def __mul__(self, other: Operand) -> Expr:
        return apply("mul", self, other)

    def __rmul__(self, other: float) -> Expr:
        return apply("mul", other, self)

    def __truediv__(self, other: Operand) -> Expr:
        return apply("div", self, other)

    def __rtruediv__(self, other: float) -> Expr:
        return apply("div", other, self)

    def __neg__(self) -> Expr:
        return apply("neg", self)

    def __lt__(self, other: Operand) -> Expr:
        return apply("lt", self, other)

    def __le__(self, other: Operand) -> Expr:
        return apply("le", self, other)

    def __gt__(self, other: Operand) -> Expr:
        return apply("lt", other, self)

    def __ge__(self, other: Operand) -> Expr:
        return apply("le", other, self)

    def __and__(self, other: Operand) -> Expr:
        return apply("and", self, other)

    def __or__(self, other: Operand) -> Expr:
        return apply("or", self, other)

    def __xor__(self, other: Operand) -> Expr:
        return apply("xor", self, other)

    def __lshift__(self, count: Operand) -> Expr:
        return apply("shift_left", self, count)

    def __rshift__(self, count: Operand) -> Expr:
        return apply("shift_right", self, count)

    def __invert__(self) -> Expr:
        return apply("not", self)


Operand: TypeAlias = Expr | float


@dataclass(eq=False, repr=False)
class Const(Expr):
    text: str  # as text, so that -0.0 and NaN intern properly

    @property
    def number(self) -> float:
        return float(self.text) if self.dtype.is_float else int(self.text)


@dataclass(eq=False, repr=False)
class Op(Expr):
    name: str


@dataclass(eq=False, repr=False)
class Register(Expr):
    """A value that the kernel's template holds, such as an accumulator."""

    name: str


@dataclass(eq=False, repr=False)
class Argument(Expr):
    """A number that is passed by value."""

    value: Value


@dataclass(eq=False, repr=False)
class Table(Expr):
    """A short input with one axis, for the primitive `entry` to pick from."""

    value: Value


@dataclass(eq=False, repr=False)
class IndexValue(Expr):
    index: Index


@dataclass(eq=False, repr=False)
class Where(Expr):
    """The first argument where the guard holds, else the second. The first may read out of bounds elsewhere."""

    guard: Guard


@dataclass(eq=False, repr=False)
class Read(Expr):
    """An element of a value, by its coordinates. Fusion replaces each with an expression or a Load."""

    value: Value
    coords: tuple[Index, ...]


@dataclass(eq=False, repr=False)
class Load(Expr):
    """An element in memory. Where the guard fails it is zero, and memory is not touched."""

    value: Value
    offset: Index
    guard: Guard


def const(number: float, dtype: DataType) -> Expr:
    """`number`, rounded to `dtype`."""
    if dtype.is_narrow_float:
        return cast(const(number, DataType.DOUBLE), dtype)
    if dtype is BOOLEAN:
        return Const(dtype, (), str(int(number != 0)))
    if dtype.is_float:
        with np.errstate(over="ignore"):
            return Const(dtype, (), repr(float(dtype.numpy.type(number))))
    return Const(dtype, (), str(round(min(max(number, dtype.least), dtype.greatest)) if number == number else 0))


def zero(dtype: DataType) -> Expr:
    """All bits clear, which is zero in every type that has one."""
    return Const(dtype, (), "0.0" if dtype.is_float else "0")


def read(value: Value, coords: Sequence[Index]) -> Expr:
    return Read(value.dtype, (), value, tuple(coords))


def register(name: str, dtype: DataType) -> Expr:
    return Register(dtype, (), name)


def index_value(index: Index, dtype: DataType) -> Expr:
    if index.value is not None:
        return const(index.value, dtype)
    return cast(IndexValue(DataType.INT32 if index.hi < 2**31 else DataType.INT64, (), index), dtype)


def load(value: Value, offset: Index, conditions: Iterable[Index] = ()) -> Expr:
    checked = guard(conditions)
    return zero(value.storage) if checked == NEVER else Load(value.storage, (), value, offset, checked)


def where(conditions: Iterable[Index], inside: Expr, outside: Expr) -> Expr:
    checked = guard(conditions)
    if not checked or inside is outside:
        return inside
    if checked == NEVER:
        return outside
    if outside is zero(outside.dtype):  # a guarded load gives zero at no cost
        if isinstance(inside, Load):
            return load(inside.value, inside.offset, inside.guard + checked)
        if _is_widening(inside) and inside.args[0].dtype.least <= 0:
            return Op(inside.dtype, (where(checked, inside.args[0], zero(inside.args[0].dtype)),), "convert")
    return Where(inside.dtype, (inside, outside), checked)


def apply(name: str, *operands: Operand) -> Expr:
    """A primitive operation. Python numbers take the type of the other operands."""
    operand_type = next(operand.dtype for operand in operands if isinstance(operand, Expr))
    args = tuple(operand if isinstance(operand, Expr) else const(operand, operand_type) for operand in operands)
    primitive = PRIMITIVES[name]
    assert len(args) == primitive.arity, name
    dtype = primitive.result or operand_type
    if primitive.arity == 2:
        a, b = (arg.number if isinstance(arg, Const) else None for arg in args)
        if a is not None and b is not None and primitive.fold and operand_type.is_float:
            with contextlib.suppress(ZeroDivisionError):
                return const(primitive.fold(a, b), dtype)
        if name == "ne" and b == 0 and (truth := _as_truth(args[0])):
            return truth
        if b is not None and b == primitive.neutral[1]:
            return args[0]
        if a is not None and a == primitive.neutral[0]:
            return args[1]
    return Op(dtype, args, name)


def _as_truth(x: Expr) -> Expr | None:
    """The truth value, if `x` is one that was turned into 1 or 0."""
    is_choice = isinstance(x, Op) and x.name == "select" and not x.dtype.is_narrow_float
    return x.args[0] if is_choice and x.args[1:] == (const(1, x.dtype), zero(x.dtype)) else None


def select(condition: Expr, if_true: Operand, if_false: Operand) -> Expr:
    dtype = next(choice.dtype for choice in (if_true, if_false) if isinstance(choice, Expr))
    a, b = (choice if isinstance(choice, Expr) else const(choice, dtype) for choice in (if_true, if_false))
    if isinstance(condition, Const):
        return a if condition.number else b
    return Op(dtype, (condition, a, b), "select")


def is_nan(x: Expr) -> Expr:
    return apply("ne", x, x)


def maximum(a: Expr, b: Expr) -> Expr:
    return select((a > b) | is_nan(a) if a.dtype.is_float else a > b, a, b)


def minimum(a: Expr, b: Expr) -> Expr:
    return select((a < b) | is_nan(a) if a.dtype.is_float else a < b, a, b)


def _is_widening(x: Expr) -> bool:
    """Whether `x` is a conversion that loses nothing."""
    return isinstance(x, Op) and x.name == "convert" and x.dtype.holds(x.args[0].dtype)


def cast(x: Expr, dtype: DataType) -> Expr:
    """Convert, rounding to nearest even and saturating, in terms of conversions that C++ defines."""
    if x.dtype is dtype:
        return x
    if _is_widening(x) and x.args[0].dtype is dtype:
        return x.args[0]
    if x.dtype.is_narrow_float:
        return cast(Op(FLOAT, (x,), "convert"), dtype)
    if dtype.is_narrow_float:
        if not FLOAT.holds(x.dtype):  # rounding to odd makes two roundings act as one
            x = Op(FLOAT, (cast(x, DataType.DOUBLE),), "round_to_odd")
        return Op(dtype, (cast(x, FLOAT),), "convert")
    if isinstance(x, Const):
        return const(x.number, dtype)
    if dtype is BOOLEAN:
        return apply("ne", x, 0)
    if x.dtype is BOOLEAN:
        return select(x, const(1, dtype), 0)
    if dtype.is_float:
        return Op(dtype, (x,), "convert")
    if x.dtype.bits < 32:
        return cast(Op(DataType.INT32, (x,), "convert"), dtype)
    if x.dtype is FLOAT and dtype.bits == 8:
        return Op(dtype, (x,), "saturated")
    if x.dtype.is_float and dtype.bits < 32:  # both limits are exact in the float
        fitted = select(x > dtype.least, x, dtype.least)
        fitted = select(is_nan(x), 0, select(fitted < dtype.greatest, fitted, dtype.greatest))
        return Op(dtype, (apply("rint", fitted),), "convert")
    if x.dtype.is_float:
        fitted = apply("rint", select(x < dtype.greatest, select(x > dtype.least, x, dtype.least), 0))
        return select(x >= dtype.greatest, dtype.greatest, Op(dtype, (fitted,), "convert"))
    if not dtype.holds(x.dtype):
        x = select(x < dtype.least, dtype.least, select(x > dtype.greatest, dtype.greatest, x))
    return Op(dtype, (x,), "convert")


def bit_cast(x: Expr, dtype: DataType) -> Expr:
    """The same bits, read as another type of the same size."""
    assert x.dtype.itemsize == dtype.itemsize and BOOLEAN not in (x.dtype, dtype)
    return x if x.dtype is dtype else Op(dtype, (x,), "bit_cast")


def walk(roots: Iterable[Expr]) -> list[Expr]:
    """Each subexpression once, after its arguments."""
    seen: dict[Expr, None] = {}
    stack = list(roots)[::-1]
    while stack:
        for arg in stack[-1].args:
            if arg not in seen:
                stack.append(arg)
                break
        else:
            seen[stack.pop()] = None
    return list(seen)


def rewrite(roots: Sequence[Expr], change: Callable[[Expr], Expr]) -> list[Expr]:
    """Apply `change` to every subexpression, from the leaves up."""
    done: dict[Expr, Expr] = {}
    for expr in walk(roots):
        args = tuple([done[arg] for arg in expr.args])
        done[expr] = change(_with_args(expr, args))
    return [done[root] for root in roots]


def _with_args(expr: Expr, args: tuple[Expr, ...]) -> Expr:
    if args == expr.args:
        return expr
    if isinstance(expr, Op):
        return Op(expr.dtype, args, expr.name)
    assert isinstance(expr, Where)
    return Where(expr.dtype, args, expr.guard)


def replaced(root: Expr, new: Mapping[Any, Expr]) -> Expr:
    """With others for some subexpressions, of which one may hold another."""
    done: dict[Expr, Expr] = {}
    for expr in walk([root]):
        done[expr] = new.get(expr) or _with_args(expr, tuple(done[arg] for arg in expr.args))
    return done[root]


def reindex(roots: Sequence[Expr], change: Callable[[Index], Index]) -> list[Expr]:
    """Apply `change` to every index and condition."""

    def changed(expr: Expr) -> Expr:
        if isinstance(expr, Load):
            return load(expr.value, change(expr.offset), map(change, expr.guard))
        if isinstance(expr, Read):
            return read(expr.value, [change(coord) for coord in expr.coords])
        if isinstance(expr, Where):
            return where(map(change, expr.guard), *expr.args)
        if isinstance(expr, IndexValue):
            return index_value(change(expr.index), expr.dtype)
        return expr

    return rewrite(roots, changed)


def assuming(roots: Sequence[Expr], known: Guard) -> list[Expr]:
    """Leave out conditions that are known to hold."""

    def changed(expr: Expr) -> Expr:
        if not isinstance(expr, Load | Where):
            return expr
        rest = [condition for condition in expr.guard if condition not in known]
        return load(expr.value, expr.offset, rest) if isinstance(expr, Load) else where(rest, *expr.args)

    return rewrite(roots, changed)


def substitute(roots: Sequence[Expr], values: Mapping[Var, Index]) -> list[Expr]:
    moved = {var: index for var, index in values.items() if var.index != index}
    return reindex(roots, lambda index: index.substitute(moved)) if moved else list(roots)


def loads(roots: Iterable[Expr]) -> list[Load]:
    return [expr for expr in walk(roots) if isinstance(expr, Load)]


def indices(roots: Iterable[Expr]) -> list[Index]:
    """Every offset, coordinate, condition and index value."""
    found: list[Index] = []
    for expr in walk(roots):
        if isinstance(expr, Load):
            found += (expr.offset, *expr.guard)
        elif isinstance(expr, Read):
            found += expr.coords
        elif isinstance(expr, Where):
            found += expr.guard
        elif isinstance(expr, IndexValue):
            found.append(expr.index)
    return found


def is_costly(roots: Iterable[Expr]) -> bool:
    return any(map(is_costly_itself, walk(roots)))


def is_costly_itself(expr: Expr) -> bool:
    return isinstance(expr, Op) and expr.name in _COSTLY
