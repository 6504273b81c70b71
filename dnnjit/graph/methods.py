"""The operations as methods of a graph. docs/operations.md says what each computes."""

from __future__ import annotations

import builtins
import enum
import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeAlias, TypedDict, TypeVar, Unpack, overload

from dnnjit._errors import GraphError, NotSupportedError
from dnnjit.graph.builder import Builder
from dnnjit.graph.enums import (
    ConvolutionMode,
    NormForwardPhase,
    PaddingMode,
    PointwiseMode,
    ReductionMode,
    ResampleMode,
)
from dnnjit.graph.tensor import Tensor, integers
from dnnjit.operations.pointwise import FORMULAS

Operand: TypeAlias = Tensor | float
PerAxis: TypeAlias = int | Sequence[int]
Gradients: TypeAlias = tuple[Tensor, Tensor, Tensor]
Normalized: TypeAlias = tuple[Tensor, Tensor | None, Tensor | None]
_Choice = TypeVar("_Choice", bound=enum.Enum)


class Options(TypedDict, total=False):
    """The keywords that every operation takes."""

    name: str
    compute_data_type: object


def choice(kind: type[_Choice], given: object) -> _Choice:
    """A member of an enumeration, or its name in any case."""
    try:
        return kind(given.upper() if isinstance(given, str) else given)
    except ValueError:
        raise GraphError(f"{given!r} is not one of {', '.join(kind.__members__)}") from None


def _per_axis(**given: object) -> dict[str, Any]:
    return {k: int(v) if isinstance(v, numbers.Integral) else integers(v, k) for k, v in given.items()}


def _padding(padding: PerAxis | None, pre: PerAxis | None, post: PerAxis | None) -> dict[str, Any]:
    if padding is not None and not (pre is None and post is None):
        raise GraphError("give either padding, or pre_padding and post_padding")
    both = 0 if padding is None else padding
    return _per_axis(pre_padding=both if pre is None else pre, post_padding=both if post is None else post)


def _pads_with_zeros(mode: ResampleMode, fill: PaddingMode | None) -> bool:
    """Whether padding competes for a maximum. As in hipDNN's reference, NOT_SET stands for zeros."""
    is_infinite_average = (mode, fill) == (ResampleMode.AVGPOOL_INCLUDE_PADDING, PaddingMode.NEG_INF_PAD)
    if fill and (fill is PaddingMode.EDGE_VAL_PAD or is_infinite_average):
        raise NotSupportedError(f"dnnjit has no {mode.name} with the padding_mode {fill.name}")
    return mode is ResampleMode.MAXPOOL and fill in (PaddingMode.ZERO_PAD, PaddingMode.NOT_SET)


def _unary(mode: str) -> Callable[..., Tensor]:
    def method(self: Methods, input: Operand, **options: Unpack[Options]) -> Tensor:
        return self.pointwise(input, mode=mode, **options)

    return method


def _binary(mode: str) -> Callable[..., Tensor]:
    def method(self: Methods, a: Operand, b: Operand, **options: Unpack[Options]) -> Tensor:
        return self.pointwise(a, b, mode=mode, **options)

    return method


def _numbered(mode: str) -> Callable[..., Tensor]:
    def method(self: Methods, input0: Operand, input1: Operand, **options: Unpack[Options]) -> Tensor:
        return self.pointwise(input0, input1, mode=mode, **options)

    return method


def _comparison(mode: str) -> Callable[..., Tensor]:
    def method(self: Methods, input: Operand, comparison: Operand, **options: Unpack[Options]) -> Tensor:
        return self.pointwise(input, comparison, mode=mode, **options)

    return method


def _backward(mode: str) -> Callable[..., Tensor]:
    def method(self: Methods, loss: Operand, input: Operand, **options: Unpack[Options]) -> Tensor:
        return self.pointwise(loss, input, mode=mode, **options)

    return method


