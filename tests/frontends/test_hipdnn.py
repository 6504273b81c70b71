"""Scripts in the style of hipDNN's, run through dnnjit.hipdnn."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import dnnjit
import dnnjit.hipdnn as hipdnn
from dnnjit import operations
from tests.frontends.test_jit import convolved, small

FLOAT = hipdnn.DataType.FLOAT
IMAGE, CHANNEL = [2, 4, 6, 6], [1, 4, 1, 1]


def new_graph():
    return hipdnn.Graph().set_io_data_type(FLOAT).set_intermediate_data_type(FLOAT).set_compute_data_type(FLOAT)


def create(dims):
    return hipdnn.Tensor.create(dims, FLOAT)


def convolution():
    graph, x, w = new_graph(), create(IMAGE), create([8, 4, 3, 3])
    y = graph.conv_fprop(x, w, hipdnn.ConvFpropAttributes().set_padding([1, 1]).set_stride([1, 1]).set_name("conv"))
    x.set_name("x").set_uid(1)  # a tensor may change after its use
    return graph, x, w.set_name("w"), y


def run(graph, handle, inputs, output, dims):
    buffers = {}
    for uid, array in (inputs | {output: np.full(dims, np.nan, np.float32)}).items():
        buffers[uid] = hipdnn.DeviceBuffer(array.nbytes)
        buffers[uid].copy_from_host(array.tobytes())
    workspace = hipdnn.DeviceBuffer(graph.get_workspace_size())
    outcome = graph.execute(handle, {uid: buffer.ptr() for uid, buffer in buffers.items()}, workspace.ptr())
    assert outcome.is_good(), outcome.get_message()
    return np.frombuffer(buffers[output].copy_to_host(), np.float32).reshape(dims)


@pytest.mark.devices("cpu", "sim:gfx942")
def test_a_fused_convolution_through_every_step(device, monkeypatch):
    monkeypatch.setenv("DNNJIT_DEVICE", device)
    (graph, _, w, y), handle = convolution(), hipdnn.create_handle()
    clipped = hipdnn.PointwiseAttributes().set_mode(hipdnn.PointwiseMode.RELU_FWD).set_relu_upper_clip(9)
    y = graph.pointwise(graph.mul(y, hipdnn.Tensor().set_value(2.0)), clipped).set_output(True)
    steps = graph.validate(), graph.build_operation_graph(handle), graph.create_execution_plans()
    assert all(step.is_good() for step in (*steps, graph.check_support(), graph.build_plans()))
    assert y.get_dim() == [2, 8, 6, 6] and y.get_data_type() is FLOAT
    data = {1: small(*IMAGE), w.get_uid(): small(8, 4, 3, 3)}
    expected = (2 * convolved(*data.values())).clip(0, 9)
    assert_array_equal(run(graph, handle, data, y.get_uid(), y.get_dim()), expected)


def both_ways(attributes_form, keyword_form, *shapes):
    """The graph hash covers every operand's place and every setting."""
    theirs, ours = new_graph(), dnnjit.Graph("", FLOAT, FLOAT, FLOAT)
    for graph, form, make in ((theirs, attributes_form, create), (ours, keyword_form, ours.tensor)):
        results = form(graph, *map(make, shapes))
        results = results if isinstance(results, list | tuple) else [results]
        assert graph is ours or [] + results == results + [] == list(results)  # noqa: RUF005 (programs do so)
        outputs = [x and x.set_output(True) for x in results]
    assert outputs and theirs.validate().is_good(), theirs.validate()
    assert theirs.key() == ours.key()


