"""The types of 8 and 4 bits: conversions against ml_dtypes, packing, and arrays that do not fit."""

import ml_dtypes
import numpy as np
import pytest

import dnnjit
from dnnjit import GraphError, data_type, ops
from dnnjit.reference._rounding import round_to
from tests.quantised_graphs import E4M3, E5M2, E8M0, FP4, INT4, UINT4
from tests.support import FLOAT, check, new_graph, output
from tests.sweeps import sampled

TINY = [dtype for dtype in data_type if dtype.is_tiny]
DEVICES = [
    "cpu",
    "cpu/avx2",
    "cpu/baseline",
    *(f"sim:{x}" for x in ("gfx942", "gfx950", "gfx1100", "gfx1201", "sm_90")),
]


def every_number(dtype):
    return np.arange(2**dtype.bits, dtype=np.uint8).view(dtype.numpy)


def hard_floats():
    """Every type's numbers, the points halfway between them, and the floats next to those."""
    points = [np.array([np.inf, np.nan, 0, 1e-45, 3.4e38, 480, 464, 248, 61440, 7.5, 15.5], np.float32)]
    for dtype in TINY:
        numbers = np.sort(every_number(dtype).astype(np.float64))
        points += [numbers.astype(np.float32), ((numbers[1:] + numbers[:-1]) / 2).astype(np.float32)]
    x = np.unique(np.abs(np.concatenate(points)))
    x = np.concatenate([x, np.nextafter(x, np.float32(0)), np.nextafter(x, np.float32(np.inf))])
    return np.concatenate([x, -x])


def by_the_rule(x, dtype):
    """ml_dtypes' rounding, but with saturation, and with 0 for NaN in a type that has none."""
    fitted = np.where(
        np.isinf(x) & (dtype is E5M2), x, np.clip(x, -dtype.greatest if dtype is E8M0 else dtype.least, dtype.greatest)
    )
    if dtype.is_packed:
        fitted = np.where(np.isnan(x), 0, fitted if dtype.is_float else np.rint(fitted))
    return fitted.astype(np.float32).astype(dtype.numpy)


def assert_same_floats(got, wanted):
    with np.errstate(invalid="ignore"):  # of a signalling NaN
        got, wanted = (x.astype(np.float64) for x in (got, wanted))
    np.testing.assert_array_equal(got, wanted)
    np.testing.assert_array_equal(np.signbit(got) | np.isnan(got), np.signbit(wanted) | np.isnan(wanted))


def convert_every_pattern(g):
    x, pack, checks = hard_floats(), {}, []
    pack[X := g.tensor_like(x)] = x
    for dtype in TINY:
        numbers = every_number(dtype)
        codes, wide = g.tensor([len(numbers)], data_type=dtype), np.full(len(numbers), np.nan, np.float32)
        narrow = np.full(dtype.nbytes(len(x)), 0x55, np.uint8)
        pack[codes] = dnnjit.pack_nibbles(numbers) if dtype.is_packed else numbers
        pack[output(g.identity(codes), dtype=FLOAT)] = wide
        pack[output(g.identity(X), dtype=dtype)] = narrow if dtype.is_packed else narrow.view(dtype.numpy)
        checks.append((dtype, numbers, wide, narrow))
    g.execute(pack)
    for dtype, numbers, wide, narrow in checks:
        assert_same_floats(wide, numbers)
        got = dnnjit.unpack_nibbles(narrow, dtype) if dtype.is_packed else narrow.view(dtype.numpy)
        assert_same_floats(got, by_the_rule(x, dtype))


@pytest.mark.parametrize("device", sampled(DEVICES, ["cpu", "sim:gfx942", "sim:sm_90"]))
def test_conversions_agree_with_ml_dtypes(device, pytestconfig):
    convert_every_pattern(new_graph(pytestconfig.getoption("--device") or device))


