"""The row operations that the benchmarks measure, each as a dnnjit graph and as PyTorch's own operator."""

from collections.abc import Callable
from typing import NamedTuple

EPSILON = 1e-5


class RowOperation(NamedTuple):
    operands: str  # "data" is as large as the input, a "parameter" as one row, and a "statistic" has one for each row
    graph: Callable
    eager: Callable  # given torch, and the operands with parameters flat. It gives the graph's results

    def shapes(self, rows, length):
        sizes = {"data": (rows, length), "parameter": (1, length), "statistic": (rows, 1)}
        return [(sizes[kind], kind == "statistic") for kind in self.operands.split()]

    def run_eager(self, torch, *operands):
        flat = (x.flatten() if kind == "parameter" else x for kind, x in zip(self.operands.split(), operands))
        return self.eager(torch, *flat)

    def fill(self, g, rows, length):
        """Gives the inputs and the results. Statistics and parameters' gradients are float32."""
        inputs = [g.tensor(dims, data_type="float32" if wide else None) for dims, wide in self.shapes(rows, length)]
        first, *rest = (result.set_output(True) for result in self.graph(g, *inputs) if result)
        return inputs, [first, *(result.set_data_type("float32") for result in rest)]


def _layernorm_backward(torch, dy, x, scale, mean, inverse):
    return torch.ops.aten.native_layer_norm_backward(dy, x, scale.shape, mean, inverse, scale, scale, [True] * 3)


def _rmsnorm(torch, x, scale):
    return torch.ops.aten._fused_rms_norm(x, scale.shape, scale, EPSILON)


def _rmsnorm_backward(torch, dy, x, scale, inverse):
    if x.is_cuda:
        return torch.ops.aten._fused_rms_norm_backward(dy, x, scale.shape, inverse, scale, [True] * 2)
    normalized, weighted = x * inverse, dy * scale  # the CPU has no fused form
    return (weighted - normalized * (weighted * normalized).mean(-1, keepdim=True)) * inverse, (dy * normalized).sum(0)


OPERATIONS = {
    "softmax": RowOperation("data", lambda g, x: [g.softmax(x)], lambda torch, x: [x.softmax(-1)]),
    "softmax backward": RowOperation(
        "data data",
        lambda g, dy, y: [g.softmax_backward(dy, y)],
        lambda torch, dy, y: [torch._softmax_backward_data(dy, y, -1, y.dtype)],
    ),
    "log-softmax": RowOperation("data", lambda g, x: [g.log_softmax(x)], lambda torch, x: [x.log_softmax(-1)]),
    "log-softmax backward": RowOperation(
        "data data",
        lambda g, dy, y: [g.log_softmax_backward(dy, y)],
        lambda torch, dy, y: [torch._log_softmax_backward_data(dy, y, -1, y.dtype)],
    ),
    "layer norm": RowOperation(
        "data parameter parameter",
        lambda g, *operands: g.layernorm("training", *operands, EPSILON),
        lambda torch, x, scale, bias: torch.native_layer_norm(x, scale.shape, scale, bias, EPSILON),
    ),
    "layer norm backward": RowOperation(
        "data data parameter statistic statistic",
        lambda g, *operands: g.layernorm_backward(*operands),
        _layernorm_backward,
    ),
    "RMS norm": RowOperation(
        "data parameter", lambda g, *operands: g.rmsnorm("training", *operands, epsilon=EPSILON), _rmsnorm
    ),
    "RMS norm backward": RowOperation(
        "data data parameter statistic", lambda g, *operands: g.rmsnorm_backward(*operands), _rmsnorm_backward
    ),
}
