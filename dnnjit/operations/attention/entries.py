"""Attention's entries, and the methods that add them."""

from __future__ import annotations

import abc
import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, ClassVar, Unpack

from dnnjit._dtypes import DataType
from dnnjit._errors import GraphError, NotSupportedError
from dnnjit.operations.arguments import choice
from dnnjit.operations.attention import arguments, json_form, lowering, ports, shapes
from dnnjit.operations.attention.arguments import AttentionImplementation, DiagonalAlignment
from dnnjit.operations.entry import OPERATIONS, Attrs, Backward, Entries, Operation, Options, T, never
from dnnjit.operations.shapes import aligned

Named = Mapping[str, Any]  # tensors, by port


def _gradient(node: Backward) -> list[Any]:
    g, given = node.g, OPERATIONS["sdpa"].by_name(node.inputs, node.outputs)
    (do, dstats, *others), inputs = node.losses, OPERATIONS["sdpa"].by_name(node.inputs)
    if any(others):
        raise NotSupportedError(f"{node.label}: only its result and its stats have a gradient")
    stats = given["stats"] or g._attend("sdpa", inputs, {"o": True, "stats": True}, {}, node.attrs)["stats"]
    inputs |= {"o": given["o"], "do": do or g.mul(given["o"], 0), "stats": stats, "dstats": dstats}
    wanted = {"dbias": bool(inputs["bias"]), "dsink_token": bool(inputs["sink_token"])}
    found = g._differentiate(inputs, wanted, None, {}, node.attrs)
    if inputs["scale"]._declared.value is None:
        terms = g.binary_select(g.mul(found["dq"], inputs["q"]), 0, found["dq"])  # a masked query may hold NaN
        found["dscale"] = g.div(terms, inputs["scale"])
    return [found.get(f"d{port.name}") for port in OPERATIONS["sdpa"].inputs]


def _enter(op: str, names: str, shape: Any, lower: Any, gradient: Any = None) -> None:
    OPERATIONS[op] = Operation(
        names,
        shape,
        lower,
        gradient,
        json_form.form(op),
        is_exact_on_integers=never,
        is_matrix_product=True,
        settle=partial(shapes.check_types, op),
        packed_results=ports.PACKED,
        ragged_ports=ports.RAGGED,
    )


# The raw scores pass no gradient on, since the rule of sdpa has already taken it through the score function.
_enter("sdpa_scores", ports.SCORES, shapes.scores_shape, lowering.lower_scores, lambda node: [])
_enter("sdpa", ports.FORWARD, shapes.forward_shape, lowering.lower_forward, _gradient)
_enter("sdpa_backward", ports.BACKWARD, shapes.backward_shape, lowering.lower_backward)


