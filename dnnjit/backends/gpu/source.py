"""A kernel's source file: its names and parameters, which gather while its body is written, and its final text."""

from __future__ import annotations

import functools
import math
import string
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from dnnjit._dtypes import DataType
from dnnjit.backends.choice import Choice
from dnnjit.backends.gpu.targets import GpuTarget
from dnnjit.backends.joining import Kinds, Table
from dnnjit.backends.launch import UNNAMED, Argument, ByValue, Launch, Number, Part, Pointer, Purpose
from dnnjit.backends.readability import fresh, used_by, wrapped
from dnnjit.backends.templates import render
from dnnjit.ir import scalar
from dnnjit.ir.index import ONE, Index, Lookup, Size, Var, lookups
from dnnjit.ir.rewrites import Partials
from dnnjit.ir.value import FLAG, Value

MOST_BLOCKS = 2**22  # along x, so that blocks times threads stay under 2^32


def _roles(exprs: Sequence[scalar.Expr], written: Iterable[Value]) -> dict[Value, str]:
    """What to call each tensor, from how it is used."""
    read = [load.value for load in scalar.loads(exprs)]
    most = max((value.count.hint for value in (*read, *written)), default=0)
    roles = {value: "parameter" if value.count.hint * 2 <= most else "input" for value in read}
    for op in scalar.walk(exprs):
        if isinstance(op, scalar.Op) and (role := {"add": "bias", "mul": "scale"}.get(op.name)):
            for arg in op.args:
                load = arg.args[0] if isinstance(arg, scalar.Op) and arg.name == "convert" else arg
                if isinstance(load, scalar.Load) and roles[load.value] == "parameter":
                    roles[load.value] = role
    roles |= {lookup.source: f"{lookup.name}s" for lookup in lookups(scalar.indices(exprs))}
    roles |= dict.fromkeys(written, "output") | {FLAG: "flag"}
    return {value: "partials" if isinstance(value, Partials) else role for value, role in roles.items()}


