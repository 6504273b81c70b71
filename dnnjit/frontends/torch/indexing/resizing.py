"""Rules for interpolation, and for padding with the input's own elements."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from dnnjit.frontends.shared.composer import Ints
from dnnjit.frontends.torch.sizes import Varying
from dnnjit.frontends.torch.tracing import INTERPOLATIONS
from dnnjit.frontends.torch.translation import Translation, refuse, rule
from dnnjit.graph.tensor import Tensor

Scales = Sequence[float | None]


def _sources(mode: str, before: int, after: int, scale: float | None, dtype: Any = np.float32) -> Any:
    step = dtype(1 / scale) if scale else dtype(before) / dtype(after)
    return np.floor(np.float32((np.arange(after) + 0.5 * (mode == "nearest_exact")).astype(dtype) * step))


def _check(t: Translation, mode: str, small: Ints, large: Ints, scales: Scales) -> None:
    """Leave to torch the few cases in which its own kernels disagree, by device, layout and size."""
    for before, after, scale in zip(small[2:], large[2:], scales):
        is_wide = mode.startswith("nearest") and t.result.dtype is torch.float64
        if is_wide or (scale and scale % 1):
            t.specialize()
        is_shortcut = after == before or (after == 2 * before and mode == "nearest")
        if is_shortcut and before > 1 and scale and scale != after / before:
            refuse(f"eager's kernels disagree on whether the factor {scale} counts, from {before} to {after} pixels")
        if is_wide:
            narrow, wide = (_sources(mode, before, after, scale, dtype) for dtype in (np.float32, np.float64))
            if (narrow != wide).any():
                refuse(f"rounding decides which pixels it copies, from {before} to {after}")


def _repeats(t: Translation, mode: str, small: Ints, large: Ints, scales: Scales) -> list[int] | None:
    """How often each pixel is repeated, if that is all that happens. Then it is a view, and needs no table.

    Eager code finds a pixel's source by a float32 product, which at some factors, such as 41, falls just short.
    """
    for axis, (before, after, scale) in enumerate(zip(small[2:], large[2:], scales), 2):
        always_repeats = scale and not scale % 1 and float(np.float32(1 / scale)) >= 1 / scale
        is_chance = not always_repeats and (t.varies(0, axis) or t.sizes.varies(t.node, axis))
        if not mode.startswith("nearest") or after % before or is_chance:
            return None
        if (_sources(mode, before, after, scale) != np.arange(after) // (after // before)).any():
            return None
    return [after // before for before, after in zip(small, large)]


def _interpolation(name: str, mode: str) -> None:
    def settings(t: Translation, small: Ints, large: Ints, rest: Sequence[Any]) -> tuple[Any, dict[str, Any]]:
        aligns, *scales = (False, *rest) if mode.startswith("nearest") else rest
        scales = [None if aligns else scale for scale in scales]
        _check(t, mode, small, large, scales)
        given = {"mode": mode, "align_corners": aligns, "scale": [max(scale or 0, 0) for scale in scales]}
        return _repeats(t, mode, small, large, scales), given

    @rule(name, integers=mode.startswith("nearest"), any_size=True)
    def forward(t: Translation, x: Tensor, _: Any, *rest: Any) -> Tensor:
        repeats, given = settings(t, x.get_dim(), dims := t.result.dims, rest)
        return t.image(t.upsample(x, repeats) if repeats else t.resize(x, dims[2:], **given), dims)

    @rule(f"{name}_backward", any_size=True)
    def backward(t: Translation, dy: Tensor, _: Any, __: Any, *rest: Any) -> Tensor:
        repeats, given = settings(t, dims := t.result.dims, dy.get_dim(), rest)
        if not repeats:
            return t.image(t.resize_backward(dy, dims[2:], **given), dims)
        mean = t.image(t.resample(dy, "AVGPOOL_INCLUDE_PADDING", repeats[2:]), dims)
        return t.image(t.mul(mean, math.prod(repeats)), dims)


def _padding(name: str, mode: str) -> None:
    def sides(t: Translation, padding: Ints, sign: int) -> dict[str, list[int]]:
        """With a `sign` of -1, the elements that negative widths remove."""
        if any(isinstance(width, Varying) for width in padding):
            t.specialize()
        widths = [max(sign * width, 0) for width in padding]
        unpadded = [0] * (len(t.result.dims) - len(widths) // 2)
        return {"pre_padding": unpadded + widths[-2::-2], "post_padding": unpadded + widths[::-2]}

    @rule(name, integers=True, any_size=True)
    def forward(t: Translation, x: Tensor, padding: Ints) -> Tensor:
        y = t.pad_edges(x, mode=mode, **sides(t, padding, 1))
        for axis, (before, after) in enumerate(zip(*sides(t, padding, -1).values())):
            y = t.sliced(y, axis, before, -after or None) if before or after else y
        return t.laid_out(y, t.result.dims, x)

    @rule(f"{name}_backward", any_size=True)
    def backward(t: Translation, dy: Tensor, _: Any, padding: Ints) -> Tensor:
        whole = t.pad(dy, **sides(t, padding, -1)) if min(padding) < 0 else dy
        return t.laid_out(t.pad_edges_backward(whole, mode=mode, **sides(t, padding, 1)), t.result.dims, dy)


for _name, _mode in INTERPOLATIONS.items():
    _interpolation(_name, _mode)
for _rank in (1, 2, 3):
    _padding(f"reflection_pad{_rank}d", "reflect")
    _padding(f"replication_pad{_rank}d", "replicate")
