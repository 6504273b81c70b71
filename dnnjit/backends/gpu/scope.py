"""Writing indices, expressions, loads and stores as statements.

Scopes nest as the source's loops do. Whatever is written goes to the outermost scope that knows its variables, and is
written there once.
"""

from __future__ import annotations

import collections
import contextlib
import functools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from dnnjit._spec import Role
from dnnjit.backends.gpu import access, spelling
from dnnjit.backends.gpu.access import Chunk
from dnnjit.backends.gpu.gather import Gather, Place, gathers, settled
from dnnjit.backends.gpu.source import Source
from dnnjit.backends.readability import fresh
from dnnjit.ir import scalar
from dnnjit.ir.anchors import Axes, Store, extent
from dnnjit.ir.binding import Binding, flat, unflat
from dnnjit.ir.index import MEMORY, NEVER, Atom, Division, Guard, Index, Lookup, Size, Var, below, guard
from dnnjit.ir.rewrites import Partials
from dnnjit.ir.scalar import Expr, Load
from dnnjit.ir.value import FLAG

_LONGEST_INLINE = 72  # characters
_MOST_KEPT = 16  # registers for one lookup
_NOUNS = {"add": "sum", "sub": "difference", "mul": "product", "div": "ratio", "select": "chosen", "convert": "value"}


@dataclass(frozen=True)
class _Text:
    bare: str
    depth: int  # of the scope in which it holds
    is_infix: bool = False

    def __str__(self) -> str:
        return f"({self.bare})" if self.is_infix else self.bare


