"""Inference batchnorm from the variance, and a ReLU, in one kernel."""

from _sample import Sample

import dnnjit

sample = Sample(__doc__)
x = sample.image(16, 16, 16, 16)
mean, scale, bias = (sample.per_channel(16) for _ in range(3))
variance = sample.per_channel(16, is_positive=True)

g = dnnjit.Graph(io_data_type=sample.dtype, compute_data_type=dnnjit.data_type.FLOAT, handle=sample.handle)
X, MEAN, VARIANCE, SCALE, BIAS = map(g.tensor_like, (x, mean, variance, scale, bias))
Y = g.batchnorm_inference_variance_ext(X, MEAN, VARIANCE, SCALE, BIAS, epsilon=1e-5)
g.relu(Y).set_name("y").set_output(True)

sample.run(g, {X: x, MEAN: mean, VARIANCE: variance, SCALE: scale, BIAS: bias})
