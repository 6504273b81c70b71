"""Rules for nearest-neighbour interpolation by whole factors."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from dnnjit.frontends.shared.composer import Ints
from dnnjit.frontends.torch.translation import Translation, refuse, rule
from dnnjit.graph.tensor import Tensor


class _Enlargement:
    """Eager code finds a pixel's source by a float32 product, which at some factors, such as 41, falls just short of
    a whole number. The first copy of a pixel is then one more copy of the pixel before it: it slips."""

    def __init__(self, t: Translation, small: Ints, large: Ints, scales: Sequence[float | None], offset: float) -> None:
        self._t, self._dims = t, list(large)
        self.factors = [after // before for before, after in zip(small, large)]
        self.slipping = []
        for axis, scale in enumerate(scales, 2):
            factor, pixels = self.factors[axis], np.arange(large[axis])
            if large[axis] % small[axis] or scale not in (None, factor):
                refuse(f"it does not enlarge {list(small[2:])} by whole factors")
            sources = np.floor((pixels + offset).astype(np.float32) * np.float32(1 / factor))
            if (slips := pixels[sources != pixels // factor]).size:
                # In float64, eager's choice depends on the memory format and the size.
                if offset or np.any(slips % factor) or t.result.dtype is torch.float64 or large[axis] > 2**22:
                    refuse(f"rounding decides which pixels it copies at the factor {factor}")
                self.slipping.append(axis)

    def slips(self, like: Tensor, axis: int) -> Any:
        g, factor = self._t, self.factors[axis]
        pixel = g.gen_index(like, axis)
        return g.cmp_le(g.mul(g.add(g.floor(g.mul(pixel, 1 / factor)), 1), factor), pixel)

    def rolled(self, tensor: Tensor, axis: int, by: int) -> Tensor:
        g, before = self._t, [slice(None)] * axis
        parts = [g.slice(tensor, [*before, part]) for part in (slice(-by, None), slice(-by))]
        return g.image(g.concatenate(parts, axis), self._dims)


def _enlarge(t: Translation, x: Tensor, scales: Sequence[float | None], offset: float) -> Tensor:
    dims = t.result.dims
    enlargement = _Enlargement(t, x.get_dim(), dims, scales, offset)
    y = t.image(t.upsample(x, enlargement.factors), dims)
    for axis in enlargement.slipping:
        y = t.image(t.binary_select(enlargement.rolled(y, axis, 1), y, enlargement.slips(y, axis)), dims)
    return y


def _enlarge_backward(t: Translation, dy: Tensor, scales: Sequence[float | None], offset: float) -> Tensor:
    dims = t.result.dims
    enlargement = _Enlargement(t, dims, dy.get_dim(), scales, offset)
    for axis in enlargement.slipping:
        slips = enlargement.slips(dy, axis)
        dy = t.add(t.binary_select(0, dy, slips), enlargement.rolled(t.binary_select(dy, 0, slips), axis, -1))
    mean = t.image(t.resample(dy, "AVGPOOL_INCLUDE_PADDING", enlargement.factors[2:]), dims)
    return t.image(t.mul(mean, math.prod(enlargement.factors)), dims)


def _rules(name: str, offset: float) -> None:
    rule(name)(lambda t, x, _, *scales: _enlarge(t, x, scales, offset))
    rule(f"{name}_backward")(lambda t, dy, _, __, *scales: _enlarge_backward(t, dy, scales, offset))


for _rank in (1, 2, 3):
    _rules(f"upsample_nearest{_rank}d", 0)
    _rules(f"_upsample_nearest_exact{_rank}d", 0.5)
