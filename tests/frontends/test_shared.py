"""The layer under the front ends, as a front end without torch would use it, against NumPy in float64."""

import itertools
import subprocess
import sys

import numpy as np
import pytest

import dnnjit
import dnnjit.cudnn
import dnnjit.hipdnn
from dnnjit._dtypes import DataType
from dnnjit._promotion import compute_type, promoted
from dnnjit.frontends.shared import layers
from dnnjit.frontends.shared.composer import Composer

TYPES = [dtype for dtype in DataType if dtype.bits and not dtype.is_tiny]


def signed(*shapes):
    generator = np.random.default_rng(0)
    return [generator.standard_normal(shape).astype(np.float32) for shape in shapes]


def check(compose, exact, *arrays):
    g = Composer(dnnjit.Graph())
    inputs = list(map(g.graph.tensor_like, arrays))
    y = compose(g, *inputs).set_output(True).set_data_type(np.float32)
    actual = np.full(y.get_dim(), np.nan, np.float32)
    y.set_stride([step // 4 for step in actual.strides])
    g.graph.build()
    g.graph.execute(dict(zip(inputs, arrays)) | {y: actual})
    np.testing.assert_allclose(actual, exact(*(x.astype(np.float64) for x in arrays)), rtol=1e-5, atol=1e-5)


def test_it_imports_no_torch():
    code = "import sys, dnnjit.frontends.shared.layers, dnnjit.frontends.shared.callers; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"


def test_promotion_is_torchs_but_for_the_int16_that_dnnjit_lacks():
    torch = pytest.importorskip("torch", reason="torch is the reference")
    for a, b in itertools.product(TYPES, repeat=2):
        x, y = (torch.ones(2, dtype=getattr(torch, dtype.value)) for dtype in (a, b))
        for ours, theirs in ((promoted([a, b]), (x, y)), (promoted([a], [b]), (x, y[0]))):
            assert ours.value == str(torch.result_type(*theirs)).removeprefix("torch.").replace("int16", "int32")


def test_a_tiny_type_meets_another_in_a_usual_one():
    e4m3, e5m2, int4 = DataType.FP8_E4M3, DataType.FP8_E5M2, DataType.INT4
    pairs = (e4m3, e4m3), (e4m3, e5m2), (e4m3, DataType.FP8_E8M0), (int4, DataType.UINT4), (int4, e5m2)
    assert [promoted(pair).name for pair in pairs] == ["FP8_E4M3", "HALF", "BFLOAT16", "INT8", "FP8_E5M2"]


def test_each_type_is_computed_in_the_narrowest_of_four_that_holds_it():
    wider = {dtype.value: compute_type(dtype).value for dtype in TYPES if compute_type(dtype) is not dtype}
    assert wider == {"float16": "float32", "bfloat16": "float32", "int8": "int32", "uint8": "int32", "bool": "int32"}


def test_idle_steps_add_no_node():
    g = Composer(dnnjit.Graph())
    x = g.graph.tensor([2, 3])
    assert {g.reshaped(x, [2, 3]), g.sliced(x, -1, 0, 9), g.scaled(x, 1), g.clamped(x, None, None)} == {x}
    assert not g.graph._nodes


def test_what_follows_a_convolution_is_channels_last_and_its_input_stays():
    g = Composer(dnnjit.Graph())
    x, w = g.graph.tensor([2, 3, 4, 5]), g.graph.tensor([6, 3, 1, 1])
    y = g.sliced(layers.convolution(g, x, w, None, [2, 6, 4, 5], False), 2, 0, 2)
    assert (x.get_stride(), y.get_stride()) == ([60, 20, 5, 1], [60, 1, 30, 6])


def test_group_norm_of_a_convolution_with_a_bias():
    def compose(g, x, w, bias, scale):
        y = layers.convolution(g, x, w, bias, [2, 6, 4, 5], False)
        return layers.GroupNorm(g, y, 2).forward(scale, None, 1e-3)[0]

    def exact(x, w, bias, scale):
        y = (np.einsum("nchw,kc->nkhw", x, w[..., 0, 0]) + bias[:, None, None]).reshape(2, 2, -1)
        y = (y - y.mean(2, keepdims=True)) / np.sqrt(y.var(2, keepdims=True) + 1e-3)
        return y.reshape(2, 6, 4, 5) * scale[:, None, None]

    check(compose, exact, *signed((2, 3, 4, 5), (6, 3, 1, 1), 6, 6))


def test_addmm_broadcasts_its_batches():
    arrays = signed(5, (2, 1, 3, 4), (6, 4, 5))
    check(lambda g, *given: layers.addmm(g, *given, 0.5, -2), lambda c, a, b: c / 2 - 2 * a @ b, *arrays)


def test_padding_crops_where_it_is_negative_and_repeating_tiles():
    check(
        lambda g, x: layers.repeated(g, layers.padded(g, x, {0: (-1, 2), 1: (1, 0)}, 7), [2, 1, 3]),
        lambda x: np.tile(np.pad(x[1:], [(0, 2), (1, 0)], constant_values=7), [2, 1, 3]),
        *signed((3, 4)),
    )


def test_ceil_mode_adds_only_a_window_that_starts_inside_the_input():
    for size, taps, step, pad in itertools.product(range(4, 9), range(1, 5), range(1, 5), range(3)):
        if pad <= taps // 2:
            g = Composer(dnnjit.Graph())
            y = layers.pooling(g, g.graph.tensor([1, 1, size]), None, "MAXPOOL", [taps], [step], [pad], True)
            starts = [at for at in range(-pad, size, step) if at - step + taps < size + pad]
            assert y.get_dim()[2] == len(starts), (size, taps, step, pad)


def test_the_vendors_graphs_show_their_public_names():
    assert repr(dnnjit.hipdnn.Graph().set_name("block")) == "<dnnjit.hipdnn.Graph 'block'>"
    assert repr(dnnjit.cudnn.Graph(name="block")) == "<dnnjit.cudnn.Graph 'block'>"
