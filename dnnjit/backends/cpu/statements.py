"""Scalar expressions as C++ statements on vectors, each placed in the outermost loop that can compute it."""

from __future__ import annotations

import collections
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence

from dnnjit._dtypes import DataType
from dnnjit.backends.cpu.source import Source
from dnnjit.ir import scalar
from dnnjit.ir.anchors import Store
from dnnjit.ir.index import NEVER, ZERO, Atom, Guard, Index, Size, Subscript, Var, guard, subscripts
from dnnjit.ir.primitives import PRIMITIVES, spell
from dnnjit.ir.scalar import Expr
from dnnjit.ir.value import FLAG, Value


def _literal(const: scalar.Const) -> str:
    number = const.number
    if const.dtype.is_narrow_float or const.dtype is DataType.BOOLEAN:
        return str(-int(number))
    if not const.dtype.is_float:
        return f"{number + 1} - 1" if number == -(2**63) else str(number)
    if math.isfinite(number):
        return f"{number:.9}f" if const.dtype is DataType.FLOAT else repr(number)
    return '__builtin_nan("")' if math.isnan(number) else "-" * (number < 0) + "__builtin_inf()"


def _depth(indices: Iterable[Index]) -> int:
    return max((var.depth for index in indices for var in index.vars), default=0)


