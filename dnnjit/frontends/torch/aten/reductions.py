"""Rules for ATen's reductions."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from dnnjit.frontends.torch.translation import Translation, rule
from dnnjit.graph.tensor import Tensor


def _axes(x: Tensor, given: Any) -> Sequence[int]:
    """An operator that has no such argument may have a type in its place."""
    rank, axes = len(x.get_dim()), [given] if isinstance(given, int) else given
    return [axis % rank for axis in axes] if isinstance(axes, Sequence) and axes else range(rank)


def _reduction(names: str, mode: str, term: Callable[[Translation, Tensor], Any] = lambda _, x: x) -> None:
    @rule(*names.split(), integers=mode != "AVG", any_size=True)
    def translate(t: Translation, x: Tensor, axes: Any = None, *_: Any) -> Tensor:
        dims, terms = x.get_dim(), t.laid_out(term(t, x), x.get_dim(), x)
        if math.prod(t.result.dims) == math.prod(dims):
            return t.reshaped(t.broadcast(terms, dims), t.result.dims)
        return t.laid_out(t.reshaped(t.reduced(terms, _axes(x, axes), mode), t.result.dims), t.result.dims, x)


_reduction("sum sum.dim_IntList", "ADD")
_reduction("mean mean.dim", "AVG")
_reduction("prod prod.dim_int", "MUL")
_reduction("amax max", "MAX")
_reduction("amin min", "MIN")
_reduction("any any.dim any.dims", "MAX", lambda t, x: t.cmp_neq(x, 0))
_reduction("all all.dim all.dims", "MIN", lambda t, x: t.cmp_neq(x, 0))


@rule("var.correction", any_size=True)
def _variance(t: Translation, x: Tensor, given: Any, correction: float | None, _: bool) -> Tensor:
    dims, axes = x.get_dim(), _axes(x, given)
    deviation = t.sub(x, t.reduced(x, axes, "AVG"))
    squares = t.reduced(t.laid_out(t.mul(deviation, deviation), dims, x), axes, "ADD")
    count = t.operand(math.prod(t.dims(x)[axis] for axis in axes))
    freedom = t.max(t.sub(count, 1 if correction is None else t.operand(correction)), 0)
    return t.reshaped(t.div(squares, freedom), t.result.dims)
