"""Integer index expressions: polynomials over loop variables, run-time sizes, quotients, remainders and lookups.

Every atom is non-negative and knows its range, so divisions fold wherever the ranges allow.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeAlias


class Atom:
    """A factor of a term. Two atoms are equal when their keys are."""

    key: str
    lo: int
    hi: float  # infinite when it depends on a run-time size
    vars: frozenset[Var] = frozenset()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Atom) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)

    def __repr__(self) -> str:
        return self.key

    @property
    def index(self) -> Index:
        return Index.of(self.lo) if self.lo == self.hi else Index({(self,): 1})


class Size(Atom):
    """A size given at run time. `hint` is a typical value: it may steer a schedule, never its correctness."""

    def __init__(self, name: str, hint: int) -> None:
        self.name, self.hint = name, hint
        self.key, self.lo, self.hi = name, 1, math.inf


class Var(Atom):
    """A variable that runs from 0 to `extent` - 1, and is equal only to itself.

    `name` is what source code calls it. A greater `depth` means that it changes in a deeper loop.
    """

    _serials = itertools.count()

    def __init__(self, name: str, extent: IndexLike, depth: int = 0) -> None:
        self.name, self.extent, self.depth = name, Index.of(extent), depth
        # Terms are written in the order of their keys. Coming last and at a fixed width, the serial number only puts
        # namesakes in the order in which they were made, so no source depends on what was compiled before.
        self.key = f"{name}<{self.extent}>{next(self._serials):012x}"
        self.lo, self.hi = 0, self.extent.hi - 1
        self.vars = frozenset([self])
        self._index = super().index

    @property
    def index(self) -> Index:
        return self._index


class Division(Atom):
    """A quotient or a remainder. Made by `//` and `%`, which simplify first."""

    def __init__(self, numerator: Index, divisor: Index, is_remainder: bool) -> None:
        self.numerator, self.divisor, self.is_remainder = numerator, divisor, is_remainder
        self.key = f"({numerator}){'%' if is_remainder else '/'}({divisor})"
        self.vars = numerator.vars
        least = int(max(divisor.lo, 1))
        if is_remainder:
            self.lo, self.hi = 0, min(numerator.hi, divisor.hi - 1)
        else:
            self.lo = int(max(numerator.lo, 0) // divisor.hi)
            self.hi = math.inf if numerator.hi == math.inf else numerator.hi // least


class Lookup(Atom):
    """An index that is read from memory: `source`'s element at `offset`, over `unit`.

    The element must be a multiple of `unit` from 0 to `count` - 1. If it is not, the kernel raises the device's flag.
    Then, and where `conditions` fail, the index is the first one past that range, which `is_valid` rules out.
    """

    from_end = False  # whether a negative element has `count` added first

    def __init__(self, name: str, source: Any, offset: Index, count: Index, conditions: Guard = (), unit: int = 1):
        self.name, self.source, self.offset, self.count, self.unit = name, source, offset, count, unit
        self.conditions = conditions
        self.key = f"{name}{source.axes}[{offset}]<{count},{unit},{conditions}"
        self.vars = frozenset([MEMORY]).union(*(index.vars for index in self.parts))
        self.lo, self.hi = 0, math.inf if count.hi == math.inf else max(1, -(-count.hi // unit))

    @property
    def parts(self) -> tuple[Index, ...]:
        return self.offset, self.count, *self.conditions

    @property
    def is_valid(self) -> Index:
        return below(self.index * self.unit, self.count)

    def substitute(self, values: Mapping[Var, Index]) -> Lookup:
        offset, count, *conditions = (index.substitute(values) for index in self.parts)
        return Lookup(self.name, self.source, offset, count, guard(conditions), self.unit)


class Subscript(Lookup):
    """An element of a tensor of indices, which a kernel may have computed.

    Its conditions say that the element belongs to that tensor, and are never simplified. Padding and the lanes past a
    row's end take coordinates outside it, and whatever lies there must not raise the flag.
    """

    def __init__(self, source: Any, offset: Index, count: Index, conditions: Guard, from_end: bool = False) -> None:
        self.from_end = from_end
        super().__init__("place" if from_end else "position", source, offset, count, conditions)

    def substitute(self, values: Mapping[Var, Index]) -> Subscript:
        offset, count, *conditions = (index.substitute(values) for index in self.parts)
        return Subscript(self.source, offset.recombined(), count, tuple(conditions), self.from_end)


Monomial: TypeAlias = tuple[Atom, ...]


class Index:
    """`const` plus a sum of integer multiples of products of atoms. Immutable."""

    __slots__ = ("const", "hi", "key", "lo", "terms", "vars")

    def __init__(self, terms: Mapping[Monomial, int], const: int = 0) -> None:
        named = sorted(("*".join([atom.key for atom in atoms]), atoms, c) for atoms, c in terms.items() if c)
        self.terms = {atoms: coefficient for _, atoms, coefficient in named}
        self.const = const
        self.key = "".join([f"{coefficient}*{name}+" for name, _, coefficient in named]) + str(const)
        self.vars: frozenset[Var] = frozenset()
        self.lo: float = const
        self.hi: float = const
        for atoms, coefficient in self.terms.items():
            least: float = coefficient
            most: float = coefficient
            for atom in atoms:
                least, most = least * atom.lo, most * atom.hi
                self.vars |= atom.vars
            self.lo += min(least, most)
            self.hi += max(least, most)

    @staticmethod
    def of(given: IndexLike) -> Index:
        return given if isinstance(given, Index) else _constant(given)

    def __eq__(self, other: object) -> bool:
        return self.key == other.key if isinstance(other, Index) else self.value == other

    def __hash__(self) -> int:
        return hash(self.key)

    def __repr__(self) -> str:
        return self.key

    @property
    def value(self) -> int | None:
        """The constant that this is, if it is one."""
        return None if self.terms else self.const

    @property
    def hint(self) -> int:
        """The value at typical run-time sizes, with every variable at 0."""
        return self.evaluate(lambda atom: atom.hint if isinstance(atom, Size) else 0) if self.terms else self.const

    @property
    def multiple_of(self) -> int:
        """The greatest number known to divide this; 0 for zero."""
        return math.gcd(self.const, *self.terms.values())

    @property
    def as_var(self) -> Var | None:
        """The variable that this is, if it is a bare one."""
        return next((var for var in self.vars if self == var.index), None)

    def __add__(self, other: IndexLike) -> Index:
        if not isinstance(other, int):
            return total([self, other]) if other.terms else self + other.const
        if not (other and self.terms):
            return _constant(self.const + other) if other else self
        # Schedules shift one index thousands of times, so its terms are not put in order again.
        shifted = object.__new__(Index)
        shifted.terms, shifted.vars, shifted.const = self.terms, self.vars, self.const + other
        shifted.key = f"{self.key.rpartition('+')[0]}+{shifted.const}"
        shifted.lo, shifted.hi = self.lo + other, self.hi + other
        return shifted

    __radd__ = __add__

    def __neg__(self) -> Index:
        return self * -1

    def __sub__(self, other: IndexLike) -> Index:
        return self + -other

    def __rsub__(self, other: int) -> Index:
        return -self + other

    def __mul__(self, other: IndexLike) -> Index:
        if not self.terms:
            return _constant(self.const * other) if isinstance(other, int) else other * self.const
        if isinstance(other, int):
            return self if other == 1 else Index({a: c * other for a, c in self.terms.items()}, self.const * other)
        if not other.terms:
            return self * other.const
        terms: dict[Monomial, int] = {}
        for left, a in (*self.terms.items(), ((), self.const)):
            for right, b in (*other.terms.items(), ((), other.const)):
                atoms = tuple(sorted(left + right, key=repr))
                terms[atoms] = terms.get(atoms, 0) + a * b
        const = terms.pop(())
        return Index(terms, const)

    __rmul__ = __mul__

    def __floordiv__(self, divisor: IndexLike) -> Index:
        return _divide(self, Index.of(divisor))[0]

    def __mod__(self, divisor: IndexLike) -> Index:
        return _divide(self, Index.of(divisor))[1]

    def ceil_div(self, divisor: int) -> Index:
        return (self + (divisor - 1)) // divisor

    def atoms(self) -> Iterator[Atom]:
        """Every atom, those inside others included."""
        for atoms in self.terms:
            for atom in atoms:
                yield atom
                if isinstance(atom, Division):
                    yield from atom.numerator.atoms()
                    yield from atom.divisor.atoms()
                elif isinstance(atom, Lookup):
                    yield from (inner for index in atom.parts for inner in index.atoms())

    def part(self, wanted: Callable[[frozenset[Var]], bool]) -> Index:
        """The sum of the terms whose variables are `wanted`, without the constant."""
        return Index({a: c for a, c in self.terms.items() if wanted(frozenset().union(*(atom.vars for atom in a)))})

    def stride(self, var: Var) -> Index | None:
        """What one step of `var` adds, or None if that is not the same for every step."""
        if var not in self.vars:
            return ZERO
        stride = ZERO
        for atoms, coefficient in self.terms.items():
            if any(var in atom.vars for atom in atoms):
                others = tuple(atom for atom in atoms if not atom.vars)
                if var not in atoms or len(others) != len(atoms) - 1:
                    return None
                stride += Index({others: coefficient}) if others else coefficient
        return stride

    def mean_stride(self, var: Var) -> float:
        """How far a step of `var` moves on average, at typical sizes. Unlike `stride`, it holds for divisions too."""
        steps = max(var.extent.hint - 1, 1)

        def leaf(at: int, atom: Atom) -> int:
            if isinstance(atom, Subscript):  # as if its tensor counted upwards
                return atom.offset.evaluate(functools.partial(leaf, at))
            return atom.hint if isinstance(atom, Size) else at * (atom == var)

        return abs(self.evaluate(functools.partial(leaf, steps)) - self.evaluate(functools.partial(leaf, 0))) / steps

    def rounding(self, var: Var) -> tuple[Index, int] | None:
        """`x` and `n`, if `var` appears only in a term `x // n * n`."""
        match [(atoms, c) for atoms, c in self.terms.items() if any(var in atom.vars for atom in atoms)]:
            case [((Division(is_remainder=False) as atom,), c)] if atom.divisor == c:
                return atom.numerator, c
        return None

    def substitute(self, values: Mapping[Var, Index]) -> Index:
        if self.vars.isdisjoint(values):
            return self
        if len(self.vars) == 1 and self is (var := next(iter(self.vars))).index:
            return values[var]

        def replaced(atom: Atom) -> Index:
            if isinstance(atom, Var):
                return values.get(atom) or atom.index
            if isinstance(atom, Division) and not atom.vars.isdisjoint(values):
                return _divide(atom.numerator.substitute(values), atom.divisor)[atom.is_remainder]
            return (atom.substitute(values) if isinstance(atom, Lookup) else atom).index

        return self._rebuilt(replaced)

    def recombined(self) -> Index:
        """This with `(x // d) * d + x % d` folded back to `x`, as it is when a reshape meets packed strides."""
        best = self
        for target in [atom for atoms in self.terms for atom in atoms if isinstance(atom, Division)]:
            if (expanded := _without_remainder(target)) is not None:
                best = min(best, best._with(target, expanded), key=_divisions)
        return best if best is self else best.recombined()

    def _with(self, target: Atom, new: Index) -> Index:
        return self._rebuilt(lambda atom: new if atom == target else atom.index)

    def _rebuilt(self, replaced: Callable[[Atom], Index]) -> Index:
        terms: dict[Monomial, int] = {}
        const = self.const
        for atoms, coefficient in self.terms.items():
            factors = replaced(atoms[0]) if len(atoms) == 1 else product(map(replaced, atoms))
            const += factors.const * coefficient
            for others, inner in factors.terms.items():
                terms[others] = terms.get(others, 0) + inner * coefficient
        return Index(terms, const) if terms else _constant(const)

    def evaluate(self, leaf: Callable[[Atom], int]) -> int:
        def value(atom: Atom) -> int:
            if isinstance(atom, Division):
                return divmod(atom.numerator.evaluate(leaf), atom.divisor.evaluate(leaf))[atom.is_remainder]
            return leaf(atom)

        return self.const + sum(c * math.prod(map(value, atoms)) for atoms, c in self.terms.items())


IndexLike: TypeAlias = Index | int


@functools.lru_cache(4096, typed=True)
def _constant(number: int) -> Index:
    return Index({}, number)


ZERO = Index.of(0)
ONE = Index.of(1)
# Every lookup has it among its variables, so that none is taken for a size that the host can work out.
MEMORY = Var("memory", 2)


def lookups(indices: Iterable[Index]) -> list[Lookup]:
    found = (atom for index in indices if MEMORY in index.vars for atom in index.atoms())
    return list(dict.fromkeys(atom for atom in found if isinstance(atom, Lookup)))


def subscripts(indices: Iterable[Index]) -> list[Subscript]:
    """Each before those that its coordinates use."""
    return [atom for atom in lookups(indices) if isinstance(atom, Subscript)]


def total(addends: Iterable[Index], const: int = 0) -> Index:
    terms: dict[Monomial, int] = {}
    for addend in addends:
        const += addend.const
        for atoms, coefficient in addend.terms.items():
            terms[atoms] = terms.get(atoms, 0) + coefficient
    return Index(terms, const) if terms else _constant(const)


def weighted_total(pairs: Iterable[tuple[Index, Index]]) -> Index:
    """The sum of the pairs' products."""
    terms: dict[Monomial, int] = {}
    const = 0
    for index, weight in pairs:
        index, factor = (index * weight, 1) if weight.terms else (index, weight.const)
        const += index.const * factor
        for atoms, coefficient in index.terms.items():
            terms[atoms] = terms.get(atoms, 0) + coefficient * factor
    return Index(terms, const) if terms else _constant(const)


