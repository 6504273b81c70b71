"""Moving an operand's tile from memory to LDS.

`fetch` starts the loads, into registers. `stage` runs the prologue on them and writes LDS. The matrix work of the tile
before sits between the two.
"""

from __future__ import annotations

import itertools
import textwrap
from collections.abc import Sequence

from dnnjit.backends.gpu import access, spelling
from dnnjit.backends.gpu.access import Chunk
from dnnjit.backends.gpu.instructions import CELL
from dnnjit.backends.gpu.lds import Layout
from dnnjit.backends.gpu.scope import Scope, elements
from dnnjit.ir import scalar
from dnnjit.ir.anchors import Axes, extent
from dnnjit.ir.binding import Binding, bind
from dnnjit.ir.index import ZERO, Guard, Index, Var
from dnnjit.ir.scalar import Expr

_REACH = 2**31 - 2**12  # of a buffer descriptor, in bytes; the top bit of an offset marks it as invalid


class StepScope(Scope):
    """The body of a function of the step. Conditions on a few of its digits, such as taps, cost one bit test."""

    def __init__(self, setup: Scope, step: Var, digits: Axes) -> None:
        super().__init__(setup.signature, setup, [step])
        self.let_digits(digits, step.index)
        self.setup, self._digits = setup, digits

    def _digits_of(self, conditions: Sequence[Index]) -> Axes:
        return tuple(digit for digit in self._digits if any(digit in condition.vars for condition in conditions))

    def sort_out(self, conditions: Guard) -> tuple[Guard, str, Guard]:
        """Those that hold for all steps or none; a number whose lowest bit is set if others fail; and the rest."""
        fixed = tuple(condition for condition in conditions if not self._digits_of([condition]))
        masked: Guard = ()
        for condition in conditions:
            if condition not in fixed and extent(self._digits_of([*masked, condition])).hi <= 32:
                masked += (condition,)
        rest = tuple(condition for condition in conditions if condition not in fixed + masked)
        return fixed, self._mask(masked) if masked else "", rest

    def _mask(self, conditions: Guard) -> str:
        digits, setup = self._digits_of(conditions), self.setup
        bit = sum((digit.index * extent(digits[at + 1 :]) for at, digit in enumerate(digits)), ZERO)
        if conditions not in setup._names:
            body = setup.inner(*digits)
            inside = body.guard(conditions)
            name = setup._names[conditions] = self.signature.fresh("padding")
            body.lines.append(f"{name} |= u32(!{inside}) << {body.named(bit)};")
            setup.lines.append(f"u32 {name} = 0;")
            for digit in digits:
                setup.lines += [
                    "#pragma unroll",
                    f"for (int {digit.name} = 0; {digit.name} < {digit.extent}; ++{digit.name})",
                ]
            setup.lines[-1] += " {"
            setup.lines += [textwrap.indent(str(body), "    "), "}"]
        return f"{setup._names[conditions]} >> {self.named(bit)}"

    def guard(self, conditions: Guard) -> str:
        fixed, mask, rest = self.sort_out(conditions)
        if not mask:
            return super().guard(conditions)
        tests = [Scope.guard(self, part) for part in (fixed, rest) if part]
        return self.declare("bool", "inside", " && ".join([f"!({mask} & 1)", *tests]))

    def _uniform(self, chunk: Chunk) -> Index:
        return chunk.offset.part(lambda used: used <= set(self._digits)) + chunk.offset.const

    def _for_buffer(self, chunk: Chunk, neighbours: Sequence[Chunk]) -> tuple[int, Index] | None:
        """Where a descriptor starts, and the part of the offset that a scalar register takes; None for no descriptor.

        Neither that part nor the lane's own may be negative, or wrap.
        """
        target, itemsize, nbytes = self.signature.target, chunk.value.dtype.itemsize, chunk.value.nbytes
        is_in_reach = nbytes.hi < _REACH if nbytes.value else itemsize <= 4 and not self.signature.choice.is_wide
        if not (target.buffer_flags and target.has_buffer_builtins and is_in_reach):
            return None
        uniform = self._uniform(chunk)
        start = min(0, *(self._uniform(other).lo for other in neighbours if other.value is chunk.value))
        own = chunk.offset - uniform
        if own.lo >= 0 and (own.hi + uniform.hi - start) * itemsize < _REACH:
            return int(start), uniform
        # Otherwise a lane takes the whole offset of a load that has the same guard, and so is in range with this one.
        guarded = self._digits_of(chunk.guard)
        at_start = {digit: ZERO for digit in self._digits if digit not in guarded}
        alike = (other for other in neighbours if (other.value, other.guard) == (chunk.value, chunk.guard))
        for own in (*(other.offset.substitute(at_start) for other in alike), chunk.offset):
            uniform = chunk.offset - own
            # With no guard the compiler moves the constant into the instruction, whatever the sign of the rest.
            if uniform.lo >= 0 and uniform.vars <= set(self._digits) and (chunk.guard or own.lo >= own.const):
                return 0, uniform
        return None

    def fetch(self, chunk: Chunk, neighbours: Sequence[Chunk]) -> str:
        """A load that gives zero where its guard fails. It shares a descriptor with its neighbours."""
        words, itemsize = spelling.WORDS[chunk.nbytes], chunk.value.dtype.itemsize
        if not (parts := self._for_buffer(chunk, neighbours)):
            return f"load<{words}>({self.address(chunk)}{', ' + self.guard(chunk.guard) if chunk.guard else ''})"

        self.signature.helpers.add("buffer")
        start, uniform = parts
        pointer = self.signature.pointer(chunk.value) + (f" - {-start}" if start else "")
        buffer, own = self.setup.declare("Buffer", "buffer", f"describe({pointer})"), chunk.offset - uniform
        fixed, mask, rest = self.sort_out(chunk.guard)
        home = self.home(own)
        offset = home.declare("u32", "offset", f"u32({self.index(own)}) * {itemsize}")
        if fixed:
            offset = home.declare("u32", "offset", f"{home.guard(fixed)} ? {offset} : nowhere")
        if mask:
            offset = self.declare("u32", "offset", f"{offset} | {mask} << 31")
        if rest:
            offset = self.declare("u32", "offset", f"{Scope.guard(self, rest)} ? {offset} : nowhere")
        return f"buffer_load<{words}>({buffer}, {offset}, {self.offset((uniform - start) * itemsize)})"


