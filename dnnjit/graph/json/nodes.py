"""How each operation looks in JSON: its type, its ports and its parameters."""

from __future__ import annotations

import enum
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from dnnjit._spec import NodeSpec, TensorSpec
from dnnjit.graph.enums import (
    ConvolutionMode,
    NormForwardPhase,
    PaddingMode,
    PointwiseMode,
    ReductionMode,
    ResampleMode,
)
from dnnjit.graph.json.fields import Fields

Json: TypeAlias = dict[str, Any]
Tensors: TypeAlias = Sequence[TensorSpec]

PREFIX = "dnnjit."
SUFFIX = "_tensor_uid"
_OWN_MODES = ("COS", "MOD", "POW", "HARDSIGMOID_FWD", "HARDSIGMOID_BWD", "HARDSWISH_FWD", "HARDSWISH_BWD")
_GEOMETRY = ("pre_padding", "post_padding", "stride")
_PHASES = {"0": "INFERENCE", "1": "INFERENCE", "2": "TRAINING", "not_set": "INFERENCE"}


@dataclass(frozen=True)
class Form:
    """Ports are named in the order of the operation's inputs and outputs. `?` marks an optional one."""

    hipdnn_type: str  # empty if hipDNN lacks the operation
    inputs: str
    outputs: str
    write: Callable[[NodeSpec, Tensors], Json] = lambda node, tensors: {}
    read: Callable[[Fields, list[int]], Json] = lambda fields, dims: {}  # keywords for the Graph method
    hipdnn_can_say: Callable[[NodeSpec, Tensors], bool] = lambda node, tensors: True
    is_flat: bool = False  # its ports are on the node itself, and the absent ones are left out


def _names(kind: type[enum.Enum]) -> dict[str, str]:
    return {name.lower(): name for name in kind.__members__} | {
        f"{name.lower()}_op": name for name in ("MAX", "MIN") if name in kind.__members__
    }


def json_number(number: float | None) -> float | str | None:
    """JSON has no infinity and no NaN."""
    return number if number is None or math.isfinite(number) else str(number)


def _lists(node: NodeSpec, *keys: str) -> Json:
    return {key: list(node.attrs[key]) for key in keys}


def _geometry(fields: Fields, dims: list[int], *more: str) -> Json:
    both = fields.integers("padding", [0] * (len(dims) - 2))
    return {key: fields.integers(key, both if "padding" in key else [1] * len(both)) for key in (*_GEOMETRY, *more)}


def _convolution(hipdnn_type: str, inputs: str, output: str) -> Form:
    def write(node: NodeSpec, tensors: Tensors) -> Json:
        mode = "CONVOLUTION" if node.attrs["flip"] else "CROSS_CORRELATION"
        return {"parameters": {"conv_mode": mode, **_lists(node, *_GEOMETRY, "dilation")}}

    def read(fields: Fields, dims: list[int]) -> Json:
        mode = fields.choice("conv_mode", _names(ConvolutionMode) | {"unset": "CROSS_CORRELATION"}, "unset")
        return {"convolution_mode": mode, **_geometry(fields, dims, "dilation")}

    return Form(hipdnn_type, inputs, output, write, read)


# The key in JSON, the keyword of Graph.pointwise, the attribute, and the modes that it belongs to.
_PARAMETERS = (
    ("relu_lower_clip", "lower_clip", "lower_clip", "RELU"),
    ("relu_upper_clip", "upper_clip", "upper_clip", "RELU"),
    ("relu_lower_clip_slope", "negative_slope", "slope", "RELU"),
    ("swish_beta", "swish_beta", "beta", "SWISH"),
    ("elu_alpha", "elu_alpha", "alpha", "ELU"),
    ("softplus_beta", "softplus_beta", "beta", "SOFTPLUS"),
)
AXIS = "axis" + SUFFIX  # a number, despite its name


def _write_pointwise(node: NodeSpec, tensors: Tensors) -> Json:
    mode = node.attrs["mode"]
    numbers = {key: node.attrs.get(attr) if mode.startswith(of) else None for key, _, attr, of in _PARAMETERS}
    operation = mode.lower() + ("_op" if mode in ("MAX", "MIN") else "")
    parameters = {key: json_number(number) for key, number in numbers.items()}
    return {"inputs": {"operation": operation, AXIS: node.attrs.get("axis"), **parameters}}


