"""Small graphs that between them use every operation. Each function fills an empty graph, in a given layout.

Sizes are odd, so that every tile and vector has a tail. Operations that share an input mostly share a kernel, which
packs many checks into one compile.
"""

import numpy as np

from dnnjit._dtypes import DataType
from dnnjit.ir import layouts
from dnnjit.operations.formulas import FORMULAS
from dnnjit.operations.reduction import ReductionMode

GRAPHS = {}
FLOAT = DataType.FLOAT


def graph(function):
    GRAPHS[function.__name__] = function
    return function


def fill(g, name, layout="first"):
    def new(*dims, dtype=None):
        order = [0, *range(2, len(dims)), 1] if layout == "last" and len(dims) > 2 else range(len(dims))
        return g.tensor(dims, layouts.packed(dims, order), dtype)

    for result in filter(None, GRAPHS[name](g, new)):
        result.set_output(True)
    return g


@graph
def pointwise(g, new):
    inputs = new(2, 5, 3, 7), new(1, 5, 1, 7), new(2, 5, 3, 7, dtype=DataType.BOOLEAN)
    positive = g.abs(inputs[0])
    for mode, formula in FORMULAS.items():
        first = positive if mode in ("LOG", "LOG1P", "LOG2", "LOG10", "SQRT", "RSQRT", "POW") else inputs[0]
        yield g.pointwise(first, *inputs[1 : formula.arity], mode=mode, axis=2)


@graph
def activation_parameters(g, new):
    x, dy = g.mul(new(3, 8, 5), 6), new(3, 8, 5)
    for forward, backward, parameters in (
        (g.relu, g.relu_backward, (0.1, -1.0, 2.5)),
        (g.leaky_relu, g.leaky_relu_backward, ()),
        (g.elu, g.elu_backward, (0.7,)),
        (g.softplus, g.softplus_backward, (3.0,)),
        (g.swish, g.swish_backward, (1.7,)),
        (g.hardswish, g.hardswish_backward, ()),
        (g.hardsigmoid, g.hardsigmoid_backward, ()),
    ):
        yield from (forward(x, *parameters), backward(dy, x, *parameters))
    yield g.scale(x, g.tensor([1], None, FLOAT, is_pass_by_value=True))


@graph
def conv_1d_dilated(g, new):
    yield g.swish(g.bias(g.conv_fprop(new(2, 9, 41), new(19, 9, 3), 3, 1, 3), new(1, 19, 1)))


@graph
def conv_2d_with_prologue_and_residual(g, new):
    x = g.relu(g.batchnorm_inference(new(2, 16, 9, 7), *(new(1, 16, 1, 1, dtype=FLOAT) for _ in range(4))))
    y = g.conv_fprop(x, new(24, 16, 3, 3), pre_padding=[1, 0], post_padding=[2, 1], stride=[2, 1])
    yield g.relu(g.add(y, new(2, 24, 5, 6)))


@graph
def conv_3d_grouped_and_flipped(g, new):
    yield g.conv_fprop(new(1, 6, 4, 5, 6), new(10, 3, 2, 3, 2), 1, [1, 2, 1], convolution_mode="convolution")


@graph
def conv_depthwise(g, new):
    yield g.relu(g.conv_fprop(new(2, 20, 9, 9), new(20, 1, 3, 3), 1))


@graph
def dgrad_strided(g, new):
    dx = g.conv_dgrad(new(2, 12, 5, 4), new(12, 5, 3, 2), [1, 0], [2, 3]).set_dim([2, 10, 10, 12])
    yield g.relu_backward(dx, new(2, 10, 10, 12))


@graph
def dgrad_depthwise_3d(g, new):
    yield g.conv_dgrad(new(1, 9, 3, 4, 5), new(9, 1, 3, 3, 3), 1).set_dim([1, 9, 3, 4, 5])


@graph
def wgrad_strided(g, new):
    dw = g.conv_wgrad(new(3, 10, 21, 20), new(3, 14, 11, 10), 1, 2).set_dim([14, 5, 3, 3])
    yield g.add(dw, new(14, 5, 3, 3))


