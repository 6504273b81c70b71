"""Copying an operand's tile from memory to LDS, through whatever expression reads it.

`fetch` starts the loads, into registers. `write` runs the prologue on them and fills LDS. The matrix work of the tile
before sits between the two. Where the hardware can do both by itself, `copy` asks it to.
"""

from __future__ import annotations

from dataclasses import dataclass

from dnnjit.backends.gpu import access, spelling
from dnnjit.backends.gpu.access import Chunk
from dnnjit.backends.gpu.gather import Gather, gathers, settled
from dnnjit.backends.gpu.instructions import PACKET
from dnnjit.backends.gpu.scope import Registers, Scope, array_sizes
from dnnjit.backends.gpu.tiles import LdsTile
from dnnjit.ir import scalar
from dnnjit.ir.anchors import Axes, extent
from dnnjit.ir.binding import Binding, bind, flat
from dnnjit.ir.index import ZERO, Guard, Index, Var
from dnnjit.ir.scalar import Expr

BUFFER_REACH = 2**31 - 2**12  # of a buffer descriptor, in bytes; the top bit of an offset marks it as invalid


@dataclass(frozen=True)
class Steps:
    """What tells one tile of a pipeline from the next."""

    step: Var
    digits: Axes  # of the step
    phase: Var  # tiles within a step, which share their loads
    depth: Axes  # of a tile's K
    keeps_masks: bool = True  # as bits, where the digits that a mask depends on have few values
    may_be_whole: bool = False  # `fetch` can be told that every condition on the step holds
    by_patch: bool = False  # a call copies just one of the thread's patches


