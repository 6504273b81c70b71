"""Seeded random graphs over every operation: `grow(graph, seed)` fills an empty graph with a valid one."""

import math
import random

from dnnjit._dtypes import DataType
from dnnjit.ir import layouts
from dnnjit.operations.formulas import FORMULAS
from dnnjit.operations.reduction import ReductionMode
from dnnjit.operations.windowed.pooling import ResampleMode

EVERY_TYPE = [dtype for dtype in DataType if dtype is not DataType.NOT_SET]
_EVERYDAY_MODES = ("ADD", "MUL", "SUB", "RELU_FWD", "RELU_BWD", "SWISH_FWD", "IDENTITY", "MAX")

# How often each kind of step is taken.
EVERYTHING = {
    "pointwise": 8,
    "conv_fprop": 3,
    "conv_dgrad": 2,
    "conv_wgrad": 1,
    "matmul": 1,
    "reduction": 2,
    "pooling": 2,
    "inference": 2,
    "normalization": 2,
    "normalization_backward": 2,
    "prelu": 1,
    "view": 4,
}
CONVOLUTIONS = {"pointwise": 4, "inference": 1, "conv_fprop": 3, "conv_dgrad": 2, "conv_wgrad": 2, "matmul": 1}
INDEXING = {"selection": 8, "ordering": 3, "resizing": 3, "pointwise": 5, "view": 5}
INDEXING |= {"matmul": 2, "conv_fprop": 1, "reduction": 2, "normalization": 2}


def grow(g, seed, *, steps=(1, 6), kinds=EVERYTHING, sizes=(1, 2, 3, 4, 5, 8), limit=2000, mixed_types=False):
    """`limit` bounds the elements of a tensor, roughly. With `mixed_types` tensors take types of their own."""
    maker = _Maker(g, random.Random(seed), sizes, limit, mixed_types)
    for _ in range(maker.rng.randint(*steps)):
        maker.step(kinds)
    return maker.finish()


