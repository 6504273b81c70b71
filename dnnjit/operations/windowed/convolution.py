"""Convolution and its two gradients."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from functools import partial
from typing import Any, Unpack

from dnnjit._spec import NodeSpec
from dnnjit.operations.arguments import Named, PerAxis, both_sides, choice, per_axis
from dnnjit.operations.entry import Attrs, Backward, Entries, Operation, Options, T
from dnnjit.operations.json_form import Json, JsonForm, Reading, Tensors, spellings, written
from dnnjit.operations.lowerings.convolution import lower_dgrad, lower_fprop, lower_wgrad
from dnnjit.operations.shapes import Dims, Shapes
from dnnjit.operations.windowed.windows import GEOMETRY, output_sizes, read_geometry, windows


class ConvolutionMode(Named):
    CROSS_CORRELATION = enum.auto()
    CONVOLUTION = enum.auto()


class ConvolutionOptions(Options, total=False):
    pre_padding: PerAxis | None
    post_padding: PerAxis | None
    convolution_mode: ConvolutionMode | str


def _require_ranks(node: Shapes) -> None:
    rank = len(node.inputs[0])
    if not 3 <= rank <= 5 or len(node.inputs[1]) != rank or len(node.given or node.inputs[0]) != rank:
        given = f", giving {list(node.given)}" if node.given else ""
        node.fail(f"{node.show(0)} and {node.show(1)}{given} must all have 3, 4 or 5 dimensions")
    for key, least in (("pre_padding", 0), ("post_padding", 0), ("stride", 1), ("dilation", 1)):
        node.per_axis(key, rank - 2, least)


def _forward_dims(node: Shapes, x: Dims, w: Dims) -> Dims:
    if x[1] % w[1]:
        node.fail(f"the filter {list(w)} takes {w[1]} channels, which does not divide the {x[1]} of {list(x)}")
    if w[0] % (x[1] // w[1]):
        node.fail(f"{x[1] // w[1]} groups ({x[1]} channels, {w[1]} in each) do not divide the {w[0]} filters")
    node.sizes.fix(*w, x[1])
    return (x[0], w[0], *output_sizes(node, x[2:], w[2:]))


def _require_loss(node: Shapes, at: int, x: Dims, w: Dims) -> None:
    if not node.same(y := _forward_dims(node, x, w), node.inputs[at]):
        node.fail(f"an image {list(x)} and a filter {list(w)} give {list(y)}, but the loss is {node.show(at)}")


def _fprop_shape(node: Shapes) -> list[Dims]:
    _require_ranks(node)
    return [_forward_dims(node, *node.inputs)]


def _dgrad_shape(node: Shapes) -> list[Dims]:
    _require_ranks(node)
    dy, w = node.inputs
    sizes = (
        max(1, (out - 1) * s.stride + (taps - 1) * s.dilation + 1 - s.pre - s.post)
        for out, taps, s in zip(dy[2:], w[2:], windows(node.attrs))
    )
    dx = node.given or (dy[0], w[1], *sizes)
    _require_loss(node, 0, dx, w)
    return [dx]


def _wgrad_shape(node: Shapes) -> list[Dims]:
    _require_ranks(node)
    x, dy = node.inputs
    taps = (
        max(1, (size + s.pre + s.post - out * s.stride - 1) // s.dilation + 2)
        for size, out, s in zip(x[2:], dy[2:], windows(node.attrs))
    )
    dw = node.given or (dy[1], x[1], *taps)
    _require_loss(node, 1, x, dw)
    return [dw]


def _mode(attrs: Attrs) -> str:
    return "CONVOLUTION" if attrs["flip"] else "CROSS_CORRELATION"


def _gradient(roles: str, node: Backward) -> list[Any]:
    """Of an image x, a filter w and a result y, each one's gradient is the convolution of the other two."""
    geometry = {key: node.attrs[key] for key in (*GEOMETRY, "dilation")} | {"convolution_mode": _mode(node.attrs)}
    x, w, y = (dict(zip(roles, [*node.inputs, node.loss]))[role] for role in "xwy")
    others = {"x": (node.g.conv_dgrad, y, w), "w": (node.g.conv_wgrad, x, y), "y": (node.g.conv_fprop, x, w)}
    return [
        convolve(a, b, **geometry).set_dim(given.get_dim())
        for (convolve, a, b), given in zip(map(others.__getitem__, roles), node.inputs)
    ]


def _write(node: NodeSpec, tensors: Tensors) -> Json:
    return {"parameters": {"conv_mode": _mode(node.attrs), **written(node, (*GEOMETRY, "dilation"))}}


def _read(node: Reading) -> Json:
    modes = spellings(ConvolutionMode.__members__) | {"unset": "CROSS_CORRELATION"}
    return {"convolution_mode": node.fields.choice("conv_mode", modes, "unset"), **read_geometry(node, "dilation")}


_product = partial(Operation, is_matrix_product=True)
_json = partial(JsonForm, write=_write, read=_read)


class Convolutions(Entries[T]):
    @_product("x w -> y", _fprop_shape, lower_fprop, partial(_gradient, "xwy"), _json("ConvolutionFwdAttributes"))
    def conv_fprop(
        self,
        image: T,
        weight: T,
        padding: PerAxis | None = None,
        stride: PerAxis = 1,
        dilation: PerAxis = 1,
        **options: Unpack[ConvolutionOptions],
    ) -> T:
        return self._convolution("conv_fprop", [image, weight], padding, stride, dilation, **options)

    @_product("dy w -> dx", _dgrad_shape, lower_dgrad, partial(_gradient, "ywx"), _json("ConvolutionBwdAttributes"))
    def conv_dgrad(
        self,
        loss: T,
        filter: T,
        padding: PerAxis | None = None,
        stride: PerAxis = 1,
        dilation: PerAxis = 1,
        **options: Unpack[ConvolutionOptions],
    ) -> T:
        """The image's gradient, which is also transposed convolution. Its set_dim chooses size and groups."""
        return self._convolution("conv_dgrad", [loss, filter], padding, stride, dilation, **options)

    @_product("x dy -> dw", _wgrad_shape, lower_wgrad, partial(_gradient, "xyw"), _json("ConvolutionWrwAttributes"))
    def conv_wgrad(
        self,
        image: T,
        loss: T,
        padding: PerAxis | None = None,
        stride: PerAxis = 1,
        dilation: PerAxis = 1,
        **options: Unpack[ConvolutionOptions],
    ) -> T:
        """The filter's gradient. Its set_dim chooses size and groups."""
        return self._convolution("conv_wgrad", [image, loss], padding, stride, dilation, **options)

    def _convolution(
        self, op: str, inputs: Sequence[T], padding: PerAxis | None, stride: PerAxis, dilation: PerAxis, **options: Any
    ) -> T:
        mode = choice(ConvolutionMode, options.pop("convolution_mode", "CROSS_CORRELATION"))
        geometry = both_sides(padding, options.pop("pre_padding", None), options.pop("post_padding", None))
        geometry |= per_axis(stride=stride, dilation=dilation)
        return self._add(op, inputs, options, flip=mode is ConvolutionMode.CONVOLUTION, **geometry)
