"""Max and average pooling."""

from __future__ import annotations

import enum
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal, Unpack, overload

import numpy as np

from dnnjit._dtypes import DataType
from dnnjit._errors import GraphError, NotSupportedError
from dnnjit._spec import NodeSpec, TensorSpec
from dnnjit.operations.arguments import Named, PerAxis, both_sides, choice, per_axis
from dnnjit.operations.entry import Attrs, Backward, Entries, Operation, Options, T
from dnnjit.operations.json_form import Json, JsonForm, Reading, Tensors, spellings, written
from dnnjit.operations.lowerings.pooling import is_max, lower_backward, lower_forward
from dnnjit.operations.shapes import Dims, Shapes
from dnnjit.operations.windowed.windows import GEOMETRY, output_sizes, read_geometry, windows


class ResampleMode(Named):
    MAXPOOL = enum.auto()
    AVGPOOL_EXCLUDE_PADDING = enum.auto()
    AVGPOOL_INCLUDE_PADDING = enum.auto()


class PaddingMode(Named):
    NOT_SET = enum.auto()
    NEG_INF_PAD = enum.auto()
    ZERO_PAD = enum.auto()
    EDGE_VAL_PAD = enum.auto()


class PoolingOptions(Options, total=False):
    pre_padding: PerAxis | None
    post_padding: PerAxis | None
    padding_mode: PaddingMode | str | None
    last_nan_wins: bool


def _settle_geometry(node: Shapes, at: int) -> None:
    x = node.inputs[at]
    if not 3 <= len(x) <= 5:
        node.fail(f"{node.show(at)} must have 3, 4 or 5 dimensions")
    window = node.per_axis("window", len(x) - 2, 1)
    node.per_axis("stride", len(x) - 2, 1)
    for key in ("pre_padding", "post_padding"):
        if any(pad >= size for pad, size in zip(node.per_axis(key, len(x) - 2, 0), window)):
            node.fail(f"{key} {list(node.attrs[key])} must be smaller than the window {list(window)}")


def _pooled(node: Shapes, x: Dims) -> Dims:
    return (*x[:2], *output_sizes(node, x[2:], node.attrs["window"]))


def _shape(node: Shapes) -> list[Dims]:
    _settle_geometry(node, 0)
    return [_pooled(node, node.inputs[0])] * 2


def _backward_shape(node: Shapes) -> list[Dims]:
    _settle_geometry(node, 1)
    if not node.same(node.inputs[0], y := _pooled(node, node.inputs[1])):
        node.fail(f"pooling {node.show(1)} gives {list(y)}, but the loss is {node.show(0)}")
    return [node.inputs[1]]


def _bwd_shape(node: Shapes) -> list[Dims]:
    _settle_geometry(node, 0)
    dy, spans = node.inputs[0], zip(node.inputs[0][2:], node.attrs["window"], windows(node.attrs))
    dx = node.given or (*dy[:2], *(max(1, (n - 1) * w.stride + taps - w.pre - w.post) for n, taps, w in spans))
    if len(dx) != len(dy) or not node.same(_pooled(node, dx), dy):
        node.fail(f"pooling {list(dx)} does not give the loss, {node.show(0)}")
    if node.inputs[1]:
        node.require_same(0, 1)
    return [dx]


def _check_index(node: Shapes, index: TensorSpec, image: TensorSpec) -> None:
    if index.dtype not in (DataType.INT8, DataType.INT32, DataType.INT64):
        node.fail(f"the index must be INT8, INT32 or INT64, not {index.dtype.name}")
    if (pixels := math.prod(image.dims[2:])) > min(np.iinfo(index.dtype.numpy).max + 1, 2**31):
        node.fail(f"an {index.dtype.name} index cannot number the {pixels:,} pixels of {list(image.dims)}")


def _settle(node: Shapes, ports: Sequence[TensorSpec]) -> None:
    if len(ports) == 3 and ports[2]:
        _check_index(node, ports[2], ports[0])


def _settle_bwd(node: Shapes, ports: Sequence[TensorSpec]) -> None:
    if len(ports) == 3 and ports[1]:
        _check_index(node, ports[1], ports[2])


def _only_picks(attrs: Attrs) -> bool:
    return is_max(attrs) and "generate_index" not in attrs  # rounding makes ties, which would move the index


def _pads_with_zeros(mode: ResampleMode, fill: PaddingMode | None) -> bool:
    """Whether padding competes for a maximum. As in hipDNN's reference, NOT_SET stands for zeros."""
    is_infinite_average = (mode, fill) == (ResampleMode.AVGPOOL_INCLUDE_PADDING, PaddingMode.NEG_INF_PAD)
    if fill and (fill is PaddingMode.EDGE_VAL_PAD or is_infinite_average):
        raise NotSupportedError(f"dnnjit has no {mode.name} with the padding_mode {fill.name}")
    return mode is ResampleMode.MAXPOOL and fill in (PaddingMode.ZERO_PAD, PaddingMode.NOT_SET)


def _padding_mode(attrs: Attrs) -> str:
    return "neg_inf_pad" if is_max(attrs) and not attrs.get("pads_with_zeros") else "zero_pad"


