"""Reading part of an operand into a task's own memory, as float32, whichever way round it lies."""

from __future__ import annotations

from dataclasses import dataclass

from dnnjit.backends.cpu.axes import Accesses
from dnnjit.backends.cpu.source import Source, round_up
from dnnjit.backends.cpu.sweeps import Domain, add_reader
from dnnjit.ir.scalar import Expr

_TRANSPOSING_COST = 0.3  # cycles for each element


@dataclass(frozen=True)
class Matrix:
    """A tile of up to `height` by `width` of a domain's points, whose rows are `pitch` apart."""

    name: str
    domain: Domain
    expr: Expr
    height: int
    width: int
    pitch: int

    def size(self, lanes: int) -> int:
        return round_up(self.height, lanes) * self.pitch


def odd_pitch(width: int, lanes: int) -> int:
    """An odd number of vectors, so that rows do not compete for the same sets of the cache."""
    return (-(-width // lanes) | 1) * lanes


def is_transposed(domain: Domain, expr: Expr, lanes: int) -> bool:
    """Whether it is cheaper to read along the rows."""
    accesses = Accesses.of([expr])
    return accesses.cost(domain.rows, lanes) + _TRANSPOSING_COST < accesses.cost(domain.cols, lanes)


def add_matrix_reader(source: Source, matrix: Matrix) -> int:
    """Add `read_NAME`, which pads each row with zeros to whole vectors. It gives the floats of `staging` it needs."""
    domain, lanes, name, staging = matrix.domain, source.lanes, f"sweep_{matrix.name}", 0
    if is_transposed(domain, matrix.expr, lanes):
        pitch = odd_pitch(matrix.height, lanes)
        staging = round_up(matrix.width, lanes) * pitch
        add_reader(source, name, Domain(domain.batch, domain.cols, domain.rows), matrix.expr, pitch)
        lines = [
            f"{name}(arguments, batch, cols.begin, cols.end, rows.begin, rows.end, "
            f"staging - (cols.begin * {pitch} + rows.begin));",
            f"transpose(to, {matrix.pitch}, staging, {pitch}, cols.size(), rows.size());",
        ]
    else:
        add_reader(source, name, domain, matrix.expr, matrix.pitch)
        lines = [
            f"{name}(arguments, batch, rows.begin, rows.end, cols.begin, cols.end, "
            f"to - (rows.begin * {matrix.pitch} + cols.begin));"
        ]
    parameters = "const u64* arguments, i64 batch, Range rows, Range cols, float* to, float* staging"
    padding = f"pad_with_zeros(to, {matrix.pitch}, rows.size(), cols.size());"
    source.add_function(f"INLINE void read_{matrix.name}({parameters})", [*lines, padding])
    return staging