class Methods(Builder):
    def _apply(
        self,
        op: str,
        inputs: Sequence[object],
        outputs: Sequence[str | None],
        options: Options,
        attrs: dict[str, Any] | None = None,
        optional: Sequence[int] = (),
    ) -> Any:
        if unknown := options.keys() - Options.__annotations__.keys():
            raise TypeError(f"{op} got an unexpected keyword argument {builtins.min(unknown)!r}")
        return self._add_node(
            op, inputs, outputs, options.get("name", ""), options.get("compute_data_type"), attrs, optional
        )

    def _single(self, op: str, inputs: Sequence[object], port: str, options: Options, **attrs: Any) -> Tensor:
        result: Tensor = self._apply(op, inputs, [port], options, attrs)
        return result

    # Convolution and matmul

    def _convolution(
        self,
        op: str,
        inputs: Sequence[Tensor],
        port: str,
        padding: PerAxis | None = None,
        stride: PerAxis = 1,
        dilation: PerAxis = 1,
        *,
        pre_padding: PerAxis | None = None,
        post_padding: PerAxis | None = None,
        convolution_mode: ConvolutionMode | str = ConvolutionMode.CROSS_CORRELATION,
        **options: Unpack[Options],
    ) -> Tensor:
        flip = choice(ConvolutionMode, convolution_mode) is ConvolutionMode.CONVOLUTION
        geometry = _padding(padding, pre_padding, post_padding) | _per_axis(stride=stride, dilation=dilation)
        return self._single(op, inputs, port, options, flip=flip, **geometry)

    def conv_fprop(self, image: Tensor, weight: Tensor, *geometry: Any, **keywords: Any) -> Tensor:
        """Takes padding (or pre_padding and post_padding), stride, dilation and convolution_mode."""
        return self._convolution("conv_fprop", [image, weight], "Y", *geometry, **keywords)

    def conv_dgrad(self, loss: Tensor, filter: Tensor, *geometry: Any, **keywords: Any) -> Tensor:
        """The image's gradient, which is also transposed convolution. Its set_dim chooses size and groups."""
        return self._convolution("conv_dgrad", [loss, filter], "DX", *geometry, **keywords)

    def conv_wgrad(self, image: Tensor, loss: Tensor, *geometry: Any, **keywords: Any) -> Tensor:
        """The filter's gradient. Its set_dim chooses size and groups."""
        return self._convolution("conv_wgrad", [image, loss], "DW", *geometry, **keywords)

    def matmul(self, A: Tensor, B: Tensor, **options: Unpack[Options]) -> Tensor:
        return self._single("matmul", [A, B], "C", options)

    # Normalisation

    def batchnorm(
        self,
        input: Tensor,
        scale: Operand,
        bias: Operand,
        in_running_mean: Tensor | None = None,
        in_running_var: Tensor | None = None,
        epsilon: Operand = 1e-5,
        momentum: Operand | None = None,
        peer_stats: Sequence[Tensor] = (),
        **options: Unpack[Options],
    ) -> tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor | None]:
        """Gives y, mean, inv_variance, next running mean and next running variance."""
        if peer_stats:
            raise NotSupportedError("batchnorm does not share statistics between devices: peer_stats must be empty")
        tracks = not (in_running_mean is None and in_running_var is None)
        if tracks and None in (in_running_mean, in_running_var, momentum):
            raise GraphError("batchnorm needs in_running_mean, in_running_var and momentum together")
        inputs = [input, scale, bias, in_running_mean, in_running_var, epsilon, momentum if tracks else None]
        ports = ["Y", "MEAN", "INV_VARIANCE", *(("NEXT_RUNNING_MEAN", "NEXT_RUNNING_VAR") if tracks else (None, None))]
        y, mean, inverse, next_mean, next_var = self._apply("batchnorm", inputs, ports, options, optional=(3, 4, 6))
        return y, mean, inverse, next_mean, next_var

    def batchnorm_inference(
        self,
        input: Tensor,
        mean: Operand,
        inv_variance: Operand,
        scale: Operand,
        bias: Operand,
        **options: Unpack[Options],
    ) -> Tensor:
        return self._single("batchnorm_inference", [input, mean, inv_variance, scale, bias], "Y", options)

    def batchnorm_inference_variance_ext(
        self,
        input: Tensor,
        mean: Operand,
        variance: Operand,
        scale: Operand,
        bias: Operand,
        epsilon: Operand = 1e-5,
        **options: Unpack[Options],
    ) -> Tensor:
        inputs = [input, mean, variance, scale, bias, epsilon]
        return self._single("batchnorm_inference_variance_ext", inputs, "Y", options)

    def _gradients(
        self, op: str, inputs: Sequence[object], options: Options, optional: Sequence[int] = ()
    ) -> Gradients:
        results: Gradients = self._apply(op, inputs, ["DX", "DSCALE", "DBIAS"], options, optional=optional)
        return results

    def batchnorm_backward(
        self,
        grad: Tensor,
        input: Tensor,
        scale: Tensor,
        mean: Tensor | None = None,
        inv_variance: Tensor | None = None,
        epsilon: Operand = 1e-5,
        peer_stats: Sequence[Tensor] = (),
        **options: Unpack[Options],
    ) -> Gradients:
        """Gives dx, dscale and dbias. Without the saved statistics it recomputes them."""
        if peer_stats:
            raise NotSupportedError("batchnorm does not share statistics between devices: peer_stats must be empty")
        if (mean is None) != (inv_variance is None):
            raise GraphError("batchnorm_backward needs mean and inv_variance together, or neither")
        inputs = [grad, input, scale, mean, inv_variance, epsilon if mean is None else None]
        return self._gradients("batchnorm_backward", inputs, options, optional=(3, 4, 5))

    def _normalized(
        self, op: str, phase: object, inputs: Sequence[object], saved: Sequence[str], options: Options
    ) -> Any:
        is_training = choice(NormForwardPhase, phase) is NormForwardPhase.TRAINING
        ports = ["Y", *(port if is_training else None for port in saved)]
        return self._apply(op, inputs, ports, options, optional=[2] if op in ("rmsnorm", "adalayernorm") else [])

    def layernorm(
        self,
        norm_forward_phase: NormForwardPhase | str,
        input: Tensor,
        scale: Tensor,
        bias: Operand,
        epsilon: Operand = 1e-5,
        **options: Unpack[Options],
    ) -> Normalized:
        """Gives y, mean and inv_variance, over the axes on which the scale's size is not 1."""
        results: Normalized = self._normalized(
            "layernorm", norm_forward_phase, [input, scale, bias, epsilon], ["MEAN", "INV_VARIANCE"], options
        )
        return results

    def adalayernorm(
        self,
        norm_forward_phase: NormForwardPhase | str,
        input: Tensor,
        scale: Tensor,
        bias: Operand | None = None,
        epsilon: Operand = 1e-5,
        **options: Unpack[Options],
    ) -> Normalized:
        """As layernorm, but never over axis 0, so each sample may have its own scale and bias."""
        results: Normalized = self._normalized(
            "adalayernorm", norm_forward_phase, [input, scale, bias, epsilon], ["MEAN", "INV_VARIANCE"], options
        )
        return results

    def instancenorm(
        self,
        norm_forward_phase: NormForwardPhase | str,
        input: Tensor,
        scale: Operand,
        bias: Operand,
        epsilon: Operand = 1e-5,
        **options: Unpack[Options],
    ) -> Normalized:
        """Gives y, mean and inv_variance, over the spatial axes."""
        results: Normalized = self._normalized(
            "instancenorm", norm_forward_phase, [input, scale, bias, epsilon], ["MEAN", "INV_VARIANCE"], options
        )
        return results

    def rmsnorm(
        self,
        norm_forward_phase: NormForwardPhase | str,
        input: Tensor,
        scale: Tensor,
        bias: Operand | None = None,
        epsilon: Operand = 1e-5,
        **options: Unpack[Options],
    ) -> tuple[Tensor, Tensor | None]:
        y, inverse = self._normalized(
            "rmsnorm", norm_forward_phase, [input, scale, bias, epsilon], ["INV_VARIANCE"], options
        )
        return y, inverse

    def layernorm_backward(
        self, grad: Tensor, input: Tensor, scale: Tensor, mean: Tensor, inv_variance: Tensor, **options: Unpack[Options]
    ) -> Gradients:
        return self._gradients("layernorm_backward", [grad, input, scale, mean, inv_variance], options)

    def adalayernorm_backward(
        self, grad: Tensor, input: Tensor, scale: Tensor, mean: Tensor, inv_variance: Tensor, **options: Unpack[Options]
    ) -> Gradients:
        return self._gradients("adalayernorm_backward", [grad, input, scale, mean, inv_variance], options)

    def instancenorm_backward(
        self,
        grad: Tensor,
        input: Tensor,
        scale: Operand,
        mean: Tensor,
        inv_variance: Tensor,
        **options: Unpack[Options],
    ) -> Gradients:
        return self._gradients("instancenorm_backward", [grad, input, scale, mean, inv_variance], options)

    def rmsnorm_backward(
        self,
        grad: Tensor,
        input: Tensor,
        scale: Tensor,
        inv_variance: Tensor,
        has_dbias: bool = False,
        **options: Unpack[Options],
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        ports = ["DX", "DSCALE", "DBIAS" if has_dbias else None]
        dx, dscale, dbias = self._apply("rmsnorm_backward", [grad, input, scale, inv_variance], ports, options)
        return dx, dscale, dbias

    # Reductions and pooling

    def reduction(self, input: Tensor, mode: ReductionMode | str, **options: Unpack[Options]) -> Tensor:
        """Reduces the axes on which the result's set_dim gives a size of 1."""
        return self._single("reduction", [input], "Y", options, mode=choice(ReductionMode, mode).name)

    def genstats(self, input: Tensor, **options: Unpack[Options]) -> tuple[Tensor, Tensor]:
        """Gives each channel's sum and sum of squares."""
        sums, squares = self._apply("genstats", [input], ["SUM", "SQ_SUM"], options)
        return sums, squares

    def _pooling(
        self,
        op: str,
        inputs: Sequence[Tensor | None],
        ports: Sequence[str],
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
    ) -> Any:
        attrs = _padding(padding, pre_padding, post_padding)
        is_padded = any(any(side) if isinstance(side, tuple) else side for side in attrs.values())
        attrs |= _per_axis(window=window, stride=window if stride is None else stride)
        attrs["mode"] = (kind := choice(ResampleMode, mode)).name
        fill = None if padding_mode is None else choice(PaddingMode, padding_mode)
        if is_padded and _pads_with_zeros(kind, fill) and op != "resample_bwd":  # there the index has settled it
            attrs["pads_with_zeros"] = True
        if last_nan_wins:
            if (op, kind) != ("resample_backward", ResampleMode.MAXPOOL):
                raise GraphError("only resample_backward with MAXPOOL takes last_nan_wins")
            attrs["last_nan_wins"] = True
        if "INDEX" in ports:
            if kind is not ResampleMode.MAXPOOL:
                raise GraphError(f"only MAXPOOL gives an index, not {kind.name}")
            attrs["generate_index"] = True
        if op == "resample_bwd" and (inputs[1] is None) == (kind is ResampleMode.MAXPOOL):
            raise GraphError("resample_bwd takes an index for MAXPOOL, and for no other mode")
        return self._apply(op, inputs, ports, options, attrs, optional=[1] if op == "resample_bwd" else [])

    @overload
    def resample(
        self, input: Tensor, *geometry: Any, generate_index: Literal[False] = False, **keywords: Any
    ) -> Tensor: ...
    @overload
    def resample(
        self, input: Tensor, *geometry: Any, generate_index: Literal[True], **keywords: Any
    ) -> tuple[Tensor, Tensor]: ...
    def resample(self, input: Tensor, *geometry: Any, generate_index: bool = False, **keywords: Any) -> Any:
        """Pooling. Takes mode, window, stride (the window), padding (or pre_padding and post_padding) and padding_mode.

        With `generate_index`, gives y and the place of each maximum among the input's pixels.
        """
        return self._pooling("resample", [input], ["Y", "INDEX"] if generate_index else ["Y"], *geometry, **keywords)

    def resample_backward(self, loss: Tensor, input: Tensor, *geometry: Any, **keywords: Any) -> Tensor:
        dx: Tensor = self._pooling("resample_backward", [loss, input], ["DX"], *geometry, **keywords)
        return dx

    def resample_bwd(self, loss: Tensor, *geometry: Any, index: Tensor | None = None, **keywords: Any) -> Tensor:
        """Pooling's gradient without its input: MAXPOOL takes the index instead. Its set_dim chooses the size."""
        dx: Tensor = self._pooling("resample_bwd", [loss, index], ["DX"], *geometry, **keywords)
        return dx

    # Pointwise

    def pointwise(
        self,
        *inputs: Operand,
        mode: PointwiseMode | str,
        negative_slope: float | None = None,
        lower_clip: float | None = None,
        upper_clip: float | None = None,
        swish_beta: float | None = None,
        elu_alpha: float | None = None,
        softplus_beta: float | None = None,
        axis: int | None = None,
        **options: Unpack[Options],
    ) -> Tensor:
        """The general form. It ignores the parameters of other modes, and a unary mode ignores a second input."""
        name = choice(PointwiseMode, mode).name
        formula = FORMULAS[name]
        if len(inputs) != formula.arity and (formula.arity, len(inputs)) != (1, 2):
            raise GraphError(f"the pointwise mode {name} takes {formula.arity} inputs, not {len(inputs)}")
        beta = swish_beta if name.startswith("SWISH") else softplus_beta
        given = {"slope": negative_slope, "lower_clip": lower_clip, "upper_clip": upper_clip, "beta": beta}
        given |= {"alpha": elu_alpha, "axis": axis}
        attrs: dict[str, Any] = {}
        for key in formula.parameters:
            if (number := given[key]) is None or (key, number) == ("upper_clip", math.inf):
                continue
            if not isinstance(number, numbers.Real) or math.isnan(number):
                raise GraphError(f"the {key} of {name} must be a number, not {number!r}")
            attrs[key] = integers([number], key)[0] if key == "axis" else float(number)
        return self._single("pointwise", inputs[: formula.arity], "OUT_0", options, mode=name, **attrs)

    def bias(self, input: Tensor, bias: Operand, **options: Unpack[Options]) -> Tensor:
        return self._single("pointwise", [input, bias], "OUT_0", options, mode="ADD", is_parameter=True)

    def scale(self, input: Tensor, scale: Operand, **options: Unpack[Options]) -> Tensor:
        return self._single("pointwise", [input, scale], "OUT_0", options, mode="MUL", is_parameter=True)

    def binary_select(self, input0: Operand, input1: Operand, mask: Operand, **options: Unpack[Options]) -> Tensor:
        return self.pointwise(input0, input1, mask, mode="BINARY_SELECT", **options)

    def gen_index(self, input: Tensor, axis: int, **options: Unpack[Options]) -> Tensor:
        return self.pointwise(input, mode="GEN_INDEX", axis=axis, **options)

    def relu(
        self,
        input: Operand,
        negative_slope: float | None = None,
        lower_clip: float | None = None,
        upper_clip: float | None = None,
        **options: Unpack[Options],
    ) -> Tensor:
        return self.pointwise(
            input,
            mode="RELU_FWD",
            negative_slope=negative_slope,
            lower_clip=lower_clip,
            upper_clip=upper_clip,
            **options,
        )

    def relu_backward(
        self,
        loss: Operand,
        input: Operand,
        negative_slope: float | None = None,
        lower_clip: float | None = None,
        upper_clip: float | None = None,
        **options: Unpack[Options],
    ) -> Tensor:
        return self.pointwise(
            loss,
            input,
            mode="RELU_BWD",
            negative_slope=negative_slope,
            lower_clip=lower_clip,
            upper_clip=upper_clip,
            **options,
        )

    def leaky_relu(self, input: Operand, negative_slope: float = 0.01, **options: Unpack[Options]) -> Tensor:
        return self.relu(input, negative_slope, **options)

    def leaky_relu_backward(
        self, loss: Operand, input: Operand, negative_slope: float = 0.01, **options: Unpack[Options]
    ) -> Tensor:
        return self.relu_backward(loss, input, negative_slope, **options)

    def elu(self, input: Operand, elu_alpha: float | None = None, **options: Unpack[Options]) -> Tensor:
        return self.pointwise(input, mode="ELU_FWD", elu_alpha=elu_alpha, **options)

    def elu_backward(
        self, loss: Operand, input: Operand, elu_alpha: float | None = None, **options: Unpack[Options]
    ) -> Tensor:
        return self.pointwise(loss, input, mode="ELU_BWD", elu_alpha=elu_alpha, **options)

    def softplus(self, input: Operand, softplus_beta: float | None = None, **options: Unpack[Options]) -> Tensor:
        return self.pointwise(input, mode="SOFTPLUS_FWD", softplus_beta=softplus_beta, **options)

    def softplus_backward(
        self, loss: Operand, input: Operand, softplus_beta: float | None = None, **options: Unpack[Options]
    ) -> Tensor:
        return self.pointwise(loss, input, mode="SOFTPLUS_BWD", softplus_beta=softplus_beta, **options)

    def swish(self, input: Operand, swish_beta: float | None = None, **options: Unpack[Options]) -> Tensor:
        return self.pointwise(input, mode="SWISH_FWD", swish_beta=swish_beta, **options)

    def swish_backward(
        self, loss: Operand, input: Operand, swish_beta: float | None = None, **options: Unpack[Options]
    ) -> Tensor:
        return self.pointwise(loss, input, mode="SWISH_BWD", swish_beta=swish_beta, **options)

    def prelu(self, input: Tensor, weight: Tensor, **options: Unpack[Options]) -> Tensor:
        return self._single("prelu", [input, weight], "Y", options)

    def prelu_backward(
        self, loss: Tensor, input: Tensor, weight: Tensor, **options: Unpack[Options]
    ) -> tuple[Tensor, Tensor]:
        dx, dweight = self._apply("prelu_backward", [loss, input, weight], ["DX", "DWEIGHT"], options)
        return dx, dweight

    # Views

    def reshape(self, input: Tensor, **options: Unpack[Options]) -> Tensor:
        """The same elements in row-major order, with the dimensions that the result's set_dim gives."""
        return self._single("reshape", [input], "Y", options)

    def view(self, input: Tensor, **options: Unpack[Options]) -> Tensor:
        """The input's memory, read with the dimensions and strides that the result's set_dim and set_stride give."""
        return self._single("view", [input], "Y", options)

    def transpose(self, input: Tensor, permutation: Sequence[int], **options: Unpack[Options]) -> Tensor:
        return self._single("transpose", [input], "Y", options, permutation=integers(permutation, "a permutation"))

    def slice(self, input: Tensor, slices: Sequence[builtins.slice], **options: Unpack[Options]) -> Tensor:
        if not isinstance(slices, Sequence) or not all(isinstance(part, builtins.slice) for part in slices):
            raise GraphError(f"slices must be a list of slice objects, not {slices!r}")
        bounds = [(part.start, part.stop, part.step) for part in slices]
        integers([bound for part in bounds for bound in part if bound is not None], "a slice's bounds")
        plain = tuple(tuple(None if bound is None else int(bound) for bound in part) for part in bounds)
        return self._single("slice", [input], "Y", options, slices=plain)

    def upsample(self, input: Tensor, factor: Sequence[int], **options: Unpack[Options]) -> Tensor:
        """Repeat each element `factor[axis]` times along every axis: nearest-neighbour upsampling."""
        return self._single("upsample", [input], "Y", options, factor=integers(factor, "factor"))

    def concatenate(self, inputs: Sequence[Tensor], axis: int, **options: Unpack[Options]) -> Tensor:
        if not isinstance(inputs, Sequence) or not inputs:
            raise GraphError("concatenate needs a list of at least one tensor")
        return self._single("concatenate", inputs, "Y", options, axis=integers([axis], "axis")[0])

    add = _binary("ADD")
    sub = _binary("SUB")
    mul = _binary("MUL")
    div = _binary("DIV")
    add_square = _binary("ADD_SQUARE")
    logical_and = _binary("LOGICAL_AND")
    logical_or = _binary("LOGICAL_OR")
    max = _numbered("MAX")
    min = _numbered("MIN")
    mod = _numbered("MOD")
    pow = _numbered("POW")
    cmp_eq = _comparison("CMP_EQ")
    cmp_neq = _comparison("CMP_NEQ")
    cmp_gt = _comparison("CMP_GT")
    cmp_ge = _comparison("CMP_GE")
    cmp_lt = _comparison("CMP_LT")
    cmp_le = _comparison("CMP_LE")
    abs = _unary("ABS")
    ceil = _unary("CEIL")
    cos = _unary("COS")
    erf = _unary("ERF")
    exp = _unary("EXP")
    floor = _unary("FLOOR")
    identity = _unary("IDENTITY")
    log = _unary("LOG")
    logical_not = _unary("LOGICAL_NOT")
    neg = _unary("NEG")
    reciprocal = _unary("RECIPROCAL")
    rsqrt = _unary("RSQRT")
    sin = _unary("SIN")
    sqrt = _unary("SQRT")
    tan = _unary("TAN")
    gelu = _unary("GELU_FWD")
    gelu_backward = _backward("GELU_BWD")
    gelu_approx_tanh = _unary("GELU_APPROX_TANH_FWD")
    gelu_approx_tanh_backward = _backward("GELU_APPROX_TANH_BWD")
    hardsigmoid = _unary("HARDSIGMOID_FWD")
    hardsigmoid_backward = _backward("HARDSIGMOID_BWD")
    hardswish = _unary("HARDSWISH_FWD")
    hardswish_backward = _backward("HARDSWISH_BWD")
    sigmoid = _unary("SIGMOID_FWD")
    sigmoid_backward = _backward("SIGMOID_BWD")
    tanh = _unary("TANH_FWD")
    tanh_backward = _backward("TANH_BWD")