class _Maker:
    def __init__(self, g, rng, sizes, limit, mixed_types):
        self.g, self.rng, self.sizes, self.limit, self.mixed_types = g, rng, sizes, limit, mixed_types
        self.channels_last = self.chance(0.5)
        self.results = []
        self.pool = [self.input(self.shape(rng.choice([1, 2, 3, 3, 4, 4, 4, 4, 5])))]

    def chance(self, probability):
        return self.rng.random() < probability

    def size(self):
        return self.rng.choice(self.sizes)

    def shape(self, rank):
        dims = [self.size() for _ in range(rank)]
        while math.prod(dims) > self.limit:
            axis = self.rng.randrange(rank)
            dims[axis] = min(dims[axis], self.rng.choice([1, 2, 3, self.size()]))
        return dims

    def strides(self, dims, may_repeat):
        rank = len(dims)
        order = [0, *range(2, rank), 1] if self.channels_last and rank > 2 else list(range(rank))
        if self.chance(0.15):
            self.rng.shuffle(order)
        padded = [dim + self.rng.choice([0, 1, 4]) for dim in dims] if self.chance(0.1) else dims
        strides = list(layouts.packed(padded, order))
        if may_repeat and self.chance(0.05):
            strides[self.rng.randrange(rank)] = self.rng.choice([0, 1])
        return strides

    def input(self, dims):
        dtype = self.rng.choice(EVERY_TYPE) if self.mixed_types and self.chance(0.3) else None
        alignment = 1 if self.chance(0.1) else 16
        return self.g.tensor(dims, self.strides(dims, True), dtype, alignment=alignment)

    def operand(self, dims):
        """A tensor of these dimensions, often one that the graph already has."""
        known = [tensor for tensor in self.pool if tensor.get_dim() == list(dims)]
        return self.rng.choice(known) if known and self.chance(0.6) else self.input(dims)

    def number(self, value):
        return self.g.tensor([1], None, DataType.FLOAT, is_pass_by_value=True) if self.chance(0.4) else value

    def step(self, kinds):
        """Each kind of step gives its results, or None if it does not suit the tensor."""
        for _ in range(100):
            x = self.pool[-1] if self.chance(0.6) else self.rng.choice(self.pool)
            (kind,) = self.rng.choices(list(kinds), list(kinds.values()))
            if results := getattr(self, kind)(x, x.get_dim()):
                break
        else:
            results = [self.g.neg(x)]
        for y in filter(None, reversed(results)):
            if self.mixed_types and self.chance(0.3):
                y.set_data_type(self.rng.choice(EVERY_TYPE))
            self.results.append(y)
            if math.prod(y.get_dim()) <= 2 * self.limit:
                self.pool.append(y)

    def finish(self):
        read = {tensor for node in self.g._nodes for tensor in node.inputs}
        for y in self.results:
            if y is self.results[-1] or self.chance(0.15 if y in read else 0.85):
                y.set_output(True)
                if self.chance(0.3):
                    strides = self.strides(dims := y.get_dim(), False)
                    if layouts.is_packed(dims, strides) or not y.get_data_type().is_packed:  # 4 bits leave no gaps
                        y.set_stride(strides)
        return self.g

    def pointwise(self, x, dims):
        mode = self.rng.choice(_EVERYDAY_MODES if self.chance(0.6) else list(FORMULAS))
        inputs = [x]
        for _ in range(FORMULAS[mode].arity - 1):
            wider = [t for t in self.pool if len(d := t.get_dim()) == len(dims) and _broadcasts(dims, d)]
            if self.chance(0.15):
                inputs.append(self.number(self.rng.choice([0, 1, 2, -1.5, 0.25])))
            elif self.chance(0.3) and len(inputs) == 1:
                inputs.append(self.rng.choice(wider))
            else:
                some = [dim if self.chance(0.7) else 1 for dim in dims]
                inputs.append(self.operand(some[self.rng.randrange(len(dims)) :] if self.chance(0.2) else some))
        self.rng.shuffle(inputs)
        if mode in ("DIV", "RECIPROCAL", "RSQRT", "POW"):  # a pole would show the sign of a zero, which is left open
            at = int(mode == "DIV")
            inputs[at] = self.g.abs(inputs[at])
        if mode == "ATAN2":  # so would its branch cut
            inputs = list(map(self.g.abs, inputs))
        choices = {"negative_slope": 0.25, "lower_clip": -0.5, "upper_clip": 0.75, "swish_beta": 1.5, "elu_alpha": 0.5}
        parameters = {key: value for key, value in choices.items() if self.chance(0.25)}
        return [self.g.pointwise(*inputs, mode=mode, axis=self.rng.randrange(len(dims)), **parameters)]

    def geometry(self, count):
        def each(*choices):
            return [self.rng.choice(choices) for _ in range(count)]

        pre = each(0, 0, 1, 1, 2)
        return each(1, 1, 2, 3, 3), {
            "pre_padding": pre,
            "post_padding": pre if self.chance(0.7) else each(0, 1, 3),
            "stride": each(1, 1, 1, 2, 2, 3),
            "dilation": each(1, 1, 1, 2, 3),
            "convolution_mode": "convolution" if self.chance(0.2) else "cross_correlation",
        }

    def groups(self, channels):
        return self.rng.choice([g for g in range(1, channels + 1) if channels % g == 0]) if self.chance(0.3) else 1

    def forward(self, dims):
        """A filter, a result and the geometry between them, for an image."""
        if not 3 <= len(dims) <= 5:
            return None
        (taps, geometry), groups = self.geometry(len(dims) - 2), self.groups(dims[1])
        filters = groups * (self.size() if groups < 4 else self.rng.choice([1, 1, 2]))
        pixels = [
            (size + pre + post - (tap - 1) * dilation - 1) // stride + 1
            for size, tap, pre, post, stride, dilation in zip(dims[2:], taps, *list(geometry.values())[:4])
        ]
        y = [dims[0], filters, *pixels]
        if min(pixels) < 1 or math.prod(y) > 4 * self.limit:
            return None
        return [filters, dims[1] // groups, *taps], y, geometry

    def conv_fprop(self, x, dims):
        if problem := self.forward(dims):
            return [self.g.conv_fprop(x, self.weights(problem[0]), **problem[2])]

    def weights(self, dims):
        return self.g.mul(self.input(dims), 0.5) if self.chance(0.15) else self.operand(dims)

    def conv_wgrad(self, x, dims):
        if problem := self.forward(dims):
            return [self.g.conv_wgrad(x, self.weights(problem[1]), **problem[2]).set_dim(problem[0])]

    def conv_dgrad(self, dy, dims):
        if not 3 <= len(dims) <= 5:
            return None
        (taps, geometry), groups = self.geometry(len(dims) - 2), self.groups(dims[1])
        channels = self.size() if groups < 4 else self.rng.choice([1, 1, 2])
        pixels = [
            (size - 1) * stride + (tap - 1) * dilation + 1 - pre - post + self.rng.randrange(stride)
            for size, tap, pre, post, stride, dilation in zip(dims[2:], taps, *list(geometry.values())[:4])
        ]
        dx = [dims[0], groups * channels, *pixels]
        if min(pixels) >= 1 and math.prod(dx) <= 4 * self.limit:
            return [self.g.conv_dgrad(dy, self.weights([dims[1], channels, *taps]), **geometry).set_dim(dx)]

    def matmul(self, x, dims):
        if len(dims) < 2:
            return None
        batch = [1 if self.chance(0.4) else dim if dim > 1 else 2 for dim in dims[:-2]][self.rng.randrange(2) :]
        if self.chance(0.7):
            return [self.g.matmul(x, self.weights([*batch, dims[-1], self.size()]))]
        return [self.g.matmul(self.operand([*batch, self.size(), dims[-2]]), x)]

    def reduction(self, x, dims):
        mode = self.rng.choice(list(ReductionMode))
        return [self.g.reduction(x, mode).set_dim([dim if self.chance(0.5) else 1 for dim in dims])]

    def pooling(self, x, dims):
        if not 3 <= len(dims) <= 5:
            return None
        window = [self.rng.randint(1, min(4, size + 1)) for size in dims[2:]]
        pre, post = ([self.rng.randrange(taps) for taps in window] for _ in range(2))
        stride = [self.rng.randint(1, 3) for _ in window]
        pixels = [(size + a + b - w) // s + 1 for size, a, b, w, s in zip(dims[2:], pre, post, window, stride)]
        if min(pixels) < 1:
            return None
        geometry = {"window": window, "stride": stride, "pre_padding": pre, "post_padding": post}
        mode = self.rng.choice(list(ResampleMode))
        if self.chance(0.6):
            return [self.g.resample(x, mode, **geometry)]
        return [self.g.resample_backward(self.weights([*dims[:2], *pixels]), x, mode, **geometry)]

    def channels(self, dims):
        if self.chance(0.7):
            return [dim if axis == 1 else 1 for axis, dim in enumerate(dims)]
        return [dim if self.chance(0.5) else 1 for dim in dims]

    def inference(self, x, dims):
        mean, spread, scale, bias = (self.input(self.channels(dims)) for _ in range(4))
        if self.chance(0.5):
            return [self.g.batchnorm_inference(x, mean, spread, scale, bias)]
        return [self.g.batchnorm_inference_variance_ext(x, mean, spread, scale, bias, self.number(1e-3))]

    def statistics(self, dims):
        """A kind of normalisation, with the dimensions of its scale and of its statistics."""
        kind = self.rng.choice(["batchnorm", "batchnorm", "layernorm", "instancenorm", "rmsnorm"])
        scale = self.channels(dims)
        if kind == "batchnorm":
            return kind, scale, scale
        if kind == "instancenorm":
            return kind, scale, [dim if axis < 2 else 1 for axis, dim in enumerate(dims)]
        return kind, scale, [dim if size == 1 else 1 for size, dim in zip(scale, dims)]

    def normalization(self, x, dims):
        kind, parameter, statistic = self.statistics(dims)
        if statistic == dims:
            return None
        scale, bias, epsilon = self.operand(parameter), self.input(parameter), self.number(1e-3)
        if kind != "batchnorm":
            bias = None if kind == "rmsnorm" and self.chance(0.5) else bias
            return getattr(self.g, kind)(self.rng.choice(["training", "inference"]), x, scale, bias, epsilon)
        running = [self.input(statistic) for _ in range(2)] if self.chance(0.5) else [None, None]
        return self.g.batchnorm(x, scale, bias, *running, epsilon, self.number(0.1))

    def normalization_backward(self, dy, dims):
        kind, parameter, statistic = self.statistics(dims)
        inputs = [dy, self.operand(dims), self.input(parameter), self.operand(statistic), self.input(statistic)]
        if kind == "rmsnorm":
            return self.g.rmsnorm_backward(*inputs[:3], inputs[4], self.chance(0.5))
        return getattr(self.g, f"{kind}_backward")(*inputs[: 3 if kind == "batchnorm" and self.chance(0.4) else 5])

    def prelu(self, x, dims):
        if len(dims) > 5:
            return None
        weight = self.input(dims[1:2] if len(dims) > 1 and self.chance(0.6) else [1])
        return [self.g.prelu(x, weight)] if self.chance(0.5) else self.g.prelu_backward(self.operand(dims), x, weight)

    def view(self, x, dims):
        rank, kind = len(dims), self.rng.randrange(5)
        if kind == 0:
            return [self.g.transpose(x, self.rng.sample(range(rank), rank))]
        if kind == 1:
            return [self.g.reshape(x).set_dim(self.refactored(dims))]
        if kind == 2:
            return [self.g.slice(x, [self.part(dim) for dim in dims[: self.rng.randint(1, rank)]])]
        if kind == 3:
            return [self.g.upsample(x, [self.rng.choice([1, 1, 1, 2, 3]) for _ in dims])]
        axis = self.rng.randrange(rank)
        others = [
            self.operand([*dims[:axis], self.rng.choice([1, 2, dims[axis]]), *dims[axis + 1 :]])
            for _ in range(self.rng.choice([0, 1, 1, 1, 2, 9]))
        ]
        return [self.g.concatenate(self.rng.sample([x, *others], len(others) + 1), axis)]

    def index(self, dims, count):
        """For an axis of `count`: an input, a view of one, a range, or what a kernel computes."""
        g, exactly, kind = self.g, {"compute_data_type": DataType.INT64}, self.rng.randrange(6)
        if kind == 0:
            return g.reshape(g.argmax(self.operand([*dims, count]))).set_dim(dims).set_data_type(DataType.INT64)
        if kind == 1:
            places = g.gen_index(0, len(dims) - 1, **exactly).set_dim(dims).set_data_type(DataType.INT64)
            return places if dims[-1] <= count else g.mod(places, count, **exactly).set_data_type(DataType.INT64)
        own = [1 if kind == 2 and self.chance(0.5) else dim for dim in dims]
        index = g.tensor(own, self.strides(own, False), self.rng.choice([DataType.INT32, DataType.INT64]))
        return g.identity(index, **exactly).set_dim(dims).set_data_type(DataType.INT64) if kind == 2 else index

    def selection(self, x, dims):
        axis, kind = self.rng.randrange(len(dims)), self.rng.choice([0, 0, 1, 2])
        if self.chance(0.5):
            names, selected = ("gather", "scatter", "scatter_add"), [*dims[:axis], self.size(), *dims[axis + 1 :]]
            index = self.index(selected, dims[axis]) if math.prod(selected) <= self.limit else None
        else:
            names, shared = ("take", "put", "put_add"), [self.size() for _ in range(self.rng.choice([1, 1, 2]))]
            counts = dims[axis : axis + self.rng.choice([1, 1, 2])]
            selected = [*dims[:axis], *shared, *dims[axis + len(counts) :]]
            is_small = math.prod(selected) <= self.limit and len(selected) <= 5
            index = [self.index(shared, count) for count in counts] if is_small else None
        return index and [getattr(self.g, names[kind])(x, index, *([self.operand(selected)] if kind else []), axis)]

    def ordering(self, x, dims):
        axis, flag = self.rng.randrange(len(dims)), self.chance(0.5)
        if self.chance(0.5):
            return [self.g.cumsum(x, axis, reverse=flag)]
        return [self.g.topk(x, self.rng.randint(1, dims[axis]), axis, flag)[0]]

    def resizing(self, x, dims):
        g, kind = self.g, self.rng.randrange(5)
        if kind == 0:
            return [g.dropout(x, 0.3, 7)]
        if kind == 1:
            sides = {key: [self.rng.randrange(min(dim, 3)) for dim in dims] for key in ("pre_padding", "post_padding")}
            return [g.pad_edges(x, mode=self.rng.choice(["reflect", "replicate", "circular"]), **sides)]
        if kind == 2:
            return [g.pad(x, [self.rng.randrange(2) for _ in dims])]
        sizes = [self.rng.randint(1, 2 * dim) for dim in dims[-self.rng.randint(1, 2) :]]
        return [
            (g.resize if kind == 3 else g.resize_backward)(x, sizes, self.rng.choice(["nearest", "linear", "cubic"]))
        ]

    def part(self, dim):
        if self.chance(0.4):
            return slice(None)
        return slice(self.rng.randrange(dim), None, self.rng.choice([1, 1, 2, -1]))

    def refactored(self, dims):
        kept = self.rng.randrange(len(dims))
        left, rest = math.prod(dims[kept:]), []
        for _ in range(self.rng.randint(0, min(2, 4 - kept))):
            rest.append(self.rng.choice([d for d in range(1, left + 1) if left % d == 0]))
            left //= rest[-1]
        return [*dims[:kept], *rest, left]


def _broadcasts(dims, wider):
    return all(dim in (1, size) for dim, size in zip(dims, wider))


def describe(g):
    """A graph as text, for a failure's message."""
    resolved = g._resolved()

    def show(tensor):
        spec = tensor and resolved[tensor]
        return (
            spec and f"%{tensor.get_uid()}:{spec.role.value}:{spec.dtype.value}{list(spec.dims)}/{list(spec.strides)}"
        )

    return "\n".join(
        f"{list(map(show, node.outputs))} = {node.op}({list(map(show, node.inputs))}, {spec.attrs})"
        for node, spec in zip(g._nodes, resolved.spec.nodes)
    )
