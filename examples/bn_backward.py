"""Batchnorm's gradients, from the statistics that the forward pass saved."""

import numpy as np
from _sample import Sample

import dnnjit

sample = Sample(__doc__)
x, dy, scale = sample.image(16, 16, 16, 16), sample.image(16, 16, 16, 16), sample.per_channel(16)
mean = x.astype(np.float32).mean((0, 2, 3), keepdims=True)
inv_variance = 1 / np.sqrt(x.astype(np.float32).var((0, 2, 3), keepdims=True) + 1e-5)

g = dnnjit.Graph(io_data_type=sample.dtype, compute_data_type=dnnjit.data_type.FLOAT, handle=sample.handle)
DY, X, SCALE, MEAN, INV_VARIANCE = map(g.tensor_like, (dy, x, scale, mean, inv_variance))
DX, DSCALE, DBIAS = g.batchnorm_backward(DY, X, SCALE, MEAN, INV_VARIANCE)
DX.set_name("dx").set_output(True)
DSCALE.set_name("dscale").set_data_type(dnnjit.data_type.FLOAT).set_output(True)
DBIAS.set_name("dbias").set_data_type(dnnjit.data_type.FLOAT).set_output(True)

sample.run(g, {DY: dy, X: x, SCALE: scale, MEAN: mean, INV_VARIANCE: inv_variance})