class Loader:
    def __init__(self, layout: Layout, operand: Expr, rows: Binding, depth: Axes, phase: Var, thread: Index) -> None:
        """`rows` binds the first row of the tile, and `depth` are the axes of its K."""
        self.layout, self.name = layout, "ab"[layout.operand]
        tiling, itemsize = layout.tiling, operand.dtype.itemsize
        unit, down, along = Var("unit", layout.units), Var("down", layout.patch[0]), Var("along", layout.patch[1])
        row, k = layout.staged(unit.index * layout.threads + thread)
        bindings = [
            Binding(rows.axes, rows.position + row + down.index, rows.exact),
            Binding(depth, k + along.index, True),
        ]
        address = (row + down.index) * tiling.row_bytes + k * itemsize
        addresses = [address.substitute(point) for point in access.points((unit, down))]
        self.address = addresses[0]
        self._distances = [(each - self.address).const for each in addresses]
        # By phase and write, the elements.
        self._writes = [
            [[x for (x,) in access.unroll(write, (along,))] for write in access.unroll(each, (unit, down))]
            for each in access.unroll(bind([operand], bindings), (phase,))
        ]
        self._chunks = access.coalesce(scalar.loads(x for writes in self._writes for write in writes for x in write))
        self._whole = {tuple(member for _, member in c.members): c for c in self._chunks if len(c.members) == c.width}
        copies = [self._whole.get(tuple(write)) for write in self._writes[0]]  # type: ignore[arg-type]
        self._copies = [chunk for chunk in copies if chunk and chunk.nbytes == CELL]
        self.is_copied = tiling.stages > 1 and len(self._copies) == len(copies)
        self._registers = {} if self.is_copied else {c: f"{self.name}_next{at}" for at, c in enumerate(self._chunks)}

    @property
    def registers(self) -> list[str]:
        """Declarations."""
        by_size = itertools.groupby(self._registers.items(), lambda pair: pair[0].nbytes)
        return [f"{spelling.WORDS[size]} {', '.join(name for _, name in pairs)};" for size, pairs in by_size]

    def _needed(self, phases: slice) -> list[Chunk]:
        loads = set(scalar.loads(x for writes in self._writes[phases] for write in writes for x in write))
        return [chunk for chunk in self._registers if any(member in loads for _, member in chunk.members)]

    def _place(self, distance: int) -> str:
        return f"tiles + {self.name}_place({self.name}_write, {distance})"

    @property
    def _if_active(self) -> str:
        return f"if (thread < {self.layout.patches}) " if self.layout.patches < self.layout.threads else ""

    def copy(self, scope: StepScope) -> None:
        for distance, chunk in zip(self._distances, self._copies if self.is_copied else ()):
            inside = scope.guard(chunk.guard) if chunk.guard else "true"
            offset = (
                f"({inside} ? {scope.offset(chunk.offset)} : 0)" if chunk.guard else f"({scope.offset(chunk.offset)})"
            )
            source = f"{scope.signature.pointer(chunk.value)} + {offset}"
            scope.lines.append(f"{self._if_active}copy_async({self._place(distance)}, {source}, {inside} ? 16 : 0);")

    def fetch(self, scope: StepScope, phase: int) -> None:
        """What no earlier phase of the step has needed."""
        earlier = self._needed(slice(phase))
        for chunk in self._needed(slice(phase, phase + 1)):
            if chunk not in earlier:
                scope.lines.append(f"{self._registers[chunk]} = {scope.fetch(chunk, self._chunks)};")

    def stage(self, scope: StepScope, phase: int) -> None:
        if self.is_copied:
            return
        for distance, write in zip(self._distances, self._writes[phase]):
            if whole := self._whole.get(tuple(write)):  # type: ignore[arg-type]
                data = self._registers[whole]
            else:
                loads = set(scalar.loads(write))
                for chunk, register in self._registers.items():
                    if any(member in loads for _, member in chunk.members):
                        kind = spelling.vector(chunk.value.storage, chunk.width)
                        scope.know(elements(chunk, scope.declare(kind, "x", f"bit_cast<{kind}>({register})")))
                data = spelling.packed(write[0].dtype, scope.values(write))
            scope.lines.append(f"{self._if_active}store({self._place(distance)}, {data});")
