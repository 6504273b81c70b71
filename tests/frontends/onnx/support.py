"""Short ways to write a model, and to compare it with ONNX Runtime."""

import numpy as np
import onnx
import onnxruntime

import dnnjit
from dnnjit.onnx import InferenceSession


def floats(*dims, seed=0):
    return np.random.default_rng([seed, *dims]).standard_normal(dims, np.float32)


def ints(*numbers):
    return np.array(numbers, np.int64)


def model(text, opset=21, **weights):
    """From ONNX's text form of a graph, without its name."""
    made = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}, "com.microsoft": 1]> graph {text}')
    made.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(x), name) for name, x in weights.items())
    return made


def opened(made, device=None):
    return InferenceSession(made.SerializeToString() if isinstance(made, onnx.ModelProto) else made, device=device)


def peer(made, optimises=False):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    if not optimises:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(
        made.SerializeToString() if isinstance(made, onnx.ModelProto) else made, options
    )


def assert_close(results, expected, tolerance=1e-5):
    """The tolerance is a share of each output's largest magnitude. Integers must be equal."""
    assert [(x.dtype, x.shape) for x in results] == [(x.dtype, x.shape) for x in expected]
    for result, wanted in zip(results, expected):
        if wanted.dtype.kind == "f":
            peak = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
            np.testing.assert_allclose(result, wanted, rtol=0, atol=tolerance * float(peak))
        else:
            np.testing.assert_array_equal(result, wanted)


def check(made, *feeds, device=None, tolerance=1e-5):
    """Assert that both give the same for each feed, and give dnnjit's session."""
    ours, theirs = opened(made, device), peer(made)
    for feed in feeds:
        assert_close(ours.run(None, feed), theirs.run(None, feed), tolerance)
    return ours


def launches(session, feed):
    """The names of one call's kernels, once its weights are prepared."""
    session.run(None, feed)
    with dnnjit.profile() as report:
        session.run(None, feed)
    return [row.name for row in report.kernels for _ in range(row.calls)]


def encoder():
    """An embedding, attention over it, and a mean: the outline of a sentence model."""
    return model(
        """(int64[batch, length] ids) => (float[batch, 16] y) {
            x = Gather(table, ids)
            q = MatMul(x, w)
            k = Transpose<perm = [0, 2, 1]>(x)
            scores = MatMul(q, k)
            p = Softmax(scores)
            mixed = MatMul(p, x)
            y = ReduceMean<keepdims = 0>(mixed, axes)
        }""",
        table=floats(100, 16),
        w=floats(16, 16) / 16,
        axes=ints(1),
    )


def tokens(batch, length):
    return {"ids": np.random.default_rng([batch, length]).integers(0, 100, (batch, length))}


def upsampler():
    """Its result's length is the sum of some durations, as a speech model's is."""
    return model(
        """(float[length] x) => (float[frames] y) {
            sizes = Abs(x)
            durations = Ceil(sizes)
            whole = Cast<to = 7>(durations)
            count = ReduceSum<keepdims = 0>(whole)
            places = Range(zero, count, one)
            times = Cast<to = 1>(places)
            peak = ReduceMax(x)
            y = Mul(times, peak)
        }""",
        zero=np.int64(0),
        one=np.int64(1),
    )
