"""The tables of data types and of scalar primitives, on each back end."""

import copy
import pickle
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest

from dnnjit import backends
from dnnjit._dtypes import DataType
from dnnjit._spec import Role
from dnnjit.backends.choice import Choice
from dnnjit.cache import binary_for
from dnnjit.ir import scalar
from dnnjit.ir.anchors import Kernel, Map, Store
from dnnjit.ir.index import ONE, Index
from dnnjit.ir.value import Value
from dnnjit.runtime.devices import cpu
from tests.compiler import interpreter
from tests.runtime.devices.kernels import launch
from tests.support import handle
from tests.sweeps import spread
from tests.toolchain.toolchains import needs_hiprtc, needs_nvrtc

TYPES = [dtype for dtype in DataType if dtype is not DataType.NOT_SET]
INTEGERS = ["int8", "uint8", "int32", "int64"]
FLOATS = ["float32", "float64"]
DEVICES = ["interpreter", "cpu", "cpu/avx2", "cpu/baseline", "sim:gfx942", "sim:sm_90"]


@pytest.mark.parametrize("dtype", TYPES)
def test_a_row_agrees_with_numpy(dtype):
    assert (dtype.numpy.name, dtype.numpy.itemsize) == (dtype.value, dtype.itemsize)
    assert DataType(dtype.value) is pickle.loads(pickle.dumps(dtype)) is copy.deepcopy(dtype) is dtype
    if dtype.is_float:
        limits = ml_dtypes.finfo(dtype.numpy)
        assert (dtype.least, dtype.greatest, dtype.precision) == (
            float(limits.min),
            float(limits.max),
            limits.nmant + 1,
        )
    elif dtype is not DataType.BOOLEAN:
        limits = ml_dtypes.iinfo(dtype.numpy)
        assert (dtype.least, dtype.greatest, dtype.precision) == (limits.min, limits.max, int(limits.max).bit_length())


