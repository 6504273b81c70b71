"""Inference batchnorm and a ReLU, in one kernel."""

from _sample import Sample

import dnnjit

sample = Sample(__doc__)
x = sample.image(16, 16, 16, 16)
mean, scale, bias = (sample.per_channel(16) for _ in range(3))
inv_variance = sample.per_channel(16, is_positive=True)

g = dnnjit.Graph(io_data_type=sample.dtype, compute_data_type=dnnjit.data_type.FLOAT, handle=sample.handle)
X, MEAN, INV_VARIANCE, SCALE, BIAS = map(g.tensor_like, (x, mean, inv_variance, scale, bias))
Y = g.batchnorm_inference(X, MEAN, INV_VARIANCE, SCALE, BIAS)
g.relu(Y).set_name("y").set_output(True)

sample.run(g, {X: x, MEAN: mean, INV_VARIANCE: inv_variance, SCALE: scale, BIAS: bias})
