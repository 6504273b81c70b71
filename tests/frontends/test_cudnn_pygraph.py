"""Where dnnjit.cudnn.pygraph follows cuDNN rather than dnnjit.Graph."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided
from numpy.testing import assert_allclose, assert_array_equal

import dnnjit
import dnnjit.cudnn as cudnn
from dnnjit.ir.layouts import packed
from tests.frontends.test_jit import convolved, small

FLOAT, HALF, DOUBLE = cudnn.data_type.FLOAT, cudnn.data_type.HALF, cudnn.data_type.DOUBLE
TRAINING, FLIP = cudnn.norm_forward_phase.TRAINING, cudnn.convolution_mode.CONVOLUTION
DIMS, FIRST, LAST, GAPS = [2, 4, 3, 5], [60, 15, 5, 1], [60, 1, 20, 4], [200, 40, 10, 1]
CHANNEL, ROW, ONE, TWO = [1, 4, 1, 1], [1, 4, 3, 5], [1, 1], [2, 2]


def run_by_address(graph, arrays, y):
    """Gives all of the output's memory."""
    memory = np.full(1 + sum((n - 1) * step for n, step in zip(y.get_dim(), y.get_stride())), np.nan, np.float32)
    graph.execute({x.get_uid(): array.ctypes.data for x, array in (arrays | {y: memory}).items()}, 0)
    return memory


def test_a_pointwise_output_lies_as_its_input_does():
    whole, graph = small(3, 8), cudnn.pygraph()
    x = graph.tensor_like(whole[:, :4])
    memory = run_by_address(graph, {x: whole}, graph.neg(x).set_output(True))
    assert_array_equal(memory, np.where(np.arange(8) < 4, -whole, np.nan).ravel()[:20])


def statistic(g):
    return g.tensor([2, 1, 1, 1])


RESULTS = {
    "pointwise": (lambda g, x: g.add(g.tensor(CHANNEL), g.relu(x)), GAPS),
    "pointwise of a repeated row": (lambda g, x: g.relu(g.tensor(DIMS, [0, 15, 5, 1])), FIRST),
    "batchnorm": (lambda g, x: g.batchnorm(x, g.tensor(CHANNEL), 0)[0], GAPS),
    "layernorm": (lambda g, x: g.layernorm(TRAINING, x, g.tensor(ROW), 0)[0], GAPS),
    "rmsnorm": (lambda g, x: g.rmsnorm(TRAINING, x, g.tensor(ROW))[0], GAPS),
    "instancenorm's mean": (lambda g, x: g.instancenorm(TRAINING, x, 1, 0)[1], [4, 1, 4, 4]),
    "convolution": (lambda g, x: g.conv_fprop(x, g.tensor([4, 4, 1, 1])), LAST),
    "data gradient": (lambda g, x: g.conv_dgrad(x, g.tensor([4, 4, 1, 1])), LAST),
    "reduction": (lambda g, x: g.reduction(x, "add").set_dim(ROW), LAST),
    "batchnorm's gradient": (lambda g, x: g.batchnorm_backward(x, x, g.tensor(CHANNEL))[0], LAST),
    "rmsnorm's gradient": (lambda g, x: g.rmsnorm_backward(x, x, g.tensor(ROW), statistic(g))[0], LAST),
    "matmul": (lambda g, x: g.matmul(g.tensor(DIMS, LAST), g.tensor([1, 1, 5, 5])), FIRST),
    "transpose": (lambda g, x: g.transpose(x, [0, 3, 1, 2]), [200, 1, 40, 10]),
    "slice": (lambda g, x: g.slice(x, [slice(None), slice(0, 4, 2)]), [200, 80, 10, 1]),
    "logical reshape": (lambda g, x: g.reshape(x, "", cudnn.reshape_mode.LOGICAL).set_dim([2, 6, 10]), [60, 1, 6]),
}


@pytest.mark.parametrize(("add", "strides"), RESULTS.values(), ids=RESULTS)
def test_a_result_has_cudnns_strides(add, strides):
    graph = cudnn.pygraph()
    y = add(graph, graph.tensor(DIMS, GAPS)).set_output(True)
    assert y.get_stride() == strides
    assert dnnjit.Graph.from_json(graph.to_json()).key() == graph.key()


