"""Batch, instance, layer and RMS normalisation, which differ mostly in the axes of their statistics."""

from __future__ import annotations

import enum
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Unpack

from dnnjit._errors import GraphError, NotSupportedError
from dnnjit._json import Fields
from dnnjit._spec import NodeSpec
from dnnjit.operations.arguments import Named, choice
from dnnjit.operations.entry import Entries, Operation, Options, T, never
from dnnjit.operations.gradients.normalization import backward_gradient, forward_gradient, inference_gradient
from dnnjit.operations.json_form import PREFIX, SUFFIX, Json, JsonForm, Reading, Tensors, spellings
from dnnjit.operations.lowerings.normalization import (
    lower_backward,
    lower_batchnorm,
    lower_forward,
    lower_inference,
    lower_inference_from_variance,
    lower_rmsnorm,
    lower_rmsnorm_backward,
)
from dnnjit.operations.shapes import Dims, Shapes, aligned

ChooseAxes = Callable[[Dims], Dims]  # from the scale's dimensions


class NormForwardPhase(Named):
    INFERENCE = enum.auto()
    TRAINING = enum.auto()


def _where_scale_is_shared(scale: Dims) -> Dims:
    return tuple(axis for axis, size in enumerate(scale) if size == 1)


def _where_scale_varies(scale: Dims) -> Dims:
    return tuple(axis for axis, size in enumerate(scale) if size != 1)


def _within_a_sample(scale: Dims) -> Dims:
    return tuple(axis for axis in _where_scale_varies(scale) if axis)


def _spatial(scale: Dims) -> Dims:
    return tuple(range(2, len(scale)))


def _statistics_dims(node: Shapes, x: int, choose: ChooseAxes) -> Dims:
    """Checks the scale, which follows x, and settles the axes."""
    node.require_parameter(x + 1, of=x)
    dims = node.inputs[x]
    axes = node.attrs["axes"] = choose(aligned(node.inputs[x + 1], len(dims)))
    if choose in (_where_scale_varies, _within_a_sample):  # over rows, of which there may be any number
        node.sizes.fix(*(dims[axis] for axis in axes))
        node.sizes.free(*dims[1:2])
    return tuple(1 if axis in axes else size for axis, size in enumerate(dims))


def _require_statistic(node: Shapes, at: int, dims: Dims) -> None:
    if node.inputs[at] and not node.same(aligned(node.inputs[at], len(dims)), dims):
        node.fail(f"{node.show(at)} must have the dimensions of the statistics, {list(dims)}")


def _forward_shape(choose: ChooseAxes) -> Callable[[Shapes], list[Dims]]:
    def shape(node: Shapes) -> list[Dims]:
        statistics = _statistics_dims(node, 0, choose)
        node.require_parameter(2, of=0)
        node.require_scalar(3)
        return [node.inputs[0], statistics, statistics]

    return shape


def _batchnorm_shape(node: Shapes) -> list[Dims]:
    statistics = _statistics_dims(node, 0, _where_scale_is_shared)
    node.require_parameter(2, of=0)
    if math.prod(statistics) == math.prod(node.inputs[0]):
        node.fail(f"{node.show(0)} with {node.show(1)} has only 1 value for each statistic; training needs at least 2")
    for running in (3, 4):
        _require_statistic(node, running, statistics)
    node.require_scalar(5)
    node.require_scalar(6)
    return [node.inputs[0], statistics, statistics, node.inputs[3], node.inputs[4]]


def _inference_shape(node: Shapes) -> list[Dims]:
    for parameter in range(1, 5):
        node.require_parameter(parameter, of=0)
    if len(node.inputs) > 5:
        node.require_scalar(5)
    return [node.inputs[0]]


def _backward_shape(choose: ChooseAxes) -> Callable[[Shapes], list[Dims]]:
    def shape(node: Shapes) -> list[Dims]:
        node.require_same(0, 1)
        statistics = _statistics_dims(node, 1, choose)
        for saved in range(3, min(len(node.inputs), 5)):
            _require_statistic(node, saved, statistics)
        if len(node.inputs) > 5:
            node.require_scalar(5)
        return [node.inputs[1], node.inputs[2], node.inputs[2]]

    return shape


def _trailing(node: NodeSpec, tensors: Tensors) -> int:
    """How many of the last axes are normalised, or 0 if the normalised axes are not the last."""
    axes, dims = node.attrs["axes"], tensors[node.inputs[0] or 0].dims
    trailing = range(min(axes, default=len(dims)), len(dims))
    return len(trailing) if all(axis in axes or dims[axis] == 1 for axis in trailing) else 0


def _write_phase(node: NodeSpec, tensors: Tensors) -> Json:
    return {"forward_phase": "INFERENCE" if node.outputs[1] is None else "TRAINING"}


def _write_layernorm(node: NodeSpec, tensors: Tensors) -> Json:
    return {"normalized_dim_count": _trailing(node, tensors), "forward_phase": 1 + (node.outputs[1] is not None)}


