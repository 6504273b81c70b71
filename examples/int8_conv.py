"""An int8 convolution with exact int32 results, in one kernel. It is channels last whatever the options say."""

import numpy as np
from _sample import Sample

import dnnjit

sample = Sample(__doc__)
rng = np.random.default_rng(0)
x = rng.integers(-128, 128, (1, 32, 32, 64), np.int8).transpose(0, 3, 1, 2)
w = rng.integers(-128, 128, (4, 3, 3, 64), np.int8).transpose(0, 3, 1, 2)

INT8, INT32 = dnnjit.data_type.INT8, dnnjit.data_type.INT32
g = dnnjit.Graph(io_data_type=INT8, intermediate_data_type=INT32, compute_data_type=INT32, handle=sample.handle)
X, W = g.tensor_like(x), g.tensor_like(w)
SUMS = g.conv_fprop(X, W, padding=1)
# A unary mode ignores its second input.
g.pointwise(SUMS, SUMS, mode=dnnjit.pointwise_mode.IDENTITY).set_name("y").set_data_type(INT32).set_output(True)

sample.run(g, {X: x, W: w})