def product(factors: Iterable[IndexLike]) -> Index:
    result = ONE
    for factor in factors:
        result = Index.of(factor) if result is ONE else result * factor
    return result


def _without_remainder(atom: Division) -> Index | None:
    """A remainder, or the quotient of one by a factor of its divisor, in quotients alone."""
    x, d = atom.numerator, atom.divisor
    if atom.is_remainder:
        return x - x // d * d
    inner = next(x.atoms(), None)
    is_nested = isinstance(inner, Division) and inner.is_remainder and x == inner.index
    if isinstance(inner, Division) and is_nested and d.value and inner.divisor.multiple_of % d.value == 0:
        return inner.numerator // d - inner.numerator // inner.divisor * (inner.divisor // d)
    return None


def _divisions(index: Index) -> int:
    return sum(isinstance(atom, Division) for atom in index.atoms())


def _divide(numerator: Index, divisor: Index) -> tuple[Index, Index]:
    """Floor quotient and remainder. A run-time divisor needs a numerator that is not negative."""
    if divisor == 1:
        return numerator, ZERO
    if numerator == divisor:
        return ONE, ZERO
    if not (numerator.terms or divisor.terms):
        return _constant(numerator.const // divisor.const), _constant(numerator.const % divisor.const)
    whole = ZERO
    if (d := divisor.value) is not None:
        # Taking out negative terms too leaves a numerator that unsigned division handles.
        taken = {atoms: c // d for atoms, c in numerator.terms.items() if c < 0 or c % d == 0}
        whole = Index(taken, numerator.const // d)
        numerator -= whole * d
    if numerator.lo >= 0 and numerator.hi < divisor.lo:
        return whole, numerator

    factor = divisor.multiple_of
    for coefficient in sorted(numerator.terms.values(), reverse=True):
        factor = math.gcd(factor, coefficient)
        if factor == 1:
            break
        high = Index({a: c // factor for a, c in numerator.terms.items() if c % factor == 0}, numerator.const // factor)
        low = numerator - high * factor
        if low.lo >= 0 and low.hi < factor:
            quotient, remainder = _divide(high, divisor // factor)
            return whole + quotient, remainder * factor + low

    if d is not None and any(2 * c > d for c in numerator.terms.values()):  # as in a table's sliding windows
        laps = Index({atoms: (c + d // 2) // d for atoms, c in numerator.terms.items()})
        if (rest := numerator - laps * d).lo >= 0 and rest.hi < d:
            return whole + laps, rest

    quotient, remainder = (Division(numerator, divisor, is_remainder).index for is_remainder in (False, True))
    inner = next(numerator.atoms(), None)
    if isinstance(inner, Division) and numerator == inner.index:
        if not inner.is_remainder:
            quotient = inner.numerator // (inner.divisor * divisor)
        elif d is not None and inner.divisor.multiple_of % d == 0:
            remainder = inner.numerator % d
    return whole + quotient, remainder


Guard: TypeAlias = tuple[Index, ...]
"""Conditions that must all hold. Each says that an index is not negative."""

NEVER: Guard = (Index.of(-1),)


def guard(conditions: Iterable[Index]) -> Guard:
    """The normal form of some conditions, in which those that hold for the same points are equal."""
    tightest: dict[Index, int] = {}
    for condition in conditions:
        if condition.hi < 0:
            return NEVER
        if condition.lo < 0:
            factor = math.gcd(*condition.terms.values())
            varying = Index({atoms: c // factor for atoms, c in condition.terms.items()})
            const = condition.const // factor
            tightest[varying] = min(const, tightest.get(varying, const))
    return tuple(sorted((varying + const for varying, const in tightest.items()), key=repr))


def below(index: Index, limit: IndexLike) -> Index:
    """The condition `index < limit`."""
    return limit - 1 - index
