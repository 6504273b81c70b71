"""The pieces that the graphs of MIOpenDriver's commands share: layouts, activations, and fused steps."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from dnnjit._dtypes import DataType
from dnnjit._errors import GraphError
from dnnjit.frontends.miopen.flags import Command
from dnnjit.frontends.shared.composer import keeping
from dnnjit.graph.graph import Graph
from dnnjit.graph.tensor import Tensor
from dnnjit.ir import layouts

EPSILON = 1e-3
IS_CHANNELS_LAST = {"": False, "NCHW": False, "NCDHW": False, "NHWC": True, "NDHWC": True}


def parameter(g: Graph, x: Tensor, name: str, dtype: DataType | None = None, per_activation: bool = False) -> Tensor:
    """One value for each channel of x, or for each element of one image."""
    dims = keeping(x.get_dim(), range(1, len(x.get_dim())) if per_activation else [1])
    return g.tensor(dims, layouts.packed(dims, layouts.order_of(x.get_dim(), x.get_stride())), dtype, name=name)


def inference_batchnorm(g: Graph, x: Tensor, dtype: DataType | None, per_activation: bool = False) -> Tensor:
    names = ("running_mean", "running_variance", "bn_scale", "bn_bias")
    mean, variance, scale, bias = (parameter(g, x, name, dtype, per_activation) for name in names)
    return g.batchnorm_inference_variance_ext(x, mean, variance, scale, bias, EPSILON)


@dataclass(frozen=True)
class Activation:
    """One of MIOpen's numbered activations."""

    mode: int
    alpha: float
    beta: float
    gamma: float

    @classmethod
    def of(cls, command: Command, mode: str, alpha: str = "alpha", beta: str = "beta") -> Activation:
        gamma = command.number("gamma") if command.has("gamma") else 1.0
        activation = cls(command.integer(mode, 0, 10), command.number(alpha), command.number(beta), gamma)
        _, limits = activation._as_pointwise()
        if limits.get("lower_clip", 0) > limits.get("upper_clip", float("inf")):
            command.fail(alpha, f"puts the lower clip of {command.show(mode)} above its upper clip")
        return activation

    def _as_pointwise(self) -> tuple[str, dict[str, float]]:
        modes: dict[int, tuple[str, dict[str, float]]] = {
            1: ("sigmoid", {}),
            3: ("relu", {}),
            4: ("softplus", {}),
            7: ("relu", {"upper_clip": self.alpha}),
            8: ("relu", {"negative_slope": self.alpha}),
            9: ("elu", {"elu_alpha": self.alpha}),
            10: ("relu", {"lower_clip": self.alpha, "upper_clip": self.beta}),
        }
        return modes.get(self.mode, ("", {}))

    def _power(self, g: Graph, x: Tensor, exponent: float) -> Tensor:
        base = g.add(g.mul(x, self.beta), self.alpha)
        return g.binary_select(g.pow(base, exponent), 0.0, g.cmp_gt(base, 0.0))  # as MIOpen, which gives no NaN

    def forward(self, g: Graph, x: Tensor) -> Tensor:
        method, keywords = self._as_pointwise()
        if self.mode == 2:
            return g.mul(g.tanh(g.mul(x, self.alpha)), self.beta)
        if self.mode == 6:
            return self._power(g, x, self.gamma)
        y: Tensor = getattr(g, method or ("abs" if self.mode == 5 else "identity"))(x, **keywords)
        return y

    def backward(self, g: Graph, dy: Tensor, x: Tensor) -> Tensor:
        method, keywords = self._as_pointwise()
        if self.mode == 0:
            return g.identity(dy)
        if self.mode == 2:
            return g.mul(g.tanh_backward(dy, g.mul(x, self.alpha)), self.alpha * self.beta)
        if self.mode == 5:
            return g.relu_backward(dy, x, negative_slope=-1.0)
        if self.mode == 6:
            return g.mul(g.mul(dy, self._power(g, x, self.gamma - 1)), self.gamma * self.beta)
        dx: Tensor = getattr(g, f"{method}_backward")(dy, x, **keywords)
        return dx


def _method(name: str) -> Callable[[Graph, Tensor, DataType], Tensor]:
    return lambda g, y, dtype: getattr(g, name)(y)


def _residual(g: Graph, y: Tensor, dtype: DataType) -> Tensor:
    return g.add(y, g.tensor(y.get_dim(), y.get_stride(), dtype, name="residual"))


_ACTIVATIONS = ("relu", "leaky_relu", "elu", "gelu", "gelu_approx_tanh", "sigmoid", "softplus", "swish", "tanh")

# What can follow a forward problem. Each step takes the graph, the value so far and the type of the output.
STEPS: dict[str, Callable[[Graph, Tensor, DataType], Tensor]] = {
    "bias": lambda g, y, dtype: g.bias(y, parameter(g, y, "bias", dtype)),
    "scale": lambda g, y, dtype: g.scale(y, parameter(g, y, "scale", dtype)),
    **dict.fromkeys(("batchnorm", "bn"), lambda g, y, dtype: inference_batchnorm(g, y, DataType.FLOAT)),
    **dict.fromkeys(("residual", "add"), _residual),
    **{name: _method(name) for name in (*_ACTIVATIONS, "hardsigmoid", "hardswish")},
    "silu": _method("swish"),
    "relu6": lambda g, y, dtype: g.relu(y, upper_clip=6.0),
}


@dataclass(frozen=True)
class Changes:
    """What to change in each problem: its batch, the layout of all its tensors, and what follows a forward pass."""

    batch: int | None = None
    layout: str | None = None
    fuse: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if self.batch is not None and self.batch < 1:
            raise GraphError(f"the batch must be 1 or more, not {self.batch}")
        if self.layout and self.layout.upper() not in IS_CHANNELS_LAST:
            raise GraphError(f"the layout {self.layout!r} is not one of {', '.join(filter(None, IS_CHANNELS_LAST))}")
        for step in self.fuse:
            if step not in STEPS:
                raise GraphError(f"cannot fuse {step!r}; the steps are {', '.join(STEPS)}")
