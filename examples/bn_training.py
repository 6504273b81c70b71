"""Training batchnorm, without running statistics and then with them."""

from _sample import Sample

import dnnjit

sample = Sample(__doc__)
x, scale, bias = sample.image(16, 16, 16, 16), sample.per_channel(16), sample.per_channel(16)
running = [sample.per_channel(16), sample.per_channel(16, is_positive=True)]

for arrays in ([x, scale, bias], [x, scale, bias, *running]):
    g = dnnjit.Graph(io_data_type=sample.dtype, compute_data_type=dnnjit.data_type.FLOAT, handle=sample.handle)
    inputs = [g.tensor_like(array) for array in arrays]
    Y, *statistics = g.batchnorm(*inputs, epsilon=1e-5, momentum=0.1)
    Y.set_name("y").set_output(True)
    # The mean and the inverse deviation, then the next running mean and variance if there are any.
    for statistic in filter(None, statistics):
        statistic.set_data_type(dnnjit.data_type.FLOAT).set_output(True)

    sample.run(g, dict(zip(inputs, arrays)))
