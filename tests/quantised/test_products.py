"""Quantised products against float64, and the launches and instructions that they take."""

import numpy as np
import pytest
from hypothesis import strategies as st

import dnnjit
from dnnjit import GraphError, data_type, ops
from dnnjit.graph.verification import Trial
from tests.quantised_graphs import (
    E4M3,
    E5M2,
    E5M2_FNUZ,
    E8M0,
    FNUZ,
    FP4,
    INT4,
    INT8,
    UINT4,
    coded,
    scaled_product,
    weight_only,
)
from tests.support import BFLOAT16, FLOAT, FLOATS, HALF, check, judge, main_kernels, new_graph, output
from tests.sweeps import drawn, sampled, spread

GPUS = tuple(f"sim:{name}" for name in ("gfx942", "gfx950", "gfx1100", "gfx1201", "sm_90"))
DEVICES = ("cpu", *GPUS, "cpu/avx2", "cpu/baseline")
ROWS = st.sampled_from([1, 2, 3, 7, 16, 25, 70])
DEPTHS = st.one_of(st.integers(1, 300), st.sampled_from([256, 288, 384, 512, 1056]))
BLOCKS = st.one_of(st.sampled_from([16, 32, 64, 128]), st.integers(1, 200), st.just(2048))
BY_ROW, BY_128, BY_32 = ([1, 512], [512, 1]), ([1, 128], [128, 128]), ([1, 32], [32, 1])


def assert_reads_codes_in_place(g):
    """One launch, or two with a split, whose partial sums are all the workspace holds."""
    used = [kernel for kernel in g.kernels if min(kernel.grid) > 0]
    assert [kernel.purpose for kernel in used] in (["main"], ["main", "finish"]), g.explain()
    assert len(used) > 1 or g.get_workspace_size() == 0


@drawn(
    14,
    500,
    st.sampled_from(DEVICES),
    st.tuples(ROWS, DEPTHS, st.integers(1, 70), st.sampled_from([INT4, UINT4, FP4, INT8, E4M3]), BLOCKS),
    st.fixed_dictionaries(
        {
            "io": st.sampled_from(FLOATS),
            "scale": st.sampled_from([*FLOATS, E8M0, E4M3]),
            "zero": st.sampled_from([None, None, UINT4, INT8, HALF]),
            "offset": st.sampled_from([None, None, HALF]),
            "along": st.sampled_from([0, 0, 0, 1]),
            "result": st.sampled_from([None, None, FLOAT]),
            "dynamic": st.booleans(),
        }
    ),
    st.booleans(),
)
def test_any_quantised_weights(device, sizes, keywords, integers):
    g = weight_only(device, *sizes, **keywords)
    check(g, integers=integers)
    assert_reads_codes_in_place(g)


@drawn(
    10,
    400,
    st.sampled_from(DEVICES),
    st.tuples(
        ROWS, DEPTHS, st.integers(1, 150), *[st.sampled_from([E4M3, E4M3, E5M2, FNUZ, E5M2_FNUZ, FP4, INT8])] * 2
    ),
    st.tuples(BLOCKS, st.sampled_from([1, 1, 128, 2048])),
    st.fixed_dictionaries(
        {
            "io": st.sampled_from([FLOAT, BFLOAT16]),
            "scale": st.sampled_from([FLOAT, E8M0, E4M3]),
            "dynamic": st.booleans(),
        }
    ),
)
def test_any_product_of_two_quantised_operands(device, sizes, blocks, keywords):
    g = scaled_product(device, *sizes, blocks=([1, blocks[0]], blocks), **keywords)
    check(g)
    assert_reads_codes_in_place(g)