class Scope:
    def __init__(self, source: Source, *owns: Var, parent: Scope | None = None) -> None:
        self.source, self.lines = source, list[str]()
        self._chain: list[Scope] = [*(parent._chain if parent else ()), self]
        self._owned = set(owns)
        self._counter: Var | None = None  # if this is the body of an unrolled loop
        self._pending: dict[Var, Index] = {}
        self._names: dict[Hashable, str] = {}
        self._declared, self._declared_below = set[str](), set[str]()
        self._values: dict[Expr, _Text] = {}
        self._held: dict[Expr, tuple[Sequence[Index], Callable[[Scope], str]]] = {}

    def __str__(self) -> str:
        return "\n".join(self.lines)

    def inner(self, *owns: Var) -> Scope:
        return Scope(self.source, *owns, parent=self)

    @contextlib.contextmanager
    def unrolled(self, *axes: Var) -> Iterator[Scope]:
        """The body of a nest of loops that the compiler unrolls, so that arrays indexed by them stay in registers."""
        if not (axes := tuple(axis for axis in axes if axis.extent != 1)):
            yield self
            return
        axis, body = axes[0], self.inner(axes[0])
        name = body._names[axis] = body.fresh(axis.name)
        body._counter = axis
        self.source.counters.add(axis)
        with body.unrolled(*axes[1:]) as innermost:
            yield innermost
        self.lines.append("#pragma unroll")
        self.nest(f"for (int {name} = 0; {name} < {axis.extent.const}; ++{name})", body.lines)

    def nest(self, head: str, lines: Sequence[str]) -> None:
        if len(lines) == 1 and len(head + lines[0]) <= 100:
            self.lines.append(f"{head} {lines[0]}")
        else:
            self.lines += [f"{head} {{", *(f"    {line}" for line in lines), "}"]

    def home(self, *indices: Index) -> Scope:
        used = frozenset[Var]().union(*(index.vars for index in indices))
        return next((scope for scope in self._chain[::-1] if not scope._owned.isdisjoint(used)), self._chain[0])

    def fresh(self, stem: str) -> str:
        """A name that neither hides another nor is hidden."""
        visible = (scope._declared for scope in self._chain)
        self._declared.add(name := fresh(stem, self.source.global_names, self._declared_below, *visible))
        for names in (self.source.local_names, *(scope._declared_below for scope in self._chain)):
            names.add(name)
        return name

    def declare(self, kind: str, stem: str, text: str) -> str:
        """A constant of this scope."""
        return text if text.isidentifier() else self._constant(kind, stem, text, self.fresh)

    def shared(self, kind: str, stem: str, text: str) -> str:
        """A constant that other functions' scopes use."""
        return self._constant(kind, stem, text, self.source.global_name)

    def _constant(self, kind: str, stem: str, text: str, name_from: Callable[[str], str]) -> str:
        if (kind, stem, text) not in self._names:
            name = self._names[kind, stem, text] = name_from(stem)
            self.lines.append(f"const {kind} {name} = {text};")
        return self._names[kind, stem, text]

    def let(self, var: Var, index: Index) -> Index:
        """Define a variable, which is declared if it is ever used."""
        self._owned.add(var)
        self._pending[var] = index
        return var.index

    def let_digits(self, digits: Axes, position: Index) -> None:
        for digit, value in unflat(digits, position):
            self.let(digit, value)

    # Indices

    def _atom(self, atom: Atom, is_first: bool) -> str:
        if not atom.vars:
            return self.source.size(atom.index)
        home = self.home(atom.index)
        if isinstance(atom, Var):
            if atom in home._pending:
                text = home.uncast(home._pending.pop(atom))
                home._names[atom] = home.declare(self.source.type_of(atom.index), atom.name, text)
            return home._names.get(atom, atom.name)
        if isinstance(atom, Lookup):
            return self.source.looked_up(self, atom) or home.declare(*home._lookup(atom))
        assert isinstance(atom, Division)
        text, kind = home._division(atom), self.source.type_of(atom.index)
        if title := self.source.titles.get(atom.index):
            return home.declare(kind, title, text)
        if self._is_plain(atom):
            return text if is_first else f"({text})"
        return text if atom.divisor.terms and not self._is_wide(atom) else f"{kind}({text})"

    def keep_lookups(self, *known: Var) -> None:
        """This scope comes before all others, and makes once each lookup that needs no other variables."""
        given = {MEMORY, *known}
        self.source.looked_up = lambda _, atom: self.shared(*self._lookup(atom)) if atom.vars <= given else None

    @contextlib.contextmanager
    def before_loop(self, *counters: Var) -> Iterator[None]:
        """This scope makes the lookups that no turn changes. hiprtc would not move them, as they may raise the flag."""
        arrays: dict[Lookup, str] = {}

        def kept(user: Scope, atom: Lookup) -> str | None:
            owned = (var for scope in user._chain if scope not in self._chain for var in scope._owned)
            axes = tuple(sorted(atom.vars.intersection(owned), key=lambda var: var.name))
            if not atom.vars.isdisjoint(counters) or extent(axes).hi > _MOST_KEPT:
                return None
            if not axes:
                return self.shared(*self._lookup(atom))
            if atom not in arrays:
                arrays[atom] = self.source.global_name(f"{atom.name}_kept")
                self.lines.append(f"{self.source.type_of(atom.index)} {arrays[atom]}{array_sizes(axes)};")
                with self.unrolled(*axes) as body:
                    place = body.subscripts(axis.index for axis in axes)
                    body.lines.append(f"{arrays[atom]}{place} = {body._lookup(atom)[2]};")
            return arrays[atom] + user.subscripts(axis.index for axis in axes)

        before, self.source.looked_up = self.source.looked_up, kept
        yield
        self.source.looked_up = before

    def _lookup(self, atom: Lookup) -> tuple[str, str, str]:
        """Its type, name and text."""
        source, kind = self.source, self.source.type_of(atom.index)
        if atom.source.role is Role.BY_VALUE:
            return kind, atom.name, f"{kind}({source.by_value(atom.source)})"
        wanted = self.guard(guard([*atom.conditions, below(atom.offset, atom.source.span)])) or "true"
        arguments = f"{source.pointer(atom.source)}, {self.index(atom.offset)}, {wanted}, {self.index(atom.count)}"
        return (
            kind,
            atom.name,
            f"look_up<{kind}, {atom.unit}{', true' * atom.from_end}>({arguments}, {source.pointer(FLAG)})",
        )

    def _is_plain(self, atom: Division) -> bool:
        """Whether a signed division is as cheap as an unsigned one."""
        return atom.vars <= self.source.counters and atom.numerator.hi < 2**20 and not atom.divisor.terms

    def _is_wide(self, atom: Division) -> bool:
        return self.source.is_wide(atom.numerator) or self.source.is_wide(atom.divisor)

    def _division(self, atom: Division) -> str:
        divisor, size, dividend = atom.divisor, self.source.size, self.uncast(atom.numerator)
        sign = "%" if atom.is_remainder else "/"
        if self._is_wide(atom):
            return f"u64({dividend}) {sign} {size(divisor) if divisor.terms else divisor.const}"
        if not divisor.terms:
            is_sum = len(atom.numerator.terms) > 1 or atom.numerator.const
            dividend = f"({dividend})" if is_sum and not dividend.isidentifier() else dividend
            return f"{dividend} {sign} {divisor.const}{'' if self._is_plain(atom) else 'u'}"
        reciprocal = f"{size(divisor, 'magic')}, {size(divisor, 'shift')}"
        return (
            f"modulo({dividend}, {size(divisor)}, {reciprocal})" if sign == "%" else f"divide({dividend}, {reciprocal})"
        )

    def uncast(self, index: Index) -> str:
        """For a place where it makes no difference if the text is unsigned."""
        atom = next(index.atoms(), None)
        is_bare = isinstance(atom, Division) and atom.vars and index == atom.index and index not in self.source.titles
        return self._division(atom) if is_bare and isinstance(atom, Division) else self.index(index)

    def index(self, index: Index, is_wide: bool = False) -> str:
        is_wide, text = is_wide or self.source.is_wide(index), ""
        if not index.vars and len(index.terms) > 1:  # the host adds these up
            return _plus(self.source.size(index - index.const), index.const)
        for atoms, coefficient in sorted(index.terms.items(), key=lambda term: -term[1]):
            factors = [self._atom(atom, at == 0) for at, atom in enumerate(atoms)]
            factors += [str(abs(coefficient))] * (abs(coefficient) != 1)
            if is_wide and not self.source.is_wide(atoms[0].index):
                factors[0] = f"i64({factors[0]})"
            text += f" {'-' if coefficient < 0 else '+'} {' * '.join(factors)}"
        if not text:
            return str(index.const)
        text = _plus(text[3:] if text[1] == "+" else f"-{text[3:]}", index.const)
        title = None if is_wide else self.source.titles.get(index)
        return self.home(index).declare("int", title, text) if title else text

    def title(self, binding: Binding, position: str) -> None:
        """Call a binding's position and the coordinates that it gives by their names."""
        for axis in binding.axes:
            coordinate = binding.apply(axis.index)
            divisions = [a for atoms in coordinate.terms for a in atoms if isinstance(a, Division) and a.vars]
            if len(divisions := [each for each in divisions if not self._is_plain(each)]) == 1:
                stem = "coordinate" if axis.name[-1].isdigit() else axis.name
                self.source.titles[divisions[0].index] = stem if divisions[0].index == coordinate else f"{stem}_vector"
        self.source.titles.setdefault(binding.position, position)

    def named(self, index: Index, stem: str) -> str:
        if not index.terms:
            return str(index.const)
        return self.home(index).declare(self.source.type_of(index), stem, self.index(index))

    def offset(self, index: Index, stem: str) -> str:
        """With what unrolling makes constant apart, so that neighbouring accesses share the rest."""
        counters = {scope._counter for scope in self._chain}
        base = index.part(lambda used: not used or not used <= counters)
        if not base.terms or self.source.is_wide(index) != self.source.is_wide(base):
            return self.index(index)
        name, rest = self.named(base, stem), self.index(index - base)
        return name if index == base else f"{name} + {rest}".replace("+ -", "- ")

    def subscripts(self, indices: Iterable[Index]) -> str:
        return "".join(f"[{self.index(index)}]" for index in indices)

    def guard(self, conditions: Guard) -> str:
        # Masks on run-time sizes are tested at every step. With counters beside the limit, they share a lane's sum.
        is_dynamic = any(isinstance(atom, Size) for condition in conditions for atom in condition.atoms())
        counters = {scope._counter for scope in self._chain if is_dynamic}
        return " && ".join(sorted(self._condition(condition, counters) for condition in conditions))

    def inside(self, conditions: Guard) -> str:
        """A guard, by a name if it is long."""
        text = self.guard(conditions)
        return self.home(*conditions).declare("bool", "is_inside", text) if len(conditions) > 1 else text

    def _condition(self, condition: Index, counters: set[Var | None]) -> str:
        varying = condition.part(lambda used: not used <= counters)
        if not varying.terms:
            return f"{self.index(condition)} >= 0"
        if max(varying.terms.values()) < 0:
            return f"{self.index(-varying)} < {self.index(condition - varying + 1)}"
        return f"{self.index(varying)} >= {self.index(varying - condition)}"

    # Expressions

    def hold(self, expr: Expr, array: str, indices: Sequence[Index] = (), field: str = "") -> None:
        """Say that an expression is an element of an array."""
        self.hold_as(expr, indices, lambda scope: array + scope.subscripts(indices) + field)

    def hold_as(self, expr: Expr, indices: Sequence[Index], spell: Callable[[Scope], str]) -> None:
        """Say how to write an expression, in the scope that knows the variables of `indices`."""
        self._held[expr] = indices, spell

    def _known(self, expr: Expr) -> _Text | None:
        for scope in self._chain:
            if expr in scope._values:
                return scope._values[expr]
            if expr in scope._held:
                indices, spell = scope._held[expr]
                depth = max(len(scope._chain), len(self.home(*indices)._chain)) - 1
                return _Text(spell(self._chain[depth]), depth)
        return None

    def _is_at_hand(self, expr: Expr) -> bool:
        return any(expr in scope._values or expr in scope._held for scope in self._chain)

    def values(self, roots: Sequence[Expr]) -> list[str]:
        """Compute expressions, with all their loads first."""
        roots = self.load(roots)
        needed = [expr for expr in scalar.walk(roots) if not self._is_at_hand(expr)]
        uses = collections.Counter([*(arg for expr in needed for arg in expr.args), *roots])
        for expr in needed:
            self._compute(expr, uses[expr] == 1)
        return [known.bare for known in map(self._known, roots) if known]

    def vector(self, expr: Expr, axes: Axes) -> str:
        """Its values at the points of `axes`, whose loads are at hand."""
        count = extent(axes).const
        if isinstance(expr, scalar.Op) and expr.name == "as_fnuz" and count % 4 == 0:
            return f"each_as_fnuz({self.vector(expr.args[0], axes)})"
        values = self.fresh("values")
        self.lines.append(f"{expr.dtype.gpu} {values}[{count}];")
        with self.unrolled(*axes) as body:
            (text,) = body.values([expr])
            body.lines.append(f"{values}[{body.index(flat(axes))}] = {text};")
        return spelling.packed(expr.dtype, [f"{values}[{at}]" for at in range(count)])

    def _compute(self, expr: Expr, may_inline: bool) -> None:
        args = [found for found in map(self._known, expr.args) if found]
        depth, is_infix, stem = max((arg.depth for arg in args), default=0), False, "position"
        if isinstance(expr, scalar.Const | scalar.Argument):
            text = spelling.constant(expr) if isinstance(expr, scalar.Const) else self.source.by_value(expr.value)
            self._chain[0]._values[expr] = _Text(text, 0)
            return
        if isinstance(expr, scalar.Table):
            self._chain[0]._values[expr] = _Text(self.source.pointer(expr.value), 0)
            return
        if isinstance(expr, scalar.IndexValue):
            text, depth = (
                f"{expr.dtype.gpu}({self.index(expr.index)})",
                len(self.home(expr.index)._chain) - 1,
            )
        elif isinstance(expr, scalar.Where):
            text, is_infix, stem = f"{self.guard(expr.guard)} ? {args[0]} : {args[1]}", True, "masked"
            if expr.dtype is scalar.BOOLEAN and args[1].bare == "false":
                text, stem = f"{self.guard(expr.guard)} && {args[0]}".removesuffix(" && true"), "is_kept"
            depth = max(depth, len(self.home(*expr.guard)._chain) - 1)
        else:
            assert isinstance(expr, scalar.Op), expr
            text = spelling.operation(expr, [arg.bare if expr.name == "convert" else str(arg) for arg in args])
            is_infix, stem = spelling.is_infix(expr), _NOUNS.get(expr.name, f"{expr.name}_result")
            stem = "condition" if expr.dtype is scalar.BOOLEAN else stem
        home = self._chain[depth]
        if not (may_inline and len(text) <= _LONGEST_INLINE and (home is self or stem == "value")):
            text, is_infix = home.declare(expr.dtype.gpu, stem, text), False
        home._values[expr] = _Text(text, depth, is_infix)

    # Memory

    def address(self, chunk: Chunk) -> str:
        pointer = self.source.pointer(chunk.value)
        is_unbounded = isinstance(chunk.value, Partials) and chunk.value.span.value is None
        offset = self.index(chunk.offset, True) if is_unbounded else self.offset(chunk.offset, f"{pointer}_offset")
        # Adding to the pointer in turn keeps the constant in the instruction, but no sum may leave the tensor.
        is_rising = chunk.offset.const >= 0 and all(c > 0 for c in chunk.offset.terms.values())
        return f"{pointer} + ({offset})" if " " in offset and not is_rising else f"{pointer} + {offset}"

    def masked_load(self, kind: str, chunk: Chunk) -> str:
        return f"load<{kind}>({self.address(chunk)}{', ' + self.inside(chunk.guard) if chunk.guard else ''})"

    def load(self, exprs: Sequence[Expr], axes: Axes = ()) -> list[Expr]:
        """Load what expressions need at every point of `axes`. Gives them as they should be computed there."""
        for gather in gathers([load for load in scalar.loads(exprs) if not self._is_at_hand(load)], axes):
            self.home(*scalar.indices(gather.loads))._gather(gather)
        return settled(exprs, axes) if axes else list(exprs)

    def _gather(self, gather: Gather) -> None:
        arrays, storage = {}, gather.value.storage
        stem = f"{self.source.pointer(gather.value)}_values"
        for width, chunks in gather.by_width.items():
            kind = spelling.vector(storage, width)
            if sizes := array_sizes(gather.looped, len(chunks)):
                arrays[width] = self.fresh(stem)
                self.lines.append(f"{kind} {arrays[width]}{sizes};")
            else:
                arrays[width] = self.declare("auto", stem, self.masked_load(kind, chunks[0]))
        registers = Registers(gather, gather.looped, arrays, lambda text, width, at: f"{text}[{at}]")
        with self.unrolled(*gather.looped) as body:
            for chunk in gather.chunks:
                if gather.looped or len(gather.by_width[chunk.width]) > 1:
                    text = body.masked_load(spelling.vector(storage, chunk.width), chunk)
                    body.lines.append(f"{registers.of_chunk(body, chunk)} = {text};")
        registers.stand_for_loads(self)

    def store(self, stores: Sequence[Store], axes: Axes = ()) -> None:
        """At every point of `axes`. All loads come first, since an output may replace an input."""
        stores = [store for store in stores if store.guard != NEVER]
        exprs, places = self.load([store.expr for store in stores], axes), [access.place(store) for store in stores]
        spanned = {axis for place in places for axis in access.spanned([place], axes, may_skip=False)}
        inner = tuple(axis for axis in axes if axis in spanned)
        with self.unrolled(*access.without(axes, inner)) as body:
            texts = body._results(stores, exprs, inner) if inner else [[text] for text in body.values(exprs)]
            data = {
                place: each[at]
                for at, unrolled in enumerate(access.unroll(places, inner))
                for place, each in zip(unrolled, texts)
                if isinstance(place, Load)
            }
            for chunk in access.coalesce(data, may_skip=False):
                packed = spelling.packed(chunk.value.storage, [data[member] for _, member in chunk.members])
                condition = f"if ({body.inside(chunk.guard)}) " if chunk.guard else ""
                body.lines.append(f"{condition}store({body.address(chunk)}, {packed});")

    def _results(self, stores: Sequence[Store], exprs: Sequence[Expr], axes: Axes) -> list[list[str]]:
        """Compute into arrays, and give their elements."""
        count = extent(axes).const
        arrays = [self.fresh(f"{self.source.pointer(store.value)}_values") for store in stores]
        self.lines += [f"{s.value.storage.gpu} {name}[{count}];" for s, name in zip(stores, arrays)]
        with self.unrolled(*axes) as body:
            texts, at = body.values(exprs), body.index(flat(axes))
            body.lines += [f"{array}[{at}] = {text};" for array, text in zip(arrays, texts)]
        return [[f"{array}[{at}]" for at in range(count)] for array in arrays]


