"""Graphs of quantised and grouped products."""

from dnnjit import data_type
from tests.support import FLOAT, HALF, new_graph, output

E4M3, E5M2, E8M0 = data_type.FP8_E4M3, data_type.FP8_E5M2, data_type.FP8_E8M0
FNUZ, E5M2_FNUZ = data_type.FP8_E4M3_FNUZ, data_type.FP8_E5M2_FNUZ
FP4, INT4, UINT4, INT8 = data_type.FP4_E2M1, data_type.INT4, data_type.UINT4, data_type.INT8


def coded(g, dims, dtype, blocks=None, scale=FLOAT, zero=None, offset=None, along=-1, result=None):
    """An operand, whose codes are contiguous `along` an axis."""
    order = sorted(range(len(dims)), key=lambda axis: axis == along % len(dims))

    def tensor(sizes, dtype):
        strides, step = [0] * len(sizes), 1
        for axis in reversed(order):
            strides[axis], step = step, step * sizes[axis]
        return g.tensor(sizes, strides, dtype)

    codes = tensor(dims, dtype)
    if blocks is None:
        return codes
    counts = [-(-size // block) for size, block in zip(dims, [1] * (len(dims) - 2) + list(blocks))]
    zero, offset = (dtype and tensor(counts, dtype) for dtype in (zero, offset))
    scales = tensor(counts, scale)
    return g.block_scale_dequantize(codes, scales, blocks, zero_point=zero, offset=offset, data_type=result)


def weight_only(device, m, k, n, codes=UINT4, block=32, io=HALF, along=0, dynamic=False, **keywords):
    g = new_graph(device, io, is_dynamic_shape_enabled=dynamic)
    keywords.setdefault("scale", io)
    output(g.matmul(g.tensor([m, k]), coded(g, [k, n], codes, [block, 1], along=along, **keywords)))
    return g


def scaled_product(device, m, k, n, a=E4M3, b=None, blocks=(None, None), io=FLOAT, dynamic=False, **keywords):
    g = new_graph(device, io, is_dynamic_shape_enabled=dynamic)
    left, right = coded(g, [m, k], a, blocks[0], **keywords), coded(g, [k, n], b or a, blocks[1], along=0, **keywords)
    output(g.matmul(left, right))
    return g


def experts(device, rows, k, n, count, mode="none", io=HALF, groups=None, top_k=2, dynamic=False, **keywords):
    g = new_graph(device, io, is_dynamic_shape_enabled=dynamic)
    token = g.tensor([1, -(-rows // top_k) if mode == "gather" else rows, k])
    weight = coded(g, [count, k, n], keywords.pop("codes", io), along=keywords.pop("along", 1), **keywords)
    starts = g.tensor([groups or count, 1, 1], name="starts")
    indices = [g.tensor([1, rows, 1], name=name) for name in ("index", "ks")][
        : ["none", "gather", "scatter"].index(mode)
    ]
    output(g.moe_grouped_matmul(token, weight, starts, *indices, mode=mode, top_k=top_k))
    return g
