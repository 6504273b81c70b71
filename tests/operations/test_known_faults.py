"""Inputs that have broken other libraries, each standing for a kind of fault."""

import math
import os
import subprocess
import sys

import numpy as np
import pytest

import dnnjit
from dnnjit import data_type, reference
from dnnjit.graph.verification import Trial
from dnnjit.runtime.sim import simulation
from tests.support import FLOAT, HALF, LAYOUTS, check, handle, main_kernels, new_graph, output, tensor
from tests.sweeps import slow

pytestmark = pytest.mark.devices("cpu", "sim:gfx942")
before_any_back_end = pytest.mark.devices("sim:gfx942")  # such a fault would show on every device


def per_channel(g, dims, count):
    return [tensor(g, [1, dims[1], *[1] * (len(dims) - 2)], dtype=FLOAT) for _ in range(count)]


def test_a_gradient_is_written_where_no_tap_reaches(device):
    g = new_graph(device)
    sparse = output(g.conv_dgrad(tensor(g, [4, 16, 1, 1]), tensor(g, [16, 32, 1, 1]), 0, 2).set_dim([4, 32, 2, 2]))
    holes = output(g.conv_dgrad(tensor(g, [2, 4, 4, 4]), tensor(g, [4, 4, 2, 2]), 0, 2, 2).set_dim([2, 4, 9, 9]))
    results = check(g).outputs
    for dx in (results[sparse], results[holes]):
        assert not dx[..., 1::2].any() and not dx[..., 1::2, :].any() and dx[..., ::2, ::2].all()


@before_any_back_end
def test_even_filters_and_unequal_padding_run(device):
    g = new_graph(device)
    x, w = tensor(g, [1, 1, 8, 8]), tensor(g, [1, 1, 2, 2])
    assert output(g.conv_fprop(x, w, 1)).get_dim() == [1, 1, 9, 9]
    assert output(g.conv_fprop(x, w, pre_padding=[0, 3], post_padding=[2, 1])).get_dim() == [1, 1, 9, 11]
    check(g)


@pytest.mark.devices("cpu")
@pytest.mark.parametrize("side", [40, slow(224)])
def test_a_first_layer_with_relu_runs(side, device):
    g = new_graph(device)
    output(g.relu(g.conv_fprop(tensor(g, [2, 3, side, side]), tensor(g, [32, 3, 5, 5]))))
    check(g)


def test_batchnorm_trains_35_channels_of_float16(device):
    g = new_graph(device, HALF)
    output(*g.batchnorm(tensor(g, dims := [4, 35, 6, 6]), *per_channel(g, dims, 2)))
    check(g)


@pytest.mark.devices("cpu")
def test_transposed_convolution_runs(device):
    g = new_graph(device)
    y = output(g.conv_dgrad(tensor(g, [1, 256, 9, 9]), tensor(g, [256, 512, 2, 2]), stride=2))
    assert check(g).outputs[y].shape == (1, 512, 18, 18)


@before_any_back_end
def test_layouts_are_not_guessed_nor_confused_in_the_cache(device):
    results = []
    for layout in LAYOUTS:
        g = new_graph(device)
        x, w, b = (tensor(g, dims, layout) for dims in ([1, 1, 3, 3], [2, 1, 2, 2], [1, 2, 1, 1]))
        y = output(g.bias(g.conv_fprop(x, w), b)).set_stride([8, 1, 4, 2] if layout == "last" else [8, 4, 2, 1])
        results.append(check(g, integers=True).outputs[y])
    assert np.array_equal(*results) and results[0].strides != results[1].strides


def test_the_gaps_of_an_output_keep_their_contents(device):
    g = new_graph(device)
    pitched = [1280, 1280, 128, 1]
    y = output(g.conv_fprop(g.tensor([1, 1, 10, 10], pitched), tensor(g, [1, 1, 1, 5]), [0, 2])).set_stride(pitched)
    trial = check(g)
    storage = np.full([10, 128], 7, np.float32)
    g.execute({**trial.inputs, y: storage[None, None, :, :10]})
    assert np.array_equal(storage[:, :10], trial.outputs[y][0, 0]) and np.all(storage[:, 10:] == 7)


def test_a_plan_that_ran_aligned_runs_misaligned(device):
    g = new_graph(device, HALF)
    x = tensor(g, [2, 8, 7, 7])
    output(g.relu(g.conv_fprop(x, tensor(g, [8, 8, 3, 3]), 1)), g.neg(x))
    trial = check(g)
    shifted = np.empty(2 * 8 * 7 * 7 + 1, np.float16)[1:].reshape(2, 8, 7, 7)
    shifted[...] = trial.inputs[x]
    trial.reset()
    g.execute({**trial.pack, x: shifted})
    assert trial.check().ok


def assert_launches_fit(g):
    for kernel in g.kernels:
        x, y, z = kernel.grid
        assert x * kernel.block[0] < 2**32 and x < 2**31 and max(y, z) < 2**16


