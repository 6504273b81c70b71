"""Whole networks as single graphs."""

from dnnjit._dtypes import DataType
from dnnjit.ir import layouts


class _Network:
    def __init__(self, g):
        self.g, self.parameters = g, []

    def input(self, dims, dtype=None):
        return self.g.tensor(dims, layouts.packed(dims, [0, 2, 3, 1]), dtype)

    def parameter(self, dims, dtype=None):
        self.parameters.append(self.input(dims, dtype))
        return self.parameters[-1]

    def per_channel(self, channels, count):
        return [self.parameter([1, channels, 1, 1], DataType.FLOAT) for _ in range(count)]


def resnet50(g, batch=1, side=224, width=64, depths=(3, 4, 6, 3)):
    """Inference, with its batchnorms as they were trained. Gives the parameters."""
    net = _Network(g)

    def layer(x, channels, filters, taps, stride=1):
        y = g.conv_fprop(x, net.parameter([filters, channels, taps, taps]), taps // 2, stride)
        return g.batchnorm_inference_variance_ext(y, *net.per_channel(filters, 4))

    x = g.relu(layer(net.input([batch, 3, side, side]), 3, width, 7, 2))
    x, channels = g.resample(x, "maxpool", 3, 2, 1), width
    for stage, depth in enumerate(depths):
        middle = width << stage
        for block in range(depth):
            stride = 2 if stage and not block else 1
            y = g.relu(layer(x, channels, middle, 1))
            y = layer(g.relu(layer(y, middle, middle, 3, stride)), middle, 4 * middle, 1)
            x = g.relu(g.add(y, x if block else layer(x, channels, 4 * middle, 1, stride)))
            channels = 4 * middle
    features = g.reshape(g.reduction(x, "avg").set_dim([batch, channels, 1, 1])).set_dim([batch, channels])
    weights, bias = g.tensor([channels, 1000]), g.tensor([1, 1000])
    g.bias(g.matmul(features, weights), bias).set_output(True)
    return [*net.parameters, weights, bias]


def resnet18_step(g, batch=2, side=224, width=64, depths=(2, 2, 2, 2)):
    """Forward and backward through the convolutional part, from a given loss to every parameter's gradient."""
    net = _Network(g)

    def layer(x, filters, taps, stride=1, is_first=False):
        """Convolution and batchnorm, with a function that carries a gradient back through them."""
        geometry = {"padding": taps // 2, "stride": stride}
        w = net.parameter([filters, x.get_dim()[1], taps, taps])
        scale, bias, *running = net.per_channel(filters, 4)
        z = g.conv_fprop(x, w, **geometry)
        y, mean, inverse, *running = g.batchnorm(z, scale, bias, *running, 1e-5, 0.1)

        def backward(dy):
            dz, *gradients = g.batchnorm_backward(dy, z, scale, mean, inverse)
            for result in (*running, *gradients, g.conv_wgrad(x, dz, **geometry).set_dim(w.get_dim())):
                result.set_output(True).set_data_type(DataType.FLOAT)
            return None if is_first else g.conv_dgrad(dz, w, **geometry).set_dim(x.get_dim())

        return y, backward

    def block(x, filters, stride):
        a, first = layer(x, filters, 3, stride)
        b, second = layer(g.relu(a), filters, 3)
        skip, shortcut = layer(x, filters, 1, stride) if stride > 1 else (x, lambda dy: dy)
        y = g.relu(g.add(b, skip))

        def backward(dy):
            dy = g.relu_backward(dy, y)
            return g.add(first(g.relu_backward(second(dy), a)), shortcut(dy))

        return y, backward

    a, stem = layer(net.input([batch, 3, side, side]), width, 7, 2, is_first=True)
    active, pooling = g.relu(a), ("maxpool", 3, 2, 1)
    x, tape = g.resample(active, *pooling), []
    for stage, depth in enumerate(depths):
        for at in range(depth):
            x, backward = block(x, width << stage, 2 if stage and not at else 1)
            tape.append(backward)
    dy = net.input(x.set_output(True).get_dim())
    for backward in reversed(tape):
        dy = backward(dy)
    stem(g.relu_backward(g.resample_backward(dy, active, *pooling), a))
    return net.parameters