def _read_phase(node: Reading) -> Json:
    given = Fields(node.fields.place, {"forward_phase": str(node.fields.present.get("forward_phase", 0))})
    others = {"0": "INFERENCE", "1": "INFERENCE", "2": "TRAINING", "not_set": "INFERENCE"}
    phase = given.choice("forward_phase", spellings(NormForwardPhase.__members__) | others)
    node.arguments.insert(0, "TRAINING" if any(map(node.has, ("mean", "inv_variance", "inv_rms"))) else phase)
    return {}


def _no_peers(node: NodeSpec, tensors: Tensors) -> Json:
    return {"inputs": {"peer_stats" + SUFFIX: []}}


def _refuse_peers(peer_stats: Sequence[object]) -> None:
    if peer_stats:
        raise NotSupportedError("batchnorm does not share statistics between devices: peer_stats must be empty")


_forward = partial(Operation, is_exact_on_integers=never)
_backward = partial(_forward, gradient=backward_gradient, layout_from=1)
_BACKWARD_PORTS = "dy x scale mean inv_variance -> dx dscale dbias"
_PHASED = JsonForm("", _write_phase, _read_phase)
_OVER_ROWS = _PHASED._replace(hipdnn_can_say=lambda node, tensors: _trailing(node, tensors) > 0)
# Only the newest hipDNN has the gradients of rows. The epsilon that it names is already in the saved statistics.
_read_only = partial(JsonForm, hipdnn_can_say=lambda node, tensors: False, other_keys=["epsilon" + SUFFIX])