INSTRUCTIONS = {
    ("gfx942", FNUZ, E5M2_FNUZ, "row", 70): "mfma_f32_16x16x32_bf8_fp8, interleaved",
    ("gfx942", E4M3, E4M3, "128", 70): "mfma_f32_16x16x32_fp8_fp8, interleaved, scales every 128",
    ("gfx942", E4M3, FNUZ, "128", 5): "mfma_f32_16x16x32_fp8_fp8, scales every 128",
    ("gfx950", E5M2, E4M3, "mx", 70): "mfma_scale_f32_16x16x128_f8f6f4",
    ("gfx950", FP4, FP4, "mx", 70): "mfma_scale_f32_16x16x128_f8f6f4",
    ("gfx1201", E4M3, E5M2, "128", 70): "wmma_f32_16x16x16_bf8_fp8_w32_gfx12, scales every 128",
    ("sm_90", E4M3, E5M2, "128", 70): "m16n8k32.row.col.f32.e4m3.e5m2.f32, scales every 128",
    ("gfx950", E4M3, E4M3, "128", 70): "mfma_scale_f32_16x16x128_f8f6f4, interleaved, scales every 128",
    ("gfx1100", E4M3, E4M3, "row", 70): "wmma_f32_16x16x16_f16_w32",
    ("gfx950", E4M3, E4M3, "row", 1): "mfma_f32_16x16x32_fp8_fp8",
    ("gfx1201", E4M3, E4M3, "row", 9): "wmma_f32_16x16x16_fp8_fp8_w32_gfx12",
    ("sm_89", E4M3, E4M3, "128", 9): "m16n8k32.row.col.f32.e4m3.e4m3.f32, scales every 128",
    ("sm_80", E4M3, E4M3, "128", 70): "m16n8k16.row.col.f32.f16.f16.f32, scales every 128",
    ("gfx942", FP4, FP4, "mx", 70): "mfma_f32_16x16x16bf16_1k",
    ("gfx950", E4M3, E5M2, "row", 70): "mfma_scale_f32_16x16x128_f8f6f4, interleaved",
    ("gfx950", FP4, FP4, "row", 70): "mfma_scale_f32_16x16x128_f8f6f4",
    ("gfx90a", INT8, INT8, "row", 70): "mfma_i32_16x16x16i8",
}


@pytest.mark.parametrize(("target", "a", "b", "scales", "rows"), sampled(INSTRUCTIONS, list(INSTRUCTIONS)[:8]))
def test_each_card_multiplies_in_the_narrowest_type_that_it_has(target, a, b, scales, rows):
    blocks, scale = {"row": (BY_ROW, FLOAT), "128": (BY_128, FLOAT), "mx": (BY_32, E8M0)}[scales]
    g = scaled_product(f"sim:{target}", rows, 512, 136, a, b, blocks, scale=scale)
    check(g, integers=True)
    assert INSTRUCTIONS[target, a, b, scales, rows] in g.kernels[0].schedule
    assert_reads_codes_in_place(g)


@pytest.mark.parametrize(("depth", "blocks"), sampled([(128, (None, None)), (288, ([1, 32], None))], []))
def test_gfx950s_scaled_instruction_without_some_scales(depth, blocks):
    g = scaled_product("sim:gfx950", 70, depth, 40, blocks=blocks, scale=E8M0)
    check(g, integers=True)
    assert "mfma_scale" in g.kernels[0].schedule


@pytest.mark.parametrize("rows", sampled([3, 32], [32]))
def test_every_ocp_number_survives_gfx942s_other_kind(rows):
    g = scaled_product("sim:gfx942", rows, 256, 256, E4M3)
    a, b = (g.find_tensor(uid) for uid in (1, 2))
    numbers = np.arange(256, dtype=np.uint8).view(E4M3.numpy).astype(np.float32)
    check(g, given={a: np.eye(rows, 256), b: np.where(np.arange(256)[:, None] == 1, numbers, 0)})
    assert "fp8" in g.kernels[0].schedule


@pytest.mark.parametrize(("codes", "device"), spread([UINT4, INT4, FP4], GPUS))
def test_one_row_sums_bare_codes(codes, device):
    g = weight_only(device, 1, 512, 24, codes, zero=None if codes is FP4 else UINT4, offset=HALF)
    every = np.resize(np.arange(16, dtype=np.uint8), (512, 24)).T.reshape(512, 24).view(codes.numpy)
    check(g, integers=True, given={g.find_tensor(2): every})
    assert f"fma of {codes.value}" in g.kernels[0].schedule


@pytest.mark.parametrize(("codes", "device"), spread([UINT4, INT4, FP4, INT8], ("cpu/avx2", "cpu/baseline")))
def test_short_vectors_sum_bare_codes(codes, device):
    g = weight_only(device, 3, 300, 22, codes, zero=None if codes is FP4 else UINT4, offset=HALF)
    check(g, integers=True)
    assert "bare codes" in g.kernels[0].schedule


def own_format(x, words, scales, table, *, shifts, bits, is_joined):
    if is_joined:
        codes = ops.concatenate([(words >> shift & 2**bits - 1)[..., None] for shift in shifts], 2)
    else:
        places = ops.gen_index(words[:1, : len(shifts)].reshape(-1), 0) * (shifts[1] - shifts[0]) + shifts[0]
        codes = words[..., None] >> places & 2**bits - 1
    weights = (codes - 3 if table is None else table[codes]).reshape(*scales.shape, -1) * scales[..., None]
    return x @ weights.reshape(scales.shape[0], -1).T