TRAINING, INFERENCE = hipdnn.NormFwdPhase.TRAINING, hipdnn.NormFwdPhase.INFERENCE
ROW, STATISTIC = [1, 4, 6, 6], [2, 1, 1, 1]
AVERAGE = hipdnn.ResampleMode.AVGPOOL_EXCLUDE_PADDING
OPERATIONS = {
    "dgrad": (
        lambda g, dy, w: g.conv_dgrad(dy, w, hipdnn.ConvDgradAttributes().set_pre_padding([1, 0]).set_dilation([2, 1])),
        lambda g, dy, w: g.conv_dgrad(dy, w, pre_padding=[1, 0], dilation=[2, 1]),
        *(IMAGE, [4, 2, 3, 3]),
    ),
    "wgrad": (
        lambda g, dy, x: g.conv_wgrad(dy, x, hipdnn.ConvWgradAttributes().set_convolution_mode("convolution")),
        lambda g, dy, x: g.conv_wgrad(x, dy, convolution_mode="convolution"),
        *([2, 3, 4, 4], IMAGE),
    ),
    "matmul": (lambda g, a, b: g.matmul(a, b, hipdnn.MatmulAttributes()), dnnjit.Graph.matmul, [2, 3], [3, 4]),
    "batchnorm": (
        lambda g, x, s, b, e: g.batchnorm(x, s, b, hipdnn.BatchnormAttributes().set_epsilon(e)),
        lambda g, x, s, b, e: g.batchnorm(x, s, b, epsilon=e),
        *(IMAGE, CHANNEL, [1], [1, 1]),
    ),
    "running statistics": (
        lambda g, x, s, b, *run: g.batchnorm(x, s, b, hipdnn.BatchnormAttributes().set_previous_running_stats(*run)),
        lambda g, x, s, b, m, v, momentum: g.batchnorm(x, s, b, m, v, momentum=momentum),
        *(IMAGE, CHANNEL, CHANNEL, CHANNEL, CHANNEL[1:], [1]),
    ),
    "inference": (
        lambda g, *t: g.batchnorm_inference(*t, hipdnn.BatchnormInferenceAttributes()),
        dnnjit.Graph.batchnorm_inference,
        *(IMAGE, CHANNEL, CHANNEL, [1], CHANNEL),
    ),
    "inference from variance": (
        lambda g, *t: g.batchnorm_inference_variance_ext(*t, hipdnn.BatchnormInferenceAttributesVarianceExt()),
        dnnjit.Graph.batchnorm_inference_variance_ext,
        *(IMAGE, CHANNEL, CHANNEL, CHANNEL, CHANNEL, [1]),
    ),
    "batchnorm backward": (
        lambda g, *t: g.batchnorm_backward(
            *t[:3], hipdnn.BatchnormBackwardAttributes().set_saved_mean_and_inv_variance(*t[3:])
        ),
        dnnjit.Graph.batchnorm_backward,
        *(IMAGE, IMAGE, CHANNEL, CHANNEL, CHANNEL[1:]),
    ),
    "layernorm": (
        lambda g, *t: g.layernorm(*t, hipdnn.LayernormAttributes().set_forward_phase(INFERENCE)),
        lambda g, *t: g.layernorm(INFERENCE, *t),
        *(IMAGE, ROW, [1]),
    ),
    "layernorm backward": (
        lambda g, *t: g.layernorm_backward(
            *t[:3], hipdnn.LayernormBackwardAttributes().set_mean(t[3]).set_inv_variance(t[4])
        ),
        dnnjit.Graph.layernorm_backward,
        *(IMAGE, IMAGE, ROW, STATISTIC, STATISTIC),
    ),
    "rmsnorm": (
        lambda g, x, s, b: g.rmsnorm(x, s, hipdnn.RMSNormAttributes().set_forward_phase(TRAINING).set_bias(b)),
        lambda g, *t: g.rmsnorm(TRAINING, *t),
        *(IMAGE, ROW, ROW),
    ),
    "rmsnorm backward": (
        lambda g, *t: g.rmsnorm_backward(*t, hipdnn.RMSNormBackwardAttributes()),
        dnnjit.Graph.rmsnorm_backward,
        *(IMAGE, IMAGE, ROW, STATISTIC),
    ),
    "reduction": (
        lambda g, x: g.reduction(x, create(CHANNEL), hipdnn.ReductionAttributes().set_mode(hipdnn.ReductionMode.AMAX)),
        lambda g, x: g.reduction(x, "amax").set_dim(CHANNEL),
        IMAGE,
    ),
    "ports that the call replaces": (
        lambda g, a, b: g.matmul(a, b, hipdnn.MatmulAttributes().set_a(b).set_b(a).set_c(a)),
        *(dnnjit.Graph.matmul, [2, 3], [3, 4]),
    ),
    "an operand in the attributes": (
        lambda g, a, b: g.pointwise(a, hipdnn.PointwiseAttributes().set_mode("sub").set_input_0(b).set_input_1(b)),
        *(dnnjit.Graph.sub, IMAGE, CHANNEL),
    ),
    "an average has no index": (
        lambda g, x: g.resample(x, pooling(None).set_resample_mode(AVERAGE).set_generate_index(True)),
        lambda g, x: g.resample(x, AVERAGE, 3, 2, 1),
        IMAGE,
    ),
    "an average's gradient": (
        lambda g, dy: g.resample_bwd(dy, pooling(None, hipdnn.ResampleBwdAttributes).set_resample_mode(AVERAGE)),
        lambda g, dy: g.resample_bwd(dy, AVERAGE, 3, 2, 1).set_dim([2, 4, 11, 11]),
        IMAGE,
    ),
    "genstats": (lambda g, x: g.genstats(x), dnnjit.Graph.genstats, IMAGE),
    "pooling": (
        lambda g, x: g.resample_fwd(x, pooling(hipdnn.PaddingMode.NEG_INF_PAD)),
        lambda g, x: g.resample(x, "maxpool", 3, 2, 1),
        IMAGE,
    ),
}