@dataclass(frozen=True)
class Registers:
    """The arrays, one for each width, that hold a gather's chunks. `axes` index them, and then a slot."""

    gather: Gather
    axes: Axes
    arrays: dict[int, str]
    element: Callable[[str, int, str], str]  # from a chunk's text, its width and a position in it

    def _of_slot(self, scope: Scope, width: int, slot: Index) -> str:
        slots = [slot] * (len(self.gather.by_width[width]) > 1)
        return self.arrays[width] + scope.subscripts([*(axis.index for axis in self.axes), *slots])

    def of_chunk(self, scope: Scope, chunk: Chunk) -> str:
        return self._of_slot(scope, chunk.width, Index.of(self.gather.by_width[chunk.width].index(chunk)))

    def _of_place(self, scope: Scope, place: Place | None) -> str:
        if not place:
            return "0"
        text = self._of_slot(scope, place.width, place.slot)
        return self.element(text, place.width, scope.index(place.at)) if place.width > 1 else text

    def _of_load(self, scope: Scope, load: Load) -> str:
        places, index, conditions = self.gather.locate(load)
        text = self._of_place(scope, places[0]) if index is None else self._of_table(scope, load, places, index)
        return f"({scope.guard(conditions)} ? {text} : {load.dtype.gpu}(0))" if conditions else text

    def _of_table(self, scope: Scope, load: Load, places: Sequence[Place | None], index: Index) -> str:
        outside = {axis: Index.of(0) for axis in self.gather.inner}
        home = scope.home(*(each.substitute(outside) for each in scalar.indices(self.gather.loads)))
        if load not in home._names:
            elements = ", ".join(self._of_place(home, place) for place in places)
            home._names[load] = home.fresh(f"{scope.source.pointer(load.value)}_window")
            home.lines.append(f"const {load.dtype.gpu} {home._names[load]}[] = {{{elements}}};")
        return home._names[load] + scope.subscripts([index])

    def stand_for_loads(self, scope: Scope) -> None:
        for load in self.gather.loads:
            scope.hold_as(load, scalar.indices(self.gather.loads), functools.partial(self._of_load, load=load))


def array_sizes(axes: Axes, slots: int = 1) -> str:
    return "".join(f"[{size}]" for size in (*(axis.extent.const for axis in axes), slots) if size > 1)


def _plus(text: str, number: int) -> str:
    return f"{text} {'-' if number < 0 else '+'} {abs(number)}" if number else text
