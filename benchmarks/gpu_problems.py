"""What `benchmarks.gpu` times: each problem as a dnnjit graph, and in the forms that PyTorch has for it."""

import math
from dataclasses import dataclass, replace

import torch

import dnnjit
from benchmarks import gpu_attention, gpu_rows
from benchmarks.code_objects import LAYERS
from benchmarks.layers import Layer, square


@dataclass(frozen=True, kw_only=True)
class Convolution(Layer):
    """With bias and ReLU, and perhaps a residual between them. Its type is PyTorch's."""

    set: str
    name: str
    has_residual: bool = False

    constants = (1, 2)  # the operands that are bound beforehand

    @classmethod
    def of(cls, layer, set, name, dtype, has_residual=False):
        return cls(**vars(layer) | {"dtype": dtype}, set=set, name=name, has_residual=has_residual)

    @property
    def _in_torchs_order(self):
        return [self.geometry[name] for name in ("stride", "padding", "dilation")]

    def operands(self, draw):
        bias = draw((1, self.w[0], *[1] * (len(self.w) - 2)))
        residual = [draw(self.y)] if self.has_residual else []
        return [draw(self.x), draw(self.w, math.prod(self.w[1:]) ** -0.5), bias, *residual]

    def graph(self, g, x, w, bias, *residual):
        y = g.bias(g.conv_fprop(x, w, **self.geometry), bias)
        return g.relu(g.add(y, *residual) if residual else y)

    def eager(self, x, w, bias, *residual):
        y = getattr(torch, f"conv{x.dim() - 2}d")(x, w, bias.flatten(), groups=self.groups, **self.geometry)
        return (y.add_(*residual) if residual else y).relu_()

    def fused(self, x, w, bias, *residual):
        name = f"{'miopen' if torch.version.hip else 'cudnn'}_convolution_{'add_' * len(residual)}relu"
        added = (*residual, 1) if residual else ()
        return getattr(torch, name)(x, w, *added, bias.flatten(), *self._in_torchs_order, self.groups)


class _Gradient(Convolution):
    constants, fused = (), None

    def _backward(self, dy, x, w, which):
        wanted = [position == which for position in range(3)]
        geometry = (*self._in_torchs_order, False, [0] * (len(self.x) - 2), self.groups)
        return torch.ops.aten.convolution_backward(dy, x, w, None, *geometry, wanted)[which]

    def operands(self, draw):
        return [draw(self.y, math.prod(self.y[2:]) ** -0.5), draw(self.x), draw(self.w)]


class DataGradient(_Gradient):
    def graph(self, g, dy, x, w):
        return g.conv_dgrad(dy, w, **self.geometry)

    def eager(self, dy, x, w):
        return self._backward(dy, x, w, 0)


class WeightGradient(_Gradient):
    def graph(self, g, dy, x, w):
        return g.conv_wgrad(x, dy, **self.geometry)

    def eager(self, dy, x, w):
        return self._backward(dy, x, w, 1)


@dataclass(frozen=True)
class BatchnormRelu:
    set: str
    name: str
    dtype: torch.dtype
    x: tuple
    channels_last: bool

    constants, fused, flop = (1, 2, 3, 4), None, 0

    def operands(self, draw):
        mean, variance, scale, bias = (draw((1, self.x[1], 1, 1)).float() for _ in range(4))
        return [draw(self.x), mean, variance.abs() + 0.5, scale, bias]

    def graph(self, g, *operands):
        return g.relu(g.batchnorm_inference_variance_ext(*operands, 1e-5))

    def eager(self, x, *parameters):
        return torch.nn.functional.batch_norm(x, *(each.flatten() for each in parameters), eps=1e-5).relu_()