def pooling(fill, kind=hipdnn.ResampleFwdAttributes):
    attributes = kind().set_resample_mode(hipdnn.ResampleMode.MAXPOOL).set_padding_mode(fill)
    return attributes.set_window([3, 3]).set_stride([2, 2]).set_padding([1, 1])


@pytest.mark.parametrize("case", OPERATIONS.values(), ids=OPERATIONS)
def test_attributes_build_the_graph_that_keywords_build(case):
    both_ways(*case)


@pytest.mark.parametrize(
    ("operation", "code", "message"),
    [
        (
            lambda g, x: g.pointwise(x, hipdnn.PointwiseAttributes().set_name("p")),
            "ATTRIBUTE_NOT_SET",
            "p have no mode",
        ),
        (lambda g, x: g.add(x, hipdnn.Tensor().set_name("t")), "ATTRIBUTE_NOT_SET", "'t' has no dimensions"),
        (lambda g, x: g.add(x, create([5])), "INVALID_VALUE", "do not broadcast"),
        (lambda g, x: g.add(x.set_uid(3), create([6]).set_uid(3)), "INVALID_VALUE", "cannot have the uid 3"),
        (lambda g, x: g.resample_fwd(x, pooling(hipdnn.PaddingMode.EDGE_VAL_PAD)), "GRAPH_NOT_SUPPORTED", "EDGE"),
    ],
)
def test_steps_return_errors(operation, code, message):
    operation(graph := new_graph(), create(IMAGE)).set_output(True)
    for outcome in (graph.validate(), graph.build(hipdnn.create_handle())):
        assert outcome.is_bad() and outcome.get_code() is hipdnn.ErrorCode[code] and message in outcome.get_message()


@pytest.mark.parametrize("form", ["json", "binary"])
def test_a_saved_graph_runs(form):
    (graph, _, w, y), restored, handle = convolution(), hipdnn.Graph(), hipdnn.create_handle()
    y.set_output(True).set_name("y")
    load = getattr(restored, f"from_{form}")
    assert load("{").is_bad() and load(handle, getattr(graph, f"to_{form}")()).is_good()
    assert restored.to_json() == graph.to_json()
    data = {1: small(*IMAGE), w.get_uid(): small(8, 4, 3, 3)}
    result = run(restored, handle, data, restored.find_tensor("y").get_uid(), y.get_dim())
    assert_array_equal(result, convolved(*data.values()))
    assert "lacks" in restored.execute(handle, {}).get_message()


def test_knobs():
    (graph, _, w, y), handle = convolution(), hipdnn.create_handle()
    y.set_output(True)
    assert graph.build_operation_graph(handle).is_good()
    engine = graph.get_ranked_engine_ids()[-1]
    assert {"global.benchmarking", "global.workspace_size_limit"} < {
        k.knob_id for k in graph.get_knobs_for_engine(engine)
    }
    for bad in (-1, "yes", 2):
        outcome = graph.create_execution_plan_ext(engine, [hipdnn.KnobSetting("global.benchmarking", bad)])
        assert outcome.is_bad() and "from 0 to 1" in outcome.get_message()
    assert graph.create_execution_plan_ext(99).is_bad()
    with pytest.warns(UserWarning, match="'other.knob' is unknown"):
        assert graph.create_execution_plan_ext(engine, [hipdnn.KnobSetting("other.knob", 1)]).is_good()
    assert graph.build_plans().is_good() and graph.get_execution_plan_count() == 1
    data = {1: small(*IMAGE), w.get_uid(): small(8, 4, 3, 3)}
    assert_array_equal(run(graph, handle, data, y.get_uid(), y.get_dim()), convolved(*data.values()))


def test_a_device_buffer_refuses_the_wrong_number_of_bytes():
    with pytest.raises(dnnjit.GraphError, match="8 bytes was given 4"):
        hipdnn.DeviceBuffer(8).copy_from_host(bytes(4))