def _read_pointwise(fields: Fields, dims: list[int]) -> Json:
    mode = fields.choice("operation" if "mode" not in fields.present else "mode", _names(PointwiseMode))
    axis = fields.get(AXIS, int) if mode == "GEN_INDEX" else None
    return {"mode": mode, "axis": axis, **{keyword: fields.number(key) for key, keyword, _, _ in _PARAMETERS}}


def _hipdnn_has_pointwise(node: NodeSpec, tensors: Tensors) -> bool:
    numbers = (node.attrs.get(attr, 0) for _, _, attr, _ in _PARAMETERS)
    return node.attrs["mode"] not in _OWN_MODES and all(map(math.isfinite, numbers))


def _write_pooling(node: NodeSpec, tensors: Tensors) -> Json:
    mode = node.attrs["mode"].lower()
    padding_mode = "neg_inf_pad" if mode == "maxpool" and not node.attrs.get("pads_with_zeros") else "zero_pad"
    written = {**_lists(node, *_GEOMETRY, "window"), "resample_mode": mode, "padding_mode": padding_mode}
    return written | {flag: True for flag in ("generate_index", "last_nan_wins") if node.attrs.get(flag)}


def _read_pooling(fields: Fields, dims: list[int]) -> Json:
    mode, geometry = fields.choice("resample_mode", _names(ResampleMode)), _geometry(fields, dims)
    fills = {**_names(PaddingMode), **dict.fromkeys(("padding_not_set", "unset"), "NOT_SET"), "": None}
    fill = fields.choice("padding_mode", fills, "")
    return {"mode": mode, "window": fields.integers("window"), "padding_mode": fill, **geometry}


def _read_resample_backward(fields: Fields, dims: list[int]) -> Json:
    return _read_pooling(fields, dims) | {"last_nan_wins": fields.get("last_nan_wins", bool, False)}


def _read_resample(fields: Fields, dims: list[int]) -> Json:
    return _read_pooling(fields, dims) | {"generate_index": "index" + SUFFIX in fields.present}


def normalized_dim_count(node: NodeSpec, dims: Sequence[int]) -> int:
    """How many of the last axes are normalised, or 0 if the normalised axes are not the last."""
    axes = node.attrs["axes"]
    trailing = range(min(axes, default=len(dims)), len(dims))
    return len(trailing) if all(axis in axes or dims[axis] == 1 for axis in trailing) else 0


def _trailing(node: NodeSpec, tensors: Tensors) -> int:
    return normalized_dim_count(node, tensors[node.inputs[0] or 0].dims)


def _phase(node: NodeSpec) -> str:
    return "INFERENCE" if node.outputs[1] is None else "TRAINING"


def _write_layernorm(node: NodeSpec, tensors: Tensors) -> Json:
    return {"normalized_dim_count": _trailing(node, tensors), "forward_phase": 1 + (_phase(node) == "TRAINING")}


def _read_phase(fields: Fields, dims: list[int]) -> Json:
    given = Fields(fields.place, {"forward_phase": str(fields.present.get("forward_phase", 0))})
    phase = given.choice("forward_phase", _names(NormForwardPhase) | _PHASES)
    saves = any(port + SUFFIX in fields.present for port in ("mean", "inv_variance", "inv_rms"))
    return {"norm_forward_phase": "TRAINING" if saves else phase}


def _has_default_epsilon(node: NodeSpec, tensors: Tensors) -> bool:
    return node.inputs[5] is None or tensors[node.inputs[5]].value == 1e-5


def _read_slice(fields: Fields, dims: list[int]) -> Json:
    starts, steps = fields.integers("start"), fields.integers("step")
    stops = [start + step * count for start, step, count in zip(starts, steps, dims)]
    return {
        "slices": [slice(start, None if stop < 0 else stop, step) for start, stop, step in zip(starts, stops, steps)]
    }


def _view(key: str) -> Form:
    return Form("", "x", "y", lambda node, _: _lists(node, key), lambda fields, _: {key: fields.integers(key)})


_GRADIENTS = "dx dscale dbias"