def check_first_and_last_images(device, dtype, batch, make):
    """Only those images hold data, so the rest takes no memory. The simulator runs only the blocks at both ends."""
    small, large = new_graph(device, dtype), new_graph(device, dtype)
    (x, w, y), tensors = make(small, 2), make(large, batch)
    trial = Trial(small)
    arrays = [np.zeros(each.get_dim(), dtype.numpy) for each in tensors]
    arrays[0][[0, -1]], arrays[1][...], arrays[2][[0, -1]] = trial.inputs[x], trial.inputs[w], np.nan
    large.build()
    assert_launches_fit(large)
    whole = max([16, *(math.prod(kernel.grid) for kernel in large.kernels if kernel.purpose == "prepare")])
    last_chiplets = range(-57, -4, 8)  # its last few blocks may have no tile
    with simulation(blocks=[*last_chiplets, *range(-4, 4)], above=whole):
        large.execute(dict(zip(tensors, arrays)))
    ends, expected = arrays[2][[0, -1]], trial.expected[y]
    ran = ~np.isnan(ends) if device.startswith("sim") else np.ones(ends.shape, bool)
    assert ran[0].any() and ran[1].any()
    assert reference.compare(ends[ran], reference.Estimate(expected.value[ran], expected.bound[ran])).ok


def test_a_gradient_of_very_many_images(device):
    def make(g, batch):
        dy, w = tensor(g, [batch, 1, 1, 1]), tensor(g, [1, 65, 1, 1])
        return dy, w, output(g.conv_dgrad(dy, w))

    check_first_and_last_images(device, FLOAT, 262144, make)


def test_a_patch_embedding_of_very_many_images(device):
    def make(g, batch):
        x, w = tensor(g, [batch, 3, 14, 14]), tensor(g, [1024, 3, 14, 14])
        return x, w, output(g.conv_fprop(x, w, stride=14))

    check_first_and_last_images(device, FLOAT, 32768, make)


def test_offsets_past_two_to_the_31(device):
    def make(g, batch):
        x, w = tensor(g, [batch, 2, 512, 512]), tensor(g, [2, 2, 8, 8])
        return x, w, output(g.conv_fprop(x, w, stride=8))

    check_first_and_last_images(device, HALF, 4097, make)


@pytest.mark.devices("cpu", "sim:gfx942", in_turn=True)
@pytest.mark.parametrize(
    ("x", "w"), [([1, 256, 19, 146, 258], [256, 256, 3, 3, 3]), ([1, 128, 1760, 1760], [16, 128, 3, 3])]
)
def test_no_convolution_unfolds_its_input(x, w, device):
    g = new_graph(device, HALF)
    output(g.conv_fprop(tensor(g, x), tensor(g, w)))
    g.build()
    assert_launches_fit(g)
    assert g.get_workspace_size() < 2 * np.prod(x) / 8


def test_variance_survives_a_large_mean(device):
    g = new_graph(device)
    x, (scale, bias) = tensor(g, dims := [4, 3, 8, 8]), per_channel(g, dims, 2)
    y = output(g.batchnorm(x, scale, bias)[0])
    data = 10_000 + np.random.default_rng(0).standard_normal(dims)
    data[:, 2] = 1000.1
    result = check(g, given={x: data, scale: 1, bias: 0.25}, may_be_inconclusive=True).outputs[y]
    centred = (exact := np.float32(data[:, :2]).astype(float)) - exact.mean((0, 2, 3), keepdims=True)
    assert np.allclose(result[:, :2], centred / centred.std((0, 2, 3), keepdims=True) + 0.25, rtol=0, atol=0.02)
    assert np.allclose(result[:, :2].var((0, 2, 3)), 1, atol=1e-3)
    assert np.all(result[:, 2] == 0.25)


@before_any_back_end
def test_batchnorms_conventions(device):
    g = new_graph(device)
    x, (scale, bias, mean, variance) = tensor(g, dims := [4, 3, 4]), per_channel(g, dims, 4)
    y, _, _, _, next_variance = g.batchnorm(x, scale, bias, mean, variance, 1e-5, 0.1)
    pair = tensor(g, [2, 1, 1])
    output(y, next_variance, inferred := g.batchnorm_inference(pair, 1, 0.5, 1, 0))
    n, c, at = np.indices(dims)
    results = check(g, given={x: 1 + n + 4 * c + at, scale: 1, bias: 0, variance: 1, pair: [[[3]], [[5]]]}).outputs
    assert np.allclose(results[next_variance], 1.1667, atol=1e-4)
    assert np.allclose(results[y][0, :, 0], -1.8974, atol=1e-4)
    assert results[inferred].ravel().tolist() == [1, 2]


