"""When a waiting value is better stored than taken into its reader. Each rule gives its reason, or nothing."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from dnnjit._spec import Role
from dnnjit.compiler.fusion.groups import Waiting, aliased, reads, sources
from dnnjit.ir import scalar
from dnnjit.ir.anchors import Anchor, Attend, Contract, Define, Map, Reduce, Scan, Scatter, Sort, Stage, extent
from dnnjit.ir.index import Division, subscripts
from dnnjit.ir.quantised import is_code, is_op
from dnnjit.ir.value import Value

# These bound a kernel's compile time and its arguments. Views of views could otherwise grow exponentially.
MAX_NODES = 48
MAX_READS = 24
_MAX_TERMS = 600
_MAX_DIVISIONS = 12
# A prologue runs once for every tap and tile, so only this much arithmetic is worth repeating.
_MAX_PROLOGUE_OPS = 14
_SHORT_ROW, _HELD_ROW, _LONG_ROW = 8, 2**14, 2**15

FULL = "the kernel before it is full"


class Costs:
    def __init__(self, program: Sequence[Define | Stage], launches_are_cheap: bool) -> None:
        self._launches_are_cheap = launches_are_cheap
        self._readers = Counter[Value]()
        self._multiplied: set[Value] = set()
        self.aliases: dict[Value, Value] = {}
        for step in reversed(program):
            if isinstance(step, Define) and (source := aliased(step)):
                self.aliases[step.value] = source
                self._readers[source] += self._readers[step.value]
            else:
                self._readers.update(sources(step))
            if isinstance(step, Stage):
                products = (part.anchor for part in step.parts if isinstance(part.anchor, Contract))
                self._multiplied.update(read.value for anchor in products for read in reads(anchor.operands))
            elif step.value in self._multiplied and len(found := reads([step.expr])) == 1:
                self._multiplied.add(found[0].value)
        self._reduced = {
            value: extent(anchor.over)
            for step in program
            if isinstance(step, Stage) and isinstance(anchor := step.parts[0].anchor, Reduce)
            for value in step.results
        }
        for step in program:  # what is made of those alone, such as an inverse deviation
            if isinstance(step, Define):
                for read in reads([step.expr]):
                    if read.value in self._reduced and read.value.count == step.value.count:
                        self._reduced[step.value] = self._reduced[read.value]

    def keeps_codes(self, work: Waiting) -> bool:
        """Whether a product should dequantise, and not the kernel that made the codes."""
        is_operand = work.value in self._multiplied and work.value.role is not Role.OUTPUT
        return is_operand and _dequantises(work) and _is_decoded(work)

    def of_definition(self, reader: Value, source: Waiting) -> str:
        if is_full(source):
            return FULL
        is_worth_a_launch = self._launches_are_cheap or self._readers[source.value] > 2
        if is_worth_a_launch and source.value.count.hint < reader.count.hint and scalar.is_costly([source.expr]):
            return "it is costly, and a larger tensor would repeat it"
        if source.value.count.hint < reader.count.hint and _looks_up_each_element(source):
            return "it looks up each element, and a larger tensor would repeat that"
        return ""

    def of_rows(self, count: int, length: int) -> str:
        """Why several kernels would be faster than a row kernel, whose tasks and vectors each keep to one row."""
        if length > _LONG_ROW and count < min(256, length // 2**11):
            return "its rows are few and long, so they are faster split between tasks"
        if self._launches_are_cheap and length < _SHORT_ROW and count * length > 2**10:
            return "its rows are too short to fill a vector"
        return ""

    def takes_segments(self, segment: int, length: int) -> bool:
        """Whether a row kernel should also reduce runs of its row. A GPU does that across a few lanes."""
        is_in_lanes = segment in (8, 16, 32, 64, 128, 256) and segment < length <= _HELD_ROW and length % segment == 0
        return is_in_lanes and not self._launches_are_cheap

    def of_prologue(self, anchor: Anchor, operand: int, source: Waiting) -> str:
        if is_full(source):
            return FULL
        if isinstance(anchor, Sort):
            return "a sort reads its keys from memory"
        if isinstance(anchor, Contract | Attend) and subscripts(scalar.indices([source.expr])):
            return "a product would look up its indices for every tile"
        if isinstance(anchor, Contract) and len(anchor.over) == 1 and _is_decoded(source):
            return ""
        operations = sum(isinstance(expr, scalar.Op) for expr in scalar.walk([source.expr]))
        if not operations or isinstance(anchor, Map | Scan | Scatter):
            return ""
        count, readers = source.value.count.hint, self._readers[source.value]
        operands = {read.value for read in reads([source.expr])}
        if extent(anchor.axes + anchor.over).hint > count and (
            operations > _MAX_PROLOGUE_OPS or scalar.is_costly([source.expr])
        ):
            return "it is too costly to repeat for every use"
        if not isinstance(anchor, Contract):
            fetched = sum(min(value.count.hint, count) * value.dtype.itemsize for value in operands)
            saves_traffic = (readers - 1) * fetched > readers * count * source.value.dtype.itemsize
            return "its several readers fetch less if it is stored" if saves_traffic else ""
        if anchor.b_is_weights and operand == 1:
            return "it depends only on weights, so it can be done once"
        if readers > 1:
            return "it has several readers, and a matrix product would repeat it for every tile"
        length = source.value.dims[source.value.order[-1]]
        if any(self._reduced.get(value) == length and value.count * length == source.value.count for value in operands):
            return "it follows a reduction of its rows, whose kernel can store it"
        uses = extent((*anchor.batch, *(anchor.cols if operand else anchor.rows), *anchor.over)).hint
        if uses > count and sum(value.count.hint >= count for value in operands) > 1:
            return "it would fetch several tensors for every tap"
        return ""


def _is_decoded(source: Waiting) -> bool:
    """Whether it is floats that are made from small codes, whose gain storing them would throw away."""
    count, operands = source.value.count.hint, {read.value for read in reads([source.expr])}
    sizes = {value: min(value.count.hint, count) * value.dtype.itemsize for value in operands}
    has_codes = any(is_code(value.dtype) and 8 * size >= count for value, size in sizes.items())
    is_float = source.value.dtype.is_float and not source.value.dtype.is_tiny
    return is_float and has_codes and (sum(sizes.values()) < 2 * count or _dequantises(source))


def _dequantises(source: Waiting) -> bool:
    return any(is_op(expr, "dequantise") for expr in scalar.walk([source.expr]))


def _looks_up_each_element(source: Waiting) -> bool:
    value = source.value
    innermost = [value.axes[axis] for axis in value.order if value.dims[axis] != 1][-1:]
    return any(not each.vars.isdisjoint(innermost) for each in subscripts(scalar.indices([source.expr])))


def is_full(source: Waiting) -> bool:
    terms = scalar.walk([source.expr])
    found = [term for term in terms if isinstance(term, scalar.Read)]
    if len(source.nodes) >= MAX_NODES or len(found) >= MAX_READS or len(terms) >= _MAX_TERMS:
        return True
    places = [*(read.coords for read in found), *([index] for index in scalar.indices(terms))]
    return any(
        sum(isinstance(atom, Division) for index in place for atom in index.atoms()) > _MAX_DIVISIONS
        for place in places
    )