class TileCopy:
    """`setup` comes before the pipeline. The other scopes are the bodies of functions of the step."""

    def __init__(
        self, tile: LdsTile, operand: Expr, rows: Binding, steps: Steps, thread: Var, setup: Scope, may_copy: bool
    ) -> None:
        """`rows` binds the tile's first row. With `may_copy`, the pipeline waits for asynchronous copies."""
        self.tile, self.steps, self._setup, self._source = tile, steps, setup, setup.source
        self.name, self.is_partial = tile.name, tile.patches < tile.threads  # if so, some threads write nothing
        self._unless_whole = "(is_whole || (%s))" if steps.may_be_whole else "%s"
        self._masks: dict[Guard, str] = {}
        patch, patch_row = Var("patch", max(1, tile.patches // tile.threads)), Var("patch_row", tile.patch[0])
        self._given = (patch,) * steps.by_patch  # to each function, besides the step
        self.calls = extent(self._given).const
        self._writes, self._k = access.without((patch, patch_row), self._given), Var("patch_k", tile.patch[1])
        self._axes = (steps.phase, patch, patch_row, self._k)
        self._source.counters.update(self._axes)
        row, k = tile.corner(patch.index * tile.threads + thread.index)
        rows = Binding(rows.axes, rows.position + row + patch_row.index, rows.exact)
        if steps.by_patch and tile.is_along_k and self._source.choice.is_wide and extent(rows.axes).value is None:
            # With no descriptor, a mask is a branch. Rows past the end reach no result, so they start again from 0.
            rows = Binding(rows.axes, rows.position % extent(rows.axes), exact=True)
        setup.title(rows, f"{tile.name}_row")

        def at(k: Index) -> tuple[Expr, list[Gather], Chunk | None]:
            (bound,) = settled(bind([operand], [rows, Binding(steps.depth, k + self._k.index, True)]), self._axes)
            found = gathers(scalar.loads([bound]), self._axes)
            return bound, found, self._whole_write(bound, found)

        address = tile.address(row + patch_row.index, k)
        self._own, self._distance = (
            address.substitute(dict.fromkeys((patch, patch_row), ZERO)),
            address.substitute({thread: ZERO}),
        )

        self.fetch, self.write, self.copy = (self._function() for _ in range(3))
        bound, found, whole = at(k)
        may_copy = may_copy and whole is not None and whole.nbytes == PACKET
        if may_copy and whole and tile.target.vendor == "amd":
            if self._for_buffer(whole, found[0]) and tile.swizzles_patches_alike:
                _, (gather,), swizzled = at(self._swizzled_k())
                assert swizzled is not None
                self._copy_directly(swizzled, gather, patch)
                return
        elif may_copy and whole:
            with self.copy.unrolled(*self._writes) as body:
                inside, offset = self._inside(body, whole.guard), body.index(whole.offset)
                source = f"{self._source.pointer(whole.value)}, {offset}{', ' + inside if inside else ''}"
                body.lines.append(f"copy_async({self._address(body)}, {source});")
            return
        held = [self._fetch(gather) for gather in found]
        for registers in held:
            registers.stand_for_loads(self.write)
        with self.write.unrolled(*self._writes) as body:
            data = held[0].of_chunk(body, whole) if whole else self._computed(body, bound)
            body.lines.append(f"store({self._address(body)}, {data});")

    def _swizzled_k(self) -> Index:
        """A direct load fills LDS in the order of the lanes, so each loads the packet that belongs in its place."""
        name, count = self.tile.name, self.tile.row_bytes // PACKET
        packet = self._setup.shared("int", f"{name}_packet", f"{name}_swizzle(thread * {PACKET}) / {PACKET} % {count}")
        return self._source.variable(packet, count, is_counter=True).index * self.tile.patch[1]

    def _copy_directly(self, chunk: Chunk, gather: Gather, patch: Var) -> None:
        own = self._setup.shared("int", "wave_write", f"uniform(wave * {self.tile.target.wave * PACKET})")
        buffer, offsets = self._buffer_arguments(self.copy, chunk, gather)
        to = f"{self.tile.name}_address(lds, {own}, {self.copy.index(patch.index * self.tile.threads * PACKET)})"
        self.copy.lines.append(f"buffer_copy({buffer}, {to}, {offsets});")

    def _function(self) -> Scope:
        scope = Scope(self._source, self.steps.step, self.steps.phase, *self._given)
        scope.let_digits(self.steps.digits, self.steps.step.index)
        return scope

    def _whole_write(self, operand: Expr, found: list[Gather]) -> Chunk | None:
        """The load that goes to LDS as it is."""
        if not isinstance(operand, scalar.Load) or found[0].inner != (self._k,) * (self._k.extent != 1):
            return None
        if not found[0].chunks:  # it is all padding
            return None
        chunk, wanted = found[0].chunks[0], [element for (element,) in access.unroll([operand], (self._k,))]
        return chunk if chunk.width == len(wanted) and [member for _, member in chunk.members] == wanted else None

    def _address(self, scope: Scope) -> str:
        name = self.tile.name
        own = self._setup.shared("int", f"{name}_write", f"{name}_swizzle({self._setup.index(self._own)})")
        return f"{name}_address(lds, {own}, {scope.index(self._distance)})"

    def _computed(self, scope: Scope, operand: Expr) -> str:
        def with_mask(expr: Expr) -> Expr:
            if not isinstance(expr, scalar.Where) or not access.moving(expr.guard, self.steps.digits):
                return expr
            inside, conditions = scalar.register(f"inside {expr.guard}", scalar.BOOLEAN), expr.guard
            self.write.hold_as(inside, conditions, lambda home: f"({self._inside(home, conditions)})")
            return scalar.select(inside, *expr.args)

        return scope.vector(scalar.rewrite([operand], with_mask)[0], (self._k,))

    def _fetch(self, gather: Gather) -> Registers:
        """Each chunk loads for the first phase that needs it. It waits as whole words, which nothing need repack."""
        phase, storage, arrays = self.steps.phase, gather.value.storage, {}
        axes, pointer = access.without(gather.looped, (phase,)), self._source.pointer(gather.value)
        for width, chunks in gather.by_width.items():
            arrays[width] = self._source.global_name(f"{pointer}_{'next' if width == max(gather.by_width) else 'edge'}")
            self._setup.lines.append(f"{self._kind(chunks[0])} {arrays[width]}{array_sizes(axes, len(chunks))} = {{}};")
        kind = storage.gpu
        registers = Registers(gather, axes, arrays, lambda text, width, at: f"element_of<{kind}>({text}, {at})")
        rest = access.without(gather.inner, (phase,))
        needs = [
            {load for point in access.unroll(loads, rest) for load in point}
            for loads in access.unroll(gather.loads, (phase,) * (phase in gather.inner))
        ]
        with self.fetch.unrolled(*access.without(axes, self._given)) as body:
            for chunk in gather.chunks:
                first = next(at for at, loads in enumerate(needs) if any(each in loads for _, each in chunk.members))
                when = "" if phase.extent == 1 or phase in gather.looped else f"if ({phase.name} == {first}) "
                if self.calls > 1 and self._given[0] not in axes:  # every patch needs it, so the last replaces it
                    when = f"if (patch == {self.calls - 1}) "
                body.lines.append(f"{when}{registers.of_chunk(body, chunk)} = {self._load(body, chunk, gather)};")
        return registers

    @staticmethod
    def _kind(chunk: Chunk) -> str:
        return spelling.WORDS[chunk.nbytes] if chunk.width > 1 else chunk.value.storage.gpu

    # Padding

    def _sort_out(self, scope: Scope, conditions: Guard) -> tuple[Guard, str, Guard]:
        """Those that hold for all steps or none; a number whose lowest bit is set if others fail; and the rest."""
        digits = self.steps.digits
        fixed = tuple(condition for condition in conditions if not access.moving([condition], digits))
        masked: Guard = ()
        for condition in conditions:
            is_small = extent(access.moving([*masked, condition], digits)).hi <= 32
            if condition not in fixed and is_small and self.steps.keeps_masks:
                masked += (condition,)
        rest = tuple(condition for condition in conditions if condition not in fixed + masked)
        return fixed, self._mask(scope, masked) if masked else "", rest

    def _mask(self, scope: Scope, conditions: Guard) -> str:
        """Conditions on a few of a step's digits, such as taps, are tested before the pipeline and kept as bits."""
        digits, axes = (access.moving(conditions, each) for each in (self.steps.digits, self._axes))
        bit, element = flat(digits), [axis.index for axis in axes]
        if conditions not in self._masks:
            name = self._masks[conditions] = self._source.global_name(f"{self.tile.name}_padding")
            self._setup.lines.append(f"u32 {name}{array_sizes(axes)} = {{}};  // a bit for each step that is outside")
            with self._setup.unrolled(*axes, *digits) as body:
                inside = body.declare("bool", "is_inside", body.guard(conditions))
                body.lines.append(f"{name}{body.subscripts(element)} |= u32(!{inside}) << {body.named(bit, 'bit')};")
        return f"{self._masks[conditions]}{scope.subscripts(element)} >> {scope.named(bit, 'bit')}"

    def _inside(self, scope: Scope, conditions: Guard, of_step: str = "%s") -> str:
        fixed, mask, rest = self._sort_out(scope, conditions)
        tests = [mask and f"!({mask} & 1)", fixed and f"({scope.guard(fixed)})", rest and of_step % scope.guard(rest)]
        return " && ".join(str(test) for test in tests if test)

    # Buffer loads

    def _for_buffer(self, chunk: Chunk, gather: Gather) -> tuple[int, Index] | None:
        """Where a descriptor starts, and the term of the offset that a scalar register takes; None for no descriptor.

        Neither that term nor the lane's own may be negative, or wrap.
        """
        target, itemsize, nbytes = self._source.target, chunk.value.dtype.itemsize, chunk.value.nbytes
        is_in_reach = nbytes.hi < BUFFER_REACH if nbytes.value else itemsize <= 4 and not self._source.choice.is_wide
        if not (target.buffer_flags and target.has_buffer_builtins and is_in_reach):
            return None
        shared = (*self.steps.digits, *gather.looped)  # by all lanes

        def uniform_of(each: Chunk) -> Index:
            return each.offset.part(lambda used: used <= set(shared)) + each.offset.const

        uniform, start = uniform_of(chunk), min(0, *(uniform_of(other).lo for other in gather.chunks))
        own = chunk.offset - uniform
        # Two terms that are not negative are each in reach if their sum is.
        if own.lo >= 0 and (start == 0 or (own.hi + uniform.hi - start) * itemsize < BUFFER_REACH):
            return int(start), uniform
        # Otherwise a lane takes the whole offset of a load that has the same guard, and so is in range with this one.
        at_start = dict.fromkeys(access.without(shared, access.moving(chunk.guard, shared)), ZERO)
        alike = (other for other in gather.chunks if other.guard == chunk.guard)
        for own in (*(other.offset.substitute(at_start) for other in alike), chunk.offset):
            uniform = chunk.offset - own
            # With no guard the compiler moves the constant into the instruction, whatever the sign of the rest.
            if uniform.lo >= 0 and uniform.vars <= set(shared) and (chunk.guard or own.lo >= own.const):
                return 0, uniform
        return None

    def _load(self, scope: Scope, chunk: Chunk, gather: Gather) -> str:
        """It gives zero where its guard fails."""
        if self._for_buffer(chunk, gather):
            return f"buffer_load<{self._kind(chunk)}>({', '.join(self._buffer_arguments(scope, chunk, gather))})"
        inside = self._inside(scope, chunk.guard, self._unless_whole)
        return f"load<{self._kind(chunk)}>({scope.address(chunk)}{', ' + inside if inside else ''})"

    def _buffer_arguments(self, scope: Scope, chunk: Chunk, gather: Gather) -> tuple[str, str]:
        """The descriptor, and the two terms of the offset."""
        itemsize, pointer = chunk.value.dtype.itemsize, self._source.pointer(chunk.value)
        terms = self._for_buffer(chunk, gather)
        assert terms is not None
        start, uniform = terms
        buffer = self._setup.shared(
            "Buffer", f"{pointer}_buffer", f"make_buffer({pointer}{f' - {-start}' * bool(start)})"
        )
        own, (fixed, mask, rest) = chunk.offset - uniform, self._sort_out(scope, chunk.guard)
        offset = scope.home(own).declare("u32", "lane_offset", f"u32({scope.index(own)}) * {itemsize}")
        if fixed:
            offset = scope.home(own, *fixed).declare("u32", "masked", f"{scope.inside(fixed)} ? {offset} : nowhere")
        home = scope.home(own, *chunk.guard)
        if mask:
            offset = home.declare("u32", "padded", f"{offset} | {mask} << 31")
        if rest:
            offset = home.declare("u32", "masked", f"{self._unless_whole % scope.inside(rest)} ? {offset} : nowhere")
        step_offset = scope.offset((uniform - start) * itemsize, "step_offset")
        return buffer, f"{offset}, {step_offset}"
