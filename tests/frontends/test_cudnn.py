"""Scripts in the style of cuDNN frontend's, run through dnnjit.cudnn."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import dnnjit
import dnnjit.cudnn as cudnn
from tests.frontends.test_jit import convolved, small

X, W = small(2, 4, 6, 6), small(8, 4, 3, 3)
GEOMETRY = {"padding": [1, 1], "stride": [1, 1], "dilation": [1, 1]}


def test_a_cached_graph_function_is_built_once():
    handle, made = cudnn.create_handle(), []

    @cudnn.jit(heur_modes=[cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
    @cudnn.graph_cache(key_fn=lambda x, w: (x.shape, w.shape), maxsize=1)
    def convolution(x, w):
        with cudnn.graph(handle, io_data_type=cudnn.data_type.FLOAT) as (g, _):
            tensors = g.tensor_like(x), g.tensor_like(w)
            made.append(g)
            return g, [*tensors, g.conv_fprop(image=tensors[0], weight=tensors[1], **GEOMETRY).set_output(True)]

    for x in (X, -X):
        graph, uids = convolution(x, W)
        y = np.full((2, 8, 6, 6), np.nan, np.float32)
        graph.execute(dict(zip(uids, (x, W, y))), np.empty(graph.get_workspace_size(), np.uint8), handle=handle)
        assert_array_equal(y, convolved(x, W))
    assert made == [graph]


def test_a_plan_is_chosen_by_cudnns_knob_names():
    assert cudnn.backend_version() >= 91200 and cudnn.backend_version_string() == "9.12.0"
    graph = cudnn.pygraph(io_data_type=cudnn.data_type.FLOAT)
    graph.conv_fprop(graph.tensor_like(X), graph.tensor_like(W), **GEOMETRY).set_output(True)
    (knob,) = (knob for knob in graph.get_knobs_for_engine(0) if knob.type == cudnn.knob_type.KERNEL_CFG)
    for value in range(knob.min_value, knob.max_value + 1, knob.stride):
        graph.create_execution_plan(0, {cudnn.knob_type.KERNEL_CFG: value})
    assert graph.get_execution_plan_count() == knob.max_value + 1
    with pytest.raises(cudnn.cudnnGraphNotSupportedError):
        graph.batchnorm(graph.tensor_like(X), 1, 0, peer_stats=[graph.tensor([1])])


def wrapped(**ports):
    with cudnn.Graph(handle="auto", **ports) as graph:
        y = graph.conv_fprop(image=X, weight=W, name="conv", compute_data_type=cudnn.data_type.FLOAT, **GEOMETRY)
        graph.relu(y.set_output(True)).set_output(True)
    return graph


@pytest.mark.parametrize("inputs", [["conv::weight", "conv::image"], [W, X]], ids=["ports", "arrays"])
def test_the_wrapper_takes_arrays_in_order(inputs):
    graph = wrapped(inputs=inputs, outputs=["relu.0::OUT_0", "conv::Y"])
    positive, y = graph(W, -X)
    assert_array_equal(y, convolved(-X, W))
    assert_array_equal(positive, np.maximum(y, 0))


def test_the_wrapper_adds_missing_outputs_to_a_dictionary():
    y = np.full((2, 8, 6, 6), np.nan, np.float32)
    named = wrapped()({"conv::image": X, "conv::weight": W, "conv::Y": y})
    assert_array_equal(y, convolved(X, W))
    assert_array_equal(named["relu.0::OUT_0"], np.maximum(y, 0))


def test_the_wrapper_explains_misuse():
    graph = wrapped()
    with pytest.raises(dnnjit.GraphError, match="no port 'conv::x'; it has conv::image, conv::weight"):
        graph.set_io_tuples(["conv::x"], [])
    with pytest.raises(dnnjit.GraphError, match="set_io_tuples, are 0, not 2"):
        graph(X, W)
    with pytest.raises(dnnjit.GraphError, match="once its `with` block has ended"), cudnn.Graph() as unfinished:
        unfinished(X)