def test_dnnjits_own_graph_keeps_its_rules():
    graph = dnnjit.Graph()
    x = graph.tensor(DIMS, GAPS)
    for y in (graph.relu(x), graph.conv_fprop(x, graph.tensor([4, 4, 1, 1])), graph.reshape(x).set_dim(DIMS)):
        assert y.get_stride() == FIRST


@pytest.mark.parametrize("strides", [None, pytest.param([1, 20, 2], marks=pytest.mark.slow)])
def test_a_reshape_reads_the_same_memory(strides):
    memory, graph = small(120, most=50), cudnn.pygraph()
    x = graph.tensor(DIMS, LAST)
    y = graph.identity(graph.reshape(x).set_dim([2, 6, 10]).set_stride(strides or ())).set_stride([60, 10, 1])
    expected = as_strided(memory, [2, 6, 10], [4 * step for step in strides or [60, 1, 6]])
    assert_array_equal(run_by_address(graph, {x: memory}, y.set_output(True)), expected.ravel())


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(16))
def test_any_view_is_numpys_as_strided(seed):
    rng, graph = np.random.default_rng(seed), cudnn.pygraph(is_dynamic_shape_enabled=seed % 4 == 0)

    def layout():
        """Of 72 elements, in any order, and for an odd seed with a gap after each."""
        dims = np.ones(rng.integers(1, 6), int)
        np.multiply.at(dims, rng.integers(len(dims), size=5), [2, 2, 2, 3, 3])
        return dims.tolist(), [(1 + seed % 2) * step for step in packed(dims.tolist(), rng.permutation(len(dims)))]

    memory, x, (dims, strides) = small(144, most=99), graph.tensor(*layout()), layout()
    y = graph.neg(graph.reshape(graph.neg(x)).set_dim(dims).set_stride(strides)).set_output(True)
    expected = as_strided(memory, dims, [4 * step for step in strides])
    y.set_stride(packed(dims, range(len(dims))))
    assert_array_equal(run_by_address(graph, {x: memory}, y), expected.ravel())


@pytest.mark.slow
def test_a_logical_reshape_keeps_the_order():
    array, graph = small(3, 4).T, cudnn.pygraph()
    x = graph.tensor_like(input=array)
    y = graph.reshape(x, reshape_mode=cudnn.reshape_mode.LOGICAL).set_dim([2, 6]).set_output(True)
    assert_array_equal(run_by_address(graph, {x: array}, y), array.ravel())


def test_a_view_has_its_inputs_type_and_covers_it():
    graph = cudnn.pygraph()
    graph.neg(graph.tensor([2], data_type=FLOAT)).set_output(True)
    assert graph.reshape(graph.tensor([4], data_type=HALF)).set_dim(TWO).set_output(True).get_data_type() is HALF
    graph.reshape(graph.tensor(DIMS, GAPS)).set_dim([120]).set_output(True)
    with pytest.raises(cudnn.cudnnGraphNotSupportedError, match="cover each element"):
        graph.validate()


ORDERS = {
    "add": (lambda g, x: g.add(x, x, DOUBLE, "n"), lambda g, x, **k: g.add(x, x, **k)),
    "relu": (lambda g, x: g.relu(x, 0.1, None, 6.0, DOUBLE, "n"), lambda g, x, **k: g.relu(x, 0.1, upper_clip=6, **k)),
    "elu": (lambda g, x: g.elu(x, DOUBLE, "n"), lambda g, x, **k: g.elu(x, **k)),
    "elu, with dnnjit's alpha": (lambda g, x: g.elu(x, 0.5, DOUBLE, "n"), lambda g, x, **k: g.elu(x, 0.5, **k)),
    "swish_backward": (
        lambda g, x: g.swish_backward(x, x, DOUBLE, 2.0, "n"),
        lambda g, x, **k: g.swish_backward(x, x, 2.0, **k),
    ),
    "matmul": (
        lambda g, x: g.matmul(x, g.tensor([1, 1, 5, 2]), DOUBLE, 0.0, "n"),
        lambda g, x, **k: g.matmul(x, g.tensor([1, 1, 5, 2]), **k),
    ),
    "convolution": (
        lambda g, x: g.conv_fprop(x, x, ONE, TWO, ONE, FLIP, DOUBLE, "n"),
        lambda g, x, **k: g.conv_fprop(x, x, 1, 2, convolution_mode=FLIP, **k),
    ),
    "convolution with two paddings": (
        lambda g, x: g.conv_fprop(x, x, ONE, TWO, [1, 2], [2, 1], FLIP, DOUBLE, "n"),
        lambda g, x, **k: g.conv_fprop(
            x, x, None, [1, 2], [2, 1], pre_padding=1, post_padding=2, convolution_mode=FLIP, **k
        ),
    ),
    "the same, with some keywords": (
        lambda g, x: g.conv_dgrad(x, x, [0, 0], ONE, stride=TWO, dilation=ONE, compute_data_type=DOUBLE, name="n"),
        lambda g, x, **k: g.conv_dgrad(x, x, stride=2, pre_padding=0, post_padding=1, **k),
    ),
    "batchnorm_backward": (
        lambda g, x: g.batchnorm_backward(x, x, p := g.tensor([1, 2, 1, 1]), p, p, [], DOUBLE, "n")[0],
        lambda g, x, **k: g.batchnorm_backward(x, x, p := g.tensor([1, 2, 1, 1]), p, p, **k)[0],
    ),
    "adalayernorm": (
        lambda g, x: g.adalayernorm(TRAINING, x, x, None, g.tensor_scalar(0.5, "runtime_param"), DOUBLE, "n")[0],
        lambda g, x, **k: g.adalayernorm(TRAINING, x, x, None, g.tensor([1], None, FLOAT)._declare(value=0.5), **k)[0],
    ),
    "concatenate": (
        lambda g, x: g.concatenate([x, x], 1, 0, "n"),
        lambda g, x, name, **_: g.concatenate([x, x], 1, name=name),
    ),
}


