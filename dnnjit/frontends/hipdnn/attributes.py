"""hipDNN's attribute objects, which hold an operation's settings."""

from __future__ import annotations

import numbers
from collections.abc import Callable
from typing import Any, Self

from dnnjit._dtypes import DataType
from dnnjit.operations.attention.arguments import AttentionImplementation, DiagonalAlignment
from dnnjit.operations.windowed.convolution import ConvolutionMode

# What a getter gives before its setter is called, where that is not None.
_UNSET: dict[str, Any] = {
    **{key: [] for key in ("pre_padding", "post_padding", "stride", "dilation", "window", "peer_stats")},
    "convolution_mode": ConvolutionMode.CROSS_CORRELATION,
    "has_dbias": False,
    "is_deterministic": False,
    "normalized_dim_count": 0,
    **dict.fromkeys(
        (
            "transpose",
            "is_shift",
            "alibi_mask",
            "padding_mask",
            "causal_mask",
            "causal_mask_bottom_right",
            "unfuse_fma_hint",
        ),
        False,
    ),
    "diagonal_alignment": DiagonalAlignment.TOP_LEFT,
    "implementation": AttentionImplementation.AUTO,
    "mma_core_mode": DataType.NOT_SET,
}


def _setter(keywords: tuple[str, ...]) -> Callable[..., Any]:
    def set_them(self: Attributes, *values: Any) -> Attributes:
        if len(values) != len(keywords) and len(values) != 1:
            raise TypeError(f"this setter takes {', '.join(keywords)}")
        copies = [list(value) if isinstance(value, list | tuple) else value for value in values]
        self._values.update(zip(keywords, copies * len(keywords)))
        return self

    return set_them


def _getter(keyword: str) -> Callable[..., Any]:
    def get_it(self: Attributes) -> Any:
        value = self._values.get(keyword, _UNSET.get(keyword))
        return list(value) if isinstance(value, list) else value

    return get_it


class Attributes:
    """Each field has a chainable setter and a getter, and fills keywords of the operation."""

    _ports: tuple[str, ...] = ()

    def __init__(self) -> None:
        self._values: dict[str, Any] = {"name": "", "compute_data_type": DataType.NOT_SET}

    def __init_subclass__(cls, ports: str, plain: str = "", **fields: str) -> None:
        """Each keyword is a field, and its value the keywords that it fills; "" stands for its own name.

        `ports` fill nothing: as in hipDNN, the tensors that an operation is given and makes take their place.
        `plain` fields can also be read and assigned as attributes.
        """
        cls._ports = tuple(ports.split())
        for field in plain.split():
            setattr(cls, field, property(_getter(field), _setter((field,))))
        fields = dict.fromkeys(plain.split(), "") | fields
        for field, filled in (dict.fromkeys(("name", "compute_data_type", *cls._ports), "") | fields).items():
            keywords = tuple(filled.split() or [field])
            setattr(cls, f"set_{field}", _setter(keywords))
            setattr(cls, f"get_{field}", _getter(keywords[0]))

    def _keywords(self) -> dict[str, Any]:
        return {key: value for key, value in self._values.items() if key not in self._ports and value is not None}


_WINDOW = {"padding": "pre_padding post_padding", "pre_padding": "", "post_padding": "", "stride": ""}
_CONVOLUTION = _WINDOW | {"dilation": "", "convolution_mode": ""}
_POOLING = _WINDOW | {"window": "", "resample_mode": "mode", "padding_mode": ""}
_SAVED = {"mean": "", "inv_variance": "", "saved_mean_and_inv_variance": "mean inv_variance"}
_ROWS = {"epsilon": "", "normalized_dim_count": ""}
_GRADIENTS = "dy x scale dx dscale dbias"


class ConvFpropAttributes(Attributes, ports="x w y", **_CONVOLUTION): ...


class ConvDgradAttributes(Attributes, ports="dy w dx", **_CONVOLUTION): ...


class ConvWgradAttributes(Attributes, ports="x dy dw", **_CONVOLUTION): ...


class MatmulAttributes(Attributes, ports="a b c"): ...


class BlockScaleQuantizeAttributes(Attributes, ports="x y scale", block_size="", axis="", transpose=""): ...


class BlockScaleDequantizeAttributes(Attributes, ports="x scale y", block_size="", is_negative_scale="is_shift"): ...


class MoeGroupedMatmulAttributes(
    Attributes, ports="token weight first_token_offset token_index token_ks output", mode="", top_k=""
): ...


class BatchnormAttributes(
    Attributes,
    ports="x scale bias y mean inv_variance next_running_mean next_running_variance",
    epsilon="",
    momentum="",
    peer_stats="",
    prev_running_mean="in_running_mean",
    prev_running_variance="in_running_var",
    previous_running_stats="in_running_mean in_running_var momentum",
): ...


