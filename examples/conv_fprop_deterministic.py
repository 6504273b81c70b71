"""Two runs of a plan give the same bits. No option is needed, because no kernel adds atomically."""

from _sample import Sample

import dnnjit

sample = Sample(__doc__)
x, w = sample.image(16, 16, 16, 16), sample.weights(16, 16, 3, 3)

g = dnnjit.Graph(io_data_type=sample.dtype, compute_data_type=dnnjit.data_type.FLOAT, handle=sample.handle)
X, W = g.tensor_like(x), g.tensor_like(w)
g.conv_fprop(X, W, padding=1).set_name("y").set_output(True)

first, second = (sample.run(g, {X: x, W: w}) for _ in range(2))
for name in first:
    assert first[name].tobytes() == second[name].tobytes()
    print(f"{name} has the same bits in both runs")