class Statements:
    """`lines[depth]` belong in the loop of that depth. `live` names the mask of the lanes that hold a point."""

    def __init__(self, source: Source, lane: Var, tiles: Mapping[Value, str]) -> None:
        self._source, self._lane, self._tiles = source, lane, tiles
        self._known: dict[object, tuple[str, int]] = {}
        self._numbers = itertools.count()
        self._stored: set[Value] = set()
        self._innermost = 0
        self.live = ""
        self.lines: dict[int, list[str]] = collections.defaultdict(list)

    def write(self, stores: Sequence[Store], depth: int) -> None:
        """Every load comes before every store, so an output may be the very array of an input."""
        stores = [store for store in stores if store.guard != NEVER]
        self._stored, self._innermost = {store.value for store in stores}, depth
        self.compute([store.expr for store in stores])
        self.lines[depth] += [self._store(store) for store in stores]

    def compute(self, exprs: Sequence[Expr]) -> list[str]:
        """Gives their names. They advance side by side, so that a load which they share soon frees its register."""
        for expr in itertools.chain(*itertools.zip_longest(*(scalar.walk([root]) for root in exprs))):
            if isinstance(expr, scalar.Table):
                self._known[expr] = self._source.name(expr.value), 0
            elif expr is not None and expr not in self._known:
                text, own = self._text(expr)
                inner = max([own, *(self._known[arg][1] for arg in expr.args)])
                self._define(expr, f"Vec<{expr.dtype.cpu}>", "v", text, inner)
        return [self._known[expr][0] for expr in exprs]

    def hold(self, expr: Expr, name: str, depth: int) -> None:
        """Say that a variable of that loop has an expression's value."""
        self._known[expr] = name, depth

    def index(self, index: Index) -> str:
        return self._source.index(index, self._looked_up([index]))

    def _looked_up(self, indices: Iterable[Index]) -> dict[Atom, str]:
        """The compiler would not move a lookup out of a loop, since it may store the flag."""
        return {atom: self._subscript(atom) for atom in subscripts(indices)}

    def _subscript(self, atom: Subscript) -> str:
        by_lane = self._lane in atom.vars
        if atom not in self._known:
            text = self._for_all_lanes(atom) if by_lane else self._source.lookup(atom, self._looked_up(atom.parts))
            name = self._define(atom, "auto", "at", text, _depth([atom.index]))
            if by_lane:
                self._known[atom.is_valid] = f"{name}.valid", _depth([atom.index])
        return self._known[atom][0] + ".of[lane]" * by_lane

    def _for_all_lanes(self, atom: Subscript) -> str:
        self._source.headers.add("lookups.h")
        table, flag = map(self._source.name, (atom.source, FLAG))
        wanted, count = self._mask(guard(atom.conditions)) or "ALL", self.index(atom.count)
        offset = f"[&](i64 lane) {{ return {self.index(atom.offset)}; }}"
        return f"look_up_lanes<{str(atom.from_end).lower()}>({table}, {offset}, {wanted}, {count}, {flag})"

    def leave(self, depth: int) -> list[str]:
        """Take the lines of a loop that has ended."""
        self._known = {key: known for key, known in self._known.items() if known[1] < depth}
        return self.lines.pop(depth, [])

    def _define(self, key: object, c_type: str, prefix: str, text: str, depth: int) -> str:
        if key not in self._known:
            self._known[key] = (f"{prefix}{next(self._numbers)}", depth)
            self.lines[depth].append(f"const {c_type} {self._known[key][0]} = {text};")
        return self._known[key][0]

    def _pointer(self, value: Value) -> str:
        return self._tiles.get(value) or self._source.name(value)

    def _at_first_lane(self, index: Index) -> str:
        """Empty if the other lanes do not follow from it."""
        return "" if index.stride(self._lane) is None else self.index(index.substitute({self._lane: ZERO}))

    def _mask(self, conditions: Guard, live: str = "") -> str:
        masks = [live] if live else []
        self._looked_up(conditions)  # which knows the lanes whose subscripts are valid
        for condition in conditions:
            step, start = condition.stride(self._lane), self._at_first_lane(condition)
            if step == 0:
                text = f"only_if({start} >= 0)"
            elif step is None or step.value is None:
                text = f"lanes_where([&](i64 lane) {{ return {self.index(condition)} >= 0; }})"
            elif step.const > 0:
                text = f"ALL & ~first(({step.const - 1} - {start}) / {step.const})"
            else:
                text = f"first(({start} + {-step.const}) / {-step.const})"
            masks.append(self._define(condition, "Mask", "m", text, _depth([condition])))
        return " & ".join(masks)

    def _load(self, load: scalar.Load) -> str:
        pointer, step = self._pointer(load.value), load.offset.stride(self._lane)
        c_type, start = load.dtype.cpu, self._at_first_lane(load.offset)
        varies = step != 0 or any(self._lane in condition.vars for condition in load.guard)
        mask = self._mask(load.guard, self.live if varies else "")
        if step == 0:
            if not mask:
                return f"splat({pointer}[{start}])"
            return f"select(truth({mask}), splat<{c_type}>({mask} ? {pointer}[{start}] : 0), Vec<{c_type}>{{}})"
        if step == 1:
            return f"load({pointer} + {start}, {mask})" if mask else f"load({pointer} + {start})"
        if repeats := self._repeats(load):
            start = self.index(load.offset.substitute({self._lane: ZERO}))
            return f"load_repeated<{repeats}>({pointer} + {start}{', ' + mask if mask else ''})"
        mask = mask or "ALL"
        if step == 2:
            return f"load_even({pointer} + {start}, {mask})"
        if step is not None:
            return f"gather({pointer} + {start}, {self.index(step)}, {mask})"
        if any(self._lane in atom.vars for atom in subscripts([load.offset])):
            return f"pick({pointer}, {mask}, [&](i64 lane) {{ return {self.index(load.offset)}; }})"
        element = f"({mask}) >> lane & 1 ? {pointer}[{self.index(load.offset)}] : 0"
        return f"by_lane<{c_type}>([&](i64 lane) {{ return {element}; }})"

    def _repeats(self, load: scalar.Load) -> int:
        """How many neighbouring lanes share each of some neighbouring elements, if they do."""
        own, counts = load.offset - load.offset.substitute({self._lane: ZERO}), (2, 4, 8)
        return next((x for x in counts if x < self._source.lanes and own == self._lane.index // x), 0)

    def _store(self, store: Store) -> str:
        pointer, step, value = self._pointer(store.value), store.offset.stride(self._lane), self._known[store.expr][0]
        mask, start = self._mask(store.guard, self.live), self._at_first_lane(store.offset)
        adds = store.value in self._source.summed
        if adds and step is not None:
            value += f" + {self._load(scalar.Load(store.expr.dtype, (), store.value, store.offset, store.guard))}"
        if step == 1:
            return f"store({pointer} + {start}, {value}{', ' + mask if mask else ''});"
        if step is not None:
            return f"scatter({pointer} + {start}, {self.index(step)}, {value}, {mask or 'ALL'});"
        element = f"{pointer}[{self.index(store.offset)}] {'+' * adds}= {value}[lane];"
        return f"for (i64 lane = 0; lane < L; ++lane) if (({mask or 'ALL'}) >> lane & 1) {element}"

    def _index_value(self, index: Index, c_type: str) -> str:
        step = index.stride(self._lane)
        if step is None and index.vars == {self._lane} and not any(isinstance(x, Size) for x in index.atoms()):
            each = (index.substitute({self._lane: Index.of(lane)}) for lane in range(self._source.lanes))
            return f"Vec<{c_type}>{{{', '.join(map(self.index, each))}}}"
        if step is None:
            return f"by_lane<{c_type}>([&](i64 lane) {{ return {self.index(index)}; }})"
        start = f"splat<{c_type}>({self._at_first_lane(index)})"
        return start if step == 0 else f"{start} + convert<{c_type}, i32>(LANES) * {c_type}({self.index(step)})"

    def _text(self, expr: Expr) -> tuple[str, int]:
        """C++ for one node, and the depth that its own indices need."""
        c_type, args = expr.dtype.cpu, [self._known[arg][0] for arg in expr.args]
        if isinstance(expr, scalar.Const):
            return f"splat<{c_type}>({_literal(expr)})", 0
        if isinstance(expr, scalar.Argument):
            return f"splat({self._source.name(expr.value)})", 0
        if isinstance(expr, scalar.IndexValue):
            return self._index_value(expr.index, c_type), _depth([expr.index])
        if isinstance(expr, scalar.Where):
            return f"select(truth({self._mask(expr.guard)}), {args[0]}, {args[1]})", _depth(expr.guard)
        if isinstance(expr, scalar.Load):
            changes = expr.value in self._stored
            return self._load(expr), self._innermost if changes else _depth([expr.offset, *expr.guard])
        assert isinstance(expr, scalar.Op)
        return self._operation(expr.name, expr.dtype, expr.args[-1].dtype, args), 0

    def _operation(self, name: str, dtype: DataType, operand: DataType, args: Sequence[str]) -> str:
        if name.startswith("spread"):  # this back end's own, from sweeps.py
            return f"{name}({args[0]})"
        if name == "convert" and (dtype.is_narrow_float or operand.is_narrow_float):
            self._source.converts(dtype if dtype.is_narrow_float else operand)
            return f"to_{dtype.value}({args[0]})" if dtype.is_narrow_float else f"from_{operand.value}({args[0]})"
        primitive = PRIMITIVES[name]
        if primitive.by_lane and dtype.is_float and not (dtype is DataType.FLOAT and primitive.cpu_header):
            return spell(primitive.by_lane, args, operand, dtype.cpu, operand.cpu)
        if primitive.cpu_header:
            self._source.headers.add(primitive.cpu_header)
        if primitive.result is DataType.BOOLEAN and operand.bits == 64:
            test = spell(primitive.cpu, "ab", operand, dtype.cpu, operand.cpu)
            return f"by_halves<{operand.cpu}>({', '.join(args)}, [](auto a, auto b) {{ return {test}; }})"
        text = spell(primitive.cpu, args, operand, dtype.cpu, operand.cpu)
        is_other_width = primitive.result is DataType.BOOLEAN and operand.bits != 32
        return f"__builtin_convertvector({text}, Ints)" if is_other_width else text