def run_own_format(device, rows, word, bits, blocks, is_high_first, is_joined, has_table):
    rng, limits = np.random.default_rng(0), np.iinfo(word)
    shifts = tuple(range(0, limits.bits - bits + 1, bits))[:: -1 if is_high_first else 1]
    words = rng.integers(limits.min, limits.max, (24, blocks[0] * blocks[1]), word, endpoint=True)
    codes = (words[..., None] >> np.array(shifts) & 2**bits - 1).reshape(24, -1)
    sizes = (rows, codes.shape[1]), (24, blocks[0]), 2**bits
    x, scales, table = (rng.integers(-4, 5, dims).astype(np.float32) for dims in sizes)
    weights = (table[codes] if has_table else codes - 3) * scales.repeat(blocks[1] * len(shifts), 1)
    jitted, given = dnnjit.jit(own_format, device=device), (x, words, scales, table if has_table else None)
    keywords = {"shifts": shifts, "bits": bits, "is_joined": is_joined and len(shifts) <= 4}
    np.testing.assert_array_equal(jitted(*given, **keywords), x.astype(np.float64) @ weights.T)
    assert_reads_codes_in_place(g := jitted.graph(*given, **keywords))
    return g


@drawn(
    4,
    250,
    st.sampled_from(("cpu", "cpu", *GPUS)),
    ROWS,
    st.sampled_from([np.uint8, np.int8, np.int32]),
    st.integers(2, 4),
    st.tuples(st.sampled_from([2, 5, 8]), st.sampled_from([8, 9, 16, 32])),
    st.tuples(st.booleans(), st.booleans(), st.booleans()),
)
def test_any_format_written_in_jit_is_one_kernel(device, rows, word, bits, blocks, options):
    run_own_format(device, rows, word, bits, blocks, *options)


@pytest.mark.parametrize("is_joined", [False, True])
def test_the_cpu_decodes_such_a_format_in_registers(is_joined):
    assert "decoding" in run_own_format("cpu", 1, np.uint8, 4, (5, 32), True, is_joined, True).kernels[0].schedule


def test_an_index_that_may_pass_its_table_is_still_checked():
    with pytest.raises(dnnjit.Error, match="out of range"):
        dnnjit.jit(lambda table, packed: table[packed & 15])(np.zeros(15, np.float32), np.array([15], np.uint8))


@drawn(
    6,
    200,
    st.sampled_from(DEVICES),
    st.lists(st.integers(1, 70), min_size=1, max_size=3),
    st.tuples(st.sampled_from([1, 3, 16, 32, 100]), st.integers(-1, 0), st.booleans()),
    st.sampled_from([E4M3, E5M2, FNUZ, FP4, INT4, INT8]),
    st.sampled_from([*FLOATS, E8M0, E4M3]),
)
def test_any_quantisation(device, dims, arguments, codes, scales):
    g = new_graph(device, HALF)
    x = g.tensor(dims)
    output(*g.block_scale_quantize(x, *arguments, data_type=codes, scale_data_type=scales))
    rng = np.random.default_rng(0)
    check(g, given={x: rng.normal(size=dims) * 10.0 ** rng.integers(-6, 4, dims[-1]) * rng.integers(0, 2, dims[-1])})


def test_scales_are_rounded_up_and_a_block_of_zeros_stays_so():
    x = np.array([[0, 0, 6, -3, 6.5, 1, 24]], np.float32)
    packed, scales = ops.block_scale_quantize(x.T, 2, 0, data_type=E4M3, scale_data_type=E8M0)
    assert scales.astype(np.float64).ravel().tolist() == [2.0**-127, 2.0**-6, 2.0**-6, 2.0**-4]
    assert packed.astype(np.float64).ravel().tolist() == [0, 0, 384, -192, 416, 64, 384]
    packed, scales = ops.block_scale_quantize(x[:, :6], 2, data_type=FP4, scale_data_type=E4M3)
    assert scales.astype(np.float64).tolist() == [[0, 1, 1.125]]
    assert dnnjit.unpack_nibbles(packed, FP4).astype(np.float64).tolist() == [[0, 0, 6, -3, 6, 1]]


