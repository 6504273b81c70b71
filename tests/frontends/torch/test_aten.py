"""Core ATen beyond the layers: integers, the less common functions, partial writes and decompositions."""

import math
import re
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.frontends.torch.helpers import assert_close, assert_same, compiled, fresh_start, torch
from tests.frontends.torch.interpreted import interpreting
from tests.sweeps import slow

# isort: split
from dnnjit.frontends.torch.translation import RULES

F, aten = torch.nn.functional, torch.ops.aten


@pytest.fixture(autouse=True)
def _fresh():
    fresh_start()


def check_exactly(function, *inputs, **options):
    for at, pair in enumerate(zip(compiled(function, **options)(*inputs), function(*inputs), strict=True)):
        assert_same(*pair, f"result {at}")


@pytest.mark.parametrize("dtype", [torch.int32, *map(slow, (torch.int8, torch.uint8, torch.int64))], ids=str)
@pytest.mark.devices("cpu")
def test_integers_wrap_as_in_eager_code(dtype, device):
    def function(a, b, x):
        arithmetic = a * b + a, (a - b) // 3, a % 7, torch.fmod(a, 5), -a, a.abs(), a**5, a.clamp(2, 100), a.sign()
        bits = a & b, a ^ 85, ~a | b, a << 3, a >> (b & 7)
        return *arithmetic, *bits, a.to(torch.int8), x.to(dtype), a + torch.tensor(2**40 + 3), a.sum(), a.any()

    limits = torch.iinfo(dtype)
    a = torch.randint(limits.min, limits.max, (37,), dtype=dtype)
    a[:3] = torch.tensor([limits.min, limits.max, 0])
    check_exactly(function, a, a.flip(0), torch.rand(37) * 120 - 60 * dtype.is_signed, device=device)


@pytest.mark.parametrize("dtype", [torch.float32, slow(torch.float64)], ids=str)
@pytest.mark.devices("cpu")
def test_functions_are_right_over_the_whole_range(dtype, device):
    names = "asin acos atan sinh cosh asinh acosh atanh expm1 erfc exp2 log2 log10 trunc round sign".split()  # noqa: SIM905

    def function(x):
        return [*(getattr(x, name)() for name in names), torch.atan2(x, x * x - 2)]

    edges = torch.tensor(
        [0, 1e-30, 1e-5, 0.5, 1 - 2**-20, 1, 1 + 2**-20, 2.5, 8, 20, 89.2, 1e9, 1e18, math.inf, math.nan]
    )
    x = torch.cat([edges, -edges, torch.randn(34)]).to(dtype)
    for name, actual, exact in zip([*names, "atan2"], compiled(function, device=device)(x), function(x.double())):
        rounding = 8 * torch.finfo(dtype).eps * (4 if name == "atan2" else 1)
        torch.testing.assert_close(actual, exact.to(dtype), rtol=rounding, atol=1e-37, equal_nan=True, msg=name)


def test_division_of_floats_keeps_eager_codes_corners():
    def function(a, b):
        return a // b, a % b, torch.fmod(a, b), torch.div(a, b, rounding_mode="trunc")

    numbers = torch.tensor([0, 1, -1, 0.1, -7.5, 3, 2**23 + 1, math.inf, -math.inf, math.nan])
    with interpreting():
        check_exactly(function, numbers[:, None], numbers)


def written(x, *index):
    y = x * 2
    y[index] = x[index].flip(0) + 1
    return y


@settings(max_examples=3)
@given(st.integers(-5, 5), st.integers(1, 3), st.integers(1, 4), st.integers(-3, 3))
def test_movements_follow_eager_code(shift, step, size, offset):
    def function(x):
        parts = written(x, slice(None), slice(offset, None, step)), written(x, offset), x.roll((shift, 1), (1, -1))
        strided = (x + 1).as_strided((2, size, 3), (step, 7, 2), size), x.unfold(1, size, step), x.diagonal(offset)
        scattered = (x + 1).as_strided_scatter(x[:2, :3, 0], (2, 3), (step, 7), size)
        return *parts, *(y * 3 for y in strided), scattered, x.diagonal_scatter(-x.diagonal(offset, 2, 0), offset, 2, 0)

    fresh_start()
    with interpreting() as tally:
        check_exactly(function, torch.randn(4, 6, 5), dynamic=False)
    assert not tally.left


