"""Small graphs that between them use every kind of kernel."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from dnnjit._dtypes import DataType
from dnnjit.frontends.shared.composer import packed_strides
from dnnjit.graph.enums import KnobType
from dnnjit.graph.graph import Graph
from dnnjit.graph.tensor import Tensor
from dnnjit.runtime.handle import Handle

_Given: TypeAlias = Callable[..., Tensor]  # declares an input from its dimensions and, if it has its own, its type
_Results: TypeAlias = Sequence[Tensor | None]
_Body: TypeAlias = Callable[[Graph, _Given], _Results]

_F32, _F16, _BF16, _I8 = DataType.FLOAT, DataType.HALF, DataType.BFLOAT16, DataType.INT8


@dataclass(frozen=True)
class Sample:
    title: str
    body: _Body
    dtype: DataType = _F16
    channels: str = "last"
    engine: int = 0
    split_k: int = 1  # left to itself, a large GPU would split nearly every problem that is this small
    is_dynamic: bool = False
    binds: bool = False  # every input but the first is bound before the run

    @property
    def name(self) -> str:
        return f"{self.title}, {self.dtype.numpy.name}, channels {self.channels}"

    def graph(self, handle: Handle) -> Graph:
        """With its plan chosen, and nothing compiled. The handle may be a bare architecture's."""
        g = Graph(io_data_type=self.dtype, handle=handle, is_dynamic_shape_enabled=self.is_dynamic)

        def given(dims: list[int], dtype: DataType = self.dtype) -> Tensor:
            return g.tensor(dims, packed_strides(dims, self.channels == "last" and len(dims) > 3), dtype)

        for result in filter(None, self.body(g, given)):
            result.set_output(True)
        if self.engine or self.split_k:
            g.create_execution_plan(self.engine, {KnobType.SPLIT_K: self.split_k})
        return g


def _per_channel(given: _Given, channels: int, count: int) -> list[Tensor]:
    return [given([1, channels, 1, 1], _F32) for _ in range(count)]


def _forward(x: list[int], w: list[int], **geometry: Any) -> _Body:
    def body(g: Graph, given: _Given) -> _Results:
        y = g.conv_fprop(given(x), given(w), **geometry)
        return [g.leaky_relu(g.bias(y, given([1, w[0], *[1] * (len(w) - 2)])), 0.25)]

    return body


def _data_gradient(dy: list[int], w: list[int], dx: list[int], **geometry: Any) -> _Body:
    return lambda g, given: [g.conv_dgrad(given(dy), given(w), **geometry).set_dim(dx)]


def _weight_gradient(x: list[int], dy: list[int], dw: list[int], **geometry: Any) -> _Body:
    return lambda g, given: [g.conv_wgrad(given(x), given(dy), **geometry).set_dim(dw)]