class Attention(Entries[T]):
    _nodes: list[Any]
    # Calls a function that is written with `ops` and operators on a graph's tensors. The package's top sets it.
    _trace: ClassVar[Callable[..., Any]]

    @abc.abstractmethod
    def _gradients(self, losses: Mapping[T, T], wanted: Sequence[T]) -> list[T]: ...

    def _attend(self, op: str, inputs: Named, wanted: Named, options: Attrs, attrs: Attrs) -> dict[str, Any]:
        operation = OPERATIONS[op]
        given = [inputs.get(port.name) for port in operation.inputs]
        results = self._add_node(op, given, options, [wanted.get(port.name) for port in operation.outputs], **attrs)
        return operation.by_name((), results)

    def _in_float(self, function: Any, x: Any, name: str) -> Any:
        """Call a function of a tensor. Its results keep the scores' precision, unless it gives them types."""
        if not callable(function):
            raise GraphError(f"{name} must be a function, not {function!r}")
        first, result = len(self._nodes), function(self, x)
        if not isinstance(result, type(x)):
            raise GraphError(f"{name} must give a tensor, not {result!r}")
        for made in (y for node in self._nodes[first:] for y in node.outputs if y and y.get_is_virtual()):
            if made._declared.dtype is DataType.NOT_SET:
                made.set_data_type(x.get_data_type())
        return result

    def _scored(self, inputs: Named, score_mod: Any, options: Attrs, attrs: Attrs) -> Named:
        """The inputs, with the nodes of a score function added."""
        if score_mod is None:
            return inputs
        unnamed = {key: value for key, value in options.items() if key != "name"}
        raw = self._attend("sdpa_scores", inputs, {"scores": True}, unnamed, attrs)["scores"]
        return {**inputs, "raw_score": raw, "score": self._in_float(score_mod, raw, "score_mod")}

    def _differentiate(self, inputs: Named, wanted: Named, bprop: Any, options: Attrs, attrs: Attrs) -> dict[str, Any]:
        dscore = None
        if inputs.get("score") or bprop:
            unnamed = {key: value for key, value in options.items() if key != "name"}
            dscore = self._attend("sdpa_backward", inputs, {"dscore": True}, unnamed, attrs)["dscore"]
            bprop = bprop or (lambda g, loss: g._gradients({inputs["score"]: loss}, [inputs["raw_score"]])[0])
            inputs = {**inputs, "raw_dscore": self._in_float(bprop, dscore, "score_mod_bprop")}
        wanted = {"dq": True, "dk": True, "dv": True, **wanted}
        return self._attend("sdpa_backward", inputs, wanted, options, attrs) | {"dscore": dscore}

    def sdpa(
        self,
        q: T,
        k: T,
        v: T,
        is_inference: bool | None = None,
        attn_scale: T | float | None = None,
        bias: T | None = None,
        block_mask: T | None = None,
        use_alibi_mask: bool = False,
        use_padding_mask: bool = False,
        seq_len_q: T | None = None,
        seq_len_kv: T | None = None,
        use_causal_mask: bool = False,
        use_causal_mask_bottom_right: bool = False,
        sliding_window_length: int | None = None,
        diagonal_alignment: DiagonalAlignment | str = DiagonalAlignment.TOP_LEFT,
        diagonal_band_left_bound: int | None = None,
        diagonal_band_right_bound: int | None = None,
        dropout: Sequence[T | float] | None = None,
        rng_dump: T | None = None,
        paged_attention_k_table: T | None = None,
        paged_attention_v_table: T | None = None,
        paged_attention_max_seq_len_kv: int | None = None,
        compute_data_type: object = None,
        name: str = "",
        score_mod: Callable[[Any, T], T] | None = None,
        generate_stats: bool | None = None,
        implementation: AttentionImplementation | str = AttentionImplementation.AUTO,
        score_max: T | None = None,
        score_sum_exp: T | None = None,
        sink_token: T | None = None,
        unfuse_fma: bool = False,
    ) -> tuple[T, T | None]:
        """Attention with cuDNN's conventions, so the scale is 1 unless it is given. Gives o, and stats or None."""
        inputs, attrs = arguments.from_cudnn(locals())
        choice(AttentionImplementation, implementation)
        if is_inference is not None and generate_stats is not None and bool(is_inference) == bool(generate_stats):
            raise GraphError("is_inference is the opposite of generate_stats: give only one")
        has_stats = bool(generate_stats) or (is_inference is not None and not is_inference)
        wanted = {"o": True, "stats": has_stats, "max": score_max, "sum_exp": score_sum_exp, "rng_dump": rng_dump}
        options = {"name": name, "compute_data_type": compute_data_type}
        results = self._attend("sdpa", self._scored(inputs, score_mod, options, attrs), wanted, options, attrs)
        return results["o"], results["stats"]

    def sdpa_backward(
        self,
        q: T,
        k: T,
        v: T,
        o: T,
        dO: T,
        stats: T,
        attn_scale: T | float | None = None,
        bias: T | None = None,
        dBias: T | None = None,
        use_alibi_mask: bool = False,
        use_padding_mask: bool = False,
        seq_len_q: T | None = None,
        seq_len_kv: T | None = None,
        max_total_seq_len_q: int | None = None,
        max_total_seq_len_kv: int | None = None,
        use_causal_mask: bool = False,
        use_causal_mask_bottom_right: bool = False,
        sliding_window_length: int | None = None,
        diagonal_alignment: DiagonalAlignment | str = DiagonalAlignment.TOP_LEFT,
        diagonal_band_left_bound: int | None = None,
        diagonal_band_right_bound: int | None = None,
        dropout: Sequence[T | float] | None = None,
        rng_dump: T | None = None,
        use_deterministic_algorithm: bool = False,
        compute_data_type: object = None,
        name: str = "",
        score_mod: Callable[[Any, T], T] | None = None,
        score_mod_bprop: Callable[[Any, T], T] | None = None,
        sink_token: T | None = None,
        dSink_token: T | None = None,
    ) -> tuple[T, T, T]:
        """Gives dQ, dK and dV, with the same bits every time. Without score_mod_bprop, score_mod is differentiated."""
        inputs, attrs = arguments.from_cudnn(locals())
        if dSink_token is not None and sink_token is None:
            raise GraphError("dSink_token needs sink_token")
        wanted = {"dbias": dBias, "dsink_token": dSink_token, "rng_dump": rng_dump}
        options = {"name": name, "compute_data_type": compute_data_type}
        results = self._differentiate(
            self._scored(inputs, score_mod, options, attrs), wanted, score_mod_bprop, options, attrs
        )
        return results["dq"], results["dk"], results["dv"]

    def attention(
        self,
        q: T,
        k: T,
        v: T,
        *,
        scale: T | float | None = None,
        causal: bool = False,
        mask: T | None = None,
        window: int | Sequence[int | None] | None = None,
        dropout: float = 0,
        score_mod: Callable[[Any, Any, Any, Any, Any], Any] | None = None,
        seed: T | int | None = None,
        **options: Unpack[Options],
    ) -> T:
        """Attention with torch's conventions, on [batch, heads, length, head size] or on fewer leading axes.

        A boolean mask keeps where it is true, and a float one is added. `score_mod(score, batch, head, i, j)` is
        written with `ops` and operators. Without a `seed`, each execution drops other weights.
        """
        g: Any = self
        attrs = arguments.attributes(**arguments.band(causal, window), dropout=dropout)
        dims = {port: tuple(g._tensor(x, port).get_dim()) for port, x in zip("qkv", (q, k, v))}
        if len(set(map(len, dims.values()))) > 1 or not 2 <= len(dims["q"]) <= 4:
            shown = ", ".join(f"{port} is {list(own)}" for port, own in dims.items())
            raise GraphError(f"attention takes [batch, heads, length, head size], or fewer leading axes: {shown}")
        is_short = len(dims["q"]) < 4
        inputs: dict[str, Any] = {
            port: g.reshape(x).set_dim(aligned(dims[port], 4)) if is_short else x for port, x in zip("qkv", (q, k, v))
        }
        inputs["scale"] = 1 / math.sqrt(dims["q"][-1]) if scale is None else scale
        if mask is not None:
            inputs["mask" if g._tensor(mask, "mask").get_data_type() is DataType.BOOLEAN else "bias"] = mask
        if attrs["dropout"]:
            inputs["seed"], inputs["offset"] = seed, len(self._nodes) if seed is None else None

        def modified(g: Any, score: Any) -> Any:
            exact = {"compute_data_type": DataType.INT32}
            places = (g.gen_index(score, axis, **exact).set_data_type(DataType.INT32) for axis in range(4))
            return Attention._trace(g, score_mod, score, *places)

        if not (score_mod is None or callable(score_mod)):
            raise GraphError(f"score_mod must be a function, not {score_mod!r}")
        scored = self._scored(inputs, score_mod and modified, options, attrs)
        o: T = self._attend("sdpa", scored, {"o": True}, options, attrs)["o"]
        return g.reshape(o).set_dim([*dims["q"][:-1], dims["v"][-1]]) if is_short else o
