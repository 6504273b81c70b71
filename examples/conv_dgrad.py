"""The gradient of a convolution's image."""

from _sample import Sample

import dnnjit

sample = Sample(__doc__)
dy, w = sample.image(16, 16, 16, 16), sample.weights(16, 16, 3, 3)

g = dnnjit.Graph(io_data_type=sample.dtype, compute_data_type=dnnjit.data_type.FLOAT, handle=sample.handle)
DY, W = g.tensor_like(dy), g.tensor_like(w)
# The result's dimensions say which of the images that give this loss is meant, and how many groups there are.
g.conv_dgrad(DY, W, padding=1).set_dim([16, 16, 16, 16]).set_name("dx").set_output(True)

sample.run(g, {DY: dy, W: w})