class Normalizations(Entries[T]):
    @_forward(
        "x scale bias prev_running_mean? prev_running_variance? epsilon momentum?"
        " -> y mean? inv_variance? next_running_mean? next_running_var?",
        _batchnorm_shape,
        lower_batchnorm,
        partial(forward_gradient, "batchnorm"),
        JsonForm("BatchnormAttributes", _no_peers, port_names={"next_running_var": "next_running_variance"}),
    )
    def batchnorm(
        self,
        input: T,
        scale: T | float,
        bias: T | float,
        in_running_mean: T | None = None,
        in_running_var: T | None = None,
        epsilon: T | float = 1e-5,
        momentum: T | float | None = None,
        peer_stats: Sequence[T] = (),
        **options: Unpack[Options],
    ) -> tuple[T, T, T, T | None, T | None]:
        """Gives y, mean, inv_variance, next running mean and next running variance."""
        _refuse_peers(peer_stats)
        tracks = not (in_running_mean is None and in_running_var is None)
        if tracks and None in (in_running_mean, in_running_var, momentum):
            raise GraphError("batchnorm needs in_running_mean, in_running_var and momentum together")
        inputs = [input, scale, bias, in_running_mean, in_running_var, epsilon, momentum if tracks else None]
        return self._add_node("batchnorm", inputs, options, [True, True, True, tracks, tracks])

    @_forward(
        "x mean inv_variance scale bias -> y",
        _inference_shape,
        lower_inference,
        inference_gradient,
        JsonForm("BatchnormInferenceAttributes"),
    )
    def batchnorm_inference(
        self,
        input: T,
        mean: T | float,
        inv_variance: T | float,
        scale: T | float,
        bias: T | float,
        **options: Unpack[Options],
    ) -> T:
        return self._add("batchnorm_inference", [input, mean, inv_variance, scale, bias], options)

    @_forward(
        "x mean variance scale bias epsilon -> y",
        _inference_shape,
        lower_inference_from_variance,
        inference_gradient,
        JsonForm("BatchnormInferenceAttributesVarianceExt"),
    )
    def batchnorm_inference_variance_ext(
        self,
        input: T,
        mean: T | float,
        variance: T | float,
        scale: T | float,
        bias: T | float,
        epsilon: T | float = 1e-5,
        **options: Unpack[Options],
    ) -> T:
        return self._add("batchnorm_inference_variance_ext", [input, mean, variance, scale, bias, epsilon], options)

    @_backward(
        "dy x scale mean? inv_variance? epsilon? -> dx dscale dbias",
        _backward_shape(_where_scale_is_shared),
        lower_backward,
        json=JsonForm(
            "BatchnormBackwardAttributes",
            _no_peers,
            hipdnn_can_say=lambda node, tensors: node.inputs[5] is None or tensors[node.inputs[5]].value == 1e-5,
            port_names={"epsilon": PREFIX + "epsilon"},
        ),
    )
    def batchnorm_backward(
        self,
        grad: T,
        input: T,
        scale: T,
        mean: T | None = None,
        inv_variance: T | None = None,
        epsilon: T | float = 1e-5,
        peer_stats: Sequence[T] = (),
        **options: Unpack[Options],
    ) -> tuple[T, T, T]:
        """Gives dx, dscale and dbias. Without the saved statistics it recomputes them."""
        _refuse_peers(peer_stats)
        if (mean is None) != (inv_variance is None):
            raise GraphError("batchnorm_backward needs mean and inv_variance together, or neither")
        inputs = [grad, input, scale, mean, inv_variance, epsilon if mean is None else None]
        return self._add_node("batchnorm_backward", inputs, options)

    def _normalized(self, op: str, phase: object, inputs: Sequence[object], options: Options) -> tuple[Any, ...]:
        is_training = choice(NormForwardPhase, phase) is NormForwardPhase.TRAINING
        return self._add_node(op, inputs, options, [True, is_training, is_training])

    @_forward(
        "x scale bias epsilon -> y mean? inv_variance?",
        _forward_shape(_where_scale_varies),
        lower_forward,
        partial(forward_gradient, "layernorm"),
        _OVER_ROWS._replace(hipdnn_type="LayernormAttributes", write=_write_layernorm),
    )
    def layernorm(
        self,
        norm_forward_phase: NormForwardPhase | str,
        input: T,
        scale: T,
        bias: T | float,
        epsilon: T | float = 1e-5,
        **options: Unpack[Options],
    ) -> tuple[T, T | None, T | None]:
        """Gives y, mean and inv_variance, over the axes on which the scale's size is not 1."""
        return self._normalized("layernorm", norm_forward_phase, [input, scale, bias, epsilon], options)

    @_forward(
        "x scale bias? epsilon -> y mean? inv_variance?",
        _forward_shape(_within_a_sample),
        lower_forward,
        partial(forward_gradient, "adalayernorm"),
        _PHASED,
    )
    def adalayernorm(
        self,
        norm_forward_phase: NormForwardPhase | str,
        input: T,
        scale: T,
        bias: T | float | None = None,
        epsilon: T | float = 1e-5,
        **options: Unpack[Options],
    ) -> tuple[T, T | None, T | None]:
        """As layernorm, but never over axis 0, so each sample may have its own scale and bias."""
        return self._normalized("adalayernorm", norm_forward_phase, [input, scale, bias, epsilon], options)

    @_forward(
        "x scale bias epsilon -> y mean? inv_variance?",
        _forward_shape(_spatial),
        lower_forward,
        partial(forward_gradient, "instancenorm"),
        _PHASED,
    )
    def instancenorm(
        self,
        norm_forward_phase: NormForwardPhase | str,
        input: T,
        scale: T | float,
        bias: T | float,
        epsilon: T | float = 1e-5,
        **options: Unpack[Options],
    ) -> tuple[T, T | None, T | None]:
        """Gives y, mean and inv_variance, over the spatial axes."""
        return self._normalized("instancenorm", norm_forward_phase, [input, scale, bias, epsilon], options)

    @_forward(
        "x scale bias? epsilon -> y inv_variance?",
        _forward_shape(_where_scale_varies),
        lower_rmsnorm,
        partial(forward_gradient, "rmsnorm"),
        _OVER_ROWS._replace(
            hipdnn_type="RMSNormAttributes",
            port_names={"inv_variance": "inv_rms"},
            writes_absent_ports=False,
        ),
    )
    def rmsnorm(
        self,
        norm_forward_phase: NormForwardPhase | str,
        input: T,
        scale: T,
        bias: T | float | None = None,
        epsilon: T | float = 1e-5,
        **options: Unpack[Options],
    ) -> tuple[T, T | None]:
        return self._normalized("rmsnorm", norm_forward_phase, [input, scale, bias, epsilon], options)

    @_backward(
        _BACKWARD_PORTS,
        _backward_shape(_where_scale_varies),
        lower_backward,
        json=_read_only("LayernormBackwardAttributes"),
    )
    def layernorm_backward(
        self, grad: T, input: T, scale: T, mean: T, inv_variance: T, **options: Unpack[Options]
    ) -> tuple[T, T, T]:
        return self._add_node("layernorm_backward", [grad, input, scale, mean, inv_variance], options)

    @_backward(_BACKWARD_PORTS, _backward_shape(_within_a_sample), lower_backward)
    def adalayernorm_backward(
        self, grad: T, input: T, scale: T, mean: T, inv_variance: T, **options: Unpack[Options]
    ) -> tuple[T, T, T]:
        return self._add_node("adalayernorm_backward", [grad, input, scale, mean, inv_variance], options)

    @_backward(_BACKWARD_PORTS, _backward_shape(_spatial), lower_backward)
    def instancenorm_backward(
        self, grad: T, input: T, scale: T | float, mean: T, inv_variance: T, **options: Unpack[Options]
    ) -> tuple[T, T, T]:
        return self._add_node("instancenorm_backward", [grad, input, scale, mean, inv_variance], options)

    @_backward(
        "dy x scale inv_variance -> dx dscale dbias?",
        _backward_shape(_where_scale_varies),
        lower_rmsnorm_backward,
        json=_read_only(
            "RMSNormBackwardAttributes",
            read=lambda node: {"has_dbias": node.has("dbias")},
            port_names={"inv_variance": "inv_rms"},
        ),
    )
    def rmsnorm_backward(
        self, grad: T, input: T, scale: T, inv_variance: T, has_dbias: bool = False, **options: Unpack[Options]
    ) -> tuple[T, T, T | None]:
        return self._add_node("rmsnorm_backward", [grad, input, scale, inv_variance], options, [True, True, has_dbias])
