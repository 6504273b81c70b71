"""Numbers that follow from a model's named dimensions.

A `Size` is a formula. Whatever asks about one, with `<` or `int()`, is answered at the sizes being translated for, and
the answer is kept as a *guard*. So a translation holds at all sizes that pass its guards, and no rule has to say so.
"""

from __future__ import annotations

import numbers
import operator
from collections.abc import Callable, Iterable, Mapping
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeAlias

from dnnjit._errors import GraphError

Dim: TypeAlias = Any  # an int or a Size
Term: TypeAlias = tuple["Atom", ...]


class Atom(NamedTuple):
    """A symbol, or a function that no polynomial can stand for."""

    text: str
    function: Callable[..., Any] | None = None
    operands: tuple[Any, ...] = ()

    def __hash__(self) -> int:
        return hash(self.text)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Atom) and self.text == other.text


class Numbers:
    """Evaluates formulas at given values of their symbols."""

    def __init__(self, symbols: Mapping[str, Any]) -> None:
        self._found = dict(symbols)

    def _atom(self, atom: Atom) -> Any:
        if atom.text not in self._found and atom.function:
            self._found[atom.text] = atom.function(*map(self, atom.operands))
        return self._found[atom.text]

    def __call__(self, given: Dim) -> Any:
        if type(given) is not Size:
            return given
        if (total := self._found.get(given.text)) is None:
            total = 0
            for term, product in given.terms.items():
                for atom in term:
                    product *= self._atom(atom)
                total += product
            self._found[given.text] = total
        return total


class Unequal(GraphError):
    """Two sizes that must agree do not. Their difference may show which values of the symbols would."""

    def __init__(self, message: str, difference: Dim) -> None:
        super().__init__(message)
        self.difference = difference


class Guards:
    def __init__(self, hints: Mapping[str, Any], constant: Mapping[str, Any]) -> None:
        """The symbols in `constant` may have no other values."""
        self.hints, self._constant = {**hints, **constant}, dict(constant)
        self.number = Numbers(self.hints)
        self._kept: dict[tuple[str, object], tuple[Size, Callable[[Any, Any], bool], bool]] = {}

    def ask(self, test: Callable[[Any, Any], bool], size: Dim) -> bool:
        """Compare with 0."""
        answer = bool(test(self.number(size), 0))
        if type(size) is Size:
            self._kept[size.text, test] = size, test, answer
        return answer

    def hold(self, number: Numbers) -> bool:
        if any(repr(number(symbol(name))) != repr(0 + value) for name, value in self._constant.items()):
            return False
        # In their order, so that one that divides comes after the one that says its divisor is not 0.
        return all(test(number(size), 0) == answer for size, test, answer in self._kept.values())


GUARDS = ContextVar[Guards]("guards")


def _terms(given: Dim) -> dict[Term, Any]:
    return given.terms if type(given) is Size else {(): given} if given else {}


def _rank(term: Term) -> tuple[int, list[str]]:
    return len(term), [atom.text for atom in term]


def _sum(terms: Iterable[tuple[Term, Any]]) -> Dim:
    total: dict[Term, Any] = {}
    for term, factor in terms:
        total[term] = total.get(term, 0) + factor
    total = {term: total[term] for term in sorted(total, key=_rank, reverse=True) if total[term]}
    return Size(total) if any(total) else total.get((), 0)


def _product(a: Dim, b: Dim) -> Dim:
    pairs = ((x + y, m * n) for x, m in _terms(a).items() for y, n in _terms(b).items())
    return _sum((tuple(sorted(term, key=lambda atom: atom.text)), factor) for term, factor in pairs)