def test_nan_passes_through_and_leaves_no_trace(device):
    g = new_graph(device)
    x, w = tensor(g, [1, 4, 6, 6]), tensor(g, [4, 4, 1, 1])
    results = [g.relu(x), g.relu(x, 0.1, -1, 6), g.max(x, 0), g.min(0, x), g.relu(g.conv_fprop(x, w))]
    output(*results, pooled := g.resample(x, "maxpool", 2))
    data = np.ones([1, 4, 6, 6])
    data[..., 2, 3] = np.nan
    outputs = check(g, given={x: data}).outputs
    assert all(np.array_equal(np.isnan(outputs[y]), np.isnan(data)) for y in results)
    assert np.isnan(outputs[pooled]).sum() == 4


@pytest.mark.devices("cpu")
def test_the_last_nan_of_a_window_gets_its_gradient_if_asked(device):
    g = new_graph(device)
    x, dy = tensor(g, [1, 1, 5]), tensor(g, [1, 1, 3])
    output(dx := g.resample_backward(dy, x, "maxpool", 3, 2, 1, last_nan_wins=True))
    given = {x: np.array([[[-np.inf, -np.inf, np.inf, np.nan, np.nan]]]), dy: np.array([[[1.0, -2, 4]]])}
    assert check(g, given=given).outputs[dx].ravel().tolist() == [1, 0, 0, -2, 4]
    assert type(g).from_json(g.to_json()).key() == g.key()


def test_padding_is_zero_behind_a_prologue(device):
    g = new_graph(device)
    x, w, (mean, inverse, scale, bias) = (
        tensor(g, dims := [1, 2, 4, 4]),
        tensor(g, [3, 2, 3, 3]),
        per_channel(g, dims, 4),
    )
    y = output(g.conv_fprop(g.relu(g.batchnorm_inference(x, mean, inverse, scale, bias)), w, 1))
    result = check(g, given={scale: 0, bias: 1, w: 1}).outputs[y]
    assert result[0, 0, :2, :2].tolist() == [[8, 12], [12, 18]] and len(main_kernels(g)) == 1


@before_any_back_end
def test_what_may_not_fuse_takes_more_kernels(device):
    g = new_graph(device)
    w = tensor(g, [4, 4, 3, 3])
    a = g.conv_fprop(tensor(g, [2, 4, 6, 6]), w, 1)
    pooled = g.reduction(a, "avg").set_dim([2, 4, 1, 1])
    output(g.add(a, g.conv_fprop(a, w, 1)), g.add(a, g.transpose(a, [0, 1, 3, 2])), g.mul(a, pooled))
    check(g)
    assert len(main_kernels(g)) >= 4


def test_a_split_sum_of_integers_is_exact(device):
    g = new_graph(device, data_type.INT8)
    x, w = tensor(g, [1, 512, 4, 4], "last"), tensor(g, [8, 512, 3, 3], "last")
    y = output(g.conv_fprop(x, w), dtype=data_type.INT32)
    g.create_execution_plan(0, {dnnjit.knob_type.SPLIT_K: 4})
    rng = np.random.default_rng(0)
    trial = Trial(g, given={each: rng.integers(100, 128, each.get_dim()) for each in (x, w)})
    g.execute_plan_at_index(trial.pack, None, g.get_execution_plan_count() - 1)
    assert np.array_equal(trial.outputs[y], trial.expected[y].value) and trial.outputs[y].min() > 2**24


@pytest.mark.devices("cpu", "sim:gfx90a", "sim:gfx942")
def test_subnormals_count_or_the_plan_says_that_they_do_not(device):
    g = new_graph(device, HALF)
    dy = tensor(g, [2, 32, 5, 5], "last")
    output(g.conv_dgrad(dy, tensor(g, [32, 32, 3, 3], "last"), 1))
    trial = Trial(g, given={dy: np.random.default_rng(0).uniform(-3e-4, 3e-4, dy.get_dim())})
    assert np.any(np.abs(trial.inputs[dy]) < np.finfo(np.float16).smallest_normal)
    g.execute(trial.pack)
    flushes = dnnjit.numerical_note.FLUSHES_SUBNORMALS in g.get_numerical_notes()
    assert trial.check().ok or (flushes and handle(device).device.architecture == "gfx90a")


SECOND_PROCESS = """
import hashlib, sys, dnnjit
from tests import catalogue, support
g = catalogue.fill(support.new_graph(sys.argv[1], support.HALF), "wgrad_strided", "last")
(result,) = support.check(g).outputs.values()
print(hashlib.sha256(result.tobytes()).hexdigest(), dnnjit.cache_info().compiles)
"""


@pytest.mark.slow  # as cache/test_plans.py does, with a sum that is split
def test_a_warm_process_gives_a_cold_ones_bits(device, tmp_path, pytestconfig):
    def run(hash_seed):
        environment = {**os.environ, "DNNJIT_CACHE_DIR": str(tmp_path), "PYTHONHASHSEED": hash_seed}
        command = [sys.executable, "-c", SECOND_PROCESS, device]
        return subprocess.check_output(command, env=environment, cwd=pytestconfig.rootpath, text=True).split()

    (cold, compiled), (warm, compiled_again) = run("1"), run("2")
    assert cold == warm and int(compiled) > 0 == int(compiled_again)
