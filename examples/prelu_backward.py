"""Both of PReLU's gradients in one pass over x and dy, with one weight and with one for each channel."""

from _sample import Sample

import dnnjit

sample = Sample(__doc__)
x, dy = sample.image(16, 4, 1, 1, 8723), sample.image(16, 4, 1, 1, 8723)

for weight in (sample.image(1), sample.image(4)):
    g = dnnjit.Graph(io_data_type=sample.dtype, compute_data_type=dnnjit.data_type.FLOAT, handle=sample.handle)
    DY, X, WEIGHT = map(g.tensor_like, (dy, x, weight))
    DX, DWEIGHT = g.prelu_backward(DY, X, WEIGHT)
    DX.set_name("dx").set_output(True)
    DWEIGHT.set_name("dweight").set_output(True)

    sample.run(g, {DY: dy, X: x, WEIGHT: weight})