class BatchnormInferenceAttributes(Attributes, ports="x mean inv_variance scale bias y"): ...


class BatchnormInferenceAttributesVarianceExt(Attributes, ports="x mean variance scale bias y", epsilon=""): ...


class BatchnormBackwardAttributes(Attributes, ports=_GRADIENTS, peer_stats="", **_SAVED): ...


class PointwiseAttributes(
    Attributes,
    ports="input_0 input_1 input_2 output_0",
    mode="",
    axis="",
    relu_lower_clip="lower_clip",
    relu_upper_clip="upper_clip",
    relu_lower_clip_slope="negative_slope",
    swish_beta="",
    elu_alpha="",
    softplus_beta="",
): ...


class ReductionAttributes(Attributes, ports="x y", mode="", is_deterministic=""): ...


class ResampleFwdAttributes(Attributes, ports="x y index", generate_index="", **_POOLING): ...


class ResampleBwdAttributes(Attributes, ports="dy dx", index="", **_POOLING): ...


class LayernormAttributes(
    Attributes, ports="x scale bias y mean inv_variance", forward_phase="norm_forward_phase", **_ROWS
): ...


class LayernormBackwardAttributes(Attributes, ports=_GRADIENTS, **_ROWS, **_SAVED): ...


class RMSNormAttributes(
    Attributes, ports="x scale y inv_rms", epsilon="", bias="", forward_phase="norm_forward_phase"
): ...


class RMSNormBackwardAttributes(Attributes, ports=f"{_GRADIENTS} inv_rms", compute_dbias="has_dbias"):
    def has_dbias(self, value: bool) -> Self:
        self._values["has_dbias"] = value
        return self


_MASKS = (
    "alibi_mask padding_mask causal_mask causal_mask_bottom_right dropout_probability attn_scale_value"
    " left_bound right_bound diagonal_alignment"
)
_TENSORS = ("bias", "seq_len_q", "seq_len_kv", "seed", "offset", "dropout_mask", "dropout_scale", "sink_token")
_ATTENTION = dict.fromkeys((*_TENSORS, "rng_dump"), "") | {
    "diagonal_band_left_bound": "left_bound",
    "diagonal_band_right_bound": "right_bound",
}
EIGHT_BIT_PORTS = ("descale_q", "descale_k", "descale_v", "descale_s", "scale_s", "scale_o", "amax_s", "amax_o")


class _Attention(Attributes, ports=""):
    """Its keywords are the ports of dnnjit's operation, and the keys of hipDNN's JSON."""

    def set_attn_scale(self, scale: Any) -> Self:
        """A number or a tensor, whichever was set last."""
        is_number = isinstance(scale, numbers.Real)
        self._values |= {"scale": None, "attn_scale_value": float(scale)} if is_number else {"scale": scale}
        return self

    def get_attn_scale(self) -> Any:
        return self._values.get("scale")

    def set_dropout(self, *given: Any) -> Self:
        """(probability, seed, offset), or (mask, scale), to which a backward pass may add the scale's inverse."""
        if len(given) == 3 and isinstance(given[0], numbers.Real):
            self._values.update(zip(("dropout_probability", "seed", "offset"), given))
        elif len(given) in (2, 3) and not isinstance(given[0], numbers.Real):
            self._values.update(zip(("dropout_mask", "dropout_scale", "dropout_scale_inv"), given))
        else:
            raise TypeError("set_dropout takes (probability, seed, offset) or (mask, scale)")
        return self


class SdpaAttributes(
    _Attention,
    ports="q k v o stats",
    plain=f"{_MASKS} generate_stats max_seq_len_kv mma_core_mode implementation unfuse_fma_hint",
    **_ATTENTION,
    **dict.fromkeys(("page_table_k", "page_table_v", "block_mask", "max", "sum_exp", *EIGHT_BIT_PORTS), ""),
    paged_attention_k_table="page_table_k",
    paged_attention_v_table="page_table_v",
    paged_attention_max_seq_len_kv="max_seq_len_kv",
    logit_max="max",
    score_sum_exp="sum_exp",
    unfuse_fma="unfuse_fma_hint",
): ...


class SdpaBackwardAttributes(
    _Attention,
    ports="q k v o do stats dq dk dv",
    plain=f"{_MASKS} is_deterministic_algorithm max_total_seq_len_q max_total_seq_len_kv",
    **_ATTENTION,
    dropout_scale_inv="",
    dbias="",
    dsink_token="",
    deterministic_algorithm="is_deterministic_algorithm",
): ...
