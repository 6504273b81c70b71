"""The geometry of a sliding window, which convolution and pooling share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from dnnjit.ir.index import Index, below
from dnnjit.operations.entry import Attrs
from dnnjit.operations.json_form import Json, Reading
from dnnjit.operations.shapes import Dims, Shapes

GEOMETRY = ("pre_padding", "post_padding", "stride")


class Window(NamedTuple):
    pre: int
    post: int
    stride: int
    dilation: int = 1

    def source(self, pixel: Index, tap: Index) -> Index:
        return pixel * self.stride + tap * self.dilation - self.pre


def spatial_name(stem: str, axis: int, count: int) -> str:
    """What generated source calls one of `count` spatial axes."""
    return f"{stem}_{'zyx'[axis - count] if count <= 3 else axis}"


def windows(attrs: Attrs) -> list[Window]:
    keys = [key for key in (*GEOMETRY, "dilation") if key in attrs]
    return [Window(*numbers) for numbers in zip(*(attrs[key] for key in keys))]


def output_sizes(node: Shapes, sizes: Dims, taps: Dims) -> Dims:
    result = []
    for axis, (size, count, window) in enumerate(zip(sizes, taps, windows(node.attrs))):
        padded, span = size + window.pre + window.post, (count - 1) * window.dilation + 1
        if span > padded:
            node.fail(
                f"along axis {axis + 2} the filter spans {span}, longer than the input: {padded} with its padding"
            )
        result.append(node.sizes.new((padded - span) // window.stride + 1))
    return tuple(result)


def inside(sliding: Sequence[Window], sources: Sequence[Index], sizes: Sequence[Index]) -> list[Index]:
    """The conditions under which `sources` are not padding."""
    return [*sources, *(below(at, size) for at, size, window in zip(sources, sizes, sliding) if window.post)]


def read_geometry(node: Reading, *more: str) -> Json:
    both = node.fields.integers("padding", [0] * (len(node.dims) - 2))
    return {k: node.fields.integers(k, both if "padding" in k else [1] * len(both)) for k in (*GEOMETRY, *more)}