@pytest.mark.parametrize(("theirs", "ours"), ORDERS.values(), ids=ORDERS)
def test_arguments_may_come_in_cudnns_order(theirs, ours):
    a, b = (
        cudnn.pygraph("g", FLOAT, FLOAT, FLOAT, None, 8, 90, None, None, False, False),
        dnnjit.Graph("g", FLOAT, FLOAT),
    )
    x = a.tensor([2, 2, 3, 5], [30, 15, 5, 1], FLOAT, False, False, None, cudnn.tensor_reordering.NONE, "x", 77)
    y = theirs(a, x).set_output(True)
    z = ours(b, b.tensor([2, 2, 3, 5]), compute_data_type=DOUBLE, name="n").set_output(True).set_stride(y.get_stride())
    assert (a.key(), y.get_name()) == (b.key(), z.get_name())
    assert a.query_tensor_attributes_of_uid(77) is a.find_tensor("x") is x


def test_what_cannot_be_honoured_is_refused():
    graph, x, _ = negation()
    with pytest.raises(TypeError, match="multiple values for the argument 'name'"):
        graph.neg(x, FLOAT, "a", name="b")
    with pytest.raises(TypeError, match="too many positional"):
        graph.neg(x, FLOAT, "a", 1)
    with pytest.raises(cudnn.cudnnGraphNotSupportedError, match="reordered"):
        graph.tensor([1], [1], reordering_type=cudnn.tensor_reordering.F16x16)
    with pytest.raises(cudnn.cudnnGraphNotSupportedError, match="overridden"):
        graph.execute({}, 0, override_uids=[1], override_shapes=[[2]], override_strides=[[1]])
    with pytest.raises(dnnjit.GraphError, match="create_kernel_cache"):
        cudnn.pygraph(kernel_cache="folder")


def negation(kind=cudnn.pygraph, rows=3, **settings):
    graph = kind(**settings)
    x = graph.tensor([rows, 4])
    return graph, x, graph.neg(x).set_output(True)


def test_a_pack_is_read_by_uid_and_by_address():
    (graph, x, y), (_, other_x, other_y), array = negation(), negation(), small(3, 4)
    for pack in (
        lambda out: {x: array, y: out, None: None},
        lambda out: {other_x: array, other_y: out},
        lambda out: {x: array.reshape(2, 3, 2), y: out.reshape(1, 12)},
        lambda out: {x: np.vstack([array, array]), y: out},
        lambda out: {x: array.T, y: out[:, None]},
    ):
        for run in (graph.execute, graph.bind({}), lambda given, _: graph.execute_plan_at_index(given, 0, 0)):
            run(pack(out := np.full((3, 4), np.nan, np.float32)), 0)
            assert_array_equal(out, -array)
    for wrong in (
        small(2, 4),
        small(4, 6)[:, ::2],
        small(4, 3)[::-1],
        np.broadcast_to(array[0], (3, 1, 4)),
    ):
        with pytest.raises(dnnjit.GraphError, match="has the dimensions"):
            graph.execute(tensor_to_device_buffer={x: wrong, y: out}, workspace=0)
    with pytest.raises(dnnjit.GraphError, match="has the strides"):
        graph.execute({x: small(4, 3).T, y: out})
    with pytest.raises(dnnjit.GraphError, match="given twice"):
        graph.execute({x: array, other_x: array, y: out})
    graph, x, y = negation(dnnjit.Graph)
    with pytest.raises(dnnjit.GraphError, match="has the dimensions"):
        graph.execute({x: array.reshape(4, 3), y: out})


