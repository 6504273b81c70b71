"""Rules for running sums, the places of extremes, and sorting."""

from __future__ import annotations

import math
from typing import Any

from dnnjit._dtypes import DataType
from dnnjit.frontends.torch.translation import Translation, refuse, rule
from dnnjit.graph.tensor import Tensor


@rule("cumsum", integers=True, any_size=True)
def _cumsum(t: Translation, x: Tensor, axis: int, *_: Any) -> Tensor:
    return t.laid_out(t.cumsum(x, axis), t.result.dims, x)


def _extremes(name: str) -> None:
    def place(t: Translation, x: Tensor, axis: int) -> Any:
        return getattr(t.graph, f"arg{name}")(x, axis).set_data_type(DataType.INT64)

    @rule(f"arg{name}", integers=True, promotes=False, any_size=True)
    def alone(t: Translation, x: Tensor, axis: int | None, _: bool) -> Tensor:
        x = t.graph.reshape(x).set_dim([math.prod(x.get_dim())]) if axis is None else x
        return t.reshaped(place(t, x, axis or 0), t.result.dims)

    @rule(f"{name}.dim", integers=True, any_size=True)
    def with_value(t: Translation, x: Tensor, axis: int, _: bool) -> list[Tensor]:
        return [t.reduced(x, [axis % len(x.get_dim())], name), place(t, x, axis)]


_extremes("max")
_extremes("min")


@rule("topk", integers=True, any_size=True)
def _topk(t: Translation, x: Tensor, k: int, axis: int, largest: bool, _: bool) -> Any:
    if type(k) is int:
        return t.graph.topk(x, k, axis, largest)
    if k < 1:
        refuse("it keeps nothing")
    whole = t.graph.sort(x, axis, largest)  # k follows the input's sizes, so it can be no attribute
    return [t.graph.crop(part, axis, False).set_dim(t.result[0].dims) for part in whole]


rule("sort", integers=True, any_size=True)(lambda t, x, axis, descending: t.graph.sort(x, axis, descending))
rule("sort.stable", integers=True, any_size=True)(lambda t, x, _, axis, descending: t.graph.sort(x, axis, descending))