ATTRIBUTES = {
    "conv_fprop": (hipdnn.ConvFpropAttributes, "pre_padding post_padding stride dilation convolution_mode"),
    "conv_dgrad": (hipdnn.ConvDgradAttributes, "pre_padding post_padding stride dilation convolution_mode"),
    "conv_wgrad": (hipdnn.ConvWgradAttributes, "pre_padding post_padding stride dilation convolution_mode"),
    "matmul": (hipdnn.MatmulAttributes, ""),
    "pointwise": (hipdnn.PointwiseAttributes, "input_0 input_1 input_2 output_0 mode axis relu_lower_clip swish_beta"),
    "reduction": (hipdnn.ReductionAttributes, "x y mode is_deterministic"),
    "batchnorm": (hipdnn.BatchnormAttributes, "peer_stats"),
    "batchnorm_inference": (hipdnn.BatchnormInferenceAttributes, ""),
    "batchnorm_inference_variance_ext": (hipdnn.BatchnormInferenceAttributesVarianceExt, ""),
    "batchnorm_backward": (hipdnn.BatchnormBackwardAttributes, "peer_stats"),
    "layernorm": (hipdnn.LayernormAttributes, "forward_phase normalized_dim_count"),
    "layernorm_backward": (hipdnn.LayernormBackwardAttributes, "epsilon normalized_dim_count"),
    "rmsnorm": (hipdnn.RMSNormAttributes, "forward_phase"),
    "rmsnorm_backward": (hipdnn.RMSNormBackwardAttributes, "compute_dbias"),
    "resample": (hipdnn.ResampleFwdAttributes, "window stride resample_mode padding_mode generate_index"),
    "resample_bwd": (hipdnn.ResampleBwdAttributes, "window stride pre_padding post_padding resample_mode padding_mode"),
}


@pytest.mark.parametrize("operation", ATTRIBUTES)
def test_every_json_port_and_parameter_has_its_own_accessors(operation):
    kind, keys = ATTRIBUTES[operation]
    if operation not in ("pointwise", "reduction"):  # whose accessors have other names
        entry = operations.OPERATIONS[operation]
        ports = (entry.json.key(port.name).removesuffix("_tensor_uid") for port in entry.inputs + entry.outputs)
        keys += " " + " ".join(ports).replace("dnnjit.epsilon", "")
    attributes, values = kind(), {key: object() for key in ("name", "compute_data_type", *keys.split())}
    assert all(getattr(attributes, f"set_{key}")(value) is attributes for key, value in values.items())
    assert {key: getattr(attributes, f"get_{key}")() for key in values} == values


def test_attributes_keep_their_own_lists():
    attributes, padding = hipdnn.ConvFpropAttributes(), [1, 2]
    assert attributes.get_stride() == [] and attributes.get_x() is None
    attributes.set_padding(padding).get_pre_padding().clear()
    padding.clear()
    assert attributes.get_pre_padding() == attributes.get_post_padding() == [1, 2]
    assert hipdnn.RMSNormBackwardAttributes().has_dbias(True).get_compute_dbias()


def executed(graph, inputs, *outputs):
    results = {y: np.full(y.get_dim(), 99, y.get_data_type().numpy) for y in outputs}
    outcome = graph.execute(hipdnn.create_handle(), inputs | results)
    assert outcome.is_good(), outcome.get_message()
    return results.values()


@pytest.mark.parametrize(
    ("fill", "index_type"),
    [("ZERO_PAD", "INT8"), pytest.param("NEG_INF_PAD", "NOT_SET", marks=pytest.mark.slow)],
)
def test_the_pooling_index_routes_the_gradient(fill, index_type):
    graph, x, dy, fill = new_graph(), create([2, 3, 6, 5]), create([2, 3, 3, 3]), hipdnn.PaddingMode[fill]
    y, index = graph.resample(x, pooling(fill).set_generate_index(True))
    dx = graph.resample_bwd(dy, pooling(fill, hipdnn.ResampleBwdAttributes), index).set_dim(x.get_dim())
    outputs = [each.set_output(True) for each in (y, index.set_data_type(hipdnn.DataType[index_type]), dx)]
    assert graph.validate().is_good()
    image, loss = small(2, 3, 6, 5, most=2) - 2, small(2, 3, 3, 3)
    maxima, places, gradient = executed(graph, {x: image, dy: loss}, *outputs)

    border = 0 if fill is hipdnn.PaddingMode.ZERO_PAD else -np.inf
    numbers, expected = np.pad(np.arange(30).reshape(6, 5), 1, constant_values=-1), np.zeros((2, 3, 31))
    for n, c, i, j in np.ndindex(loss.shape):
        window = np.s_[2 * i : 2 * i + 3, 2 * j : 2 * j + 3]
        values = np.pad(image[n, c], 1, constant_values=border)[window]
        assert (maxima[n, c, i, j], places[n, c, i, j]) == (values.max(), numbers[window].flat[values.argmax()])
        expected[n, c, places[n, c, i, j]] += loss[n, c, i, j]
    assert_array_equal(gradient.reshape(2, 3, 30), expected[..., :30])
    assert (places == -1).any() == (border == 0)