FORMS: dict[str, Form] = {
    "conv_fprop": _convolution("ConvolutionFwdAttributes", "x w", "y"),
    "conv_dgrad": _convolution("ConvolutionBwdAttributes", "dy w", "dx"),
    "conv_wgrad": _convolution("ConvolutionWrwAttributes", "x dy", "dw"),
    "matmul": Form("MatmulAttributes", "a b", "c"),
    "pointwise": Form(
        "PointwiseAttributes", "in_0 in_1? in_2?", "out_0", _write_pointwise, _read_pointwise, _hipdnn_has_pointwise
    ),
    "batchnorm": Form(
        "BatchnormAttributes",
        "x scale bias prev_running_mean? prev_running_variance? epsilon momentum?",
        "y mean? inv_variance? next_running_mean? next_running_variance?",
        lambda node, _: {"inputs": {"peer_stats" + SUFFIX: []}},
    ),
    "batchnorm_inference": Form("BatchnormInferenceAttributes", "x mean inv_variance scale bias", "y"),
    "batchnorm_inference_variance_ext": Form(
        "BatchnormInferenceAttributesVarianceExt", "x mean variance scale bias epsilon", "y"
    ),
    "batchnorm_backward": Form(
        "BatchnormBackwardAttributes",
        f"dy x scale mean? inv_variance? {PREFIX}epsilon?",
        _GRADIENTS,
        lambda node, _: {"inputs": {"peer_stats" + SUFFIX: []}},
        hipdnn_can_say=_has_default_epsilon,
    ),
    "layernorm": Form(
        "LayernormAttributes",
        "x scale bias epsilon",
        "y mean? inv_variance?",
        _write_layernorm,
        _read_phase,
        lambda node, tensors: _trailing(node, tensors) > 0,
    ),
    "rmsnorm": Form(
        "RMSNormAttributes",
        "x scale bias? epsilon",
        "y inv_rms?",
        lambda node, _: {"forward_phase": _phase(node)},
        _read_phase,
        lambda node, tensors: _trailing(node, tensors) > 0,
    ),
    "instancenorm": Form(
        "", "x scale bias epsilon", "y mean? inv_variance?", lambda n, _: {"forward_phase": _phase(n)}, _read_phase
    ),
    "adalayernorm": Form(
        "", "x scale bias? epsilon", "y mean? inv_variance?", lambda n, _: {"forward_phase": _phase(n)}, _read_phase
    ),
    "layernorm_backward": Form("", "dy x scale mean inv_variance", _GRADIENTS),
    "adalayernorm_backward": Form("", "dy x scale mean inv_variance", _GRADIENTS),
    "instancenorm_backward": Form("", "dy x scale mean inv_variance", _GRADIENTS),
    "rmsnorm_backward": Form(
        "", "dy x scale inv_rms", _GRADIENTS + "?", read=lambda f, _: {"has_dbias": "dbias" + SUFFIX in f.present}
    ),
    "reduction": Form(
        "ReductionAttributes",
        "in",
        "out",
        lambda node, _: {"mode": node.attrs["mode"].lower(), "is_deterministic": True},
        lambda fields, _: {"mode": fields.choice("mode", _names(ReductionMode))},
        is_flat=True,
    ),
    "genstats": Form("", "x", "sum sq_sum"),
    "resample": Form("ResampleFwdAttributes", "x", "y index?", _write_pooling, _read_resample, is_flat=True),
    "resample_bwd": Form("ResampleBwdAttributes", "dy index?", "dx", _write_pooling, _read_pooling, is_flat=True),
    "resample_backward": Form("", "dy x", "dx", _write_pooling, _read_resample_backward),
    "prelu": Form("", "x weight", "y"),
    "prelu_backward": Form("", "dy x weight", "dx dweight"),
    "reshape": Form("", "x", "y"),
    "view": Form("", "x", "y"),
    "transpose": _view("permutation"),
    "upsample": _view("factor"),
    "slice": Form("", "x", "y", lambda node, _: _lists(node, "start", "step"), _read_slice),
    "concatenate": Form(  # its one input port holds a list
        "", "x", "y", lambda node, _: {"axis": node.attrs["axis"]}, lambda fields, _: {"axis": fields.get("axis", int)}
    ),
}

OPERATION_OF_TYPE = {
    **{form.hipdnn_type: op for op, form in FORMS.items() if form.hipdnn_type},
    **{PREFIX + op: op for op in FORMS},
    # Only the newest hipDNN has these, so they are read but not written.
    "LayernormBackwardAttributes": "layernorm_backward",
    "RMSNormBackwardAttributes": "rmsnorm_backward",
}


def port_keys(ports: str) -> dict[str, bool]:
    """Each port's key, and whether it is optional."""
    return {port.removesuffix("?") + SUFFIX: port.endswith("?") for port in ports.split()}
