"""Row operations, as operations and written out. Each fills a graph, and is listed with the launches that it takes."""

from dnnjit import data_type

GRAPHS = {}
FLOAT = data_type.FLOAT


def launches(count):
    def enter(function):
        GRAPHS[function.__name__] = count, function
        return function

    return enter


class Maker:
    """Declares tensors as large as the data, or as one of its rows or columns."""

    def __init__(self, g, dims, strides=None):
        self.g, self.dims, self.strides = g, list(dims), strides
        self.per_row, self.per_column = [*dims[:-1], 1], [*[1] * (len(dims) - 1), dims[-1]]

    def data(self, dtype=None):
        return self.g.tensor(self.dims, self.strides, dtype)

    def parameter(self):
        return self.g.tensor(self.per_column)

    def statistic(self):
        return self.g.tensor(self.per_row, None, FLOAT)

    def along_row(self, x, mode):
        return self.g.reduction(x, mode).set_dim(self.per_row)

    def along_column(self, x, mode):
        return self.g.reduction(x, mode).set_dim(self.per_column).set_data_type(FLOAT)


def fill(g, name, dims, strides=None):
    for result in filter(None, GRAPHS[name][1](g, Maker(g, dims, strides))):
        result.set_output(True)
    return g


def in_float(first, *rest):
    return [first, *(x.set_data_type(FLOAT) for x in rest if x)]


@launches(1)
def softmax(g, new):
    yield g.softmax(g.mul(new.data(), 4))


@launches(1)
def log_softmax(g, new):
    yield g.log_softmax(new.data())


@launches(1)
def softmax_backward(g, new):
    yield g.softmax_backward(new.data(), new.data())


@launches(1)
def log_softmax_backward(g, new):
    yield g.log_softmax_backward(new.data(), new.data())


@launches(1)
def layernorm(g, new):
    return in_float(*g.layernorm("training", new.data(), new.parameter(), new.parameter()))


@launches(1)
def rmsnorm(g, new):
    return in_float(*g.rmsnorm("training", new.data(), new.parameter()))


@launches(2)
def layernorm_backward(g, new):
    return in_float(*g.layernorm_backward(new.data(), new.data(), new.parameter(), new.statistic(), new.statistic()))


@launches(2)
def rmsnorm_backward(g, new):
    return in_float(*g.rmsnorm_backward(new.data(), new.data(), new.parameter(), new.statistic()))


@launches(1)
def residual_norm_cast(g, new):
    residual = g.add(new.data(), new.data())
    y, _ = g.rmsnorm("inference", residual, new.parameter())
    return residual, g.gelu(y).set_data_type(data_type.HALF)


@launches(2)
def norm_backward_with_a_residual(g, new):
    x, scale, dy = new.data(), new.parameter(), g.add(new.data(), new.data())
    _, mean, inverse = g.layernorm("training", x, scale, 0)
    dx, *sums = g.layernorm_backward(dy, x, scale, mean, inverse)
    return in_float(dx := g.add(dx, new.data()), *sums, new.along_column(dx, "max"))


@launches(1)
def masked_softmax(g, new):
    x = g.tanh(g.add(new.data(), new.parameter()))
    is_seen = g.cmp_le(g.gen_index(x, len(new.dims) - 1), g.gen_index(x, len(new.dims) - 2))
    yield g.softmax(g.binary_select(g.mul(x, 30), float("-inf"), is_seen))


@launches(1)
def softmax_written_out(g, new):
    x = new.data()
    weights = g.exp(g.sub(x, new.along_row(x, "max")))
    yield g.div(weights, new.along_row(weights, "add"))


@launches(1)
def layernorm_written_out(g, new):
    centred = g.sub(x := new.data(), new.along_row(x, "avg"))
    inverse = g.rsqrt(g.add(new.along_row(g.mul(centred, centred), "avg"), 1e-5))
    yield g.add(g.mul(g.mul(centred, inverse), new.parameter()), new.parameter())


@launches(1)
def cross_entropy(g, new):
    yield g.neg(new.along_row(g.mul(g.log_softmax(new.data()), g.abs(new.data())), "add")).set_data_type(FLOAT)


@launches(1)
def rescaled_to_a_range(g, new):
    x = new.data()
    least, most = new.along_row(x, "min"), new.along_row(x, "max")
    return g.div(g.sub(x, least), g.add(g.sub(most, least), 1)), most