@graph
def wgrad_depthwise(g, new):
    yield g.conv_wgrad(new(3, 18, 23), new(3, 18, 23), 2).set_dim([18, 1, 5])


@graph
def matmul(g, new):
    yield g.gelu(g.bias(g.matmul(new(3, 17, 35), new(35, 21)), new(1, 1, 21)))


@graph
def matmul_batched(g, new):
    yield g.matmul(new(2, 3, 9, 16), g.transpose(new(1, 3, 11, 16), [0, 1, 3, 2]))


def _per_channel(new, dims, count):
    return [new(*dims, dtype=FLOAT) for _ in range(count)]


@graph
def batchnorm_inference(g, new):
    x, parameters = new(2, 5, 3, 7), _per_channel(new, (1, 5, 1, 1), 4)
    yield from (g.batchnorm_inference(x, *parameters), g.relu(g.batchnorm_inference_variance_ext(x, *parameters)))


@graph
def batchnorm_spatial(g, new):
    y, *statistics = g.batchnorm(new(3, 35, 5, 7), *_per_channel(new, (1, 35, 1, 1), 4), 1e-5, 0.1)
    return [g.relu(g.add(y, new(3, 35, 5, 7))), *(x.set_data_type(FLOAT) for x in statistics)]


@graph
def batchnorm_per_activation(g, new):
    return g.batchnorm(new(7, 3, 2, 5), *_per_channel(new, (1, 3, 2, 5), 2))


@graph
def batchnorm_shared(g, new):
    return g.batchnorm(new(3, 5, 2, 5), *_per_channel(new, (1, 1, 2, 5), 2))


@graph
def batchnorm_backward(g, new):
    x, (mean, inverse, scale, bias) = new(3, 3, 14, 14), _per_channel(new, (1, 3, 1, 1), 4)
    dy = g.relu_backward(new(3, 3, 14, 14), g.batchnorm_inference(x, mean, inverse, scale, bias))
    return g.batchnorm_backward(dy, x, scale, mean, inverse)


@graph
def batchnorm_backward_recomputing(g, new):
    return g.batchnorm_backward(new(3, 9, 5, 4), new(3, 9, 5, 4), new(1, 9, 1, 1, dtype=FLOAT))


@graph
def layernorm(g, new):
    x, scale = new(3, 5, 37), new(1, 1, 37)
    y, mean, inverse = g.layernorm("training", x, scale, new(1, 1, 37))
    return [y, *g.layernorm_backward(new(3, 5, 37), x, scale, mean, inverse)]


@graph
def adalayernorm(g, new):
    x, scale = new(3, 5, 37), new(3, 1, 37)
    y, mean, inverse = g.adalayernorm("training", x, scale)
    return [y, *g.adalayernorm_backward(new(3, 5, 37), x, scale, mean, inverse)]


@graph
def instancenorm(g, new):
    x, scale = new(2, 6, 5, 3), new(1, 6, 1, 1)
    y, mean, inverse = g.instancenorm("training", x, scale, new(1, 6, 1, 1))
    return [y, *g.instancenorm_backward(new(2, 6, 5, 3), x, scale, mean, inverse)]


@graph
def rmsnorm(g, new):
    x, scale = new(7, 48), new(1, 48)
    y, inverse = g.rmsnorm("training", x, scale, new(1, 48))
    return [y, *g.rmsnorm_backward(new(7, 48), x, scale, inverse, has_dbias=True)]


@graph
def softmax(g, new):
    x, dy = g.mul(new(3, 5, 37), 4), new(3, 5, 37)
    y, logarithms = g.softmax(x), g.log_softmax(x, 1)
    return y, logarithms, g.softmax_backward(dy, y), g.log_softmax_backward(dy, logarithms, 1)


