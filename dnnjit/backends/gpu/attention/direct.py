"""gfx950's way for keys and values: straight from memory to LDS, as they lie, and transposed as they are read."""

from __future__ import annotations

from dataclasses import dataclass

from dnnjit.backends.gpu import access
from dnnjit.backends.gpu.access import Chunk
from dnnjit.backends.gpu.copies import BUFFER_REACH
from dnnjit.backends.gpu.instructions import PACKET
from dnnjit.backends.gpu.scope import Scope
from dnnjit.backends.gpu.tiles import RegisterTile
from dnnjit.ir import scalar
from dnnjit.ir.binding import Binding, bind
from dnnjit.ir.index import Index, Var
from dnnjit.ir.scalar import Expr

_ITEMSIZE = 2
ELEMENT = Var("element", PACKET // _ITEMSIZE)  # of a packet


def can_copy(operand: Expr, key: Var, along: Var, is_wide: bool) -> bool:
    """Whether it is whole packets `along` a key's row, at offsets that part into a lane's term and a step's."""
    if not isinstance(operand, scalar.Load) or operand.dtype.itemsize != _ITEMSIZE:
        return False
    offset, nbytes, count = operand.offset, operand.value.nbytes, ELEMENT.extent.const
    is_in_reach = nbytes.hi < BUFFER_REACH if nbytes.value else not is_wide
    is_rising = offset.const >= 0 and all(coefficient > 0 for coefficient in offset.terms.values())
    is_linear = not (offset.substitute({key: key.index + 1}) - offset).vars
    if not (is_in_reach and is_rising and is_linear and along.extent.const % count == 0):
        return False
    position = Var("packet", along.extent.const // count).index * count + ELEMENT.index
    return bool(access.as_one_chunk(bind([operand], [Binding((along,), position, exact=True)])[0], (ELEMENT,)))


@dataclass(frozen=True)
class KeyTile:
    """`keys` rows of `width` elements, as panels of columns that lie one after another, `start` bytes into a stage.

    A wave's load fills LDS in the order of its lanes, so the swizzle decides which packet each lane loads.
    """

    name: str
    keys: int
    width: int
    threads: int
    start: int

    @property
    def nbytes(self) -> int:
        return self.keys * self.width * _ITEMSIZE

    @property
    def panel_bytes(self) -> int:
        """Of a row. A whole line of the cache, unless a thread's swizzle would then change from load to load."""
        return 128 if self.width * _ITEMSIZE % 128 == 0 and self.threads >= 128 else 64

    def flips(self, key: Index) -> Index:
        """The bits of an address that a row flips. Lanes that read together differ in bits 0, 1 and 3 of their keys."""
        return key // 8 % 2 * 32 if self.panel_bytes == 64 else key // 2 % 2 * 32 + key // 8 % 2 * 64

    def plain_read(self, reader: RegisterTile, lane: Index, fragment: Index, k: Index) -> tuple[Index, Index]:
        """The key, and the byte of its row, from which a lane feeds a fragment of keys."""
        ((key, packet),) = reader.packets(lane, fragment)
        return key, packet * PACKET + k * _ITEMSIZE

    def transposing_read(self, lane: Index, fragment: Index, k: Index) -> tuple[Index, Index]:
        """The same for a fragment of columns. A second read takes the next four keys."""
        return k + lane // 16 * 8 + lane % 16 // 4, (fragment * 16 + lane % 4 * 4) * _ITEMSIZE

    def address(self, scope: Scope, setup: Scope, own: tuple[Index, Index], distance: tuple[Index, Index]) -> str:
        """A lane's own place, swizzled once, and a constant distance, most of which fits an instruction's offset."""
        size, (key, byte) = self.panel_bytes, distance
        text = f"({setup.index(own[0] * size + own[1])}) ^ ({setup.index(self.flips(own[0]))})"
        rest = (byte // size * self.keys + key) * size + self.start
        start = setup.shared("int", f"{self.name}_read", text)
        return f"held + ({start} ^ {scope.index(byte % size)}) + {scope.index(rest)}"


class DirectCopy:
    """`body` is that of a function of `step`, `is_whole` and `vacant`, the stage to fill."""

    def __init__(self, tile: KeyTile, setup: Scope, thread: Var, step: Var, may_be_whole: bool) -> None:
        self.tile, self.may_be_whole, self.body = tile, may_be_whole, Scope(setup.source, step)
        self._setup, self._step = setup, step
        self._patch = Var("patch", tile.nbytes // PACKET // tile.threads)
        count = tile.panel_bytes // PACKET
        text = f"{setup.index(thread.index % count)} ^ ({setup.index(tile.flips(thread.index // count) // PACKET)})"
        packet = setup.source.variable(setup.shared("int", "own_packet", text), count, is_counter=True).index
        row = (self._patch.index * tile.threads + thread.index) // count
        # What a thread loads.
        self.key, self.position = row % tile.keys, (row // tile.keys * count + packet) * ELEMENT.extent + ELEMENT.index

    def load(self, chunk: Chunk) -> None:
        """Write the body, given the packet at `key` and `position`."""
        setup, pointer = self._setup, self._setup.source.pointer(chunk.value)
        buffer = setup.shared("Buffer", f"{pointer}_buffer", f"make_buffer({pointer})")
        first = setup.shared("int", "wave_start", f"uniform(wave * {setup.source.target.wave * PACKET})")
        common = chunk.offset.part(lambda used: used <= {self._step, self._patch}) + chunk.offset.const
        moving = tuple(condition for condition in chunk.guard if self._step in condition.vars)
        fixed = tuple(condition for condition in chunk.guard if condition not in moving)
        with self.body.unrolled(self._patch) as body:
            offset = body.declare("u32", "lane_offset", f"u32({body.index(chunk.offset - common)}) * {_ITEMSIZE}")
            if fixed:
                offset = body.declare("u32", "masked", f"{body.inside(fixed)} ? {offset} : nowhere")
            if moving:
                inside = ("is_whole || (%s)" if self.may_be_whole else "%s") % body.inside(moving)
                offset = body.declare("u32", "masked", f"{inside} ? {offset} : nowhere")
            place = body.index(self._patch.index * self.tile.threads * PACKET + self.tile.start)
            step_offset = body.offset(common * _ITEMSIZE, "step_offset")
            body.lines.append(f"buffer_copy({buffer}, vacant + {first} + {place}, {offset}, {step_offset});")
