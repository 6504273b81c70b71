"""The parts of a transformer that take one launch, each as a function that fills a graph."""

from tests.support import output


def weights(g, depth, width, is_linear=True):
    return g.tensor([depth, width], [1, depth] if is_linear else [width, 1])


def projections(g, rows=19, depth=72, widths=(96, 40, 40), is_linear=True):
    x, activations = g.tensor([rows, depth]), (g.identity, g.identity, g.relu)
    for width, activation in zip(widths, activations):
        output(activation(g.add(g.matmul(x, weights(g, depth, width, is_linear)), g.tensor([1, width]))))


def gated(g, rows=19, depth=72, width=88, is_linear=True, keeps_gate=False):
    x = g.tensor([rows, depth])
    gate = g.matmul(x, weights(g, depth, width, is_linear)).set_output(keeps_gate)
    output(g.mul(g.relu(gate), g.add(g.matmul(x, weights(g, depth, width, is_linear)), g.tensor([1, width]))))


def halves(g, x, parts):
    return [g.slice(x, [*[slice(None)] * (len(x.get_dim()) - 1), part]) for part in parts]


def gated_halves(g, rows=19, depth=72, width=72, is_linear=True):
    both = g.add(g.matmul(g.tensor([rows, depth]), weights(g, depth, 2 * width, is_linear)), g.tensor([1, 2 * width]))
    gate, up = halves(g, both, [slice(width), slice(width, None)])
    output(g.mul(g.relu(gate), up))


def rotary(g, rows=19, depth=72, heads=3, size=32, is_linear=True, is_interleaved=False, cached=0):
    x = g.matmul(g.tensor([rows, depth]), weights(g, depth, heads * size, is_linear))
    x = g.transpose(g.reshape(g.add(x, g.tensor([1, heads * size]))).set_dim([rows, heads, size]), [1, 0, 2])
    if is_interleaved:
        pairs = halves(g, x, [slice(0, None, 2), slice(1, None, 2)])
        even, odd = (g.reshape(each).set_dim([heads, rows, size // 2, 1]) for each in pairs)
        turned = g.reshape(g.concatenate([g.neg(odd), even], 3)).set_dim([heads, rows, size])
    else:
        low, high = halves(g, x, [slice(size // 2), slice(size // 2, None)])
        turned = g.concatenate([g.neg(high), low], 2)
    y = g.add(g.mul(x, g.tensor([1, rows, size])), g.mul(turned, g.tensor([1, rows, size])))
    if cached:
        y = g.concatenate([g.tensor([heads, cached, size]), y], 1)
    output(y.set_stride([(cached + rows) * size, size, 1]))


def updates(g, shapes=([30, 70], [9], [1027], [4, 8, 8], [9])):
    """Gives each tensor with its next value."""
    pairs, rate = [], g.tensor([1])
    for dims in shapes:
        value, momentum = g.tensor(dims), g.tensor(dims)
        step = output(g.add(g.mul(momentum, 0.5), g.tensor(dims)))
        pairs += (momentum, step), (value, output(g.sub(value, g.mul(step, rate))))
    return pairs
