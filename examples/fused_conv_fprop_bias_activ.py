"""A convolution, a bias and a ReLU, in one kernel."""

from _sample import Sample

import dnnjit

sample = Sample(__doc__)
x, w, b = sample.image(16, 16, 16, 16), sample.weights(16, 16, 3, 3), sample.image(1, 16, 1, 1)

g = dnnjit.Graph(io_data_type=sample.dtype, compute_data_type=dnnjit.data_type.FLOAT, handle=sample.handle)
X, W, B = g.tensor_like(x), g.tensor_like(w), g.tensor_like(b)
g.relu(g.bias(g.conv_fprop(X, W, padding=1), B)).set_name("y").set_output(True)

sample.run(g, {X: x, W: w, B: b})
