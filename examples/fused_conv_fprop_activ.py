"""A convolution and a clipped ReLU, in one kernel."""

from _sample import Sample

import dnnjit

sample = Sample(__doc__)
x, w = sample.image(16, 16, 16, 16), sample.weights(16, 16, 3, 3)

g = dnnjit.Graph(io_data_type=sample.dtype, compute_data_type=dnnjit.data_type.FLOAT, handle=sample.handle)
X, W = g.tensor_like(x), g.tensor_like(w)
g.relu(g.conv_fprop(X, W, padding=1), lower_clip=0.2, upper_clip=0.7).set_name("y").set_output(True)

sample.run(g, {X: x, W: w})
