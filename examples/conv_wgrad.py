"""The gradient of a convolution's filter."""

from _sample import Sample

import dnnjit

sample = Sample(__doc__)
x, dy = sample.image(16, 16, 16, 16), sample.image(16, 16, 16, 16)

g = dnnjit.Graph(io_data_type=sample.dtype, compute_data_type=dnnjit.data_type.FLOAT, handle=sample.handle)
X, DY = g.tensor_like(x), g.tensor_like(dy)
g.conv_wgrad(X, DY, padding=1).set_dim([16, 16, 3, 3]).set_name("dw").set_output(True)

sample.run(g, {X: x, DY: dy})