@pytest.mark.parametrize("dims", [[1, 4], [1, 4, 1], [1, 4, 1, 1, 1]])
def test_batchnorm_parameters_of_another_rank_run_along_the_channels(dims):
    graph, x, parameters = new_graph(), create([4, 4, 4, 4]), [create(dims) for _ in range(4)]
    y = graph.batchnorm_inference(x, *parameters, hipdnn.BatchnormInferenceAttributes()).set_output(True)
    assert graph.validate().is_good() and parameters[0].get_dim() == dims
    image, values = small(4, 4, 4, 4), [small(*dims) for _ in parameters]
    mean, inverse, scale, bias = (value.reshape(4, 1, 1) for value in values)
    (result,) = executed(graph, {x: image, **dict(zip(parameters, values))}, y)
    assert_allclose(result, (image - mean) * inverse * scale + bias)
    outcome = graph.execute(hipdnn.create_handle(), {x: image.T, **dict(zip(parameters, values)), y: result})
    assert outcome.get_code() is hipdnn.ErrorCode.INVALID_VALUE and "has the strides" in outcome.get_message()


@pytest.mark.parametrize(
    ("dims", "add"),
    [
        ([1, 4], lambda g, x, p: g.batchnorm(x, p(), p(), p(), p(), momentum=0.1)),
        ([1, 4], lambda g, x, p: g.batchnorm_backward(x, x, p(), p(), p())),
        ([6, 6], lambda g, x, p: g.layernorm("training", x, p(), p())),
        ([6], lambda g, x, p: g.rmsnorm("training", x, p(), p())),
    ],
)
def test_every_normalisation_takes_parameters_of_lower_rank(dims, add):
    keys = []
    for given in (dims, CHANNEL if dims == [1, 4] else [1] * (4 - len(dims)) + dims):
        for result in add(graph := new_graph(), create(IMAGE), lambda given=given: create(given)):
            result.set_output(True)
        keys.append(graph.key())
    assert keys[0] == keys[1]


def test_a_bare_channel_count_is_refused():
    graph, x = new_graph(), create([4, 4, 4, 4])
    graph.batchnorm_backward(x, x, create([4]), hipdnn.BatchnormBackwardAttributes())[0].set_output(True)
    assert graph.validate().get_code() is hipdnn.ErrorCode.INVALID_VALUE


@pytest.mark.parametrize("make", [hipdnn.Handle, hipdnn.create_handle])
def test_a_handle_has_a_stream_until_it_is_destroyed(make):
    handle = make(5)
    assert (make().get_stream(), handle.get_stream()) == (0, 5) and int(handle)
    handle.set_stream(7)
    assert hipdnn.get_stream(handle) == 7
    hipdnn.destroy_handle(handle)
    for use in (handle.get_stream, lambda: handle.set_stream(0)):
        with pytest.raises(RuntimeError, match="destroyed"):
            use()
    assert hipdnn.create_handle("cpu").device is hipdnn.create_handle(device="cpu").device


@pytest.mark.parametrize(
    ("tensor", "code"),
    [
        (create([2, 3]), "OK"),
        (hipdnn.Tensor().set_value(2.5), "OK"),
        (hipdnn.Tensor().set_dim([2]).set_stride([1]), "ATTRIBUTE_NOT_SET"),
        (hipdnn.Tensor().set_data_type(FLOAT), "ATTRIBUTE_NOT_SET"),
        (create([1]).set_value(1.0).set_is_virtual(True), "INVALID_VALUE"),
        (create([1]).set_as_runtime_parameter().set_is_virtual(True), "INVALID_VALUE"),
        (create([1]).set_value(1.0).clear_value().set_is_virtual(True), "OK"),
        (create([2, 3]).set_stride([1]), "INVALID_VALUE"),
        (create([2, 0]), "INVALID_VALUE"),
        (create([2]).set_alignment(0), "INVALID_VALUE"),
    ],
)
def test_a_tensor_validates_itself(tensor, code):
    assert tensor.validate().get_code() is hipdnn.ErrorCode[code]