class Source:
    def __init__(
        self, target: GpuTarget, choice: Choice, exprs: Sequence[scalar.Expr], written: Iterable[Value]
    ) -> None:
        self.target, self.choice, self._written = target, choice, tuple(dict.fromkeys(written))
        self.roles = _roles(exprs, self._written)
        self.titles: dict[Index, str] = {}  # what to call an index, if it is ever written
        self.counters: set[Var] = set()  # variables that the compiler can see are not negative
        self.global_names = {"block", "wave", "split", "step", "phase", "first", "end", "stage"}  # of the templates
        self.looked_up: Callable[[Any, Lookup], str | None] = lambda scope, atom: None  # if it is made elsewhere
        self.local_names: set[str] = set()
        self._parameters: dict[Argument, str] = {}

    def global_name(self, stem: str) -> str:
        """One that no scope hides."""
        self.global_names.add(name := fresh(stem, self.global_names, self.local_names))
        return name

    def variable(self, name: str, extent: Index | int, is_counter: bool = False) -> Var:
        """One that the template declares."""
        self.global_names.add(name)
        var = Var(name, extent)
        self.counters.update([var] * is_counter)
        return var

    def _parameter(self, argument: Argument, stem: str) -> str:
        if argument not in self._parameters:
            self._parameters[argument] = self.global_name(stem)
        return self._parameters[argument]

    def pointer(self, value: Value) -> str:
        return self._parameter(Pointer(value, value in (*self._written, FLAG)), self.roles.get(value, "input"))

    def by_value(self, value: Value) -> str:
        return self._parameter(ByValue(value), "number")

    def size(self, index: Index, form: str = "value") -> str:
        """Something that follows from the run-time sizes."""
        dtype = DataType.INT64 if form == "value" and self.choice.is_wide else DataType.INT32
        stem = "size" if all(isinstance(atom, Size) for atom in index.atoms()) else "extent"
        return self._parameter(Number(index, dtype, form), stem if form == "value" else form)

    def is_wide(self, index: Index) -> bool:
        """Whether it, or a sum on the way to it, can pass 32 bits."""
        reach = abs(index.const) + sum(abs(c) * math.prod(a.hi for a in atoms) for atoms, c in index.terms.items())
        return self.choice.is_wide if reach == math.inf else reach >= 2**31

    def type_of(self, index: Index) -> str:
        return "i64" if self.is_wide(index) else "int"

    def _declaration(self, argument: Argument) -> tuple[str, str]:
        """With a remark, where the type does not say what the elements are."""
        name = self._parameters[argument]
        if isinstance(argument, Number):
            return f"{'u32' if argument.form == 'magic' else argument.dtype.gpu} {name}", ""
        element = argument.value.storage.gpu
        remark = f"  // {argument.value.dtype.value}" if element.startswith("u") else ""
        if isinstance(argument, ByValue):
            return f"{element} {name}", remark
        # An output may be the array of an input. With one output that is harmless, for its store needs that load.
        restrict = " __restrict__" if len(self._written) == 1 else ""
        return f"{'' if argument.is_written else 'const '}{element}*{restrict} {name}", remark

    def launch(
        self,
        template: str,
        blocks: Index,
        threads: int,
        schedule: str,
        purpose: Purpose = Purpose.MAIN,
        **variables: object,
    ) -> Launch:
        """Render a template, whose texts must all be written by now."""
        grid, block = _grid(blocks, self.type_of(blocks))
        ranked = sorted(self._parameters.items(), key=lambda pair: (not isinstance(pair[0], Pointer), pair[1]))
        arguments = tuple(argument for argument, _ in ranked)
        parameters = list(map(self._declaration, arguments))
        variables |= {"name": UNNAMED, "target": self.target, "threads": threads, "block": block}
        body = render(f"hip/{template}.j2", parameters=parameters, **variables)
        lds_bytes = variables.get("lds_bytes", 0)
        assert isinstance(lds_bytes, int)

        @functools.cache
        def as_function() -> str:
            given = [("int own_block", ""), *[("Packet* shared", "")] * bool(lds_bytes), *parameters]
            return render(f"hip/{template}.j2", parameters=given, **variables | {"name": None, "block": "own_block"})

        bounds = variables.get("bounds", f"{threads}, 2" if lds_bytes and self.target.vendor == "amd" else "")
        part = Part(as_function, blocks, tuple(declaration for declaration, _ in parameters), lds_bytes, str(bounds))
        source, scratch = _whole(body, schedule, self.target), self.target.dynamic_lds(lds_bytes)
        return Launch(UNNAMED, source, arguments, grid, (threads, 1, 1), schedule, purpose, scratch=scratch, part=part)


def _grid(blocks: Index, counter: str) -> tuple[tuple[Index, Index, Index], str]:
    """With the text for a block's number."""
    if blocks.hi <= MOST_BLOCKS:
        return (blocks, ONE, ONE), "blockIdx.x"
    layers = blocks // MOST_BLOCKS + 1
    return ((blocks + layers - 1) // layers, layers, ONE), f"{counter}(blockIdx.y) * gridDim.x + blockIdx.x"


def _whole(body: str, schedule: str, target: GpuTarget) -> str:
    prelude = used_by(body, render("hip/prelude.j2", target=target))
    lines = f"// Schedule for {target.name}: {schedule}.\n\n{prelude}\n\n{body}".splitlines()
    return "".join(f"{piece}\n" for line in lines for piece in wrapped(line))


def joined(kinds: Kinds, target: GpuTarget) -> Launch:
    table, threads = Table.of(kinds, DataType.INT32), kinds[0][0].block[0]
    grid, block = _grid(table.blocks, "int")
    parts = [kind[0].part for kind in kinds if kind[0].part]
    lds_bytes = max(part.lds_bytes for part in parts)
    bounds = min((part.bounds for part in parts if part.bounds), default=threads)  # the fewest waves: none may spill
    variables = {"kinds": kinds, "letters": string.ascii_lowercase, "lds_bytes": lds_bytes, "bounds": bounds}
    body = render("hip/joined.j2", name=UNNAMED, block=block, target=target, **variables)
    return table.launch(_whole(body, table.schedule, target), grid)