@graph
def attention(g, new):
    q, k, v, bias, sink = new(2, 4, 9, 7), new(2, 2, 11, 7), new(2, 2, 11, 5), new(1, 4, 9, 11), new(1, 4, 1, 1)
    common = {"attn_scale": 0.8, "bias": bias, "sink_token": sink, "use_causal_mask_bottom_right": True}
    o, do, stats = new(2, 4, 9, 5), new(2, 4, 9, 5), new(2, 4, 9, 1)
    dbias, dsink = g.tensor(bias.get_dim()), g.tensor(sink.get_dim())
    yield from g.sdpa(q, k, v, generate_stats=True, **common)
    yield from (*g.sdpa_backward(q, k, v, o, do, stats, dBias=dbias, dSink_token=dsink, **common), dbias, dsink)


@graph
def attention_with_a_score_function(g, new):
    yield g.sdpa(new(2, 3, 7, 5), new(2, 3, 13, 5), new(2, 1, 13, 5), score_mod=lambda g, score: g.tanh(score))[0]


@graph
def prelu(g, new):
    x, weight = new(3, 4, 1, 1, 131), new(4)
    return [g.prelu(x, weight), *g.prelu_backward(new(3, 4, 1, 1, 131), x, weight)]


@graph
def prelu_one_weight(g, new):
    return g.prelu_backward(new(5, 4, 77), new(5, 4, 77), new(1))


@graph
def reductions(g, new):
    x, shapes = new(3, 5, 6), ([1, 5, 1], [3, 5, 1], [3, 1, 6], [1, 1, 6])
    return [g.reduction(x, mode).set_dim(shapes[at % 4]) for at, mode in enumerate(ReductionMode)]


@graph
def long_reduction(g, new):
    signs = g.binary_select(1, -1, g.cmp_gt(new(7, 3, 4099), 0))  # whole numbers, so that one lost term shows
    yield g.reduction(signs, "add").set_dim([1, 1, 1]).set_data_type(FLOAT)


@graph
def genstats(g, new):
    return [x.set_data_type(FLOAT) for x in g.genstats(new(3, 9, 5, 7))]


@graph
def max_pooling_with_index(g, new):
    y, index = g.resample(new(2, 9, 9, 8), "maxpool", 3, 2, 1, padding_mode="zero_pad", generate_index=True)
    return y, index, g.resample_bwd(new(2, 9, 5, 4), "maxpool", 3, 2, 1, index=index).set_dim([2, 9, 9, 8])


@graph
def max_pooling(g, new):
    x, geometry = new(2, 9, 9, 8), ("maxpool", 3, 2, 1)
    return g.resample(x, *geometry), g.resample_backward(new(2, 9, 5, 4), x, *geometry)


@graph
def average_pooling(g, new):
    x, geometry = new(2, 9, 3, 5, 6), ("avgpool_exclude_padding", [2, 3, 3], [1, 2, 3], [1, 1, 0])
    yield from (g.resample(x, *geometry), g.resample_backward(new(2, 9, 4, 3, 2), x, *geometry))
    yield g.resample(x, "avgpool_include_padding", 2, 2, 1)


@graph
def views(g, new):
    x = g.upsample(g.slice(new(2, 6, 7), [slice(None), slice(5, 0, -2), slice(1, 5)]), [1, 1, 2])
    joined = g.concatenate([x, g.neg(new(2, 2, 8))], 1)
    yield g.view(new(2, 5, 8)).set_dim([2, 10, 4]).set_stride([1, 8, 2])
    yield g.transpose(g.reshape(joined).set_dim([2, 10, 4]), [2, 0, 1])


@graph
def padded(g, new):
    x = g.pad(g.relu(new(2, 5, 3, 7)), pre_padding=[0, 1, 2, 0], post_padding=[0, 2, 0, 3], value=-1.3)
    yield from (x, g.conv_fprop(g.pad(x, [0, 0, 1, 0]), new(3, 8, 2, 3)))
    yield g.crop(g.crop(x, 2, from_end=True).set_dim([2, 8, 4, 10]), 3).set_dim([2, 8, 4, 9])


@graph
def long_concatenation(g, new):
    yield g.relu(g.concatenate([new(2, 1 + at % 3, 5) for at in range(11)], 1))