def problems(dtype, is_small):
    """The most telling come first, in case time runs out. `dtype` is the one for ResNet-50."""
    resnet = [
        Convolution.of(layer, "ResNet-50", str(layer) + ", residual" * expands, dtype, expands)
        for layer in LAYERS
        if layer.padding == layer.w[2] // 2  # The others repeat these, padded beforehand.
        for expands in [layer.w[0] == 4 * layer.x[1]]
    ]
    memory_bound = [
        BatchnormRelu("batchnorm+ReLU", f"batchnorm+ReLU {list(x)}, channels {where}", dtype, x, where == "last")
        for x in [(256, 64, 112, 112), (256, 1024, 14, 14)]
        for where in ("last", "first")
    ]
    half, bfloat = torch.float16, torch.bfloat16
    awkward = [
        Convolution.of(layer, "awkward", name, its_type)
        for name, its_type, layer in [
            # PyTorch has no channels-last form in one dimension.
            ("dilated 1-D", bfloat, Layer((8, 512, 2048), (512, 512, 3), dilation=3, channels_last=False)),
            ("depthwise 3x3", half, square(32, 192, 14, 192, 3, groups=192)),
            ("depthwise 7x7", half, square(32, 192, 14, 192, 7, groups=192)),
            ("video 3-D", half, Layer((1, 96, 6, 482, 834), (96, 96, 3, 3, 3))),
            ("image decoder", bfloat, square(1, 256, 512, 256, 3, channels_last=False)),
        ]
    ]
    windows = [layer for layer in LAYERS if layer.w[2] == 3 and layer.padding]
    gradients = [
        kind.of(layer, name, f"{name}, {layer}", dtype)
        for name, kind in [("data gradient", DataGradient), ("weight gradient", WeightGradient)]
        for layer in windows[::2]
    ]
    attention, rows = gpu_attention.problems(is_small), gpu_rows.problems(is_small)
    if not is_small:
        return [*attention, *resnet, *rows, *memory_bound, *awkward, *gradients]
    residual = next(each for each in resnet if each.has_residual)
    sample = [resnet[0], residual, *memory_bound[:2], *awkward, gradients[0], gradients[-1]]
    shapes = [(1, each.x[1], *(min(size, 8) for size in each.x[2:])) for each in sample]
    return [*attention, *rows, *(replace(each, name=f"{each.name}, shrunk", x=x) for each, x in zip(sample, shapes))]


def prepare(problem, handle, place, footprint):
    if isinstance(problem, gpu_attention.Attention):
        return gpu_attention.Prepared(problem, handle, place)
    return (gpu_rows.Prepared if isinstance(problem, gpu_rows.Rows) else Prepared)(problem, handle, place, footprint)


class Prepared:
    """A problem built for a device, with enough sets of data to fill `footprint` bytes and so defeat the caches."""

    def __init__(self, problem, handle, place, footprint):
        self.problem, self.place = problem, place
        self.generator = torch.Generator(place).manual_seed(0)
        first = problem.operands(self._draw)
        with torch.backends.cudnn.flags(enabled=True, benchmark=False, allow_tf32=False):
            self.expected = problem.eager(*(each.float() for each in first))

        g = dnnjit.Graph(io_data_type=problem.dtype, handle=handle)
        tensors = [g.tensor_like(each) for each in first]
        outputs = [self._empty(self.expected.shape)]
        y = problem.graph(g, *tensors).set_output(True).set_dim(outputs[0].shape).set_stride(outputs[0].stride())
        g.build()
        self.schedules = [kernel.schedule for kernel in g.kernels]
        self.run = g.bind({tensors[at]: first[at] for at in problem.constants})

        # A gradient's peer takes one operand only for its shape.
        unused = {DataGradient: 1, WeightGradient: 2}.get(type(problem))
        self.nbytes = outputs[0].nbytes + sum(each.nbytes for at, each in enumerate(first) if at != unused)
        self.inputs = [first]
        for _ in range(min(40, footprint // self.nbytes)):
            self.inputs.append([each if at in problem.constants else each.clone() for at, each in enumerate(first)])
            outputs.append(torch.empty_like(outputs[0]))
        varying = [at for at in range(len(first)) if at not in (*problem.constants, unused)]
        self.packs = [{y: out, **{tensors[at]: each[at] for at in varying}} for each, out in zip(self.inputs, outputs)]
        self.output = outputs[0]

    def _empty(self, dims):
        if not self.problem.channels_last:
            return torch.empty(dims, dtype=self.problem.dtype, device=self.place)
        return torch.empty((dims[0], *dims[2:], dims[1]), dtype=self.problem.dtype, device=self.place).movedim(-1, 1)

    def _draw(self, dims, scale=1.0):
        return self._empty(dims).uniform_(-scale, scale, generator=self.generator)

    def verify(self):
        """What is wrong with dnnjit's result, if anything.

        At these sizes the float64 reference would take hours, so the judge is PyTorch in float32. An element may be
        off by its own type's rounding, and by 2^-12 of the largest for the two orders of summation.
        """
        self.output.fill_(math.nan)
        self.run(self.packs[0])
        size = self.expected.abs()
        allowed = torch.finfo(self.problem.dtype).eps * size + 2**-12 * size.max()
        wrong = int((~((self.output - self.expected).abs() <= allowed)).sum())
        return f"{wrong} of {size.numel()} elements differ from PyTorch's in float32" if wrong else None

    def peers(self, may_compile):
        peers = {"eager": self.problem.eager}
        if self.problem.fused and self.place.type == "cuda":
            peers["fused"] = self.problem.fused
        if may_compile:
            torch.compiler.reset()
            peers["torch.compile"] = torch.compile(self.problem.eager, dynamic=False)
        return peers
