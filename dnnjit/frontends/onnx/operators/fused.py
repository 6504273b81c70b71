"""The fused operators that ONNX Runtime's optimisers and model builders write."""

from __future__ import annotations

from typing import Any

from dnnjit.frontends.onnx.algebra.arrays import (
    matmul,
    moved,
    reduced,
    reshaped,
    taken,
    total,
)
from dnnjit.frontends.onnx.algebra.types import INT32
from dnnjit.frontends.onnx.algebra.values import Value, cast, equal, expanded, known, pointwise, positions
from dnnjit.frontends.onnx.operators.layers import gemm, layer_norm, rms_norm
from dnnjit.frontends.onnx.operators.table import MICROSOFT, RULES, inputs, rule
from dnnjit.frontends.onnx.operators.windows import AUTO_PADS, GEOMETRY, convolution

_PARAMETERS = {"Relu": (), "Tanh": (), "Sigmoid": (), "HardSwish": (), "Softplus": (), "Softsign": ()}
_ACTIVATIONS = _PARAMETERS | {
    "LeakyRelu": ("alpha",),
    "Elu": ("alpha",),
    "HardSigmoid": ("alpha", "beta"),
    "Clip": ("min", "max"),
}

rule(MICROSOFT + "Gelu")(lambda x: pointwise("gelu", x))
rule(MICROSOFT + "BiasGelu")(lambda x, bias: pointwise("gelu", x + bias))
rule(MICROSOFT + "FastGelu")(lambda x, bias=None: pointwise("gelu_approx_tanh", total([x, bias])))
rule(MICROSOFT + "QuickGelu")(lambda x, *, alpha=1.702: pointwise("swish", x, swish_beta=alpha))


def _activated(x: Value, name: str, parameters: Any) -> Any:
    translate: Any = RULES[name].translate
    return translate(x, **{key: given for key, given in zip(_ACTIVATIONS[name], parameters) if given is not None})


@rule(MICROSOFT + "FusedConv", takes=(*GEOMETRY, "group"), auto_pad=AUTO_PADS, activation=tuple(_ACTIVATIONS))
def _fused_convolution(
    x: Value,
    w: Value,
    bias: Any = None,
    residual: Any = None,
    *,
    activation: str = "",
    activation_params: Any = (),
    **attrs: Any,
) -> Any:
    y = total([convolution(x, w, bias, **attrs), residual])
    return _activated(y, activation, activation_params) if activation else y


@rule(MICROSOFT + "FusedGemm", takes=("alpha", "beta", "transA", "transB"), activation=tuple(_ACTIVATIONS))
def _fused_gemm(
    *given: Value, activation: str, activation_alpha: Any = None, activation_beta: Any = None, **attrs: Any
) -> Any:
    return _activated(gemm(*given, **attrs), activation, (activation_alpha, activation_beta))


@rule(
    MICROSOFT + "FusedMatMul", MICROSOFT + "TransposeMatMul", takes=("transA", "transB", "transBatchA", "transBatchB")
)
def _fused_product(a: Value, b: Value, *, alpha: float = 1, **attrs: Any) -> Value:
    def turned(x: Value, side: str) -> Value:
        x = moved(x, 0, -2) if attrs.get(f"transBatch{side}") else x
        return moved(x, -1, -2) if attrs.get(f"trans{side}") and x.rank > 1 else x

    return matmul(turned(a, "A"), turned(b, "B")) * alpha


@rule(MICROSOFT + "SkipLayerNormalization")
def _skip_layer_norm(
    x: Value, skip: Value, scale: Value, shift: Any = None, bias: Any = None, *, epsilon: float = 1e-12
) -> list[Value]:
    return [*layer_norm(summed := total([x, bias, skip]), scale, shift, epsilon=epsilon), summed]


@rule(MICROSOFT + "SkipSimplifiedLayerNormalization")
def _skip_rms_norm(x: Value, skip: Value, scale: Value, bias: Any = None, *, epsilon: float = 1e-12) -> list[Any]:
    return [rms_norm(summed := total([x, bias, skip]), scale, epsilon=epsilon), None, None, summed]


@rule(MICROSOFT + "EmbedLayerNormalization", takes=("mask_index_type",))
def _embeddings(
    ids: Value, segments: Any, words: Value, places: Value, *given: Any, epsilon: float = 1e-12, **_: Any
) -> list[Any]:
    kinds, scale, shift, mask, at = inputs(given, 5)
    summed = total(
        [taken(words, [ids]), taken(places, [at or positions(ids.dims[1])]), segments and taken(kinds, [segments])]
    )
    lengths = (
        reshaped(reduced(cast(equal(mask, 1), INT32), [1], "ADD"), [-1])
        if mask
        else expanded(known(0, INT32), ids.dims[:1])
    )
    return [layer_norm(summed, scale, shift, epsilon=epsilon)[0], lengths, summed]