@graph
def gathering(g, new):
    x, rows = new(5, 7, 19), new(2, 3, dtype=DataType.INT64)
    yield g.relu(g.take(x, rows, 1))
    yield g.take(x, [rows, new(3, dtype=DataType.INT32)])
    yield g.gather(x, new(4, 7, 21, dtype=DataType.INT32), 2)


@graph
def scattering(g, new):
    x, index = new(3, 5, 7), new(3, 9, 6, dtype=DataType.INT32)
    return g.scatter(x, index, new(3, 9, 7), 1), g.scatter_add(x, index, new(3, 9, 6), 1)


@graph
def putting(g, new):
    x, rows = new(2, 11, 19), new(3, 7, dtype=DataType.INT64)
    return g.put(x, new(1, dtype=DataType.INT32), 1.5, 1), g.neg(g.put_add(x, rows, new(2, 3, 7, 19), 1))


@graph
def running_sums(g, new):
    x = new(3, 5, 77)
    return g.relu(g.cumsum(x)), g.cumsum(x, 1, reverse=True)


@graph
def ordering(g, new):
    x = new(3, 5, 77)
    return g.argmax(x), g.argmin(x, 1), *g.topk(x, 3, 1), *g.sort(x)


@graph
def resizing(g, new):
    x = new(2, 5, 6, 7)
    yield from (g.resize(x, [11, 4], "cubic"), g.resize(x, scale=[2.6]))
    yield g.resize_backward(x, [4, 9], "linear", align_corners=True)


@graph
def edges(g, new):
    x, sides = new(2, 5, 6, 13), {"pre_padding": [0, 1, 2, 1], "post_padding": [0, 0, 1, 9]}
    yield g.conv_fprop(g.pad_edges(x, [0, 0, 1, 2]), new(3, 5, 3, 3))
    yield from (g.pad_edges(x, mode="circular", **sides), g.pad_edges_backward(x, mode="replicate", **sides))


@graph
def dropout(g, new):
    yield g.relu(g.dropout(new(3, 5, 37), 0.3, new(1, dtype=DataType.INT64), 2**40))


def conversions(g):
    """Every type to every other. Gives the awkward numbers that the inputs should hold."""
    types = [dtype for dtype in DataType if dtype is not DataType.NOT_SET]
    floats = [0, -0.0, 0.5, 1.5, 2.5, -0.5, -1.5, 126.5, 127.5, -128.5, 255.5, 256, 65504, 65519.9, 65520, 1e-7, 6e-5]
    floats += [2**31 - 64, 2**31, -(2**31) - 300, 2**63, -(2.0**64), 1e38, 1e300, np.inf, -np.inf, np.nan]
    floats += [
        1 + 2**-11,
        1 + 2**-11 + 2**-40,
        1 + 2**-8,
        1 + 2**-8 + 2**-40,
        1 + 3 * 2**-8,
    ]  # ties, and just past them
    whole = [0, 1, -1, 127, 128, -128, -129, 255, 256, 2049, 65519, 2**24 + 1, 2**30 + 2**22 + 1, 2**31 - 1, -(2**31)]
    whole += [2**31, -(2**31) - 1, 2**53 + 1, 2**63 - 1, -(2**63)]
    given = {}
    for source in types:
        x = g.tensor([32], None, source)
        with np.errstate(all="ignore"):
            given[x] = np.resize(np.array(floats if source.is_float else whole), 32).astype(source.numpy)
        for target in types:
            g.reshape(x).set_dim([32]).set_data_type(target).set_output(True)
    return given


@graph
def block_scales(g, new):
    yield from g.block_scale_quantize(new(2, 5, 21), 8, scale_data_type=DataType.FP8_E8M0)
    codes = g.reinterpret(new(2, 5, 11, dtype=DataType.UINT8), DataType.INT4)
    yield g.block_scale_dequantize(codes, new(2, 3, 3), [2, 8], zero_point=new(3), offset=new(2, 3, 3))


@graph
def experts(g, new):
    routes = (new(*dims, dtype=DataType.INT32) for dims in ((4, 1, 1), (1, 14, 1)))
    yield g.moe_grouped_matmul(new(1, 9, 11), new(3, 11, 7), *routes, mode="gather")