@pytest.mark.parametrize(("before", "block"), [("norm", 256), ("activation", 32), ("activation", 256)])
@pytest.mark.devices("cpu", "sim:gfx942", in_turn=True)
def test_quantising_joins_the_kernel_before_it(before, block, device):
    g = new_graph(device, BFLOAT16)
    x = g.tensor([20, 256])
    x = g.rmsnorm("inference", x, g.tensor([1, 256]))[0] if before == "norm" else g.mul(g.swish(x), g.tensor([20, 256]))
    codes, scales = g.block_scale_quantize(x, block)
    weights = coded(g, [256, 24], E4M3, [256, 1], along=0)
    output(g.matmul(g.block_scale_dequantize(codes, scales, block), weights))
    check(g)
    quantising, product = main_kernels(g)
    assert [x.dtype for x in quantising.arguments if x.is_written].count(
        E4M3.value
    ) == 1 and "dequantize" in product.name


@drawn(
    3,
    120,
    st.sampled_from(GPUS),
    st.tuples(st.integers(1, 40), st.sampled_from([2, 3, 5, 16, 56]), st.sampled_from([8, 16, 32, 128, 256])),
    st.sampled_from(["rmsnorm", "layernorm", "softmax"]),
    st.sampled_from([(E4M3, FLOAT), (E4M3, E8M0), (INT8, HALF)]),
    st.booleans(),
)
def test_a_gpu_quantises_blocks_in_the_row_kernel_before_them(device, sizes, before, types, dynamic):
    (rows, blocks, block), g = sizes, new_graph(device, BFLOAT16, is_dynamic_shape_enabled=dynamic)
    x, weights = g.tensor([rows, blocks * block]), [g.tensor([1, blocks * block]) for _ in range(2)]
    y = g.softmax(g.add(x, g.mul(*weights))) if before == "softmax" else getattr(g, before)("inference", x, *weights)[0]
    output(*g.block_scale_quantize(y, block, data_type=types[0], scale_data_type=types[1]))
    check(g)
    assert len(g.kernels) == 1


@pytest.mark.devices("sim:gfx942")
def test_a_cast_and_its_maximum_are_one_pass(device):
    g = new_graph(device, BFLOAT16)
    y = g.gelu(g.tensor([20, 256]))
    output(g.mul(y, 100), dtype=E4M3), output(g.reduction(y, "AMAX").set_dim([1, 1]), dtype=FLOAT)
    check(g)
    assert [kernel.purpose for kernel in g.kernels].count("main") == 1


@pytest.mark.devices("cpu", "sim:gfx1201")
def test_a_scale_that_is_not_a_number_spoils_only_its_own_column(device):
    trial = Trial(g := weight_only(device, 2, 256, 8, scale=E8M0))
    trial.inputs[g.find_tensor(3)][3, 5] = np.nan
    g.execute(trial.pack)
    judge(trial)
    (y,) = trial.outputs.values()
    assert np.isnan(y).any(0).tolist() == [column == 5 for column in range(8)]


@pytest.mark.parametrize(
    ("scales", "block", "zeros", "message"),
    [
        ([8, 3], [1, 32], None, r"in blocks of \[1, 32\] needs scales \[8, 4\], not .* \[8, 3\]"),
        ([8, 1], [1, 32], None, r"needs scales \[8, 4\]"),
        ([4, 8], 32, None, r"needs scales \[8, 4\]"),
        ([8, 4], [1, 1, 32], None, "block_size must be 2 numbers"),
        ([8, 4], 0, None, "block_size must be 2 numbers from 1"),
        ([8, 4], 32, [8, 2], r"must have one element for each block, \[8, 4\]"),
    ],
)
def test_scales_of_the_wrong_shape_are_refused(scales, block, zeros, message):
    g = new_graph("cpu")
    codes = g.tensor([8, 100], data_type=data_type.INT4)
    output(g.block_scale_dequantize(codes, g.tensor(scales), block, zero_point=zeros and g.tensor(zeros)))
    with pytest.raises(GraphError, match=message):
        g.validate()


def test_codes_do_not_decide_the_graphs_type():
    g = dnnjit.Graph()
    weights = coded(g, [64, 8], INT8, [32, 1])
    assert output(g.matmul(g.tensor([2, 64], data_type=HALF), weights)).get_data_type() is HALF
    g = dnnjit.Graph()
    assert output(g.matmul(coded(g, [2, 64], E4M3), coded(g, [64, 8], E4M3))).get_data_type() is FLOAT