def test_an_operator_is_decomposed_only_if_all_its_parts_have_rules():
    def function(x):
        return torch.logaddexp(x.t(), x.t() * 2), torch.mvlgamma(x.abs() + 2, 2)

    with interpreting() as tally:
        results = compiled(function)(x := torch.randn(3, 4))
    assert list(tally.left) == ["aten.mvlgamma.default (dnnjit has no such operation)"]
    for actual, exact in zip(results, function(x.double())):
        assert_close(actual, exact)
        assert actual.stride() == exact.stride()


def test_a_decomposition_that_changes_nothing_still_gives_a_new_tensor():
    with interpreting():
        assert compiled(torch.nan_to_num)(x := torch.arange(3)).data_ptr() != x.data_ptr()


def test_trying_a_decomposition_leaves_its_arguments_alone():
    def function(x, at):
        return [aten._unsafe_masked_index(x, at < 3, [at], 7)]

    with interpreting():
        check_exactly(function, torch.randn(3), torch.tensor([2, 5, 0]))


def test_memory_beyond_a_tensor_is_left_to_torch():
    def function(x):
        return x.as_strided((6,), (1,)) * 2, (x + 1)[1:].as_strided((1,), (1,), 0) * 2

    check_exactly(function, torch.randn(8)[1:3])


def test_a_key_value_cache_may_start_with_no_elements():
    with interpreting() as tally:
        check_exactly(lambda x: [torch.cat([torch.tensor([]), x], -2)], torch.randn(2, 3).bfloat16())
    assert not tally.left


def test_a_slice_may_have_no_elements():
    """Rotary embedding splits off the features that it leaves alone, which may be none."""

    def function(x):
        y = x * 3
        y[:, 4:] = 0
        return torch.cat([y[:, :4] * 2, y[:, 4:]], 1)

    with interpreting() as tally:
        compiled(function)(x := torch.randn(2, 4, requires_grad=True)).sum().backward()
    assert not tally.left and x.grad.unique().tolist() == [6]


def core_operators():
    for name in sorted(torch._C._dispatch_get_all_op_names()):
        packet, _, overload = name.removeprefix("aten::").partition(".")
        if name.startswith("aten::"):
            operator = getattr(getattr(aten, packet), overload or "default")
            if torch.Tag.core in operator.tags:
                yield operator


# A call that reaches each Core ATen operator that has no rule. Whether dnnjit takes it is seen by tracing.
WITHOUT_RULES = {
    "_cdist_forward": lambda x: torch.cdist(x[0], x[1], 1.5),
    "_embedding_bag": lambda x: F.embedding_bag(torch.arange(4).view(2, 2), x[0, 0]),
    "_fft_c2r": lambda x: aten._fft_c2r(x.to(torch.complex64), [3], 0, 6),
    "_fft_r2c": torch.fft.rfft,
    "_native_batch_norm_legit": lambda x: F.batch_norm(x, torch.zeros(2), torch.ones(2), training=True),
    "_native_batch_norm_legit_no_training": lambda x: F.batch_norm(x, torch.zeros(2), torch.ones(2)),
    "_pdist_forward": lambda x: F.pdist(x[0, 0]),
    "col2im": lambda x: F.fold(x[0], (3, 3), 2),
    "grid_sampler_2d": lambda x: F.grid_sample(x, x.permute(0, 2, 3, 1), align_corners=True),
    "masked_scatter": lambda x: x.masked_scatter(x > 0, x * 2),
    "max_pool2d_with_indices_backward": lambda x: F.max_pool2d(x, 2),
    "native_dropout": F.dropout,
}
# The shapes of their results are not fixed, or the numbers come from torch's generator.
NEVER_TAKEN = {"_local_scalar_dense", "nonzero", "resize_", "rand", "randn", "randperm"}


def test_the_docs_list_what_is_left_to_torch():
    """torch expands composite operators before any backend sees them, and functionalises `out` arguments."""
    composite = torch.DispatchKey.CompositeImplicitAutograd
    seen = [x for x in core_operators() if not x.has_kernel_for_dispatch_key(composite) and x._overloadname != "out"]
    left = {x.overloadpacket.__name__ for x in seen if x not in RULES}
    for name in sorted(left - NEVER_TAKEN):
        fresh_start()
        with interpreting() as tally:
            y = compiled(WITHOUT_RULES[name])(torch.randn(2, 2, 4, 4, requires_grad=name.endswith("backward")))
            y.requires_grad and y.sum().backward()
        left -= set() if tally.left else {name}
    page = (Path(__file__).parents[3] / "docs" / "pytorch.md").read_text()
    listed = re.search(r"Of Core ATen, these are left to torch: (.*?)\.\n", page, re.DOTALL)[1]
    assert " ".join(listed.split()) == ", ".join(f"`{name}`" for name in sorted(left))
