"""The graphs that each MIOpenDriver command stands for, one for each direction."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from dnnjit._dtypes import DataType
from dnnjit.frontends.miopen.flags import Command
from dnnjit.frontends.miopen.layers import (
    EPSILON,
    IS_CHANNELS_LAST,
    STEPS,
    Activation,
    Changes,
    inference_batchnorm,
    parameter,
)
from dnnjit.frontends.shared import layers
from dnnjit.frontends.shared.composer import Composer, packed_strides
from dnnjit.graph.graph import Graph
from dnnjit.graph.tensor import Tensor
from dnnjit.ir import layouts
from dnnjit.runtime.handle import Handle

FORWARD, BACKWARD = "Forward", "Backward"
DATA, WEIGHTS, BIAS = "Backward Data", "Backward Weights", "Backward Bias"
_ABBREVIATIONS = {FORWARD: "fwd", BACKWARD: "bwd", DATA: "dgrad", WEIGHTS: "wgrad", BIAS: "dbias"}
_FUSIONS = ("cbna", "cna", "na", "cn", "cba", "ca", "cb")
_POOLING = {"max": "MAXPOOL", "avg": "AVGPOOL_EXCLUDE_PADDING", "avg_in": "AVGPOOL_INCLUDE_PADDING"}
_MOMENTUM = 0.1


@dataclass(frozen=True)
class Problem:
    """One direction of a command. The graph's name sums the problem up."""

    direction: str  # "Forward", "Backward", "Backward Data", "Backward Weights" or "Backward Bias"
    graph: Graph


@dataclass(frozen=True)
class Shape:
    dims: Sequence[int]
    strides: Sequence[int]

    def __str__(self) -> str:
        is_last = layouts.order_of(self.dims, self.strides)[-1] == 1 and len(self.dims) > 2
        return _by(self.dims) + ("cl" if is_last else "")

    def input(self, g: Graph, name: str, dtype: DataType | None = None) -> Tensor:
        return g.tensor(self.dims, self.strides, dtype, name=name)


def _by(numbers: Sequence[int]) -> str:
    return "x".join(map(str, numbers))


class DriverLine:
    """A command with the user's changes, and the means to start and finish its graphs."""

    def __init__(self, command: Command, changes: Changes, handle: Handle | None) -> None:
        self.command, self._changes, self._handle = command, changes, handle

    def per_axis(self, stem: str, axes: str, least: int = 1) -> list[int]:
        return [self.command.integer(f"{stem}_{axis}", least) for axis in axes]

    def batch(self, own: int) -> int:
        return self._changes.batch or own

    def image(self, axes: str) -> list[int]:
        c = self.command
        return [self.batch(c.integer("batchsize")), c.integer("in_channels"), *self.per_axis("in", axes)]

    def shape(self, dims: Sequence[int], flag: str = "", channels_last: bool = False) -> Shape:
        channels_last = self.command.choice(flag, IS_CHANNELS_LAST) if flag else channels_last
        if self._changes.layout:
            channels_last = IS_CHANNELS_LAST[self._changes.layout.upper()]
        return Shape(dims, packed_strides(dims, channels_last))

    def written_shape(self, flag: str) -> Shape:
        """From `2x3x8x8`, or `{2,3,8,8}`, which a layout or strides may follow after a comma."""
        text = self.command.text(flag)
        sizes, _, layout = (text.strip("{}").replace(",", "x") if text.startswith("{") else text).upper().partition(",")
        numbers = r"\d{1,18}(X\d{1,18}){0,4}"
        has_strides = re.fullmatch(numbers, layout) and layout.count("X") == sizes.count("X")
        if not re.fullmatch(numbers, sizes) or not (has_strides or layout in IS_CHANNELS_LAST):
            self.command.fail(flag, "must be up to 5 sizes such as 2x3x8x8, then perhaps ,NHWC or as many strides")
        own = [int(size) for size in sizes.split("X")]
        if not all(own):
            self.command.fail(flag, "has a size of 0")
        dims = [self.batch(own[0]), *own[1:]]
        if has_strides and not self._changes.layout:
            return Shape(dims, [int(stride) for stride in layout.split("X")])
        return self.shape(dims, channels_last=IS_CHANNELS_LAST.get(layout, False))

    def passes(self) -> list[str]:
        """For the commands on which -F is 1 for forward, 2 for backward and 0 for both."""
        return [[FORWARD, BACKWARD], [FORWARD], [BACKWARD]][self.command.integer("forw", 0, 2)]

    def graph(self) -> Graph:
        return Graph(io_data_type=self.command.dtype, handle=self._handle)

    def finish(self, g: Graph, direction: str, summary: str, dtype: DataType | None = None, **results: Any) -> Problem:
        """The first result is the main one: it has `dtype`, and in a forward pass takes the fused steps."""
        (first, main), dtype = next(iter(results.items())), dtype or self.command.dtype
        steps = self._changes.fuse if direction == FORWARD else ()
        for step in steps:
            main = STEPS[step](g, main, dtype).set_stride(main.get_stride())
        for name, tensor in (results | {first: main.set_data_type(dtype)}).items():
            tensor.set_name(name).set_output(True)
        g.set_name(" ".join([self.command.name, _ABBREVIATIONS[direction], summary, *(f"+{step}" for step in steps)]))
        g.validate()
        return Problem(direction, g)


