"""Save a graph as JSON, and as bytes that carry its plan. Load both, and find the tensors again by name."""

from _sample import Sample

import dnnjit

sample = Sample(__doc__)
x, w = sample.image(16, 16, 16, 16), sample.weights(16, 16, 3, 3)

g = dnnjit.Graph(io_data_type=sample.dtype, compute_data_type=dnnjit.data_type.FLOAT, handle=sample.handle)
g.conv_fprop(g.tensor_like(x, name="x"), g.tensor_like(w, name="w"), padding=1).set_name("y").set_output(True)
g.build()

from_json = dnnjit.Graph.from_json(g.to_json(), sample.handle)
from_bytes = dnnjit.Graph(handle=sample.handle)
from_bytes.deserialize(g.serialize())

for loaded in (from_json, from_bytes):
    assert loaded.key() == g.key()
    sample.run(loaded, {loaded.find_tensor("x"): x, loaded.find_tensor("w"): w})