def _quantised(rows: int, codes: DataType, block: int, scales: DataType, are_both_coded: bool = False) -> _Body:
    def body(g: Graph, given: _Given) -> _Results:
        def coded(count: int) -> Tensor:
            return g.block_scale_dequantize(given([count, 256], codes), given([count, 256 // block], scales), block)

        return [g.matmul(coded(rows) if are_both_coded else given([rows, 256]), g.transpose(coded(48), [1, 0]))]

    return body


def _experts(g: Graph, given: _Given) -> _Results:
    starts, tokens = (given(dims, DataType.INT32) for dims in ([3, 1, 1], [1, 90, 1]))
    return [g.moe_grouped_matmul(given([1, 45, 64]), given([3, 64, 40]), starts, tokens, mode="gather")]


def _projections(g: Graph, given: _Given) -> _Results:
    x = given([45, 72])
    return [g.add(g.matmul(x, given([72, width]).set_stride([1, 72])), given([1, width])) for width in (96, 40, 40)]


def _updates(g: Graph, given: _Given) -> _Results:
    steps = [g.add(given(dims), g.mul(given(dims), 0.25)) for dims in ([30, 70], [9], [1027], [4, 8, 8])]
    return [*steps, g.relu(given([5, 300]))]


def _gated(g: Graph, given: _Given) -> _Results:
    x = given([45, 72])
    return [g.mul(g.swish(g.matmul(x, given([72, 88]))), g.matmul(x, given([72, 88])))]


def _rotated(g: Graph, given: _Given) -> _Results:
    x = g.reshape(g.matmul(given([45, 72]), given([72, 96]).set_stride([1, 72]))).set_dim([45, 3, 32])
    low, high = (g.slice(x, [slice(None), slice(None), half]) for half in (slice(16), slice(16, 32)))
    return [g.add(g.mul(x, given([45, 1, 32])), g.mul(g.concatenate([g.neg(high), low], 2), given([45, 1, 32])))]


def _normalised_product(g: Graph, given: _Given) -> _Results:
    x = g.add(g.matmul(given([9, 200]), given([200, 96])), given([9, 96]))
    return g.layernorm("inference", x, given([1, 96]), given([1, 96]))


def _few_rows(rows: int, *, is_along_k: bool) -> _Body:
    def body(g: Graph, given: _Given) -> _Results:
        x, strides = given([rows, 288]), [1, 288] if is_along_k else [40, 1]
        gate, up = (g.matmul(x, given([288, 40]).set_stride(strides)) for _ in range(2))
        return [g.mul(g.swish(gate), up)]

    return body


def _embedding(g: Graph, given: _Given) -> _Results:
    rows = g.take(given([50, 96]), given([3, 11], DataType.INT64))
    return g.layernorm("inference", rows, given([1, 1, 96]), given([1, 1, 96]))


def _scattered_sums(g: Graph, given: _Given) -> _Results:
    return [g.put_add(given([50, 40]), given([3, 70], DataType.INT32), given([3, 70, 40]))]


def _matmul(a: list[int], b: list[int]) -> _Body:
    return lambda g, given: [g.matmul(given(a), given(b))]


def _reduction(x: list[int], mode: str, y: list[int]) -> _Body:
    return lambda g, given: [g.reduction(given(x), mode).set_dim(y)]


def _pooling(mode: str) -> _Body:
    return lambda g, given: [g.resample(given([2, 24, 13, 14]), mode, window=3, stride=2, padding=1)]


def _pooling_gradient(g: Graph, given: _Given) -> _Results:
    dy, x = given([2, 24, 7, 7]), given([2, 24, 13, 14])
    return [g.resample_backward(dy, x, "maxpool", window=3, stride=2, padding=1)]


def _long_product(g: Graph, given: _Given) -> _Results:
    """With enough steps for the loops that load ahead."""
    y = g.matmul(x := given([100, 1040]), given([1040, 72]).set_stride([1, 1040]))
    return [y.set_data_type(DataType.INT32) if x.get_data_type() is _I8 else y]


def _integer(g: Graph, given: _Given) -> _Results:
    return [g.conv_fprop(given([2, 64, 7, 7]), given([48, 64, 3, 3]), padding=1).set_data_type(DataType.INT32)]


def _prologue(g: Graph, given: _Given) -> _Results:
    x = g.relu(g.batchnorm_inference(given([2, 32, 9, 9]), *_per_channel(given, 32, 4)))
    return [g.swish(g.add(g.conv_fprop(x, given([32, 32, 3, 3]), padding=1), given([2, 32, 9, 9])))]


def _trained(g: Graph, given: _Given, x: Tensor) -> _Results:
    scale, bias = _per_channel(given, x.get_dim()[1], 2)
    y, *statistics = g.batchnorm(x, scale, bias, None, None, 1e-5, None)
    return [y, *(each.set_data_type(_F32) for each in filter(None, statistics))]


def _statistics(g: Graph, given: _Given) -> _Results:
    return _trained(g, given, g.conv_fprop(given([3, 32, 9, 9]), given([40, 32, 1, 1])))


def _batchnorm_gradient(g: Graph, given: _Given) -> _Results:
    dy, x = given([4, 35, 9, 9]), given([4, 35, 9, 9])
    scale, mean, inv_variance = _per_channel(given, 35, 3)
    return g.batchnorm_backward(dy, x, scale, mean, inv_variance)


def _layernorm(g: Graph, given: _Given) -> _Results:
    return g.layernorm("training", given([19, 384]), given([1, 384]), given([1, 384]), 1e-5)


def _residual_norm(g: Graph, given: _Given) -> _Results:
    residual = g.add(given([5, 4096]), given([5, 4096]))
    return [residual, *g.rmsnorm("training", residual, given([1, 4096]))]


def _layernorm_gradient(x: list[int]) -> _Body:
    def body(g: Graph, given: _Given) -> _Results:
        return g.layernorm_backward(given(x), given(x), given([1, x[1]]), *(given([x[0], 1], _F32) for _ in range(2)))

    return body


def _prelu_gradient(g: Graph, given: _Given) -> _Results:
    return g.prelu_backward(given([3, 12, 9, 10]), given([3, 12, 9, 10]), given([12]))


def _functions(g: Graph, given: _Given) -> _Results:
    x = given([3, 17, 9, 11])
    return [g.mul(x, g.sigmoid(x)), g.gelu(x), g.tanh(x), g.softplus(x), g.sin(x), g.rsqrt(g.abs(x))]


def _normalised(g: Graph, given: _Given) -> _Results:
    return [g.relu(g.batchnorm_inference(given([3, 40, 9, 12]), *_per_channel(given, 40, 4)))]


def _views(g: Graph, given: _Given) -> _Results:
    return [g.neg(g.transpose(g.concatenate([given([2, 16, 8, 24]), given([2, 8, 8, 24])], 1), [0, 3, 2, 1]))]


def _attention(queries: int, keys: int, size: int, *, is_backward: bool = False, **keywords: Any) -> _Body:
    """Two heads of the queries share one of the keys. A list among the keywords is an input's dimensions."""

    def body(g: Graph, given: _Given) -> _Results:
        own: Any = {name: g.tensor(x) if isinstance(x, list) else x for name, x in keywords.items()}
        q, k, v = given([1, 2, queries, size]), given([1, 1, keys, size]), given([1, 1, keys, size])
        if not is_backward:
            return g.sdpa(q, k, v, attn_scale=3 / size**0.5, generate_stats=True, **own)
        o, loss, stats = given(q.get_dim()), given(q.get_dim()), given([1, 2, queries, 1], _F32)
        return g.sdpa_backward(q, k, v, o, loss, stats, attn_scale=3 / size**0.5, **own)

    return body


def _paged_decoding(g: Graph, given: _Given) -> _Results:
    q, k, v, table = given([2, 4, 1, 64]), given([40, 1, 16, 64]), given([40, 1, 16, 64]), g.tensor([2, 1, 20, 1])
    lengths: dict[str, Any] = {name: g.tensor([2, 1, 1, 1]) for name in ("seq_len_q", "seq_len_kv")}
    pages: dict[str, Any] = {"paged_attention_k_table": table, "paged_attention_v_table": table}
    return g.sdpa(q, k, v, attn_scale=0.375, use_padding_mask=True, **lengths, **pages)


def _ragged_attention(g: Graph, given: _Given) -> _Results:
    offsets, lengths, dims, strides = g.tensor([3, 1, 1, 1]), g.tensor([2, 1, 1, 1]), [2, 2, 45, 32], [2880, 32, 64, 1]
    q, k, v = (given(dims).set_stride(strides).set_ragged_offset(offsets) for _ in range(3))
    o, _ = g.sdpa(q, k, v, attn_scale=0.5, use_padding_mask=True, seq_len_q=lengths, seq_len_kv=lengths)
    return [o.set_stride(strides).set_ragged_offset(offsets)]


_CONVOLUTION = _forward([2, 32, 10, 10], [48, 32, 3, 3], padding=1)
_WEIGHT_GRADIENT = _weight_gradient([4, 32, 8, 8], [4, 40, 8, 8], [40, 32, 3, 3], padding=1)
_RAGGED = _forward([3, 21, 7, 9], [37, 21, 3, 2], padding=[2, 1], dilation=[2, 1])
_DEPTHWISE = [2, 48, 12, 12]

# It has several launches and needs a workspace, which is what streams and capture could get wrong.
SPLIT_CONVOLUTION = Sample("3x3", _CONVOLUTION, split_k=3)

_FAMILIES: dict[str, list[Sample]] = {
    "maps": [
        Sample("functions", _functions, _F32, "first"),
        Sample("functions", _functions, _BF16),
        Sample("batchnorm inference", _normalised),
        Sample("change of layout", lambda g, given: [g.neg(given([2, 32, 8, 16])).set_stride([4096, 128, 16, 1])]),
        Sample("concatenation and transposition", _views, channels="first"),
    ],
    "reductions": [
        Sample("rows", _reduction([5, 7, 1, 300], "add", [5, 7, 1, 1]), _F32, "first"),
        Sample("columns", _reduction([3, 40, 9, 9], "amax", [1, 40, 1, 1]), _BF16),
        Sample("split", _reduction([4, 2, 200, 200], "max", [1, 2, 1, 1]), _F32, "first", split_k=0),
        Sample("split sum", _reduction([8, 4, 40, 40], "norm1", [1, 4, 1, 1]), _F32, split_k=0),
        Sample("product with a vector", _matmul([1, 70, 200], [1, 200, 1]), split_k=0),
        Sample("PReLU gradient", _prelu_gradient, _F32, "first", split_k=0),
    ],
    "normalisation": [
        Sample("batchnorm training", lambda g, given: _trained(g, given, given([4, 35, 9, 9])), split_k=0),
        Sample("batchnorm gradient", _batchnorm_gradient, _F32, "first", split_k=0),
    ],
    "rows": [
        Sample("layernorm", _layernorm, _BF16),
        Sample("softmax of short rows", lambda g, given: [g.softmax(g.mul(given([3, 45, 24]), 4))]),
        Sample("RMS norm with a residual", _residual_norm, _BF16),
        Sample("layernorm gradient", _layernorm_gradient([37, 200]), _F32),
        Sample("layernorm gradient of long rows", _layernorm_gradient([3, 9000])),
        Sample("log-softmax of any length", lambda g, given: [g.log_softmax(given([5, 1001]))], _F32, is_dynamic=True),
    ],
    "pooling": [
        Sample("maximum", _pooling("maxpool")),
        Sample("average", _pooling("avgpool_exclude_padding"), _BF16, "first"),
        Sample("maximum's gradient", _pooling_gradient, _F32),
    ],
    "depthwise": [
        Sample("forward", _forward(_DEPTHWISE, [48, 1, 3, 3], padding=1)),
        Sample("small groups", _forward([2, 32, 9, 9], [32, 4, 3, 3], padding=1), _BF16, "first"),
        Sample("data gradient", _data_gradient(_DEPTHWISE, [48, 1, 3, 3], _DEPTHWISE, padding=1), _F32, "first"),
        Sample("weight gradient", _weight_gradient(_DEPTHWISE, _DEPTHWISE, [48, 1, 3, 3], padding=1), split_k=0),
    ],
    "matrix-instructions": [
        *(Sample("matmul", _matmul([2, 70, 72], [1, 72, 88]), dtype) for dtype in (_F16, _BF16, _F32)),
        Sample("3x3", _integer, _I8),
        *(Sample("long matmul", _long_product, dtype) for dtype in (_BF16, _I8)),
    ],
    "plain-products": [
        Sample("3x3", _CONVOLUTION, engine=1),
        Sample("matmul", _matmul([2, 70, 72], [1, 72, 88]), _F32, engine=1),
        Sample("matmul", _matmul([1, 40, 50], [1, 50, 36]), DataType.DOUBLE),
    ],
    "forward": [
        Sample("3x3", _CONVOLUTION),
        Sample("3x3", _forward([1, 32, 16, 16], [64, 32, 3, 3], padding=1), _F32, "first"),
        Sample("1x1 strided", _forward([2, 64, 14, 14], [96, 64, 1, 1], stride=2), _BF16, "first"),
        Sample("first layer", _forward([1, 3, 32, 32], [32, 3, 7, 7], padding=3, stride=2)),
        Sample("ragged", _RAGGED, channels="first"),
        Sample("3-D", _forward([1, 16, 4, 6, 6], [24, 16, 3, 3, 3], padding=1), _BF16),
        Sample("prologue and residual", _prologue),
    ],
    # Real layers get these. So does a dynamic graph with many pixels, and the stride keeps its work small.
    "large-tiles": [Sample("3x3", _forward([1, 32, 130, 130], [128, 32, 3, 3], padding=1, stride=5), is_dynamic=True)],
    "data-gradient": [
        Sample("3x3", _data_gradient([2, 32, 8, 8], [32, 40, 3, 3], [2, 40, 8, 8], padding=1), _BF16, "first"),
        Sample("strided", _data_gradient([2, 48, 7, 7], [48, 32, 3, 3], [2, 32, 14, 14], padding=1, stride=2)),
    ],
    "weight-gradient": [Sample("3x3", _WEIGHT_GRADIENT), Sample("3x3", _WEIGHT_GRADIENT, _BF16, "first")],
    "split-k": [SPLIT_CONVOLUTION, Sample("weight gradient", _WEIGHT_GRADIENT, _F32, split_k=4)],
    "transformers": [
        Sample("three projections", _projections, _BF16),
        Sample("maps of several lengths", _updates, _F32),
        Sample("gated products", _gated),
        Sample("rotary embedding", _rotated, _BF16),
        Sample("split product and its norm", _normalised_product, _F32, split_k=3),
    ],
    "few-rows": [
        Sample("3 rows", _few_rows(3, is_along_k=False)),
        Sample("1 row", _few_rows(1, is_along_k=True), _F32),
        Sample("any rows", _few_rows(11, is_along_k=True), _BF16, is_dynamic=True),
    ],
    "statistics": [Sample("convolution and batchnorm", _statistics, dtype) for dtype in (_F16, _F32)],
    "attention": [
        Sample("causal", _attention(100, 150, 128, use_causal_mask_bottom_right=True), _BF16, "first"),
        Sample("window and bias", _attention(70, 90, 64, sliding_window_length=40, bias=[70, 90]), channels="first"),
        Sample("score function", _attention(40, 70, 32, score_mod=lambda g, score: g.tanh(score)), _F32, "first"),
        Sample("ragged", _ragged_attention, channels="first", is_dynamic=True),
    ],
    "attention-gradient": [
        Sample("causal", _attention(90, 90, 64, is_backward=True, use_causal_mask=True), _BF16, "first"),
        Sample("dropout", _attention(40, 70, 32, is_backward=True, dropout=(0.25, 7, 1)), channels="first"),
    ],
    "decoding": [Sample("paged, with split keys", _paged_decoding, _BF16, "first", split_k=2)],
    "indices": [
        Sample("embedding and norm", _embedding, is_dynamic=True),
        Sample("scattered sums", _scattered_sums, _BF16),
        Sample("running sums", lambda g, given: [g.cumsum(x := given([3, 9, 150])), g.cumsum(x, 1)], _F32),
        Sample("top values", lambda g, given: g.topk(given([2, 4500]), 20), _F32),
    ],
    "quantised": [
        Sample("1 row of 4-bit weights", _quantised(1, DataType.UINT4, 32, _BF16), _BF16),
        Sample("4-bit weights", _quantised(40, DataType.INT4, 64, _F16)),
        Sample("fp8 by blocks", _quantised(40, DataType.FP8_E4M3, 128, _F32, are_both_coded=True), _F32),
        Sample("MXFP4", _quantised(24, DataType.FP4_E2M1, 32, DataType.FP8_E8M0, are_both_coded=True), _F32),
        Sample("quantising", lambda g, given: g.block_scale_quantize(g.softmax(given([9, 256])), 32), _BF16),
        Sample("experts", _experts),
    ],
    "prepared-weights": [
        Sample("ragged", _RAGGED, binds=True),
        Sample("3x3", _forward([2, 32, 9, 9], [40, 32, 3, 3], padding=1), _F32, "first", binds=True),
    ],
    "dynamic-shapes": [
        *(
            Sample(f"{n}x{h}x{w}", _forward([n, 32, h, w], [32, 32, 3, 3], padding=1), is_dynamic=True)
            for n, h, w in ((2, 7, 9), (3, 5, 6))
        ),
        Sample("1x1", _forward([2, 32, 7, 9], [32, 32, 1, 1]), _BF16, "first", is_dynamic=True),
        Sample("pooling", _pooling("maxpool"), _F32, is_dynamic=True),
    ],
}


def _variants(samples: list[Sample]) -> Iterator[Sample]:
    for sample in samples:
        dtypes = (_F32, _F16, _BF16) if sample.dtype in (_F32, _F16, _BF16) else (sample.dtype,)
        for dtype, channels in itertools.product(dtypes, ("first", "last")):
            yield replace(sample, dtype=dtype, channels=channels)


def families(*, every_variant: bool = False) -> dict[str, list[Sample]]:
    """The samples of each family of kernels. With `every_variant`, each comes in all its types and layouts."""
    return {
        family: list({each.name: each for each in (_variants(samples) if every_variant else samples)}.values())
        for family, samples in _FAMILIES.items()
    }