def test_an_operand_may_be_of_another_graph():
    (first, x, y), second, array, out = negation(), cudnn.pygraph(), small(3, 4), np.empty((3, 4), np.float32)
    own = second.tensor([3, 4])  # which has the uid of x until x comes
    z = second.sub(second.mul(own, x), second.mul(x, y)).set_output(True)
    for keys in ([own, x, y, z], [tensor.get_uid() for tensor in (own, x, y, z)]):
        second.execute(dict(zip(keys, [array + 1, array, -array, out], strict=True)))
        assert_array_equal(out, (array + 1) * array + array * array)
    with pytest.raises(dnnjit.GraphError, match="belongs to another graph"):
        second.neg(first.neg(x))  # which is virtual, so that only its own graph has its values


def test_a_number_may_be_given_by_its_address():
    array, factor, graph = small(3, 4), np.array([2.5], np.float32), cudnn.pygraph()
    x, scale = graph.tensor_like(array), graph.tensor([1], [1], FLOAT, is_pass_by_value=True)
    y, out = graph.mul(x, scale).set_output(True), np.empty_like(array)
    for given, number in ((factor.ctypes.data, 2.5), (3, 3), (2**60, 2.0**60)):
        graph.execute({x: array, scale: given, y: out})
        assert_array_equal(out, array * number)


def test_a_host_scalar_is_passed_by_value_to_a_gpu():
    graph = cudnn.pygraph(handle=cudnn.create_handle("gfx942"))
    assert [graph.tensor_like(small(*dims)).get_is_pass_by_value() for dims in ([1, 1], [2])] == [True, False]


@pytest.mark.slow
def test_an_outputs_array_may_have_other_strides_than_were_inferred():
    image, weight, graph, loaded = small(2, 4, 6, 6), small(8, 4, 3, 3), cudnn.pygraph(), cudnn.pygraph()
    x, w = graph.tensor_like(image), graph.tensor_like(weight)
    y = graph.conv_fprop(x, w, padding=ONE).set_output(True)
    z = graph.neg(y).set_output(True)
    loaded.deserialize(list(graph.serialize()))
    for run in (
        lambda a, b: graph.execute({x: image, w: weight, y: a, z: b}),
        lambda a, b: loaded.execute({x: image, w: weight, y: a, z: b}),
        lambda a, b: graph.bind({w: weight, y: a})({x: image, z: b}),
    ):
        run(*(results := np.full((2, 2, 8, 6, 6), np.nan, np.float32)))
        assert_array_equal(results, [convolved(image, weight), -convolved(image, weight)])
    y.set_stride(y.get_stride())
    with pytest.raises(dnnjit.GraphError, match="has the strides"):
        graph.execute({x: image, w: weight, y: results[0], z: results[1]})


def test_plans_are_filtered_by_note_and_name():
    assert cudnn.__version__.startswith("1.")
    graph, compiled = negation()[0], cudnn.behavior_note.RUNTIME_COMPILATION
    assert graph.select_behavior_notes([compiled]).get_behavior_notes_for_plan_at_index(0) == [compiled]
    with pytest.raises(dnnjit.GraphError, match="a plan's index"):
        graph.get_behavior_notes_for_plan_at_index(graph.get_execution_plan_count())
    for narrow, reason in (
        (lambda g: g.deselect_behavior_notes([compiled]), "deselected note RUNTIME_COMPILATION"),
        (lambda g: g.select_behavior_notes([cudnn.behavior_note.CUBLASLT_DEPENDENCY]), "lacks the selected note"),
        (lambda g: g.select_numeric_notes([cudnn.numerical_note.FFT]), "lacks the selected note FFT"),
        (lambda g: g.deselect_engines(["eng"]), "by name"),
    ):
        with pytest.raises(cudnn.cudnnGraphNotSupportedError, match=reason):
            narrow(negation()[0]).check_support()


