"""NumPy's indexing, as views and `take`."""

from __future__ import annotations

import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np

from dnnjit._dtypes import DataType
from dnnjit._errors import GraphError
from dnnjit.graph.tensor import Tensor


def _is_bound(given: object) -> bool:
    return given is None or isinstance(given, numbers.Integral)


def indexed(g: Any, x: Tensor, parts: Sequence[Any]) -> Tensor:
    """`g` is a trace. The parts are integers, slices, None, the ellipsis and tensors of integers."""
    for part in parts:
        if isinstance(part, Tensor):
            if (dtype := g.dtype(part)).is_float or dtype is DataType.BOOLEAN:
                advice = "A mask's count is not known until it runs: use ops.where" * (dtype is DataType.BOOLEAN)
                raise GraphError(f"an array that indexes must hold integers, not {dtype.value}. {advice}".strip(". "))
        elif isinstance(part, bool) or not (part is None or part is ... or isinstance(part, slice | numbers.Integral)):
            raise GraphError(f"under @jit an index takes integers, slices, None, ... and integer arrays, not {part!r}")
        elif isinstance(part, slice) and not all(map(_is_bound, (part.start, part.stop, part.step))):
            raise GraphError("under @jit a slice's bounds must be integers: index by an array of the positions instead")
    basic = [slice(None) if isinstance(part, Tensor) else part for part in parts]
    y = _viewed(g, x, basic)
    if not (arrays := [part for part in parts if isinstance(part, Tensor)]):
        return y
    rank, axis, axes = len(y.get_dim()), 0, []
    for part in parts:
        axes += [axis] * isinstance(part, Tensor)
        if part is ...:
            axis += len(x.get_dim()) - sum(each is not None and each is not ... for each in parts)
        else:
            axis += not isinstance(part, numbers.Integral)
    # Beside an array an integer counts as one. Where something lies between them, their axes come first.
    places = [at for at, part in enumerate(parts) if isinstance(part, Tensor | numbers.Integral)]
    if places[-1] - places[0] >= len(places):
        y, axes = g.transpose(y, [*axes, *(each for each in range(rank) if each not in axes)]), [0]
    taken: Tensor = g.take(y, arrays, axes[0])
    if g.bare.issuperset(arrays):
        taken = g.reshaped(taken, [size for each, size in enumerate(taken.get_dim()) if each != axes[0]])
    return taken


def _viewed(g: Any, x: Tensor, parts: list[Any]) -> Tensor:
    dims = x.get_dim()
    shape = np.broadcast_to(0, dims)[tuple(parts)].shape  # NumPy checks the bounds
    parts = [part for part in parts if part is not None]
    if ... in parts:
        parts[(at := parts.index(...)) : at + 1] = [slice(None)] * (len(dims) - len(parts) + 1)
    slices = [part if isinstance(part, slice) else slice(part, part + 1 or None) for part in parts]
    y: Tensor = g.reshaped(g.slice(x, slices) if any(part != slice(None) for part in slices) else x, shape)
    return y