def test_only_the_numpy_type_of_bfloat16_imports_ml_dtypes():
    program = """
import sys, dnnjit
assert dnnjit.data_type.BFLOAT16.itemsize == dnnjit.data_type.HALF.numpy.itemsize and "ml_dtypes" not in sys.modules
assert dnnjit.data_type.BFLOAT16.numpy.name == "bfloat16"
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def kernel_of(formula, *inputs):
    """A map that stores each result of `formula`. No operation offers every primitive as it is."""
    dims = (Index.of(len(inputs[0])),)
    given = [Value(DataType(x.dtype.name), dims, (ONE,), Role.INPUT, 8, at) for at, x in enumerate(inputs)]
    axes = given[0].axes
    stores = []
    for at, expr in enumerate(formula(*(scalar.load(value, axes[0].index) for value in given)), len(inputs)):
        value = Value(expr.dtype, dims, (ONE,), Role.OUTPUT, 8, at)
        stores.append(Store(value, axes[0].index, scalar.cast(expr, value.storage)))
    return Kernel(Map(axes), tuple(stores))


@np.errstate(all="ignore")
def computed(where, formula, *inputs):
    kernel = kernel_of(formula, *inputs)
    results = [np.full(len(inputs[0]), np.nan if y.dtype.is_float else 77, y.storage.numpy) for y in kernel.writes]
    arrays = [*inputs, *results]
    if where == "interpreter":
        interpreter._Machine(arrays, {}).run(kernel)
        return results
    device = handle(where).device
    (made,) = backends.emit(kernel, device.target, Choice())
    if isinstance(device, cpu.CpuDevice):
        cpu.pool([])
    arguments = [arrays[pointer.value.position] for pointer in made.arguments]
    launch(device, made.source, *arguments, name=made.name, grid=tuple(x.value for x in made.grid), block=made.block)
    return results


def any_bits(dtype, count):
    return np.random.default_rng(0).integers(0, 256, count * np.dtype(dtype).itemsize, np.uint8).view(dtype)


def bitwise(a, b):
    """On arrays and on expressions alike."""
    return [a << b, a >> b, a ^ b, a & b, a | b, ~a, a << 3, a >> 100, a ^ 0, (a >> 4 & 15) + 1, (a < 9) ^ (b < 2)]


def bit_patterns(x):
    bits = scalar.bit_cast(x, DataType(f"int{x.dtype.bits}"))
    return [bits, scalar.bit_cast(bits ^ x.dtype.bits, x.dtype), scalar.bit_cast(scalar.const(-2, x.dtype), bits.dtype)]


def functions(x):
    return [scalar.apply("exp2", x), scalar.apply("log1p", x)]


@pytest.mark.parametrize(("where", "dtype"), spread(DEVICES, INTEGERS))
def test_bitwise_primitives_match_numpy_for_every_shift_count(where, dtype):
    limits = np.iinfo(dtype)
    counts = np.concatenate(
        [np.arange(-130, 260).astype(dtype), np.array([limits.min, limits.max, limits.min + 1], dtype)]
    )
    b = np.tile(counts, 8)
    a = any_bits(dtype, len(b))
    for got, expected in zip(computed(where, bitwise, a, b), bitwise(a, b), strict=True):
        np.testing.assert_array_equal(got, expected)


@pytest.mark.parametrize("where", DEVICES)
@pytest.mark.parametrize("dtype", FLOATS)
def test_a_bit_cast_keeps_every_bit(where, dtype):
    x, whole = any_bits(dtype, 4099), dtype.replace("float", "int")
    bits, back, constant = computed(where, bit_patterns, x)
    np.testing.assert_array_equal(bits, x.view(whole))
    np.testing.assert_array_equal(back.view(whole), x.view(whole) ^ 8 * x.itemsize)
    np.testing.assert_array_equal(constant, np.full_like(x, -2).view(whole))


@np.errstate(all="ignore")
@pytest.mark.parametrize("where", DEVICES)
@pytest.mark.parametrize("dtype", FLOATS)
def test_exp2_and_log1p_are_within_two_units_in_the_last_place(where, dtype):
    rng = np.random.default_rng(0)
    special = [0, np.inf, -np.inf, np.nan, np.nextafter(-1, 0, dtype=dtype), 127.99, 128, -149.5, 1023.9, -1074.5]
    near_zero = rng.uniform(-1, 1, 2**13) * 2.0 ** rng.integers(-60, 3, 2**13)
    spread = [np.arange(-160, 130), near_zero, rng.uniform(-1, 3, 2**13), rng.uniform(-155, 130, 2**12)]
    x = np.concatenate([any_bits(dtype, 2**13), special, *spread], dtype=dtype)
    for function, y in zip((np.exp2, np.log1p), computed(where, functions, x), strict=True):
        exact = function(x.astype(np.longdouble))
        rounded = exact.astype(dtype)
        finite = np.isfinite(rounded)
        np.testing.assert_array_equal(y[~finite], rounded[~finite])
        errors = np.abs(y - exact)[finite] / np.spacing(np.abs(rounded[finite]))
        assert errors.max() <= 2, (function, x[finite][errors.argmax()])


@pytest.mark.parametrize(
    "architecture", [pytest.param("gfx942", marks=needs_hiprtc), pytest.param("sm_90", marks=needs_nvrtc)]
)
def test_the_gpu_compilers_take_the_primitives(architecture):
    def every(*inputs):
        whole, floats = inputs[: len(INTEGERS)], inputs[len(INTEGERS) :]
        yield from (y for x in whole for y in bitwise(x, x + 1))
        yield from (y for x in floats for y in bit_patterns(x) + functions(x))

    device = handle(architecture).device
    kernel = kernel_of(every, *(np.zeros(64, dtype) for dtype in INTEGERS + FLOATS))
    (made,) = backends.emit(kernel, device.target, Choice())
    assert made.name.encode() in binary_for(device.compiler, made.source)
