"""The geometry that convolutions and pooling share."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple


class Tap(NamedTuple):
    """One position in the window, and the elements that it pairs up. Padding is left out."""

    position: tuple[int, ...]
    source: tuple[slice, ...]  # indexes the forward input, past its two leading axes
    target: tuple[slice, ...]  # and the forward output


def taps(source: Sequence[int], target: Sequence[int], window: Sequence[int], attrs: Mapping[str, Any]) -> list[Tap]:
    """In row-major order. `source` and `target` are the whole dimensions of the forward input and output."""
    dilations = attrs.get("dilation") or [1] * len(window)
    axes = []
    for size, outputs, extent, stride, dilation, padding in zip(
        source[2:], target[2:], window, attrs["stride"], dilations, attrs["pre_padding"], strict=True
    ):
        along = []
        for position in range(extent):
            offset = position * dilation - padding  # output i reads input i * stride + offset
            first, last = max(0, -(offset // stride)), min(outputs - 1, (size - 1 - offset) // stride)
            if first <= last:
                read = slice(first * stride + offset, last * stride + offset + 1, stride)
                along.append((position, read, slice(first, last + 1)))
        axes.append(along)
    leading = (slice(None), slice(None))
    corners = (zip(*choice) for choice in itertools.product(*axes))
    return [Tap(position, leading + read, leading + written) for position, read, written in corners]
