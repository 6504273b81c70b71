"""Buffers, staging and streams, on a device whose memory is not the host's and whose work is deferred."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import dnnjit
from dnnjit import Buffer, data_type
from dnnjit.runtime import arrays
from dnnjit.runtime.handle import Handle
from tests.runtime.helpers import (
    DIMS,
    Remote,
    add_relu,
    integers,
    nans,
    run_two_products,
    two_products,
    two_products_of,
)


@pytest.fixture
def remote():
    return Handle(Remote())


def filled(array, handle):
    buffer = Buffer.like(array, handle)
    buffer.host()[...] = array
    buffer.mark_host_modified()
    return buffer


def calls_in(handle, work):
    handle.device.calls.clear()
    work()
    return list(handle.device.calls)


def test_a_buffer_in_a_graph(device):
    g = add_relu(device)
    a, b, y = (Buffer.like(g.find_tensor(name)) for name in "aby")
    assert not y.host().any() and g.tensor_like(y).get_dim() == list(DIMS)
    for seed in range(2):
        a.host()[...] = integers(*DIMS, seed=seed)
        a.mark_host_modified()
        g.execute({"a": a, "b": b, "y": y})
        assert_array_equal(y.host(), np.maximum(integers(*DIMS, seed=seed), 0))


def test_a_buffer_moves_only_when_the_other_side_has_changed(remote):
    buffer = Buffer([3, 2], data_type.FLOAT, stride=[4, 1], handle=remote)
    buffer.host()[...] = 1
    on_device = arrays.view(buffer.device(), data_type.FLOAT, [3, 2], [4, 1])
    assert (on_device == 1).all() and buffer.host().strides == (16, 4)
    assert calls_in(remote, lambda: (buffer.device(), buffer.host())) == []
    on_device[...] = 2
    buffer.mark_device_modified()
    assert (buffer.host() == 2).all()
    buffer.host()[...] = 3
    buffer.mark_host_modified()
    assert buffer.device() == on_device.ctypes.data and (on_device == 3).all()


def test_a_view_outlives_its_buffer():
    view = filled(integers(100_000), dnnjit.create_handle("cpu")).host()
    assert_array_equal(view, integers(100_000))


@pytest.mark.parametrize(
    "arguments",
    [{"dim": [-1]}, {"dim": 3}, {"stride": [1, 1]}, {"stride": [-1]}, {"data_type": None}, {"dim": [2**60]}],
)
def test_a_bad_buffer_is_refused(arguments):
    with pytest.raises(dnnjit.GraphError, match="Buffer"):
        Buffer(**{"dim": [3], "data_type": data_type.FLOAT} | arguments)


def test_a_gpus_buffer_is_refused_on_the_cpu(remote):
    with pytest.raises(dnnjit.GraphError, match="Buffer of hip:0"):
        add_relu().execute(dict.fromkeys("aby", filled(integers(*DIMS), remote)))


def test_host_arrays_are_copied_in_and_written_on_return(remote):
    g = two_products(remote)
    run_two_products(g)
    assert "allocate" not in [call[0] for call in calls_in(remote, lambda: run_two_products(g, seed=3))]


def test_the_gaps_of_a_host_output_keep_their_contents(remote):
    a, y = integers(3, 4), np.full((3, 6), 7, "f4")
    add_relu(remote, (3, 4), [6, 1]).execute({"a": a, "b": a, "y": y[:, :4]})
    assert_array_equal(y, np.hstack([np.maximum(2 * a, 0), np.full((3, 2), 7)]))


def test_a_misaligned_device_pointer_is_staged_without_waiting(remote):
    a, y = filled(integers(13), remote), filled(np.full(19, 7, "f4"), remote)
    pack = {"a": a.device() + 4, "b": a.device() + 4, "y": y.device() + 4}
    g = add_relu(remote, (3, 4), [6, 1])
    assert "synchronize" not in [call[0] for call in calls_in(remote, lambda: g.execute(pack))]
    y.mark_device_modified()
    expected = np.hstack([np.maximum(2 * integers(13)[1:].reshape(3, 4), 0), np.full((3, 2), 7)])
    assert_array_equal(y.host()[1:].reshape(3, 6), expected)


def test_execute_only_launches_on_the_handles_stream(remote):
    g, x, w = two_products(remote), integers(6, 16), integers(16, 16)
    pack = {"x": filled(x, remote), "w": filled(w, remote), "y": filled(nans(6, 16), remote)}
    workspace = Buffer([g.get_workspace_size()], data_type.UINT8, handle=remote)
    for buffer in (*pack.values(), workspace):
        buffer.device()
    g.build()
    dnnjit.set_stream(other := Handle(remote.device), 5)
    assert calls_in(remote, lambda: g.execute(pack, workspace, other)) == [("launch", 5, len(g.kernels))]
    assert_array_equal(pack["y"].host(), two_products_of(x, w))


def test_each_stream_has_a_workspace_that_its_plans_share(remote):
    graphs, w = [two_products(remote), two_products(remote)], integers(16, 16)
    pack = {"x": filled(w[:6], remote).device(), "w": filled(w, remote).device(), "y": filled(w[:6], remote).device()}
    allocations = []
    for stream, g in [(1, graphs[0]), (1, graphs[0]), (1, graphs[1]), (2, graphs[0])]:
        dnnjit.set_stream(remote, stream)
        allocations.append(len(calls_in(remote, lambda g=g: g.execute(pack))) - 1)
    assert allocations == [1, 0, 0, 1]


def test_bind_does_the_work_on_weights_once(remote):
    g, x, w = two_products(remote), integers(6, 16), integers(16, 16)
    run, pack = g.bind({"w": w}), {"x": filled(x, remote), "y": filled(nans(6, 16), remote)}
    run(pack)
    products = [kernel for kernel in g.kernels if kernel.purpose != "prepare" and "matmul" in "".join(kernel.nodes)]
    assert calls_in(remote, lambda: run(pack)) == [("launch", 0, len(products))] and len(products) < len(g.kernels)
    assert_array_equal(pack["y"].host(), two_products_of(x, w))


def test_graphs_of_one_family_share_the_work_on_the_same_weights(remote):
    w, other = integers(16, 16), integers(16, 16, seed=1)
    two_products(remote, is_dynamic_shape_enabled=True)._bind_sharing({"w": w}, shared := {})
    for weights, is_shared in ((w, True), (other, False)):
        g = two_products(remote, rows=9, is_dynamic_shape_enabled=True)
        remote.device.calls.clear()
        run = g._bind_sharing({"w": weights}, shared)
        assert ("launch" not in [call[0] for call in remote.device.calls]) == is_shared
        run({"x": (x := integers(9, 16)), "y": (y := nans(9, 16))})
        assert_array_equal(y, two_products_of(x, weights))
