"""Each operation's gradient rule, element by element against central differences of the float64 reference."""

import functools
import math

import numpy as np
import pytest

import dnnjit
from dnnjit import reference
from dnnjit._spec import Role
from dnnjit.graph.gradients import backpropagate
from dnnjit.operations import OPERATIONS
from dnnjit.operations.formulas import FORMULAS
from tests.compiler.interpreter import builder, interpret

DOUBLE, STEP = dnnjit.data_type.DOUBLE, 1e-6
IMAGE, CHANNELS, ROW = (2, 3, 4), (1, 3, 1), (1, 1, 4)


def positive(g, x):
    return g.add_square(0.5, x)


def pointwise(mode):
    def build(g, new):
        x, *others = new(2, 1, 3), new(2, 3), g.cmp_gt(new(3), 0)
        x = positive(g, x) if mode in ("LOG", "LOG1P", "LOG2", "LOG10", "SQRT", "RSQRT", "POW") else g.mul(x, 2)
        return g.pointwise(x, *others[: FORMULAS[mode].arity - 1], mode=mode, axis=0, swish_beta=1.5, upper_clip=1)

    return build


def with_zeros(g, x):
    """No zero, one and two, in the rows of a [3, 4]."""
    return g.mul(x, g.cmp_ge(g.gen_index(x, 1), g.gen_index(x, 0)))


def summed(g, *results):
    return functools.reduce(g.add, filter(None, results))


def tokens(new):
    """Two heads of the queries share one of the keys."""
    return new(2, 2, 3, 2), new(2, 1, 4, 2), new(2, 2, 4, 3)


def attention_with_extras(g, new):
    extras = {"attn_scale": new(1, 1, 1, 1), "bias": new(2, 1, 4), "sink_token": new(1, 2, 1, 1)}
    return g.add(*g.sdpa(*tokens(new), use_causal_mask=True, use_alibi_mask=True, generate_stats=True, **extras))


def attention_with_captures(g, new):
    cap, shift = positive(g, new(1, 2, 1, 1)), new(3, 4)
    return g.sdpa(
        *tokens(new),
        attn_scale=new(1, 1, 1, 1),
        bias=new(4),
        sliding_window_length=2,
        score_mod=lambda g, score: g.mul(g.tanh(g.div(g.add(score, shift), cap)), cap),
    )[0]


def places(g, count, *dims):
    """Indices that repeat, of which some are negative."""
    exactly, index = {"compute_data_type": "int64"}, g.gen_index(0, 0).set_dim([math.prod(dims)])
    index = g.sub(g.mod(g.mul(index, index, **exactly), count + 1, **exactly), 1, **exactly)
    return g.reshape(index).set_dim(dims).set_data_type("int64")


def experts(mode, g, new):
    """Three groups of two experts, after a row that is in none."""

    def counted(dims, formula):
        exactly = {"compute_data_type": "int32"}
        return formula(g.gen_index(0, int(dims[0] == 1)).set_dim(dims), exactly).set_data_type("int32")

    starts = counted([3, 1, 1], lambda at, exactly: g.add_square(1, at, **exactly))
    index, ks = (counted([1, 6, 1], lambda at, exactly, count=count: g.mod(at, count, **exactly)) for count in (3, 2))
    return g.moe_grouped_matmul(new(1, 6, 2), new(2, 2, 3), starts, index, ks, mode, top_k=2)


