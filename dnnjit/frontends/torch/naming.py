"""Telling a graph what torch knows of its sizes, so that one translation serves every batch and length."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from dnnjit.frontends.shared.composer import Composer
from dnnjit.frontends.torch.sizes import Varying, formula_of
from dnnjit.graph.graph import Graph
from dnnjit.graph.tensor import Tensor

TO_THE_END = 2**63 - 1


class _Untold(int):
    """A size of a tensor that a rule made on its way. It may vary or not."""


def _start(length: int, start: int | None) -> int:
    return range(length)[start:].start


def _stop(length: int, stop: int | None) -> int:
    return range(length)[:stop].stop


def _count(length: int, start: int | None, stop: int | None, step: int) -> int:
    return len(range(length)[start:stop:step])


def bounds(length: int, start: int | None, stop: int | None) -> tuple[int, int]:
    """Of a slice that is not empty, counted from the beginning. Each is `Varying` only if it can vary."""

    is_fixed = not isinstance(start, Varying) and 0 <= (start or 0) < length
    first = (start or 0) if is_fixed else Varying.derived(_start, length, start)
    if formula_of(stop) in (None, TO_THE_END, formula_of(length)):
        return first, length
    return first, Varying.derived(_stop, length, stop)


class NamingComposer(Composer):
    """It keeps the formulas of those tensors' sizes that it is told."""

    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        self.holds_at_any_size = True  # no attribute, constant or choice of operations has come from a size
        self.equal: set[tuple[Any, Any]] = set()  # formulas that must stay so, because one tensor stands for both
        self._sizes: dict[Tensor, tuple[int, ...]] = {}

    def specialize(self) -> None:
        self.holds_at_any_size = False

    def declare(self, tensor: Tensor, dims: Sequence[int]) -> Tensor:
        if any(isinstance(x, _Untold) for x in dims):
            return tensor
        known = self._sizes.setdefault(tensor, tuple(dims) or (1,))
        self.equal.update((a, b) for a, b in zip(map(formula_of, known), map(formula_of, dims)) if a != b)
        return tensor

    def dims(self, tensor: Tensor) -> list[int]:
        """As `get_dim`, but those that are known to vary are `Varying`."""
        return list(self._sizes.get(tensor) or map(_Untold, tensor.get_dim()))

    def name_sizes(self) -> dict[str, Any]:
        """Give the names to the graph. It returns the formula for each."""
        names: dict[Any, str] = {}
        if not any(isinstance(x, Varying) for dims in self._sizes.values() for x in dims):
            return {}
        for tensor, dims in self._sizes.items():
            tensor.set_dim_names(
                [names.setdefault(x.formula, f"size{len(names)}") if isinstance(x, Varying) else None for x in dims]
            )
        return {name: formula for formula, name in names.items()}

    def broadcast(self, given: Tensor | float, dims: Sequence[int]) -> Tensor:
        made = super().broadcast(given, dims)
        return self.declare(made, dims) if any(isinstance(x, Varying) for x in dims) else made

    def apply(self, operation: str, *arguments: Any, **keywords: Any) -> Any:
        given = (x for some in (*arguments, *keywords.values()) for x in (some if isinstance(some, list) else [some]))
        if any(isinstance(x, Varying) for x in given):  # it becomes an attribute or a constant
            self.specialize()
        return super().apply(operation, *arguments, **keywords)

    def sliced(self, x: Tensor, axis: int, start: int | None, stop: int | None, step: int = 1) -> Tensor:
        """Where the start varies, the part is the end of all that lies before its stop."""
        dims = self.dims(x)
        axis, length = axis % len(dims), dims[axis]
        first, end = bounds(length, start, stop)
        if isinstance(step, Varying) or (isinstance(length, _Untold) and min(start or 0, stop or 0) < 0):
            self.specialize()
        if _count(length, start, stop, step) == 1 < length:  # a size of 1 is no symbol, so it must stay 1
            self.holds_at_any_size &= not isinstance(length, _Untold)
            self.equal.add((formula_of(Varying.derived(_count, length, start, stop, step)), 1))
        if not isinstance(first, Varying) and (first or step != 1 or not isinstance(end, Varying)):
            return super().sliced(x, axis, start, stop, step)

        def cropped(x: Tensor, count: int, from_end: bool) -> Tensor:
            dims[axis] = count
            return self.laid_out(self.crop(x, axis, from_end), dims, x)

        part = x if end is length else cropped(x, end, False)
        if not isinstance(first, Varying):
            return part
        if part is not x:
            self.declare(part, dims)
        part = cropped(part, end - first, True)
        return part if step == 1 else super().sliced(self.declare(part, dims), axis, None, None, step)
