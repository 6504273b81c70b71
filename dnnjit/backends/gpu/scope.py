"""Writing indices, expressions, loads and stores as statements.

Scopes nest as the template's loops do. Whatever is written goes to the outermost scope that knows its variables, and
is written there once.
"""

from __future__ import annotations

import collections
from collections.abc import Hashable, Iterable, Mapping, Sequence

from dnnjit.backends.gpu import access, spelling
from dnnjit.backends.gpu.signature import Signature
from dnnjit.ir import scalar
from dnnjit.ir.anchors import Axes, Store, extent
from dnnjit.ir.index import NEVER, Atom, Division, Guard, Index, Var
from dnnjit.ir.scalar import Expr, Load
from dnnjit.ir.value import Value

_LONGEST_INLINE = 48  # characters


class Partials(Value):
    """The results of a split. With run-time sizes they can outgrow the 32-bit offsets of the graph's tensors."""


class Scope:
    def __init__(self, signature: Signature, parent: Scope | None = None, owns: Iterable[Var] = ()) -> None:
        self.signature, self.lines = signature, list[str]()
        self._chain: list[Scope] = [*(parent._chain if parent else ()), self]
        self._owned = set(owns)
        self._pending: dict[Var, Index] = {}
        self._names: dict[Hashable, str] = {}
        self._values: dict[Expr, tuple[str, int]] = {}  # the text as an operand, and the depth of its scope

    def __str__(self) -> str:
        return "\n".join(self.lines)

    def inner(self, *owns: Var) -> Scope:
        return Scope(self.signature, self, owns)

    def _depth(self, indices: Iterable[Index]) -> int:
        used = frozenset[Var]().union(*(index.vars for index in indices))
        return max((at for at, scope in enumerate(self._chain) if not scope._owned.isdisjoint(used)), default=0)

    def home(self, *indices: Index) -> Scope:
        return self._chain[self._depth(indices)]

    def declare(self, kind: str, stem: str, text: str) -> str:
        """A constant of this scope."""
        if text.isidentifier():
            return text
        if (kind, text) not in self._names:
            name = self._names[kind, text] = self.signature.fresh(stem)
            self.lines.append(f"const {kind} {name} = {text};")
        return self._names[kind, text]

    def let(self, var: Var, index: Index) -> Index:
        """Define a variable, which is declared if it is ever used."""
        self._owned.add(var)
        self._pending[var] = index
        return var.index

    def let_digits(self, digits: Axes, position: Index) -> None:
        for at, digit in enumerate(digits):
            above = position // extent(digits[at + 1 :])
            self.let(digit, above % digit.extent if extent(digits[:at]) != 1 else above)

    # Indices

    def _atom(self, atom: Atom) -> str:
        if not atom.vars:
            return self.signature.size(atom.index)
        home = self.home(atom.index)
        if isinstance(atom, Var):
            if atom in home._pending:
                index = home._pending.pop(atom)
                first = next(index.atoms(), None)
                text = (
                    home._division(first)
                    if isinstance(first, Division) and first.vars and index == first.index
                    else home.index(index)
                )
                home.lines.append(f"const {self.signature.type_of(atom.index)} {atom.name} = {text};")
            return atom.name
        assert isinstance(atom, Division)
        if atom not in home._names:
            stem = "rest" if atom.is_remainder else "whole"
            home._names[atom] = home.declare(self.signature.type_of(atom.index), stem, home._division(atom))
        return home._names[atom]

    def _division(self, atom: Division) -> str:
        numerator, divisor, size = atom.numerator, atom.divisor, self.signature.size
        sign = "%" if atom.is_remainder else "/"
        if self.signature.is_wide(numerator) or self.signature.is_wide(divisor):
            return f"u64({self.index(numerator)}) {sign} {size(divisor) if divisor.terms else divisor.const}"
        if not divisor.terms:
            return f"u32({self.index(numerator)}) {sign} {divisor.const}"
        self.signature.helpers.add("divide")
        dividend = self.named(numerator)
        quotient = f"divide({dividend}, {size(divisor, 'magic')}, {size(divisor, 'shift')})"
        return f"{dividend} - {self.declare('int', 'whole', quotient)} * {size(divisor)}" if sign == "%" else quotient

    def index(self, index: Index, is_wide: bool = False) -> str:
        is_wide, text = is_wide or self.signature.is_wide(index), ""
        if not index.vars and len(index.terms) > 1:  # the host adds these up
            return _plus(self.signature.size(index - index.const), index.const)
        for atoms, coefficient in sorted(index.terms.items(), key=lambda term: -term[1]):
            factors = [self._atom(atom) for atom in atoms] + [str(abs(coefficient))] * (abs(coefficient) != 1)
            if is_wide and not self.signature.is_wide(atoms[0].index):
                factors[0] = f"i64({factors[0]})"
            text += f" {'-' if coefficient < 0 else '+'} {' * '.join(factors)}"
        if not text:
            return str(index.const)
        return _plus(text[3:] if text[1] == "+" else f"-{text[3:]}", index.const)

    def named(self, index: Index) -> str:
        if not index.terms:
            return str(index.const)
        return self.home(index).declare(self.signature.type_of(index), "at", self.index(index))

    def offset(self, index: Index) -> str:
        """With the constant apart, so that neighbouring accesses share the rest."""
        if not index.terms or self.signature.is_wide(index) != self.signature.is_wide(index - index.const):
            return self.index(index)
        return _plus(self.named(index - index.const), index.const)

    def guard(self, conditions: Guard) -> str:
        return self.home(*conditions).declare("bool", "inside", " && ".join(map(self._condition, conditions)))

    def _condition(self, condition: Index) -> str:
        varying = condition.part(bool)
        if not varying.terms:
            return f"{self.index(condition)} >= 0"
        if max(varying.terms.values()) < 0:
            return f"{self.named(-varying)} < {self.index(condition - varying + 1)}"
        return f"{self.named(varying)} >= {self.index(varying - condition)}"

    # Expressions

    def know(self, texts: Mapping[Expr, str]) -> None:
        """Say that these expressions are at hand in this scope."""
        self._values.update({expr: (text, len(self._chain) - 1) for expr, text in texts.items()})

    def _known(self, expr: Expr) -> tuple[str, int] | None:
        return next((scope._values[expr] for scope in self._chain if expr in scope._values), None)

    def address(self, chunk: access.Chunk) -> str:
        is_unbounded = isinstance(chunk.value, Partials) and chunk.value.span.value is None
        offset = self.index(chunk.offset, is_wide=True) if is_unbounded else self.offset(chunk.offset)
        return self.signature.pointer(chunk.value) + (f" + ({offset})" if " " in offset else f" + {offset}")

    def _load(self, chunk: access.Chunk) -> None:
        home, kind = self.home(chunk.offset, *chunk.guard), spelling.vector(chunk.value.storage, chunk.width)
        text = f"load<{kind}>({home.address(chunk)}{', ' + home.guard(chunk.guard) if chunk.guard else ''})"
        home.know(elements(chunk, home.declare(kind, "x", text)))

    def values(self, roots: Sequence[Expr]) -> list[str]:
        """Compute expressions, with all their loads first."""
        needed = [expr for expr in scalar.walk(roots) if not self._known(expr)]
        for chunk in access.coalesce(expr for expr in needed if isinstance(expr, Load)):
            self._load(chunk)
        uses = collections.Counter([*(arg for expr in needed for arg in expr.args), *roots, *roots])
        for expr in needed:
            if not isinstance(expr, Load):
                self._compute(expr, uses[expr] == 1)
        return [known[0] for known in map(self._known, roots) if known]

    def _compute(self, expr: Expr, may_inline: bool) -> None:
        known = [found for found in map(self._known, expr.args) if found]
        args, depth, is_infix = [text for text, _ in known], max((at for _, at in known), default=0), False
        if isinstance(expr, scalar.Const):
            return self._chain[0].know({expr: spelling.constant(expr)})
        if isinstance(expr, scalar.Argument):
            return self._chain[0].know({expr: self.signature.by_value(expr.value)})
        if isinstance(expr, scalar.IndexValue):
            text, depth = f"{spelling.TYPES[expr.dtype]}({self.index(expr.index)})", self._depth([expr.index])
        elif isinstance(expr, scalar.Where):
            text, is_infix = f"{self.guard(expr.guard)} ? {args[0]} : {args[1]}", True
            depth = max(depth, self._depth(expr.guard))
        else:
            assert isinstance(expr, scalar.Op), expr
            self.signature.helpers.update((expr.name, expr.dtype.value, expr.args[0].dtype.value))
            text, is_infix = spelling.operation(expr, args), spelling.is_infix(expr)
        home = self._chain[depth]
        if may_inline and home is self and len(text) <= _LONGEST_INLINE:
            home.know({expr: f"({text})" if is_infix else text})
        else:
            home.know({expr: home.declare(spelling.TYPES[expr.dtype], "v", text)})

    def store(self, stores: Sequence[Store]) -> None:
        stores = [store for store in stores if store.guard != NEVER]
        texts = dict(zip(map(access.place, stores), self.values([store.expr for store in stores])))
        for chunk in access.coalesce(texts, may_skip=False):
            data = spelling.packed(chunk.value.storage, [texts[member] for _, member in chunk.members])
            condition = f"if ({self.guard(chunk.guard)}) " if chunk.guard else ""
            self.lines.append(f"{condition}store({self.address(chunk)}, {data});")


def elements(chunk: access.Chunk, name: str) -> dict[Expr, str]:
    return {member: name if chunk.width == 1 else f"{name}[{at}]" for at, member in chunk.members}


def _plus(text: str, number: int) -> str:
    return f"{text} {'-' if number < 0 else '+'} {abs(number)}" if number else text