@pytest.mark.parametrize("dtype", TINY)
def test_the_reference_and_the_table_agree_with_ml_dtypes(dtype):
    x = hard_floats()
    np.testing.assert_array_equal(round_to(x.astype(np.float64), dtype), by_the_rule(x, dtype).astype(np.float64))
    limits = (ml_dtypes.finfo if dtype.is_float else ml_dtypes.iinfo)(dtype.numpy)
    assert (float(limits.min), float(limits.max)) == (dtype.least, dtype.greatest)
    assert min(x for x in every_number(dtype).astype(np.float64) if x > 0) == dtype.tiny


def test_a_double_is_rounded_once():
    above_halfway = np.array([1.0625 + 2.0**-40])
    assert dnnjit.jit(lambda x: x.astype(E4M3))(above_halfway).astype(np.float64) == 1.125


@pytest.mark.parametrize(("dims", "strides"), [([3, 5], None), ([4, 6], None), ([4, 6], [1, 4]), ([1, 1], None)])
@pytest.mark.devices("cpu", "sim:gfx942", in_turn=True)
def test_four_bit_tensors_count_values(dims, strides, device):
    g = new_graph(device)
    x = g.tensor(dims, [7, 1] if strides is None and dims[0] == 3 else strides, INT4)
    output(g.mul(x, 0.75).set_stride(strides or []), dtype=FP4)
    check(g)


def test_the_even_element_is_the_low_half():
    assert dnnjit.pack_nibbles([[1, 2, -1, 7]]).tolist() == [[0x21, 0x7F]]
    assert dnnjit.pack_nibbles([[1, 2, 3], [4, 5, 15]]).tolist() == [0x21, 0x43, 0xF5]
    words = np.array([0x7654_3210, -1], np.int32)
    assert dnnjit.jit(lambda x: x.view(UINT4).astype(np.int32))(words).tolist() == [*range(8), *[15] * 8]
    assert ops.reinterpret(np.array([1, 2, 3, 4], np.uint8), np.int32).tolist() == [0x04030201]


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (np.zeros(13, np.uint8), r"takes 12 bytes as uint8, but its array is \[13\]"),
        (np.zeros((4, 6), np.uint8), r"takes 12 bytes as uint8, but its array is \[4, 6\]"),
        (np.zeros((2, 6), np.uint8), r"but its array is \[2, 6\]"),
        (np.zeros(12, np.int8), "as uint8, not INT8"),
        (np.zeros((4, 6), ml_dtypes.int4), "a byte for each element: give dnnjit.pack_nibbles"),
    ],
)
def test_an_odd_packing_is_refused(array, message):
    g = new_graph("cpu")
    y = output(g.identity(x := g.tensor([4, 6], data_type=INT4)))
    for good in (np.full(12, 0x1F, np.uint8), np.full((4, 3), 0x1F, np.uint8)):
        g.execute({x: good, y: (result := np.full((4, 6), np.nan, np.float32))})
        assert result.tolist() == [[-1, 1] * 3] * 4
    with pytest.raises(GraphError, match=message):
        g.execute({x: array, y: result})


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda g: output(g.identity(g.tensor([4, 3])).set_stride([4, 1]), dtype=INT4), "may leave no gaps"),
        (lambda g: g.identity(g.tensor([1], None, INT4, is_pass_by_value=True)), "passed by value, so it cannot be"),
        (lambda g: g.reinterpret(g.tensor([4, 3], data_type=INT4), "uint8"), "must be a multiple of 2"),
        (lambda g: g.reinterpret(g.tensor([4], data_type="float16"), "uint8"), "4, 8 or 32 bits, not HALF"),
        (lambda g: dnnjit.pack_nibbles([-1, 8]), "not -1 to 8"),
        (lambda g: dnnjit.pack_nibbles([0.5]), "not float64"),
    ],
)
def test_what_cannot_be_packed_is_refused(mistake, message):
    with pytest.raises(GraphError, match=message):
        mistake(g := new_graph("cpu"))
        g.validate()


def test_a_number_saturates_as_an_element_does():
    g = new_graph("cpu")
    number = g.tensor([1], None, E4M3, is_pass_by_value=True)
    y = output(g.identity(number))
    g.execute({number: -1e6, y: (result := np.zeros(1, np.float32))})
    assert result == -448
