"""Training batchnorm and a ReLU: one pass for the statistics, and one for the result."""

from _sample import Sample

import dnnjit

sample = Sample(__doc__)
x, scale, bias = sample.image(16, 16, 16, 16), sample.per_channel(16), sample.per_channel(16)
mean, variance = sample.per_channel(16), sample.per_channel(16, is_positive=True)

g = dnnjit.Graph(io_data_type=sample.dtype, compute_data_type=dnnjit.data_type.FLOAT, handle=sample.handle)
X, SCALE, BIAS, MEAN, VARIANCE = map(g.tensor_like, (x, scale, bias, mean, variance))
Y, *statistics = g.batchnorm(X, SCALE, BIAS, MEAN, VARIANCE, epsilon=1e-5, momentum=0.1)
g.relu(Y).set_name("y").set_output(True)
for statistic in statistics:
    statistic.set_data_type(dnnjit.data_type.FLOAT).set_output(True)

sample.run(g, {X: x, SCALE: scale, BIAS: bias, MEAN: mean, VARIANCE: variance})
