"""The gradients of batchnorm and ReLU. The ReLU's input is recomputed, and never reaches memory."""

from _sample import Sample

import dnnjit

sample = Sample(__doc__)
x, dy = sample.image(1, 3, 14, 14), sample.image(1, 3, 14, 14)
mean, scale, bias = (sample.per_channel(3) for _ in range(3))
inv_variance = sample.per_channel(3, is_positive=True)

g = dnnjit.Graph(io_data_type=sample.dtype, compute_data_type=dnnjit.data_type.FLOAT, handle=sample.handle)
DY, X, MEAN, INV_VARIANCE, SCALE, BIAS = map(g.tensor_like, (dy, x, mean, inv_variance, scale, bias))
Y = g.batchnorm_inference(X, MEAN, INV_VARIANCE, SCALE, BIAS)
DX, DSCALE, DBIAS = g.batchnorm_backward(g.relu_backward(DY, Y), X, SCALE, MEAN, INV_VARIANCE)
DX.set_name("dx").set_output(True)
DSCALE.set_name("dscale").set_data_type(dnnjit.data_type.FLOAT).set_output(True)
DBIAS.set_name("dbias").set_data_type(dnnjit.data_type.FLOAT).set_output(True)

sample.run(g, {DY: dy, X: x, MEAN: mean, INV_VARIANCE: inv_variance, SCALE: scale, BIAS: bias})
