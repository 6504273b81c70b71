"""cuDNN's and hipDNN's ways to write block scales and experts."""

import json

import numpy as np
import pytest

import dnnjit
from dnnjit import cudnn, hipdnn
from dnnjit.graph.verification import verify
from tests.quantised_graphs import E4M3, E8M0, experts, weight_only
from tests.support import check


def in_tiles(scales):
    rows, blocks = scales.shape
    across = -(-blocks // 4)
    tiled = np.full(-(-rows // 128) * 128 * across * 4, np.nan)
    for (r, c), scale in np.ndenumerate(scales):
        tiled[(r // 128 * across + c // 4) * 512 + 16 * (r % 32) + 4 * (r % 128 // 32) + c % 4] = scale
    return tiled.astype(E8M0.numpy)


def test_a_cudnn_script_with_tiled_scales():
    (m, k, n), rng, types = (130, 160, 24), np.random.default_rng(0), cudnn.data_type
    g = cudnn.pygraph(io_data_type=types.FP8_E4M3, intermediate_data_type=types.FLOAT, compute_data_type=types.FLOAT)
    tiled = {"data_type": types.FP8_E8M0, "reordering_type": cudnn.tensor_reordering.F8_128x4}
    A, B = g.tensor([1, m, k], [m * k, k, 1]), g.tensor([1, k, n], [k * n, 1, k])
    SA, SB = g.tensor([1, 256, 8], [2048, 8, 1], **tiled), g.tensor([1, 8, 128], [1024, 1, 8], **tiled)
    operands = (
        g.block_scale_dequantize(A, SA, block_size=[1, 32]),
        g.block_scale_dequantize(B, SB, [32, 1], False, types.FLOAT),
    )
    C = g.matmul(*operands).set_output(True).set_data_type(types.FLOAT)
    a, b = (rng.integers(-4, 5, (rows, k)) for rows in (m, n))
    sa, sb = (2.0 ** rng.integers(-2, 3, (rows, 5)) for rows in (m, n))
    c = np.full((1, m, n), np.nan, np.float32)
    g.execute(
        {A: a.ravel().astype(E4M3.numpy), B: b.ravel().astype(E4M3.numpy), SA: in_tiles(sa), SB: in_tiles(sb), C: c}
    )
    np.testing.assert_array_equal(c[0], (a * sa.repeat(32, 1)) @ (b * sb.repeat(32, 1)).T)
    assert len(g.kernels) == 1
    with pytest.raises(cudnn.cudnnGraphNotSupportedError, match="only block_scale_dequantize can read it"):
        g.identity(SA)


def test_cudnns_order_for_experts():
    g = cudnn.pygraph(io_data_type=cudnn.data_type.HALF)
    tensors = map(g.tensor, ([1, 6, 8], [2, 8, 4], [2, 1, 1], [1, 6, 1], [1, 6, 1]))
    y = g.moe_grouped_matmul(*tensors, cudnn.moe_grouped_matmul_mode.SCATTER, cudnn.data_type.FLOAT, 3, "moe")
    assert y.set_output(True).get_name() == "moe::OUTPUT" and verify(g)


def test_hipdnns_attributes():
    g = hipdnn.Graph().set_io_data_type(hipdnn.DataType.FLOAT)
    x, w = (hipdnn.Tensor.create(dims, hipdnn.DataType.FLOAT) for dims in ([1, 6, 64], [2, 64, 4]))
    starts = hipdnn.Tensor.create([2, 1, 1], hipdnn.DataType.INT32)
    codes, scales = g.block_scale_quantize(x, hipdnn.BlockScaleQuantizeAttributes().set_block_size(32).set_axis(2))
    codes.set_data_type(hipdnn.DataType.FP4_E2M1)
    attributes = hipdnn.BlockScaleDequantizeAttributes().set_block_size([1, 32]).set_is_negative_scale(True)
    x = g.block_scale_dequantize(codes, scales, attributes)
    mode = hipdnn.MoeGroupedMatmulAttributes().set_mode(hipdnn.MoeGroupedMatmulMode.NONE)
    g.moe_grouped_matmul(x, w, starts, mode).set_output(True)
    nodes = json.loads(g._core().to_json())["nodes"]
    assert [node["type"] for node in nodes] == [
        f"{name}Attributes" for name in ("BlockScaleQuantize", "BlockScaleDequantize", "MoeGroupedMatmul")
    ]
    assert nodes[1]["is_negative_scale"] and None not in nodes[2]["inputs"].values()
    check(g._core())


def test_in_hipdnns_json_a_negative_scale_is_a_shift():
    def tensor(uid, dims, dtype):
        return {"uid": uid, "dims": dims, "strides": [dims[1], 1], "data_type": dtype, "virtual": False}

    ports = {"inputs": {"x_tensor_uid": 1, "scale_tensor_uid": 2}, "outputs": {"y_tensor_uid": 3}}
    node = {"type": "BlockScaleDequantizeAttributes", **ports, "block_size": [1, 2], "is_negative_scale": True}
    tensors = [tensor(1, [1, 4], "fp4_e2m1"), tensor(2, [1, 2], "fp8_e4m3_fnuz"), tensor(3, [1, 4], "float")]
    g = dnnjit.Graph.from_json(json.dumps({"tensors": tensors, "nodes": [node]}))
    y = np.full((1, 4), np.nan, np.float32)
    g.execute({1: np.array([0x72, 0xF1], np.uint8), 2: np.array([[2, -1]], "float8_e4m3fnuz"), 3: y})
    assert y.tolist() == [[0.25, 1.5, 1, -12]]


@pytest.mark.parametrize(
    "make",
    [
        lambda: weight_only("cpu", 2, 64, 8, zero="uint4", offset="float16"),
        lambda: experts("cpu", 6, 8, 4, 3, "scatter"),
    ],
)
def test_graphs_survive_serializing(make):
    g, loaded = make(), dnnjit.Graph()
    g.build()
    loaded.deserialize(g.serialize())
    assert loaded.key() == g.key() and verify(loaded)