CASES = {
    **{mode: pointwise(mode) for mode in FORMULAS if not mode.endswith("_BWD")},
    **{
        f"reduction {mode.name}": lambda g, new, mode=mode: g.reduction(new(*IMAGE), mode).set_dim(CHANNELS)
        for mode in dnnjit.reduction_mode
    },
    **{
        f"{mode} with zeros": lambda g, new, mode=mode: g.reduction(with_zeros(g, new(3, 4)), mode).set_dim([3, 1])
        for mode in ("MUL", "MUL_NO_ZEROS")
    },
    **{
        f"{norm} {phase}": lambda g, new, norm=norm, phase=phase, scale=scale, bias=bias: getattr(g, norm)(
            phase, new(*IMAGE), new(*scale), bias and new(*bias)
        )[0]
        for norm, scale, bias in (
            ("layernorm", ROW, ROW),
            ("adalayernorm", (2, 1, 4), None),
            ("instancenorm", CHANNELS, (1,)),
            ("rmsnorm", ROW, ROW),
        )
        for phase in ("training", "inference")
    },
    **{
        mode.name: lambda g, new, mode=mode: g.resample(new(1, 2, 4, 3), mode, [3, 2], 2, 1, padding_mode="zero_pad")
        for mode in dnnjit.resample_mode
    },
    **{
        f"{norm}_backward": lambda g, new, norm=norm, scale=scale, saved=saved: summed(
            g, *getattr(g, f"{norm}_backward")(new(*IMAGE), new(*IMAGE), new(*scale), *(new(*dims) for dims in saved))
        )
        for norm, scale, saved in (
            ("layernorm", ROW, [(2, 3, 1)] * 2),
            ("adalayernorm", (2, 1, 4), [(2, 3, 1)] * 2),
            ("instancenorm", CHANNELS, [(2, 3, 1)] * 2),
            ("batchnorm", CHANNELS, []),
            ("rmsnorm", ROW, [(2, 3, 1)]),
        )
    },
    "a norm's statistics": lambda g, new: summed(g, *g.layernorm("training", new(*IMAGE), new(*ROW), new(*ROW))),
    "an inverse deviation alone": lambda g, new: g.rmsnorm("training", new(*IMAGE), new(*ROW))[1],
    "a tie": lambda g, new: g.max(x := new(3), x),
    "a broadcast result": lambda g, new: g.identity(new(3, 1)).set_dim([2, 3, 4]),
    "genstats": lambda g, new: g.mul(*g.genstats(new(*IMAGE))),
    "sums alone": lambda g, new: g.genstats(new(*IMAGE))[0],
    "batchnorm": lambda g, new: g.batchnorm(new(*IMAGE), new(*CHANNELS), new(*CHANNELS))[0],
    "batchnorm_inference": lambda g, new: g.batchnorm_inference(new(*IMAGE), *(new(*CHANNELS) for _ in range(4))),
    "from the variance": lambda g, new: g.batchnorm_inference_variance_ext(
        new(*IMAGE), new(*CHANNELS), positive(g, new(*CHANNELS)), new(*CHANNELS), new(1)
    ),
    "conv_fprop": lambda g, new: g.conv_fprop(new(1, 4, 6), new(2, 2, 3), 1, 2, convolution_mode="convolution"),
    "conv_dgrad": lambda g, new: g.conv_dgrad(new(2, 2, 3), new(2, 1, 3), 1, 2).set_dim([2, 2, 6]),
    "conv_wgrad": lambda g, new: g.conv_wgrad(new(2, 2, 6), new(2, 3, 4), dilation=2).set_dim([3, 2, 2]),
    "matmul": lambda g, new: g.matmul(new(2, 1, 2, 3), new(2, 3, 2)),
    "softmax": lambda g, new: g.softmax(new(*IMAGE)),
    "log_softmax": lambda g, new: g.log_softmax(new(*IMAGE), 1),
    "softmax_backward": lambda g, new: g.softmax_backward(new(2, 3), new(2, 3)),
    "log_softmax_backward": lambda g, new: g.log_softmax_backward(new(2, 3), new(2, 3), 0),
    "shared weights": lambda g, new: g.matmul(new(2, 2, 3), new(3, 2)),
    "squares and cubes": lambda g, new: g.add(g.pow(new(3), 2), g.pow(new(3), 3.0)),
    **{
        mode: lambda g, new, mode=mode: g.pointwise(
            new(8), g.mul(new(8), 2), mode=mode, swish_beta=1.5, elu_alpha=0.7, softplus_beta=2, negative_slope=0.1
        )
        for mode in FORMULAS
        if mode.endswith("_BWD")
    },
    "attention": lambda g, new: g.attention(*tokens(new), causal=True),
    "attention with a mask": lambda g, new: g.attention(
        *tokens(new), mask=g.cmp_gt(new(3, 4), 0).set_data_type("bool")
    ),
    "attention with dropout": lambda g, new: g.attention(*tokens(new), dropout=0.4, seed=5),
    "attention with a dropout mask": lambda g, new: g.sdpa(*tokens(new), dropout=(g.cmp_gt(new(3, 4), 0), 1.5))[0],
    "attention's stats alone": lambda g, new: g.sdpa(*tokens(new), generate_stats=True)[1],
    "attention with a scale, a bias and a sink": attention_with_extras,
    "attention with captured tensors": attention_with_captures,
    "prelu": lambda g, new: g.prelu(new(*IMAGE), new(3)),
    "reshape": lambda g, new: g.reshape(new(*IMAGE)).set_dim([4, 6]),
    "view": lambda g, new: g.view(new(*IMAGE).set_stride([1, 8, 2])).set_dim([4, 6]).set_stride([1, 4]),
    "transpose": lambda g, new: g.transpose(new(*IMAGE), [1, 2, 0]),
    "slice": lambda g, new: g.slice(new(3, 6, 7), [slice(1, 2), slice(4, 0, -3), slice(1, None, 2)]),
    "upsample": lambda g, new: g.upsample(new(2, 2, 3), [2, 1, 3]),
    "crop": lambda g, new: g.crop(g.crop(new(4, 5), 1).set_dim([4, 3]), 0, from_end=True).set_dim([2, 3]),
    "pad": lambda g, new: g.pad(new(2, 3), pre_padding=[1, 0], post_padding=2, value=3),
    "gather": lambda g, new: g.gather(new(3, 4), places(g, 4, 2, 5), 1),
    "take": lambda g, new: g.take(new(2, 4, 3, 2), [places(g, 4, 2, 3), places(g, 3, 3)], 1),
    "scatter": lambda g, new: g.scatter(new(3, 4), places(g, 4, 2, 5), new(3, 6), 1),
    "scatter_add": lambda g, new: g.scatter_add(new(3, 4), places(g, 4, 2, 5), new(1, 5), 1),
    "put": lambda g, new: g.put(new(2, 4, 2), places(g, 4, 2, 3), new(2, 2, 3, 2), 1),
    "put_add": lambda g, new: g.put_add(new(4, 2), places(g, 4, 5), new(5, 1)),
    "cumsum": lambda g, new: g.cumsum(g.cumsum(new(*IMAGE), 1), reverse=True),
    "argmax": lambda g, new: g.gather(x := new(*IMAGE), g.argmax(x), -1),
    "argmin": lambda g, new: g.gather(x := new(*IMAGE), g.argmin(x, 1), 1),
    "topk": lambda g, new: g.topk(new(*IMAGE), 2)[0],
    "sort": lambda g, new: g.sort(new(*IMAGE), 1)[0],
    **{
        f"resize by {mode}": lambda g, new, mode=mode: g.resize(new(2, 3, 4), [5, 3], mode, scale=[1.7, 0])
        for mode in ("nearest", "linear", "cubic")
    },
    **{
        f"{mode} padding": lambda g, new, mode=mode: g.pad_edges(
            new(3, 4), mode=mode, pre_padding=2, post_padding=[0, 3]
        )
        for mode in ("reflect", "replicate", "circular")
    },
    "dequantising": lambda g, new: g.block_scale_dequantize(
        new(3, 5), new(2, 2), [2, 3], zero_point=new(2), offset=new(2, 2)
    ),
    "dequantising by shifts": lambda g, new: g.block_scale_dequantize(new(2, 5), new(1, 3), 2, is_shift=True),
    **{f"experts, {mode}": functools.partial(experts, mode) for mode in ("none", "gather", "scatter")},
    "dropout": lambda g, new: g.dropout(new(*IMAGE), 0.4, 5),
    "concatenate": lambda g, new: g.concatenate([new(2, 1), x := new(2, 3), x], -1),
}