def _exact_quotient(a: Dim, b: Size) -> Dim | None:
    quotient, (divisor, unit) = 0, next(iter(b.terms.items()))
    while terms := _terms(a):
        term, factor = next(iter(terms.items()))
        rest = list(term)
        if factor % unit or any(rest.count(atom) < divisor.count(atom) for atom in divisor):
            return None
        for atom in divisor:
            rest.remove(atom)
        step = _sum([(tuple(rest), factor // unit)])
        quotient, a = quotient + step, a - step * b
    return quotient


def _quotient(a: Dim, b: Dim) -> Dim:
    if b == 0:
        raise GraphError("a size is divided by 0")
    if type(b) is Size:
        exact = _exact_quotient(a, b)
        return applied("floordiv", operator.floordiv, a, b) if exact is None else exact
    if b < 0:
        return _quotient(-a, -b)
    wholes = [(term, factor // b) for term, factor in a.terms.items() if not term or factor % b == 0]
    rest = a - _sum(wholes) * b
    return _sum(wholes) + (applied("floordiv", operator.floordiv, rest, b) if type(rest) is Size else 0)


def _between_numbers(method: Callable[[Size, Dim], Dim]) -> Callable[[Size, Dim], Dim]:
    """With anything else, such as a value, that operand's own method takes over."""
    return lambda size, other: method(size, other) if isinstance(other, Size | numbers.Number) else NotImplemented


class Size:
    """A polynomial. Equal ones have the same `text`."""

    __slots__ = ("terms", "text")
    __hash__ = None  # type: ignore[assignment]

    def __init__(self, terms: dict[Term, Any]) -> None:
        self.terms = terms
        self.text = "+".join("*".join([str(factor), *(atom.text for atom in term)]) for term, factor in terms.items())

    def __repr__(self) -> str:
        return self.text

    @_between_numbers
    def __add__(self, other: Dim) -> Dim:
        return _sum([*self.terms.items(), *_terms(other).items()])

    @_between_numbers
    def __mul__(self, other: Dim) -> Dim:
        return _product(self, other)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Dim:
        return Size({term: -factor for term, factor in self.terms.items()})

    @_between_numbers
    def __sub__(self, other: Dim) -> Dim:
        return self + -other

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __floordiv__(self, other: Dim) -> Dim:
        return _quotient(self, other)

    def __rfloordiv__(self, other: Dim) -> Dim:
        return _quotient(other, self)

    def __mod__(self, other: Dim) -> Dim:
        return self - self // other * other

    def __rmod__(self, other: Dim) -> Dim:
        return other - other // self * self

    def __eq__(self, other: Dim) -> bool:
        return isinstance(other, int | float | Size) and GUARDS.get().ask(operator.eq, self - other)

    @_between_numbers
    def __ge__(self, other: Dim) -> bool:
        return GUARDS.get().ask(operator.ge, self - other)

    @_between_numbers
    def __le__(self, other: Dim) -> bool:
        return GUARDS.get().ask(operator.ge, other - self)

    @_between_numbers
    def __lt__(self, other: Dim) -> bool:
        return not self >= other

    @_between_numbers
    def __gt__(self, other: Dim) -> bool:
        return not self <= other

    def __bool__(self) -> bool:
        return self != 0

    def __index__(self) -> int:
        return int(fixed(self))

    def __float__(self) -> float:
        return float(fixed(self))


def symbol(name: str) -> Size:
    return Size({(Atom(name),): 1})


def applied(name: str, function: Callable[..., Any], *operands: Dim) -> Dim:
    """The name must tell the function from all others."""
    if not any(type(x) is Size for x in operands):
        return function(*operands)
    return Size({(Atom(f"{name}{operands}", function, operands),): 1})


def hint(given: Dim) -> Any:
    """Its value in the translation at hand, with no guard."""
    return GUARDS.get().number(given) if type(given) is Size else given


def fixed(given: Dim) -> Any:
    """Its value in the translation at hand, which then holds for no other."""
    if type(given) is Size:
        GUARDS.get().ask(operator.eq, given - hint(given))
    return hint(given)


def is_same(a: Dim, b: Dim) -> bool:
    """Whether they are one formula. It makes no guard."""
    return (a.text if type(a) is Size else a) == (b.text if type(b) is Size else b)


def least(a: Dim, b: Dim) -> Dim:
    """Unlike that of `min`, its guard lets them be equal whichever it gives."""
    a, b = (a, b) if hint(a) <= hint(b) else (b, a)
    return a if a <= b else b


def most(a: Dim, b: Dim) -> Dim:
    return -least(-a, -b)


def agreed(a: Dim, b: Dim, what: str) -> Dim:
    """One size for two that must be equal."""
    if not is_same(a, b) and a != b:
        raise Unequal(f"{what} must be equal, but are {hint(a)} and {hint(b)}", a - b)
    return b if type(b) is int else a


def solved(difference: Dim, free: list[str], hints: Mapping[str, int]) -> tuple[str, int] | None:
    """A value for one of the free symbols that makes the difference 0: if it can be, for one that is a sum."""
    terms, number, found = _terms(difference), Numbers(hints), []
    for place, name in enumerate(free):
        if factor := terms.get(own := (Atom(name),)):
            value, rest = divmod(factor * hints[name] - number(difference), factor)
            if value > 0 and not rest:
                found.append((all(n * factor < 0 for term, n in terms.items() if term != own), place, name, value))
    return max(found)[2:] if found else None