def _gradient(node: Backward) -> list[Any]:
    geometry = {key: node.attrs[key] for key in ("mode", "window", *GEOMETRY)}
    return [node.g.resample_backward(node.loss, *node.inputs, padding_mode=_padding_mode(node.attrs), **geometry)]


def _write(node: NodeSpec, tensors: Tensors) -> Json:
    modes = {"resample_mode": node.attrs["mode"].lower(), "padding_mode": _padding_mode(node.attrs)}
    flags = {flag: True for flag in ("generate_index", "last_nan_wins") if node.attrs.get(flag)}
    return written(node, (*GEOMETRY, "window")) | modes | flags


def _json(hipdnn_type: str, read_more: Callable[[Reading], Json]) -> JsonForm:
    def read(node: Reading) -> Json:
        mode, geometry = node.fields.choice("resample_mode", spellings(ResampleMode.__members__)), read_geometry(node)
        fills = {**spellings(PaddingMode.__members__), "padding_not_set": "NOT_SET", "unset": "NOT_SET", "": None}
        fill = node.fields.choice("padding_mode", fills, "")
        return (
            {"mode": mode, "window": node.fields.integers("window"), "padding_mode": fill} | geometry | read_more(node)
        )

    return JsonForm(hipdnn_type, _write, read, is_flat=bool(hipdnn_type), writes_absent_ports=False)


class Pooling(Entries[T]):
    @overload
    def resample(
        self,
        input: T,
        mode: ResampleMode | str,
        window: PerAxis,
        stride: PerAxis | None = None,
        padding: PerAxis | None = None,
        *,
        generate_index: Literal[False] = False,
        **options: Unpack[PoolingOptions],
    ) -> T: ...
    @overload
    def resample(self, input: T, *geometry: Any, generate_index: Literal[True], **options: Any) -> tuple[T, T]: ...
    @Operation(
        "x -> y index?:int32",
        _shape,
        lower_forward,
        _gradient,
        _json("ResampleFwdAttributes", lambda node: {"generate_index": node.has("index")}),
        is_exact_on_integers=is_max,
        only_picks=_only_picks,
        settle=_settle,
    )
    def resample(self, input: T, *geometry: Any, generate_index: bool = False, **options: Any) -> Any:
        """Pooling. Takes mode, window, stride (the window), padding (or pre_padding and post_padding) and padding_mode.

        With `generate_index`, gives y and the place of each maximum among the input's pixels.
        """
        results = self._pooling("resample", [input], bool(generate_index), *geometry, **options)
        return results if generate_index else results[0]

    @Operation(
        "dy x -> dx",
        _backward_shape,
        lower_backward,
        json=_json("", lambda node: {"last_nan_wins": node.fields.get("last_nan_wins", bool, False)}),
        layout_from=1,
        is_exact_on_integers=is_max,
    )
    def resample_backward(self, loss: T, input: T, *geometry: Any, **options: Any) -> T:
        """Takes what `resample` does."""
        return self._pooling("resample_backward", [loss, input], False, *geometry, **options)[0]

    @Operation(
        "dy index?:int32 -> dx",
        _bwd_shape,
        partial(lower_backward, has_index=True),
        json=_json("ResampleBwdAttributes", lambda node: {"index": node.arguments.pop()}),
        is_exact_on_integers=is_max,
        settle=_settle_bwd,
    )
    def resample_bwd(self, loss: T, *geometry: Any, index: T | None = None, **options: Any) -> T:
        """Pooling's gradient without its input: MAXPOOL takes the index instead. Its set_dim chooses the size."""
        return self._pooling("resample_bwd", [loss, index], False, *geometry, **options)[0]

    def _pooling(
        self,
        op: str,
        inputs: Sequence[T | None],
        has_index: bool,
        mode: ResampleMode | str,
        window: PerAxis,
        stride: PerAxis | None = None,
        padding: PerAxis | None = None,
        *,
        pre_padding: PerAxis | None = None,
        post_padding: PerAxis | None = None,
        padding_mode: PaddingMode | str | None = None,
        last_nan_wins: bool = False,
        **options: Unpack[Options],
    ) -> tuple[T, ...]:
        attrs = both_sides(padding, pre_padding, post_padding)
        is_padded = any(any(side) if isinstance(side, tuple) else side for side in attrs.values())
        attrs |= per_axis(window=window, stride=window if stride is None else stride)
        attrs["mode"] = (kind := choice(ResampleMode, mode)).name
        fill = None if padding_mode is None else choice(PaddingMode, padding_mode)
        if is_padded and _pads_with_zeros(kind, fill) and op != "resample_bwd":  # there the index has settled it
            attrs["pads_with_zeros"] = True
        if last_nan_wins:
            if (op, kind) != ("resample_backward", ResampleMode.MAXPOOL):
                raise GraphError("only resample_backward with MAXPOOL takes last_nan_wins")
            attrs["last_nan_wins"] = True
        if has_index:
            if kind is not ResampleMode.MAXPOOL:
                raise GraphError(f"only MAXPOOL gives an index, not {kind.name}")
            attrs["generate_index"] = True
        if op == "resample_bwd" and (inputs[1] is None) == (kind is ResampleMode.MAXPOOL):
            raise GraphError("resample_bwd takes an index for MAXPOOL, and for no other mode")
        return self._add_node(op, inputs, options, [True] * (1 + has_index), **attrs)