def made(case):
    g, inputs = builder(DOUBLE), []
    y = CASES[case](g, lambda *dims: inputs.append(g.tensor(dims)) or inputs[-1]).set_output(True)
    return g, [x for x in inputs if x in g._resolved().tensors], y


def evaluator(g):
    spec, tensors = g._resolved().spec, g._resolved().tensors

    def evaluate(arrays):
        given = {at: arrays[x] for at, x in enumerate(tensors) if spec.tensors[at].role is Role.INPUT}
        return {tensors[at]: estimate.value for at, estimate in reference.evaluate(spec, given).items()}

    return evaluate


def test_every_rule_has_a_case():
    used = {node.op for case in CASES for node in made(case)[0]._nodes}
    assert used == {name for name, operation in OPERATIONS.items() if operation.gradient}


@pytest.mark.parametrize("case", CASES)
def test_against_central_differences(case):
    (g, inputs, y), rng = made(case), np.random.default_rng(0)
    forward, dy = evaluator(g), g.tensor(y.get_dim())
    arrays = {x: rng.normal(size=x.get_dim()) for x in (*inputs, dy)}
    gradients = [dx.set_output(True) for dx in backpropagate(g, {y: dy}, inputs)]
    found = evaluator(g)(arrays)
    for x, dx in zip(inputs, gradients):
        expected = np.full(x.get_dim(), np.nan)
        for at in np.ndindex(expected.shape):
            step = np.zeros(expected.shape)
            step[at] = STEP
            above, below = (forward(arrays | {x: arrays[x] + sign * step})[y] for sign in (1, -1))
            expected[at] = np.sum((above - below) * arrays[dy]) / (2 * STEP)
        np.testing.assert_allclose(found[dx], expected, rtol=1e-6, atol=1e-7)


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_the_gradients_fuse_into_right_kernels(case):
    g, inputs, y = made(case)
    for dx in backpropagate(g, {y: g.tensor(y.get_dim())}, inputs):
        dx.set_output(True)
    interpret(g, may_be_inconclusive=True)


def test_what_has_no_gradient_is_named():
    g = builder(DOUBLE)
    x = g.tensor(IMAGE)
    with pytest.raises(dnnjit.NotSupportedError, match="prelu_backward has no gradient"):
        backpropagate(g, {g.prelu_backward(x, x, g.tensor([3]))[0]: x}, [x])
    with pytest.raises(dnnjit.NotSupportedError, match="running statistics have no"):
        channels = g.tensor(CHANNELS)
        backpropagate(g, {g.batchnorm(x, channels, 0, channels, channels, momentum=0.1)[3]: channels}, [x])