@pytest.mark.slow
def test_a_kernel_cache_serves_other_sizes_without_a_compiler(tmp_path, monkeypatch):
    first, second = cudnn.create_kernel_cache(), cudnn.create_kernel_cache()
    negation(kernel_cache=first)[0].build([cudnn.heur_mode.A])
    second.deserialize(text := first.serialize())
    monkeypatch.setenv("DNNJIT_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("DNNJIT_NO_COMPILE", "1")
    (graph, x, y), array, out = negation(rows=5, kernel_cache=second), small(5, 4), np.empty((5, 4), np.float32)
    graph.execute({x: array, y: out})
    assert_array_equal(out, -array)
    assert second.serialize() == text
    with pytest.raises(dnnjit.CompileError):
        negation(rows=5, kernel_cache=cudnn.create_kernel_cache())[0].build()
    with pytest.raises(dnnjit.GraphError, match="only a new kernel cache"):
        second.deserialize(text)
    for damaged in ("", "[]", text[:40] + text[-2:]):
        with pytest.raises(dnnjit.GraphError, match=r"not what serialize gave|damaged"):
            cudnn.create_kernel_cache().deserialize(damaged)


def test_device_properties_choose_the_device(monkeypatch):
    monkeypatch.setenv("DNNJIT_DEVICE", "gfx942")
    text = cudnn.create_device_properties(0).serialize()
    monkeypatch.setenv("DNNJIT_DEVICE", "cpu")
    graph = cudnn.pygraph(device_property=cudnn.create_device_properties(text))
    assert graph._handle_in_use().device.name == "gfx942"


@pytest.mark.parametrize("port", ["n::Dscale", "n::DSCALE"])
def test_rmsnorms_gradient_has_cudnns_port(port):
    dy, x, scale, inverse = small(6, 8), small(6, 8), small(1, 8), small(6, 1)
    with cudnn.Graph(inputs=[dy, x, scale, inverse], outputs=[port]) as graph:
        dscale = graph.rmsnorm_backward(dy, x, scale, inverse, False, name="n")[1].set_output(True)
    assert dscale.get_name() == "n::Dscale" and graph.find_tensor(port) is dscale
    assert_array_equal(graph(dy, x, scale, inverse)[0], (dy * x * inverse).sum(0))
    assert_array_equal(
        graph({f"n::{at}": a for at, a in enumerate([dy, x, scale, inverse])})[port], graph(dy, x, scale, inverse)
    )


@pytest.mark.slow
def test_genstats_and_adalayernorm():
    x, scale = small(3, 5, 8), small(3, 1, 8)
    with cudnn.Graph(inputs=[x, scale], outputs=["s_sum_output", "s_sq_sum_output", "n::Y"]) as graph:
        for y in (*graph.genstats(x, name="s"), graph.adalayernorm(TRAINING, x, scale, epsilon=1e-5, name="n")[0]):
            y.set_output(True)
    sums, squares, y = graph(x, scale)
    assert_array_equal([sums, squares], [each.sum((0, 2), keepdims=True) for each in (x, x * x)])
    assert_allclose(y, (x - x.mean(2, keepdims=True)) / np.sqrt(x.var(2, keepdims=True) + 1e-5) * scale, atol=1e-5)


@pytest.mark.slow
def test_the_new_operations_are_functions_too():
    x = small(2, 3, 4, 4, dtype=np.float16)
    y, index = dnnjit.ops.resample(x, "maxpool", 2, generate_index=True)
    assert (y.dtype, index.dtype) == (np.float16, np.int32)
    assert_array_equal(np.take_along_axis(x.reshape(2, 3, 16), index.reshape(2, 3, 4), 2), y.reshape(2, 3, 4))
    expected = np.zeros((2, 3, 16), np.float16)
    np.put_along_axis(expected, index.reshape(2, 3, 4), y.reshape(2, 3, 4), 2)
    assert_array_equal(dnnjit.ops.resample_bwd(y, "maxpool", 2, index=index), expected.reshape(x.shape), strict=True)
    large = small(2, 3, 40, dtype=np.int8, most=100)
    assert_array_equal(np.squeeze(dnnjit.ops.genstats(large)), [(large.astype(int) ** n).sum((0, 2)) for n in (1, 2)])
    viewed = dnnjit.jit(lambda a: dnnjit.ops.view(a).set_dim([96]))(x.transpose(0, 2, 3, 1))
    assert_array_equal(viewed, x.ravel(), strict=True)