class Windows:
    """The padding and output sizes of a convolution or a pooling."""

    def __init__(self, line: DriverLine, axes: str, sizes: Sequence[int], taps: str, stride: str) -> None:
        c = line.command
        self.taps, self.stride = line.per_axis(taps, axes), line.per_axis(stride, axes)
        self.dilation = line.per_axis("dilation", axes) if c.has("dilation_h") else [1] * len(axes)
        self.padding = line.per_axis("pad", axes, 0)
        spans = [(count - 1) * gap + 1 for count, gap in zip(self.taps, self.dilation)]
        self.is_transposed = c.base == "conv" and c.choice("mode", {"conv": False, "trans": True})
        mode = c.choice("pad_mode", {mode: mode for mode in ("default", "same", "valid")})
        if mode != "default" and spans == self.taps and not self.is_transposed:  # MIOpen's own conditions
            needed = (max(span - (size % step or step), 0) for span, size, step in zip(spans, sizes, self.stride))
            self.padding = [total // 2 if mode == "same" else 0 for total in needed]
        self.sizes = []
        for axis, size, span, step, pad in zip(axes, sizes, spans, self.stride, self.padding):
            if self.is_transposed:
                self.sizes.append(
                    (size - 1) * step + span - 2 * pad + c.integer(f"trans_output_pad_{axis}", 0, step - 1)
                )
                if self.sizes[-1] < 1:
                    c.fail(f"pad_{axis}", "leaves no output")
            elif span > size + 2 * pad:
                c.fail(f"{taps}_{axis}", f"spans {span}, longer than the input: {size} with {c.show(f'pad_{axis}')}")
            else:
                self.sizes.append((size + 2 * pad - span) // step + 1)

    def __str__(self) -> str:
        described = (("s", self.stride, 1), ("p", self.padding, 0), ("d", self.dilation, 1))
        return "".join(
            f" {letter}{numbers[0] if len(set(numbers)) == 1 else _by(numbers)}"
            for letter, numbers, default in described
            if set(numbers) != {default}
        )


class Convolution:
    def __init__(self, line: DriverLine) -> None:
        c = line.command
        axes = "dhw"[-c.integer("spatial_dim", 2, 3) :]
        x = line.image(axes)
        self.windows = Windows(line, axes, x[2:], "fil", "conv_stride")
        filters, self.groups = c.integer("out_channels"), max(1, c.integer("group_count", 0))
        for flag in ("in_channels", "out_channels"):
            if c.integer(flag) % self.groups:
                c.fail("group_count", f"does not divide {c.show(flag)}")
        outer, inner = (x[1], filters) if self.windows.is_transposed else (filters, x[1])
        self.x = line.shape(x, "in_layout")
        self.w = line.shape([outer, inner // self.groups, *self.windows.taps], "fil_layout")
        self.y = line.shape([x[0], filters, *self.windows.sizes], "out_layout")

    def __str__(self) -> str:
        notes = f" g{self.groups}" * (self.groups > 1) + " trans" * self.windows.is_transposed
        return f"{self.x} * {self.w}{self.windows}{notes}"

    def add_to(self, g: Graph, direction: str) -> Tensor:
        s, composer = self.windows, Composer(g)
        geometry = {"padding": s.padding, "stride": s.stride, "dilation": s.dilation}
        if direction == BIAS:
            return layers.channel_sums(composer, self.y.input(g, "dy"))
        if direction == WEIGHTS:
            x, dy = self.x.input(g, "x"), self.y.input(g, "dy")
            dw = layers.weight_gradient(composer, x, dy, self.w.dims, s.is_transposed, **geometry)
            return dw.set_stride(self.w.strides)
        given, result = (self.x.input(g, "x"), self.y) if direction == FORWARD else (self.y.input(g, "dy"), self.x)
        w, transposed = self.w.input(g, "w"), s.is_transposed == (direction == FORWARD)
        y = layers.convolution(composer, given, w, None, result.dims, transposed, **geometry)
        return y.set_stride(result.strides)


def _conv(line: DriverLine) -> Iterator[Problem]:
    c, convolution = line.command, Convolution(line)
    mask, has_bias = c.integer("forw", 0, 7) or 7, c.switch("bias")
    dtype = DataType.INT32 if c.dtype is DataType.INT8 else c.dtype
    for bits, direction, name in ((1, FORWARD, "y"), (2, DATA, "dx"), (4, WEIGHTS, "dw"), (6 * has_bias, BIAS, "db")):
        if mask & bits:
            result = convolution.add_to(g := line.graph(), direction)
            if adds_bias := has_bias and direction == FORWARD:
                result = STEPS["bias"](g, result, dtype).set_stride(convolution.y.strides)
            yield line.finish(g, direction, f"{convolution}{' +bias' * adds_bias}", dtype, **{name: result})


def _fused_inference(line: DriverLine) -> Iterator[Problem]:
    c, g = line.command, line.graph()
    steps, activation = _FUSIONS[c.integer("fusion_mode", 0, 6)], Activation.of(c, "activMode")
    start = Convolution(line) if "c" in steps else line.shape(line.image("hw"), "in_layout")
    y = start.add_to(g, FORWARD) if isinstance(start, Convolution) else start.input(g, "x")
    layout = y.get_stride()
    if "b" in steps:
        y = STEPS["bias"](g, y, c.dtype)
    if "n" in steps:
        y = inference_batchnorm(g, y, c.dtype, per_activation=not c.switch("bnMode"))
    if "a" in steps:
        y = activation.forward(g, y)
    yield line.finish(g, FORWARD, f"{start} {steps}", y=y.set_stride(layout))


def _bnorm(line: DriverLine) -> Iterator[Problem]:
    c, g = line.command, line.graph()
    shape = line.shape(line.image("dhw" if c.integer("in_d", 0) else "hw"), "layout")
    forward, per_activation, saves, runs = (
        c.integer("forw", 0, 2),
        not c.switch("mode"),
        *map(c.switch, ("save", "run")),
    )
    activation = Activation.of(c, "activ_mode", "activ_alpha", "activ_beta")
    is_backward, is_mixed = c.switch("back") and not forward, c.name.endswith("16fp32")
    x, summary = shape.input(g, "x"), f"{shape} {'per-activation' if per_activation else 'spatial'}"

    def values(name: str, dtype: DataType = DataType.FLOAT) -> Tensor:
        return parameter(g, x, name, dtype, per_activation)

    scale, bias = (values(name, c.dtype if is_mixed else DataType.FLOAT) for name in ("bn_scale", "bn_bias"))
    is_given_statistics = saves if is_backward else forward == 2 and (runs or saves)
    if not is_given_statistics and math.prod(shape.dims) == math.prod(scale.get_dim()):
        c.fail("batchsize", f"(here {shape.dims[0]}) gives each statistic only 1 value; training needs at least 2")
    statistics: dict[str, Any] = {}
    if is_backward:
        dy = shape.input(g, "dy", dtype := DataType.FLOAT if is_mixed else c.dtype)
        saved: list[Any] = [values("mean"), values("inv_variance")] if saves else [None, None]
        if activation.mode and saves:
            dy = activation.backward(g, dy, g.batchnorm_inference(x, saved[0], saved[1], scale, bias))
        elif activation.mode:
            y, *saved = g.batchnorm(x, scale, bias, epsilon=EPSILON)[:3]
            dy = activation.backward(g, dy, y)
        dx, *gradients = g.batchnorm_backward(dy, x, scale, saved[0], saved[1], EPSILON)
        dscale, dbias = (gradient.set_data_type(DataType.FLOAT) for gradient in gradients)
        yield line.finish(g, BACKWARD, summary, dtype, dx=dx, dscale=dscale, dbias=dbias)
        return
    if is_given_statistics and c.switch("inverse_variance"):
        y = g.batchnorm_inference(x, values("mean"), values("inv_variance"), scale, bias)
    elif is_given_statistics:
        y = g.batchnorm_inference_variance_ext(x, values("mean"), values("variance"), scale, bias, EPSILON)
    else:
        running = [values("running_mean"), values("running_variance")] if runs else [None, None]
        y, *made = g.batchnorm(x, scale, bias, running[0], running[1], EPSILON, _MOMENTUM)
        names = ("mean", "inv_variance", "next_running_mean", "next_running_variance")
        wanted = zip(names, made, (saves, saves, runs, runs))
        statistics = {name: t.set_data_type(DataType.FLOAT) for name, t, is_wanted in wanted if t and is_wanted}
    y = activation.forward(g, y) if activation.mode else y
    yield line.finish(g, FORWARD, f"{summary} {'inference' if forward == 2 else 'training'}", y=y, **statistics)


def _prelu(line: DriverLine) -> Iterator[Problem]:
    c, shape = line.command, line.written_shape("input")
    if flag := "weight" in c.given:  # as MIOpen logs it
        c.given["weight"] = c.given["weight"].strip("{}")
    count = c.integer(name := "weight" if flag else "NumParameters")
    if count not in (1, *shape.dims[1:2]):
        c.fail(name, f"must be 1 or the second size of {c.show('input')}")
    for direction in line.passes():
        g = line.graph()
        x, weight = shape.input(g, "x"), g.tensor([count], name="weight")
        made = (g.prelu(x, weight),) if direction == FORWARD else g.prelu_backward(shape.input(g, "dy"), x, weight)
        results: dict[str, Any] = dict(zip(("y",) if direction == FORWARD else ("dx", "dweight"), made))
        yield line.finish(g, direction, f"{shape} * {count}", **results)


def _activ(line: DriverLine) -> Iterator[Problem]:
    shape, activation = line.shape(line.image("hw")), Activation.of(line.command, "mode")
    for direction in line.passes():
        g, summary = line.graph(), f"{shape} mode {activation.mode}"
        x = shape.input(g, "x")
        if direction == FORWARD:
            yield line.finish(g, direction, summary, y=activation.forward(g, x))
        else:
            yield line.finish(g, direction, summary, dx=activation.backward(g, shape.input(g, "dy"), x))


def _pool(line: DriverLine) -> Iterator[Problem]:
    c = line.command
    if c.text("input").isdecimal():
        c.given["in_w"] = c.given.pop("input")
    if "input" not in c.given:
        shape = line.shape(line.image("dhw"[-c.integer("spatial_dim", 2, 3) :]))
    elif len((shape := line.written_shape("input")).dims) < 4:
        c.fail("input", "must have 4 or 5 sizes")
    axes = "dhw"[5 - len(shape.dims) :]
    s, mode = Windows(line, axes, shape.dims[2:], "win", "pool_stride"), c.choice("mode", _POOLING)
    for axis, pad, taps in zip(axes, s.padding, s.taps):
        if pad >= taps:
            c.fail(f"pad_{axis}", f"must be smaller than {c.show(f'win_{axis}')}")
    dims = [*shape.dims[:2], *s.sizes]
    pooled = Shape(dims, layouts.packed(dims, layouts.order_of(shape.dims, shape.strides)))
    for direction in line.passes():
        g, summary = line.graph(), f"{shape} {c.text('mode')} {_by(s.taps)}{s}"
        operands = (shape.input(g, "x"), mode, s.taps, s.stride, s.padding)
        if direction == FORWARD:
            yield line.finish(g, direction, summary, y=g.resample(*operands))
        else:
            yield line.finish(g, direction, summary, dx=g.resample_backward(pooled.input(g, "dy"), *operands))


BUILDERS: dict[str, Callable[[DriverLine], Iterator[Problem]]] = {
    "conv": _conv,
    "bnorm": _bnorm,
    "prelu": _prelu,
    "activ": _activ,
    "pool": _pool,
    "CBAInfer": _fused_inference,
}
