"""What ONNX's own tests leave out, against ONNX Runtime: its operators, and sizes that change from call to call."""

import numpy as np
import onnx
import pytest

from dnnjit.frontends.onnx.operators import RULES
from tests.frontends.onnx.support import check, floats, ints, launches, model, opened
from tests.sweeps import sampled

f4, i4, u1, i1 = np.float32, np.int32, np.uint8, np.int8


def whole(dtype, *dims, seed=0):
    return np.random.default_rng([seed, *dims]).integers(np.iinfo(dtype).min // 2, 127, dims).astype(dtype)


def case(op, *inputs, outputs=1, **attrs):
    return op, inputs, outputs, attrs


X, ROW, IMAGE, FILTERS = floats(2, 5, 32), floats(32), floats(2, 4, 7, 6), floats(8, 4, 3, 3)
KEPT = np.array([[1, 1, 1, 1, 1], [1, 1, 1, 0, 0]], i4)
TABLES = floats(16, 8), floats(16, 8, seed=1)
STEP, ZERO = f4(0.0625), u1(61)
QUANTISED = whole(u1, 2, 4, 3, 3), STEP, ZERO
PACKED = np.random.default_rng(0).integers(0, 256, (12, 2, 8), u1)


def grouped(queries, past, **attrs):
    lengths = np.full(1, past + queries - 1, i4), i4(past + queries)
    q, k, v = floats(1, queries, 64), floats(1, queries, 32, seed=1), floats(1, queries, 32, seed=2)
    caches = floats(1, 2, past, 16), floats(1, 2, past, 16, seed=1)
    tables = TABLES if attrs.get("do_rotary") else ()
    return case(
        "GroupQueryAttention", q, k, v, *caches, *lengths, *tables, outputs=3, num_heads=4, kv_num_heads=2, **attrs
    )


CASES = {
    "Gelu": case("Gelu", X),
    "BiasGelu": case("BiasGelu", X, ROW),
    "FastGelu": case("FastGelu", X, ROW),
    "QuickGelu": case("QuickGelu", X, alpha=1.3),
    "FusedConv": case("FusedConv", IMAGE, FILTERS, floats(8), activation="Clip", activation_params=[-1.0, 2.0]),
    "FusedGemm": case(
        "FusedGemm", X[0], floats(9, 32), floats(9), transB=1, activation="LeakyRelu", activation_alpha=0.2
    ),
    "FusedMatMul": case("FusedMatMul", X, floats(2, 7, 32), transB=1, alpha=0.5),
    "TransposeMatMul": case("TransposeMatMul", X, floats(2, 5, 3), transA=1),
    "SkipLayerNorm": case("SkipLayerNormalization", X, X[::-1], ROW, ROW[::-1], ROW * 2, epsilon=1e-3),
    "SkipRMSNorm": case("SkipSimplifiedLayerNormalization", X, X[::-1], ROW, epsilon=1e-3),
    "EmbedLayerNorm": case(
        "EmbedLayerNormalization",
        KEPT * 7,
        KEPT,
        floats(9, 32),
        floats(8, 32),
        floats(2, 32),
        ROW,
        ROW,
        KEPT,
        outputs=2,
    ),
    "Attention, a mask": case("Attention", X, floats(32, 96) / 4, floats(96), KEPT, num_heads=2),
    "Attention, lengths": case("Attention", X, floats(32, 96) / 4, floats(96), i4([5, 2]), num_heads=2),
    "Attention, a past": case(
        "Attention",
        X,
        floats(32, 96) / 4,
        floats(96),
        None,
        floats(2, 2, 2, 3, 16),
        outputs=2,
        num_heads=2,
        unidirectional=1,
    ),
    "MultiHead": case("MultiHeadAttention", X, X[::-1], X * 2, floats(96), KEPT, floats(1, 2, 5, 5), num_heads=2),
    "MultiHead, a past": case(
        "MultiHeadAttention",
        X,
        -X,
        X * 2,
        None,
        None,
        None,
        *floats(2, 2, 2, 3, 16),
        outputs=3,
        num_heads=2,
        unidirectional=1,
    ),
    "Grouped, a prompt": grouped(5, 0, do_rotary=1),
    "Grouped, a token": grouped(1, 6, do_rotary=1, rotary_interleaved=1),
    "Grouped, a window": grouped(3, 6, local_window_size=4, softcap=2.0),
    "Rotary": case("RotaryEmbedding", X, np.arange(10).reshape(2, 5), *TABLES),
    "Rotary, an offset": case("RotaryEmbedding", X, ints(3), *TABLES, interleaved=1),
    "Quantize": case("QuantizeLinear", X * 9, STEP, ZERO),
    "Dequantize": case("DequantizeLinear", *QUANTISED),
    "MatMulIntegerToFloat": case(
        "MatMulIntegerToFloat", whole(u1, 5, 32), whole(i1, 32, 9), STEP, floats(9), ZERO, whole(i1, 9), floats(9)
    ),
    # With larger weights, ONNX Runtime's sums saturate on a processor that lacks VNNI.
    "DynamicQuantizeMatMul": case("DynamicQuantizeMatMul", X, whole(i1, 32, 9) // 2, floats(9), None, floats(9)),
    "QGemm": case(
        "QGemm", whole(u1, 5, 32), STEP, ZERO, whole(i1, 9, 32), STEP, i1(0), whole(i1, 9).astype(i4), transB=1
    ),
    "QLinearAdd": case("QLinearAdd", *QUANTISED, whole(u1, 3), STEP * 2, ZERO, STEP / 2, u1(100)),
    "QLinearMul": case("QLinearMul", *QUANTISED, whole(u1, 3), STEP, ZERO, f4(0.171), u1(100)),
    "QLinearSigmoid": case("QLinearSigmoid", *QUANTISED, f4(1 / 255), u1(0)),
    "QLinearPool": case("QLinearGlobalAveragePool", *QUANTISED, STEP / 2, u1(100)),
    "4 bits": case("MatMulNBits", X, PACKED, floats(24), K=32, N=12, block_size=16, bits=4),
    "4 bits with zeros": case(
        "MatMulNBits", X[..., :27], PACKED, floats(24), PACKED[:, 0, 0], K=27, N=12, block_size=16
    ),
}


@pytest.mark.parametrize("name", sampled(list(CASES), ["Grouped, a token", "4 bits with zeros", "SkipLayerNorm"]))
def test_an_operator_of_onnx_runtimes(name):
    op, given, count, attrs = CASES[name]
    feed = {f"in{at}": np.array(x, order="C") for at, x in enumerate(given) if x is not None}
    outputs, helper = [f"out{at}" for at in range(count)], onnx.helper
    inputs = [f"in{at}" * (x is not None) for at, x in enumerate(given)]
    ports = [
        helper.make_tensor_value_info(k, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape) for k, x in feed.items()
    ]
    node = helper.make_node(op, inputs, outputs, domain="com.microsoft", **attrs)
    graph = helper.make_graph([node], "", ports, list(map(helper.make_empty_tensor_value_info, outputs)))
    graph.name, opsets = "graph", [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    check(helper.make_model(graph, ir_version=10, opset_imports=opsets), feed)


def test_every_one_of_them_has_a_case():
    assert {name for name in RULES if "." in name} == {f"com.microsoft.{op}" for op, *_ in CASES.values()}


def lengths(*dims):
    return [{"x": floats(*(n if dim is None else dim for dim in dims))} for n in (9, 1, 2, 40)]


VARYING = {
    "LSTM": (
        """(float[n, 2, 6] x) => (float y, float h) {
            y, h = LSTM<hidden_size = 5, direction = "bidirectional">(x, w, r)
        }""",
        {"w": floats(2, 20, 6), "r": floats(2, 20, 5) / 2},
        lengths(None, 2, 6),
    ),
    "GRU": (
        "(float[n, 3, 6] x) => (float y) { y = GRU<hidden_size = 5, linear_before_reset = 1>(x, w, r, b) }",
        {"w": floats(1, 15, 6), "r": floats(1, 15, 5) / 2, "b": floats(1, 30)},
        lengths(None, 3, 6),
    ),
    "a slice that may be empty": (
        "(float[n] x) => (float y) { y = Slice(x, start, end, axes, step) }",
        {"start": ints(1), "end": ints(-1), "axes": ints(0), "step": ints(3)},
        lengths(None),
    ),
    "a pool that rounds up": (
        """(float[1, 2, n] x) => (float y) {
            y = AveragePool<kernel_shape = [3], strides = [2], pads = [1, 1], ceil_mode = 1>(x)
        }""",
        {},
        lengths(1, 2, None),
    ),
    "a resize": (
        '(float[1, 2, n, 3] x) => (float y) { y = Resize<mode = "linear">(x, , scales) }',
        {"scales": f4([1, 1, 1.5, 2])},
        lengths(1, 2, None, 3),
    ),
    "a resize by a scale that is no whole number": (
        """(float[1, 2, n] x) => (float y) {
            y = Resize<mode = "linear", coordinate_transformation_mode = "align_corners">(x, , scales)
        }""",
        {"scales": f4([1, 1, 2.3])},
        lengths(1, 2, None),
    ),
    "a transposed convolution": (
        "(float[1, 8, n] x) => (float y) { y = ConvTranspose<strides = [4], pads = [2, 2]>(x, w) }",
        {"w": floats(8, 4, 8)},
        lengths(1, 8, None),
    ),
    "a squeeze of whatever is 1": ("(float[n, 1, 3] x) => (float y) { y = Squeeze(x) }", {}, lengths(None, 1, 3)),
}


@pytest.mark.parametrize("name", sampled(list(VARYING), ["a slice that may be empty", "GRU"]))
def test_sizes_that_change(name):
    text, weights, feeds = VARYING[name]
    check(model(text, **weights), *feeds)


def test_arithmetic_on_shapes_costs_no_kernel():
    made = model(
        """(float[a, b] x) => (float y) {
            dims = Shape(x)
            count = ReduceProd(dims)
            flat = Reshape(x, count)
            y = Relu(flat)
        }"""
    )
    check(made, {"x": floats(3, 5)}, {"x": floats(1, 8)})
    assert len(launches(opened(made), {"x": floats(6, 2)})) == 1
